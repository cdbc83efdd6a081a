"""For each `AllocatorInfo.kind`: the memory available on a GPU, the settings, and the initial state of a replay."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from dataclasses import replace
from functools import cached_property

import numpy as np

from gpumem_magic.allocators import bfc
from gpumem_magic.allocators.base import Allocator, SegmentSnapshot, round_up
from gpumem_magic.allocators.caching import CachingAllocator
from gpumem_magic.allocators.driver import Driver
from gpumem_magic.allocators.settings import GROWTH_OFF, AllocatorSettings, parse_memory_growth, parse_settings
from gpumem_magic.analysis.replay.request_sequence import get_fatal_oom
from gpumem_magic.analysis.timeline import sum_live_bytes
from gpumem_magic.errors import GpumemError
from gpumem_magic.sizes import MIB, GpuSpec, format_bytes
from gpumem_magic.trace.cuda_context import DEFAULT_CUDA_CONTEXT_BYTES, estimate_cuda_context_bytes
from gpumem_magic.trace.model import NEVER_FREED, Device
from gpumem_magic.trace.table import Column

_SLACK_BYTES = 64 * MIB  # the CUDA context grows, and the driver cannot allocate all memory that it reports as free
_MIN_DEFAULT_POOL_FRACTION = 0.95  # of the GPU, including headroom and non-allocator memory


class AllocatorModel(ABC):
    """`settings` parameters are allocator configuration strings; None means the recorded settings."""

    def __init__(self, device: Device) -> None:
        self.device = device
        samples = device.non_allocator_samples
        estimates = (
            estimate_cuda_context_bytes(sample.cuda_context_bytes, sample.non_allocator_bytes) for sample in samples
        )
        self.cuda_context_bytes = max(filter(None, estimates), default=DEFAULT_CUDA_CONTEXT_BYTES)
        self.is_context_measured = any(sample.cuda_context_bytes is not None for sample in samples)
        self._max_non_allocator_bytes = max((sample.non_allocator_bytes or 0 for sample in samples), default=0)

    @abstractmethod
    def get_available_bytes(self, gpu: GpuSpec) -> int:
        """Return the maximum that the allocator can reserve from the driver."""

    @abstractmethod
    def get_cap_bytes(self, gpu: GpuSpec, settings: str | None) -> int | None: ...

    @abstractmethod
    def is_preallocating(self, settings: str | None) -> bool: ...

    @abstractmethod
    def depends_on_gpu_size(self, settings: str | None) -> bool:
        """Whether the GPU's size affects the allocator before any driver allocation fails."""

    @abstractmethod
    def get_required_gpu_bytes(self, available_bytes: int, settings: str | None) -> int: ...

    @abstractmethod
    def create_allocator(self, driver: Driver, gpu: GpuSpec, settings: str | None) -> Allocator: ...

    @abstractmethod
    def get_initial_segments(
        self, recorded_segments: list[SegmentSnapshot], available_bytes: int, settings: str | None
    ) -> list[SegmentSnapshot] | None:
        """Return the segments to start from, or None if `recorded_segments` is impossible in this configuration."""

    @abstractmethod
    def list_alternative_settings(self) -> list[str]:
        """Return other settings that can reduce the requirement, the most promising first."""

    @abstractmethod
    def format_instruction(self, settings: str) -> str: ...

    @abstractmethod
    def list_notes(self, settings: str | None) -> Iterator[str]: ...

    @abstractmethod
    def find_empty_cache_events(self) -> Column: ...


