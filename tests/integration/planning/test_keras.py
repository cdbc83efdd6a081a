"""Projections and plans of Keras steps agree with plain reruns."""

import runpy
import sys
import weakref
from contextlib import suppress
from types import ModuleType

import pytest

import gpumem_magic as gm
from gpumem_magic.errors import SimulationError
from tests.support.planning import SCRIPT_NAME, apply_code

MODELS = {
    "dense": """\
model = keras.Sequential([keras.Input((256,)), *(layers.Dense(1024, "relu") for _ in range(3)), layers.Dense(10)])
x, y = np.zeros((2 * 32768, 256), "float32"), np.zeros(2 * 32768, "int32")
""",
    "convolutional": """\
model = keras.Sequential([keras.Input((96, 96, 3))])
for width in (64, 128):
    model.add(layers.Conv2D(width, 3, padding="same"))
    model.add(layers.BatchNormalization())
    model.add(layers.ReLU())
model.add(layers.GlobalAveragePooling2D())
model.add(layers.Dense(10))
x, y = np.zeros((2 * 64, 96, 96, 3), "float32"), np.zeros(2 * 64, "int32")
""",
    "transformer": """\
tokens = keras.Input((256,), dtype="int32")
hidden = layers.Embedding(4000, 256)(tokens)
hidden = layers.LayerNormalization()(hidden + layers.MultiHeadAttention(8, 32)(hidden, hidden))
hidden = layers.LayerNormalization()(hidden + layers.Dense(256)(layers.Dense(1024, "gelu")(hidden)))
model = keras.Model(tokens, layers.Dense(4000)(hidden))
x = y = np.zeros((2 * 96, 256), "int32")
""",
}
FIT = "model.fit(x, y, batch_size=len(x) // 2, verbose=0)"
DATASET = "data = tf.data.Dataset.from_tensor_slices((x, y)).batch(len(x) // 2)\n"


def create_script(model, uses_xla, call=FIT, optimizer='"adam"'):
    return (
        "import keras, numpy as np, tensorflow as tf\nfrom keras import layers\n"
        f"{MODELS[model]}loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)\n"
        f"model.compile({optimizer}, loss, jit_compile={uses_xla})\n{call}\n"
    )


def write_script(directory, script):
    path = directory / SCRIPT_NAME
    path.write_text(script)
    return str(path)


def measure_peak(machine, directory, script, limit=None):
    """Run `script` without a recording in a new process. An OOM fails the test."""
    path = write_script(directory, script)

    def run_plainly():
        import tensorflow as tf

        gm.limit(limit)
        runpy.run_path(path)
        return tf.config.experimental.get_memory_info("GPU:0")["peak"]

    return machine.run(run_plainly)


def record_failure(machine, directory, script, limit):
    """Return the projection, with its plans."""
    path = write_script(directory, script)

    def record():
        import tensorflow as tf

        gm.limit(limit)
        # TensorFlow aborts when it deletes the variables of a compiled step that failed, so they stay referenced.
        namespace = vars(sys.modules.setdefault("script", ModuleType("script")))
        with suppress(tf.errors.ResourceExhaustedError), gm.record() as recording:
            exec(compile(script, path, "exec"), namespace)
        report = str(recording)
        assert recording.trace.error == "ResourceExhaustedError"
        assert not recording.trace.warnings
        assert recording.trace.projection.simulated_device, report
        return recording.trace.projection

    return machine.run(record)


def exhaustive(*values):
    return pytest.param(*values, marks=pytest.mark.exhaustive)


