"""The cached analysis of one device, which all views share."""

from dataclasses import replace
from functools import cached_property

import numpy as np

from gpumem_magic.analysis.layer_tree import LayerTree
from gpumem_magic.analysis.memory_state import MemoryState
from gpumem_magic.analysis.replay.fit import MemoryRequirement, compute_requirement, raise_requirement
from gpumem_magic.analysis.replay.replayer import Replayer, describe_replay_obstacle
from gpumem_magic.analysis.timeline import Timeline
from gpumem_magic.errors import GpumemError
from gpumem_magic.trace.model import Category, Device, OomEvent, Phase, Projection, Trace

_MAX_DETAILED_DEVICE_COUNT = 8
_MAX_ACCUMULATED_FRACTION = 0.1  # of a projected peak; with more, that peak is not what one step needs
_STATE_CATEGORIES = (Category.PARAMETERS, Category.OPTIMIZER, Category.GRADIENTS, Category.WORKSPACE)


class DeviceProfile:
    def __init__(self, trace: Trace, device: Device, *, is_replay: bool = False) -> None:
        self.is_replay = is_replay
        self.trace = trace
        self.device = device

    @cached_property
    def timeline(self) -> Timeline:
        return Timeline.from_device(self.device)

    @cached_property
    def peak(self) -> MemoryState:
        return MemoryState.from_event(self.device, self.timeline.peak_event)

    @cached_property
    def focus(self) -> MemoryState:
        """The state that a report opens on: the fatal OOM, or else the peak."""
        fatal_events = [oom.event for oom in self.device.oom_events if oom.is_fatal]
        return MemoryState.from_event(self.device, fatal_events[-1]) if fatal_events else self.peak

    @cached_property
    def folded_tree(self) -> LayerTree:
        return LayerTree.from_layers(self.trace.layers, self.device.allocations, self.focus, folded=True)

    @cached_property
    def unfolded_tree(self) -> LayerTree:
        return LayerTree.from_layers(self.trace.layers, self.device.allocations, self.focus, folded=False)

    @cached_property
    def colocated_profiles(self) -> list["DeviceProfile"]:
        """The other allocators of this process on the same GPU."""
        if self.device.gpu_index is None:
            return []
        return [
            DeviceProfile(self.trace, device)
            for device in self.trace.devices
            if device is not self.device
            and (device.gpu_index, device.rank) == (self.device.gpu_index, self.device.rank)
        ]

    @cached_property
    def replayer(self) -> Replayer:
        return Replayer(self.trace, self.device)

    @cached_property
    def requirement(self) -> MemoryRequirement | str:
        """The requirement, or the reason why the device cannot be replayed."""
        return describe_replay_obstacle(self.device) or compute_requirement(self.replayer)

    @cached_property
    def projection(self) -> Projection | None:
        """The projection of this device's fatal OOM, or None if there is none or memory accumulates across steps."""
        projection = self.trace.projection
        if not projection or projection.device != self.device.name or self.is_replay or not self.fatal_oom:
            return None
        accumulated_bytes = max(projection.unexplained_bytes, self._sum_accumulated_bytes())
        peak_bytes = projection.peak_allocated_bytes or self.focus.allocated_bytes
        return None if accumulated_bytes > _MAX_ACCUMULATED_FRACTION * peak_bytes else projection

    @property
    def projected_peak_bytes(self) -> int | None:
        return self.projection.peak_allocated_bytes if self.projection else None

    @cached_property
    def simulated_profile(self) -> "DeviceProfile | None":
        """The whole steps of `projection`, with its margin."""
        if not (projection := self.projection) or not (device := projection.simulated_device):
            return None
        margin_bytes = max(device.margin_above_bytes, projection.margin_bytes) + projection.unexplained_bytes
        device = replace(device, margin_above_bytes=margin_bytes)
        return DeviceProfile(replace(self.trace, devices=[device], error="", is_partial=False, projection=None), device)

    @cached_property
    def projected_requirement(self) -> MemoryRequirement | str:
        """As `requirement`, but for the whole failed step if it has a projected peak."""
        if self.projection and self.simulated_profile:
            simulated, recorded = self.simulated_profile.requirement, self.requirement
            if isinstance(simulated, str):
                return simulated
            simulated = simulated if self.projection.has_step else simulated.withhold_fits()
            return simulated if isinstance(recorded, str) else simulated.merge(recorded)
        if self.projected_peak_bytes and not isinstance(self.requirement, str):
            return raise_requirement(self.replayer, self.requirement, self.projected_peak_bytes)
        return self.requirement

    @property
    def fatal_oom(self) -> OomEvent | None:
        oom = self.focus.oom_event
        return oom if oom and oom.is_fatal else None

    @property
    def has_backward(self) -> bool:
        return bool((self.device.phases.phase == Phase.BACKWARD).any())

    @property
    def peak_allocated_bytes(self) -> int:
        return max(self.peak.allocated_bytes, self.device.counter_peak_allocated_bytes or 0)

    @property
    def peak_reserved_bytes(self) -> int:
        return max(int(self.timeline.reserved_bytes.max()), self.device.counter_peak_reserved_bytes or 0)

    @property
    def peak_footprint_bytes(self) -> int:
        """The timeline's peak reserved bytes, or its peak allocated bytes if the allocator preallocates."""
        timeline = self.timeline
        return int((timeline.allocated_bytes if self.device.allocator.preallocates else timeline.reserved_bytes).max())

    @property
    def capacity_bytes(self) -> int | None:
        return self.device.limit_bytes or self.device.total_bytes

    @property
    def other_processes_bytes(self) -> int:
        """The part of `capacity_bytes` that other processes are known to use."""
        return 0 if self.device.limit_bytes else self.focus.other_processes_bytes or 0

    def _sum_accumulated_bytes(self) -> int:
        """Sum the blocks at `focus` that remain from the steps between the first and the last two."""
        steps, live = self.device.steps, self.focus.allocations
        if len(steps) < 4:
            return 0
        is_old = (steps.end_event[0] <= live.alloc_event) & (live.alloc_event < steps.start_event[-2])
        return int(live.size_bytes[is_old & ~np.isin(live.category, _STATE_CATEGORIES)].sum())


