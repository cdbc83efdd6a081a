"""Runs a script plainly or recorded, and applies the code of a plan to it as a user would."""

import gc
import linecache
import re
from contextlib import suppress
from itertools import count

import torch

import gpumem_magic as gm

SCRIPT_NAME = "train.py"

_HEADER = re.compile(rf"^# (Replace|Insert before) lines? (\d+)(?:-(\d+))? of {SCRIPT_NAME}(?: with)?:\n", re.MULTILINE)
_script_numbers = count()


def apply_code(script, code):
    """Follow the comments of `code`, which name lines of `script`."""
    lines, (remainder, *parts) = script.splitlines(), _HEADER.split(code)
    assert remainder == "" or remainder.startswith("# Restart"), code
    for action, first, last, text in reversed(list(zip(*(parts[index::4] for index in range(4)), strict=True))):
        end = int(last or first) if action == "Replace" else int(first) - 1
        lines[int(first) - 1 : end] = text.splitlines()
    return "\n".join(lines) + "\n"


def execute_script(script, namespace=None):
    """Return its variables. Like a notebook cell, its source is in linecache only."""
    filename = f"/scripts/{next(_script_numbers)}/{SCRIPT_NAME}"
    linecache.cache[filename] = (len(script), None, script.splitlines(keepends=True), filename)
    namespace = {} if namespace is None else namespace
    namespace["__name__"] = "script"
    exec(compile(script, filename, "exec"), namespace)
    return namespace


def record_script(script, limit=None, **options):
    """Return the recording, also if the script ran out of memory."""
    namespace = {}
    gc.collect()
    torch.cuda.empty_cache()
    with suppress(torch.OutOfMemoryError), gm.record(limit=limit, **options) as recording:
        execute_script(script, namespace)
    namespace.clear()  # the recording refers to the script's classes, and their methods to the namespace
    return recording


def measure_peak(script, limit=None, allocator_settings=None):
    """Return the allocated peak of an unrecorded run, or None if it runs out of memory."""
    gc.collect()
    torch.cuda.empty_cache()
    torch.cuda.reset_peak_memory_stats()
    gm.limit(limit)
    if allocator_settings:  # with an empty cache, this equals a restart
        torch._C._accelerator_setAllocatorSettings(allocator_settings)
    namespace = {}
    try:
        execute_script(script, namespace)
    except torch.OutOfMemoryError:
        return None
    finally:
        namespace.clear()
        gm.limit(None)
        if allocator_settings:
            torch._C._accelerator_setAllocatorSettings("expandable_segments:False")
    return torch.cuda.max_memory_allocated()
