"""`Recording.simulate`, `plan`, `fit` and `what_if` on live recordings, compared with reruns."""

import json
import pickle
import subprocess
import sys
from contextlib import chdir
from pathlib import Path
from tempfile import TemporaryDirectory
from types import SimpleNamespace

import pytest

import gpumem_magic as gm
from gpumem_magic.report.plan import serialize_plan_set
from tests.support.helpers import MIB, get_device_summary
from tests.support.planning import apply_code, execute_script, measure_peak, record_script

SCRIPT = """\
import torch
from torch import nn
blocks = [nn.Sequential(nn.Linear(256, 1024), nn.GELU(), nn.Linear(1024, 256)) for _ in range(4)]
model = nn.Sequential(*blocks).cuda()
optimizer = torch.optim.Adam(model.parameters())
for step in range(3):
    inputs = torch.randn(64, 512, 256, device="cuda")
    loss = model(inputs).square().mean()
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
"""
LIMIT = "1200MiB"
INVALID_CHANGES = {
    "batchsize=4": "did you mean 'batch_size'",
    "colour=4": "the changes are batch_size, ",
    "batch_size=0": "batch_size=0 is not an integer from 1",
    "batch_size=True": "batch_size=True is not an integer",
    "batch_size=2.5": "batch_size=2.5 is not an integer",
    "batch_size=2**20": "more memory than the allocator model can address",
    "sequence_length=10**5000": "is not an integer from 1",
    "precision='fp8'": "is not one of 'autocast'",
    "optimizer=['sgd']": "is not one of 'fused'",
    "no_grad=1": "neither True nor False",
    "checkpointing='model.0'": "a list of layer names",
    "checkpointing=['missing']": "'missing'",
    "allocator_settings='missing:1'": "missing",
}


def create_script(batch_size):
    return SCRIPT.replace("randn(64,", f"randn({batch_size},")


def get_error_message(function, *args, **kwargs):
    with pytest.raises(gm.GpumemError) as raised:
        function(*args, **kwargs)
    return str(raised.value)


def get_peak(recording):
    return get_device_summary(recording)["peak_allocated_bytes"]


@pytest.fixture(scope="module")
def failed_run(gpu):
    @gpu.run
    def run():
        recording, run = record_script(SCRIPT, LIMIT), SimpleNamespace()
        run.initial_projection = recording.trace.projection
        with gm.record():
            run.nested_error = get_error_message(recording.simulate)
            str(recording)
            run.nested_projection = recording.trace.projection
        recording.note("kept")
        with TemporaryDirectory() as directory:
            run.saved = recording.save(Path(directory, "run.gpumem")).read_bytes()
        run.plan, run.larger_plan = recording.plan(), recording.plan("8GB")
        run.fit_by_size = {size: dict(recording.fit(size)) for size in (LIMIT, "1500MiB", "8GB")}
        run.largest_batch = recording.fit(LIMIT, largest_batch=True)["largest_batch_size"]
        run.errors = {text: get_error_message(recording.simulate, **eval(f"dict({text})")) for text in INVALID_CHANGES}
        run.unchanged, run.smaller = recording.simulate(), recording.simulate(batch_size=8)
        run.planned = [recording.simulate(**plan["changes"]) for plan in run.plan["plans"]]
        run.checkpointed = recording.simulate(checkpointing=True)
        run.expandable = recording.simulate(allocator_settings="expandable_segments:True")

        panel, run.panel_states = recording.what_if(), []
        panel.size_gib.value = 1.2
        for batch_size in (64, 8, 0):
            panel.changes["batch_size"].value = batch_size
            run.panel_states.append((panel.children[2].value, panel.children[3]._packed))
        run.panel_controls = list(panel.changes)

        run.recording = recording
        run.whole_peak, run.smaller_peak = measure_peak(SCRIPT), measure_peak(create_script(8))
        run.planned_peaks = [measure_peak(apply_code(SCRIPT, plan["code"])) for plan in run.plan["plans"]]
        run.fits_by_size = {size: bool(measure_peak(SCRIPT, size)) for size in run.fit_by_size}
        run.largest_batch_peaks = [measure_peak(create_script(run.largest_batch * scale), LIMIT) for scale in (1, 2)]
        return run

    return run


@pytest.fixture
def loaded(failed_run, tmp_path):
    path = tmp_path / "run.gpumem"
    path.write_bytes(failed_run.saved)
    return gm.load(path)


