"""Reads the lifetimes of a compiled step's buffers from the buffer assignment that the recording contains."""

import re
from collections.abc import Callable
from typing import Any, NamedTuple

from gpumem_magic.backends.tensorflow import private
from gpumem_magic.backends.tensorflow.simulator.program import Buffer, BufferClassifier, Shape
from gpumem_magic.errors import SimulationError
from gpumem_magic.importers.dataflow import find_reachable, get_consumers
from gpumem_magic.importers.xplane.xla_buffers import OpLabel, label_instructions
from gpumem_magic.trace.model import NO_LAYER, Phase

_FREE = 1  # of HeapSimulatorTrace.Event.Kind
_F32 = 11  # of PrimitiveType
_LOCAL_ID_MASK = 0xFFFFFFFF  # an instruction id has the id of its computation in the high bits
_FLOAT32_OP_NAME = re.compile(r"(?i)loss|entropy|gelu")  # these keep float32 buffers under mixed precision
_REMAT_SUFFIX = re.compile(r"\.remat\d*(\.\d+)?")


class XlaProgram(NamedTuple):
    buffers: list[Buffer]  # of the block that holds every temporary buffer
    plain_buffers: list[Buffer]  # as they would be without XLA's own rematerialization
    block_bytes: int
    outputs: list[Buffer]  # allocated before the program starts


def find_module(serialized_modules: list[bytes], input_shapes: list[Shape]) -> Any:
    """Return the HloProto that was compiled for `input_shapes`."""
    for hlo in map(private.parse_hlo_proto, reversed(serialized_modules)):
        shapes = [tuple(shape.dimensions) for shape in hlo.hlo_module.host_program_shape.parameters]
        if shapes[: len(input_shapes)] == input_shapes:
            return hlo
    raise SimulationError("the recording has no program that XLA compiled for the step; compilation may have failed")


def read_xla_program(
    hlo: Any, input_shapes: list[Shape], classifier: BufferClassifier, get_label: Callable[[str], OpLabel]
) -> XlaProgram:
    module, assignment = hlo.hlo_module, hlo.buffer_assignment
    if not assignment.buffer_allocations:
        raise SimulationError("XLA did not report the buffer assignment of the step")
    instructions = {each.id: each for computation in module.computations for each in computation.instructions}
    labels, independent_ids = label_instructions(module, get_label), _find_input_independent(module, len(input_shapes))
    logical_buffers = {buffer.id: buffer for buffer in assignment.logical_buffers}

    def create_buffer(buffer_id: int, start: int, end: int) -> Buffer:
        location = logical_buffers[buffer_id].defined_at
        instruction = instructions[location.instruction_id]
        shape = instruction.shape
        for index in location.shape_index:
            shape = shape.tuple_shapes[index]
        dimensions: Shape = tuple(shape.dimensions)
        label = labels.get(location.instruction_id, OpLabel(NO_LAYER, Phase.FORWARD))
        label, is_batched = classifier.classify(dimensions, label, location.instruction_id not in independent_ids)
        is_autocast = shape.element_type == _F32 and not _FLOAT32_OP_NAME.search(instruction.metadata.op_name)
        return Buffer(logical_buffers[buffer_id].size, start, end, label, is_batched, is_autocast)

    blocks = [
        block
        for block in assignment.buffer_allocations
        if block.assigned and not (block.is_entry_computation_parameter or block.is_constant or block.is_thread_local)
    ]
    outputs = [
        create_buffer(max(block.assigned, key=lambda each: each.size).logical_buffer_id, 0, 1)
        for block in blocks
        if block.maybe_live_out and block.size
    ]
    temporary_blocks = [block for block in blocks if not block.maybe_live_out]
    ranges = {
        each.logical_buffer_id: (block.index, each.offset, each.size)
        for block in temporary_blocks
        for each in block.assigned
        if each.size
    }
    lifetimes = _find_lifetimes(assignment.heap_simulator_traces, ranges)
    buffers = {buffer_id: create_buffer(buffer_id, *lifetime) for buffer_id, lifetime in lifetimes.items()}
    locations = {buffer_id: logical_buffers[buffer_id].defined_at for buffer_id in buffers}
    _mark_gemm_buffers(buffers, locations, instructions)
    plain_buffers = _merge_rematerialized(
        [
            (instructions[location.instruction_id].name, tuple(location.shape_index), buffers[buffer_id])
            for buffer_id, location in locations.items()
        ]
    )
    return XlaProgram(list(buffers.values()), plain_buffers, sum(block.size for block in temporary_blocks), outputs)


