"""Takes a snapshot of a model that ran out of memory while it was constructed, loaded or moved."""

import inspect
from collections.abc import Callable
from traceback import walk_tb
from types import FrameType

import torch
from torch import nn

from gpumem_magic.backends.pytorch import private
from gpumem_magic.backends.pytorch.simulator.snapshot import StateCopier, StepSnapshot, StepState, iter_submodules
from gpumem_magic.capture.code_edits import collect_source_files
from gpumem_magic.trace.model import NO_LAYER

_MOVE_METHODS = ("to", "cuda", "to_empty", "_apply")

type ModelBuilder = Callable[[StepState], nn.Module]


def take_loading_snapshot(error: BaseException, device_name: str) -> tuple[StepSnapshot, ModelBuilder] | None:
    """Return the snapshot, and the function that gives the complete model from its state."""
    frames = [frame for frame, _ in walk_tb(error.__traceback__)]
    frame = next(filter(_get_loaded_module, frames), None)
    if frame is None or any(each.f_code is private.MODULE_CALL_CODE for each in frames[: frames.index(frame)]):
        return None
    module, device, copier = _get_loaded_module(frame), torch.device(device_name), StateCopier()
    assert module is not None
    is_constructor = frame.f_code.co_name == "__init__"
    with private.disable_torch_function(), private.disable_torch_dispatch():
        state = StepState(model=copier.objects.copy(module))
        # The parts that are not attached to the model yet are not other memory either.
        parts = [
            copier.objects.copy(value) for each in frames[frames.index(frame) :] for value in each.f_locals.values()
        ]
        if is_constructor:
            state.args, state.kwargs = copier.objects.copy(_get_arguments(frame))
        fields = copier.finish(state, device, lambda _module: NO_LAYER)
    del parts
    locations = collect_source_files(frame)
    snapshot = StepSnapshot(**fields, locations=locations, has_torch_name=_imports_torch(frames[0]))
    if not is_constructor:
        return snapshot, lambda state: state.model
    weights = (
        weight
        for part in state.modules
        for _, each in iter_submodules(part)
        for weight in private.get_parameter_dict(each).values()
    )
    dtype = next(
        (weight.dtype for weight in weights if weight is not None and weight.dtype.is_floating_point), torch.float32
    )
    return snapshot, lambda state: _construct_model(state, dtype)


def _get_loaded_module(frame: FrameType) -> nn.Module | None:
    name = frame.f_code.co_name
    variable = "model" if name == "from_pretrained" else "self" if name in ("__init__", *_MOVE_METHODS) else ""
    value = frame.f_locals.get(variable) if variable else None
    return value if issubclass(type(value), nn.Module) else None


def _get_arguments(frame: FrameType) -> tuple[tuple[object, ...], dict[str, object]]:
    names, variadic_name, keywords_name, variables = inspect.getargvalues(frame)
    positional_count = frame.f_code.co_argcount
    args = (*(variables.get(name) for name in names[1:positional_count]), *variables.get(variadic_name or "", ()))
    return args, {name: variables.get(name) for name in names[positional_count:]} | variables.get(
        keywords_name or "", {}
    )


def _construct_model(state: StepState, dtype: torch.dtype) -> nn.Module:
    default_dtype = torch.get_default_dtype()
    torch.set_default_dtype(dtype)
    try:
        with torch.device("meta"):
            model: nn.Module = type(state.model)(*state.args, **state.kwargs)
    finally:
        torch.set_default_dtype(default_dtype)
    return model


def _imports_torch(frame: FrameType) -> bool:
    return frame.f_globals.get("torch") is torch
