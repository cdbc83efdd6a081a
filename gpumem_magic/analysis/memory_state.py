"""The memory state of a device at one event."""

from dataclasses import dataclass

import numpy as np

from gpumem_magic.analysis.fragmentation import compute_free_block_stats
from gpumem_magic.analysis.timeline import get_step_numbers
from gpumem_magic.trace.model import (
    NO_LAYER,
    AddressRanges,
    Allocations,
    Category,
    Device,
    NonAllocatorSample,
    OomEvent,
    Phase,
    Trace,
)
from gpumem_magic.trace.table import Column

_PHASE_LABELS = {Phase.FORWARD: "forward pass", Phase.BACKWARD: "backward pass", Phase.OPTIMIZER: "optimizer step"}


@dataclass(frozen=True, eq=False)
class MemoryState:
    """allocated + cached = reserved; reserved + CUDA context + other processes + free = total. None means unknown."""

    event: int
    step: int | None
    phase: Phase
    layer: int  # the layer that requested memory at `event`
    oom_event: OomEvent | None
    allocations: Allocations
    allocated_bytes: int
    reserved_bytes: int
    largest_free_block_bytes: int
    cuda_context_bytes: int | None
    other_processes_bytes: int | None
    non_allocator_bytes: int | None  # the CUDA context plus other processes
    free_bytes: int | None

    @classmethod
    def from_event(cls, device: Device, event: int) -> "MemoryState":
        events = np.array([event])
        allocations = select_live(device.allocations, event)
        reserved_bytes = int(select_live(device.segments, event).size_bytes.sum())
        oom_event = next((oom for oom in device.oom_events if oom.event == event), None)
        sample = _estimate_non_allocator_memory(device, event, reserved_bytes, oom_event)
        free_bytes = None
        if device.total_bytes is not None and sample.non_allocator_bytes is not None:
            free_bytes = max(0, device.total_bytes - reserved_bytes - sample.non_allocator_bytes)
        phase_row = np.searchsorted(device.phases.start_event, event, side="right") - 1
        return cls(
            event=event,
            step=int(get_step_numbers(device, events)[0]) or None,
            phase=Phase(device.phases.phase[phase_row]) if phase_row >= 0 else Phase.OTHER,
            layer=oom_event.layer if oom_event else _find_allocating_layer(allocations, event),
            oom_event=oom_event,
            allocations=allocations,
            allocated_bytes=int(allocations.size_bytes.sum()),
            reserved_bytes=reserved_bytes,
            largest_free_block_bytes=int(compute_free_block_stats(device, events).largest_bytes[0]),
            cuda_context_bytes=sample.cuda_context_bytes,
            other_processes_bytes=sample.other_processes_bytes,
            non_allocator_bytes=sample.non_allocator_bytes,
            free_bytes=free_bytes,
        )

    @property
    def cached_bytes(self) -> int:
        return self.reserved_bytes - self.allocated_bytes

    def sum_by_group(self, group: Column, group_count: int) -> Column:
        """`group` has one value for each row of `allocations`."""
        return np.bincount(group, self.allocations.size_bytes, group_count).astype(np.int64)

    def sum_by_category(self) -> dict[Category, int]:
        return dict(zip(Category, self.sum_by_group(self.allocations.category, len(Category)).tolist(), strict=True))

    def split_limit_remainder(self, limit_bytes: int, cuda_context_bytes: int) -> tuple[int, int]:
        """Return how much of the unused part of `limit_bytes` is free, and how much other processes occupy."""
        unused_bytes = max(0, limit_bytes - cuda_context_bytes - self.reserved_bytes)
        free_bytes = unused_bytes if self.free_bytes is None else min(self.free_bytes, unused_bytes)
        return free_bytes, unused_bytes - free_bytes


def select_live[R: AddressRanges](ranges: R, event: int) -> R:
    return ranges.take((ranges.alloc_event <= event) & (event < ranges.free_event))


def format_stack_location(trace: Trace, stack: int) -> str:
    return trace.lines[trace.stacks[stack][0]].location if trace.stacks[stack] else ""


def format_run_position(trace: Trace, device: Device, state: MemoryState) -> str:
    """Return a suffix such as " in the forward pass of net.head, step 3"."""
    position = f" in the {_PHASE_LABELS[state.phase]}" if state.phase in _PHASE_LABELS else ""
    if state.layer and state.phase in (Phase.FORWARD, Phase.BACKWARD):
        position += f" of {trace.layers[state.layer].name}"
    if state.step:
        return f"{position}{',' if position else ' in'} step {state.step}"
    if completed_step_count := int((device.steps.end_event <= state.event).sum()):
        return f"{position}{',' if position else ''} after step {completed_step_count}"
    return position


def get_innermost_lines(trace: Trace) -> Column:
    """Return the innermost user line of each stack, or `len(trace.lines)` for an empty stack."""
    return np.array([stack[0] if stack else len(trace.lines) for stack in trace.stacks], dtype=np.int64)


def _find_allocating_layer(live: Allocations, event: int) -> int:
    """A workspace has no layer, so use that of the preceding block, which is its operator's result."""
    newest = live.take(live.alloc_event == event)
    if event and len(newest) and newest.category[0] == Category.WORKSPACE:
        newest = live.take((live.category != Category.WORKSPACE) & (live.alloc_event > 0)).take(slice(-1, None))
    return int(newest.layer[0]) if event and len(newest) else NO_LAYER


def _estimate_non_allocator_memory(
    device: Device, event: int, reserved_bytes: int, oom_event: OomEvent | None
) -> NonAllocatorSample:
    """Use the next sample, because a CUDA context only grows. `oom_event` has the driver's exact free memory."""
    unknown = NonAllocatorSample(event, None, None, None)
    if device.total_bytes is None:
        return unknown
    samples = device.non_allocator_samples or [unknown]
    sample = next((sample for sample in samples if sample.event >= event), samples[-1])
    unreserved_bytes = device.total_bytes - reserved_bytes
    if oom_event and oom_event.free_bytes is not None:
        non_allocator_bytes = max(0, unreserved_bytes - oom_event.free_bytes)
    elif sample.non_allocator_bytes is not None:
        # Other processes may have grown between `event` and the sample.
        non_allocator_bytes = min(sample.non_allocator_bytes, max(0, unreserved_bytes))
    else:
        return unknown
    if sample.cuda_context_bytes is None:
        return NonAllocatorSample(event, None, None, non_allocator_bytes)
    context_bytes = min(sample.cuda_context_bytes, non_allocator_bytes)
    return NonAllocatorSample(event, context_bytes, non_allocator_bytes - context_bytes, non_allocator_bytes)
