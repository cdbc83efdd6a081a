"""Derives each block's layer, phase, category and stack from its labels."""

from collections import Counter, defaultdict
from collections.abc import Collection
from dataclasses import fields
from typing import NamedTuple

import numpy as np

from gpumem_magic.builder.spans import CATEGORY_COUNT, INPUT_OWNERSHIP, WEAK_OWNERSHIPS, SpanTable
from gpumem_magic.builder.trace_builder import NO_OWNER, LabelledBlocks, SpanStats
from gpumem_magic.trace.model import NEVER_FREED, NO_LAYER, NO_STACK, Allocations, Blocks, Category, Phase, Phases
from gpumem_magic.trace.table import Column, Mask


class WorkspaceHints(NamedTuple):
    """How to recognize cuBLAS workspaces. Sizes are requested bytes."""

    per_operation_sizes: Collection[int] = ()
    persistent_sizes: Collection[int] = ()
    thread_count: int = 1  # of the threads that called a model
    tensor_addresses: Collection[int] = ()  # of blocks that have one of persistent_sizes, but hold a tensor


class Attribution:
    def __init__(self, spans: SpanTable, stack_by_call_site: list[int]) -> None:
        self._spans = spans
        self._stack_by_call_site = np.array(stack_by_call_site, dtype=np.int64)

    def resolve_stack(self, call_site: Column | int, span_index: Column | int) -> Column:
        """Return the stack of `call_site`, or else that of the span."""
        stack = self._stack_by_call_site[call_site]
        return np.where(stack == NO_STACK, self._spans.map_values(lambda span: span.stack, span_index), stack)

    def build_phases(self, span_stats: SpanStats) -> Phases:
        phase = self._get_phases(span_stats.span)
        return Phases(span_stats.start_event, phase).take(np.diff(phase, prepend=-1) != 0)

    def build_allocations(self, blocks: LabelledBlocks, workspaces: WorkspaceHints) -> Allocations:
        phase = self._get_phases(blocks.span)
        stack = self.resolve_stack(blocks.call_site, blocks.span)
        has_owner = ~np.isin(blocks.ownership, (NO_OWNER, *WEAK_OWNERSHIPS))
        layer = self._infer_optimizer_layers(blocks, (phase == Phase.OPTIMIZER) & ~has_owner)
        category = self._categorize_by_lifetime(blocks, phase)

        # A tensor that one module passes to the next is not an input. Labels allocated on an input's line are.
        is_outside_model = (layer == NO_LAYER) & np.isin(phase, (Phase.OTHER, Phase.FORWARD))
        is_input = (blocks.ownership == INPUT_OWNERSHIP) & is_outside_model
        is_input |= (
            is_outside_model
            & (stack != NO_STACK)
            & np.isin(stack, stack[is_input & (phase == Phase.OTHER)])
            & (category == Category.OTHER)
        )
        category[is_input] = Category.INPUTS

        layer[has_owner], category[has_owner] = np.divmod(blocks.ownership[has_owner], CATEGORY_COUNT)

        is_workspace = find_per_operation_workspaces(blocks, workspaces.per_operation_sizes)
        is_workspace |= _find_persistent_workspaces(blocks, phase, workspaces)
        is_workspace |= np.isin(blocks.free_span, self._spans.find_indexes(lambda span: span.clears_workspaces))
        layer[is_workspace], category[is_workspace] = NO_LAYER, Category.WORKSPACE
        block_columns = {column.name: getattr(blocks, column.name) for column in fields(Blocks)}
        return Allocations(**block_columns, layer=layer, phase=phase, category=category, stack=stack)

    def _get_phases(self, span_indexes: Column) -> Column:
        return self._spans.map_values(lambda span: span.phase, span_indexes)

    def _categorize_by_lifetime(self, blocks: LabelledBlocks, phase: Column) -> Column:
        is_freed = blocks.free_event != NEVER_FREED
        is_freed_in_backward = is_freed & (self._get_phases(np.where(is_freed, blocks.free_span, 0)) == Phase.BACKWARD)
        is_freed_in_same_call = (
            (blocks.alloc_event > 0) & (blocks.free_span == blocks.span) & (blocks.free_layer == blocks.layer)
        )
        phase = np.where(self._spans.map_values(lambda span: span.is_recomputation, blocks.span), Phase.FORWARD, phase)
        return np.select(
            [
                np.isin(phase, (Phase.BACKWARD, Phase.OPTIMIZER)) | is_freed_in_same_call,
                (phase == Phase.FORWARD) | is_freed_in_backward,
            ],
            [Category.TEMPORARIES, Category.ACTIVATIONS],
            Category.OTHER,
        ).astype(np.int64)

    def _infer_optimizer_layers(self, blocks: LabelledBlocks, is_temporary: Mask) -> Column:
        """Each call site in an optimizer visits the parameters in order, and allocates tensors of their sizes."""
        layer = blocks.layer.copy()
        rows = np.flatnonzero(is_temporary & (layer == NO_LAYER))
        key_columns = (column[rows].tolist() for column in (blocks.span, blocks.call_site, blocks.requested_bytes))
        rows_by_key: dict[tuple[int, int, int], list[int]] = defaultdict(list)
        for row, key in zip(rows.tolist(), zip(*key_columns, strict=True), strict=True):
            rows_by_key[key].append(row)
        for (span_index, _, size_bytes), group_rows in rows_by_key.items():
            parameters = self._spans[span_index].optimizer_parameters
            if parameters and (owner_layers := parameters.layers_by_size.get(size_bytes)):
                rows_per_parameter = -(-len(group_rows) // len(owner_layers))
                layer[group_rows] = [owner_layers[index // rows_per_parameter] for index in range(len(group_rows))]
        return layer


def find_per_operation_workspaces(blocks: LabelledBlocks, sizes_bytes: Collection[int]) -> Mask:
    """Unlike a tensor of the same size, such a workspace is freed by the very next event."""
    is_freed_immediately = blocks.free_event == blocks.alloc_event + 1
    return np.asarray(np.isin(blocks.requested_bytes, list(sizes_bytes)) & is_freed_immediately)


def _find_persistent_workspaces(blocks: LabelledBlocks, phase: Column, workspaces: WorkspaceHints) -> Mask:
    """Select the oldest unowned, never-freed blocks of cuBLAS's sizes: one per stream and thread, also autograd's."""
    is_workspace = np.zeros(len(blocks), dtype=bool)
    counts: Counter[tuple[int, int]] = Counter()
    is_candidate = (blocks.ownership == NO_OWNER) & (blocks.free_event == NEVER_FREED)
    is_candidate &= np.isin(blocks.requested_bytes, list(workspaces.persistent_sizes))
    is_candidate &= ~np.isin(blocks.address, list(workspaces.tensor_addresses))
    for row in np.flatnonzero(is_candidate):
        key = (int(blocks.stream[row]), int(blocks.requested_bytes[row]))
        may_be_autograd_thread = blocks.alloc_event[row] == 0 or phase[row] == Phase.BACKWARD
        is_workspace[row] = counts[key] < workspaces.thread_count + may_be_autograd_thread
        counts[key] += int(is_workspace[row])
    return is_workspace
