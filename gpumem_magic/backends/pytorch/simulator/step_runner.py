"""Runs whole steps of a snapshot on fake tensors."""

import ast
import gc
import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from traceback import walk_stack, walk_tb
from types import FrameType
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from gpumem_magic.backends.pytorch import private
from gpumem_magic.backends.pytorch.simulator.allocation_log import AllocationLog
from gpumem_magic.backends.pytorch.simulator.dispatch import SignatureCache, SimulationMode
from gpumem_magic.backends.pytorch.simulator.fake_tensor import FakeTensor
from gpumem_magic.backends.pytorch.simulator.host_values import iter_tensors
from gpumem_magic.backends.pytorch.simulator.interpreter import Interpreter, Namespace, PassFailure
from gpumem_magic.backends.pytorch.simulator.isolation import clear_caches_with_fake_tensors, isolate
from gpumem_magic.backends.pytorch.simulator.kernels import KernelModel
from gpumem_magic.backends.pytorch.simulator.object_copy import ObjectCopier
from gpumem_magic.backends.pytorch.simulator.pass_tracker import PassTracker
from gpumem_magic.backends.pytorch.simulator.recurrent import patch_recurrent_layers
from gpumem_magic.backends.pytorch.simulator.snapshot import Driver, StepSnapshot, StepState
from gpumem_magic.backends.pytorch.simulator.step_source import StepSource, has_call
from gpumem_magic.backends.pytorch.simulator.tensor_spec import InputDimensions, StorageSpec, TensorSpec
from gpumem_magic.builder.sources import CodeLocation, SourceTable, is_user_file
from gpumem_magic.capture.patches import patch_attribute
from gpumem_magic.capture.simulator import BudgetExceeded
from gpumem_magic.errors import SimulationError
from gpumem_magic.garbage_collection import pause_gc

_MAX_MESSAGE_LENGTH = 200


@dataclass(kw_only=True)
class StepProgram:
    """What one simulation runs."""

    source: StepSource | None  # None replays the recorded model call
    dimensions: InputDimensions  # as recorded
    resized_dimensions: InputDimensions = field(default_factory=InputDimensions)
    accumulation_steps: int = 1
    taken_lines: set[int] = field(default_factory=set)
    replacements: dict[ast.stmt, list[ast.stmt]] = field(default_factory=dict)
    input_nodes: list[ast.expr] = field(default_factory=list)
    extra_variables: Namespace = field(default_factory=dict)
    setup: list[Callable[[StepState], None]] = field(default_factory=list)
    logs_setup: bool = False  # otherwise the trace starts with the result of `setup`
    autocast_dtype: torch.dtype | None = None  # around the statements
    input_dtype: torch.dtype | None = None  # of floating-point inputs
    is_grad_enabled: bool = True
    call_model: Callable[[StepState, PassTracker], Any] | None = None  # replaces the recorded model call
    reads_conditions_as_false: bool = False
    is_probe: bool = False  # one pass, from the state that earlier passes would leave
    splits_batch: bool = False
    # Called with each input node and its value; and once, with the variables after the first backward pass.
    on_input: Callable[[ast.expr, Any], None] = lambda _node, _value: None
    on_pass_end: Callable[[Namespace], None] = lambda _namespace: None


@dataclass(kw_only=True)
class StepResult:
    log: AllocationLog
    initial_count: int = 0
    backward_count: int = 0
    first_input_shapes: list[torch.Size] = field(default_factory=list)
    retained_bytes: dict[int, tuple[int, int]] = field(default_factory=dict)  # by index in `StepState.modules`
    skipped: dict[CodeLocation, bool] = field(default_factory=dict)
    unknown_value_locations: list[str] = field(default_factory=list)
    assumed_loss: str = ""
    has_read_condition: bool = False
    recomputed_fraction: float = 0.0
    cudnn_margin_bytes: int = 0


