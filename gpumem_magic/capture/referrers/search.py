"""Groups the reachable storages by the variables that keep them alive."""

import gc
import time
from collections import Counter, defaultdict, deque
from collections.abc import Iterator, Mapping
from contextlib import ExitStack
from dataclasses import dataclass, field
from itertools import takewhile
from types import CellType
from typing import Any, NamedTuple

from gpumem_magic.builder.sources import get_ipython_shell
from gpumem_magic.capture.inspector import ObjectKind, Storage
from gpumem_magic.capture.referrers.object_graph import ObjectGraph
from gpumem_magic.capture.referrers.paths import format_reference_path
from gpumem_magic.capture.referrers.roots import (
    GARBAGE,
    LAST_TRACEBACK,
    Root,
    collect_ipython_roots,
    collect_variable_roots,
)
from gpumem_magic.capture.registry import create_inspectors
from gpumem_magic.garbage_collection import pause_gc
from gpumem_magic.sizes import MIB
from gpumem_magic.trace.model import RetainedMemory

_MAX_PATH_LENGTH = 12
_MAX_SEPARATE_ITEMS = 12  # a container with more items is reported as one referrer
_MAX_ENTRIES_PER_DEVICE = 50  # formatting the path of an entry takes a pass over its containers
_MAX_REFERRERS = 8
_MAX_ADDRESSES = 2_000
_STARTUP_TIMEOUT_S = 0.3
_MAX_SCALAR_BYTES = 16
_ROOTS_WITHOUT_PATHS = (LAST_TRACEBACK, GARBAGE)
_QUEUE_INDEX_BY_KIND: dict[ObjectKind | None, int] = {ObjectKind.OPTIMIZER: 1, ObjectKind.GRAPH: 2}


@dataclass
class SearchResult:
    retained_by_device: dict[str, list[RetainedMemory]] = field(default_factory=dict)  # largest first
    addresses: set[int] = field(default_factory=set)
    bytes_by_device: dict[str, int] = field(default_factory=dict)
    # The memory that only IPython references: its size by root name, and the ids of the objects that reach it.
    ipython_bytes_by_root: Counter[str] = field(default_factory=Counter)
    ipython_referrer_ids: set[int] = field(default_factory=set)
    scalar_ids: set[int] = field(default_factory=set)  # the tensors among those with at most _MAX_SCALAR_BYTES
    is_complete: bool = True


class _Path(NamedTuple):
    """A chain of references from a root to an object."""

    root_index: int
    object_ids: tuple[int, ...]
    group_prefix: tuple[int, ...] | None = None  # paths with the same prefix of `object_ids` are reported together
    via: ObjectKind | None = None  # GRAPH if it crosses a graph, or else the kind of its outermost model or optimizer
    model_id: int = 0
    optimizer_id: int = 0


def find_retained_memory(
    roots: list[Root], timeout_s: float, *, on_host: bool = False, block_bytes: Mapping[int, int] | None = None
) -> SearchResult:
    """The traversal takes at most `timeout_s`, and grouping its results takes about as long again."""
    inspectors, shell = create_inspectors(on_host=on_host), get_ipython_shell()
    if not inspectors:
        return SearchResult()
    with ExitStack() as exit_stack:
        exit_stack.enter_context(pause_gc())
        for inspector in inspectors:
            exit_stack.enter_context(inspector.disable_overrides())
        graph = ObjectGraph(inspectors, [shell.user_ns, shell.user_ns_hidden] if shell else [])
        graph.traverse([root.value for root in roots], time.monotonic() + timeout_s)
        return _StorageGrouper(graph, roots, block_bytes or {}, time.monotonic() + timeout_s / 2).build_result()


def find_ipython_only_memory(namespace: Mapping[str, Any]) -> dict[str, list[RetainedMemory]]:
    """Search `namespace` only in the rare case that IPython references GPU memory."""
    ipython_roots = collect_ipython_roots()
    if sum(find_retained_memory(ipython_roots, _STARTUP_TIMEOUT_S).bytes_by_device.values()) < MIB:
        return {}
    result = find_retained_memory(collect_variable_roots(namespace) + ipython_roots, _STARTUP_TIMEOUT_S)
    if not result.is_complete:
        return {}
    return {
        device: [entry for entry in entries if entry.is_ipython_only]
        for device, entries in result.retained_by_device.items()
    }


