"""Collects what a simulation needs while a Keras loop runs. It keeps no reference to a model, tensor or dataset."""

import sys
from collections.abc import Callable
from dataclasses import dataclass, field
from math import prod
from typing import Any

import tensorflow as tf

from gpumem_magic.backends import keras_introspection
from gpumem_magic.backends.tensorflow import limit_padding, private
from gpumem_magic.backends.tensorflow.labeled_graph import LabeledGraph
from gpumem_magic.backends.tensorflow.pass_tracker import PassTracker
from gpumem_magic.backends.tensorflow.runtime import Gpu
from gpumem_magic.backends.tensorflow.simulator.program import Shape, Weight
from gpumem_magic.backends.tensorflow.variable_scanner import VariableRecord
from gpumem_magic.builder.sources import iter_user_frames
from gpumem_magic.capture.backend import CaptureContext
from gpumem_magic.capture.code_edits import SourceFile, collect_source_files

_STEP_FUNCTION_PREFIX = b"__inference_one_step_on_data"
_MAX_STEP_COUNT = 8


@dataclass(frozen=True, kw_only=True)
class KerasLoop:
    """One call of `fit`, `evaluate` or `predict`."""

    name: str
    outer: "KerasLoop | None"  # `fit`, if this is its validation
    input_kind: str  # of `x`: "array", "dataset" or "other"
    has_validation_dataset: bool
    sample_count: int | None
    locations: list[tuple[SourceFile, int]]
    has_keras_name: bool  # the calling code has a global variable `keras`


@dataclass(frozen=True, kw_only=True)
class ModelInfo:
    weight_bytes: int
    trainable_weights: list[Weight]
    layer_class_names: set[str]
    is_compiled: bool  # with XLA
    device_names: set[str]  # of its weights
    is_float32: bool
    has_batch_norm: bool  # that computes batch statistics
    optimizer_class_name: str
    accumulation_steps: int
    slots: set[VariableRecord]  # the optimizer's state per weight, without gradient accumulators
    accumulators: set[VariableRecord]


@dataclass(kw_only=True)
class RecordedStep:
    """A step function with concrete argument shapes, and the state of the GPU when it was last called."""

    loop: KerasLoop
    model: ModelInfo
    graph: LabeledGraph
    function_def: Any
    arguments: list[tuple[Shape, Any, bool]]  # as `private.get_argument_spec` returns them
    input_count: int
    call_site: int = 0
    variables: list[VariableRecord] = field(default_factory=list)
    in_use_bytes: int = 0  # without the inputs
    has_failed: bool = False  # in the last call

    @property
    def input_shapes(self) -> list[Shape]:
        return [shape for shape, _, _ in self.arguments[: self.input_count]]

    @property
    def input_sizes_bytes(self) -> list[int]:
        return [prod(shape) * dtype.size for shape, dtype, _ in self.arguments[: self.input_count]]

    @property
    def batch_size(self) -> int:
        return next((shape[0] for shape in self.input_shapes if shape), 0)


