"""Select the events to keep when a recording must be made smaller."""

from dataclasses import replace

import numpy as np

from gpumem_magic.analysis.device_profile import DeviceProfile
from gpumem_magic.trace.downsampling import find_bucket_peaks, select_events
from gpumem_magic.trace.model import Device

MAX_OOM_EVENT_COUNT = 50

_MIN_BUCKET_COUNT, _MAX_BUCKET_COUNT = 8, 1024


def downsample_device(profile: DeviceProfile, required_events: list[int], max_allocation_count: int) -> Device:
    """Keep all events near the start, the end, the peak and the fatal OOM, and each bucket's peak in between."""
    device, timeline, events = profile.device, profile.timeline, profile.timeline.event
    if len(device.allocations) <= max_allocation_count:
        return device
    device = replace(device, oom_events=device.oom_events[-MAX_OOM_EVENT_COUNT:])
    is_required = np.isin(events, required_events + [oom.event for oom in device.oom_events])
    for event in (events[0], profile.peak.event, profile.focus.event, events[-1]):
        is_required |= abs(events - event) <= max_allocation_count // 6
    is_required[timeline.reserved_bytes.argmax()] = True
    bucket_count = _MAX_BUCKET_COUNT
    while True:
        is_selected = is_required.copy()
        is_selected[find_bucket_peaks(timeline.allocated_bytes, bucket_count)] = True
        downsampled = select_events(device, is_selected)
        if len(downsampled.allocations) <= max_allocation_count or bucket_count == _MIN_BUCKET_COUNT:
            return downsampled
        scale = min(0.7, max_allocation_count / len(downsampled.allocations))
        bucket_count = max(_MIN_BUCKET_COUNT, int(bucket_count * scale))
