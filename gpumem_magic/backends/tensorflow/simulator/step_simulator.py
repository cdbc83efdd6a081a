"""The StepSimulator of Keras on TensorFlow."""

from dataclasses import replace
from functools import cached_property

from gpumem_magic.allocators.bfc import round_chunk_size
from gpumem_magic.backends.tensorflow.simulator import keras_code
from gpumem_magic.backends.tensorflow.simulator.graph_program import read_graph_buffers
from gpumem_magic.backends.tensorflow.simulator.layout import PersistentBlock, StepLayout, lay_out_step
from gpumem_magic.backends.tensorflow.simulator.program import (
    Buffer,
    BufferClassifier,
    append_update,
    find_peak,
    halve_activations,
    retain_gradients,
    scale_batch,
)
from gpumem_magic.backends.tensorflow.simulator.step_capture import RecordedStep, StepCapture, rank_step
from gpumem_magic.backends.tensorflow.simulator.xla_program import XlaProgram, find_module, read_xla_program
from gpumem_magic.builder.devices import DeviceEvents, build_devices
from gpumem_magic.builder.sources import SourceTable
from gpumem_magic.builder.spans import VARIABLE_OWNERSHIP, Span, encode_ownership, format_shapes
from gpumem_magic.capture.code_edits import format_edits
from gpumem_magic.capture.simulator import Simulation, StepDescription, create_simulated_info
from gpumem_magic.errors import SimulationError
from gpumem_magic.sizes import format_bytes
from gpumem_magic.trace.changes import Changes
from gpumem_magic.trace.model import Category, Device, Phase, Trace

_SUPPORTED_FIELDS = {"batch_size", "gradient_accumulation_steps", "precision", "optimizer"}
_REPLACEABLE_OPTIMIZERS = ("Adam", "AdamW")
# XLA takes over the buffers of the variables that a step updates. TensorFlow 2.22 frees them if the step fails, and
# aborts when the variables are deleted.
_RESTART_COMMENT = "# Restart Python first: a failed XLA step frees its variables, and TensorFlow can then crash."
_MIN_OTHER_FRACTION = 0.02  # of the peak; less memory outside the step is not worth a sentence
# Fractions of the step's temporary memory, from comparisons with reruns.
_GRAPH_MARGIN_FRACTION = 0.1
_CHANGED_XLA_MARGIN_FRACTION = 0.1


def create_simulator(capture: StepCapture, trace: Trace, sources: SourceTable) -> "KerasSimulator | None":
    """Select the step that ended in a fatal OOM. If a fatal OOM occurred outside a step, there is nothing to select."""
    device = next((each for each in trace.devices if capture.gpu and each.name == capture.gpu.name), None)
    steps = list(capture.steps.values())
    if not device or device.framework != "tensorflow" or not steps:
        return None
    if any(oom.is_fatal for each in trace.devices for oom in each.oom_events):
        is_step_oom = steps[-1].has_failed and any(oom.is_fatal for oom in device.oom_events)
        # The batch size of the loop is that of its full batches, also if the last batch failed.
        step = max((each for each in reversed(steps) if each.loop is steps[-1].loop), key=lambda each: each.batch_size)
        return KerasSimulator(step, trace, device, sources) if is_step_oom else None
    return KerasSimulator(max(reversed(steps), key=rank_step), trace, device, sources)


