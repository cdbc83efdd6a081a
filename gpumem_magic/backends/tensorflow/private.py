"""Every use of TensorFlow's and Keras's private APIs, so that an upgrade has one module to check."""

import ctypes
import gc
import sys
import threading
from collections.abc import Callable, Iterator
from pathlib import Path
from types import FrameType
from typing import Any

import numpy as np
import tensorflow as tf
from tensorflow.compiler.xla.service import hlo_pb2
from tensorflow.core.protobuf.bfc_memory_map_pb2 import MemoryDump
from tensorflow.python import pywrap_tfe
from tensorflow.python.autograph.core import config as autograph_config
from tensorflow.python.client import pywrap_tf_session
from tensorflow.python.client import session as session_module
from tensorflow.python.eager import backprop, context, def_function, imperative_grad, record
from tensorflow.python.framework import function_def_to_graph, ops
from tensorflow.python.ops.resource_variable_ops import BaseResourceVariable, ResourceVariable
from tensorflow.python.profiler import profiler_v2
from tensorflow.python.profiler.internal import _pywrap_profiler as native_profiler
from tensorflow.python.profiler.internal._pywrap_traceme import TraceMe
from tensorflow.python.util import tf_stack

from gpumem_magic.capture import wrappers
from gpumem_magic.capture.patches import Undo, patch_attribute

__all__ = ["MemoryDump", "TraceMe", "native_profiler"]

Context, Session, EagerTensor = context.Context, session_module.BaseSession, ops.EagerTensor
eager_mode, is_eager, generate_tensor_id = context.eager_mode, context.executing_eagerly, ops.uid
is_tape_recording, pause_tape = record.could_possibly_record, record.stop_recording

# TensorFlow's hook points, as (owner, attribute name).
VARIABLE_INIT = (ResourceVariable, "_init_from_args")
VARIABLE_ASSIGN_ADD = (ResourceVariable, "assign_add")
TAPE_GRADIENT = (imperative_grad, "imperative_grad")
FUNCTION_DISPATCH = (def_function.Function, "__call__")
FUNCTION_CALL = (Context, "call_function")
PEAK_RESET = (Context, "reset_memory_stats")
SESSION_RUN = (Session, "_do_run")
SESSION_CALLABLE_INIT = (Session._Callable, "__init__")
SESSION_CALLABLE_CALL = (Session._Callable, "__call__")

type HookTarget = tuple[str, str, list[str]]  # module name, class name or "", function names

# Keras's hook points. Each list has Keras 3 first, then tf_keras.
LAYER_CALLS = [
    ("keras.src.layers.layer", "Layer", ["__call__"]),
    ("keras.src.losses.loss", "Loss", ["__call__"]),
    ("tf_keras.src.engine.base_layer", "Layer", ["__call__"]),
    ("tf_keras.src.losses", "Loss", ["__call__"]),
]
MODEL_LOOP_NAMES = ["fit", "evaluate", "predict"]
MODEL_LOOPS = [
    ("keras.src.models.model", "Model", MODEL_LOOP_NAMES),
    ("tf_keras.src.engine.training", "Model", MODEL_LOOP_NAMES),
]
_CALLBACK_MODULES = ("keras.src.callbacks.callback_list", "tf_keras.src.callbacks")
EPOCH_STARTS = [(module, "CallbackList", ["on_epoch_begin"]) for module in _CALLBACK_MODULES]
BATCH_STARTS = [(module, "CallbackList", ["on_train_batch_begin"]) for module in _CALLBACK_MODULES]
PREDICTION_CONCATS = [
    ("keras.src.backend.tensorflow.trainer", "", ["potentially_ragged_concat"]),
    ("tf_keras.src.engine.training", "", ["potentially_ragged_concat"]),
]
OPTIMIZER_STEPS = [
    ("keras.src.backend.tensorflow.optimizer", "TFOptimizer", ["apply"]),
    ("tf_keras.src.optimizers.optimizer", "Optimizer", ["_internal_apply_gradients"]),
    ("tf_keras.src.optimizers.legacy.optimizer_v2", "OptimizerV2", ["_distributed_apply"]),
]

