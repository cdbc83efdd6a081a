"""Replay one device's recording on any GPU."""

from functools import cached_property
from typing import NamedTuple

from gpumem_magic.allocators.base import SegmentSnapshot
from gpumem_magic.allocators.driver import UNLIMITED_BYTES, Driver
from gpumem_magic.analysis.replay.allocator_models import create_allocator_model
from gpumem_magic.analysis.replay.engine import ReplayResult, replay_sequence
from gpumem_magic.analysis.replay.request_sequence import RequestSequence
from gpumem_magic.analysis.replay.scope import describe_early_end
from gpumem_magic.analysis.timeline import sum_live_bytes
from gpumem_magic.builder.trace_builder import TraceBuilder
from gpumem_magic.errors import GpumemError
from gpumem_magic.sizes import GpuSpec
from gpumem_magic.trace.model import Device, Segments, Trace

_MAX_TIE_BREAK_REQUESTS = 2_000
# Fractions of the peak. TensorFlow's memory optimizer rewrites a graph that it expects to use 80% of the pool.
_REWRITE_SAVING_FRACTION, _REWRITE_COST_FRACTION = 0.15, 0.4
_REMATERIALIZATION_SAVING_FRACTION = 0.25  # XLA recomputes values if its program would not fit


def describe_replay_obstacle(device: Device) -> str:
    """Return why `device` cannot be replayed, or "" if it can."""
    if device.replay_obstacle:
        return device.replay_obstacle
    if device.source == "counted":
        return "only its counters were recorded"
    if device.allocator.has_private_pools:
        return "it used private pools, as CUDA graphs and torch.cuda.MemPool do, which the allocator model lacks"
    try:
        model = create_allocator_model(device)
        model.get_cap_bytes(GpuSpec(UNLIMITED_BYTES), None)
        model.is_preallocating(None)
    except GpumemError as settings_error:
        return str(settings_error)
    return ""


class _CachedReplay(NamedTuple):
    """A replay in which no driver allocation failed. It is the same on every GPU that fits its peak."""

    result: ReplayResult
    initial_segments: list[SegmentSnapshot] | None
    settings: str | None


class Replayer:
    """`settings` parameters are allocator configuration strings; None means the recorded settings."""

    def __init__(self, trace: Trace, device: Device) -> None:
        self.device = device
        self.early_end_reason = describe_early_end(trace)
        self.is_on_windows = trace.environment.get("system") == "Windows"
        self.model = create_allocator_model(device)
        self.sequence = RequestSequence.from_device(trace, device, self.model.find_empty_cache_events())
        self._cached: _CachedReplay | None = None
        # The amount by which the peak of the counters-only steps exceeds that of the detailed steps.
        self.counters_only_peak_bytes = 0
        if len(device.counters_only_ranges):
            detailed_peak_bytes = int(sum_live_bytes(device.allocations, device.sampled_events.event).max())
            self.counters_only_peak_bytes = max(0, (device.counter_peak_allocated_bytes or 0) - detailed_peak_bytes)
        # How much less and how much more than the replay a real run may need.
        saving_fraction = max(
            _REWRITE_SAVING_FRACTION if device.has_rewritable_graphs else 0,
            _REMATERIALIZATION_SAVING_FRACTION if device.has_compiled_steps else 0,
        )
        cost_fraction = _REWRITE_COST_FRACTION if device.has_rewritable_graphs else 0
        self.margin_below_bytes = device.margin_below_bytes + int(saving_fraction * self.sequence.peak_requested_bytes)
        self.margin_above_bytes = device.margin_above_bytes + int(cost_fraction * self.sequence.peak_requested_bytes)

    def run_replay(
        self,
        gpu: GpuSpec,
        settings: str | None = None,
        sequence: RequestSequence | None = None,
        *,
        extra_bytes: int = 0,
        builder: TraceBuilder | None = None,
        require_workspaces: bool = True,
    ) -> ReplayResult:
        """`extra_bytes`, which may be negative, is added to the memory that is available to the allocator."""
        sequence = sequence or self.sequence
        available_bytes = self.model.get_available_bytes(gpu) + extra_bytes - self.counters_only_peak_bytes
        segments = self._get_initial_segments(sequence, available_bytes, settings)
        if (
            (cached := self._cached)
            and not builder
            and cached.result.sequence is sequence
            and cached.initial_segments is segments
            and cached.settings == settings
            and cached.result.peak_reserved_bytes <= available_bytes
        ):
            return cached.result
        driver = Driver(available_bytes, builder, self._tie_break_segments)
        allocator = self.model.create_allocator(driver, gpu, settings)
        result = replay_sequence(sequence, allocator, segments, require_workspaces=require_workspaces)
        if not driver.has_failed_allocation and not self.model.depends_on_gpu_size(settings):
            self._cached = _CachedReplay(result, segments, settings)
        return result

    def clear_cache(self) -> None:
        self._cached = None

    def _get_initial_segments(
        self, sequence: RequestSequence, available_bytes: int, settings: str | None
    ) -> list[SegmentSnapshot] | None:
        if sequence.initial_segments is None:
            return None
        return self.model.get_initial_segments(sequence.initial_segments, available_bytes, settings)

    @cached_property
    def _tie_break_segments(self) -> Segments | None:
        """The recorded segments if ties between free blocks were broken by address, or None if by segment age."""
        segments = self.device.segments
        if self.device.allocator.kind == "bfc":
            return segments
        if self.device.source == "estimated":
            return None
        sequence = self.sequence.truncate(_MAX_TIE_BREAK_REQUESTS)
        pair_count = self._count_address_pairs(sequence, None)
        is_exact = pair_count == len(set(sequence.requests.address.tolist()))  # the minimum for any rule
        return None if is_exact or pair_count <= self._count_address_pairs(sequence, segments) else segments

    def _count_address_pairs(self, sequence: RequestSequence, segments: Segments | None) -> int:
        """Count distinct (recorded, replayed) addresses. With the correct tie-break rule, each maps to only one."""
        allocator = self.model.create_allocator(Driver(recorded_segments=segments), GpuSpec(UNLIMITED_BYTES), None)
        blocks = replay_sequence(
            sequence, allocator, self._get_initial_segments(sequence, UNLIMITED_BYTES, None)
        ).blocks
        return len(set(zip(sequence.requests.address.tolist(), (block and block[0] for block in blocks), strict=True)))
