"""Decodes one device's blocks and segments from a complete snapshot, with vectorized operations on columns.

IncrementalDecoder is over twice as slow and does not validate its input, so it decodes only the segment actions here.
Both take block sizes from AllocatorSettings.
"""

from array import array
from dataclasses import dataclass
from itertools import repeat
from operator import index
from typing import Any

import numpy as np

from gpumem_magic.allocators.settings import SMALL_REQUEST_BYTES, AllocatorSettings
from gpumem_magic.builder.trace_builder import TraceBuilder
from gpumem_magic.importers.torch_snapshot.incremental import IncrementalDecoder
from gpumem_magic.importers.torch_snapshot.schema import (
    BLOCK_SIZE_KEY,
    INVERSE_SEGMENT_ACTION,
    Entry,
    iter_values,
    read_column,
)
from gpumem_magic.importers.validation import MAX_BLOCK_BYTES, check_range
from gpumem_magic.trace.model import NEVER_FREED, Blocks, Segments
from gpumem_magic.trace.table import Column

_ALLOC, _FREE_REQUESTED, _FREE_COMPLETED, _SEGMENT, _OOM, _MARKER, _UNKNOWN = range(7)
_ACTION_CODES = {
    "alloc": _ALLOC,
    "free_requested": _FREE_REQUESTED,
    "free_completed": _FREE_COMPLETED,
    "free": _FREE_COMPLETED,
    "oom": _OOM,
    **dict.fromkeys(INVERSE_SEGMENT_ACTION, _SEGMENT),
    **dict.fromkeys(("snapshot", "annotate"), _MARKER),
}
_MAX_ADDRESS = 1 << 57  # no processor has a larger address space
_MAX_BOUNDARY_CANDIDATES = 2_048  # the number that fits in the largest unsplit remainder


@dataclass(frozen=True)
class DeviceHistory:
    blocks: Blocks
    source_entries: list[Entry]  # for each block, the entry or final block that describes its allocation, or {}
    segments: Segments
    time_us: Column  # for each event; 0 if unknown
    free_entries: list[Entry]
    freed_rows: Column  # for each of `free_entries`, its row in `blocks`
    oom_entries: list[tuple[int, Entry]]  # event and entry
    has_frames: bool  # in the history entries
    has_private_pools: bool
    has_gaps: bool  # the entries do not lead to the final state
    has_unknown_actions: bool


def decode_history(entries: list[Entry], final_segments: list[Entry], settings: AllocatorSettings) -> DeviceHistory:
    def take_entries(rows: Column) -> list[Entry]:
        return list(map(entries.__getitem__, rows.tolist()))

    action_names = iter_values(entries, "action")
    action = np.fromiter(map(_ACTION_CODES.get, action_names, repeat(_UNKNOWN)), np.int8, len(entries))
    address = check_range("addresses", read_column(entries, "addr"), _MAX_ADDRESS)
    if _FREE_COMPLETED not in action:  # omitted with skip_actions
        action[action == _FREE_REQUESTED] = _FREE_COMPLETED
    is_event = action <= _OOM
    # A free that completes immediately is one event.
    is_event[1:] &= ~(
        (action[1:] == _FREE_COMPLETED) & (action[:-1] == _FREE_REQUESTED) & (address[1:] == address[:-1])
    )
    event = is_event.astype(np.int64).cumsum()
    time_us = np.append(0, read_column(take_entries(np.flatnonzero(is_event)), "time_us").clip(0))
    check_range("times", time_us, 1 << 62)
    gap_event = len(time_us)  # an extra event that reconciles the history with the final state

    first_rows, free_rows, alloc_event, free_event, reuse_event = _compute_lifetimes(action, address, event)
    first_entries = take_entries(first_rows)
    requested_bytes = check_range("sizes", read_column(first_entries, "size"), MAX_BLOCK_BYTES)
    sizes, inverse = np.unique(requested_bytes, return_inverse=True)
    size_bytes = np.array([settings.round_size(size) for size in sizes.tolist()], dtype=np.int64)[inverse]
    has_block_sizes = bool(first_entries) and BLOCK_SIZE_KEY in first_entries[0]
    if has_block_sizes:
        size_bytes = check_range("sizes", read_column(first_entries, BLOCK_SIZE_KEY), MAX_BLOCK_BYTES)
    stream = read_column(first_entries, "stream")
    traced = Blocks(alloc_event, free_event, address[first_rows], size_bytes, stream, reuse_event, requested_bytes)
    for row in np.flatnonzero(alloc_event == 0).tolist():
        first_entries[row] = {}  # it is a free, so its frames do not describe the allocation

    segment_rows = np.flatnonzero(action == _SEGMENT)
    segment_entries = take_entries(segment_rows)
    segments = _decode_segments(segment_entries, event[segment_rows], final_segments, gap_event)
    pool_ids = [*iter_values(final_segments, "segment_pool_id", ()), *iter_values(segment_entries, "pool_id", ())]
    final_blocks, final_entries = _decode_final_blocks(final_segments)
    blocks, final_rows = _merge_final_blocks(traced, final_blocks, gap_event)
    if not has_block_sizes:
        _add_unsplit_remainders(blocks, segments, settings)

    has_frames = any(iter_values(first_entries, "frames"))
    source_entries = first_entries + [{}] * (len(blocks) - len(first_entries))
    for row in np.flatnonzero(final_rows >= 0).tolist():
        final_entry = final_entries[final_rows[row]]
        if not source_entries[row]:
            source_entries[row] = final_entry
        elif not has_frames:  # with context="state", only the final blocks have frames
            source_entries[row] = source_entries[row] | {"frames": final_entry.get("frames", ())}
    event_columns = (blocks.alloc_event, blocks.reuse_event, segments.alloc_event, segments.free_event)
    has_gaps = any(gap_event in column for column in event_columns)

    order, freed_rows = np.argsort(blocks.alloc_event, kind="stable"), np.flatnonzero(free_rows >= 0)
    oom_rows = np.flatnonzero(action == _OOM)
    return DeviceHistory(
        blocks=blocks.take(order),
        source_entries=list(map(source_entries.__getitem__, order.tolist())),
        segments=segments,
        time_us=np.append(time_us, 0) if has_gaps else time_us,
        free_entries=take_entries(free_rows[freed_rows]),
        freed_rows=np.argsort(order)[freed_rows],
        oom_entries=list(zip(event[oom_rows].tolist(), take_entries(oom_rows), strict=True)),
        has_frames=has_frames,
        has_private_pools=any(any(pool_id[:2]) for pool_id in pool_ids),
        has_gaps=has_gaps,
        has_unknown_actions=_UNKNOWN in action,
    )


