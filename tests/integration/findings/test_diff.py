"""Comparisons of two recordings."""

import gc
import importlib.util
import json
import subprocess
import sys

import pytest
import torch

import gpumem_magic as gm
from tests.support import keras_workloads
from tests.support.findings import Encoder, create_batch, run_train_step


@pytest.fixture(scope="module")
def checkpointing_runs(gpu, tmp_path_factory):
    """The paths and PyTorch's peaks for one model without and with checkpointing, under two variable names."""
    directory = tmp_path_factory.mktemp("diff")
    paths = [directory / "plain.gpumem", directory / "<renamed>.gpumem"]

    @gpu.run
    def peaks():
        model = Encoder().cuda()
        optimizer = torch.optim.SGD(model.parameters())
        with gm.record() as recording:
            run_train_step(model, optimizer, create_batch(64))
        recording.save(paths[0])
        plain_peak_bytes = torch.cuda.max_memory_allocated()
        renamed, renamed.use_checkpointing = model, True
        del model
        with gm.record() as recording:
            run_train_step(renamed, optimizer, create_batch(64))
        recording.save(paths[1])
        return [plain_peak_bytes, torch.cuda.max_memory_allocated()]

    return paths, peaks


def test_tables_sum_to_pytorch_peaks(checkpointing_runs):
    paths, peaks = checkpointing_runs
    (device,) = gm.diff(*paths).summary()["devices"]
    assert device["peak_allocated_bytes"] == peaks
    for table in ("by_category", "by_layer"):
        assert [sum(column) for column in zip(*device[table].values(), strict=True)] == peaks


def test_layers_match_across_variable_names(checkpointing_runs):
    (device,) = gm.diff(*checkpointing_runs[0]).summary()["devices"]
    name, (before_bytes, after_bytes) = next(iter(device["by_layer"].items()))
    assert name.startswith("model.blocks.*")
    assert 0 < after_bytes < before_bytes
    assert not any(name.startswith("renamed") for name in device["by_layer"])


def test_html_escapes_file_names(checkpointing_runs):
    assert "<renamed>" not in gm.diff(*checkpointing_runs[0])._repr_mimebundle_()["text/html"]


def test_command_prints_the_summary_as_json(checkpointing_runs):
    paths, _ = checkpointing_runs
    output = subprocess.check_output([sys.executable, "-m", "gpumem_magic", "diff", *paths, "--json"])
    assert json.loads(output) == gm.diff(*paths).summary()


def test_unknown_recording_is_named_in_the_error(checkpointing_runs):
    with pytest.raises(gm.GpumemError, match="nowhere"):
        gm.diff(checkpointing_runs[0][0], "nowhere")


@pytest.mark.skipif(not importlib.util.find_spec("tensorflow"), reason="TensorFlow is not installed")
def test_layers_match_across_rebuilt_keras_models(tf_gpu):
    @tf_gpu.run
    def summary():
        import keras

        for policy in ("float32", "mixed_bfloat16"):
            keras.mixed_precision.set_global_policy(policy)
            layers = [keras.layers.Dense(width, "relu") for width in (512, 1024, 256, 10)]
            model = keras.Sequential([keras.Input((64,)), *layers])
            train, _optimizer = keras_workloads.make_trainer(keras, model, 65536, "fit")
            gc.collect()
            with gm.record(name=policy):
                train(2)
        print(comparison := gm.diff("float32", "mixed_bfloat16"))
        return comparison.summary()

    for name in ("model.dense", "model.dense_1", "model.dense_2"):
        before_bytes, after_bytes = summary["devices"][0]["by_layer"][name]
        assert after_bytes == pytest.approx(before_bytes / 2, rel=0.1)
