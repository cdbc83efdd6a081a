"""Rules that explain failed allocations."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from gpumem_magic.analysis.findings.dataset_copy import find_dataset_copy
from gpumem_magic.analysis.findings.external_usage import format_other_processes
from gpumem_magic.analysis.findings.finding import Finding, Severity
from gpumem_magic.analysis.findings.replay_checks import find_fragmentation_fix
from gpumem_magic.analysis.findings.rule_context import RuleContext, compute_memory_stats
from gpumem_magic.analysis.formatting import CATEGORY_LABELS, format_named_sizes
from gpumem_magic.analysis.memory_state import MemoryState, select_live
from gpumem_magic.analysis.oom_causes import Cause, rank_causes
from gpumem_magic.analysis.recommendations import (
    CAUSE_DESCRIPTIONS,
    GENERIC_CAPACITY_FIX,
    GENERIC_FRAGMENTATION_FIX,
    HOST_RAM_FIX,
    build_advice,
    capitalize_first,
)
from gpumem_magic.analysis.timeline import parse_dimensions
from gpumem_magic.sizes import format_bytes
from gpumem_magic.trace.model import Category, OomEvent, Phase, Trace

_MAX_SPARSE_SEGMENT_FRACTION = 0.5  # allocated
_MIN_LISTED_FRACTION = 0.05  # of the simulated peak
_CAPACITY_CAUSES = (Cause.TOO_LARGE_FOR_GPU, Cause.WORKING_SET_TOO_BIG, Cause.FRAGMENTATION, Cause.UNDETERMINED)


def check_fatal_oom(context: RuleContext) -> Iterator[Finding]:
    if not (oom := context.fatal_oom):
        return
    stats, trace = context.stats, context.trace
    cause, *other_causes = rank_causes(stats)
    if cause in _CAPACITY_CAUSES and (dataset_finding := find_dataset_copy(context)):
        yield dataset_finding
        return
    if cause in _CAPACITY_CAUSES and cause is not Cause.TOO_LARGE_FOR_GPU and context.is_step_too_large:
        cause, other_causes = Cause.WORKING_SET_TOO_BIG, []  # it would also fail without fragmentation
    if cause is Cause.FRAGMENTATION and oom.is_size_lower_bound:
        yield _describe_unknown_request(context, oom)
        return
    is_other_library = stats.other_libraries_bytes > (stats.other_processes_bytes or 0)
    if cause is Cause.OTHER_PROCESS and context.profile.colocated_profiles and is_other_library:
        cause = Cause.WORKING_SET_TOO_BIG  # `check_colocated_pools` names the other allocator
    evidence, fix, saves_bytes = build_advice(cause, stats, context.device.framework)
    finding = Finding(
        cause.value,
        Severity.ERROR,
        capitalize_first(CAUSE_DESCRIPTIONS[cause]),
        evidence,
        fix,
        saves_bytes,
        step=context.focus.step,
        layer=trace.layers[oom.layer].name or None,
        line=context.get_innermost_line(oom.stack),
        event=context.focus.event,
    )
    if cause is Cause.FRAGMENTATION and context.device.source != "counted":
        details, layer = _describe_pinned_segments(context)
        evidence += details
        fix, saves_bytes = find_fragmentation_fix(context)
        finding = replace(finding, fix=fix, saves_bytes=saves_bytes, layer=layer or finding.layer, tab="Fragmentation")
    elif cause is Cause.WORKING_SET_TOO_BIG:
        evidence = _describe_working_set(context) or evidence
        finding = replace(finding, fix=_find_capacity_fix(context))
    elif cause is Cause.OTHER_PROCESS:
        evidence += format_other_processes(context.device.processes)
    elif cause is Cause.DRIVER_FAILURE and trace.commit_limit_bytes:
        commit_limit, page_file = map(format_bytes, (trace.commit_limit_bytes, trace.page_file_bytes))
        evidence += f" This machine's commit limit is {commit_limit}, of which the page file is {page_file}."
    elif cause is Cause.TOO_LARGE_FOR_GPU:
        if finding.line is not None:
            evidence += f" It was requested{context.format_line_suffix(finding.line)}."
        evidence += context.format_broadcast_hint(context.focus.step, oom.requested_bytes)
        fix = f"{fix} If the shapes are as intended, apply the plan below." if context.has_plan else fix
        finding = replace(finding, fix=fix, tab="Source")
    peak_bytes = context.profile.projected_peak_bytes or 0
    if cause not in _CAPACITY_CAUSES and stats.total_bytes and peak_bytes > stats.total_bytes:
        evidence += f" Fixing that is not enough, because the whole step needs {format_bytes(peak_bytes)}."
    if descriptions := [CAUSE_DESCRIPTIONS[other] for other in other_causes if other is not cause]:
        label = "Possible causes" if cause is Cause.UNDETERMINED else "Other possible causes"
        evidence += f" {label}: {'; '.join(descriptions)}."
    yield replace(finding, evidence=evidence)


def _describe_working_set(context: RuleContext) -> str:
    """Return the composition of the simulated peak, or "" unless that peak explains the OOM."""
    if not (simulated := context.profile.simulated_profile) or not context.is_step_too_large:
        return ""
    sizes = sorted(simulated.peak.sum_by_category().items(), key=lambda item: -item[1])
    named_sizes = [
        (CATEGORY_LABELS[category], size_bytes)
        for category, size_bytes in sizes
        if size_bytes >= _MIN_LISTED_FRACTION * simulated.peak.allocated_bytes
    ]
    return (
        f"{format_bytes(context.available_bytes)} was available to it. "
        f"The simulated peak is mostly {format_named_sizes(named_sizes)}."
    )


def _find_capacity_fix(context: RuleContext) -> str:
    """Without a plan, no change was simulated, so the fix names only what the recorded failure depends on."""
    if context.has_plan:
        return "Apply the plan below."
    state, projection = context.focus, context.profile.projection
    if projection and not projection.has_step:
        return "Load a smaller or quantized model, or use a larger GPU."
    if state.phase == Phase.OPTIMIZER:
        state_bytes = state.sum_by_category()[Category.OPTIMIZER]
        return (
            f"The OOM is in the optimizer step, with {format_bytes(state_bytes)} of optimizer state allocated. "
            "Train fewer weights, or use an optimizer that needs less memory."
        )
    if parse_dimensions(context.get_input_shapes(state.step))[:1] == [1]:
        return "Reduce the input size or the model size."
    return GENERIC_CAPACITY_FIX


def _describe_unknown_request(context: RuleContext, oom: OomEvent) -> Finding:
    """Fragmentation is the cause only if the request was smaller than all free memory, but its size is unknown."""
    return Finding(
        Cause.UNDETERMINED.value,
        Severity.ERROR,
        "A request of unknown size failed",
        f"It was larger than the largest free block, {format_bytes(context.focus.largest_free_block_bytes)}.",
        'TensorFlow logs its size after "ran out of memory trying to allocate". If that is more than the '
        f"{format_bytes(context.focus.cached_bytes)} that was unused, reduce the batch size or the input size. "
        f"Otherwise the cause is fragmentation: {context.recommendations.defragment}",
        step=context.focus.step,
        line=context.get_innermost_line(oom.stack),
        event=context.focus.event,
    )


def _describe_pinned_segments(context: RuleContext) -> tuple[str, str | None]:
    """Return evidence and a layer name. Only an empty segment is released, so a small block can pin a large one."""
    blocks, segments = context.focus.allocations, select_live(context.device.segments, context.focus.event)
    evidence = f" The largest free block was {format_bytes(context.focus.largest_free_block_bytes)}."
    if not len(blocks) or not len(segments):
        return evidence, None
    segments = segments.take(np.argsort(segments.address))
    segment_rows = (np.searchsorted(segments.address, blocks.address, side="right") - 1).clip(0)
    used_bytes = np.bincount(segment_rows, blocks.size_bytes, len(segments))
    is_pinned = (used_bytes > 0) & (used_bytes < segments.size_bytes)
    if (is_sparse := is_pinned & (used_bytes <= _MAX_SPARSE_SEGMENT_FRACTION * segments.size_bytes)).any():
        is_pinned = is_sparse
    pinning = blocks.take(is_pinned[segment_rows])
    unused_bytes = int((segments.size_bytes - used_bytes)[is_pinned].sum())
    evidence += (
        f" {len(pinning):,} live blocks totalling {format_bytes(int(pinning.size_bytes.sum()))} keep "
        f"{format_bytes(unused_bytes)} of free blocks reserved."
    )
    layers = context.find_largest_layers(pinning, 2)
    origin = context.format_line_suffix(context.find_largest_line(pinning))
    if layers:
        origin += f"{',' if origin else ''} in {format_named_sizes(layers)}"
    if origin:
        evidence += f" Most were allocated{origin}."
    return evidence, layers[0][0] if layers else None


def check_caught_ooms(context: RuleContext) -> Iterator[Finding]:
    caught_ooms = [oom for oom in context.device.oom_events if not oom.is_fatal]
    if not caught_ooms or context.fatal_oom:
        return
    state = MemoryState.from_event(context.device, caught_ooms[-1].event)
    stats = compute_memory_stats(context.profile, state)
    cause = rank_causes(stats)[0]
    advice = build_advice(cause, stats, context.device.framework)
    fix = GENERIC_FRAGMENTATION_FIX if cause is Cause.FRAGMENTATION else advice.fix
    yield Finding(
        Cause.NOT_FATAL_WARNING.value,
        Severity.INFO,
        f"The run recovered from a failed allocation: {CAUSE_DESCRIPTIONS[cause]}",
        f"{advice.evidence} cuDNN and batch size finders try allocations that may fail.",
        f"None is needed unless your code depends on that allocation. In that case: {fix}",
        step=state.step,
        line=context.get_innermost_line(caught_ooms[-1].stack),
        event=state.event,
    )


def check_non_allocator_error(trace: Trace) -> Iterator[Finding]:
    """Explain a memory error that did not come from a recorded allocator."""
    if trace.host_request_bytes is not None:
        size_suffix = f" of {format_bytes(trace.host_request_bytes)}" if trace.host_request_bytes else ""
        yield Finding(
            Cause.HOST_RAM.value,
            Severity.ERROR,
            capitalize_first(CAUSE_DESCRIPTIONS[Cause.HOST_RAM]),
            f"The failed request{size_suffix} was for host memory.",
            HOST_RAM_FIX,
        )
    elif trace.failed_library:
        yield Finding(
            Cause.UNDETERMINED.value,
            Severity.ERROR,
            capitalize_first(f"{trace.failed_library} failed, possibly for lack of memory"),
            "It allocates outside the framework's allocator, and does not report how much it requested.",
            "If the bar above shows little free memory, free some on the GPU; %gpumem_free releases the cache. "
            "Otherwise the cause is not memory.",
        )
