"""Verdicts, allocator settings and batch sizes, compared with reruns on smaller stand-in GPUs."""

import json
import re
import subprocess
import sys
from contextlib import suppress
from dataclasses import replace
from functools import partial

import pytest
import torch

import gpumem_magic as gm
from tests.support import reruns, workloads
from tests.support.findings import get_finding, parse_number_after
from tests.support.helpers import GIB, MIB, allocate_mib, get_device_summary
from tests.support.reruns import RerunCase, check_rerun_fits, compare_verdicts, create_torch_case, record_case

EXPANDABLE = "expandable_segments:True"
exhaustive = partial(pytest.param, marks=pytest.mark.exhaustive)


def create_batch_case(batch_size, build_workload=workloads.build_transformer):
    return create_torch_case("", partial(build_workload, batch_size=batch_size))


def create_settings_case(run_cell, settings=""):
    def prepare():
        reruns.set_allocator_settings(settings)
        return run_cell

    return RerunCase("", prepare)


@pytest.mark.parametrize(
    "case",
    [
        exhaustive(create_torch_case("lstm", workloads.build_lstm)),
        create_torch_case("prebuilt", workloads.build_mlp, is_built_earlier=True),
        create_torch_case("ragged", reruns.create_ragged_workload, steps=6),
        create_torch_case("expandable", workloads.build_transformer, settings=EXPANDABLE, is_built_earlier=True),
    ],
    ids=lambda case: case.name,
)
def test_verdicts_near_the_minimum_match_reruns(gpu, case):
    _, predicted, actual = zip(*compare_verdicts(gpu, case, (-0.04, -0.012, 0.004, 0.02)), strict=True)
    assert predicted == actual
    assert set(actual) == {False, True}


@pytest.mark.skipif(torch.__version__ < "2.16", reason="needs expandable_segments_reserve")
def test_verdicts_hold_with_several_expandable_segments(gpu):
    case = create_torch_case(
        "", workloads.build_gpt2, steps=2, settings=f"{EXPANDABLE},expandable_segments_reserve:0.25G"
    )
    assert list(compare_verdicts(gpu, case, [-0.03, 0.03])) == [(-0.03, False, False), (0.03, True, True)]


@pytest.fixture(scope="module")
def transformer_recording(gpu):
    return record_case(
        gpu, create_torch_case("", workloads.build_transformer), context="420M", other="2G", memory="16G"
    )


@pytest.fixture(
    scope="module", params=[{"limit": "700MB", "memory": "16G"}, {"memory": "700M"}], ids=["limit", "small"]
)
def oom_recording(gpu, request):
    case = create_torch_case("", workloads.build_transformer)
    return record_case(gpu, case, allow_oom=True, context="420M", **request.param)


def test_predicted_oom_matches_the_real_oom(transformer_recording, oom_recording):
    result = transformer_recording.fit("700MB")
    assert (result["fits"], result["context_bytes"]) == (False, 420 * MIB)
    (oom,) = get_device_summary(oom_recording)["failures"]
    assert result["fails_at"] == {key: oom[key] for key in ("requested_bytes", "step", "layer", "phase", "line")}
    assert oom_recording.fit("700MB")["fails_at"] == result["fails_at"]


def test_oom_run_without_projection_only_avoids_its_oom_on_a_larger_gpu(oom_recording):
    assert oom_recording.fit("T4")["outcome"] == "fits"
    truncated = gm.Recording(replace(oom_recording.trace, projection=None))
    result = truncated.fit("T4")
    assert (result["fits"], result["outcome"]) == (None, "gets_past")
    assert "Avoids this OOM on" in str(result)
    assert "Avoids this OOM: GTX 1650" in str(truncated)


def test_fit_command_prints_only_json(transformer_recording, tmp_path):
    path = transformer_recording.save(tmp_path / "run.gpumem")
    output = subprocess.check_output([sys.executable, "-m", "gpumem_magic", "fit", path, "GTX", "1660", "--json"])
    assert json.loads(output) == transformer_recording.fit("GTX 1660")


