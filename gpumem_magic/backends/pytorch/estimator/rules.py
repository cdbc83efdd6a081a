"""The table of operators that allocate differently on CUDA, with the rules that need no module of their own."""

from collections.abc import Callable
from math import prod

from gpumem_magic.backends.pytorch.estimator.attention import estimate_attention, estimate_multi_head_attention
from gpumem_magic.backends.pytorch.estimator.calls import Call, get_dense_bytes
from gpumem_magic.backends.pytorch.estimator.fusion import BackwardKernel, FusedKernel
from gpumem_magic.backends.pytorch.estimator.recurrent import GATE_COUNTS, estimate_rnn, estimate_rnn_cell
from gpumem_magic.backends.pytorch.estimator.reductions import estimate_reduction_scratch

_FLOAT_BYTES, _INDEX_BYTES = 4, 8
_MAX_UNSORTED_INDICES = 3072
_ROWS_PER_PARTIAL_SUM = 10


def _estimate_dropout(call: Call) -> FusedKernel | None:
    """CUDA saves a one-byte mask, and the CPU a mask in the input's dtype."""
    tensor, probability, _ = call.inputs
    if not (tensor and 0 < probability < 1):
        return None
    return FusedKernel(
        [get_dense_bytes(tensor)], BackwardKernel([get_dense_bytes(tensor)]), saved_bytes=[prod(tensor.sizes)]
    )


def _estimate_rms_norm(call: Call) -> FusedKernel:
    tensor, _, weight, _ = call.inputs
    row_count = prod(tensor.sizes[: -len(weight.sizes) if weight else -1])
    return FusedKernel(
        [get_dense_bytes(tensor)],
        BackwardKernel([get_dense_bytes(tensor)], needs_dense_gradient=True),
        saved_inputs=[tensor],
        saved_bytes=[row_count * _FLOAT_BYTES],
    )


def _estimate_cross_entropy(call: Call) -> FusedKernel | None:
    """Under autocast the CPU upcasts the logits first. CUDA upcasts after the softmax, and saves both tensors."""
    logits = call.inputs[0]
    if logits.dtype.itemsize >= _FLOAT_BYTES or not call.has_call(call.name):
        return None
    half_bytes = get_dense_bytes(logits)
    return FusedKernel([], BackwardKernel([half_bytes], [half_bytes]), saved_bytes=[half_bytes, 2 * half_bytes])


def _estimate_softmax_backward_scratch(call: Call) -> list[int]:
    return [get_dense_bytes(call.inputs[0])]


def _estimate_embedding_backward_scratch(call: Call) -> list[int]:
    """CUDA sorts the indices, and sums the gradients of equal indices in two passes."""
    gradient, indices, row_count, *_ = call.inputs
    index_count = prod(indices.sizes)
    if index_count <= _MAX_UNSORTED_INDICES:
        return []
    max_partial_sums = index_count // _ROWS_PER_PARTIAL_SUM + min(index_count, row_count)
    return [*[index_count * _INDEX_BYTES] * 3, max_partial_sums * gradient.sizes[-1] * _FLOAT_BYTES]


# A rule returns None if CUDA allocates the same as the CPU.
FUSION_RULES: dict[str, Callable[[Call], FusedKernel | None]] = {
    "aten::scaled_dot_product_attention": estimate_attention,
    "aten::_native_multi_head_attention": estimate_multi_head_attention,
    "aten::dropout": _estimate_dropout,
    "aten::_fused_rms_norm": _estimate_rms_norm,
    "aten::cross_entropy_loss": _estimate_cross_entropy,
    "aten::lstm_cell": estimate_rnn_cell,
    "aten::gru_cell": estimate_rnn_cell,
    **dict.fromkeys(GATE_COUNTS, estimate_rnn),
}
SCRATCH_RULES: dict[str, Callable[[Call], list[int]]] = {
    "aten::_softmax_backward_data": _estimate_softmax_backward_scratch,
    "aten::embedding_dense_backward": _estimate_embedding_backward_scratch,
    "aten::sum": estimate_reduction_scratch,
    "aten::mean": estimate_reduction_scratch,
}
# Their CPU kernels make contiguous copies of the inputs, and their CUDA kernels do not.
STRIDED_INPUT_OPERATORS = frozenset({"aten::_softmax_backward_data"})
# Overrides the dispatcher's table, where that misreports whether an operator has its own CPU kernel.
HAS_CPU_KERNEL = {
    "aten::_convolution": True,
    "aten::convolution_backward": True,
    "aten::_native_multi_head_attention": False,
    "aten::_transformer_encoder_layer_fwd": False,
}
