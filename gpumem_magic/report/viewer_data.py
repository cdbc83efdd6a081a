"""The viewer's input data. `viewer/types.d.ts` declares its schema."""

import base64
import json
import zlib
from typing import Any

import numpy as np

from gpumem_magic.analysis.device_profile import (
    DeviceProfile,
    get_most_constrained,
    has_many_devices,
    sort_by_memory_pressure,
)
from gpumem_magic.analysis.downsampling import MAX_OOM_EVENT_COUNT, downsample_device
from gpumem_magic.analysis.findings import Finding
from gpumem_magic.analysis.formatting import CATEGORY_LABELS
from gpumem_magic.analysis.fragmentation import compute_free_block_stats
from gpumem_magic.analysis.intervals import compute_intervals, measure_partial_intervals
from gpumem_magic.analysis.layer_tree import LayerTree
from gpumem_magic.analysis.step_counters import find_peak_event, get_step_counters
from gpumem_magic.analysis.trace_analysis import Analysis
from gpumem_magic.report import axes, many_devices, palette
from gpumem_magic.report.bands import NO_LAYER_LABEL, assign_line_colors, format_line_labels
from gpumem_magic.report.continuation import Continuation
from gpumem_magic.report.device_rows import serialize_device_rows
from gpumem_magic.report.findings import SEVERITY_LABELS, format_saving, format_title
from gpumem_magic.report.gpu_verdicts import GpuVerdicts
from gpumem_magic.report.headline import Headline
from gpumem_magic.report.notes import downsample_marks
from gpumem_magic.report.projection import PlanSection
from gpumem_magic.report.remarks import collect_remarks
from gpumem_magic.report.step_table import encode_steps
from gpumem_magic.trace.downsampling import search_events
from gpumem_magic.trace.model import Category, Phase, Trace
from gpumem_magic.trace.table import Column

VIEW_VERSION = 2  # the JupyterLab renderer rejects versions newer than its own
MAX_ALLOCATION_COUNT = 48_000
MAX_PACKED_BYTES = 380_000

_MIN_ALLOCATION_COUNT = 3_000
_MAX_STEP_BYTES = 150_000  # deflated, for all devices
_MAX_INITIAL_STEP_COUNT = 8


def pack_viewer_data(
    analysis: Analysis,
    max_allocation_count: int = MAX_ALLOCATION_COUNT,
    max_multi_device_bytes: int = many_devices.MAX_CELL_VIEW_BYTES,
) -> str:
    """Return deflated JSON in base64. Data that compresses badly is downsampled until it meets the size limit."""
    device_count = len(analysis.profiles)
    while True:
        document = build_viewer_data(analysis, max_allocation_count, device_count)
        packed = _pack_json(document)
        if has_many_devices(analysis.trace) and device_count > 1:  # omitted devices keep only their overview rows
            if len(packed) <= max_multi_device_bytes:
                return packed
            device_count = max(1, int(0.95 * device_count * max_multi_device_bytes / len(packed)))
            continue
        if len(packed) <= MAX_PACKED_BYTES or max_allocation_count <= _MIN_ALLOCATION_COUNT:
            return packed
        allocation_count = min(max_allocation_count, sum(len(device.allocations) for device in analysis.trace.devices))
        step_bytes = len(_pack_json([device["step_counters"] for device in document["devices"]]))  # never reduced
        fraction = (MAX_PACKED_BYTES - step_bytes) / max(1, len(packed) - step_bytes)
        max_allocation_count = max(_MIN_ALLOCATION_COUNT, int(0.85 * allocation_count * fraction))


def _pack_json(document: object) -> str:
    return base64.b64encode(zlib.compress(json.dumps(document, separators=(",", ":")).encode(), 5)).decode()


