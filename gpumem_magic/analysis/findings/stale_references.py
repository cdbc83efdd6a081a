"""Rules for memory that is still referenced but no longer used."""

from collections.abc import Iterator

import numpy as np

from gpumem_magic.analysis.findings.finding import Finding, Severity
from gpumem_magic.analysis.findings.rule_context import RuleContext
from gpumem_magic.analysis.formatting import MIN_ACCUMULATED_MODELS, join_with_and
from gpumem_magic.analysis.persistent_memory import compute_idle_state_bytes, find_garbage_candidates
from gpumem_magic.sizes import MIB, format_bytes
from gpumem_magic.trace.model import Category, RetainedMemory

_MIN_PEAK_FRACTION = 0.05


def check_ipython_references(context: RuleContext) -> Iterator[Finding]:
    entries = [entry for entry in context.device.retained_memory if entry.is_ipython_only]
    names = list(dict.fromkeys(name for entry in entries for name in entry.referrers))[:5]
    evidence = "No variable refers to it. IPython keeps each cell's result, and the last exception with its frames."
    yield from _report_stale(context, entries, join_with_and(names), evidence, "Run %gpumem_free before this cell.")


def check_orphaned_optimizer(context: RuleContext) -> Iterator[Finding]:
    entries = [entry for entry in context.device.retained_memory if entry.is_orphaned]
    names = list(dict.fromkeys(entry.referrers[0] for entry in entries))[:3]
    evidence = "It holds the weights, gradients and optimizer state of a model that has been replaced."
    fix = "Delete that optimizer before you build the new model, then create a new optimizer."
    yield from _report_stale(context, entries, f"an old optimizer, {join_with_and(names)}", evidence, fix)


def check_uncollected_garbage(context: RuleContext) -> Iterator[Finding]:
    if not (garbage := next((entry for entry in context.device.retained_memory if entry.is_garbage), None)):
        return
    candidate_addresses = set(find_garbage_candidates(context.device).address.tolist())
    blocks = zip(garbage.addresses, garbage.sizes_bytes, strict=True)
    size_bytes = sum(block_bytes for address, block_bytes in blocks if address in candidate_addresses)
    if _is_significant(context, size_bytes):
        yield Finding(
            "garbage",
            context.get_severity(size_bytes),
            f"{format_bytes(size_bytes)} was garbage that Python had not collected",
            "No variable referred to these tensors. Reference cycles kept them until the garbage collector ran.",
            "Call `gc.collect()` after the code that drops a model or a result, or break the cycle.",
            size_bytes,
            garbage.referrers[0],
            event=context.focus.event,
        )


def check_retained_graph(context: RuleContext) -> Iterator[Finding]:
    """A rerun reassigns `loss` only after its forward pass, so the failed step's graph stays alive until then."""
    deletable = [entry for entry in context.device.retained_memory if entry.deletable_variables]
    names = list(dict.fromkeys(name for entry in deletable if entry.graph_bytes for name in entry.deletable_variables))
    entries = [entry for entry in deletable if set(entry.deletable_variables) <= set(names)]
    size_bytes = sum(entry.size_bytes for entry in entries)
    if not (context.fatal_oom and names and _is_significant(context, size_bytes)):
        return
    live = context.focus.allocations
    is_retained = np.isin(live.address, [address for entry in entries for address in entry.addresses])
    is_preexisting = live.alloc_event <= context.device.sampled_events.event[0]
    preexisting_bytes = int(live.size_bytes[is_retained & is_preexisting].sum())
    severity = context.get_severity(preexisting_bytes)
    yield Finding(
        "retained_graph",
        severity,
        f"{format_bytes(preexisting_bytes)} from an earlier run was still held by {join_with_and(names)}"
        if severity is Severity.ERROR
        else f"{format_bytes(size_bytes)} of the failed step is still held by {join_with_and(names)}",
        "A result keeps its autograd graph alive until its variable is reassigned, so a rerun lacks that memory.",
        f"Run `del {', '.join(names)}` before you rerun the cell.",
        preexisting_bytes if severity is Severity.ERROR else None,
        names[0],
        event=context.focus.event,
    )


def check_accumulated_models(context: RuleContext) -> Iterator[Finding]:
    """Report the idle models of a sweep, but not an ensemble, whose models run in every step."""
    entries = context.device.retained_memory
    largest = max(entries, key=lambda entry: entry.model_count, default=None)
    if not largest or largest.is_ipython_only or largest.is_garbage or largest.model_count < MIN_ACCUMULATED_MODELS - 1:
        return
    idle_bytes = min(largest.size_bytes, compute_idle_state_bytes(context.device))
    # A second variable refers to the newest model, so that model is in another entry.
    variable = largest.referrers[0].partition("[")[0]
    shared_counts = (
        entry.model_count
        for entry in entries
        if entry is not largest and any(path.partition("[")[0] == variable for path in entry.referrers)
    )
    model_count = largest.model_count + max(shared_counts, default=0)
    is_mostly_idle = 2 * idle_bytes >= largest.size_bytes
    if model_count >= MIN_ACCUMULATED_MODELS and is_mostly_idle and _is_significant(context, idle_bytes):
        yield Finding(
            "stale_holder",
            context.get_severity(idle_bytes),
            f"{model_count:,} models are alive, held by {largest.referrers[0]}",
            f"The models that are no longer in use occupy {format_bytes(idle_bytes)}.",
            "Keep each model's results or save it to a file, and delete the model."
            + context.recommendations.release_models,
            idle_bytes,
            largest.referrers[0],
            event=context.focus.event,
        )


def check_preexisting_tensors(context: RuleContext) -> Iterator[Finding]:
    """A data set on the GPU looks the same, so report these tensors only if freeing them would prevent the OOM."""
    if not context.fatal_oom:
        return
    live = context.focus.allocations
    is_preexisting = live.alloc_event <= context.device.sampled_events.event[0]
    preexisting = live.take(is_preexisting & (live.category == Category.OTHER))
    entry = context.find_retained_memory(preexisting)
    if not entry or entry.is_orphaned or entry.is_garbage or (entry.deletable_variables and entry.graph_bytes):
        return  # the rules above report those kinds
    size_bytes = min(int(preexisting.size_bytes.sum()), entry.size_bytes)
    if context.get_severity(size_bytes) is Severity.ERROR:
        yield Finding(
            "earlier_tensors",
            Severity.WARNING,
            f"{format_bytes(size_bytes)} from earlier code is held by {entry.referrers[0]}",
            "It is neither weights nor optimizer state, and without it the failed request would have fit.",
            "Delete it, or move it to host memory.",
            size_bytes,
            entry.referrers[0],
            event=context.focus.event,
        )


def _is_significant(context: RuleContext, size_bytes: int) -> bool:
    return size_bytes >= max(MIB, _MIN_PEAK_FRACTION * context.profile.peak_allocated_bytes)


def _report_stale(
    context: RuleContext, entries: list[RetainedMemory], referrers: str, evidence: str, fix: str
) -> Iterator[Finding]:
    size_bytes = sum(entry.size_bytes for entry in entries)
    if _is_significant(context, size_bytes):
        yield Finding(
            "stale_holder",
            context.get_severity(size_bytes),
            f"{format_bytes(size_bytes)} is held only by {referrers}",
            evidence,
            fix,
            size_bytes,
            entries[0].referrers[0],
            event=context.focus.event,
        )
