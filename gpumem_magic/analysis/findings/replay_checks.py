"""Rules that run a replay: allocator settings that help, and whether an estimate fits its limit."""

from collections.abc import Iterator

from gpumem_magic.analysis.findings.finding import Finding, Severity
from gpumem_magic.analysis.findings.rule_context import RuleContext
from gpumem_magic.analysis.fit_result import FitResult
from gpumem_magic.analysis.oom_causes import Cause, rank_causes
from gpumem_magic.analysis.recommendations import GENERIC_CAPACITY_FIX, GENERIC_FRAGMENTATION_FIX
from gpumem_magic.analysis.replay.fit import FitOutcome
from gpumem_magic.analysis.replay.tuning import Tuning, find_tuning
from gpumem_magic.sizes import MIB, GpuSpec, format_bytes

_MIN_SAVING_FRACTION = 0.1  # of the minimum GPU size
_MIN_SAVING_BYTES = 128 * MIB
_CAUSE_SEVERITY_AND_FIX = {
    FitOutcome.FITS: ("would_fit", Severity.INFO, "None is needed."),
    FitOutcome.FAILS: ("would_not_fit", Severity.WARNING, GENERIC_CAPACITY_FIX),
    FitOutcome.TOO_CLOSE: ("too_close_to_call", Severity.WARNING, "Leave more headroom, or record the run on a GPU."),
}


def find_fragmentation_fix(context: RuleContext) -> tuple[str, int | None]:
    """Return the fix and the bytes that it saves."""
    requirement = context.profile.requirement
    if isinstance(requirement, str):
        return f"{GENERIC_FRAGMENTATION_FIX} No allocator setting could be tested: {requirement}.", None
    if not (tuning := _find_tuning_for_oom(context)):
        return f"{GENERIC_FRAGMENTATION_FIX} In a replay, no other allocator setting avoided this OOM.", None
    fix = f"{tuning.instruction} {_describe_saving(context, tuning, requirement.min_gpu_bytes)}"
    return fix, max(0, requirement.min_gpu_bytes - tuning.min_gpu_bytes)


def check_allocator_settings(context: RuleContext) -> Iterator[Finding]:
    profile, requirement = context.profile, context.profile.requirement
    if isinstance(requirement, str) or profile.replayer.margin_above_bytes:
        return
    tuning = None
    if context.fatal_oom:
        if rank_causes(context.stats)[0] is Cause.WORKING_SET_TOO_BIG and not context.is_step_too_large:
            tuning = _find_tuning_for_oom(context)
    elif not profile.replayer.early_end_reason:
        min_saving_bytes = max(_MIN_SAVING_BYTES, int(_MIN_SAVING_FRACTION * requirement.min_gpu_bytes))
        tuning = find_tuning(profile.replayer, GpuSpec(requirement.min_gpu_bytes - min_saving_bytes))
    if tuning and tuning.min_gpu_bytes < requirement.min_gpu_bytes:
        yield Finding(
            "allocator_setting",
            Severity.INFO,
            f"With {tuning.settings} the run {'avoids this OOM' if context.fatal_oom else 'fits a smaller GPU'}",
            _describe_saving(context, tuning, requirement.min_gpu_bytes),
            tuning.instruction,
            requirement.min_gpu_bytes - tuning.min_gpu_bytes,
            event=context.focus.event,
            tab="Fragmentation",
        )


def check_estimate_against_limit(context: RuleContext) -> Iterator[Finding]:
    """No allocation fails without a GPU, so a replay decides whether the estimate or simulation fits."""
    device = context.device
    is_modeled = device.source in ("estimated", "simulated")
    if not is_modeled or not device.limit_bytes or isinstance(context.profile.requirement, str):
        return
    result = FitResult.from_profile(context.profile, GpuSpec(device.limit_bytes))
    if result.fit.outcome not in _CAUSE_SEVERITY_AND_FIX:
        return
    cause, severity, fix = _CAUSE_SEVERITY_AND_FIX[result.fit.outcome]
    noun = "estimate" if device.source == "estimated" else "simulation"
    state = result.oom_state or context.focus
    yield Finding(
        cause,
        severity,
        result.title,
        result.describe_oom() or f"In a replay of the {noun}, every allocation succeeds.",
        fix,
        step=state.step,
        layer=context.trace.layers[state.layer].name or None if result.oom_state else None,
        line=context.get_innermost_line(state.oom_event.stack) if state.oom_event else None,
        event=state.event,
    )


def _find_tuning_for_oom(context: RuleContext) -> Tuning | None:
    """Replay with the memory that was available to the allocator, regardless of what used the rest."""
    if not context.available_bytes or (context.fatal_oom and context.fatal_oom.is_size_lower_bound):
        return None
    replayer = context.profile.replayer
    return find_tuning(replayer, GpuSpec(replayer.model.get_required_gpu_bytes(context.available_bytes, None)))


def _describe_saving(context: RuleContext, tuning: Tuning, min_gpu_bytes: int) -> str:
    outcome = "avoids this OOM, and up to that point needs" if context.fatal_oom else "needs"
    return (
        f"In a replay with that setting, the run {outcome} a GPU of {format_bytes(tuning.min_gpu_bytes)} "
        f"instead of {format_bytes(min_gpu_bytes)}."
    )
