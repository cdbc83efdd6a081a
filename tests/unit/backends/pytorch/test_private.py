"""Private PyTorch APIs are used only in `backends/pytorch/private.py`."""

import ast
from pathlib import Path

import pytest

import gpumem_magic

PACKAGE_DIRECTORY = Path(gpumem_magic.__file__).parent
PRIVATE_MODULE = PACKAGE_DIRECTORY / "backends" / "pytorch" / "private.py"


def is_private_torch_name(dotted_name):
    root, *parts = dotted_name.split(".")
    return root == "torch" and any(part.startswith("_") and not part.endswith("__") for part in parts)


def find_private_names(source):
    """Return the private torch names that `source` imports, or reaches through attributes of an imported name."""
    nodes, imported_names, full_name_by_alias = list(ast.walk(ast.parse(source))), set(), {}
    for node in nodes:
        if isinstance(node, ast.Import | ast.ImportFrom):
            for alias in node.names:
                full_name = f"{node.module}.{alias.name}" if isinstance(node, ast.ImportFrom) else alias.name
                imported_names.add(full_name)
                full_name_by_alias[alias.asname or alias.name] = full_name
    chains = (ast.unparse(node).partition(".") for node in nodes if isinstance(node, ast.Attribute))
    attribute_names = {f"{full_name_by_alias.get(root, root)}.{rest}" for root, _, rest in chains}
    return set(filter(is_private_torch_name, imported_names | attribute_names))


@pytest.mark.parametrize(
    ("source", "expected"),
    [
        ("import torch._dynamo", {"torch._dynamo"}),
        ("from torch.utils._pytree import tree_map", {"torch.utils._pytree.tree_map"}),
        ("from torch import _C", {"torch._C"}),
        ("import torch; torch.cuda.memory._snapshot()", {"torch.cuda.memory._snapshot"}),
        ("import torch as t; t._C", {"torch._C"}),
        ("from torch.nn import Module; Module._call_impl", {"torch.nn.Module._call_impl"}),
        ("import torch; torch.__version__; self._torch", set()),
    ],
)
def test_scan_finds_private_names(source, expected):
    assert find_private_names(source) == expected


def test_private_apis_are_in_one_module():
    names_by_path = {path: find_private_names(path.read_text("utf-8")) for path in PACKAGE_DIRECTORY.rglob("*.py")}
    assert names_by_path.pop(PRIVATE_MODULE)
    assert {path: names for path, names in names_by_path.items() if names} == {}
