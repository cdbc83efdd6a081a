"""The simulated rest of a failed step, sampled for the charts."""

from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from gpumem_magic.analysis.device_profile import DeviceProfile
from gpumem_magic.report import palette
from gpumem_magic.report.axes import TimeAxis
from gpumem_magic.report.series import sample_series
from gpumem_magic.sizes import format_bytes
from gpumem_magic.trace.model import Phase
from gpumem_magic.trace.table import Column

CONTINUATION_LABEL = "simulated"
WIDTH_FRACTION = 0.36  # of a timeline; the continuation has a horizontal scale of its own

_COLUMN_COUNT = 240


@dataclass(frozen=True, eq=False)
class Continuation:
    """Columns of equal width, from the fatal OOM to the end of the simulated step with the highest peak."""

    allocated_bytes: Column  # the maximum within each column
    phase: Column

    @classmethod
    def from_profile(cls, profile: DeviceProfile) -> Self | None:
        if not (profile.projection and (simulated := profile.simulated_profile)):
            return None
        timeline, steps, axis = simulated.timeline, simulated.device.steps, TimeAxis(simulated)
        start_row = _find_failure_row(profile, simulated)
        peak_event = timeline.event[start_row + timeline.allocated_bytes[start_row:].argmax()]
        end_event = np.append(steps.end_event[steps.end_event > peak_event], timeline.event[-1] + 1).min()
        start, end = axis.get_position([timeline.event[start_row], end_event]).tolist()
        series = sample_series(simulated, axis, _COLUMN_COUNT, (start, end))
        positions = start - (np.arange(_COLUMN_COUNT) * (start - end)) // _COLUMN_COUNT
        sizes = series.top_bytes[np.searchsorted(series.start_position, positions, side="right") - 1]
        known_columns = np.maximum.accumulate(np.where(sizes >= 0, np.arange(_COLUMN_COUNT), 0))
        phases = simulated.device.phases
        phase_rows = np.searchsorted(axis.get_position(phases.start_event), positions, side="right")
        return cls(
            sizes[known_columns] + profile.projection.unexplained_bytes,
            np.append(Phase.OTHER, phases.phase)[phase_rows],
        )

    @property
    def peak_label(self) -> str:
        return f"{CONTINUATION_LABEL} peak {format_bytes(int(self.allocated_bytes.max()))}"

    def to_json(self) -> dict[str, Any]:
        return {
            "allocated_bytes": self.allocated_bytes.tolist(),
            "phase": self.phase.tolist(),
            "label": self.peak_label,
            "colour": palette.SIMULATED,
        }


def _find_failure_row(profile: DeviceProfile, simulated: DeviceProfile) -> int:
    """Return the row of the simulated timeline that best matches the failed request's phase, layer and total."""
    state, timeline, allocations = profile.focus, simulated.timeline, simulated.device.allocations
    requested_bytes = state.oom_event.requested_bytes if state.oom_event else 0
    expected_bytes = state.allocated_bytes + requested_bytes
    expected_bytes -= profile.projection.unexplained_bytes if profile.projection else 0
    is_in_phase = allocations.phase == state.phase
    rows = np.arange(len(timeline.event))
    for is_candidate in (is_in_phase, is_in_phase & (allocations.layer == state.layer) & (state.layer > 0)):
        if len(matches := np.flatnonzero(np.isin(timeline.event, allocations.alloc_event[is_candidate]))):
            rows = matches
    return int(rows[abs(timeline.allocated_bytes[rows] - expected_bytes).argmin()])
