"""Labels each op of a graph with its layer and phase.

Forward and gradient ops carry their layer's name scope. Optimizer ops do not, and inherit the layer of the gradient
that they consume. Ops without scopes, as in a plain `tf.Module`, take the layer of the variables that they read.
"""

from collections import Counter
from collections.abc import Mapping

from gpumem_magic.backends.tensorflow.layer_namer import LayerNamer
from gpumem_magic.backends.tensorflow.op_graph import Op, OpGraph
from gpumem_magic.backends.tensorflow.op_roles import INITIALIZER_SCOPE, PASS_THROUGH_OPS, classify_ops
from gpumem_magic.backends.tensorflow.variable_scanner import VariableRecord
from gpumem_magic.importers.dataflow import find_reachable, propagate_values
from gpumem_magic.importers.xplane.op_names import (
    GRADIENT_SCOPE,
    GRAPPLER_AFFIX,
    XLA_LAUNCH_OP,
    Scope,
    expand_scope_prefixes,
    find_enclosing_scope,
    get_gradient_scope,
    is_compiled_from,
)
from gpumem_magic.importers.xplane.xla_buffers import BufferSlice, OpLabel, compute_block_layouts, parse_hlo
from gpumem_magic.trace.model import NO_LAYER, Category, Phase

_HELPER_OPS = ("ReadVariableOp", "Const", "Identity", "Assign", "AssignVariableOp")
_NON_COMPUTE_OPS = ("_Arg", "NoOp", *_HELPER_OPS, *PASS_THROUGH_OPS)
_LOOP_OPS = ("While", "StatelessWhile", "NextIteration", "ReduceDataset")
_EVENTS_PER_OP, _EVENTS_PER_RUN = 3, 100  # approximate profiler events
_MAX_XLA_MODULE_COUNT = 4
_UNKNOWN_LABEL = OpLabel(NO_LAYER, Phase.OTHER)


class LabeledGraph:
    def __init__(self, graph: OpGraph, namer: LayerNamer, records: Mapping[Op, VariableRecord]) -> None:
        inputs = graph.inputs
        backward, optimizer, gradients, accumulations, updates, is_initializer = classify_ops(graph, records)
        scopes = _compute_scopes(inputs.keys() - optimizer, backward)
        weight_layers = {
            op: record.layer
            for op, record in records.items()
            if record.layer and record.category == Category.PARAMETERS
        }
        layer_by_scope = namer.resolve_scopes(scopes.values(), set(weight_layers.values()))
        layers = {op: layer for op, scope in scopes.items() if (layer := layer_by_scope[scope])}
        layers |= _infer_layers_from_weights(graph, weight_layers, scopes.keys() - layers.keys(), backward)
        if not scopes:  # only an optimizer runs, so its ops take the layers of the weights and slots
            layers = {op: record.owner_layer for op, record in records.items() if record.owner_layer}
        argument_ops = {op for op in inputs if op.op_type == "_Arg"}
        propagate_values(inputs, layers, (backward | optimizer | argument_ops) - layers.keys())

        self._labels: dict[str, OpLabel] = {}
        for op in inputs:
            phase = Phase.BACKWARD if op in backward else Phase.OPTIMIZER if op in optimizer else Phase.FORWARD
            label = OpLabel(layers.get(op, NO_LAYER), Phase.OTHER if is_initializer else phase, op in gradients)
            if label.layer or op.name not in self._labels:
                self._labels[op.name] = label
        forward = layers.keys() - backward if scopes and not is_initializer else ()
        root_counts = Counter(namer.table.layers[layers[op]].name.partition(".")[0] for op in forward)
        non_xla_ops = [op for op in inputs if op.function_index not in graph.xla_functions]

        self.called_layer = namer.table.intern_layer(root_counts.most_common(1)[0][0], "") if root_counts else NO_LAYER
        self.is_initializer = is_initializer
        self.is_compiled = bool(graph.xla_functions)
        self.xla_modules: list[bytes] = []  # serialized HloProtos, one for each set of argument shapes
        self.runs_backward = bool(backward)
        self.accumulator_layers = {
            records[inputs[op][0]]: layers.get(inputs[op][1], NO_LAYER)
            for op in accumulations
            if inputs[op][0] in records
        }
        # Derived from op names, so that a retraced function, as for the last batch's shape, has the same id.
        self.optimizer_id = (hash(frozenset(op.name for op in updates)) or 1) if updates else 0
        self.has_loop = any(op.op_type in _LOOP_OPS for op in non_xla_ops)
        self.event_count = _EVENTS_PER_OP * len(non_xla_ops) + _EVENTS_PER_RUN
        self._input_names = {op.name: [source.name for source in sources] for op, sources in inputs.items()}
        self._variable_bytes = {op.name: record.size_bytes for op, record in records.items()}
        self._function_names = ["cluster", *graph.function_names]
        self._seen_xla_modules: set[str] = set()
        self._xla_layouts: dict[int, list[BufferSlice]] = {}
        # XLA's allocations have no op name when a plain function calls the compiled one.
        self._op_cache: dict[str | None, tuple[OpLabel, bool]] = {None: (_UNKNOWN_LABEL, bool(graph.xla_functions))}

    def find_op(self, runtime_name: str | None) -> tuple[OpLabel, bool]:
        """Return the op's label, and whether the op launches an XLA program."""
        if runtime_name not in self._op_cache:
            assert runtime_name
            self._op_cache[runtime_name] = (self.find_label(runtime_name), bool(XLA_LAUNCH_OP.search(runtime_name)))
        return self._op_cache[runtime_name]

    def get_xla_layouts(self, xla_modules: dict[str, bytes]) -> dict[int, list[BufferSlice]]:
        """Return the slices of each XLA block by its size, including those of modules from earlier calls."""
        for module_name in xla_modules.keys() - self._seen_xla_modules:
            self._seen_xla_modules.add(module_name)
            if any(is_compiled_from(module_name, function_name) for function_name in self._function_names):
                self.xla_modules = [*self.xla_modules[1 - _MAX_XLA_MODULE_COUNT :], xla_modules[module_name]]
                self._xla_layouts |= compute_block_layouts(parse_hlo(xla_modules[module_name]), self.find_label)
        return self._xla_layouts

    def find_largest_input_bytes(self, runtime_name: str, bytes_by_op: dict[str | None, int]) -> int:
        """An op that is not in `bytes_by_op` ran in place, so its output has the size of its own input."""
        output_bytes = self._variable_bytes | {
            self._resolve_op_name(name): size_bytes for name, size_bytes in bytes_by_op.items() if name
        }
        in_place_inputs = {name: sources for name, sources in self._input_names.items() if name not in output_bytes}
        producers = find_reachable(in_place_inputs, self._input_names.get(self._resolve_op_name(runtime_name), ()))
        return max((output_bytes.get(name, 0) for name in producers), default=0)

    def find_label(self, runtime_name: str) -> OpLabel:
        return self._labels.get(self._resolve_op_name(runtime_name), _UNKNOWN_LABEL)

    def _resolve_op_name(self, runtime_name: str) -> str:
        """The runtime prefixes an op's name with those of its callers, and Grappler's rewrites add affixes."""
        parts = GRAPPLER_AFFIX.sub("", runtime_name).split("/")
        for length in range(len(parts), 0, -1):
            for start in range(len(parts) - length + 1):
                name = "/".join(parts[start : start + length])
                if name in self._labels and not XLA_LAUNCH_OP.search(name):
                    return name
        return ""


