"""Check whether a recording fits a GPU, and find the smallest GPU that it fits."""

from collections.abc import Callable
from dataclasses import dataclass
from enum import StrEnum
from functools import cache
from math import ceil

from gpumem_magic.allocators.caching import SMALL_SEGMENT_BYTES
from gpumem_magic.analysis.replay.engine import ReplayResult
from gpumem_magic.analysis.replay.replayer import Replayer
from gpumem_magic.analysis.replay.request_sequence import RequestSequence, get_fatal_oom
from gpumem_magic.analysis.replay.scope import ROCM_LIMITATION, is_rocm
from gpumem_magic.builder.trace_builder import TraceBuilder
from gpumem_magic.errors import GpumemError
from gpumem_magic.sizes import GIB, MIB, GpuSpec, parse_size

COMMON_GPUS = ("GTX 1650", "GTX 1660", "RTX 4060", "RTX 3060", "T4", "RTX 4090", "A100", "H100")
LARGER_GPUS = ("RTX PRO 6000", "H200", "B200")  # each is listed only if all GPUs before it are too small
# Every report runs the search, so it replays only the start and the peak of a long run.
MAX_CONFIRM_REQUESTS = 20_000
_MAX_SEARCH_REQUESTS = 4_000
_INITIAL_STRIDE_FRACTION, _TOLERANCE_FRACTION = 0.12, 0.005  # of the available memory
_CERTAIN_FIT_RATIO = 2  # a GPU with this multiple of the requirement needs no replay


class FitOutcome(StrEnum):
    FITS = "fits"
    FAILS = "fails"
    AVOIDS_OOM = "gets_past"  # the request that ended the recording succeeds
    TOO_CLOSE = "too_close_to_call"
    INCOMPLETE = "incomplete"  # every recorded request succeeds, but the run ended early for another reason


@dataclass(frozen=True, eq=False)
class Fit:
    gpu: GpuSpec
    settings: str | None
    outcome: FitOutcome
    replay: ReplayResult


@dataclass(frozen=True)
class MemoryRequirement:
    min_gpu_bytes: int
    is_truncated: bool
    outcome_by_gpu: dict[str, FitOutcome]

    def withhold_fits(self) -> "MemoryRequirement":
        """For a simulation that ends before the first step, and therefore cannot show that the run fits."""
        outcome_by_gpu: dict[str, FitOutcome] = {
            name: FitOutcome.AVOIDS_OOM if outcome is FitOutcome.FITS else outcome
            for name, outcome in self.outcome_by_gpu.items()
        }
        return MemoryRequirement(self.min_gpu_bytes, self.is_truncated, outcome_by_gpu)

    def merge(self, recorded: "MemoryRequirement") -> "MemoryRequirement":
        """Add the failures of the recorded part, which can have fragmentation that a simulation lacks."""
        outcome_by_gpu = {
            name: FitOutcome.FAILS if recorded.outcome_by_gpu.get(name) is FitOutcome.FAILS else outcome
            for name, outcome in self.outcome_by_gpu.items()
        }
        return MemoryRequirement(max(self.min_gpu_bytes, recorded.min_gpu_bytes), self.is_truncated, outcome_by_gpu)


def check_fit(
    replayer: Replayer,
    gpu: GpuSpec,
    settings: str | None = None,
    sequence: RequestSequence | None = None,
    *,
    builder: TraceBuilder | None = None,
) -> Fit:
    """`builder` receives the replay's segments."""
    if gpu.name and is_rocm(replayer.device):
        raise GpumemError(f"there is no verdict for the {gpu.name}: {ROCM_LIMITATION}; pass a size, such as 16GB")
    result = replayer.run_replay(gpu, settings, sequence, builder=builder, require_workspaces=False)
    is_successful = result.is_successful
    outcome = _get_success_outcome(replayer) if is_successful else FitOutcome.FAILS
    if margin_bytes := -replayer.margin_above_bytes if is_successful else replayer.margin_below_bytes:
        at_margin = replayer.run_replay(
            gpu, settings, sequence, extra_bytes=margin_bytes, require_workspaces=is_successful
        )
        if at_margin.is_successful != is_successful:
            outcome = FitOutcome.TOO_CLOSE
    elif is_successful and result.has_failed_workspace:
        outcome = FitOutcome.TOO_CLOSE
    return Fit(gpu, settings, outcome, result)


def find_min_gpu_bytes(replayer: Replayer, settings: str | None = None, failed_fit: Fit | None = None) -> int:
    """With `failed_fit`, return the next larger GPU size on which its sequence succeeds."""
    if not failed_fit:
        return _search_gpu_bytes(replayer, settings, replayer.sequence.truncate(MAX_CONFIRM_REQUESTS))
    sequence = failed_fit.replay.sequence
    guess_bytes = max(replayer.model.get_available_bytes(failed_fit.gpu), sequence.peak_requested_bytes)
    available_bytes = _search_available_bytes(replayer, settings, sequence, guess_bytes, _TOLERANCE_FRACTION)
    return _round_up_to_gpu(replayer, available_bytes, settings).size_bytes


