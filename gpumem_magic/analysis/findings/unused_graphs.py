"""The rule for activations that were saved for a backward pass that never ran."""

from collections.abc import Iterator

import numpy as np

from gpumem_magic.analysis.findings.finding import Finding
from gpumem_magic.analysis.findings.rule_context import RuleContext
from gpumem_magic.analysis.memory_state import select_live
from gpumem_magic.sizes import MIB, format_bytes
from gpumem_magic.trace.model import Category, Phase

_MIN_PEAK_FRACTION = 0.05
_MAX_PENDING_CALLS = 3  # a GAN makes this many before one backward pass, and an error may come first


def check_missing_backward(context: RuleContext) -> Iterator[Finding]:
    device, graphs = context.device, context.device.autograd_graphs
    if not len(graphs):
        return
    saved = device.allocations.take(device.allocations.category == Category.ACTIVATIONS)
    graph_rows = np.searchsorted(graphs.start_event, saved.alloc_event, side="right") - 1
    end_events = graphs.end_event[graph_rows]
    is_saved = (graph_rows >= 0) & (saved.alloc_event < end_events) & (saved.free_event >= end_events)
    saved, graph_rows = saved.take(is_saved), graph_rows[is_saved]

    starts = device.phases.start_event[device.phases.phase == Phase.BACKWARD]
    is_used = np.searchsorted(starts, saved.free_event, side="right") > np.searchsorted(starts, saved.alloc_event)
    block_counts = np.bincount(graph_rows, minlength=len(graphs))
    is_unused = (np.bincount(graph_rows, is_used, len(graphs)) == 0) & (block_counts > 1)
    if context.trace.error:
        is_pending = is_unused & (np.bincount(graph_rows, saved.free_event > context.focus.event, len(graphs)) > 0)
        if np.bincount(graphs.layer[is_pending], minlength=1).max() <= _MAX_PENDING_CALLS:
            is_unused &= ~is_pending

    # A call's last block is its result, which it also allocates without gradients.
    is_wasted = is_unused[graph_rows] & np.append(graph_rows[1:] == graph_rows[:-1], False)[: len(graph_rows)]
    wasted = saved.take(is_wasted)
    bytes_by_graph = np.bincount(graph_rows[is_wasted], wasted.size_bytes, len(graphs))
    largest_row, largest_bytes = int(bytes_by_graph.argmax()), int(bytes_by_graph.max())
    live_bytes = int(select_live(wasted, context.focus.event).size_bytes.sum())
    if max(largest_bytes, live_bytes) < max(MIB, _MIN_PEAK_FRACTION * context.profile.peak_allocated_bytes):
        return

    line = context.get_innermost_line(int(graphs.stack[largest_row]))
    if line is None:
        line = context.find_largest_line(saved.take(graph_rows == largest_row))
    model_name, call_count = context.trace.layers[graphs.layer[largest_row]].name, int(is_unused.sum())
    subject = f"{call_count:,} calls of {model_name} kept up to" if call_count > 1 else f"A call of {model_name} kept"
    evidence = f"{subject} {format_bytes(largest_bytes)} for gradients that were never computed."
    retained = context.find_retained_memory(select_live(wasted, int(device.sampled_events.event[-1])))
    referrer = retained.referrers[0] if retained else None
    if referrer:
        evidence += f" The autograd graphs are still held by {referrer}."
    yield Finding(
        "no_backward",
        context.get_severity(live_bytes),
        f"Activations were saved, but no backward pass followed{context.format_line_suffix(line)}",
        evidence,
        context.recommendations.disable_gradients,
        live_bytes or None,
        referrer,
        layer=model_name,
        line=line,
        event=int(graphs.end_event[largest_row]) - 1,
        tab="Source",
    )
