"""What CUDA kernels allocate besides their results, which a dispatch mode cannot see, and their FLOPs."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from gpumem_magic.allocators.base import round_up
from gpumem_magic.backends.pytorch import workspaces
from gpumem_magic.backends.pytorch.estimator.reductions import count_buffer_items
from gpumem_magic.backends.pytorch.simulator.host_values import iter_tensors

_FLOAT_BYTES = 4
_MATRIX_PRODUCTS = frozenset({"mm", "addmm", "_addmm_activation", "bmm", "baddbmm", "addbmm", "mv", "addmv", "dot"})


class KernelCost(NamedTuple):
    scratch_bytes: list[int]
    flop_count: int = 0
    cudnn_margin_bytes: int = 0
    persistent_workspace_bytes: int = 0


class KernelModel:
    NO_COST = KernelCost([])

    def __init__(self, device: torch.device, other_bytes: int) -> None:
        """`other_bytes` includes the persistent cuBLAS workspaces that exist already."""
        from torch.utils.flop_counter import flop_registry

        self._flop_formulas: dict[Any, Callable[..., int]] = flop_registry
        self._other_bytes = other_bytes
        self._is_workspace_persistent = workspaces.are_workspaces_persistent()
        self._workspace_sizes = sorted(workspaces.get_workspace_sizes())
        properties = torch.cuda.get_device_properties(device)
        self._resident_threads = properties.multi_processor_count * properties.max_threads_per_multi_processor

    def needs_persistent_workspace(self, *, is_backward: bool) -> bool:
        return self._other_bytes < self._workspace_sizes[-1] * (2 if is_backward else 1)

    def run_meta_kernel(self, operator: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        result = operator(*args, **kwargs)
        name = operator.overloadpacket.__name__
        if name in ("convolution", "convolution_backward"):
            return _apply_cudnn_layout(result, *args[name == "convolution_backward" :][:2])
        return result

    def get_cost(self, operator: Any, args: Any, kwargs: dict[str, Any], result: Any) -> KernelCost:
        name = operator.overloadpacket.__name__
        formula = self._flop_formulas.get(operator.overloadpacket)
        try:
            flop_count = formula(*args, **kwargs, out_val=result) if formula else 0
        except (AssertionError, TypeError):  # some formulas reject grouped-query attention
            flop_count = 0
        if name in _MATRIX_PRODUCTS:
            copies = [_get_dense_bytes(each) for each in args[-2:] if not _is_blas_compatible(each)]
            if self._is_workspace_persistent:
                return KernelCost(copies, flop_count, persistent_workspace_bytes=self._workspace_sizes[-1])
            uses_cublaslt = "addmm" in name and args[0].dim() == 1
            return KernelCost([*copies, self._workspace_sizes[0 if uses_cublaslt else -1]], flop_count)
        if name in ("convolution", "convolution_backward"):
            operands = args[: 3 if name == "convolution_backward" else 2]
            memory_format = _get_cudnn_format(*operands[-2:])
            copies = [
                _get_dense_bytes(each) for each in operands if not each.is_contiguous(memory_format=memory_format)
            ]
            # Most of cuDNN's fast algorithms first copy their operands into another layout.
            margin_bytes = sum(map(_get_dense_bytes, operands if len(operands) == 3 else (*operands, result)))
            return KernelCost(copies, flop_count, cudnn_margin_bytes=margin_bytes)
        if name in ("sum", "mean"):
            scratch_bytes = self._get_reduction_scratch(args[0], args[1] if len(args) > 1 else None)
        else:
            scratch_bytes = _SCRATCH_RULES[name](args, result) if name in _SCRATCH_RULES else []
        return KernelCost(scratch_bytes, flop_count) if flop_count or any(scratch_bytes) else self.NO_COST

    def _get_reduction_scratch(self, tensor: Tensor, dimensions: list[int] | None) -> list[int]:
        """A sum over outer dimensions, such as the gradient of a bias, stages its partial sums in a buffer."""
        if not dimensions or tensor.numel() < 2:
            return []
        reduced = {dimension % tensor.dim() for dimension in dimensions}
        stride, innermost = min((tensor.stride(index), index) for index, size in enumerate(tensor.shape) if size > 1)
        if innermost in reduced:
            return []
        row_count = torch.Size([tensor.shape[index] for index in reduced]).numel()
        vector_size = next(size for size in (4, 2, 1) if tensor.shape[innermost] % size == 0) if stride == 1 else 1
        item_count = count_buffer_items(row_count, tensor.numel() // row_count, vector_size, self._resident_threads)
        return [item_count * max(tensor.element_size(), _FLOAT_BYTES)]


def _get_dense_bytes(tensor: Tensor) -> int:
    return tensor.numel() * tensor.element_size()


def _get_copy_sizes(*values: Any) -> list[int]:
    """The sizes of the copies that `contiguous()` makes."""
    return [_get_dense_bytes(tensor) for tensor in iter_tensors(values) if not tensor.is_contiguous()]


def _is_blas_compatible(matrix: Any) -> bool:
    if not isinstance(matrix, Tensor) or matrix.dim() < 2:
        return True
    (row_count, column_count), (row_stride, column_stride) = matrix.shape[-2:], matrix.stride()[-2:]
    is_row_major = (column_stride == 1 or column_count == 1) and (row_stride >= column_count or row_count == 1)
    return is_row_major or (row_stride == 1 and column_stride >= row_count)


def _get_cudnn_format(*operands: Tensor) -> torch.memory_format:
    is_channels_last = any(
        tensor.dim() == 4 and tensor.stride(1) == 1 < tensor.shape[1] and not tensor.is_contiguous()
        for tensor in operands
    )
    return torch.channels_last if is_channels_last else torch.contiguous_format


def _apply_cudnn_layout(result: Any, data: Tensor, weight: Tensor) -> Any:
    def convert(tensor: Tensor | None) -> Tensor | None:
        is_image = tensor is not None and tensor.dim() == 4
        return (
            tensor.contiguous(memory_format=_get_cudnn_format(data, weight))
            if tensor is not None and is_image
            else tensor
        )

    return convert(result) if isinstance(result, Tensor) else tuple(map(convert, result))


def _get_attention_backward_scratch(args: Any, tile_row_count: int) -> list[int]:
    gradient, query, key, value = args[:4]
    batch_size, head_count, length, head_size = query.shape
    group_size = head_count // key.shape[1]
    row_count = batch_size * head_count * round_up(length, tile_row_count)
    return [
        *_get_copy_sizes(gradient.transpose(1, 2)),
        *(_get_dense_bytes(tensor) * group_size for tensor in (key, value) if group_size > 1),
        row_count * _FLOAT_BYTES,
        row_count * round_up(head_size, 64) * _FLOAT_BYTES,
    ]


def _get_embedding_backward_scratch(args: Any, _result: Any) -> list[int]:
    """Above 3,072 indices, the kernel sorts them and sums partial gradients of ten rows each."""
    gradient, indexes, row_count = args[:3]
    index_count = indexes.numel()
    if index_count <= 3072:
        return _get_copy_sizes(gradient)
    segment_count = index_count // 10 + min(index_count, row_count)
    return [*_get_copy_sizes(gradient), 5 * 8 * index_count, segment_count * gradient.shape[-1] * _FLOAT_BYTES]


_SCRATCH_RULES: dict[str, Callable[[Any, Any], list[int]]] = {
    "_softmax": lambda args, _: _get_copy_sizes(args[0]),
    "_log_softmax": lambda args, _: _get_copy_sizes(args[0]),
    "_softmax_backward_data": lambda args, _: [_get_dense_bytes(args[1])],  # the product of gradient and output
    "_log_softmax_backward_data": lambda args, _: _get_copy_sizes(args[:2]),
    "native_layer_norm": lambda args, _: _get_copy_sizes(args[0]),
    "native_layer_norm_backward": lambda args, _: _get_copy_sizes(args[:2]),
    "_fused_rms_norm": lambda args, _: _get_copy_sizes(args[0]),
    "_fused_rms_norm_backward": lambda args, _: _get_copy_sizes(args[:2]),
    "nll_loss2d_forward": lambda args, _: _get_copy_sizes(args[0]),
    "embedding_dense_backward": _get_embedding_backward_scratch,
    "_scaled_dot_product_flash_attention_backward": lambda args, _: _get_attention_backward_scratch(args, 128),
    "_scaled_dot_product_efficient_attention_backward": lambda args, _: _get_attention_backward_scratch(args, 64),
}
