"""The interface that each framework implements, and the state that its recorder receives."""

from collections.abc import Callable, Mapping
from contextlib import ExitStack
from dataclasses import dataclass, field
from typing import Any, Protocol

from gpumem_magic.builder.layer_table import LayerTable
from gpumem_magic.builder.sources import SourceTable
from gpumem_magic.capture.capture_warnings import CaptureWarnings
from gpumem_magic.capture.inspector import TensorInspector
from gpumem_magic.capture.limiter import MemoryLimiter
from gpumem_magic.capture.line_tracer import LineTracer
from gpumem_magic.capture.memory_sample import MemorySample
from gpumem_magic.capture.simulator import StepSimulator
from gpumem_magic.trace.model import Device, Trace


@dataclass(frozen=True)
class CaptureContext:
    """State that the recorders of all frameworks share."""

    namespace: Mapping[str, Any]  # the user's variables, after which models are named
    sources: SourceTable
    layers: LayerTable = field(default_factory=LayerTable)
    line_tracer: LineTracer = field(default_factory=LineTracer)
    warnings: CaptureWarnings = field(default_factory=CaptureWarnings)
    exit_stack: ExitStack = field(default_factory=ExitStack)
    records_all_events: bool = False  # if False, parts of a long run are counters-only
    takes_step_snapshots: bool = True  # which a simulator needs
    # Each recorder calls these between passes, where `build_devices` is safe.
    between_pass_callbacks: list[Callable[[], None]] = field(default_factory=list)


class Recorder(Protocol):
    @property
    def optimizer_step_count(self) -> int: ...

    def get_environment(self) -> dict[str, str]: ...

    def sample_memory(self) -> list[MemorySample]:
        """Safe to call from another thread."""

    def add_mark(self, label: str) -> None: ...

    def get_last_events(self) -> dict[str, int]:
        """Return the index of the latest event, by device name."""

    def build_devices(self, error: BaseException | None) -> list[Device]:
        """Build the devices from all events so far. Recording continues."""

    def create_simulator(self, trace: Trace, error: BaseException | None) -> StepSimulator | None:
        """Return a simulator of the step that failed, or else of that with the peak. It must be cheap to create."""


class Backend(Protocol):
    """A framework. No method may initialize a GPU that the user's code has not used."""

    name: str  # as in `Device.framework`

    def start_recorder(self, context: CaptureContext) -> Recorder | None:
        """Return None, after adding the reason to `context.warnings`, if the framework cannot be recorded."""

    def create_limiter(self) -> MemoryLimiter | None:
        """Return None if the framework has no GPU. Raise LimitError if its version cannot be limited."""

    def create_inspector(self, *, on_host: bool) -> TensorInspector | None:
        """Return None if there is nothing to inspect. With `on_host`, it finds CPU tensors instead of GPU tensors."""
