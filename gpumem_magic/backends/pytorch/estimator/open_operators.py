"""Detects whether the running Python code was called by an operator. PyTorch does not record that."""

import sys
from pathlib import Path
from typing import Any

import torch

from gpumem_magic.backends.pytorch import private

_CALLER_PATHS = tuple(str(Path(torch.__file__).parent / path) for path in private.OPERATOR_CALLER_PATHS)


def count_open_operators() -> int:
    """Return an upper bound on the operators that are in progress on the calling thread."""
    count, is_inference_mode = int(private.has_saved_tensors_hooks()), torch.is_inference_mode_enabled()
    # Newer versions call a custom function directly from C++, with forward-mode gradients disabled.
    count += not (private.is_forward_grad_enabled() or is_inference_mode)
    forward_codes = _collect_forward_codes(torch.autograd.Function) if is_inference_mode else set()
    frame: Any = sys._getframe()
    while frame := frame.f_back:
        code = frame.f_code
        if code in forward_codes or code.co_name == "__torch_dispatch__" or code.co_filename.startswith(_CALLER_PATHS):
            count += 1
    return count


def _collect_forward_codes(function_class: Any) -> set[Any]:
    code = getattr(function_class.forward, "__code__", None)
    return {code}.union(*map(_collect_forward_codes, type.__subclasses__(function_class)))
