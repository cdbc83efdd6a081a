"""Flattens the ops of a `tf.function` or of a `tf.compat.v1` session run into one dataflow graph."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

_MAX_INLINED_FUNCTIONS = 2_000
# Suffixes of op types. AutoGraph converts `for batch in dataset` to the last two.
_CALL_OPS = ("PartitionedCall", "While", "If", "Case", "ScanDataset", "ReduceDataset")


class Op(NamedTuple):
    name: str
    op_type: str
    function_index: int = 0  # names are unique only within a function


@dataclass
class OpGraph:
    inputs: dict[Op, list[Op]] = field(default_factory=dict)  # in topological order, without control edges
    arguments: list[Op] = field(default_factory=list)
    function_names: list[str] = field(default_factory=list)
    xla_functions: set[int] = field(default_factory=set)  # indexes of the functions that XLA runs as one op


def build_function_graph(name: str, get_function_def: Callable[[str], Any]) -> OpGraph:
    """Called functions are inlined, as the runtime does."""
    graph = OpGraph()

    def inline_function(function_name: str, arguments: list[Op], is_xla: bool) -> list[Op]:
        """Return the ops that produce the function's results."""
        function_def, function_index = get_function_def(function_name), len(graph.function_names)
        graph.function_names.append(function_name)
        if is_xla := is_xla or ("_XlaMustCompile" in function_def.attr and function_def.attr["_XlaMustCompile"].b):
            graph.xla_functions.add(function_index)
        parameters = [parameter.name for parameter in function_def.signature.input_arg]
        ops = dict(zip(parameters[::-1], arguments[::-1], strict=False))  # a branch does not receive the condition
        for parameter in parameters:
            if parameter not in ops:
                ops[parameter] = Op(parameter, "_Arg", function_index)
                graph.inputs[ops[parameter]] = []
        if not function_index:
            graph.arguments = [ops[parameter] for parameter in parameters]
        ops |= {node.name: Op(node.name, node.op, function_index) for node in function_def.node_def}
        aliases = {  # bypass IdentityN, which would merge the layers of all its tensors
            f"{node.name}:output:{index}": tensor_name
            for node in function_def.node_def
            if node.op == "IdentityN"
            for index, tensor_name in enumerate(node.input)
        }
        for node in function_def.node_def:
            producer_names = (aliases.get(tensor_name, tensor_name).partition(":")[0] for tensor_name in node.input)
            inputs = [ops[op_name] for op_name in producer_names if op_name in ops]
            results = [
                result
                for callee in _list_callees(node)
                if len(graph.function_names) < _MAX_INLINED_FUNCTIONS
                for result in inline_function(callee, inputs, is_xla)
            ]
            graph.inputs[ops[node.name]] = results or inputs
        result_names = (tensor_name.partition(":")[0] for tensor_name in function_def.ret.values())
        return [ops[op_name] for op_name in result_names if op_name in ops]

    inline_function(name, [], is_xla=False)
    return graph


def build_session_graph(graph: Any, op_names: Iterable[str]) -> OpGraph:
    """Include only `op_names` and the ops that they depend on."""
    required, stack = set(), [graph.get_operation_by_name(name) for name in op_names]
    while stack:
        if (operation := stack.pop()) not in required:
            required.add(operation)
            stack += [*(tensor.op for tensor in operation.inputs), *operation.control_inputs]
    operations = filter(required.__contains__, graph.get_operations())
    ops = {operation: Op(operation.name, operation.type) for operation in operations}
    return OpGraph({op: [ops[tensor.op] for tensor in operation.inputs] for operation, op in ops.items()})


def _list_callees(node: Any) -> list[str]:
    if not node.op.endswith(_CALL_OPS):
        return []
    return [callee.name for value in node.attr.values() for callee in (value.func, *value.list.func) if callee.name]
