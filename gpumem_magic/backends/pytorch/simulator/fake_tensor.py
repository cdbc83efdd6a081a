"""A tensor with a real device and real storage sharing, but no data.

PyTorch's FakeTensor calls Python for every read of `.device` and runs views through its cache. This class leaves both
to C++, which makes an operator several times cheaper.
"""

from collections.abc import Sequence
from typing import Any

import torch

from gpumem_magic.backends.pytorch import private
from gpumem_magic.errors import SimulationError


class FakeTensor(torch.Tensor):
    __torch_function__ = private.DISABLED_TORCH_FUNCTION

    @classmethod
    def __torch_dispatch__(cls, operator: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        raise SimulationError(f"{operator} got a tensor that exists only during a simulation by gpumem-magic")

    def data_ptr(self) -> int:
        raise SimulationError("a custom kernel reads the address of a tensor")

    def tolist(self) -> Any:
        return self.cpu().tolist()

    def __repr__(self) -> str:  # type: ignore[override]
        return f"FakeTensor({list(self.shape)}, {self.dtype})"

    def __format__(self, format_spec: str) -> str:
        return format(0.0, format_spec) if format_spec else repr(self)


def create_fake_tensor(
    shape: Sequence[int], strides: Sequence[int], dtype: torch.dtype, device: torch.device
) -> FakeTensor:
    tensor: FakeTensor = private.make_wrapper_subclass(FakeTensor, shape, strides, dtype=dtype, device=device)
    private.forbid_data_pointer(tensor)  # a C++ extension would launch its kernel on a null pointer
    return tensor
