"""Every private PyTorch API that the backend uses, detected by feature.

This module imports on any version and build: an API that is missing is bound to None. Functions are bound at import,
so they are the originals even while a recording or a limit patches them, and a hot path pays for no extra call.
"""

import os
import sys
import warnings
from collections import OrderedDict
from collections.abc import Callable
from contextlib import ExitStack, suppress
from operator import attrgetter
from types import CodeType
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch._subclasses.fake_tensor import FakeTensor
from torch.utils._python_dispatch import TorchDispatchMode

from gpumem_magic.capture.patches import Undo, patch_attribute

_C: Any = torch._C


class PatchTarget(NamedTuple):
    """The first two arguments of `patch_attribute` and `wrap_method`."""

    owner: Any
    name: str

    def get_value(self) -> Any:
        """Return the attribute with any patches that are installed now, or None if it is missing."""
        return getattr(self.owner, self.name, None)


def _find_api(path: str) -> Any:
    """Return `torch.<path>` or None. `path` must not start with a lazy submodule, which this would import."""
    try:
        return attrgetter(path)(torch)
    except AttributeError:
        return None


# Feature detection

_REQUIRED_APIS = (
    "_C._data_address",
    "_C._autograd._get_sequence_nr",
    "_C._autograd._top_saved_tensors_default_hooks",
    "_C._dynamo.eval_frame.set_code_exec_strategy",
    "cuda.get_per_process_memory_fraction",
    "autograd._engine_run_backward",
    "nn.Module._wrapped_call_impl",
)


def has_required_apis(*, for_limit: bool = False) -> bool:
    paths = (*_REQUIRED_APIS, "_C._accelerator_getMemoryInfo") if for_limit else _REQUIRED_APIS
    return all(_find_api(path) is not None for path in paths)


def can_tag_events() -> bool:
    return hasattr(_C, "_cuda_setMemoryMetadata") and hasattr(_C, "_cuda_isHistoryEnabled")


def has_gpu() -> bool:
    """Unlike `torch.cuda.is_available`, this queries NVML first, so the process can still fork."""
    if torch.cuda.is_initialized():
        return True
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # a broken NVML warns, and the user's own code might never query it
        return torch.cuda.device_count() > 0


def describe_unsupported_allocator() -> str:
    """Return why the allocator has no counters, or "". The user's code can replace it until CUDA is initialized."""
    if torch.cuda.get_allocator_backend() not in ("native", "cudaMallocAsync"):
        return "another allocator is plugged in, such as RMM's"
    if os.environ.get("PYTORCH_NO_CUDA_MEMORY_CACHING", "0") != "0":
        return "PYTORCH_NO_CUDA_MEMORY_CACHING disables its caching allocator"
    if not getattr(_C, "_cuda_cudaCachingAllocator_is_enabled", lambda: True)():
        return "its caching allocator is disabled"
    return ""


# CUDA devices and the caching allocator

has_cuda_context: Callable[[int], bool] = _find_api("_C._cuda_hasPrimaryContext")
# Returns nested dicts. `torch.cuda.memory_stats` takes ten times longer to flatten them.
get_memory_stats: Callable[[int], dict[str, Any]] = _find_api("_C._cuda_memoryStats")
get_cublas_workspace_size: Callable[[], int] = _find_api("_C._cuda_getCublasWorkspaceSize")
get_cublaslt_workspace_size: Callable[[], int] = _find_api("_C._cuda_getCublasLtWorkspaceSize")
get_cuda_memory_info: Callable[[int], tuple[int, int]] = _find_api("_C._cudart.cudaMemGetInfo")
get_memory_fraction: Callable[[int], float] = _find_api("_C._cuda_getMemoryFraction")
set_memory_fraction: Callable[[float, int], None] = _find_api("_C._cuda_setMemoryFraction")
total_memory_property: Any = _find_api("_C._CudaDeviceProperties.total_memory")

ENABLE_ALLOCATOR = PatchTarget(_C, "_cuda_cudaCachingAllocator_enable")
CLEAR_WORKSPACES = PatchTarget(_C, "_cuda_clearCublasWorkspaces")
RESET_PEAK_STATS = PatchTarget(_C, "_cuda_resetPeakMemoryStats")
PEAK_RESETS = [
    target for target in (RESET_PEAK_STATS, PatchTarget(_C, "_accelerator_resetPeakStats")) if target.get_value()
]


