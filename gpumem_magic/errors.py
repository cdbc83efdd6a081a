"""The public exceptions. Each message is one line and names the cause."""


class GpumemError(Exception):
    """Base class of every exception that gpumem-magic raises on purpose."""


class SizeError(GpumemError, ValueError):
    """A value that cannot be parsed as a size."""


class LimitError(GpumemError, ValueError):
    """A memory limit that cannot be applied to the GPU."""


class FileError(GpumemError, ValueError):
    """A recording that cannot be read or written."""


class BudgetError(GpumemError):
    """A recording that exceeded its memory budget."""

    def _render_traceback_(self) -> list[str]:
        """IPython shows this instead of the traceback, which has only this package's frames."""
        return [f"BudgetError: {self}"]


class SimulationError(GpumemError):
    """A step or a change that cannot be simulated."""
