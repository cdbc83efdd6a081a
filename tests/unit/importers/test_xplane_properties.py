"""Property tests of the components that reconstruct TensorFlow's memory from a profile."""

from types import SimpleNamespace

from hypothesis import given
from hypothesis import strategies as st

from gpumem_magic.allocators.bfc import MIN_CHUNK_BYTES
from gpumem_magic.builder.trace_builder import SIZE
from gpumem_magic.importers.dataflow import find_reachable, get_consumers, propagate_values
from gpumem_magic.importers.xplane.bfc_tracker import BfcTracker, Chunk
from gpumem_magic.importers.xplane.xla_buffers import OpLabel, compute_block_layouts
from gpumem_magic.trace.model import Phase
from tests.support.memory_cells import CELL_COUNT, find_free_runs, operation_lists


@given(operation_lists, st.booleans())
def test_bfc_tracker_stays_consistent_with_lost_events(operations, has_memory_map):
    base, total_bytes = 1 << 30, CELL_COUNT * MIN_CHUNK_BYTES
    tracker, cells, live_blocks = BfcTracker(lambda _: (base, total_bytes), total_bytes), [False] * CELL_COUNT, []
    if has_memory_map:
        tracker.sync_with_memory_map([Chunk(base, total_bytes, 0)], set())
    for size, is_free, is_recorded in operations:
        if is_free and live_blocks:
            start, size = live_blocks.pop(size % len(live_blocks))
        elif fitting := [start for length, start in find_free_runs(cells) if length >= size]:
            start, is_free = fitting[0], False
            live_blocks.append((start, size))
        else:
            continue
        cells[start : start + size] = [not is_free] * size
        address, size_bytes, in_use_bytes = (MIN_CHUNK_BYTES * item for item in (start, size, sum(cells)))
        if not is_recorded:
            continue
        if is_free:
            tracker.free_chunk(base + address, size_bytes, in_use_bytes)
        else:
            ranges = tracker.place_chunk(base + address, size_bytes, size_bytes, in_use_bytes, 0)
            for block_address, block_bytes in ranges:
                tracker.builder.allocate(block_address, block_bytes, block_bytes, 0, 0)
            tracker.set_chunk_blocks(base + address, [block_address for block_address, _ in ranges])
        assert tracker.builder.allocated_bytes == in_use_bytes <= tracker.builder.reserved_bytes
        edges = [
            edge for start, block in sorted(tracker.builder.blocks.items()) for edge in (start, start + block[SIZE])
        ]
        assert edges == sorted(edges)


@given(st.lists(st.tuples(st.integers(0, 90), st.integers(1, 40)), min_size=1, max_size=12), st.randoms())
def test_xla_block_parts_tile_it_and_match_buffers(buffers, rng):
    buffer_ids, size_bytes = range(1, len(buffers) + 1), max(map(sum, buffers)) + 3
    order = rng.sample([*buffer_ids, *buffer_ids], 2 * len(buffers))
    message = SimpleNamespace
    hlo = message(
        hlo_module=message(
            computations=[
                message(
                    id=0,
                    instructions=[
                        message(id=n, opcode="add", operand_ids=[], metadata=message(op_name=str(n)))
                        for n in buffer_ids
                    ],
                )
            ]
        ),
        buffer_assignment=message(
            logical_buffers=[
                message(id=n, size=buffers[n - 1][1], defined_at=message(instruction_id=n)) for n in buffer_ids
            ],
            heap_simulator_traces=[
                message(
                    events=[message(buffer_id=n, kind=int(n in order[:position])) for position, n in enumerate(order)]
                )
            ],
            buffer_allocations=[
                message(
                    size=size_bytes,
                    assigned=[
                        message(logical_buffer_id=n, offset=buffers[n - 1][0], size=buffers[n - 1][1])
                        for n in buffer_ids
                    ],
                    **dict.fromkeys(
                        ("is_entry_computation_parameter", "is_constant", "is_thread_local", "maybe_live_out")
                    ),
                )
            ],
        ),
    )
    parts = sorted(compute_block_layouts(hlo, lambda name: OpLabel(int(name), Phase.FORWARD))[size_bytes])
    assert [part.offset for part in parts] + [size_bytes] == [0] + [sum(part[:2]) for part in parts]
    for part in parts:
        for byte in range(part.offset, part.offset + part.size_bytes):
            owners = [n for n, (offset, size) in enumerate(buffers, 1) if offset <= byte < offset + size]
            assert part.layer in owners or not owners


@given(
    st.lists(st.lists(st.integers(0, 30), max_size=3), max_size=30),
    st.dictionaries(st.integers(0, 29), st.integers(1, 3)),
)
def test_propagated_values_come_from_connected_nodes(sources, initial_values):
    graph = {node: [item % node for item in inputs] if node else [] for node, inputs in enumerate(sources)}
    known = {node: value for node, value in initial_values.items() if node in graph}
    values = dict(known)
    propagate_values(graph, values, set(graph))
    undirected_graph = {node: [*graph[node], *get_consumers(graph)[node]] for node in graph}
    assert known.items() <= values.items()
    for node, value in values.items():
        assert value in {known.get(item) for item in find_reachable(undirected_graph, [node])}
    assert all(
        node in values
        for node in graph
        if len({known.get(item) for item in graph[node]} - {None}) == 1 == len(graph[node])
    )