def patch_device_memory_queries(
    get_memory_info: Callable[[int], tuple[int, int]],
    get_total_memory: Callable[[Any], int],
    get_fraction: Callable[[int], float],
    set_fraction: Callable[[float, int], None],
) -> Undo:
    """Replace the native functions behind `mem_get_info`, `total_memory` and the per-process memory fraction."""
    with ExitStack() as patches:
        for owner, name, replacement in (
            (_C._cudart, "cudaMemGetInfo", get_memory_info),
            (_C, "_accelerator_getMemoryInfo", get_memory_info),
            (_C._CudaDeviceProperties, "total_memory", property(get_total_memory)),
            (_C, "_cuda_getMemoryFraction", get_fraction),
            (_C, "_cuda_setMemoryFraction", set_fraction),
        ):
            patches.callback(patch_attribute(owner, name, replacement))
        return patches.pop_all().close


def call_on_cuda_init(callback: Callable[[], None]) -> Undo:
    """Call `callback` now, or when the user's code initializes CUDA, before its first allocation."""
    if torch.cuda.is_initialized():
        callback()
        return lambda: None
    queue: list[Any] = torch.cuda._queued_calls
    entry: tuple[Any, list[str]] = (callback, [])
    queue.append(entry)
    return lambda: queue.remove(entry) if entry in queue else None


# Memory history

is_history_enabled: Callable[[], bool] = _find_api("_C._cuda_isHistoryEnabled")

GET_MEMORY_METADATA = PatchTarget(_C, "_cuda_getMemoryMetadata")
SET_MEMORY_METADATA = PatchTarget(_C, "_cuda_setMemoryMetadata")
HISTORY_SETTERS = [PatchTarget(_C, f"_cuda_record_memory_history{suffix}") for suffix in ("", "_legacy")]


def record_memory_history(enabled: Any, **options: Any) -> None:
    torch.cuda.memory._record_memory_history(enabled, **options)


def take_snapshot() -> dict[str, Any]:
    """`_snapshot()` tests for `torch._inductor`, a lazy attribute whose import takes seconds, so this hides it."""
    lazy_modules: set[str] = getattr(torch, "_lazy_modules", set())
    hidden_modules = lazy_modules & {"_inductor"}
    lazy_modules -= hidden_modules
    try:
        return torch.cuda.memory._snapshot()  # type: ignore[no-any-return]
    finally:
        lazy_modules |= hidden_modules


# Tensors

# Unlike data_ptr(), it runs no subclass code and does not materialize a lazy clone.
get_storage_address: Callable[[Tensor], int] = _find_api("_C._data_address")
# The base class's descriptor, so that no property of a subclass runs.
get_raw_gradient: Callable[[Tensor], Tensor | None] = _find_api("_C.TensorBase._grad.__get__")
disable_torch_function: Callable[[], Any] = _find_api("_C.DisableTorchFunction")
disable_subclass_torch_function: Callable[[], Any] = _find_api("_C.DisableTorchFunctionSubclass")

SPARSE_COO_PART_METHODS = ("_indices", "_values")  # the public ones require a coalesced tensor


def get_local_tensor(tensor: Tensor) -> Tensor:
    """Return this rank's shard of a DTensor, and any other tensor unchanged."""
    return tensor if type(tensor) in (Tensor, torch.nn.Parameter) else getattr(tensor, "_local_tensor", tensor)


def is_fake_tensor(tensor: Tensor) -> bool:
    return type(tensor) is FakeTensor


def is_fake_mode_active() -> bool:
    return _C._get_dispatch_mode(_C._TorchDispatchModeKey.FAKE) is not None


def patch_tensor_swap(wrap: Callable[[Callable[..., Any]], Callable[..., Any]]) -> Undo:
    return patch_attribute(_C, "_swap_tensor_impl", wrap(_C._swap_tensor_impl))


# Modules. These run no method that a subclass can override.

