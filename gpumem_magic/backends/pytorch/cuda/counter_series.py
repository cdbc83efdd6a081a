"""One device's counters over time, and the counters-only trace that is built from them."""

import time
from array import array
from dataclasses import replace
from typing import Any

import numpy as np

from gpumem_magic.builder.attribution import Attribution
from gpumem_magic.builder.spans import SpanTable
from gpumem_magic.builder.steps import build_marks, build_steps, find_step_spans
from gpumem_magic.builder.trace_builder import SpanStats
from gpumem_magic.trace import model
from gpumem_magic.trace.model import NEVER_FREED, NO_STACK, UNKNOWN_PEAK, Category, Device, DeviceInfo, OomEvent
from gpumem_magic.trace.table import Column

_COLUMN_COUNT = 5  # time, span, allocated bytes, reserved bytes, and the allocator's own allocated peak


class CounterSeries:
    """Each row is an event: a sample of the counters, or a new peak since the previous sample."""

    def __init__(self, allocated_bytes: int = 0, reserved_bytes: int = 0) -> None:
        self.is_used = reserved_bytes > 0
        self._rows = array("q")
        self._peak_allocated_bytes, self._peak_reserved_bytes = allocated_bytes, reserved_bytes
        self._reserved_bytes = reserved_bytes
        self._append_row(0, allocated_bytes, reserved_bytes)

    def __len__(self) -> int:
        return len(self._rows) // _COLUMN_COUNT

    def add_counters(self, span: int, counters: dict[str, Any]) -> None:
        allocated, reserved = counters["allocated_bytes"]["all"], counters["reserved_bytes"]["all"]
        current = (allocated["current"], reserved["current"])
        max_allocated_bytes = allocated["peak"] if allocated["peak"] > self._peak_allocated_bytes else current[0]
        max_reserved_bytes = reserved["peak"] if reserved["peak"] > self._peak_reserved_bytes else current[1]
        self._peak_allocated_bytes, self._peak_reserved_bytes = allocated["peak"], reserved["peak"]
        if (max_allocated_bytes, max_reserved_bytes) != current:
            self._append_row(span, max_allocated_bytes, max(max_allocated_bytes, max_reserved_bytes))
        self._append_row(span, *current)
        self._reserved_bytes = reserved["current"]
        self.is_used |= reserved["peak"] > 0

    def reset_peaks(self) -> None:
        """Call before the allocator's peaks are reset, so that the next ones count as new."""
        self._rows[-1] = 0  # the peak in the latest sample does not bound the step that is beginning
        self._peak_allocated_bytes = self._peak_reserved_bytes = 0

    def add_oom_event(self, span: int, rounded_allocated_bytes: int, *, includes_cache: bool) -> int:
        """Return the index of the new event."""
        allocated_bytes = min(rounded_allocated_bytes, self._peak_allocated_bytes, self._reserved_bytes)
        self._append_row(span, allocated_bytes, self._reserved_bytes if includes_cache else allocated_bytes)
        return len(self) - 1

    def build_device(self, spans: SpanTable, name: str, info: DeviceInfo, oom_events: list[OomEvent]) -> Device:
        """At each event the device has one block and one segment, with the sizes of the counters."""
        time_us, span, allocated, reserved, counter_peaks = np.array(self._rows).reshape(-1, _COLUMN_COUNT).T
        events = np.arange(len(span))
        span_stats = SpanStats.from_events(events, span, allocated, reserved)
        steps, input_shapes = build_steps(spans, find_step_spans(spans, is_truncated=False), span_stats, len(events))
        is_peak_exact = [
            counter_peaks[start:end].max(initial=0) <= peak
            for start, end, peak in zip(steps.start_event, steps.end_event, steps.peak_allocated_bytes, strict=True)
        ]
        alloc_event, free_event, zeros, size_bytes, _ = blocks = _build_range_columns(allocated)
        segments = _build_range_columns(reserved)
        phase = spans.map_values(lambda span: span.phase, span[alloc_event])
        step_peaks = np.where(is_peak_exact, steps.peak_allocated_bytes, UNKNOWN_PEAK)
        return Device(
            name=name,
            oom_events=oom_events,
            sampled_events=model.SampledEvents(events, time_us - time_us[0]),
            allocations=model.Allocations(*blocks, free_event, size_bytes, zeros, phase, zeros + Category.OTHER, zeros),
            segments=model.Segments(*segments, is_expandable=np.zeros_like(segments[0])),
            phases=Attribution(spans, [NO_STACK]).build_phases(span_stats),
            steps=replace(steps, peak_allocated_bytes=step_peaks),
            input_shapes=input_shapes,
            marks=build_marks(spans, span_stats, len(events)),
            **vars(info),
        )

    def _append_row(self, span: int, allocated_bytes: int, reserved_bytes: int) -> None:
        time_us = time.perf_counter_ns() // 1000
        self._rows.extend((time_us, span, allocated_bytes, reserved_bytes, self._peak_allocated_bytes))


def _build_range_columns(size_bytes: Column) -> tuple[Column, Column, Column, Column, Column]:
    """Return the columns of AddressRanges, with one row for each run of equal, nonzero `size_bytes`."""
    starts = np.flatnonzero(np.diff(size_bytes, prepend=-1))
    ends, is_nonzero = np.append(starts[1:], NEVER_FREED), size_bytes[starts] > 0
    zeros = np.zeros_like(starts[is_nonzero])
    return starts[is_nonzero], ends[is_nonzero], zeros, size_bytes[starts[is_nonzero]], zeros
