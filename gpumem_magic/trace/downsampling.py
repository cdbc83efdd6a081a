"""Shrinks a trace by keeping fewer events. The memory state at every remaining event is still exact."""

from dataclasses import replace

import numpy as np

from gpumem_magic.trace.model import AddressRanges, Blocks, Device
from gpumem_magic.trace.table import Column, Mask


def search_events(events: Column, targets: Column) -> Column:
    """Return `np.searchsorted(events, targets)`, with a fast path for consecutive `events`."""
    if len(events) and events[-1] - events[0] == len(events) - 1 and (np.diff(events) == 1).all():
        return (targets - events[0]).clip(0, len(events))  # type: ignore[no-any-return]
    return np.searchsorted(events, targets)


def select_live_ranges[R: AddressRanges](ranges: R, events: Column) -> R:
    """Return the rows that occupy their addresses at one or more of the sorted `events`."""
    end_events = ranges.reuse_event if isinstance(ranges, Blocks) else ranges.free_event
    return ranges.take(search_events(events, ranges.alloc_event) < search_events(events, end_events))


def select_events(device: Device, is_selected: Mask) -> Device:
    sampled_events = device.sampled_events.take(is_selected)
    return replace(
        device,
        sampled_events=sampled_events,
        allocations=select_live_ranges(device.allocations, sampled_events.event),
        segments=select_live_ranges(device.segments, sampled_events.event),
    )


def slice_from_event(device: Device, first_event: int) -> Device:
    """Return `device` as if its recording had started at `first_event`."""
    sliced = select_events(device, device.sampled_events.event >= first_event)
    time_us = sliced.sampled_events.time_us
    return replace(
        sliced,
        sampled_events=replace(sliced.sampled_events, time_us=time_us - time_us[0]),
        steps=device.steps.take(device.steps.end_event > first_event + 1),
        autograd_graphs=device.autograd_graphs.take(device.autograd_graphs.start_event > first_event),
        oom_events=[oom for oom in device.oom_events if oom.event > first_event],
        counters_only_ranges=device.counters_only_ranges.take(device.counters_only_ranges.last_event > first_event),
        marks=[mark for mark in device.marks if mark.event >= first_event],
        counter_peak_allocated_bytes=None,
        counter_peak_reserved_bytes=None,
    )


def find_peak_rows(values: Column, starts: Column) -> Column:
    """Return the row of the first maximum in each group of `values`. `starts` increases strictly from 0."""
    group_indexes = np.repeat(np.arange(len(starts)), np.diff(starts, append=len(values)))
    candidates = np.flatnonzero(values == np.maximum.reduceat(values, starts)[group_indexes])
    return candidates[np.searchsorted(candidates, starts)]


def find_bucket_peaks(values: Column, bucket_count: int) -> Column:
    """Return the row of the maximum in each of `bucket_count` equal buckets of `values`."""
    return find_peak_rows(values, np.unique(np.arange(bucket_count) * len(values) // bucket_count))
