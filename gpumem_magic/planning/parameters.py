"""The changes that have a degree, such as the batch size, and the order in which a plan tries the others."""

from collections.abc import Callable
from dataclasses import dataclass, replace

from gpumem_magic.capture.simulator import StepDescription
from gpumem_magic.trace.changes import Changes

_MIN_SEQUENCE_LENGTH, _MIN_IMAGE_SIZE, _MIN_CHUNK_SIZE = 64, 64, 512
_MAX_MICRO_BATCH_COUNT = 256
_MAX_CHUNK_COUNT = 16  # each chunk is a pass to simulate
_IMAGE_SIZE_MULTIPLE, _SEQUENCE_LENGTH_MULTIPLE = 32, 64


@dataclass(frozen=True)
class Parameter:
    """Memory grows about linearly with the value. `values` ascends, and ends below `recorded_value`."""

    values: list[int]
    recorded_value: int
    to_changes: Callable[[int], Changes]


def list_parameters(step: StepDescription) -> list[Parameter]:
    """Return the parameters that leave the inputs as they are."""
    get_second_parameter = _get_checkpointing_parameter if step.is_training else _get_prefill_parameter
    return [parameter for parameter in (_get_batch_parameter(step), get_second_parameter(step)) if parameter]


def _get_batch_parameter(step: StepDescription) -> Parameter | None:
    """Accumulation keeps the effective batch size, so the values are divisors."""
    batch_size = step.batch_size or 0
    smallest = max(2 if step.has_batch_norm else 1, batch_size // _MAX_MICRO_BATCH_COUNT)
    values = [value for value in range(smallest, batch_size // 2 + 1) if batch_size % value == 0]

    def to_changes(value: int) -> Changes:
        accumulation_steps = step.gradient_accumulation_steps * batch_size // value
        return Changes(batch_size=value, gradient_accumulation_steps=accumulation_steps if step.is_training else None)

    return Parameter(values, batch_size, to_changes) if values else None


def _get_checkpointing_parameter(step: StepDescription) -> Parameter | None:
    """The value is the number of blocks that are not checkpointed."""
    layers = step.checkpoint_layers
    values = list(range(len(layers)))
    return (
        Parameter(values, len(layers), lambda value: Changes(checkpointing=layers[: len(layers) - value]))
        if layers
        else None
    )


def _get_prefill_parameter(step: StepDescription) -> Parameter | None:
    length = step.sequence_length or 0
    smallest = max(_MIN_CHUNK_SIZE, length // _MAX_CHUNK_COUNT)
    values = [1 << exponent for exponent in range(length.bit_length()) if smallest <= 1 << exponent < length]
    is_applicable = step.supports_chunked_prefill and values
    return Parameter(values, length, lambda value: Changes(prefill_chunk_size=value)) if is_applicable else None


def get_input_size_parameter(step: StepDescription) -> Parameter | None:
    if length := step.sequence_length:
        values = list(range(_MIN_SEQUENCE_LENGTH, length, _SEQUENCE_LENGTH_MULTIPLE))
        return Parameter(values, length, lambda value: Changes(sequence_length=value)) if values else None
    sizes = list(range(_MIN_IMAGE_SIZE, step.image_size or 0, _IMAGE_SIZE_MULTIPLE))
    return Parameter(sizes, step.image_size or 0, lambda value: Changes(image_size=value)) if sizes else None


def changes_numerics(changes: Changes, step: StepDescription) -> bool:
    """Whether results change by more than the order of floating-point operations."""
    if changes.optimizer not in (None, "fused") or (changes.batch_size and step.has_batch_norm):
        return True
    has_fewer_logits = changes.logits_to_keep or (
        changes.prefill_chunk_size and Changes(logits_to_keep=1) in step.options
    )
    return bool(changes.precision or changes.sequence_length or changes.image_size or has_fewer_logits)


def get_disturbance(changes: Changes, step: StepDescription) -> tuple[int, ...]:
    """A sort key: a plan with a smaller one disturbs the job less."""
    is_autocast_only = changes.precision in (None, "autocast")
    return (
        bool(changes.sequence_length or changes.image_size),
        changes.precision in ("bfloat16", "float16") and step.is_training,
        changes.optimizer not in (None, "fused"),
        not is_autocast_only,
        changes_numerics(changes, step),
        bool(changes.allocator_settings),  # it needs a restart
        bool(changes.checkpointing),
        len(replace(changes, gradient_accumulation_steps=None).to_dict()),
    )
