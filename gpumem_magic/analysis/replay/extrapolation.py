"""Extend a short recording by more steps: on a nearly full GPU, fragmentation can take several to cause an OOM."""

from dataclasses import replace

import numpy as np

from gpumem_magic.analysis.replay.request_sequence import Requests, RequestSequence, get_fatal_oom
from gpumem_magic.trace.model import NEVER_FREED, Device

STEADY_STATE_STEP_COUNT = 12


def extend_to_steady_state(sequence: RequestSequence, device: Device) -> RequestSequence | None:
    """Repeat the last step of a short run. Return None if that step retains more than it frees from earlier steps."""
    steps = device.steps
    if (
        not 1 < len(steps) < STEADY_STATE_STEP_COUNT
        or get_fatal_oom(device)
        or sequence.end_event < steps.end_event[-1]
    ):
        return None
    start, end = int(steps.start_event[-1]), int(steps.end_event[-1])
    period, repeat_count = end - start, STEADY_STATE_STEP_COUNT - len(steps)
    requests = sequence.requests.take(sequence.requests.alloc_event < end)
    is_reused = requests.reuse_event < end
    free_event, reuse_event = (
        np.where(is_reused, column, NEVER_FREED) for column in (requests.free_event, requests.reuse_event)
    )
    # A block that outlives the last step is freed one period after an earlier step's block of the same size.
    predecessors_by_size: dict[int, list[int]] = {}
    for row in np.flatnonzero((requests.alloc_event < start) & (requests.reuse_event >= start) & is_reused).tolist():
        predecessors_by_size.setdefault(int(requests.requested_bytes[row]), []).append(row)
    for row in np.flatnonzero((requests.alloc_event >= start) & ~is_reused)[::-1]:
        if not (predecessors := predecessors_by_size.get(int(requests.requested_bytes[row]))):
            return None
        free_event[row] = reuse_event[row] = requests.reuse_event[predecessors.pop()] + period
    requests = replace(requests, free_event=free_event, reuse_event=reuse_event)
    last_step, offsets = requests.take(requests.alloc_event >= start), period * np.arange(1, repeat_count + 1)
    repeats = [
        replace(
            last_step,
            alloc_event=last_step.alloc_event + offset,
            free_event=last_step.free_event + offset,
            reuse_event=last_step.reuse_event + offset,
        )
        for offset in offsets
    ]
    cache_events = sequence.empty_cache_events[sequence.empty_cache_events < end]
    return replace(
        sequence,
        requests=Requests.concatenate([requests, *repeats]),
        empty_cache_events=np.append(cache_events, np.add.outer(offsets, cache_events[cache_events >= start])),
        step_starts=np.append(sequence.step_starts, start + offsets),
        end_event=end + repeat_count * period,
    )
