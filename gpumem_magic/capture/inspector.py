"""The interface through which the referrer search inspects a framework's objects."""

from collections.abc import Iterable
from contextlib import AbstractContextManager
from enum import Enum, auto
from typing import Any, NamedTuple, Protocol

from gpumem_magic.trace.usage import AllocatorUsage


class ObjectKind(Enum):
    TENSOR = auto()
    GRAPH = auto()  # an autograd node
    MODEL = auto()
    OPTIMIZER = auto()
    OPAQUE = auto()  # not traversed


class Storage(NamedTuple):
    device: str
    address: int  # or any unique number, where reading the address is unsafe
    size_bytes: int


class TensorInspector(Protocol):
    def classify_type(self, cls: type) -> ObjectKind | None: ...

    def disable_overrides(self) -> AbstractContextManager[Any]:
        """Keep tensor subclasses and modes from intercepting the inspector's calls."""

    def iter_storages(self, tensor: Any) -> Iterable[Storage]: ...

    def is_weight(self, tensor: Any) -> bool: ...

    def iter_native_referents(self, value: Any, kind: ObjectKind) -> Iterable[Any]:
        """Yield the referents of a tensor or autograd node that `gc.get_referents` omits."""

    def list_allocators(self) -> list[AllocatorUsage]: ...

    def empty_cache(self) -> None: ...
