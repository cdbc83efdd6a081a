"""Copies of host data that run out of GPU memory, which TensorFlow reports without a size."""

import os
import re

import numpy as np
import pytest

import gpumem_magic as gm
from tests.support.helpers import MIB, get_device_summary
from tests.support.keras_workloads import get_memory_info, import_tensorflow

ROW_COUNT, WIDTH = 40_000, 1024  # 156 MiB of float32, on a GPU whose pool has 116 MiB
EXHAUSTIVE = pytest.mark.exhaustive
SETUP = f"""
import keras, numpy as np, tensorflow as tf
net = keras.Sequential([keras.Input(({WIDTH},)), keras.layers.Dense(16), keras.layers.Dense(1)])
net.compile("adam", "mse")
features, targets = np.zeros(({ROW_COUNT}, {WIDTH}), "float32"), np.zeros(({ROW_COUNT}, 1), "float32")
"""


@pytest.fixture
def small_gpu(tf_gpu):
    return tf_gpu.with_standin(memory="641M")


def create_namespace():
    import_tensorflow(disable_oom_retry=True)
    namespace = {}
    exec(SETUP, namespace)
    return namespace


def record_oom(source, namespace, directory):
    """Return the recording of `source`, and the size of the failed request in TensorFlow's own log."""
    tf, script_path, log_path = import_tensorflow(), directory / "train.py", directory / "log"
    script_path.write_text(source)
    with log_path.open("w") as log:
        os.dup2(log.fileno(), 2)
        with pytest.raises((tf.errors.InternalError, tf.errors.ResourceExhaustedError)), gm.record() as recording:
            exec(compile(source, str(script_path), "exec"), namespace)
    return recording, int(re.findall(r"\(rounded to (\d+)\)", log_path.read_text())[-1])


@pytest.mark.parametrize(
    "source",
    [
        pytest.param("tf.constant(features)", marks=EXHAUSTIVE),
        "tf.constant(features, tf.float64)",
        "tf.constant([[0.0] * 1024] * 32768)",
        pytest.param("tf.Variable(features)", marks=EXHAUSTIVE),
        "net(features)",
        pytest.param("tf.square(features)", marks=EXHAUSTIVE),
        pytest.param("tf.square(host_tensor)", marks=EXHAUSTIVE),
        "tf.identity(host_tensor)",
        "tf.matmul(small_host_tensor, host_tensor, transpose_b=True)",
        "tf.function(lambda x: tf.reduce_sum(x * x))(host_tensor)",
        "net.fit(tf.data.Dataset.from_tensors((host_tensor, targets)), shuffle=False, verbose=0)",
        "with tf.Graph().as_default(): tf.compat.v1.Session().run(-(x := tf.compat.v1.placeholder('float32')), "
        "{x: features})",
    ],
)
def test_failed_copy_size_matches_tensorflow_log(small_gpu, tmp_path, source):
    @small_gpu.run
    def result():
        namespace, tf = create_namespace(), import_tensorflow()
        with tf.device("CPU"):
            namespace["host_tensor"] = tf.constant(namespace["features"])
            namespace["small_host_tensor"] = tf.constant(namespace["features"][:15_000])
        recording, logged_bytes = record_oom(source, namespace, tmp_path)
        return get_device_summary(recording), recording.summary()["findings"][0]["cause"], logged_bytes

    summary, cause, logged_bytes = result
    (oom,) = summary["failures"]
    assert (oom["requested_bytes"], oom["fatal"]) == (logged_bytes, True)
    assert cause == "working_set_too_big"
    assert summary["smallest_card_bytes"] > 641 * MIB
    assert set(summary["cards"].values()) == {"gets_past"}


