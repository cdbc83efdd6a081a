"""The stand-in driver and the estimate, compared with the peaks that `benchmarks.accuracy` measured on a real GPU."""

import json
from functools import partial
from pathlib import Path

import pytest

from benchmarks.accuracy import measure_counter_peaks
from benchmarks.estimate import H100_VARIABLES, estimate_peak
from tests.support.models import MODELS, Setup

REAL_PEAKS = json.loads((Path(__file__).parents[2] / "data" / "peaks.json").read_text())["peaks"]


@pytest.mark.parametrize(
    ("name", "tolerance"), [("mlp", 0.01), ("transformer", 0.01), ("gpt2", 0.01), ("resnet18", 0.05)]
)
def test_standin_peak_matches_real_gpu(gpu, name, tolerance):
    peaks = (
        gpu.with_standin(capability="9.0").with_variables(**H100_VARIABLES).run(partial(measure_counter_peaks, name))
    )
    assert peaks["allocated_bytes"] == pytest.approx(REAL_PEAKS[name]["allocated_bytes"], rel=tolerance)


@pytest.mark.parametrize(
    "name", ["mlp", *(pytest.param(name, marks=pytest.mark.exhaustive) for name in ("lstm", "generator"))]
)
def test_real_peak_is_within_the_estimate_margin(gpu, name):
    estimate = gpu.without_gpu().with_variables(**H100_VARIABLES).run(partial(estimate_peak, Setup(MODELS[name])))
    assert estimate.covers(REAL_PEAKS[name]["allocated_bytes"])
