"""The layers as a tree, in which repeated blocks can be folded into one node."""

import heapq
from collections import Counter, defaultdict
from dataclasses import dataclass, field

import numpy as np

from gpumem_magic.analysis.memory_state import MemoryState
from gpumem_magic.trace.model import NO_LAYER, Allocations, Layer
from gpumem_magic.trace.table import Column

MAX_BAND_COUNT = 14

_MIN_FOLDED_BLOCKS = 3
_MAX_UNFOLDED_LEAVES = 12


@dataclass
class LayerNode:
    name: str  # the full path; a folded component is `*`, or `*Linear` if its siblings have other classes
    class_name: str = ""
    parent: int = -1
    repeat_count: int = 1
    children: list[int] = field(default_factory=list)
    has_allocations: bool = False  # at any time, excluding its children
    focus_bytes: int = 0  # including its children
    is_expanded: bool = False  # in the initial view


@dataclass(frozen=True, eq=False)
class LayerTree:
    """Node 0 represents NO_LAYER. Parents precede their children."""

    nodes: list[LayerNode]
    node_by_layer: Column

    @classmethod
    def from_layers(
        cls, layers: list[Layer], allocations: Allocations, focus: MemoryState, *, folded: bool
    ) -> "LayerTree":
        class_names = {layer.name: layer.class_name for layer in layers}
        folds = _find_folds(layers) if folded else {}
        nodes, index_by_name = [LayerNode("")], {"": 0}
        node_by_layer = np.zeros(len(layers), dtype=np.int64)
        for layer in np.unique(allocations.layer).tolist():
            index, path, name = -1, "", ""
            for component in layers[layer].name.split(".") if layer != NO_LAYER else [""]:
                path = f"{path}.{component}" if path else component
                label, repeat_count = folds.get(path, (component, 1))
                name = f"{name}.{label}" if name else label
                if name not in index_by_name:
                    index_by_name[name] = len(nodes)
                    nodes.append(LayerNode(name, class_names.get(path, ""), index, repeat_count))
                    if index >= 0:
                        nodes[index].children.append(index_by_name[name])
                index = index_by_name[name]
            nodes[index].has_allocations = True
            node_by_layer[layer] = index
        own_bytes = focus.sum_by_group(node_by_layer[focus.allocations.layer], len(nodes))
        for node, size_bytes in reversed(list(zip(nodes, own_bytes.tolist(), strict=True))):
            node.focus_bytes += size_bytes
            if node.parent >= 0:
                nodes[node.parent].focus_bytes += node.focus_bytes
        _expand_largest(nodes)
        return cls(nodes, node_by_layer)

    def get_band_by_node(self) -> Column:
        """Return the node whose chart band initially includes each node: its outermost collapsed ancestor or itself."""
        bands: list[int] = []
        for index, node in enumerate(self.nodes):
            bands.append(index if node.parent < 0 or self.nodes[node.parent].is_expanded else bands[node.parent])
        return np.array(bands, dtype=np.int64)


def _find_folds(layers: list[Layer]) -> dict[str, tuple[str, int]]:
    """Map each folded path to the label that replaces its index, and the number of layers in that fold."""
    parents = {layer.name.rpartition(".")[0] for layer in layers}
    indexed_children: dict[str, list[Layer]] = defaultdict(list)
    for layer in layers:
        parent, _, component = layer.name.rpartition(".")
        if component.isdecimal():
            indexed_children[parent].append(layer)
    folds = {}
    for siblings in indexed_children.values():
        counts = Counter(layer.class_name for layer in siblings)
        for layer in siblings:
            is_foldable = layer.name in parents or len(siblings) > _MAX_UNFOLDED_LEAVES
            if is_foldable and counts[layer.class_name] >= _MIN_FOLDED_BLOCKS:
                folds[layer.name] = ("*" if len(counts) == 1 else f"*{layer.class_name}", counts[layer.class_name])
    return folds


def _expand_largest(nodes: list[LayerNode]) -> None:
    """Expand the largest nodes up to MAX_BAND_COUNT bands. A root with most of the memory is always expanded."""
    collapsed = [(-node.focus_bytes, index) for index, node in enumerate(nodes) if node.parent < 0]
    band_count, total_bytes = len(collapsed), -sum(key for key, _ in collapsed)
    heapq.heapify(collapsed)
    while collapsed:
        node = nodes[heapq.heappop(collapsed)[1]]
        added_count = len(node.children) - (not node.has_allocations)
        is_main_model = node.parent < 0 and 2 * node.focus_bytes > total_bytes
        is_large = 10 * sum(nodes[child].focus_bytes for child in node.children) > total_bytes
        if node.children and (is_main_model or (is_large and band_count + added_count <= MAX_BAND_COUNT)):
            node.is_expanded = True
            band_count += added_count
            for child in node.children:
                heapq.heappush(collapsed, (-nodes[child].focus_bytes, child))