@pytest.mark.parametrize(
    "source",
    [
        "history = net.fit(features, targets, batch_size=4000, epochs=2, verbose=0)",
        pytest.param("net.fit(x=[features], y=targets, batch_size=4000, shuffle=False, verbose=0)", marks=EXHAUSTIVE),
        "net.fit(features[:4000], targets[:4000], 4000, validation_data=(features, targets), verbose=0)",
        pytest.param("net.evaluate(features, targets, 4000, verbose=0)", marks=EXHAUSTIVE),
        "net.predict(features, batch_size=4000, verbose=0)",
    ],
)
def test_dataset_advice_succeeds_when_applied(small_gpu, tmp_path, source):
    @small_gpu.run
    def result():
        namespace = create_namespace()
        recording, logged_bytes = record_oom(source, namespace, tmp_path)
        findings = recording.summary()["findings"]
        for statement in re.findall("`([^`]+)`", findings[0]["fix"]):
            exec(statement, namespace)
        row_count = sum(len(batch[0][0] if "[features]" in source else batch[0]) for batch in namespace["dataset"])
        return findings, str(recording), logged_bytes, row_count, get_memory_info()["peak"]

    findings, text, logged_bytes, row_count, peak_bytes = result
    assert [finding["cause"] for finding in findings] == ["dataset_on_gpu"]
    assert f"Out of memory: {logged_bytes / MIB + 0.01:.1f} MiB requested" in text
    assert "Fits" not in text
    assert row_count == (4000 if "validation_data" in source else ROW_COUNT)
    assert peak_bytes > 4000 * WIDTH * 4  # the rerun's batches did reach the GPU


def test_from_tensor_slices_advice_succeeds_when_applied(small_gpu, tmp_path):
    @small_gpu.run
    def row_count():
        namespace, source = create_namespace(), "dataset = tf.data.Dataset.from_tensor_slices((features, targets))"
        (finding,) = record_oom(source, namespace, tmp_path)[0].summary()["findings"]
        exec(f"{re.search('`([^`]+)`', finding['fix'])[1]} {source}", namespace)
        return len(namespace["dataset"])

    assert row_count == ROW_COUNT


def test_small_dataset_on_full_gpu_is_not_the_cause(small_gpu, tmp_path):
    @small_gpu.run
    def causes():
        namespace = create_namespace()
        namespace["tensors"] = [import_tensorflow().zeros((1024, 1024)) for _ in range(27)]
        recording, _ = record_oom("net.fit(features[:2000], targets[:2000], verbose=0)", namespace, tmp_path)
        return [finding["cause"] for finding in recording.summary()["findings"]]

    assert "working_set_too_big" in causes
    assert "dataset_on_gpu" not in causes


def test_copy_of_unknown_size_reports_lower_bound(small_gpu, tmp_path):
    @small_gpu.run
    def result():
        namespace, tf = create_namespace(), import_tensorflow()
        with tf.device("CPU"):
            namespace["batches"] = iter(tf.data.Dataset.from_tensors(namespace["features"]))
        source = "tf.function(lambda: tf.reduce_sum(next(batches) ** 2))()"
        recording, logged_bytes = record_oom(source, namespace, tmp_path)
        return recording.summary(), str(recording), logged_bytes

    summary, text, logged_bytes = result
    (device,) = summary["devices"]
    assert device["failures"][0]["is_size_lower_bound"]
    assert device["failures"][0]["requested_bytes"] <= logged_bytes
    assert "Out of memory: at least " in text
    assert summary["findings"][0]["cause"] != "fragmentation"
    assert set(device["cards"].values()) == {"incomplete"}


def test_caught_copy_is_not_fatal_despite_later_internal_error(small_gpu):
    @small_gpu.run
    def oom_events():
        tf = import_tensorflow(disable_oom_retry=True)
        with pytest.raises(tf.errors.InternalError, match="unrelated"), gm.record() as recording:  # noqa: PT012
            with pytest.raises(tf.errors.InternalError):
                tf.constant(np.zeros((ROW_COUNT, WIDTH), "float32"))
            raise tf.errors.InternalError(node_def=None, op=None, message="unrelated")
        return get_device_summary(recording)["failures"]

    assert [(oom["requested_bytes"], oom["fatal"]) for oom in oom_events] == [(ROW_COUNT * WIDTH * 4, False)]
