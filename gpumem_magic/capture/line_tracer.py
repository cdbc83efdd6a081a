"""Reports each line of the user's code as it finishes, for events that have no stack trace."""

import sys
from collections.abc import Callable
from contextlib import ExitStack
from threading import get_ident
from time import perf_counter_ns
from types import FrameType
from typing import Any

from gpumem_magic.builder.sources import CodeLocation, is_user_file, iter_user_frames

# Receives the stack, outermost frame first, that was current since its last call. Returns whether that line matters.
type LineListener = Callable[[tuple[CodeLocation, ...]], bool]

_MIN_ALLOCATING_LINE_NS = 1_500
_MAX_CONSECUTIVE_IDLE_LINES = 2_000  # beyond this, the frame is a pure Python loop, and its lines are not traced


class LineTracer:
    def __init__(self) -> None:
        self.is_active = False
        self._listeners: list[LineListener] = []
        self._stack: list[CodeLocation] = []
        self._line_start_ns = 0
        self._idle_line_count = 0
        self._thread_id = 0

    def add_listener(self, listener: LineListener, exit_stack: ExitStack) -> None:
        """Call `listener` at the end of each line, until `exit_stack` closes."""
        self._listeners.append(listener)
        exit_stack.callback(self._remove_listener, listener)
        if self.is_active or sys.gettrace():
            return  # this tracer, a debugger or coverage is installed
        frames = list(iter_user_frames(sys._getframe()))
        self._stack = [(frame.f_code.co_filename, frame.f_lineno) for frame in reversed(frames)]
        self.is_active, self._thread_id = True, get_ident()
        for frame in frames:
            frame.f_trace = self.on_user_event
        sys.settrace(self.on_call)

    def notify_listeners(self) -> bool:
        stack = tuple(self._stack) if self.is_active else ()
        return sum(listener(stack) for listener in self._listeners) > 0  # `any` would skip listeners

    def set_tracing(self, is_enabled: bool) -> bool:
        """Return the previous state. Tracing slows all Python code, so callers disable it during library calls."""
        if not self.is_active or get_ident() != self._thread_id:
            return False
        trace_function = sys.gettrace()
        was_enabled = trace_function == self.on_call
        if was_enabled != is_enabled and (was_enabled or trace_function is None):
            sys.settrace(self.on_call if is_enabled else None)
        return was_enabled

    def on_call(self, frame: FrameType, event: str, argument: Any) -> Any:
        return self.on_user_event(frame, event, argument) if is_user_file(frame.f_code.co_filename) else None

    def on_user_event(self, frame: FrameType, event: str, _argument: Any) -> Any:
        if not self.is_active:
            return None
        if perf_counter_ns() - self._line_start_ns >= _MIN_ALLOCATING_LINE_NS and self.notify_listeners():
            self._idle_line_count = 0
        else:
            self._idle_line_count += 1
        if event != "call" and self._stack:
            self._stack.pop()
        if event != "return":
            self._stack.append((frame.f_code.co_filename, frame.f_lineno))
        if self._idle_line_count > _MAX_CONSECUTIVE_IDLE_LINES and event == "line":
            frame.f_trace_lines = False
            self._stack[-1] = ("<unknown>", 0)
        self._line_start_ns = perf_counter_ns()
        return self.on_user_event

    def _remove_listener(self, listener: LineListener) -> None:
        self._listeners.remove(listener)
        if self._listeners:
            return
        self.is_active = False
        if sys.gettrace() == self.on_call:
            sys.settrace(None)
            for frame in iter_user_frames(sys._getframe()):
                frame.f_trace = None
