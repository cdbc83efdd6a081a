"""Names Keras layers: a model after the variable that holds it, and its sublayers by their Keras names."""

import weakref
from collections.abc import Iterable, Iterator, Set
from dataclasses import dataclass, field
from typing import Any

from gpumem_magic.backends.keras_introspection import get_layer_name, get_own_weights, get_sublayers, is_layer
from gpumem_magic.builder.layer_table import LayerTable
from gpumem_magic.capture.layer_naming import RootBindings, get_list_path, normalize_root_path, walk_layer_tree
from gpumem_magic.importers.dataflow import find_reachable, get_consumers
from gpumem_magic.importers.xplane.op_names import UNIQUE_SUFFIX, Scope, format_layer_name


@dataclass(eq=False)
class NamedLayer:
    path: str
    keras_name: str  # empty for a loss
    index: int  # in the LayerTable
    reference: weakref.ref[Any]
    children: dict[str, "NamedLayer"] = field(default_factory=dict)  # by Keras name


class LayerNamer:
    """Holds only weak references to layers."""

    def __init__(self, table: LayerTable) -> None:
        self.table = table
        self.by_id: dict[int, NamedLayer] = {}
        self._scanned_classes: set[type] = set()
        self._roots = RootBindings()

    def name_layers(self, candidates: list[tuple[str, Any]]) -> None:
        """Of several paths to a layer, prefer the one through the largest model, and then the layer's current one.

        A path through a private attribute, such as a History's model, names only a layer that has no name yet.
        """
        top_level_ids = {id(layer) for path, layer in candidates if "." not in path}
        # A list of models takes precedence over a loop variable, which holds only one of them.
        list_paths = {get_list_path(path) for path, layer in candidates if id(layer) not in top_level_ids} - {""}

        def rank_candidate(candidate: tuple[str, Any]) -> tuple[int, bool, bool, bool]:
            path, layer = candidate
            layer_count = sum(1 for _ in walk_layer_tree(path, layer, _list_children, set()))
            is_new_path = not (named_layer := self.by_id.get(id(layer))) or named_layer.path != path
            return -layer_count, _is_private_path(path), is_new_path, get_list_path(path) not in list_paths

        named_ids: set[int] = set()
        for path, layer in sorted(candidates, key=rank_candidate):
            if id(layer) not in named_ids and not (_is_private_path(path) and id(layer) in self.by_id):
                path = normalize_root_path(path, get_layer_name(layer))
                if self._roots.rebind_path(path, layer) and id(layer) not in self.by_id:
                    self.table.mark_replaced(path)
                self._name_tree(path, layer, named_ids)

    def name_unreferenced_layer(self, layer: Any, parent: NamedLayer | None) -> NamedLayer:
        """For a layer that no variable holds, or that `parent` has only just built."""
        name = get_layer_name(layer)
        if not parent and not get_sublayers(layer):
            name = UNIQUE_SUFFIX.sub("", name)  # Dropout(0.1)(x) creates a new layer at every step
        self._name_tree(f"{parent.path}.{name}" if parent else name, layer, set(self.by_id))
        return self.by_id[id(layer)]

    def should_scan_for(self, layer: Any) -> bool:
        """A variable scan is too slow for every step, so a weightless leaf layer triggers only one per class."""
        is_new_class = type(layer) not in self._scanned_classes
        self._scanned_classes.add(type(layer))
        return is_new_class or bool(get_sublayers(layer) or get_own_weights(layer))

    def iter_live_layers(self) -> Iterator[tuple[Any, NamedLayer]]:
        for named_layer in list(self.by_id.values()):
            if (layer := named_layer.reference()) is not None:
                yield layer, named_layer

    def resolve_scopes(self, scopes: Iterable[Scope], weight_layers: Set[int] = frozenset()) -> dict[Scope, int]:
        """Return the layer of each name scope of a graph that reads the weights of `weight_layers`.

        A scope that matches no Keras layer becomes a layer itself.
        """
        # Keras names repeat after `clear_session`. The model whose weights the graph reads takes precedence.
        all_layers = list(self.by_id.values())
        parents = get_consumers({layer: list(layer.children.values()) for layer in all_layers})
        active_layers = find_reachable(parents, (layer for layer in all_layers if layer.index in weight_layers))
        ranked_layers = sorted(all_layers, key=active_layers.__contains__)
        by_name = {layer.keras_name: layer for layer in ranked_layers if layer.keras_name}
        plain = {scope: _match_scope(scope, by_name, has_suffixes=False) for scope in scopes}
        # Some versions of Keras enter each scope twice, so that `dense` runs under `dense_1`.
        suffixed = {scope: _match_scope(scope, by_name, has_suffixes=True) for scope in plain}

        def score_matches(matches: dict[Scope, list[NamedLayer]]) -> tuple[int, int]:
            """Keeps a rerun cell's `dense_3` from matching the previous model's `dense`."""
            matched_layers = {layer.index for chain in matches.values() for layer in chain}
            return len(matched_layers & weight_layers), len(matched_layers)

        is_as_deep = all(len(suffixed[scope]) >= len(plain[scope]) for scope in plain)
        best_matches = suffixed if is_as_deep and score_matches(suffixed) >= score_matches(plain) else plain
        return {
            scope: chain[-1].index if chain else self.table.intern_layer(format_layer_name(scope), "name scope")
            for scope, chain in best_matches.items()
        }

    def _name_tree(self, root_path: str, root: Any, named_ids: set[int]) -> None:
        tree = list(walk_layer_tree(root_path, root, _list_children, named_ids))
        for path, layer in tree:
            self._add_layer(path, layer)
        for _, layer in tree:
            self.by_id[id(layer)].children = {child.name: self.by_id[id(child)] for child in get_sublayers(layer)}

    def _add_layer(self, path: str, layer: Any) -> None:
        layer_id, index = id(layer), self.table.intern_layer(path, type(layer).__name__)
        reference = weakref.ref(layer, lambda _: self.by_id.pop(layer_id, None))
        self.by_id[layer_id] = NamedLayer(path, getattr(layer, "name", "") if is_layer(layer) else "", index, reference)


def _list_children(path: str, layer: Any) -> list[tuple[str, Any]]:
    return [(f"{path}.{get_layer_name(child)}", child) for child in get_sublayers(layer)]


def _match_scope(scope: Scope, by_name: dict[str, NamedLayer], *, has_suffixes: bool) -> list[NamedLayer]:
    """Return the chain of nested layers that the parts of `scope` name, outermost first."""
    chain: list[NamedLayer] = []
    for part in scope:
        candidates, base_name = chain[-1].children if chain else by_name, UNIQUE_SUFFIX.sub("", part)
        if has_suffixes:
            layer = candidates.get(base_name) if base_name != part else None
        else:
            layer = candidates.get(part) or candidates.get(base_name)
        if layer:
            chain.append(layer)
    return chain


def _is_private_path(path: str) -> bool:
    return "._" in path.removeprefix("self.")
