"""Diagnose a parsed out-of-memory message or log."""

from dataclasses import dataclass, field, replace

from gpumem_magic.analysis.oom_causes import (
    MAX_TYPICAL_CONTEXT_BYTES,
    MIN_EXTERNAL_FRACTION,
    Cause,
    MemoryStats,
    rank_causes,
)
from gpumem_magic.analysis.recommendations import HOST_RAM_FIX, Advice, build_advice, get_recommendations
from gpumem_magic.sizes import GIB, MIB, format_bytes
from gpumem_magic.trace.oom_message import MessageKind, OomMessage

_MIN_INVALID_BYTES = 1 << 60  # -1 prints above this: on Windows and WSL, the driver reports no per-process usage
_MIN_TYPICAL_POOL_BYTES = GIB // 2
_SMALL_POOL_FRACTION = 0.55  # of the GPU
_FRACTION_STEP = 0.05
_ROUNDING_BYTES = 10 * MIB
_MIN_CONTEXT_BYTES = 50 * MIB
_MODERATE_CONTEXT_BYTES = 600 * MIB  # also the usage of a driver and an idle display
_NVIDIA_SMI_CHECK = (
    "Run nvidia-smi just before the job. If the GPU is nearly full, the cause is another process; "
    "if it is empty, the cause is the job."
)


@dataclass(frozen=True)
class Diagnosis:
    causes: list[Cause]  # most likely first
    advice: Advice
    stats: MemoryStats = field(default_factory=MemoryStats)
    notes: list[str] = field(default_factory=list)


def diagnose_message(message: OomMessage, limit_bytes: int | None = None) -> Diagnosis:
    """`limit_bytes` is the active memory limit, which `message` reports as a cap on the physical GPU."""
    requested_bytes = message.fields.get("requested", message.implied_bytes)
    size_suffix = f" for {format_bytes(requested_bytes)}" if requested_bytes else ""
    notes = []
    match message.kind:
        case MessageKind.CACHING:
            stats = _apply_limit(_extract_caching_stats(message, requested_bytes), limit_bytes)
            diagnosis, notes = _diagnose_caching(message, stats), _list_platform_notes(message, stats)
        case MessageKind.POOL:
            diagnosis = _check_pool_size(_diagnose_pool(message, requested_bytes), message)
        case MessageKind.HOST:
            evidence = f"The request{size_suffix} was for host memory."
            diagnosis = Diagnosis([Cause.HOST_RAM], Advice(evidence, HOST_RAM_FIX))
        case MessageKind.WARNING:
            recovery = get_recommendations(message.framework).after_failed_allocation
            advice = Advice(f"A request{size_suffix} failed. {recovery}", "None is needed unless an error follows.")
            return Diagnosis([Cause.NOT_FATAL_WARNING], advice)
        case MessageKind.RETRY:
            advice = Advice(
                f"The driver failed a request{size_suffix}, and the pool retried with a smaller size. "
                "By itself, that is harmless.",
                "If an error follows, explain the whole log. Otherwise, run nvidia-smi to see what is using the GPU.",
            )
            diagnosis = Diagnosis([Cause.UNDETERMINED, Cause.NOT_FATAL_WARNING, Cause.OTHER_PROCESS], advice)
        case MessageKind.NO_STATISTICS:
            evidence = f"The error is from {message.subject} and has no memory statistics. A full GPU can cause it."
            diagnosis = Diagnosis(
                [Cause.UNDETERMINED, Cause.WORKING_SET_TOO_BIG, Cause.OTHER_PROCESS, Cause.DRIVER_FAILURE],
                Advice(evidence, _NVIDIA_SMI_CHECK),
            )
    if message.harmless_warnings:
        notes.append(f"These lines are only warnings: {'; '.join(message.harmless_warnings)}.")
    return replace(diagnosis, notes=[*diagnosis.notes, *notes])


def _extract_caching_stats(message: OomMessage, requested_bytes: int | None) -> MemoryStats:
    sizes = {name: value for name, value in message.fields.items() if type(value) is int and value < _MIN_INVALID_BYTES}
    total_bytes, free_bytes, allocated_bytes = sizes.get("total"), sizes.get("free"), sizes.get("allocated")
    if "other_allocations" in sizes:  # unified memory: the allowed size is the total
        return MemoryStats(requested_bytes, sizes.get("allowed"), (allocated_bytes or 0) + sizes["other_allocations"])
    cached_bytes = sizes.get("cached", sizes.get("reserved_unallocated"))
    if "reserved" in sizes and allocated_bytes is not None:
        cached_bytes = max(0, sizes["reserved"] - allocated_bytes)
    stats = MemoryStats(requested_bytes, total_bytes, allocated_bytes, cached_bytes, free_bytes, sizes.get("allowed"))
    stats = replace(stats, segment_reserve_bytes=sizes.get("segment_reserve"))
    processes = message.fields.get("processes", ())
    process_sizes = [process["bytes"] for process in processes if process["bytes"] < _MIN_INVALID_BYTES]
    own_bytes = sizes.get("this_process") or _infer_own_process_bytes(process_sizes, stats.reserved_bytes)
    if own_bytes is None or total_bytes is None or free_bytes is None:
        return stats
    if allocated_bytes is not None and cached_bytes is None:  # the message is truncated
        stats = replace(stats, cached_bytes=max(0, own_bytes - allocated_bytes - MAX_TYPICAL_CONTEXT_BYTES))
    if stats.reserved_bytes is not None:
        library_bytes = max(0, own_bytes - stats.reserved_bytes - MAX_TYPICAL_CONTEXT_BYTES)
        stats = replace(stats, other_libraries_bytes=library_bytes)
    other_bytes = total_bytes - free_bytes - own_bytes
    is_only_process = process_sizes in ([], [own_bytes]) and other_bytes < _MODERATE_CONTEXT_BYTES
    is_negligible = is_only_process or other_bytes < 3 * _ROUNDING_BYTES
    return replace(stats, other_processes_bytes=0 if is_negligible else other_bytes)


