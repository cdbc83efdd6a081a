"""The summary sentence and the memory bar at the top of every report."""

from dataclasses import dataclass, replace
from typing import Any, Self

from gpumem_magic.analysis.device_profile import DeviceProfile
from gpumem_magic.analysis.formatting import CATEGORY_LABELS
from gpumem_magic.analysis.memory_state import format_run_position, format_stack_location
from gpumem_magic.analysis.recommendations import capitalize_first
from gpumem_magic.report import axes, palette
from gpumem_magic.sizes import format_bytes
from gpumem_magic.trace.model import NO_LAYER, Category, Device, OomEvent, Phase, Trace

_PEAK_LABELS = {"estimated": "Estimated peak", "simulated": "Simulated peak"}


@dataclass(frozen=True)
class BarSegment:
    label: str
    size_bytes: int
    color: str

    def to_json(self) -> dict[str, Any]:
        return {"label": self.label, "size_bytes": self.size_bytes, "colour": self.color}


@dataclass(frozen=True)
class Headline:
    sentence: str
    detail: str
    caption: str  # identifies the recording and the device
    parts: list[BarSegment]  # these and `free_bytes` sum to the limit or the GPU size
    free_bytes: int | None
    is_oom: bool
    request: str = ""  # the first sentence of `detail`, if `sentence` gives the projection

    @classmethod
    def from_profile(cls, profile: DeviceProfile) -> Self:
        state, parts = profile.focus, _build_bar(profile)
        free_bytes = state.free_bytes
        if limit_bytes := profile.device.limit_bytes:
            cuda_context_bytes = sum(part.size_bytes for part in parts) - state.reserved_bytes
            free_bytes, other_processes_bytes = state.split_limit_remainder(limit_bytes, cuda_context_bytes)
            if other_processes_bytes:
                parts.append(BarSegment("other processes", other_processes_bytes, palette.OTHER_PROCESSES))
        request = ""
        if state.oom_event:
            failure = _format_failed_request(profile, state.oom_event)
            sentence = f"Out of memory: {failure}."
            details = [_describe_request(profile.trace, state.oom_event), *_describe_oom(profile, free_bytes)]
            if shortfall := _format_shortfall(profile):
                sentence, request = f"Out of memory: {shortfall}.", f"The failure: {failure}."
                details.insert(0, request)
            elif need := _format_need(profile):
                details.append(f"{capitalize_first(need)}.")
        else:
            sentence, details = _format_peak_sentence(profile), _describe_peak(profile)
        detail = " ".join(filter(None, details))
        return cls(sentence, detail, _format_caption(profile), parts, free_bytes, state.oom_event is not None, request)

    def to_json(self) -> dict[str, Any]:
        return {
            "sentence": self.sentence,
            "detail": self.detail,
            "about": self.caption,
            "parts": [part.to_json() for part in self.parts],
            "free_bytes": self.free_bytes,
            "is_failure": self.is_oom,
        }


def _build_bar(profile: DeviceProfile) -> list[BarSegment]:
    state, device, allocator = profile.focus, profile.device, profile.device.allocator
    if device.source == "counted":
        parts = [BarSegment("allocated", state.allocated_bytes, palette.NO_OWNER)]
    else:
        parts = [
            BarSegment(CATEGORY_LABELS[category], size_bytes, palette.CATEGORIES[category])
            for category, size_bytes in state.sum_by_category().items()
        ]
    parts.append(BarSegment("unused pool" if allocator.preallocates else "cache", state.cached_bytes, palette.CACHE))
    if (context_bytes := state.cuda_context_bytes) is not None:
        for colocated in profile.colocated_profiles:  # the measured CUDA context includes other allocators' memory
            size_bytes = min(context_bytes, colocated.peak_reserved_bytes)
            parts.append(BarSegment(f"reserved by {colocated.device.name}", size_bytes, palette.NO_OWNER))
            context_bytes -= size_bytes
        parts.append(BarSegment("CUDA context", context_bytes, palette.CUDA_CONTEXT))
        if not device.limit_bytes:
            parts.append(BarSegment("other processes", state.other_processes_bytes or 0, palette.OTHER_PROCESSES))
    elif device.limit_bytes and allocator.cap_bytes is not None and not allocator.has_own_cap:
        context_bytes = device.limit_bytes - allocator.cap_bytes
        parts.append(BarSegment("CUDA context (assumed)", context_bytes, palette.CUDA_CONTEXT))
    else:
        size_bytes = state.non_allocator_bytes or 0
        parts.append(BarSegment("CUDA context and other processes", size_bytes, palette.CUDA_CONTEXT))
    return [part for part in parts if part.size_bytes]


def _format_peak_sentence(profile: DeviceProfile) -> str:
    label = _PEAK_LABELS.get(profile.device.source)
    allocated, reserved = format_bytes(profile.peak_allocated_bytes), format_bytes(profile.peak_reserved_bytes)
    sentence = f"{label or 'Peak'}: {allocated} allocated, {reserved} reserved"
    if profile.device.allocator.preallocates:
        sentence += " up front"
    if profile.capacity_bytes:
        sentence += f", {'against' if label else 'of'} {_format_capacity(profile)}"
    return f"{sentence}."


