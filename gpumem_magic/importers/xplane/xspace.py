"""Reads memory events from an XSpace, the output of TensorFlow's profiler."""

import re
from dataclasses import dataclass, field
from itertools import repeat
from typing import Any

import numpy as np

from gpumem_magic.importers.xplane.proto_schema import compile_schema

ALLOCATION, FREE, _IGNORED = -1, -2, -3
MARKER_PREFIX = "gpumem:"

# Time in us since the epoch, ALLOCATION or FREE or a marker id, and then the values of _STATS, or None.
type Event = tuple[int, int, str, int, int, int, int, int, float, str | None, str | None]

_STATS = (
    "allocator_name", "addr", "allocation_bytes", "requested_bytes", "bytes_allocated", "bytes_available",
    "fragmentation", "tf_op", "region_type",
)  # fmt: skip
_MAX_STATS_PER_EVENT = 14
_GPU_PLANE = re.compile(r"/device:GPU:(\d{1,3})$")
_KINDS = {"MemoryAllocation": ALLOCATION, "MemoryDeallocation": FREE}

# The subset of xplane.proto that is read, with one change: a line's events are declared as one message with repeated
# fields. Protobuf then merges them into columns, which Python reads several times faster than event by event.
_SCHEMA = {
    "Space": ["1 planes Plane*"],
    "Plane": ["2 name string", "3 lines Line*", "4 events Entry*", "5 stat_names Entry*", "6 stats Stat*"],
    "Entry": ["1 key int64", "2 value Metadata"],
    "Metadata": ["2 name bytes", "5 stats Stat*"],
    "Line": ["3 timestamp_ns int64", "4 events Events"],
    "Events": ["1 metadata_id int64*", "2 offset_ps int64*", "4 stats bytes*"],
    "Stat": ["1 metadata_id int64", "2 real double", "3 natural uint64", "4 whole int64", "5 text string",
             "6 data bytes", "7 reference uint64"],
}  # fmt: skip
_get_message_class = compile_schema(_SCHEMA)


@dataclass(frozen=True)
class XSpace:
    events: list[Event]  # sorted by time
    xla_modules: dict[str, bytes]  # serialised HloProtos, by name
    gpu_stats: dict[int, dict[str, Any]] = field(default_factory=dict)  # the stats of each GPU that was traced


def parse_xspace(content: bytes) -> XSpace:
    planes = {plane.name: plane for plane in _get_message_class("Space").FromString(content).planes}
    environment = _read_stats(planes["Task Environment"]) if "Task Environment" in planes else {}
    start_ns = start if isinstance(start := environment.get("profile_start_time"), int) else 0
    modules = {
        entry.value.name.decode(errors="replace"): stat.data
        for entry in (planes["/host:metadata"].events if "/host:metadata" in planes else ())
        for stat in entry.value.stats
        if stat.data
    }
    gpu_stats = {
        int(match[1]): _read_stats(plane) for name, plane in planes.items() if (match := _GPU_PLANE.match(name))
    }
    return XSpace(_read_events(planes["/host:CPU"], start_ns) if "/host:CPU" in planes else [], modules, gpu_stats)


def _read_stats(plane: Any) -> dict[str, Any]:
    names = _read_names(plane.stat_names)
    return {names.get(stat.metadata_id, ""): stat.text or _get_number(stat) for stat in plane.stats}


class _StatCodes(dict[bytes, int]):
    """Interns serialized stats. Training is repetitive, so few need decoding. Code 0 is an absent stat."""

    def __init__(self, names: dict[int, str]) -> None:
        self.columns, self.decoded = [-1], list[Any]([None])
        self._read_names = names
        self._column_by_id = {key: _STATS.index(name) for key, name in names.items() if name in _STATS}
        self._parse_stat = _get_message_class("Stat").FromString

    def __missing__(self, raw: bytes) -> int:
        stat, code = self._parse_stat(raw), 0
        if stat.metadata_id in self._column_by_id:
            value = self._read_names[stat.reference] if stat.reference else stat.text
            code = len(self.decoded)
            self.columns.append(self._column_by_id[stat.metadata_id])
            self.decoded.append(None if value == "(null)" else value or _get_number(stat))
        self[raw] = code
        return code


def _get_number(stat: Any) -> float | None:
    return None if stat.HasField("text") else stat.whole or stat.natural or stat.real or 0


def _read_events(plane: Any, start_ns: int) -> list[Event]:
    names = _read_names(plane.events)
    kind_by_id = {}
    for key, name in names.items():
        marker_id = name.removeprefix(MARKER_PREFIX)
        kind_by_id[key] = int(marker_id) if marker_id != name and marker_id.isdecimal() else _KINDS.get(name, _IGNORED)
    codes = _StatCodes(_read_names(plane.stat_names))
    line_columns = [columns for line in plane.lines if (columns := _read_line_columns(line, kind_by_id, codes))]
    if not line_columns:
        return []
    time_ns, kind, stats = (np.concatenate(column) for column in zip(*line_columns, strict=True))
    order = np.argsort(time_ns, kind="stable")
    values = np.array(codes.decoded, dtype=object)[stats[order].T].tolist()
    return list(zip(((time_ns[order] + start_ns) // 1000).tolist(), kind[order].tolist(), *values, strict=True))


def _read_line_columns(line: Any, kind_by_id: dict[int, int], codes: _StatCodes) -> tuple[Any, Any, Any] | None:
    events = line.events
    kind = np.fromiter(map(kind_by_id.get, events.metadata_id[:], repeat(_IGNORED)), np.int64)
    is_relevant = kind != _IGNORED
    if not is_relevant.any():
        return None
    kind, time_ns = (
        kind[is_relevant],
        line.timestamp_ns + np.array(events.offset_ps[:], dtype=np.int64)[is_relevant] // 1000,
    )
    code = np.fromiter(map(codes.__getitem__, events.stats[:]), np.int64, len(events.stats))
    column = np.array(codes.columns)[code]
    # Each memory event's stats begin with the allocator's name, which no other event has.
    event_starts, memory_rows = np.flatnonzero(column == 0), np.flatnonzero(kind < 0)
    if len(event_starts) != len(memory_rows):
        raise ValueError("the profile's memory events have an unknown layout")
    stats = np.zeros((len(kind), len(_STATS)), dtype=np.int64)
    if len(event_starts):
        stat_indexes = np.flatnonzero(column[event_starts[0] :] >= 0) + event_starts[0]
        event_indexes = np.searchsorted(event_starts, stat_indexes, side="right") - 1
        is_in_event = stat_indexes - event_starts[event_indexes] < _MAX_STATS_PER_EVENT
        stats[memory_rows[event_indexes[is_in_event]], column[stat_indexes[is_in_event]]] = code[
            stat_indexes[is_in_event]
        ]
    return time_ns, kind, stats


def _read_names(entries: Any) -> dict[int, str]:
    return {entry.key: entry.value.name.decode(errors="replace") for entry in entries}