def test_projection_is_computed_on_first_use(failed_run, loaded):
    assert failed_run.initial_projection is None
    assert loaded.trace.projection.peak_allocated_bytes == pytest.approx(failed_run.whole_peak, rel=0.02)
    assert [note.text for note in loaded.trace.notes] == ["kept"]


def test_active_recording_prevents_simulation(failed_run):
    assert "while a recording is active" in failed_run.nested_error
    assert failed_run.nested_projection is None


def test_simulated_peaks_match_reruns(failed_run):
    assert get_peak(failed_run.unchanged) == pytest.approx(failed_run.whole_peak, rel=0.02)
    assert get_peak(failed_run.smaller) == pytest.approx(failed_run.smaller_peak, rel=0.02)
    assert get_peak(failed_run.checkpointed) < 0.6 * failed_run.whole_peak


def test_plan_changes_can_be_passed_to_simulate(failed_run):
    assert failed_run.planned_peaks
    assert list(map(get_peak, failed_run.planned)) == pytest.approx(failed_run.planned_peaks, rel=0.05)


def test_allocator_settings_change_the_simulated_layout(failed_run):
    assert failed_run.expandable.trace.devices[0].segments.is_expandable.any()
    assert get_peak(failed_run.expandable) == pytest.approx(failed_run.whole_peak, rel=0.02)


@pytest.mark.parametrize("name", ["unchanged", "expandable"])
def test_simulated_recording_supports_every_view(failed_run, tmp_path, name):
    simulated = getattr(failed_run, name)
    assert simulated.summary()["source"] == "simulated"
    assert "text/html" in simulated._repr_mimebundle_()
    assert len(simulated.to_dataframe())
    assert simulated.plot("fragmentation").axes
    assert [simulated.fit(size)["fits"] for size in (LIMIT, "8GB")] == [False, True]
    assert get_peak(gm.load(simulated.save(tmp_path / "run.gpumem"))) == get_peak(simulated)
    assert "batch size 8" in str(gm.diff(simulated, failed_run.smaller))
    assert "itself a simulation" in get_error_message(simulated.plan)


@pytest.mark.parametrize(("text", "expected"), INVALID_CHANGES.items())
def test_invalid_change_is_named(failed_run, text, expected):
    assert expected in failed_run.errors[text]


def test_plan_has_the_documented_keys(failed_run):
    plan = json.loads(json.dumps(failed_run.plan))
    assert list(plan) == ["fits_unchanged", "message", "plans"]
    assert set(plan["plans"][0]) == {
        "changes",
        "peak_allocated_bytes",
        "smallest_card_bytes",
        "extra_compute_fraction",
        "changes_numerics",
        "code",
    }
    assert (plan["fits_unchanged"], failed_run.larger_plan["fits_unchanged"]) == (False, True)


def test_fit_after_oom_matches_whole_reruns(failed_run, loaded):
    assert {size: fit["fits"] for size, fit in failed_run.fit_by_size.items()} == failed_run.fits_by_size
    assert {size: loaded.fit(size)["fits"] for size in failed_run.fits_by_size} == failed_run.fits_by_size
    assert all(fit["smallest_card_bytes"] > failed_run.whole_peak for fit in failed_run.fit_by_size.values())


def test_largest_batch_needs_one_recording(failed_run):
    assert list(map(bool, failed_run.largest_batch_peaks)) == [True, False]


def test_panel_simulates_the_selected_changes(failed_run):
    (recorded, recorded_data), (smaller, smaller_data), (invalid, _) = failed_run.panel_states
    assert "Would not fit" in recorded
    assert "Should fit" in smaller
    assert smaller_data != recorded_data
    assert "batch_size=0 is not an integer" in invalid
    assert {"batch_size", "gradient_accumulation_steps", "precision", "checkpointing", "optimizer"} <= set(
        failed_run.panel_controls
    )


def test_loaded_file_has_only_its_stored_plan(failed_run, loaded):
    assert loaded.plan() == loaded.plan(LIMIT) == failed_run.plan
    assert "loaded from a file, which has no model; its stored plans are for" in get_error_message(loaded.plan, "8GB")
    assert "loaded from a file" in get_error_message(loaded.simulate, batch_size=8)
    assert "other_batch" in get_error_message(loaded.fit, "8GB", largest_batch=True)
    assert loaded.what_if().changes == {}