class _StorageGrouper:
    def __init__(
        self, graph: ObjectGraph, roots: list[Root], block_bytes: Mapping[int, int], deadline_s: float
    ) -> None:
        self._graph, self._roots, self._block_bytes = graph, roots, block_bytes
        self._child_ids = graph.find_edges_to_storages()
        self._paths: dict[Storage, dict[int, _Path]] = defaultdict(dict)  # the inner key is the root index
        weight_storages: set[Storage] = set()
        visited_ids: set[int] = set()
        for root_index, root in enumerate(roots):
            if time.monotonic() < deadline_s:  # after the deadline, a shared object gets no further referrers
                visited_ids = set()
            for tensor_id, path in self._iter_tensor_paths(root_index, visited_ids):
                tensor = graph.objects[tensor_id]
                for storage in graph.storages[tensor_id]:
                    if root.name == GARBAGE and self._paths[storage].keys() - {root_index}:
                        continue  # the garbage root is the last, and a live root references the storage
                    self._paths[storage].setdefault(root_index, path)
                    if (inspector := graph.get_type_info(tensor).inspector) and inspector.is_weight(tensor):
                        weight_storages.add(storage)
        has_models = any(path.model_id for paths in self._paths.values() for path in paths.values())
        self._orphaned_optimizer_ids = {
            path.optimizer_id
            for paths in map(self._paths.__getitem__, weight_storages if has_models and graph.is_complete else ())
            if all(path.via in (ObjectKind.OPTIMIZER, ObjectKind.GRAPH) for path in paths.values())
            for path in paths.values()
            if path.optimizer_id
        }

    def build_result(self) -> SearchResult:
        groups_by_device: dict[str, dict[object, list[Storage]]] = defaultdict(lambda: defaultdict(list))
        result, roots = SearchResult(is_complete=self._graph.is_complete), self._roots
        ipython_storages: set[Storage] = set()
        for storage, paths in self._paths.items():
            primary = min(paths.values(), key=self._get_sort_key)
            prefix = None if roots[primary.root_index].name in _ROOTS_WITHOUT_PATHS else primary.group_prefix
            groups_by_device[storage.device][primary.root_index, prefix, tuple(paths)].append(storage)
            result.addresses.add(storage.address)
            if roots[primary.root_index].is_ipython_owned:  # such roots sort last, so all of them are IPython's
                ipython_storages.add(storage)
                result.ipython_bytes_by_root.update({roots[index].name: storage.size_bytes for index in paths})
        if ipython_storages:
            result.ipython_referrer_ids = self._graph.find_referrer_ids(ipython_storages)
            result.scalar_ids = {
                tensor_id
                for tensor_id in result.ipython_referrer_ids & self._graph.storages.keys()
                if sum(storage.size_bytes for storage in self._graph.storages[tensor_id]) <= _MAX_SCALAR_BYTES
            }
        for device, groups in groups_by_device.items():
            sorted_groups = sorted(groups.values(), key=self._sum_bytes, reverse=True)
            result.retained_by_device[device] = list(map(self._build_entry, sorted_groups[:_MAX_ENTRIES_PER_DEVICE]))
            result.bytes_by_device[device] = sum(map(self._sum_bytes, sorted_groups))
        return result

    def _iter_tensor_paths(self, root_index: int, visited_ids: set[int]) -> Iterator[tuple[int, _Path]]:
        """Yield the shortest path to each tensor. It crosses an optimizer or a graph only if there is no other."""
        graph, root_id = self._graph, id(self._roots[root_index].value)
        if root_id not in self._child_ids and root_id not in graph.storages:
            return
        queues: list[deque[tuple[int, _Path, ObjectKind | None]]] = [deque(), deque(), deque()]
        queues[0].append((root_id, _Path(root_index, ()), None))
        visited_ids.add(root_id)
        while queue := next(filter(None, queues), None):
            object_id, path, parent_kind = queue.popleft()
            value = graph.objects[object_id]
            kind = graph.get_type_info(value).kind
            if kind is ObjectKind.GRAPH:
                path = path._replace(via=kind)
            elif kind is ObjectKind.MODEL and not path.via:
                path = path._replace(via=kind, model_id=object_id)
            elif kind is ObjectKind.OPTIMIZER and not path.via:
                path = path._replace(via=kind, optimizer_id=object_id)
            if path.via is not ObjectKind.GRAPH and len(path.object_ids) < _MAX_PATH_LENGTH:
                path = path._replace(object_ids=(*path.object_ids, object_id))
            if not path.group_prefix and (
                kind in (ObjectKind.TENSOR, ObjectKind.MODEL)
                or parent_kind is ObjectKind.OPTIMIZER
                or _should_group_items(value)
            ):
                path = path._replace(group_prefix=path.object_ids)
            if object_id in graph.storages:
                yield object_id, path
            for child_id in self._child_ids.get(object_id, ()):
                if child_id not in visited_ids:
                    visited_ids.add(child_id)
                    child_kind = graph.get_type_info(graph.objects[child_id]).kind
                    queues[_QUEUE_INDEX_BY_KIND.get(child_kind, 0)].append((child_id, path, kind))

    def _get_sort_key(self, path: _Path) -> tuple[int, ...]:
        """The most direct reference from one of the user's variables sorts first."""
        is_ipython_owned = self._roots[path.root_index].is_ipython_owned
        length = 0 if is_ipython_owned else len(path.object_ids)
        return is_ipython_owned, path.via is ObjectKind.GRAPH, path.via is ObjectKind.OPTIMIZER, length

    def _sum_bytes(self, storages: list[Storage]) -> int:
        return sum(self._block_bytes.get(storage.address, storage.size_bytes) for storage in storages)

    def _build_entry(self, storages: list[Storage]) -> RetainedMemory:
        storages = sorted(storages, key=lambda storage: -storage.size_bytes)
        storage_paths = [self._paths[storage] for storage in storages]
        root_indexes = [path.root_index for path in sorted(storage_paths[0].values(), key=self._get_sort_key)]
        referrers = [
            self._format_path(index, _find_common_prefix([paths[index].object_ids for paths in storage_paths]))
            for index in root_indexes[:_MAX_REFERRERS]
        ]
        if len(root_indexes) > _MAX_REFERRERS:
            referrers.append(f"{len(root_indexes) - _MAX_REFERRERS:,} more")
        primary_paths = [paths[root_indexes[0]] for paths in storage_paths]
        graph_storages = [
            storage for storage, path in zip(storages, primary_paths, strict=True) if path.via is ObjectKind.GRAPH
        ]
        return RetainedMemory(
            referrers,
            self._sum_bytes(storages),
            len(storages),
            self._format_path(root_indexes[0], primary_paths[0].object_ids),
            self._sum_bytes(graph_storages),
            len({path.model_id for path in primary_paths} - {0}),
            is_ipython_only=all(self._roots[index].is_ipython_owned for index in root_indexes),
            is_orphaned=primary_paths[0].optimizer_id in self._orphaned_optimizer_ids,
            addresses=[storage.address for storage in storages[:_MAX_ADDRESSES]],
            sizes_bytes=[storage.size_bytes for storage in storages[:_MAX_ADDRESSES]],
            is_garbage=self._roots[root_indexes[0]].name == GARBAGE,
        )

    def _format_path(self, root_index: int, object_ids: tuple[int, ...]) -> str:
        root_name = self._roots[root_index].name
        if root_name in _ROOTS_WITHOUT_PATHS:
            return root_name
        return format_reference_path(root_name, [self._graph.objects[object_id] for object_id in object_ids])


def _find_common_prefix(paths: list[tuple[int, ...]]) -> tuple[int, ...]:
    pairs = zip(min(paths), max(paths), strict=False)
    return tuple(object_id for object_id, _ in takewhile(lambda pair: pair[0] == pair[1], pairs))


def _should_group_items(value: object) -> bool:
    """Whether `value` is a large or homogeneous container, which is reported as one referrer."""
    cls = type(value)
    if issubclass(cls, dict):
        return dict.__len__(value) > _MAX_SEPARATE_ITEMS  # type: ignore[arg-type]
    if not issubclass(cls, list | tuple | set | deque):
        return False
    # A few items of different types, such as a model and its history, are reported separately.
    items = gc.get_referents(value)
    type_ids = {id(type(item)) for item in items[: _MAX_SEPARATE_ITEMS + 1]}
    return len(items) > _MAX_SEPARATE_ITEMS or (len(type_ids) == 1 and id(CellType) not in type_ids)
