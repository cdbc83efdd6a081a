"""Derives the lifetimes of an uncompiled step's tensors from its traced graph.

The executor runs GPU ops in breadth-first order, and frees a tensor when its last consumer has run.
"""

from collections import Counter, defaultdict, deque
from collections.abc import Callable
from dataclasses import dataclass
from math import prod
from typing import Any

import tensorflow as tf

from gpumem_magic.backends.tensorflow import private
from gpumem_magic.backends.tensorflow.simulator.program import Buffer, BufferClassifier, Shape
from gpumem_magic.errors import SimulationError
from gpumem_magic.importers.xplane.xla_buffers import OpLabel
from gpumem_magic.sizes import MIB

_SOURCE_OPS = {"Placeholder", "VarHandleOp", "ReadVariableOp", "Const"}  # they allocate nothing during a step
_SHAPE_OPS = {"Shape", "ShapeN", "Size", "Rank"}  # folded into constants
_ALIAS_OPS = {"Identity", "IdentityN", "Reshape", "Squeeze", "ExpandDims", "StopGradient", "EnsureShape",
              "PreventGradient", "Bitcast"}  # fmt: skip
_ALIAS_IF_SAME_SIZE_OPS = {"BroadcastTo", "Tile", "Sum", "Mean", "StridedSlice", "Slice"}
# These write to the buffer of an operand that has no other reference.
_IN_PLACE_OPS = {"Add", "AddV2", "AddN", "Sub", "Mul", "MulNoNan", "RealDiv", "DivNoNan", "Neg", "Square", "Sqrt",
                 "Rsqrt", "Exp", "Log", "Erf", "Tanh", "Sigmoid", "Relu", "Relu6", "LeakyRelu", "Elu", "Selu",
                 "Softplus", "Maximum", "Minimum", "Pow", "Abs", "Reciprocal", "SquaredDifference", "BiasAdd",
                 "Softmax", "LogSoftmax", "SelectV2", "Select", "ReluGrad", "Relu6Grad", "LeakyReluGrad", "EluGrad",
                 "SigmoidGrad", "TanhGrad", "RsqrtGrad", "SqrtGrad", "ZerosLike", "OnesLike",
                 "SparseSoftmaxCrossEntropyWithLogits", "SoftmaxCrossEntropyWithLogits"}  # fmt: skip
_UNSUPPORTED_OP_PREFIXES = ("CudnnRNN", "TensorList", "EagerPyFunc", "PyFunc")
_CONVOLUTION_OP_PREFIXES = ("Conv2D", "Conv3D")
_AUTOTUNING_BYTES = 32 * MIB  # the guard zones that the first run of a convolution allocates
_MIN_BUFFER_BYTES = 1024


@dataclass(eq=False)
class _Storage:
    tensor: Any
    size_bytes: int
    start: int
    end: int = 0
    reference_count: int = 0


def read_graph_buffers(
    function_def: Any,
    arguments: list[tuple[Shape, Any, bool]],
    classifier: BufferClassifier,
    get_label: Callable[[str], OpLabel],
) -> tuple[list[Buffer], int]:
    """Return the buffers, and the size of the results. An argument is a shape, a dtype and whether it is a variable."""
    for node in function_def.node_def:
        if node.op.startswith(_UNSUPPORTED_OP_PREFIXES) or any(value.func.name for value in node.attr.values()):
            raise SimulationError(f"the op {node.name} ({node.op}) can be simulated only with jit_compile=True")
    operations = private.import_function_graph(function_def, arguments).get_operations()
    result_names = {name.partition(":")[0] for name in function_def.ret.values()}
    inputs = _optimize_graph(operations, result_names | set(function_def.control_ret.values()))
    order = _schedule_ops(inputs)
    dependent_ops = set()
    for operation in order:
        if operation.type == "Placeholder" or any(tensor.op in dependent_ops for tensor in inputs[operation]):
            dependent_ops.add(operation)
    buffers = []
    for storage in _assign_storages(order, inputs):
        if storage.size_bytes >= _MIN_BUFFER_BYTES:
            tensor = storage.tensor
            label, is_batched = classifier.classify(
                tuple(tensor.shape), get_label(tensor.op.name), tensor.op in dependent_ops
            )
            buffers.append(Buffer(storage.size_bytes, storage.start, storage.end or len(order), label, is_batched))
    buffers += [
        Buffer(_AUTOTUNING_BYTES, time, time + 1, get_label(operation.name)._replace(is_gradient=False), False)
        for time, operation in enumerate(order)
        if operation.type.startswith(_CONVOLUTION_OP_PREFIXES)
    ]
    results = [operation.outputs[0] for operation in operations if operation.name in result_names]
    return buffers, sum(map(_get_size_bytes, results))


