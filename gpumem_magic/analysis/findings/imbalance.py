"""Compare the memory usage and the available memory of a job's GPUs or ranks."""

from collections.abc import Iterator
from statistics import mean, median

from gpumem_magic.analysis.findings.finding import Finding, Severity
from gpumem_magic.analysis.findings.rule_context import RuleContext
from gpumem_magic.sizes import MIB, format_bytes
from gpumem_magic.trace.model import Category

_MIN_AVAILABLE_SPREAD_FRACTION = 0.05
_MIN_USAGE_SPREAD_FRACTION = 0.2
_MIN_USAGE_SPREAD_BYTES = 64 * MIB  # more than a library's workspace
_NEARLY_FULL_FRACTION = 0.8
_MAX_DESCRIBED_DEVICES = 4

_LAYER_FIX = "Move layers to a less loaded GPU (with device_map, lower this GPU's max_memory), or shard them with FSDP."
_BATCH_FIX = "Give each GPU equal work: the same batch size and sequence length, or the same number of layers."
_OTHER_FIX = (
    "Look for work that only this GPU does, such as evaluation, gathering results or loading without map_location."
)
_DATA_PARALLEL_HINT = (
    " DataParallel keeps the optimizer and the outputs on its first GPU; DistributedDataParallel does not."
)
_LABEL_AND_FIX = {
    Category.PARAMETERS: ("parameters", _LAYER_FIX),
    Category.OPTIMIZER: ("optimizer state", _LAYER_FIX),
    Category.GRADIENTS: ("gradients", _LAYER_FIX),
    Category.INPUTS: ("inputs", _BATCH_FIX),
    Category.ACTIVATIONS: ("activations", _BATCH_FIX),
    Category.TEMPORARIES: ("temporaries", _BATCH_FIX),
}


def check_device_balance(contexts: list[RuleContext]) -> Iterator[Finding]:
    """Yield at most one finding, for whichever differs more: memory usage or available memory."""
    exclusive = sorted(
        (context for context in contexts if not context.profile.colocated_profiles), key=_get_usage_bytes
    )
    # Compare each rank's most used GPU, because a single tensor on another GPU is not part of the workload.
    by_key = {
        context.device.name if context.device.rank is None else context.device.rank: context for context in exclusive
    }
    contexts = list(by_key.values())
    if len(contexts) < 2:
        return
    highest, lowest = max(contexts, key=_get_usage_bytes), min(contexts, key=_get_usage_bytes)
    usage_spread_bytes = _get_usage_bytes(highest) - _get_usage_bytes(lowest)
    available_sizes = [context.available_bytes for context in contexts if context.available_bytes]
    available_spread_bytes = max(available_sizes, default=0) - min(available_sizes, default=0)
    # A device that ran out of memory early has low usage for that reason alone.
    has_early_oom = lowest.fatal_oom or (not highest.fatal_oom and any(context.fatal_oom for context in contexts))
    min_spread_bytes = max(_MIN_USAGE_SPREAD_BYTES, _MIN_USAGE_SPREAD_FRACTION * _get_usage_bytes(highest))
    if usage_spread_bytes >= max(min_spread_bytes, available_spread_bytes) and not has_early_oom:
        yield _describe_imbalance(contexts, highest, lowest)
    elif available_sizes and available_spread_bytes >= _MIN_AVAILABLE_SPREAD_FRACTION * min(available_sizes):
        yield _describe_most_constrained([context for context in contexts if context.available_bytes])


def _get_usage_bytes(context: RuleContext) -> int:
    oom_bytes = context.focus.allocated_bytes + context.fatal_oom.requested_bytes if context.fatal_oom else 0
    return max(context.profile.peak_allocated_bytes, oom_bytes)


def _describe_imbalance(contexts: list[RuleContext], highest: RuleContext, lowest: RuleContext) -> Finding:
    usages = list(map(_get_usage_bytes, contexts))
    max_bytes, min_bytes = max(usages), min(usages)
    high_sizes, low_sizes = highest.focus.sum_by_category(), lowest.focus.sum_by_category()
    category = max(Category, key=lambda category: high_sizes[category] - low_sizes[category])
    label, fix = _LABEL_AND_FIX.get(category, ("other tensors", _OTHER_FIX))
    evidence = (
        f"It needs {format_bytes(max_bytes)}{' including the failed request' if highest.fatal_oom else ''}, "
        f"and {lowest.device.name} needs {format_bytes(min_bytes)}."
    )
    if len(contexts) > 2:
        evidence += f" The median of the {len(contexts):,} GPUs is {format_bytes(int(median(usages)))}."
    evidence += (
        f" They differ most in {label}: {format_bytes(high_sizes[category])} against "
        f"{format_bytes(low_sizes[category])}."
    )
    high_shapes, low_shapes = (context.get_input_shapes(context.focus.step) for context in (highest, lowest))
    if high_shapes and low_shapes and high_shapes != low_shapes:
        evidence += f" Their inputs are {high_shapes} against {low_shapes}."
    if highest.device.rank is None and high_sizes[Category.OPTIMIZER] and not low_sizes[Category.OPTIMIZER]:
        fix += _DATA_PARALLEL_HINT
    is_nearly_full = highest.available_bytes and max_bytes >= _NEARLY_FULL_FRACTION * highest.available_bytes
    return Finding(
        "imbalance",
        Severity.WARNING if highest.fatal_oom or is_nearly_full else Severity.INFO,
        f"{highest.device.name} needs {format_bytes(max_bytes - min_bytes)} more than {lowest.device.name}",
        evidence,
        fix,
        max_bytes - int(mean(usages)),
        step=highest.focus.step,
        device=highest.device.name,
        event=highest.focus.event,
    )


def _describe_most_constrained(contexts: list[RuleContext]) -> Finding:
    def get_headroom(context: RuleContext) -> tuple[bool, int]:
        return not context.fatal_oom, (context.available_bytes or 0) - context.profile.peak_allocated_bytes

    contexts = sorted(contexts, key=get_headroom)
    if len(contexts) > _MAX_DESCRIBED_DEVICES:
        del contexts[_MAX_DESCRIBED_DEVICES - 1 : -1]
    return Finding(
        "tightest_card",
        Severity.INFO,
        f"{contexts[0].device.name} is the most constrained GPU",
        " ".join(map(_format_device_usage, contexts)),
        "Every replica must fit the most constrained GPU, so free memory on it first or exclude it.",
        device=contexts[0].device.name,
        event=contexts[0].focus.event,
    )


def _format_device_usage(context: RuleContext) -> str:
    other_bytes = context.stats.other_processes_bytes
    display_bytes = sum(process.size_bytes or 0 for process in context.device.processes if process.is_graphics)
    used, available = map(format_bytes, (context.profile.peak_allocated_bytes, context.available_bytes))
    details = [
        f"{used} used of {available} available",
        f"other processes hold {format_bytes(other_bytes)}" if other_bytes else "",
        f"{format_bytes(display_bytes)} of that for the display" if display_bytes else "",
        context.device.allocator.settings,
    ]
    return f"{context.device.name}: {', '.join(filter(None, details))}."