def _infer_own_process_bytes(process_sizes: list[int], reserved_bytes: int | None) -> int | None:
    """Return the smallest size that holds `reserved_bytes` and a CUDA context; in a container, no PID matches."""
    if reserved_bytes is None:
        return None
    candidates = [size for size in process_sizes if size >= reserved_bytes - _ROUNDING_BYTES]
    return min(candidates, key=lambda size: (size < reserved_bytes + _MIN_CONTEXT_BYTES, size), default=None)


def _apply_limit(stats: MemoryStats, limit_bytes: int | None) -> MemoryStats:
    if not limit_bytes or stats.reserved_bytes is None or stats.free_bytes is None:
        return stats
    unused_bytes = max(0, (stats.cap_bytes or limit_bytes) - stats.reserved_bytes)
    if stats.free_bytes < unused_bytes:
        return stats
    return replace(stats, total_bytes=limit_bytes, free_bytes=unused_bytes, cap_bytes=None, other_processes_bytes=0)


def _diagnose_caching(message: OomMessage, stats: MemoryStats) -> Diagnosis:
    causes = rank_causes(stats)
    advice = build_advice(causes[0], stats, message.framework)
    if causes[0] is Cause.UNDETERMINED:
        return _diagnose_incomplete(causes, advice.fix, stats)
    if causes[0] is Cause.WORKING_SET_TOO_BIG and _may_have_unlisted_processes(stats):
        return Diagnosis([*causes, Cause.OTHER_PROCESS], advice, stats)
    is_windows = message.fields.get("this_process", 0) >= _MIN_INVALID_BYTES
    if causes[0] is not Cause.DRIVER_FAILURE or not message.may_hide_cap or is_windows:
        return Diagnosis(causes, advice, stats)
    check = "Search the code and its libraries for set_per_process_memory_fraction, which some versions do not print."
    if fraction := _infer_memory_fraction(stats):
        evidence = (
            f"{format_bytes(stats.free_bytes)} was free, so the GPU was not full. "
            f"The allocator stopped exactly where a memory fraction of {fraction:.2g} would stop it."
        )
        return Diagnosis([Cause.UNDETERMINED, Cause.CAP, Cause.DRIVER_FAILURE], Advice(evidence, check), stats)
    return Diagnosis([*causes, Cause.CAP], advice, stats, [check])


def _diagnose_incomplete(causes: list[Cause], fix: str, stats: MemoryStats) -> Diagnosis:
    if stats.requested_bytes is None or not stats.total_bytes or stats.reserved_bytes is None:
        evidence = "The message is truncated, or does not give the allocated and free memory."
    else:
        evidence = (
            f"The job had reserved {format_bytes(stats.reserved_bytes)} of {format_bytes(stats.total_bytes)} and "
            f"requested {format_bytes(stats.requested_bytes)}. The message does not say how much was free."
        )
        if stats.reserved_bytes + stats.requested_bytes + MAX_TYPICAL_CONTEXT_BYTES <= stats.total_bytes:
            causes = [Cause.UNDETERMINED, Cause.OTHER_PROCESS, Cause.DRIVER_FAILURE]
            fix = "Check whether another process fills the GPU. If none does, the driver limits the size of a request."
    return Diagnosis(causes, Advice(evidence, fix), stats)


def _may_have_unlisted_processes(stats: MemoryStats) -> bool:
    """Whether no process is listed, although the non-allocator memory is large enough to have caused the OOM."""
    excess_bytes = (stats.non_allocator_bytes or 0) - _MODERATE_CONTEXT_BYTES
    threshold_bytes = max(stats.shortfall_bytes, MIN_EXTERNAL_FRACTION * (stats.total_bytes or 0))
    return stats.other_processes_bytes is None and excess_bytes >= threshold_bytes


def _list_platform_notes(message: OomMessage, stats: MemoryStats) -> list[str]:
    if "other_allocations" in message.fields:
        return [
            "On MPS, GPU memory is the fraction of RAM that PYTORCH_MPS_HIGH_WATERMARK_RATIO allows. Of the allocated "
            f"memory, {format_bytes(message.fields['other_allocations'])} is Metal's own and not tensors."
        ]
    if stats.total_bytes and (stats.reserved_bytes or 0) > stats.total_bytes:
        return ["More is reserved than the GPU has: the driver had spilled into host memory, as it does on Windows."]
    return []


