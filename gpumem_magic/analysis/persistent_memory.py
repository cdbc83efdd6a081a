"""Memory that is still allocated at the end of a recording."""

import numpy as np

from gpumem_magic.analysis.framework_traits import get_traits
from gpumem_magic.analysis.memory_state import select_live
from gpumem_magic.sizes import MIB
from gpumem_magic.trace.model import NO_LAYER, Allocations, Category, Device

_MODEL_STATE_CATEGORIES = (Category.PARAMETERS, Category.OPTIMIZER, Category.GRADIENTS)
_MIN_FRACTION = 0.02


def select_final_allocations(device: Device) -> Allocations:
    return select_live(device.allocations, int(device.sampled_events.event[-1]))


def compute_idle_state_bytes(device: Device) -> int:
    """Return the size of the weights, gradients and optimizer state of layers that were idle in the last two steps."""
    allocations, final = device.allocations, select_final_allocations(device)
    start_event = max(1, device.steps.start_event[-2:][0]) if len(device.steps) else 1
    is_recent = (allocations.alloc_event >= start_event) & (allocations.category != Category.PARAMETERS)
    active_layers = allocations.layer[is_recent & (allocations.layer != NO_LAYER)]
    is_idle_state = np.isin(final.category, _MODEL_STATE_CATEGORIES) & ~np.isin(final.layer, active_layers)
    return int(final.size_bytes[is_idle_state].sum())


def has_unexplained_memory(device: Device) -> bool:
    """Whether more memory remains allocated than the active models account for."""
    final = select_final_allocations(device)
    other_bytes = final.size_bytes[~np.isin(final.category, (*_MODEL_STATE_CATEGORIES, Category.WORKSPACE))].sum()
    return bool(other_bytes + compute_idle_state_bytes(device) >= min(MIB, _MIN_FRACTION * final.size_bytes.sum()) > 0)


def find_garbage_candidates(device: Device) -> Allocations:
    """Return the final blocks that, if unreachable at the end, were already unreachable at the OOM or the peak.

    An OOM's traceback keeps alive what was in use at the failure. In any other run, only earlier code's blocks qualify.
    """
    final = select_final_allocations(device)
    if any(oom.is_fatal for oom in device.oom_events):
        return final
    return final.take((final.alloc_event <= device.sampled_events.event[0]) & (final.category == Category.OTHER))


def may_have_garbage(device: Device, traced_addresses: set[int]) -> bool:
    """Whether to search for unreachable tensors. A search that would free them is only allowed after a fatal OOM."""
    has_fatal_oom = any(oom.is_fatal for oom in device.oom_events)
    if device.source != "measured" or (
        get_traits(device.framework).referrer_search_frees_garbage and not has_fatal_oom
    ):
        return False
    candidates = find_garbage_candidates(device)
    untraced_bytes = candidates.size_bytes[~np.isin(candidates.address, list(traced_addresses))].sum()
    return bool(untraced_bytes >= max(MIB, _MIN_FRACTION * (device.counter_peak_allocated_bytes or 0)))
