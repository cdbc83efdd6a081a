"""Replaces cuDNN's RNN call, which reads the addresses of the weights, by one with the same allocations."""

from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from gpumem_magic.backends.pytorch import private
from gpumem_magic.backends.pytorch.estimator.recurrent import estimate_reserve_bytes
from gpumem_magic.backends.pytorch.simulator.dispatch import SimulationMode
from gpumem_magic.capture.patches import patch_attribute


def patch_recurrent_layers(mode: SimulationMode, undo: ExitStack) -> None:
    if torch.backends.cudnn.enabled:
        undo.callback(patch_attribute(nn.RNNBase, "flatten_parameters", lambda _module: None))
        names = ("lstm", "gru", "rnn_tanh", "rnn_relu")
        private.patch_rnn_functions({name: partial(_run_rnn, mode, name) for name in names}, undo)


def _run_rnn(mode: SimulationMode, name: str, *args: Any) -> tuple[Tensor, ...]:
    if isinstance(args[3], list):  # a packed sequence
        sequence, batch_sizes, state, weights, _, _, _, is_training, is_bidirectional = args
        is_batch_first, step_count = False, len(batch_sizes)
    else:
        sequence, state, weights, _, _, _, is_training, is_bidirectional, is_batch_first = args
        step_count = sequence.shape[is_batch_first]
    states = [state] if isinstance(state, Tensor) else list(state)
    tensors = [sequence.transpose(0, 1) if is_batch_first else sequence, *states, *weights]
    if torch.is_autocast_enabled("cuda"):
        tensors = [tensor.half() for tensor in tensors]  # also under bfloat16 autocast
    state_bytes = states[-1][0].numel() * tensors[0].element_size()
    reserve_bytes = estimate_reserve_bytes(f"aten::{name}", step_count, len(states[0]), state_bytes)
    mode.cudnn_margin_bytes = max(mode.cudnn_margin_bytes, reserve_bytes)
    output_size = states[0].shape[-1] * (2 if is_bidirectional else 1)
    output, *final_states = _CudnnRnn.apply(output_size, len(states), reserve_bytes if is_training else 0, *tensors)
    return output.transpose(0, 1) if is_batch_first else output, *final_states


class _CudnnRnn(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, output_size: int, state_count: int, reserve_bytes: int, *tensors: Tensor) -> Any:
        sequence = tensors[0].contiguous()
        output = sequence.new_empty(*sequence.shape[:-1], output_size)
        final_states = [torch.empty_like(state) for state in tensors[1 : 1 + state_count]]
        ctx.save_for_backward(output, sequence.new_empty(reserve_bytes, dtype=torch.uint8), *tensors)
        return output, *final_states

    @staticmethod
    def backward(ctx: Any, output_gradient: Tensor, *_state_gradients: Tensor) -> Any:
        _, _, *tensors = ctx.saved_tensors
        _dense_copies = tensors[0].contiguous(), output_gradient.contiguous()
        return None, None, None, *(tensor.new_empty(tensor.shape) for tensor in tensors)
