"""Tracks eager code: layer calls, backward passes and optimizer steps."""

from bisect import bisect_right
from collections.abc import Callable
from typing import Any

import numpy as np
import tensorflow as tf

from gpumem_magic.backends.keras_introspection import get_own_weights, get_sublayers
from gpumem_magic.backends.tensorflow import markers, private
from gpumem_magic.backends.tensorflow.layer_namer import NamedLayer
from gpumem_magic.backends.tensorflow.pass_tracker import LOSS_SPAN, PassTracker
from gpumem_magic.builder.sources import is_user_class
from gpumem_magic.builder.spans import Span, format_shapes
from gpumem_magic.capture.wrappers import ExitCallback
from gpumem_magic.trace.model import NO_LAYER, Phase

_MAX_LAYER_SWITCHES = 200_000  # kept for a tape's backward pass
_IDLE_SPAN, _BACKWARD_SPAN = Span(Phase.OTHER), Span(Phase.BACKWARD)


class EagerTracker:
    def __init__(self, passes: PassTracker) -> None:
        self._passes, self._lines = passes, passes.lines
        self._scanner, self._namer = passes.scanner, passes.scanner.namer
        self._current_layer: NamedLayer | None = None
        # The tensor id at each layer switch, and the new layer. They map a tensor to the layer that created it.
        self._switch_tensor_ids, self._switch_layers = [0], [NO_LAYER]
        # Set from a backward pass until the next optimizer step or model call.
        self._gradient_source_ids: set[int] = set()
        self._first_gradient_id = 0

    def register_layer(self, layer: Any) -> NamedLayer:
        namer = self._namer
        if id(layer) not in namer.by_id:
            if isinstance(layer, private.get_layer_classes()) and namer.should_scan_for(layer):
                self._passes.scan_variables()
            if id(layer) not in namer.by_id:
                namer.name_unreferenced_layer(layer, None)
                self._scanner.needs_scan |= bool(get_sublayers(layer))
        return namer.by_id[id(layer)]

    def enter_layer_call(self, layer: Any, /, *args: Any, **kwargs: Any) -> ExitCallback:
        passes, namer = self._passes, self._namer
        if not passes.should_track_eager_call():
            return None
        if passes.is_tracked_thread:
            named_layer = namer.by_id.get(id(layer)) or namer.name_unreferenced_layer(layer, self._current_layer)
            return self._enter_layer(named_layer, layer)
        arguments = tf.nest.flatten((args, kwargs))
        inputs = [value for value in arguments if isinstance(value, private.EagerTensor | np.ndarray)]
        if not inputs:
            return None  # a symbolic call that builds a model
        named_layer, is_taped = self.register_layer(layer), private.is_tape_recording()
        # Losses and data transforms get their own layers, but do not count as a forward pass of the model.
        is_model = bool(named_layer.children or get_own_weights(layer) or not getattr(layer, "built", True))
        next_span = LOSS_SPAN if is_taped else _IDLE_SPAN
        if is_model:
            input_shapes = list(map(private.get_shape, inputs))
            span = Span(Phase.FORWARD, 0, named_layer.index, format_shapes(input_shapes), not is_taped)
            passes.update_sampling(span, input_shapes)
        else:
            span = next_span._replace(is_evaluation=not is_taped)
        passes.mark_inputs(inputs)
        self._current_layer, self._gradient_source_ids = None, set()
        end_pass, exit_layer = passes.begin_pass(span), self._enter_layer(named_layer, layer)

        def exit_layer_call() -> None:
            exit_layer()
            if passes.is_tracked_thread:
                end_pass(next_span)

        return exit_layer_call

    def enter_backward(self, _tape: Any, _targets: Any, sources: Any, *_args: Any, **_kwargs: Any) -> ExitCallback:
        passes = self._passes
        if not passes.should_track_eager_call() or passes.phase == Phase.BACKWARD:
            return None
        outer_layer, first_tensor_id, source_ids = passes.layer, private.generate_tensor_id(), set(map(id, sources))
        is_in_forward = passes.is_tracked_thread or private.is_tape_recording()
        next_span = LOSS_SPAN if is_in_forward else Span(Phase.OTHER, after_backward=True)
        end_pass, was_tracing = passes.begin_pass(_BACKWARD_SPAN), self._lines.set_tracing(False)
        passes.collector.add_marker(markers.BackwardBoundary(is_end=False))

        def exit_backward() -> None:
            self._lines.set_tracing(was_tracing)
            if not passes.is_tracked_thread:
                return
            if not is_in_forward:
                passes.collector.add_marker(markers.BackwardBoundary(is_end=True))
                self._first_gradient_id, self._gradient_source_ids = first_tensor_id, source_ids
            self._switch_layer(outer_layer)
            end_pass(next_span)

        return exit_backward

    def enter_gradient_function(self, tensor_id: int) -> None:
        passes = self._passes
        is_tracked = tensor_id and passes.phase == Phase.BACKWARD and passes.is_tracked_thread
        if is_tracked and (layer := self._find_creating_layer(tensor_id)) != passes.layer:
            self._switch_layer(layer)

    def enter_assign_add(self, variable: Any, delta: Any, *_args: Any, **_kwargs: Any) -> ExitCallback:
        """`variable` is a gradient accumulator if `delta` is a gradient and `variable` is not one of its sources."""
        source_ids = self._gradient_source_ids
        if source_ids and self._passes.thread_id is None and id(private.get_handle(variable)) not in source_ids:
            tensor_id = private.get_tensor_id(delta.values if isinstance(delta, tf.IndexedSlices) else delta)
            if tensor_id > self._first_gradient_id and variable.shape.rank:
                for record in self._scanner.get_records(variable):
                    record.accumulated_layer = self._find_creating_layer(tensor_id)
        return None

    def enter_optimizer_step(self, optimizer: Any, *args: Any, **kwargs: Any) -> ExitCallback:
        passes, scanner = self._passes, self._scanner
        if optimizer not in scanner.optimizers:
            scanner.optimizers.add(optimizer)
            scanner.needs_scan = True
        if not passes.should_track_eager_call() or passes.phase == Phase.OPTIMIZER:
            return None
        variable_classes, self._gradient_source_ids = private.get_variable_classes(), set()
        weights = [value for value in tf.nest.flatten((args, kwargs)) if isinstance(value, variable_classes)]
        passes.scan_variables(only_if_due=True)
        parameters = scanner.get_optimizer_parameters(optimizer, weights or get_own_weights(optimizer))
        end_pass = passes.begin_pass(Span(Phase.OPTIMIZER, optimizer_parameters=parameters))
        was_tracing = self._lines.set_tracing(False)

        def exit_optimizer_step() -> None:
            self._lines.set_tracing(was_tracing)
            if passes.is_tracked_thread:
                end_pass(Span(Phase.OTHER, after_optimizer=id(optimizer)))

        return exit_optimizer_step

    def _enter_layer(self, named_layer: NamedLayer, layer: Any) -> Callable[[], None]:
        outer_named_layer, outer_layer = self._current_layer, self._passes.layer
        was_tracing = self._lines.set_tracing(is_user_class(type(layer)))
        self._current_layer = named_layer
        self._switch_layer(named_layer.index)

        def exit_layer() -> None:
            if self._passes.is_tracked_thread:
                self._current_layer = outer_named_layer
                self._switch_layer(outer_layer)
            self._lines.set_tracing(was_tracing)

        return exit_layer

    def _switch_layer(self, layer: int) -> None:
        self._passes.set_layer(layer)
        self._switch_tensor_ids.append(private.generate_tensor_id())
        self._switch_layers.append(layer)
        if len(self._switch_layers) > 2 * _MAX_LAYER_SWITCHES:
            del self._switch_tensor_ids[1:_MAX_LAYER_SWITCHES], self._switch_layers[1:_MAX_LAYER_SWITCHES]

    def _find_creating_layer(self, tensor_id: int) -> int:
        return self._switch_layers[bisect_right(self._switch_tensor_ids, tensor_id) - 1]
