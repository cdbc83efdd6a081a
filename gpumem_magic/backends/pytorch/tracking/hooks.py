"""Routes every module call, backward pass and optimizer step to a PhaseTracker."""

from contextlib import ExitStack
from typing import Any

from torch.compiler import is_compiling
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook

from gpumem_magic.backends.pytorch.private import CLEAR_WORKSPACES, RUN_BACKWARD, exclude_from_compile
from gpumem_magic.backends.pytorch.tracking.compiled_regions import CompiledRegionTracker
from gpumem_magic.backends.pytorch.tracking.keras_adapter import (
    OPTIMIZER_MODULE,
    KerasOptimizerView,
    get_keras_optimizer_classes,
)
from gpumem_magic.backends.pytorch.tracking.module_calls import monitor_module_calls
from gpumem_magic.backends.pytorch.tracking.phase_tracker import PhaseTracker
from gpumem_magic.capture.patches import call_when_imported, patch_attribute
from gpumem_magic.capture.wrappers import ExitCallback, drop_wrapper_frame, wrap_method

_drop_wrapper_frame = exclude_from_compile(recursive=True)(drop_wrapper_frame)


def install_hooks(tracker: PhaseTracker, exit_stack: ExitStack) -> None:
    run_backward = RUN_BACKWARD.get_value()

    @exclude_from_compile(recursive=False)
    def track_backward(outputs: Any, *args: Any, **kwargs: Any) -> Any:
        if is_compiling():
            return run_backward(outputs, *args, **kwargs)
        __tracebackhide__ = True
        outer_layer = tracker.enter_backward(outputs)
        try:
            return run_backward(outputs, *args, **kwargs)
        except BaseException as error:
            _drop_wrapper_frame(error)
            raise
        finally:
            tracker.leave_backward(outer_layer)

    @exclude_from_compile(recursive=False)
    def enter_step(optimizer: Optimizer, _args: Any, _kwargs: Any) -> None:
        if not is_compiling():
            tracker.enter_optimizer(optimizer)

    @exclude_from_compile(recursive=False)
    def leave_step(optimizer: Optimizer, _args: Any, _kwargs: Any) -> None:
        if not is_compiling():
            tracker.leave_optimizer(optimizer)

    def enter_keras_step(optimizer: Any, _gradients: Any = None, trainable_variables: Any = None) -> ExitCallback:
        if is_compiling():
            return None
        weights = trainable_variables if isinstance(trainable_variables, list | tuple) else None
        tracker.enter_optimizer(KerasOptimizerView.from_optimizer(optimizer, weights))
        return lambda: tracker.leave_optimizer(KerasOptimizerView.from_optimizer(optimizer))

    def wrap_keras_optimizers() -> None:
        for optimizer_class in get_keras_optimizer_classes():
            exit_stack.callback(wrap_method(optimizer_class, "apply", enter_keras_step, tracker.guard))

    CompiledRegionTracker(tracker, exit_stack).install()
    if CLEAR_WORKSPACES.get_value():
        exit_stack.callback(wrap_method(*CLEAR_WORKSPACES, tracker.enter_workspace_clearing, tracker.guard))
    exit_stack.callback(KerasOptimizerView.clear_cache)
    exit_stack.callback(call_when_imported(OPTIMIZER_MODULE, wrap_keras_optimizers))
    monitor_module_calls(tracker, exit_stack)
    exit_stack.callback(patch_attribute(*RUN_BACKWARD, track_backward))
    exit_stack.callback(register_optimizer_step_pre_hook(enter_step).remove)
    exit_stack.callback(register_optimizer_step_post_hook(leave_step).remove)
