"""Finds objects among the user's variables without running any of the user's code."""

import ctypes
import inspect
import sys
from collections.abc import Iterable, Iterator, Mapping
from itertools import islice
from traceback import walk_tb
from types import FrameType, FunctionType, GetSetDescriptorType, MemberDescriptorType, MethodType, ModuleType
from typing import Any

_MAX_ITEMS_PER_CONTAINER = 200
_MAX_NESTED_OBJECTS = 20_000  # in addition to the variables themselves
_MAX_DEPTH = 3
_OPAQUE_TYPES = (type, ModuleType, FunctionType, MethodType, str, bytes, int, float)
_TYPE_DESCRIPTORS = vars(type)
_IPYTHON_NAMES = {"In", "Out", "exit", "quit", "get_ipython"}


def collect_variables(frames: Iterable[FrameType], namespace: Mapping[str, Any]) -> list[tuple[str, Any]]:
    """`frames` is innermost first. The result is outermost first, because users know objects by those names."""
    outer_first_frames = list(frames)[::-1]
    scopes: dict[int, Mapping[str, Any]] = {id(namespace): namespace}
    for frame in outer_first_frames:
        scopes.setdefault(id(frame.f_globals), frame.f_globals)
    items = [item for scope in scopes.values() for item in list(scope.items())]
    for frame in outer_first_frames:
        items += get_frame_locals(frame)
    return [
        (name, value) for name, value in items if type(name) is str and name[:1] != "_" and name not in _IPYTHON_NAMES
    ]


def find_self_in_traceback(error: BaseException | None, classes: tuple[type, ...]) -> list[tuple[str, Any]]:
    """Find each `self` that is an instance of `classes`. A model whose constructor failed has no other variable."""
    frames = [frame for frame, _ in walk_tb(error.__traceback__ if error else None)]
    variables = collect_variables(reversed(frames), {})
    return [(name, value) for name, value in variables if name == "self" and issubclass(type(value), classes)]


def find_instances(variables: list[tuple[str, Any]], classes: tuple[type, ...]) -> Iterator[tuple[str, Any]]:
    """Yield each path to an instance of `classes`, breadth first, through lists, dicts and attributes."""
    level, visited_ids, budget = variables, set(), _MAX_NESTED_OBJECTS
    for depth in range(_MAX_DEPTH):
        next_level: list[tuple[str, Any]] = []
        for path, value in level:
            if issubclass(type(value), classes):  # isinstance would read __class__, which can be a property
                yield path, value
            elif depth + 1 < _MAX_DEPTH and len(next_level) < budget and id(value) not in visited_ids:
                visited_ids.add(id(value))
                items = _list_items(value)
                next_level += [(f"{path}.{key}", item) for key, item in items if type(item) not in _OPAQUE_TYPES]
        level, budget = next_level, budget - len(next_level)


def get_mro(cls: type) -> tuple[type, ...]:
    return _TYPE_DESCRIPTORS["__mro__"].__get__(cls)  # type: ignore[no-any-return]


def iter_class_members(cls: type) -> Iterator[tuple[str, Any]]:
    """Include inherited members, and bypass the metaclass."""
    for base in get_mro(cls):
        yield from _TYPE_DESCRIPTORS["__dict__"].__get__(base).items()


def get_module_name(cls: type) -> str:
    name = next((value for key, value in iter_class_members(cls) if key == "__module__"), "")
    return name if type(name) is str else ""


def get_dict_descriptor(cls: type) -> Any:
    """Return the built-in descriptor of an instance's `__dict__`, or None if `cls` has none."""
    descriptors = (_TYPE_DESCRIPTORS["__dict__"].__get__(base).get("__dict__") for base in get_mro(cls))
    builtin_types = (GetSetDescriptorType, MemberDescriptorType)
    return next((descriptor for descriptor in descriptors if type(descriptor) in builtin_types), None)


def get_frame_locals(frame: FrameType) -> list[tuple[str, Any]]:
    if not frame.f_code.co_flags & inspect.CO_OPTIMIZED:
        return []
    snapshot = frame.f_locals
    items = list(snapshot.items())
    # Before Python 3.13 the frame keeps `snapshot`, which would keep its tensors alive. More than three references
    # (the frame, `snapshot` and the argument) mean that the user's code holds it, from locals().
    if type(snapshot) is dict and sys.getrefcount(snapshot) <= 3:
        # Without this call, a traced frame would fill the dict again.
        ctypes.pythonapi.PyFrame_LocalsToFast(ctypes.py_object(frame), 0)
        snapshot.clear()
    return items


def _list_items(value: Any) -> list[tuple[Any, Any]]:
    cls = type(value)
    if issubclass(cls, _OPAQUE_TYPES):
        return []
    if issubclass(cls, dict):
        items = list(islice(dict.items(value), _MAX_ITEMS_PER_CONTAINER))  # atomic: another thread may modify `value`
        return [(key, item) for key, item in items if _is_path_component(key)]
    for sequence_type in (list, tuple):
        if issubclass(cls, sequence_type):
            return list(enumerate(islice(sequence_type.__iter__(value), _MAX_ITEMS_PER_CONTAINER)))
    descriptor = get_dict_descriptor(cls)
    return _list_items(descriptor.__get__(value)) if descriptor else []


def _is_path_component(key: object) -> bool:
    return type(key) is int or (type(key) is str and 0 < len(key) <= 60 and "." not in key)
