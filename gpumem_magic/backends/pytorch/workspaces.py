"""The workspaces that PyTorch allocates for cuBLAS: either for each operation, or once per thread and stream."""

import gc
import os
from itertools import compress

import torch

from gpumem_magic.allocators.cublas import (
    CUBLAS_WORKSPACE_BYTES,
    CUBLASLT_WORKSPACE_BYTES,
    HOPPER_CUBLAS_WORKSPACE_BYTES,
)
from gpumem_magic.backends.pytorch import private
from gpumem_magic.builder.attribution import WorkspaceHints
from gpumem_magic.builder.trace_builder import NO_OWNER, OWNERSHIP, REQUESTED, TraceBuilder
from gpumem_magic.capture.signals import suppress_internal

_CACHE_VARIABLE = "TORCH_CUBLAS_WORKSPACE_CACHE"


def are_workspaces_persistent() -> bool:
    """No API reports this. Versions that allocate per operation document _CACHE_VARIABLE, also in CPU builds."""
    documentation = getattr(getattr(torch.backends.cuda, "blas_workspace_size", None), "__doc__", None) or ""
    return _CACHE_VARIABLE not in documentation or os.environ.get(_CACHE_VARIABLE) == "1"


def has_unified_workspace() -> bool:
    """Whether cuBLASLt shares the persistent workspace of cuBLAS."""
    return hasattr(torch.backends.cuda, "cublaslt_workspace_size")


def get_workspace_sizes() -> set[int]:
    if not has_unified_workspace():
        is_hopper_or_later = torch.cuda.get_device_capability()[0] >= 9
        cublas_bytes = HOPPER_CUBLAS_WORKSPACE_BYTES if is_hopper_or_later else CUBLAS_WORKSPACE_BYTES
        return {cublas_bytes, CUBLASLT_WORKSPACE_BYTES}
    if are_workspaces_persistent():
        return {private.get_cublas_workspace_size()}
    return {private.get_cublas_workspace_size(), private.get_cublaslt_workspace_size()}


def describe_workspaces(builder: TraceBuilder, thread_count: int) -> WorkspaceHints:
    sizes_bytes = get_workspace_sizes()
    if not are_workspaces_persistent():
        return WorkspaceHints(per_operation_sizes=sizes_bytes)
    is_ambiguous = HOPPER_CUBLAS_WORKSPACE_BYTES in sizes_bytes and any(
        block[REQUESTED] == HOPPER_CUBLAS_WORKSPACE_BYTES and block[OWNERSHIP] == NO_OWNER
        for block in builder.blocks.values()
    )
    return WorkspaceHints((), sizes_bytes, thread_count, _find_storage_addresses() if is_ambiguous else ())


def _find_storage_addresses() -> set[int]:
    """Return the address of every plain tensor and storage that has a Python object. A workspace has none."""
    objects, addresses = gc.get_objects(), set()
    type_ids = {id(torch.Tensor), id(torch.UntypedStorage)}
    for value in compress(objects, map(type_ids.__contains__, map(id, map(type, objects)))):
        with suppress_internal(RuntimeError):  # the tensor has no storage of its own
            addresses.add(private.get_storage_address(value) if type(value) is torch.Tensor else value.data_ptr())
    return addresses