# A failed copy's operands are on the stack: in the function that converts one value, or in these parameters.
EAGER_CONVERSION = "convert_to_eager_tensor"
OPERAND_PARAMETERS = {"quick_execute": "inputs", "_do_run": "feed_dict", "_copy_nograd": "self"}
# The source files that convert a whole dataset to tensors.
ARRAY_ADAPTER_FILES = ("array_data_adapter.py", "data_adapter.py")
DATASET_FILES = {"from_tensor_slices_op.py": "from_tensor_slices"}

_HANDLE_DTYPES = (tf.resource.as_datatype_enum, tf.variant.as_datatype_enum)

# Mangled C++ symbols of libtensorflow_framework.
_PROCESS_STATE = "_ZN10tensorflow15GPUProcessState9singletonEPS0_"
_GET_ALLOCATOR = (
    "_ZN10tensorflow15GPUProcessState15GetGPUAllocatorERKNS_10GPUOptionsEN3tsl3gtl7IntTypeINS4_15TfDeviceId_tag_EiEE"
    "mRKSt6vectorIS8_SaIS8_EE"
)
_DEFAULT_GPU_OPTIONS = "_ZN10tensorflow29_GPUOptions_default_instance_E"
_BFC_VTABLE, _VTABLE_HEADER_BYTES = "_ZTVN10tensorflow15GPUBFCAllocatorE", 16
_RECORD_MEMORY_MAP = "_ZN3tsl12BFCAllocator15RecordMemoryMapEv"
_RECORD_MEMORY_MAP_UNLOCKED = "_ZN3tsl12BFCAllocator23RecordMemoryMapInternalEv"
_DUMP_BYTE_SIZE = "_ZNK10tensorflow10MemoryDump12ByteSizeLongEv"
_DUMP_SERIALIZE = "_ZNK6google8protobuf11MessageLite16SerializeToArrayEPvi"
_DUMP_DESTRUCTOR = "_ZN10tensorflow10MemoryDumpD1Ev"


def get_imported_classes(targets: list[HookTarget]) -> tuple[type, ...]:
    return tuple(filter(None, (getattr(sys.modules.get(module), name, None) for module, name, _ in targets)))


def get_layer_classes() -> tuple[type, ...]:
    """Exclude Keras 3's class if it runs on another backend."""
    classes = get_imported_classes([target for target in LAYER_CALLS if target[1] == "Layer"])
    return tuple(cls for cls in classes if issubclass(cls, tf.__internal__.tracking.Trackable))


def is_keras3_model(model: Any) -> bool:
    return isinstance(model, get_imported_classes(MODEL_LOOPS[:1]))


def list_layers(model: Any) -> list[Any]:
    """Include `model` and the layers of nested models."""
    return list(model._flatten_layers())


def get_variable_classes() -> tuple[type, ...]:
    return (tf.Variable, *get_imported_classes([("keras.src.backend.common.variables", "Variable", [])]))


def iter_resource_variables(variable: Any) -> Iterator[Any]:
    """Yield the variables that own memory: inside Keras and mixed-precision wrappers, and one per replica."""
    attributes = getattr(variable, "__dict__", {})
    wrapped = [attributes[name] for name in ("_value", "_variable") if attributes.get(name) is not None]
    for inner in wrapped or attributes.get("_values", ()):
        yield from iter_resource_variables(inner)
    if not wrapped and isinstance(variable, BaseResourceVariable) and isinstance(get_handle(variable), EagerTensor):
        yield variable


def get_handle(variable: Any) -> Any:
    """Return the tensor through which a graph captures `variable`, or None."""
    return getattr(variable, "__dict__", {}).get("_handle")


def is_trainable(variable: Any) -> bool:
    return bool(vars(variable).get("_trainable"))


def get_tensor_id(tensor: Any) -> int:
    """Eager tensor ids increase in order of creation. Return 0 for any other value."""
    return int(tensor._id) if isinstance(tensor, EagerTensor) else 0


def get_shape(value: Any) -> tuple[int, ...]:
    return tuple(value._shape_tuple() if isinstance(value, EagerTensor) else np.shape(value))


def is_value_tensor(tensor: Any) -> bool:
    """Return False for the handle of a variable or an iterator."""
    return tensor._datatype_enum() not in _HANDLE_DTYPES


