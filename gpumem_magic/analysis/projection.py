"""The requirement of a failed step that cannot be simulated, extrapolated from its repeated blocks."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from gpumem_magic.analysis.device_profile import DeviceProfile
from gpumem_magic.analysis.timeline import sum_live_bytes
from gpumem_magic.sizes import format_bytes
from gpumem_magic.trace.model import Allocations, Category, Layer, Phase, Projection

_MARGIN_BLOCK_COUNT = 2  # the backward pass of a block allocates temporaries of up to this many times its activations
_MAX_SPREAD_FRACTION = 0.25  # between two blocks' activations; beyond it, the blocks are not alike
_PASS_CATEGORIES = (Category.ACTIVATIONS, Category.TEMPORARIES)


class _RepeatedBlocks(NamedTuple):
    """Consecutive numbered siblings of one class."""

    parent: str
    names: list[str]
    failed_index: int


def extrapolate_projection(profile: DeviceProfile, obstacle: str) -> Projection:
    """Return a projection whose peak is None, unless the fatal OOM follows at least one of several equal blocks."""
    unknown = Projection(device=profile.device.name, obstacle=obstacle)
    oom, state, layers = profile.fatal_oom, profile.focus, profile.trace.layers
    if not oom or state.phase != Phase.FORWARD or not (blocks := _find_repeated_blocks(layers, oom.layer)):
        return unknown
    live, index = state.allocations, blocks.failed_index
    weights = live.take(live.category == Category.PARAMETERS)
    if len({_sum_bytes(_select_block(weights, layers, name)) for name in blocks.names[index - 1 :]}) > 1:
        return unknown
    start_event = profile.device.phases.start_event[profile.device.phases.start_event <= state.event][-1]
    activations = live.take(np.isin(live.category, _PASS_CATEGORIES) & (live.alloc_event >= start_event))
    *completed, failed = (
        _select_block(activations, layers, name) for name in blocks.names[max(0, index - 2) : index + 1]
    )
    block_bytes = min(map(_sum_bytes, completed))
    spread_bytes = max(map(_sum_bytes, completed)) - block_bytes
    # Without an autograd graph, only the output of the last completed block is live, and it does not accumulate.
    if min(map(len, completed)) < 2 or spread_bytes > _MAX_SPREAD_FRACTION * block_bytes:
        return unknown

    remaining_count = len(blocks.names) - index - 1
    failed_block_bytes = max(block_bytes - _sum_bytes(failed), oom.requested_bytes)
    forward_bytes = state.allocated_bytes + failed_block_bytes + remaining_count * block_bytes
    backward_bytes, state_assumption = _estimate_backward_end(profile, _sum_bytes(activations))
    margin_bytes = _MARGIN_BLOCK_COUNT * block_bytes + remaining_count * spread_bytes
    return replace(
        unknown,
        peak_allocated_bytes=max(forward_bytes, backward_bytes, profile.peak_allocated_bytes),
        margin_bytes=margin_bytes,
        weight_bytes=_sum_bytes(weights) or None,
        assumptions=[
            f"The OOM is in block {index + 1} of the {len(blocks.names)} in {blocks.parent}. Each is assumed to keep "
            f"{format_bytes(block_bytes)} of activations, as the completed blocks did.",
            "Later layers and the loss did not run, so neither the peak nor the margin includes them.",
            state_assumption,
        ],
    )


def _find_repeated_blocks(layers: list[Layer], failed_layer: int) -> _RepeatedBlocks | None:
    """Return the outermost sequence of blocks in which a completed block precedes `failed_layer`."""
    class_names = {layer.name: layer.class_name for layer in layers}
    components = layers[failed_layer].name.split(".")
    for depth, component in enumerate(components):
        if not (depth and component.isascii() and component.isdecimal()):
            continue
        parent, number = ".".join(components[:depth]), int(component)
        class_name = class_names.get(f"{parent}.{number}")
        first = last = number
        while class_name is not None and class_names.get(f"{parent}.{first - 1}") == class_name:
            first -= 1
        while class_name is not None and class_names.get(f"{parent}.{last + 1}") == class_name:
            last += 1
        if first < number:
            return _RepeatedBlocks(parent, [f"{parent}.{each}" for each in range(first, last + 1)], number - first)
    return None


def _estimate_backward_end(profile: DeviceProfile, activation_bytes: int) -> tuple[int, str]:
    """Return the allocated bytes at the end of the backward pass, or 0 if unknown, and the assumption behind them."""
    allocations, sizes = profile.device.allocations, profile.focus.sum_by_category()
    gradients = allocations.take(allocations.category == Category.GRADIENTS)
    gradient_bytes = int(sum_live_bytes(gradients, profile.timeline.event).max())
    if not gradient_bytes:
        missing = "Gradients are" if sizes[Category.OPTIMIZER] else "Gradients and optimizer state are"
        return 0, f"{missing} not included, because the recording has no backward pass."
    size_bytes = profile.focus.allocated_bytes - activation_bytes - sizes[Category.GRADIENTS] + gradient_bytes
    assumption = f"Gradients take {format_bytes(gradient_bytes)}, as earlier in the recording."
    if not sizes[Category.OPTIMIZER]:
        assumption += " No optimizer state was allocated, and none is included."
    return size_bytes, assumption


def _select_block(allocations: Allocations, layers: list[Layer], name: str) -> Allocations:
    members = [index for index, layer in enumerate(layers) if f"{layer.name}.".startswith(f"{name}.")]
    return allocations.take(np.isin(allocations.layer, members))


def _sum_bytes(allocations: Allocations) -> int:
    return int(allocations.size_bytes.sum())
