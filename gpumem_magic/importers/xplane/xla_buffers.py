"""Slices the blocks that XLA allocates for a compiled program, using its buffer assignment.

One block holds all temporary buffers, which reuse its offsets over time. It is sliced by its layout at peak usage.
"""

from bisect import bisect_left
from collections import Counter
from collections.abc import Callable
from typing import Any, NamedTuple

from gpumem_magic.importers.dataflow import propagate_values
from gpumem_magic.importers.xplane.proto_schema import compile_schema
from gpumem_magic.trace.model import NO_LAYER, Category, Phase

_FREE = 1  # of HeapSimulatorTrace.Event.Kind; the other kinds allocate a buffer or alias one
_DEDUPLICATED_OPCODES = ("constant", "broadcast")  # their op name can be that of any consumer

# The subset of hlo.proto that is read here.
_SCHEMA = {
    "Hlo": ["1 hlo_module Module", "3 buffer_assignment Assignment"],
    "Module": ["3 computations Computation*"],
    "Computation": ["2 instructions Instruction*", "5 id int64"],
    "Instruction": ["2 opcode string", "7 metadata Metadata", "35 id int64", "36 operand_ids int64*",
                    "38 called_computation_ids int64*"],
    "Metadata": ["2 op_name string"],
    "Assignment": ["1 logical_buffers Buffer*", "3 buffer_allocations Block*", "4 heap_simulator_traces Heap*"],
    "Buffer": ["1 id int64", "2 size int64", "3 defined_at Location"],
    "Location": ["4 instruction_id int64"],
    "Block": ["2 size int64", "3 is_thread_local bool", "5 is_entry_computation_parameter bool",
              "7 maybe_live_out bool", "9 assigned Assigned*", "12 is_constant bool"],
    "Assigned": ["1 logical_buffer_id int64", "2 offset int64", "3 size int64"],
    "Heap": ["1 events HeapEvent*"],
    "HeapEvent": ["1 kind int32", "2 buffer_id int64"],
}  # fmt: skip
parse_hlo = compile_schema(_SCHEMA)("Hlo").FromString


class OpLabel(NamedTuple):
    layer: int
    phase: Phase
    is_gradient: bool = False  # of a weight


class BufferSlice(NamedTuple):
    offset: int
    size_bytes: int
    layer: int
    phase: Phase
    category: Category