def _describe_peak(profile: DeviceProfile) -> list[str]:
    state, trace, device = profile.peak, profile.trace, profile.device
    if profile.peak_allocated_bytes > state.allocated_bytes:
        size = format_bytes(state.allocated_bytes)
        return [f"The peak itself was not recorded, so the breakdown shows the highest recorded event, {size}."]
    position = format_run_position(trace, device, state)
    if device.source == "counted":
        return [f"The peak was reached{position}." if position else "", _describe_step_ends(device)]
    category, size_bytes = max(state.sum_by_category().items(), key=lambda item: item[1])
    if not size_bytes:
        return ["All reserved memory is unused cache."]
    if state.event == profile.timeline.event[0]:
        timing = "All of it was allocated before the recording started."
    else:
        if state.phase == Phase.OTHER and (location := format_stack_location(trace, int(state.allocations.stack[-1]))):
            position = f" at {location},{position}" if position else f" at {location}"
        timing = f"The peak was reached{position}." if position else ""
    largest = f"The largest category is {CATEGORY_LABELS[category]} ({size_bytes / state.allocated_bytes:.0%})."
    return [timing, largest, _describe_preexisting_memory(profile)]


def _format_need(profile: DeviceProfile) -> str:
    """Return a clause such as "one step needs 61.98 GiB", or "" without a projected peak."""
    if not (projection := profile.projection) or not projection.peak_allocated_bytes:
        return ""
    subject = "one step needs" if projection.has_step else "the weights need"
    # A stored copy may have lost its simulated device, but an extrapolation never has plans.
    qualifier = "" if projection.simulated_device or projection.plan_set else "at least "
    return f"{subject} {qualifier}{format_bytes(projection.peak_allocated_bytes)}"


def _format_shortfall(profile: DeviceProfile) -> str:
    """Return "" unless the projected peak exceeds the memory that was available to the allocator."""
    peak_bytes, capacity_bytes = profile.projected_peak_bytes, profile.capacity_bytes
    ceiling = axes.compute_ceiling(profile)
    if not (peak_bytes and capacity_bytes and ceiling) or peak_bytes <= ceiling[0]:
        return ""
    capacity = f"{'the limit is' if profile.device.limit_bytes else 'this GPU has'} {format_bytes(capacity_bytes)}"
    if peak_bytes <= capacity_bytes:
        capacity += f", of which {format_bytes(ceiling[0])} is available"
    return f"{_format_need(profile)}, and {capacity}"


def _format_failed_request(profile: DeviceProfile, oom_event: OomEvent) -> str:
    qualifier = "at least " if oom_event.is_size_lower_bound else "about " if oom_event.is_size_inferred else ""
    state = replace(profile.focus, layer=NO_LAYER) if oom_event.layer_requests else profile.focus
    position = format_run_position(profile.trace, profile.device, state)
    if location := format_stack_location(profile.trace, oom_event.stack):
        position += f", at {location}"
    return f"{qualifier}{format_bytes(oom_event.requested_bytes)} requested{position}"


def _describe_request(trace: Trace, oom_event: OomEvent) -> str:
    if oom_event.is_host_copy:
        return "The request was for a copy of host data."
    if not oom_event.layer_requests:
        return f"The op was {oom_event.op}." if oom_event.op else ""
    fractions = (
        f"{request.size_bytes / oom_event.requested_bytes:.0%} for {trace.layers[request.layer].name or 'no layer'}"
        for request in oom_event.layer_requests[:3]
    )
    return f"The request is one block for the whole compiled step: {', '.join(fractions)}."


def _describe_oom(profile: DeviceProfile, free_bytes: int | None) -> list[str]:
    state, device, cap_bytes = profile.focus, profile.device, profile.device.allocator.cap_bytes
    usage = f"{format_bytes(state.allocated_bytes)} was allocated and {format_bytes(state.cached_bytes)}"
    largest_block = f"(largest free block {format_bytes(state.largest_free_block_bytes)})"
    free = f"with {format_bytes(free_bytes)} free of {_format_capacity(profile)}"
    if device.source == "counted":
        return [f"{usage} cached, {free}.", _describe_step_ends(device)]
    if device.allocator.has_own_cap:
        sentences = [
            f"{usage} free in the pool {largest_block}.",
            f"The pool is capped at {format_bytes(cap_bytes)} of {_format_capacity(profile)}.",
        ]
    else:
        sentences = [f"{usage} cached {largest_block}, {free}."]
        if cap_bytes is not None and cap_bytes - state.reserved_bytes < (free_bytes or 0) // 2:
            sentences.append(f"A memory fraction caps the allocator at {format_bytes(cap_bytes)}.")
    return [*sentences, _describe_preexisting_memory(profile)]


def _describe_step_ends(device: Device) -> str:
    end_bytes = device.steps.end_allocated_bytes.tolist()
    if len(end_bytes) < 2:
        return ""
    first, last = format_bytes(end_bytes[0]), format_bytes(end_bytes[-1])
    return f"Step 1 left {first} allocated, and step {len(end_bytes):,} left {last}."


def _describe_preexisting_memory(profile: DeviceProfile) -> str:
    """Return "" unless uncategorized memory from before the recording is a quarter of the allocated bytes."""
    allocations = profile.focus.allocations
    is_preexisting = (allocations.alloc_event == 0) & (allocations.category == Category.OTHER)
    size_bytes = int(allocations.size_bytes[is_preexisting].sum())
    if 4 * size_bytes < max(1, profile.focus.allocated_bytes) or profile.device.source in ("imported", "counted"):
        return ""
    return f"{format_bytes(size_bytes)} is left from earlier code, in variables, outputs or the last traceback."


def _format_capacity(profile: DeviceProfile) -> str:
    return f"the {format_bytes(profile.capacity_bytes)} {'limit' if profile.device.limit_bytes else 'GPU'}"


def _format_caption(profile: DeviceProfile) -> str:
    device, step_count = profile.device, len(profile.device.steps)
    fields = [
        profile.trace.name,
        f"{device.name} ({device.gpu_name})" if device.gpu_name else device.name,
        f"{step_count:,} {'step' if step_count == 1 else 'steps'}" if step_count else "",
        device.allocator.settings,
    ]
    return " · ".join(filter(None, fields))