def _compute_scopes(ops: set[Op], backward: set[Op]) -> dict[Op, Scope]:
    scopes, op_names = {}, {op.name for op in ops}
    for op in ops - backward:
        scope_name = INITIALIZER_SCOPE.sub("", op.name).rpartition("/")[0]
        if op.op_type in _HELPER_OPS and scope_name in op_names:  # it is scoped under the op or variable that it serves
            scope_name = scope_name.rpartition("/")[0]
        scopes[op] = tuple(scope_name.split("/")) if scope_name else ()
    forward_scopes = expand_scope_prefixes(list(scopes.values()))
    has_forward = len(forward_scopes) > 1 or any(op.op_type not in _NON_COMPUTE_OPS for op in scopes)
    for op in backward:
        scope = get_gradient_scope(op.name)
        scopes[op] = find_enclosing_scope(scope, forward_scopes) if has_forward else scope
    return scopes


def _infer_layers_from_weights(
    graph: OpGraph, weight_layers: dict[Op, int], unscoped: set[Op], backward: set[Op]
) -> dict[Op, int]:
    """An op and its gradient take the layer of the weight that it reads, or else of the last one read upstream."""
    last_reads: dict[Op, tuple[int, int]] = {}  # (index of the op that read the weight, the weight's layer)
    for op_index, (op, sources) in enumerate(graph.inputs.items()):
        if op in unscoped and op not in backward:
            direct_reads = [(op_index, weight_layers[source]) for source in sources if source in weight_layers]
            if reads := direct_reads or [last_reads[source] for source in sources if source in last_reads]:
                last_reads[op] = max(reads)
    read_by_op_name = {op.name: read for op, read in last_reads.items()}
    for op in unscoped & backward:
        if read := read_by_op_name.get(GRADIENT_SCOPE.sub("", op.name).partition("/")[0].removesuffix("_grad")):
            last_reads[op] = read
    return {op: layer for op, (_, layer) in last_reads.items()}
