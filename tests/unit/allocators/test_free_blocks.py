from hypothesis import given

from gpumem_magic.allocators.free_blocks import FreeBlocks
from tests.support.memory_cells import CELL_COUNT, find_free_runs, operation_lists


@given(operation_lists)
def test_best_fit_and_coalescing_match_reference(operations):
    free_blocks, cells, live_blocks = FreeBlocks(), [False] * CELL_COUNT, []
    free_blocks.add(0, CELL_COUNT)
    for size, is_free, _ in operations:
        if is_free and live_blocks:
            start, size = live_blocks.pop(size % len(live_blocks))
            free_blocks.add(start, size)
            cells[start : start + size] = [False] * size
        else:
            expected = next(((start, length) for length, start in find_free_runs(cells) if length >= size), None)
            assert free_blocks.take_best_fit(size) == expected
            if expected:
                live_blocks.append((expected[0], size))
                cells[expected[0] : expected[0] + size] = [True] * size
                if expected[1] > size:
                    free_blocks.add(expected[0] + size, expected[1] - size)
        assert free_blocks.by_size == find_free_runs(cells)
