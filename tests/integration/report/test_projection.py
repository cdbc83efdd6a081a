"""Every view of an OOM report gives the whole step's requirement and the plan."""

import base64
import io
from dataclasses import replace

import numpy as np
import pytest
from PIL import Image

from gpumem_magic.analysis.projection import extrapolate_projection
from gpumem_magic.analysis.trace_analysis import Analysis
from gpumem_magic.report import image, palette
from gpumem_magic.report.continuation import Continuation
from gpumem_magic.report.html_output import build_mime_bundle
from gpumem_magic.report.markdown import render_markdown
from gpumem_magic.report.plots import plot_profile
from gpumem_magic.report.summary import build_summary
from gpumem_magic.report.text import render_text
from gpumem_magic.sizes import GIB, format_bytes
from gpumem_magic.trace.model import Phase
from tests.support.findings import get_alarm_causes
from tests.support.planning import measure_peak, record_script
from tests.support.projections import MARKUP_CODE, MODEL, TRAINING, replace_plan_code, replace_projection

INFERENCE = f"""{MODEL}with torch.no_grad():
    outputs = model(torch.ones(1, 150_000, 1024, device="cuda"))
"""
LEAK = f"""{MODEL}optimizer, history = torch.optim.SGD(model.parameters()), []
for _ in range(100):
    outputs = model(torch.ones(8_000, 1024, device="cuda"))
    outputs.sum().backward()
    optimizer.step()
    history.append(outputs.detach())
"""


@pytest.fixture(scope="module")
def runs(gpu):
    def job():
        recordings = (record_script(script, "2GiB") for script in (TRAINING, INFERENCE, LEAK))
        return [recording.analysis.trace for recording in recordings], measure_peak(TRAINING)

    return gpu.run(job)


@pytest.fixture(scope="module")
def trace(runs):
    return runs[0][0]


def render_views(trace):
    analysis = Analysis.from_trace(trace)
    html = build_mime_bundle(analysis)["text/html"].partition("<script>")[0]
    return render_text(analysis), render_markdown(analysis), html


def test_summary_and_gpu_row_have_the_peak_of_a_rerun(runs, trace):
    summary = build_summary(Analysis.from_trace(trace))
    (device,) = summary["devices"]
    assert device["projected_peak_allocated_bytes"] == pytest.approx(runs[1], rel=0.02)
    assert device["smallest_card_bytes"] > runs[1] > 4 * GIB
    assert (device["cards"]["GTX 1650 4GB"], device["cards"]["T4 16GB"]) == ("fails", "fits")
    assert summary["plan"]["plans"][0]["code"] == trace.projection.plan_set.plans[0].code


def test_views_have_need_then_request_then_cause_then_plan(trace):
    headline = f"one step needs {format_bytes(trace.projection.peak_allocated_bytes)}, and the limit is 2.00 GiB"
    for view in render_views(trace):
        indexes = [view.index(text) for text in (headline, "MiB requested in", "Cause: ", "Plan: ", "# Replace")]
        assert indexes == sorted(indexes)
        assert "Apply the plan below" in view


def test_code_stays_text(trace):
    text, markdown, html = render_views(replace_plan_code(trace, MARKUP_CODE))
    assert f"\n{MARKUP_CODE}\n" in text
    assert f"\n````python\n{MARKUP_CODE}\n````\n" in markdown
    assert "&lt;/pre&gt;&lt;b id=&quot;markup&quot;&gt;" in html


def test_message_replaces_a_missing_plan(trace):
    plan_set = replace(trace.projection.plan_set, plans=[], message="No simulated change makes it fit")
    for view in render_views(replace_projection(trace, plan_set=plan_set, assumptions=["The loss is assumed"])):
        assert plan_set.message in view
        assert "The loss is assumed" in view
        assert "plan below" not in view


def test_weights_are_the_need_without_a_step(trace):
    text = render_text(Analysis.from_trace(replace_projection(trace, has_step=False)))
    assert text.startswith("Out of memory: the weights need")
    assert "Avoids this OOM: " in text
    assert "Fits: " not in text


def test_extrapolation_is_a_lower_bound_with_its_obstacle(trace):
    projection = extrapolate_projection(Analysis.from_trace(trace).profiles[0], "a custom kernel")
    text = render_text(Analysis.from_trace(replace(trace, projection=projection)))
    assert text.startswith(f"Out of memory: one step needs at least {format_bytes(projection.peak_allocated_bytes)}")
    assert "not simulated: a custom kernel" in text
    assert "Too small: GTX 1650 4GB" in text


def test_continuation_starts_at_the_failure_and_keeps_the_peak(trace):
    analysis = Analysis.from_trace(trace)
    (profile,) = analysis.profiles
    continuation = Continuation.from_profile(profile)
    failed_bytes = profile.focus.allocated_bytes + profile.fatal_oom.requested_bytes
    # A column has the maximum of its events, which may include the next request.
    assert continuation.allocated_bytes[0] == pytest.approx(failed_bytes, abs=1.1 * profile.fatal_oom.requested_bytes)
    assert continuation.phase[0] == Phase.FORWARD
    assert continuation.allocated_bytes.max() == trace.projection.peak_allocated_bytes
    assert continuation.peak_label in plot_profile(profile, "timeline", "layer").axes[0].get_legend_handles_labels()[1]
    png = Image.open(io.BytesIO(base64.b64decode(build_mime_bundle(analysis)["image/png"]))).convert("RGB")
    distances = abs(np.asarray(png, dtype=int)[:, 460:660] - list(bytes.fromhex(palette.SIMULATED[1:]))).sum(axis=2)
    assert (distances < 20).sum() > 100
    assert png.height > image.HEIGHT_PX  # the plan is under the timeline


def test_leak_keeps_its_cause_and_has_no_projection(runs, trace):
    leak_analysis = Analysis.from_trace(runs[0][2])
    assert get_alarm_causes(build_summary(leak_analysis)["findings"])[0] == "leak"
    unexplained = replace_projection(trace, unexplained_bytes=trace.projection.peak_allocated_bytes // 5)
    for analysis in (leak_analysis, Analysis.from_trace(unexplained)):
        summary = build_summary(analysis)
        assert (summary["devices"][0]["projected_peak_allocated_bytes"], summary["plan"]) == (None, None)
        assert "step needs" not in render_text(analysis)
        assert Continuation.from_profile(analysis.profiles[0]) is None


def test_inference_without_a_projection_gets_no_training_advice(runs):
    (finding,) = build_summary(Analysis.from_trace(replace(runs[0][1], projection=None)))["findings"]
    assert (finding["fix"], finding["saves_bytes"]) == ("Reduce the input size or the model size.", None)


def test_simulated_recording_says_so(trace):
    simulated = replace(trace, devices=[trace.projection.simulated_device], error="", projection=None)
    for view in render_views(simulated):
        assert "Simulated peak: " in view
        assert "Simulation: no kernel ran" in view
    assert get_alarm_causes(build_summary(Analysis.from_trace(simulated))["findings"]) == ["would_not_fit"]
