"""Converts a TensorFlow profile, an `.xplane.pb` file, to a trace."""

import re
from collections import defaultdict
from dataclasses import replace
from typing import Any

import numpy as np
from google.protobuf.message import DecodeError

from gpumem_magic.allocators.bfc import MIN_CHUNK_BYTES
from gpumem_magic.builder.devices import DeviceEvents, build_devices
from gpumem_magic.builder.sources import SourceTable
from gpumem_magic.builder.spans import INPUT_OWNERSHIP, Span
from gpumem_magic.builder.trace_builder import NO_OWNER, OWNERSHIP, LabelledBlocks
from gpumem_magic.errors import FileError
from gpumem_magic.garbage_collection import pause_gc
from gpumem_magic.importers.validation import (
    MAX_BLOCK_BYTES,
    MAX_DEVICE_COUNT,
    check_file_size,
    check_range,
    convert_parse_errors,
)
from gpumem_magic.importers.xplane.bfc_tracker import AddressRange, BfcTracker
from gpumem_magic.importers.xplane.op_labeler import OpLabeler
from gpumem_magic.importers.xplane.slice_allocation import allocate_slices
from gpumem_magic.importers.xplane.xspace import ALLOCATION, Event, parse_xspace
from gpumem_magic.sizes import GIB
from gpumem_magic.trace.model import NO_LAYER, NO_STACK, AllocatorInfo, Device, DeviceInfo, Phase, Trace
from gpumem_magic.trace.validation import validate_trace

MAX_PROFILE_BYTES = 2 * GIB  # protobuf's limit

# The tag and length of a plane, its optional id, and its name.
_FIRST_PLANE = re.compile(
    rb"(?s)\n[\x80-\xff]{0,4}[\x01-\x7f](\x08[\x80-\xff]{0,9}[\x00-\x7f])?\x12.(/host:|/device:|Task Environment|Host )"
)
_OBSERVED_CALL_SITE = 1  # for blocks that have an event; the tracker's unobserved blocks have call site 0
_GPU_ALLOCATOR = re.compile(r"GPU_(\d{1,3})_bfc")
_NOT_A_PROFILE = "it is not a TensorFlow profile"
_WARNINGS = [
    "A profile has only the total that was allocated before it began, so the weights have no layer or category.",
    "A profile has no memory map, so addresses, reserved memory and fragmentation are modelled.",
    "Layers, phases and steps are inferred from op names. Gradients count as temporaries, and lines are unknown.",
]
_OPAQUE_PROGRAMS = "The profile lacks the buffer assignments of XLA programs, so their memory has no layers."


def is_profile(head: bytes) -> bool:
    return bool(_FIRST_PLANE.match(head))


def read_profile(content: bytes) -> Trace:
    check_file_size(len(content), MAX_PROFILE_BYTES)
    with convert_parse_errors("TensorFlow profile"), pause_gc():
        try:
            trace = _build_trace(content)
        except DecodeError as error:
            reason = "it is a truncated or damaged TensorFlow profile" if is_profile(content) else _NOT_A_PROFILE
            raise FileError(reason) from error
        validate_trace(trace)
    return trace


def _build_trace(content: bytes) -> Trace:
    space = parse_xspace(content)
    events_by_allocator: dict[str, list[Event]] = defaultdict(list)
    for event in space.events:
        events_by_allocator[event[2]].append(event)
    events_by_gpu = {
        int(match[1]): events
        for name, events in events_by_allocator.items()
        if (match := _GPU_ALLOCATOR.fullmatch(str(name)))
    }
    if not events_by_gpu and not is_profile(content):
        raise FileError(_NOT_A_PROFILE)
    if not events_by_gpu:
        raise FileError(
            "it is a TensorFlow profile with no GPU memory events; profile steps that run on a GPU, "
            "with tf.profiler.experimental.start(logdir) and a host_tracer_level of 2 or more"
        )
    check_range("devices", np.array(list(events_by_gpu)), MAX_DEVICE_COUNT - 1)
    ops = dict.fromkeys(event[9] for events in events_by_gpu.values() for event in events if event[1] == ALLOCATION)
    labeler, sources = OpLabeler((op for op in ops if op is not None), space.xla_modules), SourceTable(None)
    sources.stack_by_call_site.append(NO_STACK)
    devices = [
        _build_device(gpu_index, events_by_gpu[gpu_index], space.gpu_stats.get(gpu_index, {}), labeler, sources)
        for gpu_index in sorted(events_by_gpu)
    ]
    warnings = [*_WARNINGS, _OPAQUE_PROGRAMS] if labeler.has_opaque_programs else list(_WARNINGS)
    return Trace(devices, labeler.layers.layers, sources.lines, sources.stacks, warnings=warnings)


