"""Keeps a simulation from changing anything that the user can observe."""

import builtins
import gc
import io
import logging
import os
import random
import sys
import threading
import warnings
from collections.abc import Callable
from contextlib import ExitStack, redirect_stderr, redirect_stdout
from functools import cache, partial
from typing import Any

import numpy as np
import torch

from gpumem_magic.backends.pytorch import private
from gpumem_magic.backends.pytorch.simulator.fake_tensor import FakeTensor
from gpumem_magic.capture.patches import patch_attribute

_MAX_CACHE_DEPTH = 3
_FILE_SYSTEM_FUNCTIONS = ("mkdir", "remove", "rename", "replace", "rmdir", "unlink")


def isolate(device: torch.device, undo: ExitStack) -> None:
    undo.callback(random.setstate, random.getstate())
    undo.callback(np.random.set_state, np.random.get_state())
    undo.enter_context(torch.random.fork_rng(devices=[]))  # no CUDA kernel runs, so its generators stay as they are
    torch.default_generator.manual_seed(0)
    undo.enter_context(redirect_stdout(io.StringIO()))
    undo.enter_context(redirect_stderr(io.StringIO()))
    undo.enter_context(warnings.catch_warnings(action="ignore"))
    undo.callback(logging.disable, logging.root.manager.disable)
    logging.disable()
    _discard_file_writes(undo)

    private.configure_for_simulation(FakeTensor, undo)
    undo.enter_context(torch.cuda.device(device))
    undo.enter_context(torch.inference_mode(mode=False))
    undo.enter_context(torch.autocast("cuda", enabled=False))
    undo.callback(torch.clear_autocast_cache)
    undo.enter_context(torch.autograd.set_multithreading_enabled(mode=False))
    if "torch._dynamo" in sys.modules:
        undo.enter_context(torch.compiler.set_stance("force_eager"))


def _discard_file_writes(undo: ExitStack) -> None:
    open_file, thread_id = builtins.open, threading.get_ident()

    def open_without_writing(file: Any, mode: str = "r", *args: Any, **kwargs: Any) -> Any:
        is_write = threading.get_ident() == thread_id and set(mode) & set("wxa+") and not isinstance(file, int)
        return open_file(
            os.devnull if is_write else file, mode.replace("x", "w") if is_write else mode, *args, **kwargs
        )

    undo.callback(patch_attribute(builtins, "open", open_without_writing))
    undo.callback(patch_attribute(io, "open", open_without_writing))
    for owner, name in ((torch, "save"), *((os, name) for name in _FILE_SYSTEM_FUNCTIONS)):
        undo.callback(patch_attribute(owner, name, partial(_call_on_other_threads, thread_id, getattr(owner, name))))


def _call_on_other_threads(thread_id: int, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    return None if threading.get_ident() == thread_id else function(*args, **kwargs)


def clear_caches_with_fake_tensors() -> None:
    """A library's `lru_cache` would return a fake tensor to the user's next real step."""
    cache_class = type(cache(len))
    for function in [value for value in gc.get_objects() if type(value) is cache_class]:
        values: list[Any] = [function]
        for _ in range(_MAX_CACHE_DEPTH if function.cache_info().currsize else 0):
            values = [value for value in gc.get_referents(*values) if type(value) in (tuple, list, dict, FakeTensor)]
            if any(type(value) is FakeTensor for value in values):
                function.cache_clear()
                break
