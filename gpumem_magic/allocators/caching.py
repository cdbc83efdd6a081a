"""A model of PyTorch's CUDA caching allocator, following c10/cuda/CUDACachingAllocator.cpp. It has no private pools."""

from bisect import bisect_left
from collections.abc import Iterable
from functools import cache
from typing import NamedTuple

from gpumem_magic.allocators.base import Allocator, Block, SegmentSnapshot, restore_blocks, round_up
from gpumem_magic.allocators.driver import UNLIMITED_BYTES, Driver
from gpumem_magic.allocators.expandable import ExpandablePool
from gpumem_magic.allocators.free_blocks import FreeBlocks
from gpumem_magic.allocators.settings import SMALL_REQUEST_BYTES, AllocatorSettings
from gpumem_magic.sizes import MIB

SMALL_SEGMENT_BYTES = 2 * MIB
_MIN_DEDICATED_SEGMENT_BYTES = 10 * MIB


class _RequestParameters(NamedTuple):
    """Derived from a request's size and stream alone, and cached, because training has few distinct requests."""

    size_bytes: int
    pool: FreeBlocks
    min_split_bytes: int
    oversize_bytes: int  # a free block of at least this size is kept for a larger request


class CachingAllocator(Allocator):
    def __init__(
        self, driver: Driver | None = None, settings: AllocatorSettings | None = None, gpu_bytes: int = UNLIMITED_BYTES
    ) -> None:
        super().__init__(driver)
        self._settings = settings = settings or AllocatorSettings()
        self._gpu_bytes = gpu_bytes
        self._cap_bytes = int(settings.memory_fraction * gpu_bytes) if settings.memory_fraction < 1 else None
        self._pools: dict[tuple[int, bool], FreeBlocks] = {}  # by (stream, is_small)
        self._get_parameters = cache(self._compute_parameters)
        # Garbage collection is active only under a cap.
        self.tracks_block_ages = bool(self._cap_bytes and settings.garbage_collection_threshold)
        self._large_request_count = 0
        self._idle_since: dict[int, int] = {}  # by address, `_large_request_count` when the block was freed

    def round_size(self, requested_bytes: int) -> int:
        return self._settings.round_size(requested_bytes)

    def allocate(self, requested_bytes: int, stream: int = 0) -> Block | None:
        size, pool, min_split_bytes, oversize_bytes = self._get_parameters(requested_bytes, stream)
        if self.tracks_block_ages and size > SMALL_REQUEST_BYTES:
            self._large_request_count += 1
        by_size = pool.by_size
        index = bisect_left(by_size, (size,))
        if isinstance(pool, ExpandablePool):
            index = pool.skip_expandable_blocks(index)
        if index < len(by_size) and by_size[index][0] < oversize_bytes:
            if by_size[index][0] - size >= min_split_bytes:
                return pool.take_front(index, size), size, pool
            address, block_bytes = pool.take(index)
        elif free_block := self._grow_pool_with_retries(pool, size, stream):
            address, block_bytes = free_block
        else:
            return None
        if block_bytes - size < min_split_bytes:
            return address, block_bytes, pool
        pool.add(address + size, block_bytes - size)
        return address, size, pool

    def free(self, block: Block) -> None:
        start = block[2].add(block[0], block[1])
        if self.tracks_block_ages:
            self._idle_since[start] = self._large_request_count

    def get_pools(self) -> Iterable[FreeBlocks]:
        return self._pools.values()

    def empty_cache(self) -> None:
        for pool in self._pools.values():
            if isinstance(pool, ExpandablePool):
                pool.unmap_free_pages()
            else:
                self._release_segments(pool, self._find_empty_segments(pool))

    def restore_segments(self, segments: list[SegmentSnapshot]) -> list[Block]:
        blocks = []
        for segment in segments:
            pool = self._get_segment_pool(segment)
            if isinstance(pool, ExpandablePool):
                base_address = min(other.address for other in segments if self._get_segment_pool(other) is pool)
                start = pool.restore_mapping(segment.address - base_address, segment.size_bytes)
            else:
                start = self._add_segment(segment.size_bytes, segment.stream)
            blocks += restore_blocks(pool, start, segment)
        return blocks

    def get_segment_bytes(self, rounded_bytes: int) -> int:
        if rounded_bytes <= SMALL_REQUEST_BYTES:
            return SMALL_SEGMENT_BYTES
        if rounded_bytes < _MIN_DEDICATED_SEGMENT_BYTES:
            return self._settings.large_segment_bytes
        return round_up(rounded_bytes, SMALL_SEGMENT_BYTES)

    def _get_segment_pool(self, segment: SegmentSnapshot) -> FreeBlocks:
        if not segment.is_expandable:
            is_small = segment.size_bytes == SMALL_SEGMENT_BYTES
        elif segment.blocks:
            is_small = segment.blocks[0][1] <= SMALL_REQUEST_BYTES
        else:
            is_small = segment.size_bytes % self._settings.large_segment_bytes > 0
        return self._get_pool(segment.stream, is_small=is_small)

    def _compute_parameters(self, requested_bytes: int, stream: int) -> _RequestParameters:
        settings = self._settings
        size = settings.round_size(requested_bytes)
        is_oversize = size >= settings.max_split_bytes
        max_waste_bytes = settings.max_non_split_rounding_bytes or settings.large_segment_bytes
        return _RequestParameters(
            size,
            self._get_pool(stream, is_small=size <= SMALL_REQUEST_BYTES),
            settings.get_min_split_bytes(size),
            size + max_waste_bytes if is_oversize else settings.max_split_bytes,
        )

    def _get_pool(self, stream: int, *, is_small: bool) -> FreeBlocks:
        if (stream, is_small) not in self._pools:
            pool = FreeBlocks()
            if self._settings.expandable_segments:
                page_bytes = SMALL_SEGMENT_BYTES if is_small else self._settings.large_segment_bytes
                pool = ExpandablePool(
                    self.driver, stream, page_bytes, self._settings.get_reserve_bytes(self._gpu_bytes)
                )
            self._pools[stream, is_small] = pool
        return self._pools[stream, is_small]

    def _grow_pool_with_retries(self, pool: FreeBlocks, size_bytes: int, stream: int) -> tuple[int, int] | None:
        if self.tracks_block_ages:
            self._collect_garbage()
        free_block = self._grow_pool(pool, size_bytes, stream)
        if not free_block and self._release_oversize_segments(pool, size_bytes):
            free_block = self._grow_pool(pool, size_bytes, stream)
        if not free_block:
            self.before_retry()
            self.empty_cache()
            free_block = self._grow_pool(pool, size_bytes, stream)  # PyTorch does not search the free blocks again
        return free_block

    def _grow_pool(self, pool: FreeBlocks, size_bytes: int, stream: int) -> tuple[int, int] | None:
        segment_bytes = self.get_segment_bytes(size_bytes)
        if self._cap_bytes is not None and self.driver.reserved_bytes + segment_bytes > self._cap_bytes:
            return None
        if isinstance(pool, ExpandablePool):
            return pool.map_and_take(size_bytes)
        if not self.driver.can_reserve(segment_bytes):
            return None
        return self._add_segment(segment_bytes, stream), segment_bytes

    def _release_oversize_segments(self, pool: FreeBlocks, size_bytes: int) -> bool:
        """Release the smallest one that covers `size_bytes`, or else the largest ones. Return whether they cover it."""
        min_bytes, sizes = self._settings.max_split_bytes, self._segment_bytes
        oversize = [address for address in self._find_empty_segments(pool) if sizes[address] >= min_bytes]
        missing_bytes = max(size_bytes, min_bytes)
        sufficient = [address for address in oversize if sizes[address] >= missing_bytes]
        for address in sufficient[:1] or oversize[::-1]:
            if missing_bytes > 0:
                missing_bytes -= sizes[address]
                self._release_segments(pool, [address])
        return missing_bytes <= 0

    def _collect_garbage(self) -> None:
        """Release empty large segments of at least the mean age, repeatedly, while over the threshold."""
        threshold_bytes = int(self._settings.garbage_collection_threshold * (self._cap_bytes or 0))
        candidates = [
            (self._large_request_count - self._idle_since.get(address, 0), address, pool)
            for (_, is_small), pool in self._pools.items()
            if not is_small and self.driver.reserved_bytes > threshold_bytes
            for address in self._find_empty_segments(pool)
        ]
        while candidates and self.driver.reserved_bytes > threshold_bytes:
            mean_age = sum(age for age, *_ in candidates) / len(candidates)
            for age, address, pool in candidates:
                if age >= mean_age:
                    self._release_segments(pool, [address])
            candidates = [candidate for candidate in candidates if candidate[0] < mean_age]
