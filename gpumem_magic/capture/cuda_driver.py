"""Queries to the CUDA driver API. Except for `is_installed`, call them only after a framework has loaded the driver."""

import ctypes
import sys
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache
from typing import Any

_POINTER_ATTRIBUTE_RANGE_START, _POINTER_ATTRIBUTE_RANGE_SIZE = 11, 12
_DEVICE_ATTRIBUTE_CAPABILITY_MAJOR = 75


@dataclass(frozen=True)
class DeviceProperties:
    index: int
    name: str
    uuid: str
    total_bytes: int
    capability_major: int


def is_installed() -> bool:
    """Load the library without initializing the driver."""
    try:
        return bool(_load_library())
    except OSError:
        return False


@cache
def get_device_properties(index: int) -> DeviceProperties:
    device, major, total_bytes = ctypes.c_int(), ctypes.c_int(), ctypes.c_size_t()
    name, uuid_buffer = ctypes.create_string_buffer(256), ctypes.create_string_buffer(16)
    _call_checked("cuDeviceGet", ctypes.byref(device), index)
    _call_checked("cuDeviceGetName", name, len(name), device)
    _call_checked("cuDeviceGetUuid_v2", uuid_buffer, device)
    _call_checked("cuDeviceTotalMem_v2", ctypes.byref(total_bytes), device)
    _call_checked("cuDeviceGetAttribute", ctypes.byref(major), _DEVICE_ATTRIBUTE_CAPABILITY_MAJOR, device)
    device_uuid = str(uuid.UUID(bytes=uuid_buffer.raw))
    return DeviceProperties(index, name.value.decode(), device_uuid, total_bytes.value, major.value)


@contextmanager
def retain_primary_context(index: int) -> Iterator[None]:
    """The CUDA context is destroyed at the end of the block, unless other code has retained it."""
    device, context = ctypes.c_int(), ctypes.c_void_p()
    _call_checked("cuDeviceGet", ctypes.byref(device), index)
    _call_checked("cuDevicePrimaryCtxRetain", ctypes.byref(context), device)
    try:
        yield
    finally:
        _call_checked("cuDevicePrimaryCtxRelease_v2", device)


def find_allocation_range(address: int) -> tuple[int, int] | None:
    """Return the start address and size of the driver allocation that contains `address`."""
    start = _get_pointer_attribute(address, _POINTER_ATTRIBUTE_RANGE_START)
    size_bytes = _get_pointer_attribute(address, _POINTER_ATTRIBUTE_RANGE_SIZE)
    return (start, size_bytes) if start and size_bytes else None


def _get_pointer_attribute(address: int, attribute: int) -> int | None:
    value = ctypes.c_uint64()
    error_code = _load_library().cuPointerGetAttribute(ctypes.byref(value), attribute, ctypes.c_uint64(address))
    return None if error_code else value.value


def _call_checked(function_name: str, *args: Any) -> None:
    if error_code := getattr(_load_library(), function_name)(*args):
        raise OSError(f"{function_name} failed with CUDA error {error_code}")


@cache
def _load_library() -> ctypes.CDLL:
    return ctypes.CDLL("nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1")
