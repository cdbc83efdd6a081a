"""Recordings from a real GPU, compared with what PyTorch reported there."""

import json
from pathlib import Path

import pytest

import gpumem_magic as gm
from gpumem_magic.sizes import format_bytes
from tests.support.findings import get_alarm_causes
from tests.support.helpers import GIB, get_profile

DATA_DIRECTORY = Path(__file__).parents[2] / "data"
NAMES = ["resnet18", "resnet18-oom"]


def load_recording(name):
    return gm.load(DATA_DIRECTORY / f"{name}.gpumem")


def load_expected(name):
    return json.loads((DATA_DIRECTORY / f"{name}.json").read_text())


@pytest.mark.parametrize("name", NAMES)
def test_peaks_match_pytorch_counters(name):
    recording, expected = load_recording(name), load_expected(name)["counters"]
    (device,), timeline = recording.summary()["devices"], get_profile(recording).timeline
    device |= {
        "peak_allocated_bytes": timeline.allocated_bytes.max(),
        "peak_reserved_bytes": timeline.reserved_bytes.max(),
    }
    assert {key: device[key] for key in expected} == expected


@pytest.mark.parametrize("name", NAMES)
def test_recording_round_trips_and_renders(name, tmp_path):
    recording = load_recording(name)
    assert gm.load(recording.save(tmp_path / "copy.gpumem")).summary() == recording.summary()
    assert recording._repr_mimebundle_()["text/html"]


def test_optimizer_state_and_gradients_match_parameters():
    table, parameter_bytes = load_recording("resnet18").to_dataframe(), load_expected("resnet18")["parameter_bytes"]
    requested_bytes = table.groupby("category", observed=True).requested_bytes.sum()
    assert requested_bytes["optimizer"] == 2 * parameter_bytes
    assert requested_bytes["gradients"] == 3 * parameter_bytes


def test_cudnn_scratch_space_is_a_layer_temporary():
    table = load_recording("resnet18").to_dataframe()
    assert "model.layer1.0.conv1" in set(table[(table.category == "temporaries") & (table.phase == "forward")].layer)


def test_fatal_oom_matches_error_message():
    recording, message = load_recording("resnet18-oom"), load_expected("resnet18-oom")["message"]
    oom = recording.summary()["devices"][0]["failures"][-1]
    assert oom["fatal"]
    assert f"{format_bytes(oom['allocated_bytes'])} is allocated by PyTorch" in message
    assert f"{oom['free_bytes'] / GIB:.2f} GiB is free" in message
    assert str(recording).startswith(f"Out of memory: {format_bytes(oom['requested_bytes'])} requested")


def test_cudnn_retry_ooms_are_not_fatal():
    retries = load_recording("resnet18-oom").summary()["devices"][0]["failures"][:-1]
    assert {oom["fatal"] for oom in retries} == {False}


@pytest.mark.parametrize(("name", "expected"), [("resnet18", []), ("resnet18-oom", ["working_set_too_big"])])
def test_only_the_oom_run_has_an_alarm(name, expected):
    assert get_alarm_causes(load_recording(name).summary()["findings"]) == expected
