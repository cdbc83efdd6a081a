"""Counters-only steps, compared with the allocator's counters and with a rerun that records every event."""

import sys
from types import SimpleNamespace

import numpy as np
import pytest

import gpumem_magic as gm
from gpumem_magic.analysis.step_counters import UNKNOWN, get_step_counters
from gpumem_magic.capture.session import Session
from gpumem_magic.report.series import END_LABEL, PEAK_LABEL
from gpumem_magic.sizes import format_bytes
from gpumem_magic.trace.model import UNKNOWN_PEAK
from tests.support import keras_workloads as workloads
from tests.support.charts import get_plotted_bytes
from tests.support.findings import get_alarm_causes, get_finding, parse_number_after
from tests.support.helpers import MIB, get_profile
from tests.support.keras_workloads import allocate_chunk, get_memory_info, import_tensorflow
from tests.support.tensorflow_results import list_blocks, read_last_memory_dump

STEP_COUNT = 300
INITIAL_STEPS = list(range(1, 17))
TOLERANCE_BYTES = 1024  # other threads free a graph's scalars shortly after it returns
PEAK_WARNING = "only counters were recorded"
EXHAUSTIVE = pytest.mark.exhaustive


def build_small_model():
    import keras

    layers = [keras.layers.Dense(1024, name="wide"), keras.layers.Dense(workloads.CLASS_COUNT)]
    return keras.Sequential([keras.Input((8,)), *layers], name="model")


def create_step_function(model, *, is_training=True, is_graph=True):
    import keras

    tf, optimizer = import_tensorflow(), keras.optimizers.SGD()

    def train(x):
        with tf.GradientTape() as tape:
            loss = tf.reduce_mean(model(x))
        optimizer.apply(tape.gradient(loss, model.trainable_variables), model.trainable_variables)

    function = train if is_training else model
    if is_graph:
        function = tf.function(function, input_signature=[tf.TensorSpec((None, 8))])

    def run_step(batch_size=16):
        return function(tf.zeros((batch_size, 8)))

    run_step()
    return run_step


def list_detailed_steps(device):
    """Return step numbers, which start at 1."""
    steps = device.steps
    has_events = np.isin(steps.peak_event, device.sampled_events.event) & (steps.peak_allocated_bytes != UNKNOWN_PEAK)
    return (np.flatnonzero(has_events) + 1).tolist()


def parse_leak_bytes(summary):
    return parse_number_after("grows by", get_finding(summary["findings"], "leak")["message"])


@pytest.mark.parametrize(
    ("is_training", "is_graph"),
    [(True, True), pytest.param(True, False, marks=EXHAUSTIVE), (False, True), (False, False)],
)
def test_sampled_steps_match_full_recording(tf_gpu, is_training, is_graph):
    def record_steps(run_step, *, full):
        with gm.record(full=full) as recording:
            for step_number in range(1, 201):
                if step_number == 150:
                    tensor = allocate_chunk(3)
                    gm.mark("allocated")
                run_step(16 - step_number % 3)
        del tensor
        device = get_profile(recording).device
        steps = device.steps
        return SimpleNamespace(
            end_bytes=steps.end_allocated_bytes.tolist(),
            shapes=[device.input_shapes[index] for index in steps.input_shapes],
            marks=[(mark.label, int(np.searchsorted(steps.end_event, mark.event, "right"))) for mark in device.marks],
            detailed_steps=list_detailed_steps(device),
            trace_function=sys.gettrace(),
        )

    @tf_gpu.run
    def result():
        model = build_small_model()
        run_step = create_step_function(model, is_training=is_training, is_graph=is_graph)
        return record_steps(run_step, full=False), record_steps(run_step, full=True)

    sampled, full = result
    assert sampled.end_bytes == pytest.approx(full.end_bytes, abs=TOLERANCE_BYTES)
    assert (sampled.shapes, sampled.marks) == (full.shapes, full.marks)
    assert sampled.detailed_steps[:16] == INITIAL_STEPS
    assert len(sampled.detailed_steps) < 150
    assert len(full.detailed_steps) == 200
    assert sampled.trace_function is None


