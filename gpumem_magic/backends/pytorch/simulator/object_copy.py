"""Copies a model and the objects around it, with every tensor replaced. It runs none of the user's code."""

import builtins
import enum
import logging
import re
import threading
import weakref
from collections import OrderedDict, defaultdict, deque
from collections.abc import Callable
from contextlib import suppress
from functools import cache, partial
from pathlib import PurePath
from types import (
    BuiltinFunctionType,
    CellType,
    CodeType,
    FunctionType,
    MemberDescriptorType,
    MethodDescriptorType,
    MethodType,
    ModuleType,
)
from typing import Any, NoReturn

import numpy as np
import torch
from torch import nn
from torch.utils.data import DataLoader, Dataset, Sampler

from gpumem_magic.backends.pytorch import private
from gpumem_magic.backends.pytorch.simulator.tensor_spec import TensorSpec
from gpumem_magic.builder.sources import is_user_class, is_user_file
from gpumem_magic.capture.signals import suppress_internal
from gpumem_magic.errors import SimulationError

_ATOMIC_TYPES = frozenset({type(None), bool, int, float, complex, str, bytes, range, slice, torch.Size, type(...)})
_SHARED_TYPES = (
    *(torch.dtype, torch.device, torch.layout, torch.memory_format, torch.finfo, torch.iinfo),
    *(torch.Stream, torch.Event, np.generic, np.dtype, enum.Enum, re.Pattern, PurePath, logging.Logger),
    *(ModuleType, MethodDescriptorType, type(cache(len)), type(threading.Lock()), type(threading.RLock()), np.ufunc),
    *(type(torch.ops.aten.add), type(torch.ops.aten.add.Tensor), frozenset),
)
_CONTAINER_BASES = (OrderedDict, defaultdict, dict, list, deque, set)
_MAX_DATA_ITEM_COUNT = 256  # a longer container of objects other than modules and parameters is a data set
_MAX_ATOMIC_ITEM_COUNT = 100_000
_MAX_OBJECT_DEPTH = 5  # of objects other than modules
_MAX_NESTING = 100  # of all objects and containers, well within the recursion limit
_MAX_ARRAY_ELEMENT_COUNT = 1 << 20


class Unavailable:
    """Replaces an object that cannot be copied safely, such as a file or a data set. Every use raises."""

    def __init__(self, class_name: str) -> None:
        self.class_name = class_name

    def fail(self, *_args: Any, **_kwargs: Any) -> NoReturn:
        raise SimulationError(f"it uses an object of the class {self.class_name}, which cannot be copied")

    __getattr__ = __call__ = __getitem__ = __iter__ = __len__ = __enter__ = __exit__ = fail

    def __bool__(self) -> bool:
        return True


