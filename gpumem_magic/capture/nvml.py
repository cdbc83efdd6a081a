"""GPU memory outside the framework's allocator, from NVML where it is available."""

import os
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import PureWindowsPath
from typing import Any, NamedTuple

import pynvml

from gpumem_magic.redaction.text import redact_text
from gpumem_magic.sizes import MIB
from gpumem_magic.trace.cuda_context import estimate_cuda_context_bytes
from gpumem_magic.trace.model import Process

# NVML attributes part of a CUDA context to no process: 9 MiB on an H100. A second context would be far larger.
_MAX_UNATTRIBUTED_BYTES = 16 * MIB
_MIN_INVALID_BYTES = 1 << 50
padding_bytes_by_uuid: dict[str, int] = {}  # limit padding, which is excluded from the reported usage


class NonAllocatorMemory(NamedTuple):
    """Used GPU memory other than one allocator's segments. None means unknown."""

    cuda_context_bytes: int | None = None
    other_processes_bytes: int | None = None
    total_bytes: int | None = None

    def estimate_context_bytes(self) -> int | None:
        return estimate_cuda_context_bytes(self.cuda_context_bytes, self.total_bytes)


class GpuStatus(NamedTuple):
    nvml_index: int  # as in nvidia-smi
    uuid: str
    name: str
    total_bytes: int
    free_bytes: int
    own_process_bytes: int
    processes: list[Process]
    includes_driver_reserved: bool  # in `total_bytes`, as used memory, because NVML did not give its size


class _MemoryInfo(NamedTuple):
    total_bytes: int  # as CUDA reports it, unless `includes_driver_reserved`
    free_bytes: int
    includes_driver_reserved: bool


@dataclass(frozen=True)
class GpuMemoryUsage:
    free_bytes: int | None = None
    own_process_bytes: int | None = None  # this process's CUDA context and the segments of its allocators

    def compute_non_allocator_memory(self, total_bytes: int, reserved_bytes: int) -> NonAllocatorMemory:
        if self.free_bytes is None:
            return NonAllocatorMemory()
        non_allocator_bytes = max(0, total_bytes - self.free_bytes - reserved_bytes)
        if self.own_process_bytes is None or self.own_process_bytes < reserved_bytes:
            return NonAllocatorMemory(None, None, non_allocator_bytes)
        context_bytes = self.own_process_bytes - reserved_bytes
        if non_allocator_bytes - context_bytes <= _MAX_UNATTRIBUTED_BYTES:
            context_bytes = non_allocator_bytes
        return NonAllocatorMemory(context_bytes, non_allocator_bytes - context_bytes, non_allocator_bytes)


def query_memory_usage(uuid: str) -> GpuMemoryUsage:
    """`uuid` comes from CUDA. An index would be ambiguous, because NVML orders GPUs differently."""
    usage, padding_bytes = _query_gpu(uuid, _read_usage) or GpuMemoryUsage(), padding_bytes_by_uuid.get(uuid, 0)
    free_bytes = None if usage.free_bytes is None else usage.free_bytes + padding_bytes
    return GpuMemoryUsage(free_bytes, usage.own_process_bytes and usage.own_process_bytes - padding_bytes)


def list_other_processes(uuid: str) -> list[Process]:
    """Return the largest first. In a container, the list can include this process under its host PID."""
    processes = _query_gpu(uuid, partial(_read_other_processes, has_context=True)) or []
    return sorted(processes, key=lambda process: -(process.size_bytes or 0))


def list_gpus() -> list[GpuStatus]:
    """Return every GPU and MIG instance whose memory NVML reports."""
    statuses = _query(
        lambda: [
            _query(_read_status, nvml_index, handle)
            for nvml_index in range(pynvml.nvmlDeviceGetCount())
            for handle in _query(_list_handles, nvml_index) or []
        ]
    )
    return list(filter(None, statuses or []))


def get_largest_gpu_bytes() -> int | None:
    return max((gpu.total_bytes for gpu in list_gpus()), default=None)


def get_driver_version() -> str | None:
    return _query(pynvml.nvmlSystemGetDriverVersion)


def _list_handles(nvml_index: int) -> list[object]:
    """Return the handle of the GPU, or those of its MIG instances."""
    handle = pynvml.nvmlDeviceGetHandleByIndex(nvml_index)
    if not _is_mig_enabled(handle):
        return [handle]
    mig_indexes = range(pynvml.nvmlDeviceGetMaxMigDeviceCount(handle))
    mig_handles = (_query(pynvml.nvmlDeviceGetMigDeviceHandleByIndex, handle, index) for index in mig_indexes)
    return list(filter(None, mig_handles))