@pytest.fixture(scope="module")
def peak_reset_runs(tf_gpu):
    """A sampled and a full recording of a loop that resets the peak at each step, and spikes in step 200."""

    def record_steps(run_step, *, full):
        step_peaks = []
        with gm.record(full=full) as recording:
            for step_number in range(1, STEP_COUNT + 1):
                if step_number == 200:
                    allocate_chunk(64)
                run_step()
                step_peaks.append(get_memory_info()["peak"])
                import_tensorflow().config.experimental.reset_memory_stats("GPU:0")
        device, warnings = get_profile(recording).device, recording.summary()["caveats"]
        return SimpleNamespace(device=device, expected_peak_bytes=max(step_peaks), warnings=warnings)

    @tf_gpu.run
    def result():
        run_step = create_step_function(build_small_model())
        return record_steps(run_step, full=False), record_steps(run_step, full=True)

    return result


def test_peak_survives_counter_resets(peak_reset_runs):
    for run in peak_reset_runs:
        step_peaks = run.device.steps.peak_allocated_bytes
        assert step_peaks.argmax() + 1 == 200
        assert step_peaks.max() == run.device.counter_peak_allocated_bytes == run.expected_peak_bytes


def test_step_without_new_peak_has_unknown_peak(peak_reset_runs):
    sampled, _ = peak_reset_runs
    assert sampled.device.steps.peak_allocated_bytes[250] == UNKNOWN_PEAK


def test_counters_only_peak_has_warning(peak_reset_runs):
    sampled, full = peak_reset_runs
    (warning,) = sampled.warnings
    for fragment in (format_bytes(sampled.expected_peak_bytes), "step 200 (input 16×8)", "--full"):
        assert fragment in warning
    assert full.warnings == []


@pytest.fixture(scope="module", params=[False, True], ids=["preallocated", "growth"])
def spike_and_leak_run(request, tf_gpu, tmp_path_factory):
    """400 steps, with a spike in step 100 and a leak of 1 MiB per step after step 200."""
    allows_growth, path = request.param, tmp_path_factory.mktemp("spike") / "run.gpumem"

    @tf_gpu.with_variables(TF_FORCE_GPU_ALLOW_GROWTH=str(allows_growth).lower()).run
    def result():
        run_step, history, end_bytes = create_step_function(build_small_model()), [], []
        with gm.record() as recording:
            for step_number in range(1, 401):
                if step_number == 100:
                    allocate_chunk(512)
                if step_number > 200:
                    history.append(allocate_chunk(1))
                run_step()
                end_bytes.append(get_memory_info()["current"])
        recording.save(path)
        return SimpleNamespace(allows_growth=allows_growth, end_bytes=end_bytes, peak_bytes=get_memory_info()["peak"])

    result.recording = gm.load(path)
    return result


def test_timeline_plots_counters_only_steps(spike_and_leak_run):
    run, profile = spike_and_leak_run, get_profile(spike_and_leak_run.recording)
    assert {100, 350}.isdisjoint(list_detailed_steps(profile.device))
    (axes,) = run.recording.plot().axes
    assert get_plotted_bytes(axes, END_LABEL, profile, 350) == pytest.approx(run.end_bytes[349], abs=TOLERANCE_BYTES)
    assert get_plotted_bytes(axes, PEAK_LABEL, profile, 100) == run.peak_bytes < axes.get_ylim()[1]


def test_reserved_bytes_are_unknown_where_pool_grew(spike_and_leak_run):
    profile = get_profile(spike_and_leak_run.recording)
    reserved_bytes = get_step_counters(profile).max_reserved_bytes
    assert (reserved_bytes[89] == UNKNOWN) == spike_and_leak_run.allows_growth
    assert reserved_bytes[349] == profile.peak_reserved_bytes