class ObjectCopier:
    def __init__(self, converted_class: type, convert: Callable[[Any], Any], *, copies_classes: bool) -> None:
        """`convert` replaces each instance of `converted_class`. `copies_classes` fills `class_attributes`."""
        self._copies_classes = copies_classes
        self.copies: dict[int, tuple[Any, Any]] = {}  # original and copy, by the id of the original
        # The methods and data of the user's classes, which refer to the user's globals.
        self.class_attributes: dict[type, dict[str, Any]] = {}
        self.has_compiled_code = False
        self._converted_class = converted_class
        self._convert = convert
        self._depth = 0
        self._nesting = 0

    def copy(self, value: Any) -> Any:
        kind = type(value)
        if kind in _ATOMIC_TYPES:
            return value
        if entry := self.copies.get(id(value)):
            return entry[1]
        if kind in (dict, OrderedDict, set) and not value and not getattr(value, "__dict__", None):
            return self._remember(value, kind())
        if issubclass(kind, self._converted_class):
            return self._remember(value, self._convert(value))
        if issubclass(kind, torch.Tensor):  # a small host tensor of a snapshot
            return self._remember(value, value.clone())
        if issubclass(kind, type):
            self._copy_class_attributes(value)
            return value
        if kind is Unavailable or issubclass(kind, _SHARED_TYPES):
            return value
        if kind is FunctionType:
            return self._copy_function(value)
        if kind is BuiltinFunctionType:
            is_bound = not (value.__self__ is None or issubclass(type(value.__self__), ModuleType | type))
            is_bound &= (
                "pybind11" not in type(value.__self__).__module__ and type(value.__self__).__name__ != "PyCapsule"
            )
            return Unavailable(kind.__name__) if is_bound else value
        if kind is np.ndarray:
            return self._remember(value, _copy_array(value))
        wrapper = self._copy_wrapper(value)
        if wrapper is not None:
            return self._remember(value, wrapper)
        self._nesting += 1
        duplicate = Unavailable(kind.__name__)
        with suppress_internal(AttributeError, TypeError):  # a class of an extension can have any layout
            duplicate = self._copy_instance(value) if self._nesting <= _MAX_NESTING else duplicate
        self._nesting -= 1
        self.copies[id(value)] = (value, duplicate)
        return duplicate

    def _remember(self, original: Any, duplicate: Any) -> Any:
        return self.copies.setdefault(id(original), (original, duplicate))[1]

    def _copy_wrapper(self, value: Any) -> Any:
        """Return None if `value` is no wrapper."""
        kind = type(value)
        if kind is MethodType:
            return MethodType(self.copy(value.__func__), self.copy(value.__self__))
        if kind is partial:
            return partial(self.copy(value.func), *self.copy(value.args), **self.copy(value.keywords))
        if kind in (staticmethod, classmethod):
            return kind(self.copy(value.__func__))
        if kind is property:
            return property(*map(self.copy, (value.fget, value.fset, value.fdel)))
        if kind is weakref.ref:
            with suppress(TypeError):
                return weakref.ref(self.copy(value()))
        if kind is torch.Generator:
            return torch.Generator(value.device)
        return None

    def _copy_instance(self, value: Any) -> Any:
        kind = type(value)
        is_module = issubclass(kind, nn.Module)
        if issubclass(kind, torch.jit.ScriptModule):  # its weights are in C++
            return Unavailable(kind.__name__)
        if is_module and (inner := self._get_wrapped_module(value)) is not None:
            return self.copy(inner)
        base = _get_native_base(kind)
        if base is None or (base is object and not is_module and self._depth >= _MAX_OBJECT_DEPTH):
            return Unavailable(kind.__name__)
        if base is not object and _is_data_set(value, base):
            return Unavailable(kind.__name__)
        if base is tuple:
            return tuple.__new__(kind, map(self.copy, tuple.__iter__(value)))
        duplicate = self._remember(value, base.__new__(kind))
        outer_depth, self._depth = self._depth, 0 if is_module else self._depth + (base is object)
        if issubclass(base, dict):
            for key, item in list(base.items(value)):
                base.__setitem__(duplicate, self.copy(key), self.copy(item))
            if base is defaultdict:
                duplicate.default_factory = value.default_factory
        elif base is deque:
            deque.__init__(duplicate, map(self.copy, list(deque.__iter__(value))), value.maxlen)
        elif base is not object:
            base.__init__(duplicate, map(self.copy, list(base.__iter__(value))))
        if kind not in _CONTAINER_BASES:
            self._copy_attributes(value, duplicate)
        self._depth = outer_depth
        return duplicate

    def _get_wrapped_module(self, module: nn.Module) -> Any:
        if (inner := private.get_uncompiled(module)) is not None:
            self.has_compiled_code = True
            return inner
        return module.module if type(module) is nn.parallel.DistributedDataParallel else None

    def _copy_attributes(self, value: Any, duplicate: Any) -> None:
        kind = type(value)
        self._copy_class_attributes(kind)
        for slot in _list_slots(kind):
            with suppress(AttributeError):
                slot.__set__(duplicate, self.copy(slot.__get__(value)))
        attributes = get_instance_dict(duplicate)
        for name, item in list(get_instance_dict(value).items()):
            if name in private.HOOK_ATTRIBUTES:  # libraries implement features such as weight_norm as hooks
                hooks = [(key, self.copy(hook)) for key, hook in item.items() if not _is_user_callable(hook)]
                attributes[name] = OrderedDict(hooks)
            elif name == private.COMPILED_CALL_ATTRIBUTE:
                self.has_compiled_code |= item is not None
            elif not (name == "step" and issubclass(kind, torch.optim.Optimizer)):  # a scheduler's call counter
                attributes[name] = item if type(item) in _ATOMIC_TYPES else self.copy(item)

    def _copy_class_attributes(self, kind: type) -> None:
        for base in _list_user_classes(kind) if self._copies_classes else ():
            if base not in self.class_attributes:
                attributes = self.class_attributes[base] = {}
                for name, item in list(vars(base).items()):
                    is_data = not name.startswith("__") and issubclass(type(item), (*_CONTAINER_BASES, torch.Tensor))
                    if is_data or type(item) in (FunctionType, staticmethod, classmethod, property):
                        attributes[name] = self.copy(item)

    def _copy_function(self, function: FunctionType) -> Any:
        if (uncompiled := private.get_uncompiled(function)) is not None:
            self.has_compiled_code = True
            return self._remember(function, self.copy(uncompiled))
        is_users = is_user_file(function.__code__.co_filename)
        if not (is_users or function.__closure__):
            return function
        # The copy of a user's function gets its own globals, so it cannot store a fake tensor in the real ones.
        namespace = {"__builtins__": builtins, "__name__": function.__module__} if is_users else function.__globals__
        new_cells = [cell for cell in function.__closure__ or () if id(cell) not in self.copies]
        cells = tuple(self._remember(cell, CellType()) for cell in function.__closure__ or ())
        duplicate = self._remember(function, FunctionType(function.__code__, namespace, function.__name__, None, cells))
        duplicate.__defaults__, duplicate.__kwdefaults__ = map(
            self.copy, (function.__defaults__, function.__kwdefaults__)
        )
        vars(duplicate).update({name: self.copy(item) for name, item in vars(function).items()})
        for cell in new_cells:
            with suppress(ValueError):  # the cell is empty
                self.copy(cell).cell_contents = self.copy(cell.cell_contents)
        if is_users:
            for name in list_global_names(function.__code__) & function.__globals__.keys():
                namespace[name] = self.copy(function.__globals__[name])
        return duplicate