def _is_mig_enabled(handle: object) -> bool:
    return bool(_query(lambda: pynvml.nvmlDeviceGetMigMode(handle)[0] == pynvml.NVML_DEVICE_MIG_ENABLE))


def _read_status(nvml_index: int, handle: object) -> GpuStatus | None:
    if not (memory := _read_memory_info(handle)):
        return None
    own_processes = (process for process in _read_compute_processes(handle) if process.pid == os.getpid())
    return GpuStatus(
        nvml_index,
        pynvml.nvmlDeviceGetUUID(handle).partition("-")[2],
        _query(pynvml.nvmlDeviceGetName, handle) or "unnamed",
        memory.total_bytes,
        memory.free_bytes,
        next(map(_get_used_bytes, own_processes), 0) or 0,
        _read_other_processes(handle, has_context=False),
        memory.includes_driver_reserved,
    )


def _read_memory_info(handle: object) -> _MemoryInfo | None:
    """Return None for unified memory, as on a GB10.

    Version 1 of the query counts driver-reserved memory as used. Version 2 separates it, and can fail under WSL.
    """
    memory = _query(partial(pynvml.nvmlDeviceGetMemoryInfo, handle, version=pynvml.nvmlMemory_v2))
    if memory and memory.reserved < memory.total:
        return _MemoryInfo(memory.total - memory.reserved, memory.free, includes_driver_reserved=False)
    memory = _query(pynvml.nvmlDeviceGetMemoryInfo, handle)
    return _MemoryInfo(memory.total, memory.free, includes_driver_reserved=True) if memory and memory.total else None


def _read_usage(handle: object) -> GpuMemoryUsage:
    memory, own_processes = _read_memory_info(handle), _filter_own_processes(_read_compute_processes(handle))
    return GpuMemoryUsage(memory.free_bytes if memory else None, next(map(_get_used_bytes, own_processes), None))


def _read_compute_processes(handle: object) -> list[Any]:
    """The query can fail under WSL."""
    return _query(pynvml.nvmlDeviceGetComputeRunningProcesses, handle) or []


def _filter_own_processes(processes: list[Any]) -> list[Any]:
    """A container reports host PIDs. The caller has a CUDA context, so a single process must be this one."""
    return [process for process in processes if process.pid == os.getpid() or len(processes) == 1]


def _get_used_bytes(process: Any) -> int | None:
    """Windows and WSL report no size, or an invalid one."""
    return process.usedGpuMemory if 0 < (process.usedGpuMemory or 0) < _MIN_INVALID_BYTES else None


def _read_other_processes(handle: object, *, has_context: bool) -> list[Process]:
    compute_processes = _read_compute_processes(handle)
    graphics_processes = _query(pynvml.nvmlDeviceGetGraphicsRunningProcesses, handle) or []
    process_by_pid = {process.pid: process for process in [*graphics_processes, *compute_processes]}
    compute_pids = {process.pid for process in compute_processes}
    own_pids = {os.getpid(), *(process.pid for process in _filter_own_processes(compute_processes) if has_context)}
    return [
        Process(pid, _get_program_name(pid), pid not in compute_pids, _get_used_bytes(process))
        for pid, process in process_by_pid.items()
        if pid not in own_pids
    ]


def _get_program_name(pid: int) -> str:
    """Some process names include command-line arguments, which may be sensitive and are dropped."""
    name = _query(pynvml.nvmlSystemGetProcessName, pid) or ""
    program = name if name.lower().endswith(".exe") else name.partition(" ")[0]
    return redact_text(PureWindowsPath(program).name[:40])


def _query_gpu[T](uuid: str, read: Callable[[object], T]) -> T | None:
    def read_by_uuid(prefix: str) -> T | None:
        handle = pynvml.nvmlDeviceGetHandleByUUID(f"{prefix}-{uuid}")
        # The statistics of a GPU in MIG mode are not those of this process's instance.
        return None if prefix == "GPU" and _is_mig_enabled(handle) else read(handle)

    return _query(read_by_uuid, "GPU") or _query(read_by_uuid, "MIG")


def _query[T](function: Callable[..., T], *args: object) -> T | None:
    """Call `function` with NVML initialized. Return None if NVML fails."""
    try:
        pynvml.nvmlInit()  # reference-counted, so the shutdown does not affect other users of NVML
        try:
            return function(*args)
        finally:
            pynvml.nvmlShutdown()
    except (pynvml.NVMLError, UnicodeError):  # a name in a Windows code page, or a garbled one under WSL
        return None
