"""A device's memory, sampled for the columns of a static chart. `viewer/bands.js` samples in the same way."""

from dataclasses import dataclass

import numpy as np

from gpumem_magic.analysis.device_profile import DeviceProfile
from gpumem_magic.analysis.intervals import compute_intervals
from gpumem_magic.analysis.step_counters import UNKNOWN, get_step_counters
from gpumem_magic.report import palette
from gpumem_magic.report.axes import TimeAxis
from gpumem_magic.trace.downsampling import find_peak_rows
from gpumem_magic.trace.table import Column, Mask, Table

PEAK_LABEL = "step peak (counter)"
END_LABEL = "step end (counter)"
END_BOUND_LABEL = "step end (upper bound)"
UNKNOWN_LABEL = "unknown"
COUNTER_COLORS = {
    END_LABEL: palette.COUNTER_END,
    END_BOUND_LABEL: palette.COUNTER_END_BOUND,
    PEAK_LABEL: palette.COUNTER_PEAK,
}


@dataclass(frozen=True, eq=False)
class Series(Table):
    """Each row lasts until the next one starts. It is a sampled event, or an interval with or without counters."""

    start_position: Column
    timeline_row: Column  # of the profile's timeline; UNKNOWN for an interval
    peak_bytes: Column
    min_end_bytes: Column
    max_end_bytes: Column
    reserved_bytes: Column

    @property
    def is_sampled_event(self) -> Mask:
        return np.not_equal(self.timeline_row, UNKNOWN)

    @property
    def top_bytes(self) -> Column:
        return np.maximum(self.peak_bytes, self.max_end_bytes)

    @property
    def is_peak_unknown(self) -> Mask:
        return np.equal(self.peak_bytes, UNKNOWN)

    def get_counter_bands(self) -> dict[str, tuple[Column, Column]]:
        """Return the bottom and top of each band that intervals are drawn with, by label, lowest first."""
        end_bytes, bound_bytes, top_bytes = (
            np.where(self.is_sampled_event, 0, column.clip(0))
            for column in (self.min_end_bytes, self.max_end_bytes, self.top_bytes)
        )
        bands = {
            END_LABEL: (np.zeros_like(end_bytes), end_bytes),
            END_BOUND_LABEL: (end_bytes, bound_bytes),
            PEAK_LABEL: (bound_bytes, top_bytes),
        }
        return {label: (bottom, top) for label, (bottom, top) in bands.items() if (top > bottom).any()}


def sample_series(
    profile: DeviceProfile, axis: TimeAxis, column_count: int, position_range: tuple[int, int] | None = None
) -> Series:
    """Give each column the highest of the rows that start in it, or else the row that spans it."""
    start, end = position_range or (0, axis.end)
    rows = _merge_rows(profile, axis)
    first_row = np.searchsorted(rows.start_position, start, side="right") - 1
    rows = rows.take(slice(first_row, np.searchsorted(rows.start_position, end)))
    column = (rows.start_position - start).clip(0) * column_count // (end - start)
    first_rows = np.flatnonzero(np.diff(column, prepend=-1))
    used_columns = column[first_rows]
    selected_rows = np.searchsorted(column, np.arange(column_count), side="right") - 1
    reserved_bytes = rows.reserved_bytes[selected_rows]
    heights = 2 * rows.top_bytes + rows.is_sampled_event  # a sampled event wins a tie
    selected_rows[used_columns] = find_peak_rows(heights, first_rows)
    reserved_bytes[used_columns] = np.maximum.reduceat(rows.reserved_bytes, first_rows)
    selected = rows.take(selected_rows)
    columns = Series(
        start - (np.arange(column_count) * (start - end)) // column_count,
        *(selected.timeline_row, selected.peak_bytes, selected.min_end_bytes, selected.max_end_bytes),
        reserved_bytes,
    )
    return columns.take((np.diff(selected_rows, prepend=-1) != 0) | (np.diff(reserved_bytes, prepend=0) != 0))


def _merge_rows(profile: DeviceProfile, axis: TimeAxis) -> Series:
    timeline = profile.timeline
    intervals = compute_intervals(timeline.event, get_step_counters(profile))
    unknown_rows, unknown_ends = np.full(len(intervals), UNKNOWN), np.full(len(timeline.event), UNKNOWN)
    event_rows = Series(
        axis.get_position(timeline.event),
        np.arange(len(timeline.event)),
        timeline.allocated_bytes,
        unknown_ends,
        unknown_ends,
        timeline.reserved_bytes,
    )
    if not len(intervals):
        return event_rows
    interval_rows = Series(
        axis.get_position(intervals.start_event),
        unknown_rows,
        intervals.peak_bytes,
        intervals.min_end_bytes,
        intervals.max_end_bytes,
        intervals.max_reserved_bytes,
    )
    rows = Series.concatenate([event_rows, interval_rows])
    return rows.take(np.argsort(rows.start_position, kind="stable"))
