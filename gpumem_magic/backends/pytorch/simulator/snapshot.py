"""Takes a data-free snapshot of a step as it calls a model: the model, the variables and the calling code."""

import dis
import sys
import time
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from enum import Enum, auto
from functools import partial
from traceback import walk_stack
from types import FrameType
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from gpumem_magic.backends.pytorch import private
from gpumem_magic.backends.pytorch.simulator.host_values import MAX_ELEMENT_COUNT, is_integral, iter_tensors
from gpumem_magic.backends.pytorch.simulator.object_copy import (
    ObjectCopier,
    Unavailable,
    get_instance_dict,
    list_global_names,
)
from gpumem_magic.backends.pytorch.simulator.tensor_spec import StorageSpec, TensorSpec
from gpumem_magic.backends.pytorch.tracking.gradient_access import is_another_thread_training
from gpumem_magic.builder.sources import is_user_file
from gpumem_magic.builder.spans import Span
from gpumem_magic.capture.code_edits import SourceFile, collect_source_files
from gpumem_magic.garbage_collection import pause_gc

_MAX_CALL_SITE_COUNT = 16
_FREE_SECONDS = 0.25  # after this, snapshots take at most _MAX_TIME_FRACTION of the run
_MAX_TIME_FRACTION = 0.02
_MAX_HOST_FLOAT_COUNT = 4096


class Driver(Enum):
    """The code that runs the loop."""

    USER = auto()
    TRAINER = auto()  # of Transformers
    LIGHTNING = auto()
    GENERATE = auto()  # of Transformers


@dataclass(kw_only=True)
class StepState:
    """The objects of a step. A snapshot has TensorSpecs in them, and a simulation has fake tensors."""

    model: Any
    args: tuple[Any, ...] = ()
    kwargs: dict[str, Any] = field(default_factory=dict)
    variables: dict[str, Any] = field(default_factory=dict)  # of the frame that runs the step
    setup_variables: dict[str, Any] = field(default_factory=dict)  # the models of the frame that starts the loop
    optimizers: list[Any] = field(default_factory=list)
    modules: list[Any] = field(default_factory=list)
    class_attributes: list[tuple[type, dict[str, Any]]] = field(default_factory=list)


@dataclass(kw_only=True)
class StepSnapshot:
    state: StepState
    device: torch.device
    layers: list[int]  # of `state.modules`
    other_bytes: int  # requested on the device by anything that is not in `state`
    locations: list[tuple[SourceFile, int]]
    step_location: tuple[SourceFile, int] | None = None
    setup_location: tuple[SourceFile, int] | None = None
    driver: Driver = Driver.USER
    accumulation_steps: int = 1  # of a library's loop
    max_length: int | None = None  # of `generate`
    is_repeated: bool = False
    is_grad_enabled: bool = False
    autocast_dtype: torch.dtype | None = None
    has_compiled_code: bool = False
    has_torch_name: bool = True
    referenced_copies: list[Any] = field(default_factory=list)  # weak references in `state` point at these


