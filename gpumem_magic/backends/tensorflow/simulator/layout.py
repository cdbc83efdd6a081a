"""Lays a simulated step out with the BFC model, as the events of a trace."""

from collections import Counter
from dataclasses import dataclass
from typing import NamedTuple

from gpumem_magic.allocators.base import Block, round_up
from gpumem_magic.allocators.bfc import PAGE_BYTES, BfcAllocator
from gpumem_magic.allocators.driver import Driver
from gpumem_magic.backends.tensorflow.simulator.program import Buffer, find_peak
from gpumem_magic.builder.spans import INPUT_OWNERSHIP, VARIABLE_OWNERSHIP, Span, encode_ownership
from gpumem_magic.builder.trace_builder import OWNERSHIP, TraceBuilder
from gpumem_magic.errors import SimulationError
from gpumem_magic.trace.model import NO_LAYER, Category, Phase

_STEP_COUNT = 2


class PersistentBlock(NamedTuple):
    size_bytes: int
    ownership: int


class _Slice(NamedTuple):
    layer: int
    phase: Phase
    ownership: int


@dataclass(frozen=True, kw_only=True)
class StepLayout:
    persistent_blocks: list[PersistentBlock]
    input_sizes_bytes: list[int]
    outputs: list[Buffer]
    buffers: list[Buffer]
    block_bytes: int | None  # of the one allocation in which XLA places `buffers`; None if each is allocated alone
    prediction_bytes: int  # of the results that `predict` collects, and concatenates at its end
    call_site: int
    allows_growth: bool


def lay_out_step(layout: StepLayout, first_span: Span) -> tuple[TraceBuilder, list[Span]]:
    """Return the events and their spans. Memory is unlimited."""
    region_bytes = 0 if layout.allows_growth else _write_steps(layout, first_span, 0).extent_bytes
    writer = _write_steps(layout, first_span, round_up(region_bytes, PAGE_BYTES))
    return writer.builder, writer.spans


def _write_steps(layout: StepLayout, first_span: Span, region_bytes: int) -> "_EventWriter":
    writer = _EventWriter(layout, region_bytes)
    for block in layout.persistent_blocks:
        writer.allocate({_Slice(NO_LAYER, Phase.OTHER, block.ownership): block.size_bytes}, commits=False)
    writer.builder.commit_event()
    predictions = {_Slice(NO_LAYER, Phase.OTHER, VARIABLE_OWNERSHIP): layout.prediction_bytes}
    if layout.prediction_bytes:
        writer.allocate(predictions)
    for _ in range(_STEP_COUNT):
        writer.begin_span(first_span)
        held = [
            writer.allocate({_Slice(NO_LAYER, Phase.OTHER, INPUT_OWNERSHIP): size_bytes})
            for size_bytes in filter(None, layout.input_sizes_bytes)
        ]
        held += [writer.allocate({_get_slice(output): output.size_bytes}) for output in layout.outputs]
        if layout.block_bytes is None:
            _write_buffers(writer, layout.buffers)
        elif layout.block_bytes:
            writer.begin_span(Span(Phase.FORWARD))
            held.append(writer.allocate(_slice_block(layout.buffers, layout.block_bytes)))
        for chunk in reversed(held):
            writer.free(chunk)
        is_training = not first_span.is_evaluation
        writer.begin_span(Span(Phase.OTHER, after_backward=is_training, after_optimizer=int(is_training)))
    if layout.prediction_bytes:
        writer.free(writer.allocate(predictions))
    return writer


def _get_slice(buffer: Buffer) -> _Slice:
    layer, phase, is_gradient = buffer.label
    category = Category.ACTIVATIONS if phase == Phase.FORWARD else Category.TEMPORARIES
    return _Slice(layer, phase, encode_ownership(layer, Category.GRADIENTS if is_gradient else category))


def _slice_block(buffers: list[Buffer], block_bytes: int) -> dict[_Slice, int]:
    """Slice the block by the buffers that are live at its peak, as a recording does."""
    peak_bytes, peak_time = find_peak(buffers)
    slices = Counter[_Slice]()
    for buffer in buffers:
        if buffer.start <= peak_time < buffer.end:
            slices[_get_slice(buffer)] += buffer.size_bytes
    padding = _Slice(NO_LAYER, Phase.FORWARD, encode_ownership(NO_LAYER, Category.TEMPORARIES))
    slices[padding] += block_bytes - peak_bytes
    return +slices


def _write_buffers(writer: "_EventWriter", buffers: list[Buffer]) -> None:
    allocations = [(buffer.start, True, index) for index, buffer in enumerate(buffers)]
    frees = [(buffer.end, False, index) for index, buffer in enumerate(buffers)]
    chunks: dict[int, _Chunk] = {}
    for _, is_allocation, index in sorted(allocations + frees):
        buffer = buffers[index]
        if not is_allocation:
            writer.free(chunks.pop(index))
            continue
        if buffer.label.phase > writer.spans[-1].phase:  # the executor interleaves phases, and the latest one counts
            writer.begin_span(Span(buffer.label.phase))
        chunks[index] = writer.allocate({_get_slice(buffer): buffer.size_bytes})


type _Chunk = tuple[Block, list[int]]  # with the addresses of its slices


class _EventWriter:
    def __init__(self, layout: StepLayout, region_bytes: int) -> None:
        """Without memory growth the pool is one unlimited region, of which the trace gets the first `region_bytes`."""
        self.builder = TraceBuilder()
        self.spans = [*map(Span, Phase), Span(Phase.OTHER)]  # the slices of one event differ in phase
        self.builder.span = len(self.spans) - 1
        self.extent_bytes = 0  # from the first block to the end of the highest one
        driver = Driver(builder=self.builder if layout.allows_growth else None)
        self._allocator = BfcAllocator(driver, allow_growth=layout.allows_growth)
        self._call_site, self._region_bytes, self._base_address = layout.call_site, region_bytes, 0

    def begin_span(self, span: Span) -> None:
        self.builder.span = len(self.spans)
        self.spans.append(span)

    def allocate(self, sizes_bytes: dict[_Slice, int], *, commits: bool = True) -> _Chunk:
        builder, span = self.builder, self.builder.span
        block = self._allocator.allocate(sum(sizes_bytes.values()))
        if not block:
            raise SimulationError("the step needs more memory than the allocator model can address")
        if not self._base_address:
            self._base_address = block[0]
            if self._region_bytes:
                builder.add_segment(block[0], self._region_bytes, 0)
        self.extent_bytes = max(self.extent_bytes, block[0] + block[1] - self._base_address)
        address, addresses, padding_bytes = block[0], [], block[1] - sum(sizes_bytes.values())
        for index, ((builder.layer, phase, ownership), size_bytes) in enumerate(sizes_bytes.items(), 1):
            builder.span = phase if len(sizes_bytes) > 1 else span
            padded_bytes = size_bytes + (padding_bytes if index == len(sizes_bytes) else 0)
            builder.allocate(address, padded_bytes, size_bytes, 0, self._call_site if commits else 0)
            builder.blocks[address][OWNERSHIP] = ownership
            addresses.append(address)
            address += padded_bytes
        builder.span = span
        if commits:
            builder.commit_event()
        return block, addresses

    def free(self, chunk: _Chunk) -> None:
        self._allocator.free(chunk[0])
        for address in chunk[1]:
            self.builder.release(address)
        self.builder.commit_event()
