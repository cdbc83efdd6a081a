"""Statistics of the free blocks inside the allocator's segments."""

from dataclasses import dataclass, replace

import numpy as np

from gpumem_magic.analysis.timeline import sum_live_bytes
from gpumem_magic.trace.downsampling import search_events, select_live_ranges
from gpumem_magic.trace.model import AddressRanges, Device
from gpumem_magic.trace.table import Column, Table

# An edge is 4 * address + its kind, so edges at one address sort in this order. Even kinds start a free block.
_BLOCK_END, _SEGMENT_END, _SEGMENT_START, _BLOCK_START = range(4)
_NO_EDGE = -1


@dataclass(frozen=True, eq=False)
class FreeBlockStats:
    """One value per event. A block that waits for another stream is neither allocated nor free."""

    free_bytes: Column
    largest_bytes: Column


@dataclass(frozen=True, eq=False)
class _NodeUpdates(Table):
    """The state changes of one level of a segment tree over addresses, sorted by node and event. Nodes end empty."""

    node: Column
    event_index: Column
    first_edge: Column
    last_edge: Column
    largest_bytes: Column  # the largest free block between those edges


def compute_free_block_stats(device: Device, events: Column) -> FreeBlockStats:
    """Build a segment tree bottom-up, with a leaf for each block and segment edge, for all `events` at once.

    Few updates of a node change its parent, so each level has far fewer rows than the one below.
    """
    blocks, segments = select_live_ranges(device.allocations, events), select_live_ranges(device.segments, events)
    blocks = replace(blocks, free_event=blocks.reuse_event)
    updates = _build_leaves(blocks, segments, events)
    while updates.node.any():
        updates = _merge_siblings(updates, len(events) + 1)
    rows = np.searchsorted(updates.event_index, np.arange(len(events)), side="right")
    free_bytes = sum_live_bytes(segments, events) - sum_live_bytes(blocks, events)
    return FreeBlockStats(free_bytes, np.append(0, updates.largest_bytes)[rows])


def _build_leaves(blocks: AddressRanges, segments: AddressRanges, events: Column) -> _NodeUpdates:
    starts, ends = 4 * segments.address + _SEGMENT_START, 4 * (segments.address + segments.size_bytes) + _SEGMENT_END
    first_edge = np.concatenate([4 * blocks.address + _BLOCK_START, starts, ends])
    last_edge = np.concatenate([4 * (blocks.address + blocks.size_bytes) + _BLOCK_END, starts, ends])
    alloc_index = search_events(
        events, np.concatenate([blocks.alloc_event, segments.alloc_event, segments.alloc_event])
    )
    free_index = search_events(events, np.concatenate([blocks.free_event, segments.free_event, segments.free_event]))
    node = np.unique(first_edge, return_inverse=True)[1]
    no_edge, zeros = np.full_like(first_edge, _NO_EDGE), np.zeros_like(node)
    removals = _NodeUpdates(node, free_index, no_edge, no_edge, zeros)
    insertions = _NodeUpdates(node, alloc_index, first_edge, last_edge, zeros)
    updates = _NodeUpdates.concatenate([removals, insertions])  # at one event, the stable sort keeps removals first
    return updates.take(np.argsort(updates.node * (len(events) + 1) + updates.event_index, kind="stable"))


def _merge_siblings(updates: _NodeUpdates, index_count: int) -> _NodeUpdates:
    keys = (updates.node >> 1) * index_count + updates.event_index
    order = np.argsort(keys, kind="stable")
    ends = np.flatnonzero(np.diff(keys[order], append=-1))  # only the last state at each event counts
    is_right = (updates.node[order] & 1).astype(bool)
    # Each child's latest row. Before its first row, that is the final empty row of an earlier node or of the table.
    left, right = (np.maximum.accumulate(np.where(mask, order, -1))[ends] for mask in (~is_right, is_right))
    left_last, right_first = updates.last_edge[left], updates.first_edge[right]
    has_left, has_right = left_last != _NO_EDGE, right_first != _NO_EDGE
    between_bytes = ((right_first >> 2) - (left_last >> 2)) * (has_right & (right_first & 1 > left_last & 1))
    first = np.where(has_left, updates.first_edge[left], right_first)
    last = np.where(has_right, updates.last_edge[right], left_last)
    largest = np.maximum(np.maximum(updates.largest_bytes[left], updates.largest_bytes[right]), between_bytes)
    is_new = np.append(True, (first[1:] != first[:-1]) | (last[1:] != last[:-1]) | (largest[1:] != largest[:-1]))
    rows = order[ends[is_new]]
    return _NodeUpdates(
        updates.node[rows] >> 1, updates.event_index[rows], first[is_new], last[is_new], largest[is_new]
    )