def compute_block_layouts(hlo: Any, get_label: Callable[[str], OpLabel]) -> dict[int, list[BufferSlice]]:
    """Return the slices of each block that the HloProto `hlo` allocates, by block size. The newest slice is first."""
    assignment, instruction_labels = hlo.buffer_assignment, label_instructions(hlo.hlo_module, get_label)
    default_label = OpLabel(NO_LAYER, Phase.FORWARD)
    # XLA also gives an op's name to the copies that feed it, so a gradient must have the size of an argument too,
    # in full or half precision.
    argument_sizes = [block.size for block in assignment.buffer_allocations if block.is_entry_computation_parameter]
    gradient_sizes, buffer_labels = {*argument_sizes, *(size // 2 for size in argument_sizes)}, {}
    for buffer in assignment.logical_buffers:
        label = instruction_labels.get(buffer.defined_at.instruction_id, default_label)
        buffer_labels[buffer.id] = label if buffer.size in gradient_sizes else label._replace(is_gradient=False)
    layouts = {}
    for block in assignment.buffer_allocations:
        if not (block.is_entry_computation_parameter or block.is_constant or block.is_thread_local):
            ranges = {
                buffer.logical_buffer_id: (buffer.offset, buffer.size) for buffer in block.assigned if buffer.size
            }
            live_ids = _find_live_at_peak(assignment.heap_simulator_traces, ranges)
            idle_ids = sorted(ranges.keys() - live_ids, key=lambda buffer_id: (-ranges[buffer_id][1], buffer_id))
            if ranges and (not block.maybe_live_out or block.size not in layouts):
                buffers = [(*ranges[buffer_id], buffer_labels[buffer_id]) for buffer_id in live_ids + idle_ids]
                layouts[block.size] = _slice_block(block.size, buffers, len(live_ids) or 1)
    return layouts


def label_instructions(module: Any, get_label: Callable[[str], OpLabel]) -> dict[int, OpLabel]:
    """Copies and some fusions have no op name, and inherit the label of adjacent instructions."""
    instructions = [instruction for computation in module.computations for instruction in computation.instructions]
    labels = {
        instruction.id: get_label(op_name) for instruction in instructions if (op_name := instruction.metadata.op_name)
    }
    graph = {}
    for computation in module.computations:
        # In newer XLA, operand ids are local to a computation, and instruction ids have its id in their high bits.
        by_local_id = {instruction.id & 0xFFFFFFFF: instruction.id for instruction in computation.instructions}
        for instruction in computation.instructions:
            graph[instruction.id] = [by_local_id.get(key & 0xFFFFFFFF, key) for key in instruction.operand_ids]
    bodies = {computation.id: computation.instructions for computation in module.computations}
    for instruction in instructions:
        if instruction.opcode == "fusion" and not (instruction.id in labels and labels[instruction.id].layer):
            body = reversed(bodies[instruction.called_computation_ids[0]])
            fused_labels = (labels.get(fused.id) for fused in body if fused.opcode not in _DEDUPLICATED_OPCODES)
            if fusion_label := next((label for label in fused_labels if label and label.layer), None):
                labels[instruction.id] = fusion_label
    layers = {key: label.layer for key, label in labels.items() if label.layer}
    phases = {key: int(label.phase) for key, label in labels.items() if label.phase}  # arguments have no phase
    propagate_values(graph, layers, graph.keys() - labels.keys())
    propagate_values(graph, phases, graph.keys() - labels.keys())
    return {
        key: labels.get(key) or OpLabel(layers.get(key, NO_LAYER), Phase(phases.get(key, Phase.FORWARD)))
        for key in graph
    }


def _find_live_at_peak(heap_traces: Any, ranges: dict[int, tuple[int, int]]) -> list[int]:
    """Return buffer ids, newest first. `ranges` has the offset and size of each buffer in the block."""
    if len(ranges) < 2:
        return list(ranges)
    events = [event for trace in heap_traces for event in trace.events if event.buffer_id in ranges]
    reference_counts: Counter[tuple[int, int]] = Counter()
    live_bytes = peak_bytes = peak_event_count = 0
    for event_count, event in enumerate(events, 1):
        buffer_range, delta = ranges[event.buffer_id], -1 if event.kind == _FREE else 1
        reference_counts[buffer_range] += delta
        if reference_counts[buffer_range] == max(0, delta):  # its first allocation or its last free
            live_bytes += delta * buffer_range[1]
        if live_bytes > peak_bytes:
            peak_bytes, peak_event_count = live_bytes, event_count
    del events[peak_event_count:]
    freed_ids = {event.buffer_id for event in events if event.kind == _FREE}
    return list(dict.fromkeys(event.buffer_id for event in reversed(events) if event.buffer_id not in freed_ids))


def _slice_block(size_bytes: int, buffers: list[tuple[int, int, OpLabel]], live_count: int) -> list[BufferSlice]:
    """Assign each byte to the first of `buffers` that covers it, and padding to the preceding slice.

    The first `live_count` buffers are live at the peak. The others count as temporaries.
    """
    boundaries = sorted({0, size_bytes, *(edge for offset, size, _ in buffers for edge in (offset, offset + size))})
    owner_by_interval: dict[int, int] = {}
    for owner, (offset, size, _) in reversed(list(enumerate(buffers))):
        intervals = range(bisect_left(boundaries, offset), bisect_left(boundaries, offset + size))
        owner_by_interval.update(dict.fromkeys(intervals, owner))
    slices: list[BufferSlice] = []
    owner = newest_index = 0
    for interval, offset in enumerate(boundaries[:-1]):
        owner = owner_by_interval.get(interval, owner)
        layer, phase, is_gradient = buffers[owner][2]
        category = Category.TEMPORARIES
        if owner < live_count and (is_gradient or phase == Phase.FORWARD):
            category = Category.GRADIENTS if is_gradient else Category.ACTIVATIONS
        if slices and slices[-1][2:] == (layer, phase, category):
            offset = slices.pop().offset
        slices.append(BufferSlice(offset, boundaries[interval + 1] - offset, layer, phase, category))
        if owner == 0:
            newest_index = len(slices) - 1
    return [slices.pop(newest_index), *slices]
