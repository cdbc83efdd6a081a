"""Naming rules shared by all backends. A layer's name is its dotted path from the variable that holds its model."""

import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Any

# Takes a layer's path and the layer. Returns the same pair for each child, or None to skip the layer itself.
type ChildLister = Callable[[str, Any], Sequence[tuple[str, Any]] | None]


class RootBindings:
    """The model that each variable path was last bound to. A rerun cell binds a known path to a new model."""

    def __init__(self) -> None:
        self._references: dict[str, weakref.ref[Any]] = {}

    def rebind_path(self, path: str, model: Any) -> weakref.ref[Any] | None:
        """Return a weak reference to the previous model of `path`, or None if `path` is new."""
        previous, self._references[path] = self._references.get(path), weakref.ref(model)
        return previous


def walk_layer_tree(
    root_path: str,
    root: Any,
    list_children: ChildLister,
    visited_ids: set[int],
    on_revisit: Callable[[str, Any], None] | None = None,
) -> Iterator[tuple[str, Any]]:
    """Yield (path, layer) in preorder for the layers that are not in `visited_ids`, and add them to it.

    This is iterative because a model can be nested as deep as the recursion limit.
    """
    stack = [(root_path, root)]
    while stack:
        path, layer = stack.pop()
        if id(layer) in visited_ids:
            if on_revisit:
                on_revisit(path, layer)
        elif (children := list_children(path, layer)) is not None:
            visited_ids.add(id(layer))
            yield path, layer
            stack += reversed(children)


def normalize_root_path(path: str, self_name: str) -> str:
    """Drop the `self.` prefix of a path found in a method. `self` alone becomes `self_name`."""
    return self_name if path == "self" else path.removeprefix("self.")


def get_list_path(path: str) -> str:
    """Return "blocks" for "blocks.3", and "" if `path` does not end with an index."""
    list_path, _, key = path.rpartition(".")
    return list_path if key.isdecimal() else ""
