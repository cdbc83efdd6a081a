"""Which steps of a long run have events (detailed steps), and which have only counters."""

import numpy as np

from gpumem_magic.analysis.formatting import join_with_and
from gpumem_magic.trace.model import NEVER_FREED, UNKNOWN_PEAK, Device
from gpumem_magic.trace.table import Column, Mask

_MAX_LISTED_RANGES = 6


def overlaps_counters_only(device: Device, first_events: Column, last_events: Column) -> Mask:
    """Return whether each inclusive event range overlaps a counters-only range."""
    ranges = device.counters_only_ranges
    return np.append(ranges.start_event, NEVER_FREED)[np.searchsorted(ranges.last_event, first_events)] <= last_events


def get_detailed_step_mask(device: Device) -> Mask:
    """A detailed step may start with the last event of a counters-only range."""
    return ~overlaps_counters_only(device, device.steps.start_event + 1, device.steps.end_event - 1)


def get_comparable_peaks(device: Device) -> Column:
    """Return each step's peak, with UNKNOWN_PEAK for counters-only steps except the run's highest.

    Their peaks are known only where they set a new maximum, so statistics over them would be biased upwards.
    """
    peak_bytes = device.steps.peak_allocated_bytes
    is_comparable = get_detailed_step_mask(device) | (peak_bytes == peak_bytes.max(initial=0))
    return np.where(is_comparable, peak_bytes, UNKNOWN_PEAK)


def find_detailed_step_ranges(device: Device) -> list[list[int]]:
    """Return the first and the last step number of each range of consecutive detailed steps."""
    edges = np.flatnonzero(np.diff(get_detailed_step_mask(device), prepend=False, append=False)).reshape(-1, 2)
    return [[start + 1, end] for start, end in edges.tolist()]


def format_detailed_steps(device: Device) -> str:
    """Return text such as "steps 1–24 and 993–1,000 of 1,000", or "" if there is no counters-only range."""
    if not len(device.counters_only_ranges):
        return ""
    labels = [
        f"{first:,}–{last:,}" if last > first else f"{first:,}" for first, last in find_detailed_step_ranges(device)
    ]
    if len(labels) > _MAX_LISTED_RANGES:
        labels[2:-3] = [f"{len(labels) - 5} more ranges"]
    return f"steps {join_with_and(labels)} of {len(device.steps):,}" if labels else "parts of the run"
