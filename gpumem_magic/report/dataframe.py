"""Exports a trace to a pandas DataFrame with one row for each allocation."""

from typing import Any

import numpy as np

from gpumem_magic.analysis.detailed_steps import overlaps_counters_only
from gpumem_magic.analysis.memory_state import get_innermost_lines
from gpumem_magic.analysis.timeline import get_step_numbers
from gpumem_magic.trace.model import NEVER_FREED, Category, Device, Phase, Trace


def to_dataframe(trace: Trace) -> Any:
    import pandas

    frames = [pandas.DataFrame(_build_columns(trace, device)) for device in trace.devices]
    if not frames:
        return pandas.DataFrame()
    table = pandas.concat(frames, ignore_index=True)
    for column, missing_value in (("freed", NEVER_FREED), ("step", 0), ("line", 0)):
        table[column] = table[column].astype("Int64").mask(table[column] == missing_value)
    return table


def _build_columns(trace: Trace, device: Device) -> dict[str, Any]:
    allocations = device.allocations
    line_indexes = get_innermost_lines(trace)[allocations.stack]
    is_step_unknown = overlaps_counters_only(device, allocations.alloc_event, allocations.alloc_event)
    return {
        "device": device.name,
        "layer": np.array([layer.name for layer in trace.layers], dtype=object)[allocations.layer],
        "category": np.array([category.name.lower() for category in Category], dtype=object)[allocations.category],
        "phase": np.array([phase.name.lower() for phase in Phase], dtype=object)[allocations.phase],
        "step": np.where(is_step_unknown, 0, get_step_numbers(device, allocations.alloc_event)),
        "size_bytes": allocations.size_bytes,
        "requested_bytes": allocations.requested_bytes,
        "born": allocations.alloc_event,
        "freed": allocations.free_event,
        "file": np.array([*(line.file for line in trace.lines), ""], dtype=object)[line_indexes],
        "line": np.array([*(line.line_number for line in trace.lines), 0])[line_indexes],
        "address": allocations.address,
        "stream": allocations.stream,
    }
