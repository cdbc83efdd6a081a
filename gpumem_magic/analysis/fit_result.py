"""The verdict for one recorded device on one GPU, with its sizes and text."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property

from gpumem_magic.analysis.detailed_steps import format_detailed_steps
from gpumem_magic.analysis.device_profile import DeviceProfile
from gpumem_magic.analysis.memory_state import MemoryState, format_run_position, format_stack_location
from gpumem_magic.analysis.replay.extrapolation import extend_to_steady_state
from gpumem_magic.analysis.replay.fit import Fit, FitOutcome, MemoryRequirement, check_fit, find_min_gpu_bytes
from gpumem_magic.analysis.replay.replayed_device import get_oom_event
from gpumem_magic.analysis.replay.request_sequence import get_fatal_oom
from gpumem_magic.sizes import GpuSpec, format_bytes

_TIGHT_HEADROOM_FRACTION = 0.25  # of the GPU; below this, the run is also replayed to its steady state


@dataclass(frozen=True, eq=False)
class FitResult:
    profile: DeviceProfile
    fit: Fit

    @classmethod
    def from_profile(cls, profile: DeviceProfile, gpu: GpuSpec, settings: str | None = None) -> "FitResult":
        return cls(profile, check_fit(profile.replayer, gpu, settings))

    @cached_property
    def oom_state(self) -> MemoryState | None:
        """The recorded state at the event where the replay ran out of memory."""
        if not (oom := get_oom_event(self.fit.replay)):
            return None
        return replace(MemoryState.from_event(self.profile.device, oom.event), layer=oom.layer, oom_event=oom)

    @cached_property
    def min_gpu_bytes(self) -> int:
        """Consistent with `fit.outcome`, although fragmentation can fail a larger GPU where a smaller one succeeds."""
        fit, replayer = self.fit, self.profile.replayer
        if fit.settings is None and isinstance(self.profile.requirement, MemoryRequirement):
            min_bytes = self.profile.requirement.min_gpu_bytes
        else:
            min_bytes = find_min_gpu_bytes(replayer, fit.settings)
        get_available_bytes = replayer.model.get_available_bytes
        is_below_min = get_available_bytes(fit.gpu) < get_available_bytes(GpuSpec(min_bytes))
        if fit.replay.is_successful and not fit.replay.has_failed_workspace:
            return min(min_bytes, fit.gpu.size_bytes) if is_below_min else min_bytes
        return min_bytes if is_below_min else find_min_gpu_bytes(replayer, fit.settings, failed_fit=fit)

    @property
    def headroom_bytes(self) -> int | None:
        if self.fit.outcome is not FitOutcome.FITS:
            return None
        model = self.profile.replayer.model
        available_bytes, required_bytes = (
            model.get_cap_bytes(gpu, self.fit.settings) or model.get_available_bytes(gpu)
            for gpu in (self.fit.gpu, GpuSpec(self.min_gpu_bytes))
        )
        return max(0, available_bytes - required_bytes)

    @property
    def title(self) -> str:
        gpu, is_estimate = self.fit.gpu, self.profile.device.source in ("estimated", "simulated")
        headroom = format_bytes(self.headroom_bytes)
        return {
            FitOutcome.FITS: f"{'Should fit' if is_estimate else 'Fits'} {gpu}, leaving {headroom} to spare",
            FitOutcome.FAILS: f"{'Would' if is_estimate else 'Does'} not fit {gpu}",
            FitOutcome.AVOIDS_OOM: f"Avoids this OOM on {gpu}",
            FitOutcome.TOO_CLOSE: f"Too close to call on {gpu}",
            FitOutcome.INCOMPLETE: f"No verdict for {gpu}: {self.profile.replayer.early_end_reason}",
        }[self.fit.outcome]

    @property
    def requirement_text(self) -> str:
        return describe_requirement(self.profile, self.min_gpu_bytes)

    @property
    def evidence(self) -> str:
        failure = self.describe_oom()
        if self.fit.replay.is_successful and self.fit.replay.has_failed_workspace:
            failure = (
                "Only cuDNN workspace allocations would fail. cuDNN would try slower algorithms that may need less."
            )
        return " ".join(filter(None, [failure, self.requirement_text]))

    def list_notes(self) -> Iterator[str]:
        """Yield the replay's assumptions and omissions."""
        device, replayer = self.profile.device, self.profile.replayer
        gpu, settings, sequence = self.fit.gpu, self.fit.settings, replayer.sequence
        is_tight = self.headroom_bytes is not None and self.headroom_bytes < _TIGHT_HEADROOM_FRACTION * gpu.size_bytes
        if is_tight and (extended := extend_to_steady_state(sequence, device)):
            extended_fit = check_fit(replayer, gpu, settings, extended)
            if extended_fit.outcome is FitOutcome.FAILS:
                yield (
                    f"Fragmentation would cause an OOM after the {len(device.steps)} recorded steps: "
                    f"a long run needs {format_bytes(find_min_gpu_bytes(replayer, settings, extended_fit))}."
                )
        if any(not oom.is_fatal for oom in device.oom_events):
            yield "The replay omits failed allocations that the run recovered from."
        if extra_bytes := replayer.counters_only_peak_bytes:
            yield f"The peak was in a counters-only step, so the replay keeps {format_bytes(extra_bytes)} free for it."
        events = device.sampled_events.event
        if detailed_steps := format_detailed_steps(device):
            yield f"The replay covers {detailed_steps}, which were recorded in detail."
        elif len(events) <= events[-1] - events[0]:
            yield "The recording was downsampled, so the replay covers only the peaks in the middle of the run."
        for colocated in self.profile.colocated_profiles:
            yield f"The CUDA context includes the memory that {colocated.device.name} had reserved."
        if (
            sequence.initial_segments
            and not self.fit.replay.is_successful
            and replayer.run_replay(gpu, settings, replace(sequence, initial_segments=None)).is_successful
        ):
            yield "The cause is the cache and fragmentation from earlier code: in a fresh kernel the run can fit."
        yield from replayer.model.list_notes(settings)

    def describe_oom(self) -> str:
        state, profile = self.oom_state, self.profile
        if not state or not state.oom_event:
            return ""
        if profile.replayer.model.get_available_bytes(self.fit.gpu) <= 0:
            return "That GPU leaves no memory for the allocator."
        if state.event == self.fit.replay.sequence.first_event:
            return f"The {format_bytes(state.allocated_bytes)} allocated before the recording already does not fit."
        position = format_run_position(profile.trace, profile.device, state)
        if location := format_stack_location(profile.trace, state.oom_event.stack):
            position += f", at {location}"
        return f"A request of {format_bytes(state.oom_event.requested_bytes)} would fail{position}."


