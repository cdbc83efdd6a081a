"""Converts a PyTorch memory snapshot of any version to a trace."""

from dataclasses import replace
from itertools import repeat
from operator import index
from typing import Any, BinaryIO

import numpy as np

from gpumem_magic.allocators.settings import AllocatorSettings
from gpumem_magic.analysis.oom_causes import SEGMENT_SLACK_BYTES
from gpumem_magic.analysis.timeline import sum_live_bytes
from gpumem_magic.builder.devices import DeviceEvents, build_devices
from gpumem_magic.builder.trace_builder import EventTables, LabelledBlocks, RawOomEvent, SpanStats, TraceBuilder
from gpumem_magic.errors import FileError
from gpumem_magic.garbage_collection import pause_gc
from gpumem_magic.importers.torch_snapshot.columnar import DeviceHistory, decode_history
from gpumem_magic.importers.torch_snapshot.frames import UNKNOWN, StackTable
from gpumem_magic.importers.torch_snapshot.incremental import parse_allocator_settings
from gpumem_magic.importers.torch_snapshot.ownership import infer_ownership
from gpumem_magic.importers.torch_snapshot.phases import AnnotatedRange, PhaseHints, infer_spans, parse_annotations
from gpumem_magic.importers.torch_snapshot.safe_pickle import load_data_pickle
from gpumem_magic.importers.torch_snapshot.schema import BLOCK_SIZE_KEY, CATEGORY_NAMES, Entry, iter_values, read_column
from gpumem_magic.importers.validation import MAX_DEVICE_COUNT, check_range, convert_parse_errors, sanitize_line
from gpumem_magic.redaction.text import redact_text
from gpumem_magic.sizes import MIB, format_bytes
from gpumem_magic.trace.model import (
    NEVER_FREED,
    NO_LAYER,
    AllocatorInfo,
    Category,
    Device,
    DeviceInfo,
    Layer,
    Phase,
    SampledEvents,
    SourceLine,
    Trace,
)
from gpumem_magic.trace.table import Column
from gpumem_magic.trace.validation import validate_trace

_MIN_BYTES_PER_RECORD = 12
_MAX_TOTAL_BYTES = 1 << 50  # sums must stay exact as floats
_NO_HISTORY = (
    "The snapshot has no history, only the final state, so the true peak is unknown. "
    "Call torch.cuda.memory._record_memory_history() before the code runs."
)
_STARTS_MID_RUN = "The history starts mid-run, so earlier peaks and the owners of some older blocks are unknown."
_NO_FRAMES = "The snapshot has no stack frames, so its memory has no layers or lines."
_INFERRED = "A snapshot has no layer names: memory is grouped by function, and phases and categories are inferred."
_FROM_PROFILER = (
    "The snapshot was made from a profile: its reserved memory is only an address range, "
    "and the device after the last GPU is the CPU."
)
_GAPS = "The history does not lead to the final state, so the last event accounts for the difference."
_UNKNOWN_ACTIONS = "Entries with an unknown action were skipped; a newer gpumem-magic may read them."


def read_snapshot(file: BinaryIO) -> Trace:
    with convert_parse_errors("memory snapshot"), pause_gc():
        # No variable references the snapshot, so it is freed before garbage collection resumes.
        trace = _build_trace(_normalize_snapshot(*load_data_pickle(file)))
        validate_trace(trace)
    return trace


def _normalize_snapshot(value: Any, file_bytes: int) -> Entry:
    """Return a dict with "segments" and "device_traces". `value` can also be a list of segments."""
    if isinstance(value, list) and all(isinstance(segment, dict) and "blocks" in segment for segment in value):
        value = {"segments": value}
    if not isinstance(value, dict) or not isinstance(value.get("segments"), list):
        raise FileError(f"it is a pickled {type(value).__name__} without segments, not a memory snapshot")
    device_traces = value["device_traces"] = value.get("device_traces") or []
    if len(device_traces) > MAX_DEVICE_COUNT:
        raise FileError(f"it has {len(device_traces):,} devices, over the limit of {MAX_DEVICE_COUNT}")
    record_count = sum(map(len, [*device_traces, value["segments"], *iter_values(value["segments"], "blocks", ())]))
    if record_count * _MIN_BYTES_PER_RECORD > file_bytes:
        raise FileError(f"its shared references expand {format_bytes(file_bytes)} to {record_count:,} records")
    return value


