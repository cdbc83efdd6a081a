"""Reversible monkey patches and import hooks."""

import os
import sys
from collections.abc import Callable
from typing import Any

import wrapt

type Undo = Callable[[], None]

_INHERITED = object()
_import_callbacks: dict[str, list[Callable[[], None]]] = {}  # by module name


def patch_attribute(owner: Any, name: str, replacement: Any) -> Undo:
    original = vars(owner).get(name, _INHERITED)
    setattr(owner, name, replacement)

    def restore_attribute() -> None:
        if vars(owner).get(name) is not replacement:
            return  # other code has patched it again and will restore `replacement`, which must stay harmless
        if original is _INHERITED:
            delattr(owner, name)
        else:
            setattr(owner, name, original)

    return restore_attribute


def patch_environment_variable(name: str, value: str) -> Undo:
    original = os.environ.get(name)
    os.environ[name] = value

    def restore_variable() -> None:
        if os.environ.get(name) != value:
            return
        if original is None:
            del os.environ[name]
        else:
            os.environ[name] = original

    return restore_variable


def call_when_imported(module_name: str, callback: Callable[[], None]) -> Undo:
    """Call `callback` now if `module_name` is imported, or else right after the user's code imports it."""
    if sys.modules.get(module_name):
        callback()
        return lambda: None
    # wrapt cannot unregister a hook, so each module gets one hook, which runs the remaining callbacks.
    if module_name not in _import_callbacks:
        _import_callbacks[module_name] = []
        wrapt.register_post_import_hook(lambda _module: _run_import_callbacks(module_name), module_name)
    callbacks = _import_callbacks[module_name]
    callbacks.append(callback)
    return lambda: callbacks.remove(callback) if callback in callbacks else None


def _run_import_callbacks(module_name: str) -> None:
    for callback in _import_callbacks.pop(module_name):
        callback()
