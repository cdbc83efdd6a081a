"""Host-to-device copies: `to(device)` would allocate on a GPU, but does nothing on the CPU."""

from typing import NamedTuple

import torch

from gpumem_magic.backends.pytorch.estimator.calls import MAX_SCALAR_BYTES, Call, Event, get_dense_bytes
from gpumem_magic.backends.pytorch.estimator.stream import AllocationStream, Block

_MAX_CAST_INPUT_COUNT = 5  # the overloads of `to` that take a device have more


class WeightsMark(NamedTuple):
    """Weights in use. The profiler misses those that another thread loaded, or that are memory-mapped."""

    bytes_by_address: dict[int, int]


class HostCopies:
    def __init__(self, stream: AllocationStream) -> None:
        self._stream = stream
        self._latest_copies: dict[tuple[torch.dtype, int], list[Block]] = {}  # by dtype and rank

    def add_copy(self, call: Call) -> None:
        """Model a no-op `to`. Its copy's lifetime is unknown, so it lives until the next of the same dtype and rank."""
        stream, inputs = self._stream, call.inputs
        tensor = inputs[0]
        if len(inputs) <= _MAX_CAST_INPUT_COUNT or not tensor or not (address := tensor.storage_data_ptr):
            return
        if get_dense_bytes(tensor) > MAX_SCALAR_BYTES and not (
            stream.get_block(address) or stream.find_enclosing_address(address)
        ):
            key = (tensor.dtype, len(tensor.sizes))
            previous, self._latest_copies[key] = (
                self._latest_copies.get(key, []),
                stream.add_blocks([get_dense_bytes(tensor)]),
            )
            stream.release_blocks(previous)

    def add_weights(self, weights: WeightsMark) -> None:
        """Allocate new `weights`, and free the copies or the mapped file that represented them so far."""
        stream = self._stream
        new_weights = {
            address: size for address, size in weights.bytes_by_address.items() if not stream.get_block(address)
        }
        for address in new_weights:
            if file_start := stream.find_enclosing_address(address):
                stream.free(file_start)
        while new_weights and self._latest_copies:
            stream.release_blocks(self._latest_copies.popitem()[1])
        for address, size_bytes in new_weights.items():
            stream.allocate(Event(stream.time_us, address, size_bytes))
