"""The unsampled parts of a run, with the totals that are known for them."""

from dataclasses import dataclass, replace

import numpy as np

from gpumem_magic.analysis.step_counters import UNKNOWN, StepCounters
from gpumem_magic.analysis.timeline import Timeline
from gpumem_magic.trace.model import NEVER_FREED
from gpumem_magic.trace.table import Column, Table


@dataclass(frozen=True, eq=False)
class Intervals(Table):
    """Ranges between sampled events, split at step boundaries. Each value occurred in its range, or is UNKNOWN."""

    start_event: Column
    end_event: Column  # exclusive
    peak_bytes: Column
    min_end_bytes: Column
    max_end_bytes: Column
    min_reserved_bytes: Column
    max_reserved_bytes: Column


def compute_intervals(sampled_events: Column, counters: StepCounters) -> Intervals:
    """The viewer's `intervals.js` implements the same function."""
    if sampled_events[-1] - sampled_events[0] < len(sampled_events):
        return Intervals.from_rows([])
    unsampled_starts = sampled_events[:-1][np.diff(sampled_events) > 1] + 1
    starts = np.sort(np.concatenate([unsampled_starts, counters.start_event, counters.end_event]))
    starts = starts[(np.diff(starts, prepend=-1) > 0) & (sampled_events[0] < starts) & (starts < sampled_events[-1])]
    next_samples = sampled_events[np.searchsorted(sampled_events, starts)]
    starts, next_samples = starts[starts < next_samples], next_samples[starts < next_samples]
    ends = np.minimum(next_samples, np.append(starts[1:], NEVER_FREED))

    padded = StepCounters.concatenate([counters, StepCounters.from_rows([NEVER_FREED] * 3 + [UNKNOWN] * 6)])
    step = padded.take(np.searchsorted(counters.end_event, starts, side="right"))
    is_in_step = step.start_event <= starts
    # The last event of a step can be the sampled event that ends a counters-only range, which has the same totals.
    has_end = is_in_step & (step.end_event - 1 <= ends)
    has_peak = is_in_step & (starts <= step.peak_event) & (step.peak_event < ends)
    is_whole_step = has_end & (starts <= step.start_event + 1)
    return Intervals(
        starts,
        ends,
        np.where(has_peak, step.peak_bytes, UNKNOWN),
        np.where(has_end, step.min_end_bytes, UNKNOWN),
        np.where(has_end, step.max_end_bytes, UNKNOWN),
        np.where(is_whole_step, step.min_reserved_bytes, UNKNOWN),
        np.where(is_whole_step, step.max_reserved_bytes, UNKNOWN),
    )


def measure_partial_intervals(intervals: Intervals, counters: StepCounters, timeline: Timeline) -> Intervals:
    """Return those `intervals` that are not a whole step and whose events `timeline` has, with exact peaks."""
    first_rows, end_rows = (
        np.searchsorted(timeline.event, events) for events in (intervals.start_event, intervals.end_event)
    )
    step_rows = np.searchsorted(counters.end_event, intervals.start_event, side="right")
    step_starts, step_ends = (
        np.append(events, NEVER_FREED)[step_rows] for events in (counters.start_event, counters.end_event)
    )
    is_whole_step = (intervals.start_event == step_starts) & (intervals.end_event == step_ends)
    is_selected = ~is_whole_step & (end_rows - first_rows == intervals.end_event - intervals.start_event)
    selected = intervals.take(is_selected)
    if not len(selected):
        return selected
    boundaries = np.column_stack([first_rows[is_selected], end_rows[is_selected]]).ravel()
    peak_bytes, reserved_bytes = (
        np.maximum.reduceat(column, boundaries)[::2] for column in (timeline.allocated_bytes, timeline.reserved_bytes)
    )
    return replace(
        selected, peak_bytes=peak_bytes, min_reserved_bytes=reserved_bytes, max_reserved_bytes=reserved_bytes
    )
