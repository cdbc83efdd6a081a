"""Tracks the current pass (a model or graph call, a backward pass or an optimizer step) and the current user line."""

import math
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from threading import get_ident
from typing import Any

from gpumem_magic.backends.tensorflow import markers, private
from gpumem_magic.backends.tensorflow.event_collector import EventCollector
from gpumem_magic.backends.tensorflow.variable_scanner import VariableScanner
from gpumem_magic.builder.sources import CodeLocation
from gpumem_magic.builder.spans import Span
from gpumem_magic.capture.backend import CaptureContext
from gpumem_magic.trace.model import NO_LAYER, Phase

LOSS_SPAN = Span(Phase.FORWARD)  # follows a call under a tape

_EVENTS_PER_TENSOR = 8
_MAX_CALLS_PER_STEP = 64  # so that a loop whose tape or gradients never reach an optimizer is sampled too


class LineTracing:
    """Switches the line tracer off inside library calls and in counters-only steps."""

    def __init__(self, context: CaptureContext, on_line_end: Callable[[tuple[CodeLocation, ...]], bool]) -> None:
        self._tracer = context.line_tracer
        self._on_line_end = on_line_end
        self._thread_id = get_ident()  # a trace function is per thread
        self._listener_stack = context.exit_stack.enter_context(ExitStack())
        self._is_listening = False
        self._should_trace = True

    @property
    def is_active(self) -> bool:
        return self._tracer.is_active

    def set_listening(self, should_listen: bool) -> None:
        """The listener is added anew each time, because the tracer has missed calls and returns meanwhile."""
        if should_listen == self._is_listening or get_ident() != self._thread_id:
            return
        self._is_listening = should_listen
        if should_listen:
            self._tracer.add_listener(self._on_line_end, self._listener_stack)
        else:
            self._tracer.set_tracing(True)  # it releases the running frames only while tracing
            self._listener_stack.close()
        self._tracer.set_tracing(self._should_trace)

    def set_tracing(self, should_trace: bool) -> bool:
        """Return the previous setting."""
        if get_ident() != self._thread_id:
            return False
        was_tracing, self._should_trace = self._should_trace, should_trace
        self._tracer.set_tracing(should_trace)
        return was_tracing

    @contextmanager
    def pause_tracing(self) -> Iterator[None]:
        was_tracing = self.set_tracing(False)
        try:
            yield
        finally:
            self.set_tracing(was_tracing)


class PassTracker:
    """While one thread is in a pass, calls from other threads, such as tf.data's, are not tracked."""

    def __init__(
        self, context: CaptureContext, scanner: VariableScanner, collector: EventCollector, lines: LineTracing
    ) -> None:
        self.scanner, self.collector, self.lines = scanner, collector, lines
        self.optimizer_step_count = 0
        self.training_thread_id = get_ident()
        self.thread_id: int | None = None  # of the thread that is in a pass
        self.phase = Phase.OTHER  # of the eager pass
        self.layer = NO_LAYER
        self.is_in_graph = False
        self._sources, self._between_pass_callbacks = context.sources, context.between_pass_callbacks
        self._is_evaluation = False
        self._is_mid_step = False
        self._calls_in_step = 0
        self._line_start_tensor_id = self._last_idle_tensor_id = private.generate_tensor_id()

    @property
    def is_tracked_thread(self) -> bool:
        """Whether the calling thread is in a pass that is still tracked."""
        return self.thread_id == get_ident()

    def should_track_eager_call(self) -> bool:
        return private.is_eager() and self.should_track_call()

    def should_track_call(self) -> bool:
        """A call from the training thread preempts another thread's inference pass."""
        thread_id = get_ident()
        if self.thread_id not in (None, thread_id) and self._is_evaluation and thread_id == self.training_thread_id:
            self.thread_id, self.phase, self.is_in_graph = None, Phase.OTHER, False
            self.collector.add_marker(markers.GraphRun(None))
            self.set_layer(NO_LAYER)
        return not self.is_in_graph and self.thread_id in (None, thread_id)

    def set_layer(self, layer: int) -> None:
        self.layer = layer
        self.collector.add_marker(layer)

    def update_sampling(self, span: Span, input_shapes: list[tuple[int, ...]]) -> None:
        """Decide, before an outermost call, whether it is detailed."""
        collector = self.collector
        collector.schedule.observe_call(span.called_layer, sum(map(math.prod, input_shapes)))
        begins_step = not self._is_mid_step or self._calls_in_step >= _MAX_CALLS_PER_STEP
        self._calls_in_step = 1 if begins_step else self._calls_in_step + 1
        collector.begin_pass(begins_step=begins_step, is_evaluation=span.is_evaluation)
        self.lines.set_listening(not collector.is_counters_only)

    def mark_inputs(self, inputs: list[Any]) -> None:
        if self.collector.is_counters_only:
            return
        sizes = tuple(
            (private.shorten_device_name(value.device), value.shape.num_elements() * value.dtype.size)
            for value in inputs
            if isinstance(value, private.EagerTensor)
        )
        if sizes:
            self.collector.add_marker(markers.Inputs(sizes))

    def begin_pass(self, span: Span) -> Callable[[Span], None]:
        """Return a function that ends the pass, and takes the span that follows it."""
        is_outermost, outer_phase = self.thread_id is None, self.phase
        if is_outermost:
            self._is_evaluation = span.is_evaluation
            if not self.collector.is_counters_only and (span.phase == Phase.FORWARD or not self.lines.is_active):
                span = span._replace(stack=self._sources.intern_frame_stack(sys._getframe()))
        self.thread_id, self.phase = get_ident(), span.phase
        self.collector.add_marker(span)

        def end_pass(next_span: Span) -> None:
            self.phase = outer_phase
            if next_span.after_optimizer:
                self.optimizer_step_count += 1
                self.training_thread_id = get_ident()
            if is_outermost:
                self._end_outermost_pass(next_span)
            else:
                self.collector.add_marker(next_span)

        return end_pass

    def end_line(self, locations: tuple[CodeLocation, ...]) -> bool:
        """Return whether the line created a tensor."""
        previous_id, self._line_start_tensor_id = self._line_start_tensor_id, private.generate_tensor_id()
        if self._line_start_tensor_id == previous_id + 1:
            return False
        self.collector.add_marker(markers.LineEnd(self._sources.intern_call_site(list(reversed(locations)))))
        if self.thread_id is None:
            self._run_idle_tasks()
        return True

    def scan_variables(self, *, only_if_due: bool = False) -> None:
        if self.scanner.needs_scan or not only_if_due:
            with self.lines.pause_tracing():
                previous_count = len(self.scanner.records)
                self.scanner.scan_variables()
                self.collector.add_marker(markers.LiveVariables(self.scanner.records[previous_count:]))

    def _end_outermost_pass(self, next_span: Span) -> None:
        self.thread_id = None
        self.collector.end_pass()
        self.collector.add_marker(next_span)
        awaits_optimizer = next_span.after_backward and not next_span.after_optimizer and self.optimizer_step_count > 0
        self._is_mid_step = next_span.phase == Phase.FORWARD or awaits_optimizer
        self.scan_variables(only_if_due=True)
        self._run_idle_tasks()

    def _run_idle_tasks(self) -> None:
        previous_id, self._last_idle_tensor_id = self._last_idle_tensor_id, private.generate_tensor_id()
        self.collector.add_estimated_events(_EVENTS_PER_TENSOR * (self._last_idle_tensor_id - previous_id))
        self.collector.read_events_if_due()
        for callback in self._between_pass_callbacks:
            callback()
