"""Detect allocations that accumulate from step to step, and their rate."""

from typing import NamedTuple

import numpy as np

from gpumem_magic.analysis.detailed_steps import get_detailed_step_mask, overlaps_counters_only
from gpumem_magic.analysis.device_profile import DeviceProfile
from gpumem_magic.analysis.memory_state import select_live
from gpumem_magic.trace.model import Allocations, Category, Device, Trace
from gpumem_magic.trace.table import Column

_MIN_RETAINED_STEPS = 3  # blocks from the last one or two steps are always still allocated
_MIN_INCREASE_COUNT = 4
_BASELINE_BUCKET_COUNT = 8
_MIN_STEPS_SINCE_ONSET = 32
_ONSET_FRACTION = 0.02  # of the accumulated bytes; a smaller increase of the step-end counter is noise
_MIN_BYTES_PER_STEP = 16 * 1024  # a list of detached losses grows more slowly, and is harmless


class Growth(NamedTuple):
    allocations: Allocations  # the accumulated blocks
    bytes_per_step: int


def detect_growth(profile: DeviceProfile) -> Growth | None:
    device, steps = profile.device, profile.device.steps
    if len(steps) <= _MIN_RETAINED_STEPS:
        return None
    retained = select_retained(device, get_final_event(profile))
    is_counters_only = overlaps_counters_only(device, retained.alloc_event, retained.alloc_event)
    counters_only = retained.take(is_counters_only)
    detailed = retained.take((retained.alloc_event < steps.start_event[-1]) & ~is_counters_only)
    growth = _detect_accumulation(profile, detailed)
    if growth and len(device.counters_only_ranges):  # new peaks select the detailed steps, so their rate is biased
        accumulated = Allocations.concatenate([growth.allocations, counters_only])
        growth = Growth(accumulated, int(accumulated.size_bytes.sum() // _count_growing_steps(device, accumulated)))
    growth = growth or _detect_rising_baseline(device, counters_only) or _detect_growing_tensor(profile)
    return growth if growth and growth.bytes_per_step >= _MIN_BYTES_PER_STEP else None


def select_retained(device: Device, event: int) -> Allocations:
    """Return the blocks that the run allocated and that are live at `event`, except model state and workspaces."""
    live = select_live(device.allocations, event)
    is_state = np.isin(live.category, (Category.PARAMETERS, Category.OPTIMIZER, Category.WORKSPACE))
    return live.take(~is_state & (live.alloc_event > device.sampled_events.event[0]))


def get_final_event(profile: DeviceProfile) -> int:
    """Return an event inside the last step, because a function's local list is freed when the function returns."""
    if profile.fatal_oom:
        return profile.focus.event
    events = profile.device.sampled_events.event  # a counters-only step has none, so use the first one after it
    return int(events[np.searchsorted(events, profile.device.steps.peak_event[-1]).clip(max=len(events) - 1)])


def get_origin_keys(trace: Trace, allocations: Allocations) -> Column:
    """Return one integer per allocation that identifies its stack and layer."""
    return allocations.stack * len(trace.layers) + allocations.layer


def _count_growing_steps(device: Device, accumulated: Allocations) -> int:
    """A block from a counters-only range has that range's last event, so the step-end counters give the onset."""
    steps, ranges = device.steps, device.counters_only_ranges
    first_event = int(accumulated.alloc_event.min())
    first_row = int(np.searchsorted(steps.end_event, first_event, side="right"))
    for range_start_event in ranges.start_event[ranges.last_event == first_event]:
        range_row = int(np.searchsorted(steps.end_event, range_start_event, side="right"))
        end_bytes = steps.end_allocated_bytes[range_row : first_row + 1]
        if len(end_bytes):
            first_row = range_row + _find_onset_row(end_bytes, accumulated)
    return max(1, len(steps) - first_row)


def _detect_accumulation(profile: DeviceProfile, retained: Allocations) -> Growth | None:
    """Find origins whose blocks remain from many steps, unlike those of a warm-up, the current batch or a queue."""
    device = profile.device
    step_ends = device.steps.end_event[get_detailed_step_mask(device)]

    def get_step_indices(events: Column) -> Column:
        return np.searchsorted(step_ends, events, side="right")

    origin_keys = get_origin_keys(profile.trace, retained)
    pairs = np.unique(np.column_stack([origin_keys, get_step_indices(retained.alloc_event)]), axis=0)
    origins, starts, step_counts = np.unique(pairs[:, 0], return_index=True, return_counts=True)
    if not (step_counts >= _MIN_RETAINED_STEPS).any():
        return None
    freed = device.allocations.take(device.allocations.free_event <= get_final_event(profile))
    is_long_lived = get_step_indices(freed.free_event) - get_step_indices(freed.alloc_event) >= _MIN_RETAINED_STEPS
    dequeued = freed.take(is_long_lived & (freed.alloc_event > device.sampled_events.event[0]))
    queue_origins = set(get_origin_keys(profile.trace, dequeued).tolist())
    growing_origins, durations = [], []
    for origin, start, step_count in zip(origins.tolist(), starts, step_counts, strict=True):
        if step_count >= _MIN_RETAINED_STEPS and origin not in queue_origins:
            step_indices = pairs[start : start + step_count, 1]
            intervals = np.diff(step_indices)
            if max(intervals.max(), len(step_ends) - 1 - step_indices[-1]) <= 2 * np.median(intervals):
                growing_origins.append(origin)
                durations.append(step_indices[-1] - step_indices[0] + np.median(intervals))
    if not growing_origins:
        return None
    accumulated = retained.take(np.isin(origin_keys, growing_origins))
    bytes_per_step = int(accumulated.size_bytes.sum() / np.median(durations))
    # Keras's fit loads its data, and later its validation data, on one line. A scalar must not count as a third step.
    bytes_by_step = np.bincount(get_step_indices(accumulated.alloc_event), accumulated.size_bytes)
    is_steady = (bytes_by_step >= min(bytes_per_step / 10, _MIN_BYTES_PER_STEP)).sum() >= _MIN_RETAINED_STEPS
    return Growth(accumulated, bytes_per_step) if is_steady else None


def _detect_rising_baseline(device: Device, counters_only: Allocations) -> Growth | None:
    """Find a leak that is too infrequent to appear in the detailed steps, such as one per validation."""
    end_bytes = device.steps.end_allocated_bytes[1:]
    if not len(counters_only) or len(end_bytes) < _BASELINE_BUCKET_COUNT:
        return None
    since_onset = end_bytes[_find_onset_row(end_bytes, counters_only) :]
    bytes_per_step = _compute_steady_rate(end_bytes, counters_only)
    if not bytes_per_step and len(since_onset) >= _MIN_STEPS_SINCE_ONSET:  # the leak began late in the run
        bytes_per_step = _compute_steady_rate(since_onset, counters_only)
    return Growth(counters_only, bytes_per_step) if bytes_per_step else None


def _compute_steady_rate(end_bytes: Column, accumulated: Allocations) -> int | None:
    """Return the bytes per step if `end_bytes` keeps rising and `accumulated` accounts for that."""
    increases = np.diff([bucket.min() for bucket in np.array_split(end_bytes, _BASELINE_BUCKET_COUNT)])
    is_steady = (increases >= 0).all() and (increases > 0).sum() >= _MIN_INCREASE_COUNT and increases[-2:].any()
    if not is_steady or accumulated.size_bytes.sum() < increases.sum() / 2:
        return None
    since_onset = increases[(increases > _ONSET_FRACTION * increases.sum()).argmax() :]
    return int(since_onset.mean() * _BASELINE_BUCKET_COUNT / len(end_bytes))


def _find_onset_row(end_bytes: Column, accumulated: Allocations) -> int:
    """Return the last row at which `end_bytes` is still at its baseline."""
    is_flat = end_bytes <= end_bytes.min() + _ONSET_FRACTION * accumulated.size_bytes.sum()
    return int(np.flatnonzero(is_flat)[-1])


def _detect_growing_tensor(profile: DeviceProfile) -> Growth | None:
    """Find a tensor that each step reallocates with a larger size, as `cat` does.

    Batches sorted by length grow too, so the input shapes must be constant.
    """
    device, steps = profile.device, profile.device.steps.take(slice(1, -1))
    increases = np.diff(steps.end_allocated_bytes)
    if len(increases) < _MIN_INCREASE_COUNT or len(np.unique(steps.input_shapes)) > 1:
        return None
    early_rate, late_rate = (int(half.sum() / len(half)) for half in np.array_split(increases, 2))
    # The allocator rounds sizes, so the baseline need not rise at every step.
    if (increases > 0).mean() < 0.6 or late_rate < early_rate / 2 or early_rate <= 0:
        return None
    # An unsplit chunk includes the rest of its free block, which can drift, so the requested sizes must grow too.
    first, last = (select_retained(device, int(event) - 1) for event in steps.end_event[[0, -1]])
    if last.requested_bytes.sum() - first.requested_bytes.sum() < increases.sum() / 2:
        return None
    bytes_per_step = int(increases.mean())
    latest = last.take(last.alloc_event >= steps.start_event[-1])
    if profile.has_backward:
        latest = latest.take(latest.category != Category.GRADIENTS)
    large = latest.take(latest.size_bytes >= bytes_per_step * len(increases) / max(1, len(latest)))
    return Growth(large, bytes_per_step) if len(large) and large.size_bytes.sum() >= increases.sum() / 2 else None
