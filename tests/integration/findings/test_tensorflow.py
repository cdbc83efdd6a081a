"""Findings that need TensorFlow."""

import gc
import importlib.util
import os
from contextlib import suppress

import numpy as np
import pytest
import torch

import gpumem_magic as gm
from gpumem_magic.capture.device_usage import measure_device_usage
from gpumem_magic.report.usage import format_device_usage
from tests.support import keras_workloads
from tests.support.findings import get_alarm_causes, get_finding, parse_number_after, record_findings
from tests.support.helpers import GIB, allocate_mib
from tests.support.keras_workloads import allocate_chunk, get_memory_info, import_tensorflow

pytestmark = pytest.mark.skipif(not importlib.util.find_spec("tensorflow"), reason="TensorFlow is not installed")

LAYER_COUNT, LAYER_WIDTH = 15, 3072


def measure_allocated_bytes():
    gc.collect()
    return get_memory_info()["current"]


def get_usage_text():
    usages, is_complete = measure_device_usage({})
    print(text := format_device_usage(usages, is_complete=is_complete))
    return " ".join(text.split())


def record_v1_session(gpu, memory_fraction, log_path):
    def record():
        v1 = import_tensorflow().compat.v1
        v1.disable_eager_execution()
        x = hidden = v1.placeholder("float32", (None, LAYER_WIDTH))
        zeros = v1.zeros_initializer()
        for index in range(LAYER_COUNT):
            with v1.variable_scope(f"generator/layer{index}"):
                hidden = hidden @ v1.get_variable("kernel", (LAYER_WIDTH, LAYER_WIDTH), initializer=zeros)
        weights = v1.trainable_variables()
        sums = [v1.get_variable(f"{w.op.name}/sum", w.shape, initializer=zeros, trainable=False) for w in weights]
        updates = [total.assign_add(grad) for total, grad in zip(sums, v1.gradients(hidden, weights), strict=True)]
        step = v1.train.AdamOptimizer().apply_gradients(zip(updates, weights, strict=True))
        config = v1.ConfigProto(gpu_options=v1.GPUOptions(per_process_gpu_memory_fraction=memory_fraction))
        config.gpu_options.experimental.disallow_retry_on_allocation_failure = True
        with log_path.open("w") as log:
            os.dup2(log.fileno(), 2)
            try:
                with gm.record() as recording, v1.Session(config=config) as session:
                    session.run(v1.global_variables_initializer())
                    session.run(step, {x: np.zeros((1, LAYER_WIDTH), "float32")})
            except v1.errors.ResourceExhaustedError as error:
                log.write(str(error))
        print(recording)
        return recording.summary()["findings"]

    return gpu.with_standin(memory="6G", capability="6.1").with_variables(TF_CPP_MIN_LOG_LEVEL="0").run(record)


@pytest.fixture(scope="module")
def capped_session(gpu, tmp_path_factory):
    """The findings and the log. TensorFlow reads its log level at import, so this cannot use `tf_gpu`."""
    log_path = tmp_path_factory.mktemp("session") / "log"
    return record_v1_session(gpu, 0.375, log_path), log_path.read_text()


def test_memory_fraction_is_a_cap(capped_session):
    findings, _ = capped_session
    assert get_alarm_causes(findings) == ["cap"]
    assert "A lower fraction only lowers this cap" in findings[0]["message"]


def test_log_is_explained_as_a_cap(capped_session):
    explanation = gm.explain(f"per_process_gpu_memory_fraction=0.375\n{capped_session[1]}")
    assert explanation["cause"] == "cap"
    assert "memory was already full" in explanation["message"]


def test_session_without_memory_fraction_has_no_alarm(tf_gpu, tmp_path):
    assert get_alarm_causes(record_v1_session(tf_gpu, 0, tmp_path / "log")) == []


def record_mirrored_step(tf_gpu, **standin_options):
    def record():
        tf = import_tensorflow(disable_oom_retry=True)
        import keras

        strategy = tf.distribute.MirroredStrategy(cross_device_ops=tf.distribute.ReductionToOneDevice())
        with strategy.scope():
            model, _ = keras_workloads.build_dense(keras)
        step = tf.function(lambda: strategy.run(lambda: model(tf.zeros((100_000, 128)))))
        with suppress(tf.errors.ResourceExhaustedError), gm.record() as recording:
            step()
        print(recording)
        return recording.summary()["findings"]

    machine = tf_gpu.with_standin(gpus=2, memory="4G", capability="6.1", **standin_options)
    return machine.with_variables(TF_FORCE_GPU_ALLOW_GROWTH="true").run(record)


