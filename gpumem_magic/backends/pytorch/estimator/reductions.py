"""The scratch buffer in which CUDA thread blocks combine a column-wise reduction, such as a bias gradient.

It can be twice the size of the input. The constants are from ATen/native/cuda/Reduce.cuh.
"""

from math import prod

from gpumem_magic.backends.pytorch.estimator.calls import Call

_RESIDENT_THREADS = 108 * 2048  # an A100's
_MAX_THREADS_PER_BLOCK = 512
_WARP_THREADS = 32
_MIN_ROWS_PER_THREAD, _MAX_ROWS_PER_THREAD = 16, 256
_FLOAT_BYTES = 4


def estimate_reduction_scratch(call: Call) -> list[int]:
    tensor = call.inputs[0]
    if not tensor or max(tensor.sizes, default=0) < 2 or not (output := call.find_first_input("aten::fill_")):
        return []
    # The profiler omits the reduced axes, but the CPU kernel first zeroes an output in which they have size 1.
    if len(output.sizes) != len(tensor.sizes):
        return []
    stride, innermost_axis = min((tensor.strides[axis], axis) for axis, size in enumerate(tensor.sizes) if size > 1)
    if output.sizes[innermost_axis] == 1 or not (column_count := prod(output.sizes)):
        return []  # a row-wise reduction needs negligible scratch
    vector_size = next(size for size in (4, 2, 1) if tensor.sizes[innermost_axis] % size == 0) if stride == 1 else 1
    item_count = count_buffer_items(prod(tensor.sizes) // column_count, column_count, vector_size)
    return [item_count * max(tensor.dtype.itemsize, _FLOAT_BYTES)]


def count_buffer_items(
    row_count: int, column_count: int, vector_size: int, resident_threads: int = _RESIDENT_THREADS
) -> int:
    if row_count < _MAX_ROWS_PER_THREAD:
        return 0
    vector_count = column_count // vector_size
    block_threads = _MAX_THREADS_PER_BLOCK // vector_size
    block_width = min(1 << (vector_count.bit_length() - 1), _WARP_THREADS)
    rows_per_thread = _ceil_div(row_count, block_threads // block_width)
    grid_width, resident_blocks = _ceil_div(vector_count, block_width), resident_threads // block_threads
    if rows_per_thread < _MAX_ROWS_PER_THREAD or grid_width > resident_blocks:
        return 0
    grid_height = max(
        min(_ceil_div(resident_blocks, grid_width), _ceil_div(rows_per_thread, _MIN_ROWS_PER_THREAD)),
        _ceil_div(rows_per_thread, _MAX_ROWS_PER_THREAD),
    )
    return column_count * grid_height * block_width * vector_size if grid_height > 1 else 0


def _ceil_div(dividend: int, divisor: int) -> int:
    return -(-dividend // divisor)
