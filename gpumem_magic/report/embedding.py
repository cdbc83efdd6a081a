"""Embeds a size-limited copy of the trace in a report's HTML, so that the notebook's readers can load it."""

import base64
from dataclasses import replace

from gpumem_magic.analysis.device_profile import DeviceProfile
from gpumem_magic.analysis.downsampling import downsample_device
from gpumem_magic.analysis.step_counters import MAX_EXACT_STEP_COUNT, bucket_steps
from gpumem_magic.analysis.trace_analysis import Analysis
from gpumem_magic.report.many_devices import keep_most_constrained
from gpumem_magic.report.notes import downsample_marks
from gpumem_magic.trace import file
from gpumem_magic.trace.model import Device, Projection, Trace

_MAX_EMBEDDED_BYTES = 350_000
_MAX_ALLOCATION_COUNT = 100_000
_MIN_ALLOCATION_COUNT = 3_000
_MAX_MARK_COUNT = 20_000
_MAX_STEP_FRACTION = 0.5  # of the size limit, for keeping every step's counters exact
_DOWNSAMPLED = "This copy was downsampled"
_DOWNSAMPLED_PREFIXES = (_DOWNSAMPLED, "This copy was thinned")  # the second is in files from earlier releases
_SIMULATION_OMITTED = "its simulated timeline was omitted to limit the size of this copy"
_BUCKETED = "To limit its size, this copy has only upper bounds for the counters of most steps."


def encode_embedded_trace(analysis: Analysis) -> str:
    """Notes are omitted: they have their own HTML attribute, which the browser can update."""
    analysis = keep_most_constrained(analysis._replace(trace=replace(analysis.trace, notes=[])))
    content = serialize_within_limit(analysis, _MAX_EMBEDDED_BYTES, _MAX_ALLOCATION_COUNT, time_unit_us=1000)
    return base64.b64encode(content).decode()


def serialize_within_limit(
    analysis: Analysis, max_bytes: int, max_allocation_count: int, *, time_unit_us: int = 1
) -> bytes:
    """Return a .gpumem file, downsampled until it fits in `max_bytes` or reaches _MIN_ALLOCATION_COUNT.

    If it still does not fit, the projection keeps its numbers and plans, but loses its simulated device.
    """
    trace, profiles, _ = analysis
    event_count = sum(len(device.sampled_events) for device in trace.devices)
    is_bucketed = False
    while True:
        devices = [
            downsample_device(profile, analysis.get_referenced_events(profile), max_allocation_count // len(profiles))
            for profile in profiles
        ]
        warnings, kept_count = trace.warnings, sum(len(device.sampled_events) for device in devices)
        if kept_count < event_count:
            warnings = [
                *(warning for warning in warnings if not warning.startswith(_DOWNSAMPLED_PREFIXES)),
                f"{_DOWNSAMPLED} to {kept_count:,} of {event_count:,} events. It has the start, the peak and the end.",
            ]
        projection = _downsample_projection(trace, max_allocation_count, time_unit_us)
        copy = replace(
            trace,
            devices=[_reduce_precision(device, time_unit_us) for device in devices],
            warnings=warnings,
            projection=projection,
        )
        content = file.serialize_trace(_bucket_long_devices(copy) if is_bucketed else copy)
        if len(content) > max_bytes and not is_bucketed and any(map(_is_long, devices)):
            bucketed_content = file.serialize_trace(_bucket_long_devices(copy))
            if len(content) - len(bucketed_content) > max_bytes * _MAX_STEP_FRACTION:
                content, is_bucketed = bucketed_content, True
        if len(content) <= max_bytes:
            return content
        simulated_device = projection.simulated_device if projection else None
        if max_allocation_count <= _MIN_ALLOCATION_COUNT:
            if not (projection and simulated_device):
                return content
            trace = replace(trace, projection=replace(projection, simulated_device=None, obstacle=_SIMULATION_OMITTED))
        simulated_count = len(simulated_device.allocations) if simulated_device else 0
        recorded_count = sum(len(device.allocations) for device in devices)
        allocation_count = min(max_allocation_count, max(recorded_count, simulated_count))
        max_allocation_count = max(_MIN_ALLOCATION_COUNT, int(0.8 * allocation_count * max_bytes / len(content)))


def _downsample_projection(trace: Trace, max_allocation_count: int, time_unit_us: int) -> Projection | None:
    """Return None if `trace` has lost the projection's device."""
    projection = trace.projection
    if not projection or all(device.name != projection.device for device in trace.devices):
        return None
    if not (device := projection.simulated_device):
        return projection
    device = downsample_device(DeviceProfile(trace, device), [], max_allocation_count)
    return replace(projection, simulated_device=_reduce_precision(device, time_unit_us))


def _reduce_precision(device: Device, time_unit_us: int) -> Device:
    """Round the times, whose low digits would be most of the compressed file, and downsample the marks."""
    samples = replace(device.sampled_events, time_us=device.sampled_events.time_us // time_unit_us * time_unit_us)
    return replace(device, sampled_events=samples, marks=downsample_marks(device, _MAX_MARK_COUNT))


def _is_long(device: Device) -> bool:
    return len(device.steps) > MAX_EXACT_STEP_COUNT


def _bucket_long_devices(trace: Trace) -> Trace:
    devices = [bucket_steps(device) if _is_long(device) else device for device in trace.devices]
    return replace(trace, devices=devices, warnings=list(dict.fromkeys([*trace.warnings, _BUCKETED])))