class StepRunner:
    def __init__(self, snapshot: StepSnapshot, sources: SourceTable) -> None:
        self._snapshot = snapshot
        self._sources = sources
        self._signatures: SignatureCache = {}

    def run(self, program: StepProgram, other_bytes: int, budget_bytes: int | None = None) -> StepResult:
        """`other_bytes` stays allocated throughout."""
        log = AllocationLog(self._snapshot.device)
        result, failure = StepResult(log=log), None
        try:
            with pause_gc(), ExitStack() as undo:
                isolate(self._snapshot.device, undo)
                _Run(self._snapshot, program, result, self._sources, self._signatures, undo).run(
                    other_bytes, budget_bytes
                )
        except BudgetExceeded:
            failure = BudgetExceeded()
        except (PassFailure, Exception) as error:  # noqa: BLE001 - the user's model can raise anything
            cause = error.__cause__ if isinstance(error, PassFailure) and error.__cause__ else error
            failure = SimulationError(self._describe_failure(cause))  # type: ignore[assignment]
            del cause
        except KeyboardInterrupt:  # IPython would store the traceback, whose frames hold fake tensors
            failure = KeyboardInterrupt()  # type: ignore[assignment]
        log.freeze()
        if log.live_storage_count:
            gc.collect(0)  # the collector was paused, so every object of the run is in the youngest generation
        if log.live_storage_count:
            clear_caches_with_fake_tensors()
        if failure:
            raise failure
        return result

    def _describe_failure(self, error: BaseException) -> str:
        message = (str(error).strip().splitlines() or [""])[0][:_MAX_MESSAGE_LENGTH]
        if message.startswith("Cannot access data pointer"):
            message, error = (
                "a custom kernel reads the address of a tensor",
                SimulationError().with_traceback(error.__traceback__),
            )
        message = message if isinstance(error, SimulationError) else f"it raises {type(error).__name__}: {message}"
        location = format_model_location(reversed(list(walk_tb(error.__traceback__))), self._sources)
        return f"{location} cannot be simulated: {message}" if location else f"the step cannot be simulated: {message}"


def format_model_location(frames: Iterator[tuple[FrameType, int]], sources: SourceTable) -> str:
    """Return the innermost line outside PyTorch and this package."""
    for frame, line_number in frames:
        package = (frame.f_globals.get("__name__") or "").partition(".")[0]
        if package not in ("torch", "gpumem_magic", "contextlib") or is_user_file(frame.f_code.co_filename):
            return f"{sources.format_filename(frame.f_code.co_filename)} line {line_number}"
    return ""


