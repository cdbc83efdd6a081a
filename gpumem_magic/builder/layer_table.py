"""Interns the layers of a recording. All frameworks in the recording share one table."""

from collections.abc import Iterable
from itertools import takewhile

from gpumem_magic.redaction.text import redact_source
from gpumem_magic.trace.model import NO_LAYER, Layer
from gpumem_magic.trace.validation import MAX_LAYER_DEPTH


class LayerTable:
    def __init__(self) -> None:
        self.layers = [Layer("", "")]
        self._indexes = {"": NO_LAYER}

    def intern_layer(self, name: str, class_name: str) -> int:
        """A module deeper than MAX_LAYER_DEPTH maps to its ancestor at that depth, so that the trace stays valid."""
        if name not in self._indexes and name.count(".") >= MAX_LAYER_DEPTH - 1:
            name = ".".join(name.split(".")[: MAX_LAYER_DEPTH - 1])
        if name not in self._indexes:
            self._indexes[name] = len(self.layers)
            self.layers.append(Layer(redact_source(name), class_name))
        return self._indexes[name]

    def find_common_ancestor(self, layers: Iterable[int]) -> int:
        """Return the innermost layer that contains all `layers`, or the first model if they span several."""
        paths = [self.layers[layer].name.split(".") for layer in layers]
        first_path = paths[0] if paths else []
        common_length = sum(1 for _ in takewhile(lambda parts: len(set(parts)) == 1, zip(*paths, strict=False)))
        lengths = (*range(common_length, 0, -1), *range(common_length + 1, len(first_path) + 1))
        return next(filter(None, (self._indexes.get(".".join(first_path[:length])) for length in lengths)), NO_LAYER)

    def mark_replaced(self, path: str) -> None:
        """Rename the layers under `path`. A rerun cell can rebind a name while the old model still holds memory."""
        for name in [name for name in self._indexes if name == path or name.startswith(f"{path}.")]:
            index = self._indexes.pop(name)
            new_name = redact_source(f"{path} (replaced){name.removeprefix(path)}")
            self.layers[index] = Layer(new_name, self.layers[index].class_name)
