"""Check a recording against a memory budget."""

from gpumem_magic.analysis.device_profile import DeviceProfile
from gpumem_magic.analysis.fit_result import FitResult
from gpumem_magic.analysis.memory_state import format_run_position
from gpumem_magic.analysis.replay.fit import FitOutcome
from gpumem_magic.analysis.replay.scope import ROCM_LIMITATION, is_rocm
from gpumem_magic.analysis.trace_analysis import Analysis
from gpumem_magic.sizes import Size, format_bytes


def describe_budget_violation(analysis: Analysis, budget: Size) -> str:
    """Return "" if `budget` is met. An uncheckable budget is a violation, so that a broken CI job does not pass."""
    if not analysis.profiles:
        return f"the budget of {budget} could not be checked: no GPU memory was recorded"
    check_budget = _check_gpu_budget if budget.gpu_name else _check_size_budget
    return next(filter(None, (check_budget(profile, budget) for profile in analysis.profiles)), "")


def _check_gpu_budget(profile: DeviceProfile, budget: Size) -> str:
    """The whole run, including its CUDA context, must fit the named GPU."""
    prefix = f"the budget of {budget} could not be checked"
    if isinstance(profile.requirement, str):
        return f"{prefix}: {profile.requirement}"
    if is_rocm(profile.device):
        return f"{prefix}: {ROCM_LIMITATION}"
    result = FitResult.from_profile(profile, budget.to_gpu_spec(0))
    if result.fit.outcome is FitOutcome.INCOMPLETE:
        return f"{prefix}: {profile.replayer.early_end_reason}"
    if result.fit.outcome is FitOutcome.FITS:
        return ""
    return f"{profile.device.name} is over the budget. {result.title}. {result.evidence}"


def _check_size_budget(profile: DeviceProfile, budget: Size) -> str:
    """A size limits the peak allocated memory, which is independent of the allocator's cache or pool."""
    device = profile.device
    if budget.is_fraction and not device.total_bytes:
        return (
            f"budget={float(budget.amount) * 100:.4g}% is a fraction of GPU memory, but no GPU was found; "
            "pass an absolute size such as 6GB"
        )
    budget_bytes, peak_bytes = budget.to_bytes(device.total_bytes or 0), profile.peak_allocated_bytes
    if peak_bytes <= budget_bytes:
        return ""
    peak = f"{'an estimated ' if device.source == 'estimated' else ''}{format_bytes(peak_bytes)}"
    return (
        f"{device.name} allocated {peak}{format_run_position(profile.trace, device, profile.peak)}, "
        f"{format_bytes(peak_bytes - budget_bytes)} over the budget of {format_bytes(budget_bytes)}"
    )
