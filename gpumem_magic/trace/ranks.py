"""Merges the traces of a distributed job's ranks into one."""

import hashlib
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import replace
from itertools import groupby

import numpy as np

from gpumem_magic.trace.model import Device, Layer, Note, OomEvent, Projection, Rank, SourceLine, Trace
from gpumem_magic.trace.table import Column

_CLOCK_TOLERANCE_S = 30
_MAX_LISTED_RANGES = 8
_SIGTERM_ERROR = "Terminated"


def is_same_job(first: Rank, second: Rank) -> bool:
    """A rerun can have the same `job_digest`, so the times must overlap too: a killed rank leaves its stale file."""
    gap_s = max(first.started_s, second.started_s) - min(first.ended_s, second.ended_s)
    has_same_launcher = (first.job_digest, first.world_size) == (second.job_digest, second.world_size)
    return has_same_launcher and first.index != second.index and gap_s <= _CLOCK_TOLERANCE_S


def format_ranks(ranks: Iterable[int]) -> str:
    """Return text such as "ranks 0–3, 7"."""
    ordered = sorted(set(ranks))
    runs = [[rank for _, rank in run] for _, run in groupby(enumerate(ordered), lambda pair: pair[1] - pair[0])]
    listed = ", ".join(f"{run[0]}–{run[-1]}" if len(run) > 1 else str(run[0]) for run in runs[:_MAX_LISTED_RANGES])
    text = f"ranks {listed}" if len(ordered) > 1 else f"rank {listed}"
    omitted_count = sum(map(len, runs[_MAX_LISTED_RANGES:]))
    return f"{text} and {omitted_count:,} more" if omitted_count else text


def merge_ranks(traces_by_rank: dict[int, Trace], world_size: int) -> Trace:
    traces_by_rank = dict(sorted(traces_by_rank.items()))
    traces = traces_by_rank.values()
    tables = _MergedTables()
    devices, notes, cell_lines = list[Device](), list[Note](), list[int]()
    root_cause, projection = min(traces, key=_get_cause_order), None
    for rank, trace in traces_by_rank.items():
        layer_map, line_map, stack_map = tables.add_trace(trace)
        if trace is root_cause and trace.projection:
            projection = _remap_projection(trace.projection, rank, layer_map, stack_map)
        devices += [_remap_device(device, rank, layer_map, stack_map) for device in trace.devices]
        notes += [_remap_note(note, rank) for note in trace.notes]
        cell_lines = cell_lines or [line_map[line] for line in trace.cell_lines]
    return replace(
        root_cause,
        devices=devices,
        layers=tables.layers,
        lines=list(tables.line_indexes),
        stacks=[list(stack) for stack in tables.stack_indexes],
        cell_lines=cell_lines,
        id=hashlib.sha256(ascii([trace.id for trace in traces]).encode()).hexdigest()[:12],
        notes=notes,
        warnings=list(_merge_warnings(traces_by_rank, world_size)),
        rank=None,
        projection=projection,
    )


def _get_cause_order(trace: Trace) -> tuple[bool, ...]:
    """The root cause sorts first. One rank's error ends the others, with a signal or a broken connection."""
    return not _has_oom(trace), not trace.error, trace.error == _SIGTERM_ERROR, not trace.projection


class _MergedTables:
    """The deduplicated layers, lines and stacks of several traces."""

    def __init__(self) -> None:
        self.layers: list[Layer] = []
        self.line_indexes: dict[SourceLine, int] = {}
        self.stack_indexes: dict[tuple[int, ...], int] = {}
        self._layer_indexes: dict[str, int] = {}

    def add_trace(self, trace: Trace) -> tuple[Column, list[int], Column]:
        """Return the merged index of each layer, line and stack of `trace`."""
        for layer in trace.layers:
            if self._layer_indexes.setdefault(layer.name, len(self.layers)) == len(self.layers):
                self.layers.append(layer)
        line_map = [self.line_indexes.setdefault(line, len(self.line_indexes)) for line in trace.lines]
        stacks = (tuple(line_map[line] for line in stack) for stack in trace.stacks)
        stack_map = [self.stack_indexes.setdefault(stack, len(self.stack_indexes)) for stack in stacks]
        layer_map = [self._layer_indexes[layer.name] for layer in trace.layers]
        return np.array(layer_map, np.int64), line_map, np.array(stack_map, np.int64)


def _remap_device(device: Device, rank: int, layer_map: Column, stack_map: Column) -> Device:
    def remap_oom_event(oom: OomEvent) -> OomEvent:
        requests = [replace(request, layer=int(layer_map[request.layer])) for request in oom.layer_requests]
        return replace(oom, layer=int(layer_map[oom.layer]), stack=int(stack_map[oom.stack]), layer_requests=requests)

    allocations, graphs = device.allocations, device.autograd_graphs
    return replace(
        device,
        name=_qualify_device_name(device.name, rank),
        rank=rank,
        allocations=replace(allocations, layer=layer_map[allocations.layer], stack=stack_map[allocations.stack]),
        autograd_graphs=replace(graphs, layer=layer_map[graphs.layer], stack=stack_map[graphs.stack]),
        oom_events=list(map(remap_oom_event, device.oom_events)),
    )


def _remap_projection(projection: Projection, rank: int, layer_map: Column, stack_map: Column) -> Projection:
    device = projection.simulated_device
    return replace(
        projection,
        device=_qualify_device_name(projection.device, rank),
        simulated_device=device and _remap_device(device, rank, layer_map, stack_map),
    )


def _qualify_device_name(device_name: str, rank: int) -> str:
    return f"rank {rank} {device_name}"


def _remap_note(note: Note, rank: int) -> Note:
    location = " · ".join(filter(None, [f"rank {rank}", note.location]))
    return replace(note, location=location, device=note.device and _qualify_device_name(note.device, rank))


def _has_oom(trace: Trace) -> bool:
    has_fatal_oom = any(oom.is_fatal for device in trace.devices for oom in device.oom_events)
    return has_fatal_oom or trace.host_request_bytes is not None or bool(trace.failed_library)


def _merge_warnings(traces_by_rank: dict[int, Trace], world_size: int) -> Iterator[str]:
    if missing_ranks := set(range(world_size)) - traces_by_rank.keys():
        yield (
            f"Missing from this job of {world_size:,}: {format_ranks(missing_ranks)}. "
            "A rank that is killed leaves no file, and a rank on another machine writes its file there."
        )
    ranks_by_warning: dict[str, list[int]] = defaultdict(list)
    errors_differ = len({trace.error for trace in traces_by_rank.values()}) > 1
    for rank, trace in traces_by_rank.items():
        warnings = []
        if trace.error and errors_differ:
            warnings.append("Stopped by SIGTERM." if trace.error == _SIGTERM_ERROR else f"Ended with {trace.error}.")
        if not trace.devices:
            warnings.append("No GPU memory was used.")
        for warning in warnings + trace.warnings:
            ranks_by_warning[warning].append(rank)
    for warning, ranks in ranks_by_warning.items():
        yield warning if len(ranks) == len(traces_by_rank) else f"On {format_ranks(ranks)}: {warning}"
