import pytest

import gpumem_magic as gm
from tests.support.machine import ROOT
from tests.support.random_traces import LAYER_NAMES, build_trace


@pytest.fixture(scope="module")
def recording():
    return gm.load(ROOT / "tests/data/standin-oom-v1.gpumem")


@pytest.mark.parametrize("by", ["layer", "category", "line"])
def test_timeline_bands_sum_to_peak(recording, by):
    (plot,) = recording.plot(by=by).axes
    bands = [collection for collection in plot.collections if collection.get_label() != "OOM request"]
    top_bytes = max(band.get_paths()[0].vertices[:, 1].max() for band in bands)
    assert top_bytes == recording.summary()["devices"][0]["peak_allocated_bytes"]


def test_segment_rows_sum_to_reserved_bytes(recording):
    (oom_event,) = recording.summary()["devices"][0]["failures"]
    reserved_bytes = oom_event["allocated_bytes"] + oom_event["cached_bytes"]
    assert recording.plot("fragmentation").axes[1].get_ylim() == (reserved_bytes, 0)


@pytest.mark.filterwarnings("error:Glyph")
def test_labels_are_not_parsed_as_math():
    text = r"$\broken$" + "\x1b[2J"
    recording = gm.Recording(build_trace([(512, 1)] * 2, ["", text, *LAYER_NAMES[2:]], text))
    assert recording.plot(by="line")._repr_png_().startswith(b"\x89PNG")
