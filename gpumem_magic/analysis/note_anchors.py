"""Resolve the event, step and layer that a note created from Python refers to."""

import difflib
from dataclasses import replace

from gpumem_magic.analysis.device_profile import DeviceProfile
from gpumem_magic.analysis.memory_state import MemoryState
from gpumem_magic.analysis.step_counters import find_peak_event, get_step_counters
from gpumem_magic.errors import GpumemError
from gpumem_magic.trace.model import Note, Phase


def anchor_note(note: Note, profile: DeviceProfile, at: int | str | None, step: int | None, layer: str) -> Note:
    """Return `note` with its anchor set. `location` has the same format as in notes that the viewer creates."""
    event = _resolve_event(profile, at, step)
    location_parts = [profile.device.name] if len(profile.trace.devices) > 1 else []
    if event is not None:
        state = MemoryState.from_event(profile.device, event)
        step = step or state.step  # `state.step` is not `step` if that step has no events on this device
        labels = [f"step {step}"] if step else []
        if state.phase != Phase.OTHER and event in profile.timeline.event:
            labels.append(state.phase.name.lower())
        if isinstance(at, str) and not at.isdecimal():
            labels.append(at)
        location_parts += labels or ["start" if event == profile.timeline.event[0] else "outside steps"]
    if layer:
        names = [node.name for tree in (profile.unfolded_tree, profile.folded_tree) for node in tree.nodes if node.name]
        if layer not in names:
            matches = [name for name in names if name.endswith(f".{layer}")]
            matches = matches or difflib.get_close_matches(layer, names, 1)
            raise GpumemError(f"no layer is named {layer[:80]!r}" + (f"; try {matches[0]}" if matches else ""))
        location_parts.append(layer)
    return replace(note, location=" · ".join(location_parts), device=profile.device.name, event=event, layer=layer)


def _resolve_event(profile: DeviceProfile, at: int | str | None, step: int | None) -> int | None:
    device, events = profile.device, profile.timeline.event
    if step is not None:
        if at is not None:
            raise GpumemError("a note takes either `at` or `step`, not both")
        if not 1 <= step <= len(device.steps):
            raise GpumemError(f"there is no step {step}; the recording has {len(device.steps):,}")
        return int(get_step_counters(profile).peak_event[step - 1])
    if at is None:
        return None
    event_by_label = {mark.label: mark.event for mark in reversed(device.marks)}
    event_by_label["peak"] = find_peak_event(profile) or profile.peak.event
    if device.oom_events:
        event_by_label["failure"] = device.oom_events[-1].event
    label = str(at)
    if label in event_by_label:
        return event_by_label[label]
    if label.isdecimal() and len(label) < 18 and events[0] <= int(at) <= events[-1]:
        return int(at)
    raise GpumemError(
        f"at={label[:40]!r} is not in the recording; pass an event up to {events[-1]}, "
        f"or {', '.join([*event_by_label][-6:])}"
    )
