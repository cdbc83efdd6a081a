"""Splits a run's spans into training steps, and builds the tables that are indexed by span."""

from typing import NamedTuple

import numpy as np

from gpumem_magic.builder.spans import SpanTable
from gpumem_magic.builder.trace_builder import SpanStats
from gpumem_magic.trace.downsampling import find_peak_rows
from gpumem_magic.trace.model import UNKNOWN_PEAK, AutogradGraphs, Mark, Phase, Steps
from gpumem_magic.trace.table import Column


class StepSpans(NamedTuple):
    """The range of span indexes of each step."""

    first: Column
    end: Column  # exclusive


def find_step_spans(spans: SpanTable, *, is_truncated: bool) -> StepSpans:
    """A step ends with the optimizer step, or else with backward, or else at the next call of the model."""
    ends = _find_optimizer_step_ends(spans)
    ends = ends if len(ends) else spans.find_indexes(lambda span: span.after_backward)
    calls = spans.find_indexes(lambda span: span.called_layer)
    if not len(ends):
        if not len(calls):
            return StepSpans(calls, calls)
        called_layers = spans.map_values(lambda span: span.called_layer, calls)
        most_called_layer = called_layers[np.bincount(called_layers)[called_layers].argmax()]
        bounds = np.concatenate([[0], calls[called_layers == most_called_layer][1:], [len(spans)]])
        return StepSpans(bounds[:-1], bounds[1:])
    training_calls = spans.find_indexes(lambda span: span.called_layer and not span.is_evaluation)
    if is_truncated and len(training_calls) and training_calls[-1] >= ends[-1]:
        ends = np.append(ends, len(spans))
    return _exclude_evaluation(spans, StepSpans(np.append(0, ends[:-1]), ends), calls, training_calls)


def build_steps(spans: SpanTable, step_spans: StepSpans, stats: SpanStats, end_event: int) -> tuple[Steps, list[str]]:
    """Return one device's statistics for each step, and the distinct input shapes that they refer to."""
    shape_indexes, shapes = _intern_input_shapes(spans, step_spans)
    first_rows, end_rows = np.searchsorted(stats.span, step_spans.first), np.searchsorted(stats.span, step_spans.end)
    # Row 0 is the initial state, so a step without events on this device always has an earlier row to repeat.
    last_rows = np.maximum(end_rows - 1, 0)
    start_events = np.append(stats.start_event, end_event)
    end_allocated = stats.end_allocated_bytes[last_rows]
    peak_event, peak_allocated = start_events[end_rows] - 1, end_allocated.copy()
    peak_reserved = stats.peak_reserved_bytes[last_rows]
    # Split at both ends of every step, because evaluation can run between steps.
    group_starts = np.unique(np.concatenate([[0], first_rows, end_rows, [len(stats)]]))[:-1]
    has_events = end_rows > first_rows
    groups = np.searchsorted(group_starts, first_rows[has_events])
    peak_rows = find_peak_rows(stats.peak_allocated_bytes, group_starts)[groups]
    peak_event[has_events] = stats.peak_event[peak_rows]
    peak_allocated[has_events] = stats.peak_allocated_bytes[peak_rows]
    peak_reserved[has_events] = np.maximum.reduceat(stats.peak_reserved_bytes, group_starts)[groups]
    is_counters_only = np.zeros(len(step_spans.end), dtype=bool)
    is_counters_only[has_events] = np.minimum.reduceat(stats.peak_allocated_bytes, group_starts)[groups] == UNKNOWN_PEAK
    # A row with an unknown peak stayed below the running peak, so a step that reached the running peak is exact.
    running_peak = np.maximum.accumulate(stats.peak_allocated_bytes)[last_rows]
    peak_allocated[is_counters_only & (peak_allocated < running_peak)] = UNKNOWN_PEAK
    steps = Steps(
        start_events[first_rows],
        start_events[end_rows],
        peak_event,
        peak_allocated,
        peak_reserved,
        end_allocated,
        shape_indexes,
    )
    return steps, shapes


def build_autograd_graphs(spans: SpanTable, stats: SpanStats, end_event: int) -> AutogradGraphs:
    """A call built a graph if the forward phase continues after it, for the loss."""
    calls = spans.find_indexes(
        lambda span: span.called_layer and span.phase == Phase.FORWARD and not span.is_evaluation
    )
    loss_spans = spans.find_indexes(lambda span: span.phase == Phase.FORWARD and not span.called_layer)
    calls = calls[np.isin(calls + 1, loss_spans, assume_unique=True)]
    start_events = np.append(stats.start_event, end_event)
    start, end = (start_events[np.searchsorted(stats.span, calls + offset)] for offset in (0, 1))
    rows = np.searchsorted(stats.span, calls).clip(max=len(stats) - 1)
    has_events = (end > start) & (stats.peak_allocated_bytes[rows] != UNKNOWN_PEAK)
    layers = spans.map_values(lambda span: span.called_layer, calls)
    stacks = spans.map_values(lambda span: span.stack, calls)
    return AutogradGraphs(start, end, layers, stacks).take(has_events)


