"""Colors based on Paul Tol's color-blind-safe schemes, adjusted for light and dark themes."""

from gpumem_magic.analysis.layer_tree import LayerTree
from gpumem_magic.trace.model import Category, Phase

SERIES = (
    "#4477aa", "#ee7733", "#44aa99", "#aa4499", "#ddcc77", "#88ccee",
    "#cc6677", "#228833", "#8877dd", "#999933", "#ffaabb", "#996644",
)  # fmt: skip
NO_OWNER = "#9aa0a6"
CACHE = "#c3ccd6"
CUDA_CONTEXT = "#6b7480"
OTHER_PROCESSES = "#8c5a5a"
COUNTER_END = "#7d8794"
COUNTER_END_BOUND = "#a3acb7"
COUNTER_PEAK = "#c9cfd6"
FAILURE = "#e0452f"
SIMULATED = "#8877dd"
NOTE = "#b8860b"
FREE_BLOCKS = ("#88ccee", "#cc6677")  # the largest free block, and the others
CATEGORIES = {
    Category.PARAMETERS: "#4477aa",
    Category.OPTIMIZER: "#88ccee",
    Category.WORKSPACE: "#999933",
    Category.OTHER: NO_OWNER,
    Category.INPUTS: "#aa4499",
    Category.GRADIENTS: "#44aa99",
    Category.ACTIVATIONS: "#ee7733",
    Category.TEMPORARIES: "#ddcc77",
}
PHASES = {
    Phase.OTHER: "transparent",
    Phase.FORWARD: CATEGORIES[Category.ACTIVATIONS],
    Phase.BACKWARD: CATEGORIES[Category.GRADIENTS],
    Phase.OPTIMIZER: CATEGORIES[Category.OPTIMIZER],
}

_SHADES = (0.0, 0.42, -0.3, 0.22, -0.15, 0.58)


def assign_layer_colors(tree: LayerTree) -> list[str]:
    """Give each initially visible band a hue, largest first, and give its descendants shades of that hue."""
    nodes, bands = tree.nodes, tree.get_band_by_node()
    colors = [NO_OWNER] * len(nodes)
    top_nodes = [
        index
        for index, node in enumerate(nodes)
        if index and bands[index] == index and (node.has_allocations or not node.is_expanded)
    ]
    for rank, index in enumerate(sorted(top_nodes, key=lambda index: -nodes[index].focus_bytes)):
        colors[index] = SERIES[rank % len(SERIES)]
    for index, node in enumerate(nodes):
        for rank, child in enumerate([] if node.is_expanded else node.children):
            colors[child] = _adjust_lightness(colors[index], _SHADES[(rank + node.has_allocations) % len(_SHADES)])
    for index, node in reversed(list(enumerate(nodes))):
        if node.is_expanded and not node.has_allocations:
            colors[index] = colors[max(node.children, key=lambda child: nodes[child].focus_bytes)]
    return colors


def _adjust_lightness(color: str, amount: float) -> str:
    """Blend `color` with white if `amount` is positive, or with black if it is negative."""
    target = 255 if amount > 0 else 0
    return "#" + bytes(round(channel + (target - channel) * abs(amount)) for channel in bytes.fromhex(color[1:])).hex()
