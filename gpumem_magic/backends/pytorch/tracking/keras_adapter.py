"""Keras 3 on its torch backend. Its layers are modules, but sublayers, weights and optimizer state are stored apart."""

import sys
from collections.abc import Iterable
from typing import Any, ClassVar
from weakref import WeakKeyDictionary

from torch import Tensor
from torch.nn import Module

from gpumem_magic.backends import keras_introspection as keras
from gpumem_magic.backends.pytorch.private import get_child_dict, get_parameter_dict

OPTIMIZER_MODULE = "keras.src.optimizers.base_optimizer"


def get_children(module: Module) -> list[tuple[str, Module | None]]:
    children = list(get_child_dict(module).items())
    if not keras.is_layer(module):
        return children
    sublayers = [(keras.get_layer_name(layer), layer) for layer in keras.get_sublayers(module)]
    # Every Keras layer lists the weights of all its sublayers under _torch_params.
    return sublayers + [(key, child) for key, child in children if key != "_torch_params"]


def get_own_parameters(module: Module) -> Iterable[Tensor | None]:
    """Return the parameters of `module` without those of its children."""
    if (parameters := get_parameter_dict(module)) or not keras.is_layer(module):
        return parameters.values()
    return [weight._value for weight in keras.get_own_weights(module)]


def get_keras_optimizer_classes() -> tuple[type, ...]:
    base_class = getattr(sys.modules.get(OPTIMIZER_MODULE), "BaseOptimizer", None)
    return (base_class,) if base_class and keras.get_backend_name() == "torch" else ()


class KerasOptimizerView:
    """Gives a Keras optimizer the `param_groups` and `state` of a PyTorch optimizer."""

    _view_by_optimizer: ClassVar[WeakKeyDictionary[Any, "KerasOptimizerView"]] = WeakKeyDictionary()

    def __init__(self) -> None:
        self.param_groups: list[dict[str, list[Tensor]]] = []
        self.state: dict[Tensor | None, list[Tensor]] = {}
        self.accumulator_ids: set[int] = set()  # of the tensors in `state` that accumulate gradients
        self._slot_count = -1

    @classmethod
    def from_optimizer(cls, optimizer: Any, weights: Iterable[Any] | None = None) -> Any:
        """`optimizer` does not know its `weights` before its first step."""
        view, slots = cls._view_by_optimizer.setdefault(optimizer, cls()), keras.get_slot_variables(optimizer)
        if len(slots) != view._slot_count or not view.param_groups[0]["params"]:
            pairs = [(weight, weight._value) for weight in weights or keras.get_own_weights(optimizer)]
            view.param_groups = [{"params": [parameter for _, parameter in pairs]}]
            view.state, view._slot_count = {}, len(slots)
            for slot, parameter in keras.match_slots_to_owners(slots, pairs, None):
                view.state.setdefault(parameter, []).append(slot._value)
            view.accumulator_ids = {id(slot._value) for slot in keras.get_gradient_accumulators(optimizer)}
        return view

    @classmethod
    def clear_cache(cls) -> None:
        cls._view_by_optimizer.clear()
