"""The overview of a multi-device recording: one row for each device or rank, most constrained first."""

from dataclasses import dataclass
from html import escape
from typing import Any

from gpumem_magic.analysis.device_profile import DeviceProfile, sort_by_memory_pressure
from gpumem_magic.report.headline import Headline
from gpumem_magic.sizes import format_bytes

DEVICE_ROWS_TITLE = "Peak allocated, most constrained first"

_MAX_DETAILED_DEVICES = 2
_BAR_WIDTH = 20  # characters


@dataclass(frozen=True)
class DeviceRow:
    name: str
    peak_bytes: int
    description: str
    headline: Headline


def build_device_rows(profiles: list[DeviceProfile]) -> list[DeviceRow]:
    """Return no rows for a single device."""
    if len(profiles) < 2:
        return []
    rows = []
    for profile in sort_by_memory_pressure(profiles):
        headline = Headline.from_profile(profile)
        description = f"{format_bytes(profile.peak_reserved_bytes)} reserved"
        if profile.capacity_bytes:
            description += f" of {format_bytes(profile.capacity_bytes)}"
        if profile.other_processes_bytes:
            description += f", other processes {format_bytes(profile.other_processes_bytes)}"
        if headline.is_oom:
            description += ", out of memory"
        rows.append(DeviceRow(profile.device.name, profile.peak_allocated_bytes, description, headline))
    return rows


def select_detailed_profiles(profiles: list[DeviceProfile]) -> list[DeviceProfile]:
    """Return the devices that a static report details. Ranks are similar, so the most constrained represents all."""
    shows_all = len(profiles) <= _MAX_DETAILED_DEVICES and all(profile.device.rank is None for profile in profiles)
    return sort_by_memory_pressure(profiles)[: None if shows_all else 1]


def format_device_rows(profiles: list[DeviceProfile]) -> list[str]:
    """Return one paragraph, or none for a single device."""
    if not (rows := build_device_rows(profiles)):
        return []
    name_width, max_bytes = max(len(row.name) for row in rows), _get_max_peak_bytes(rows)
    lines = [DEVICE_ROWS_TITLE]
    for row in rows:
        bar = ("#" * -(-_BAR_WIDTH * row.peak_bytes // max_bytes)).ljust(_BAR_WIDTH, ".")
        lines.append(f"{format_bytes(row.peak_bytes):>12}  {bar}  {row.name:<{name_width}}  {row.description}")
    return ["\n".join(lines)]


def render_device_rows_html(profiles: list[DeviceProfile]) -> str:
    """The bars are <progress> elements, because HTML sanitizers remove most styles."""
    if not (rows := build_device_rows(profiles)):
        return ""
    align, max_bytes = ' style="text-align:left"', _get_max_peak_bytes(rows)
    body = "".join(
        f'<tr><td{align}>{escape(row.name)}</td><td><progress value="{row.peak_bytes}" max="{max_bytes}">'
        f"</progress></td><td>{format_bytes(row.peak_bytes)}</td><td{align}>{escape(row.description)}</td></tr>"
        for row in rows
    )
    return (
        f'<table><thead><tr><th colspan="4"{align}>{DEVICE_ROWS_TITLE}</th></tr></thead><tbody>{body}</tbody></table>'
    )


def serialize_device_rows(profiles: list[DeviceProfile]) -> list[dict[str, Any]]:
    rows = build_device_rows(profiles)
    bar_bytes = [sum(part.size_bytes for part in row.headline.parts) for row in rows]
    scale_bytes = max([_get_max_peak_bytes(rows), *bar_bytes])  # shared, so that the bars are comparable
    return [
        {
            "name": row.name,
            "peak_bytes": row.peak_bytes,
            "words": row.description,
            "is_failure": row.headline.is_oom,
            "parts": [part.to_json() for part in row.headline.parts],
            "whole_bytes": scale_bytes,
        }
        for row in rows
    ]


def _get_max_peak_bytes(rows: list[DeviceRow]) -> int:
    return max([1, *(row.peak_bytes for row in rows)])
