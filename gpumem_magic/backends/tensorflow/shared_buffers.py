"""Gives tensors and variables that share a buffer one `Storage`, so that a search counts it once.

A tensor read from a variable, a variable assigned from a tensor, and a reshape or slice share their source's buffer.
"""

from bisect import bisect_right
from functools import cached_property
from typing import Any

import tensorflow as tf

from gpumem_magic.allocators.bfc import round_chunk_size
from gpumem_magic.backends.tensorflow import memory_map, private, runtime
from gpumem_magic.capture.inspector import Storage
from gpumem_magic.importers.xplane.bfc_tracker import Chunk


class SharedBuffers:
    """For one search. A variable is read for its address only if another buffer of its size is found."""

    def __init__(self) -> None:
        self._by_address: dict[tuple[str, int, int], Storage] = {}
        self._seen_sizes: set[tuple[str, int]] = set()
        self._unread_variables: dict[tuple[str, int], tuple[Any, Storage]] = {}  # each is unique in its size so far

    def resolve_tensor(self, storage: Storage) -> Storage:
        if chunk := self._find_chunk(storage.device, storage.address):
            storage = Storage(storage.device, chunk.address, chunk.requested_bytes)
        self._register_size(storage)
        return self._by_address.setdefault(storage, storage)

    def resolve_variable(self, variable: Any, storage: Storage) -> Storage:
        """`storage` has an arbitrary unique number for an address."""
        if self._register_size(storage):
            return self._register_variable(variable, storage)
        self._unread_variables[storage.device, storage.size_bytes] = variable, storage
        return storage

    def _register_size(self, storage: Storage) -> bool:
        """Return whether a buffer of this size was seen before."""
        key = storage.device, storage.size_bytes
        if key in self._unread_variables:
            self._register_variable(*self._unread_variables.pop(key))
        was_seen = key in self._seen_sizes
        self._seen_sizes.add(key)
        return was_seen

    def _register_variable(self, variable: Any, storage: Storage) -> Storage:
        may_copy = self._is_copy_unobservable(storage)
        try:
            address = private.read_variable_address(variable, may_copy=may_copy)
        except tf.errors.OpError:  # it is uninitialized, or DLPack lacks its dtype
            return storage
        if may_copy and not self._find_chunk(storage.device, address):
            return storage  # reads of it are copies, so it shares its buffer with nothing
        return self._by_address.setdefault(storage._replace(address=address), storage)

    def _is_copy_unobservable(self, storage: Storage) -> bool:
        """Return whether a temporary copy would neither grow the pool nor raise the allocator's peak."""
        if storage.size_bytes > self._largest_free_bytes.get(storage.device, 0):
            return False
        current_bytes, peak_bytes = private.read_counters(storage.device) or (0, 0)
        return (
            current_bytes + 2 * round_chunk_size(storage.size_bytes) <= peak_bytes
        )  # a chunk can be twice its request

    def _find_chunk(self, device: str, address: int) -> Chunk | None:
        """Return the allocated chunk that contains `address`."""
        chunks = self._chunks.get(device, [])
        index = bisect_right(chunks, address, key=lambda chunk: chunk.address) - 1
        return chunks[index] if index >= 0 and address < chunks[index].address + chunks[index].requested_bytes else None

    @cached_property
    def _largest_free_bytes(self) -> dict[str, int]:
        return {device: memory_map.get_largest_free_bytes(chunks) for device, chunks in self._chunks.items()}

    @cached_property
    def _chunks(self) -> dict[str, list[Chunk]]:
        """By device, in order of address."""
        gpus = runtime.list_running_gpus()
        memory_maps = memory_map.read_memory_maps(gpus)
        return {gpu.name: sorted(memory_maps.get(gpu.allocator, []), key=lambda chunk: chunk.address) for gpu in gpus}
