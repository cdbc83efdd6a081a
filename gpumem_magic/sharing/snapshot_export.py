"""Exports a trace as a PyTorch memory snapshot, for pytorch.org/memory_viz and `torch.cuda._memory_viz`."""

import pickle
from collections import Counter, defaultdict, namedtuple
from collections.abc import Iterator
from functools import cache
from itertools import accumulate, pairwise
from operator import attrgetter
from typing import Any, BinaryIO

import numpy as np

from gpumem_magic.allocators.caching import SMALL_SEGMENT_BYTES
from gpumem_magic.analysis.memory_state import MemoryState
from gpumem_magic.garbage_collection import pause_gc
from gpumem_magic.importers.torch_snapshot.schema import (
    BLOCK_SIZE_KEY,
    CATEGORY_NAMES,
    LAYER_FILE,
    PHASE_FILE,
    Entry,
    Frames,
)
from gpumem_magic.importers.validation import MAX_DEVICE_COUNT
from gpumem_magic.trace.model import NO_LAYER, AddressRanges, Device, Phase, Trace

_PICKLE_PROTOCOL = 4  # the newest that PyTorch's viewer reads
_NO_CATEGORY = "unknown"
# The order of entries within one sample. Frees come first, so that no intermediate state is a false peak.
_FREE, _RELEASE_SEGMENT, _RESERVE_SEGMENT, _ALLOCATE, _OOM = range(5)

type _OrderedEntry = tuple[int, int, Entry]  # the row in `sampled_events`, the order within it, and the entry


def write_snapshot(trace: Trace, file: BinaryIO) -> None:
    gpu_indexes = [device.gpu_index for device in trace.devices if device.gpu_index is not None]
    if len(set(gpu_indexes)) < len(trace.devices) or not all(0 <= index < MAX_DEVICE_COUNT for index in gpu_indexes):
        gpu_indexes = list(range(len(trace.devices)))  # two frameworks on one GPU are two devices
    device_traces: list[list[Entry]] = [[] for _ in range(max(gpu_indexes, default=0) + 1)]
    segments: list[Entry] = []
    allocators = [device.allocator for device in trace.devices]
    settings = next((allocator.settings for allocator in allocators if allocator.kind == "caching"), "")
    with pause_gc():
        for gpu_index, device in zip(gpu_indexes, trace.devices, strict=True):
            exporter = _DeviceExporter(trace, device)
            device_traces[gpu_index] = exporter.build_history()
            segments += exporter.iter_final_segments(gpu_index)
        snapshot = {
            "made_by": "gpumem-magic export",  # so that a later export may replace the file
            "segments": segments,
            "device_traces": device_traces,
            "allocator_settings": {"PYTORCH_CUDA_ALLOC_CONF": settings},
            "external_annotations": [],
        }
        pickle.dump(snapshot, file, _PICKLE_PROTOCOL)


