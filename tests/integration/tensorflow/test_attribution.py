"""Attribution to layers, phases, steps and categories, on TensorFlow's real GPU allocator."""

import gc
import importlib
from types import SimpleNamespace

import numpy as np
import pytest

import gpumem_magic as gm
from gpumem_magic.trace.model import Category, Phase
from tests.support import keras_workloads as workloads
from tests.support.helpers import MIB, get_device_summary, get_profile
from tests.support.keras_workloads import get_memory_info, import_tensorflow
from tests.support.tensorflow_results import get_requested_bytes_by_layer, sum_layer_bytes

PACKAGES = ("keras", "tf_keras")
MODELS = ("dense", "convolutional", "attention")
MODES = ("fit", "xla", "eager", "function")
WEIGHT_CATEGORIES = (Category.PARAMETERS, Category.OPTIMIZER)
WIDER_LAYER, WIDER_KERNEL_BYTES = "net.inner.wider", 4 * 1024 * 2048


def mark_exhaustive_except(cases, default_cases):
    return [
        pytest.param(case, id="-".join(case), marks=() if case in default_cases else pytest.mark.exhaustive)
        for case in cases
    ]


@pytest.fixture(
    scope="module",
    params=mark_exhaustive_except(
        [(package, model, mode) for package in PACKAGES for model in MODELS for mode in MODES],
        [
            ("keras", "dense", "xla"),
            ("keras", "convolutional", "eager"),
            ("keras", "attention", "function"),
            ("tf_keras", "dense", "fit"),
        ],
    ),
)
def training_run(request, tf_gpu):
    package, model_name, mode = request.param

    @tf_gpu.run
    def result():
        keras = importlib.import_module(package)
        model, batch_size = getattr(workloads, f"build_{model_name}")(keras)
        train, _optimizer = workloads.make_trainer(keras, model, batch_size, mode)
        with gm.record() as recording:
            train(3)
        profile = get_profile(recording)
        blocks = profile.device.allocations
        return SimpleNamespace(
            mode=mode,
            summary=get_device_summary(recording),
            peak_bytes=profile.peak.allocated_bytes,
            memory_info=get_memory_info(),
            phases=set(blocks.phase[blocks.size_bytes > 4096].tolist()),
        )

    return result


def test_totals_match_allocator_counters(training_run):
    assert training_run.peak_bytes == training_run.memory_info["peak"]
    assert training_run.summary["end_allocated_bytes"] == training_run.memory_info["current"]


def test_steps_and_phases_are_detected(training_run):
    assert training_run.summary["steps"] == 3
    assert {Phase.FORWARD, Phase.BACKWARD} <= training_run.phases


def test_most_of_peak_has_a_layer(training_run):
    bytes_by_layer = training_run.summary["at_peak"]["by_layer"]
    min_fraction = 0.8 if training_run.mode == "xla" else 0.9
    assert sum_layer_bytes(bytes_by_layer, "model") >= min_fraction * training_run.peak_bytes, bytes_by_layer


@pytest.fixture(
    scope="module",
    params=mark_exhaustive_except(
        [(package, mode) for package in PACKAGES for mode in MODES],
        [("keras", "fit"), ("keras", "xla"), ("keras", "eager"), ("tf_keras", "eager")],
    ),
)
def resumed_run(request, tf_gpu):
    """Two steps of a model that was built and trained before the recording."""
    package, mode = request.param

    @tf_gpu.run
    def result():
        keras = importlib.import_module(package)
        net, batch_size = workloads.build_dense(keras)
        train, _optimizer = workloads.make_trainer(keras, net, batch_size, mode)
        train(2)
        with gm.record() as recording:
            train(2)
        profile = get_profile(recording)
        blocks, layers = profile.device.allocations, profile.trace.layers
        return SimpleNamespace(
            package=package,
            mode=mode,
            weight_bytes=get_requested_bytes_by_layer(recording, Category.PARAMETERS, event=0),
            slot_bytes=get_requested_bytes_by_layer(recording, Category.OPTIMIZER, event=0),
            expected_weight_bytes={
                "net.wide": 4 * net.layers[0].count_params(),
                WIDER_LAYER: 4 * net.layers[3].layers[0].count_params(),
            },
            new_blocks={
                (layers[blocks.layer[row]].name, blocks.phase[row], blocks.category[row], blocks.requested_bytes[row])
                for row in np.flatnonzero(blocks.alloc_event > 0)
            },
        )

    return result


def test_existing_weights_and_slots_have_layers(resumed_run):
    for name, size_bytes in resumed_run.expected_weight_bytes.items():
        assert (resumed_run.weight_bytes[name], resumed_run.slot_bytes[name]) == (size_bytes, 2 * size_bytes)


