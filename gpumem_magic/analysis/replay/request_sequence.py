"""A recording as a sequence of allocator requests, independent of the addresses that the allocator returned."""

from dataclasses import dataclass, replace
from functools import cached_property
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from gpumem_magic.allocators.base import SegmentSnapshot
from gpumem_magic.allocators.driver import argsort_by_age
from gpumem_magic.analysis.framework_traits import get_traits
from gpumem_magic.analysis.memory_state import select_live
from gpumem_magic.analysis.timeline import sum_live_bytes
from gpumem_magic.trace.downsampling import select_live_ranges
from gpumem_magic.trace.model import NEVER_FREED, AddressRanges, Allocations, Category, Device, OomEvent, Phase, Trace
from gpumem_magic.trace.table import Column, Mask

FREE, EMPTY_CACHE, WAIT_FOR_STREAM, ALLOCATE = range(4)  # in their order within an event

_MIN_GROUP_OPERATIONS = 400  # comparing allocator states must cost less than replaying the group


@dataclass(frozen=True, eq=False)
class Requests(Allocations):
    """One row for each allocator call. `address` and `size_bytes` are the recorded result."""

    is_workspace: Column  # cuDNN's, for one convolution; cuDNN requests less if this fails


class OperationGroup(NamedTuple):
    """The operations of one step, or of several small steps."""

    pattern: int  # equal for groups with the same requests in the same order
    operations: Column  # five rows: kind, row of `requests`, event, size and stream
    new_rows: slice
    freed_earlier_rows: list[int]  # the requests from earlier groups that this group frees


@dataclass(frozen=True, eq=False)
class RequestSequence:
    requests: Requests
    initial_block_count: int  # the first requests are the blocks that were live at the start
    initial_segments: list[SegmentSnapshot] | None  # the layout of those blocks, in the same order
    empty_cache_events: Column
    step_starts: Column
    first_event: int
    end_event: int  # exclusive

    @classmethod
    def from_device(cls, trace: Trace, device: Device, empty_cache_events: Column) -> "RequestSequence":
        """After a fatal OOM, the sequence ends with the failed request."""
        first_event, oom = int(device.sampled_events.event[0]), get_fatal_oom(device)
        initial_blocks, segments = _get_initial_layout(device, first_event)
        new_blocks = device.allocations.take(get_request_mask(device))
        parts = [initial_blocks, _merge_chunks(new_blocks) if device.allocator.has_own_cap else new_blocks]
        if oom:
            block = [oom.event, NEVER_FREED, 0, oom.requested_bytes, oom.stream, NEVER_FREED, oom.requested_bytes]
            parts.append(Allocations.from_rows([*block, oom.layer, Phase.OTHER, Category.TEMPORARIES, oom.stack]))
        blocks = Allocations.concatenate(parts)
        pattern = get_traits(device.framework).convolution_class_pattern
        is_convolution = np.array([bool(pattern.search(layer.class_name)) for layer in trace.layers])
        is_transient = blocks.free_event == blocks.alloc_event + 1
        is_workspace = is_convolution[blocks.layer] & is_transient & (device.source != "estimated")
        requests = Requests(**blocks.get_columns(), is_workspace=is_workspace.astype(np.int64))
        end_event = (oom.event if oom else int(device.sampled_events.event[-1])) + 1
        step_starts = device.steps.start_event
        return cls(requests, len(initial_blocks), segments, empty_cache_events, step_starts, first_event, end_event)

    @cached_property
    def operation_groups(self) -> list[OperationGroup]:
        requests = self.requests
        if not len(requests):
            return []
        kind, row, event = self._list_operations()
        operations = np.stack([kind, row, event, requests.requested_bytes[row], requests.stream[row]])
        starts = np.union1d(0, np.searchsorted(event, self.step_starts))
        steps_per_group = 1 + _MIN_GROUP_OPERATIONS * len(starts) // max(1, len(event))
        edges = np.append(starts[::steps_per_group], len(event))
        first_rows = self.initial_block_count + np.append(0, np.cumsum(kind == ALLOCATE))[edges]
        relative_row = (row - np.repeat(first_rows[:-1], np.diff(edges))).clip(-1)
        signatures = np.column_stack([kind, relative_row, *operations[3:], requests.is_workspace[row]])
        frees_earlier = (kind == FREE) & (relative_row < 0)
        patterns: dict[bytes, int] = {}
        return [
            OperationGroup(
                patterns.setdefault(signatures[start:end].tobytes(), len(patterns)),
                operations[:, start:end],
                slice(*rows),
                row[start:end][frees_earlier[start:end]].tolist(),
            )
            for (start, end), rows in zip(pairwise(edges.tolist()), pairwise(first_rows.tolist()), strict=True)
        ]

    def _list_operations(self) -> tuple[Column, Column, Column]:
        """Return the kind, the row of `requests` and the event of each operation, in order."""
        requests, rows = self.requests, np.arange(len(self.requests))
        is_deferred = requests.free_event < requests.reuse_event
        by_kind = {
            FREE: (rows, requests.reuse_event),
            EMPTY_CACHE: (np.zeros_like(self.empty_cache_events), self.empty_cache_events),
            WAIT_FOR_STREAM: (rows[is_deferred], requests.free_event[is_deferred]),
            ALLOCATE: (rows[self.initial_block_count :], requests.alloc_event[self.initial_block_count :]),
        }
        kind = np.repeat(list(by_kind), [len(events) for _, events in by_kind.values()])
        row, event = (np.concatenate(column) for column in zip(*by_kind.values(), strict=True))
        order = np.argsort(event, kind="stable")[: (event < self.end_event).sum()]
        return kind[order], row[order], event[order]

    @cached_property
    def requested_bytes(self) -> Column:
        """The total requested size of the live blocks at each request."""
        requests = self.requests
        return sum_live_bytes(replace(requests, size_bytes=requests.requested_bytes), requests.alloc_event)

    @property
    def peak_requested_bytes(self) -> int:
        return int(self.requested_bytes.max(initial=0))

    def truncate(self, max_request_count: int) -> "RequestSequence":
        """Keep the first requests, the requests around the peak, and the blocks that are live at either."""
        alloc_events, quarter = self.requests.alloc_event, max_request_count // 4
        if len(alloc_events) - self.initial_block_count <= max_request_count:
            return self
        head_end = self.initial_block_count + 2 * quarter
        window_start = max(head_end, int(self.requested_bytes.argmax()) - quarter)
        events = np.append(alloc_events[:head_end], alloc_events[window_start : window_start + 2 * quarter])
        requests = select_live_ranges(self.requests, np.append(self.first_event, events))
        return replace(self, requests=requests, end_event=int(events[-1]) + 1)