def build_viewer_data(
    analysis: Analysis, max_allocation_count: int = MAX_ALLOCATION_COUNT, device_count: int | None = None
) -> dict[str, Any]:
    trace, profiles, findings = analysis
    profiles = sort_by_memory_pressure(profiles)[:device_count] if has_many_devices(trace) else profiles
    most_constrained = get_most_constrained(profiles)
    devices, time_axes = [], []
    for profile in profiles:
        budget = many_devices.get_allocation_budget(profile, profiles, max_allocation_count)
        downsampled = DeviceProfile(trace, downsample_device(profile, analysis.get_referenced_events(profile), budget))
        time_axes.append(axes.TimeAxis(downsampled))
        device = _encode_device(profile, downsampled, time_axes[-1], _MAX_STEP_BYTES // len(profiles))
        verdicts = None
        if not profile.is_replay:
            verdicts = GpuVerdicts.from_profile(profile, is_most_constrained=profile is most_constrained).to_json()
        devices.append(device | {"cards": verdicts})
    return {
        "devices": many_devices.deduplicate_columns(devices),
        "rows": serialize_device_rows(analysis.profiles),
        "findings": [_encode_finding(finding, trace, profiles, time_axes) for finding in findings],
        "plan": plan_section.to_json() if (plan_section := PlanSection.from_profiles(analysis.profiles)) else None,
        "id": trace.id,
        "note_colour": palette.NOTE,
        "first_device": profiles.index(most_constrained),
        "remarks": collect_remarks(trace),
        "categories": [
            {"label": CATEGORY_LABELS[category], "colour": palette.CATEGORIES[category]} for category in Category
        ],
        "phases": [{"label": phase.name.lower(), "colour": palette.PHASES[phase]} for phase in Phase],
        "hole_colours": palette.FREE_BLOCKS,
        "failure_colour": palette.FAILURE,
        "layers": [layer.name or NO_LAYER_LABEL for layer in trace.layers],
        "lines": [{"file": line.file, "number": line.line_number, "text": line.text} for line in trace.lines],
        "line_labels": format_line_labels(profiles[0]),
        "stacks": trace.stacks,
        "cell_lines": trace.cell_lines,
    }


def _encode_finding(
    finding: Finding, trace: Trace, profiles: list[DeviceProfile], time_axes: list[axes.TimeAxis]
) -> dict[str, Any]:
    device_index = next(
        (index for index, profile in enumerate(profiles) if profile.device.name == finding.device), None
    )
    position = None
    if device_index is not None and finding.event is not None:
        position = int(time_axes[device_index].get_position(finding.event))
    return {
        "severity": finding.severity.name.lower(),
        "label": SEVERITY_LABELS[finding.severity],
        "title": format_title(finding, trace),
        "evidence": finding.evidence,
        "fix": finding.fix,
        "saving": format_saving(finding),
        "device": device_index,
        "position": position,
        "tab": finding.tab,
        "layer": finding.layer,
    }


def _encode_device(
    profile: DeviceProfile, downsampled: DeviceProfile, axis: axes.TimeAxis, max_step_bytes: int
) -> dict[str, Any]:
    device, counters, peak_event = downsampled.device, get_step_counters(profile), find_peak_event(profile)
    events, allocations, segments = device.sampled_events.event, device.allocations, device.segments
    timeline, free_blocks = downsampled.timeline, compute_free_block_stats(device, events)
    phase_rows = np.unique(np.searchsorted(device.phases.start_event, events, side="right").clip(1) - 1)
    phases = device.phases.take(phase_rows[: len(device.phases)])
    ceiling, top_bytes = axes.compute_ceiling(profile), axes.compute_axis_max_bytes(profile)
    partial_intervals = measure_partial_intervals(compute_intervals(events, counters), counters, profile.timeline)
    return {
        "name": device.name,
        "headline": Headline.from_profile(profile).to_json(),
        "is_counted": device.source == "counted",
        "is_simulated": device.source == "simulated",
        "continuation": continuation.to_json() if (continuation := Continuation.from_profile(profile)) else None,
        "top_bytes": top_bytes,
        "byte_ticks": axes.compute_byte_ticks(top_bytes),
        "ceiling": ceiling and {"size_bytes": ceiling[0], "label": ceiling[1]},
        "end": axis.end,
        "peak_position": int(axis.get_position(peak_event or profile.peak.event)),
        "is_peak_missing": peak_event is None,
        "focus_position": int(axis.get_position(profile.focus.event)),
        "first_range": axis.get_position(_get_initial_range(profile)).tolist(),
        "failures": [
            {
                "position": int(axis.get_position(oom_event.event)),
                "requested_bytes": oom_event.requested_bytes,
                "fatal": oom_event.is_fatal,
            }
            for oom_event in device.oom_events[-MAX_OOM_EVENT_COUNT:]
        ],
        "marks": [
            {"position": int(axis.get_position(mark.event)), "label": mark.label} for mark in downsample_marks(device)
        ],
        "trees": [_encode_tree(profile.folded_tree), _encode_tree(profile.unfolded_tree)],
        "line_colours": assign_line_colors(profile),
        **encode_steps(counters, device.input_shapes, events, max_step_bytes),
        "partial_intervals": _delta_encode(
            event=partial_intervals.start_event,
            peak_bytes=partial_intervals.peak_bytes,
            reserved_bytes=partial_intervals.max_reserved_bytes,
        ),
        "phases": _delta_encode(start=axis.get_position(phases.start_event), phase=phases.phase),
        "moments": _delta_encode(
            event=events,
            position=axis.get_position(events),
            time_ms=device.sampled_events.time_us // 1000,
            allocated_bytes=timeline.allocated_bytes,
            reserved_bytes=timeline.reserved_bytes,
            free_bytes=free_blocks.free_bytes,
            largest_hole_bytes=free_blocks.largest_bytes,
        ),
        "allocations": _delta_encode(
            born=search_events(events, allocations.alloc_event),
            freed=search_events(events, allocations.free_event),
            released=search_events(events, allocations.reuse_event),
            address=allocations.address,
            size_bytes=allocations.size_bytes,
            layer=allocations.layer,
            category=allocations.category,
            stack=allocations.stack,
        ),
        "segments": _delta_encode(
            born=search_events(events, segments.alloc_event),
            freed=search_events(events, segments.free_event),
            address=segments.address,
            size_bytes=segments.size_bytes,
            stream=np.unique(segments.stream, return_inverse=True)[1],
        ),
    }


def _get_initial_range(profile: DeviceProfile) -> tuple[int, int]:
    """Return the event range of a short run, or of three steps around the peak or OOM of a longer one."""
    steps, events = profile.device.steps, profile.timeline.event
    full_range = (int(events[0]), int(events[-1]) + 1)
    if len(steps) <= _MAX_INITIAL_STEP_COUNT or not profile.focus.step:
        return full_range
    first_row = min(max(0, profile.focus.step - 2), len(steps) - 3)
    return max(full_range[0], int(steps.start_event[first_row])), min(
        full_range[1], int(steps.end_event[first_row + 2])
    )


def _encode_tree(tree: LayerTree) -> dict[str, Any]:
    columns: dict[str, list[Any]] = {
        "name": [node.name for node in tree.nodes],
        "kind": [node.class_name for node in tree.nodes],
        "parent": [node.parent for node in tree.nodes],
        "repeats": [node.repeat_count for node in tree.nodes],
        "allocates": [node.has_allocations for node in tree.nodes],
        "focus_bytes": [node.focus_bytes for node in tree.nodes],
        "is_open": [node.is_expanded for node in tree.nodes],
    }
    columns["name"][0] = NO_LAYER_LABEL
    return columns | {"colour": palette.assign_layer_colors(tree), "node_of_layer": tree.node_by_layer.tolist()}


def _delta_encode(**columns: Column) -> dict[str, list[int]]:
    """Training steps repeat, so the differences between adjacent values compress well. The keywords are JSON keys."""
    return {name: np.diff(column, prepend=0).tolist() for name, column in columns.items()}
