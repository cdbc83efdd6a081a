"""Gives TensorFlow the pool that it would get on a smaller GPU.

A limit set before the runtime starts shrinks the pool permanently. A later one fills the difference with padding.
"""

import os
import sys
import warnings
from contextlib import ExitStack
from typing import Any

import tensorflow as tf

from gpumem_magic.allocators import bfc
from gpumem_magic.backends.tensorflow import limit_padding, memory_map, private, runtime
from gpumem_magic.backends.tensorflow.runtime import Gpu
from gpumem_magic.capture import cuda_driver, nvml
from gpumem_magic.capture.cuda_driver import DeviceProperties, get_device_properties
from gpumem_magic.capture.limiter import FREE_MEMORY_ADVICE, LimitState, RequestedLimits, get_requested_size
from gpumem_magic.capture.patches import Undo
from gpumem_magic.errors import LimitError
from gpumem_magic.sizes import MIB, GpuSpec, Size, format_bytes
from gpumem_magic.trace.cuda_context import DEFAULT_CUDA_CONTEXT_BYTES

_POOL_TOLERANCE_BYTES = 16 * MIB
_SESSION_WARNING = (
    "this limit outlasts its cell or block: a tf.compat.v1.Session fixes TensorFlow's pool, "
    "so only a restart can raise or remove it"
)