def _build_trace(snapshot: Entry) -> Trace:
    device_traces, segments = snapshot["device_traces"], snapshot["segments"]
    settings, stacks = parse_allocator_settings(snapshot), StackTable()
    annotations = parse_annotations(snapshot.get("external_annotations") or [])
    segment_gpus = check_range("devices", read_column(segments, "device"), MAX_DEVICE_COUNT - 1)
    traced_gpus = (gpu_index for gpu_index, entries in enumerate(device_traces) if entries)
    histories = {
        gpu_index: decode_history(
            device_traces[gpu_index] if gpu_index < len(device_traces) else [],
            [segments[row] for row in np.flatnonzero(segment_gpus == gpu_index).tolist()],
            settings,
        )
        for gpu_index in sorted({*segment_gpus.tolist(), *traced_gpus})
    }
    if not histories:
        raise FileError("it is a memory snapshot of a process that had no memory on any GPU")
    allocator = AllocatorInfo(kind="caching", settings=_format_settings(snapshot, settings))
    devices = [_build_device(*item, stacks, annotations, allocator) for item in histories.items()]
    devices = [replace(device, is_rocm=stacks.is_from_rocm) for device in devices]
    mask_identities = stacks.mask_identities
    return Trace(
        devices,
        [Layer(mask_identities(layer.name), mask_identities(layer.class_name)) for layer in stacks.layers.layers],
        [
            SourceLine(mask_identities(line.file), line.line_number, mask_identities(line.text))
            for line in stacks.sources.lines
        ],
        stacks.sources.stacks,
        error="OutOfMemoryError" if any(map(_has_fatal_oom, histories.values())) else "",
        environment={"system": "Windows"} if stacks.is_from_windows else {},
        warnings=_collect_warnings(devices, list(histories.values()), stacks),
    )


def _format_settings(snapshot: Entry, settings: AllocatorSettings) -> str:
    """The snapshot has only the last settings string that was applied, so its numeric settings complete it."""
    stored = snapshot.get("allocator_settings", {})
    text = stored.get("PYTORCH_CUDA_ALLOC_CONF") or stored.get("PYTORCH_ALLOC_CONF") or ""
    options = [redact_text(sanitize_line(text.strip()[:1000]))]
    if stored.get("expandable_segments") and "expandable_segments" not in text:
        options.append("expandable_segments:True")
    if settings.max_split_bytes < AllocatorSettings.max_split_bytes and "max_split_size_mb" not in text:
        options.append(f"max_split_size_mb:{index(settings.max_split_bytes) // MIB}")
    return ",".join(filter(None, options))


def _build_device(
    gpu_index: int,
    history: DeviceHistory,
    stacks: StackTable,
    annotations: list[AnnotatedRange],
    allocator: AllocatorInfo,
) -> Device:
    blocks, event_count, has_fatal_oom = history.blocks, len(history.time_us), _has_fatal_oom(history)
    oom_event = np.array([event for event, _ in history.oom_entries], dtype=np.int64)
    alloc_stack = stacks.apply_labels(stacks.intern_stacks(history.source_entries), history.source_entries)
    free_stack = stacks.intern_stacks(history.free_entries)
    oom_stack = stacks.intern_stacks([entry for _, entry in history.oom_entries])
    call_site, layer, phase, category, called_layer, is_recomputation = np.array(stacks.stack_infos, dtype=np.int64).T

    event_stack = np.zeros(event_count, dtype=np.int64)
    is_traced = blocks.alloc_event[history.freed_rows] > 0
    # With context="alloc", a free has the frames of its allocation, which do not give the phase of the free.
    if (call_site[free_stack] != call_site[alloc_stack[history.freed_rows]])[is_traced].any():
        event_stack[blocks.free_event[history.freed_rows]] = free_stack
    event_stack[blocks.alloc_event], event_stack[oom_event] = alloc_stack, oom_stack
    event_stack *= history.has_frames
    event_stack[0] = 0
    if has_fatal_oom:  # later events are from stack unwinding
        event_stack[oom_event[-1] + 1 :] = 0
    hints = PhaseHints(phase[event_stack], called_layer[event_stack], is_recomputation[event_stack])
    if not stacks.has_native_frames and event_stack.any():  # the autograd thread has no Python frames
        frameless = np.append(blocks.alloc_event[phase[alloc_stack] == UNKNOWN], oom_event[phase[oom_stack] == UNKNOWN])
        hints.phase[frameless[frameless > (event_stack > 0).argmax()]] = Phase.BACKWARD
    spans, event_span = infer_spans(hints, history.time_us, annotations, is_interrupted=has_fatal_oom)

    is_freed, free_event = blocks.free_event < NEVER_FREED, blocks.free_event.clip(max=event_count - 1)
    labelled = LabelledBlocks(
        **blocks.get_columns(),
        call_site=call_site[alloc_stack],
        span=np.where(blocks.alloc_event > 0, event_span[blocks.alloc_event], phase[alloc_stack].clip(Phase.OTHER)),
        layer=layer[alloc_stack],
        free_span=np.where(is_freed, event_span[free_event], NEVER_FREED),
        free_layer=np.where(is_freed, layer[event_stack[free_event]], NO_LAYER),
        ownership=category[alloc_stack],
    )
    known_category = _read_categories(history.source_entries, category[alloc_stack])
    labelled = replace(labelled, ownership=infer_ownership(labelled, known_category, spans))
    oom_events = [
        RawOomEvent(
            event,
            index(entry["size"]),
            None if entry.get("device_free") is None else min(max(0, index(entry["device_free"])), NEVER_FREED),
            int(call_site[stack_id]),
            int(event_span[event]),
            int(layer[stack_id]),
            {"stream": int(read_column([entry], "stream")[0])},
        )
        for (event, entry), stack_id in zip(history.oom_entries, oom_stack.tolist(), strict=True)
    ]
    events = np.arange(event_count)
    allocated_bytes, reserved_bytes = (
        check_range("sizes", sum_live_bytes(ranges, events), _MAX_TOTAL_BYTES) for ranges in (blocks, history.segments)
    )
    span_stats = SpanStats.from_events(events, event_span, allocated_bytes, reserved_bytes)
    tables = EventTables(SampledEvents(events, history.time_us), labelled, history.segments, span_stats)
    info = DeviceInfo(
        framework="pytorch",
        source="imported",
        gpu_index=gpu_index,
        allocator=replace(allocator, has_private_pools=history.has_private_pools),
        total_bytes=_infer_min_gpu_bytes(oom_events[-1], reserved_bytes) if oom_events else None,
    )
    device_events = DeviceEvents(f"cuda:{gpu_index}", TraceBuilder.from_tables(tables, oom_events), info)
    return build_devices(
        [device_events], spans, stacks.sources, is_truncated=has_fatal_oom, has_fatal_oom=has_fatal_oom
    )[0]