def test_display_gpu_is_the_most_constrained(tf_gpu):
    findings = record_mirrored_step(tf_gpu, graphics="2400M,0")
    assert (findings[0]["cause"], findings[0]["severity"], findings[0]["device"]) == ("other_process", "error", "GPU:0")
    assert "display process" in findings[0]["message"]
    finding = get_finding(findings, "tightest_card")
    assert finding["device"] == "GPU:0"
    for expected in ("2.34 GiB of that for the display", "GPU:1: ", "memory growth on"):
        assert expected in finding["message"]


def test_equal_gpus_have_no_alarm(tf_gpu):
    assert get_alarm_causes(record_mirrored_step(tf_gpu)) == []


@pytest.mark.parametrize("allow_growth", [False, True])
def test_pool_next_to_pytorch_belongs_to_this_process(tf_gpu, allow_growth):
    @tf_gpu.with_standin(memory="8G").with_variables(TF_FORCE_GPU_ALLOW_GROWTH=str(allow_growth).lower()).run
    def result():
        small = allocate_chunk(4)
        return record_findings(lambda: [allocate_mib(100) for _ in range(30)]), get_usage_text(), len(small)

    findings, usage_text, _ = result
    assert "4.0 MiB small" in usage_text
    assert ("This process reserved" in usage_text) != allow_growth
    assert get_alarm_causes(findings)[:1] == ([] if allow_growth else ["pool_taken_up_front"])
    assert "other_process" not in get_alarm_causes(findings)
    if not allow_growth:
        assert "set_memory_growth" in findings[0]["fix"]
        assert findings[0]["saves_bytes"] > 6 * GIB


def test_live_exception_is_explained_with_the_pool_size(tf_gpu):
    @tf_gpu.with_standin(memory="4G").run
    def causes():
        with pytest.raises(import_tensorflow(disable_oom_retry=True).errors.ResourceExhaustedError) as raised:
            allocate_chunk(3000)
        return gm.explain(raised.value)["cause"], gm.explain(str(raised.value))["cause"]

    assert causes == ("too_large_for_card", "undetermined")


@pytest.mark.parametrize("mode", ["eager", pytest.param("xla", marks=pytest.mark.exhaustive)])
def test_healthy_keras_training_has_no_alarm(tf_gpu, mode):
    @tf_gpu.run
    def findings():
        import keras

        train, _optimizer = keras_workloads.make_trainer(keras, *keras_workloads.build_dense(keras), mode)
        return record_findings(lambda: train(6))

    assert get_alarm_causes(findings) == []


@pytest.mark.parametrize("jit_compile", [False, pytest.param(True, marks=pytest.mark.exhaustive)])
def test_keras_predict_is_not_a_leak(tf_gpu, jit_compile):
    """Each batch adds 1.5 MiB, which exceeds the warning threshold for a leak."""

    @tf_gpu.run
    def findings():
        import keras

        model = keras.Sequential([keras.Input((64,)), keras.layers.Dense(4096)])
        model.jit_compile = jit_compile
        return record_findings(lambda: model.predict(np.zeros((8 * 96, 64), "float32"), batch_size=96, verbose=0))

    assert get_alarm_causes(findings) == []


@pytest.mark.parametrize("keeps_models", [False, True])
def test_models_that_accumulate_in_a_sweep_are_counted(tf_gpu, keeps_models):
    @tf_gpu.run
    def result():
        import keras

        results = []
        with gm.record() as recording:
            for _ in range(4):
                keras.backend.clear_session()
                model = keras.Sequential([keras.Input((128,)), keras.layers.Dense(4096), keras.layers.Dense(10)])
                model.compile("adam", "mse", jit_compile=False)
                history = model.fit(*keras_workloads.make_batch(model, 96), verbose=0)
                results.append(history if keeps_models else history.history)
        print(recording)
        return recording.summary()["findings"], get_usage_text(), torch.cuda.is_initialized()

    findings, usage_text, is_torch_initialized = result
    assert not is_torch_initialized
    assert get_alarm_causes(findings) == (["stale_holder"] if keeps_models else [])
    if keeps_models:
        assert findings[0]["message"].startswith("4 models are alive, held by results")
        assert "models are alive in results" in usage_text


def test_stored_layer_outputs_are_a_leak(tf_gpu):
    @tf_gpu.run
    def result():
        import keras

        (model, _), outputs = keras_workloads.build_dense(keras), []
        initial_bytes = measure_allocated_bytes()
        findings = record_findings(
            lambda: [outputs.append(model.layers[0](np.zeros((512, 128), "float32"))) for _ in range(8)]
        )
        return findings[0], (measure_allocated_bytes() - initial_bytes) / len(outputs)

    finding, bytes_per_step = result
    assert (finding["cause"], finding["holder"]) == ("leak", "outputs")
    # An unsplit chunk includes the rest of its free block, so the growth can differ between steps.
    assert parse_number_after("grows by", finding["message"]) == pytest.approx(bytes_per_step, rel=0.15)
