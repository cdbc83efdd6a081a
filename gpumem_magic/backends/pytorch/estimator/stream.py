"""The rewritten stream of allocations, with reference counts that tie CUDA blocks to the lifetimes of CPU blocks."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from itertools import count
from typing import NamedTuple

from gpumem_magic.backends.pytorch.estimator.calls import Event, Item, iter_events


class KeyChangeMark(NamedTuple):
    """A block has a new key, because it outlives its CPU tensor, whose address may be reused."""

    old_key: int
    key: int


class WorkspaceMark(NamedTuple):
    """The block with this key is a library workspace."""

    key: int


@dataclass(slots=True, eq=False)
class Block:
    key: int  # the CPU address, by which ownership is recorded; negative if the CPU has no such block
    size_bytes: int
    reference_count: int = 1
    dependents: list["Block"] = field(default_factory=list)  # released with this block
    contiguous_view: tuple[list[int], list[int]] | None = None  # sizes and strides that are contiguous on CUDA only
    # For autocast.
    is_upcast: bool = False
    is_saved_as_result: bool = False
    was_cast: bool = False


class AllocationStream:
    def __init__(self) -> None:
        self.events: list[Event] = []
        self.time_us = 0
        self._keys = count(-1, -1)
        self._tensors: dict[int, Block] = {}  # by CPU address
        self._saved: dict[int, list[Block]] = {}  # blocks that live as long as the CPU block at each address

    def copy_event(self, event: Event) -> None:
        """Pass through an event that also occurs on CUDA."""
        self.time_us = event.time_us
        if event.size_bytes < 0:
            self.free(event.address)
        elif event.mark is None:
            self.allocate(event)
        elif isinstance(event.mark, int):  # from the finalizer of a block that predates the profiler
            self.free(event.mark)
        else:
            self.events.append(event)

    def add_existing_block(self, address: int, size_bytes: int) -> None:
        self._tensors[address] = Block(address, size_bytes)

    def get_block(self, address: int | None) -> Block | None:
        return self._tensors.get(address or 0)

    def find_enclosing_address(self, address: int) -> int | None:
        """Return the start of the block that contains `address`, such as a memory-mapped file. This is O(n)."""
        unscaled = ((start, block) for start, block in self._tensors.items() if not (block.is_upcast or block.was_cast))
        return next((start for start, block in unscaled if start < address < start + block.size_bytes), None)

    def free(self, address: int) -> None:
        self.release_blocks(self._detach(address))

    def allocate(self, allocation: Event) -> Block:
        """Allocate a tensor that exists on both the CPU and CUDA."""
        if allocation.address in self._tensors or allocation.address in self._saved:
            self.free(allocation.address)  # the previous block was freed on an unprofiled thread
        self.events.append(allocation)
        block = self._tensors[allocation.address] = Block(allocation.address, allocation.size_bytes)
        return block

    def resize(self, block: Block, size_bytes: int) -> None:
        """Replace `block` with a copy of `size_bytes`."""
        old_block = Block(block.key, block.size_bytes)
        self._assign_new_key(old_block)
        block.size_bytes = size_bytes
        self.events.append(Event(self.time_us, block.key, size_bytes))
        self.release_blocks([old_block])

    def add_alias(self, allocation: Event, block: Block) -> None:
        """Make `allocation`, a copy that CUDA does not need, an alias of `block`."""
        self.free(allocation.address)
        block.reference_count += 1
        self._tensors[allocation.address] = block

    def add_blocks(self, sizes_bytes: Iterable[int]) -> list[Block]:
        """Allocate CUDA-only blocks. The caller must pass them to `release_blocks`."""
        blocks = []
        for size_bytes in filter(None, sizes_bytes):
            blocks.append(Block(next(self._keys), size_bytes))
            self.events.append(Event(self.time_us, blocks[-1].key, size_bytes))
        return blocks

    def add_scratch(self, sizes_bytes: Iterable[int]) -> None:
        self.release_blocks(self.add_blocks(sizes_bytes))

    def add_workspace(self, size_bytes: int) -> Block:
        (block,) = self.add_blocks([size_bytes])
        self.events.append(Event(self.time_us, 0, 0, WorkspaceMark(block.key)))
        return block

    def save_for_backward(self, blocks: Iterable[Block | None], saved_by_cpu: list[Event]) -> None:
        """Keep `blocks` alive until autograd frees `saved_by_cpu`, the tensors that the CPU saved instead."""
        saved_blocks = [block for block in blocks if block]
        for allocation in saved_by_cpu:
            self.free(allocation.address)
            self._saved[allocation.address] = saved_blocks
            for block in saved_blocks:
                block.reference_count += 1

    def release_blocks(self, blocks: Iterable[Block]) -> None:
        for block in blocks:
            block.reference_count -= 1
            if not block.reference_count:
                self.events.append(Event(self.time_us, block.key, -1))
                self.release_blocks(block.dependents)

    @contextmanager
    def replace_allocations(self, items: Iterable[Item]) -> Iterator[list[Event]]:
        """Omit the allocations in `items`, and yield those that outlive them. Frees of older blocks follow on exit."""
        live: dict[int, Event] = {}
        freed_blocks: list[Block] = []
        for event in iter_events(items):
            self.time_us = event.time_us
            if event.mark is not None:
                self.copy_event(event)
            elif event.size_bytes > 0:
                live[event.address] = event
            elif not live.pop(event.address, None):
                freed_blocks += self._detach(event.address, is_freed_now=False)
        try:
            yield list(live.values())
        finally:
            self.release_blocks(freed_blocks)

    def _detach(self, address: int, *, is_freed_now: bool = True) -> list[Block]:
        block = self._tensors.pop(address, None)
        if block is None:
            return self._saved.pop(address, [])
        if block.key == address and (block.reference_count > 1 or not is_freed_now):
            self._assign_new_key(block)
        return [block]

    def _assign_new_key(self, block: Block) -> None:
        old_key, block.key = block.key, next(self._keys)
        self.events.append(Event(self.time_us, 0, 0, KeyChangeMark(old_key, block.key)))
