"""The base of the allocator models: free blocks within segments that a driver provides."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable
from typing import NamedTuple

from gpumem_magic.allocators.driver import Driver
from gpumem_magic.allocators.free_blocks import FreeBlocks

type Block = tuple[int, int, FreeBlocks]  # address, size, and the pool that it returns to when freed


class SegmentSnapshot(NamedTuple):
    """A recorded segment with its allocated blocks."""

    address: int
    size_bytes: int
    stream: int
    is_expandable: bool
    blocks: list[tuple[int, int]]  # (address, size), sorted by address


class AllocatorState(NamedTuple):
    """From equal states, one allocator serves the same requests identically."""

    driver_call_count: int
    free_blocks: tuple[tuple[tuple[int, int], ...], ...]  # `by_size` of each pool


class Allocator(ABC):
    tracks_block_ages = False  # if true, its behaviour depends on more than its AllocatorState

    def __init__(self, driver: Driver | None = None) -> None:
        self.driver = driver or Driver()
        self.before_retry: Callable[[], None] = lambda: None
        self._segment_bytes: dict[int, int] = {}  # by address; excludes expandable segments

    @abstractmethod
    def round_size(self, requested_bytes: int) -> int: ...

    @abstractmethod
    def allocate(self, requested_bytes: int, stream: int = 0) -> Block | None:
        """Return None if out of memory."""

    @abstractmethod
    def empty_cache(self) -> None: ...

    @abstractmethod
    def restore_segments(self, segments: list[SegmentSnapshot]) -> list[Block]:
        """Initialize from `segments`, which are sorted oldest first, and return their blocks in that order."""

    @abstractmethod
    def get_pools(self) -> Iterable[FreeBlocks]: ...

    def get_state(self) -> AllocatorState:
        return AllocatorState(self.driver.call_count, tuple(tuple(pool.by_size) for pool in self.get_pools()))

    def restore_state(self, state: AllocatorState) -> None:
        """`state` must be from after the last driver call."""
        for pool, by_size in zip(self.get_pools(), state.free_blocks, strict=False):  # a newer pool has no segment
            pool.reset_to(by_size)

    def free(self, block: Block) -> None:
        block[2].add(block[0], block[1])

    def _add_segment(self, size_bytes: int, stream: int) -> int:
        address = self.driver.assign_address(size_bytes)
        self.driver.reserve(address, size_bytes, stream)
        self._segment_bytes[address] = size_bytes
        return address

    def _find_empty_segments(self, pool: FreeBlocks) -> list[int]:
        """Return their addresses, smallest segment first."""
        return [address for size, address in pool.by_size if self._segment_bytes.get(address) == size]

    def _release_segments(self, pool: FreeBlocks, addresses: Iterable[int]) -> None:
        for address in addresses:
            size_bytes = self._segment_bytes.pop(address)
            pool.remove_range(address, address, address + size_bytes)
            self.driver.release(address, size_bytes)


def restore_blocks(pool: FreeBlocks, start: int, segment: SegmentSnapshot) -> list[Block]:
    """Relocate `segment` to the address `start`, add its free blocks to `pool`, and return its allocated blocks."""
    offset, free_start = start - segment.address, segment.address
    for address, size_bytes in [*segment.blocks, (segment.address + segment.size_bytes, 0)]:
        if address > free_start:
            pool.add(free_start + offset, address - free_start)
        free_start = max(free_start, address + size_bytes)
    return [(address + offset, size_bytes, pool) for address, size_bytes in segment.blocks]


def round_up(size_bytes: int, unit_bytes: int) -> int:
    return -(-size_bytes // unit_bytes) * unit_bytes