def _mark_gemm_buffers(buffers: dict[int, Buffer], locations: dict[int, Any], instructions: dict[int, Any]) -> None:
    """Set `is_gemm_gradient` and `is_gemm_operand` in `buffers`."""
    buffer_ids = {(each.instruction_id, tuple(each.shape_index)): key for key, each in locations.items()}

    def get_operands(instruction: Any) -> list[Any]:
        high_bits = instruction.id & ~_LOCAL_ID_MASK
        return [instructions[high_bits | key] for key in instruction.operand_ids]

    for buffer_id, location in locations.items():
        gemm = instructions[location.instruction_id]
        is_gemm = gemm.name.startswith("gemm_fusion") or gemm.custom_call_target.startswith("__cublas")
        if not (is_gemm and buffers[buffer_id].label.is_gradient):
            continue
        buffers[buffer_id] = buffers[buffer_id]._replace(is_gemm_gradient=True)
        for operand in get_operands(gemm):
            source = operand
            shape_index: tuple[int, ...] = ()
            while source.opcode in ("bitcast", "get-tuple-element"):
                shape_index = shape_index if source.opcode == "bitcast" else (source.tuple_index, *shape_index)
                source = get_operands(source)[0]
            if (operand_id := buffer_ids.get((source.id, shape_index))) is not None:
                # A fusion that also reduces this operand to a bias gradient has the op name of that gradient.
                label = buffers[operand_id].label._replace(is_gradient=False)
                buffers[operand_id] = buffers[operand_id]._replace(label=label, is_batched=True, is_gemm_operand=True)


def _find_input_independent(module: Any, input_count: int) -> set[int]:
    """Return the ids of the entry computation's instructions that do not depend on the batch."""
    entry = next(each for each in module.computations if each.id == module.entry_computation_id)
    operands = {
        each.id & _LOCAL_ID_MASK: [key & _LOCAL_ID_MASK for key in each.operand_ids] for each in entry.instructions
    }
    input_ids = {
        each.id & _LOCAL_ID_MASK
        for each in entry.instructions
        if each.opcode == "parameter" and each.parameter_number < input_count
    }
    dependent_ids = find_reachable(get_consumers(operands), input_ids)
    return {each.id for each in entry.instructions if each.id & _LOCAL_ID_MASK not in dependent_ids}


def _find_lifetimes(heap_traces: Any, ranges: dict[int, tuple[int, int, int]]) -> dict[int, tuple[int, int]]:
    """Buffers that occupy one range at the same time are aliases, and the first represents them."""
    events = [event for trace in heap_traces for event in trace.events if event.buffer_id in ranges]
    lifetimes: dict[int, tuple[int, int]] = {}
    live: dict[tuple[int, int, int], tuple[int, set[int]]] = {}  # by range: the first buffer, and the live aliases
    for time, event in enumerate(events):
        buffer_range = ranges[event.buffer_id]
        if event.kind != _FREE:
            if buffer_range not in live:
                live[buffer_range], lifetimes[event.buffer_id] = (event.buffer_id, set()), (time, len(events))
            live[buffer_range][1].add(event.buffer_id)
        elif buffer_range in live:
            first_id, alias_ids = live[buffer_range]
            alias_ids.discard(event.buffer_id)
            if not alias_ids:
                del live[buffer_range]
                lifetimes[first_id] = (lifetimes[first_id][0], time)
    return lifetimes


def _merge_rematerialized(named_buffers: list[tuple[str, tuple[int, ...], Buffer]]) -> list[Buffer]:
    """XLA recomputes buffers only while the program exceeds the GPU, so a smaller program keeps the originals."""
    merged: dict[tuple[str, tuple[int, ...]], Buffer] = {}
    for name, shape_index, buffer in named_buffers:
        key = (_REMAT_SUFFIX.sub("", name), shape_index)
        first = merged.get(key, buffer)
        merged[key] = first._replace(
            start=min(first.start, buffer.start),
            end=max(first.end, buffer.end),
            is_gemm_operand=first.is_gemm_operand or buffer.is_gemm_operand,
        )
    return list(merged.values())