@pytest.mark.parametrize(
    ("model", "uses_xla", "call", "limit"),
    [
        ("dense", True, FIT, "800MiB"),
        ("convolutional", False, DATASET + "model.fit(data, verbose=0)", "1100MiB"),
        exhaustive("dense", False, "model.evaluate(x, y, len(x) // 2, verbose=0)", "700MiB"),
        exhaustive("dense", True, "model.predict(x, len(x) // 2, verbose=0)", "800MiB"),
        exhaustive("convolutional", True, FIT, "1500MiB"),
        exhaustive("transformer", False, FIT, "1500MiB"),
        exhaustive("transformer", True, FIT, "1300MiB"),
    ],
    ids=lambda value: str(value).rpartition("model.")[2].partition("(")[0],
)
def test_projection_and_plans_match_reruns(tf_gpu, tmp_path, request, model, uses_xla, call, limit):
    machine, script = tf_gpu.with_standin(), create_script(model, uses_xla, call)
    projection = record_failure(machine, tmp_path, script, limit)
    plans = projection.plan_set.plans
    assert plans, projection.plan_set.message
    # In a nearly full pool, BFC pads a chunk to the end of the pool, so the peak under the limit can be higher.
    # Without XLA it also varies from run to run, with the order in which the executor's threads run the ops.
    limited_bytes = measure_peak(machine, tmp_path, apply_code(script, plans[0].code), limit)
    assert plans[0].peak_allocated_bytes == pytest.approx(limited_bytes, rel=0.2 if uses_xla else 0.35)
    assert plans[0].code.startswith("# Restart") == (uses_xla and ".fit(" in call)
    if request.config.getoption("--exhaustive"):
        tolerance = 0.1 if uses_xla else 0.15  # the executor's order is only approximated
        baseline = (projection.peak_allocated_bytes, projection.margin_bytes, script)
        expectations = [(plan.peak_allocated_bytes, 0, apply_code(script, plan.code)) for plan in plans]
        for expected_bytes, margin_bytes, code in [baseline, *expectations]:
            measured_bytes = measure_peak(machine, tmp_path, code)
            print(f"{code.splitlines()[-1]}: {expected_bytes / measured_bytes - 1:+.1%}")
            assert expected_bytes == pytest.approx(measured_bytes, rel=tolerance, abs=margin_bytes), code


def test_simulation_needs_no_model_and_changes_nothing(tf_gpu, tmp_path):
    call = "model.fit(x, y, len(x) // 2, steps_per_epoch=2, validation_data=(x[:8], y[:8]), verbose=0)"
    optimizer = "keras.optimizers.Adam(1e-4, beta_1=0.8)"
    path = write_script(tmp_path, create_script("dense", False, call, optimizer))

    @tf_gpu.run
    def code():
        import keras
        import tensorflow as tf

        with gm.record() as recording:
            model_reference = weakref.ref(runpy.run_path(path)["model"])
        keras.backend.clear_session()
        assert model_reference() is None
        tf.config.experimental.reset_memory_stats("GPU:0")
        memory_info = tf.config.experimental.get_memory_info("GPU:0")

        (measured,) = recording.trace.devices
        simulated, halved = (recording.simulate(**changes).trace.devices[0] for changes in ({}, {"batch_size": 16384}))
        measured_bytes, simulated_bytes, halved_bytes = (
            device.steps.peak_allocated_bytes.max() for device in (measured, simulated, halved)
        )
        assert (simulated.source, simulated.allocator.kind, len(simulated.steps)) == ("simulated", "bfc", 2)
        assert simulated_bytes == pytest.approx(measured_bytes, rel=0.1)
        assert 0.5 * simulated_bytes < halved_bytes < 0.6 * simulated_bytes
        for changes, cause in (({"precision": "autocast"}, "jit_compile=True"), ({"image_size": 64}, "image_size")):
            with pytest.raises(SimulationError, match=cause):
                recording.simulate(**changes)
        plan = recording.plan("800MiB")["plans"][0]
        assert tf.config.experimental.get_memory_info("GPU:0") == memory_info
        return plan["code"], plan["changes"]

    text, changes = code
    step_count = changes["gradient_accumulation_steps"]
    assert f"model.fit(x, y, {32768 // step_count}, steps_per_epoch={2 * step_count}, " in text
    assert f"Adam(0.0001, beta_1=0.8, gradient_accumulation_steps={step_count})" in text
