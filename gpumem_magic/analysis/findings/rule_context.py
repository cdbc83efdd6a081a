"""The values and queries for one device that several rules share."""

from contextlib import suppress
from functools import cached_property

import numpy as np

from gpumem_magic.allocators.base import round_up
from gpumem_magic.allocators.driver import UNLIMITED_BYTES
from gpumem_magic.allocators.settings import parse_settings
from gpumem_magic.analysis.device_profile import DeviceProfile
from gpumem_magic.analysis.findings.finding import Severity
from gpumem_magic.analysis.findings.growth import Growth, detect_growth
from gpumem_magic.analysis.memory_state import MemoryState
from gpumem_magic.analysis.oom_causes import MAX_TYPICAL_CONTEXT_BYTES, MemoryStats
from gpumem_magic.analysis.recommendations import get_recommendations
from gpumem_magic.analysis.timeline import parse_dimensions
from gpumem_magic.errors import GpumemError
from gpumem_magic.sizes import MIB
from gpumem_magic.trace.model import NO_STACK, Allocations, Device, RetainedMemory

_CAP_SLACK_BYTES = 64 * MIB
_MAX_QUOTE_LENGTH = 80
_MIN_CAUSE_FRACTION = 0.1  # of the available memory: less waste is not the cause, even if it covers the shortfall
_DTYPE_BY_ITEM_BYTES = {4: "float32", 2: "float16", 8: "64-bit"}


class RuleContext:
    def __init__(self, profile: DeviceProfile) -> None:
        self.profile = profile
        self.trace, self.device, self.focus = profile.trace, profile.device, profile.focus
        self.fatal_oom = profile.fatal_oom
        self.recommendations = get_recommendations(self.device.framework)

    @cached_property
    def stats(self) -> MemoryStats:
        return compute_memory_stats(self.profile, self.focus)

    @cached_property
    def available_bytes(self) -> int | None:
        """The maximum that the allocator can reserve."""
        cap_bytes = self.device.allocator.cap_bytes
        if self.stats.free_bytes is None:
            return cap_bytes or self.profile.capacity_bytes
        return min(self.focus.reserved_bytes + self.stats.free_bytes, cap_bytes or 1 << 62)

    @property
    def has_plan(self) -> bool:
        projection = self.profile.projection
        return bool(projection and projection.plan_set and projection.plan_set.plans)

    @property
    def is_step_too_large(self) -> bool:
        """Whether the failed step would run out of memory even without fragmentation."""
        peak_bytes = self.profile.projected_peak_bytes
        return bool(peak_bytes and self.available_bytes and peak_bytes > self.available_bytes)

    @cached_property
    def growth(self) -> Growth | None:
        return detect_growth(self.profile)

    def get_severity(self, wasted_bytes: int, default: Severity = Severity.WARNING) -> Severity:
        """Return ERROR if the failed request would have succeeded without `wasted_bytes`."""
        min_bytes = max(self.stats.shortfall_bytes, _MIN_CAUSE_FRACTION * (self.available_bytes or 0))
        return Severity.ERROR if self.fatal_oom and wasted_bytes >= min_bytes else default

    def get_innermost_line(self, stack: int) -> int | None:
        return next(iter(self.trace.stacks[stack]), None)

    def get_input_shapes(self, step: int | None) -> str:
        return self.device.input_shapes[self.device.steps.input_shapes[step - 1]] if step else ""

    def format_line_suffix(self, line: int | None) -> str:
        if line is None:
            return ""
        source = self.trace.lines[line]
        quote = source.text.strip()[:_MAX_QUOTE_LENGTH]
        return f" at {source.location} (`{quote}`)" if quote else f" at {source.location}"

    def format_broadcast_hint(self, step: int | None, size_bytes: int) -> str:
        """Give the input shapes, and say if `size_bytes` matches an (n, 1) by (n,) broadcast, a common mistake."""
        shapes = self.get_input_shapes(step)
        hint = f" The step's input was {shapes}." if shapes else ""
        for length in parse_dimensions(shapes):
            for item_bytes, dtype in _DTYPE_BY_ITEM_BYTES.items():
                if 0 <= size_bytes - length**2 * item_bytes <= size_bytes // 100:
                    return (
                        f"{hint} That size is {length}×{length} {dtype} values, which suggests an unintended broadcast."
                    )
        return hint

    def find_largest_line(self, allocations: Allocations) -> int | None:
        with_stack = allocations.take(allocations.stack != NO_STACK)
        return self.get_innermost_line(int(np.bincount(with_stack.stack, with_stack.size_bytes, 1).argmax()))

    def find_largest_layers(self, allocations: Allocations, count: int = 3) -> list[tuple[str, int]]:
        """Return (name, size) pairs from the folded tree, in which repeated blocks are one layer."""
        tree = self.profile.folded_tree
        sizes = np.bincount(tree.node_by_layer[allocations.layer], allocations.size_bytes, 1)
        nodes = [node for node in np.argsort(-sizes, kind="stable").tolist() if node and sizes[node]]
        return [(tree.nodes[node].name, int(sizes[node])) for node in nodes[:count]]

    def find_retained_memory(self, allocations: Allocations) -> RetainedMemory | None:
        """Return the entry with the most of `allocations`. An estimate has simulated addresses, so it matches sizes."""
        is_estimate = self.device.source == "estimated"
        keys = set((allocations.requested_bytes if is_estimate else allocations.address).tolist())

        def count_matches(retained: RetainedMemory) -> int:
            return sum(key in keys for key in (retained.sizes_bytes if is_estimate else retained.addresses))

        candidates = (retained for retained in self.device.retained_memory if not retained.is_ipython_only)
        best = max(candidates, key=count_matches, default=None)
        return best if best and count_matches(best) else None


