"""The rule for one step that needs far more memory than the others."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from gpumem_magic.analysis.detailed_steps import get_comparable_peaks
from gpumem_magic.analysis.findings.finding import Finding, Severity
from gpumem_magic.analysis.findings.rule_context import RuleContext
from gpumem_magic.analysis.formatting import format_named_sizes
from gpumem_magic.analysis.memory_state import select_live
from gpumem_magic.analysis.timeline import parse_dimensions
from gpumem_magic.sizes import MIB, format_bytes
from gpumem_magic.trace.model import UNKNOWN_PEAK, Allocations, Category

_MIN_OTHER_STEPS = 3
_MIN_RATIO_TO_P95 = 2
_MIN_RATIO_TO_MEDIAN = 3
_MIN_RATIO_TO_MAX_AT_OOM = 1.5
_MIN_LENGTH_RATIO = 1.2  # to the median length
_MIN_EXCESS_BYTES = 16 * MIB
_MIN_EXCESS_FRACTION = 0.2
_RECENT_STEP_FRACTION = 0.05


class _InputLengths(NamedTuple):
    """The input dimension in which a step is an outlier."""

    median: int
    outlier: int
    max_other: int


class _Outlier(NamedTuple):
    row: int
    peak_bytes: int  # including the failed request
    excess_bytes: int
    lengths: _InputLengths | None
    event: int
    allocations: Allocations  # allocated by the step and live at `event`


def check_outlier_step(context: RuleContext) -> Iterator[Finding]:
    if not (outlier := _find_outlier(context)):
        return
    (row, peak_bytes, excess_bytes, lengths, event, allocations), oom = outlier, context.fatal_oom
    step, largest_bytes = row + 1, int(allocations.size_bytes.max(initial=0))
    line = None
    if oom and oom.requested_bytes >= largest_bytes:
        line, largest_bytes = context.get_innermost_line(oom.stack), oom.requested_bytes
    elif len(allocations):
        line = context.get_innermost_line(int(allocations.stack[allocations.size_bytes.argmax()]))
    layers = context.find_largest_layers(allocations) if lengths else []
    evidence = (
        f"It needed {'at least ' if oom else ''}{format_bytes(peak_bytes)}, "
        f"while a typical step needs {format_bytes(peak_bytes - excess_bytes)}."
    )
    if lengths:
        title = f"Step {step:,} has an oversized input, {context.get_input_shapes(step)}"
        evidence += (
            f" Its length of {lengths.outlier:,} is {lengths.outlier / lengths.median:.1f} times the median, "
            f"and no other is over {lengths.max_other:,}."
        )
        if layers:
            evidence += f" The peak grows most in {format_named_sizes(layers)}."
        fix = "Skip or truncate such inputs, or use a smaller batch size for them."
    else:
        title = f"Step {step:,} needs far more memory than the others"
        fix = "Record with --full to see its requests, and check what is different about that step."
        if largest_bytes:  # a counters-only step has no requests
            evidence += f" Its largest request was {format_bytes(largest_bytes)}{context.format_line_suffix(line)}."
            evidence += context.format_broadcast_hint(step, largest_bytes)
            fix = "Check the shapes on that line, and what is different about that step."
    if not context.growth and not _has_counters_only_growth(context):
        evidence += " Memory between steps is constant, so nothing leaks."
    yield Finding(
        "outlier_step",
        Severity.ERROR if oom else Severity.WARNING,
        title,
        evidence,
        fix,
        step=step,
        layer=layers[0][0] if layers else None,
        line=line,
        event=event,
        tab="Steps",
    )


def _has_counters_only_growth(context: RuleContext) -> bool:
    """Detect growth in counters-only steps that is too recent or too irregular for a leak finding."""
    end_bytes = context.device.steps.end_allocated_bytes[1 : -1 if context.fatal_oom else None]  # an OOM ends mid-pass
    recent_bytes = end_bytes[-max(1, int(_RECENT_STEP_FRACTION * len(end_bytes))) :]
    baseline_bytes = np.percentile(end_bytes[: len(end_bytes) // 2 + 1], 95)  # it includes a batch of varying size
    return bool(len(context.device.counters_only_ranges) and recent_bytes.min() > baseline_bytes + MIB)


def _find_outlier(context: RuleContext) -> _Outlier | None:
    steps, focus, oom = context.device.steps, context.focus, context.fatal_oom
    if len(steps) <= _MIN_OTHER_STEPS or (oom and not focus.step):
        return None
    has_leak, peaks = context.growth is not None, get_comparable_peaks(context.device)
    baselines = np.append(steps.end_allocated_bytes[0], steps.end_allocated_bytes[:-1])
    usages = peaks - (baselines if has_leak else np.minimum(baselines, int(np.median(baselines))))
    row = focus.step - 1 if oom and focus.step else int(usages.argmax())
    is_other = (peaks != UNKNOWN_PEAK) & (np.arange(len(steps)) != row)
    if not is_other.any():
        return None
    event, peak_bytes = int(steps.peak_event[row]), int(peaks[row])
    if oom:
        event, peak_bytes = focus.event, max(peak_bytes, focus.allocated_bytes + oom.requested_bytes)
    live = select_live(context.device.allocations, event)
    allocations = live.take(live.alloc_event >= steps.start_event[row])
    is_new_state = np.isin(allocations.category, (Category.PARAMETERS, Category.OPTIMIZER))
    is_new_state &= allocations.free_event > steps.end_event[row]
    usage_bytes = int(usages[row] + peak_bytes - peaks[row] - allocations.size_bytes[is_new_state].sum())
    other_usages, lengths = usages[is_other], _find_outlier_dimension(context, row)
    median_bytes, p95_bytes = int(np.median(other_usages)), np.quantile(other_usages, 0.95, method="higher")
    if oom:  # the step did not finish, so `usage_bytes` is a lower bound
        is_outlier = lengths is not None or usage_bytes >= _MIN_RATIO_TO_MAX_AT_OOM * other_usages.max()
    else:
        is_outlier = usage_bytes >= max(_MIN_RATIO_TO_P95 * p95_bytes, _MIN_RATIO_TO_MEDIAN * median_bytes)
    excess_bytes = usage_bytes - median_bytes
    if not has_leak and not oom:  # a step that only starts from a lower baseline needs no more than the others
        excess_bytes = min(excess_bytes, peak_bytes - int(np.median(peaks[is_other])))
    is_significant = excess_bytes >= max(_MIN_EXCESS_BYTES, _MIN_EXCESS_FRACTION * peak_bytes)
    is_warm_up = lengths is None and (row == 0 or is_new_state.sum() > 1)  # libraries autotune kernels then
    is_prefill = lengths is not None and lengths.median == 1 and not oom  # decoding then takes one token per step
    is_leak_concatenation = has_leak and lengths is None and row == len(steps) - 1
    if not is_outlier or not is_significant or is_warm_up or is_prefill or is_leak_concatenation:
        return None
    return _Outlier(row, peak_bytes, excess_bytes, lengths, event, allocations)


def _find_outlier_dimension(context: RuleContext, row: int) -> _InputLengths | None:
    if not (dimension_count := len(parse_dimensions(context.get_input_shapes(row + 1)))):
        return None
    distinct_shapes = [
        dimensions if len(dimensions) == dimension_count else [0] * dimension_count
        for dimensions in map(parse_dimensions, context.device.input_shapes)
    ]
    table = np.array(distinct_shapes, dtype=np.int64)[context.device.steps.input_shapes]
    medians = np.median(table, axis=0).clip(1)
    column = int((table[row] / medians).argmax())
    length, max_other = int(table[row, column]), int(np.delete(table[:, column], row).max())
    is_longest = length > max_other if context.fatal_oom else length >= max_other
    if not is_longest or length < _MIN_LENGTH_RATIO * medians[column]:
        return None
    return _InputLengths(int(medians[column]), length, max_other)
