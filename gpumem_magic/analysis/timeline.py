"""Allocated and reserved memory over time."""

import re
from dataclasses import dataclass

import numpy as np

from gpumem_magic.trace.downsampling import search_events
from gpumem_magic.trace.model import NEVER_FREED, AddressRanges, Device
from gpumem_magic.trace.table import Column


@dataclass(frozen=True, eq=False)
class Timeline:
    """The totals at each of a device's sampled events."""

    event: Column
    allocated_bytes: Column
    reserved_bytes: Column

    @classmethod
    def from_device(cls, device: Device) -> "Timeline":
        events = device.sampled_events.event
        return cls(events, sum_live_bytes(device.allocations, events), sum_live_bytes(device.segments, events))

    @property
    def peak_event(self) -> int:
        return int(self.event[self.allocated_bytes.argmax()])


def sum_live_bytes(ranges: AddressRanges, events: Column) -> Column:
    totals: Column = sum_live_bytes_by_group(ranges, events, np.zeros(len(ranges), dtype=np.int64), 1)[0]
    return totals


def sum_live_bytes_by_group(ranges: AddressRanges, events: Column, group: Column, group_count: int) -> Column:
    """Return the live bytes with one row per group and one column for each of the sorted `events`."""
    width = len(events) + 1
    # These float sums are exact, because they are integers far below 2**53.
    allocated_bytes, freed_bytes = (
        np.bincount(group * width + search_events(events, column), ranges.size_bytes, group_count * width)
        for column in (ranges.alloc_event, ranges.free_event)
    )
    return (allocated_bytes - freed_bytes).reshape(group_count, width).cumsum(axis=1)[:, :-1].astype(np.int64)


def get_step_numbers(device: Device, events: Column) -> Column:
    """Return the 1-based step of each event, or 0 before the recording and outside any step."""
    rows = np.searchsorted(device.steps.end_event, events, side="right")
    has_started = np.append(device.steps.start_event, NEVER_FREED)[rows] <= events
    return np.where(has_started & (events > device.sampled_events.event[0]), rows + 1, 0)


def parse_dimensions(shapes: str) -> list[int]:
    """Return the dimensions of all of a step's inputs as one flat list."""
    return [int(digits) for digits in re.findall(r"\d{1,15}", shapes)]
