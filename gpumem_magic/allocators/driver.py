"""A model of the CUDA driver, from which an allocator reserves its segments."""

from collections import defaultdict, deque

import numpy as np

from gpumem_magic.builder.trace_builder import TraceBuilder
from gpumem_magic.sizes import MIB
from gpumem_magic.trace.model import Segments

UNLIMITED_BYTES = 1 << 42

_GUARD_BYTES = 2 * MIB  # between segments, so that their free blocks never coalesce
_BASE_ADDRESS = 1 << 48


class Driver:
    """Allocators break ties between free blocks by address, so addresses are assigned in the real allocator's order."""

    def __init__(
        self,
        capacity_bytes: int = UNLIMITED_BYTES,
        builder: TraceBuilder | None = None,
        recorded_segments: Segments | None = None,
    ) -> None:
        """Segments are ordered by age or, given `recorded_segments`, as the real driver ordered their addresses.

        `builder` receives every segment change.
        """
        self.capacity_bytes = capacity_bytes
        self.reserved_bytes = 0
        self.peak_reserved_bytes = 0
        self.call_count = 0
        self.has_failed_allocation = False
        self.builder = builder
        self._next_address = _BASE_ADDRESS
        self._grows_downward = recorded_segments is not None
        self._recorded_addresses: dict[int, deque[int]] = defaultdict(deque)  # by size, oldest first
        if recorded_segments is not None:
            by_address = recorded_segments.take(np.argsort(recorded_segments.address, kind="stable"))
            starts = _BASE_ADDRESS + np.cumsum(by_address.size_bytes + _GUARD_BYTES) - by_address.size_bytes
            for row in argsort_by_age(by_address):
                self._recorded_addresses[int(by_address.size_bytes[row])].append(int(starts[row]))

    def assign_address(self, size_bytes: int) -> int:
        """Return the start of a range that was never used. A real driver tends to put a new segment below the rest."""
        self.call_count += 1
        if addresses := self._recorded_addresses.get(size_bytes):
            return addresses.popleft()
        if self._grows_downward:
            self._next_address -= size_bytes + _GUARD_BYTES
            return self._next_address
        self._next_address += size_bytes + _GUARD_BYTES
        return self._next_address - size_bytes

    def can_reserve(self, size_bytes: int) -> bool:
        fits = self.reserved_bytes + size_bytes <= self.capacity_bytes
        self.has_failed_allocation |= not fits
        return fits

    def reserve(self, address: int, size_bytes: int, stream: int, *, is_expandable: bool = False) -> None:
        self.call_count += 1
        self.reserved_bytes += size_bytes
        self.peak_reserved_bytes = max(self.peak_reserved_bytes, self.reserved_bytes)
        if self.builder:
            (self.builder.map_range if is_expandable else self.builder.add_segment)(address, size_bytes, stream)

    def release(self, address: int, size_bytes: int) -> None:
        self.call_count += 1
        self.reserved_bytes -= size_bytes
        if self.builder:
            self.builder.unmap_range(address, size_bytes)


def argsort_by_age(segments: Segments) -> list[int]:
    """Return row indexes, oldest first. Of segments that predate the recording, the highest counts as oldest."""
    return np.lexsort((-segments.address, segments.alloc_event)).tolist()  # type: ignore[no-any-return]
