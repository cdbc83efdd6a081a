"""The metadata of a tensor, from which a simulation creates a fake tensor."""

from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor


@dataclass(eq=False)
class StorageSpec:
    size_bytes: int
    device: torch.device
    elements: Tensor | None = None  # a host copy, for a small integer or boolean storage


@dataclass(eq=False)
class TensorSpec:
    storage: StorageSpec
    shape: torch.Size
    strides: tuple[int, ...]
    offset: int
    dtype: torch.dtype
    requires_grad: bool
    is_parameter: bool
    is_weight: bool = False  # a module's parameter or buffer, or an optimizer's state
    attributes: dict[str, Any] = field(default_factory=dict)


class InputDimensions(NamedTuple):
    """The dimensions of a step's inputs that a change can resize."""

    batch_size: int | None = None
    sequence_length: int | None = None
    image_shape: tuple[int, int] | None = None

    def resize_shape(self, shape: torch.Size, target: "InputDimensions") -> torch.Size:
        sizes = list(shape)
        if not sizes or sizes[0] not in (self.batch_size, 1):
            return shape
        if target.batch_size and sizes[0] == self.batch_size:
            sizes[0] = target.batch_size
        if target.sequence_length:  # an attention mask has the length twice, but a third dimension is a feature
            for index in (2, 3) if len(sizes) == 4 else (1,):
                if sizes[index : index + 1] == [self.sequence_length]:
                    sizes[index] = target.sequence_length
        if target.image_shape and len(sizes) >= 3 and tuple(sizes[-2:]) == self.image_shape:
            sizes[-2:] = target.image_shape
        return torch.Size(sizes)
