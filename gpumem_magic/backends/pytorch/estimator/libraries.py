"""The workspaces of cuBLAS and cuDNN, and the uncertainty that they add to the estimate."""

from gpumem_magic.allocators.cublas import (
    CUBLAS_WORKSPACE_BYTES,
    CUBLASLT_WORKSPACE_BYTES,
    HOPPER_CUBLAS_WORKSPACE_BYTES,
)
from gpumem_magic.backends.pytorch.estimator.calls import Call, Event, get_dense_bytes
from gpumem_magic.backends.pytorch.estimator.stream import AllocationStream
from gpumem_magic.backends.pytorch.workspaces import are_workspaces_persistent, has_unified_workspace

_MATMUL_OPERATORS = frozenset(
    f"aten::{name}" for name in ("mm", "addmm", "_addmm_activation", "bmm", "baddbmm", "addbmm", "mv", "addmv", "dot")
)


class LibraryWorkspaces:
    def __init__(self, stream: AllocationStream) -> None:
        self._stream = stream
        self._cublas_threads: set[bool] = set()  # True is the autograd thread, and False the main thread
        self._is_persistent = are_workspaces_persistent()
        self._has_cublaslt = has_unified_workspace()
        self._max_cudnn_bytes = 0

    @property
    def margin_bytes(self) -> int:
        """How much more than the estimate a real GPU may allocate."""
        if not self._cublas_threads:
            return self._max_cudnn_bytes
        if self._is_persistent:
            return self._max_cudnn_bytes + len(self._cublas_threads) * (
                HOPPER_CUBLAS_WORKSPACE_BYTES - CUBLAS_WORKSPACE_BYTES
            )
        return self._max_cudnn_bytes + HOPPER_CUBLAS_WORKSPACE_BYTES - CUBLAS_WORKSPACE_BYTES

    def add_cudnn_margin(self, size_bytes: int) -> None:
        self._max_cudnn_bytes = max(self._max_cudnn_bytes, size_bytes)

    def use_cublas(self, *, is_in_backward: bool, uses_cublaslt: bool = False) -> None:
        if not self._is_persistent:
            self._stream.release_blocks(
                [self._stream.add_workspace(CUBLASLT_WORKSPACE_BYTES if uses_cublaslt else CUBLAS_WORKSPACE_BYTES)]
            )
        elif is_in_backward not in self._cublas_threads:
            self._stream.add_workspace(CUBLAS_WORKSPACE_BYTES)
        if self._is_persistent and uses_cublaslt and not self._has_cublaslt:
            self._has_cublaslt = True
            self._stream.add_workspace(CUBLASLT_WORKSPACE_BYTES)
        self._cublas_threads.add(is_in_backward)

    def record_kernel(self, call: Call, results: list[Event], *, is_in_backward: bool) -> None:
        if call.name == "aten::_convolution":
            # Most of cuDNN's fast algorithms first copy their tensors into another layout.
            self.add_cudnn_margin(
                sum(map(get_dense_bytes, call.inputs[:2])) + sum(result.size_bytes for result in results)
            )
        if call.name in _MATMUL_OPERATORS:
            self.use_cublas(is_in_backward=is_in_backward, uses_cublaslt=_uses_cublaslt(call))


def _uses_cublaslt(call: Call) -> bool:
    """cuBLASLt runs the matrix multiplications that add a bias vector, unless a dimension of the weight is 1."""
    if call.name not in ("aten::addmm", "aten::_addmm_activation"):
        return False
    bias, _, weight, *_ = call.inputs
    return len(bias.sizes) == 1 and min(weight.sizes) > 1
