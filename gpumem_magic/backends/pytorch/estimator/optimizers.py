"""On CUDA an optimizer defaults to `foreach`, which needs temporaries for all parameters of a group at once."""

from typing import Any, NamedTuple

from torch import Tensor, strided
from torch.nn import Parameter
from torch.optim import Optimizer

# Simultaneously live copies of the parameters: by default, and if weight decay or `maximize` changes the gradients.
_COPY_COUNTS = {
    "SGD": (0, 1),
    "Adam": (1, 1),
    "RAdam": (1, 1),
    "Adamax": (1, 1),
    "Rprop": (1, 1),
    "ASGD": (1, 1),
    "NAdam": (1, 2),
    "RMSprop": (1, 2),
    "Adagrad": (2, 2),
    "Adadelta": (2, 3),
}


class ForeachStep(NamedTuple):
    """Marks the end of a step, with the sizes of CUDA's temporaries for each parameter group."""

    temporaries_bytes: list[list[int]]


def estimate_foreach_step(optimizer: Optimizer) -> ForeachStep | None:
    """Return None if the CPU used the same implementation as CUDA would."""
    names = (cls.__name__ for cls in type(optimizer).__mro__ if cls.__module__.startswith("torch.optim."))
    counts = next((_COPY_COUNTS[name] for name in names if name in _COPY_COUNTS), None)
    if counts is None or not all(map(_defaults_to_foreach, optimizer.param_groups)):
        return None
    return ForeachStep([_get_temporary_sizes(group, counts) for group in optimizer.param_groups])


def _defaults_to_foreach(group: dict[str, Any]) -> bool:
    return (
        group.get("foreach") is None
        and group.get("fused") is None
        and not group.get("differentiable")
        and all(
            type(parameter) in (Parameter, Tensor) and (parameter.grad is None or parameter.grad.layout is strided)
            for parameter in group["params"]
        )
    )


def _get_temporary_sizes(group: dict[str, Any], counts: tuple[int, int]) -> list[int]:
    decays_gradients = group.get("weight_decay") and not group.get("decoupled_weight_decay")
    count = counts[bool(decays_gradients or group.get("maximize"))]
    return [parameter.nbytes for parameter in group["params"] if parameter.grad is not None for _ in range(count)]
