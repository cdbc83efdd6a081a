"""The parsed content of an out-of-memory message or log."""

from dataclasses import dataclass, field
from enum import Enum, auto
from typing import Any


class MessageKind(Enum):
    CACHING = auto()  # from an allocator that reserves memory on demand, such as PyTorch's
    POOL = auto()  # from an allocator with a fixed-size pool, such as TensorFlow's
    HOST = auto()
    NO_STATISTICS = auto()  # an error without sizes that a full GPU can cause
    RETRY = auto()  # a pool failed to reserve memory from the driver, and retried with a smaller size
    WARNING = auto()


@dataclass(frozen=True)
class OomMessage:
    kind: MessageKind
    framework: str
    fields: dict[str, Any]  # the statistics under their public names; sizes are bytes
    subject: str = ""  # the component that failed, for NO_STATISTICS
    implied_bytes: int | None = None  # the requested size, if the message has only a shape
    pool_bytes: int | None = None  # the reserved part of a pool's limit
    pool_used_bytes: int | None = None
    gpu_bytes: int | None = None  # the size of the pool's GPU
    gpu_free_bytes: int | None = None  # when the pool was created
    mentions_memory_fraction: bool = False
    may_hide_cap: bool = False  # in this message format, some versions omit the memory fraction
    harmless_warnings: list[str] = field(default_factory=list)  # the kinds of log line that are only warnings
