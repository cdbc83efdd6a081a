"""Statements that qualify a report's numbers: estimates, missing data and errors."""

from gpumem_magic.analysis.detailed_steps import format_detailed_steps
from gpumem_magic.analysis.memory_state import format_stack_location
from gpumem_magic.sizes import format_bytes
from gpumem_magic.trace.model import Device, Trace

NO_MEMORY_USED = "No GPU memory was used."

_SIMULATION_REMARK = "Simulation: no kernel ran, so these sizes are not measured, and there are no timings."


def collect_remarks(trace: Trace) -> list[str]:
    by_margin = sorted(trace.devices, key=lambda device: device.margin_above_bytes)
    widest_by_framework = {device.framework: device for device in by_margin if device.source == "estimated"}
    remarks = [_describe_estimate(device) for device in widest_by_framework.values()]
    if any(device.source == "simulated" for device in trace.devices):
        remarks.append(_SIMULATION_REMARK)
    if trace.rank:
        remarks.append(f"This is rank {trace.rank.index} of {trace.rank.world_size:,}. The other ranks are not shown.")
    if not trace.devices and not trace.warnings:
        remarks.append(
            NO_MEMORY_USED
            if trace.frameworks
            else "Nothing was recorded: the code did not import PyTorch or TensorFlow."
        )
    oom_events = [oom_event for device in trace.devices for oom_event in device.oom_events]
    if trace.error and not any(oom_event.is_fatal for oom_event in oom_events):
        was_interrupted = trace.error in ("KeyboardInterrupt", "CancelledError")
        remarks.append("The run was interrupted." if was_interrupted else f"The run ended with {trace.error}.")
    if caught := [oom_event for oom_event in oom_events if not oom_event.is_fatal]:
        location = format_stack_location(trace, caught[-1].stack)
        remarks.append(
            f"{len(caught):,} {'request' if len(caught) == 1 else 'requests'} ran out of memory, and the code "
            f"continued (the last: {format_bytes(caught[-1].requested_bytes)}{f', at {location}' if location else ''})."
        )
    if steps := next(filter(None, map(format_detailed_steps, trace.devices)), None):
        remarks.append(
            f"In this long run, {steps} are detailed, and the others have only counters. --full details every step."
        )
    return remarks + trace.warnings


def _describe_estimate(device: Device) -> str:
    text = "Estimate: no GPU was found, so the GPU's allocator was simulated from the CPU tensors."
    if device.margin_above_bytes:
        below, above = format_bytes(device.margin_below_bytes), format_bytes(device.margin_above_bytes)
        text += f" The peak on a real GPU can be {below} lower or {above} higher."
    return text
