"""Exposes PyTorch's tensors, autograd graphs and allocators to the referrer search."""

import sys
from collections.abc import Iterator
from contextlib import AbstractContextManager, suppress
from typing import Any

import torch

from gpumem_magic.backends.pytorch import private
from gpumem_magic.backends.pytorch.tracking.gradient_access import is_another_thread_training
from gpumem_magic.backends.pytorch.tracking.keras_adapter import get_keras_optimizer_classes
from gpumem_magic.backends.pytorch.workspaces import are_workspaces_persistent, get_workspace_sizes
from gpumem_magic.capture import limits
from gpumem_magic.capture.inspector import ObjectKind, Storage
from gpumem_magic.capture.variables import iter_class_members
from gpumem_magic.trace.usage import AllocatorUsage

# Attributes are read through the base class, so that no property of a subclass runs.
_TensorBase: Any = torch.Tensor.__base__
_get_layout, _get_grad_fn, _is_retaining_grad = (
    getattr(_TensorBase, name).__get__ for name in ("layout", "grad_fn", "retains_grad")
)
_PART_METHODS_BY_LAYOUT = {
    torch.sparse_coo: private.SPARSE_COO_PART_METHODS,
    **dict.fromkeys((torch.sparse_csr, torch.sparse_bsr), ("crow_indices", "col_indices", "values")),
    **dict.fromkeys((torch.sparse_csc, torch.sparse_bsc), ("ccol_indices", "row_indices", "values")),
}

# Autograd nodes that Python has accessed are freed recursively. Together with those of the layer tagger, this many
# cannot overflow the stack.
_MAX_VISITED_NODES = 2_500 if sys.platform == "win32" else 25_000
_VISITED_MARKER = object()  # each live visited node references it, so its reference count is their number


class TorchInspector:
    def __init__(self, backend_name: str, *, on_host: bool) -> None:
        self._backend_name = backend_name
        self._device_type = "cpu" if on_host else "cuda"
        self._can_read_gradients = not is_another_thread_training()
        self._descriptors_by_node_type: dict[type, dict[str, Any]] = {}

    def classify_type(self, cls: type) -> ObjectKind | None:
        if issubclass(cls, torch.Tensor):
            return ObjectKind.TENSOR
        if issubclass(cls, torch.nn.Module):
            return ObjectKind.MODEL
        if issubclass(cls, (torch.optim.Optimizer, *get_keras_optimizer_classes())):
            return ObjectKind.OPTIMIZER
        return ObjectKind.GRAPH if any(name == "next_functions" for name, _ in iter_class_members(cls)) else None

    def disable_overrides(self) -> AbstractContextManager[Any]:
        return private.disable_torch_function()  # type: ignore[no-any-return]

    def iter_storages(self, tensor: Any) -> Iterator[Storage]:
        with suppress(RuntimeError):  # `tensor` has no storage
            is_plain = type(tensor) is torch.Tensor or type(tensor) is torch.nn.Parameter
            part_methods = _PART_METHODS_BY_LAYOUT.get(_get_layout(tensor), ()) if is_plain else ()
            for part in [getattr(tensor.detach(), name)() for name in part_methods] or [tensor]:
                storage = _TensorBase.untyped_storage(part)
                has_device_memory = storage.device.type == self._device_type and storage.nbytes()
                # A wrapper subclass, such as DTensor, has a size but no address. Its inner tensors own the memory.
                if has_device_memory and (address := private.get_storage_address(part)):
                    yield Storage(str(storage.device), address, storage.nbytes())

    def is_weight(self, tensor: Any) -> bool:
        return issubclass(type(tensor), torch.nn.Parameter)

    def iter_native_referents(self, value: Any, kind: ObjectKind) -> Iterator[Any]:
        with suppress(RuntimeError):
            if kind is ObjectKind.TENSOR:
                yield (node := _get_grad_fn(value))
                # Reading the gradient of any other non-leaf tensor emits a warning.
                if self._can_read_gradients and (node is None or _is_retaining_grad(value)):
                    yield private.get_raw_gradient(value)
            else:
                yield from self._iter_node_referents(value)

    def _iter_node_referents(self, node: Any) -> Iterator[Any]:
        """Read saved tensors in raw form. Unpacking them would run hooks, and so recompute a checkpoint."""
        cls = type(node)
        if cls not in self._descriptors_by_node_type:
            self._descriptors_by_node_type[cls] = {
                name: descriptor
                for name, descriptor in iter_class_members(cls)
                if name.startswith(("next_functions", "variable", "metadata", private.RAW_SAVED_PREFIX))
                and type(descriptor) is type(_TensorBase.layout)
            }
        descriptors = dict(self._descriptors_by_node_type[cls])
        metadata = descriptors.pop("metadata").__get__(node) if "metadata" in descriptors else {}
        if "gpumem" not in metadata and sys.getrefcount(_VISITED_MARKER) > _MAX_VISITED_NODES:
            return
        metadata["gpumem"] = _VISITED_MARKER
        for name, descriptor in descriptors.items():
            with suppress(RuntimeError):  # the backward pass has freed the saved tensor
                value = descriptor.__get__(node)
                if name == "next_functions":
                    yield from (next_node for next_node, _ in value)
                elif name == "variable":
                    yield value
                else:
                    yield from (getattr(saved, "data", None) for saved in (value if type(value) is tuple else (value,)))

    def list_allocators(self) -> list[AllocatorUsage]:
        from gpumem_magic.backends.pytorch.cuda import device  # a CPU build lacks its imports

        if private.describe_unsupported_allocator():
            return []
        segments = private.take_snapshot()["segments"] if torch.cuda.get_allocator_backend() == "native" else []
        allocators = []
        for index in filter(private.has_cuda_context, range(torch.cuda.device_count())):
            blocks = [
                block
                for segment in segments
                if segment["device"] == index
                for block in segment["blocks"]
                if block["state"] == "active_allocated"
            ]
            workspace_sizes = get_workspace_sizes() if are_workspaces_persistent() else set()
            allocators.append(
                AllocatorUsage(
                    f"cuda:{index}",
                    self._backend_name,
                    device.get_uuid(index),
                    torch.cuda.get_device_name(index),
                    device.get_total_bytes(index),
                    limits.get_limit_bytes(self._backend_name, index),
                    torch.cuda.memory_allocated(index),
                    device.get_reserved_bytes(index),
                    device.measure_non_allocator_memory(index).total_bytes,
                    block_bytes={block["address"]: block["size"] for block in blocks},
                    workspace_addresses=frozenset(
                        block["address"] for block in blocks if block["requested_size"] in workspace_sizes
                    ),
                )
            )
        return allocators

    def empty_cache(self) -> None:
        torch.cuda.empty_cache()
