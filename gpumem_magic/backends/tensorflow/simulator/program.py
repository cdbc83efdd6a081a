"""The temporary buffers of one step with their lifetimes, and the effect of changes on them."""

from collections import Counter, defaultdict
from collections.abc import Iterable
from itertools import accumulate
from math import prod
from typing import NamedTuple

from gpumem_magic.importers.xplane.xla_buffers import OpLabel
from gpumem_magic.trace.model import Phase

type Shape = tuple[int, ...]


class Buffer(NamedTuple):
    """Live at time `t` when `start <= t < end`."""

    size_bytes: int
    start: int
    end: int
    label: OpLabel  # `is_gradient` is set only if the buffer has the size of a variable
    is_batched: bool  # its size is proportional to the batch size
    is_autocast: bool = False  # it is float32, and mixed precision halves it
    # In a compiled step, whether it is the result or an operand of the matrix product that gives a weight's gradient.
    is_gemm_gradient: bool = False
    is_gemm_operand: bool = False


class Weight(NamedTuple):
    """A trainable weight."""

    shape: Shape
    size_bytes: int
    layer: int


class BufferClassifier:
    """Shapes alone are ambiguous: a batch of 4096 rows can have the shape of a 4096×4096 kernel."""

    def __init__(self, batch_size: int, variable_shapes: Iterable[Shape]) -> None:
        self._batch_size = batch_size
        self._variable_shapes = set(map(_normalize_shape, variable_shapes))
        self._element_counts = set(map(prod, self._variable_shapes))

    def classify(self, shape: Shape, label: OpLabel, depends_on_inputs: bool) -> tuple[OpLabel, bool]:
        """Return the corrected label, and whether the buffer grows with the batch size."""
        element_count = prod(shape)
        if element_count not in self._element_counts:
            return label._replace(is_gradient=False), element_count % self._batch_size == 0
        if label.is_gradient or label.phase == Phase.OPTIMIZER or not depends_on_inputs:
            return label, False
        has_variable_shape = _normalize_shape(shape) in self._variable_shapes and self._batch_size not in shape
        is_unlabeled_gradient = has_variable_shape and label.phase == Phase.BACKWARD and len(shape) > 2
        return label, not is_unlabeled_gradient and element_count % self._batch_size == 0


def _normalize_shape(shape: Shape) -> Shape:
    return tuple(sorted(size for size in shape if size != 1))


def find_peak(buffers: list[Buffer]) -> tuple[int, int]:
    """Return the maximum of the live bytes, and its time."""
    deltas: dict[int, int] = defaultdict(int)
    for buffer in buffers:
        deltas[buffer.start] += buffer.size_bytes
        deltas[buffer.end] -= buffer.size_bytes
    times = sorted(deltas)
    return max(zip(accumulate(deltas[time] for time in times), times, strict=True), default=(0, 0))


def scale_batch(buffers: list[Buffer], factor: float) -> list[Buffer]:
    return [
        buffer._replace(size_bytes=max(1, round(buffer.size_bytes * factor))) if buffer.is_batched else buffer
        for buffer in buffers
    ]


def halve_activations(buffers: list[Buffer]) -> list[Buffer]:
    """This holds only for XLA, which fuses the casts of mixed precision."""
    return [
        buffer._replace(size_bytes=-(-buffer.size_bytes // 2)) if buffer.is_batched and buffer.is_autocast else buffer
        for buffer in buffers
    ]


def append_update(buffers: list[Buffer], weights: list[Weight]) -> list[Buffer]:
    """Add the temporary of an uncompiled update of the largest weight, while every gradient is live."""
    end, weight = max(buffer.end for buffer in buffers), max(weights, key=lambda weight: weight.size_bytes)
    return [*buffers, Buffer(weight.size_bytes, end - 1, end, OpLabel(weight.layer, Phase.OPTIMIZER), is_batched=False)]


def retain_gradients(buffers: list[Buffer], weights: list[Weight]) -> list[Buffer]:
    """With accumulation, the update is a conditional, so every gradient stays live until the backward pass ends.

    XLA instead delays the matrix product of a dense kernel's gradient, and adds it to the accumulator in place.
    """
    end = max((buffer.end for buffer in buffers), default=0) + 1
    kept = [
        buffer._replace(end=end) if buffer.is_gemm_operand else buffer
        for buffer in buffers
        if buffer.label.phase != Phase.OPTIMIZER and not buffer.label.is_gradient
    ]
    in_place_counts = Counter(buffer.size_bytes for buffer in buffers if buffer.is_gemm_gradient)
    starts: dict[tuple[int, int], list[int]] = defaultdict(list)  # by layer and size
    layer_starts: dict[int, int] = {}
    for buffer in sorted(buffers, key=lambda buffer: buffer.start):
        if buffer.label.is_gradient:
            starts[buffer.label.layer, buffer.size_bytes].append(buffer.start)
        if buffer.label.phase == Phase.BACKWARD:
            layer_starts.setdefault(buffer.label.layer, buffer.start)
    for weight in weights:
        if len(weight.shape) == 2 and in_place_counts[weight.size_bytes]:
            in_place_counts[weight.size_bytes] -= 1
            continue
        matches = starts[weight.layer, weight.size_bytes]
        start = matches.pop(0) if matches else layer_starts.get(weight.layer, end - 1)
        label = OpLabel(weight.layer, Phase.BACKWARD, is_gradient=True)
        kept.append(Buffer(weight.size_bytes, start, end, label, is_batched=False))
    return kept