def get_fatal_oom(device: Device) -> OomEvent | None:
    return next((oom for oom in device.oom_events if oom.is_fatal), None)


def get_request_mask(device: Device) -> Mask:
    """Select the rows of `device.allocations` that were requested during the run and before any fatal OOM."""
    alloc_event, oom = device.allocations.alloc_event, get_fatal_oom(device)
    is_in_run = (alloc_event > device.sampled_events.event[0]) & (alloc_event < (oom.event if oom else NEVER_FREED))
    return np.asarray(is_in_run & (alloc_event < device.allocations.reuse_event))


def get_chunk_indices(blocks: Allocations) -> Column:
    """A recording splits XLA's single chunk for a step into consecutive blocks with the same lifetime."""
    is_first = (np.diff(blocks.alloc_event, prepend=-1) != 0) | (np.diff(blocks.free_event, prepend=-1) != 0)
    return np.asarray(np.cumsum(is_first) - 1)


def _merge_chunks(blocks: Allocations) -> Allocations:
    """Return one row for each chunk, with the labels of its largest block."""
    chunk_indices = get_chunk_indices(blocks)
    starts = np.flatnonzero(np.diff(chunk_indices, prepend=-1))
    return replace(
        blocks.take(np.lexsort((-blocks.size_bytes, chunk_indices))[starts]),
        address=np.minimum.reduceat(blocks.address, starts),
        size_bytes=np.add.reduceat(blocks.size_bytes, starts),
        requested_bytes=np.add.reduceat(blocks.requested_bytes, starts),
    )


def _get_initial_layout(device: Device, event: int) -> tuple[Allocations, list[SegmentSnapshot] | None]:
    """Return the blocks at `event` and their segments, or None if lost events made the layout inconsistent."""
    blocks, segments = select_live_ranges(device.allocations, np.array([event])), select_live(device.segments, event)
    blocks = replace(blocks, alloc_event=np.full(len(blocks), event)).take(np.argsort(blocks.address, kind="stable"))
    starts = np.searchsorted(blocks.address, segments.address)
    ends = np.searchsorted(blocks.address + blocks.size_bytes, segments.address + segments.size_bytes, side="right")
    if _has_overlap(blocks) or _has_overlap(segments) or (ends - starts).clip(0).sum() != len(blocks):
        return blocks, None
    snapshots, block_order = [], [np.arange(0)]
    for index in argsort_by_age(segments):
        rows = np.arange(starts[index], ends[index])
        block_order.append(rows)
        ranges = list(zip(blocks.address[rows].tolist(), blocks.size_bytes[rows].tolist(), strict=True))
        address, size_bytes, stream = (
            int(column[index]) for column in (segments.address, segments.size_bytes, segments.stream)
        )
        snapshots.append(SegmentSnapshot(address, size_bytes, stream, bool(segments.is_expandable[index]), ranges))
    return blocks.take(np.concatenate(block_order)), snapshots


def _has_overlap(ranges: AddressRanges) -> bool:
    ranges = ranges.take(np.argsort(ranges.address))
    return bool((np.diff(ranges.address) < ranges.size_bytes[:-1]).any() or not ranges.size_bytes.all())
