"""Replays allocator events and markers into the devices' trace builders."""

from collections import Counter

from gpumem_magic.allocators.bfc import MIN_CHUNK_BYTES, round_chunk_size
from gpumem_magic.backends.tensorflow import markers
from gpumem_magic.backends.tensorflow.labeled_graph import LabeledGraph
from gpumem_magic.backends.tensorflow.memory_map import get_largest_free_bytes
from gpumem_magic.backends.tensorflow.tracked_device import TrackedDevice
from gpumem_magic.builder.spans import INPUT_OWNERSHIP, Span, encode_ownership
from gpumem_magic.builder.trace_builder import LAYER, NO_OWNER, OWNERSHIP, REQUESTED, TraceBuilder
from gpumem_magic.importers.xplane.bfc_tracker import AddressRange, BfcTracker, Chunk
from gpumem_magic.importers.xplane.slice_allocation import allocate_slices
from gpumem_magic.importers.xplane.xla_buffers import BufferSlice
from gpumem_magic.importers.xplane.xspace import ALLOCATION, XSpace
from gpumem_magic.sizes import MIB
from gpumem_magic.trace.model import NO_LAYER, Category, LayerRequest, Phase

_PHASE_SPANS = [Span(phase) for phase in Phase]
_MAX_LAYER_REQUESTS = 5
_MAX_SCALAR_BYTES = 16
_XLA_SIZE_TOLERANCE = 0.006  # XLA's error message has at least three significant digits


