"""Traverses module trees, treating a wrapper (DDP, FSDP, torch.compile) and the module inside it as one layer."""

from collections.abc import Iterator

from torch import Tensor
from torch.nn import DataParallel, Module
from torch.nn.parallel import DistributedDataParallel

from gpumem_magic.backends.pytorch import private
from gpumem_magic.backends.pytorch.tracking.keras_adapter import get_children, get_own_parameters
from gpumem_magic.capture.layer_naming import walk_layer_tree


def unwrap_module(module: Module) -> Module:
    for key, child in private.get_child_dict(module).items() if private.is_module_initialized(module) else ():
        if _is_wrapped_child(key, module) and child is not None:
            return unwrap_module(child)
    return module


def has_flat_buffers(module: Module) -> bool:
    """Whether `module` stores gradients in DDP buckets, or weights in an FSDP shard."""
    return issubclass(type(module), DistributedDataParallel) or private.is_fsdp_wrapper(module)


def list_children(path: str, module: Module) -> list[tuple[str, Module]] | None:
    """The `ChildLister` for modules. It skips one whose `__init__` has not run."""
    if not private.is_module_initialized(module):
        return None
    return [
        (path if _is_wrapped_child(key, module) else f"{path}.{key}", child)
        for key, child in get_children(module)
        if child is not None
    ]


def iter_modules(root: Module, visited_ids: set[int] | None = None) -> Iterator[Module]:
    """Yield `root` and its descendants, except for the subtrees in `visited_ids`, which is updated."""
    tree = walk_layer_tree("", root, list_children, set() if visited_ids is None else visited_ids)
    return (module for _, module in tree)


def list_parameters(root: Module) -> list[Tensor | None]:
    """Unlike `root.parameters()`, this runs no method that a subclass may override."""
    return [parameter for module in iter_modules(root) for parameter in get_own_parameters(module)]


def find_shortest_paths(root: Module, target: Module) -> list[str]:
    """Return the paths from `root` to `target`, each with a leading dot, in order of registration."""
    level, visited_ids = [("", root)], set()
    while level:
        visited_ids |= {id(module) for _, module in level}
        level = [
            (child_path, child)
            for path, module in level
            for child_path, child in list_children(path, module) or ()
            if id(child) not in visited_ids
        ]
        if paths := [path for path, module in level if module is target]:
            return paths
        level = list({id(module): (path, module) for path, module in reversed(level)}.values())[::-1]
    return []


def _is_wrapped_child(key: str, parent: Module) -> bool:
    is_data_parallel = key == "module" and issubclass(type(parent), DataParallel | DistributedDataParallel)
    return is_data_parallel or key in private.WRAPPED_CHILD_KEYS