MODULE_CALL_CODE: CodeType = _find_api("nn.Module._wrapped_call_impl.__code__")  # (self, *args, **kwargs)

get_parameter_dict: Callable[[Any], dict[str, Any]] = attrgetter("_parameters")
get_buffer_dict: Callable[[Any], dict[str, Any]] = attrgetter("_buffers")
get_child_dict: Callable[[Any], dict[str, Any]] = attrgetter("_modules")

_FSDP_CHILD_KEY = "_fsdp_wrapped_module"
WRAPPED_CHILD_KEYS = ("_orig_mod", _FSDP_CHILD_KEY, "_checkpoint_wrapped_module")


def is_module_initialized(module: Any) -> bool:
    """Whether `Module.__init__` has run."""
    return hasattr(module, "_modules")


def has_forward_hooks(module: Any) -> bool:
    return bool(module._forward_hooks or module._forward_pre_hooks)


def is_replica(module: Any) -> bool:
    """Whether DataParallel created `module` as a copy of another."""
    return bool(vars(module).get("_is_replica"))


def get_replica_group_id(module: Any) -> int:
    """DataParallel's replicas are shallow copies, so they share the hook dict of their original."""
    return id(vars(module).get("_forward_hooks", module))


def is_fsdp_wrapper(module: Any) -> bool:
    return _FSDP_CHILD_KEY in module._modules


def get_flat_parameter(module: Any) -> Tensor | None:
    """Return the tensor in which FSDP1 stores all weights of a unit."""
    return getattr(vars(module).get("_handle"), "flat_param", None)


def get_gradient_buckets(module: Any) -> list[Tensor]:
    """DDP's reducer exposes only `zeros_like` copies of its buckets, so this intercepts that operator's argument."""
    create_zeros = getattr(vars(module).get("reducer"), "_get_zeros_like_grad_buckets", None)
    if not create_zeros:
        return []
    with _ArgumentCollector() as collector:
        create_zeros()
    return collector.tensors  # type: ignore[no-any-return]


class _ArgumentCollector(TorchDispatchMode):
    """Makes each operator return its first argument, so that nothing is allocated."""

    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.tensors: list[Tensor] = []

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # True imports Dynamo at the first call, which takes seconds

    def __torch_dispatch__(self, _operator: Any, _types: Any, args: Any = (), _kwargs: Any = None) -> Tensor:
        self.tensors.append(args[0])
        return self.tensors[-1]


# Autograd

get_next_sequence_number: Callable[[], int] = _find_api("_C._autograd._get_sequence_nr")
is_forward_grad_enabled: Callable[[], bool] = _find_api("_C._is_fwd_grad_enabled")
is_in_functorch_transform: Callable[[], bool] = _find_api("_C._are_functorch_transforms_active")
get_carrier_hooks: Callable[[Tensor], dict[str, Any]] = attrgetter("_backward_hooks")

RUN_BACKWARD = PatchTarget(torch.autograd, "_engine_run_backward")
RAW_SAVED_PREFIX = "_raw_saved_"  # of a node's saved tensors; `_saved_*` would run their unpack hooks


def is_in_backward() -> bool:
    """Whether the calling thread is executing a backward pass."""
    return bool(_C._current_graph_task_id() != -1)


def get_current_node_number() -> int | None:
    """Return the sequence number of the autograd node that the calling thread is executing."""
    node = _C._current_autograd_node()
    return node._sequence_nr() if node else None


def has_saved_tensors_hooks() -> bool:
    return _C._autograd._top_saved_tensors_default_hooks(True) is not None


def create_hook_carrier(hooks: dict[str, Any]) -> Tensor:
    """Return a tensor whose `hooks` any number of nodes can share. `register_prehook` is several times slower."""
    with disable_torch_dispatch(), disable_torch_function(), torch.inference_mode(False):
        carrier = torch.empty(0, device="meta")
        carrier._backward_hooks = hooks  # type: ignore[assignment]
    return carrier