def _compute_lifetimes(action: Any, address: Column, event: Column) -> tuple[Column, ...]:
    """Return, for each block, the rows of its first entry and its free (or -1), and its alloc, free and reuse event."""
    rows = np.flatnonzero(action <= _FREE_COMPLETED)
    rows = rows[np.argsort(address[rows], kind="stable")]
    action, event = action[rows], event[rows]
    is_new_address = np.diff(address[rows], prepend=-1) != 0
    starts = np.flatnonzero(is_new_address | (action == _ALLOC))
    if not len(starts):
        return (starts,) * 5
    ends, padded_event = np.append(starts[1:], len(rows)), np.append(event, NEVER_FREED)
    # If a free is missing, the next allocation at the same address ends the block.
    next_alloc_event = np.where(np.append(is_new_address, True)[ends], NEVER_FREED, padded_event[ends])
    completion_event = np.minimum.reduceat(np.where(action == _FREE_COMPLETED, event, NEVER_FREED), starts)
    reuse_event = np.minimum(completion_event, next_alloc_event)
    free_indexes = np.minimum.reduceat(np.where(action == _ALLOC, len(rows), np.arange(len(rows))), starts)
    free_event = np.minimum(padded_event[free_indexes], reuse_event)
    alloc_event = np.where(action[starts] == _ALLOC, event[starts], 0)
    order = np.argsort(rows[starts])  # reading entries in their original order has better memory locality
    columns = rows[starts], np.append(rows, -1)[free_indexes], alloc_event, free_event, reuse_event
    return tuple(column[order] for column in columns)


def _decode_segments(entries: list[Entry], events: Column, final_segments: list[Entry], gap_event: int) -> Segments:
    """Rewind `entries` from `final_segments`, because the history can start mid-run, and then replay them."""
    for key, maximum in (("size", MAX_BLOCK_BYTES), ("total_size", MAX_BLOCK_BYTES), ("stream", (1 << 63) - 1)):
        check_range("segments", read_column([*entries, *final_segments], key), maximum)
    check_range("addresses", read_column(final_segments, "address"), _MAX_ADDRESS)
    empty_segments = [
        {
            "address": segment["address"],
            "total_size": segment["total_size"],
            "stream": segment.get("stream", 0),
            "is_expandable": bool(segment.get("is_expandable")),
            "blocks": [],
        }
        for segment in final_segments
    ]
    decoder = IncrementalDecoder(builder := TraceBuilder())
    decoder.sync_with_segments(decoder.rewind_segments(entries, empty_segments))
    for builder.event, entry in zip(events.tolist(), entries, strict=True):
        decoder.apply_segment_action(entry["action"], entry["addr"], entry["size"], entry["stream"])
    builder.event = gap_event
    decoder.sync_with_segments(empty_segments)
    return builder.build_segments()


