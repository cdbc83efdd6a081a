"""Tracks every module call through `sys.monitoring`. This is the hot path.

Nothing is patched, so no traceback gains a frame. Global module hooks would make torch.compile warn, per-module hooks
would be pickled with their module, and Dynamo guards on every attribute and code object that a module call uses.
"""

import sys
import threading
from collections.abc import Callable
from contextlib import ExitStack
from types import CodeType
from typing import Any

from torch.compiler import is_compiling

from gpumem_magic.backends.pytorch.private import MODULE_CALL_CODE, exclude_from_compile, get_tracing_state
from gpumem_magic.backends.pytorch.tracking.phase_tracker import PhaseTracker

TOOL_NAME = "gpumem-magic"

_TOOL_IDS = (4, 3, 5)  # the others are reserved for debuggers, coverage and profilers


class _ActiveCalls(threading.local):
    def __init__(self) -> None:
        self.stack: list[tuple[int, int, bool, bool]] = []  # frame id, outer layer, should_hook, is_outermost


def monitor_module_calls(tracker: PhaseTracker, exit_stack: ExitStack) -> None:
    switch_layer, thread, hook_policy = tracker.tagger.switch_layer, tracker.tagger.thread, tracker.hook_policy
    find_layer, shared_layers = tracker.namer.layer_by_module_id.get, tracker.namer.shared_layers
    record_call, get_frame, active_calls = hook_policy.called_layers.append, sys._getframe, _ActiveCalls()

    @exclude_from_compile(recursive=True)
    def enter_call(_code: CodeType, _offset: int) -> None:
        is_outermost = not thread.is_in_forward
        if is_outermost and (is_compiling() or get_tracing_state() is not None):
            return
        frame, should_hook = get_frame(1), is_outermost or hook_policy.should_hook_layers
        # Pushed first, so that `leave_call` also cleans up after an interrupt in the rest of this function.
        active_calls.stack.append((id(frame), thread.layer, should_hook, is_outermost))
        arguments = frame.f_locals  # a proxy that copies nothing; a monitoring callback has no other access to them
        module, inputs = arguments["self"], None
        if should_hook:
            inputs, kwargs = arguments["args"], arguments["kwargs"]
            if kwargs:
                inputs = (*inputs, *kwargs.values())
            if is_outermost:
                tracker.enter_forward(module, inputs)
            if len(inputs) == 1 and not kwargs:
                inputs = inputs[0]
        layer = find_layer(id(module)) or tracker.name_unregistered_module(module)
        if layer in shared_layers:
            layer = tracker.name_shared_call(module, layer)
        record_call(layer)
        switch_layer(layer, inputs)

    @exclude_from_compile(recursive=True)
    def leave_call(code: CodeType, _offset: int, result: Any) -> None:
        """`result` is the output or the exception. A call that began before the recording is not on the stack."""
        if code is MODULE_CALL_CODE and (stack := active_calls.stack):
            frame_id, outer_layer, should_hook, is_outermost = stack[-1]
            if frame_id == id(get_frame(1)):
                try:
                    switch_layer(outer_layer, result if should_hook else None)
                finally:
                    stack.pop()
                    if is_outermost:
                        tracker.leave_forward()

    monitoring, events = sys.monitoring, sys.monitoring.events
    tool_id = next((candidate for candidate in _TOOL_IDS if monitoring.get_tool(candidate) is None), _TOOL_IDS[0])
    monitoring.use_tool_id(tool_id, TOOL_NAME)
    exit_stack.callback(monitoring.free_tool_id, tool_id)
    callbacks: dict[int, Callable[..., None]] = {
        events.PY_START: enter_call,
        events.PY_RETURN: leave_call,
        events.PY_UNWIND: leave_call,
    }
    for event, callback in callbacks.items():
        monitoring.register_callback(tool_id, event, callback)
        exit_stack.callback(monitoring.register_callback, tool_id, event, None)
    monitoring.set_events(tool_id, events.PY_UNWIND)  # it is not a local event
    exit_stack.callback(monitoring.set_events, tool_id, events.NO_EVENTS)
    monitoring.set_local_events(tool_id, MODULE_CALL_CODE, events.PY_START | events.PY_RETURN)
    exit_stack.callback(monitoring.set_local_events, tool_id, MODULE_CALL_CODE, events.NO_EVENTS)
