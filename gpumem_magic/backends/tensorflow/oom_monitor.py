"""Detects failed allocations. They emit no event, but the allocator dumps its map, and the error has the size."""

import math
import os
import re
import secrets
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import ExitStack, suppress
from pathlib import Path
from types import FrameType
from typing import NamedTuple

import numpy as np
import tensorflow as tf

from gpumem_magic.backends.tensorflow import failed_copies, memory_map, private
from gpumem_magic.backends.tensorflow.markers import FailedAllocation, FailedCopy, OomError
from gpumem_magic.capture.backend import CaptureContext
from gpumem_magic.capture.patches import patch_environment_variable
from gpumem_magic.capture.variables import get_frame_locals
from gpumem_magic.capture.wrappers import wrap_method

_DUMP_PREFIX_VARIABLE = "TF_BFC_MEMORY_DUMP"
_TENSOR_PATTERN = re.compile(r"allocating tensor with shape ?\[([\d,]*)\] and type (\w+)")
_SIZE_PATTERN = re.compile(r"trying to allocate ([\d.]+) ?([KMGT]?)i?(?:B|bytes)")
_OP_PATTERN = re.compile(r"\[\[(?:\{\{function_node \S+?\}\})?\{*node ([^\s}\]]+)|\[Op:([^\]]+)\]")
_MAX_OP_FRAME_DEPTH = 6


class _DumpFile(NamedTuple):
    time_us: int
    allocator: str
    path: Path


class OomMonitor:
    def __init__(self, context: CaptureContext, exit_stack: ExitStack) -> None:
        self._sources = context.sources
        self._errors: list[OomError] = []
        self._last_read_us = time.time_ns() // 1000
        # A file name prefix and not a directory, which a killed kernel would leave behind.
        self._prefix, pid = Path(tempfile.gettempdir(), f"gpumem-{secrets.token_hex()}"), os.getpid()
        exit_stack.callback(lambda: self._remove_dumps() if os.getpid() == pid else None)
        user_prefix = os.environ.get(_DUMP_PREFIX_VARIABLE)
        if not user_prefix or not os.access(Path(user_prefix).parent, os.W_OK):
            exit_stack.callback(patch_environment_variable(_DUMP_PREFIX_VARIABLE, str(self._prefix)))
        guard = context.warnings.catch_internal_error("An out-of-memory error could not be read")
        exit_stack.callback(wrap_method(tf.errors.ResourceExhaustedError, "__init__", self._record_oom_error, guard))
        exit_stack.callback(wrap_method(tf.errors.InternalError, "__init__", self._record_internal_error, guard))

    @property
    def has_unread_errors(self) -> bool:
        return bool(self._errors)

    def drain_failed_allocations(self) -> list[tuple[int, FailedAllocation]]:
        """Return (time_us, failure) pairs. An error goes with the last dump before it; a re-raised one is dropped."""
        prefixes = {self._prefix, Path(os.environ.get(_DUMP_PREFIX_VARIABLE, self._prefix))}  # the cell may set it
        dumps = sorted(dump for prefix in prefixes for dump in _iter_dumps(prefix) if dump.time_us > self._last_read_us)
        errors, self._errors = self._errors, []
        error_by_dump = {}
        for error in reversed(errors):
            if earlier_dumps := [dump for dump in dumps if dump.time_us <= error.time_us]:
                error_by_dump[earlier_dumps[-1]] = error
        failures = []
        for dump in dumps:
            chunks = memory_map.parse_chunks(dump.path.read_bytes())
            failures.append((dump.time_us, FailedAllocation(dump.allocator, chunks, error_by_dump.get(dump))))
            self._last_read_us = dump.time_us
            if dump.path.name.startswith(self._prefix.name):
                dump.path.unlink()
        return failures

    def _remove_dumps(self) -> None:
        for dump in _iter_dumps(self._prefix):
            dump.path.unlink()

    def _record_internal_error(
        self, _error: object, node_def: object, op: object, message: object, *_rest: object
    ) -> None:
        """The parameter names match `InternalError.__init__`, which any code can call with keywords."""
        if copy := failed_copies.read_failed_copy(str(message), sys._getframe()):
            self._add_error(copy.op or _parse_op_name(str(message)), None, copy, is_size_inferred=True)

    def _record_oom_error(self, _error: object, _node_def: object, _op: object, message: str, *_rest: object) -> None:
        op_name = _parse_op_name(message)
        if (requested_bytes := _parse_requested_bytes(message)) is not None:
            self._add_error(op_name, requested_bytes, None, is_size_inferred=False)
        elif copy := failed_copies.read_failed_copy(message, sys._getframe()):
            self._add_error(copy.op or op_name, None, copy, is_size_inferred=True)
        else:
            self._add_error(op_name, _infer_elementwise_bytes(sys._getframe(2), op_name), None, is_size_inferred=True)

    def _add_error(
        self, op_name: str, requested_bytes: int | None, copy: FailedCopy | None, *, is_size_inferred: bool
    ) -> None:
        time_us, call_site = time.time_ns() // 1000, self._sources.intern_frame_call_site(sys._getframe())
        self._errors.append(OomError(time_us, op_name, requested_bytes, is_size_inferred, call_site, copy))


def _iter_dumps(prefix: Path) -> Iterator[_DumpFile]:
    with suppress(OSError):  # the user's directory may not exist
        for entry in os.scandir(prefix.parent):
            allocator, _, time_us = entry.name.removeprefix(f"{prefix.name}_").rpartition(".")
            if entry.name.startswith(f"{prefix.name}_") and time_us.isdecimal():
                yield _DumpFile(int(time_us), allocator, Path(entry))


def _parse_op_name(message: str) -> str:
    return next((name for groups in _OP_PATTERN.findall(message) for name in groups if name), "")


def _parse_requested_bytes(message: str) -> int | None:
    if match := _TENSOR_PATTERN.search(message):
        dtype = tf.as_dtype("float32" if match[2] == "float" else match[2])
        return math.prod(int(length) for length in match[1].split(",") if length) * int(dtype.size)
    if match := _SIZE_PATTERN.search(message):
        return int(float(match[1]) * 1024 ** " KMGT".index(match[2] or " "))
    return None


def _infer_elementwise_bytes(frame: FrameType | None, op_name: str) -> int | None:
    """Element-wise GPU kernels report only "failed to allocate memory". An eager op's operands are on the stack."""
    if "/" in op_name or op_name.startswith("__"):  # it ran in a graph
        return None
    for _ in range(_MAX_OP_FRAME_DEPTH):
        if frame is None:
            break
        if private.is_generated_op_frame(frame):
            operands = [value for name, value in get_frame_locals(frame) if not name.startswith("_")]
            tensors = [value for value in operands if isinstance(value, private.EagerTensor)]
            dtypes = [value for value in operands if isinstance(value, tf.DType)] or [value.dtype for value in tensors]
            shape = np.broadcast_shapes(*(tuple(tensor.shape) for tensor in tensors))
            return math.prod(shape) * max(int(dtype.size) for dtype in dtypes) if dtypes else None
        frame = frame.f_back
    return None
