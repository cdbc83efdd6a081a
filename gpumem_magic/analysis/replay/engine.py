"""Run a request sequence through an allocator model."""

from dataclasses import dataclass

import numpy as np

from gpumem_magic.allocators.base import Allocator, AllocatorState, Block, SegmentSnapshot
from gpumem_magic.analysis.replay.request_sequence import (
    ALLOCATE,
    FREE,
    WAIT_FOR_STREAM,
    OperationGroup,
    RequestSequence,
)
from gpumem_magic.builder.trace_builder import TraceBuilder
from gpumem_magic.garbage_collection import pause_gc

_MAX_CACHED_GROUPS = 100  # each entry holds a copy of the free blocks


@dataclass(frozen=True, eq=False)
class ReplayResult:
    sequence: RequestSequence
    blocks: list[Block | None]  # one for each request
    early_reuse_events: dict[int, int]  # by row: a full allocator synchronizes the other streams
    failed_row: int | None
    failed_request_bytes: int  # as the allocator rounds it
    peak_reserved_bytes: int

    @property
    def has_failed_workspace(self) -> bool:
        requests = self.sequence.requests
        workspace_rows = np.flatnonzero(requests.is_workspace * (requests.alloc_event < self.sequence.end_event))
        return not all(self.blocks[row] for row in workspace_rows)

    @property
    def is_successful(self) -> bool:
        return self.failed_row is None


@pause_gc()
def replay_sequence(
    sequence: RequestSequence,
    allocator: Allocator,
    initial_segments: list[SegmentSnapshot] | None,
    *,
    require_workspaces: bool = True,
) -> ReplayResult:
    """Stop at the first failed allocation. If `initial_segments` is None, request the initial blocks again."""
    requests, builder = sequence.requests, allocator.driver.builder or TraceBuilder()
    allocate, free = allocator.allocate, allocator.free
    blocks: list[Block | None] = [None] * len(requests)
    pending_rows: set[int] = set()
    early_reuse_events: dict[int, int] = {}

    def synchronize_streams() -> None:
        for row in sorted(pending_rows):
            if (block := blocks[row]) and requests.reuse_event[row] > builder.event:
                free(block)
                early_reuse_events[row] = builder.event
        pending_rows.clear()

    def run_group(group: OperationGroup) -> int | None:
        """Return the row of the failed request, if any."""
        for kind, row, event, size_bytes, stream in zip(*group.operations.tolist(), strict=True):
            builder.event = event
            if kind == ALLOCATE:
                block = blocks[row] = allocate(size_bytes, stream)
                if not block and (require_workspaces or not requests.is_workspace[row]):
                    return int(row)
            elif kind == FREE:
                if (block := blocks[row]) and row not in early_reuse_events:
                    free(block)
            elif kind == WAIT_FOR_STREAM:
                pending_rows.add(row)
            else:
                allocator.empty_cache()
        return None

    def build_result(failed_row: int | None) -> ReplayResult:
        failed_bytes = 0 if failed_row is None else allocator.round_size(int(requests.requested_bytes[failed_row]))
        peak_reserved_bytes = allocator.driver.peak_reserved_bytes
        return ReplayResult(sequence, blocks, early_reuse_events, failed_row, failed_bytes, peak_reserved_bytes)

    allocator.before_retry, builder.event = synchronize_streams, sequence.first_event
    if initial_segments is not None:
        blocks[: sequence.initial_block_count] = allocator.restore_segments(initial_segments)
    else:
        for row in range(sequence.initial_block_count):
            blocks[row] = allocate(int(requests.requested_bytes[row]), int(requests.stream[row]))
            if not blocks[row]:
                return build_result(row)
    # In the steady state, equal groups return equal blocks, so they are memoized. Stream waits can span groups.
    can_memoize = not allocator.tracks_block_ages and not (requests.free_event < requests.reuse_event).any()
    cache: dict[object, tuple[AllocatorState, list[Block | None]]] = {}
    state = allocator.get_state()
    needs_restore = False  # `state` came from the cache, and `allocator` is not in it yet
    for group in sequence.operation_groups:
        key = (group.pattern, state, *(blocks[row] for row in group.freed_earlier_rows))
        if key in cache:
            (state, blocks[group.new_rows]), needs_restore = cache[key], True
            continue
        if needs_restore:
            allocator.restore_state(state)
        if (failed_row := run_group(group)) is not None:
            return build_result(failed_row)
        previous_state, state, needs_restore = state, allocator.get_state(), False
        has_driver_calls = state.driver_call_count != previous_state.driver_call_count
        if can_memoize and not has_driver_calls and len(cache) < _MAX_CACHED_GROUPS:
            cache[key] = state, blocks[group.new_rows]
        else:
            cache.clear()
    return build_result(None)
