"""Makes CUDA devices act as smaller GPUs: caps the allocator, and makes PyTorch report the smaller size."""

from contextlib import ExitStack
from typing import Any

import torch

from gpumem_magic.backends.pytorch import private
from gpumem_magic.backends.pytorch.cuda import device
from gpumem_magic.capture.limiter import FREE_MEMORY_ADVICE, LimitState, RequestedLimits, get_requested_size
from gpumem_magic.capture.patches import Undo
from gpumem_magic.errors import LimitError
from gpumem_magic.sizes import Size, format_bytes
from gpumem_magic.trace.cuda_context import DEFAULT_CUDA_CONTEXT_BYTES


class CudaLimiter:
    def __init__(self, backend_name: str) -> None:
        self.limit_bytes: dict[int, int] = {}
        self._backend_name = backend_name
        self._sizes: dict[int, Size] = {}
        self._user_fractions: dict[int, float] = {}  # the user's memory fraction, relative to the limit
        self._patches = ExitStack()

    def activate_on_startup(self, state: LimitState) -> Undo:
        return private.call_on_cuda_init(lambda: state.activate_limiter(self._backend_name, self))

    def apply_limits(self, requested: RequestedLimits, *, must_fit: bool) -> None:
        if any(requested.values()) and (reason := private.describe_unsupported_allocator()):
            raise LimitError(f"PyTorch cannot be limited: {reason}")
        gpu_count = torch.cuda.device_count()
        if missing := [index for index in requested if index is not None and index >= gpu_count]:
            noun = "GPU" if gpu_count == 1 else "GPUs"
            raise LimitError(f"there is no cuda:{missing[0]}; PyTorch sees {gpu_count} {noun}")
        sizes = {index: size for index in range(gpu_count) if (size := get_requested_size(requested, index))}
        if len(sizes) == 1:  # the user's code is about to use this GPU, and only an existing context can be measured
            _create_context(*sizes)
        for index, size in sizes.items():
            if must_fit and size != self._sizes.get(index):
                _validate_limit(index, size)
        for index in self._sizes.keys() - sizes.keys():
            device.set_real_fraction(self._user_fractions.pop(index), index)
        for index in sizes.keys() - self._sizes.keys():
            self._user_fractions[index] = device.get_real_fraction(index)
        self._sizes = sizes
        self.limit_bytes = {index: size.to_bytes(device.get_total_bytes(index)) for index, size in sizes.items()}
        self._patches.close()
        if sizes:
            self._patch_memory_queries()
        self.refresh_limits()

    def refresh_limits(self) -> None:
        for index in self._sizes:
            _empty_cache_above_cap(index, self._update_cap(index))

    def describe_limits(self) -> str:
        return "\n".join(self._describe_limit(index, size) for index, size in self._sizes.items())

    def _describe_limit(self, index: int, size: Size) -> str:
        context_bytes, is_measured = _estimate_context_bytes(index)
        cap_bytes, limit_bytes = self._update_cap(index), self.limit_bytes[index]
        total_bytes, reserved_bytes = device.get_total_bytes(index), device.get_reserved_bytes(index)
        text = (
            f"cuda:{index} ({torch.cuda.get_device_name(index)}, {format_bytes(total_bytes)}) "
            f"acts as a GPU of {format_bytes(limit_bytes) if size.is_fraction else size}: "
            f"{format_bytes(context_bytes)} of CUDA context{'' if is_measured else ' (assumed)'} + "
            f"{format_bytes(max(0, limit_bytes - context_bytes))} for PyTorch's allocator."
        )
        if cap_bytes < limit_bytes - context_bytes:
            text += f" Your own memory fraction lowers that to {format_bytes(cap_bytes)}."
        if reserved_bytes > cap_bytes:
            text += f" It already holds {format_bytes(reserved_bytes)}, which is more."
        other_processes_bytes = device.measure_non_allocator_memory(index).other_processes_bytes or 0
        if total_bytes - other_processes_bytes < limit_bytes:
            text += f" Other processes hold {format_bytes(other_processes_bytes)}, so less than that is free."
        return text

    def _update_cap(self, index: int) -> int:
        """Set the allocator's cap from the current size of the CUDA context, and return it in bytes."""
        limit_bytes = self.limit_bytes[index]
        user_cap_bytes = int(self._user_fractions[index] * limit_bytes)
        cap_bytes = max(0, min(limit_bytes - _estimate_context_bytes(index)[0], user_cap_bytes))
        # PyTorch multiplies the fraction by the total and truncates. The half byte makes the result exact.
        device.set_real_fraction(min(1.0, (cap_bytes + 0.5) / device.get_total_bytes(index)), index)
        return cap_bytes

    def _patch_memory_queries(self) -> None:
        # PyTorch returns the same properties object for as long as it is referenced.
        index_by_properties = {torch.cuda.get_device_properties(index): index for index in self._sizes}

        def get_total_memory(properties: Any) -> int:
            index = index_by_properties.get(properties)
            return device.real_total_memory.fget(properties) if index is None else self.limit_bytes[index]

        self._patches.callback(
            private.patch_device_memory_queries(
                self._get_memory_info, get_total_memory, self._get_user_fraction, self._set_user_fraction
            )
        )

    def _get_memory_info(self, index: int) -> tuple[int, int]:
        free_bytes, total_bytes = device.get_real_memory_info(index)
        if index not in self._sizes:
            return free_bytes, total_bytes
        self._update_cap(index)
        used_bytes = _estimate_context_bytes(index)[0] + device.get_reserved_bytes(index)
        return max(0, min(free_bytes, self.limit_bytes[index] - used_bytes)), self.limit_bytes[index]

    def _get_user_fraction(self, index: int) -> float:
        return self._user_fractions.get(index, device.get_real_fraction(index))

    def _set_user_fraction(self, fraction: float, index: int) -> None:
        if index in self._sizes:
            self._user_fractions[index] = fraction
            self._update_cap(index)
        else:
            device.set_real_fraction(fraction, index)


