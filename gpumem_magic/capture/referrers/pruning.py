"""Removes the GPU tensors from a cached output, and keeps the rest of its value."""

from typing import Any

from gpumem_magic.capture.referrers.roots import DROPPED
from gpumem_magic.capture.referrers.search import SearchResult
from gpumem_magic.sizes import MIB

_MIN_RELEASED_BYTES = MIB  # a cached output that retains less is not changed
_MAX_DEPTH = 20


def prune_outputs(outputs: dict[str, Any], result: SearchResult) -> dict[int, Any]:
    """Map the id of each output that changes to DROPPED, or to a copy without the tensors that only IPython holds."""
    return {
        id(value): _prune_value(value, result, 0)
        for name, value in outputs.items()
        if result.ipython_bytes_by_root.get(name, 0) >= _MIN_RELEASED_BYTES
    }


def _prune_value(value: Any, result: SearchResult, depth: int) -> Any:
    """Dropped items of a plain dict, list or tuple become None. A nested scalar, such as a loss, is detached."""
    if id(value) not in result.ipython_referrer_ids:
        return value
    if id(value) in result.scalar_ids and depth:
        return value.detach() if hasattr(value, "detach") else value
    if type(value) not in (dict, list, tuple) or depth == _MAX_DEPTH:
        return DROPPED
    items = [_prune_value(item, result, depth + 1) for item in (value.values() if type(value) is dict else value)]
    if all(item is DROPPED or item is None for item in items):
        return DROPPED
    items = [None if item is DROPPED else item for item in items]
    return dict(zip(value, items, strict=True)) if type(value) is dict else type(value)(items)