class CachingModel(AllocatorModel):
    @cached_property
    def recorded_settings(self) -> AllocatorSettings:
        """The recorded string has only the last settings call, and omits a memory fraction that was set in code."""
        device, cap_bytes = self.device, self.device.allocator.cap_bytes
        fraction, capacity_bytes = 1.0, device.limit_bytes or device.total_bytes
        if capacity_bytes and cap_bytes is not None:
            is_cap_from_limit = device.limit_bytes and (
                not self.is_context_measured or cap_bytes > capacity_bytes - self.cuda_context_bytes - _SLACK_BYTES
            )
            fraction = 1.0 if is_cap_from_limit else max(round(cap_bytes / capacity_bytes, 6), 1e-6)
        settings = parse_settings(device.allocator.settings)
        is_expandable = settings.expandable_segments or bool(device.segments.is_expandable.any())
        return replace(settings, memory_fraction=fraction, expandable_segments=is_expandable)

    def resolve_settings(self, text: str | None) -> AllocatorSettings:
        settings = self.recorded_settings if text is None else parse_settings(text)
        if settings.expandable_segments and settings.reserve_bytes:
            oom_sizes = [oom.requested_bytes for oom in self.device.oom_events if oom.is_fatal]
            largest_bytes = max([*oom_sizes, int(self.device.allocations.requested_bytes.max(initial=0))])
            if settings.round_size(largest_bytes) > round_up(settings.reserve_bytes, settings.large_segment_bytes):
                raise GpumemError(
                    f"a request of {format_bytes(largest_bytes)} exceeds expandable_segments_reserve on every GPU"
                )
        if text is None or "fraction" in text.lower():
            return settings
        return replace(settings, memory_fraction=self.recorded_settings.memory_fraction)

    def get_available_bytes(self, gpu: GpuSpec) -> int:
        return gpu.size_bytes - self.cuda_context_bytes

    def get_cap_bytes(self, gpu: GpuSpec, settings: str | None) -> int | None:
        fraction = self.resolve_settings(settings).memory_fraction
        return int(fraction * gpu.size_bytes) if fraction < 1 else None

    def is_preallocating(self, settings: str | None) -> bool:
        return False

    def depends_on_gpu_size(self, settings: str | None) -> bool:
        resolved = self.resolve_settings(settings)
        return resolved.expandable_segments or resolved.memory_fraction < 1

    def get_required_gpu_bytes(self, available_bytes: int, settings: str | None) -> int:
        fraction = self.resolve_settings(settings).memory_fraction
        return max(available_bytes + self.cuda_context_bytes, int(available_bytes / fraction) + 1)

    def create_allocator(self, driver: Driver, gpu: GpuSpec, settings: str | None) -> Allocator:
        return CachingAllocator(driver, self.resolve_settings(settings), gpu.size_bytes)

    def get_initial_segments(
        self, recorded_segments: list[SegmentSnapshot], available_bytes: int, settings: str | None
    ) -> list[SegmentSnapshot] | None:
        resolved = self.resolve_settings(settings)
        if replace(resolved, memory_fraction=self.recorded_settings.memory_fraction) != self.recorded_settings:
            return None  # changing a setting requires a restart
        if any(segment.is_expandable != resolved.expandable_segments for segment in recorded_segments):
            return None
        cap_bytes = int(resolved.memory_fraction * (available_bytes + self.cuda_context_bytes))
        return _fit_segments(recorded_segments, min(available_bytes, cap_bytes))

    def list_alternative_settings(self) -> list[str]:
        if self.recorded_settings.expandable_segments:
            return []
        options = self.device.allocator.settings.replace(" ", "").split(",")
        unchanged = [option for option in options if option and not option.startswith(("expandable_", "max_split_"))]
        changes = ["expandable_segments:True"]
        if self.recorded_settings.large_segment_bytes <= 32 * MIB:  # max_split_size_mb may not be below that size
            changes += ["max_split_size_mb:128", "max_split_size_mb:32"]
        candidates = [",".join([*unchanged, change]) for change in changes]
        return [text for text in candidates if self.resolve_settings(text) != self.recorded_settings]

    def format_instruction(self, settings: str) -> str:
        return f"Restart, and set PYTORCH_CUDA_ALLOC_CONF={settings} before PyTorch is imported."

    def list_notes(self, settings: str | None) -> Iterator[str]:
        resolved = self.resolve_settings(settings)
        if resolved.memory_fraction < 1:
            yield f"The memory fraction of {resolved.memory_fraction:.3g} applies on that GPU too."
        elif resolved.garbage_collection_threshold:
            yield "garbage_collection_threshold does nothing without a memory fraction."

    def find_empty_cache_events(self) -> Column:
        """Return the events that released segments, except releases under memory pressure, which the model repeats."""
        segments, allocations = self.device.segments, self.device.allocations
        events = np.unique(segments.free_event[segments.free_event < NEVER_FREED])
        bytes_before, bytes_after = sum_live_bytes(segments, events - 1), sum_live_bytes(segments, events)
        events, bytes_before = events[bytes_after < bytes_before], bytes_before[bytes_after < bytes_before]
        is_first, is_last = np.diff(events, prepend=-2) > 1, np.diff(events, append=NEVER_FREED) > 1
        allocator, oom = CachingAllocator(settings=self.recorded_settings), get_fatal_oom(self.device)
        empty_cache_events = []
        for event, reserved_bytes in zip(events[is_last].tolist(), bytes_before[is_first].tolist(), strict=True):
            if oom and oom.event == event + 1:
                continue
            row = int(np.searchsorted(allocations.alloc_event, event))
            # In a retry, only the new segment's events lie between the releases and the block.
            between = np.arange(event + 1, allocations.alloc_event[row] if row < len(allocations) else 0)[:9]
            if len(between) and np.isin(between, segments.alloc_event).all():
                segment_bytes = allocator.get_segment_bytes(allocator.round_size(int(allocations.requested_bytes[row])))
                if self._is_under_pressure(reserved_bytes, segment_bytes):
                    continue
            empty_cache_events.append(event)
        return np.array(empty_cache_events, dtype=np.int64)

    def _is_under_pressure(self, reserved_bytes: int, segment_bytes: int) -> bool:
        cap_bytes, threshold = self.device.allocator.cap_bytes, self.recorded_settings.garbage_collection_threshold
        if cap_bytes and threshold and reserved_bytes > threshold * cap_bytes:
            return True
        available_bytes = (self.device.total_bytes or NEVER_FREED) - self._max_non_allocator_bytes
        return reserved_bytes + segment_bytes > min(cap_bytes or NEVER_FREED, available_bytes) - _SLACK_BYTES


