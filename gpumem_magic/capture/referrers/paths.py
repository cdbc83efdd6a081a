"""Formats a chain of references as a Python expression, such as history['val'][3]."""

from collections import deque
from collections.abc import Iterator
from contextlib import suppress
from itertools import pairwise
from types import CellType, FunctionType, MemberDescriptorType
from typing import Any

from gpumem_magic.capture.variables import get_dict_descriptor, iter_class_members
from gpumem_magic.redaction.text import redact_source

_MAX_KEY_LENGTH = 30
_MODULE_DICTS = ("._modules", "._parameters", "._buffers")  # a module exposes their items as attributes


def format_reference_path(root_name: str, chain: list[Any]) -> str:
    """The expression ends at the first reference in `chain` that has no name."""
    expression, is_module_dict = root_name, False
    for parent, child in pairwise(chain):
        accessor = next(_iter_accessors(parent, child, as_attribute=is_module_dict), None)
        if accessor is None:
            break
        is_module_dict = accessor in _MODULE_DICTS
        if not is_module_dict:
            expression += accessor
    return redact_source(expression)


def _iter_accessors(parent: Any, child: Any, *, as_attribute: bool) -> Iterator[str]:
    """Yield each subscript or attribute access on `parent` that evaluates to `child`."""
    cls: Any = type(parent)
    if issubclass(cls, dict):
        for key in (key for key, value in dict.items(parent) if value is child):
            if type(key) is int or (type(key) is str and len(key) <= _MAX_KEY_LENGTH):
                yield f".{key}" if as_attribute else f"[{key!r}]"
    for sequence_type in (list, tuple, deque):
        if issubclass(cls, sequence_type):
            yield from (f"[{index}]" for index, item in enumerate(sequence_type.__iter__(parent)) if item is child)
    if cls is FunctionType and child is parent.__closure__:
        yield ".__closure__"
    if cls is CellType:
        yield ".cell_contents"
    if (descriptor := get_dict_descriptor(cls)) and issubclass(type(attributes := descriptor.__get__(parent)), dict):
        yield from _iter_accessors(attributes, child, as_attribute=True)
    for name, member in iter_class_members(cls):
        with suppress(AttributeError):
            if type(member) is MemberDescriptorType and member.__get__(parent) is child:
                yield f".{name}"
