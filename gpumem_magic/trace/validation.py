"""The invariants that a loaded trace must satisfy before the analysis indexes into it."""

from collections.abc import Sequence

import numpy as np

from gpumem_magic.trace.model import NEVER_FREED, Category, Device, Phase, Projection, Trace
from gpumem_magic.trace.table import Column

MAX_LAYER_DEPTH = 1_000
MAX_PLAN_COUNT = 100

_MAX_EXTRA_COMPUTE_FRACTION = 1_000


def validate_trace(trace: Trace) -> None:
    """Raise a ValueError that names the first inconsistent part of `trace`."""
    _require("layers", trace.layers and all(layer.name.count(".") < MAX_LAYER_DEPTH for layer in trace.layers))
    _require("stacks", trace.stacks)
    line_indexes = [*trace.cell_lines, *(line for stack in trace.stacks for line in stack)]
    _require_in_range("lines", line_indexes, len(trace.lines))
    for device in trace.devices:
        _validate_device(device, trace)
    if trace.projection:
        _validate_projection(trace.projection, trace)


def _validate_projection(projection: Projection, trace: Trace) -> None:
    subject = "projection's values"
    _require(subject, any(device.name == projection.device for device in trace.devices))
    sizes = [
        projection.peak_allocated_bytes,
        projection.margin_bytes,
        projection.unexplained_bytes,
        projection.weight_bytes,
    ]
    _require_in_range(subject, [size or 0 for size in sizes], 1 << 63)
    if device := projection.simulated_device:
        _require(subject, projection.peak_allocated_bytes is not None and device.source == "simulated")
        _require(subject, device.name == projection.device and not device.oom_events)
        _validate_device(device, trace)
    if plan_set := projection.plan_set:
        _require_in_range("plans", [plan_set.gpu_bytes, plan_set.available_bytes], 1 << 63)
        _require("plans", len(plan_set.plans) <= MAX_PLAN_COUNT)
        for plan in plan_set.plans:
            counts = [value for value in plan.changes.to_dict().values() if isinstance(value, int)]
            _require_in_range("plans", [plan.peak_allocated_bytes, plan.min_gpu_bytes, *counts], 1 << 63)
            _require("plans", 0 <= plan.extra_compute_fraction <= _MAX_EXTRA_COMPUTE_FRACTION)  # also rejects NaN


def _validate_device(device: Device, trace: Trace) -> None:
    events, allocations = device.sampled_events.event, device.allocations
    _require("sampled events", len(events) and (np.diff(events) > 0).all())
    _require_in_range("sampled events", events, NEVER_FREED)
    for ranges in (allocations, device.segments):
        _require("lifetimes", (ranges.alloc_event <= ranges.free_event).all())
        _require("lifetimes", (np.diff(ranges.alloc_event) >= 0).all())
        _require_in_range("sizes", ranges.size_bytes, NEVER_FREED)
    _require_in_range("sizes", [oom.requested_bytes for oom in device.oom_events], 1 << 63)
    _require_in_range("sizes", allocations.requested_bytes, NEVER_FREED)
    _require("lifetimes", (allocations.free_event <= allocations.reuse_event).all())
    for oom in device.oom_events:
        _require("OOM events", oom.event in events)
        layers = [oom.layer, *(request.layer for request in oom.layer_requests)]
        _require_in_range("OOM events", layers, len(trace.layers))
        _require_in_range("OOM events", [oom.stack], len(trace.stacks))
    _require_in_range("layers", allocations.layer, len(trace.layers))
    _require_in_range("stacks", allocations.stack, len(trace.stacks))
    _require_in_range("categories", allocations.category, len(Category))
    _require_in_range("phases", np.append(allocations.phase, device.phases.phase), len(Phase))
    _require_in_range("autograd graphs", device.autograd_graphs.layer, len(trace.layers))
    _require_in_range("autograd graphs", device.autograd_graphs.stack, len(trace.stacks))
    _require("counters-only ranges", (np.diff(device.counters_only_ranges.last_event) >= 0).all())
    _require("referrers", all(retained.referrers for retained in device.retained_memory))
    _require_in_range("steps", device.steps.input_shapes, len(device.input_shapes))


def _require_in_range(subject: str, values: Column | Sequence[int], stop: int) -> None:
    _require(subject, not len(values) or (np.min(values) >= 0 and np.max(values) < stop))


def _require(subject: str, condition: object) -> None:
    if not condition:
        raise ValueError(f"its {subject} are inconsistent")
