"""Changes to a step that can be simulated and planned."""

from dataclasses import dataclass, fields, replace
from typing import Any, Literal


@dataclass(frozen=True, kw_only=True)
class Changes:
    """A field with its default value leaves the step as it was recorded. The field names are public."""

    batch_size: int | None = None
    gradient_accumulation_steps: int | None = None
    sequence_length: int | None = None
    image_size: int | None = None  # the longer side; the aspect ratio stays
    precision: Literal["autocast", "half_frozen", "bfloat16", "float16"] | None = None
    checkpointing: list[str] | None = None  # layer names
    optimizer: Literal["fused", "8bit", "adafactor", "sgd"] | None = None
    chunked_loss: bool = False
    no_grad: bool = False
    logits_to_keep: int | None = None
    prefill_chunk_size: int | None = None
    allocator_settings: str | None = None

    def to_dict(self) -> dict[str, Any]:
        return {field.name: value for field in fields(self) if (value := getattr(self, field.name))}

    def merge(self, other: "Changes") -> "Changes":
        return replace(self, **other.to_dict())
