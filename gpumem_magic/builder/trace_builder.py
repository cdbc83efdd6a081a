"""Converts one device's stream of allocator events to tables, in bounded memory."""

from array import array
from bisect import bisect_right, insort
from dataclasses import dataclass, fields
from typing import Any, Self

import numpy as np

from gpumem_magic.trace.downsampling import find_bucket_peaks, find_peak_rows, select_live_ranges
from gpumem_magic.trace.model import NEVER_FREED, NO_LAYER, Blocks, SampledEvents, Segments
from gpumem_magic.trace.table import Column, Table

NO_OWNER = -1
CHUNK_EVENTS = 250_000
_PEAKS_PER_DOWNSAMPLED_CHUNK = 16
_EVENTS_AROUND_NEW_PEAK = 4_000


@dataclass(frozen=True, eq=False)
class LabelledBlocks(Blocks):
    """Blocks with the labels that were current at allocation and at free. TraceBuilder does not interpret them."""

    call_site: Column
    span: Column
    layer: Column
    free_span: Column
    free_layer: Column
    ownership: Column


@dataclass(frozen=True, eq=False)
class SpanStats(Table):
    """One row for each run of events within a span. They are never downsampled, so step statistics are exact."""

    span: Column
    start_event: Column
    peak_event: Column
    peak_allocated_bytes: Column
    peak_reserved_bytes: Column
    end_allocated_bytes: Column

    @classmethod
    def from_events(cls, events: Column, span: Column, allocated_bytes: Column, reserved_bytes: Column) -> Self:
        start_rows = np.flatnonzero(np.diff(span, prepend=-1))
        peak_rows = find_peak_rows(allocated_bytes, start_rows)
        last_rows = np.append(start_rows[1:], len(span)) - 1
        return cls(
            span[start_rows],
            events[start_rows],
            events[peak_rows],
            allocated_bytes[peak_rows],
            np.maximum.reduceat(reserved_bytes, start_rows),
            allocated_bytes[last_rows],
        )


@dataclass(frozen=True, eq=False)
class CounterSamples(Table):
    """The allocator's counters at the end of each interval whose events were not read."""

    span: Column  # the last span of the interval
    event_count: Column  # may be an estimate
    peak_allocated_bytes: Column  # UNKNOWN_PEAK, unless the interval set a new peak
    reserved_bytes: Column
    allocated_bytes: Column


@dataclass(frozen=True)
class RawOomEvent:
    event: int
    requested_bytes: int
    free_bytes: int | None
    call_site: int
    span: int
    layer: int
    details: dict[str, Any]  # further fields of OomEvent


@dataclass
class EventTables:
    sampled_events: SampledEvents
    blocks: LabelledBlocks
    segments: Segments
    span_stats: SpanStats


# Indexes into a row of LabelledBlocks. The first four also apply to a row of Segments.
_COLUMN_NAMES = [column.name for column in fields(LabelledBlocks)]
ALLOC_EVENT, FREE_EVENT, ADDRESS, SIZE, REUSE_EVENT, REQUESTED = map(
    _COLUMN_NAMES.index, ("alloc_event", "free_event", "address", "size_bytes", "reuse_event", "requested_bytes")
)
CALL_SITE, SPAN, LAYER, OWNERSHIP, _FREE_SPAN, _FREE_LAYER = map(
    _COLUMN_NAMES.index, ("call_site", "span", "layer", "ownership", "free_span", "free_layer")
)
IS_EXPANDABLE = -1  # the last column of a row of Segments


