"""Measures the estimate's error and overhead: python -m benchmarks.estimate [pytorch] [keras] [cost]"""

import json
import sys
import time
from collections.abc import Callable
from contextlib import closing, nullcontext
from functools import partial
from statistics import median
from typing import Any, NamedTuple

import torch
from torch import nn

import gpumem_magic as gm
from tests.support import keras_workloads, models, workloads
from tests.support.helpers import MIB, get_device_summary, get_profile
from tests.support.machine import ROOT, Machine

SETUPS = {name: models.Setup(build) for name, build in models.MODELS.items()} | models.SETUPS
H100_PEAKS = json.loads((ROOT / "tests" / "data" / "peaks.json").read_text())["peaks"]
H100_VARIABLES = {"TORCH_CUBLAS_WORKSPACE_CACHE": "1"}  # the H100's PyTorch 2.11 had persistent workspaces
_ROUND_COUNT = 3


class Estimate(NamedTuple):
    peak_bytes: int
    below_bytes: int
    above_bytes: int

    def covers(self, real_bytes: int) -> bool:
        return -self.below_bytes <= real_bytes - self.peak_bytes <= self.above_bytes

    def format_cells(self) -> str:
        return f"{self.peak_bytes / MIB:,.0f} MiB | -{self.below_bytes / MIB:,.0f}, +{self.above_bytes / MIB:,.0f} MiB"


def estimate_peak(setup: models.Setup) -> Estimate:
    with gm.record() as recording:
        setup.run("cpu")
    return _get_estimate(recording)


def _get_estimate(recording: gm.Recording) -> Estimate:
    device = get_profile(recording).device
    peak_bytes = get_device_summary(recording)["peak_allocated_bytes"]
    return Estimate(peak_bytes, device.margin_below_bytes, device.margin_above_bytes)


def measure_counter_peak(setup: models.Setup) -> int:
    setup.run("cuda")
    return torch.cuda.max_memory_allocated()


def report_pytorch_peaks(gpu: Machine) -> None:
    print("| Model | Estimate | Margin | Against the stand-in | Against the H100 | H100 in the margin |")
    print("|---|---|---|---|---|---|")
    standin_errors, h100_errors = [], []
    for name, setup in SETUPS.items():
        estimate = gpu.without_gpu().run(partial(estimate_peak, setup))
        standin_bytes = gpu.with_standin(capability="8.0").run(partial(measure_counter_peak, setup))
        standin_errors.append(estimate.peak_bytes / standin_bytes - 1)
        cells = [name, estimate.format_cells(), f"{round(standin_errors[-1], 4) + 0.0:+.2%}", "", ""]
        if h100_peaks := H100_PEAKS.get(name):
            estimate = gpu.without_gpu().with_variables(**H100_VARIABLES).run(partial(estimate_peak, setup))
            h100_errors.append(estimate.peak_bytes / h100_peaks["allocated_bytes"] - 1)
            cells[-2:] = f"{h100_errors[-1]:+.1%}", _format_boolean(estimate.covers(h100_peaks["allocated_bytes"]))
        print(f"| {' | '.join(cells)} |", flush=True)
    for reference, errors in (("stand-in", standin_errors), ("H100", h100_errors)):
        if magnitudes := [abs(error) for error in errors]:
            statistics = f"median {median(magnitudes):.2%}, worst {max(magnitudes):.2%}"
            print(f"\nAgainst the {reference}: {statistics}, of {len(magnitudes)}.")


def record_keras_peak(build: Callable[..., Any], mode: str) -> Estimate:
    """With a GPU, the returned peak is measured and not estimated."""
    with gm.record() as recording:
        import keras

        keras_workloads.make_trainer(keras, *build(keras), mode)[0](2)
    return _get_estimate(recording)


def report_keras_peaks(gpu: Machine) -> None:
    print("\n| Keras model | Run by | Estimate | Margin | Against the stand-in | In the margin |")
    print("|---|---|---|---|---|---|")
    for build in (keras_workloads.build_dense, keras_workloads.build_convolutional, keras_workloads.build_attention):
        for mode in ("eager", "fit", "xla"):
            estimate, standin = (
                machine.run(partial(record_keras_peak, build, mode))
                for machine in (gpu.without_gpu(), gpu.with_standin())
            )
            error = estimate.peak_bytes / standin.peak_bytes - 1
            verdict = f"{error:+.1%} | {_format_boolean(estimate.covers(standin.peak_bytes))}"
            print(
                f"| {build.__name__.removeprefix('build_')} | {mode} | {estimate.format_cells()} | {verdict} |",
                flush=True,
            )


def _format_boolean(value: bool) -> str:
    return "yes" if value else "no"


def build_tiny_mlp(device: str) -> workloads.Workload:
    model = nn.Sequential(nn.Linear(784, 128), nn.ReLU(), nn.Dropout(0.1), nn.Linear(128, 10))
    return workloads.Workload(model, workloads.make_image_loader((64, 784), device), nn.functional.cross_entropy)


def measure_step_seconds(setup: models.Setup, step_count: int) -> list[float]:
    """Return the minimum CPU time per step, without and with a recording."""
    torch.set_num_threads(1)
    workload = setup.build_workload("cpu")
    optimizer = torch.optim.AdamW(workload.model.parameters())

    def time_step(is_recorded: bool) -> float:
        start_s = time.process_time()
        with gm.record() if is_recorded else nullcontext():
            workloads.train(workload, optimizer, step_count)
        return (time.process_time() - start_s) / step_count

    return [
        min(times) for times in zip(*((time_step(False), time_step(True)) for _ in range(_ROUND_COUNT)), strict=True)
    ]


def report_overhead(gpu: Machine) -> None:
    print("\n| Model | Step | Recorded |\n|---|---|---|")
    for name, build, step_count in (
        ("two-layer MLP, batch 64", build_tiny_mlp, 1000),
        ("transformer, batch 8", workloads.build_transformer, 3),
        ("resnet18, batch 8", partial(workloads.build_resnet, batch_size=8), 3),
    ):
        plain_s, recorded_s = gpu.without_gpu().run(partial(measure_step_seconds, models.Setup(build), step_count))
        print(f"| {name} | {plain_s * 1000:,.1f} ms | x{recorded_s / plain_s:.2f} |", flush=True)


if __name__ == "__main__":
    sections = {"pytorch": report_pytorch_peaks, "keras": report_keras_peaks, "cost": report_overhead}
    with closing(Machine(has_real_gpu=False)) as machine:
        for section in sys.argv[1:] or sections:
            sections[section](machine)