def compute_requirement(replayer: Replayer) -> MemoryRequirement:
    sequence = replayer.sequence.truncate(MAX_CONFIRM_REQUESTS)
    min_gpu_bytes = _search_gpu_bytes(replayer, None, sequence)
    max_workspace_bytes = int(sequence.requests.requested_bytes[sequence.requests.is_workspace > 0].max(initial=0))
    lower_bound_bytes = sequence.peak_requested_bytes - max_workspace_bytes - replayer.margin_below_bytes

    def get_outcome(gpu: GpuSpec) -> FitOutcome:
        available_bytes = replayer.model.get_available_bytes(gpu)
        if available_bytes < lower_bound_bytes:
            return FitOutcome.FAILS
        if available_bytes > _CERTAIN_FIT_RATIO * min_gpu_bytes + replayer.margin_above_bytes:
            return _get_success_outcome(replayer)
        return check_fit(replayer, gpu, None, sequence).outcome

    outcome_by_gpu = _collect_outcomes(replayer, get_outcome)
    replayer.clear_cache()  # every report calls this function, and would otherwise retain megabytes
    return MemoryRequirement(min_gpu_bytes, sequence is not replayer.sequence, outcome_by_gpu)


def raise_requirement(replayer: Replayer, requirement: MemoryRequirement, peak_bytes: int) -> MemoryRequirement:
    """Return `requirement` for a run that is known to reach `peak_bytes` after its recorded part."""

    def get_outcome(gpu: GpuSpec) -> FitOutcome:
        if replayer.model.get_available_bytes(gpu) < peak_bytes:
            return FitOutcome.FAILS
        return requirement.outcome_by_gpu.get(gpu.name, FitOutcome.AVOIDS_OOM)

    min_gpu_bytes = max(requirement.min_gpu_bytes, _round_up_to_gpu(replayer, peak_bytes, None).size_bytes)
    return MemoryRequirement(min_gpu_bytes, requirement.is_truncated, _collect_outcomes(replayer, get_outcome))


def _collect_outcomes(replayer: Replayer, get_outcome: Callable[[GpuSpec], FitOutcome]) -> dict[str, FitOutcome]:
    outcome_by_gpu: dict[str, FitOutcome] = {}
    for name in () if is_rocm(replayer.device) else (*COMMON_GPUS, *LARGER_GPUS):
        if name in COMMON_GPUS or set(outcome_by_gpu.values()) <= {FitOutcome.FAILS, FitOutcome.TOO_CLOSE}:
            gpu = parse_size(name).to_gpu_spec(0)
            outcome_by_gpu[gpu.name] = get_outcome(gpu)
    return outcome_by_gpu


def _get_success_outcome(replayer: Replayer) -> FitOutcome:
    if (oom := get_fatal_oom(replayer.device)) and not oom.is_size_lower_bound:
        return FitOutcome.AVOIDS_OOM
    return FitOutcome.INCOMPLETE if replayer.early_end_reason else FitOutcome.FITS


def _search_gpu_bytes(replayer: Replayer, settings: str | None, confirm_sequence: RequestSequence) -> int:
    sample, peak_bytes = replayer.sequence.truncate(_MAX_SEARCH_REQUESTS), replayer.sequence.peak_requested_bytes
    available_bytes = _search_available_bytes(replayer, settings, sample, peak_bytes, _INITIAL_STRIDE_FRACTION)
    if sample is not replayer.sequence:  # fragmentation can take several steps to cause an OOM
        available_bytes = _search_available_bytes(
            replayer, settings, confirm_sequence, available_bytes, _TOLERANCE_FRACTION
        )
    return _round_up_to_gpu(replayer, available_bytes, settings).size_bytes


def _search_available_bytes(
    replayer: Replayer, settings: str | None, sequence: RequestSequence, guess_bytes: int, stride_fraction: float
) -> int:
    """Return the minimum memory in which `sequence` succeeds: exponential search from `guess_bytes`, then bisection."""

    @cache  # nearby sizes round to the same GPU
    def fits_gpu(gpu: GpuSpec) -> bool:
        return replayer.run_replay(gpu, settings, sequence).is_successful

    def is_sufficient(size_bytes: int) -> bool:
        return size_bytes > sequence.peak_requested_bytes and fits_gpu(_round_up_to_gpu(replayer, size_bytes, settings))

    is_guess_sufficient = is_sufficient(guess_bytes)
    stride_bytes = max(int(stride_fraction * guess_bytes), SMALL_SEGMENT_BYTES) * (-1 if is_guess_sufficient else 1)
    while is_sufficient(guess_bytes + stride_bytes) == is_guess_sufficient:
        guess_bytes, stride_bytes = guess_bytes + stride_bytes, 2 * stride_bytes
    lower_bytes, upper_bytes = sorted((guess_bytes, guess_bytes + stride_bytes))
    while upper_bytes - lower_bytes > max(SMALL_SEGMENT_BYTES, _TOLERANCE_FRACTION * upper_bytes):
        middle_bytes = (lower_bytes + upper_bytes) // 2
        if is_sufficient(middle_bytes):
            upper_bytes = middle_bytes
        else:
            lower_bytes = middle_bytes
    return upper_bytes


def _round_up_to_gpu(replayer: Replayer, available_bytes: int, settings: str | None) -> GpuSpec:
    """Round up to the displayed precision, so that the size also fits when a user passes it to `fit`."""
    size_bytes = replayer.model.get_required_gpu_bytes(available_bytes, settings)
    return GpuSpec(ceil(size_bytes / MIB) * MIB if size_bytes <= GIB else -(-size_bytes * 100 // GIB) * GIB // 100)
