"""The main workflow, in a kernel with the installed package. `scripts/dev.py matrix` runs it in each environment."""

import importlib.metadata
import importlib.util
import json
import os
import subprocess
import sys

import pytest
from packaging.version import Version

from tests.support.helpers import GIB

WIDGET_MIME_TYPE = "application/vnd.jupyter.widget-view+json"
HAS_LAYERS = Version(importlib.metadata.version("torch")) >= Version("2.10")
MODEL = """
import torch
from torch import nn
device = "cuda" if torch.cuda.is_available() else "cpu"
model = nn.Sequential(nn.Linear(512, 2048), nn.ReLU(), nn.Linear(2048, 8)).to(device)
optimizer = torch.optim.Adam(model.parameters())
def train(batch_size):
    for _ in range(3):
        model(torch.ones(batch_size, 512, device=device)).sum().backward()
        optimizer.step()
        optimizer.zero_grad()
"""
KERAS = """
import keras, numpy, tensorflow as tf
model = keras.Sequential([keras.Input([512]), keras.layers.Dense(2048, name="wide"), keras.layers.Dense(8)])
model.compile("adam", "mse")
def train(batch_size):
    inputs, targets = numpy.ones((3 * batch_size, 512), "f"), numpy.ones((3 * batch_size, 8), "f")
    model.fit(inputs, targets, batch_size=batch_size, verbose=0)
"""


def run_cell(kernel, code):
    cell = kernel.run(code)
    assert cell.status == "ok", (cell.tracebacks, cell.printed)
    return cell


@pytest.fixture(scope="module")
def kernel(gpu, tmp_path_factory):
    with gpu.start_kernel(tmp_path_factory.mktemp("job")) as started:
        assert started.evaluate("gm.__file__").startswith(sys.prefix)
        run_cell(started, MODEL)
        yield started


def test_recording(kernel):
    cell = run_cell(kernel, "%%gpumem --name small\ntrain(2048)\n40 + 2")
    assert (cell.value, cell.printed) == ("42", "")
    assert {"text/html", "image/png"} < cell.report.keys()
    summary = kernel.evaluate("gm.last().summary()")
    (device,) = summary["devices"]
    assert device["peak_allocated_bytes"] == kernel.evaluate("torch.cuda.max_memory_allocated()")
    assert device["steps"] == 3
    assert ("model.0" in device["at_peak"]["by_layer"]) == HAS_LAYERS
    assert ["from its counters" in warning for warning in summary["caveats"]] == ([] if HAS_LAYERS else [True])


@pytest.mark.skipif(HAS_LAYERS, reason="this PyTorch can be limited")
def test_limit_names_the_required_version(kernel):
    assert "install PyTorch 2.10 or later" in kernel.run("%gpumem_limit 2GB").printed


@pytest.mark.skipif(not HAS_LAYERS, reason="a limit needs PyTorch 2.10")
def test_oom_under_a_limit_and_recovery(kernel):
    assert "acts as a GPU of 2.00 GiB" in run_cell(kernel, "%gpumem_limit 2GB").printed
    assert kernel.evaluate("torch.cuda.get_device_properties(0).total_memory") == 2 * GIB
    cell = kernel.run("%%gpumem\ntrain(110_000)")
    assert (cell.status, len(cell.tracebacks)) == ("error", 1)
    assert cell.report["text/plain"].startswith("Out of memory")
    assert kernel.evaluate("gm.last().summary()['findings'][0]['cause']") == "working_set_too_big"
    assert "(working_set_too_big)" in run_cell(kernel, "%gpumem_explain").printed
    assert run_cell(kernel, "%gpumem_who").printed.count("iB  the last traceback") == 1
    run_cell(kernel, "%gpumem_free\n%gpumem_limit off")
    assert kernel.evaluate("torch.cuda.memory_allocated()") < GIB // 8
    run_cell(kernel, "train(110_000)")


