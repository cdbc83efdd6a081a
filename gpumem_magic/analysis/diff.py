"""Compare the peaks of two recordings, by category and by layer."""

import re
from collections import Counter
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from gpumem_magic.analysis.device_profile import DeviceProfile, get_most_constrained
from gpumem_magic.trace.model import Category

_NUMERIC_SUFFIX = re.compile(r"(?<=[a-z])_\d+$")


class SizeChange(NamedTuple):
    before_bytes: int
    after_bytes: int

    @property
    def change_bytes(self) -> int:
        return self.after_bytes - self.before_bytes


@dataclass(frozen=True)
class PeakDiff:
    before: DeviceProfile
    after: DeviceProfile
    allocated: SizeChange
    reserved: SizeChange
    by_category: dict[Category, SizeChange]
    by_layer: dict[str, SizeChange]  # excluding children, under the names in `before`; largest change first

    @classmethod
    def from_profiles(cls, before: DeviceProfile, after: DeviceProfile) -> "PeakDiff":
        old_sizes, new_sizes = before.peak.sum_by_category(), after.peak.sum_by_category()
        old_layers, new_layers = _index_layer_sizes(before), _index_layer_sizes(after)
        by_layer: dict[str, SizeChange] = {}
        for key in old_layers | new_layers:
            name = (old_layers.get(key) or new_layers[key])[0]
            change = SizeChange(*(layers[key][1] if key in layers else 0 for layers in (old_layers, new_layers)))
            by_layer[f"{name} (another)" if name in by_layer else name] = change
        sorted_layers = sorted(by_layer.items(), key=lambda item: -abs(item[1].change_bytes))
        return cls(
            before,
            after,
            SizeChange(before.peak_allocated_bytes, after.peak_allocated_bytes),
            SizeChange(before.peak_reserved_bytes, after.peak_reserved_bytes),
            {category: SizeChange(old_sizes[category], new_sizes[category]) for category in Category},
            {name: change for name, change in sorted_layers if any(change)},
        )


def compare_profiles(before: list[DeviceProfile], after: list[DeviceProfile]) -> list[PeakDiff]:
    """Compare devices with the same name, or else the most constrained device of each recording."""
    pairs = [(old, new) for old in before for new in after if old.device.name == new.device.name]
    pairs = pairs or [(get_most_constrained(before), get_most_constrained(after))]
    return [PeakDiff.from_profiles(*pair) for pair in pairs]


def _find_active_model(profile: DeviceProfile) -> str | None:
    """Return the root layer that allocated the most, because an earlier recording's model may still be alive."""
    allocations, bytes_by_root = profile.device.allocations, Counter[str]()
    allocations = allocations.take(allocations.category >= Category.GRADIENTS)
    bytes_by_layer = np.bincount(allocations.layer, allocations.size_bytes)
    for layer, size_bytes in zip(profile.trace.layers[1:], bytes_by_layer[1:], strict=False):
        bytes_by_root[layer.name.partition(".")[0]] += int(size_bytes)
    return next((name for name, _ in bytes_by_root.most_common(1)), None)


def _index_layer_sizes(profile: DeviceProfile) -> dict[tuple[str, ...], tuple[str, int]]:
    """Return (name, size) under keys that are stable if the model's variable or Keras's layer suffixes change."""
    tree, model_name = profile.folded_tree, _find_active_model(profile)
    sizes = profile.peak.sum_by_group(tree.node_by_layer[profile.peak.allocations.layer], len(tree.nodes)).tolist()
    keys: list[tuple[str, ...]] = []
    stem_counts: Counter[tuple[str, ...]] = Counter()
    for node in tree.nodes:
        if node.parent < 0:
            keys.append(("the model",) if node.name == model_name else (node.name,))
        else:
            stem = (*keys[node.parent], _NUMERIC_SUFFIX.sub("", node.name.rpartition(".")[2]))
            keys.append((*stem, str(stem_counts[stem])))
            stem_counts[stem] += 1
    return {key: (node.name, size_bytes) for key, node, size_bytes in zip(keys, tree.nodes, sizes, strict=True)}