class StateCopier:
    """Copies the objects of one snapshot."""

    def __init__(self) -> None:
        self._storages: dict[int, StorageSpec] = {}
        # A bound method would form a cycle, which would keep the originals alive until the next collection.
        self.objects = ObjectCopier(Tensor, partial(_describe_tensor, self._storages), copies_classes=True)

    def list_originals[T](self, kind: type[T]) -> list[tuple[T, Any]]:
        """Return each copied instance of `kind` with its copy, except wrappers and objects that could not be copied."""
        pairs = self.objects.copies.values()
        return [pair for pair in pairs if issubclass(type(pair[0]), kind) and type(pair[1]) is type(pair[0])]

    def finish(self, state: StepState, device: torch.device, get_layer: Callable[[nn.Module], int]) -> dict[str, Any]:
        """Complete `state`, and return the fields of StepSnapshot that follow from the copies."""
        modules = self.list_originals(nn.Module)
        state.modules = [duplicate for _, duplicate in modules]
        state.optimizers = [duplicate for _, duplicate in self.list_originals(Optimizer) if "state" in vars(duplicate)]
        state.class_attributes = list(self.objects.class_attributes.items())
        for module in filter(private.is_module_initialized, state.modules):
            _mark_as_weights([*private.get_parameter_dict(module).values(), *private.get_buffer_dict(module).values()])
        for optimizer in state.optimizers:
            _mark_as_weights([value for values in optimizer.state.values() for value in values.values()])
        known_bytes = sum(storage.size_bytes for storage in self._storages.values() if storage.device == device)
        if not is_another_thread_training():
            parameters = (value for value, _ in self.objects.copies.values() if type(value) is nn.Parameter)
            for gradient in map(private.get_raw_gradient, parameters):
                if gradient is not None and gradient.device == device and not gradient.is_sparse:
                    known_bytes += gradient.nbytes
        requested_bytes = private.get_memory_stats(device.index)["requested_bytes"]["all"]["current"]
        return {
            "state": state,
            "device": device,
            "layers": [get_layer(original) for original, _ in modules],
            "other_bytes": max(0, requested_bytes - known_bytes),
            "has_compiled_code": self.objects.has_compiled_code,
            "referenced_copies": [duplicate for _, duplicate in self.objects.copies.values()],
        }


def _describe_tensor(storages: dict[int, StorageSpec], tensor: Tensor) -> Any:
    kind = type(tensor)
    is_plain = kind in (Tensor, nn.Parameter) or kind.__module__.startswith("torchvision.")
    if not is_plain or tensor.layout != torch.strided or tensor.is_nested or tensor.is_quantized:
        return Unavailable(kind.__name__)
    has_values = is_integral(tensor.dtype) and tensor.numel() <= MAX_ELEMENT_COUNT and not tensor.is_meta
    if tensor.is_cpu and kind is Tensor and (has_values or tensor.numel() <= _MAX_HOST_FLOAT_COUNT):
        return tensor.detach().clone()
    storage_id = private.get_storage_id(tensor)
    if storage_id not in storages:
        storage = storages[storage_id] = StorageSpec(tensor.untyped_storage().nbytes(), tensor.device)
        element_count = storage.size_bytes // tensor.element_size()
        if has_values and tensor.dim() and element_count <= MAX_ELEMENT_COUNT:
            storage.elements = tensor.as_strided([element_count], [1], 0).to("cpu", copy=True)
    layout = (tensor.shape, tensor.stride(), int(tensor.storage_offset()), tensor.dtype)
    attributes = {name: value for name, value in vars(tensor).items() if type(value) in (bool, int, float, str)}
    return TensorSpec(storages[storage_id], *layout, tensor.requires_grad, kind is nn.Parameter, attributes=attributes)


class SnapshotCollector:
    """Keeps one snapshot for each place that calls a model: that of its largest input."""

    def __init__(self, get_layer: Callable[[nn.Module], int]) -> None:
        self.snapshots: dict[tuple[int, int, bool], StepSnapshot] = {}
        self._last_key: tuple[int, int, bool] | None = None
        self._get_layer = get_layer
        self._element_counts: dict[tuple[int, int, bool], int] = {}
        self._start_time = time.monotonic()
        self._spent_seconds = 0.0

    @property
    def last_snapshot(self) -> StepSnapshot | None:
        return self.snapshots.get(self._last_key) if self._last_key else None

    def observe_call(self, module: nn.Module, span: Span, element_count: int) -> None:
        key = self._last_key = (span.called_layer, span.stack, span.is_evaluation)
        if element_count <= self._element_counts.get(key, -1):
            return
        now = time.monotonic()
        if key in self.snapshots and self._spent_seconds > _FREE_SECONDS + _MAX_TIME_FRACTION * (
            now - self._start_time
        ):
            return
        self._element_counts[key] = element_count
        self.snapshots.pop(key, None)
        is_eager = torch.cuda.is_initialized() and not private.is_in_functorch_transform()
        if is_eager and not torch.cuda.is_current_stream_capturing():
            with pause_gc(), private.disable_torch_function(), private.disable_torch_dispatch():
                if snapshot := take_snapshot(module, self._get_layer):
                    self.snapshots[key] = snapshot
        if len(self.snapshots) > _MAX_CALL_SITE_COUNT:
            del self.snapshots[next(iter(self.snapshots))]
        self._spent_seconds += time.monotonic() - now


