"""Finding the files of a distributed job, and merging them into one report."""

import json
import os

import pytest
from IPython.core.interactiveshell import InteractiveShell
from IPython.utils.capture import capture_output

import gpumem_magic as gm
from gpumem_magic import api, autosave
from gpumem_magic.cli import commands
from gpumem_magic.notebook.sharing_magics import SharingMagics
from tests.support.distributed_jobs import get_findings_by_cause, write_rank_files
from tests.support.machine import ROOT


def load_rank_lists(*paths):
    return [[device.rank for device in recording.trace.devices] for recording in api.load_all(*paths).values()]


@pytest.fixture(scope="module")
def job_of_64_ranks(tmp_path_factory):
    return write_rank_files(tmp_path_factory.mktemp("job") / "run.gpumem", range(64), 64)


def test_job_loads_by_name_directory_glob_or_files(tmp_path):
    job_path = write_rank_files(tmp_path / "run[1].gpumem", range(3), 3)
    files = sorted(tmp_path.iterdir(), reverse=True)
    for paths in ([job_path], [tmp_path], [tmp_path / "*.gpumem"], files, [*files, tmp_path]):
        assert load_rank_lists(*paths) == [[0, 1, 2]]


def test_show_command_merges_rank_files(tmp_path, capsys):
    write_rank_files(tmp_path / "run[1].gpumem", range(3), 3)
    files = sorted(tmp_path.iterdir(), reverse=True)
    assert commands.main(["show", "--json", *map(str, files)]) == 0
    assert len(json.loads(capsys.readouterr().out)["devices"]) == 3


def test_load_magic_merges_rank_files(tmp_path):
    write_rank_files(tmp_path / "run[1].gpumem", range(3), 3)
    files = sorted(tmp_path.iterdir(), reverse=True)
    with capture_output():
        SharingMagics(InteractiveShell.instance()).gpumem_load(" ".join(map(str, files)))
    assert len(gm.last().trace.devices) == 3


def test_job_saved_twice_is_one_report(tmp_path):
    for job_path in ("gpumem", "run"):
        write_rank_files(tmp_path / f"{job_path}.gpumem", range(2), 2)
    assert load_rank_lists(tmp_path) == [[0, 1]]


def test_autosave_writes_only_own_rank_file(tmp_path, monkeypatch):
    monkeypatch.setattr(autosave, "INITIAL_INTERVAL_S", 0)
    monkeypatch.setenv("WORLD_SIZE", "2")
    for number in "01":
        monkeypatch.setenv("RANK", number)
        recorder = api.Recorder(None, "", {})
        with recorder as recording:
            autosave.Autosave(recorder.session, recording, tmp_path / "run.gpumem", "run")()
    assert sorted(path.name for path in tmp_path.iterdir()) == ["run.rank0.gpumem", "run.rank1.gpumem"]
    assert "its end is missing" in str(gm.load(tmp_path / "run.gpumem"))


def test_missing_ranks_are_reported(tmp_path):
    job_path = write_rank_files(tmp_path / "run.gpumem", [0, 4], 6)
    assert "Missing from this job of 6: ranks 1–3, 5." in str(gm.load(job_path))
    assert "This is rank 4 of 6" in str(gm.load(tmp_path / "run.rank4.gpumem"))


def test_other_jobs_and_stale_files_are_not_merged(tmp_path):
    write_rank_files(tmp_path / "a.gpumem", range(3), 3)
    write_rank_files(tmp_path / "a.gpumem", range(2), 3, started_s=600)
    write_rank_files(tmp_path / "b.gpumem", range(2), 2)
    write_rank_files(tmp_path / "c.gpumem", [0], 2, job="one")
    write_rank_files(tmp_path / "c.gpumem", [1], 2, job="another")
    assert load_rank_lists(tmp_path) == [[0, 1], [None], [0, 1], [None], [None]]


def test_job_name_selects_rerun_with_fewer_ranks(tmp_path):
    write_rank_files(tmp_path / "run.gpumem", range(4), 4)
    job_path = write_rank_files(tmp_path / "run.gpumem", range(2), 2, started_s=10)
    assert load_rank_lists(job_path) == [[0, 1]]
    assert load_rank_lists(tmp_path) == [[0, 1], [2, 3]]


def test_job_name_skips_stale_rank_file(tmp_path):
    write_rank_files(tmp_path / "run.gpumem", range(3), 3)
    job_path = write_rank_files(tmp_path / "run.gpumem", range(2), 3, started_s=600)
    assert [device["rank"] for device in gm.load(job_path).summary()["devices"]] == [0, 1]


def test_job_name_skips_stale_blocks_and_sorts(tmp_path):
    for number in range(2, 13):
        write_rank_files(tmp_path / f"run.block{number}.gpumem", range(2), 2, started_s=10 * number)
    job_path = write_rank_files(tmp_path / "run.gpumem", range(2), 2, started_s=200)
    for number in range(2, 11):
        write_rank_files(tmp_path / f"run.block{number}.gpumem", range(2), 2, started_s=200 + 10 * number)
    assert list(api.load_all(job_path)) == ["run", *(f"run.block{number}" for number in range(2, 11))]


def test_newer_rank_files_are_mentioned(tmp_path, capsys):
    job_path = gm.load(ROOT / "tests/data/resnet18.gpumem").save(tmp_path / "run.gpumem")
    write_rank_files(job_path, range(2), 2)
    os.utime(job_path, (0, 0))
    assert load_rank_lists(job_path) == [[None]]
    assert "run.rank*.gpumem are newer" in capsys.readouterr().err
    os.utime(job_path, (2**32, 2**32))
    gm.load(job_path)
    assert capsys.readouterr().err == ""


def test_failed_rank_leads_merged_report(tmp_path):
    write_rank_files(tmp_path / "run.gpumem", [0], 3)
    recording = gm.load(write_rank_files(tmp_path / "run.gpumem", [1, 2], 3, fixture="resnet18-oom"))
    (single_rank,) = gm.load(tmp_path / "run.rank1.gpumem").summary()["devices"]
    assert recording.summary()["devices"][1]["failures"] == single_rank["failures"]
    assert str(recording).startswith("Out of memory")
    assert str(recording).count("Cause:") == 1
    assert "The same applies to rank 2." in " ".join(str(recording).split())
    saved = recording.save(tmp_path / "whole.gpumem")
    assert gm.load(saved).summary() == recording.summary()


def test_64_ranks_give_small_output_with_one_replay(job_of_64_ranks, tmp_path):
    recording = gm.load(job_of_64_ranks)
    bundle = recording._repr_mimebundle_()
    assert len(json.dumps(bundle)) < 1_500_000
    assert bundle["text/plain"].count("Largest layers") == 1
    assert all(f"rank {number} cuda:0" in bundle["text/plain"] for number in range(64))
    assert sum("requirement" in vars(profile) for profile in recording.analysis.profiles) == 1
    assert "imbalance" not in {finding.cause for finding in recording.analysis.findings}
    (tmp_path / "cell.html").write_text(bundle["text/html"], "utf-8")
    summary = gm.load(tmp_path / "cell.html").summary()
    assert "4 most constrained of 64" in summary["caveats"][-1]
    assert "imbalance" not in get_findings_by_cause(summary)
