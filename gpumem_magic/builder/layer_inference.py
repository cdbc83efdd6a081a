"""Infers the layers of a backward pass that ran without hooks from a reference pass that had them.

The same autograd graph allocates its blocks in the same order, whatever their sizes. Gradients get their layers from
their ownership, so they serve as anchors: between two anchors, layers are copied only if both passes allocated the same
number of blocks. The other blocks stay attributed to the whole model.
"""

from collections import defaultdict
from dataclasses import replace

import numpy as np

from gpumem_magic.builder.spans import CATEGORY_COUNT, Span, SpanTable
from gpumem_magic.builder.trace_builder import NO_OWNER, LabelledBlocks, RawOomEvent, SpanStats
from gpumem_magic.trace.model import NEVER_FREED, Category, Phase
from gpumem_magic.trace.table import Column

_NO_ROW = -1
_MAX_REFERENCE_PASSES = 16  # tried for each pass


def infer_backward_layers(
    blocks: LabelledBlocks, oom_events: list[RawOomEvent], spans: SpanTable, span_stats: SpanStats
) -> tuple[LabelledBlocks, list[RawOomEvent]]:
    if not any(span.needs_layer_inference for span in spans.distinct):
        return blocks, oom_events
    layer, oom_events = blocks.layer.copy(), list(oom_events)
    gradient_owners = np.where(blocks.ownership % CATEGORY_COUNT == Category.GRADIENTS, blocks.ownership, NO_OWNER)
    references_by_graph: dict[int, dict[bytes, slice]] = defaultdict(dict)
    for span, rows, events in _find_backward_passes(blocks, spans, span_stats):
        references = references_by_graph[span.graph_hash]
        if not span.needs_layer_inference:
            references[gradient_owners[rows].tobytes()] = rows
            continue
        oom_indexes = [index for index, oom in enumerate(oom_events) if oom.event in events]
        # An OOM event is one more request after the last block.
        owners = np.append(gradient_owners[rows], NO_OWNER) if oom_indexes else gradient_owners[rows]
        alignments = [
            (reference_rows, _align_rows(owners, gradient_owners[reference_rows], is_truncated=bool(oom_indexes)))
            for reference_rows in list(references.values())[: -_MAX_REFERENCE_PASSES - 1 : -1]
        ]
        if alignments:
            reference_rows, alignment = max(alignments, key=lambda pair: np.count_nonzero(pair[1] != _NO_ROW))
            inferred_layers, block_count = blocks.layer[reference_rows][alignment], rows.stop - rows.start
            layer[rows] = np.where(alignment[:block_count] == _NO_ROW, layer[rows], inferred_layers[:block_count])
            if oom_indexes and alignment[-1] != _NO_ROW:
                oom_events[oom_indexes[-1]] = replace(oom_events[oom_indexes[-1]], layer=int(inferred_layers[-1]))
    return replace(blocks, layer=layer), oom_events


def _find_backward_passes(
    blocks: LabelledBlocks, spans: SpanTable, span_stats: SpanStats
) -> list[tuple[Span, slice, range]]:
    """For each pass whose events were read, return its first span, the rows of its blocks, and its events."""
    backward_spans = spans.find_indexes(lambda span: span.phase == Phase.BACKWARD)
    boundaries = np.setxor1d(backward_spans, backward_spans + 1, assume_unique=True)  # each pass's start and end
    events = np.append(span_stats.start_event, NEVER_FREED)[np.searchsorted(span_stats.span, boundaries)]
    rows = np.searchsorted(blocks.alloc_event, events)
    passes = np.column_stack([column.reshape(-1, 2) for column in (boundaries, rows, events)])
    return [
        (spans[first_span], slice(first_row, end_row), range(first_event, end_event))
        for first_span, _, first_row, end_row, first_event, end_event in passes[rows[::2] < rows[1::2]].tolist()
        if blocks.span[first_row] >= first_span  # otherwise the blocks are from a counters-only range
    ]


def _align_rows(owners: Column, reference_owners: Column, *, is_truncated: bool) -> Column:
    """Return each block's row in the reference pass, or _NO_ROW. Only gradients have an owner in the arguments."""
    anchors, reference_anchors = np.flatnonzero(owners != NO_OWNER), np.flatnonzero(reference_owners != NO_OWNER)
    if is_truncated and len(anchors):  # the last layer may lack some of its gradients
        anchors = anchors[: np.argmax(owners[anchors] == owners[anchors[-1]])]
    expected_owners = reference_owners[reference_anchors[: len(anchors)] if is_truncated else reference_anchors]
    if not np.array_equal(owners[anchors], expected_owners):
        return np.full(len(owners), _NO_ROW)
    bounds = np.array([0, *anchors, len(owners)])
    reference_bounds = np.array([0, *reference_anchors, len(reference_owners)])[: len(bounds)]
    lengths = np.diff(bounds)
    is_aligned = lengths == np.diff(reference_bounds)
    is_aligned[-1] |= is_truncated and bounds[-2] + len(reference_owners) - reference_bounds[-2] >= len(owners)
    offsets = np.repeat((reference_bounds - bounds)[:-1], lengths)
    return np.where(np.repeat(is_aligned, lengths), np.arange(len(owners)) + offsets, _NO_ROW)