class StepCapture:
    def __init__(self, context: CaptureContext, passes: PassTracker) -> None:
        self._sources, self._scanner = context.sources, passes.scanner
        gpus = [device.gpu for device in passes.collector.reader.devices if device.gpu]
        self.gpu: Gpu | None = gpus[0] if gpus and context.takes_step_snapshots else None
        self.steps: dict[object, RecordedStep] = {}  # the least recently called first
        self._active: list[tuple[Any, KerasLoop]] = []  # models are referenced only while their loop runs

    def enter_loop(self, name: str, model: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Callable[[], None]:
        if not self.gpu or not private.is_keras3_model(model):
            return lambda: None
        inputs, frame = args[0] if args else kwargs.get("x"), sys._getframe()
        leaves = _list_leaves(inputs) if _get_input_kind(inputs) == "array" else []
        user_frame = next(iter_user_frames(frame), None)
        outer = self._active[-1][1] if self._active else None
        loop = KerasLoop(
            name=name,
            outer=outer,
            input_kind=_get_input_kind(inputs),
            has_validation_dataset=_get_input_kind(kwargs.get("validation_data")) == "dataset",
            sample_count=next((leaf.shape[0] for leaf in leaves if len(getattr(leaf, "shape", ()))), None),
            locations=outer.locations if outer else collect_source_files(frame),
            has_keras_name=bool(user_frame and "keras" in user_frame.f_globals),
        )
        self._active.append((model, loop))

        def exit_loop() -> None:
            self._active = [entry for entry in self._active if entry[1] is not loop]

        return exit_loop

    def enter_function_call(
        self, eager_context: Any, name: bytes, tensor_inputs: list[Any], inputs: list[Any], graph: LabeledGraph
    ) -> RecordedStep | None:
        """`inputs` are the leading `tensor_inputs`, which are not variables."""
        if not (self.gpu and self._active and name.startswith(_STEP_FUNCTION_PREFIX)):
            return None
        loop, key = self._active[-1][1], (name, *map(private.get_shape, inputs))
        step = self.steps.pop(key, None)
        is_first_call = not step or step.loop is not loop
        if not step:
            step = self._create_step(eager_context, name.decode(), tensor_inputs, inputs, graph)
        if is_first_call:
            step.loop, step.call_site = loop, self._sources.intern_frame_call_site(sys._getframe())
            step.variables = [record for record in self._scanner.get_live_records() if record.device == self.gpu.name]
        if len(self.steps) >= _MAX_STEP_COUNT:
            del self.steps[min(self.steps, key=lambda each: rank_step(self.steps[each]))]
        self.steps[key] = step
        # Later calls of `predict` would include its results so far, which a simulation adds in full.
        if (is_first_call or loop.name != "predict") and (counters := private.read_counters(self.gpu.name)):
            resident_inputs = [tensor for tensor in inputs if tensor.backing_device.endswith(self.gpu.name)]
            input_bytes = sum(prod(private.get_shape(tensor)) * tensor.dtype.size for tensor in resident_inputs)
            step.in_use_bytes = counters[0] - limit_padding.get_size_bytes(self.gpu) - input_bytes
        return step

    def _create_step(
        self, eager_context: Any, name: str, tensor_inputs: list[Any], inputs: list[Any], graph: LabeledGraph
    ) -> RecordedStep:
        model, loop = self._active[-1]
        sibling = next((step for step in self.steps.values() if step.graph is graph), None)  # with other input shapes
        return RecordedStep(
            loop=loop,
            model=sibling.model if sibling else self._describe_model(model),
            graph=graph,
            function_def=sibling.function_def if sibling else eager_context.get_function_def(name),
            arguments=list(map(private.get_argument_spec, tensor_inputs)),
            input_count=len(inputs),
        )

    def _describe_model(self, model: Any) -> ModelInfo:
        layers, optimizer = private.list_layers(model), getattr(model, "optimizer", None)

        def get_records(variables: list[Any]) -> set[VariableRecord]:
            return {record for variable in variables for record in self._scanner.get_records(variable)}

        weights = get_records(model.weights)
        slots = keras_introspection.get_slot_variables(optimizer) if optimizer else []
        accumulators = get_records(keras_introspection.get_gradient_accumulators(optimizer) if optimizer else [])
        inner_optimizer = getattr(optimizer, "inner_optimizer", optimizer)
        return ModelInfo(
            weight_bytes=sum(record.size_bytes for record in weights),
            trainable_weights=[
                Weight(tuple(weight.shape), record.size_bytes, record.layer)
                for weight in model.trainable_weights
                for record in self._scanner.get_records(weight)
            ],
            layer_class_names={type(layer).__name__ for layer in layers},
            is_compiled=bool(model.jit_compile),
            device_names={record.device for record in weights},
            is_float32=all(layer.dtype_policy.name == "float32" for layer in layers),
            has_batch_norm=any(type(layer).__name__ == "BatchNormalization" and layer.trainable for layer in layers),
            optimizer_class_name=type(inner_optimizer).__name__,
            accumulation_steps=getattr(inner_optimizer, "gradient_accumulation_steps", None) or 1,
            slots=get_records([slot for slot in slots if len(slot.shape)]) - accumulators,
            accumulators=accumulators,
        )


def rank_step(step: RecordedStep) -> tuple[bool, int]:
    """A sort key: the step with the largest one most probably needs the most memory."""
    return step.graph.runs_backward, sum(step.input_sizes_bytes) + step.model.weight_bytes


def _get_input_kind(inputs: Any) -> str:
    if isinstance(inputs, tf.data.Dataset):
        return "dataset"
    return "array" if all(hasattr(type(leaf), "__array__") for leaf in _list_leaves(inputs)) else "other"


def _list_leaves(inputs: Any) -> list[Any]:
    if isinstance(inputs, dict):
        return list(inputs.values())
    return list(inputs) if isinstance(inputs, list | tuple) else [inputs]
