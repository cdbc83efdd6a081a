"""The text of `%gpumem_who` and `%gpumem_free`."""

from collections.abc import Iterator

from gpumem_magic.analysis.formatting import (
    MIN_ACCUMULATED_MODELS,
    format_process,
    format_retained_memory,
    join_with_and,
)
from gpumem_magic.analysis.recommendations import get_recommendations
from gpumem_magic.printable import replace_unprintable
from gpumem_magic.report.text_layout import format_size_row, wrap_paragraph
from gpumem_magic.sizes import MIB, format_bytes
from gpumem_magic.trace.usage import AllocatorUsage, DeviceUsage, ReleasedReferences

_MAX_RETAINED_ROWS = 12
_MAX_PROCESS_ROWS = 8
_INDENT = " " * 6


def format_device_usage(usages: list[DeviceUsage], *, is_complete: bool) -> str:
    """`is_complete` is False if the referrer search timed out."""
    if not usages:
        return "No GPU is in use here, and NVML lists none."
    paragraphs = [paragraph for usage in usages for paragraph in _format_device(usage, is_complete=is_complete)]
    if not is_complete:
        paragraphs.append("The search timed out, so some variables may be missing.")
    return replace_unprintable("\n\n".join(paragraphs))


def format_release(release: ReleasedReferences, before: list[AllocatorUsage], after: list[AllocatorUsage]) -> str:
    pairs = list(zip(before, after, strict=False))
    lines = [f"Dropped {join_with_and(release.dropped)}."] if release.dropped else []
    if release.pruned:
        names = join_with_and(release.pruned)
        lines.append(f"Removed the GPU tensors and graphs from {names}, and kept the other values.")
    if not lines and any(new.allocated_bytes < old.allocated_bytes for old, new in pairs):
        lines = ["Collected garbage, such as the tracebacks of earlier errors."]
    lines = lines or ["No cached output or traceback held 1 MiB of GPU memory or more."]
    for old, new in pairs:
        released = format_bytes(max(0, old.allocated_bytes - new.allocated_bytes))
        returned = f"{format_bytes(max(0, old.reserved_bytes - new.reserved_bytes))} returned to the GPU"
        lines.append(
            f"{new.device}: {released} of tensors released, and "
            f"{'the pool stays reserved until a restart' if new.preallocates else returned}. "
            f"{format_bytes(new.allocated_bytes)} is still allocated"
            f"{'; see %gpumem_who' if new.allocated_bytes else ''}."
        )
    return "\n".join(lines)


def _format_device(usage: DeviceUsage, *, is_complete: bool) -> list[str]:
    """Return the device's table and its hints, as paragraphs."""
    rows = [row for allocator in usage.allocators for row in _format_allocator_rows(allocator)]
    rows += _format_non_allocator_rows(usage)
    limit_bytes = next((allocator.limit_bytes for allocator in usage.allocators if allocator.limit_bytes), None)
    title = f"{usage.title}, {format_bytes(usage.total_bytes)}"
    if usage.non_allocator_bytes is not None:
        used_bytes = usage.non_allocator_bytes + sum(allocator.reserved_bytes for allocator in usage.allocators)
        title += f": {format_bytes(used_bytes)} in use"
        rows.append(format_size_row("free on the real GPU" if limit_bytes else "free", usage.total_bytes - used_bytes))
    if limit_bytes:
        title += f"; limited to {format_bytes(limit_bytes)}"
    hints = [hint for allocator in usage.allocators for hint in _iter_hints(allocator, usage, is_complete=is_complete)]
    process_bytes = sum(process.size_bytes or 0 for process in usage.processes)
    if usage.cuda_context_bytes is None and process_bytes > (usage.non_allocator_bytes or process_bytes):
        hints.append("The listed processes add up to more because, in a container, the list includes this process.")
    return ["\n".join([title, *rows]), *map(wrap_paragraph, hints)]


def _format_allocator_rows(allocator: AllocatorUsage) -> list[str]:
    largest = allocator.retained_memory[:_MAX_RETAINED_ROWS]
    breakdown = [
        *((format_retained_memory(retained), retained.size_bytes) for retained in largest),
        ("other variables", allocator.traced_bytes - sum(retained.size_bytes for retained in largest)),
        ("cuBLAS workspace", allocator.workspace_bytes),
        ("not traced: held by libraries, or lost to rounding", allocator.untraced_bytes),
    ]
    cache_label = "unused pool, reserved up front" if allocator.preallocates else "cache, free for reuse"
    return [
        format_size_row(f"allocated on {allocator.device}", allocator.allocated_bytes),
        *(_INDENT + format_size_row(label, size_bytes) for label, size_bytes in breakdown if size_bytes),
        format_size_row(f"{allocator.device}'s {cache_label}", allocator.reserved_bytes - allocator.allocated_bytes),
    ]


def _format_non_allocator_rows(usage: DeviceUsage) -> list[str]:
    context_bytes, total_bytes = usage.cuda_context_bytes, usage.non_allocator_bytes
    if context_bytes is None or total_bytes is None:
        rows = [format_size_row("this process's CUDA context, and other processes", total_bytes)]
    else:
        rows = [format_size_row("this process's CUDA context and libraries", context_bytes)] if context_bytes else []
        label = "driver-reserved memory and other processes" if usage.includes_driver_reserved else "other processes"
        rows.append(format_size_row(label, total_bytes - context_bytes))
    processes = usage.processes[:_MAX_PROCESS_ROWS]
    return rows + [_INDENT + format_size_row(format_process(process), process.size_bytes) for process in processes]


def _iter_hints(allocator: AllocatorUsage, usage: DeviceUsage, *, is_complete: bool) -> Iterator[str]:
    groups, recommendations = allocator.retained_memory, get_recommendations(allocator.framework)
    if ipython_bytes := sum(group.size_bytes for group in groups if group.is_ipython_only):
        verb = "holds" if is_complete else "seems to hold"
        yield f"Only IPython {verb} {format_bytes(ipython_bytes)}; %gpumem_free releases it."
    if garbage_bytes := sum(group.size_bytes for group in groups if group.is_garbage):
        yield (
            f"{format_bytes(garbage_bytes)} is garbage that Python has not collected yet, such as an earlier error's "
            "traceback; gc.collect() or %gpumem_free releases it."
        )
    if orphaned := [group for group in groups if group.is_orphaned]:
        yield (
            f"{join_with_and([group.referrers[0] for group in orphaned])}: an optimizer keeps "
            f"{format_bytes(sum(group.size_bytes for group in orphaned))} of an old model's weights and state. "
            "Delete it, or create a new optimizer for the current model."
        )
    if models := next((group for group in groups if group.model_count >= MIN_ACCUMULATED_MODELS), None):
        yield (
            f"{models.model_count:,} models are alive in {models.referrers[0]}. "
            f"If you no longer need them, keep only their results.{recommendations.release_models}"
        )
    cached_bytes = allocator.reserved_bytes - allocator.allocated_bytes
    if allocator.preallocates and cached_bytes > allocator.allocated_bytes:
        reserved = format_bytes(allocator.reserved_bytes)
        yield f"This process reserved {reserved} up front. {recommendations.enable_growth}"
    elif cached_bytes + (usage.cuda_context_bytes or 0) > 2 * allocator.allocated_bytes and ipython_bytes < MIB:
        yield (
            "nvidia-smi also counts the cache and the CUDA context. Neither is a leak: "
            "the cache is reused, and the CUDA context stays until the kernel exits."
        )
