"""Replaces the operators that the CPU runs with one fused CUDA kernel, in forward and in backward."""

from dataclasses import dataclass, field
from typing import Any

from gpumem_magic.backends.pytorch.estimator.autocast import AutocastModel
from gpumem_magic.backends.pytorch.estimator.calls import Call, Event, Item, get_dense_bytes
from gpumem_magic.backends.pytorch.estimator.stream import AllocationStream


@dataclass(frozen=True)
class BackwardKernel:
    gradients_bytes: list[int]
    scratch_bytes: list[int] = field(default_factory=list)
    mask_gradient_bytes: int = 0  # scratch, if the attention mask requires a gradient
    uses_cublas: bool = False
    needs_dense_gradient: bool = False  # it first copies a broadcast gradient, such as that of a sum


@dataclass(frozen=True)
class FusedKernel:
    outputs_bytes: list[int]
    backward: BackwardKernel
    saved_inputs: list[Any] = field(default_factory=list)
    saved_bytes: list[int] = field(default_factory=list)  # allocated only to be saved for backward
    scratch_bytes: list[int] = field(default_factory=list)
    saves_output: bool = False
    uses_cublas: bool = False
    cudnn_margin_bytes: int = 0  # how much more cuDNN may allocate
    contiguous_view: tuple[list[int], list[int]] | None = None  # sizes and strides, of the first output


def run_forward(stream: AllocationStream, call: Call, kernel: FusedKernel, autocast: AutocastModel) -> None:
    inputs = [stream.get_block(tensor.storage_data_ptr) for tensor in kernel.saved_inputs if tensor]
    with stream.replace_allocations(call.items) as allocations:
        matches = [(size_bytes, _pop_last_allocation(allocations, size_bytes)) for size_bytes in kernel.outputs_bytes]
        outputs = autocast.allocate_results(call, [result for _, result in matches if result])
        if outputs:
            outputs[0].contiguous_view = kernel.contiguous_view
        # A result with another dtype on the CPU is indistinguishable from its saved tensors, and has their lifetime.
        cuda_only_blocks = stream.add_blocks(
            [*kernel.saved_bytes, *(size_bytes for size_bytes, result in matches if not result)]
        )
        stream.add_scratch(kernel.scratch_bytes)
        stream.save_for_backward(
            [*inputs, *cuda_only_blocks, *(outputs[:1] if kernel.saves_output else [])], allocations
        )
        stream.release_blocks(cuda_only_blocks)


def run_backward(stream: AllocationStream, nodes: list[Item], kernel: BackwardKernel) -> None:
    with stream.replace_allocations(nodes) as allocations:
        for gradient in allocations:
            stream.allocate(gradient)
        # Autograd has accumulated these into existing gradients, and freed them.
        accumulated_bytes = [
            size_bytes for size_bytes in kernel.gradients_bytes if not _pop_last_allocation(allocations, size_bytes)
        ]
        mask_bytes = kernel.mask_gradient_bytes if any(map(_sums_mask_gradient, nodes)) else 0
        copy_bytes = _get_broadcast_gradient_bytes(nodes[0]) if kernel.needs_dense_gradient else 0
        stream.add_scratch([*accumulated_bytes, mask_bytes, copy_bytes, *kernel.scratch_bytes])


def _get_broadcast_gradient_bytes(node: Item) -> int:
    """Return the dense size of the gradient that enters `node`, or 0 unless it is a broadcast view."""
    gradient = node.find_first_input(node.name.rpartition(" ")[2]) if isinstance(node, Call) else None
    return get_dense_bytes(gradient) if 0 in getattr(gradient, "strides", ()) else 0


def _sums_mask_gradient(node: Item) -> bool:
    return isinstance(node, Call) and node.name.endswith(": AddBackward0") and node.has_call("aten::sum")


def _pop_last_allocation(allocations: list[Event], size_bytes: int) -> Event | None:
    """The profiler does not identify an operator's results, but they are its last allocations."""
    for index in reversed(range(len(allocations))):
        if allocations[index].size_bytes == size_bytes:
            return allocations.pop(index)
    return None