class _DeviceExporter:
    """The history starts with no memory allocated, so that preexisting blocks have entries with frames too."""

    def __init__(self, trace: Trace, device: Device) -> None:
        self._trace, self._device = trace, device
        self._get_frames = cache(self._build_frames)
        self._sample_count = len(device.sampled_events)
        self._blocks, self._segments = self._build_rows(device.allocations), self._build_rows(device.segments)

    def build_history(self) -> list[Entry]:
        times_us = self._device.sampled_events.time_us.tolist()
        ordered = [*self._iter_block_entries(), *self._iter_segment_entries(), *self._iter_oom_entries()]
        ordered.sort(key=lambda item: item[:2])
        for sample, _, entry in ordered:
            entry["time_us"] = times_us[sample] + 1  # 0 means that the time is unknown
        # PyTorch's viewer fails on a snapshot with categories unless _NO_CATEGORY is among them.
        last_entry = _create_entry("snapshot", 0, 0, 0) | {"time_us": times_us[-1] + 1, "category": _NO_CATEGORY}
        return [*(entry for _, _, entry in ordered), last_entry]

    def iter_final_segments(self, gpu_index: int) -> Iterator[Entry]:
        never, get_address = self._sample_count, attrgetter("address")
        pending = sorted((row for row in self._blocks if row.reuse_event == never), key=get_address, reverse=True)
        for segment in sorted((row for row in self._segments if row.free_event == never), key=get_address):
            blocks, position, end = [], segment.address, segment.address + segment.size_bytes
            while pending and pending[-1].address < end:
                row = pending.pop()
                if position <= row.address <= end - row.size_bytes:
                    active_block = _create_free_block(row.address, row.size_bytes) | {
                        "requested_size": row.requested_bytes,
                        "state": "active_allocated" if row.free_event == never else "active_pending_free",
                        "frames": self._get_frames(row.layer, row.stack, row.phase),
                    }
                    blocks += [_create_free_block(position, row.address - position), active_block]
                    position = row.address + row.size_bytes
            blocks = [block for block in (*blocks, _create_free_block(position, end - position)) if block["size"]]
            yield {
                "device": gpu_index,
                "address": segment.address,
                "total_size": segment.size_bytes,
                "allocated_size": sum(block["size"] for block in blocks if block["state"] == "active_allocated"),
                "active_size": sum(block["size"] for block in blocks if block["state"] != "inactive"),
                "requested_size": sum(block["requested_size"] for block in blocks),
                "stream": segment.stream,
                "segment_type": "small" if segment.size_bytes == SMALL_SEGMENT_BYTES else "large",
                "segment_pool_id": (0, int(self._device.allocator.has_private_pools)),
                "is_expandable": bool(segment.is_expandable),
                "frames": [],
                "blocks": blocks,
            }

    def _build_rows(self, ranges: AddressRanges) -> list[Any]:
        """Replace each event with the next row of `sampled_events`, because a downsampled trace is exact only there."""
        columns = ranges.get_columns()
        for name in columns.keys() & {"alloc_event", "free_event", "reuse_event"}:
            columns[name] = np.searchsorted(self._device.sampled_events.event, columns[name])
        row_type = namedtuple("row_type", columns)  # type: ignore[misc]
        rows = map(row_type._make, zip(*(column.tolist() for column in columns.values()), strict=True))
        return [row for row in rows if row.alloc_event < row.free_event]  # type: ignore[attr-defined]

    def _iter_block_entries(self) -> Iterator[_OrderedEntry]:
        for row in self._blocks:
            frames = self._get_frames(row.layer, row.stack, row.phase)
            entry = _create_entry("alloc", row.address, row.requested_bytes, row.stream, frames)
            category = CATEGORY_NAMES.get(row.category, _NO_CATEGORY)
            yield row.alloc_event, _ALLOCATE, entry | {"category": category, BLOCK_SIZE_KEY: row.size_bytes}
            for sample, action in ((row.free_event, "free_requested"), (row.reuse_event, "free_completed")):
                if sample < self._sample_count:
                    yield sample, _FREE, entry | {"action": action}

    def _iter_segment_entries(self) -> Iterator[_OrderedEntry]:
        # An expandable segment has a new row after each change, but only the pages that differ are mapped or unmapped.
        deltas: dict[tuple[int, int], Counter[int]] = defaultdict(Counter)
        for alloc_sample, free_sample, address, size_bytes, stream, is_expandable in self._segments:
            for sample, sign, order, action in (
                (alloc_sample, 1, _RESERVE_SEGMENT, "segment_alloc"),
                (free_sample, -1, _RELEASE_SEGMENT, "segment_free"),
            ):
                if sample < self._sample_count and is_expandable:
                    deltas[sample, stream].update({address: sign, address + size_bytes: -sign})
                elif sample < self._sample_count:
                    yield sample, order, _create_entry(action, address, size_bytes, stream)
        for (sample, stream), delta_by_address in deltas.items():
            addresses = sorted(address for address, delta in delta_by_address.items() if delta)
            signs = accumulate(map(delta_by_address.__getitem__, addresses))
            for (start, end), sign in zip(pairwise(addresses), signs, strict=False):
                if sign:
                    order, action = (
                        (_RESERVE_SEGMENT, "segment_map") if sign > 0 else (_RELEASE_SEGMENT, "segment_unmap")
                    )
                    yield sample, order, _create_entry(action, start, end - start, stream)

    def _iter_oom_entries(self) -> Iterator[_OrderedEntry]:
        device = self._device
        for oom in device.oom_events:
            state, free_bytes = MemoryState.from_event(device, oom.event), oom.free_bytes
            if free_bytes is None:  # PyTorch's tools require it; TensorFlow gives only its allocator's limit
                free_bytes = max(0, (device.allocator.cap_bytes or 0) - state.reserved_bytes)
            frames = self._get_frames(oom.layer, oom.stack, state.phase)
            entry = _create_entry("oom", 0, oom.requested_bytes, oom.stream, frames) | {"device_free": free_bytes}
            yield int(np.searchsorted(device.sampled_events.event, oom.event)), _OOM, entry

    def _build_frames(self, layer_index: int, stack: int, phase: int) -> Frames:
        """Return the layer, the user's source lines and the phase, innermost first."""
        layer, lines = self._trace.layers[layer_index], map(self._trace.lines.__getitem__, self._trace.stacks[stack])
        layer_frame = {"filename": LAYER_FILE, "line": 0, "name": f"{layer.name} ({layer.class_name})"}
        return [
            *([] if layer_index == NO_LAYER else [layer_frame]),
            *({"filename": line.file, "line": line.line_number, "name": line.text.strip()} for line in lines),
            {"filename": PHASE_FILE, "line": 0, "name": Phase(phase).name.lower()},
        ]


def _create_entry(action: str, address: int, size_bytes: int, stream: int, frames: Frames | None = None) -> Entry:
    return {"action": action, "addr": address, "size": size_bytes, "stream": stream, "frames": frames or []}


def _create_free_block(address: int, size_bytes: int) -> Entry:
    return {"address": address, "size": size_bytes, "requested_size": 0, "state": "inactive", "frames": []}
