"""Reads CPU operators and allocations from PyTorch's profiler, interleaved in exact order with this package's marks."""

import os
import re
import threading
from collections import deque
from typing import Any
from weakref import WeakSet

import torch

from gpumem_magic.backends.pytorch import private
from gpumem_magic.backends.pytorch.estimator.calls import MAX_SCALAR_BYTES, OPERATOR_RAN, Call, Event, Item
from gpumem_magic.backends.pytorch.estimator.open_operators import count_open_operators
from gpumem_magic.capture.stderr import filter_stderr

_MARK_SIZES = range(4093, 4093 + 128, 2)  # odd, so that tensors rarely have them
_PROFILER_LOG = re.compile(rb"(?m)^(?:[A-Z]+:\d{4}-[\d: -]+\w+\.cpp:\d+\]|.*Memory block of unknown size).*\n")

_profilers: "WeakSet[CpuProfiler]" = WeakSet()


class CpuProfiler:
    """A mark is itself a small allocation. Timestamps would drift, and `record_function` cannot span a restart."""

    def __init__(self) -> None:
        _profilers.add(self)
        self._is_running = False
        self._thread_id = threading.get_ident()
        self._marks: deque[tuple[int, int, Any]] = deque()
        self._mark_count = 0
        self._last_mark_bytes = 0
        self._records_operators = True
        self._is_autocast = False  # at the last mark that was written
        self._was_autocast = False  # at the last mark that was read
        self._outer_operator_count = count_open_operators()

    def is_on_this_thread(self) -> bool:
        return self._is_running and threading.get_ident() == self._thread_id

    def can_restart(self) -> bool:
        """An operator that spans a restart writes its end time into memory that the profiler has freed."""
        return count_open_operators() <= self._outer_operator_count

    def start(self) -> None:
        with filter_stderr(_PROFILER_LOG):
            older_block = torch.UntypedStorage(1, device="cpu")
            private.start_cpu_profiler()
            del older_block  # triggers the one-time warning about blocks that predate the profiler
        self._is_running = True
        self.set_operator_recording(self._records_operators)

    def mark(self, payload: Any) -> None:
        if self.is_on_this_thread():
            self._mark_count += 1
            size_bytes = _MARK_SIZES[self._mark_count % len(_MARK_SIZES)]
            self._marks.append((torch.UntypedStorage(size_bytes, device="cpu").data_ptr(), size_bytes, payload))

    def mark_autocast(self) -> None:
        """The profiler does not record whether autocast is enabled."""
        if self.is_on_this_thread() and torch.is_autocast_enabled("cpu") != self._is_autocast:
            self._is_autocast = not self._is_autocast
            self.mark(self._is_autocast)

    def set_operator_recording(self, is_enabled: bool) -> None:
        """Allocations are recorded either way."""
        if self.is_on_this_thread():
            self._records_operators = is_enabled
            private.set_operator_recording(is_enabled)

    def stop(self) -> list[Item]:
        private.set_operator_recording(True)
        self._is_running = False
        with filter_stderr(_PROFILER_LOG):
            result = private.stop_profiler()
        try:
            return self._convert_events(result.experimental_event_tree())
        finally:
            self._marks.clear()

    def _convert_events(self, profiler_events: list[Any]) -> list[Item]:
        marks, items = self._marks, list[Item]()
        for profiler_event in profiler_events:
            name = profiler_event.name
            if name == "[memory]":
                fields = profiler_event.extra_fields
                address, size_bytes = fields.ptr, fields.alloc_size
                if size_bytes == -self._last_mark_bytes:
                    self._last_mark_bytes = 0  # a mark is freed by the next event
                elif abs(size_bytes) > MAX_SCALAR_BYTES:
                    is_mark = marks and marks[0][1] == size_bytes and marks[0][0] == address
                    mark = marks.popleft()[2] if is_mark else None
                    self._last_mark_bytes = size_bytes if is_mark else 0
                    if isinstance(mark, bool):
                        self._was_autocast = mark
                    else:
                        items.append(Event(profiler_event.start_time_ns // 1000, address, size_bytes, mark))
            elif (
                nested_items := (children := profiler_event.children) and self._convert_events(children)
            ) or name == "aten::to":
                # `aten::to` is kept even without allocations, because it might copy to a GPU.
                items.append(Call(name, nested_items, profiler_event, self._was_autocast))
            elif items and isinstance(items[-1], Event) and type(items[-1].mark) is tuple:
                items.append(items[-1]._replace(mark=OPERATOR_RAN))
        return items


def _disable_operator_recording_in_child() -> None:
    """A DataLoader worker inherits the profiler, and may never drain it."""
    for profiler in _profilers:
        profiler.set_operator_recording(False)


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_disable_operator_recording_in_child)
