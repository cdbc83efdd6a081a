"""A reference model for allocator tests: memory as a list of cells that are used or free."""

from hypothesis import strategies as st

CELL_COUNT = 200
# Each operation is (size, is_free, is_recorded).
operation_lists = st.lists(st.tuples(st.integers(1, 30), st.booleans(), st.booleans()), max_size=80)


def find_free_runs(cells):
    """Return sorted (length, start) pairs."""
    text = "".join("x" if is_used else "." for is_used in cells) + "x"
    starts = [index for index in range(len(cells)) if text[index] == "." and text[index - 1] == "x"]
    return sorted((text.index("x", start) - start, start) for start in starts)
