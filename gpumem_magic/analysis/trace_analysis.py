"""A trace with its device profiles and findings: the input of every view."""

from typing import NamedTuple

from gpumem_magic.analysis.device_profile import DeviceProfile, create_profiles
from gpumem_magic.analysis.findings import Finding, collect_findings
from gpumem_magic.trace.model import Note, Trace


class Analysis(NamedTuple):
    trace: Trace
    profiles: list[DeviceProfile]
    findings: list[Finding]

    @classmethod
    def from_trace(cls, trace: Trace) -> "Analysis":
        profiles = create_profiles(trace)
        return cls(trace, profiles, collect_findings(trace, profiles))

    def get_referenced_events(self, profile: DeviceProfile) -> list[int]:
        """Return the events of `profile` that findings and notes refer to."""
        items: list[Finding | Note] = [*self.findings, *self.trace.notes]
        return [item.event for item in items if item.device == profile.device.name and item.event is not None]