def register_node_hooks(tensor: Any, first_sequence_number: int, carrier: Tensor) -> int:
    """Add the hooks of `carrier` to `tensor.grad_fn` unless it is older than `first_sequence_number`.

    Returns the number of nodes that were hooked.
    """
    node_count = 0
    while tensor is not None:
        node = tensor.grad_fn
        if node is not None and node._sequence_nr() >= first_sequence_number:
            node._register_hook_dict(carrier)
            node_count += 1
        tensor = tensor._base  # an in-place operation on a view removes its node from the graph, but not its base's
    return node_count


# Profiler and dispatcher

is_profiler_enabled: Callable[[], bool] = _find_api("_C._autograd._profiler_enabled")
stop_profiler: Callable[[], Any] = _find_api("_C._autograd._disable_profiler")
set_operator_recording: Callable[[bool], None] = _find_api("_C._autograd._enable_record_function")

# Relative to the torch package. They call custom functions, backward, custom operators and compiled code.
OPERATOR_CALLER_PATHS = ("autograd/function.py", "autograd/graph.py", "_ops.py", "_dynamo/eval_frame.py", "_inductor")


def start_cpu_profiler() -> None:
    """Record operators with their input shapes, and allocations."""
    api = _C._profiler
    config = api.ProfilerConfig(api.ProfilerState.KINETO, True, True, False, False, False, api._ExperimentalConfig())
    activities = {api.ProfilerActivity.CPU}
    _C._autograd._prepare_profiler(config, activities)
    _C._autograd._enable_profiler(config, activities, {api.RecordScope.FUNCTION, api.RecordScope.BACKWARD_FUNCTION})


def patch_profiler_start(wrap: Callable[[Callable[..., Any]], Callable[..., Any]]) -> Undo:
    profile = torch.autograd.profiler.profile
    return patch_attribute(profile, "_prepare_trace", wrap(profile._prepare_trace))


def has_cpu_kernel(operator_name: str) -> bool:
    """Whether the dispatcher has a CPU kernel for any overload of `operator_name`."""
    schemas = _C._jit_get_schemas_for_operator(operator_name)
    overloads = (f"{operator_name}.{schema.overload_name}".rstrip(".") for schema in schemas)
    return any(
        _C._dispatch_has_kernel(overload) and _C._dispatch_has_kernel_for_dispatch_key(overload, "CPU")
        for overload in overloads
    )


# torch.compile and TorchScript. The compiler's modules take seconds to import, so only the user's code imports them.

get_tracing_state: Callable[[], object] = _find_api("_C._get_tracing_state")  # None outside torch.jit.trace

# Each is a module, a class and a method.
COMPILED_GRAPH_CALL = ("torch._inductor.output_code", "CompiledFxGraph", "__call__")
AUTOTUNER_BENCHMARK = ("torch._inductor.runtime.triton_heuristics", "CachingAutotuner", "bench")
COMPILE_CALLBACK_MODULE = "torch._dynamo.callback"


def exclude_from_compile[F: Callable[..., Any]](*, recursive: bool) -> Callable[[F], F]:
    """Stop torch.compile from starting a graph at a function. `torch.compiler.disable` would import Dynamo."""

    def decorate(function: F) -> F:
        eval_frame = _C._dynamo.eval_frame
        skip, default = eval_frame._FrameAction.SKIP, eval_frame._FrameAction.DEFAULT
        strategy = eval_frame._FrameExecStrategy(skip, skip if recursive else default)
        eval_frame.set_code_exec_strategy(function.__code__, strategy)
        return function

    return decorate


def register_compile_callbacks(on_start: Callable[..., None], on_end: Callable[..., None]) -> Undo:
    """COMPILE_CALLBACK_MODULE must be imported."""
    handler = sys.modules[COMPILE_CALLBACK_MODULE].callback_handler
    handler.register_start_callback(on_start)
    handler.register_end_callback(on_end)

    def remove_callbacks() -> None:
        with suppress(ValueError):  # torch.compiler.reset() has removed them
            handler.remove_start_callback(on_start)
            handler.remove_end_callback(on_end)

    return remove_callbacks


def find_generated_function(cache_key: str) -> Any:
    """Return the Python function that Inductor generated for a graph, or None if it has a C++ wrapper."""
    call = getattr(sys.modules.get(f"torch._inductor.runtime.compile_tasks.{cache_key}"), "call", None)
    function = getattr(call, "__func__", call)
    return function if function and function.__name__ == "call" else None


