"""Shrinks a running pool by allocating padding in it. The recording and `get_memory_info` exclude the padding."""

from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack
from typing import Any

import tensorflow as tf

from gpumem_magic.allocators.bfc import MIN_CHUNK_BYTES, round_chunk_size
from gpumem_magic.backends.tensorflow import memory_map, private
from gpumem_magic.backends.tensorflow.runtime import RESTART_ADVICE, Gpu
from gpumem_magic.capture import cuda_driver, nvml
from gpumem_magic.capture.patches import Undo, patch_attribute
from gpumem_magic.errors import LimitError
from gpumem_magic.sizes import MIB, format_bytes

_FALLBACK_TENSOR_BYTES = 64 * MIB  # used when the memory map cannot be read
_FLOAT32_BYTES = 4

_tensors: dict[Gpu, list[Any]] = {}
_chunks: dict[int, dict[int, int]] = {}  # GPU index -> address -> bytes
_observers: list[Callable[[], AbstractContextManager[None]]] = []
_patches = ExitStack()


def get_chunks(gpu: Gpu) -> dict[int, int]:
    """Return the sizes of the padding's chunks by address."""
    return _chunks.get(gpu.index, {})


def get_size_bytes(gpu: Gpu) -> int:
    return sum(get_chunks(gpu).values())


def add_resize_observer(observer: Callable[[], AbstractContextManager[None]]) -> Undo:
    """Every resize runs inside `with observer():`."""
    _observers.append(observer)
    return lambda: _observers.remove(observer)


def resize_padding(gpu: Gpu, size_bytes: int) -> None:
    """Also resets the allocator's peak, which would include the old padding."""
    size_bytes = round_chunk_size(size_bytes)
    if size_bytes == get_size_bytes(gpu):
        return
    with ExitStack() as exit_stack:
        for observer in _observers:
            exit_stack.enter_context(observer())
        exit_stack.callback(_update_accounting, gpu)
        _tensors.pop(gpu, None)
        if size_bytes:
            with private.eager_mode(), private.pause_tape(), tf.device(gpu.name):
                try:
                    _tensors[gpu] = _allocate_padding(gpu, size_bytes)
                except tf.errors.ResourceExhaustedError:
                    raise LimitError(
                        f"{gpu.name} cannot allocate {format_bytes(size_bytes)} of limit padding; {RESTART_ADVICE}"
                    ) from None


def _allocate_padding(gpu: Gpu, size_bytes: int) -> list[Any]:
    """Allocate the end of the largest free blocks, so that the rest is like a smaller pool with the same tensors."""
    _allocate_tensor(MIN_CHUNK_BYTES)  # the first kernel on a GPU allocates persistent scratch memory
    chunks = memory_map.read_memory_maps([gpu]).get(gpu.allocator)
    if chunks is None:
        full_count, remainder_bytes = divmod(size_bytes, _FALLBACK_TENSOR_BYTES)
        return [_allocate_tensor(size) for size in [_FALLBACK_TENSOR_BYTES] * full_count + [remainder_bytes] if size]
    unreserved_bytes = max(0, gpu.limit_bytes - sum(chunk.size_bytes for chunk in chunks))
    unreserved_bytes -= unreserved_bytes % MIN_CHUNK_BYTES
    free_bytes = nvml.query_memory_usage(cuda_driver.get_device_properties(gpu.cuda_index).uuid).free_bytes
    if free_bytes is not None and unreserved_bytes > free_bytes:
        raise LimitError(
            f"limit padding needs {format_bytes(unreserved_bytes)} more GPU memory, "
            f"but only {format_bytes(free_bytes)} is free; {RESTART_ADVICE}"
        )
    # The allocator picks a free block by best fit. To control that, fill them all and release only the target.
    free_sizes = [*(chunk.size_bytes for chunk in chunks if not chunk.requested_bytes), unreserved_bytes]
    fillers = sorted(((size, _allocate_tensor(size)) for size in free_sizes if size), key=lambda filler: filler[0])
    padding = []
    while fillers and fillers[-1][0] <= size_bytes:
        size_bytes -= fillers[-1][0]
        padding.append(fillers.pop()[1])
    if fillers and size_bytes:
        block_bytes, spacers = fillers.pop()[0], []
        while block_bytes > size_bytes:  # a request for more than half of a free block may get all of it
            spacer_bytes = min(block_bytes - size_bytes, block_bytes // 2 // MIN_CHUNK_BYTES * MIN_CHUNK_BYTES)
            spacers.append(_allocate_tensor(spacer_bytes))
            block_bytes -= spacer_bytes
        padding.append(_allocate_tensor(size_bytes))
    return padding


def _allocate_tensor(size_bytes: int) -> Any:
    return tf.raw_ops.Empty(shape=[size_bytes // MIN_CHUNK_BYTES, MIN_CHUNK_BYTES // _FLOAT32_BYTES], dtype=tf.float32)


def _update_accounting(gpu: Gpu) -> None:
    _chunks[gpu.index] = {
        private.get_address(tensor): _FLOAT32_BYTES * tensor.shape.num_elements() for tensor in _tensors.get(gpu, ())
    }
    nvml.padding_bytes_by_uuid[cuda_driver.get_device_properties(gpu.cuda_index).uuid] = sum(
        get_size_bytes(padded_gpu) for padded_gpu in _tensors if padded_gpu.cuda_index == gpu.cuda_index
    )
    private.reset_peak(gpu.name)
    _patches.close()
    if _tensors:
        original_get_memory_info = private.Context.get_memory_info

        def get_memory_info(eager_context: Any, dev: str) -> dict[str, int]:
            memory_info, device = original_get_memory_info(eager_context, dev), tf.DeviceSpec.from_string(dev)
            padding_bytes = sum(_chunks.get(device.device_index, {}).values()) if device.device_type == "GPU" else 0
            return {name: size_bytes - padding_bytes for name, size_bytes in memory_info.items()}

        _patches.callback(patch_attribute(private.Context, "get_memory_info", get_memory_info))