def test_summary_identifies_counters_only_peak(spike_and_leak_run):
    spike_and_leak_run.recording.note("spike", at="peak")
    summary = spike_and_leak_run.recording.summary()
    (device,) = summary["devices"]
    detailed_steps = {step for first, last in device["detailed_steps"] for step in range(first, last + 1)}
    assert device["peak_requested_bytes"] is None
    assert detailed_steps & {5, 100} == {5}
    assert summary["notes"][0]["place"] == "step 100 · peak"


def test_leak_is_found_in_counters_only_steps(spike_and_leak_run):
    assert parse_leak_bytes(spike_and_leak_run.recording.summary()) == pytest.approx(MIB, rel=0.05)


def test_report_omits_unknown_peak_details(spike_and_leak_run):
    text = str(spike_and_leak_run.recording)
    for fragment in ("At the peak", " 0 B", "nothing leaks"):
        assert fragment not in text


@pytest.fixture(scope="module", params=[True, False], ids=["graph", "eager"])
def large_input_run(request, tf_gpu):
    """150 training steps, of which step 100 has a much larger batch, and then an evaluation loop."""
    is_graph = request.param

    @tf_gpu.run
    def result():
        model = build_small_model()
        train, evaluate = create_step_function(model, is_graph=is_graph), create_step_function(model, is_training=False)
        with gm.record() as recording:
            for step_number in range(1, 151):
                train(8192 if step_number == 100 else 16)
            for _ in range(50):
                evaluate()
        profile = get_profile(recording)
        device, blocks = profile.device, profile.peak.allocations
        return SimpleNamespace(
            summary=recording.summary(),
            peak_bytes=profile.peak.allocated_bytes,
            expected_peak_bytes=get_memory_info()["peak"],
            largest_block_layer=profile.trace.layers[blocks.layer[blocks.size_bytes.argmax()]].name,
            evaluation_event_count=int((device.sampled_events.event >= device.steps.end_event[-1]).sum()),
        )

    return result


def test_larger_input_triggers_detail(large_input_run):
    assert large_input_run.peak_bytes == large_input_run.expected_peak_bytes
    assert large_input_run.summary["caveats"] == []
    assert large_input_run.largest_block_layer.startswith("model.")
    outlier = get_finding(large_input_run.summary["findings"], "outlier_step")
    assert outlier["step"] == 100
    assert outlier["line"].startswith("tests/integration/tensorflow/test_long_runs.py")


def test_new_code_triggers_detail(large_input_run):
    assert large_input_run.evaluation_event_count > 10


