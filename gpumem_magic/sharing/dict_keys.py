"""Replaces the dict keys in a trace's variable paths and layer names. Keys are data, such as a patient's name."""

import re
from collections import Counter
from collections.abc import Iterable
from itertools import accumulate

from gpumem_magic.redaction.patterns import STRING_LITERAL
from gpumem_magic.trace.model import Trace

_PATH_COMPONENT = re.compile(rf"(?<!^Out)\[(?P<key>{STRING_LITERAL}|-?\d+)\]|(?P<name>[^.\[]+)")
_KEY_IN_SOURCE = re.compile(
    r"""["'](\w+)["']\s*:|(?<=[\w\])])\[["'](\w+)["']\]|\(["'](\w+)["'],|(?:[dD]ict\(|^\s+|, )(\w+)=(?:nn|torch)\."""
)
_REPLACED_SUFFIX = " (replaced)"
_SCOPE_CLASS_NAMES = {"name scope", "op", "function"}  # named after code, not after the variable that holds them


class DictKeyMasker:
    """Each key becomes a numbered placeholder, the same in every path, so that different layers stay different.

    A layer name does not record which of its components are keys, so every component that can be one is replaced.
    """

    def __init__(self, trace: Trace) -> None:
        self._placeholders: dict[str, str] = {}
        self._class_names = {layer.name.replace(_REPLACED_SUFFIX, ""): layer.class_name for layer in trace.layers}
        self._has_variable_names = any(device.source != "imported" for device in trace.devices)
        self._dict_names = {
            name.rpartition(".")[2] for name, class_name in self._class_names.items() if class_name.endswith("Dict")
        }
        self._scope_paths = _list_prefixes(
            name for name, class_name in self._class_names.items() if class_name in _SCOPE_CLASS_NAMES
        )
        self._child_counts = Counter(path.rpartition(".")[0] for path in _list_prefixes(self._class_names))
        texts = [line.text for line in trace.lines]
        self._source_keys = {"".join(groups) for text in texts for groups in _KEY_IN_SOURCE.findall(text)}
        self._source_attributes = {pair for text in texts for pair in re.findall(r"\b(?=(\w+\.\w+))", text)}
        self._layer_keys = {
            path.rpartition(".")[2] for path in _list_prefixes(self._class_names) if self._ends_with_key(path)
        }

    def mask_layer_name(self, name: str) -> str:
        components, path = [], ""
        for component in name.split("."):
            base_name = component.removesuffix(_REPLACED_SUFFIX)
            path = f"{path}.{base_name}" if path else base_name
            is_key = self._ends_with_key(path)
            components.append(self._get_placeholder(base_name) + component[len(base_name) :] if is_key else component)
        return ".".join(components)

    def mask_variable_path(self, path: str) -> str:
        """An integer subscript can be a key too. A ModuleDict's keys appear as attributes."""
        parent = ""

        def mask_component(match: re.Match[str]) -> str:
            nonlocal parent
            name, is_dict_item, parent = match["name"], parent in self._dict_names, match["name"] or "[]"
            if name is None:
                return f"[{self._get_placeholder(match['body'] or match['key'])}]"
            is_attribute = path.endswith(".", 0, match.start())
            is_key = is_dict_item or (name in self._layer_keys and not name.isdecimal())
            return self._get_placeholder(name) if is_attribute and is_key else name

        return _PATH_COMPONENT.sub(mask_component, path)

    def mask_op_name(self, name: str) -> str:
        """TensorFlow names an op after the layers that contain it."""
        return "/".join(self._get_placeholder(part) if part in self._layer_keys else part for part in name.split("/"))

    def _ends_with_key(self, path: str) -> bool:
        parent, _, name = path.rpartition(".")
        if not parent or self._class_names.get(path) in _SCOPE_CLASS_NAMES:
            return False
        if name.isdecimal():
            is_index = int(name[:18]) <= self._child_counts[parent]
            return not is_index and self._is_container(parent)
        if self._is_container(parent):
            is_attribute = f"{parent.rpartition('.')[2]}.{name}" in self._source_attributes or name == "model"
            return name in self._source_keys or parent in self._class_names or not is_attribute
        return name in self._source_keys

    def _is_container(self, path: str) -> bool:
        """Whether `path` is a ModuleDict, or is not a layer: a dict, a list or a plain object."""
        if path in self._class_names:
            return self._class_names[path].endswith("Dict")
        return self._has_variable_names and path not in self._scope_paths

    def _get_placeholder(self, key: str) -> str:
        return self._placeholders.setdefault(key, f"<key {len(self._placeholders) + 1}>")


def _list_prefixes(names: Iterable[str]) -> set[str]:
    """For `a.b.c`, these are `a`, `a.b` and `a.b.c`."""
    return {prefix for name in names for prefix in accumulate(name.split("."), "{}.{}".format)}