class TensorFlowLimiter:
    def __init__(self, backend_name: str) -> None:
        self.limit_bytes: dict[int, int] = {}
        self._backend_name = backend_name
        self._gpus: list[Gpu] = []
        self._sizes: dict[Gpu, Size] = {}
        # Both are by CUDA index, as of the start of the runtime.
        self._startup_limit_bytes: dict[int, int] = {}
        self._startup_context_bytes: dict[int, int] = {}

    def activate_on_startup(self, state: LimitState) -> Undo:
        def before_start(config: Any, _exit_stack: ExitStack, is_eager: bool) -> None:
            # A smaller pool is permanent, so a temporary limit uses padding. A Session cannot hold padding.
            with state.catch_startup_error():
                self._configure_pools(state.persistent if is_eager else state.requested, config)
            if self._startup_limit_bytes and not is_eager and state.requested is not state.persistent:
                warnings.warn_explicit(_SESSION_WARNING, UserWarning, "gpumem", 0)

        def after_start(gpus: list[Gpu]) -> None:
            self._gpus, state.has_gpu_by_backend[self._backend_name] = gpus, bool(gpus)
            if gpus:
                state.activate_limiter(self._backend_name, self)

        # Listing GPUs now would keep the user from selecting them after the import, and NVML may be broken.
        are_gpus_hidden = os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1")
        may_have_gpu = not are_gpus_hidden and tf.test.is_built_with_cuda() and cuda_driver.is_installed()
        state.has_gpu_by_backend[self._backend_name] = may_have_gpu
        is_only_gpu_user = "torch" not in sys.modules or not sys.modules["torch"].cuda.is_initialized()
        if state.is_user_request and is_only_gpu_user and runtime.has_only_sessions() and may_have_gpu:
            raise LimitError(runtime.POOL_FIXED_BY_SESSION)
        return runtime.add_startup_listener(runtime.StartupListener(before_start, after_start))

    def apply_limits(self, requested: RequestedLimits, *, must_fit: bool) -> None:
        gpu_count = len(self._gpus)
        if missing := [index for index in requested if index is not None and index >= gpu_count]:
            noun = "GPU" if gpu_count == 1 else "GPUs"
            raise LimitError(f"there is no GPU:{missing[0]}; TensorFlow sees {gpu_count} {noun}")
        sizes = {gpu: size for gpu in self._gpus if (size := get_requested_size(requested, gpu.index))}
        targets = {
            gpu: size.to_gpu_spec(get_device_properties(gpu.cuda_index).total_bytes) for gpu, size in sizes.items()
        }
        if must_fit:
            for gpu, target in targets.items():
                self._validate_limit(gpu, target)
        for gpu in self._gpus:
            pool_bytes = self._get_pool_bytes(gpu, targets[gpu]) if gpu in targets else gpu.limit_bytes
            limit_padding.resize_padding(gpu, gpu.limit_bytes - pool_bytes)
        self._sizes = sizes
        limits = [(gpu.index, self._startup_limit_bytes.get(gpu.cuda_index)) for gpu in self._gpus]
        limits += [(gpu.index, target.size_bytes) for gpu, target in targets.items()]
        # In descending order, the smallest limit of each GPU overwrites the others.
        self.limit_bytes = dict(sorted(((index, size) for index, size in limits if size), reverse=True))

    def refresh_limits(self) -> None:
        """The size of a pool is fixed at startup, even if the CUDA context grows."""

    def describe_limits(self) -> str:
        return "\n".join(self._describe_limit(gpu) for gpu in self._gpus if gpu.index in self.limit_bytes)

    def _configure_pools(self, requested: RequestedLimits, config: Any) -> None:
        """Set pool sizes in the ConfigProto `config`. If the user has configured virtual devices, padding is used."""
        options, cuda_indexes = config.gpu_options, runtime.get_cuda_indexes(config)
        user_fraction = options.per_process_gpu_memory_fraction  # relative to the limit
        pool_sizes_mib, limit_bytes = {}, {}
        for index, properties in enumerate(map(get_device_properties, cuda_indexes)):
            if size := get_requested_size(requested, index):
                target = size.to_gpu_spec(properties.total_bytes)
                limit_bytes[properties.index] = target.size_bytes
                context_bytes = self._startup_context_bytes[properties.index] = _measure_context_bytes(properties)
                _validate_range(properties, target, context_bytes)
                user_pool_bytes = int(user_fraction * target.size_bytes) // bfc.PAGE_BYTES * bfc.PAGE_BYTES
                pool_bytes = user_pool_bytes or _compute_target_pool_bytes(properties, target, context_bytes)
                pool_sizes_mib[properties.index] = pool_bytes // MIB
        if not limit_bytes or any(device.memory_limit_mb for device in options.experimental.virtual_devices):
            return
        if "GPU" in config.device_count:
            options.visible_device_list = ",".join(map(str, cuda_indexes))
        del options.experimental.virtual_devices[:]
        for index in cuda_indexes:
            pool_mib = pool_sizes_mib.get(index) or user_fraction * get_device_properties(index).total_bytes // MIB
            options.experimental.virtual_devices.add(memory_limit_mb=[pool_mib] if pool_mib else [])
        options.per_process_gpu_memory_fraction = 0  # TensorFlow rejects it together with virtual devices
        self._startup_limit_bytes = limit_bytes

    def _describe_limit(self, gpu: Gpu) -> str:
        properties, limit_bytes = get_device_properties(gpu.cuda_index), self.limit_bytes[gpu.index]
        label = f"{gpu.name} ({properties.name}, {format_bytes(properties.total_bytes)})"
        if not (size := self._sizes.get(gpu)):
            return (
                f"{label} still acts as a GPU of {format_bytes(limit_bytes)} for TensorFlow, whose pool is fixed. "
                "Restart the kernel to remove that limit."
            )
        context_bytes = self._get_context_bytes(gpu)
        pool_bytes = self._get_pool_bytes(gpu, size.to_gpu_spec(properties.total_bytes))
        text = (
            f"{label} acts as a GPU of {format_bytes(limit_bytes) if size.is_fraction else size}: "
            f"{format_bytes(context_bytes)} of CUDA context + {format_bytes(pool_bytes)} for TensorFlow's pool + "
            f"{format_bytes(max(0, limit_bytes - context_bytes - pool_bytes))} that it leaves free."
        )
        if padding_bytes := sum(limit_padding.get_chunks(gpu).values()):
            text += (
                f" {format_bytes(padding_bytes)} of padding fills the rest of the real pool, "
                "which TensorFlow keeps until a restart."
            )
        elif gpu.cuda_index in self._startup_limit_bytes:
            text += " Only a restart can raise or remove this limit."
        return text

    def _validate_limit(self, gpu: Gpu, target: GpuSpec) -> None:
        limit_bytes, startup_limit_bytes = target.size_bytes, self._startup_limit_bytes.get(gpu.cuda_index)
        if limit_bytes == startup_limit_bytes:
            return
        _validate_range(get_device_properties(gpu.cuda_index), target, self._get_context_bytes(gpu))
        if startup_limit_bytes and limit_bytes > startup_limit_bytes:
            raise LimitError(
                f"TensorFlow fixed its pool for a GPU of {format_bytes(startup_limit_bytes)}; "
                f"for more, {runtime.RESTART_ADVICE}"
            )
        pool_bytes, counters = self._get_pool_bytes(gpu, target), private.read_counters(gpu.name)
        if not counters:
            if pool_bytes < gpu.limit_bytes:
                raise LimitError(runtime.POOL_FIXED_BY_SESSION)
        elif (allocated_bytes := counters[0] - sum(limit_padding.get_chunks(gpu).values())) > pool_bytes:
            raise LimitError(
                f"on a GPU of {format_bytes(limit_bytes)} TensorFlow gets a pool of {format_bytes(pool_bytes)}, and "
                f"{gpu.name} already holds {format_bytes(allocated_bytes)}; {FREE_MEMORY_ADVICE}"
            )

    def _get_pool_bytes(self, gpu: Gpu, target: GpuSpec) -> int:
        startup_limit_bytes = self._startup_limit_bytes.get(gpu.cuda_index)
        if startup_limit_bytes is not None and target.size_bytes >= startup_limit_bytes:
            return gpu.limit_bytes
        properties = get_device_properties(gpu.cuda_index)
        pool_bytes = _compute_target_pool_bytes(properties, target, self._get_context_bytes(gpu))
        return gpu.limit_bytes if pool_bytes > gpu.limit_bytes - _POOL_TOLERANCE_BYTES else pool_bytes

    def _get_context_bytes(self, gpu: Gpu) -> int:
        """Return the size of the CUDA context at startup, which is estimated if it was not measured then."""
        if gpu.cuda_index not in self._startup_context_bytes:
            properties = get_device_properties(gpu.cuda_index)
            if chunks := memory_map.read_memory_maps([gpu]).get(gpu.allocator):
                reserved_bytes = sum(chunk.size_bytes for chunk in chunks)
            else:
                reserved_bytes = 0 if gpu.allows_growth else gpu.limit_bytes
            usage = nvml.query_memory_usage(properties.uuid)
            memory = usage.compute_non_allocator_memory(properties.total_bytes, reserved_bytes)
            self._startup_context_bytes[gpu.cuda_index] = bfc.estimate_initial_context_bytes(
                memory.cuda_context_bytes or DEFAULT_CUDA_CONTEXT_BYTES,
                properties.total_bytes - (memory.other_processes_bytes or 0),
                gpu.limit_bytes,
                properties.capability_major,
            )
        return self._startup_context_bytes[gpu.cuda_index]


