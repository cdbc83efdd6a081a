"""The GPU memory profiler that lives in the notebook. Start with `%load_ext gpumem_magic`."""

from typing import TYPE_CHECKING

from gpumem_magic.api import diff, explain, last, limit, load, mark, record
from gpumem_magic.errors import BudgetError, FileError, GpumemError, LimitError, SimulationError, SizeError
from gpumem_magic.recording import Recording

if TYPE_CHECKING:
    from IPython.core.interactiveshell import InteractiveShell

__all__ = [
    "BudgetError",
    "FileError",
    "GpumemError",
    "LimitError",
    "Recording",
    "SimulationError",
    "SizeError",
    "diff",
    "explain",
    "last",
    "limit",
    "load",
    "mark",
    "record",
]


def load_ipython_extension(shell: "InteractiveShell") -> None:
    from gpumem_magic.notebook import magics

    magics.register(shell)


def unload_ipython_extension(shell: "InteractiveShell") -> None:
    from gpumem_magic.notebook import magics

    magics.unregister(shell)
