"""Tracks graph runs: calls of a `tf.function`, and runs of a `tf.compat.v1` session."""

import sys
import threading
import weakref
from collections.abc import Callable, Iterable
from itertools import takewhile
from typing import Any

import psutil
import tensorflow as tf

from gpumem_magic.backends.tensorflow import markers, private
from gpumem_magic.backends.tensorflow.labeled_graph import LabeledGraph
from gpumem_magic.backends.tensorflow.op_graph import Op, OpGraph, build_function_graph, build_session_graph
from gpumem_magic.backends.tensorflow.pass_tracker import LOSS_SPAN, PassTracker
from gpumem_magic.backends.tensorflow.simulator.step_capture import StepCapture
from gpumem_magic.backends.tensorflow.variable_scanner import VariableRecord
from gpumem_magic.builder.spans import Span, format_shapes
from gpumem_magic.capture.backend import CaptureContext
from gpumem_magic.capture.sampling import DetailTrigger
from gpumem_magic.capture.wrappers import ExitCallback
from gpumem_magic.sizes import MIB
from gpumem_magic.trace.model import Phase

_MAX_CACHED_GRAPHS = 200
_MAX_RSS_GROWTH_BYTES = 48 * MIB  # stopping the profiler takes several times as much
_WATCHDOG_INTERVAL_SECONDS = 0.1
_END_OF_RUN, _END_OF_DATA = markers.GraphRun(None), markers.GraphRun(None, is_end_of_data=True)