class KerasSimulator:
    """Rescales the buffers of the recorded step function. It neither traces nor compiles, so it needs no model."""

    def __init__(self, step: RecordedStep, trace: Trace, device: Device, sources: SourceTable) -> None:
        self._step, self._trace, self._device, self._sources = step, trace, device, sources

    @property
    def device_name(self) -> str:
        return self._device.name

    def describe_step(self) -> StepDescription:
        step, model = self._step, self._step.model
        self._check_step()
        is_applicable = {
            Changes(precision="autocast"): model.is_float32 and step.model.is_compiled,
            Changes(optimizer="adafactor"): self._is_training and model.optimizer_class_name in _REPLACEABLE_OPTIMIZERS,
        }
        return StepDescription(
            is_training=self._is_training,
            weight_bytes=model.weight_bytes,
            batch_size=step.batch_size,
            gradient_accumulation_steps=model.accumulation_steps if self._is_training else 1,
            has_batch_norm=model.has_batch_norm and self._is_training,
            options=[option for option, applies in is_applicable.items() if applies],
        )

    def simulate(
        self, changes: Changes, budget_bytes: int | None = None, *, as_code: bool = False, is_probe: bool = False
    ) -> Simulation:
        changes, step = replace(changes, allocator_settings=None), self._step
        self._check_step()
        self._check_changes(changes)
        if as_code:
            self.format_code(changes)
        batch_factor = (changes.batch_size or step.batch_size) / step.batch_size
        buffers, outputs = self._list_buffers(changes, batch_factor)
        temporary_bytes = find_peak(buffers)[0]
        layout = StepLayout(
            persistent_blocks=self._list_persistent_blocks(changes),
            input_sizes_bytes=[round(size_bytes * batch_factor) for size_bytes in step.input_sizes_bytes],
            outputs=outputs,
            buffers=buffers,
            block_bytes=round(temporary_bytes * self._packing_factor) if step.model.is_compiled else None,
            prediction_bytes=self._prediction_bytes,
            call_site=step.call_site,
            allows_growth=not self._device.allocator.preallocates,
        )
        shapes = [(round(shape[0] * batch_factor), *shape[1:]) if shape else shape for shape in step.input_shapes]
        first_span = Span(Phase.OTHER, 0, step.graph.called_layer, format_shapes(shapes), not self._is_training)
        builder, spans = lay_out_step(layout, first_span)
        device_events = DeviceEvents(self._device.name, builder, create_simulated_info(self._device))
        devices = build_devices([device_events], spans, self._sources, is_truncated=False, has_fatal_oom=False)
        trace, margin_bytes = self._trace, self._compute_margin_bytes(changes, buffers, temporary_bytes)
        return Simulation(
            trace=Trace(
                devices, trace.layers, trace.lines, trace.stacks, trace.cell_lines, environment=trace.environment
            ),
            assumptions=self._list_assumptions(changes, margin_bytes, temporary_bytes),
            margin_bytes=margin_bytes,
        )

    def format_code(self, changes: Changes) -> str:
        self._check_changes(changes)
        code = format_edits(keras_code.list_edits(self._step, changes), self._sources.format_filename)
        has_lost_variables = self._step.has_failed and self._step.model.is_compiled and self._is_training
        return f"{_RESTART_COMMENT}\n{code}" if code and has_lost_variables else code

    @property
    def _is_training(self) -> bool:
        return self._step.graph.runs_backward

    @cached_property
    def _classifier(self) -> BufferClassifier:
        shapes = [shape for shape, _, is_variable in self._step.arguments if is_variable]
        return BufferClassifier(self._step.batch_size, shapes)

    @cached_property
    def _xla_program(self) -> XlaProgram:
        step = self._step
        hlo = find_module(step.graph.xla_modules, step.input_shapes)
        return read_xla_program(hlo, step.input_shapes, self._classifier, step.graph.find_label)

    @cached_property
    def _graph_program(self) -> tuple[list[Buffer], int]:
        step = self._step
        return read_graph_buffers(step.function_def, step.arguments, self._classifier, step.graph.find_label)

    @cached_property
    def _packing_factor(self) -> float:
        """XLA's block exceeds the peak of the buffers in it, because their offsets are fixed."""
        return self._xla_program.block_bytes / max(1, find_peak(self._xla_program.buffers)[0])

    @cached_property
    def _prediction_bytes(self) -> int:
        """The size of the results of every batch, which `predict` keeps on the GPU."""
        step = self._step
        if step.loop.name != "predict":
            return 0
        if not step.loop.sample_count:
            raise SimulationError("predict keeps its results on the GPU, and their number is known only for arrays")
        if step.model.is_compiled:
            batch_bytes = sum(output.size_bytes for output in self._xla_program.outputs)
        else:
            batch_bytes = self._graph_program[1]
        return batch_bytes * step.loop.sample_count // step.batch_size

    @property
    def _other_bytes(self) -> int:
        step = self._step
        variable_bytes = sum(round_chunk_size(record.size_bytes) for record in step.variables)
        return max(0, step.in_use_bytes - variable_bytes)

    def _check_step(self) -> None:
        step = self._step
        if {name for name in step.model.device_names if name.startswith("GPU")} != {self._device.name}:
            raise SimulationError(f"only a model whose weights are on {self._device.name} alone can be simulated")
        if not step.batch_size or any(shape and shape[0] != step.batch_size for shape in step.input_shapes):
            raise SimulationError(f"the inputs of {step.loop.name} have no common batch dimension")

    def _check_changes(self, changes: Changes) -> None:
        model, is_compiled = self._step.model, self._step.model.is_compiled
        if unsupported := sorted(changes.to_dict().keys() - _SUPPORTED_FIELDS - {"allocator_settings"}):
            raise SimulationError(f"{unsupported[0]} cannot be simulated for a Keras model")
        if changes.precision and not (changes.precision == "autocast" and model.is_float32 and is_compiled):
            raise SimulationError('precision can change only to "autocast", for a float32 model with jit_compile=True')
        if changes.optimizer and changes.optimizer not in keras_code.OPTIMIZER_CLASS_NAMES:
            raise SimulationError(f'Keras has no optimizer="{changes.optimizer}"; pass "adafactor" or "sgd"')
        if changes.optimizer and model.optimizer_class_name not in _REPLACEABLE_OPTIMIZERS:
            raise SimulationError(f"only Adam and AdamW can be replaced, and not {model.optimizer_class_name}")
        if (changes.optimizer or changes.gradient_accumulation_steps) and not self._is_training:
            raise SimulationError(f"{self._step.loop.name} runs no optimizer")

    def _adds_accumulators(self, changes: Changes) -> bool:
        return (changes.gradient_accumulation_steps or 1) > 1 and not self._step.model.accumulators

    def _list_buffers(self, changes: Changes, batch_factor: float) -> tuple[list[Buffer], list[Buffer]]:
        """Return the temporary buffers, and the outputs that exist throughout the step."""
        if not self._step.model.is_compiled:
            buffers, outputs = self._graph_program[0], []
        else:
            program = self._xla_program
            has_run = changes == Changes() and not self._step.has_failed
            buffers, outputs = program.buffers if has_run else program.plain_buffers, program.outputs
        if changes.precision:
            buffers = halve_activations(buffers)
        if self._adds_accumulators(changes):
            weights = self._step.model.trainable_weights
            buffers = retain_gradients(buffers, weights)
            if not self._step.model.is_compiled:
                buffers = append_update(buffers, weights)
        return scale_batch(buffers, batch_factor), scale_batch(outputs, batch_factor)

    def _list_persistent_blocks(self, changes: Changes) -> list[PersistentBlock]:
        model = self._step.model
        removed = (model.slots if changes.optimizer else set()) | (
            model.accumulators if changes.gradient_accumulation_steps == 1 else set()
        )
        blocks = [PersistentBlock(self._other_bytes, VARIABLE_OWNERSHIP)]
        blocks += [
            PersistentBlock(record.size_bytes, record.ownership)
            for record in self._step.variables
            if record not in removed
        ]
        for weight in model.trainable_weights:
            if changes.optimizer == "adafactor":
                # Keras keeps a full second moment next to the row and column factors.
                factor_bytes = sum(weight.size_bytes // size for size in weight.shape[-2:] if len(weight.shape) > 1)
                ownership = encode_ownership(weight.layer, Category.OPTIMIZER)
                blocks.append(PersistentBlock(weight.size_bytes + factor_bytes, ownership))
            if self._adds_accumulators(changes):
                blocks.append(PersistentBlock(weight.size_bytes, encode_ownership(weight.layer, Category.GRADIENTS)))
        return [block for block in blocks if block.size_bytes]

    def _compute_margin_bytes(self, changes: Changes, buffers: list[Buffer], temporary_bytes: int) -> int:
        if not self._step.model.is_compiled:  # the executor's order may keep one more tensor live
            return max([round(_GRAPH_MARGIN_FRACTION * temporary_bytes), *(buffer.size_bytes for buffer in buffers)])
        return 0 if changes == Changes() else round(_CHANGED_XLA_MARGIN_FRACTION * temporary_bytes)

    def _list_assumptions(self, changes: Changes, margin_bytes: int, temporary_bytes: int) -> list[str]:
        step, assumptions = self._step, []
        margin = f"It may need {format_bytes(margin_bytes)} more."
        if not step.model.is_compiled:
            assumptions.append(f"The step was simulated from its graph, without TensorFlow's rewrites of it. {margin}")
        elif changes != Changes():
            assumptions.append(f"The changed step is assumed to keep the schedule that XLA compiled. {margin}")
        elif len(self._xla_program.plain_buffers) < len(self._xla_program.buffers):
            assumptions.append(
                "XLA recomputed activations to save memory. The simulated step keeps them, as on a larger GPU."
                if step.has_failed
                else "XLA recomputes activations to fit this GPU, and uses more memory on a larger one."
            )
        if self._other_bytes > _MIN_OTHER_FRACTION * (step.in_use_bytes + temporary_bytes):
            assumptions.append(f"{format_bytes(self._other_bytes)} outside the step is assumed to stay allocated.")
        return assumptions
