"""Argument and state errors of Recording's methods."""

import pytest
import traitlets

import gpumem_magic as gm
from tests.support.machine import ROOT


@pytest.fixture(scope="module")
def recording():
    return gm.load(ROOT / "tests/data/standin-oom-v1.gpumem")


def test_plot_rejects_unknown_device(recording):
    with pytest.raises(gm.GpumemError, match="has cuda:0, not 'cuda:5'"):
        recording.plot(device="cuda:5")


def test_plot_rejects_unknown_grouping(recording):
    with pytest.raises(ValueError, match="by must be"):
        recording.plot(by="color")


def test_note_rejects_both_at_and_step(recording):
    with pytest.raises(gm.GpumemError, match="either `at` or `step`"):
        recording.note("here", at="failure", step=1)


def test_fit_rejects_size_without_unit(recording):
    with pytest.raises(gm.SizeError, match="as in 6442450944B;"):
        recording.fit(6 << 30)


def test_widget_rejects_unknown_device(recording):
    with pytest.raises(traitlets.TraitError, match="has cuda:0"):
        recording.widget().device = "cuda:5"


def test_unfinished_recording_cannot_be_read():
    with pytest.raises(gm.GpumemError, match="once its `with` block has ended"):
        gm.Recording().summary()


def test_last_rejects_unknown_name():
    with pytest.raises(gm.GpumemError, match="no recording is named 'missing'"):
        gm.last("missing")
