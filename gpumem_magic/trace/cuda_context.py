"""The size of the CUDA context, where it could not be measured."""

from gpumem_magic.sizes import GIB, MIB

DEFAULT_CUDA_CONTEXT_BYTES = 300 * MIB
_MAX_PLAUSIBLE_CONTEXT_BYTES = GIB


def estimate_cuda_context_bytes(measured_bytes: int | None, non_allocator_bytes: int | None) -> int | None:
    """Without per-process sizes, attribute a small `non_allocator_bytes` entirely to this process's CUDA context."""
    if measured_bytes is None and (non_allocator_bytes or 0) <= _MAX_PLAUSIBLE_CONTEXT_BYTES:
        return non_allocator_bytes
    return measured_bytes