def test_fit_command_rejects_a_typo_in_one_line(transformer_recording, tmp_path):
    path = transformer_recording.save(tmp_path / "run.gpumem")
    command = [sys.executable, "-m", "gpumem_magic", "fit", path, "6GB", "--settings", "expandable_segment:True"]
    process = subprocess.run(command, capture_output=True, text=True, check=False)
    assert (process.returncode, process.stdout, process.stderr.count("\n")) == (1, "", 1)
    assert "the nearest is expandable_segments" in process.stderr


@pytest.fixture(scope="module")
def large_batch_run(gpu):
    case = create_batch_case(150)
    recording = record_case(gpu, case)
    return case, recording, int(parse_number_after("needs a GPU of", str(recording)))


def test_printed_minimum_gpu_size_matches_reruns(gpu, large_batch_run):
    case, _, min_gpu_bytes = large_batch_run
    assert check_rerun_fits(gpu, case, min_gpu_bytes)
    assert not check_rerun_fits(gpu, case, int(0.98 * min_gpu_bytes))


def test_named_gpu_verdicts_match_reruns(gpu, large_batch_run):
    case, recording, min_gpu_bytes = large_batch_run
    verdicts = get_device_summary(recording)["cards"]
    assert (verdicts["GTX 1650 4GB"], verdicts["GTX 1660 6GB"]) == ("fails", "fits")
    assert not check_rerun_fits(gpu, case, 3712 * MIB)
    assert check_rerun_fits(gpu, case, 5754 * MIB)
    assert recording.fit("GTX 1660")["spare_bytes"] == pytest.approx(5754 * MIB - min_gpu_bytes, abs=MIB)


