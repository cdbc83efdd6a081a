"""Samples the allocator's counters in a long run, and decides from them when the ring buffer is worth reading.

An *interval* is the time between two samples.
"""

from collections import deque
from contextlib import ExitStack
from dataclasses import dataclass, field, fields, replace
from typing import Any

import numpy as np

from gpumem_magic.backends.pytorch import private
from gpumem_magic.builder.spans import SpanTable
from gpumem_magic.builder.trace_builder import CounterSamples
from gpumem_magic.capture.sampling import CounterLog
from gpumem_magic.capture.wrappers import wrap_method
from gpumem_magic.trace.model import UNKNOWN_PEAK

ENTRIES_PER_ALLOCATION = 3  # alloc, free_requested and free_completed

_EVENTS_PER_ALLOCATION = 2
_ROWS_PER_MERGE, _VALUES_PER_ROW = 3_000, len(fields(CounterSamples))
# Of the ring buffer, for entries after an unread peak. The rest is for the start of its step and the next interval.
_MAX_UNREAD_FRACTION = 0.55


@dataclass
class DeviceCounters:
    peak_allocated_bytes: int = 0
    peak_reserved_bytes: int = 0
    log: CounterLog = field(default_factory=CounterLog)
    merged_samples: list[CounterSamples] = field(default_factory=list)  # older than the rows of `log`
    # As of the latest sample.
    allocation_count: int = 0
    oom_count: int = 0
    sampled_peak_reserved_bytes: int = 0
    unread_peak_start: int | None = None  # `allocation_count` before the latest unread peak or OOM event


class CounterSampler:
    def __init__(self, device_count: int, exit_stack: ExitStack) -> None:
        self.devices = [DeviceCounters() for _ in range(device_count)]
        self.max_interval_allocations = 0
        self._recent_samples: deque[tuple[int, int]] = deque()  # the allocation count of all devices, and the span
        for target in private.PEAK_RESETS:
            exit_stack.callback(wrap_method(*target, self._handle_peak_reset))

    def sample_counters(self, device_indexes: list[int], span: int) -> None:
        """End an interval whose last span is `span`."""
        total_allocation_count = 0
        for index in device_indexes:
            counters, device = self._read_counters(index), self.devices[index]
            allocation_count = counters["allocation"]["all"]["allocated"]
            interval_allocations = max(0, allocation_count - device.allocation_count)
            is_reserved_peak = device.peak_reserved_bytes > device.sampled_peak_reserved_bytes
            is_new_peak = device.log.append_row(
                span,
                _EVENTS_PER_ALLOCATION * interval_allocations,
                device.peak_allocated_bytes,
                device.peak_reserved_bytes if is_reserved_peak else counters["reserved_bytes"]["all"]["current"],
                counters["allocated_bytes"]["all"]["current"],
            )
            if is_new_peak or counters["num_ooms"] > device.oom_count:
                # A later peak replaces an earlier one, so a steady leak never triggers a read.
                device.unread_peak_start = device.allocation_count
            device.allocation_count, device.oom_count = allocation_count, counters["num_ooms"]
            device.sampled_peak_reserved_bytes = device.peak_reserved_bytes
            self.max_interval_allocations = max(self.max_interval_allocations, interval_allocations)
            total_allocation_count += allocation_count
        self._recent_samples.append((total_allocation_count, span))

    def should_read_history(self, buffer_capacity: int) -> bool:
        """Whether an unread peak or OOM event is about to be overwritten in a buffer of `buffer_capacity` entries."""
        max_age = _MAX_UNREAD_FRACTION * buffer_capacity / ENTRIES_PER_ALLOCATION - self.max_interval_allocations
        return any(
            device.unread_peak_start is not None and device.allocation_count - device.unread_peak_start > max_age
            for device in self.devices
        )

    def find_oldest_buffered_span(self, buffer_capacity: int) -> int:
        samples = self._recent_samples
        while len(samples) > 1 and samples[-1][0] - samples[1][0] > len(self.devices) * buffer_capacity // 2:
            samples.popleft()
        return samples[0][1]

    def merge_old_rows(self, spans: SpanTable, first_buffered_span: int) -> None:
        """Merge rows before `first_buffered_span`, whose events have been overwritten, in batches."""
        value_count = _ROWS_PER_MERGE * _VALUES_PER_ROW
        for device in self.devices:
            rows = device.log.rows
            if len(rows) > value_count and rows[value_count] < first_buffered_span:
                device.merged_samples.append(_merge_by_step(CounterSamples.from_rows(rows[:value_count]), spans))
                del rows[:value_count]

    def drain_samples(self, device_index: int) -> CounterSamples:
        """Return and clear the counter samples for `device_index`. Call after reading the memory history."""
        counters, device = self._read_counters(device_index), self.devices[device_index]
        samples = CounterSamples.concatenate([*device.merged_samples, device.log.drain_samples()])
        device.merged_samples, device.unread_peak_start = [], None
        device.allocation_count, device.oom_count = counters["allocation"]["all"]["allocated"], counters["num_ooms"]
        device.log.peak_allocated_bytes = device.peak_allocated_bytes
        device.sampled_peak_reserved_bytes = device.peak_reserved_bytes
        self._recent_samples.clear()
        return samples

    def _read_counters(self, device_index: int) -> dict[str, Any]:
        """This also saves the peaks, because the user's code may reset the allocator's."""
        counters, device = private.get_memory_stats(device_index), self.devices[device_index]
        device.peak_allocated_bytes = max(device.peak_allocated_bytes, counters["allocated_bytes"]["all"]["peak"])
        device.peak_reserved_bytes = max(device.peak_reserved_bytes, counters["reserved_bytes"]["all"]["peak"])
        return counters

    def _handle_peak_reset(self, device_index: int) -> None:
        if 0 <= device_index < len(self.devices):
            self._read_counters(device_index)


def _merge_by_step(samples: CounterSamples, spans: SpanTable) -> CounterSamples:
    """Return one row for each training step. A row with a new peak or a mark stays separate."""
    first_span, last_span = int(samples.span[0]), int(samples.span[-1])
    spans = SpanTable(spans[index] for index in range(first_span, last_span + 1))
    is_step_end = np.isin(samples.span + 1, first_span + spans.find_indexes(lambda span: span.after_optimizer))
    if not is_step_end.any():  # without an optimizer, any row may end a step
        return samples
    is_separate = samples.peak_allocated_bytes != UNKNOWN_PEAK
    is_separate[np.searchsorted(samples.span, first_span + spans.find_indexes(lambda span: span.mark))] = True
    ends = np.flatnonzero(is_step_end | is_separate | np.append(is_separate[1:], True))
    starts = np.append(0, ends[:-1] + 1)
    return replace(
        samples.take(ends),
        event_count=np.add.reduceat(samples.event_count, starts),
        reserved_bytes=np.maximum.reduceat(samples.reserved_bytes, starts),
    )