def _compute_target_pool_bytes(properties: DeviceProperties, target: GpuSpec, context_bytes: int) -> int:
    capability_major = target.capability_major or properties.capability_major
    return bfc.compute_pool_bytes(target.size_bytes - context_bytes, capability_major)


def _validate_range(properties: DeviceProperties, target: GpuSpec, context_bytes: int) -> None:
    limit_text = format_bytes(target.size_bytes)
    if target.size_bytes > properties.total_bytes:
        raise LimitError(f"{limit_text} is more than the {properties.name} has, {format_bytes(properties.total_bytes)}")
    if (pool_bytes := _compute_target_pool_bytes(properties, target, context_bytes)) < _POOL_TOLERANCE_BYTES:
        raise LimitError(
            f"{limit_text} leaves TensorFlow no pool: its CUDA context and the memory that it leaves free take "
            f"{format_bytes(target.size_bytes - pool_bytes)}"
        )


def _measure_context_bytes(properties: DeviceProperties) -> int:
    """Measure this process's GPU memory with a CUDA context, which TensorFlow is about to create."""
    with cuda_driver.retain_primary_context(properties.index):
        memory = nvml.query_memory_usage(properties.uuid).compute_non_allocator_memory(properties.total_bytes, 0)
    return memory.estimate_context_bytes() or DEFAULT_CUDA_CONTEXT_BYTES