def _build_device(
    gpu_index: int, events: list[Event], gpu_stats: dict[str, Any], labeler: OpLabeler, sources: SourceTable
) -> Device:
    sizes = np.array([event[4:8] for event in events])
    if sizes.dtype.kind != "i":
        raise FileError("its memory events have no sizes, as in profiles from before TensorFlow 2.3")
    size_bytes, requested_bytes, in_use_bytes, available_bytes = check_range("sizes", sizes, MAX_BLOCK_BYTES).T
    check_range("sizes", size_bytes - requested_bytes, MAX_BLOCK_BYTES)
    limit_bytes = int((in_use_bytes + available_bytes).max())
    decoder = _EventDecoder(labeler, limit_bytes)
    decoder.decode_events(events)
    total_bytes, major = gpu_stats.get("memory_size"), gpu_stats.get("compute_cap_major")
    is_total_valid = isinstance(total_bytes, int) and limit_bytes <= total_bytes <= MAX_BLOCK_BYTES
    info = DeviceInfo(
        framework="tensorflow",
        source="imported",
        gpu_index=gpu_index,
        capability_major=major if isinstance(major, int) and 0 < major < 100 else Device.capability_major,
        total_bytes=total_bytes if is_total_valid else None,
        is_rocm=gpu_stats.get("device_vendor") == "AMD",
        allocator=AllocatorInfo(kind="bfc", cap_bytes=limit_bytes, has_own_cap=True),
        has_rewritable_graphs=decoder.has_uncompiled_graphs,
    )
    builder = decoder.tracker.builder
    device_events = DeviceEvents(f"GPU:{gpu_index}", builder, info, resolve_ownership=_clear_unobserved_labels)
    return build_devices([device_events], decoder.spans, sources, is_truncated=False, has_fatal_oom=False)[0]


def _clear_unobserved_labels(blocks: LabelledBlocks) -> LabelledBlocks:
    """Blocks that only reconcile the allocator's total belong to no op, whichever op was running at the time."""
    is_observed = (blocks.call_site == _OBSERVED_CALL_SITE) & (blocks.alloc_event > 0)
    return replace(
        blocks,
        layer=np.where(is_observed, blocks.layer, NO_LAYER),
        span=np.where(is_observed, blocks.span, Phase.OTHER),
        free_span=np.where(is_observed, blocks.free_span, len(Phase)),
    )


