"""Groups allocations into the colored bands of the text tables and static charts."""

from dataclasses import dataclass
from typing import Literal

import numpy as np

from gpumem_magic.analysis.device_profile import DeviceProfile
from gpumem_magic.analysis.formatting import CATEGORY_LABELS
from gpumem_magic.analysis.layer_tree import MAX_BAND_COUNT, LayerNode
from gpumem_magic.analysis.memory_state import get_innermost_lines
from gpumem_magic.analysis.timeline import sum_live_bytes_by_group
from gpumem_magic.report import palette
from gpumem_magic.trace.model import Allocations, Category
from gpumem_magic.trace.table import Column

Grouping = Literal["layer", "category", "line"]
NO_LAYER_LABEL = "(no layer)"
NO_LINE_LABEL = "(allocated earlier, or no line)"


@dataclass(frozen=True, eq=False)
class Bands:
    """The lists are ordered from the bottom band to the top band."""

    labels: list[str]
    colors: list[str]
    focus_bytes: list[int]
    _column: str  # the column of `Allocations` whose values index `_band_by_value`
    _band_by_value: Column

    @classmethod
    def from_profile(cls, profile: DeviceProfile, by: Grouping = "layer") -> "Bands":
        if by == "layer":
            tree = profile.folded_tree
            labels, colors = [format_node_label(node) for node in tree.nodes], palette.assign_layer_colors(tree)
            column, group_by_value = "layer", tree.get_band_by_node()[tree.node_by_layer]
        elif by == "category":
            labels, colors = (
                [CATEGORY_LABELS[category] for category in Category],
                [palette.CATEGORIES[category] for category in Category],
            )
            column, group_by_value = "category", np.arange(len(Category))
        elif by == "line":
            labels, colors = format_line_labels(profile), assign_line_colors(profile)
            column, group_by_value = "stack", get_innermost_lines(profile.trace)
        else:
            raise ValueError(f"by must be 'layer', 'category' or 'line', not {by!r}")

        focus_bytes = profile.focus.sum_by_group(
            group_by_value[getattr(profile.focus.allocations, column)], len(labels)
        )
        used_groups = np.unique(group_by_value[getattr(profile.device.allocations, column)])
        shown_groups = np.sort(
            used_groups[np.argsort(-focus_bytes[used_groups], kind="stable")[:MAX_BAND_COUNT]]
        ).tolist()
        # Unattributed memory goes on top, or a spike in the loss function would shift every band.
        shown_groups.sort(key=lambda group: labels[group] == NO_LAYER_LABEL)
        band_by_group = np.full(len(labels), len(shown_groups))
        band_by_group[shown_groups] = np.arange(len(shown_groups))
        rows = [(labels[group], colors[group], int(focus_bytes[group])) for group in shown_groups]
        if len(used_groups) > len(shown_groups):
            rest_bytes = int(focus_bytes.sum() - focus_bytes[shown_groups].sum())
            rows.append((f"{len(used_groups) - len(shown_groups):,} more", palette.CUDA_CONTEXT, rest_bytes))
        return cls(
            [row[0] for row in rows],
            [row[1] for row in rows],
            [row[2] for row in rows],
            column,
            band_by_group[group_by_value],
        )

    def get_band_indexes(self, allocations: Allocations) -> Column:
        return self._band_by_value[getattr(allocations, self._column)]  # type: ignore[no-any-return]

    def compute_sizes(self, profile: DeviceProfile, rows: Column) -> Column:
        """Return each band's bytes at the ascending timeline `rows`, and 0 at negative rows."""
        allocations, events = profile.device.allocations, profile.timeline.event[rows[rows >= 0]]
        sizes = np.zeros((len(self.labels), len(rows)), dtype=np.int64)
        sizes[:, rows >= 0] = sum_live_bytes_by_group(
            allocations, events, self.get_band_indexes(allocations), len(self.labels)
        )
        return sizes


def format_node_label(node: LayerNode) -> str:
    if not node.name:
        return NO_LAYER_LABEL
    if node.is_expanded:
        return f"{node.name} (own)"
    return f"{node.name} ×{node.repeat_count}" if node.repeat_count > 1 else node.name


def format_line_labels(profile: DeviceProfile) -> list[str]:
    return [f"{line.file}:{line.line_number}  {line.text.strip()}" for line in profile.trace.lines] + [NO_LINE_LABEL]


def assign_line_colors(profile: DeviceProfile) -> list[str]:
    line_by_stack = get_innermost_lines(profile.trace)
    used_lines = np.unique(line_by_stack[profile.device.allocations.stack]).tolist()
    colors = [palette.NO_OWNER] * (len(profile.trace.lines) + 1)
    focus_bytes = profile.focus.sum_by_group(line_by_stack[profile.focus.allocations.stack], len(colors))
    for rank, line in enumerate(sorted(used_lines, key=lambda line: -focus_bytes[line])):
        colors[line] = palette.SERIES[rank % len(palette.SERIES)]
    return [*colors[:-1], palette.NO_OWNER]
