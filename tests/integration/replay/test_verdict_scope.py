"""Verdicts near a named GPU's capacity, for runs that ended early, and for ROCm."""

import re
from contextlib import suppress
from dataclasses import replace

import pytest
import torch

import gpumem_magic as gm
from gpumem_magic.report.html_output import render_page
from gpumem_magic.report.markdown import render_markdown
from tests.support.helpers import allocate_mib, get_device_summary


def record_to_file(machine, path, run_cell, **options):
    def record_and_save():
        with suppress(Exception, KeyboardInterrupt), gm.record(**options) as recording:
            run_cell()
        recording.save(path)

    machine.run(record_and_save)
    return gm.load(path)


def assert_nothing_fits(recording):
    report, analysis = recording.fit("T4"), recording.analysis
    assert [device["fits"] for device in report["devices"]] == [None] * len(report["devices"])
    assert report["spare_bytes"] is None
    assert not any("fits" in device["cards"].values() for device in recording.summary()["devices"])
    panel = recording.what_if()
    panel.card.value = "T4 16GB"
    for text in (str(recording), str(report), render_markdown(analysis), repr(panel), panel.children[2].value):
        assert not any(fragment in text for fragment in ("Fits", "Should fit", "The run needs a GPU")), text
    assert "Fits:" not in render_page(analysis)


@pytest.mark.parametrize("block_count", [208, 210])
def test_t4_verdict_matches_a_rerun_with_colab_memory(gpu, tmp_path, block_count):
    def allocate():
        with suppress(torch.OutOfMemoryError):
            return bool([allocate_mib(70) for _ in range(block_count)])
        return False

    recording = record_to_file(gpu.with_standin(memory="24G"), tmp_path / "run.gpumem", allocate)
    assert recording.fit("T4")["fits"] == gpu.with_standin(memory="14913M").run(allocate) == (block_count == 208)


@pytest.mark.parametrize(
    ("mib", "expected_names"),
    [(1000, []), (90_000, ["RTX PRO 6000 96GB"]), (120_000, ["RTX PRO 6000 96GB", "H200 141GB"])],
)
def test_larger_gpus_are_listed_only_until_one_fits(gpu, tmp_path, mib, expected_names):
    verdicts = get_device_summary(
        record_to_file(gpu.with_standin(memory="180G"), tmp_path / "r.gpumem", lambda: allocate_mib(mib))
    )["cards"]
    assert list(verdicts)[8:] == expected_names
    assert list(verdicts.values())[-1] == "fits"


@pytest.mark.parametrize("error_type", [NameError, KeyboardInterrupt, MemoryError])
def test_run_that_ended_in_an_error_fits_nothing(gpu, tmp_path, error_type):
    def run_cell():
        allocate_mib(5000)
        raise error_type

    recording = record_to_file(gpu.with_standin(), tmp_path / "run.gpumem", run_cell)
    assert_nothing_fits(recording)
    assert (recording.fit("T4")["outcome"], recording.fit("GTX 1650")["outcome"]) == ("incomplete", "fails")
    assert "Too small: GTX 1650 4GB\nNo verdict: GTX 1660 6GB" in str(recording)
    with pytest.raises(gm.GpumemError, match="neither recording is of a finished run"):
        recording.fit("T4", other_batch=recording, batch_sizes=(1, 2))


def test_oom_on_one_device_leaves_no_fit_on_another(gpu, tmp_path):
    machine = gpu.with_standin(gpus=2, memory="2G")
    recording = record_to_file(
        machine, tmp_path / "run.gpumem", lambda: (allocate_mib(10, "cuda:1"), allocate_mib(3000, "cuda:0"))
    )
    assert_nothing_fits(recording)
    assert [device["outcome"] for device in recording.fit("T4")["devices"]] == ["gets_past", "incomplete"]


def test_estimate_that_ended_in_an_error_fits_no_limit(gpu, tmp_path):
    def run_cell():
        torch.nn.Linear(512, 512)(torch.ones(64, 512)).sum().backward()

    finished = record_to_file(gpu.without_gpu(), tmp_path / "finished.gpumem", run_cell, limit="6GB")
    failed = record_to_file(gpu.without_gpu(), tmp_path / "failed.gpumem", lambda: (run_cell(), 1 / 0), limit="6GB")
    assert "would_fit" in [finding["cause"] for finding in finished.summary()["findings"]]
    assert_nothing_fits(failed)
    assert_nothing_fits(gm.Recording(replace(finished.trace, is_partial=True)))


def test_amd_gpu_gets_sizes_but_no_nvidia_verdicts(gpu, tmp_path):
    machine = gpu.with_standin(name="AMD Instinct MI300X")
    by_name = record_to_file(machine, tmp_path / "run.gpumem", lambda: allocate_mib(1000))
    trace = by_name.trace
    by_flag = gm.Recording(replace(trace, devices=[replace(trace.devices[0], gpu_name="", is_rocm=True)]))
    for recording in (by_name, by_flag):
        assert get_device_summary(recording)["cards"] == {}
        assert "T4" not in str(recording) + render_markdown(recording.analysis)
        assert len(recording.what_if().card.options) == 1
        with pytest.raises(gm.GpumemError, match="recorded on ROCm"):
            recording.fit("T4")
        assert (recording.fit("1GB")["fits"], recording.fit("2GB")["fits"]) == (False, True)


def test_nvidia_budget_cannot_be_checked_on_amd_gpu(gpu):
    @gpu.with_standin(name="AMD Instinct MI300X").run
    def message():
        with pytest.raises(gm.BudgetError) as raised, gm.record(budget="T4"):
            allocate_mib(1)
        return str(raised.value)

    assert re.search(r"could not be checked.*ROCm", message)
