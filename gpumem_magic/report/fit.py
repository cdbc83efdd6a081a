"""Whether a recording fits a GPU, as JSON and as text."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from gpumem_magic.analysis.device_profile import DeviceProfile, has_many_devices
from gpumem_magic.analysis.fit_result import FitResult
from gpumem_magic.analysis.memory_state import format_stack_location
from gpumem_magic.analysis.replay.batch_size import MaxBatchSize, find_max_batch_size, infer_batch_sizes
from gpumem_magic.analysis.replay.fit import FitOutcome
from gpumem_magic.analysis.replay.tuning import find_tuning
from gpumem_magic.errors import GpumemError, SizeError
from gpumem_magic.printable import replace_unprintable
from gpumem_magic.report.text_layout import PrintedDict, wrap_paragraph
from gpumem_magic.sizes import GpuSpec, Size, format_bytes

_WORST_FIRST = [FitOutcome.FAILS, FitOutcome.TOO_CLOSE, FitOutcome.AVOIDS_OOM, FitOutcome.INCOMPLETE, FitOutcome.FITS]
_MAXIMUM_LABELS = {"batch_size": "largest batch size", "sequence_length": "longest sequence length"}


@dataclass(frozen=True, eq=False)
class _RecordedFailure(FitResult):
    """A failure in the recorded part of a step, with the requirement of the simulated whole step."""

    whole_step: FitResult

    @cached_property
    def min_gpu_bytes(self) -> int:
        return self.whole_step.min_gpu_bytes

    @property
    def requirement_text(self) -> str:
        return self.whole_step.requirement_text


class FitReport(PrintedDict):
    """The top-level keys describe the device with the worst outcome. `devices` has the same keys for each device."""

    def __init__(
        self,
        profiles: list[DeviceProfile],
        size: Size,
        settings: str | None,
        other_profiles: list[DeviceProfile] | None = None,
        batch_sizes: tuple[int, int] | None = None,
        maxima: Mapping[str, int | None] | None = None,
    ) -> None:
        """`maxima` has the largest simulated "batch_size" or "sequence_length" that fits; None if not even 1 does."""
        check = _check_whole_step if other_profiles is None else FitResult.from_profile
        results = [
            check(profile, resolve_gpu(profile, size), _select_settings(settings, profile, profiles))
            for profile in profiles
        ]
        results.sort(key=lambda result: (_WORST_FIRST.index(result.fit.outcome), result.headroom_bytes or 0))
        maxima, sections = maxima or {}, []
        max_batch_size = maxima["batch_size"] or 0 if "batch_size" in maxima else None
        max_sequence_length = maxima["sequence_length"] or 0 if "sequence_length" in maxima else None
        prefix = "As recorded: " if maxima else ""
        if maxima:
            sections.append([_describe_maximum(name, value, results[0].fit.gpu) for name, value in maxima.items()])
        if other_profiles is not None:
            maximum, batch_sizes = _search_batch_size(results, other_profiles, batch_sizes)
            max_batch_size, prefix = maximum.as_recorded, f"As recorded, at a batch size of {batch_sizes[0]:,}: "
            sections.append([_describe_batch_size(maximum, batch_sizes, results[0].fit.gpu)])
        devices, profile_by_name = [], {profile.device.name: profile for profile in profiles}
        for result in results:
            name = f"{result.profile.device.name}: " if len(results) > 1 else ""
            lines = [
                f"{prefix}{name}{result.title}.",
                result.evidence,
                *_describe_tuning(result),
                *result.list_notes(),
                *list_assumptions(result.profile, profile_by_name[result.profile.device.name]),
            ]
            if result is results[0] or not has_many_devices(profiles[0].trace):
                sections.append(lines)
            devices.append(_serialize_result(result) | {"message": " ".join(lines)})
        super().__init__(
            devices[0], largest_batch_size=max_batch_size, longest_sequence_length=max_sequence_length, devices=devices
        )
        self["message"] = " ".join(line for lines in sections for line in lines if line)
        self._sections = sections

    def __repr__(self) -> str:
        return replace_unprintable("\n\n".join("\n".join(map(wrap_paragraph, lines)) for lines in self._sections))


def _check_whole_step(profile: DeviceProfile, gpu: GpuSpec, settings: str | None) -> FitResult:
    """Check the simulated whole step. A failure in the recorded part takes precedence, as its position is exact."""
    recorded = FitResult.from_profile(profile, gpu, settings)
    if not profile.simulated_profile:
        return recorded
    whole_step = FitResult.from_profile(profile.simulated_profile, gpu, settings)
    if recorded.fit.outcome is not FitOutcome.FAILS:
        return whole_step
    is_larger = whole_step.min_gpu_bytes > recorded.min_gpu_bytes
    return _RecordedFailure(profile, recorded.fit, whole_step) if is_larger else recorded


def list_assumptions(replayed: DeviceProfile, recorded: DeviceProfile) -> list[str]:
    """Return how a verdict for `replayed`, which is `recorded` or a simulation, relates to whole steps."""
    if replayed is recorded.simulated_profile and recorded.projection:
        return ["This verdict is for whole steps, simulated past the OOM.", *recorded.projection.assumptions]
    if replayed.device.source == "simulated":
        return replayed.trace.warnings
    if peak_bytes := recorded.projected_peak_bytes:
        return [f"This replay ends at the OOM. The whole step is projected to allocate {format_bytes(peak_bytes)}."]
    return []


def resolve_gpu(profile: DeviceProfile, size: Size) -> GpuSpec:
    if size.is_fraction and not profile.device.total_bytes:
        raise SizeError(
            "size is a fraction of GPU memory, but the recording has no GPU size; pass an absolute size such as 6GB"
        )
    return size.to_gpu_spec(profile.device.total_bytes or 0)


def _select_settings(settings: str | None, profile: DeviceProfile, profiles: list[DeviceProfile]) -> str | None:
    """In a recording with both kinds of allocator, `settings` applies only to the kind that accepts it."""
    is_mixed = len({other.device.allocator.kind for other in profiles}) > 1
    settings_kind = "bfc" if "growth" in (settings or "").lower() else "caching"
    return None if is_mixed and settings_kind != profile.device.allocator.kind else settings


def _search_batch_size(
    results: list[FitResult], other_profiles: list[DeviceProfile], batch_sizes: tuple[int, int] | None
) -> tuple[MaxBatchSize, tuple[int, int]]:
    """Return the largest batch size that fits on every device, and `batch_sizes`, inferred if it is None."""
    other_by_name = {profile.device.name: profile for profile in other_profiles}
    names = [result.profile.device.name for result in results]
    if other_by_name.keys() != set(names):
        raise GpumemError(
            f"one recording has {', '.join(names)} and the other {', '.join(other_by_name)}; "
            "record both on the same devices"
        )
    batch_sizes = batch_sizes or infer_batch_sizes(results[0].profile.device, other_by_name[names[0]].device)
    maxima = [
        find_max_batch_size(
            (result.profile.replayer, other_by_name[name].replayer), batch_sizes, result.fit.gpu, result.fit.settings
        )
        for name, result in zip(names, results, strict=True)
    ]
    return MaxBatchSize(*map(min, zip(*maxima, strict=True))), batch_sizes


def _describe_maximum(name: str, value: int | None, gpu: GpuSpec) -> str:
    if not value:
        return f"Not even a {name.replace('_', ' ')} of 1 fits {gpu}, by simulation."
    return f"The {_MAXIMUM_LABELS[name]} that fits {gpu} is {value:,}, by simulation with a margin."


def _describe_batch_size(maximum: MaxBatchSize, batch_sizes: tuple[int, int], gpu: GpuSpec) -> str:
    if maximum.as_recorded:
        source = f"from recordings at {min(batch_sizes):,} and {max(batch_sizes):,}"
        text = f"The largest batch size that fits {gpu} is {maximum.as_recorded:,}, {source}."
    else:
        text = f"Not even a batch size of 1 fits {gpu}."
    if maximum.without_margin > maximum.as_recorded:
        text += (
            f" That includes a margin for the replay's uncertainty; without it, {maximum.without_margin:,} would fit."
        )
    if maximum.steady_state < maximum.as_recorded:
        text += f" Fragmentation would cause an OOM in a later step, so use {maximum.steady_state:,} for a long run."
    return text


def _describe_tuning(result: FitResult) -> list[str]:
    fit, replayer = result.fit, result.profile.replayer
    should_tune = fit.outcome is FitOutcome.FAILS and fit.settings is None and not replayer.margin_above_bytes
    if not should_tune or not (tuning := find_tuning(replayer, fit.gpu)):
        return []
    size, scope = format_bytes(tuning.min_gpu_bytes), " for the recorded part" if replayer.early_end_reason else ""
    return [f"With {tuning.settings}, a GPU of {size} is enough{scope}. {tuning.instruction}"]


def _serialize_result(result: FitResult) -> dict[str, Any]:
    fit, state, trace = result.fit, result.oom_state, result.profile.trace
    fails_at = None
    if state and state.oom_event:
        fails_at = {
            "requested_bytes": state.oom_event.requested_bytes,
            "step": state.step,
            "layer": trace.layers[state.layer].name or None,
            "phase": state.phase.name.lower(),
            "line": format_stack_location(trace, state.oom_event.stack) or None,
        }
    return {
        "fits": {FitOutcome.FITS: True, FitOutcome.FAILS: False}.get(fit.outcome),
        "outcome": fit.outcome.value,
        "device": result.profile.device.name,
        "source": result.profile.device.source,
        "card_bytes": fit.gpu.size_bytes,
        "context_bytes": result.profile.replayer.model.cuda_context_bytes,
        "peak_reserved_bytes": fit.replay.peak_reserved_bytes,
        "smallest_card_bytes": result.min_gpu_bytes,
        "spare_bytes": result.headroom_bytes,
        "fails_at": fails_at,
    }
