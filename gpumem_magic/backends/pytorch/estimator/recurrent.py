"""Rules for LSTM, GRU and RNN, which are one cuDNN call on CUDA, and for their cells, which are fused kernels."""

from math import prod

from gpumem_magic.backends.pytorch.estimator.calls import Call, get_dense_bytes, is_contiguous
from gpumem_magic.backends.pytorch.estimator.fusion import BackwardKernel, FusedKernel

GATE_COUNTS = {"aten::lstm": 4, "aten::gru": 3, "aten::rnn_tanh": 1, "aten::rnn_relu": 1}
_HALF_BYTES = 2


def estimate_reserve_bytes(operator_name: str, step_count: int, layer_count: int, state_bytes: int) -> int:
    """cuDNN does not document this size. Backward needs each gate and the state, for every time step and layer."""
    return step_count * layer_count * (GATE_COUNTS[operator_name] + 1) * state_bytes


def estimate_rnn(call: Call) -> FusedKernel:
    inputs = call.inputs
    if isinstance(inputs[3], list):  # a packed sequence
        sequence, batch_sizes, state, weights, _, _, _, is_training, is_bidirectional = inputs
        is_batch_first, step_count = False, batch_sizes.sizes[0]
    else:
        sequence, state, weights, _, _, _, is_training, is_bidirectional, is_batch_first = inputs
        step_count = sequence.sizes[is_batch_first]
    states = state if isinstance(state, list) else [state]
    layer_count, batch_size, output_size = states[0].sizes  # one layer per direction
    # The CPU's autocast covers only some of these operators, and CUDA's covers all.
    cast_bytes = [get_dense_bytes(tensor) // 2 for tensor in (sequence, *weights)] if call.is_autocast else []
    item_bytes = _HALF_BYTES if call.is_autocast else sequence.dtype.itemsize
    output_bytes = prod(sequence.sizes[:-1]) * item_bytes * output_size * (2 if is_bidirectional else 1)
    state_bytes = batch_size * states[-1].sizes[-1] * item_bytes
    reserve_bytes = estimate_reserve_bytes(call.name, step_count, layer_count, state_bytes)
    axes = [1, 0, 2] if is_batch_first else range(len(sequence.sizes))
    is_time_major = is_contiguous([sequence.sizes[axis] for axis in axes], [sequence.strides[axis] for axis in axes])
    copy_bytes = 0 if is_time_major else get_dense_bytes(sequence)
    return FusedKernel(
        [output_bytes, *map(get_dense_bytes, states)],
        BackwardKernel(
            [get_dense_bytes(sequence), *map(get_dense_bytes, weights)],
            [output_bytes if is_batch_first else 0, copy_bytes, *map(get_dense_bytes, states * 2)],
            needs_dense_gradient=not is_batch_first,
        ),
        saved_inputs=[] if call.is_autocast else [sequence, *states],
        saved_bytes=[*cast_bytes, reserve_bytes if is_training else 0],
        scratch_bytes=[copy_bytes],
        saves_output=True,
        cudnn_margin_bytes=reserve_bytes,
    )


def estimate_rnn_cell(call: Call) -> FusedKernel:
    """CUDA saves the input gates, the hidden gates and a workspace."""
    step, state, *weights = call.inputs
    states = state if isinstance(state, list) else [state]
    state_bytes = get_dense_bytes(states[0])
    gates_bytes = state_bytes * GATE_COUNTS[call.name.removesuffix("_cell")]
    workspace_bytes = gates_bytes if call.name == "aten::lstm_cell" else 5 * state_bytes
    return FusedKernel(
        [state_bytes] * len(states),
        BackwardKernel(
            [get_dense_bytes(tensor) for tensor in (step, *states, *weights) if tensor], [gates_bytes], uses_cublas=True
        ),
        saved_inputs=[step, *states],
        saved_bytes=[gates_bytes, gates_bytes, workspace_bytes],
        uses_cublas=True,
    )
