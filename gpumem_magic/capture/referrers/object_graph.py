"""Traverses references as the garbage collector does, so that no user-defined property or iterator runs."""

import gc
import sys
import time
from collections import OrderedDict, defaultdict, deque
from collections.abc import Iterable, Iterator
from itertools import chain, islice
from types import CodeType, FrameType, FunctionType, ModuleType
from typing import Any, NamedTuple

from gpumem_magic.capture.inspector import ObjectKind, Storage, TensorInspector
from gpumem_magic.capture.variables import get_dict_descriptor, get_module_name
from gpumem_magic.importers.dataflow import find_reachable

_BATCH_SIZE = 1_000  # referents visited at a time, so that one long list cannot use up the timeout
_PLAIN_CONTAINER_TYPE_IDS = {id(list), id(tuple), id(dict), id(set), id(OrderedDict)}
# The whole kernel is reachable from the objects of these packages.
_OPAQUE_PACKAGES = {
    "IPython", "asyncio", "gpumem_magic", "ipykernel", "ipywidgets", "logging", "matplotlib", "pandas", "threading",
    "tornado", "traitlets", "zmq",
}  # fmt: skip


class TypeInfo(NamedTuple):
    kind: ObjectKind | None
    inspector: TensorInspector | None
    dict_descriptor: Any


class ObjectGraph:
    """Nodes are object ids. The graph references every visited object, so it must not outlive the search."""

    def __init__(self, inspectors: list[TensorInspector], excluded_namespaces: Iterable[object]) -> None:
        self.objects: dict[int, Any] = {}
        self.storages: dict[int, list[Storage]] = {}  # by the id of the tensor
        self.is_complete = True
        self._inspectors = inspectors
        self._parent_ids: dict[int, list[int]] = defaultdict(list)
        self._type_infos: dict[int, TypeInfo] = {}  # by the id of the type, whose metaclass could override hashing
        modules = (module for module in list(sys.modules.values()) if type(module) is ModuleType)
        self._excluded_ids = set(map(id, chain(map(vars, modules), excluded_namespaces)))

    def get_type_info(self, value: object) -> TypeInfo:
        cls = type(value)
        if id(cls) not in self._type_infos:
            matches = ((kind, inspector) for inspector in self._inspectors if (kind := inspector.classify_type(cls)))
            kind, inspector = next(matches, (None, None))
            package = get_module_name(cls).partition(".")[0]
            if package in _OPAQUE_PACKAGES or issubclass(cls, type | ModuleType | CodeType):
                kind = ObjectKind.OPAQUE
            self._type_infos[id(cls)] = TypeInfo(kind, inspector, get_dict_descriptor(cls))
        return self._type_infos[id(cls)]

    def traverse(self, root_values: list[Any], deadline_s: float) -> None:
        queue: deque[tuple[int, Iterator[Any]]] = deque([(0, iter(root_values))])
        while queue:
            if time.monotonic() > deadline_s:
                self.is_complete = False
                return
            parent_id, children = queue.popleft()
            batch = list(islice(children, _BATCH_SIZE))
            if len(batch) == _BATCH_SIZE:
                queue.append((parent_id, children))
                if _contains_only_atomic_values(batch):
                    continue
            for child in batch:
                if id(type(child)) in _PLAIN_CONTAINER_TYPE_IDS and not child:  # each layer has a dozen empty ones
                    continue
                child_id = id(child)
                if child_id not in self.objects:
                    type_info = self.get_type_info(child)
                    if type_info.kind is ObjectKind.OPAQUE or child_id in self._excluded_ids:
                        continue
                    self.objects[child_id] = child
                    queue.append((child_id, self._iter_referents(child, type_info)))
                self._parent_ids[child_id].append(parent_id)

    def find_edges_to_storages(self) -> dict[int, list[int]]:
        """Return the child ids by parent id, restricted to objects from which a storage is reachable."""
        referrer_ids, child_ids = find_reachable(self._parent_ids, self.storages), defaultdict(list)
        for object_id in filter(referrer_ids.__contains__, self.objects):
            for parent_id in self._parent_ids[object_id]:
                child_ids[parent_id].append(object_id)
        return child_ids

    def find_referrer_ids(self, storages: set[Storage]) -> set[int]:
        """Return the ids of the tensors that use one of `storages`, and of every object that reaches such a tensor."""
        tensor_ids = (tensor_id for tensor_id, used in self.storages.items() if not storages.isdisjoint(used))
        return find_reachable(self._parent_ids, tensor_ids)

    def _iter_referents(self, value: Any, type_info: TypeInfo) -> Iterator[Any]:
        """A generator, so that its work is subject to the deadline of `traverse`."""
        kind, inspector, dict_descriptor = type_info
        if inspector and kind is ObjectKind.TENSOR and (storages := list(inspector.iter_storages(value))):
            self.storages[id(value)] = storages
        if inspector and kind in (ObjectKind.TENSOR, ObjectKind.GRAPH):
            yield from (child for child in inspector.iter_native_referents(value, kind) if child is not None)
        if type(value) is FunctionType:
            children = [value.__closure__, value.__defaults__, value.__kwdefaults__, *vars(value).values()]
        elif type(value) is FrameType:
            children = [child for child in gc.get_referents(value) if type(child) is not FrameType]
        elif dict_descriptor and issubclass(type(state := dict_descriptor.__get__(value)), dict):
            children = [*dict.values(state), *(child for child in gc.get_referents(value) if child is not state)]
        else:
            children = gc.get_referents(value)
            children.reverse()
        yield from filter(gc.is_tracked, children)


def _contains_only_atomic_values(batch: list[Any]) -> bool:
    are_plain_containers = set(map(id, map(type, batch))) <= _PLAIN_CONTAINER_TYPE_IDS
    return are_plain_containers and not any(map(gc.is_tracked, gc.get_referents(*batch)))
