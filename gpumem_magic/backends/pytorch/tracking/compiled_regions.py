"""Names the regions that torch.compile generates with Inductor, and splits their forward pass into layers.

The hooks run only when a compiled graph is executed, so the compiler never traces them.
"""

import sys
import threading
from collections import OrderedDict
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from typing import Any, NamedTuple

import torch
from torch.nn import Parameter

from gpumem_magic.backends.pytorch import private
from gpumem_magic.backends.pytorch.tracking.inductor_code import NO_WEIGHT, GeneratedCall
from gpumem_magic.backends.pytorch.tracking.phase_tracker import PhaseTracker
from gpumem_magic.capture.patches import call_when_imported
from gpumem_magic.capture.wrappers import ExitCallback, wrap_method
from gpumem_magic.trace.model import NO_LAYER

COMPILER_LAYER = "(torch.compile)"

_MAX_PENDING_REGIONS = 10_000


class _GraphLayers(NamedTuple):
    region: int  # the innermost layer that contains all weights of the graph
    allocation_layers: list[int]


class _ThreadState(threading.local):
    allocation_layers: Sequence[int] = ()  # of the running graph
    leave_compiler: ExitCallback = None


class CompiledRegionTracker:
    def __init__(self, tracker: PhaseTracker, exit_stack: ExitStack) -> None:
        self._tracker, self._exit_stack = tracker, exit_stack
        self._switch_layer = tracker.tagger.switch_layer
        self._thread = _ThreadState()
        self._call_by_cache_key: dict[str, GeneratedCall | None] = {}
        self._graph_layers: dict[tuple[str, tuple[int | None, ...]], _GraphLayers] = {}
        self._region_by_node: OrderedDict[int, int] = OrderedDict()  # by sequence number

    def install(self) -> None:
        self._wrap_when_imported(*private.COMPILED_GRAPH_CALL, self._enter_graph)
        self._wrap_when_imported(*private.AUTOTUNER_BENCHMARK, self._enter_compiler)
        self._exit_stack.callback(call_when_imported(private.COMPILE_CALLBACK_MODULE, self._register_callbacks))

    def _wrap_when_imported(
        self, module_name: str, class_name: str, method_name: str, enter: Callable[..., ExitCallback]
    ) -> None:
        def install_wrapper() -> None:
            with self._tracker.guard:
                owner = getattr(sys.modules[module_name], class_name)
                self._exit_stack.callback(wrap_method(owner, method_name, enter, self._tracker.guard))

        self._exit_stack.callback(call_when_imported(module_name, install_wrapper))

    def _register_callbacks(self) -> None:
        thread = self._thread

        def begin_compilation(details: Any = None) -> None:
            if "CUDAGRAPH" not in str(details):  # recording a CUDA graph is a real pass
                thread.leave_compiler = self._enter_compiler()

        def end_compilation(_details: Any = None) -> None:
            leave_compiler, thread.leave_compiler = thread.leave_compiler, None
            if leave_compiler:
                leave_compiler()

        self._exit_stack.callback(private.register_compile_callbacks(begin_compilation, end_compilation))

    def _enter_compiler(self, *_args: Any, **_kwargs: Any) -> ExitCallback:
        """Compilation has its own layer, because autotuning allocates memory that no later step needs."""
        return self._enter_layer(self._tracker.namer.table.intern_layer(COMPILER_LAYER, "Compiler"))

    def _enter_layer(self, layer: int) -> ExitCallback:
        outer_layer = self._switch_layer(layer)

        def leave_layer() -> None:
            self._switch_layer(outer_layer)

        return leave_layer

    @private.exclude_from_compile(recursive=True)
    def _enter_graph(self, graph: Any, inputs: Sequence[Any]) -> ExitCallback:
        if graph.fx_kwargs.get("is_backward"):
            node_number = private.get_current_node_number()
            region = None if node_number is None else self._region_by_node.get(node_number)
            return self._enter_layer(region) if region else None
        is_inference = graph.fx_kwargs.get("is_inference")
        for index in graph.mutated_input_idxs if is_inference else ():
            if isinstance(inputs[index], Parameter):
                return self._enter_optimizer(graph, inputs[index])
        region, allocation_layers = self._get_graph_layers(graph, inputs)
        if region == NO_LAYER:
            return None
        tracker, thread = self._tracker, self._thread
        # Autograd has already created the graph's single node, and has disabled gradients.
        node_count = 0 if is_inference else 1
        if node_count:
            self._region_by_node[private.get_next_sequence_number() - 1] = region
            if len(self._region_by_node) > _MAX_PENDING_REGIONS:
                self._region_by_node.popitem(last=False)
        # A compiled function inlines the model, so no module call has begun the pass.
        module = None if tracker.tagger.thread.is_in_forward else tracker.namer.get_module(region)
        if module is not None:
            with torch.set_grad_enabled(bool(node_count)):
                tracker.enter_forward(module, _filter_data_inputs(inputs, graph), node_count)
        outer_layer, thread.allocation_layers = self._switch_layer(region), allocation_layers

        def leave_graph() -> None:
            thread.allocation_layers = ()
            self._switch_layer(outer_layer)
            if module is not None:
                with torch.set_grad_enabled(bool(node_count)):
                    tracker.leave_forward()

        return leave_graph

    def _enter_optimizer(self, graph: Any, parameter: Parameter) -> ExitCallback:
        """A compiled optimizer step runs no hooks. If it has several graphs, the first one counts as the step."""
        tracker = self._tracker
        if graph.cache_key not in self._call_by_cache_key:
            self._call_by_cache_key[graph.cache_key] = None
            tracker.discover_weights()
        optimizer = tracker.scanner.find_optimizer(parameter) if tracker.has_unused_gradients else None
        if optimizer is None:
            return None
        tracker.enter_optimizer(optimizer)
        return lambda: tracker.leave_optimizer(optimizer)

    def _get_graph_layers(self, graph: Any, inputs: Sequence[Any]) -> _GraphLayers:
        """The cache key includes the layers of `inputs`, because separately compiled blocks can share one graph."""
        scanner = self._tracker.scanner
        if (key := (graph.cache_key, scanner.get_parameter_layers(inputs))) not in self._graph_layers:
            if None in key[1]:
                self._tracker.discover_weights()
                key = (graph.cache_key, scanner.get_parameter_layers(inputs))
            self._graph_layers[key] = self._compute_graph_layers(graph, inputs, key[1])
        return self._graph_layers[key]

    def _compute_graph_layers(
        self, graph: Any, inputs: Sequence[Any], input_layers: tuple[int | None, ...]
    ) -> _GraphLayers:
        weight_layers = {index: layer for index, layer in enumerate(input_layers) if layer}
        region = self._tracker.namer.table.find_common_ancestor(weight_layers.values())
        call = self._instrument_graph(graph) if region else None
        if not call:
            return _GraphLayers(region, [])
        last_layers = self._tracker.scanner.get_last_layers()
        layer_by_weight, second_uses = weight_layers | {NO_WEIGHT: region}, {}
        for index, layer in weight_layers.items():
            if (last_layer := last_layers.get(id(inputs[index]), layer)) != layer:  # a tied weight
                second_uses[index] = index + len(inputs)
                layer_by_weight[second_uses[index]] = last_layer
        weights = call.map_allocations_to_weights(weight_layers.keys(), second_uses)
        return _GraphLayers(region, [layer_by_weight[weight] for weight in weights])

    def _instrument_graph(self, graph: Any) -> GeneratedCall | None:
        """Make the generated function call `_before_allocation`, until the recording ends."""
        if graph.cache_key not in self._call_by_cache_key:
            self._call_by_cache_key[graph.cache_key] = None
            if function := private.find_generated_function(graph.cache_key):
                call, code = GeneratedCall(graph.source_code), function.__code__
                function.__code__ = call.compile_with_callback(code.co_filename, self._before_allocation)
                self._exit_stack.callback(setattr, function, "__code__", code)
                self._call_by_cache_key[graph.cache_key] = call
        return self._call_by_cache_key[graph.cache_key]

    def _before_allocation(self, allocation_index: int) -> None:
        if allocation_index < len(layers := self._thread.allocation_layers):
            self._switch_layer(layers[allocation_index])


def _filter_data_inputs(inputs: Sequence[Any], graph: Any) -> tuple[Any, ...]:
    """Return `inputs` without parameters and buffers."""
    static_indexes = set(graph.fx_kwargs.get("static_input_idxs") or ())
    return tuple(
        value for index, value in enumerate(inputs) if index not in static_indexes and not isinstance(value, Parameter)
    )
