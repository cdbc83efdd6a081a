"""The profiler's output as a tree of operator calls, with the allocations and marks inside them."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from math import prod
from typing import Any, NamedTuple

MAX_SCALAR_BYTES = 8  # Python numbers become CPU tensors, which never go to a GPU
OPERATOR_RAN = object()  # a mark, for a line whose operators allocate nothing

_NODE_PREFIX = "autograd::engine::evaluate_function: "
# These often return their input. They then have the sequence number of the next operator's node.
_OPERATORS_THAT_MAY_CREATE_NO_NODE = frozenset({"aten::to", "aten::type_as", "aten::contiguous", "aten::dropout"})


class Event(NamedTuple):
    time_us: int
    address: int
    size_bytes: int  # negative for a free
    mark: Any = None


@dataclass(slots=True)
class Call:
    name: str
    items: list["Call | Event"]  # omits calls that neither allocate nor free
    profiler_event: Any  # its other fields are slow to read
    is_autocast: bool

    @property
    def inputs(self) -> list[Any]:
        """A tensor is represented by its `sizes`, `strides`, `dtype` and `storage_data_ptr`."""
        return self.profiler_event.extra_fields.inputs  # type: ignore[no-any-return]

    @property
    def is_node(self) -> bool:
        """Whether this call is the autograd engine evaluating a node."""
        return self.name.startswith(_NODE_PREFIX)

    @property
    def sequence_number(self) -> int:
        return self.profiler_event.extra_fields.sequence_number  # type: ignore[no-any-return]

    def get_created_sequence_numbers(self) -> range:
        last = _find_last_sequence_number(self.profiler_event)
        return range(self.sequence_number, last + 1) if 0 <= self.sequence_number <= last else range(0)

    def iter_calls(self) -> Iterator["Call"]:
        """Yield the nested calls, at any depth."""
        for item in self.items:
            if isinstance(item, Call):
                yield item
                yield from item.iter_calls()

    def find_first_input(self, name: str) -> Any:
        """Return the first input of the first nested operator called `name`, whether or not it allocated."""
        queue = list(self.profiler_event.children)
        for profiler_event in queue:
            if profiler_event.name == name:
                return next(iter(profiler_event.extra_fields.inputs), None)
            queue += profiler_event.children
        return None

    def has_call(self, name: str) -> bool:
        return any(call.name == name for call in self.iter_calls())


Item = Call | Event


def iter_events(items: Iterable[Item]) -> Iterator[Event]:
    for item in items:
        if isinstance(item, Call):
            yield from iter_events(item.items)
        else:
            yield item


def get_dense_bytes(tensor: Any) -> int:
    """Return the size of a dense copy of an operator's input."""
    return int(prod(tensor.sizes) * tensor.dtype.itemsize)


def is_contiguous(sizes: list[int], strides: list[int]) -> bool:
    return all(size == 1 or strides[axis] == prod(sizes[axis + 1 :]) for axis, size in enumerate(sizes))


def _find_last_sequence_number(profiler_event: Any) -> int:
    for child in reversed(profiler_event.children):
        if child.name.startswith("aten::"):
            sequence_number = (
                -1 if child.name in _OPERATORS_THAT_MAY_CREATE_NO_NODE else child.extra_fields.sequence_number
            )
            if (last := max(sequence_number, _find_last_sequence_number(child))) >= 0:
                return int(last)
    return -1
