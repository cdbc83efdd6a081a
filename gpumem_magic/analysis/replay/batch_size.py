"""Find the maximum batch size from recordings of the same code at two batch sizes.

Matching each request with its counterpart in the other recording gives its size as a function of the batch size.
A search then replays the scaled requests.
"""

from collections import Counter, defaultdict
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from gpumem_magic.analysis.framework_traits import get_traits
from gpumem_magic.analysis.replay.extrapolation import extend_to_steady_state
from gpumem_magic.analysis.replay.fit import MAX_CONFIRM_REQUESTS
from gpumem_magic.analysis.replay.replayer import Replayer
from gpumem_magic.analysis.replay.request_sequence import Requests, RequestSequence, get_fatal_oom
from gpumem_magic.analysis.timeline import get_step_numbers, parse_dimensions
from gpumem_magic.errors import GpumemError
from gpumem_magic.sizes import GpuSpec
from gpumem_magic.trace.model import Category, Device, Phase
from gpumem_magic.trace.table import Column, Mask

MAX_BATCH_SIZE = 1 << 30

_SCALING_CATEGORIES = (Category.INPUTS, Category.ACTIVATIONS, Category.TEMPORARIES)
_BUFFER_BYTES_PER_THREAD, _SATURATED_BUFFER_DIVISOR, _MAX_SEMAPHORE_BYTES = 512, 16, 4096
_MIN_MATCHED_FRACTION = 0.5  # of the requested bytes
_SAFETY_FRACTION = 0.005  # of the GPU: another batch size can select other kernels, with other scratch space


