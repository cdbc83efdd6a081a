"""Limits the size and rendering time of the output for a job with many devices."""

import json
from dataclasses import replace
from typing import Any

from gpumem_magic.analysis.device_profile import DeviceProfile, has_many_devices, sort_by_memory_pressure
from gpumem_magic.analysis.trace_analysis import Analysis

# Limits on the packed viewer data.
MAX_CELL_VIEW_BYTES = 850_000
MAX_PAGE_VIEW_BYTES = 8_000_000

_SECONDARY_ALLOCATION_COUNT = 2_000
_MAX_EMBEDDED_DEVICES = 4
_MIN_SHARED_LENGTH = 40  # characters of JSON


def get_allocation_budget(profile: DeviceProfile, profiles: list[DeviceProfile], max_allocation_count: int) -> int:
    """Return `profile`'s part of `max_allocation_count`. With many devices, equal parts would be too small."""
    if not has_many_devices(profile.trace):
        return max_allocation_count // len(profiles)
    return max_allocation_count // 4 if profile is profiles[0] else _SECONDARY_ALLOCATION_COUNT


def deduplicate_columns(devices: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """Replace each repeated column with the index of the first device that has it.

    Replicas share most columns, but the copies are further apart than deflate's window.
    """
    first_index_by_column: dict[tuple[str, str], int] = {}

    def deduplicate(value: Any, path: str, index: int) -> Any:
        if isinstance(value, dict):
            return {key: deduplicate(item, f"{path}/{key}", index) for key, item in value.items()}
        if not isinstance(value, list) or len(text := json.dumps(value)) < _MIN_SHARED_LENGTH:
            return value
        first_index = first_index_by_column.setdefault((path, text), index)
        return value if first_index == index else {"as_device": first_index}

    return [deduplicate(device, "", index) for index, device in enumerate(devices)] if len(devices) > 1 else devices


def keep_most_constrained(analysis: Analysis) -> Analysis:
    """Reduce `analysis` to the devices that an output embeds."""
    if not has_many_devices(analysis.trace):
        return analysis
    trace, profiles = analysis.trace, sort_by_memory_pressure(analysis.profiles)[:_MAX_EMBEDDED_DEVICES]
    warning = (
        f"This copy has the {len(profiles)} most constrained of {len(trace.devices):,} devices. "
        "The job's files have them all."
    )
    reduced_trace = replace(
        trace, devices=[profile.device for profile in profiles], warnings=[*trace.warnings, warning]
    )
    return analysis._replace(trace=reduced_trace, profiles=profiles)
