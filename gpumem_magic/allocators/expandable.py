"""A PyTorch block pool with `expandable_segments`: large virtual address ranges, mapped page by page."""

from bisect import bisect_left

from gpumem_magic.allocators.base import round_up
from gpumem_magic.allocators.driver import Driver
from gpumem_magic.allocators.free_blocks import FreeBlocks


class ExpandablePool(FreeBlocks):
    """Its free blocks are the unallocated parts of mapped pages."""

    def __init__(self, driver: Driver, stream: int, page_bytes: int, range_bytes: int) -> None:
        super().__init__()
        self._driver = driver
        self._stream = stream
        self._page_bytes = page_bytes
        self._range_bytes = round_up(range_bytes, page_bytes)
        self._range_starts: list[int] = []
        self._unmapped = FreeBlocks()

    def skip_expandable_blocks(self, index: int) -> int:
        """Return the best fit from `index` on, where a block's size includes the unmapped pages that follow it."""
        by_size, get_size = self.by_size, self._get_expanded_size
        while index + 1 < len(by_size) and get_size(*by_size[index + 1]) < get_size(*by_size[index]):
            index += 1
        return index

    def map_and_take(self, size_bytes: int) -> tuple[int, int] | None:
        """Map the lowest pages that form a free block of at least `size_bytes`, and take that block."""
        starts = (start - self.get_size_ending_at(start) for start in sorted(self._unmapped.end_by_start))
        start = next((start for start in starts if self._can_fit(start, size_bytes)), None)
        if start is None:
            if size_bytes > self._range_bytes:
                return None
            start = self._add_range()
        while (block_bytes := self.get_size_starting_at(start)) < size_bytes:
            end = start + block_bytes
            missing_bytes = round_up(size_bytes - block_bytes, self._page_bytes)
            map_bytes = min(missing_bytes, self._unmapped.get_size_starting_at(end))
            if not self._driver.can_reserve(map_bytes):
                return None
            self._map_pages(end, end, map_bytes)
            self.add(end, map_bytes)
        return self.take(bisect_left(self.by_size, (block_bytes, start)))

    def unmap_free_pages(self) -> None:
        page_bytes = self._page_bytes
        for block_bytes, start in self.by_size[bisect_left(self.by_size, (page_bytes,)) :]:
            base = max(range_start for range_start in self._range_starts if range_start <= start)
            first_page = base + round_up(start - base, page_bytes)
            if (size_bytes := (start + block_bytes - first_page) // page_bytes * page_bytes) > 0:
                self.remove_range(start, first_page, first_page + size_bytes)
                self._unmapped.add(first_page, size_bytes)
                self._driver.release(first_page, size_bytes)
                if self._unmapped.get_size_starting_at(base) == self._range_bytes:
                    self._unmapped.remove_range(base, base, base + self._range_bytes)
                    self._range_starts.remove(base)

    def restore_mapping(self, offset_bytes: int, size_bytes: int) -> int:
        """Map `size_bytes` at `offset_bytes` in the first range, and return the address."""
        if not self._range_starts:
            self._range_bytes = max(self._range_bytes, round_up(offset_bytes + size_bytes, self._page_bytes))
            self._add_range()
        address = self._range_starts[0] + offset_bytes
        self._map_pages(max(start for start in self._unmapped.end_by_start if start <= address), address, size_bytes)
        return address

    def _get_expanded_size(self, block_bytes: int, start: int) -> int:
        return block_bytes + self._unmapped.get_size_starting_at(start + block_bytes)

    def _can_fit(self, start: int, size_bytes: int) -> bool:
        """Whether `size_bytes` from `start` are all either free or unmapped."""
        end = start
        while end - start < size_bytes:
            if not (next_bytes := self.get_size_starting_at(end) or self._unmapped.get_size_starting_at(end)):
                return False
            end += next_bytes
        return True

    def _add_range(self) -> int:
        self._range_starts.append(self._driver.assign_address(self._range_bytes))
        return self._unmapped.add(self._range_starts[-1], self._range_bytes)

    def _map_pages(self, unmapped_start: int, address: int, size_bytes: int) -> None:
        self._unmapped.remove_range(unmapped_start, address, address + size_bytes)
        self._driver.reserve(address, size_bytes, self._stream, is_expandable=True)
