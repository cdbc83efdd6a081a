"""Classifies a graph's ops as backward pass, optimizer and so on, by op type and by the flow of gradients."""

import re
from collections.abc import Mapping
from typing import NamedTuple

from gpumem_magic.backends.tensorflow.op_graph import Op, OpGraph
from gpumem_magic.backends.tensorflow.variable_scanner import VariableRecord
from gpumem_magic.importers.dataflow import find_reachable, get_consumers
from gpumem_magic.importers.xplane.op_names import GRADIENT_SCOPE
from gpumem_magic.trace.model import Category

INITIALIZER_SCOPE = re.compile(r"/(Initializer|initial_value|IsInitialized)(/.*|$)")
PASS_THROUGH_OPS = ("Identity", "IdentityN", "Reshape", "AddN", "Cast", "BiasAdd")  # often reuse an input's buffer

_WRITE_OP = re.compile(r"Assign|(Resource)?(Sparse)?(Apply|Scatter(?!Nd$))")
_UPDATE_OP = re.compile(r"AssignAdd|AssignSub|(Resource)?(Sparse)?Apply")
_GRADIENT_PRESERVING_OPS = (*PASS_THROUGH_OPS, "Mul", "RealDiv", "UnsortedSegmentSum")  # these scale or densify it


class OpRoles(NamedTuple):
    backward: set[Op]
    optimizer: set[Op]  # everything between the gradients and a variable write
    gradients: set[Op]  # of weights
    accumulations: set[Op]  # each adds a gradient to a variable that is not a weight
    updates: set[Op]  # the optimizer's other writes
    is_initializer: bool


def classify_ops(graph: OpGraph, records: Mapping[Op, VariableRecord]) -> OpRoles:
    inputs, consumers = graph.inputs, get_consumers(graph.inputs)
    gradient_scoped = {op for op in inputs if GRADIENT_SCOPE.match(op.name)}
    if not gradient_scoped:
        return _classify_without_backward(graph, records)
    downstream, upstream = find_reachable(consumers, gradient_scoped), find_reachable(inputs, gradient_scoped)
    backward = gradient_scoped | (downstream & upstream) | {op for op in downstream if op.op_type == "AddN"}
    writes = {op for op in downstream - upstream if _WRITE_OP.match(op.op_type)}
    # A weight's new value comes from the slots, so its path from the gradient includes a write and a read.
    slots = {inputs[op][0] for op in writes if inputs[op]} - upstream
    writes |= {op for op in find_reachable(consumers, slots) - upstream if _WRITE_OP.match(op.op_type)}
    # tf_keras has a function for each update, with ops that the gradient never reaches.
    update_functions = {op.function_index for op in writes} - {op.function_index for op in upstream}
    update_function_ops = {op for op in inputs if op.function_index in update_functions}
    optimizer = (find_reachable(inputs, writes) | update_function_ops) - upstream - backward
    pass_through_inputs = {op: inputs[op] for op in inputs if op.op_type in PASS_THROUGH_OPS}
    optimizer_inputs = (source for op in optimizer for source in inputs[op] if source in backward)
    gradients = find_reachable(pass_through_inputs, optimizer_inputs)
    # An op with a repeated input is excluded: a gradient times itself is an optimizer's second moment.
    preserving_inputs = {
        op: inputs[op]
        for op in downstream
        if op.op_type in _GRADIENT_PRESERVING_OPS and len(set(inputs[op])) == len(inputs[op])
    }
    slot_additions = (op for op in writes if op.op_type.startswith("AssignAdd") and inputs[op][0] in slots)
    accumulations = {op for op in slot_additions if find_reachable(preserving_inputs, inputs[op][1:]) & backward}
    return OpRoles(backward, optimizer, gradients, accumulations, writes - accumulations, is_initializer=False)


def _classify_without_backward(graph: OpGraph, records: Mapping[Op, VariableRecord]) -> OpRoles:
    """Such a graph may still apply gradients that another graph computed."""
    inputs = graph.inputs
    writes = {op for op in inputs if _WRITE_OP.match(op.op_type)}
    categories = {op: records[inputs[op][0]].category for op in writes if inputs[op] and inputs[op][0] in records}
    updated_categories = {category for op, category in categories.items() if _UPDATE_OP.match(op.op_type)}
    if any("Apply" in op.op_type for op in writes) or (
        Category.PARAMETERS in updated_categories and Category.OPTIMIZER in categories.values()
    ):
        return OpRoles(set(), set(inputs), set(), set(), writes, is_initializer=False)
    is_initializer = any(
        op.name.endswith("/Assign") or any(INITIALIZER_SCOPE.search(source.name) for source in inputs[op])
        for op in writes
    )
    return OpRoles(set(), set(), set(), set(), set(), is_initializer)
