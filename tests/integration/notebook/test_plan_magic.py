"""The projection and the plan in `%%gpumem`, and `%gpumem_plan`."""

import pytest

import gpumem_magic as gm
from gpumem_magic.importers.notebook import read_html_traces
from tests.support.helpers import MIB

SETUP = """
import torch
from torch import nn
blocks = [nn.Sequential(nn.Linear(256, 1024), nn.GELU(), nn.Linear(1024, 256)) for _ in range(4)]
model = nn.Sequential(*blocks).cuda()
optimizer = torch.optim.Adam(model.parameters())
"""
LOOP = """
for step in range(3):
    inputs = torch.randn(64, 512, 256, device="cuda")
    loss = model(inputs).square().mean()
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
"""
# Delays the search until the test has interrupted it.
BLOCK_SEARCH = """
import time
from gpumem_magic.planning.search import PlanSearch
find_plans = PlanSearch.find_plans
PlanSearch.find_plans = lambda _search: (print("searching", flush=True), time.sleep(60))
"""
MAGIC = "%%gpumem --limit 1200MiB"


@pytest.fixture(scope="module")
def directory(tmp_path_factory):
    return tmp_path_factory.mktemp("plans")


@pytest.fixture(scope="module")
def kernel(gpu, directory):
    with gpu.start_kernel(directory) as kernel:
        assert kernel.run(SETUP).status == "ok"
        yield kernel


@pytest.fixture(scope="module")
def failed_cell(kernel):
    return kernel.run(f"{MAGIC} --name failed --save failed.gpumem{LOOP}")


def list_outputs(cell):
    """Return each displayed bundle and each update, in order."""
    messages = (message for message in cell.messages if message["msg_type"].endswith("display_data"))
    return [message["content"]["data"] for message in messages]


def list_reports(cell):
    return [trace for bundle in list_outputs(cell) for trace in read_html_traces(bundle.get("text/html", ""))]


def has_progress_bar(cell):
    return any(bundle.get("text/html", "").startswith("<progress") for bundle in list_outputs(cell))


def test_report_is_updated_with_projection_and_plan(failed_cell):
    measured, projected, planned = list_reports(failed_cell)
    assert measured.projection is None
    assert projected.projection.simulated_device
    assert projected.projection.plan_set is None
    assert planned.projection.plan_set.plans
    assert has_progress_bar(failed_cell)
    assert read_html_traces(failed_cell.report["text/html"])[0].projection.plan_set
    assert (failed_cell.status, failed_cell.printed) == ("error", "")


def test_saved_file_has_the_plan_and_later_notes(kernel, failed_cell, directory):
    kernel.run("%gpumem_note --of failed too large")
    trace = gm.load(directory / "failed.gpumem").trace
    assert trace.projection.plan_set == list_reports(failed_cell)[-1].projection.plan_set
    assert [note.text for note in trace.notes] == ["too large"]
    assert not list(directory.glob("*backup*"))


@pytest.mark.usefixtures("failed_cell")
def test_plan_magic_shows_plans_for_another_size(kernel):
    cell = kernel.run("%gpumem_plan 1 GiB --of failed")
    assert has_progress_bar(cell)
    assert "Plan 1: batch size" in cell.report["text/plain"]
    assert "<code>" in cell.report["text/html"]
    assert "fits unchanged" in kernel.run("%gpumem_plan T4 --of failed").report["text/plain"]
    assert "The largest batch size that fits" in kernel.run("%gpumem_fit 2GB --of failed --largest-batch").printed
    assert kernel.complete("%gpumem_plan T4 --of fai") == ["%gpumem_plan T4 --of failed"]


def test_interrupt_keeps_the_report_and_the_oom(kernel):
    kernel.run(BLOCK_SEARCH)
    cell = kernel.run(f"{MAGIC}{LOOP}", interrupt_on="searching")
    kernel.run("PlanSearch.find_plans = find_plans")
    assert [error["ename"] for error in cell.get_contents("error")] == ["OutOfMemoryError"]
    assert read_html_traces(cell.report["text/html"])[0].projection.simulated_device
    assert "interrupted; %gpumem_plan" in cell.printed
    assert "Plan 1:" in kernel.run("%gpumem_plan").report["text/plain"]


def test_no_simulate_option_turns_simulation_off(kernel):
    cell = kernel.run(f"{MAGIC} --no-simulate{LOOP}")
    assert [trace.projection for trace in list_reports(cell)] == [None]
    assert not has_progress_bar(cell)
    assert "UsageError: this recording cannot be simulated: it was recorded with" in kernel.run("%gpumem_plan").printed


def test_usage_error_does_not_retain_the_memory_of_an_oom(kernel):
    kernel.run(f"{MAGIC} --quiet{LOOP}")
    assert "UsageError" in kernel.run("%gpumem_plan nonsense").printed
    assert int(kernel.run("%gpumem --quiet torch.cuda.memory_allocated()").value) < 100 * MIB


def test_widget_report_gets_the_plan(kernel):
    cell = kernel.run(f"{MAGIC} --widget{LOOP}")
    assert "application/vnd.jupyter.widget-view+json" in cell.report
    assert "Plan: batch size" in cell.report["text/plain"]
