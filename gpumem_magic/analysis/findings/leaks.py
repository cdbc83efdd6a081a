"""Rules for memory that accumulates, with each step or outside the steps."""

import re
from collections.abc import Iterator

import numpy as np

from gpumem_magic.analysis.detailed_steps import get_detailed_step_mask
from gpumem_magic.analysis.findings.finding import Finding, Severity
from gpumem_magic.analysis.findings.growth import Growth, get_final_event, get_origin_keys, select_retained
from gpumem_magic.analysis.findings.rule_context import RuleContext
from gpumem_magic.analysis.formatting import format_named_sizes
from gpumem_magic.analysis.oom_causes import Cause, rank_causes
from gpumem_magic.analysis.persistent_memory import select_final_allocations
from gpumem_magic.analysis.timeline import get_step_numbers
from gpumem_magic.sizes import MIB, format_bytes
from gpumem_magic.trace.model import NEVER_FREED, NO_LAYER, Allocations, Phase, RetainedMemory

_MIN_ACCUMULATED_TENSORS = 5
_MIN_FRACTION = 0.1
_WARNING_BYTES_PER_STEP = MIB
_WARNING_STEPS_UNTIL_OOM = 100_000
_CACHE_FIX = "A key-value cache is expected to grow. To limit it, reduce the sequence length or the batch size."


def check_step_growth(context: RuleContext) -> Iterator[Finding]:
    if not context.growth:
        return
    (accumulated, bytes_per_step), profile, steps = context.growth, context.profile, context.device.steps
    retained = _find_retained_by_origin(context, accumulated)
    if retained and retained.is_garbage:  # reported by `check_uncollected_garbage`
        return
    referrer = retained.referrers[0] if retained else None
    total_bytes, layers = int(accumulated.size_bytes.sum()), context.find_largest_layers(accumulated, 2)
    is_last_detailed = get_detailed_step_mask(context.device)[-1]
    peak_bytes = int(steps.peak_allocated_bytes[-1]) if is_last_detailed else profile.peak_allocated_bytes
    steps_until_oom = context.available_bytes and max(0, context.available_bytes - peak_bytes) // bytes_per_step
    line, locations = _locate_source(context, accumulated, referrer)
    evidence = f"{format_bytes(total_bytes)} has accumulated in {len(steps):,} steps{locations}."
    if layers:
        evidence += f" Most of it is in {format_named_sizes(layers)}."
    if retained and 2 * retained.graph_bytes > retained.size_bytes:
        evidence += " The stored tensors keep their autograd graphs alive, with all their activations."
    if steps_until_oom is not None and not context.fatal_oom:
        evidence += f" At this rate the GPU runs out of memory in about {steps_until_oom:,} more steps."
    has_gradients = profile.has_backward or len(context.device.autograd_graphs) > 0
    is_cache = not has_gradients and _is_kv_cache(context, context.growth)
    is_fast = bytes_per_step >= _WARNING_BYTES_PER_STEP or 0 < (steps_until_oom or 0) < _WARNING_STEPS_UNTIL_OOM
    # Inference, such as Keras's predict, collects its results and frees them when it returns.
    is_persistent = has_gradients or (accumulated.free_event == NEVER_FREED).any() or referrer
    is_warning = is_fast and is_persistent and not is_cache
    yield Finding(
        "growing_cache" if is_cache else "leak",
        context.get_severity(total_bytes, Severity.WARNING if is_warning else Severity.INFO),
        f"{'A cache' if is_cache else 'Memory'} grows by {format_bytes(bytes_per_step)} per step"
        + (f", held by {referrer}" if referrer else ""),
        evidence,
        _CACHE_FIX if is_cache else context.recommendations.store_host_values,
        total_bytes,
        referrer,
        step=len(steps),
        layer=layers[0][0] if layers else None,
        line=line,
        event=get_final_event(profile),
        tab="Steps",
    )