def is_generated_op_frame(frame: FrameType) -> bool:
    """The locals of a generated op wrapper are the op's operands, apart from those with a leading underscore."""
    return Path(frame.f_code.co_filename).name.startswith("gen_")


def shorten_device_name(device: str) -> str:
    """Return "GPU:0" for "/job:localhost/replica:0/task:0/device:GPU:0"."""
    return device.rpartition("device:")[2]


def is_initialized(eager_context: Any) -> bool:
    return bool(eager_context._initialized)


def get_initialized_context() -> Any:
    """Return the eager context, or None if it has not started."""
    eager_context = context.context_safe()
    return eager_context if eager_context and eager_context._initialized else None


def get_default_config() -> Any:
    return context.context().config


def has_created_session() -> bool:
    return bool(session_module._python_session_create_counter.get_cell().value())


def find_open_sessions() -> list[Any]:
    """TensorFlow keeps no list of its sessions, so this scans the heap."""
    sessions = (value for value in gc.get_objects() if issubclass(type(value), Session))
    return [session for session in sessions if getattr(session, "_session", None) and not session._closed]


def get_session_config(session: Any) -> Any:
    return session._config


def get_callable_session(session_callable: Any) -> Any:
    return session_callable._session


def get_pool_limits_bytes(eager_context: Any) -> list[int]:
    devices = pywrap_tfe.TFE_ContextListDevices(eager_context._handle)
    try:
        return [
            pywrap_tf_session.TF_DeviceListMemoryBytes(devices, index)
            for index in range(pywrap_tfe.TF_DeviceListCount(devices))
            if pywrap_tfe.TF_DeviceListType(devices, index) == "GPU"
        ]
    finally:
        pywrap_tfe.TF_DeleteDeviceList(devices)


def read_counters(device_name: str) -> tuple[int, int] | None:
    """Return (current, peak) bytes, including limit padding. Return None if that would start the eager context."""
    if not (eager_context := get_initialized_context()):
        return None
    memory_info = pywrap_tfe.TFE_GetMemoryInfo(eager_context._handle, device_name)
    return memory_info["current"], memory_info["peak"]


def reset_peak(device_name: str) -> None:
    if eager_context := get_initialized_context():
        pywrap_tfe.TFE_ResetMemoryStats(eager_context._handle, device_name)


def is_user_profiler_running() -> bool:
    return profiler_v2._profiler is not None


def add_gradient_hook(callback: Callable[[int], None]) -> Undo:
    """Before each op is differentiated, call `callback` with the id of the newest tensor that the tape saved for it."""

    def differentiate_op(op_type: str, attributes: Any, input_count: int, inputs: Any, outputs: Any, *rest: Any) -> Any:
        __tracebackhide__ = True
        callback(max([get_tensor_id(tensor) for saved in (inputs, outputs) for tensor in saved or ()], default=0))
        return backprop._gradient_function(op_type, attributes, input_count, inputs, outputs, *rest)

    pywrap_tfe.TFE_Py_RegisterGradientFunction(differentiate_op)
    return lambda: pywrap_tfe.TFE_Py_RegisterGradientFunction(backprop._gradient_function)


def exclude_from_autograph() -> Undo:
    """Otherwise `tf.function(model)` makes AutoGraph convert the wrapper of `__call__`, and all that it calls."""
    rule = autograph_config.DoNotConvert(__name__.partition(".")[0])
    return patch_attribute(autograph_config, "CONVERSION_RULES", (rule, *autograph_config.CONVERSION_RULES))


def hide_wrapper_frames() -> Undo:
    """An op stores the stack that created it, and its errors print that stack even after the recording."""
    undo_patch = patch_attribute(tf_stack, "EMPTY_SET", frozenset({__file__, wrappers.__file__}))
    root_filter = tf_stack._source_filter_stacks[threading.get_ident()][0]
    root_filter.update()

    def restore_filter() -> None:
        undo_patch()
        root_filter.update()

    return restore_filter


def parse_hlo_proto(serialized: bytes) -> Any:
    return hlo_pb2.HloProto.FromString(serialized)