def _create_context(index: int) -> None:
    try:
        device.get_real_memory_info(index)
    except RuntimeError as error:
        raise LimitError(f"cuda:{index} cannot be used: {str(error).splitlines()[0]}") from error


def _validate_limit(index: int, size: Size) -> None:
    total_bytes = device.get_total_bytes(index)
    limit_bytes, context_bytes = size.to_bytes(total_bytes), _estimate_context_bytes(index)[0]
    if limit_bytes > total_bytes:
        raise LimitError(f"{size} is more than cuda:{index} has, {format_bytes(total_bytes)}")
    allocated_bytes = torch.cuda.memory_allocated(index)
    _empty_cache_above_cap(index, limit_bytes - context_bytes)
    cached_bytes = device.get_reserved_bytes(index) - allocated_bytes
    if context_bytes + allocated_bytes + cached_bytes > limit_bytes:
        raise LimitError(
            f"{format_bytes(limit_bytes)} is less than cuda:{index} already needs: "
            f"{format_bytes(allocated_bytes)} allocated + {format_bytes(cached_bytes)} cached + "
            f"{format_bytes(context_bytes)} of CUDA context; {FREE_MEMORY_ADVICE}"
        )


def _empty_cache_above_cap(index: int, cap_bytes: int) -> None:
    """The cap applies only to new segments, so cached segments would bypass it."""
    if device.get_reserved_bytes(index) > cap_bytes:
        torch.cuda.empty_cache()


def _estimate_context_bytes(index: int) -> tuple[int, bool]:
    """Return this process's GPU memory outside the allocator, and whether it was measured."""
    memory = device.measure_non_allocator_memory(index)
    if (context_bytes := memory.estimate_context_bytes()) is not None:
        return context_bytes, memory.cuda_context_bytes is not None
    other_indexes = (other for other in range(torch.cuda.device_count()) if other != index)
    context_sizes = (device.measure_non_allocator_memory(other).cuda_context_bytes for other in other_indexes)
    return next(filter(None, context_sizes), DEFAULT_CUDA_CONTEXT_BYTES), False
