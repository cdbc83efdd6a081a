"""Snapshots and profiles from real GPUs."""

from pathlib import Path

import pytest

from gpumem_magic import Recording, load
from gpumem_magic.importers.torch_snapshot.safe_pickle import is_pickle
from gpumem_magic.importers.xplane.importer import is_profile, read_profile
from tests.support.importer_files import (
    CORPUS,
    CORPUS_CASES,
    export_snapshot,
    get_alarm_causes,
    get_memory_stats,
    load_snapshot,
    render_all_views,
)

pytestmark = pytest.mark.needs_corpus


@pytest.fixture(scope="module", params=CORPUS_CASES, ids=lambda case: Path(case["file"]).stem)
def case(request):
    return request.param


@pytest.fixture(scope="module")
def trace(case):
    content = (CORPUS / case["file"]).read_bytes()
    return read_profile(content) if case["file"].endswith(".pb") else load_snapshot(content)


@pytest.fixture(scope="module")
def summary(trace):
    return Recording(trace).summary()


def test_format_is_detected(case):
    head, is_xplane_file = (CORPUS / case["file"]).read_bytes()[:64], case["file"].endswith(".pb")
    assert (is_profile(head), is_pickle(head)) == (is_xplane_file, not is_xplane_file)


def test_statistics_match_expected(case, summary):
    devices = {device["device"]: device for device in summary["devices"]}
    actual = {name: {key: devices[name][key] for key in expected} for name, expected in case["devices"].items()}
    assert actual == case["devices"]
    assert summary["source"] == "imported"


def test_only_real_ooms_raise_alarms(case, trace):
    assert get_alarm_causes(trace) == (["working_set_too_big", "imbalance"] if "real oom" in case["shows"] else [])


def test_user_name_is_masked(trace):
    assert "someone" not in repr((trace.layers, trace.lines))


def test_saved_copy_has_same_summary(trace, summary, tmp_path):
    assert load(Recording(trace).save(tmp_path / "copy.gpumem")).summary() == summary


def test_export_has_same_statistics(trace):
    assert get_memory_stats(load_snapshot(export_snapshot(trace))) == get_memory_stats(trace)


def test_all_views_render(trace):
    assert all(render_all_views(trace))