def _decode_final_blocks(segments: list[Entry]) -> tuple[Blocks, list[Entry]]:
    """Before PyTorch 2.1, a block has no address, and its requested size and frames are under its "history" key."""
    rows, source_entries = array("q"), []
    for segment in segments:
        address, stream = segment["address"], segment.get("stream", 0)
        for block in segment["blocks"]:
            size_bytes, state = block["size"], block["state"]
            address = block.get("address", address)
            if state != "inactive":
                source_entry = block["history"][0] if block.get("history") else block
                requested_bytes = block.get("requested_size") or source_entry.get("real_size", size_bytes)
                free_event = NEVER_FREED if state == "active_allocated" else 0
                rows.extend((0, free_event, address, size_bytes, stream, NEVER_FREED, requested_bytes))
                source_entries.append(source_entry)
            address = index(address) + size_bytes
    blocks = Blocks.from_rows(rows)
    check_range("sizes", np.append(blocks.size_bytes, blocks.requested_bytes), MAX_BLOCK_BYTES)
    check_range("addresses", blocks.address, _MAX_ADDRESS)
    return blocks, source_entries


def _merge_final_blocks(traced: Blocks, final: Blocks, gap_event: int) -> tuple[Blocks, Column]:
    """Return all blocks, and for each its row in `final`, or -1."""
    live_rows = np.flatnonzero(traced.reuse_event == NEVER_FREED)
    _, live_matches, final_matches = np.intersect1d(traced.address[live_rows], final.address, return_indices=True)
    matched_rows, unmatched_rows = live_rows[live_matches], np.delete(live_rows, live_matches)
    traced.size_bytes[matched_rows] = final.size_bytes[final_matches]
    traced.reuse_event[unmatched_rows] = gap_event
    traced.free_event[unmatched_rows] = traced.free_event[unmatched_rows].clip(max=gap_event)
    is_untraced = ~np.isin(np.arange(len(final)), final_matches)
    untraced = final.take(is_untraced)
    untraced.alloc_event[np.isin(untraced.address, traced.address)] = gap_event
    np.maximum(untraced.free_event, untraced.alloc_event, out=untraced.free_event)
    final_rows = np.append(np.full(len(traced), -1), np.flatnonzero(is_untraced))
    final_rows[matched_rows] = final_matches
    return Blocks.concatenate([traced, untraced]), final_rows


def _add_unsplit_remainders(blocks: Blocks, segments: Segments, settings: AllocatorSettings) -> None:
    """Extend each large block to the end of its free block, if the remainder was too small to split off.

    A free block ends at a boundary: the start of a large block or the end of a segment that is live at that event.
    """
    is_large, fixed = blocks.size_bytes > SMALL_REQUEST_BYTES, segments.take(segments.is_expandable == 0)
    rows = np.flatnonzero(is_large & (blocks.reuse_event < NEVER_FREED))  # the final state gives the other sizes
    if not len(rows) or not len(fixed):
        return
    addresses, address_index = np.unique(
        np.append(blocks.address[is_large], fixed.address + fixed.size_bytes), return_inverse=True
    )
    start_event = np.append(blocks.alloc_event[is_large], fixed.alloc_event)
    end_event = np.append(blocks.reuse_event[is_large], fixed.free_event)
    # A key combines a boundary's address index with an event, so that one binary search finds both.
    stride = int(start_event.max()) + 2
    order = np.argsort(address_index * stride + start_event)
    start_keys = (address_index * stride + start_event)[order]
    end_keys = np.maximum.accumulate((address_index * stride + end_event.clip(max=stride - 1))[order])

    sizes, inverse = np.unique(blocks.size_bytes[rows], return_inverse=True)
    min_split_bytes = np.array([settings.get_min_split_bytes(size) for size in sizes.tolist()], dtype=np.int64)[inverse]
    block_end = blocks.address[rows] + blocks.size_bytes[rows]
    candidate = np.searchsorted(addresses, block_end)
    stop = np.searchsorted(addresses, block_end + min_split_bytes.clip(max=1 << 32))
    for _ in range(_MAX_BOUNDARY_CANDIDATES):
        is_pending = candidate < stop
        if not is_pending.any():
            return
        rows, candidate, stop = rows[is_pending], candidate[is_pending], stop[is_pending]
        keys = candidate * stride + blocks.alloc_event[rows]
        boundary = np.searchsorted(start_keys, keys, side="right") - 1
        is_live = (boundary >= 0) & (end_keys[boundary] > keys)
        blocks.size_bytes[rows[is_live]] = addresses[candidate[is_live]] - blocks.address[rows[is_live]]
        candidate = np.where(is_live, stop, candidate + 1)