def compute_memory_stats(profile: DeviceProfile, state: MemoryState) -> MemoryStats:
    """A memory limit counts as the GPU's size. The headroom that a pool leaves by default does not count as free."""
    device, allocator, reserved_bytes = profile.device, profile.device.allocator, state.reserved_bytes
    requested_bytes = state.oom_event.requested_bytes if state.oom_event else None
    free_bytes, other_processes_bytes = state.free_bytes, state.other_processes_bytes
    context_bytes, cap_bytes = state.cuda_context_bytes, allocator.cap_bytes
    if device.limit_bytes:
        if context_bytes is None:
            context_bytes = 0 if allocator.has_own_cap or not cap_bytes else device.limit_bytes - cap_bytes
        free_bytes, other_processes_bytes = state.split_limit_remainder(device.limit_bytes, context_bytes)
    if cap_bytes is not None and free_bytes is not None:
        if allocator.has_own_cap and (requested_bytes is None or reserved_bytes + requested_bytes > cap_bytes):
            free_bytes = max(0, free_bytes - allocator.headroom_bytes)
            if other_processes_bytes is None:
                other_processes_bytes = max(0, (state.non_allocator_bytes or 0) - MAX_TYPICAL_CONTEXT_BYTES)
        is_implicit_cap = allocator.has_own_cap or device.limit_bytes
        if is_implicit_cap and reserved_bytes + free_bytes < cap_bytes + _CAP_SLACK_BYTES:
            free_bytes, cap_bytes = min(free_bytes, max(0, cap_bytes - reserved_bytes)), None
    colocated_bytes = sum(colocated.peak_reserved_bytes for colocated in profile.colocated_profiles)
    context_bytes = context_bytes or 0
    return MemoryStats(
        requested_bytes=requested_bytes,
        total_bytes=profile.capacity_bytes,
        allocated_bytes=state.allocated_bytes,
        cached_bytes=state.cached_bytes,
        free_bytes=free_bytes,
        cap_bytes=cap_bytes,
        other_processes_bytes=other_processes_bytes,
        other_libraries_bytes=max(min(colocated_bytes, context_bytes), context_bytes - MAX_TYPICAL_CONTEXT_BYTES),
        segment_reserve_bytes=_get_segment_reserve_bytes(device),
    )


def _get_segment_reserve_bytes(device: Device) -> int | None:
    if "expandable_segments_reserve" in device.allocator.settings:
        with suppress(GpumemError):  # a setting that the allocator model does not support
            settings = parse_settings(device.allocator.settings)
            if settings.expandable_segments or device.segments.is_expandable.any():
                reserve_bytes = settings.get_reserve_bytes(device.total_bytes or UNLIMITED_BYTES)
                return round_up(reserve_bytes, settings.large_segment_bytes)
    return None