def _infer_memory_fraction(stats: MemoryStats) -> float | None:
    """Return a round fraction between reserved and reserved plus requested, if that range is too narrow for chance."""
    if stats.reserved_bytes is None or not stats.total_bytes or not stats.requested_bytes:
        return None
    lower = (stats.reserved_bytes - _ROUNDING_BYTES) / stats.total_bytes
    upper = (stats.reserved_bytes + stats.requested_bytes + 3 * _ROUNDING_BYTES) / stats.total_bytes
    fraction = upper // _FRACTION_STEP * _FRACTION_STEP
    return fraction if lower <= fraction and upper - lower < _FRACTION_STEP / 4 else None


def _diagnose_pool(message: OomMessage, requested_bytes: int | None) -> Diagnosis:
    pool_limit_bytes = message.fields.get("total")
    total_bytes = pool_limit_bytes or message.pool_bytes
    allocated_bytes = message.fields.get("allocated", message.pool_used_bytes)
    stats = MemoryStats(requested_bytes, pool_limit_bytes, allocated_bytes)
    if total_bytes and allocated_bytes is not None:
        reserved_bytes = max(allocated_bytes, message.pool_bytes or total_bytes)
        # If the request fits the unreserved part of the pool, the driver failed to provide that part.
        denied_bytes = total_bytes - reserved_bytes if reserved_bytes + (requested_bytes or 0) <= total_bytes else 0
        stats = replace(
            stats,
            total_bytes=total_bytes,
            cached_bytes=reserved_bytes - allocated_bytes,
            free_bytes=max(0, total_bytes - reserved_bytes - denied_bytes),
            other_processes_bytes=denied_bytes,
        )
    causes = rank_causes(stats)
    if not pool_limit_bytes and causes[0] is Cause.TOO_LARGE_FOR_GPU and total_bytes:  # the bins are a lower bound
        causes = rank_causes(MemoryStats(requested_bytes))
    if causes[0] is not Cause.UNDETERMINED:
        advice = build_advice(causes[0], stats, message.framework, device_noun="pool" if pool_limit_bytes else "GPU")
        return Diagnosis(causes, advice, stats)
    evidence = (
        "The text does not say how many bytes were requested."
        if requested_bytes is None
        else f"A request of {format_bytes(requested_bytes)} failed, but the text lacks the pool's size or state."
    )
    check = "Explain the whole log, including its Limit and InUse lines, or run the cell again under %%gpumem."
    return Diagnosis(causes, Advice(evidence, check), stats)


def _check_pool_size(diagnosis: Diagnosis, message: OomMessage) -> Diagnosis:
    """Revise `diagnosis` if the pool is much smaller than the GPU."""
    pool_bytes, gpu_bytes, gpu_free_bytes = message.fields.get("total"), message.gpu_bytes, message.gpu_free_bytes
    if not pool_bytes or (diagnosis.stats.requested_bytes or 0) > (gpu_bytes or 64 * GIB):
        return diagnosis
    is_tiny = pool_bytes < max(_MIN_TYPICAL_POOL_BYTES, 0.15 * (gpu_bytes or 0))
    is_small = is_tiny or (
        gpu_bytes is not None and pool_bytes < min(_SMALL_POOL_FRACTION * gpu_bytes, gpu_bytes - 2.5 * GIB)
    )
    is_capped = message.mentions_memory_fraction or pool_bytes < _SMALL_POOL_FRACTION * (gpu_free_bytes or 0)
    setting = get_recommendations(message.framework).cap_setting
    if not is_small and not is_capped:
        note = (
            f"If the GPU has far more than this pool's {format_bytes(pool_bytes)}, another process held the rest "
            f"at startup, or {setting} made the pool smaller."
        )
        return diagnosis if gpu_bytes else replace(diagnosis, notes=[note])
    summary = f"TensorFlow's pool is only {format_bytes(pool_bytes)}"
    if gpu_bytes:
        summary += f" of the GPU's {format_bytes(gpu_bytes)}"
    if is_capped:
        evidence = f"{summary}: the memory fraction shrinks the pool and saves no memory. {diagnosis.advice.evidence}"
        causes, advice = [Cause.CAP], Advice(evidence, f"Remove {setting}.")
    elif is_tiny or gpu_free_bytes is not None:
        evidence = f"{summary}: it takes the memory that is free at startup, unless {setting} sets a lower limit."
        causes, advice = [Cause.OTHER_PROCESS, Cause.CAP], Advice(evidence, _NVIDIA_SMI_CHECK)
    else:
        note = f"{summary}: {setting} made it smaller, or another process held the rest at startup."
        return replace(diagnosis, causes=[*diagnosis.causes, Cause.CAP, Cause.OTHER_PROCESS], notes=[note])
    excluded = (*causes, Cause.UNDETERMINED, Cause.TOO_LARGE_FOR_GPU)
    remaining = [cause for cause in diagnosis.causes if cause not in excluded]
    return replace(diagnosis, causes=causes + remaining[:1], advice=advice)
