"""Handles the GPU memory that an out-of-memory error retains, which would make the next run fail too."""

import ast
import dis
import gc
import re
import sys
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from gpumem_magic.builder.sources import Cell, get_ipython_shell
from gpumem_magic.capture.device_usage import list_allocators
from gpumem_magic.capture.exceptions import parse_memory_error
from gpumem_magic.capture.referrers.roots import clear_last_traceback
from gpumem_magic.capture.registry import create_inspectors
from gpumem_magic.capture.signals import suppress_internal
from gpumem_magic.sizes import format_bytes
from gpumem_magic.trace.model import RetainedMemory
from gpumem_magic.trace.oom_message import MessageKind


class _State:
    has_unreleased_oom = False


def record_error(error: BaseException | None) -> None:
    """Remember an OOM, because its frames remain as garbage after a later error replaces the last traceback."""
    _State.has_unreleased_oom |= _is_gpu_oom(error)


def release_oom_memory() -> str:
    """Return a message with the released size, or "". The traceback of any other kind of error is kept."""
    # A local variable for the error would keep its frames alive during the collection.
    is_last_error_oom = _is_gpu_oom(getattr(sys, "last_value", None))
    if not (is_last_error_oom or _State.has_unreleased_oom):
        return ""
    _State.has_unreleased_oom, before_bytes = False, _sum_allocated_bytes()
    # IPython displays no traceback for a magic's UsageError, so its formatter still references that of the OOM.
    if is_last_error_oom or type(getattr(sys, "last_value", None)).__name__ == "UsageError":
        clear_last_traceback()
    gc.collect()
    if (released_bytes := before_bytes - _sum_allocated_bytes()) <= 0:
        return ""
    for inspector in create_inspectors():
        inspector.empty_cache()
    return (
        f"Released {format_bytes(released_bytes)} before this run, which only the traceback of an earlier "
        "out-of-memory error and uncollected garbage held."
    )


def add_deletable_variables(
    entries: list[RetainedMemory], cell: Cell, namespace: Mapping[str, Any]
) -> list[RetainedMemory]:
    """Mark the entries whose variables `cell` assigns before it reads them, so that a rerun needs none of them."""
    overwritten_names, updated_entries = _find_overwritten_names(cell), []
    for entry in entries:
        root_names = (re.split(r"\W", path)[0] for path in entry.referrers)
        # Local variables are not in `namespace`, and are released with the traceback.
        names = list(dict.fromkeys(name for name in root_names if name in namespace))
        is_deletable = overwritten_names.issuperset(names)
        updated_entries.append(replace(entry, deletable_variables=names) if is_deletable else entry)
    return updated_entries


def _find_overwritten_names(cell: Cell) -> set[str]:
    shell, first_opname_by_name = get_ipython_shell(), dict[str, str]()
    if shell is None:  # a script's variables end with its process
        return set()
    with suppress_internal(SyntaxError, ValueError):
        code = compile(shell.transform_cell(cell.source), "", "exec", ast.PyCF_ALLOW_TOP_LEVEL_AWAIT, dont_inherit=True)
        for instruction in dis.get_instructions(code):
            if instruction.opname in ("LOAD_NAME", "STORE_NAME", "DELETE_NAME"):
                first_opname_by_name.setdefault(instruction.argval, instruction.opname)
    return {name for name, opname in first_opname_by_name.items() if opname == "STORE_NAME"}


def _is_gpu_oom(error: BaseException | None) -> bool:
    message = parse_memory_error(error)
    return message is not None and message.kind in (MessageKind.CACHING, MessageKind.POOL, MessageKind.NO_STATISTICS)


def _sum_allocated_bytes() -> int:
    return sum(allocator.allocated_bytes for allocator in list_allocators())
