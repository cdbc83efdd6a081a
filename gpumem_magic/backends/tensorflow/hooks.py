"""Routes layer calls, backward passes, optimizer steps, graph runs and new variables to the trackers.

Each `enter_` method runs when the user's call starts, and returns a callback for its end, or None.
"""

import sys
import threading
from collections.abc import Callable
from functools import partial
from typing import Any
from weakref import WeakKeyDictionary

from gpumem_magic.backends import keras_introspection
from gpumem_magic.backends.tensorflow import markers, private, runtime
from gpumem_magic.backends.tensorflow.eager_tracker import EagerTracker
from gpumem_magic.backends.tensorflow.graph_tracker import GraphTracker
from gpumem_magic.backends.tensorflow.pass_tracker import PassTracker
from gpumem_magic.builder.sources import CodeLocation
from gpumem_magic.capture.backend import CaptureContext
from gpumem_magic.capture.patches import call_when_imported
from gpumem_magic.capture.wrappers import ExitCallback, wrap_method
from gpumem_magic.interrupts import defer_interrupts
from gpumem_magic.trace.model import NO_LAYER


class CallTracker:
    """Owns the eager and graph trackers, and tracks the Keras loops that call into both."""

    def __init__(self, context: CaptureContext, passes: PassTracker) -> None:
        self.passes = passes
        self.eager = EagerTracker(passes)
        self.graphs = GraphTracker(context, passes)
        self._model_layer = NO_LAYER
        self._epoch = 0

    def enter_variable_init(self, variable: Any, *_args: Any, **_kwargs: Any) -> ExitCallback:
        collector, scanner = self.passes.collector, self.passes.scanner
        return lambda: collector.add_marker(markers.LiveVariables(scanner.register_variable(variable)))

    def enter_model_loop(self, name: str, model: Any, /, *args: Any, **kwargs: Any) -> ExitCallback:
        """`name` is "fit", "evaluate" or "predict"."""
        self._model_layer = self.eager.register_layer(model).index
        was_tracing = self.passes.lines.set_tracing(False)
        exit_step_capture = self.graphs.steps.enter_loop(name, model, args, kwargs)

        def exit_model_loop() -> None:
            exit_step_capture()
            self.passes.lines.set_tracing(was_tracing)
            self.passes.scan_variables(only_if_due=True)

        return exit_model_loop

    def enter_epoch(self, _callbacks: Any, epoch: int, *_args: Any, **_kwargs: Any) -> ExitCallback:
        self._epoch = epoch
        return None

    def enter_batch(self, callbacks: Any, batch: int, *_args: Any, **_kwargs: Any) -> ExitCallback:
        self.passes.training_thread_id = threading.get_ident()
        params = getattr(callbacks, "params", None) or {}
        if params.get("epochs") and params.get("steps"):
            remaining_batches = (params["epochs"] - self._epoch) * params["steps"] - batch
            self.passes.collector.schedule.observe_batch(batch, remaining_batches)
        return None

    def enter_prediction_concat(self, *_args: Any, **_kwargs: Any) -> ExitCallback:
        """Attribute the result to the model, although it is allocated on the line that loaded the inputs."""
        if self.passes.thread_id is not None:
            return None
        self.passes.set_layer(self._model_layer)
        return lambda: self.passes.set_layer(NO_LAYER)


type _HandlerGetter = Callable[[CallTracker], Callable[..., ExitCallback]]


def _get_loop_handler(name: str, tracker: CallTracker) -> Callable[..., ExitCallback]:
    return partial(tracker.enter_model_loop, name)


