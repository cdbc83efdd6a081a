"""Default sizes of the workspaces that PyTorch allocates for cuBLAS, from ATen's CublasHandlePool.cpp."""

from gpumem_magic.sizes import MIB

CUBLAS_WORKSPACE_BYTES = 8 * MIB + MIB // 8
HOPPER_CUBLAS_WORKSPACE_BYTES = 32 * MIB  # from compute capability 9 on; also a common tensor size
CUBLASLT_WORKSPACE_BYTES = MIB
