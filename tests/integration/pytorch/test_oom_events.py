"""Recordings of runs that run out of memory."""

import re

import pytest
import torch
from torch import nn

import gpumem_magic as gm
from tests.support.helpers import GIB, MIB, allocate_mib, get_device_summary

OVERSIZED_MIB = 1 << 20


@pytest.fixture(scope="module")
def forward_oom(gpu):
    @gpu.with_standin(memory="2G", other="200M").run
    def result():
        model = nn.Sequential(nn.Linear(64, 1024), nn.ReLU(), nn.Linear(1024, 8192)).cuda()
        optimizer = torch.optim.SGD(model.parameters())

        def train_model():
            for row_count in (8, 8, 1 << 16):
                model(torch.ones(row_count, 64, device="cuda")).sum().backward()
                optimizer.step()

        with pytest.raises(torch.OutOfMemoryError) as error_info, gm.record() as recording:
            train_model()
        (event,) = get_device_summary(recording)["failures"]
        return {"event": event, "message": str(error_info.value), "report": str(recording)}

    return result


def test_oom_event_has_request_layer_phase_and_step(forward_oom):
    values = [forward_oom["event"][key] for key in ("requested_bytes", "layer", "phase", "step", "fatal")]
    assert values == [2 * GIB, "model.2", "forward", 3, True]


def test_oom_statistics_match_error_message(forward_oom):
    event, message = forward_oom["event"], forward_oom["message"]
    assert "Tried to allocate 2.00 GiB" in message
    assert f"{event['allocated_bytes'] / MIB:.2f} MiB is allocated by PyTorch" in message
    assert f"{event['cached_bytes'] / MIB:.2f} MiB is reserved by PyTorch but unallocated" in message
    assert f"{event['free_bytes'] / GIB:.2f} GiB is free" in message
    assert (event["context_bytes"], event["other_processes_bytes"]) == (300 * MIB, 200 * MIB)


def test_fatal_oom_is_the_report_headline(forward_oom):
    pattern = (
        r"Out of memory: one step needs 2\.\d+ GiB, and this GPU has 2.00 GiB.\n"
        r"The failure: 2.00 GiB requested in the forward pass of model.2, step 3, at \S+ line \d+"
    )
    assert re.match(pattern, forward_oom["report"])


def test_backward_oom_has_its_layer(gpu):
    @gpu.with_standin(memory="1G").run
    def event():
        model = nn.Sequential(nn.Linear(1024, 1 << 17), nn.Linear(1 << 17, 2)).cuda()
        with pytest.raises(torch.OutOfMemoryError), gm.record() as recording:
            model(torch.ones(1, 1024, device="cuda")).sum().backward()
        return get_device_summary(recording)["failures"][-1]

    assert (event["phase"], event["layer"], event["requested_bytes"]) == ("backward", "model.0", 512 * MIB)
    assert event["line"].startswith("tests/integration/pytorch/test_oom_events.py line")


def test_oom_while_moving_a_model_names_its_class(gpu):
    @gpu.with_standin(memory="1G").run
    def event():
        def build_model():
            return nn.Sequential(*(nn.Linear(8192, 8192, bias=False, device="meta") for _ in range(4)))

        with pytest.raises(torch.OutOfMemoryError), gm.record() as recording:
            build_model().to_empty(device="cuda")
        return get_device_summary(recording)["failures"][-1]

    assert event["by_layer"] == {"": 0, "Sequential.0": 256 * MIB, "Sequential.1": 256 * MIB}
    assert event["by_category"]["parameters"] == 512 * MIB


def test_caught_oom_is_listed_but_not_the_headline(gpu):
    @gpu.run
    def result():
        with gm.record() as recording:
            with pytest.raises(torch.OutOfMemoryError):
                allocate_mib(OVERSIZED_MIB)
            allocate_mib(30)
        return get_device_summary(recording)["failures"], str(recording)

    events, report = result
    assert [(event["requested_bytes"], event["fatal"]) for event in events] == [(OVERSIZED_MIB * MIB, False)]
    assert report.startswith("Peak: 30.0 MiB")
    assert "1 request ran out of memory, and the code continued" in report


def test_oom_on_an_empty_gpu_renders_every_view(gpu):
    @gpu.run
    def mime_bundle():
        with pytest.raises(torch.OutOfMemoryError), gm.record() as recording:
            allocate_mib(OVERSIZED_MIB)
        assert recording.plot()._repr_png_()
        assert recording.plot("fragmentation")._repr_png_()
        return recording._repr_mimebundle_()

    assert mime_bundle["text/plain"].startswith("Out of memory: 1024.00 GiB requested")
    assert "Out of memory" in mime_bundle["text/html"]


def test_error_in_an_oom_handler_is_reported(gpu):
    @gpu.run
    def report():
        def raise_in_handler():
            try:
                allocate_mib(OVERSIZED_MIB)
            except torch.OutOfMemoryError:
                {}["smaller batch"]

        with pytest.raises(KeyError), gm.record() as recording:
            raise_in_handler()
        return str(recording)

    assert report.startswith("Peak")
    assert "The run ended with KeyError" in report
