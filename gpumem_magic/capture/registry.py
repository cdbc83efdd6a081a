"""The table of backends. A backend is imported only after the user's code has imported its framework."""

import sys
from importlib import import_module
from typing import NamedTuple

from gpumem_magic.capture.backend import Backend
from gpumem_magic.capture.inspector import TensorInspector


class BackendEntry(NamedTuple):
    """What must be known about a backend without importing it."""

    module_name: str  # defines `BACKEND`
    native_library: bytes  # mapped by every process that has imported the framework
    pending_limit_warning: str = ""  # shown while a persistent limit waits for the framework's GPU runtime


# By the framework's module name. A framework that preallocates a pool comes last.
BACKENDS = {
    "torch": BackendEntry("gpumem_magic.backends.pytorch.backend", b"libtorch_python"),
    "tensorflow": BackendEntry(
        "gpumem_magic.backends.tensorflow.backend",
        b"libtensorflow_framework",
        "TensorFlow fixes its pool at its first op: if this limit is set then, only a restart can raise or remove it. "
        "A limit set after that op, or for one cell with --limit, can be removed.",
    ),
}


def get_backend(framework_module: str) -> Backend | None:
    """Return None until the user's code has imported `framework_module`."""
    return load_backend(framework_module) if sys.modules.get(framework_module) else None


def load_backend(framework_module: str) -> Backend:
    """Import the backend, and therefore `framework_module`."""
    backend: Backend = import_module(BACKENDS[framework_module].module_name).BACKEND
    return backend


def create_inspectors(*, on_host: bool = False) -> list[TensorInspector]:
    """Create one for each imported framework that may have GPU memory or, with `on_host`, host memory."""
    backends = filter(None, map(get_backend, BACKENDS))
    return [inspector for backend in backends if (inspector := backend.create_inspector(on_host=on_host))]
