"""Failed copies to a GPU. Their errors give no size, so it is read from the operands on the Python stack."""

import math
import re
from collections.abc import Iterator
from itertools import islice
from pathlib import Path
from types import FrameType
from typing import Any

import numpy as np
import tensorflow as tf

from gpumem_magic.backends.tensorflow import private
from gpumem_magic.backends.tensorflow.markers import FailedCopy
from gpumem_magic.capture.variables import get_frame_locals

_COPY_ERROR = re.compile(r"Dst tensor is not initialized|RecvDone unable to allocate output tensor")
_SOURCE_AND_TARGET = re.compile(r"device:(\w+:\d+)(?: to |;\w+;)\S*?device:(\w+:\d+)")
_EAGER_OP = re.compile(r"in order to run (\S+): Dst")
_MAX_OPERAND_FRAME_DEPTH = 10
_DEFAULT_ITEM_BYTES = 4  # of a tensor made from Python numbers


def is_copy_error(error: BaseException) -> bool:
    """An eager copy that runs out of memory raises InternalError, not ResourceExhaustedError."""
    return isinstance(error, tf.errors.InternalError) and bool(_COPY_ERROR.search(str(error.message)))


def read_failed_copy(message: str, frame: FrameType) -> FailedCopy | None:
    """Return None unless `message` is of a failed copy. `frame` is on the stack that is raising the error."""
    if not _COPY_ERROR.search(message):
        return None
    device_match, op_match = _SOURCE_AND_TARGET.search(message), _EAGER_OP.search(message)
    source_device = device_match[1] if device_match else "CPU:0"
    frames = list(_walk_stack(frame))
    candidates = (_get_operand_sizes(caller, source_device) for caller in islice(frames, _MAX_OPERAND_FRAME_DEPTH))
    return FailedCopy(
        op_match[1] if op_match else "",
        next((sizes for sizes in candidates if sizes is not None), ()),
        source_device.startswith("CPU"),
        _find_dataset_function(frames),
    )


def _walk_stack(frame: FrameType | None) -> Iterator[FrameType]:
    while frame:
        yield frame
        frame = frame.f_back


def _get_operand_sizes(frame: FrameType, source_device: str) -> tuple[int, ...] | None:
    """Return the sizes in bytes of the operands that are on `source_device`, or None if `frame` runs no op."""
    function_name = frame.f_code.co_name
    if function_name == private.EAGER_CONVERSION:
        arguments = dict(get_frame_locals(frame))
        return (_compute_converted_bytes(arguments.get("value"), arguments.get("dtype")),)
    if function_name in private.OPERAND_PARAMETERS:
        operands = dict(get_frame_locals(frame)).get(private.OPERAND_PARAMETERS[function_name])
    elif private.is_generated_op_frame(frame):
        operands = [value for name, value in get_frame_locals(frame) if not name.startswith("_")]
    else:
        return None
    operands = list(_flatten_operands(operands))
    tensors = [value for value in operands if isinstance(value, private.EagerTensor) and private.is_value_tensor(value)]
    # An op converts a floating-point array to the dtype of its tensor operand.
    float_dtype = next((tensor.dtype for tensor in tensors if tensor.dtype.is_floating), None)
    arrays = [value for value in operands if isinstance(value, np.ndarray)]
    source_tensors = (
        tensor for tensor in tensors if private.shorten_device_name(tensor.backing_device) == source_device
    )
    return (
        *(_compute_converted_bytes(array, float_dtype if array.dtype.kind == "f" else None) for array in arrays),
        *(tensor.shape.num_elements() * tensor.dtype.size for tensor in source_tensors),
    )


def _flatten_operands(operands: Any) -> Iterator[Any]:
    """An op such as Concat takes a list of tensors as one operand."""
    values = (
        operands.values() if type(operands) is dict else operands if type(operands) in (list, tuple) else [operands]
    )
    for value in values:
        yield from value if type(value) in (list, tuple) else [value]


def _compute_converted_bytes(value: Any, dtype: Any) -> int:
    """Return 0 if the size is unknown. A nested list is measured by its first items, as it can be huge."""
    lengths = []
    while type(value) in (list, tuple) and value:
        lengths.append(len(value))
        value = value[0]
    if isinstance(value, np.ndarray | np.generic):
        lengths, item_bytes = [*lengths, value.size], value.itemsize
    elif isinstance(value, int | float):
        item_bytes = _DEFAULT_ITEM_BYTES
    else:
        return 0
    return math.prod(lengths) * (item_bytes if dtype is None else int(tf.as_dtype(dtype).size))


def _find_dataset_function(frames: list[FrameType]) -> str:
    """Return the public function that converts a whole dataset to tensors, or "" if none is on the stack."""
    paths = [Path(frame.f_code.co_filename) for frame in frames]
    if any(path.name in private.ARRAY_ADAPTER_FILES for path in paths):
        loop_names = [
            frame.f_code.co_name
            for frame, path in zip(frames, paths, strict=True)
            if frame.f_code.co_name in private.MODEL_LOOP_NAMES and {"keras", "tf_keras"} & set(path.parts)
        ]
        if loop_names:
            return loop_names[-1]
    return next((private.DATASET_FILES[path.name] for path in paths if path.name in private.DATASET_FILES), "")