class _EventDecoder:
    """Decodes one allocator's events. A step starts whenever the first op of the first step runs again."""

    def __init__(self, labeler: OpLabeler, limit_bytes: int) -> None:
        self.tracker = BfcTracker(lambda _address: None, limit_bytes)
        self.spans = [*map(Span, Phase), Span(Phase.OTHER)]
        self.has_uncompiled_graphs = False
        self._labeler = labeler
        self._first_op: str | None = None
        self._last_op: str | None = None
        self._has_run_backward = self._has_started = False

    def decode_events(self, events: list[Event]) -> None:
        tracker, builder = self.tracker, self.tracker.builder
        self._restore_initial_state(events)
        builder.span = len(self.spans) - 1
        for time_us, kind, _, address, size_bytes, requested_bytes, in_use_bytes, _, _, op, region_type in events:
            if kind == ALLOCATION:
                ranges = tracker.place_chunk(address, size_bytes, requested_bytes, in_use_bytes, 0)
                self._allocate_chunk(address, ranges, requested_bytes, op, region_type)
            else:
                tracker.free_chunk(address, requested_bytes, in_use_bytes)
            builder.commit_event(time_us)
        self.spans.append(Span(Phase.OTHER, after_backward=self._has_run_backward))

    def _restore_initial_state(self, events: list[Event]) -> None:
        """A chunk whose first event is a free was allocated before the profile. Others have only a total."""
        tracker, builder = self.tracker, self.tracker.builder
        time_us, kind, _, _, size_bytes, _, in_use_bytes, *_ = events[0]
        initial_bytes = in_use_bytes + (-size_bytes if kind == ALLOCATION else size_bytes)
        first_events = {event[3]: event for event in reversed(events)}
        preexisting_sizes = {address: event[4] for address, event in first_events.items() if event[1] != ALLOCATION}
        tracker.reconcile_total(initial_bytes - sum(preexisting_sizes.values()))
        for address, size_bytes in preexisting_sizes.items():
            if (in_use_bytes := builder.allocated_bytes + size_bytes) <= initial_bytes:
                ranges = tracker.place_chunk(address, size_bytes, size_bytes, in_use_bytes, 0)
                self._add_blocks(address, ranges, size_bytes, NO_OWNER)
        tracker.reconcile_total(initial_bytes)
        builder.commit_event(time_us)

    def _allocate_chunk(
        self, address: int, ranges: list[AddressRange], requested_bytes: int, op: str | None, region_type: str | None
    ) -> None:
        builder, is_scalar = self.tracker.builder, requested_bytes <= MIN_CHUNK_BYTES
        if not region_type and len(ranges) == 1 and (slices := self._labeler.find_slices(op, requested_bytes)):
            if len(slices) > 1 and not is_scalar:
                self._last_op = None  # each run of a program allocates one such chunk
                largest = max(slices, key=lambda buffer_slice: buffer_slice.size_bytes)
                self._enter_phase(Phase.FORWARD, op or "", largest.layer)
                self._enter_phase(slices[0].phase, op or "", NO_LAYER)
                self._has_run_backward |= any(buffer_slice.phase == Phase.BACKWARD for buffer_slice in slices)
            allocate_slices(self.tracker, address, ranges[0], slices, _OBSERVED_CALL_SITE)
            return
        is_input = region_type == "dynamic"  # a copy from another device
        layer, phase, _ = self._labeler.get_label(None if is_input else op)
        # The executor schedules scalar ops and inserted transposes at any time, so they do not indicate the phase.
        if op and phase and not is_scalar and region_type != "temp" and "-LayoutOptimizer" not in op[-40:]:
            self.has_uncompiled_graphs = True
            self._enter_phase(phase, op, layer)
        span = builder.span
        builder.layer, builder.span = layer, Phase.OTHER if is_input else span
        self._add_blocks(address, ranges, requested_bytes, INPUT_OWNERSHIP if is_input else NO_OWNER)
        builder.span = span

    def _add_blocks(self, address: int, ranges: list[AddressRange], requested_bytes: int, ownership: int) -> None:
        builder = self.tracker.builder
        for start, size_bytes in ranges:
            builder.allocate(start, size_bytes, min(requested_bytes, size_bytes), 0, _OBSERVED_CALL_SITE)
            builder.blocks[start][OWNERSHIP] = ownership
        self.tracker.set_chunk_blocks(address, [start for start, _ in ranges])

    def _enter_phase(self, phase: Phase, op: str, layer: int) -> None:
        if phase == Phase.FORWARD and self._first_op is None and layer:
            self._first_op = op
        # Ops run concurrently, so another op's allocation can come between two of the first op's.
        can_start_step = self._has_run_backward or not self._labeler.has_backward or not self._has_started
        if phase == Phase.FORWARD and op == self._first_op != self._last_op and can_start_step:
            root_layer = self._labeler.get_root_layer(layer)
            self.spans.append(Span(phase, called_layer=root_layer, after_backward=self._has_run_backward))
            self._has_run_backward, self._has_started = False, True
        elif phase != self.spans[-1].phase:
            self.spans.append(Span(phase))
        # A gradient without data dependencies, such as that of a mean, can run before the forward pass.
        self._has_run_backward |= phase == Phase.BACKWARD and self._has_started
        self._last_op, self.tracker.builder.span = op, len(self.spans) - 1