class BfcModel(AllocatorModel):
    def __init__(self, device: Device) -> None:
        super().__init__(device)
        cap_bytes = device.allocator.cap_bytes
        region_sizes = device.segments.size_bytes[device.segments.free_event == NEVER_FREED]
        may_exceed_initial_cap = len(region_sizes) > 1 and region_sizes.sum() == cap_bytes
        if self.is_context_measured and cap_bytes and not may_exceed_initial_cap:
            other_bytes = 0 if device.limit_bytes else device.non_allocator_samples[0].other_processes_bytes or 0
            available_bytes = (device.limit_bytes or device.total_bytes or 0) - other_bytes
            self.cuda_context_bytes = bfc.estimate_initial_context_bytes(
                self.cuda_context_bytes, available_bytes, cap_bytes, device.capability_major
            )

    def is_growth_enabled(self, settings: str | None) -> bool:
        return parse_memory_growth(self.device.allocator.settings if settings is None else settings)

    def get_available_bytes(self, gpu: GpuSpec) -> int:
        capability_major = gpu.capability_major or self.device.capability_major
        return bfc.compute_pool_bytes(gpu.size_bytes - self.cuda_context_bytes, capability_major)

    def get_cap_bytes(self, gpu: GpuSpec, settings: str | None) -> int | None:
        return max(0, self.get_available_bytes(gpu))

    def is_preallocating(self, settings: str | None) -> bool:
        return not self.is_growth_enabled(settings)

    def depends_on_gpu_size(self, settings: str | None) -> bool:
        return True

    def get_required_gpu_bytes(self, available_bytes: int, settings: str | None) -> int:
        return self.cuda_context_bytes + bfc.compute_required_free_bytes(available_bytes, self.device.capability_major)

    def create_allocator(self, driver: Driver, gpu: GpuSpec, settings: str | None) -> Allocator:
        return bfc.BfcAllocator(driver, allow_growth=self.is_growth_enabled(settings))

    def get_initial_segments(
        self, recorded_segments: list[SegmentSnapshot], available_bytes: int, settings: str | None
    ) -> list[SegmentSnapshot] | None:
        if self.is_growth_enabled(settings):
            was_growing = self.is_growth_enabled(None) and not self.device.allocator.preallocates
            return _fit_segments(recorded_segments, available_bytes) if was_growing else None
        if len(recorded_segments) != 1 or available_bytes <= 0:
            return None
        (region,) = recorded_segments
        if any(address + size_bytes > region.address + available_bytes for address, size_bytes in region.blocks):
            return None
        return [region._replace(size_bytes=available_bytes)]

    def list_alternative_settings(self) -> list[str]:
        return [GROWTH_OFF] if self.is_growth_enabled(None) else []

    def format_instruction(self, settings: str) -> str:
        return f"Restart, and turn {settings} with tf.config.experimental.set_memory_growth."

    def list_notes(self, settings: str | None) -> Iterator[str]:
        device, allocator = self.device, self.device.allocator
        if device.has_rewritable_graphs:
            yield "Without XLA, TensorFlow rewrites a graph that nearly fills its pool; its peak can rise or fall."
        elif device.has_compiled_steps:
            yield "If the pool is slightly too small, XLA may compile a program that needs less memory."
        if allocator.cap_bytes and device.total_bytes and not device.limit_bytes:
            accounted_bytes = allocator.cap_bytes + allocator.headroom_bytes + self._max_non_allocator_bytes
            if accounted_bytes < _MIN_DEFAULT_POOL_FRACTION * device.total_bytes:
                yield "The replay uses TensorFlow's default pool, without the memory limit or fraction that was set."

    def find_empty_cache_events(self) -> Column:
        return np.arange(0)


def create_allocator_model(device: Device) -> AllocatorModel:
    return BfcModel(device) if device.allocator.kind == "bfc" else CachingModel(device)


def _fit_segments(segments: list[SegmentSnapshot], available_bytes: int) -> list[SegmentSnapshot] | None:
    """Return `segments` if they fit in `available_bytes`, or else the non-empty ones if those fit."""
    for candidates in (segments, [segment for segment in segments if segment.blocks]):
        if sum(segment.size_bytes for segment in candidates) <= available_bytes:
            return candidates
    return None