def test_fit_and_diff(kernel):
    run_cell(kernel, "%gpumem --quiet --name few train(2048)\n%gpumem --quiet --name many train(8192)")
    assert "few" in run_cell(kernel, "%gpumem_diff few many").report["text/plain"]
    fit_text = kernel.run("%gpumem_fit T4 --of few --batch many").printed
    assert ("The largest batch size that fits" if HAS_LAYERS else "only its counters were recorded") in fit_text
    if HAS_LAYERS:
        assert WIDGET_MIME_TYPE in run_cell(kernel, "%gpumem_fit").report


def test_saving_sharing_and_widgets(kernel):
    run_cell(kernel, "%%gpumem --quiet --save job.gpumem\ntrain(2048)")
    run_cell(kernel, "%gpumem_note --at peak look here")
    saved = kernel.evaluate("gm.last().summary()")
    assert "issue.md" in run_cell(kernel, "%gpumem_share").printed
    assert "look here" in run_cell(kernel, "%gpumem_load job.gpumem").report["text/plain"]
    assert kernel.evaluate("gm.last().summary()") == saved
    assert "image/png" in run_cell(kernel, "gm.last().plot()").get_contents("execute_result")[0]["data"]
    cell = run_cell(kernel, "%%gpumem --widget\ntrain(2048)")
    widget_states = {content["comm_id"]: content["data"]["state"] for content in cell.get_contents("comm_open")}
    assert widget_states[cell.report[WIDGET_MIME_TYPE]["model_id"]]["_packed"]
    widget_cell = run_cell(kernel, "gm.last().widget()")
    assert any(
        WIDGET_MIME_TYPE in content["data"]
        for content in widget_cell.displays + widget_cell.get_contents("execute_result")
    )


def test_help_completion_and_reloading(kernel):
    assert "--limit SIZE" in kernel.get_help("%%gpumem")
    assert kernel.complete("%%gpumem --li") == ["%%gpumem --limit"]
    assert kernel.complete("%gpumem_fit T") == ["%gpumem_fit T4 16GB"]
    run_cell(kernel, "%reload_ext gpumem_magic")
    assert run_cell(kernel, "%%gpumem\ntrain(64)").report["text/plain"].startswith("Peak")


@pytest.mark.parametrize("has_gpu", [True, False])
def test_keras(gpu, tmp_path, has_gpu):
    if not importlib.util.find_spec("tensorflow"):
        pytest.skip("this environment has no TensorFlow")
    with (gpu if has_gpu else gpu.without_gpu()).start_kernel(tmp_path) as kernel:
        run_cell(kernel, "%gpumem_limit 2GB")
        run_cell(kernel, f"%%gpumem --quiet\n{KERAS}")  # without oneDNN, the estimate must see TensorFlow start
        run_cell(kernel, "%%gpumem\ntrain(2048)")
        (device,) = kernel.evaluate("gm.last().summary()['devices']")
        assert device["steps"] == 3
        assert any(layer.endswith("wide") for layer in device["at_peak"]["by_layer"])
        assert run_cell(kernel, "%gpumem_fit T4").printed.startswith("Fits" if has_gpu else "Should fit")
        if has_gpu:
            assert device["peak_allocated_bytes"] == kernel.evaluate(
                "tf.config.experimental.get_memory_info('GPU:0')['peak']"
            )
            assert kernel.run("%%gpumem\ntf.random.uniform([1 << 30])").status == "error"
            assert kernel.evaluate("gm.last().summary()['findings'][0]['cause']") == "too_large_for_card"


def test_terminal_ipython_and_cli_without_gpu(gpu, tmp_path):
    cells = ["%load_ext gpumem_magic", MODEL, "%%gpumem --save cpu.gpumem\ntrain(2048)"]
    code = "; ".join(f"get_ipython().run_cell({cell!r})" for cell in cells)
    options = {
        "env": gpu.without_gpu().get_environment() | {"IPYTHONDIR": os.fspath(tmp_path)},
        "cwd": tmp_path,
        "text": True,
    }
    printed = subprocess.check_output([sys.executable, "-m", "IPython", "-c", code], **options)
    summary_json = subprocess.check_output(
        [sys.executable, "-m", "gpumem_magic", "show", "--json", "cpu.gpumem"], **options
    )
    assert "Estimated peak" in printed
    assert (json.loads(summary_json)["devices"][0]["steps"], json.loads(summary_json)["caveats"]) == (3, [])
