"""Every view of an analysis shows the same totals."""

import base64
import json
import random
import zlib

import numpy as np
from hypothesis import given, settings

from gpumem_magic import Recording
from gpumem_magic.report import axes, viewer_data
from gpumem_magic.report.bands import Bands
from gpumem_magic.report.series import sample_series
from tests.support.random_traces import LAYER_NAMES, action_lists, build_trace


@given(action_lists)
@settings(max_examples=30)
def test_every_view_reconciles(actions):
    recording = Recording(build_trace(actions))
    (profile,) = recording.analysis.profiles
    rows = sample_series(profile, axes.TimeAxis(profile), 10).timeline_row
    assert profile.timeline.allocated_bytes[rows].max() == profile.peak_allocated_bytes
    for grouping in ("layer", "category", "line"):
        stacked = Bands.from_profile(profile, grouping).compute_sizes(profile, rows)
        assert stacked.sum(axis=0).tolist() == profile.timeline.allocated_bytes[rows].tolist()
    at_peak = json.loads(json.dumps(recording.summary()))["devices"][0]["at_peak"]
    assert sum(at_peak["by_layer"].values()) == sum(at_peak["by_category"].values()) == profile.peak_allocated_bytes
    assert base64.b64decode(recording._repr_mimebundle_()["image/png"]).startswith(b"\x89PNG")


def test_incompressible_run_has_small_output_with_its_peak():
    rng = random.Random(0)
    requests = [(rng.randrange(1, 1 << 23), rng.randrange(len(LAYER_NAMES))) for _ in range(60_000)]
    trace = build_trace(
        [*requests[:200], *(action for request in requests for action in (request, rng.randrange(100)))]
    )
    recording = Recording(trace)
    analysis = recording.analysis
    (device,) = json.loads(zlib.decompress(base64.b64decode(viewer_data.pack_viewer_data(analysis))))["devices"]
    assert np.cumsum(device["moments"]["allocated_bytes"]).max() == analysis.profiles[0].peak_allocated_bytes
    assert len(json.dumps(recording._repr_mimebundle_())) < 1_000_000
