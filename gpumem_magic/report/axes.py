"""Axis positions, ranges and ticks, shared by all charts."""

import numpy as np
from numpy.typing import ArrayLike

from gpumem_magic.analysis.device_profile import DeviceProfile
from gpumem_magic.analysis.intervals import compute_intervals
from gpumem_magic.analysis.step_counters import get_step_counters
from gpumem_magic.sizes import format_bytes
from gpumem_magic.trace.table import Column

_MEAN_WIDTH = 4
_MAX_WIDTH = 120
_HEADROOM = 1.08
_MAX_CEILING_RATIO = 1.7  # to the peak; including a higher ceiling would compress the chart
_MAX_PROJECTION_RATIO = 8  # to the measured range; a simulated peak above it is clipped


class TimeAxis:
    """Maps events to positions. An event's width grows with the bytes allocated or freed just before and after it.

    On a wall-clock axis, startup and data loading would fill most of the chart. With equal widths, the few large
    tensors that form a peak would be one pixel wide.
    """

    def __init__(self, profile: DeviceProfile) -> None:
        events, allocated_bytes = profile.timeline.event, profile.timeline.allocated_bytes
        strides = np.diff(events, append=events[-1] + 1)
        change_bytes = abs(np.diff(allocated_bytes, prepend=allocated_bytes[0], append=allocated_bytes[-1]))
        change_bytes[1:][strides > 1] = 0
        adjacent_bytes = change_bytes[:-1] + change_bytes[1:]
        mean_bytes = max(1, adjacent_bytes.sum() / max(1, (strides == 1).sum()))
        widths = 1 + np.minimum(_MAX_WIDTH, (_MEAN_WIDTH - 1) * adjacent_bytes / mean_bytes).round()
        self._events = np.append(events, events[-1] + 1)
        self._positions = np.append(0, np.where(strides == 1, widths, _MEAN_WIDTH * strides).cumsum())
        self.end = int(self._positions[-1])

    def get_position(self, events: ArrayLike) -> Column:
        """Return the start position of each of `events`."""
        return np.asarray(np.interp(np.asarray(events), self._events, self._positions).round(), dtype=np.int64)

    def get_center(self, event: int) -> float:
        return float(self.get_position([event, event + 1]).mean())


def compute_ceiling(profile: DeviceProfile) -> tuple[int, str] | None:
    """Return the maximum number of bytes that the allocator could reserve, and its label."""
    device, focus, cap_bytes = profile.device, profile.focus, profile.device.allocator.cap_bytes
    if device.allocator.has_own_cap and cap_bytes:
        return cap_bytes, f"pool, {format_bytes(cap_bytes)}"
    if device.limit_bytes:
        label = f"{format_bytes(device.limit_bytes)} limit"
        if cap_bytes is None:
            return device.limit_bytes, label
        return cap_bytes, f"{label}, minus CUDA context"
    if device.total_bytes is None:
        return None
    available_bytes = device.total_bytes - (focus.non_allocator_bytes or 0)
    if cap_bytes is not None and cap_bytes < available_bytes:
        return cap_bytes, f"memory fraction, {format_bytes(cap_bytes)}"
    label = f"{format_bytes(device.total_bytes)} GPU"
    if focus.non_allocator_bytes:
        label += (
            ", minus CUDA context" if focus.other_processes_bytes == 0 else ", minus CUDA context and other processes"
        )
    return available_bytes, label


def compute_axis_max_bytes(profile: DeviceProfile) -> int:
    intervals = compute_intervals(profile.timeline.event, get_step_counters(profile))
    columns = [intervals.peak_bytes, intervals.max_end_bytes]
    columns += [] if profile.device.allocator.preallocates else [intervals.max_reserved_bytes]
    max_bytes = max(profile.peak_footprint_bytes, *(int(column.max(initial=1)) for column in columns))
    if oom_event := profile.focus.oom_event:
        max_bytes = max(max_bytes, min(profile.focus.allocated_bytes + oom_event.requested_bytes, 2 * max_bytes))
    if (ceiling := compute_ceiling(profile)) and ceiling[0] <= _MAX_CEILING_RATIO * max_bytes:
        max_bytes = max(max_bytes, ceiling[0])
    if profile.simulated_profile and (peak_bytes := profile.projected_peak_bytes):
        max_bytes = max(max_bytes, min(peak_bytes, _MAX_PROJECTION_RATIO * max_bytes))
    return int(_HEADROOM * max_bytes)


def compute_byte_ticks(max_bytes: int) -> list[tuple[int, str]]:
    spacing = 1 << max(0, (max_bytes // 6).bit_length())
    return [(size, _format_tick(size)) for size in range(0, max_bytes + 1, spacing)]


def compute_step_ticks(profile: DeviceProfile, axis: TimeAxis, max_count: int) -> list[tuple[int, str]]:
    """Return the start position and label of at most `max_count` evenly spaced steps."""
    start_events = profile.device.steps.start_event
    rows = range(0, len(start_events), len(start_events) // max_count + 1)
    return [(int(axis.get_position(start_events[row])), f"step {row + 1}") for row in rows]


def _format_tick(size_bytes: int) -> str:
    number, unit = format_bytes(size_bytes).split()
    return f"{float(number):g} {unit}" if size_bytes else "0"
