"""Per-step memory counters, and their lossy bucketed form, which bounds their size."""

from dataclasses import dataclass, replace

import numpy as np

from gpumem_magic.analysis.detailed_steps import overlaps_counters_only
from gpumem_magic.analysis.device_profile import DeviceProfile
from gpumem_magic.analysis.timeline import sum_live_bytes
from gpumem_magic.trace.downsampling import find_bucket_peaks
from gpumem_magic.trace.model import UNKNOWN_PEAK, Device, Steps
from gpumem_magic.trace.table import Column, Mask, Table

UNKNOWN = UNKNOWN_PEAK
# Stored copies are recognised by these two values, so they are part of the file format.
MAX_EXACT_STEP_COUNT, STEP_BUCKET_COUNT = 20_000, 2_000
BUCKETED_TIME_UNIT_US = 1000


@dataclass(frozen=True, eq=False)
class StepCounters(Table):
    """Row 0 is step 1. A value is exact where its minimum equals its maximum, and any of them may be UNKNOWN."""

    start_event: Column
    end_event: Column  # exclusive
    peak_event: Column  # the step's last event where the peak is UNKNOWN
    peak_bytes: Column
    min_end_bytes: Column  # allocated at the end of the step
    max_end_bytes: Column
    min_reserved_bytes: Column
    max_reserved_bytes: Column
    input_shapes: Column  # index into Device.input_shapes


def get_step_counters(profile: DeviceProfile) -> StepCounters:
    device, steps = profile.device, profile.device.steps
    reserved_bytes = np.where(_find_unknown_reserved(profile), UNKNOWN, steps.peak_reserved_bytes)
    is_exact = (steps.peak_allocated_bytes != UNKNOWN) | (not _has_bucketed_steps(device))
    return StepCounters(
        steps.start_event,
        steps.end_event,
        np.where(steps.peak_allocated_bytes == UNKNOWN, steps.end_event - 1, steps.peak_event),
        steps.peak_allocated_bytes,
        np.where(is_exact, steps.end_allocated_bytes, UNKNOWN),
        steps.end_allocated_bytes,
        np.where(is_exact, reserved_bytes, UNKNOWN),
        reserved_bytes,
        np.where(is_exact, steps.input_shapes, UNKNOWN),
    )


def find_peak_event(profile: DeviceProfile) -> int | None:
    """Return the event of the run's peak. It may be in a counters-only step; None if it is outside all steps."""
    steps = profile.device.steps
    if profile.peak.allocated_bytes == profile.peak_allocated_bytes:
        return profile.peak.event
    (rows,) = np.nonzero(steps.peak_allocated_bytes == profile.peak_allocated_bytes)
    return int(steps.peak_event[rows[0]]) if len(rows) else None


def bucket_counters(counters: StepCounters, required_events: Column, bucket_count: int) -> StepCounters:
    """Replace each step's values by the range in its bucket, which compresses well.

    Steps that contain one of the sorted `required_events` stay exact, and so does the highest peak of each bucket.
    """
    is_exact = _find_exact_steps(counters, counters.peak_bytes, required_events, bucket_count)

    def reduce_column(operation: np.ufunc, column: Column) -> Column:
        return np.where(is_exact, column, _reduce_buckets(operation, column, bucket_count))

    min_shapes, max_shapes = (reduce_column(ufunc, counters.input_shapes) for ufunc in (np.minimum, np.maximum))
    has_unknown_reserved = reduce_column(np.minimum, counters.max_reserved_bytes) == UNKNOWN
    return replace(
        counters,
        peak_event=np.where(is_exact, counters.peak_event, counters.end_event - 1),
        peak_bytes=np.where(is_exact, counters.peak_bytes, UNKNOWN),
        min_end_bytes=reduce_column(np.minimum, counters.min_end_bytes),
        max_end_bytes=reduce_column(np.maximum, counters.max_end_bytes),
        min_reserved_bytes=reduce_column(np.minimum, counters.min_reserved_bytes),
        max_reserved_bytes=np.where(
            has_unknown_reserved, UNKNOWN, reduce_column(np.maximum, counters.max_reserved_bytes)
        ),
        input_shapes=np.where(min_shapes == max_shapes, min_shapes, UNKNOWN),
    )


