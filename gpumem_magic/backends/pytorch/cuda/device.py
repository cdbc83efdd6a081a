"""The real properties and memory usage of a CUDA device, regardless of what a limit makes PyTorch report."""

from collections.abc import Iterable
from dataclasses import replace

import torch

from gpumem_magic.backends.pytorch import private
from gpumem_magic.capture import limits, nvml
from gpumem_magic.capture.memory_sample import MemorySample
from gpumem_magic.trace.model import AllocatorInfo, DeviceInfo

get_real_memory_info = private.get_cuda_memory_info
real_total_memory = private.total_memory_property
set_real_fraction = private.set_memory_fraction


def get_real_fraction(device_index: int) -> float:
    return min(1.0, private.get_memory_fraction(device_index))  # without a cap, cudaMallocAsync reports far above 1


def get_total_bytes(device_index: int) -> int:
    return int(real_total_memory.fget(torch.cuda.get_device_properties(device_index)))


def get_uuid(device_index: int) -> str:
    return str(torch.cuda.get_device_properties(device_index).uuid)


def get_allocated_bytes(device_index: int) -> int:
    return int(private.get_memory_stats(device_index)["allocated_bytes"]["all"]["current"])


def get_reserved_bytes(device_index: int) -> int:
    return int(private.get_memory_stats(device_index)["reserved_bytes"]["all"]["current"])


def measure_non_allocator_memory(device_index: int) -> nvml.NonAllocatorMemory:
    if not private.has_cuda_context(device_index):
        return nvml.NonAllocatorMemory()  # a query to CUDA would create a context
    reserved_bytes = get_reserved_bytes(device_index)
    usage = nvml.query_memory_usage(get_uuid(device_index))
    if usage.free_bytes is None:
        usage = replace(usage, free_bytes=get_real_memory_info(device_index)[0])
    # A segment that another thread reserves or releases during the query must not count as CUDA context.
    reserved_bytes = max(reserved_bytes, get_reserved_bytes(device_index))
    return usage.compute_non_allocator_memory(get_total_bytes(device_index), reserved_bytes)


def sample_memory(device_indexes: Iterable[int]) -> list[MemorySample]:
    """Return a sample for each of `device_indexes` on which memory has been reserved."""
    samples = []
    for index in device_indexes:
        stats, limit_bytes = private.get_memory_stats(index), limits.get_limit_bytes("pytorch", index)
        allocated, reserved = stats["allocated_bytes"]["all"], stats["reserved_bytes"]["all"]
        if reserved["peak"]:
            usage = (allocated["current"], reserved["current"], allocated["peak"])
            capacity_bytes = limit_bytes or get_total_bytes(index)
            samples.append(MemorySample(f"cuda:{index}", *usage, capacity_bytes, bool(limit_bytes)))
    return samples


def get_device_info(device_index: int) -> DeviceInfo:
    total_bytes, fraction = get_total_bytes(device_index), get_real_fraction(device_index)
    properties = torch.cuda.get_device_properties(device_index)
    return DeviceInfo(
        framework="pytorch",
        source="measured",
        gpu_index=device_index,
        gpu_name=properties.name,
        capability_major=properties.major,
        is_rocm=torch.version.hip is not None,
        total_bytes=total_bytes,
        limit_bytes=limits.get_limit_bytes("pytorch", device_index),
        allocator=AllocatorInfo(kind="caching", cap_bytes=int(fraction * total_bytes) if fraction < 1 else None),
        processes=nvml.list_other_processes(get_uuid(device_index)),
    )
