"""Measures the current memory usage of each GPU, and releases the memory that only IPython references."""

import gc
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from gpumem_magic.capture import nvml
from gpumem_magic.capture.referrers.garbage import find_garbage_root
from gpumem_magic.capture.referrers.pruning import prune_outputs
from gpumem_magic.capture.referrers.roots import (
    DROPPED,
    LAST_TRACEBACK,
    Root,
    clear_last_traceback,
    collect_ipython_roots,
    collect_variable_roots,
    replace_outputs,
)
from gpumem_magic.capture.referrers.search import SearchResult, find_retained_memory
from gpumem_magic.capture.registry import create_inspectors
from gpumem_magic.sizes import MIB
from gpumem_magic.trace.usage import AllocatorUsage, DeviceUsage, ReleasedReferences

_SEARCH_TIMEOUT_S = 2


def list_allocators() -> list[AllocatorUsage]:
    return [allocator for inspector in create_inspectors() for allocator in inspector.list_allocators()]


def measure_device_usage(namespace: Mapping[str, Any]) -> tuple[list[DeviceUsage], bool]:
    """Return the usage of each GPU, and whether the referrer search finished before its timeout."""
    allocators = list_allocators()
    block_bytes = {address: size for allocator in allocators for address, size in allocator.block_bytes.items()}
    result = _search_all_roots(namespace, block_bytes) if allocators else SearchResult()
    untraced_bytes = sum(allocator.allocated_bytes for allocator in allocators) - sum(result.bytes_by_device.values())
    if result.is_complete and untraced_bytes > MIB and (garbage_root := find_garbage_root()).value:
        result = _search_all_roots(namespace, block_bytes, garbage_root)
    allocators_by_uuid: dict[str, list[AllocatorUsage]] = defaultdict(list)
    for allocator in allocators:
        workspace_bytes = sum(map(block_bytes.__getitem__, allocator.workspace_addresses - result.addresses))
        allocators_by_uuid[allocator.gpu_uuid].append(
            replace(
                allocator,
                retained_memory=result.retained_by_device.get(allocator.device, []),
                traced_bytes=result.bytes_by_device.get(allocator.device, 0),
                workspace_bytes=workspace_bytes,
            )
        )
    unused_gpus = [
        DeviceUsage(
            f"GPU {gpu.nvml_index} ({gpu.name})",
            gpu.total_bytes,
            [],
            gpu.own_process_bytes,  # allocated by another library, such as CuPy or JAX
            gpu.total_bytes - gpu.free_bytes,
            gpu.processes,
            gpu.includes_driver_reserved,
        )
        for gpu in nvml.list_gpus()
        if gpu.uuid not in allocators_by_uuid
    ]
    return [*map(_measure_gpu_usage, allocators_by_uuid.values()), *unused_gpus], result.is_complete


def release_ipython_references(namespace: Mapping[str, Any]) -> ReleasedReferences:
    """The last traceback is always cleared, because it can hold memory that the search cannot see."""
    released = _release_outputs(namespace)
    clear_last_traceback()
    gc.collect()
    for inspector in create_inspectors():
        inspector.empty_cache()
    return released


def _release_outputs(namespace: Mapping[str, Any]) -> ReleasedReferences:
    """A separate function, so that its references to the outputs are gone before the collection."""
    result = _search_all_roots(namespace, {})
    outputs = {root.name: root.value for root in collect_ipython_roots() if root.name != LAST_TRACEBACK}
    replacements = prune_outputs(outputs, result)
    replace_outputs(replacements)
    changed = {name: replacements[id(value)] for name, value in sorted(outputs.items()) if id(value) in replacements}
    dropped_names = [name for name, replacement in changed.items() if replacement is DROPPED]
    pruned_names = [name for name in changed if name not in dropped_names]
    if LAST_TRACEBACK in result.ipython_bytes_by_root:
        dropped_names.append(LAST_TRACEBACK)
    return ReleasedReferences(dropped_names, pruned_names)


def _search_all_roots(namespace: Mapping[str, Any], block_bytes: dict[int, int], *extra_roots: Root) -> SearchResult:
    roots = [*collect_variable_roots(namespace), *collect_ipython_roots(), *extra_roots]
    return find_retained_memory(roots, _SEARCH_TIMEOUT_S, block_bytes=block_bytes)


def _measure_gpu_usage(allocators: list[AllocatorUsage]) -> DeviceUsage:
    """All `allocators` are on the same GPU."""
    first, reserved_bytes = allocators[0], sum(allocator.reserved_bytes for allocator in allocators)
    memory = nvml.query_memory_usage(first.gpu_uuid).compute_non_allocator_memory(first.total_bytes, reserved_bytes)
    non_allocator_bytes = memory.total_bytes
    if non_allocator_bytes is None and first.non_allocator_bytes is not None:
        non_allocator_bytes = max(0, first.non_allocator_bytes + first.reserved_bytes - reserved_bytes)
    title = f"{' and '.join(allocator.device for allocator in allocators)} ({first.gpu_name})"
    processes = nvml.list_other_processes(first.gpu_uuid)
    return DeviceUsage(title, first.total_bytes, allocators, memory.cuda_context_bytes, non_allocator_bytes, processes)