def take_snapshot(module: nn.Module, get_layer: Callable[[nn.Module], int]) -> StepSnapshot | None:
    """Return None if the call does not use a CUDA device."""
    frames = [frame for frame, _ in walk_stack(sys._getframe(1))]
    call_frame = next((frame for frame in frames if frame.f_code is private.MODULE_CALL_CODE), None)
    args, kwargs = (call_frame.f_locals["args"], call_frame.f_locals["kwargs"]) if call_frame else ((), {})
    weights = (weight for _, part in iter_submodules(module) for weight in private.get_parameter_dict(part).values())
    device = next((tensor.device for tensor in iter_tensors([args, kwargs]) if tensor.is_cuda), None)
    device = device or next((weight.device for weight in weights if weight is not None and weight.is_cuda), None)
    if device is None:
        return None
    driver, driver_index, driver_variables = _find_driver(frames)
    inner_frames = list(filter(_is_user_frame, frames[:driver_index]))
    outer_frames = list(filter(_is_user_frame, frames[driver_index:])) if driver != Driver.USER else inner_frames
    step_frame = _select_step_frame(inner_frames) if driver == Driver.USER else next(reversed(inner_frames), None)
    setup_frame = next((frame for frame in reversed(outer_frames) if _can_name_module(frame, module)), None)

    copier = StateCopier()
    copy = copier.objects.copy
    state = StepState(model=copy(module), args=copy(args), kwargs=copy(kwargs))
    if step_frame:
        state.variables = {name: copy(value) for name, value in get_variables(step_frame).items()}
    if setup_frame:
        state.setup_variables = {name: copy(value) for name, value in _iter_named_modules(setup_frame)}
    accumulation_steps, max_length, optimizers = _read_driver_settings(driver, driver_variables)
    copy(optimizers)
    locations = collect_source_files(frames[0])
    file_by_name = {file.filename: file for file, _ in locations}

    def locate_frame(frame: FrameType | None) -> tuple[SourceFile, int] | None:
        return (file_by_name[frame.f_code.co_filename], frame.f_lineno) if frame else None

    loop_frames = outer_frames[: outer_frames.index(setup_frame) + 1] if setup_frame else outer_frames[:1]
    return StepSnapshot(
        **copier.finish(state, device, get_layer),
        locations=locations,
        step_location=locate_frame(step_frame),
        setup_location=locate_frame(setup_frame),
        driver=driver,
        accumulation_steps=accumulation_steps,
        max_length=max_length,
        is_repeated=driver in (Driver.TRAINER, Driver.LIGHTNING) or any(map(_is_in_loop, loop_frames)),
        is_grad_enabled=torch.is_grad_enabled(),
        autocast_dtype=torch.get_autocast_dtype("cuda") if torch.is_autocast_enabled("cuda") else None,
        has_torch_name=all(frame.f_globals.get("torch") is torch for frame in (step_frame, setup_frame) if frame),
    )


def get_variables(frame: FrameType) -> dict[str, Any]:
    """Return the variables that the code of `frame` names."""
    names, is_module_level = list_global_names(frame.f_code), frame.f_locals is frame.f_globals
    variables = {name: frame.f_globals[name] for name in sorted(names & frame.f_globals.keys())}
    return (
        variables
        if is_module_level
        else dict(frame.f_locals) | {name: value for name, value in variables.items() if name not in frame.f_locals}
    )


