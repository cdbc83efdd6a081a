from dataclasses import replace

import numpy as np
import pytest

from gpumem_magic.trace import file
from gpumem_magic.trace.downsampling import select_events
from tests.support.importer_files import assert_export_round_trips, assert_pytorch_reads_export
from tests.support.machine import ROOT

PATHS = {path.stem: path for path in sorted((ROOT / "tests").rglob("*.gpumem"))}


@pytest.fixture(scope="module", params=[*PATHS, "downsampled", "two devices on one GPU"])
def trace(request):
    if request.param in PATHS:
        return file.read_trace(PATHS[request.param])
    stored = file.read_trace(PATHS["standin-oom-v1"])
    (device,) = stored.devices
    events = device.sampled_events.event
    is_selected = (events % 7 == 0) | np.isin(events, [oom.event for oom in device.oom_events])
    devices = [select_events(device, is_selected)] if request.param == "downsampled" else [device, device]
    return replace(stored, devices=devices)


def test_export_keeps_statistics_and_layers(trace):
    assert_export_round_trips(trace)


def test_pytorch_tools_read_export(trace):
    assert_pytorch_reads_export(trace)
