"""The memory counters of a device at one instant of a recording."""

from dataclasses import dataclass


@dataclass(frozen=True)
class MemorySample:
    device: str
    allocated_bytes: int
    reserved_bytes: int
    peak_allocated_bytes: int
    capacity_bytes: int | None  # the limit, or else the size of the GPU
    is_limited: bool
    is_estimate: bool = False
