"""Selects the snapshot that a finished recording simulates."""

from traceback import walk_tb

import numpy as np

from gpumem_magic.analysis.device_profile import DeviceProfile
from gpumem_magic.backends.pytorch.simulator.loading import take_loading_snapshot
from gpumem_magic.backends.pytorch.simulator.snapshot import Driver, SnapshotCollector, StepSnapshot
from gpumem_magic.backends.pytorch.simulator.step_simulator import TorchSimulator
from gpumem_magic.backends.pytorch.simulator.step_source import StepSource, find_step_source
from gpumem_magic.backends.pytorch.simulator.weights_simulator import WeightsSimulator
from gpumem_magic.builder.sources import CodeLocation, SourceTable
from gpumem_magic.capture.exceptions import iter_exception_chain
from gpumem_magic.capture.simulator import StepSimulator
from gpumem_magic.trace.model import Trace


def create_simulator(
    collector: SnapshotCollector, trace: Trace, sources: SourceTable, error: BaseException | None
) -> StepSimulator | None:
    devices = {device.name: device for device in trace.devices if device.source == "measured"}
    snapshots = [snapshot for snapshot in collector.snapshots.values() if str(snapshot.device) in devices]
    failed_device = next((each for each in devices.values() if any(oom.is_fatal for oom in each.oom_events)), None)
    if failed_device and error:
        if failed_device.framework != "pytorch":
            return None
        if loading := take_loading_snapshot(error, failed_device.name):
            return WeightsSimulator(*loading, trace, failed_device, sources)
        locations = {
            (frame.f_code.co_filename, line_number)
            for cause in iter_exception_chain(error)
            for frame, line_number in walk_tb(cause.__traceback__)
        }
        latest_first = sorted(snapshots, key=lambda each: each is collector.last_snapshot)[::-1]
        candidates = (each for each in latest_first if str(each.device) == failed_device.name)
        selected = next((each for each in candidates if _contains_failure(each, locations)), None)
    else:
        selected = snapshots[0] if len(snapshots) == 1 else _find_peak_snapshot(snapshots, trace)
    if selected is None:
        return None
    step_snapshots = [each for each in snapshots if each is selected or _is_same_step(each, selected)]
    lines = {each.step_location[1]: each for each in step_snapshots if each.step_location}
    first = lines[min(lines)] if lines else selected
    return TorchSimulator(first, set(lines), trace, devices[str(first.device)], sources)


def _find_source(snapshot: StepSnapshot) -> StepSource | None:
    location = snapshot.step_location
    return find_step_source(*location, returns_loss=snapshot.driver != Driver.USER) if location else None


def _contains_failure(snapshot: StepSnapshot, locations: set[CodeLocation]) -> bool:
    if snapshot.driver != Driver.USER or not (source := _find_source(snapshot)):
        file, line_number = snapshot.setup_location or snapshot.locations[0]
        return (file.filename, line_number) in locations
    nodes = [*([source.loop] if source.loop else []), *source.statements, *source.tail]
    lines = range(nodes[0].lineno, max(node.end_lineno or 0 for node in nodes) + 1)
    return any(filename == source.file.filename and line_number in lines for filename, line_number in locations)


def _is_same_step(snapshot: StepSnapshot, other: StepSnapshot) -> bool:
    """Whether both calls are in one iteration of a loop, or the statements of one contain the other."""
    sources = _find_source(snapshot), _find_source(other)
    if not (sources[0] and sources[1]) or sources[0].file.filename != sources[1].file.filename:
        return False
    first, second = sources[0], sources[1]
    if first.loop or second.loop:
        return bool(first.loop and second.loop and first.loop.lineno == second.loop.lineno)
    return first.statements[-1].end_lineno == second.statements[-1].end_lineno


def _find_peak_snapshot(snapshots: list[StepSnapshot], trace: Trace) -> StepSnapshot | None:
    """Prefer the snapshot whose layers hold the most memory at the peak, and then one that trains."""
    peaks = (
        {device.name: DeviceProfile(trace, device).peak.allocations for device in trace.devices} if snapshots else {}
    )

    def get_rank(snapshot: StepSnapshot) -> tuple[int, bool]:
        allocations = peaks[str(snapshot.device)]
        return int(allocations.size_bytes[np.isin(allocations.layer, snapshot.layers)].sum()), snapshot.is_grad_enabled

    return max(reversed(snapshots), key=get_rank, default=None)
