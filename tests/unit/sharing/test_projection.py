"""A projection in saved files, embedded copies, merged ranks and shared outputs."""

import io
import random
from dataclasses import replace

import pytest

import gpumem_magic as gm
from gpumem_magic.analysis.device_profile import DeviceProfile
from gpumem_magic.analysis.trace_analysis import Analysis
from gpumem_magic.importers.notebook import join_text, read_html_traces
from gpumem_magic.report.embedding import serialize_within_limit
from gpumem_magic.report.html_output import build_mime_bundle
from gpumem_magic.report.plan import PlanReport
from gpumem_magic.trace import file
from gpumem_magic.trace.changes import Changes
from gpumem_magic.trace.model import Plan, PlanSet, Projection
from gpumem_magic.trace.ranks import merge_ranks
from tests.support.random_traces import build_trace
from tests.support.shared_notebooks import (
    TOKEN,
    USER,
    create_display_cell,
    create_stream_cell,
    extract_all_text,
    sanitize_cells,
)

PLAN = Plan(
    changes=Changes(batch_size=4, precision="autocast", optimizer="adafactor", checkpointing=["net"]),
    peak_allocated_bytes=1 << 20,
    min_gpu_bytes=1 << 30,
    extra_compute_fraction=0.25,
    changes_numerics=True,
    code="loss = private_function(batch) < 1",
)


def create_trace(plan=PLAN, allocation_count=20, message="The step needs more.", **projection_fields):
    generator = random.Random(0)
    trace = build_trace([(512, 1), (1024, 1), 0])
    actions = [action for _ in range(allocation_count) for action in ((generator.randrange(1, 1 << 20), 1), 0)]
    device = replace(build_trace(actions).devices[0], source="simulated")
    projection = Projection(
        device=device.name,
        peak_allocated_bytes=DeviceProfile(trace, device).peak_allocated_bytes,
        simulated_device=device,
        plan_set=PlanSet(gpu_bytes=1 << 30, gpu_name="", available_bytes=1 << 29, message=message, plans=[plan]),
    )
    return replace(trace, projection=replace(projection, **projection_fields))


def create_trace_with_secrets():
    text = f"/home/{USER}/train.py has {TOKEN}"
    plan = replace(PLAN, code=f'load(token="{TOKEN}", password="plain words")', changes=Changes(checkpointing=[TOKEN]))
    return create_trace(plan, message=text, assumptions=[text], obstacle=text)


def read_content(content):
    return file.read_trace(io.BytesIO(content))


def list_texts(projection):
    return repr(replace(projection, simulated_device=None))


def create_invalid_traces():
    device = create_trace().projection.simulated_device
    allocations = replace(device.allocations, layer=device.allocations.layer + 1000)
    return {
        "device": create_trace(device="cuda:9"),
        "peak": create_trace(peak_allocated_bytes=-1),
        "missing peak": create_trace(peak_allocated_bytes=None),
        "layer": create_trace(simulated_device=replace(device, allocations=allocations)),
        "source": create_trace(simulated_device=replace(device, source="measured")),
        "fraction": create_trace(replace(PLAN, extra_compute_fraction=float("nan"))),
        "batch size": create_trace(replace(PLAN, changes=Changes(batch_size=-4))),
        "precision": create_trace(replace(PLAN, changes=Changes(precision="<script>"))),
    }


@pytest.mark.parametrize("trace", [pytest.param(trace, id=name) for name, trace in create_invalid_traces().items()])
def test_invalid_projection_is_rejected(trace):
    with pytest.raises(gm.FileError, match="damaged"):
        read_content(file.serialize_trace(trace))


def test_large_simulation_is_downsampled_to_the_limit():
    trace = create_trace(allocation_count=20_000)
    max_bytes = len(file.serialize_trace(trace)) // 2
    content = serialize_within_limit(Analysis.from_trace(trace), max_bytes, 100_000)
    copy = read_content(content)
    assert len(content) <= max_bytes
    simulated_peak_bytes = DeviceProfile(copy, copy.projection.simulated_device).peak_allocated_bytes
    assert simulated_peak_bytes == trace.projection.peak_allocated_bytes


def test_simulation_is_dropped_if_downsampling_is_not_enough():
    trace = create_trace(allocation_count=2_000)
    projection = read_content(serialize_within_limit(Analysis.from_trace(trace), 12_000, 100_000)).projection
    assert projection.simulated_device is None
    assert projection.plan_set == trace.projection.plan_set
    assert projection.peak_allocated_bytes == trace.projection.peak_allocated_bytes


def test_merged_ranks_keep_the_failed_ranks_projection():
    failed = replace(create_trace(), error="OutOfMemoryError")
    other = build_trace([(512, 1)], layer_names=["", "unrelated"])
    merged = read_content(file.serialize_trace(merge_ranks({0: other, 1: failed}, 2)))
    assert merged.projection.device == merged.devices[1].name
    assert merged.layers[merged.projection.simulated_device.allocations.layer[0]] == failed.layers[1]


def test_loading_redacts_the_projection(tmp_path):
    path = tmp_path / "run.gpumem"
    path.write_bytes(file.serialize_trace(create_trace_with_secrets()))
    texts = list_texts(gm.load(path).trace.projection)
    assert [secret for secret in (TOKEN, USER, "plain words") if secret in texts] == []


def test_sharing_without_source_removes_plan_code(tmp_path):
    recording = gm.Recording(create_trace(obstacle="KeyError: 'private_key'"))
    directory = recording.share(tmp_path / "issue", source=False)
    projection = gm.load(directory / "recording.zip").trace.projection
    assert projection.plan_set.plans[0].changes.batch_size == 4
    assert "private_" not in list_texts(projection) + (directory / "issue.md").read_text()


def test_sanitizer_redacts_the_projection(tmp_path):
    bundle = build_mime_bundle(Analysis.from_trace(create_trace_with_secrets()))
    notebook, _ = sanitize_cells(tmp_path, create_display_cell(bundle))
    text = extract_all_text(notebook)
    assert [secret for secret in (TOKEN, USER, "plain words") if secret in text] == []


def test_sanitizer_keeps_enumerated_changes(tmp_path):
    """The user's name is also the name of an optimizer."""
    bundle = build_mime_bundle(Analysis.from_trace(create_trace(message="/home/adafactor/train.py")))
    notebook, _ = sanitize_cells(tmp_path, create_stream_cell("/home/adafactor/data"), create_display_cell(bundle))
    (trace,) = read_html_traces(join_text(notebook.cells[1].outputs[0].data["text/html"]))
    assert "adafactor" not in trace.projection.plan_set.message
    assert trace.projection.plan_set.plans[0].changes == PLAN.changes


def test_plan_html_escapes_code_and_message():
    html = PlanReport(create_trace(message="<img>").projection.plan_set)._repr_html_()
    assert "&lt;img&gt;" in html
    assert "private_function(batch) &lt; 1" in html