def _has_fatal_oom(history: DeviceHistory) -> bool:
    """An OOM event is fatal if no allocation follows it."""
    alloc_event = history.blocks.alloc_event
    last_alloc_event = int(alloc_event[alloc_event < len(history.time_us) - history.has_gaps].max(initial=0))
    return bool(history.oom_entries) and history.oom_entries[-1][0] > last_alloc_event


def _infer_min_gpu_bytes(oom: RawOomEvent, reserved_bytes: Column) -> int | None:
    """Return a lower bound for the GPU's size, if the cause of `oom` is the same on any GPU of at least that size.

    A request above the bound may still fit the GPU, and one that fits the free memory may have hit a memory fraction.
    """
    if oom.free_bytes is None:
        return None
    min_bytes = int(reserved_bytes[oom.event]) + oom.free_bytes
    exceeds_free_memory = oom.free_bytes < oom.requested_bytes + SEGMENT_SLACK_BYTES
    return min_bytes if exceeds_free_memory and oom.requested_bytes <= min_bytes else None


def _read_categories(entries: list[Entry], defaults: Column) -> Column:
    if not entries or "category" not in entries[-1]:
        return defaults
    category_by_name = {name: category for category, name in CATEGORY_NAMES.items()}
    names = iter_values(entries, "category")
    categories = np.fromiter(map(category_by_name.get, names, repeat(UNKNOWN)), np.int64, len(entries))
    return np.where(categories == UNKNOWN, defaults, categories)


def _collect_warnings(devices: list[Device], histories: list[DeviceHistory], stacks: StackTable) -> list[str]:
    has_history = any(len(device.sampled_events) > 2 for device in devices)  # PyTorch keeps one entry by default
    preexisting = (device.allocations.take(device.allocations.alloc_event == 0) for device in devices)
    last_entries = (entry for history in histories for entry in history.source_entries[-1:])
    conditions = {
        _NO_HISTORY: not has_history,
        _STARTS_MID_RUN: has_history and any((blocks.category != Category.WORKSPACE).any() for blocks in preexisting),
        _NO_FRAMES: len(stacks.stack_infos) == 1,
        _INFERRED: len(stacks.stack_infos) > 1 and not stacks.has_exported_layers,
        _FROM_PROFILER: any("category" in entry and BLOCK_SIZE_KEY not in entry for entry in last_entries),
        _GAPS: any(history.has_gaps for history in histories),
        _UNKNOWN_ACTIONS: any(history.has_unknown_actions for history in histories),
    }
    return [warning for warning, applies in conditions.items() if applies] + [
        f"A snapshot does not give the GPU's size. The {format_bytes(device.total_bytes)} shown for {device.name} was "
        "reserved or free at the OOM; the CUDA context and other processes used an unknown amount more."
        for device in devices
        if device.total_bytes
    ]
