"""The JSON summary. Sizes are in bytes, and None means unknown."""

from dataclasses import replace
from typing import Any

from gpumem_magic.analysis.detailed_steps import find_detailed_step_ranges
from gpumem_magic.analysis.device_profile import DeviceProfile
from gpumem_magic.analysis.memory_state import MemoryState, format_stack_location
from gpumem_magic.analysis.timeline import sum_live_bytes
from gpumem_magic.analysis.trace_analysis import Analysis
from gpumem_magic.report.findings import serialize_finding
from gpumem_magic.report.plan import serialize_plan_set
from gpumem_magic.trace.model import OomEvent
from gpumem_magic.trace.notes import get_active_notes

_MAX_OOM_EVENT_COUNT = 20


def build_summary(analysis: Analysis) -> dict[str, Any]:
    trace, profiles, findings = analysis
    plan_set = next((profile.projection.plan_set for profile in profiles if profile.projection), None)
    return {
        "name": trace.name or None,
        "framework": "+".join(sorted(trace.frameworks)) or None,
        "source": trace.devices[0].source if trace.devices else "measured",
        "error": trace.error or None,
        "rank": trace.rank and trace.rank.index,
        "world_size": trace.rank and trace.rank.world_size,
        "devices": [_summarize_device(profile) for profile in profiles],
        "findings": [serialize_finding(finding, trace) for finding in findings],
        "plan": serialize_plan_set(plan_set) if plan_set else None,
        "notes": [
            {"text": note.text, "place": note.location, "device": note.device, "event": note.event, "layer": note.layer}
            for note in get_active_notes(trace.notes)
        ],
        "caveats": list(trace.warnings),
        "environment": dict(trace.environment),
    }


def _summarize_device(profile: DeviceProfile) -> dict[str, Any]:
    device, timeline = profile.device, profile.timeline
    requirement = None if isinstance(profile.projected_requirement, str) else profile.projected_requirement
    outcome_by_gpu = requirement.outcome_by_gpu if requirement else {}
    is_peak_missing = len(device.counters_only_ranges) and profile.peak.allocated_bytes < profile.peak_allocated_bytes
    peak_requested_bytes = None
    if device.source != "counted" and not is_peak_missing:
        requests = replace(device.allocations, size_bytes=device.allocations.requested_bytes)
        peak_requested_bytes = int(sum_live_bytes(requests, timeline.event).max())
    return {
        "device": device.name,
        "rank": device.rank,
        "framework": device.framework,
        "card": device.gpu_name or None,
        "total_bytes": device.total_bytes,
        "limit_bytes": device.limit_bytes,
        "allocator_settings": device.allocator.settings,
        "steps": len(device.steps),
        "detailed_steps": [] if device.source == "counted" else find_detailed_step_ranges(device),
        "peak_allocated_bytes": profile.peak_allocated_bytes,
        "projected_peak_allocated_bytes": profile.projected_peak_bytes,
        "peak_requested_bytes": peak_requested_bytes,
        "peak_reserved_bytes": profile.peak_reserved_bytes,
        "end_allocated_bytes": int(timeline.allocated_bytes[-1]),
        "end_reserved_bytes": int(timeline.reserved_bytes[-1]),
        "smallest_card_bytes": requirement.min_gpu_bytes if requirement else None,
        "cards": {name: outcome.value for name, outcome in outcome_by_gpu.items()},
        "marks": [{"event": mark.event, "label": mark.label} for mark in device.marks],
        "at_peak": _summarize_state(profile, profile.peak),
        "failures": [_summarize_oom(profile, oom_event) for oom_event in device.oom_events[-_MAX_OOM_EVENT_COUNT:]],
    }


def _summarize_oom(profile: DeviceProfile, oom_event: OomEvent) -> dict[str, Any]:
    return {
        "requested_bytes": oom_event.requested_bytes,
        "is_size_lower_bound": oom_event.is_size_lower_bound,
        "op": oom_event.op or None,
        "fatal": oom_event.is_fatal,
        "line": format_stack_location(profile.trace, oom_event.stack) or None,
    } | _summarize_state(profile, MemoryState.from_event(profile.device, oom_event.event))


def _summarize_state(profile: DeviceProfile, state: MemoryState) -> dict[str, Any]:
    trace, by_layer = profile.trace, {"": 0}
    layer_bytes = state.sum_by_group(state.allocations.layer, len(trace.layers))
    for layer, size_bytes in zip(trace.layers, layer_bytes, strict=True):
        if size_bytes:
            by_layer[layer.name] = by_layer.get(layer.name, 0) + int(size_bytes)
    return {
        "event": state.event,
        "step": state.step,
        "phase": state.phase.name.lower(),
        "layer": trace.layers[state.layer].name or None,
        "allocated_bytes": state.allocated_bytes,
        "cached_bytes": state.cached_bytes,
        "largest_hole_bytes": None if profile.device.source == "counted" else state.largest_free_block_bytes,
        "context_bytes": state.cuda_context_bytes,
        "other_processes_bytes": state.other_processes_bytes,
        "free_bytes": state.free_bytes,
        "by_category": {category.name.lower(): size for category, size in state.sum_by_category().items()},
        "by_layer": by_layer,
    }