def test_new_tensors_have_layer_phase_and_category(resumed_run):
    blocks = resumed_run.new_blocks
    assert (WIDER_LAYER, Phase.FORWARD, Category.ACTIVATIONS, 4 * 4096 * 2048) in blocks
    if resumed_run.mode != "xla":
        assert (WIDER_LAYER, Phase.BACKWARD, Category.GRADIENTS, WIDER_KERNEL_BYTES) in blocks
        assert {name for name, _, _, size_bytes in blocks if size_bytes == WIDER_KERNEL_BYTES} == {WIDER_LAYER}
    if resumed_run.mode != "xla" and resumed_run.package == "keras":  # tf_keras updates in place, through XLA
        assert (WIDER_LAYER, Phase.OPTIMIZER, Category.TEMPORARIES, WIDER_KERNEL_BYTES) in blocks


@pytest.fixture(scope="module")
def self_contained_cell(gpu):
    """A cell that imports Keras, builds and trains a model twice, and deletes it."""

    @gpu.run
    def result():
        with gm.record() as recording:
            import keras

            for _ in range(2):
                model, _ = workloads.build_dense(keras)
                model.compile("rmsprop", "mse", jit_compile=False)
                x, y = workloads.make_batch(model, 96)
                model.fit(x, y, batch_size=32, validation_data=(x, y), epochs=2, verbose=0)
            del model
            keras.backend.clear_session()
            gc.collect()
        profile = get_profile(recording)
        last_step_event = int(profile.device.steps.end_event[-1]) - 1
        return SimpleNamespace(
            summary=get_device_summary(recording),
            slot_bytes=get_requested_bytes_by_layer(recording, Category.OPTIMIZER, last_step_event),
            current_bytes=get_memory_info()["current"],
            layer_names=[layer.name for layer in profile.trace.layers],
        )

    return result


def test_validation_batches_are_not_steps(self_contained_cell):
    assert self_contained_cell.summary["steps"] == 12


def test_reassigned_slot_keeps_its_layer(self_contained_cell):
    """RMSprop assigns a new tensor to its slot at every step."""
    assert self_contained_cell.slot_bytes["model.inner.wider"] == 4 * (1024 + 1) * 2048


def test_rebound_model_is_marked_replaced(self_contained_cell):
    assert "model (replaced).wide" in self_contained_cell.layer_names


def test_deleted_model_is_freed(self_contained_cell):
    assert self_contained_cell.summary["end_allocated_bytes"] == self_contained_cell.current_bytes < MIB


def test_ambiguous_or_missing_scopes_get_correct_layers(tf_gpu):
    @tf_gpu.run
    def peaks_by_prefix():
        import keras

        tf, peaks = import_tensorflow(), {}
        # As after a rerun: `sequential_1/dense_1` could be a second call of `sequential/dense`.
        old, new = (keras.Sequential([keras.Input((64,)), keras.layers.Dense(4096)]) for _ in range(2))
        table = tf.Variable(tf.zeros((64, 4096)))

        def train_step(forward, weights, x):
            with tf.GradientTape() as tape:
                loss = tf.reduce_mean(tf.square(forward(x)))
            weights[0].assign_sub(tape.gradient(loss, weights)[0])

        def train_epoch(x):
            for batch in tf.data.Dataset.from_tensors(x):
                train_step(old, old.weights, batch)

        for prefix, function in {
            "new.": lambda x: train_step(new, new.weights, x),
            "old.": train_epoch,
            "table": lambda x: train_step(lambda x: tf.nn.relu(x @ table), [table], x),
        }.items():
            with gm.record() as recording:
                tf.function(function)(tf.zeros((1024, 64)))
            peaks[prefix] = get_device_summary(recording)["at_peak"]["by_layer"]
        return peaks

    for prefix, bytes_by_layer in peaks_by_prefix.items():
        assert sum_layer_bytes(bytes_by_layer, prefix) >= 17 * MIB, (prefix, bytes_by_layer)


@pytest.mark.parametrize("method", ["evaluate", pytest.param("predict", marks=pytest.mark.exhaustive)])
def test_inference_has_one_step_per_batch(tf_gpu, method):
    @tf_gpu.run
    def summary():
        import keras

        model, _ = workloads.build_convolutional(keras)
        model.compile(loss="mse")
        arrays = workloads.make_batch(model, 4 * 32)[: 1 if method == "predict" else 2]
        with gm.record() as recording:
            getattr(model, method)(*arrays, batch_size=32, verbose=0)
        return get_device_summary(recording)

    bytes_by_layer = summary["at_peak"]["by_layer"]
    assert (summary["steps"], summary["at_peak"]["phase"]) == (4, "forward")
    assert max(bytes_by_layer, key=bytes_by_layer.get).startswith("model.")


