"""Tracks the state of one BFC allocator in a TraceBuilder.

The tracker is *exact* while it knows the allocator's complete state. After missed events it *models* addresses by best
fit. Sizes stay correct, because it reconciles them with the allocator's total.
"""

from collections.abc import Callable, Iterable
from itertools import chain
from typing import NamedTuple

from gpumem_magic.allocators import bfc
from gpumem_magic.allocators.free_blocks import FreeBlocks
from gpumem_magic.builder.trace_builder import ADDRESS, NO_OWNER, OWNERSHIP, REQUESTED, SIZE, TraceBuilder

type AddressRange = tuple[int, int]  # address and size

_MODELLED_START = 1 << 50  # above any real address
_FRAGMENTATION_TOLERANCE = 1e-5  # events give six digits


class Chunk(NamedTuple):
    address: int
    size_bytes: int
    requested_bytes: int  # 0 if the chunk is free


class BfcTracker:
    def __init__(self, query_region: Callable[[int], AddressRange | None], limit_bytes: int) -> None:
        """`query_region` asks the driver for the region that contains an address, while that region exists."""
        self.builder = TraceBuilder()
        self.limit_bytes = limit_bytes
        self.padding_bytes = 0  # limit padding, which the allocator counts and the builder does not
        self.was_modelled = False
        self._query_region = query_region
        self._free_blocks: FreeBlocks | None = FreeBlocks()  # None while exact
        self._modelled_bytes = 0
        self._blocks_by_chunk: dict[int, list[int]] = {}  # for chunks that are not one block at their own address
        self._unobserved: dict[int, None] = {}  # addresses of blocks that match no known chunk, oldest first

    @property
    def is_exact(self) -> bool:
        return self._free_blocks is None

    @property
    def has_real_regions(self) -> bool:
        return self.builder.reserved_bytes > self._modelled_bytes

    def sync_with_memory_map(self, chunks: list[Chunk], padding_addresses: set[int]) -> None:
        """Update the builder to match `chunks`, excluding `padding_addresses`. Blocks that are still live stay."""
        builder = self.builder
        self.padding_bytes = sum(chunk.size_bytes for chunk in chunks if chunk.address in padding_addresses)
        chunks = [chunk for chunk in chunks if chunk.address not in padding_addresses]
        in_use = {chunk.address: chunk for chunk in chunks if chunk.requested_bytes}
        for address, block in list(builder.blocks.items()):
            if address in self._unobserved or in_use.get(address) != (address, block[SIZE], block[REQUESTED]):
                builder.release(address)
        regions = self._compute_region_sizes(chunks)
        for address, segment in list(builder.segments.items()):
            if regions.get(address) != segment[SIZE]:
                builder.remove_segment(address)
        for address in sorted(regions.keys() - builder.segments.keys()):
            builder.add_segment(address, regions[address], 0)
        for address in sorted(in_use.keys() - builder.blocks.keys()):
            builder.allocate(*in_use[address], 0, 0)
        self._free_blocks, self._modelled_bytes, self._blocks_by_chunk, self._unobserved = None, 0, {}, {}

    def remove_released_regions(self, chunks: list[Chunk]) -> None:
        """With memory growth, BFC releases its empty regions before it fails, and emits no event for that."""
        if self.is_exact:
            for address in self._find_empty_regions() - {chunk.address for chunk in chunks}:
                self.builder.remove_segment(address)

    def mark_inexact(self) -> None:
        if self._free_blocks is None:
            self._free_blocks = FreeBlocks()
            for free_range in self._find_free_ranges():
                self._free_blocks.add(*free_range)

    def place_chunk(
        self, address: int, size_bytes: int, requested_bytes: int, in_use_bytes: int, fragmentation: float
    ) -> list[AddressRange]:
        """Return the ranges for a new chunk.

        The caller allocates the blocks, and calls `set_chunk_blocks` unless the only block is the chunk itself.
        """
        builder = self.builder
        if self._free_blocks is None:
            expected_bytes = builder.allocated_bytes + self.padding_bytes + size_bytes
            if expected_bytes == in_use_bytes and address not in builder.blocks:
                if not builder.find_segment(address):
                    self._add_inferred_region(address, size_bytes, fragmentation)
                return [(address, size_bytes)]
            self.mark_inexact()
        self._release_chunk(address)
        self.reconcile_total(in_use_bytes - size_bytes)
        return self._take_ranges(size_bytes)

    def set_chunk_blocks(self, address: int, block_addresses: list[int]) -> None:
        self._blocks_by_chunk[address] = block_addresses

    def get_block_address(self, address: int) -> int:
        return self._blocks_by_chunk[address][0] if address in self._blocks_by_chunk else address

    def free_chunk(self, address: int, requested_bytes: int, in_use_bytes: int) -> None:
        self._release_chunk(address)
        if self.builder.allocated_bytes + self.padding_bytes != in_use_bytes:
            self.reconcile_total(in_use_bytes)

    def reconcile_total(self, in_use_bytes: int, call_site: int = 0) -> None:
        """Account for missed events. Assume that the newest blocks were freed first, and that variables stay live."""
        builder, expected_bytes = self.builder, max(0, in_use_bytes - self.padding_bytes)
        if builder.allocated_bytes == expected_bytes:
            return
        self.mark_inexact()
        blocks = builder.blocks
        while builder.allocated_bytes > expected_bytes:
            newest_first = chain(map(blocks.__getitem__, reversed(self._unobserved)), reversed(blocks.values()))
            transient = (block[ADDRESS] for block in newest_first if block[OWNERSHIP] >= NO_OWNER)
            self._release_block(next(transient, None) or next(reversed(blocks)))
        self.add_unobserved_block(expected_bytes - builder.allocated_bytes, call_site)

    def add_unobserved_block(self, requested_bytes: int, call_site: int = 0) -> None:
        for address, size_bytes in self._take_ranges(bfc.round_chunk_size(requested_bytes)):
            self.builder.allocate(address, size_bytes, min(size_bytes, requested_bytes), 0, call_site)
            self._unobserved[address] = None

    def _release_chunk(self, address: int) -> None:
        for block_address in self._blocks_by_chunk.pop(address, None) or (address,):
            if block_address in self.builder.blocks and block_address not in self._unobserved:
                self._release_block(block_address)

    def _release_block(self, address: int) -> None:
        if self._free_blocks is not None:
            self._free_blocks.add(address, self.builder.blocks[address][SIZE])
            self._unobserved.pop(address, None)
        self.builder.release(address)

    def _take_ranges(self, size_bytes: int, *, may_keep_remainder: bool = False) -> list[AddressRange]:
        """In real regions, a chunk that fits no modelled free block is split across several, because it did fit."""
        free_blocks, ranges = self._free_blocks, []
        assert free_blocks is not None
        self.was_modelled |= size_bytes > 0
        while size_bytes:
            free_range = free_blocks.take_best_fit(size_bytes)
            if not free_range and free_blocks.by_size and self.has_real_regions:
                free_range = free_blocks.take_best_fit(free_blocks.by_size[-1][0])
            if not free_range:
                self._grow_modelled_region(free_blocks, size_bytes)
                continue
            start, free_bytes = free_range
            keeps_remainder = may_keep_remainder and not bfc.should_split(size_bytes, free_bytes)
            used_bytes = free_bytes if keeps_remainder else min(size_bytes, free_bytes)
            if used_bytes < free_bytes:
                free_blocks.add(start + used_bytes, free_bytes - used_bytes)
            ranges.append((start, used_bytes))
            size_bytes = max(0, size_bytes - used_bytes)
        return ranges

    def _grow_modelled_region(self, free_blocks: FreeBlocks, size_bytes: int) -> None:
        """Grow it just enough to end with a free block of `size_bytes`. It never shrinks."""
        end = _MODELLED_START + self._modelled_bytes
        added_bytes = size_bytes - free_blocks.get_size_ending_at(end)
        if self._modelled_bytes:
            self.builder.remove_segment(_MODELLED_START)
        self._modelled_bytes += added_bytes
        self.builder.add_segment(_MODELLED_START, self._modelled_bytes, 0, is_expandable=True)
        free_blocks.add(end, added_bytes)

    def _add_inferred_region(self, address: int, chunk_bytes: int, fragmentation: float) -> None:
        """A new region has no event. Choose the size, and the released regions, that best match `fragmentation`."""
        builder, region = self.builder, self._query_region(address)
        driver_sizes = [region[1]] if region and region[0] == address and chunk_bytes <= region[1] else []
        empty = self._find_empty_regions()
        candidates = []
        for is_from_driver in (True, False):
            for released in (set(), empty):
                free_sizes = [size for start, size in self._find_free_ranges() if start not in released]
                available_bytes = self.limit_bytes - self.padding_bytes - builder.allocated_bytes - sum(free_sizes)
                for size_bytes in (
                    driver_sizes if is_from_driver else bfc.iter_region_sizes(chunk_bytes, available_bytes)
                ):
                    remaining = [*free_sizes, size_bytes - chunk_bytes]
                    error = abs(1 - max(remaining) / sum(remaining) - fragmentation) if sum(remaining) else 0
                    candidates.append((max(error, _FRAGMENTATION_TOLERANCE), size_bytes, released))
        _, size_bytes, released = min(candidates, key=lambda candidate: candidate[0], default=(0, chunk_bytes, empty))
        overlapped = {start for start in empty if start - size_bytes < address < start + builder.segments[start][SIZE]}
        for start in released | overlapped:
            builder.remove_segment(start)
        builder.add_segment(address, size_bytes, 0)

    def _compute_region_sizes(self, chunks: Iterable[Chunk]) -> dict[int, int]:
        size_by_start: dict[int, int] = {}
        start = end = region_end = 0
        for chunk in sorted(chunks):
            if chunk.address != end or chunk.address == region_end:
                start, region = chunk.address, self._query_region(chunk.address)
                region_end = sum(region) if region else 0
            end = chunk.address + chunk.size_bytes
            size_by_start[start] = end - start
        return size_by_start

    def _find_empty_regions(self) -> set[int]:
        regions = self.builder.segments
        return {start for start, size in self._find_free_ranges() if start in regions and regions[start][SIZE] == size}

    def _find_free_ranges(self) -> list[AddressRange]:
        builder, ranges = self.builder, []
        addresses = sorted(builder.blocks, reverse=True)
        for start, segment in sorted(builder.segments.items()):
            end = start + segment[SIZE]
            while addresses and addresses[-1] < end:
                address = addresses.pop()
                ranges.append((start, address - start))
                start = address + builder.blocks[address][SIZE]
            ranges.append((start, end - start))
        return [(start, size) for start, size in ranges if size > 0]


class EstimatedBfcTracker(BfcTracker):
    """Places another allocator's requests as a GPU's BFC allocator would. Its preexisting memory is excluded."""

    def __init__(self) -> None:
        super().__init__(lambda _address: None, 0)

    def place_chunk(
        self, address: int, size_bytes: int, requested_bytes: int, in_use_bytes: int, fragmentation: float
    ) -> list[AddressRange]:
        self._release_chunk(address)
        return self._take_ranges(bfc.round_chunk_size(requested_bytes), may_keep_remainder=True)

    def free_chunk(self, address: int, requested_bytes: int, in_use_bytes: int) -> None:
        blocks = self.builder.blocks
        if address in self._blocks_by_chunk:
            self._release_chunk(address)
        elif matches := [start for start in self._unobserved if blocks[start][REQUESTED] == requested_bytes]:
            self._release_block(matches[0])

    def mark_inexact(self) -> None:
        """Later frees are not observed, so assume that every chunk except the variables is freed."""
        for address, block_addresses in list(self._blocks_by_chunk.items()):
            if self.builder.blocks[block_addresses[0]][OWNERSHIP] >= NO_OWNER:
                self._release_chunk(address)