class GraphTracker:
    def __init__(self, context: CaptureContext, passes: PassTracker) -> None:
        self._sources, self._warnings, self._passes = context.sources, context.warnings, passes
        self._scanner, self._collector, self._lines = passes.scanner, passes.collector, passes.lines
        self.steps = StepCapture(context, passes)
        self._graphs: dict[object, LabeledGraph] = {}
        self._watchdog = _ProfilerWatchdog(lambda: passes.collector.read_events(is_idle=False))
        context.exit_stack.callback(self._watchdog.close)

    def enter_function_dispatch(self, *_args: Any, **_kwargs: Any) -> ExitCallback:
        """Selecting a `tf.function`'s graph takes hundreds of Python calls, which need no line tracing."""
        if tf.config.functions_run_eagerly() or not self._lines.set_tracing(False):
            return None
        return self._resume_tracing

    def enter_function_call(
        self, eager_context: Any, name: bytes, tensor_inputs: list[Any], num_outputs: int
    ) -> ExitCallback:
        if not self._passes.should_track_eager_call() or self._passes.phase == Phase.OPTIMIZER:
            return None
        if name not in self._graphs:
            self._passes.scan_variables()
            with self._lines.pause_tracing():
                op_graph = build_function_graph(name.decode(), eager_context.get_function_def)
                pairs = zip(op_graph.arguments, self._scanner.find_records_by_handle(tensor_inputs), strict=False)
                self._add_graph(name, op_graph, {op: record for op, record in pairs if record})
        # The arguments come first, then the handles of captured variables.
        graph, inputs = self._graphs[name], list(takewhile(private.is_value_tensor, tensor_inputs))
        step = None
        with self._warnings.catch_internal_error("The step cannot be simulated"):
            step = self.steps.enter_function_call(eager_context, name, tensor_inputs, inputs, graph)
        exit_graph, outer_error = self._enter_graph(graph, inputs), sys.exception()
        if not step:
            return exit_graph

        def exit_step() -> None:
            step.has_failed = sys.exception() is not outer_error
            exit_graph()

        return exit_step

    def enter_session_run(self, session_graph: Any, op_names: Iterable[str], feeds: Iterable[Any]) -> ExitCallback:
        if not self._passes.should_track_call():
            return None
        op_names, feeds = frozenset(op_names), list(feeds)
        if (key := (weakref.ref(session_graph), op_names)) in self._graphs:
            return self._enter_graph(self._graphs[key], feeds)
        self._passes.scan_variables()
        with self._lines.pause_tracing():
            op_graph, records = build_session_graph(session_graph, op_names), self._scanner.scan_graph(session_graph)
            self._add_graph(key, op_graph, {op: records[op.name] for op in op_graph.inputs if op.name in records})
        live_variables = markers.LiveVariables(list(records.values()))
        if not self._graphs[key].is_initializer:
            self._collector.add_marker(live_variables)
        exit_graph = self._enter_graph(self._graphs[key], feeds)

        def exit_session_run() -> None:
            exit_graph()
            self._collector.add_marker(live_variables)

        return exit_session_run

    def _resume_tracing(self) -> None:
        self._lines.set_tracing(True)

    def _add_graph(self, key: object, op_graph: OpGraph, records: dict[Op, VariableRecord]) -> None:
        self._collector.schedule.request_detail(DetailTrigger.NEW_CODE)
        if len(self._graphs) >= _MAX_CACHED_GRAPHS:
            del self._graphs[next(iter(self._graphs))]
        graph = self._graphs[key] = LabeledGraph(op_graph, self._scanner.namer, records)
        for record, layer in graph.accumulator_layers.items():
            record.accumulated_layer = layer

    def _enter_graph(self, graph: LabeledGraph, inputs: list[Any]) -> Callable[[], None]:
        collector, passes = self._collector, self._passes
        span = next_span = outer_span = Span(passes.phase)
        if passes.thread_id is None:
            is_taped, input_shapes = private.is_tape_recording(), list(map(private.get_shape, inputs))
            is_evaluation = not (graph.runs_backward or graph.optimizer_id or is_taped)
            span = Span(Phase.OTHER, 0, graph.called_layer, format_shapes(input_shapes), is_evaluation)
            if graph.runs_backward or not graph.optimizer_id:
                passes.update_sampling(span, input_shapes)
            if graph.called_layer:
                passes.mark_inputs(inputs)
            if is_taped:
                next_span = LOSS_SPAN
            else:
                next_span = Span(Phase.OTHER, after_backward=graph.runs_backward, after_optimizer=graph.optimizer_id)
        end_pass, outer_error, is_detailed = passes.begin_pass(span), sys.exception(), not collector.is_counters_only
        call_site = self._sources.intern_frame_call_site(sys._getframe()) if is_detailed else 0
        collector.add_marker(markers.GraphRun(graph, call_site))
        passes.is_in_graph = True
        if graph.has_loop and is_detailed:
            self._watchdog.arm()

        def exit_graph() -> None:
            self._watchdog.is_armed = False
            if not passes.is_tracked_thread:
                return
            passes.is_in_graph = False
            error = None if sys.exception() is outer_error else sys.exception()
            collector.add_marker(_END_OF_DATA if isinstance(error, tf.errors.OutOfRangeError) else _END_OF_RUN)
            if graph.is_initializer:  # variables created during tracing are allocated only now
                collector.add_marker(markers.LiveVariables(self._scanner.get_live_records()))
            collector.add_estimated_events(graph.event_count)
            end_pass(outer_span if error else next_span)

        return exit_graph


class _ProfilerWatchdog:
    """Bounds the profiler's host memory while a graph loops, during which no hook runs."""

    def __init__(self, read_events: Callable[[], None]) -> None:
        self.is_armed = False
        self._read_events = read_events
        self._stop_event = threading.Event()
        self._thread = threading.Thread(target=self._monitor_rss, name="gpumem-watchdog", daemon=True)

    def arm(self) -> None:
        self.is_armed = True
        if not self._thread.ident:
            self._thread.start()

    def close(self) -> None:
        self._stop_event.set()
        if self._thread.is_alive():
            self._thread.join()

    def _monitor_rss(self) -> None:
        process = psutil.Process()
        baseline_bytes = process.memory_info().rss
        while not self._stop_event.wait(_WATCHDOG_INTERVAL_SECONDS):
            if not self.is_armed:
                baseline_bytes = process.memory_info().rss
            elif process.memory_info().rss > baseline_bytes + _MAX_RSS_GROWTH_BYTES:
                self._read_events()
                baseline_bytes = process.memory_info().rss
