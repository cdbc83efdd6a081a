"""Computes small integer and boolean tensors on the CPU, because their values select branches and shapes."""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from gpumem_magic.backends.pytorch.private import get_storage_id
from gpumem_magic.backends.pytorch.simulator.fake_tensor import FakeTensor
from gpumem_magic.errors import SimulationError

MAX_ELEMENT_COUNT = 1 << 20
_MAX_ASSUMED_ELEMENT_COUNT = 1 << 26
# Random scores give these operators the balanced result that a trained mixture-of-experts router approaches.
_RANKING_OPERATORS = frozenset({"topk", "argmax", "argmin", "max", "min", "sort", "multinomial"})


class HostStorage(NamedTuple):
    elements: Tensor  # the whole storage, flat
    is_assumed: bool


def is_integral(dtype: torch.dtype) -> bool:
    return not (dtype.is_floating_point or dtype.is_complex)


def map_tensors(function: Callable[[Tensor], Any], value: Any) -> Any:
    if isinstance(value, Tensor):
        return function(value)
    if isinstance(value, dict):
        return {key: map_tensors(function, item) for key, item in value.items()}
    if type(value) in (list, tuple):
        return type(value)([map_tensors(function, item) for item in value])
    return value


def iter_tensors(value: Any) -> Iterator[Tensor]:
    if isinstance(value, Tensor):
        yield value
    elif isinstance(value, list | tuple | dict):
        for item in value.values() if isinstance(value, dict) else value:
            yield from iter_tensors(item)


def is_host_tensor(tensor: Tensor) -> bool:
    return type(tensor) is Tensor and tensor.is_cpu


class HostValues:
    """Call its methods with the dispatch mode disabled."""

    def __init__(self, storages: dict[int, HostStorage]) -> None:
        self._storages = storages

    def set_storage(self, tensor: Tensor, elements: Tensor) -> None:
        self._storages[get_storage_id(tensor)] = HostStorage(elements, is_assumed=False)

    def get_value(self, tensor: Tensor) -> Tensor | None:
        if is_host_tensor(tensor):
            return tensor
        storage = self._storages.get(get_storage_id(tensor))
        if storage is None or storage.elements.dtype != tensor.dtype:
            return None
        return storage.elements.as_strided(tensor.shape, tensor.stride(), tensor.storage_offset())

    def is_known(self, tensor: Tensor) -> bool:
        storage = self._storages.get(get_storage_id(tensor))
        return is_host_tensor(tensor) or not (storage is None or storage.is_assumed)

    def assume_value(self, tensor: Tensor, fill_value: int) -> Tensor:
        """Return the value of `tensor`, or a tensor of `fill_value` where it is unknown."""
        if (value := self.get_value(tensor)) is not None:
            return value
        if tensor.numel() > _MAX_ASSUMED_ELEMENT_COUNT:
            raise SimulationError(f"a shape depends on the values of a tensor of shape {list(tensor.shape)}")
        return torch.full((), fill_value, dtype=tensor.dtype).expand(tensor.shape)

    def propagate(self, operator: Any, args: Any, kwargs: dict[str, Any], outputs: list[Tensor]) -> None:
        """Compute the integral `outputs` of `operator`, or mark them as unknown."""
        inputs = list(iter_tensors((args, kwargs)))
        is_ranking = operator.overloadpacket.__name__ in _RANKING_OPERATORS
        if all(tensor.numel() <= MAX_ELEMENT_COUNT for tensor in (*inputs, *outputs)) and all(
            self.get_value(tensor) is not None or (is_ranking and tensor.is_floating_point()) for tensor in inputs
        ):
            try:
                results = self.call_operator(operator, args, kwargs, self._get_value_or_random)
            except (RuntimeError, IndexError):  # an assumed index is out of range, or the CPU lacks the operator
                pass
            else:
                is_assumed = not all(map(self.is_known, inputs))
                for output, result in zip(outputs, iter_tensors(results), strict=False):
                    self.store_result(output, result, is_assumed=is_assumed)
                return
        for output in outputs:
            self._storages.pop(get_storage_id(output), None)

    def call_operator(self, operator: Any, args: Any, kwargs: dict[str, Any], convert: Callable[[Tensor], Any]) -> Any:
        host_kwargs = map_tensors(convert, kwargs) | ({"device": torch.device("cpu")} if "device" in kwargs else {})
        return operator(*map_tensors(convert, args), **host_kwargs)

    def store_result(self, output: Tensor, result: Tensor, *, is_assumed: bool) -> None:
        if not is_integral(output.dtype) or type(output) is not FakeTensor:
            return
        storage_id = get_storage_id(output)
        if storage_id in self._storages:  # the operator ran in place
            elements = self._storages[storage_id].elements
        else:
            elements = torch.empty(output.untyped_storage().nbytes() // output.element_size(), dtype=output.dtype)
            elements.as_strided(output.shape, output.stride(), output.storage_offset()).copy_(result)
        self._storages[storage_id] = HostStorage(elements, is_assumed)

    def _get_value_or_random(self, tensor: Tensor) -> Tensor:
        value = self.get_value(tensor)
        return torch.rand(tensor.shape) if value is None else value