@dataclass(frozen=True, eq=False)
class ScalableSequence:
    """A request sequence whose sizes are polynomials of the batch size."""

    replayer: Replayer
    sequence: RequestSequence
    batch_size: int
    terms_bytes: NDArray[np.float64]  # for each request: the constant, linear and quadratic terms at `batch_size`
    is_reduction_buffer: Mask

    def scale_to(self, batch_size: int) -> RequestSequence:
        sizes_bytes = np.ceil(self.terms_bytes @ (batch_size / self.batch_size) ** np.arange(3) - 1e-3).clip(1, 1 << 50)
        # A reduction buffer grows until it covers all resident threads, and again only much later (ATen's Reduce.cuh).
        saturated_bytes = _BUFFER_BYTES_PER_THREAD * self.replayer.device.resident_threads
        buffer_bytes = np.maximum(sizes_bytes.clip(max=saturated_bytes), sizes_bytes // _SATURATED_BUFFER_DIVISOR)
        sizes_bytes = np.where(self.is_reduction_buffer, buffer_bytes, sizes_bytes)
        requests = replace(self.sequence.requests, requested_bytes=sizes_bytes.astype(np.int64))
        # The segments that earlier code cached apply only to the recorded batch size.
        return replace(self.sequence, requests=requests, initial_segments=None)

    def fits_gpu(self, batch_size: int, gpu: GpuSpec, settings: str | None, *, with_margin: bool = True) -> bool:
        sequence = self.scale_to(batch_size)
        if sequence.peak_requested_bytes > self.replayer.model.get_available_bytes(gpu):
            return False
        scale = max(1, sequence.peak_requested_bytes / max(1, self.sequence.peak_requested_bytes))
        margin_bytes = int(scale * self.replayer.margin_above_bytes) if with_margin else 0
        return all(
            self.replayer.run_replay(gpu, settings, sequence, extra_bytes=-margin_bytes - safety_bytes).is_successful
            for safety_bytes in (0, int(_SAFETY_FRACTION * gpu.size_bytes))
        )


class MaxBatchSize(NamedTuple):
    """Each value is 0 if no batch size fits."""

    as_recorded: int
    steady_state: int
    without_margin: int


def find_max_batch_size(
    replayers: tuple[Replayer, Replayer], batch_sizes: tuple[int, int], gpu: GpuSpec, settings: str | None
) -> MaxBatchSize:
    if batch_sizes[0] == batch_sizes[1] or min(batch_sizes) < 1:
        raise GpumemError(
            f"the batch sizes must be two different positive numbers, not {batch_sizes[0]} and {batch_sizes[1]}"
        )
    if all(get_fatal_oom(replayer.device) for replayer in replayers):
        raise GpumemError("both recordings ran out of memory; record a batch size that is small enough to finish")
    if not (finished_indices := [index for index in (0, 1) if not replayers[index].early_end_reason]):
        reasons = " and ".join(dict.fromkeys(replayer.early_end_reason for replayer in replayers))
        raise GpumemError(f"neither recording is of a finished run ({reasons}); record one that finishes")
    index = max(finished_indices, key=batch_sizes.__getitem__)
    replayer, upper_bound = replayers[index], batch_sizes[index]
    scalable = build_scalable_sequence(replayer, batch_sizes[index], replayers[1 - index], batch_sizes[1 - index])
    while scalable.scale_to(upper_bound).peak_requested_bytes <= replayer.model.get_available_bytes(gpu):
        if upper_bound >= MAX_BATCH_SIZE:
            raise GpumemError("memory usage does not grow with the batch size in these two recordings")
        upper_bound *= 2
    max_size = without_margin = _bisect_batch_size(
        lambda size: scalable.fits_gpu(size, gpu, settings, with_margin=False), upper_bound
    )
    if replayer.margin_above_bytes:
        max_size = _bisect_batch_size(lambda size: scalable.fits_gpu(size, gpu, settings), without_margin + 1)

    def fits_steady_state(size: int) -> bool:
        extended = extend_to_steady_state(scalable.scale_to(size), replayer.device)
        return not extended or replayer.run_replay(gpu, settings, extended).is_successful

    if not max_size or fits_steady_state(max_size):
        return MaxBatchSize(max_size, max_size, without_margin)
    return MaxBatchSize(max_size, _bisect_batch_size(fits_steady_state, max_size), without_margin)


def _bisect_batch_size(is_fitting: Callable[[int], bool], upper_bound: int) -> int:
    """Return the largest fitting size below `upper_bound`, to within `_SAFETY_FRACTION`."""
    lower_bound = 0
    while upper_bound - lower_bound > max(1, _SAFETY_FRACTION * lower_bound):
        middle = (lower_bound + upper_bound) // 2
        lower_bound, upper_bound = (middle, upper_bound) if is_fitting(middle) else (lower_bound, middle)
    return lower_bound


def infer_batch_sizes(first: Device, second: Device) -> tuple[int, int]:
    """Return the first input dimension that differs between the recordings and is the same in most steps of each."""
    for first_size, second_size in zip(_get_modal_dimensions(first), _get_modal_dimensions(second), strict=False):
        if first_size and second_size and first_size != second_size:
            return first_size, second_size
    shapes = " and ".join(next(filter(None, device.input_shapes), "unknown") for device in (first, second))
    raise GpumemError(f"the input shapes, {shapes}, do not show two batch sizes; pass them, as in --batch-sizes 8 16")


def build_scalable_sequence(base: Replayer, base_size: int, other: Replayer, other_size: int) -> ScalableSequence:
    sequence = base.sequence.truncate(MAX_CONFIRM_REQUESTS)
    requests, ratio = sequence.requests, other_size / base_size
    sizes_bytes = requests.requested_bytes.astype(float)
    other_bytes, is_comparable = _match_requests(base.device, sequence, other, ratio)
    is_matched = other_bytes > 0
    may_scale = np.isin(requests.category, _SCALING_CATEGORIES) & (requests.phase != Phase.OPTIMIZER)
    matched_bytes = sizes_bytes[may_scale & is_matched].sum()
    if not other.early_end_reason and matched_bytes < _MIN_MATCHED_FRACTION * sizes_bytes[may_scale].sum():
        raise GpumemError("the two recordings do not look like the same code: most requests have no counterpart")
    is_fixed = np.where(is_matched, other_bytes == sizes_bytes, ~may_scale)
    is_quadratic = is_matched & is_comparable & np.isclose(other_bytes, sizes_bytes * ratio**2, rtol=1e-3)
    # If other input dimensions differ too, the match shows only that a request scales, so assume proportionality.
    slope_bytes = np.where(is_matched & is_comparable, (other_bytes - sizes_bytes) / (ratio - 1), sizes_bytes)
    linear = np.where(is_fixed | is_quadratic, 0, slope_bytes.clip(0))
    quadratic = np.where(is_quadratic, sizes_bytes, 0)
    terms_bytes = np.column_stack([sizes_bytes - linear - quadratic, linear, quadratic])
    return ScalableSequence(base, sequence, base_size, terms_bytes, _find_reduction_buffers(base.device, requests))


def _find_reduction_buffers(device: Device, requests: Requests) -> Mask:
    """A reduction allocates its buffer, then a few semaphores, and frees both immediately."""
    sizes_bytes, free_event = requests.requested_bytes, requests.free_event
    is_semaphore = (free_event == requests.alloc_event + 1) & (sizes_bytes <= _MAX_SEMAPHORE_BYTES)
    is_buffer = np.append(is_semaphore[1:] & (free_event[:-1] == free_event[1:] + 1), False)
    is_unsaturated = sizes_bytes <= _BUFFER_BYTES_PER_THREAD * device.resident_threads
    return np.asarray(is_buffer & is_unsaturated & get_traits(device.framework).has_reduction_buffers)


def _match_requests(device: Device, sequence: RequestSequence, other: Replayer, ratio: float) -> tuple[Column, Mask]:
    """Return each request's size in `other` (0 if unmatched), and whether the steps differ only in batch size."""
    sizes_bytes, other_sizes_bytes = sequence.requests.requested_bytes, other.sequence.requests.requested_bytes
    other_groups = _group_requests(other.device, other.sequence)
    matched_bytes, is_comparable = np.zeros_like(sizes_bytes), np.ones(len(sizes_bytes), dtype=bool)
    dimensions, other_dimensions = _get_dimensions_by_step(device), _get_dimensions_by_step(other.device)
    step_matches = [_match_step(step, dimensions[step], other_dimensions, ratio) for step in range(len(dimensions))]
    for (step, *labels), rows in _group_requests(device, sequence).items():
        other_step, is_comparable[rows] = step_matches[step]
        candidates = other_sizes_bytes[other_groups.get((other_step, *labels), [])]
        is_aligned = len(candidates) == len(rows) and step > 0
        matched_bytes[rows] = candidates if is_aligned else _match_by_size(sizes_bytes[rows], candidates, ratio)
    return matched_bytes, is_comparable


def _match_step(step: int, dimensions: list[int], other_dimensions: list[list[int]], ratio: float) -> tuple[int, bool]:
    """Prefer the same step, then step 2: a run's last batch can be smaller, and its first step initializes state."""
    if not step:
        return 0, True
    candidates = [candidate for candidate in (step, 2, 1, 0) if candidate < len(other_dimensions)]
    for candidate in filter(None, candidates):
        pairs = list(zip(dimensions, other_dimensions[candidate], strict=False))
        is_scaled = [abs(other_size - size * ratio) < 0.5 for size, other_size in pairs if size != other_size]
        if all(is_scaled) and (is_scaled or not pairs):
            return candidate, True
    return candidates[0], False


def _match_by_size(sizes_bytes: Column, candidates: Column, ratio: float) -> list[int]:
    """Match the requests of a layer that selected another kernel, or that had already cached a tensor."""
    unmatched, matches = Counter(candidates.tolist()), [0] * len(sizes_bytes)
    for power in (1, 0, 2):
        for index, size_bytes in enumerate(sizes_bytes.tolist()):
            if not matches[index] and unmatched[scaled_bytes := round(size_bytes * ratio**power)] > 0:
                matches[index] = scaled_bytes
                unmatched[scaled_bytes] -= 1
    return matches


def _group_requests(device: Device, sequence: RequestSequence) -> dict[tuple[int, ...], list[int]]:
    """Group rows by step, phase, layer and category. Layers are identified by forward order, not by name."""
    requests = sequence.requests
    forward_layers = requests.layer[(requests.phase == Phase.FORWARD) & (requests.alloc_event > sequence.first_event)]
    order = {layer: index for index, layer in enumerate(dict.fromkeys(forward_layers[forward_layers > 0].tolist()))}
    layers = [order.get(layer, -1) for layer in requests.layer.tolist()]
    steps = get_step_numbers(device, requests.alloc_event).tolist()
    groups: dict[tuple[int, ...], list[int]] = defaultdict(list)
    for row, key in enumerate(zip(steps, requests.phase.tolist(), layers, requests.category.tolist(), strict=True)):
        groups[key].append(row)
    return dict(groups)


def _get_dimensions_by_step(device: Device) -> list[list[int]]:
    """Index 0 stands for events outside any step."""
    dimensions = [parse_dimensions(shapes) for shapes in device.input_shapes]
    return [[], *(dimensions[index] for index in device.steps.input_shapes.tolist())]


def _get_modal_dimensions(device: Device) -> list[int | None]:
    """Return the size of each input dimension in the majority of steps, or None if there is no majority."""
    steps = [dimensions for dimensions in _get_dimensions_by_step(device) if dimensions]
    steps = steps[:-1] or steps  # the last batch can be smaller
    modes = (Counter(column).most_common(1)[0] for column in zip(*steps, strict=False))
    return [size if 2 * count > len(steps) else None for size, count in modes]
