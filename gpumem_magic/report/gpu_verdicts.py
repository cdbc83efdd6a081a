"""The minimum GPU size for a recording, and its outcome on common GPUs."""

from dataclasses import dataclass
from typing import Any, Self

from gpumem_magic.analysis.device_profile import DeviceProfile, has_many_devices
from gpumem_magic.analysis.fit_result import describe_requirement
from gpumem_magic.analysis.replay.fit import FitOutcome
from gpumem_magic.analysis.replay.scope import ROCM_LIMITATION, is_rocm
from gpumem_magic.sizes import format_bytes

_SYMBOLS_AND_LABELS = {
    FitOutcome.FAILS: ("✗", "Too small"),
    FitOutcome.TOO_CLOSE: ("≈", "Too close to call"),
    FitOutcome.AVOIDS_OOM: ("?", "Avoids this OOM"),
    FitOutcome.INCOMPLETE: ("?", "No verdict"),
    FitOutcome.FITS: ("✓", "Fits"),
}


@dataclass(frozen=True)
class GpuVerdicts:
    sentence: str
    outcome_by_gpu: dict[str, FitOutcome]

    @classmethod
    def from_profile(cls, profile: DeviceProfile, *, is_most_constrained: bool = True) -> Self:
        if has_many_devices(profile.trace) and not is_most_constrained:  # replaying every device would take seconds
            return cls("The most constrained device determines which GPUs the job fits.", {})
        requirement = profile.projected_requirement
        if isinstance(requirement, str):
            return cls(f"The required GPU size is unknown: {requirement}.", {})
        size = format_bytes(requirement.min_gpu_bytes)
        if profile.projection and not profile.projection.has_step:
            sentence = f"Loading the weights needs a GPU of {size}, including the CUDA context. A step needs more."
        elif profile.projected_peak_bytes and not profile.simulated_profile:
            sentence = f"The whole step needs a GPU of at least {size}, including the CUDA context."
        else:
            sentence = describe_requirement(
                profile.simulated_profile or profile, requirement.min_gpu_bytes, is_approximate=requirement.is_truncated
            )
        if is_rocm(profile.device):
            sentence += f" There are no verdicts for NVIDIA GPUs: {ROCM_LIMITATION}."
        return cls(sentence, requirement.outcome_by_gpu)

    def format_lines(self) -> list[str]:
        """Return one line for each outcome that some GPU has."""
        return [
            f"{label}: {', '.join(names)}"
            for outcome, (_, label) in _SYMBOLS_AND_LABELS.items()
            if (names := [name for name, gpu_outcome in self.outcome_by_gpu.items() if gpu_outcome is outcome])
        ]

    def to_json(self) -> dict[str, Any]:
        gpus = []
        for name, outcome in self.outcome_by_gpu.items():
            symbol, label = _SYMBOLS_AND_LABELS[outcome]
            gpus.append({"name": name, "outcome": outcome.value, "mark": symbol, "words": label})
        return {"sentence": self.sentence, "cards": gpus}
