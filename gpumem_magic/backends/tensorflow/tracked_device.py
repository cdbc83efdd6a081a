"""The state of one recorded device, and the effect of markers on its blocks."""

from gpumem_magic.backends.tensorflow import markers
from gpumem_magic.backends.tensorflow.counter_sampler import CounterSampler
from gpumem_magic.backends.tensorflow.runtime import Gpu
from gpumem_magic.backends.tensorflow.variable_blocks import VariableBlocks
from gpumem_magic.backends.tensorflow.variable_scanner import VariableRecord
from gpumem_magic.builder.spans import INPUT_OWNERSHIP, encode_ownership
from gpumem_magic.builder.trace_builder import ALLOC_EVENT, LAYER, NO_OWNER, OWNERSHIP, REQUESTED
from gpumem_magic.importers.xplane.bfc_tracker import BfcTracker
from gpumem_magic.trace.model import NO_LAYER, Category, Phase


class TrackedDevice:
    def __init__(self, gpu: Gpu | None, pool: BfcTracker) -> None:
        """`gpu` is None for the CPU, on which GPU memory is estimated."""
        self.gpu = gpu
        self.name = gpu.name if gpu else "CPU:0"
        self.pool = pool
        self.builder = pool.builder
        self.variable_blocks = VariableBlocks(pool)
        self.sampler = CounterSampler(gpu, pool) if gpu else None
        self._backward_start_event = 0

    def filter_records(self, records: list[VariableRecord]) -> list[VariableRecord]:
        return [record for record in records if record.device in (self.name, "")]

    def apply_snapshot(self, allocator: str, snapshot: markers.AllocatorSnapshot, time_us: int) -> None:
        pool, builder, records = self.pool, self.builder, self.filter_records(snapshot.records)
        padding_chunks = snapshot.padding_chunks.get(allocator, {})
        has_skipped_events = self.sampler is not None and self.sampler.flush_samples()
        span, layer, previous_totals = builder.span, builder.layer, self._get_totals()
        builder.span, builder.layer = Phase.OTHER, NO_LAYER
        if allocator in snapshot.memory_maps:
            pool.sync_with_memory_map(snapshot.memory_maps[allocator], set(padding_chunks))
        else:
            pool.padding_bytes = sum(padding_chunks.values())
            for record in self.variable_blocks.find_unmatched(records):
                pool.add_unobserved_block(record.size_bytes)
        self.variable_blocks.match_blocks(records)
        if allocator in snapshot.in_use_bytes:
            pool.reconcile_total(snapshot.in_use_bytes[allocator])
        builder.span, builder.layer = span, layer
        has_new_blocks = any(block[ALLOC_EVENT] == builder.event for block in builder.blocks.values())
        if has_skipped_events or has_new_blocks or previous_totals != self._get_totals() or not builder.event:
            builder.commit_event(time_us)

    def label_inputs(self, inputs: markers.Inputs) -> None:
        unmatched_sizes = [size_bytes for device_name, size_bytes in inputs.sizes if device_name == self.name]
        for block in reversed(self.builder.blocks.values()):
            if not unmatched_sizes:
                break
            if block[REQUESTED] in unmatched_sizes and block[OWNERSHIP] in (NO_OWNER, INPUT_OWNERSHIP):
                unmatched_sizes.remove(block[REQUESTED])
                block[OWNERSHIP] = INPUT_OWNERSHIP

    def label_gradients(self, boundary: markers.BackwardBoundary) -> None:
        if not boundary.is_end:
            self._backward_start_event = self.builder.event
        for block in reversed(self.builder.blocks.values()):
            if block[ALLOC_EVENT] < self._backward_start_event:
                break
            if block[OWNERSHIP] == NO_OWNER:
                block[OWNERSHIP] = encode_ownership(block[LAYER], Category.GRADIENTS)

    def _get_totals(self) -> tuple[int, int, int]:
        return self.builder.allocated_bytes, self.builder.reserved_bytes, len(self.builder.blocks)
