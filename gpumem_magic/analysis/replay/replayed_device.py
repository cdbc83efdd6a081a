"""Convert a replay to a `Device`, so that every chart can draw it."""

from dataclasses import replace

import numpy as np

from gpumem_magic.analysis.replay.engine import ReplayResult
from gpumem_magic.analysis.replay.fit import Fit
from gpumem_magic.analysis.replay.replayer import Replayer
from gpumem_magic.analysis.replay.request_sequence import get_chunk_indices, get_request_mask
from gpumem_magic.analysis.timeline import sum_live_bytes
from gpumem_magic.builder.trace_builder import TraceBuilder
from gpumem_magic.trace.model import NEVER_FREED, Allocations, Device, NonAllocatorSample, OomEvent, SampledEvents


def build_replayed_device(replayer: Replayer, fit: Fit, builder: TraceBuilder) -> Device:
    """The result keeps the recorded event numbers, so a new segment has the same event as its first block."""
    device, model, gpu, settings = replayer.device, replayer.model, fit.gpu, fit.settings
    oom, sampled = get_oom_event(fit.replay), device.sampled_events
    last_event = oom.event if oom else fit.replay.sequence.end_event - 1
    last_row = int(np.searchsorted(sampled.event, last_event))
    segments, steps = builder.build_segments(), device.steps.take(device.steps.start_event <= last_event)
    context_bytes = min(model.cuda_context_bytes, gpu.size_bytes)
    return replace(
        device,
        sampled_events=SampledEvents(np.append(sampled.event[:last_row], last_event), sampled.time_us[: last_row + 1]),
        allocations=_build_allocations(device, fit.replay, last_event),
        segments=segments,
        phases=device.phases.take(device.phases.start_event <= last_event),
        steps=replace(
            steps,
            end_event=steps.end_event.clip(max=last_event + 1),
            peak_event=steps.peak_event.clip(max=last_event),
            peak_reserved_bytes=sum_live_bytes(segments, steps.peak_event),
        ),
        oom_events=[oom] if oom else [],
        marks=[mark for mark in device.marks if mark.event <= last_event],
        gpu_name=gpu.name,
        total_bytes=gpu.size_bytes,
        limit_bytes=None,
        allocator=replace(
            device.allocator,
            cap_bytes=model.get_cap_bytes(gpu, settings),
            preallocates=model.is_preallocating(settings),
            settings=device.allocator.settings if settings is None else settings,
        ),
        non_allocator_samples=[NonAllocatorSample(last_event, context_bytes, 0, context_bytes)],
        counter_peak_allocated_bytes=None,
        counter_peak_reserved_bytes=None,
    )


def get_oom_event(result: ReplayResult) -> OomEvent | None:
    if (row := result.failed_row) is None:
        return None
    requests = result.sequence.requests
    event, layer, stack = (int(column[row]) for column in (requests.alloc_event, requests.layer, requests.stack))
    return OomEvent(event, result.failed_request_bytes, None, layer, stack, is_fatal=True)


def _build_allocations(device: Device, result: ReplayResult, last_event: int) -> Allocations:
    requests, initial_count = result.sequence.requests, result.sequence.initial_block_count
    initial_columns = requests.take(slice(initial_count)).get_columns()
    del initial_columns["is_workspace"]
    new_blocks = device.allocations.take(get_request_mask(device))
    chunk_indices = get_chunk_indices(new_blocks) if device.allocator.has_own_cap else np.arange(len(new_blocks))
    request_rows = np.append(np.arange(initial_count), initial_count + chunk_indices)
    blocks = Allocations.concatenate([Allocations(**initial_columns), new_blocks])
    ranges = np.array([block[:2] if block else (0, 0) for block in result.blocks]).reshape(-1, 2)
    address, size_bytes = ranges[request_rows].T
    reuse_event = requests.reuse_event.copy()
    reuse_event[list(result.early_reuse_events)] = list(result.early_reuse_events.values())
    # The blocks of a chunk are contiguous, and the last one includes the chunk's padding.
    starts = np.cumsum(blocks.requested_bytes) - blocks.requested_bytes
    offsets = starts - starts[np.searchsorted(request_rows, request_rows)]
    return replace(
        blocks,
        address=address + offsets,
        size_bytes=np.where(np.diff(request_rows, append=-1) != 0, size_bytes - offsets, blocks.requested_bytes),
        free_event=np.where(blocks.free_event > last_event, NEVER_FREED, blocks.free_event),
        reuse_event=np.where(reuse_event[request_rows] > last_event, NEVER_FREED, reuse_event[request_rows]),
    ).take(size_bytes > 0)
