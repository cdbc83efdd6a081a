"""Decides which calls in the statements of a step run in a simulation: tensor computations, and nothing else."""

import builtins
import contextlib
import math
from collections import deque
from collections.abc import Mapping
from types import BuiltinFunctionType, MethodType
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

_PURE_BUILTINS = frozenset(
    getattr(builtins, name)
    for name in (
        *("abs", "all", "any", "bool", "dict", "divmod", "enumerate", "float", "getattr", "hasattr", "int"),
        *("isinstance", "len", "list", "max", "min", "range", "reversed", "round", "set", "slice", "str", "sum"),
        *("tuple", "zip"),
    )
) | {contextlib.nullcontext}
_COMPUTE_PACKAGES = (
    *("torch.nn.", "torch.functional", "torch.autograd.", "torch.amp.", "torch.cuda.amp.", "torch.distributions."),
    *("torch.utils.checkpoint", "torch.func", "torch._C._nn", "torch._C._linalg", "torch._C._fft", "torch._C._special"),
    *("torch._tensor", "torchvision.ops.", "torchvision.transforms.", "einops.", "transformers.cache_utils"),
    *("transformers.utils.generic", "transformers.tokenization_utils_base"),  # ModelOutput and BatchEncoding
)
_SIDE_EFFECT_PREFIXES = (
    *("save", "load", "push", "from_", "export", "to_onnx", "to_torchscript", "log", "print", "fit", "generate"),
    *("compile", "register", "share_memory"),
)


def is_computation(function: Any) -> bool:
    """The owner of a bound method is always a copy, or else immutable."""
    if isinstance(function, nn.Module):
        return True
    if isinstance(function, MethodType | BuiltinFunctionType):
        owner = function.__self__
        if isinstance(owner, nn.Module):
            return not function.__name__.startswith(_SIDE_EFFECT_PREFIXES)
        if isinstance(owner, Tensor | Optimizer | Mapping | list | tuple | deque | str) or owner is math:
            return True
        if isinstance(owner, type) and issubclass(owner, torch.autograd.Function):
            return True
    if isinstance(function, type | BuiltinFunctionType) and function in _PURE_BUILTINS:
        return True
    module_name, name = getattr(function, "__module__", None) or "", getattr(function, "__name__", "")
    if module_name == "torch" and isinstance(function, BuiltinFunctionType | type):
        return not name.startswith(("set_", "from_file"))
    return module_name.startswith(_COMPUTE_PACKAGES) and not name.startswith(("set_", "register", "save"))