def _optimize_graph(operations: list[Any], root_names: set[str]) -> dict[Any, list[Any]]:
    """Return the input tensors of each op, after the pruning and deduplication that Grappler does."""
    replacements: dict[Any, Any] = {}
    first_by_key: dict[object, Any] = {}
    inputs: dict[Any, list[Any]] = {}
    for operation in operations:
        sources = [
            replacements.get(tensor.op, tensor.op).outputs[tensor.value_index]
            for tensor in (() if operation.type in _SHAPE_OPS else operation.inputs)
        ]
        inputs[operation] = sources
        is_stateless = not private.is_stateful_op(operation) and operation.name not in root_names
        if is_stateless and operation.type not in (*_SHAPE_OPS, "Placeholder"):
            attributes = sorted((name, value.SerializeToString()) for name, value in operation.node_def.attr.items())
            key = (operation.type, *(tensor.name for tensor in sources), *attributes)
            replacements[operation] = first_by_key.setdefault(key, operation)
    required, stack = set(), [operation for operation in operations if operation.name in root_names]
    while stack:
        if (operation := stack.pop()) not in required:
            required.add(operation)
            stack += [*(tensor.op for tensor in inputs[operation]), *operation.control_inputs]
    return {operation: sources for operation, sources in inputs.items() if operation in required}


def _schedule_ops(inputs: dict[Any, list[Any]]) -> list[Any]:
    consumers, pending_counts = defaultdict(list), Counter[Any]()
    for operation, sources in inputs.items():
        for producer in (*(tensor.op for tensor in sources), *operation.control_inputs):
            consumers[producer].append(operation)
            pending_counts[operation] += 1
    order, ready = [], deque(operation for operation in inputs if not pending_counts[operation])
    while ready:
        order.append(operation := ready.popleft())
        for consumer in consumers[operation]:
            pending_counts[consumer] -= 1
            if not pending_counts[consumer]:
                # Grappler removes an alias or merges it with its neighbors, so it does not delay its consumers.
                (ready.appendleft if consumer.type in _ALIAS_OPS else ready.append)(consumer)
    return order


def _assign_storages(order: list[Any], inputs: dict[Any, list[Any]]) -> list[_Storage]:
    use_counts = Counter(tensor.name for sources in inputs.values() for tensor in sources)
    storage_by_tensor: dict[str, _Storage | None] = {}
    storages = []
    for time, operation in enumerate(order):
        operands = [storage_by_tensor[tensor.name] for tensor in inputs[operation]]
        reusable = [each for each in operands if each and each.reference_count == 1 and operation.type in _IN_PLACE_OPS]
        results = []
        for index, tensor in enumerate(operation.outputs):
            if operation.type in _SOURCE_OPS or operation.type in _SHAPE_OPS:
                storage = None
            elif _is_alias(operation):
                storage = operands[index]
            else:
                size_bytes = _get_size_bytes(tensor)
                if reused := next((each for each in reusable if each.size_bytes == size_bytes), None):
                    reusable.remove(reused)
                    reused.end = time
                    operands = [each for each in operands if each is not reused]
                storages.append(storage := _Storage(tensor, size_bytes, time))
            storage_by_tensor[tensor.name] = storage
            if storage:
                storage.reference_count += use_counts[tensor.name] + 1
                results.append(storage)
        if operation.type.startswith(_CONVOLUTION_OP_PREFIXES) and operation.outputs[0].dtype == tf.float32:
            tensors = (*inputs[operation], *operation.outputs)  # cuDNN gets channels-first copies of these
            storages += [_Storage(tensor, _get_size_bytes(tensor), time, time + 1) for tensor in tensors]
        if operation.type in _CONVOLUTION_OP_PREFIXES:  # autotuning a forward convolution writes to a scratch output
            storages.append(_Storage(operation.outputs[0], _get_size_bytes(operation.outputs[0]), time, time + 1))
        for storage in filter(None, (*operands, *results)):
            storage.reference_count -= 1
            if not storage.reference_count:
                storage.end = time + 1
    return storages


def _is_alias(operation: Any) -> bool:
    if operation.type in _ALIAS_IF_SAME_SIZE_OPS:
        return bool(operation.inputs[0].shape.num_elements() == operation.outputs[0].shape.num_elements())
    return operation.type in _ALIAS_OPS


def _get_size_bytes(tensor: Any) -> int:
    if tensor.dtype in (tf.resource, tf.variant, tf.string):
        return 0
    if tensor.shape.is_fully_defined():
        return int(prod(tensor.shape) * tensor.dtype.size)
    if tensor.dtype.is_floating:
        raise SimulationError(f"the shape of {tensor.op.name} depends on tensor values")
    return 0
