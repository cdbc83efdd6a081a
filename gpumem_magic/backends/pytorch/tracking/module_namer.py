"""Names modules after the variables that refer to them. It keeps no module alive."""

import weakref
from collections import Counter
from collections.abc import Iterator
from types import FunctionType
from typing import NamedTuple

from torch.nn import Module

from gpumem_magic.backends import keras_introspection as keras
from gpumem_magic.backends.pytorch import private
from gpumem_magic.backends.pytorch.tracking.keras_adapter import get_own_parameters
from gpumem_magic.backends.pytorch.tracking.module_tree import (
    find_shortest_paths,
    has_flat_buffers,
    iter_modules,
    list_children,
    unwrap_module,
)
from gpumem_magic.builder.layer_table import LayerTable
from gpumem_magic.builder.sources import is_user_class, is_user_file
from gpumem_magic.capture.layer_naming import RootBindings, get_list_path, normalize_root_path, walk_layer_tree
from gpumem_magic.trace.model import NO_LAYER

type _ModuleReferences = dict[int, weakref.ref[Module]]


class ModuleTraits(NamedTuple):
    """Describes a module and its descendants at the time of its first call."""

    has_parameters: bool
    runs_user_code: bool  # judging by classes and hooks


class ModuleNamer:
    def __init__(self, table: LayerTable) -> None:
        self.table = table
        self.layer_by_module_id: dict[int, int] = {}
        self.shared_layers: set[int] = set()  # of modules whose layer depends on the caller
        self._unregistered_layers: set[int] = set()  # the shared layers that are not submodules of their callers
        self._root_bindings = RootBindings()
        self._module_by_layer: _ModuleReferences = {}
        self._layer_by_replica_group: dict[int, int] = {}
        # By module id.
        self._modules: _ModuleReferences = {}
        self._modules_with_weights: _ModuleReferences = {}
        self._flat_buffer_wrappers: _ModuleReferences = {}
        self._traits: dict[int, ModuleTraits] = {}
        # By the calling layer and the shared module's first layer.
        self._shared_call_layers: dict[tuple[int, int], list[int]] = {}
        self._shared_call_counts: Counter[tuple[int, int]] = Counter()  # in the current pass

    def name_modules(self, candidates: list[tuple[str, Module]]) -> None:
        """Of several paths to a module, the one through the largest container wins: `model.encoder`, not `enc`."""
        sizes = {id(module): sum(1 for _ in iter_modules(unwrap_module(module))) for _, module in candidates}
        # A plain list of blocks is a container too, so it wins over a loop variable that refers to one block.
        list_sizes: Counter[str] = Counter()
        for path, module in candidates:
            if list_path := get_list_path(path):
                list_sizes[list_path] += sizes[id(module)]

        def get_container_size(candidate: tuple[str, Module]) -> int:
            path, module = candidate
            return max(sizes[id(module)], list_sizes[path.rpartition(".")[0]])

        # A model that has run keeps its name, or its weights and its activations would appear as two models.
        named_ids: set[int] = set()
        for root_id in list(self._traits):
            if (reference := self._modules.get(root_id)) and (root := reference()) is not None:
                named_ids |= set(map(id, iter_modules(root))) & self.layer_by_module_id.keys()
        for path, module in sorted(candidates, key=get_container_size, reverse=True):
            if id(module) not in named_ids:
                if (inner_id := id(unwrap_module(module))) in named_ids:  # a wrapper is the same layer
                    path = self.table.layers[self.layer_by_module_id[inner_id]].name
                path = normalize_root_path(path, _get_class_name(module))
                self._rebind_path(path, module)
                self._name_tree(path, module, named_ids)

    def name_by_class(self, module: Module, parent_layer: int) -> int:
        """Name a module that no variable refers to. Descendants that have a name keep it."""
        if private.is_replica(module):
            group_id = private.get_replica_group_id(module)
            if group_id in self._layer_by_replica_group:
                return self._layer_by_replica_group[group_id]
        layers = self._name_tree(self._format_class_path(module, parent_layer), module, set(self.layer_by_module_id))
        if parent_layer != NO_LAYER:
            self.shared_layers.update(layers)
            self._unregistered_layers.update(layers[:1])
        return self.layer_by_module_id[id(module)]

    def name_shared_call(self, module: Module, first_layer: int, calling_layer: int) -> int:
        """Return the layer for one call of a module with several paths, such as an activation that blocks share.

        It is the path from `calling_layer` to `module`. If there are several, successive calls cycle through them.
        """
        key = (calling_layer, first_layer)
        if key not in self._shared_call_layers:
            caller, caller_path = self.get_module(calling_layer), self.table.layers[calling_layer].name
            paths = [] if caller is None else [caller_path + path for path in find_shortest_paths(caller, module)]
            if not paths and first_layer in self._unregistered_layers and calling_layer != NO_LAYER:
                paths = [self._format_class_path(module, calling_layer)]
            layers = [self.table.intern_layer(path, _get_class_name(module)) for path in paths]
            self._module_by_layer |= dict.fromkeys(layers, weakref.ref(module))
            self._shared_call_layers[key] = layers or [first_layer]
        layers, call_count = self._shared_call_layers[key], self._shared_call_counts[key]
        self._shared_call_counts[key] = call_count + 1
        return layers[call_count % len(layers)]

    def reset_call_counts(self) -> None:
        self._shared_call_counts.clear()

    def get_module(self, layer: int) -> Module | None:
        reference = self._module_by_layer.get(layer)
        return reference() if reference else None

    def get_traits(self, root: Module) -> ModuleTraits:
        if id(root) not in self._traits:
            modules = list(iter_modules(root))
            self._traits[id(root)] = ModuleTraits(any(map(_has_parameters, modules)), any(map(_has_user_code, modules)))
        return self._traits[id(root)]

    def has_unnamed_weights(self, root: Module) -> bool:
        unnamed_modules = iter_modules(root, set(self.layer_by_module_id))
        return any(_has_parameters(module) or private.get_buffer_dict(module) for module in unnamed_modules)

    def iter_modules_with_weights(self) -> Iterator[tuple[Module, int]]:
        """Yield (module, layer) in reverse order, so that the first layer with a tied weight ends up as its owner."""
        for module_id, reference in reversed(list(self._modules_with_weights.items())):
            if (module := reference()) is not None:
                yield module, self.layer_by_module_id[module_id]

    def iter_flat_buffer_wrappers(self) -> Iterator[tuple[Module, str]]:
        for module_id, reference in list(self._flat_buffer_wrappers.items()):
            if (module := reference()) is not None:
                yield module, self.table.layers[self.layer_by_module_id[module_id]].name

    def clear_modules(self) -> None:
        self._flat_buffer_wrappers.clear()
        self._modules.clear()
        self._modules_with_weights.clear()
        self._module_by_layer.clear()
        self.layer_by_module_id.clear()

    def _rebind_path(self, path: str, root: Module) -> None:
        """Mark the previous model of `path` as replaced, unless `root` wraps it or has no weights."""
        previous = self._root_bindings.rebind_path(path, root)
        if previous is None or id(root) in self.layer_by_module_id:
            return
        modules = list(iter_modules(root))
        if not any(module is previous() for module in modules) and any(map(_has_parameters, modules)):
            self.table.mark_replaced(path)

    def _format_class_path(self, module: Module, parent_layer: int) -> str:
        parent_path, class_name = self.table.layers[parent_layer].name, _get_class_name(module)
        if not parent_path:
            return class_name
        return f"{parent_path}.{keras.get_layer_name(module) if keras.is_layer(module) else class_name}"

    def _name_tree(self, root_path: str, root: Module, named_ids: set[int]) -> list[int]:
        """Name the modules that are not in `named_ids`, and return their layers."""
        new_layers: dict[int, int] = {}
        shared_modules: dict[int, Module] = {}

        def record_shared_module(path: str, module: Module) -> None:
            if id(module) in new_layers:
                shared_modules[id(module)] = module
                self.table.intern_layer(path, _get_class_name(module))  # now, to keep the layers in model order

        for path, module in walk_layer_tree(root_path, root, list_children, named_ids, record_shared_module):
            key, layer = id(module), self.table.intern_layer(path, _get_class_name(module))
            new_layers[key] = self.layer_by_module_id[key] = layer
            self._layer_by_replica_group[private.get_replica_group_id(module)] = layer
            if key not in self._modules:
                self._modules[key] = weakref.ref(module, lambda _, key=key: self._remove_module(key))  # type: ignore[misc]
            reference = self._module_by_layer[layer] = self._modules[key]
            # A Keras layer may create its weights later.
            if private.get_parameter_dict(module) or private.get_buffer_dict(module) or keras.is_layer(module):
                self._modules_with_weights[key] = reference
            if has_flat_buffers(module):
                self._flat_buffer_wrappers[key] = reference
        visited_ids: set[int] = set()
        for module in shared_modules.values():
            module_ids = map(id, iter_modules(module, visited_ids))
            self.shared_layers.update(new_layers[key] for key in module_ids if key in new_layers)
        return list(new_layers.values())

    def _remove_module(self, module_id: int) -> None:
        self.layer_by_module_id.pop(module_id, None)
        for table in (self._modules, self._traits, self._modules_with_weights, self._flat_buffer_wrappers):
            table.pop(module_id, None)


def _get_class_name(module: Module) -> str:
    return type(unwrap_module(module)).__name__


def _has_parameters(module: Module) -> bool:
    return bool(get_own_parameters(module)) or (keras.is_layer(module) and not module.built)


def _has_user_code(module: Module) -> bool:
    if private.has_forward_hooks(module) or is_user_class(type(module)):
        return True
    functions = (value for value in vars(module).values() if type(value) is FunctionType)
    return any(is_user_file(function.__code__.co_filename) for function in functions)