# Simulation

make_wrapper_subclass: Callable[..., Any] = Tensor._make_wrapper_subclass
make_subclass: Callable[..., Any] = Tensor._make_subclass
DISABLED_TORCH_FUNCTION: Any = _C._disabled_torch_function_impl
forbid_data_pointer: Callable[[Tensor], None] = _find_api("_C._set_throw_on_mutable_data_ptr")
get_storage_id: Callable[[Tensor], int] = _find_api("_C._storage_address")
_HOOK_TABLES = ("forward_hooks", "forward_pre_hooks", "backward_hooks", "backward_pre_hooks")
HOOK_ATTRIBUTES = frozenset(
    [*(f"_{name}" for name in _HOOK_TABLES), "_optimizer_step_pre_hooks", "_optimizer_step_post_hooks"]
)
COMPILED_CALL_ATTRIBUTE = "_compiled_call_impl"


def get_operator_schema(operator: Any) -> Any:
    return operator._schema


def has_kernel(operator: Any, dispatch_key: str) -> bool:
    name = operator.name()
    return bool(_C._dispatch_has_kernel(name) and _C._dispatch_has_kernel_for_dispatch_key(name, dispatch_key))


def call_composite_kernel(operator: Any, *args: Any, **kwargs: Any) -> Any:
    return operator._op_dk(_C.DispatchKey.CompositeImplicitAutograd, *args, **kwargs)


def mark_as_parameter(tensor: Tensor) -> None:
    """Make `isinstance(tensor, nn.Parameter)` true for an instance of a tensor subclass."""
    tensor._is_param = True


def is_batch_norm(module: Any) -> bool:
    return isinstance(module, torch.nn.modules.batchnorm._BatchNorm)


def get_uncompiled(value: Any) -> Any:
    """Return the module or function that `torch.compile` wrapped as `value`, or None."""
    attributes = vars(value)
    return attributes.get("_modules", {}).get("_orig_mod") or attributes.get("_torchdynamo_orig_callable")


def configure_for_simulation(tensor_class: type[Tensor], undo: ExitStack) -> None:
    """Make PyTorch treat `tensor_class` as a plain tensor, and suspend its global hooks and dispatch modes."""
    from torch.utils import _foreach_utils
    from torch.utils._python_dispatch import _disable_current_modes

    optimizer_module, module_module = sys.modules["torch.optim.optimizer"], sys.modules["torch.nn.modules.module"]
    for owner in (optimizer_module, _foreach_utils):
        supported_types = [*owner._foreach_supported_types, tensor_class]
        undo.callback(patch_attribute(owner, "_foreach_supported_types", supported_types))
    for name in _HOOK_TABLES:
        undo.callback(patch_attribute(module_module, f"_global_{name}", OrderedDict()))
    for name in ("_global_optimizer_pre_hooks", "_global_optimizer_post_hooks"):
        undo.callback(patch_attribute(optimizer_module, name, OrderedDict()))
    undo.enter_context(_disable_current_modes())
    # Otherwise `torch.tensor(data, device="cuda")` allocates on the GPU before a dispatch mode sees it.
    undo.callback(_C._set_only_lift_cpu_tensors, _C._only_lift_cpu_tensors())
    _C._set_only_lift_cpu_tensors(True)


def get_storage_use_count(tensor: Tensor) -> int:
    """The number of tensors that share the storage of `tensor`."""
    storage = tensor.untyped_storage()
    return int(_C._storage_Use_Count(storage._cdata)) - 1


def get_tensor_use_count(tensor: Tensor) -> int:
    return int(tensor._use_count())


disable_torch_dispatch: Callable[[], Any] = _find_api("_C._DisableTorchDispatch")


class DispatchMode(TorchDispatchMode):
    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        """The default imports Dynamo and wraps every call."""
        return False


def patch_rnn_functions(function_by_name: dict[str, Callable[..., Any]], undo: ExitStack) -> None:
    """Replace the native functions that nn.LSTM, nn.GRU and nn.RNN call."""
    for name, function in function_by_name.items():
        undo.callback(patch_attribute(torch._VF, name, function))