def bucket_steps(device: Device) -> Device:
    """Like `bucket_counters`, for a stored copy. The file has no minimum, so an unknown peak marks an upper bound."""
    steps = device.steps
    is_exact = _find_exact_steps(steps, steps.peak_allocated_bytes, device.sampled_events.event, STEP_BUCKET_COUNT)
    is_exact &= steps.peak_allocated_bytes != UNKNOWN
    end_bytes, reserved_bytes, shapes = (
        np.where(is_exact, column, _reduce_buckets(np.maximum, column, STEP_BUCKET_COUNT))
        for column in _get_bucketed_columns(steps)
    )
    used_shapes, shapes = np.unique(shapes, return_inverse=True)
    return replace(
        device,
        sampled_events=replace(
            device.sampled_events,
            time_us=device.sampled_events.time_us - device.sampled_events.time_us % BUCKETED_TIME_UNIT_US,
        ),
        steps=replace(
            steps,
            peak_event=np.where(is_exact, steps.peak_event, steps.end_event - 1),
            peak_allocated_bytes=np.where(is_exact, steps.peak_allocated_bytes, UNKNOWN),
            peak_reserved_bytes=reserved_bytes,
            end_allocated_bytes=end_bytes,
            input_shapes=shapes,
        ),
        input_shapes=[device.input_shapes[index] for index in used_shapes],
    )


def _has_bucketed_steps(device: Device) -> bool:
    """Whether `bucket_steps` made `device`. The file has no flag for it, but each bucket then has one value."""
    steps = device.steps
    if len(steps) <= MAX_EXACT_STEP_COUNT or (device.sampled_events.time_us % BUCKETED_TIME_UNIT_US).any():
        return False
    if len(device.input_shapes) == 1 and not np.ptp(steps.end_allocated_bytes[1:]):  # a constant run lost nothing
        return False
    has_no_peak = steps.peak_allocated_bytes == UNKNOWN
    return all(
        (column == _reduce_buckets(np.maximum, column, STEP_BUCKET_COUNT))[has_no_peak].all()
        for column in _get_bucketed_columns(steps)
    )


def _get_bucketed_columns(steps: Steps) -> tuple[Column, Column, Column]:
    return steps.end_allocated_bytes, steps.peak_reserved_bytes, steps.input_shapes


def _find_exact_steps(steps: Steps | StepCounters, peak_bytes: Column, events: Column, bucket_count: int) -> Mask:
    is_exact = np.searchsorted(events, steps.start_event) < np.searchsorted(events, steps.end_event)
    peak_rows = find_bucket_peaks(peak_bytes, bucket_count)
    is_exact[peak_rows[peak_bytes[peak_rows] != UNKNOWN]] = True
    return is_exact


def _reduce_buckets(operation: np.ufunc, column: Column, bucket_count: int) -> Column:
    """For each row, return `operation` over the rows of its bucket. `bucket_count` is at most `len(column)`."""
    bucket = np.arange(len(column)) * bucket_count // len(column)
    reduced: Column = operation.reduceat(column, np.flatnonzero(np.diff(bucket, prepend=-1)))
    return reduced[bucket]


def _find_unknown_reserved(profile: DeviceProfile) -> Mask:
    """Find the steps whose `peak_reserved_bytes` is a placeholder."""
    device, steps = profile.device, profile.device.steps
    if profile.is_replay:  # the allocator model replayed only the detailed steps
        return ~np.isin(steps.peak_event, device.sampled_events.event)
    is_counters_only = overlaps_counters_only(device, steps.start_event + 1, steps.end_event - 1)
    if not device.allocator.has_own_cap:
        return is_counters_only & (steps.peak_reserved_bytes < steps.peak_allocated_bytes)
    # BFC has no counter for its pool. The pool only grows, so its size is known if equal at both ends of a range.
    ranges = device.counters_only_ranges
    end_bytes = np.append(sum_live_bytes(device.segments, ranges.last_event), UNKNOWN)
    start_bytes = np.append(sum_live_bytes(device.segments, ranges.start_event - 1), UNKNOWN)
    range_row = np.searchsorted(ranges.last_event, steps.start_event + 1)
    has_grown: Mask = start_bytes[range_row] != end_bytes[range_row]
    return is_counters_only & has_grown
