"""The free list of a best-fit allocator."""

from bisect import bisect_left, insort
from collections.abc import Iterable


class FreeBlocks:
    def __init__(self) -> None:
        self.by_size: list[tuple[int, int]] = []  # (size, address), sorted
        self.end_by_start: dict[int, int] = {}
        self._start_by_end: dict[int, int] = {}

    def take_best_fit(self, size_bytes: int) -> tuple[int, int] | None:
        """Remove the smallest block of at least `size_bytes`, the lowest on a tie, and return its address and size."""
        index = bisect_left(self.by_size, (size_bytes,))
        return self.take(index) if index < len(self.by_size) else None

    def take(self, index: int) -> tuple[int, int]:
        """Remove `by_size[index]`, and return its address and size."""
        block_bytes, address = self.by_size.pop(index)
        del self._start_by_end[self.end_by_start.pop(address)]
        return address, block_bytes

    def take_front(self, index: int, size_bytes: int) -> int:
        """Remove the first `size_bytes` of `by_size[index]`, which must be larger, and return their address."""
        block_bytes, address = self.by_size.pop(index)
        start, end = address + size_bytes, self.end_by_start.pop(address)
        insort(self.by_size, (block_bytes - size_bytes, start), 0, index)
        self.end_by_start[start], self._start_by_end[end] = end, start
        return address

    def add(self, address: int, size_bytes: int) -> int:
        """Coalesce with the adjacent free blocks, and return the start of the merged block."""
        by_size, end = self.by_size, address + size_bytes
        start = self._start_by_end.pop(address, address)
        if start < address:
            del by_size[bisect_left(by_size, (address - start, start))]
        if next_end := self.end_by_start.pop(end, 0):
            del by_size[bisect_left(by_size, (next_end - end, end))]
            end = next_end
        insort(by_size, (end - start, start))
        self.end_by_start[start], self._start_by_end[end] = end, start
        return start

    def remove_range(self, block_start: int, start: int, end: int) -> None:
        """Remove the addresses from `start` to `end` from the free block at `block_start`."""
        block_end = self.end_by_start[block_start]
        self.take(bisect_left(self.by_size, (block_end - block_start, block_start)))
        for remainder_start, remainder_end in ((block_start, start), (end, block_end)):
            if remainder_start < remainder_end:
                self.add(remainder_start, remainder_end - remainder_start)

    def reset_to(self, by_size: Iterable[tuple[int, int]]) -> None:
        self.by_size[:] = by_size
        self.end_by_start = {start: start + size for size, start in self.by_size}
        self._start_by_end = {start + size: start for size, start in self.by_size}

    def get_size_ending_at(self, end: int) -> int:
        return end - self._start_by_end.get(end, end)

    def get_size_starting_at(self, start: int) -> int:
        return self.end_by_start.get(start, start) - start
