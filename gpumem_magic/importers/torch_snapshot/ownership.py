"""Infers each block's category from its frames and lifetime, because a snapshot has no tensors to inspect."""

import numpy as np

from gpumem_magic.allocators.cublas import (
    CUBLAS_WORKSPACE_BYTES,
    CUBLASLT_WORKSPACE_BYTES,
    HOPPER_CUBLAS_WORKSPACE_BYTES,
)
from gpumem_magic.builder.attribution import find_per_operation_workspaces
from gpumem_magic.builder.spans import CATEGORY_COUNT, Span
from gpumem_magic.builder.trace_builder import NO_OWNER, LabelledBlocks
from gpumem_magic.importers.torch_snapshot.frames import UNKNOWN
from gpumem_magic.trace.model import NEVER_FREED, NO_LAYER, Category, Phase
from gpumem_magic.trace.table import Column, Mask

_MIN_PER_OPERATION_COUNT = 2  # a single one may be a discarded tensor


def infer_ownership(blocks: LabelledBlocks, known_category: Column, spans: list[Span]) -> Column:
    """`known_category` has the categories that the snapshot gives, or UNKNOWN."""
    phase = np.array([span.phase for span in spans], dtype=np.int64)[blocks.span]
    is_recomputed = np.array([span.is_recomputation for span in spans])[blocks.span]
    is_never_freed = blocks.free_event == NEVER_FREED

    def find_next_span(is_match: list[bool]) -> Column:
        matches = np.flatnonzero(is_match)
        return np.append(matches, NEVER_FREED)[np.searchsorted(matches, blocks.span, side="right")]

    def is_live_at(span: Column) -> Mask:
        return (blocks.free_span >= span) & (span < NEVER_FREED)

    # Optimizer state is live at the next backward pass, or is never freed although its optimizer step has ended.
    has_step_ended = find_next_span([span.phase != Phase.OPTIMIZER for span in spans]) < len(spans) - 1
    has_step_ended |= bool(spans[-1].after_optimizer)
    is_state = is_live_at(find_next_span([span.phase == Phase.BACKWARD for span in spans]))
    is_state |= is_never_freed & has_step_ended
    outlives_backward = is_live_at(find_next_span([span.after_backward for span in spans]))
    # An input is allocated just before a model call. The last one is never freed, but has the same call site.
    precedes_call = np.array([bool(span.called_layer) for span in spans[1:]] + [False])[blocks.span]
    is_input = (phase == Phase.OTHER) & precedes_call & (blocks.free_span > blocks.span) & (blocks.call_site > 0)
    is_input &= np.isin(blocks.call_site, blocks.call_site[is_input & ~is_never_freed])
    category = np.select(
        [
            known_category != UNKNOWN,
            _find_workspaces(blocks, phase),
            (phase == Phase.BACKWARD) & ~is_recomputed & outlives_backward,
            (phase == Phase.OPTIMIZER) & is_state,
            is_input,
        ],
        [known_category, Category.WORKSPACE, Category.GRADIENTS, Category.OPTIMIZER, Category.INPUTS],
        UNKNOWN,
    )
    layer = np.where(category == Category.WORKSPACE, NO_LAYER, blocks.layer)
    return np.where(category == UNKNOWN, NO_OWNER, layer * CATEGORY_COUNT + category)


def _find_workspaces(blocks: LabelledBlocks, phase: Column) -> Mask:
    is_persistent = blocks.free_event == NEVER_FREED
    is_per_operation = find_per_operation_workspaces(blocks, (CUBLAS_WORKSPACE_BYTES, HOPPER_CUBLAS_WORKSPACE_BYTES))
    if is_per_operation.sum() >= _MIN_PER_OPERATION_COUNT:  # then no workspace is persistent
        return is_per_operation | find_per_operation_workspaces(blocks, (CUBLASLT_WORKSPACE_BYTES,))
    is_workspace: Mask = (is_persistent | is_per_operation) & (blocks.requested_bytes == CUBLAS_WORKSPACE_BYTES)
    if not is_workspace.any():
        is_candidate = is_persistent & (blocks.requested_bytes == HOPPER_CUBLAS_WORKSPACE_BYTES)
        for pass_phase in (Phase.FORWARD, Phase.BACKWARD):  # each pass has its own thread, and so its own workspace
            is_workspace[np.flatnonzero(is_candidate & (phase == pass_phase))[:1]] = True
    return is_workspace