def create_profiles(trace: Trace) -> list[DeviceProfile]:
    return [DeviceProfile(trace, device) for device in trace.devices]


def sort_by_memory_pressure(profiles: list[DeviceProfile]) -> list[DeviceProfile]:
    """Sort devices with an OOM first, then by the used fraction of their capacity, descending."""

    def get_pressure(profile: DeviceProfile) -> tuple[bool, float, int]:
        used_fraction = (profile.peak_footprint_bytes + profile.other_processes_bytes) / (profile.capacity_bytes or 1)
        return profile.focus.oom_event is not None, used_fraction, profile.peak_allocated_bytes

    return sorted(profiles, key=get_pressure, reverse=True)


def get_most_constrained(profiles: list[DeviceProfile]) -> DeviceProfile:
    return sort_by_memory_pressure(profiles)[0]


def select_profile(name: str | None, profiles: list[DeviceProfile]) -> DeviceProfile:
    """Return the most constrained profile that matches `name`: a device name, "rank N", or None for any."""
    matches = [profile for profile in profiles if name in (None, profile.device.name, f"rank {profile.device.rank}")]
    if not matches:
        raise GpumemError(f"the recording has {', '.join(profile.device.name for profile in profiles)}, not {name!r}")
    return get_most_constrained(matches)


def require_replayable(profiles: list[DeviceProfile]) -> list[DeviceProfile]:
    for profile in profiles:
        if obstacle := describe_replay_obstacle(profile.device):
            raise GpumemError(f"{profile.device.name} cannot be replayed: {obstacle}")
    return profiles


def has_many_devices(trace: Trace) -> bool:
    """Whether `trace` has too many devices to replay and draw each in full."""
    return len(trace.devices) > _MAX_DETAILED_DEVICE_COUNT
