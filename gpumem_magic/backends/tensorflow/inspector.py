"""Exposes TensorFlow's tensors, variables and pools to the referrer search."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, nullcontext, suppress
from typing import Any

import tensorflow as tf

from gpumem_magic.backends.tensorflow import limit_padding, memory_map, private, runtime
from gpumem_magic.backends.tensorflow.shared_buffers import SharedBuffers
from gpumem_magic.capture import cuda_driver, limits, nvml
from gpumem_magic.capture.inspector import ObjectKind, Storage
from gpumem_magic.capture.variables import get_mro
from gpumem_magic.trace.usage import AllocatorUsage


class TensorFlowInspector:
    def __init__(self, backend_name: str, *, on_host: bool) -> None:
        self._backend_name = backend_name
        self._device_type = "CPU" if on_host else "GPU"
        self._buffers = SharedBuffers()

    def classify_type(self, cls: type) -> ObjectKind | None:
        base_ids = set(map(id, get_mro(cls)))
        classes_by_kind = {
            ObjectKind.TENSOR: (private.EagerTensor, tf.Variable),
            ObjectKind.MODEL: private.get_layer_classes(),
            ObjectKind.OPTIMIZER: private.get_imported_classes(private.OPTIMIZER_STEPS),
            ObjectKind.OPAQUE: (tf.Graph, tf.Operation, private.Context),  # large, and they own no GPU memory
        }
        return next((kind for kind, classes in classes_by_kind.items() if base_ids & set(map(id, classes))), None)

    def disable_overrides(self) -> AbstractContextManager[Any]:
        return nullcontext()

    def iter_storages(self, tensor: Any) -> Iterator[Storage]:
        is_variable = type(tensor) is not private.EagerTensor
        handle = private.get_handle(tensor) if is_variable else tensor
        if type(handle) is not private.EagerTensor or tensor.dtype in (tf.resource, tf.variant, tf.string):
            return
        with suppress(tf.errors.OpError):
            device = private.shorten_device_name(handle.device if is_variable else handle.backing_device)
            size_bytes = (tensor.shape.num_elements() or 0) * tensor.dtype.size
            if size_bytes and device.startswith(self._device_type):
                if is_variable:
                    yield self._buffers.resolve_variable(tensor, Storage(device, id(handle), size_bytes))
                else:
                    yield self._buffers.resolve_tensor(Storage(device, private.get_address(tensor), size_bytes))

    def is_weight(self, tensor: Any) -> bool:
        return type(tensor) is not private.EagerTensor and private.is_trainable(tensor)

    def iter_native_referents(self, value: Any, kind: ObjectKind) -> tuple[()]:
        return ()

    def list_allocators(self) -> list[AllocatorUsage]:
        gpus = runtime.list_running_gpus()
        chunks_by_allocator, allocators = memory_map.read_memory_maps(gpus), []
        for gpu in gpus:
            properties = cuda_driver.get_device_properties(gpu.cuda_index)
            padding, chunks = limit_padding.get_chunks(gpu), chunks_by_allocator.get(gpu.allocator)
            if chunks is None:
                padding_bytes = sum(padding.values())
                allocated_bytes = (private.read_counters(gpu.name) or (0, 0))[0] - padding_bytes
                is_preallocated = allocated_bytes and not gpu.allows_growth
                reserved_bytes = gpu.limit_bytes - padding_bytes if is_preallocated else allocated_bytes
            else:
                user_chunks = [chunk for chunk in chunks if chunk.address not in padding]
                allocated_bytes = sum(chunk.size_bytes for chunk in user_chunks if chunk.requested_bytes)
                reserved_bytes = sum(chunk.size_bytes for chunk in user_chunks)
            usage = nvml.query_memory_usage(properties.uuid)
            allocators.append(
                AllocatorUsage(
                    gpu.name,
                    self._backend_name,
                    properties.uuid,
                    properties.name,
                    properties.total_bytes,
                    limits.get_limit_bytes(self._backend_name, gpu.index),
                    allocated_bytes,
                    reserved_bytes,
                    usage.compute_non_allocator_memory(properties.total_bytes, reserved_bytes).total_bytes,
                    preallocates=not gpu.allows_growth,
                    block_bytes={chunk.address: chunk.size_bytes for chunk in chunks or ()},
                )
            )
        return allocators

    def empty_cache(self) -> None:
        """TensorFlow keeps its pools until the process exits."""