def test_pickled_recording_keeps_its_plan(failed_run):
    assert pickle.loads(pickle.dumps(failed_run.recording)).plan() == failed_run.plan


def test_page_embeds_the_projection(failed_run, loaded, tmp_path):
    projection = gm.load(loaded.save(tmp_path / "run.html")).trace.projection
    assert serialize_plan_set(projection.plan_set) == failed_run.plan
    assert len(projection.simulated_device.allocations) == len(loaded.trace.projection.simulated_device.allocations)


def test_missing_planner_is_explained(gpu):
    @gpu.run
    def results():
        disabled = record_script(SCRIPT, LIMIT, simulate=False)
        str(disabled)
        without_model = record_script("import torch\ntorch.empty(1 << 32, device='cuda')", LIMIT)
        str(without_model)
        errors = [get_error_message(recording.plan) for recording in (disabled, without_model)]
        return disabled.trace.projection, without_model.trace.projection, errors

    disabled_projection, fallback_projection, errors = results
    assert disabled_projection is None
    assert "no call of a" in fallback_projection.obstacle
    assert "simulate=False" in errors[0]
    assert "no call of a" in errors[1]


def test_estimate_cannot_be_simulated(gpu):
    @gpu.without_gpu().run
    def message():
        return get_error_message(record_script("import torch\ntorch.nn.Linear(8, 8)(torch.ones(4, 8))").simulate)

    assert "only an estimate" in message


def test_leak_gets_no_automatic_plan(gpu):
    script = """\
import torch
model, history = torch.nn.Linear(1024, 1024).cuda(), []
def keep_output(_module, _inputs, output):
    history.append(output.detach().clone())
model.register_forward_hook(keep_output)
for step in range(100):
    model(torch.ones(8192, 1024, device="cuda")).sum().backward()
"""

    @gpu.run
    def projection():
        recording = record_script(script, LIMIT)
        recording.summary()
        return recording.trace.projection

    assert projection.peak_allocated_bytes > 400 * MIB
    assert not (projection.plan_set and projection.plan_set.plans)


def test_internal_error_becomes_a_warning(gpu):
    @gpu.run
    def trace():
        def raise_error():
            raise ZeroDivisionError("injected")

        recording = record_script(SCRIPT, LIMIT)
        recording.planner.project = raise_error
        recording.summary()
        return recording.trace

    assert "The failed step could not be simulated (ZeroDivisionError: injected)" in trace.warnings
    assert trace.projection.simulated_device is None


def test_longest_sequence_fits_a_rerun(gpu):
    script = """\
import torch
from torch import nn
model = nn.Sequential(nn.Embedding(1000, 512), nn.Linear(512, 4096), nn.GELU(), nn.Linear(4096, 512)).cuda()
tokens = torch.ones(2, {}, dtype=torch.long, device="cuda")
with torch.no_grad():
    output = model(tokens)
"""

    @gpu.run
    def peaks():
        with gm.record() as recording:
            execute_script(script.format(300)).clear()
        length = recording.fit(LIMIT, longest_sequence=True)["longest_sequence_length"]
        return [measure_peak(script.format(int(length * scale)), LIMIT) for scale in (1, 1.3)]

    assert list(map(bool, peaks)) == [True, False]


def test_command_saves_the_plan(gpu, failed_run, tmp_path):
    (tmp_path / "train.py").write_text(SCRIPT)
    command = [sys.executable, "-m", "gpumem_magic", "run", "--limit", LIMIT, "--save", "run.gpumem", "train.py"]
    result = subprocess.run(command, capture_output=True, text=True, cwd=tmp_path, env=gpu.get_environment())
    assert (result.returncode, result.stdout) == (1, "")
    assert gm.load(tmp_path / "run.gpumem").plan()["plans"][0]["changes"] == failed_run.plan["plans"][0]["changes"]
    assert sorted(path.name for path in tmp_path.iterdir()) == ["run.gpumem", "train.py"]


def test_automatic_save_of_a_rank_does_not_simulate(gpu, tmp_path):
    @gpu.with_variables(RANK="1", WORLD_SIZE="2", MASTER_ADDR="localhost", MASTER_PORT="29500").run
    def projection():
        with chdir(tmp_path):
            return record_script(SCRIPT, LIMIT).trace.projection

    assert projection is None
    assert gm.load(tmp_path / "gpumem.rank1.gpumem").trace.projection is None
