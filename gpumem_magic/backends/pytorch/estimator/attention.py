"""Rules for scaled_dot_product_attention. CUDA has a fused kernel in most cases, and the CPU only without dropout."""

from dataclasses import dataclass
from math import prod
from typing import Any

import torch

from gpumem_magic.allocators.base import round_up
from gpumem_magic.backends.pytorch.estimator.calls import Call, get_dense_bytes
from gpumem_magic.backends.pytorch.estimator.fusion import BackwardKernel, FusedKernel

_FLOAT_BYTES = 4
_MAX_FLASH_HEAD_SIZE = 256
_HEAD_ALIGNMENT_BYTES = 16
_MASK_ALIGNMENT = 8  # elements
_MASK_GRADIENT_ALIGNMENT = 16
_EFFICIENT_KERNEL_SUPPORTS_GQA = torch.__version__ >= "2.14"  # feature detection would need a GPU


@dataclass(frozen=True)
class _AttentionInputs:
    query: Any
    key: Any
    value: Any
    mask: Any

    @property
    def item_bytes(self) -> int:
        return int(self.query.dtype.itemsize)

    @property
    def row_count(self) -> int:
        return int(prod(self.query.sizes[:-1]))

    @property
    def output_bytes(self) -> int:
        return int(self.row_count * self.value.sizes[-1] * self.item_bytes)

    @property
    def group_size(self) -> int:
        """The number of query heads that share one key head."""
        return int(self.query.sizes[1] // self.key.sizes[1])

    @property
    def tensors(self) -> list[Any]:
        return [self.query, self.key, self.value]


def estimate_attention(call: Call) -> FusedKernel | None:
    query, key, value, mask, dropout, *_ = call.inputs
    inputs = _AttentionInputs(query, key, value, mask)
    if not all(tensor and len(tensor.sizes) == 4 and all(tensor.sizes) for tensor in inputs.tensors):
        return None
    is_fused_on_cpu = call.has_call("aten::_scaled_dot_product_flash_attention_for_cpu")
    if not (is_fused_on_cpu or dropout or mask or query.sizes[-1] != value.sizes[-1]):
        return None  # the CPU could have used its fused kernel, so the user selected the math backend
    if _supports_flash_kernel(inputs) or _supports_efficient_kernel(inputs):
        return _estimate_fused_attention(inputs)
    return _estimate_math_attention(inputs) if is_fused_on_cpu else None


def estimate_multi_head_attention(call: Call) -> FusedKernel | None:
    """The inference fast path of nn.MultiheadAttention. Only on CUDA does it avoid materializing the scores."""
    query, *_, mask, returns_scores, _, _ = call.inputs
    if mask or returns_scores or not query:  # the profiler omits nested tensors
        return None
    return FusedKernel(
        [get_dense_bytes(query)],
        BackwardKernel([]),
        scratch_bytes=[3 * get_dense_bytes(query), get_dense_bytes(query)],
        uses_cublas=True,
    )


def _supports_fused_kernel(inputs: _AttentionInputs) -> bool:
    batch_size = inputs.query.sizes[0]
    return inputs.item_bytes <= _FLOAT_BYTES and all(
        tensor.strides[-1] == 1 and tensor.sizes[0] == batch_size for tensor in inputs.tensors
    )


def _supports_flash_kernel(inputs: _AttentionInputs) -> bool:
    is_half, head_size = inputs.item_bytes < _FLOAT_BYTES, inputs.query.sizes[-1]
    has_flash_heads = head_size == inputs.value.sizes[-1] <= _MAX_FLASH_HEAD_SIZE
    return _supports_fused_kernel(inputs) and is_half and has_flash_heads and not inputs.mask


def _supports_efficient_kernel(inputs: _AttentionInputs) -> bool:
    is_aligned = all(tensor.sizes[-1] * inputs.item_bytes % _HEAD_ALIGNMENT_BYTES == 0 for tensor in inputs.tensors)
    supports_heads = inputs.group_size == 1 or _EFFICIENT_KERNEL_SUPPORTS_GQA
    return _supports_fused_kernel(inputs) and is_aligned and supports_heads


def _estimate_fused_attention(inputs: _AttentionInputs) -> FusedKernel:
    batch_size, head_count, query_length, head_size = inputs.query.sizes
    key_length, value_size = inputs.key.sizes[2], inputs.value.sizes[3]
    mask_bytes = _get_mask_copy_bytes(inputs)
    row_sums_bytes = inputs.row_count * _FLOAT_BYTES
    tile_rows = 128 if _supports_flash_kernel(inputs) else 64
    query_sums_bytes = (
        batch_size * head_count * round_up(query_length, tile_rows) * round_up(head_size, 64) * _FLOAT_BYTES
    )
    ungrouped_bytes = [
        get_dense_bytes(tensor) * inputs.group_size for tensor in (inputs.key, inputs.value) if inputs.group_size > 1
    ]
    backward = BackwardKernel(
        [get_dense_bytes(tensor) for tensor in inputs.tensors],
        [*ungrouped_bytes, row_sums_bytes, query_sums_bytes],
        inputs.row_count * round_up(key_length, _MASK_GRADIENT_ALIGNMENT) * inputs.item_bytes,
    )
    # CUDA's output is token-major, so merging the heads needs no copy.
    token_major_view = (
        [batch_size, query_length, head_count, value_size],
        [head_count * query_length * value_size, value_size, query_length * value_size, 1],
    )
    return FusedKernel(
        [inputs.output_bytes],
        backward,
        saved_inputs=[*inputs.tensors, None if mask_bytes else inputs.mask],
        saved_bytes=[mask_bytes, row_sums_bytes],
        saves_output=True,
        contiguous_view=token_major_view,
    )


def _get_mask_copy_bytes(inputs: _AttentionInputs) -> int:
    """The kernel needs a floating-point mask with aligned rows."""
    mask = inputs.mask
    if not mask or (mask.dtype != torch.bool and all(stride % _MASK_ALIGNMENT == 0 for stride in mask.strides[:-1])):
        return 0
    return int(prod(mask.sizes[:-1]) * round_up(mask.sizes[-1], _MASK_ALIGNMENT) * inputs.item_bytes)


def _estimate_math_attention(inputs: _AttentionInputs) -> FusedKernel:
    """CUDA falls back to the math backend in float32 or wider, which saves every score."""
    item_bytes = max(inputs.item_bytes, _FLOAT_BYTES)
    score_count = inputs.row_count * inputs.key.sizes[2]
    scores_bytes = score_count * item_bytes
    query_bytes = prod(inputs.query.sizes) * item_bytes
    key_bytes = prod(inputs.key.sizes) * inputs.group_size * item_bytes
    # CUDA saves copies of the inputs and the CPU saves the inputs, so only the difference is added.
    growth_bytes = query_bytes + 2 * key_bytes - sum(map(get_dense_bytes, inputs.tensors))
    # Backward peaks at the softmax. These blocks are not live then on CUDA, but they are on the CPU.
    cpu_only_bytes = 2 * inputs.output_bytes + sum(map(get_dense_bytes, inputs.tensors))
    return FusedKernel(
        [inputs.output_bytes],
        BackwardKernel(
            [get_dense_bytes(inputs.value)], [scores_bytes, scores_bytes, max(scores_bytes - cpu_only_bytes, 0)]
        ),
        saved_bytes=[max(growth_bytes, 0), scores_bytes],
        scratch_bytes=[query_bytes, key_bytes, key_bytes, scores_bytes, score_count],
    )
