"""CUDA's autocast runs softmax, norms and more in float32, where the CPU's leaves them in half precision.

A block is *upcast* if it is half precision on the CPU and float32 on CUDA. Results computed from it are upcast too,
until a matrix multiplication or a convolution downcasts them.
"""

from typing import Any

from gpumem_magic.backends.pytorch.estimator.calls import Call, Event, get_dense_bytes
from gpumem_magic.backends.pytorch.estimator.stream import AllocationStream, Block


def _parse_operators(names: str) -> frozenset[str]:
    return frozenset(f"aten::{name}" for name in names.split())


_FLOAT32_OPERATORS_THAT_SAVE_INPUT = _parse_operators(
    "layer_norm group_norm rms_norm pow log log1p log2 log10 softplus"
)
_FLOAT32_OPERATORS = _FLOAT32_OPERATORS_THAT_SAVE_INPUT | _parse_operators(
    "softmax log_softmax exp expm1 rsqrt reciprocal cumsum cumprod upsample_nearest1d upsample_nearest2d "
    "upsample_nearest3d upsample_linear1d upsample_bilinear2d upsample_bicubic2d upsample_trilinear3d"
)
_HALF_OPERATORS = _parse_operators(
    "linear matmul einsum mm addmm bmm baddbmm prelu scaled_dot_product_attention conv1d conv2d conv3d "
    "conv_transpose1d conv_transpose2d conv_transpose3d convolution_backward"
)
# clamp_min is ReLU's kernel.
_OPERATORS_THAT_SAVE_RESULT = _parse_operators("_softmax _log_softmax exp sigmoid tanh clamp_min")


class AutocastModel:
    def __init__(self, stream: AllocationStream) -> None:
        self.was_used = False
        self._stream = stream
        self._cast_call: Call | None = None  # the running operator that autocast has chosen a precision for

    def enter_call(self, call: Call, *, is_in_backward: bool) -> None:
        self.was_used |= call.is_autocast
        if self._cast_call or not self.was_used:
            return
        if call.name in _HALF_OPERATORS:
            self._cast_call = call
            for tensor in _get_float_inputs(call):
                if (block := self._stream.get_block(tensor.storage_data_ptr)) and block.is_upcast:
                    self._downcast_block(tensor, block, is_in_backward=is_in_backward)
        elif call.is_autocast and call.name in _FLOAT32_OPERATORS and _runs_in_half(call):
            self._cast_call = call
            block = self._stream.get_block(_get_float_inputs(call)[0].storage_data_ptr)
            if block and not (block.is_upcast or block.was_cast) and call.name in _FLOAT32_OPERATORS_THAT_SAVE_INPUT:
                block.was_cast = True
                self._stream.resize(block, 2 * block.size_bytes)

    def exit_call(self, call: Call) -> None:
        if self._cast_call is call:
            self._cast_call = None

    def allocate_results(self, kernel: Call, results: list[Event]) -> list[Block]:
        """Only the first of `results` can be upcast. Any others are indices or statistics."""
        if not (results and self.was_used and self._has_upcast_result(kernel)):
            return list(map(self._stream.allocate, results))
        first = self._stream.allocate(results[0]._replace(size_bytes=2 * results[0].size_bytes))
        first.is_upcast, first.is_saved_as_result = True, kernel.name in _OPERATORS_THAT_SAVE_RESULT
        return [first, *map(self._stream.allocate, results[1:])]

    def _has_upcast_result(self, call: Call) -> bool:
        if self._cast_call:
            return self._cast_call.name in _FLOAT32_OPERATORS
        blocks = (self._stream.get_block(tensor.storage_data_ptr) for tensor in _get_float_inputs(call))
        return any(block and block.is_upcast for block in blocks) and _runs_in_half(call)

    def _downcast_block(self, tensor: Any, block: Block, *, is_in_backward: bool) -> None:
        """The CPU saves `tensor` for backward, and CUDA saves a half-precision copy for each operator that reads it."""
        if not (block.was_cast or block.is_saved_as_result):
            self._stream.resize(block, block.size_bytes // 2)
        elif not is_in_backward:
            block.dependents += self._stream.add_blocks([get_dense_bytes(tensor)])
        block.was_cast = True


def _get_float_inputs(call: Call) -> list[Any]:
    inputs = (tensor for value in call.inputs for tensor in (value if isinstance(value, list) else [value]))
    return [tensor for tensor in inputs if hasattr(tensor, "sizes") and tensor.sizes and tensor.dtype.is_floating_point]


def _runs_in_half(call: Call) -> bool:
    """Norms take float32 weights with a half input. Other operators return float32 for mixed inputs or on request."""
    tensors = _get_float_inputs(call)[: 1 if "_norm" in call.name else None]
    return bool(tensors) and all(tensor.dtype.itemsize == 2 for tensor in tensors) and not _has_explicit_cast(call)


def _has_explicit_cast(call: Call) -> bool:
    return call.name in ("aten::softmax", "aten::log_softmax") and call.has_call("aten::to")