def describe_requirement(profile: DeviceProfile, min_gpu_bytes: int, *, is_approximate: bool = False) -> str:
    replayer, model = profile.replayer, profile.replayer.model
    size = format_bytes(min_gpu_bytes)
    if replayer.margin_above_bytes:
        lower = format_bytes(min_gpu_bytes - replayer.margin_below_bytes)
        size = f"about {size} ({lower} to {format_bytes(min_gpu_bytes + replayer.margin_above_bytes)})"
    elif is_approximate:
        size = f"about {size}"
    if profile.device.source == "estimated":
        size += ", by the estimate"
    elif profile.device.source == "simulated":
        size += ", by the simulation"
    context = (
        f"{format_bytes(model.cuda_context_bytes)} of {'' if model.is_context_measured else 'assumed '}CUDA context"
    )
    unused_bytes = min_gpu_bytes - model.cuda_context_bytes - model.get_available_bytes(GpuSpec(min_gpu_bytes))
    if unused_bytes > 0:
        context += f" and {format_bytes(unused_bytes)} that TensorFlow leaves free on a GPU of that size"
    if (oom := get_fatal_oom(profile.device)) and not oom.is_size_lower_bound:
        return f"Avoiding this OOM needs a GPU of {size}, including {context}. The rest of the run is unknown."
    if replayer.early_end_reason:
        return (
            f"What the whole run needs is unknown, because {replayer.early_end_reason}. "
            f"The recorded part needs {size}, including {context}."
        )
    return f"The run needs a GPU of {size}, including {context}."