def pin_growing_segments():
    blocks = []
    for mib in range(100, 400, 20):
        allocate_mib(mib)
        blocks.append(allocate_mib(mib // 2 + 1))


def test_recommended_setting_saves_the_reported_size(gpu):
    default_case = create_settings_case(pin_growing_segments)
    finding = get_finding(record_case(gpu, default_case).summary()["findings"], "allocator_setting")
    tuned_case = create_settings_case(pin_growing_segments, re.search(r"CONF=(\S+)", finding["fix"])[1])
    tuned_bytes = int(parse_number_after("needs a GPU of", finding["message"]))
    default_bytes = int(parse_number_after("instead of", finding["message"]))
    assert check_rerun_fits(gpu, tuned_case, tuned_bytes)
    assert not check_rerun_fits(gpu, tuned_case, int(0.98 * tuned_bytes))
    assert not check_rerun_fits(gpu, default_case, int(0.98 * default_bytes))
    assert record_case(gpu, tuned_case).summary()["findings"] == []


def test_no_setting_is_recommended_if_none_helps(gpu):
    def pin_all_segments():
        blocks = [allocate_mib(5) for _ in range(320)]
        del blocks[::2]
        allocate_mib(500)

    recording = record_case(gpu, create_settings_case(pin_all_segments), allow_oom=True, memory="2G")
    finding = recording.summary()["findings"][0]
    assert (finding["cause"], finding["saves_bytes"]) == ("fragmentation", None)
    assert "no other allocator setting avoided this OOM" in finding["fix"]
    assert not check_rerun_fits(gpu, create_settings_case(pin_all_segments, EXPANDABLE), 2 * GIB)


def test_short_recording_warns_of_a_later_oom(gpu):
    gpu = gpu.with_variables(TORCH_CUBLAS_WORKSPACE_CACHE="1")  # with these workspaces, the MLP's later steps need more
    recording = record_case(gpu, create_torch_case("", workloads.build_mlp, steps=3))
    short_run_bytes = get_device_summary(recording)["smallest_card_bytes"] + 20 * MIB
    long_run_bytes = int(parse_number_after("a long run needs", recording.fit(f"{short_run_bytes}B")["message"]))
    long_case = create_torch_case("", workloads.build_mlp, steps=30)
    assert not check_rerun_fits(gpu, long_case, short_run_bytes)
    assert check_rerun_fits(gpu, long_case, long_run_bytes)


@pytest.mark.parametrize(
    ("build_workload", "batch_sizes"),
    [
        (workloads.build_resnet, (8, 16)),
        (workloads.build_lstm, (24, 16)),
        exhaustive(workloads.build_transformer, (4, 8)),
    ],
)
def test_maximum_batch_size_matches_reruns(gpu, build_workload, batch_sizes):
    first, second = (record_case(gpu, create_batch_case(size, build_workload)) for size in batch_sizes)
    max_size = first.fit("4GB", other_batch=second)["largest_batch_size"]
    assert check_rerun_fits(gpu, create_batch_case(max_size, build_workload), 4 * GIB)
    assert not check_rerun_fits(gpu, create_batch_case(int(1.03 * max_size) + 1, build_workload), 4 * GIB)


@pytest.fixture(scope="module")
def cell_recordings(gpu, tmp_path_factory):
    """Four cells in one process. The last runs out of memory."""
    directory = tmp_path_factory.mktemp("cells")
    cases = {
        "small": create_batch_case(8),
        "repeat": create_batch_case(8),
        "other_model": create_torch_case("", workloads.build_mlp),
        "large": create_batch_case(128),
    }

    def record_cells():
        for name, case in cases.items():
            with suppress(torch.OutOfMemoryError), gm.record() as recording:
                case.prepare()()
            recording.save(directory / f"{name}.gpumem")

    gpu.with_standin(memory="2G").run(record_cells)
    return {name: gm.load(directory / f"{name}.gpumem") for name in cases}


def test_oom_cell_still_gives_a_maximum_batch_size(gpu, cell_recordings):
    max_size = cell_recordings["large"].fit("2GB", other_batch=cell_recordings["repeat"])["largest_batch_size"]
    assert check_rerun_fits(gpu, create_batch_case(max_size), 2 * GIB)
    assert not check_rerun_fits(gpu, create_batch_case(max_size + 2), 2 * GIB)


@pytest.mark.parametrize(
    ("name", "expected"), [("repeat", "do not show two batch sizes"), ("other_model", "same code")]
)
def test_unsuitable_second_recording_is_rejected(cell_recordings, name, expected):
    with pytest.raises(gm.GpumemError, match=expected):
        cell_recordings["small"].fit("2GB", other_batch=cell_recordings[name])


def test_recorded_memory_fraction_applies_to_other_gpus(gpu):
    def prepare():
        torch.cuda.set_per_process_memory_fraction(0.5)
        return partial(allocate_mib, 1000)

    case = RerunCase("", prepare)
    recording = record_case(gpu, case)
    for mib in (1990, 2010):
        assert recording.fit(f"{mib}MB")["fits"] == check_rerun_fits(gpu, case, mib * MIB) == (mib > 2000)
    assert recording.fit("1990MB", "per_process_memory_fraction:1.0")["fits"]


def test_private_pools_get_no_verdict(gpu):
    @gpu.with_standin().run
    def result():
        with gm.record() as recording, torch.cuda.use_mem_pool(torch.cuda.MemPool()):
            allocate_mib(10)
        with pytest.raises(gm.GpumemError, match="private pools"):
            recording.fit("T4")
        return str(recording), get_device_summary(recording)["smallest_card_bytes"]

    text, min_gpu_bytes = result
    assert "is unknown: it used private pools" in text
    assert min_gpu_bytes is None


@pytest.mark.parametrize("build_workload", [exhaustive(workloads.build_mlp), workloads.build_transformer])
def test_estimated_verdicts_match_reruns(gpu, build_workload):
    case, sizes_mib = create_torch_case("", build_workload, steps=2), range(400, 1000, 20)

    @gpu.without_gpu().run
    def result():
        torch.set_num_threads(1)
        gm.limit("450MB")
        with gm.record() as recording:
            workload = build_workload("cpu")
            workloads.train(workload, torch.optim.AdamW(workload.model.parameters()), 2)
        return recording.summary()["findings"][0], [recording.fit(f"{mib}MB")["fits"] for mib in sizes_mib]

    finding, verdicts = result
    assert finding["cause"] == "would_not_fit"
    assert finding["message"].startswith("Would not fit a GPU with 450.0 MiB. A request of")
    assert None in verdicts
    max_failing_mib = max(mib for mib, fits in zip(sizes_mib, verdicts, strict=True) if fits is False)
    assert not check_rerun_fits(gpu, case, max_failing_mib * MIB)
    assert check_rerun_fits(gpu, case, sizes_mib[verdicts.index(True)] * MIB)
