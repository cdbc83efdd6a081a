"""Rank the causes of a failed allocation from the memory statistics of a recording or an error message."""

from dataclasses import dataclass
from enum import StrEnum

from gpumem_magic.sizes import GIB, MIB

MAX_TYPICAL_CONTEXT_BYTES = 5 * GIB // 4
SEGMENT_SLACK_BYTES = 20 * MIB  # a small request can need a segment of this size
MIN_EXTERNAL_FRACTION = 0.1  # of the GPU; other processes that use less are not a cause
TYPICAL_FRAGMENTATION_FRACTION = 0.07  # every allocator loses at least this much of a GPU

_HEAVY_FRAGMENTATION_FRACTION = 0.15
_MAX_GPU_BYTES = 288 * GIB
_DRIVER_SLACK_BYTES = 64 * MIB  # the driver cannot allocate all the memory that it reports as free


class Cause(StrEnum):
    TOO_LARGE_FOR_GPU = "too_large_for_card"
    WORKING_SET_TOO_BIG = "working_set_too_big"
    FRAGMENTATION = "fragmentation"
    OTHER_PROCESS = "other_process"
    CAP = "cap"
    SEGMENT_RESERVE = "segment_reserve"
    DRIVER_FAILURE = "driver_refused_with_free_memory"
    HOST_RAM = "host_ram"
    NOT_FATAL_WARNING = "not_fatal_warning"
    UNDETERMINED = "undetermined"


@dataclass(frozen=True)
class MemoryStats:
    """The GPU's memory at an OOM event. None means unknown."""

    requested_bytes: int | None = None
    total_bytes: int | None = None
    allocated_bytes: int | None = None
    cached_bytes: int | None = None  # reserved but not allocated
    free_bytes: int | None = None
    cap_bytes: int | None = None  # the maximum that the allocator may reserve
    other_processes_bytes: int | None = None
    other_libraries_bytes: int = 0  # this process's non-allocator memory above MAX_TYPICAL_CONTEXT_BYTES
    segment_reserve_bytes: int | None = None  # the maximum size of an expandable segment, if a setting limits it

    @property
    def reserved_bytes(self) -> int | None:
        if self.allocated_bytes is None or self.cached_bytes is None:
            return None
        return self.allocated_bytes + self.cached_bytes

    @property
    def non_allocator_bytes(self) -> int | None:
        """The CUDA context plus other processes."""
        if self.total_bytes is None or self.free_bytes is None or self.allocated_bytes is None:
            return None
        return max(0, self.total_bytes - self.free_bytes - self.allocated_bytes - (self.cached_bytes or 0))

    @property
    def external_bytes(self) -> int:
        """Memory outside the allocator and its CUDA context; a lower bound if `other_processes_bytes` is unknown."""
        if self.other_processes_bytes is None:
            return max(0, (self.non_allocator_bytes or 0) - MAX_TYPICAL_CONTEXT_BYTES)
        return self.other_processes_bytes + self.other_libraries_bytes

    @property
    def shortfall_bytes(self) -> int:
        """The amount by which the request exceeds free plus cached memory."""
        return max(0, (self.requested_bytes or 0) - (self.free_bytes or 0) - (self.cached_bytes or 0))


def rank_causes(stats: MemoryStats) -> list[Cause]:
    """Return the possible causes, most likely first. UNDETERMINED is first if `stats` does not decide."""
    requested_bytes, total_bytes, free_bytes = stats.requested_bytes, stats.total_bytes, stats.free_bytes
    if requested_bytes is not None and requested_bytes > (total_bytes or _MAX_GPU_BYTES):
        return [Cause.TOO_LARGE_FOR_GPU]
    if requested_bytes and stats.segment_reserve_bytes and requested_bytes > stats.segment_reserve_bytes:
        return [Cause.SEGMENT_RESERVE]
    if requested_bytes is None or not total_bytes:
        return _rank_undetermined(stats)
    exceeds_cap = _exceeds_cap(stats, requested_bytes)
    if free_bytes is not None and free_bytes >= requested_bytes and exceeds_cap:
        return [Cause.CAP, Cause.FRAGMENTATION] if (stats.cached_bytes or 0) >= requested_bytes else [Cause.CAP]
    if free_bytes is not None and free_bytes > 1.02 * requested_bytes + _DRIVER_SLACK_BYTES:
        return [Cause.DRIVER_FAILURE]
    if stats.allocated_bytes is None:
        return _rank_undetermined(stats)
    if free_bytes is None:
        is_full = stats.allocated_bytes + requested_bytes > (1 - _HEAVY_FRAGMENTATION_FRACTION) * total_bytes
        return [Cause.WORKING_SET_TOO_BIG] if is_full else _rank_undetermined(stats)
    if exceeds_cap and free_bytes >= MIN_EXTERNAL_FRACTION * total_bytes and stats.shortfall_bytes == 0:
        return [Cause.CAP, Cause.WORKING_SET_TOO_BIG]

    cached_bytes, external_bytes = stats.cached_bytes or 0, stats.external_bytes
    surplus_bytes = cached_bytes + free_bytes - requested_bytes
    available_bytes = stats.allocated_bytes + cached_bytes + free_bytes
    is_fragmented = surplus_bytes >= 0 and (
        surplus_bytes >= TYPICAL_FRAGMENTATION_FRACTION * available_bytes
        or cached_bytes >= _HEAVY_FRAGMENTATION_FRACTION * available_bytes
    )
    is_shared = external_bytes >= MIN_EXTERNAL_FRACTION * total_bytes
    if is_shared and external_bytes >= stats.shortfall_bytes and not (is_fragmented and cached_bytes > external_bytes):
        if stats.cached_bytes is None and stats.other_processes_bytes is None:
            return [Cause.OTHER_PROCESS, Cause.FRAGMENTATION]  # the apparent non-allocator memory may be cached
        causes = [Cause.OTHER_PROCESS]
    else:
        causes = [Cause.FRAGMENTATION if is_fragmented else Cause.WORKING_SET_TOO_BIG]
    if is_fragmented or (surplus_bytes >= 0 and cached_bytes > SEGMENT_SLACK_BYTES):
        causes.append(Cause.FRAGMENTATION)
    if is_shared:
        causes.append(Cause.OTHER_PROCESS)
    return list(dict.fromkeys(causes))


def _exceeds_cap(stats: MemoryStats, requested_bytes: int) -> bool:
    """The factor 0.995 allows for the rounding of sizes in an error message."""
    if stats.cap_bytes is None or stats.cap_bytes >= 0.995 * (stats.total_bytes or 0):
        return False
    reserved_bytes = stats.reserved_bytes or stats.allocated_bytes or 0
    return reserved_bytes + requested_bytes + SEGMENT_SLACK_BYTES > 0.995 * stats.cap_bytes


def _rank_undetermined(stats: MemoryStats) -> list[Cause]:
    causes = [Cause.UNDETERMINED, Cause.WORKING_SET_TOO_BIG, Cause.OTHER_PROCESS, Cause.FRAGMENTATION]
    other_bytes = stats.other_processes_bytes
    if other_bytes is not None and other_bytes < MIN_EXTERNAL_FRACTION * (stats.total_bytes or 0):
        causes.remove(Cause.OTHER_PROCESS)
    return causes