def record_keras_loop(tf_gpu, mode):
    """Record STEP_COUNT steps, check that they were sampled without errors, and return the device."""

    @tf_gpu.run
    def result():
        import keras

        model = build_small_model()
        train = None if mode == "predict" else workloads.make_trainer(keras, model, 16, mode)[0]
        with gm.record() as recording:
            if train:
                train(STEP_COUNT // 2, epochs=2)
            else:
                model.predict(np.zeros((4 * STEP_COUNT, 8), "float32"), batch_size=4, verbose=0)
        return get_profile(recording).device, recording.summary(), get_memory_info()["peak"]

    device, summary, expected_peak_bytes = result
    assert (len(device.steps), device.counter_peak_allocated_bytes) == (STEP_COUNT, expected_peak_bytes)
    assert get_alarm_causes(summary["findings"]) == []
    assert all(PEAK_WARNING in warning for warning in summary["caveats"])
    return device


@pytest.mark.parametrize("mode", ["fit", pytest.param("xla", marks=EXHAUSTIVE)])
def test_fit_details_its_final_steps(tf_gpu, mode):
    device = record_keras_loop(tf_gpu, mode)
    detailed_steps, step_peaks = list_detailed_steps(device), device.steps.peak_allocated_bytes
    assert len(detailed_steps) < STEP_COUNT / 2
    assert detailed_steps[-3:] == [STEP_COUNT - 2, STEP_COUNT - 1, STEP_COUNT]
    assert step_peaks[-3:].min() > step_peaks[5] / 2


def test_predict_is_sampled(tf_gpu):
    assert len(list_detailed_steps(record_keras_loop(tf_gpu, "predict"))) < STEP_COUNT / 2


@pytest.fixture(scope="module", params=[True, False], ids=["graph", "eager"])
def leak_oom_run(request, tf_gpu, tmp_path_factory):
    """A loop that leaks 2 MiB per call until it runs out of memory."""
    is_graph, dump_prefix = request.param, tmp_path_factory.mktemp("dumps") / "dump"

    @tf_gpu.with_standin(memory="2G").with_variables(TF_BFC_MEMORY_DUMP=str(dump_prefix)).run
    def result():
        tf, outputs = import_tensorflow(disable_oom_retry=True), []
        model = build_small_model()
        run_layer = create_step_function(model.layers[0], is_training=False, is_graph=is_graph)
        with pytest.raises(tf.errors.ResourceExhaustedError), gm.record() as recording:  # noqa: PT012
            while True:
                outputs.append(run_layer(512))
        profile = get_profile(recording)
        return SimpleNamespace(
            summary=recording.summary(),
            text=str(recording),
            blocks=list_blocks(profile.focus),
            expected_blocks=read_last_memory_dump(dump_prefix)[0],
            oom_step=profile.focus.step,
            call_count=len(outputs) + 1,
            detailed_steps=list_detailed_steps(profile.device),
        )

    return result


def test_leak_is_found_without_staying_detailed(leak_oom_run):
    assert len(leak_oom_run.detailed_steps) < leak_oom_run.oom_step / 3
    assert parse_leak_bytes(leak_oom_run.summary) == pytest.approx(2 * MIB, rel=0.05)


def test_counters_only_oom_matches_memory_dump(leak_oom_run):
    assert leak_oom_run.oom_step == leak_oom_run.call_count
    assert leak_oom_run.oom_step - 1 not in leak_oom_run.detailed_steps
    assert leak_oom_run.blocks == leak_oom_run.expected_blocks
    (oom,) = leak_oom_run.summary["devices"][0]["failures"]
    assert (oom["requested_bytes"], oom["fatal"]) == (2 * MIB, True)
    assert oom["layer"].endswith("wide")
    assert "Out of memory" in leak_oom_run.text


def test_nested_recording_details_its_initial_steps(tf_gpu):
    @tf_gpu.run
    def detailed_steps():
        run_step = create_step_function(build_small_model())
        with gm.record():
            for _ in range(STEP_COUNT):
                run_step()
            with gm.record() as inner:
                for _ in range(10):
                    run_step()
        return list_detailed_steps(get_profile(inner).device)

    assert detailed_steps == list(range(1, 11))


def test_reading_between_passes_changes_no_step(tf_gpu):
    def record_steps(run_step, *, read_at_steps):
        session, step_count_by_step = Session({}), {}

        def read_trace():
            if step_number in read_at_steps and step_number not in step_count_by_step:
                step_count_by_step[step_number] = len(session.build_trace().devices[0].steps)

        session.call_between_passes(read_trace)
        for step_number in range(1, STEP_COUNT + 1):  # noqa: B007
            run_step()
        trace = session.finish(None)
        (device,) = trace.devices
        return SimpleNamespace(
            step_count_by_step=step_count_by_step,
            end_bytes=device.steps.end_allocated_bytes.tolist(),
            detailed_steps=list_detailed_steps(device),
            warnings=trace.warnings,
        )

    @tf_gpu.run
    def result():
        run_step = create_step_function(build_small_model())
        return record_steps(run_step, read_at_steps=()), record_steps(run_step, read_at_steps=(5, 200, 250))

    expected, actual = result
    assert actual.end_bytes == pytest.approx(expected.end_bytes, abs=TOLERANCE_BYTES)
    assert actual.detailed_steps[:16] == INITIAL_STEPS
    assert len(actual.detailed_steps) < STEP_COUNT / 2
    assert all(PEAK_WARNING in warning for warning in actual.warnings)
    assert list(actual.step_count_by_step) == [5, 200, 250]
    assert all(count in (step - 1, step) for step, count in actual.step_count_by_step.items())