class Hooks:
    """Installed before the runtime starts, so as to see the call that starts it. Inactive until `tracker` is set."""

    def __init__(self, context: CaptureContext) -> None:
        self.tracker: CallTracker | None = None
        self._exit_stack = exit_stack = context.exit_stack
        self._guard = context.warnings.catch_internal_error("Some layers or phases may be wrong")
        self._lock = threading.RLock()  # the trackers are not thread-safe
        self._op_names_by_callable: WeakKeyDictionary[Any, list[str]] = WeakKeyDictionary()
        exit_stack.callback(setattr, self, "tracker", None)
        self._route_keras_calls(private.LAYER_CALLS, lambda tracker: tracker.eager.enter_layer_call)
        self._route_keras_calls(private.OPTIMIZER_STEPS, lambda tracker: tracker.eager.enter_optimizer_step)
        for name in private.MODEL_LOOP_NAMES:
            targets = [(module_name, class_name, [name]) for module_name, class_name, _ in private.MODEL_LOOPS]
            self._route_keras_calls(targets, partial(_get_loop_handler, name))
        self._route_keras_calls(private.EPOCH_STARTS, lambda tracker: tracker.enter_epoch)
        self._route_keras_calls(private.BATCH_STARTS, lambda tracker: tracker.enter_batch)
        self._route_keras_calls(private.PREDICTION_CONCATS, lambda tracker: tracker.enter_prediction_concat)
        self._route_calls(*private.VARIABLE_INIT, lambda tracker: tracker.enter_variable_init)
        self._route_calls(*private.VARIABLE_ASSIGN_ADD, lambda tracker: tracker.eager.enter_assign_add)
        self._route_calls(*private.TAPE_GRADIENT, lambda tracker: tracker.eager.enter_backward)
        self._route_calls(*private.FUNCTION_DISPATCH, lambda tracker: tracker.graphs.enter_function_dispatch)
        self._route_calls(*private.FUNCTION_CALL, lambda tracker: tracker.graphs.enter_function_call)
        exit_stack.callback(wrap_method(*private.SESSION_RUN, self._enter_session_run, self._guard))
        exit_stack.callback(wrap_method(*private.SESSION_CALLABLE_INIT, self._register_callable, self._guard))
        exit_stack.callback(wrap_method(*private.SESSION_CALLABLE_CALL, self._enter_callable, self._guard))
        exit_stack.callback(private.add_gradient_hook(self._enter_gradient_function))
        exit_stack.callback(private.hide_wrapper_frames())
        exit_stack.callback(private.exclude_from_autograph())

    def end_line(self, locations: tuple[CodeLocation, ...]) -> bool:
        with self._guard, self._lock:
            return bool(self.tracker and self.tracker.passes.end_line(locations))
        return False

    def _route_keras_calls(self, targets: list[private.HookTarget], get_handler: _HandlerGetter) -> None:
        def route_target(module_name: str, class_name: str, function_names: list[str]) -> None:
            if module_name.startswith("keras.") and keras_introspection.get_backend_name() != "tensorflow":
                return
            with defer_interrupts(), self._guard:
                module = sys.modules[module_name]
                for function_name in function_names:
                    self._route_calls(getattr(module, class_name) if class_name else module, function_name, get_handler)

        for target in targets:
            self._exit_stack.callback(call_when_imported(target[0], partial(route_target, *target)))

    def _route_calls(self, owner: Any, name: str, get_handler: _HandlerGetter) -> None:
        self._exit_stack.callback(wrap_method(owner, name, partial(self._enter_call, get_handler), self._guard))

    def _enter_call(self, get_handler: _HandlerGetter, /, *args: Any, **kwargs: Any) -> ExitCallback:
        if not (tracker := self.tracker):
            return None
        with self._lock:
            exit_callback = get_handler(tracker)(*args, **kwargs)
        return partial(self._exit_call, exit_callback) if exit_callback else None

    def _exit_call(self, exit_callback: Callable[[], None]) -> None:
        if self.tracker:  # another thread's call can outlast the recording
            with self._lock:
                exit_callback()

    def _enter_gradient_function(self, tensor_id: int) -> None:
        if self.tracker:
            with self._guard:
                self.tracker.eager.enter_gradient_function(tensor_id)

    def _enter_session_run(
        self, session: Any, _handle: Any, targets: Any, fetches: Any, feeds: Any, *_rest: Any
    ) -> ExitCallback:
        op_names = [*(target.name for target in targets), *(tensor.op.name for tensor in fetches)]
        return self._enter_session_ops(session, op_names, feeds.values())

    def _register_callable(self, session_callable: Any, _session: Any, options: Any) -> None:
        """tf_keras trains through session callables when eager execution is disabled."""
        names = (*options.target, *options.fetch)
        self._op_names_by_callable[session_callable] = [name.partition(":")[0] for name in names]

    def _enter_callable(self, session_callable: Any, *feeds: Any, **_options: Any) -> ExitCallback:
        session = private.get_callable_session(session_callable)
        if session_callable not in self._op_names_by_callable:  # it was created before the recording
            self._op_names_by_callable[session_callable] = [op.name for op in session.graph.get_operations()]
        return self._enter_session_ops(session, self._op_names_by_callable[session_callable], feeds)

    def _enter_session_ops(self, session: Any, op_names: list[str], feeds: Any) -> ExitCallback:
        runtime.register_session(session)
        return self._enter_call(lambda tracker: tracker.graphs.enter_session_run, session.graph, op_names, feeds)