@pytest.fixture(scope="module")
def eager_cell(tf_gpu):
    @tf_gpu.run
    def result():
        tf = import_tensorflow()
        table = tf.Variable(tf.zeros((1024, 1024)))
        with gm.record() as recording:
            first = tf.zeros((3, 1024, 256))
            second = tf.concat([first, first], 0)
            tf.gather(table, [0])
        del second
        return SimpleNamespace(summary=get_device_summary(recording), text=repr(recording))

    return result


def test_plain_variable_is_named_after_python_variable(eager_cell):
    assert eager_cell.summary["at_peak"]["by_layer"]["table"] == 4 * MIB


def test_eager_tensors_have_source_lines(eager_cell):
    lines = eager_cell.text.partition("Largest lines")[2].splitlines()
    assert any("6.0 MiB" in line and "second = tf.concat" in line for line in lines), eager_cell.text
    assert any("3.0 MiB" in line and "first = tf.zeros" in line for line in lines), eager_cell.text


@pytest.fixture(scope="module", params=[True, False], ids=["new_session", "existing_session"])
def session_run(request, tf_gpu):
    starts_in_cell = request.param

    @tf_gpu.run
    def result():
        v1 = import_tensorflow().compat.v1
        from tensorflow.python.eager import context

        v1.disable_eager_execution()
        x = hidden = v1.placeholder("float32", (None, 128))
        for name, shape in {"first": (128, 1024), "second": (1024, 4096)}.items():
            with v1.variable_scope(f"net/{name}"):
                hidden = v1.nn.relu(hidden @ v1.get_variable("kernel", shape))
        train_op = v1.train.AdamOptimizer().minimize(v1.reduce_mean(hidden))

        def start_session():
            session = v1.Session()
            session.run(v1.global_variables_initializer())
            return session

        session = None if starts_in_cell else start_session()
        with gm.record() as recording:
            session = session or start_session()
            for _ in range(3):
                session.run(train_op, {x: np.zeros((2048, 128), "float32")})
        return SimpleNamespace(
            has_eager_context=context.context()._initialized,
            summary=get_device_summary(recording),
            peak_bytes=get_profile(recording).peak.allocated_bytes,
            bytes_by_category=[get_requested_bytes_by_layer(recording, category) for category in WEIGHT_CATEGORIES],
            expected_peak_bytes=get_memory_info()["peak"],  # last, because it starts the eager context
        )

    return result


def test_session_does_not_start_eager_context(session_run):
    assert not session_run.has_eager_context


def test_session_has_exact_peak_and_steps(session_run):
    assert (session_run.summary["steps"], session_run.peak_bytes) == (3, session_run.expected_peak_bytes)


def test_session_layers_come_from_name_scopes(session_run):
    weight_bytes, slot_bytes = session_run.bytes_by_category
    assert (weight_bytes["net.second"], slot_bytes["net.second"]) == (16 * MIB, 32 * MIB)
    assert session_run.summary["at_peak"]["by_layer"]["net.second"] >= 48 * MIB + 32 * MIB


def test_keras_on_pytorch_uses_keras_names(gpu):
    @gpu.with_variables(KERAS_BACKEND="torch").run
    def result():
        import keras
        import torch

        model, batch_size = workloads.build_dense(keras)
        model.compile(keras.optimizers.Adam(gradient_accumulation_steps=2), "mse")
        x, y = workloads.make_batch(model, 3 * batch_size)
        with gm.record() as recording:
            model.fit(x, y, batch_size=batch_size, verbose=0)
        bytes_by_category = [get_requested_bytes_by_layer(recording, category) for category in WEIGHT_CATEGORIES]
        return get_device_summary(recording), *bytes_by_category, torch.cuda.max_memory_allocated()

    summary, weight_bytes, slot_bytes, peak_bytes = result
    assert (summary["framework"], summary["steps"], summary["at_peak"]["allocated_bytes"]) == ("pytorch", 3, peak_bytes)
    assert (weight_bytes["model.inner.wider"], slot_bytes["model.inner.wider"]) == (4 * 1025 * 2048, 8 * 1025 * 2048)
    assert summary["at_peak"]["by_layer"][""] < 0.2 * peak_bytes
    assert not any("torch_params" in name for name in summary["at_peak"]["by_layer"])


def test_mark_has_event_of_its_call(tf_gpu):
    @tf_gpu.run
    def bytes_at_marks():
        with gm.record() as recording:
            tensor = workloads.allocate_chunk(64)
            gm.mark("allocated")
            del tensor
            gm.mark("freed")
        timeline = get_profile(recording).timeline
        return [timeline.allocated_bytes[mark["event"]] for mark in get_device_summary(recording)["marks"]]

    assert bytes_at_marks[0] - bytes_at_marks[1] == 64 * MIB
