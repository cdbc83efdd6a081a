"""Rules for GPU memory that the job does not use itself: other processes and preallocated pools."""

from collections.abc import Iterator

from gpumem_magic.allocators.settings import GROWTH_ON
from gpumem_magic.analysis.device_profile import DeviceProfile
from gpumem_magic.analysis.findings.finding import Finding, Severity
from gpumem_magic.analysis.findings.rule_context import RuleContext
from gpumem_magic.analysis.formatting import format_process, join_with_and
from gpumem_magic.analysis.oom_causes import Cause, rank_causes
from gpumem_magic.analysis.recommendations import get_recommendations
from gpumem_magic.analysis.replay.fit import MAX_CONFIRM_REQUESTS
from gpumem_magic.sizes import GpuSpec, format_bytes
from gpumem_magic.trace.model import Process

_INFO_FRACTION, _WARNING_FRACTION = 0.05, 0.25  # of the GPU, used by other processes
_MAX_LISTED_PROCESSES = 3
_MAX_USED_POOL_FRACTION = 0.5
_MAX_GROWN_POOL_FRACTION = 0.75


def format_other_processes(processes: list[Process]) -> str:
    labels = [
        format_process(process) + (f" with {format_bytes(process.size_bytes)}" if process.size_bytes else "")
        for process in processes[:_MAX_LISTED_PROCESSES]
    ]
    return f" The GPU is shared with {join_with_and(labels)}." if labels else ""


def check_other_processes(context: RuleContext) -> Iterator[Finding]:
    stats, total_bytes = context.stats, context.stats.total_bytes
    other_bytes = stats.external_bytes if stats.other_processes_bytes is None else stats.other_processes_bytes
    is_oom_cause = context.fatal_oom and rank_causes(stats)[0] is Cause.OTHER_PROCESS
    is_reported = is_oom_cause and stats.other_libraries_bytes <= other_bytes  # by `check_fatal_oom`
    if not is_reported and total_bytes and other_bytes >= _INFO_FRACTION * total_bytes:
        qualifier = "at least " if stats.other_processes_bytes is None else ""
        yield Finding(
            Cause.OTHER_PROCESS.value,
            Severity.WARNING if other_bytes >= _WARNING_FRACTION * total_bytes else Severity.INFO,
            f"Other processes hold {qualifier}{format_bytes(other_bytes)} of {context.device.name}",
            f"That is {other_bytes / total_bytes:.0%} of its memory.{format_other_processes(context.device.processes)}",
            "Stop them, move the desktop to another GPU, or select another GPU with CUDA_VISIBLE_DEVICES.",
            other_bytes,
            event=context.focus.event,
        )


def check_colocated_pools(context: RuleContext) -> Iterator[Finding]:
    for pool in context.profile.colocated_profiles:
        if grown_bytes := _replay_with_growth(pool):
            unused_bytes = pool.peak_reserved_bytes - grown_bytes
            yield Finding(
                "pool_taken_up_front",
                context.get_severity(unused_bytes),
                f"This process preallocated {format_bytes(pool.peak_reserved_bytes)} for {pool.device.name}",
                f"That pool used at most {format_bytes(pool.peak_allocated_bytes)} ({pool.device.allocator.settings}), "
                f"and left only {format_bytes(context.available_bytes)} for {context.device.name}.",
                _format_growth_fix(pool, grown_bytes),
                unused_bytes,
                event=context.focus.event,
            )


def check_preallocated_pool(context: RuleContext) -> Iterator[Finding]:
    profile = context.profile
    if context.fatal_oom or profile.colocated_profiles or context.device.limit_bytes:
        return
    if grown_bytes := _replay_with_growth(profile):
        yield Finding(
            "pool_taken_up_front",
            Severity.INFO,
            f"nvidia-smi shows a preallocated pool of {format_bytes(profile.peak_reserved_bytes)}",
            f"The run used {format_bytes(profile.peak_allocated_bytes)} of it. The rest affects only other programs.",
            _format_growth_fix(profile, grown_bytes),
            profile.peak_reserved_bytes - grown_bytes,
            event=context.focus.event,
            tab="Fragmentation",
        )


def _replay_with_growth(pool: DeviceProfile) -> int | None:
    """Return the size of a mostly unused pool with memory growth enabled, or None if that saves little."""
    allocator, reserved_bytes = pool.device.allocator, pool.peak_reserved_bytes
    # If growth is already enabled, the padding of a memory limit reserved the pool.
    is_preallocated = allocator.preallocates and allocator.settings != GROWTH_ON
    if not is_preallocated or pool.peak_allocated_bytes > _MAX_USED_POOL_FRACTION * reserved_bytes:
        return None
    replayer = pool.replayer
    gpu = GpuSpec(replayer.model.get_required_gpu_bytes(reserved_bytes, GROWTH_ON))
    result = replayer.run_replay(gpu, GROWTH_ON, replayer.sequence.truncate(MAX_CONFIRM_REQUESTS))
    grown_bytes = max(result.peak_reserved_bytes, pool.peak_allocated_bytes)  # the peak may be in a counters-only step
    return grown_bytes if result.is_successful and grown_bytes <= _MAX_GROWN_POOL_FRACTION * reserved_bytes else None


def _format_growth_fix(pool: DeviceProfile, grown_bytes: int) -> str:
    size = f"{'at least ' if pool.replayer.counters_only_peak_bytes else ''}{format_bytes(grown_bytes)}"
    instruction = get_recommendations(pool.device.framework).enable_growth
    return f"{instruction} In a replay with that setting, the pool grows to {size}."
