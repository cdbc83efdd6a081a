"""Lays a simulation's requests out with an allocator model, as the events of a trace."""

from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

from gpumem_magic.allocators.base import Block
from gpumem_magic.allocators.caching import CachingAllocator
from gpumem_magic.allocators.driver import Driver
from gpumem_magic.builder.trace_builder import NO_OWNER, OWNERSHIP, TraceBuilder
from gpumem_magic.errors import SimulationError


class Request(NamedTuple):
    size_bytes: int
    call_site: int


def lay_out_requests(
    requests: Sequence[Request],
    events: Iterable[tuple[int, int, int]],
    ownerships: Mapping[int, int],
    initial_count: int,
) -> TraceBuilder:
    """Each event is a request index (its complement for a free), a span and a layer.

    The first `initial_count` events form the state at the start. Memory is unlimited.
    """
    builder = TraceBuilder()
    allocator = CachingAllocator(Driver(builder=builder))
    blocks: dict[int, Block] = {}
    if not initial_count:
        builder.commit_event()
    for position, (index, builder.span, builder.layer) in enumerate(events, 1):
        if index >= 0:
            block = allocator.allocate(requests[index].size_bytes)
            if not block:
                raise SimulationError("the step needs more memory than the allocator model can address")
            blocks[index] = block
            builder.allocate(block[0], block[1], requests[index].size_bytes, 0, requests[index].call_site)
            builder.blocks[block[0]][OWNERSHIP] = ownerships.get(index, NO_OWNER)
        else:
            block = blocks.pop(~index)
            allocator.free(block)
            builder.release(block[0])
        if position >= initial_count:
            builder.commit_event()
    return builder
