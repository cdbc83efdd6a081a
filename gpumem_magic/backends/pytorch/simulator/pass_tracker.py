"""Labels the allocations of a simulation with their layers, phases and owners."""

from bisect import bisect_right
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

import torch
from torch import nn
from torch.nn.modules.module import register_module_forward_hook, register_module_forward_pre_hook
from torch.optim.optimizer import Optimizer, register_optimizer_step_post_hook, register_optimizer_step_pre_hook

from gpumem_magic.backends.pytorch import private
from gpumem_magic.backends.pytorch.simulator.allocation_log import AllocationLog
from gpumem_magic.backends.pytorch.simulator.dispatch import SimulationMode
from gpumem_magic.backends.pytorch.simulator.fake_tensor import FakeTensor
from gpumem_magic.backends.pytorch.simulator.host_values import iter_tensors
from gpumem_magic.builder.spans import INPUT_OWNERSHIP, Span, encode_ownership, format_shapes
from gpumem_magic.trace.model import NO_LAYER, Category, Phase


class PassTracker:
    def __init__(self, log: AllocationLog, mode: SimulationMode, modules: list[nn.Module], layers: list[int]) -> None:
        self.backward_count = 0
        self.recomputed_flop_count = 0
        self.first_input_shapes: list[torch.Size] = []
        # By module id, for its first call: what it left allocated, and how much of that is its output.
        self.retained_bytes: dict[int, tuple[int, int]] = {}
        self._log = log
        self._mode = mode
        self._layer_by_module_id = dict(zip(map(id, modules), layers, strict=True))
        self._weights = [
            (weight, layer)
            for module, layer in zip(modules, layers, strict=True)
            if private.is_module_initialized(module)
            for weight in (*private.get_parameter_dict(module).values(), *private.get_buffer_dict(module).values())
            if type(weight) is FakeTensor
        ]
        self._open_calls: list[tuple[int, int, int]] = []  # the outer layer, allocated bytes and FLOPs at the entry
        self._input_shapes = ""
        self._backward_layers: Callable[[int], int] | None = None
        self._sequence_numbers, self._sequence_layers = [0], [NO_LAYER]

    @property
    def is_in_model(self) -> bool:
        return bool(self._open_calls)

    def install(self, undo: ExitStack) -> None:
        """The hooks are global, in tables that replace the user's for the simulation."""
        undo.callback(register_module_forward_pre_hook(self._enter_module).remove)
        undo.callback(register_module_forward_hook(self._leave_module, always_call=True).remove)
        undo.callback(register_optimizer_step_pre_hook(lambda *_: self._log.begin_span(Span(Phase.OPTIMIZER))).remove)
        undo.callback(register_optimizer_step_post_hook(self._leave_optimizer).remove)
        for weight, layer in self._weights:
            self._log.set_owner(weight, encode_ownership(layer, Category.PARAMETERS))

    def set_call_site(self, call_site: int) -> None:
        self._log.call_site = call_site

    def run_forward(self, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        shapes = [tensor.shape for tensor in iter_tensors((args, kwargs))]
        self._input_shapes, self.first_input_shapes = format_shapes(shapes), self.first_input_shapes or shapes
        for tensor in iter_tensors((args, kwargs)):
            if tensor.grad_fn is None:
                self._log.set_owner(tensor, INPUT_OWNERSHIP)
        tensor = None  # type: ignore[assignment]
        return function(*args, **kwargs)

    def run_backward(self, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        self._switch_layer(NO_LAYER)
        self._log.begin_span(Span(Phase.BACKWARD))
        self._mode.get_backward_layer = self._backward_layers = self._get_forward_layer
        try:
            result = function(*args, **kwargs)
        finally:
            self._mode.get_backward_layer = self._backward_layers = None
        self.backward_count += 1
        self._log.layer = NO_LAYER
        self._log.begin_span(Span(Phase.OTHER, after_backward=True))
        for weight, layer in self._weights:
            if weight.requires_grad and weight.is_leaf and weight.grad is not None:
                self._log.set_owner(weight.grad, encode_ownership(layer, Category.GRADIENTS))
        return result

    def _get_forward_layer(self, sequence_number: int) -> int:
        """Return the layer that created an autograd node. The node that accumulates a gradient has no number."""
        if sequence_number >= 1 << 62:
            return self._log.layer
        return self._sequence_layers[bisect_right(self._sequence_numbers, sequence_number) - 1]

    def _switch_layer(self, layer: int) -> None:
        self._log.layer = layer
        self._sequence_numbers.append(private.get_next_sequence_number())
        self._sequence_layers.append(layer)

    def _enter_module(self, module: nn.Module, _args: Any) -> None:
        if (layer := self._layer_by_module_id.get(id(module))) is None:
            return
        if not self._open_calls:
            if self._backward_layers:
                self._log.begin_span(Span(Phase.BACKWARD, is_recomputation=True))
                self._mode.get_backward_layer = None
            elif layer != NO_LAYER and next(module.parameters(), None) is not None:
                is_evaluation = not torch.is_grad_enabled()
                span = Span(Phase.FORWARD, 0, layer, self._input_shapes, is_evaluation)
                self._log.begin_span(span)
        self._open_calls.append((self._log.layer, self._log.requested_bytes, self._mode.flop_count))
        self._switch_layer(layer or self._log.layer)

    def _leave_module(self, module: nn.Module, _args: Any, output: Any) -> None:
        if id(module) not in self._layer_by_module_id or not self._open_calls:
            return
        outer_layer, requested_bytes, flop_count = self._open_calls.pop()
        self._switch_layer(outer_layer)
        if id(module) not in self.retained_bytes and torch.is_grad_enabled():
            output_bytes = sum(tensor.nbytes for tensor in iter_tensors(output) if tensor.requires_grad)
            self.retained_bytes[id(module)] = (self._log.requested_bytes - requested_bytes, output_bytes)
        if self._open_calls:
            return
        if self._backward_layers:
            self.recomputed_flop_count += self._mode.flop_count - flop_count
            self._mode.get_backward_layer = self._backward_layers
            self._log.begin_span(Span(Phase.BACKWARD))
        else:
            self._log.begin_span(Span(Phase.FORWARD if torch.is_grad_enabled() else Phase.OTHER))

    def _leave_optimizer(self, optimizer: Optimizer, _args: Any, _kwargs: Any) -> None:
        self._log.begin_span(Span(Phase.OTHER, after_optimizer=id(optimizer)))
        for weight, layer in self._weights:
            for tensor in iter_tensors(optimizer.state.get(weight)):
                self._log.set_owner(tensor, encode_ownership(layer, Category.OPTIMIZER))