class TraceBuilder:
    """Change the allocator state with the methods below, then call `commit_event` to record the changes as one event.

    The first chunk of events and the last two stay complete. The others are downsampled to their peaks and OOM events.
    """

    def __init__(self) -> None:
        self.event = 0  # the index of the uncommitted event
        self.span = 0
        self.layer = NO_LAYER
        self.allocated_bytes = 0
        self.reserved_bytes = 0
        self.blocks: dict[int, list[int]] = {}  # rows of LabelledBlocks by address, until released
        self.segments: dict[int, list[int]] = {}  # rows of Segments by address
        self.oom_events: list[RawOomEvent] = []
        self.counters_only_ranges: list[tuple[int, int]] = []  # rows of CountersOnlyRanges
        self._segment_starts: list[int] = []
        self._released_blocks = array("q")  # flattened rows, which the garbage collector need not traverse
        self._removed_segments: list[list[int]] = []
        self._event_log: list[int] = []  # four values for each event of the open chunk
        self._chunks: list[EventTables] = []
        self._rows_to_keep: list[Column] = []  # for each chunk, the rows of the events that survive downsampling
        self._peak_bytes = 0
        self._next_chunk_to_downsample = 1
        self._skipped_span_stats: list[SpanStats] = []

    @classmethod
    def from_tables(cls, tables: EventTables, oom_events: list[RawOomEvent]) -> Self:
        """Wrap tables that are already complete. The builder accepts no further events."""
        builder = cls()
        builder.event, builder.oom_events, builder._chunks = len(tables.sampled_events), oom_events, [tables]
        return builder

    def commit_event(self, time_us: int = 0) -> None:
        """If `time_us` is 0, the event gets the time of an adjacent event."""
        self._event_log += (time_us, self.allocated_bytes, self.reserved_bytes, self.span)
        self.event += 1

    def allocate(self, address: int, size_bytes: int, requested_bytes: int, stream: int, call_site: int) -> None:
        self.allocated_bytes += size_bytes
        self.blocks[address] = [
            self.event, NEVER_FREED, address, size_bytes, stream, NEVER_FREED, requested_bytes,
            call_site, self.span, self.layer, NEVER_FREED, NO_LAYER, NO_OWNER,
        ]  # fmt: skip

    def free(self, address: int) -> None:
        block = self.blocks[address]
        if block[FREE_EVENT] == NEVER_FREED:
            self.allocated_bytes -= block[SIZE]
            block[FREE_EVENT], block[_FREE_SPAN], block[_FREE_LAYER] = self.event, self.span, self.layer

    def release(self, address: int) -> None:
        """Make the block at `address` reusable, and free it first if necessary."""
        self.free(address)
        block = self.blocks.pop(address)
        block[REUSE_EVENT] = self.event
        self._released_blocks.fromlist(block)

    def add_oom_event(self, requested_bytes: int, free_bytes: int | None, call_site: int, **details: Any) -> None:
        oom = RawOomEvent(self.event, requested_bytes, free_bytes, call_site, self.span, self.layer, details)
        self.oom_events.append(oom)

    def add_segment(self, address: int, size_bytes: int, stream: int, *, is_expandable: bool = False) -> None:
        self.reserved_bytes += size_bytes
        self.segments[address] = [self.event, NEVER_FREED, address, size_bytes, stream, is_expandable]
        insort(self._segment_starts, address)

    def remove_segment(self, address: int) -> None:
        segment = self.segments.pop(address)
        del self._segment_starts[bisect_right(self._segment_starts, address) - 1]
        self.reserved_bytes -= segment[SIZE]
        segment[FREE_EVENT] = self.event
        self._removed_segments.append(segment)

    def map_range(self, start: int, size_bytes: int, stream: int) -> None:
        """Add pages as an expandable segment, merged with the adjacent expandable segments."""
        end = start + size_bytes
        for adjacent in (self.find_segment(start - 1), self.find_segment(end)):
            if adjacent and adjacent[IS_EXPANDABLE]:
                start, end = min(start, adjacent[ADDRESS]), max(end, adjacent[ADDRESS] + adjacent[SIZE])
                self.remove_segment(adjacent[ADDRESS])
        self.add_segment(start, end - start, stream, is_expandable=True)

    def unmap_range(self, start: int, size_bytes: int) -> None:
        """Remove a segment, or a part of one."""
        if size_bytes and (segment := self.find_segment(start)):
            _, _, address, segment_bytes, stream, _ = segment
            self.remove_segment(address)
            for remainder_start, remainder_end in ((address, start), (start + size_bytes, address + segment_bytes)):
                if remainder_start < remainder_end:
                    self.add_segment(remainder_start, remainder_end - remainder_start, stream, is_expandable=True)

    def find_segment(self, address: int) -> list[int] | None:
        index = bisect_right(self._segment_starts, address)
        segment = self.segments[self._segment_starts[index - 1]] if index else None
        return segment if segment and address < segment[ADDRESS] + segment[SIZE] else None

    def build_segments(self) -> Segments:
        recent = Segments.from_rows([*self._removed_segments, *self.segments.values()])
        segments = Segments.concatenate([*(chunk.segments for chunk in self._chunks), recent])
        return segments.take(np.argsort(segments.alloc_event, kind="stable"))

    def compact(self) -> None:
        """Close the open chunk if it is full. Call between batches of events."""
        released_count = len(self._released_blocks) // len(_COLUMN_NAMES)  # one event can release many blocks
        if self._event_log and max(len(self._event_log) // 4, released_count) >= CHUNK_EVENTS:
            self._close_chunk()

    def skip_events(self, samples: CounterSamples) -> None:
        """Record a counters-only range. The caller must then update the state and call `commit_event`."""
        if not len(samples):
            return
        if self._event_log:
            self._close_chunk()
        lengths = samples.event_count.clip(1)
        ends = self.event + np.cumsum(lengths)
        counters = (samples.peak_allocated_bytes, samples.reserved_bytes, samples.allocated_bytes)
        self._skipped_span_stats.append(SpanStats(samples.span.clip(self.span), ends - lengths, ends - 1, *counters))
        self.counters_only_ranges.append((self.event, int(ends[-1])))
        self.event, self.span = int(ends[-1]), max(self.span, int(samples.span[-1]))

    def build_tables(self) -> EventTables:
        """Return all events so far. The builder stays usable."""
        chunks = [*self._chunks, self._build_open_chunk()[0]] if self._event_log else self._chunks
        live_blocks = LabelledBlocks.from_rows([*self.blocks.values()])
        blocks = LabelledBlocks.concatenate([*(chunk.blocks for chunk in chunks), live_blocks])
        sampled_events = SampledEvents.concatenate([chunk.sampled_events for chunk in chunks])
        span_stats = SpanStats.concatenate([*(chunk.span_stats for chunk in chunks), *self._skipped_span_stats])
        time_us = np.maximum.accumulate(sampled_events.time_us)
        return EventTables(
            SampledEvents(sampled_events.event, (time_us - time_us[(time_us > 0).argmax()]).clip(0)),
            blocks.take(np.argsort(blocks.alloc_event, kind="stable")),
            self.build_segments(),
            span_stats.take(np.argsort(span_stats.start_event, kind="stable")),
        )

    def _build_open_chunk(self) -> tuple[EventTables, Column, Column]:
        """Also return the allocated and the reserved bytes at each event."""
        time_us, allocated, reserved, span = np.array(self._event_log, dtype=np.int64).reshape(-1, 4).T
        events = np.arange(self.event - len(span), self.event)
        chunk = EventTables(
            SampledEvents(events, time_us.copy()),
            LabelledBlocks.from_rows(self._released_blocks),
            Segments.from_rows(self._removed_segments),
            SpanStats.from_events(events, span, allocated, reserved),
        )
        return chunk, allocated, reserved

    def _close_chunk(self) -> None:
        chunk, allocated, reserved = self._build_open_chunk()
        events = chunk.sampled_events.event
        should_keep = np.isin(events, [oom.event for oom in self.oom_events])
        should_keep[find_bucket_peaks(allocated, _PEAKS_PER_DOWNSAMPLED_CHUNK)] = True
        should_keep[reserved.argmax()] = should_keep[-1] = True
        if allocated.max() > self._peak_bytes:
            self._peak_bytes = int(allocated.max())
            should_keep |= abs(events - events[allocated.argmax()]) <= _EVENTS_AROUND_NEW_PEAK
        self._chunks.append(chunk)
        self._rows_to_keep.append(np.flatnonzero(should_keep))
        self._event_log, self._released_blocks, self._removed_segments = [], array("q"), []
        self._downsample_old_chunks()

    def _downsample_old_chunks(self) -> None:
        """`skip_events` can close a small chunk, so the window that stays complete is measured in events."""
        chunks = self._chunks
        while True:
            index = self._next_chunk_to_downsample
            if (
                sum(max(len(later.sampled_events), len(later.blocks)) for later in chunks[index + 1 :])
                < 2 * CHUNK_EVENTS
            ):
                return
            chunk = chunks[index]
            chunk.sampled_events = chunk.sampled_events.take(self._rows_to_keep[index])
            # A range from an earlier chunk is live at the previous chunk's last event, which is always kept.
            events = np.append(chunks[index - 1].sampled_events.event[-1], chunk.sampled_events.event)
            chunk.blocks = select_live_ranges(chunk.blocks, events)
            chunk.segments = select_live_ranges(chunk.segments, events)
            self._next_chunk_to_downsample += 1