def build_marks(spans: SpanTable, stats: SpanStats, end_event: int) -> list[Mark]:
    """Each mark refers to the last event before it."""
    indexes = spans.find_indexes(lambda span: span.mark).tolist()
    events = np.append(stats.start_event, end_event)[np.searchsorted(stats.span, indexes)] - 1
    return [Mark(max(0, event), spans[index].mark) for index, event in zip(indexes, events.tolist(), strict=True)]


def _find_first_in_steps(span_indexes: Column, step_spans: StepSpans) -> Column:
    """Return the first of `span_indexes` in each step, or -1."""
    candidates = np.append(span_indexes, -1)[np.searchsorted(span_indexes, step_spans.first)]
    return np.where(candidates < step_spans.end, candidates, -1)


def _intern_input_shapes(spans: SpanTable, step_spans: StepSpans) -> tuple[Column, list[str]]:
    """Return an index for the input shapes of each step's first call, and the distinct shapes in order of first use."""
    calls = _find_first_in_steps(spans.find_indexes(lambda span: span.called_layer), step_spans)
    call_codes = np.where(calls < 0, -1, spans.get_distinct_indexes(calls))
    codes, first_steps, inverse = np.unique(call_codes, return_index=True, return_inverse=True)
    shapes = [spans.distinct[code].input_shapes if code >= 0 else "" for code in codes.tolist()]
    distinct_shapes = list(dict.fromkeys(shapes[index] for index in first_steps.argsort()))
    index_by_shape = {shape: index for index, shape in enumerate(distinct_shapes)}
    return np.array([index_by_shape[shape] for shape in shapes], dtype=np.int64)[inverse], distinct_shapes


def _exclude_evaluation(spans: SpanTable, step_spans: StepSpans, calls: Column, training_calls: Column) -> StepSpans:
    """Several no-grad calls of the trained model before a step are validation. One call, or a teacher's, is not."""
    first_training_calls = _find_first_in_steps(training_calls, step_spans)
    step_by_call = np.searchsorted(step_spans.end, calls, "right")
    training_call_by_call = np.append(first_training_calls, -1)[step_by_call]
    is_before_training = calls < training_call_by_call
    called_layers, trained_layers = (
        spans.map_values(lambda span: span.called_layer, indexes[is_before_training])
        for indexes in (calls, training_call_by_call)
    )
    evaluation_steps = step_by_call[is_before_training][called_layers == trained_layers]
    evaluation_counts = np.bincount(evaluation_steps, minlength=len(step_spans.end))
    return StepSpans(np.where(evaluation_counts > 1, first_training_calls, step_spans.first), step_spans.end)


def _find_optimizer_step_ends(spans: SpanTable) -> Column:
    """Optimizers that alternate, as in a GAN, share a step. One that replaces another starts a new step."""
    indexes = spans.find_indexes(lambda span: span.after_optimizer)
    if len({span.after_optimizer for span in spans.distinct} - {0}) <= 1:
        return indexes
    optimizers = spans.map_values(lambda span: span.after_optimizer, indexes).tolist()
    backward_ends = spans.find_indexes(lambda span: span.after_backward)
    backward_counts = np.diff(np.searchsorted(backward_ends, indexes, "right"), prepend=0)  # since the last update
    last_update_by_optimizer = {optimizer: update for update, optimizer in enumerate(optimizers)}
    is_end = np.zeros(len(indexes), dtype=bool)
    step_optimizers: set[int] = set()
    seen_optimizers: set[int] = set()
    for update, (optimizer, backward_count) in enumerate(zip(optimizers, backward_counts, strict=True)):
        is_replacement = (
            backward_count
            and optimizer not in seen_optimizers
            and len(step_optimizers) == 1
            and all(last_update_by_optimizer[other] < update for other in step_optimizers)
        )
        if optimizer in step_optimizers or is_replacement:
            is_end[update - 1], step_optimizers = True, set()
        step_optimizers.add(optimizer)
        seen_optimizers.add(optimizer)
    is_end[-1] = True
    return indexes[is_end]
