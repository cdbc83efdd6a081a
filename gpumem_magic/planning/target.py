"""Decides whether a simulation fits a GPU."""

from dataclasses import dataclass
from functools import cached_property

from gpumem_magic.analysis.device_profile import DeviceProfile
from gpumem_magic.analysis.replay.extrapolation import extend_to_steady_state
from gpumem_magic.analysis.replay.fit import MAX_CONFIRM_REQUESTS, find_min_gpu_bytes
from gpumem_magic.capture.simulator import Simulation
from gpumem_magic.sizes import GpuSpec

# Fractions of the peak. The minimum covers the simulation's error. A rerun also starts from another layout of the
# cache, which can cost it a few segments of the largest size.
_MIN_MARGIN_FRACTION, _MAX_MARGIN_FRACTION = 0.02, 0.1
_LAYOUT_SEGMENT_COUNT = 2
_MAX_REPLAY_RATIO = 2  # of the replayed requests to the simulated ones, above MAX_CONFIRM_REQUESTS


@dataclass(frozen=True, eq=False)
class Candidate:
    """A simulated step."""

    simulation: Simulation

    @cached_property
    def profile(self) -> DeviceProfile:
        return DeviceProfile(self.simulation.trace, self.simulation.trace.devices[0])

    @property
    def peak_bytes(self) -> int:
        return self.profile.peak_allocated_bytes

    def find_min_gpu_bytes(self, settings: str | None = None) -> int:
        return find_min_gpu_bytes(self.profile.replayer, settings)


@dataclass(frozen=True)
class Target:
    gpu: GpuSpec
    unavailable_bytes: int = 0  # used by other processes, or by allocations that the simulation lacks
    settings: str | None = None  # of the allocator; None means the recorded ones
    has_layout_margin: bool = True

    def get_budget_bytes(self, candidate: Candidate) -> int:
        """Return the most that the allocator can hold."""
        model = candidate.profile.replayer.model
        available_bytes = model.get_available_bytes(self.gpu) - self.unavailable_bytes
        return min(available_bytes, model.get_cap_bytes(self.gpu, None) or available_bytes)

    def get_margin_bytes(self, candidate: Candidate) -> int:
        allocations, peak_bytes = candidate.profile.device.allocations, candidate.peak_bytes
        largest_bytes = int(allocations.size_bytes[allocations.alloc_event > 0].max(initial=0))
        layout_bytes = min(_LAYOUT_SEGMENT_COUNT * largest_bytes, _MAX_MARGIN_FRACTION * peak_bytes)
        margin_bytes = max(_MIN_MARGIN_FRACTION * peak_bytes, layout_bytes if self.has_layout_margin else 0)
        return int(margin_bytes) + candidate.simulation.margin_bytes + candidate.profile.replayer.margin_above_bytes

    def fits(self, candidate: Candidate) -> bool:
        """Replay the steps with the margin, and for long enough that fragmentation shows."""
        margin_bytes, replayer = self.get_margin_bytes(candidate), candidate.profile.replayer
        if candidate.peak_bytes + margin_bytes > self.get_budget_bytes(candidate):
            return False
        sequence = extend_to_steady_state(replayer.sequence, replayer.device) or replayer.sequence
        sequence = sequence.truncate(max(MAX_CONFIRM_REQUESTS, _MAX_REPLAY_RATIO * len(replayer.sequence.requests)))
        # Fragmentation is not monotonic in the GPU's size, so both ends of the margin must pass.
        return all(
            replayer.run_replay(self.gpu, self.settings, sequence, extra_bytes=-withheld_bytes).is_successful
            for withheld_bytes in (self.unavailable_bytes + margin_bytes, self.unavailable_bytes)
        )