class _Run:
    def __init__(
        self,
        snapshot: StepSnapshot,
        program: StepProgram,
        result: StepResult,
        sources: SourceTable,
        signatures: SignatureCache,
        undo: ExitStack,
    ) -> None:
        self._snapshot, self._program, self._result, self._sources, self._undo = (
            snapshot,
            program,
            result,
            sources,
            undo,
        )
        kernels = KernelModel(snapshot.device, snapshot.other_bytes)
        self._mode = SimulationMode(result.log, kernels, signatures, self._on_unknown_value)
        self._mode.reads_conditions_as_false = program.reads_conditions_as_false
        self._storages: dict[StorageSpec, Tensor] = {}

    def run(self, other_bytes: int, budget_bytes: int | None) -> None:
        snapshot, program, result, log = self._snapshot, self._program, self._result, self._result.log
        if other_bytes:
            log.allocate(other_bytes)
        copier = ObjectCopier(TensorSpec, self._create_tensor, copies_classes=False)
        state = StepState(**{name: _copy_field(copier, value) for name, value in vars(snapshot.state).items()})
        weak_targets = [value for _, value in copier.copies.values() if isinstance(value, torch.nn.Module)]
        del copier
        self._storages.clear()
        for user_class, attributes in state.class_attributes:
            for name, value in attributes.items():
                self._undo.callback(patch_attribute(user_class, name, value))
        patch_recurrent_layers(self._mode, self._undo)
        self._undo.enter_context(self._mode)
        result.initial_count = len(log.events)
        for setup in program.setup:
            setup(state)
        if program.is_probe:
            _create_training_state(
                state,
                keeps_gradients=program.splits_batch or program.accumulation_steps > 1,
                has_state=snapshot.is_repeated,
            )
        if not program.logs_setup:
            result.initial_count = log.discard_history()
        log.budget_bytes = budget_bytes or float("inf")
        self._tracker = tracker = PassTracker(log, self._mode, state.modules, snapshot.layers)
        tracker.install(self._undo)
        interpreter = Interpreter(tracker, lambda location: self._sources.intern_call_site([location]))
        interpreter.replacements, interpreter.taken_lines = program.replacements, program.taken_lines
        interpreter.input_nodes, interpreter.on_input = program.input_nodes, self._convert_input
        self._run_steps(state, interpreter)
        log.freeze()
        del weak_targets

        result.backward_count, result.first_input_shapes = tracker.backward_count, tracker.first_input_shapes
        indexes = {id(module): index for index, module in enumerate(state.modules)}
        result.retained_bytes = {indexes[key]: sizes for key, sizes in tracker.retained_bytes.items()}
        result.skipped, result.has_read_condition = interpreter.skipped, self._mode.has_read_condition
        other_flop_count = self._mode.flop_count - tracker.recomputed_flop_count
        result.recomputed_fraction = tracker.recomputed_flop_count / max(other_flop_count, 1)
        result.cudnn_margin_bytes = self._mode.cudnn_margin_bytes

    def _run_steps(self, state: StepState, interpreter: Interpreter) -> None:
        program, source = self._program, self._program.source
        namespace = state.variables
        namespace |= program.extra_variables
        if source:
            state.args, state.kwargs = (), {}
        reloaded_names = (
            namespace.keys() if source and source.is_function else source.reloaded_names if source else set()
        )
        reloaded = {name: namespace[name] for name in reloaded_names if name in namespace}
        is_accumulating_probe = program.is_probe and (program.splits_batch or program.accumulation_steps > 1)
        interpreter.is_probe, interpreter.has_pending_gradients = program.is_probe, is_accumulating_probe
        micro_step_count = min(
            program.accumulation_steps, 1 if program.is_probe else 2
        )  # later ones are like the second
        for step_index in range(2 if self._snapshot.is_repeated and not program.is_probe else 1):
            for micro_index in range(micro_step_count):
                interpreter.is_update_step = micro_index == micro_step_count - 1
                namespace |= {name: _copy_container(value) for name, value in reloaded.items()}
                if source and self._snapshot.driver == Driver.USER:
                    self._run_source(source, interpreter, namespace, is_first=not (step_index or micro_index))
                else:
                    self._run_library_step(
                        state, interpreter, is_first_micro_step=not micro_index and not is_accumulating_probe
                    )
                if source and source.is_function:
                    namespace.clear()
            if source and source.tail:
                interpreter.run(source.tail, namespace, source.file.filename)

    def _run_source(
        self, source: StepSource, interpreter: Interpreter, namespace: Namespace, *, is_first: bool
    ) -> None:
        filename, pass_statements = source.file.filename, source.pass_statements
        if not is_first:
            interpreter.run([node for node in source.prefix if has_call(node, "zero_grad")], namespace, filename)
        with self._enter_modes():
            interpreter.run(pass_statements, namespace, filename)
            if is_first:
                self._program.on_pass_end(namespace)
            interpreter.run(source.statements[len(pass_statements) :], namespace, filename)

    def _run_library_step(self, state: StepState, interpreter: Interpreter, *, is_first_micro_step: bool) -> None:
        program, tracker, driver = self._program, self._tracker, self._snapshot.driver
        is_training = program.is_grad_enabled and bool(state.optimizers)
        tracker.set_call_site(0)
        with self._enter_modes():
            if program.source:
                output = interpreter.run(program.source.statements, state.variables, program.source.file.filename)
            elif program.call_model:
                output = program.call_model(state, tracker)
            else:
                output = tracker.run_forward(state.model, state.args, dict(state.kwargs))
            loss = self._get_loss(output) if is_training else None
        del output
        if loss is None:
            return
        if program.source and program.source.is_function:
            state.variables.clear()
        if driver == Driver.LIGHTNING and is_first_micro_step:  # it clears the gradients after the forward pass
            _zero_gradients(state)
        tracker.run_backward(loss.backward, (), {})
        if interpreter.is_update_step:
            for optimizer in state.optimizers:
                optimizer.step()
            if driver != Driver.LIGHTNING:
                _zero_gradients(state)

    def _get_loss(self, output: Any) -> Tensor | None:
        if isinstance(output, Mapping) and isinstance(output.get("loss"), Tensor):
            return output["loss"].mean()  # type: ignore[no-any-return]
        tensors = [tensor for tensor in iter_tensors(output) if tensor.requires_grad]
        if not tensors or tensors[0].numel() == 1:
            return sum(tensor.sum() for tensor in tensors if tensor.numel() == 1) if tensors else None  # type: ignore[return-value]
        prediction = tensors[0]
        if prediction.dim() not in (2, 3):
            self._result.assumed_loss = "a mean squared error"
            return functional.mse_loss(prediction, torch.empty_like(prediction))
        self._result.assumed_loss = "a cross-entropy over the last dimension"
        logits = prediction.flatten(0, -2)
        return functional.cross_entropy(logits, logits.new_empty(len(logits), dtype=torch.long))

    @contextmanager
    def _enter_modes(self) -> Iterator[None]:
        dtype = self._program.autocast_dtype
        with torch.set_grad_enabled(self._program.is_grad_enabled), ExitStack() as contexts:
            if dtype:
                contexts.enter_context(torch.autocast("cuda", dtype))
            yield

    def _create_tensor(self, spec: TensorSpec) -> Tensor:
        program, storage, mode = self._program, spec.storage, self._mode
        shape = (
            spec.shape if spec.is_weight else program.dimensions.resize_shape(spec.shape, program.resized_dimensions)
        )
        is_input = (
            not spec.is_weight and spec.dtype.is_floating_point and spec.shape[:1] == (program.dimensions.batch_size,)
        )
        dtype = program.input_dtype if program.input_dtype and is_input else spec.dtype
        tensor: Tensor
        if (shape, dtype) != (spec.shape, spec.dtype):
            elements = storage.elements
            value = None if elements is None else elements.as_strided(spec.shape, spec.strides, spec.offset)
            tensor = self._create_resized_tensor(shape, spec.strides, dtype, storage.device, value)
        else:
            if storage not in self._storages:
                self._storages[storage] = mode.create_tensor([storage.size_bytes], [1], torch.uint8, storage.device)
                if storage.elements is not None:
                    mode.values.set_storage(self._storages[storage], storage.elements.clone())
            with private.disable_torch_dispatch():
                tensor = mode.create_tensor([0], [1], dtype, storage.device)
                tensor.set_(self._storages[storage].untyped_storage(), spec.offset, shape, spec.strides)
        vars(tensor).update(spec.attributes)
        tensor.requires_grad = spec.requires_grad
        if spec.is_parameter:
            private.mark_as_parameter(tensor)
        return tensor

    def _create_resized_tensor(
        self,
        shape: torch.Size,
        strides: tuple[int, ...],
        dtype: torch.dtype,
        device: torch.device,
        value: Tensor | None,
    ) -> Tensor:
        with private.disable_torch_dispatch():
            order = sorted(range(len(shape)), key=lambda index: -strides[index]) if all(strides) else range(len(shape))
            layout = torch.empty_permuted(shape, list(order), device="meta")
            tensor = self._mode.create_tensor(shape, layout.stride(), dtype, device)
            if value is not None and value.numel():
                for dimension, size in enumerate(shape):
                    value = value.index_select(dimension, torch.arange(size) % value.shape[dimension])
                self._mode.values.store_result(tensor, value, is_assumed=False)
        return tensor

    def _convert_input(self, node: ast.expr, value: Any) -> Any:
        """Resize an input that the statements compute, such as `data[start:end]` or `torch.randn(64, 10)`."""
        program = self._program
        program.on_input(node, value)
        if not isinstance(value, Tensor) or not any(program.resized_dimensions):
            return value
        shape = program.dimensions.resize_shape(value.shape, program.resized_dimensions)
        if shape == value.shape:
            return value
        with private.disable_torch_dispatch():
            host_value = self._mode.values.get_value(value)
        if type(value) is FakeTensor and not isinstance(node, ast.Name):
            self._result.log.cancel_last_allocation(value)
        tensor = self._create_resized_tensor(shape, value.stride(), value.dtype, value.device, host_value)
        return tensor.requires_grad_(value.requires_grad)

    def _on_unknown_value(self) -> None:
        """Values that the loop reads, as for logging, do not affect memory."""
        if hasattr(self, "_tracker") and self._tracker.is_in_model:
            location = format_model_location(walk_stack(sys._getframe()), self._sources)
            if location not in self._result.unknown_value_locations:
                self._result.unknown_value_locations.append(location)


def _copy_field(copier: ObjectCopier, value: Any) -> Any:
    """The fields of a StepState may be longer than the copier's limit for containers."""
    if isinstance(value, list):
        return list(map(copier.copy, value))
    return {name: copier.copy(item) for name, item in value.items()} if type(value) is dict else copier.copy(value)


def _copy_container(value: Any) -> Any:
    return value.copy() if type(value) in (list, dict) else value


def _create_training_state(state: StepState, *, keeps_gradients: bool, has_state: bool) -> None:
    for optimizer in state.optimizers:
        for parameter in (each for group in optimizer.param_groups for each in group["params"] if each.requires_grad):
            parameter.grad = torch.empty_like(parameter)
        if has_state and not isinstance(optimizer, torch.optim.LBFGS):
            optimizer.step()
    if not keeps_gradients:
        _zero_gradients(state)


def _zero_gradients(state: StepState) -> None:
    for optimizer in state.optimizers:
        optimizer.zero_grad()
