"""Keeps each thread's tag set to the layer that it is running. This is the hot path of every module call.

A backward pass has no Python frames. But autograd runs its nodes newest first, so a hook on the last node that a layer
created marks the start of that layer's backward pass.
"""

import sys
import threading
from collections import OrderedDict
from typing import Any

from torch import Tensor

from gpumem_magic.backends.pytorch.private import (
    create_hook_carrier,
    disable_subclass_torch_function,
    exclude_from_compile,
    get_carrier_hooks,
    get_next_sequence_number,
    register_node_hooks,
)
from gpumem_magic.backends.pytorch.tracking.annotation_log import AnnotationLog
from gpumem_magic.backends.pytorch.tracking.tensor_scanner import iter_tensors
from gpumem_magic.capture.signals import is_from_signal_handler
from gpumem_magic.trace.model import NO_LAYER

# PyTorch frees a chain of nodes that have Python wrappers recursively, which overflows an 8 MiB stack at about 60,000
# nodes. So this limits the hooks whose backward pass has not run yet.
MAX_PENDING_HOOKS = 4_000 if sys.platform == "win32" else 15_000

_live_hook_dicts: list[dict[str, Any]] = []  # includes those of earlier recordings while their graphs are alive


class _ThreadState(threading.local):
    layer = NO_LAYER
    first_unhooked_node = 0  # a sequence number
    is_in_forward = False
    pass_first_node: int | None = None  # a sequence number, if the outermost call is a forward pass


class LayerTagger:
    def __init__(self, annotations: AnnotationLog) -> None:
        self.thread = _ThreadState()
        self._annotations = annotations
        self._carrier_by_layer: dict[int, Tensor] = {}
        self._hook_budget = MAX_PENDING_HOOKS - _count_live_hooks()

    @exclude_from_compile(recursive=True)
    def switch_layer(self, layer: int, outputs: Any = None) -> int:
        """Return the previous layer, and attribute the new autograd nodes of `outputs` to it."""
        thread = self.thread
        previous_layer = thread.layer
        if (
            outputs is not None
            and (next_node := get_next_sequence_number()) != (first_node := thread.first_unhooked_node)
            and self._hook_budget > 0
        ):
            thread.first_unhooked_node = next_node
            try:
                if (carrier := self._carrier_by_layer.get(previous_layer)) is None:
                    carrier = self._create_carrier(previous_layer)
                if type(outputs) is Tensor:
                    hook_count = register_node_hooks(outputs, first_node, carrier)
                    self._hook_budget -= hook_count
                else:
                    with disable_subclass_torch_function():
                        for tensor in iter_tensors(outputs):
                            hook_count = register_node_hooks(tensor, first_node, carrier)
                            self._hook_budget -= hook_count
            except Exception as error:  # autograd rejects `grad_fn` of some modified views
                if is_from_signal_handler(error):
                    raise
        thread.layer = layer
        self._annotations.tag_layer(layer)
        return previous_layer

    def refresh_tag(self) -> None:
        self.switch_layer(self.thread.layer)

    @property
    def has_hook_budget(self) -> bool:
        return self._hook_budget > 0

    def recount_hooks(self) -> None:
        """Reclaim the budget of hooks that will never run because their graphs were freed."""
        if self._hook_budget < MAX_PENDING_HOOKS // 2:
            self._hook_budget = max(self._hook_budget, MAX_PENDING_HOOKS - _count_live_hooks())

    def close(self) -> None:
        """Remove the hooks from every graph that is still alive."""
        while self._carrier_by_layer:
            get_carrier_hooks(self._carrier_by_layer.popitem()[1]).clear()

    def _create_carrier(self, layer: int) -> Tensor:
        thread, tag_layer = self.thread, self._annotations.tag_layer

        @exclude_from_compile(recursive=True)
        def enter_node(_gradient: Any) -> None:
            if self._hook_budget < MAX_PENDING_HOOKS:
                self._hook_budget += 1
            thread.layer = layer
            tag_layer(layer)

        hooks = OrderedDict(gpumem=enter_node)
        _live_hook_dicts.append(hooks)
        carrier = self._carrier_by_layer[layer] = create_hook_carrier(hooks)
        return carrier


def _count_live_hooks() -> int:
    """Each hooked node holds one reference to its hook dict."""
    _live_hook_dicts.append(OrderedDict())  # no node refers to it, so its reference count is the baseline
    counts = list(map(sys.getrefcount, _live_hook_dicts))
    _live_hook_dicts[:] = [hooks for hooks, count in zip(_live_hook_dicts, counts, strict=True) if count > counts[-1]]
    return sum(counts) - len(counts) * counts[-1]
