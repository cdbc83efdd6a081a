"""A model of TensorFlow's best-fit with coalescing (BFC) allocator, following bfc_allocator.cc and gpu_device.cc."""

from collections.abc import Iterable, Iterator

from gpumem_magic.allocators.base import Allocator, Block, SegmentSnapshot, restore_blocks, round_up
from gpumem_magic.allocators.driver import Driver
from gpumem_magic.allocators.free_blocks import FreeBlocks
from gpumem_magic.sizes import GIB, MIB

MIN_CHUNK_BYTES = 256
FIRST_REGION_BYTES = 2 * MIB  # with memory growth
# TensorFlow 2.22 rounds regions up to this. A pool that thereby exceeds its limit is no longer bounded by it.
PAGE_BYTES = 2 * MIB
_MAX_INTERNAL_FRAGMENTATION_BYTES = 128 * MIB
_BACKOFF_FACTOR = 0.9


class BfcAllocator(Allocator):
    """`driver.capacity_bytes` is the pool's size."""

    def __init__(self, driver: Driver, *, allow_growth: bool) -> None:
        super().__init__(driver)
        self._pool = FreeBlocks()
        self._next_region_bytes = FIRST_REGION_BYTES if allow_growth else max(driver.capacity_bytes, MIN_CHUNK_BYTES)

    def round_size(self, requested_bytes: int) -> int:
        return round_chunk_size(requested_bytes)

    def allocate(self, requested_bytes: int, stream: int = 0) -> Block | None:
        size, pool = round_chunk_size(requested_bytes or 1), self._pool
        free_block = pool.take_best_fit(size) or self._add_region(size) or self._collect_garbage_and_add_region(size)
        if not free_block:
            return None
        address, block_bytes = free_block
        if not should_split(size, block_bytes):
            return address, block_bytes, pool
        pool.add(address + size, block_bytes - size)
        return address, size, pool

    def get_pools(self) -> Iterable[FreeBlocks]:
        return [self._pool]

    def empty_cache(self) -> None:
        self._release_segments(self._pool, self._find_empty_segments(self._pool))

    def restore_segments(self, segments: list[SegmentSnapshot]) -> list[Block]:
        for size_bytes in sorted(segment.size_bytes for segment in segments):
            self._advance_region_size(size_bytes)
        blocks = []
        for segment in segments:
            blocks += restore_blocks(self._pool, self._add_segment(segment.size_bytes, 0), segment)
        return blocks

    def _add_region(self, size_bytes: int) -> tuple[int, int] | None:
        available_bytes = (self.driver.capacity_bytes - self.driver.reserved_bytes) // MIN_CHUNK_BYTES * MIN_CHUNK_BYTES
        if size_bytes > available_bytes:
            return None
        region_bytes = min(self._advance_region_size(size_bytes), available_bytes)
        return self._add_segment(region_bytes, 0), region_bytes

    def _advance_region_size(self, size_bytes: int) -> int:
        """Return the size of a new region. It doubles afterwards, unless `size_bytes` has already forced it to."""
        if size_bytes <= self._next_region_bytes:
            self._next_region_bytes *= 2
            return self._next_region_bytes // 2
        while size_bytes > self._next_region_bytes:
            self._next_region_bytes *= 2
        return self._next_region_bytes

    def _collect_garbage_and_add_region(self, size_bytes: int) -> tuple[int, int] | None:
        empty_bytes = sum(self._segment_bytes[address] for address in self._find_empty_segments(self._pool))
        if not self.driver.can_reserve(size_bytes - empty_bytes):
            return None
        self.empty_cache()
        return self._add_region(size_bytes)


def round_chunk_size(requested_bytes: int) -> int:
    return round_up(requested_bytes, MIN_CHUNK_BYTES)


def should_split(rounded_bytes: int, free_block_bytes: int) -> bool:
    """Whether the remainder of a free block stays free, instead of becoming part of the allocated chunk."""
    return free_block_bytes - rounded_bytes >= min(rounded_bytes, _MAX_INTERNAL_FRAGMENTATION_BYTES)


def iter_region_sizes(chunk_bytes: int, capacity_bytes: int) -> Iterator[int]:
    """Yield the possible sizes of a new region for `chunk_bytes`. They double, and back off while the driver fails."""
    requested_bytes = FIRST_REGION_BYTES
    while requested_bytes < 2 * capacity_bytes:
        size_bytes = min(requested_bytes, capacity_bytes // MIN_CHUNK_BYTES * MIN_CHUNK_BYTES)
        while size_bytes >= max(chunk_bytes, FIRST_REGION_BYTES):
            yield size_bytes
            size_bytes = round_chunk_size(int(size_bytes * _BACKOFF_FACTOR))
        requested_bytes *= 2


def get_headroom_bytes(free_bytes: int, capability_major: int) -> int:
    """Return what TensorFlow leaves outside its pool for libraries such as cuDNN, given `free_bytes` at startup."""
    if free_bytes < 2 * GIB:
        return 225 * MIB
    return {7: 1050, 8: 1536}.get(capability_major, 500 if capability_major < 7 else 1800) * MIB


def compute_pool_bytes(free_bytes: int, capability_major: int) -> int:
    """Return the pool size on a GPU that has `free_bytes` at startup."""
    return (free_bytes - get_headroom_bytes(free_bytes, capability_major)) // PAGE_BYTES * PAGE_BYTES


def compute_required_free_bytes(pool_bytes: int, capability_major: int) -> int:
    """Return the minimum free memory that gives `pool_bytes`. More can give less, as the headroom jumps at 2 GiB."""
    pool_bytes = round_up(pool_bytes, PAGE_BYTES)
    return pool_bytes + get_headroom_bytes(pool_bytes + get_headroom_bytes(0, 0), capability_major)


def estimate_initial_context_bytes(
    current_bytes: int, available_bytes: int, pool_bytes: int, capability_major: int
) -> int:
    """A CUDA context grows, but `pool_bytes` implies how much of `available_bytes` was free at startup."""
    initial_bytes = available_bytes - pool_bytes - get_headroom_bytes(pool_bytes, capability_major)
    return initial_bytes if 0 < initial_bytes < current_bytes else current_bytes
