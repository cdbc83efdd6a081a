import sys

import pytest

from gpumem_magic.capture.layer_naming import get_list_path, normalize_root_path, walk_layer_tree


def list_children(path, node):
    return [(f"{path}.{name}", child) for name, child in node.items()]


def test_shared_layer_is_yielded_at_its_first_path():
    shared, revisited_paths = {}, []
    root = {"encoder": {"activation": shared}, "activation": shared, "head": {}}
    layers = walk_layer_tree("net", root, list_children, set(), lambda path, _: revisited_paths.append(path))
    assert [path for path, _ in layers] == ["net", "net.encoder", "net.encoder.activation", "net.head"]
    assert revisited_paths == ["net.activation"]


def test_tree_can_be_deeper_than_recursion_limit():
    root = {}
    for _ in range(sys.getrecursionlimit()):
        root = {"inner": root}
    assert sum(1 for _ in walk_layer_tree("net", root, list_children, set())) == sys.getrecursionlimit() + 1


@pytest.mark.parametrize(("path", "expected"), [("self", "Net"), ("self.encoder", "encoder"), ("model", "model")])
def test_root_path_omits_self(path, expected):
    assert normalize_root_path(path, "Net") == expected


@pytest.mark.parametrize(("path", "expected"), [("blocks.3", "blocks"), ("blocks.norm", ""), ("blocks", "")])
def test_list_path_needs_trailing_index(path, expected):
    assert get_list_path(path) == expected
