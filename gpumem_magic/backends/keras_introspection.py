"""Reads Keras layers and optimizers on any Keras backend, through private attributes and without importing Keras."""

import re
import sys
from collections import defaultdict
from collections.abc import Iterable
from typing import Any

_WEIGHT_LISTS = ("_trainable_variables", "_non_trainable_variables", "_trainable_weights", "_non_trainable_weights")
_NAME_TOKEN = re.compile(r"[^\W_]+")


def get_backend_name() -> str:
    """Return the backend of Keras 3, or "" if it is not imported."""
    return str(getattr(sys.modules.get("keras.src.backend.config"), "_BACKEND", ""))


def get_layer_name(layer: Any) -> str:
    return str(getattr(layer, "name", None) or type(layer).__name__).replace(".", "_")


def is_layer(value: object) -> bool:
    return hasattr(type(value), "_flatten_layers")


def get_sublayers(layer: Any) -> list[Any]:
    try:
        return list(layer._flatten_layers(include_self=False, recursive=False))
    except AttributeError:  # a loss, or a layer whose __init__ has not run
        return []


def get_own_weights(layer: Any) -> list[Any]:
    """Exclude the weights of sublayers. For an optimizer, return the weights that it trains."""
    return [weight for name in _WEIGHT_LISTS for weight in vars(layer).get(name, ())]


def get_slot_variables(optimizer: Any) -> list[Any]:
    return _collect_optimizer_variables(optimizer, ("_variables", "_weights"))


def get_gradient_accumulators(optimizer: Any) -> list[Any]:
    """Return the slot variables that `gradient_accumulation_steps` creates."""
    return _collect_optimizer_variables(optimizer, ("_accumulated_gradients",))


def match_slots_to_owners[T](
    slots: list[Any], weights: Iterable[tuple[Any, T]], default_owner: T
) -> list[tuple[Any, T]]:
    """Pair each slot with the owner of the weight whose name it contains. Equal names are matched round-robin."""
    owners_by_key: dict[tuple[tuple[str, ...], tuple[int, ...]], list[T]] = defaultdict(list)
    for weight, owner in weights:
        owners_by_key[_tokenize_name(weight), tuple(weight.shape)].append(owner)
    matches = []
    for slot in slots:
        tokens, shape = _tokenize_name(slot), tuple(slot.shape)
        keys = (
            (tokens[start : start + length], shape)
            for length in range(len(tokens), 0, -1)
            for start in range(len(tokens) - length + 1)
        )
        owners = next((owners_by_key[key] for key in keys if key in owners_by_key), [default_owner])
        matches.append((slot, owners[0]))
        owners.append(owners.pop(0))
    return matches


def _collect_optimizer_variables(optimizer: Any, list_names: tuple[str, ...]) -> list[Any]:
    attributes = vars(optimizer)
    variables = [variable for name in list_names for variable in attributes.get(name, ())]
    if inner_optimizer := attributes.get("inner_optimizer") or attributes.get("_optimizer"):  # LossScaleOptimizer
        variables += _collect_optimizer_variables(inner_optimizer, list_names)
    return variables


def _tokenize_name(variable: Any) -> tuple[str, ...]:
    return tuple(_NAME_TOKEN.findall((getattr(variable, "path", None) or variable.name).removesuffix(":0")))