def get_instance_dict(value: Any) -> dict[str, Any]:
    """Unlike `vars`, it runs no `__getattribute__` of the user's, and accepts an object without a dictionary."""
    try:
        attributes = object.__getattribute__(value, "__dict__")
    except AttributeError:
        return {}
    return attributes if type(attributes) is dict else {}


def list_global_names(code: CodeType) -> set[str]:
    """Return a superset of the global names that `code` and the functions in it use."""
    inner_codes = (constant for constant in code.co_consts if type(constant) is CodeType)
    return set(code.co_names).union(*map(list_global_names, inner_codes))


def _copy_array(array: Any) -> Any:
    if array.size <= _MAX_ARRAY_ELEMENT_COUNT and not array.dtype.hasobject:
        return array.copy()
    return Unavailable("ndarray")


def _is_user_callable(value: Any) -> bool:
    while type(value) in (partial, MethodType):
        value = value.func if type(value) is partial else value.__func__
    return is_user_file(value.__code__.co_filename) if type(value) is FunctionType else is_user_class(type(value))


def _is_data_set(container: Any, base: Any) -> bool:
    if (length := base.__len__(container)) <= _MAX_DATA_ITEM_COUNT:
        return False
    samples = [next(base.__iter__(container))] + (
        [next(iter(base.values(container)))] if issubclass(base, dict) else []
    )
    if any(issubclass(type(sample), nn.Module | nn.Parameter | TensorSpec) for sample in samples):
        return False
    return length > _MAX_ATOMIC_ITEM_COUNT or not all(type(sample) in _ATOMIC_TYPES for sample in samples)


def _cache_by_class[T](function: Callable[[type], T]) -> Callable[[type], T]:
    """A notebook redefines its classes, and a class keeps the globals of its methods alive."""
    results: weakref.WeakKeyDictionary[type, T] = weakref.WeakKeyDictionary()
    return lambda kind: results[kind] if kind in results else results.setdefault(kind, function(kind))


@_cache_by_class
def _get_native_base(kind: type) -> Any:
    """Return the built-in class that holds the state of a `kind`, or None if its instances cannot be copied."""
    if issubclass(kind, DataLoader | Dataset | Sampler) or hasattr(kind, "__del__") or hasattr(kind, "__next__"):
        return None
    if issubclass(kind, tuple):
        return tuple if kind is tuple or hasattr(kind, "_fields") else None
    base = next((base for base in _CONTAINER_BASES if issubclass(kind, base)), object)
    try:
        base.__new__(kind)
    except TypeError:  # the class has state in C
        return None
    return base


def _list_slots(kind: type) -> list[Any]:
    bases = [base for base in kind.__mro__ if vars(base).get("__slots__")]
    return [item for base in bases for item in vars(base).values() if type(item) is MemberDescriptorType]


def _list_user_classes(kind: type) -> list[type]:
    return [base for base in kind.__mro__ if _has_user_methods(base)]


@_cache_by_class
def _has_user_methods(kind: type) -> bool:
    functions = (
        getattr(item, "__func__", item) if type(item) in (staticmethod, classmethod) else item
        for item in vars(kind).values()
    )
    return any(type(function) is FunctionType and is_user_file(function.__code__.co_filename) for function in functions)