def check_accumulation_outside_steps(context: RuleContext) -> Iterator[Finding]:
    """For example, validation outputs. Tensors without a layer may be a data set, so they count only after an OOM."""
    device, graphs = context.device, context.device.autograd_graphs
    event = context.focus.event if context.fatal_oom else int(device.sampled_events.event[-1])
    live = select_retained(device, event)
    started, ended = (
        np.searchsorted(edge, live.alloc_event, "right") for edge in (graphs.start_event, graphs.end_event)
    )
    live = live.take((get_step_numbers(device, live.alloc_event) == 0) & (started <= ended))
    _, origin, counts = np.unique(get_origin_keys(context.trace, live), return_inverse=True, return_counts=True)
    sizes = np.bincount(origin, live.size_bytes * (counts[origin] >= _MIN_ACCUMULATED_TENSORS), 1)
    accumulated, total_bytes = live.take(origin == sizes.argmax()), int(sizes.max())
    if not total_bytes or not accumulated.stack[0]:
        return
    # An imported file's layers are functions, which can also load a data set.
    is_output = accumulated.layer[0] != NO_LAYER and (
        device.source != "imported" or accumulated.phase[0] == Phase.FORWARD
    )
    severity = context.get_severity(total_bytes)
    if is_output:
        is_significant = (
            severity is Severity.ERROR or total_bytes >= _MIN_FRACTION * context.profile.peak_allocated_bytes
        )
    else:
        is_significant = severity is Severity.ERROR and rank_causes(context.stats)[0] is Cause.WORKING_SET_TOO_BIG
    if not is_significant:
        return
    retained = _find_retained_by_origin(context, accumulated)
    if retained and retained.is_garbage:
        return
    referrer = retained.referrers[0] if retained else None
    line, locations = _locate_source(context, accumulated, referrer)
    yield Finding(
        "leak" if is_output else "piled_tensors",
        severity if is_output else Severity.WARNING,
        f"{len(accumulated):,} tensors have accumulated" + (f", held by {referrer}" if referrer else ""),
        f"Each takes about {format_bytes(total_bytes // len(accumulated))}{locations}.",
        context.recommendations.store_host_values,
        total_bytes,
        referrer,
        layer=context.trace.layers[accumulated.layer[0]].name or None,
        line=line,
        event=event,
        tab="Source",
    )


def _find_retained_by_origin(context: RuleContext, allocations: Allocations) -> RetainedMemory | None:
    """Match by origin: the referrer search runs at the end, when a tensor may have been replaced by a similar one."""
    final = select_final_allocations(context.device)
    similar = final.take(np.isin(get_origin_keys(context.trace, final), get_origin_keys(context.trace, allocations)))
    retained = context.find_retained_memory(similar)
    # If the search cannot reach the actual referrer, the best match may hold only a few of the tensors.
    return retained if retained and retained.size_bytes >= _MIN_FRACTION * similar.size_bytes.sum() else None


def _locate_source(context: RuleContext, allocations: Allocations, referrer: str | None) -> tuple[int | None, str]:
    """Return the line to highlight, and a suffix that names the lines that allocate and store `allocations`."""
    graphs, event = context.device.autograd_graphs, allocations.alloc_event[allocations.size_bytes.argmax()]
    call_stacks = graphs.stack[(graphs.start_event <= event) & (event < graphs.end_event)]
    if len(call_stacks) and call_stacks[0]:  # for a whole autograd graph, use the line that called the model
        allocating_line = context.get_innermost_line(int(call_stacks[0]))
    else:
        allocating_line = context.find_largest_line(allocations)
    storing_line = _find_storing_line(context, referrer)
    suffix = ""
    if allocating_line not in (None, storing_line):
        suffix = f", allocated{context.format_line_suffix(allocating_line)}"
    if storing_line is None:
        return allocating_line, suffix
    return storing_line, f"{suffix}, stored{context.format_line_suffix(storing_line)}"


def _find_storing_line(context: RuleContext, referrer: str | None) -> int | None:
    """Search the source text, because storing a reference allocates nothing and so has no event."""
    if not (variable := re.match(r"\w+", referrer or "")):
        return None
    pattern = re.compile(rf"\b{variable[0]}\b[^=#\s]*(?:\.(?:append|extend|add)\(|\s*\+=|\]\s*=[^=])")
    return next((index for index, line in enumerate(context.trace.lines) if pattern.search(line.text)), None)


def _is_kv_cache(context: RuleContext, growth: Growth) -> bool:
    """Generation stores tensors from inside the model and reads them again, so each step's transient memory grows."""
    layers, steps = np.unique(growth.allocations.layer[growth.allocations.layer != NO_LAYER]), context.device.steps
    transient_bytes = (steps.peak_allocated_bytes - steps.end_allocated_bytes)[1:-1]
    known_rows = np.flatnonzero(transient_bytes >= 0)
    transient_bytes = transient_bytes[known_rows[0] : known_rows[-1] + 1] if len(known_rows) else np.zeros(1, np.int64)
    is_read_again = transient_bytes[-1] - transient_bytes[0] >= growth.bytes_per_step * (len(transient_bytes) - 1) / 4
    return len(layers) > 1 or bool(len(layers) and is_read_again)