def iter_submodules(root: nn.Module, root_path: str = "") -> Iterator[tuple[str, nn.Module]]:
    """Yield each module with the Python expression that reaches it from `root_path`."""
    stack, visited = [(root_path, root)], set()
    while stack:
        path, module = stack.pop()
        if id(module) in visited or not private.is_module_initialized(module):
            continue
        visited.add(id(module))
        yield path, module
        is_sequence = issubclass(type(module), nn.ModuleList | nn.Sequential)
        for index, (name, child) in reversed(list(enumerate(private.get_child_dict(module).items()))):
            if issubclass(type(child), nn.Module):
                suffix = (
                    f"[{index}]" if is_sequence else f".{name}" if name.isidentifier() else f".get_submodule({name!r})"
                )
                stack.append((path + suffix, child))


def _mark_as_weights(values: list[Any]) -> None:
    for value in values:
        if type(value) is TensorSpec:
            value.is_weight = True


def _is_user_frame(frame: FrameType) -> bool:
    return is_user_file(frame.f_code.co_filename) and frame.f_code.co_name not in ("<genexpr>", "<lambda>")


def _is_in_loop(frame: FrameType) -> bool:
    return any(
        "JUMP_BACKWARD" in instruction.opname
        and "NO_INTERRUPT" not in instruction.opname
        and instruction.argval <= frame.f_lasti < instruction.offset
        for instruction in dis.get_instructions(frame.f_code)
    )


def _select_step_frame(frames: list[FrameType]) -> FrameType | None:
    """Return the innermost frame that contains the whole step, through the functions that it calls."""
    backward_frame = None
    for frame in frames:
        names, is_in_loop = frame.f_code.co_names, _is_in_loop(frame)
        if "step" in names and (backward_frame or "backward" in names):
            return frame
        backward_frame = backward_frame or (frame if "backward" in names else None)
        if is_in_loop and (backward_frame or not torch.is_grad_enabled()):
            break
    return backward_frame or next(iter(frames), None)


def _iter_named_modules(frame: FrameType) -> Iterator[tuple[str, nn.Module]]:
    """Yield the modules in the variables of `frame`, then those in their attributes."""
    variables = get_variables(frame)
    yield from ((name, value) for name, value in variables.items() if issubclass(type(value), nn.Module))
    for name, value in variables.items():
        if not issubclass(type(value), nn.Module | type | type(sys)):
            attributes = get_instance_dict(value)
            yield from (
                (f"{name}.{key}", item) for key, item in list(attributes.items()) if issubclass(type(item), nn.Module)
            )


def _can_name_module(frame: FrameType, module: nn.Module) -> bool:
    return any(part is module for _, root in _iter_named_modules(frame) for _, part in iter_submodules(root))


def _find_driver(frames: list[FrameType]) -> tuple[Driver, int, Mapping[str, Any]]:
    """Return the library that runs the loop, the index of its innermost frame, and that frame's variables."""
    for index, frame in enumerate(frames):
        module_name, function_name = frame.f_globals.get("__name__") or "", frame.f_code.co_name
        if module_name == "transformers.trainer" and function_name in ("training_step", "prediction_step"):
            return Driver.TRAINER, index, frame.f_locals
        if module_name == "transformers.generation.utils" and function_name == "generate":
            return Driver.GENERATE, index, frame.f_locals
        if module_name.endswith(("lightning.pytorch.trainer.call", "pytorch_lightning.trainer.call")):
            return Driver.LIGHTNING, index, frame.f_locals
    return Driver.USER, len(frames), {}


def _read_driver_settings(driver: Driver, variables: Mapping[str, Any]) -> tuple[int, int | None, list[Any]]:
    """Return the accumulation steps, the length that `generate` may reach, and the optimizers."""
    if driver == Driver.TRAINER:
        trainer = variables["self"]
        optimizer = getattr(trainer.optimizer, "optimizer", trainer.optimizer)  # Accelerate wraps it
        return trainer.args.gradient_accumulation_steps, None, [optimizer]
    if driver == Driver.LIGHTNING:
        return variables["trainer"].accumulate_grad_batches, None, list(variables["trainer"].optimizers)
    return 1, getattr(variables.get("generation_config"), "max_length", None), []