class EventReader:
    def __init__(self, device_by_allocator: dict[str, TrackedDevice]) -> None:
        # The first span indexes equal the Phase values, because the slices of one XLA allocation differ in phase.
        self.spans = [*_PHASE_SPANS, _PHASE_SPANS[Phase.OTHER]]
        self.device_by_allocator = device_by_allocator
        self.devices = list(dict.fromkeys(device_by_allocator.values()))
        self.needs_snapshot = True  # events are skipped until an AllocatorSnapshot
        self.ran_plain_graphs = self.ran_xla = False  # with an allocation of more than 1 MiB
        self._interned_spans: dict[Span, Span] = {}  # so that a repeated span costs only a pointer
        self._layer = NO_LAYER
        self._call_site = 0
        self._graph_run = markers.GraphRun(None)
        self._graph_run_span = 0
        self._last_bytes_by_op: dict[str | None, int] = {}
        self._xla_modules: dict[str, bytes] = {}
        self._xla_layouts: dict[LabeledGraph, dict[int, list[BufferSlice]]] = {}

    def replay_events(self, xspace: XSpace, marker_table: list[markers.Marker]) -> None:
        self._xla_modules, self._xla_layouts = xspace.xla_modules, {}
        # A line's marker is added when the line ends, so an event belongs to the next LineEnd.
        ordered_markers = (marker_table[event[1]] for event in xspace.events if event[1] >= 0)
        call_sites = iter([marker.call_site for marker in ordered_markers if isinstance(marker, markers.LineEnd)])
        self._call_site, device_by_allocator = next(call_sites, 0), self.device_by_allocator
        for time_us, kind, allocator, address, size, requested, in_use, _, fragmentation, op, region in xspace.events:
            if kind >= 0:  # an index into marker_table
                if isinstance(marker := marker_table[kind], markers.LineEnd):
                    self._call_site = next(call_sites, 0)
                else:
                    self.apply_marker(marker, time_us)
            elif (device := device_by_allocator.get(allocator)) and not self.needs_snapshot:
                pool = device.pool
                if kind == ALLOCATION:
                    ranges = pool.place_chunk(address, size, requested, in_use, fragmentation)
                    self._add_allocation(pool, address, ranges, requested, op, region)
                else:
                    if (block_address := pool.get_block_address(address)) in device.variable_blocks.record_by_address:
                        device.variable_blocks.release_block(block_address, time_us)
                    pool.free_chunk(address, requested, in_use)
                device.builder.commit_event(time_us)
        self._xla_modules, self._xla_layouts = {}, {}

    def apply_marker(self, marker: markers.Marker, time_us: int) -> None:
        match marker:
            case int():
                self._layer = marker
                self._set_layer(marker)
            case Span():
                self._begin_span(marker)
            case markers.UserLabel():
                self._begin_span(self.spans[-1].with_mark(marker.text))
            case markers.GraphRun():
                if marker.is_end_of_data:
                    self.spans[self._graph_run_span] = _PHASE_SPANS[Phase.OTHER]
                self._graph_run, self._graph_run_span = marker, len(self.spans) - 1
                self._set_layer(self._layer)
            case markers.LiveVariables():
                for device in self.devices:
                    device.variable_blocks.match_blocks(device.filter_records(marker.records))
            case markers.Inputs():
                for device in self.devices:
                    device.label_inputs(marker)
            case markers.BackwardBoundary():
                for device in self.devices:
                    device.label_gradients(marker)
            case markers.AllocatorSnapshot():
                for allocator, device in self.device_by_allocator.items():
                    device.apply_snapshot(allocator, marker, time_us)
                self.needs_snapshot = False
            case markers.FailedAllocation() if marker.allocator in self.device_by_allocator:
                device = self.device_by_allocator[marker.allocator]
                reserved_bytes = device.builder.reserved_bytes
                device.pool.remove_released_regions(marker.chunks)
                if marker.error:
                    self._add_oom_event(device.builder, marker.error, marker.chunks)
                if marker.error or device.builder.reserved_bytes != reserved_bytes:
                    device.builder.commit_event(time_us)

    def _begin_span(self, span: Span) -> None:
        for device in self.devices:
            device.builder.span = len(self.spans)
        self.spans.append(self._interned_spans.setdefault(span, span))

    def _set_layer(self, layer: int) -> None:
        for device in self.devices:
            device.builder.layer = layer

    def _add_allocation(
        self,
        pool: BfcTracker,
        address: int,
        ranges: list[AddressRange],
        requested_bytes: int,
        op_name: str | None,
        region_type: str | None,
    ) -> None:
        builder, graph, call_site = pool.builder, self._graph_run.graph, self._call_site
        is_copy = region_type == "dynamic"  # from another device
        ownership = INPUT_OWNERSHIP if is_copy and requested_bytes > _MAX_SCALAR_BYTES else NO_OWNER
        if graph:
            (layer, phase, is_gradient), is_xla = graph.find_op(op_name)
            call_site, self._last_bytes_by_op[op_name] = self._graph_run.call_site, requested_bytes
            self.ran_xla |= is_xla and requested_bytes > MIB
            is_xla_block = is_xla and not region_type and len(ranges) == 1
            if is_xla_block and (slices := self._get_xla_layouts(graph).get(requested_bytes)):
                if requested_bytes > MIN_CHUNK_BYTES and slices[0].phase != self.spans[-1].phase:
                    self._begin_span(_PHASE_SPANS[slices[0].phase])
                allocate_slices(pool, address, ranges[0], slices, call_site)
                return
            self.ran_plain_graphs |= not is_xla and region_type == "output" and requested_bytes > MIB
            if is_copy and (source_block := self._find_remote_gradient(pool, requested_bytes)):
                layer, phase, is_gradient = source_block[LAYER], Phase.BACKWARD, True
            builder.layer = layer or self._layer
            if is_gradient and region_type != "temp":
                ownership = encode_ownership(layer, Category.GRADIENTS)
            # The executor schedules scalar ops at arbitrary times, so they must not interrupt a phase.
            current_phase = self.spans[-1].phase
            if phase and phase != current_phase and (requested_bytes > MIN_CHUNK_BYTES or not current_phase):
                self._begin_span(_PHASE_SPANS[phase])
        span = builder.span
        if is_copy and graph and ownership in (INPUT_OWNERSHIP, NO_OWNER):
            builder.span = Phase.OTHER  # regardless of the phase that the executor has reached
        for start, size_bytes in ranges:
            builder.allocate(start, size_bytes, min(requested_bytes, size_bytes), 0, call_site)
            builder.blocks[start][OWNERSHIP] = ownership
        builder.span = span
        if not pool.is_exact:
            pool.set_chunk_blocks(address, [start for start, _ in ranges])

    def _find_remote_gradient(self, pool: BfcTracker, requested_bytes: int) -> list[int] | None:
        """Replicas sum their gradients on one GPU, and the event of such a copy does not identify its source."""
        for device in self.devices:
            if device.pool is not pool:
                for block in reversed(device.builder.blocks.values()):
                    is_same_size = block[REQUESTED] == requested_bytes
                    if is_same_size and block[OWNERSHIP] == encode_ownership(block[LAYER], Category.GRADIENTS):
                        return block
        return None

    def _get_xla_layouts(self, graph: LabeledGraph) -> dict[int, list[BufferSlice]]:
        if graph not in self._xla_layouts:
            self._xla_layouts[graph] = graph.get_xla_layouts(self._xla_modules)
        return self._xla_layouts[graph]

    def _add_oom_event(self, builder: TraceBuilder, error: markers.OomError, chunks: list[Chunk]) -> None:
        requested_bytes, layer_requests, copy = error.requested_bytes, [], error.copy
        largest_free_bytes = get_largest_free_bytes(chunks)
        if copy:
            requested_bytes = _choose_failed_operand(copy.operand_sizes, chunks, largest_free_bytes)
        is_inferred = error.is_size_inferred and not (copy and requested_bytes)
        if graph := self._graph_run.graph:
            (layer, phase, _), is_xla = graph.find_op(error.op or None)
            if is_xla and not copy and requested_bytes and (slices := self._find_xla_layout(graph, requested_bytes)):
                requested_bytes = sum(buffer_slice.size_bytes for buffer_slice in slices)
                layer_requests = _compute_layer_requests(slices)
                layer, phase = layer_requests[0].layer, Phase.OTHER
            builder.layer = layer or self._layer
            self._begin_span(_PHASE_SPANS[phase])
            if not requested_bytes and not copy:
                requested_bytes = graph.find_largest_input_bytes(error.op, self._last_bytes_by_op)
        # Whatever the operands suggest, the request was larger than every free block.
        is_lower_bound = is_inferred and (requested_bytes or 0) <= largest_free_bytes
        builder.add_oom_event(
            largest_free_bytes + MIN_CHUNK_BYTES if is_lower_bound else requested_bytes or 0,
            None,
            error.call_site,
            op=error.op,
            layer_requests=layer_requests,
            is_size_inferred=is_inferred,
            is_size_lower_bound=is_lower_bound,
            is_host_copy=bool(copy and copy.is_from_host),
            dataset_function=copy.dataset_function if copy else "",
        )

    def _find_xla_layout(self, graph: LabeledGraph, rounded_bytes: int) -> list[BufferSlice]:
        layouts = self._get_xla_layouts(graph)
        nearest_bytes = min(layouts, key=lambda size_bytes: abs(size_bytes - rounded_bytes), default=0)
        is_match = abs(nearest_bytes - rounded_bytes) <= _XLA_SIZE_TOLERANCE * rounded_bytes
        return layouts[nearest_bytes] if is_match else []


def _choose_failed_operand(sizes: tuple[int, ...], chunks: list[Chunk], largest_free_bytes: int) -> int | None:
    """Return the size of the first operand that fits no free block and has no copy in `chunks` yet."""
    too_large = [size_bytes for size_bytes in sizes if round_chunk_size(size_bytes) > largest_free_bytes]
    pending = Counter(too_large) - Counter(chunk.requested_bytes for chunk in chunks)
    return next(iter(pending or too_large[::-1]), None)


def _compute_layer_requests(slices: list[BufferSlice]) -> list[LayerRequest]:
    bytes_by_layer: Counter[int] = Counter()
    for buffer_slice in slices:
        bytes_by_layer[buffer_slice.layer] += buffer_slice.size_bytes
    min_bytes = min(bytes_by_layer.total() // 100, max(bytes_by_layer.values()))
    largest_layers = bytes_by_layer.most_common(_MAX_LAYER_REQUESTS)
    return [LayerRequest(layer, size_bytes) for layer, size_bytes in largest_layers if size_bytes >= min_bytes]
