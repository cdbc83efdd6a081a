"""The interface through which planning simulates a recorded step."""

from dataclasses import dataclass, field, fields, replace
from typing import Protocol

from gpumem_magic.trace.changes import Changes
from gpumem_magic.trace.model import Device, DeviceInfo, Trace


class BudgetExceeded(BaseException):
    """Ends a simulation early. It is no Exception, so that an `except Exception` in the user's model lets it pass."""


@dataclass(frozen=True, kw_only=True)
class StepDescription:
    """The recorded step, and the changes that apply to it. None means that the step has no such dimension."""

    is_training: bool
    weight_bytes: int
    has_step: bool = True  # False if the run ended while the weights were loaded
    batch_size: int | None = None
    gradient_accumulation_steps: int = 1
    sequence_length: int | None = None
    image_size: int | None = None
    has_batch_norm: bool = False  # then a smaller batch changes the numerics, even with accumulation
    checkpoint_layers: list[str] = field(default_factory=list)  # a plan checkpoints a prefix of this list
    options: list[Changes] = field(default_factory=list)  # each sets one other field, and is not in effect yet
    supports_chunked_prefill: bool = False


@dataclass(frozen=True, kw_only=True)
class Simulation:
    trace: Trace  # one device, whose source is "simulated", laid out in unlimited memory
    assumptions: list[str]  # complete sentences
    recomputed_fraction: float = 0.0  # the FLOPs of recomputation, relative to the other FLOPs
    margin_bytes: int = 0  # for what a real GPU may allocate in addition, such as cuDNN's workspaces


class StepSimulator(Protocol):
    """Simulates one device of a finished recording. Each method may raise SimulationError, which names the cause.

    It keeps no tensor or module of the user's alive, allocates no GPU memory and changes no state of the user's.
    """

    @property
    def device_name(self) -> str: ...

    def describe_step(self) -> StepDescription: ...

    def simulate(
        self, changes: Changes, budget_bytes: int | None = None, *, as_code: bool = False, is_probe: bool = False
    ) -> Simulation:
        """May raise BudgetExceeded as soon as more than `budget_bytes` is allocated.

        With `as_code`, it simulates the edits of `format_code`, and raises SimulationError if there are none.
        `is_probe` allows a quicker simulation, whose peak is about that of whole steps but whose layout is not.
        `changes.allocator_settings` is ignored, because a replay of the trace applies it.
        """

    def format_code(self, changes: Changes) -> str:
        """Return the edits that apply `changes` to the user's code, as `format_edits` of code_edits.py writes them."""


def create_simulated_info(recorded: Device) -> DeviceInfo:
    """A simulated device is the recorded GPU, with one sample of the memory outside the allocator."""
    info = DeviceInfo(**{field.name: getattr(recorded, field.name) for field in fields(DeviceInfo)})
    return replace(
        info,
        source="simulated",
        allocator=replace(recorded.allocator, has_private_pools=False),
        replay_obstacle="",
        non_allocator_samples=[replace(sample, event=0) for sample in recorded.non_allocator_samples[-1:]],
        counter_peak_allocated_bytes=None,
        counter_peak_reserved_bytes=None,
    )