def import_function_graph(function_def: Any, arguments: list[tuple[tuple[int, ...], Any, bool]]) -> Any:
    """Return a new graph with inferred shapes. Each argument is a shape, a dtype and whether it is a variable."""
    with tf.Graph().as_default() as graph:
        graph_def, _ = function_def_to_graph.function_def_to_graph_def(function_def)
        for node, (shape, dtype, is_variable) in zip(graph_def.node, arguments, strict=False):
            node.attr.clear()
            node.op = "VarHandleOp" if is_variable else "Placeholder"
            node.attr["dtype"].type = dtype.as_datatype_enum
            node.attr["shape"].shape.CopyFrom(tf.TensorShape(shape).as_proto())
        tf.graph_util.import_graph_def(graph_def, name="")
    return graph


def is_stateful_op(operation: Any) -> bool:
    return bool(operation._is_stateful)


def get_argument_spec(tensor: Any) -> tuple[tuple[int, ...], Any, bool]:
    """Return the shape and dtype of a tensor or of the variable whose handle it is, and whether it is a handle."""
    if tensor.dtype == tf.resource and (handle_data := getattr(tensor, "_handle_data", None)):
        variable = handle_data.shape_and_type[0]
        return tuple(dimension.size for dimension in variable.shape.dim), tf.as_dtype(variable.dtype), True
    return get_shape(tensor), tensor.dtype, False


def get_address(tensor: Any) -> int:
    capsule = tf.experimental.dlpack.to_dlpack(tensor)
    prototype = ctypes.PYFUNCTYPE(ctypes.POINTER(ctypes.c_size_t), ctypes.py_object, ctypes.c_char_p)
    return int(prototype(("PyCapsule_GetPointer", ctypes.pythonapi))(capsule, b"dltensor")[0])


def read_variable_address(variable: Any, *, may_copy: bool) -> int:
    """After a sparse read, reading a variable copies it, and then this returns the address of the freed copy.

    Unless `may_copy`, copy-on-read is disabled first, until the next sparse access enables it again.
    """
    with eager_mode(), pause_tape(), tf.device(variable._handle.device):
        if not may_copy:
            tf.raw_ops.DisableCopyOnRead(resource=variable._handle)
        return get_address(tf.raw_ops.ReadVariableOp(resource=variable._handle, dtype=variable._dtype))


class _MemoryDumpStorage(ctypes.Structure):
    """Several times the size of the C++ object."""

    _fields_ = (("words", ctypes.c_void_p * 128),)


def dump_memory_map(gpu_index: int, *, takes_lock: bool) -> bytes:
    """Return a serialized MemoryDump, or b"" if the allocator is not BFC. On an unknown build this can crash."""
    library = ctypes.PyDLL(str(Path(tf.sysconfig.get_lib(), "libtensorflow_framework.so.2")))
    pointer = ctypes.c_void_p

    def call_symbol(symbol: str, result_type: type | None, *arguments: object) -> Any:
        function = library[symbol]
        function.restype = result_type
        return function(*arguments)

    library[_RECORD_MEMORY_MAP]  # raises if it is missing, so that a probe without the lock fails too
    options, no_peers = ctypes.byref(pointer.in_dll(library, _DEFAULT_GPU_OPTIONS)), (pointer * 3)()
    process_state = pointer(call_symbol(_PROCESS_STATE, pointer, None))
    allocator = call_symbol(_GET_ALLOCATOR, pointer, process_state, options, gpu_index, ctypes.c_size_t(0), no_peers)
    bfc_vtable = ctypes.addressof(pointer.in_dll(library, _BFC_VTABLE)) + _VTABLE_HEADER_BYTES
    if pointer.from_address(allocator).value != bfc_vtable:
        return b""
    # ctypes copies the result. That is safe: a protobuf message outside an arena holds no pointer to itself.
    method = _RECORD_MEMORY_MAP if takes_lock else _RECORD_MEMORY_MAP_UNLOCKED
    dump = ctypes.byref(call_symbol(method, _MemoryDumpStorage, pointer(allocator)))
    try:
        buffer = ctypes.create_string_buffer(call_symbol(_DUMP_BYTE_SIZE, ctypes.c_size_t, dump))
        return buffer.raw if call_symbol(_DUMP_SERIALIZE, ctypes.c_bool, dump, buffer, len(buffer)) else b""
    finally:
        call_symbol(_DUMP_DESTRUCTOR, None, dump)
