"""Checks peaks, overhead and verdicts in 8 minutes: python -m benchmarks.real_gpu OUTPUT.json [SECTION ...]

Every measurement runs in a new process. OUTPUT.json is rewritten after each, so an interrupted run keeps its results.
"""

import ctypes
import gc
import json
import os
import platform
import re
import statistics
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, closing, contextmanager, nullcontext
from functools import partial
from pathlib import Path
from typing import Any

import pytest
import torch

import gpumem_magic as gm
from benchmarks.speed import record_with_pytorch
from tests.support import large_models, workloads
from tests.support.helpers import MIB, get_profile
from tests.support.machine import Machine

TIMEOUT_SECONDS = 440  # no measurement starts later; the longest takes under 40 s
STEP_COUNT = 3
ROUND_COUNT = 3
SECONDS_PER_ROUND = 1.5
SIZE_OFFSETS = (-0.03, -0.005, 0.005, 0.03)  # fractions of the smallest GPU that is reported to fit

Result = dict[str, Any]  # not a `type` statement, which cloudpickle would look up in the job process
Measurement = tuple[Result, Callable[[], Result]]  # its parameters, and the function that measures


def prepare_training(model_name: str) -> Callable[[int], None]:
    workload = large_models.BUILDERS[model_name]()
    optimizer = torch.optim.AdamW(workload.model.parameters())

    def train_steps(step_count: int) -> None:
        workloads.train(workload, optimizer, step_count, autocast=True)
        torch.cuda.synchronize()

    return train_steps


def describe_environment() -> Result:
    return {
        "gpu": torch.cuda.get_device_name(),
        "is_standin": "libstandin" in os.environ.get("LD_PRELOAD", ""),
        "total_bytes": torch.cuda.mem_get_info()[1],
        "python": platform.python_version(),
        "torch": str(torch.__version__),
    }


def measure_plain_peaks(model_name: str) -> Result:
    prepare_training(model_name)(STEP_COUNT)
    return {"allocated_bytes": torch.cuda.max_memory_allocated(), "reserved_bytes": torch.cuda.max_memory_reserved()}


def record_peaks(model_name: str, path: Path) -> Result:
    with gm.record() as recording:
        prepare_training(model_name)(STEP_COUNT)
    recording.save(path)
    summary, timeline = recording.summary(), get_profile(recording).timeline
    return {
        "allocated_bytes": int(timeline.allocated_bytes.max()),
        "reserved_bytes": int(timeline.reserved_bytes.max()),
        "smallest_card_bytes": summary["devices"][0]["smallest_card_bytes"],
        "findings": [(finding["severity"], finding["cause"]) for finding in summary["findings"]],
        "caveats": summary["caveats"],
    }


def list_peak_measurements(gpu: Machine, directory: Path) -> Iterator[Measurement]:
    def compare_peaks(model_name: str) -> Result:
        return {
            "plain": gpu.run(partial(measure_plain_peaks, model_name)),
            "recorded": gpu.run(partial(record_peaks, model_name, directory / f"{model_name}.gpumem")),
        }

    for model_name in large_models.BUILDERS:
        yield {"model": model_name}, partial(compare_peaks, model_name)


@contextmanager
def record_and_report(*, full: bool) -> Iterator[None]:
    with gm.record(full=full) as recording:
        yield
    recording._repr_mimebundle_()


def measure_overhead(model_name: str) -> Result:
    """Wall-clock ratios to the plain run, as medians of interleaved rounds. `cell` includes start and report."""
    train_steps = prepare_training(model_name)

    def time_steps(create_context: Callable[[], AbstractContextManager[Any]], step_count: int) -> dict[str, float]:
        gc.collect()
        cell_start = time.perf_counter()
        with create_context():
            steps_start = time.perf_counter()
            train_steps(step_count)
            steps_seconds = time.perf_counter() - steps_start
        return {"steps": steps_seconds, "cell": time.perf_counter() - cell_start}

    contexts = {
        "plain": nullcontext,
        "gpumem": partial(record_and_report, full=False),
        "gpumem_full": partial(record_and_report, full=True),
        "pytorch_recorder": record_with_pytorch,
    }
    for create_context in contexts.values():  # warm-up
        time_steps(create_context, 2)
    step_seconds = time_steps(nullcontext, STEP_COUNT)["steps"] / STEP_COUNT
    step_count = max(STEP_COUNT, round(SECONDS_PER_ROUND / step_seconds))
    rounds = [{name: time_steps(factory, step_count) for name, factory in contexts.items()} for _ in range(ROUND_COUNT)]
    ratios = {
        name: {
            scope: round(statistics.median(times[name][scope] / times["plain"][scope] for times in rounds), 3)
            for scope in ("steps", "cell")
        }
        for name in contexts
        if name != "plain"
    }
    return {"plain_step_seconds": round(step_seconds, 4), "step_count": step_count} | ratios


def list_overhead_measurements(gpu: Machine, _directory: Path) -> Iterator[Measurement]:
    for model_name in large_models.BUILDERS:
        yield {"model": model_name}, partial(gpu.run, partial(measure_overhead, model_name))


def allocate_spare_memory(gpu_bytes: int) -> None:
    """Leaves a GPU of `gpu_bytes`, so that the driver itself fails further requests."""
    spare_bytes = torch.cuda.mem_get_info()[1] - gpu_bytes
    if status := ctypes.CDLL(None).cudaMalloc(ctypes.byref(ctypes.c_void_p()), ctypes.c_size_t(spare_bytes)):
        raise OSError(f"cudaMalloc of {spare_bytes} bytes returned {status}")


def check_training_fits(model_name: str, shrink_gpu: Callable[[], object]) -> bool:
    shrink_gpu()
    try:
        prepare_training(model_name)(STEP_COUNT)
    except RuntimeError as error:  # on a full GPU, cuBLAS and cuDNN raise errors of their own
        if not re.search("out of memory|CUBLAS_STATUS|CUDNN_STATUS|unable to find an engine", str(error)):
            raise
        return False
    return True


def list_verdict_measurements(gpu: Machine, directory: Path) -> Iterator[Measurement]:
    def compare_verdict(model_name: str, offset: float) -> Result:
        if not (path := directory / f"{model_name}.gpumem").exists():
            gpu.run(partial(record_peaks, model_name, path))
        recording = gm.load(path)
        size_mib = round(recording.summary()["devices"][0]["smallest_card_bytes"] * (1 + offset) / MIB / 2) * 2
        fits = partial(check_training_fits, model_name)
        return {
            "gpu_bytes": size_mib * MIB,
            "verdict": recording.fit(f"{size_mib}MiB")["fits"],
            "rerun_with_cuda_malloc": gpu.run(partial(fits, partial(allocate_spare_memory, size_mib * MIB))),
            "rerun_with_limit": gpu.run(partial(fits, partial(gm.limit, f"{size_mib}MiB"))),
        }

    for offset in SIZE_OFFSETS:
        for model_name in large_models.BUILDERS:
            yield {"model": model_name, "offset": offset}, partial(compare_verdict, model_name, offset)


SECTIONS = {
    "peaks": list_peak_measurements,
    "overhead": list_overhead_measurements,
    "verdicts": list_verdict_measurements,
}


def run_benchmark(output_path: Path, section_names: list[str]) -> None:
    start = time.monotonic()
    os.environ["GPUMEM_PRELOAD"] = " ".join(large_models.MODULES_TO_PRELOAD)
    with closing(Machine(has_real_gpu=True)) as gpu, tempfile.TemporaryDirectory() as directory:
        results = {"environment": gpu.run(describe_environment)}
        for name in section_names:
            for parameters, measure in SECTIONS[name](gpu, Path(directory)):
                try:
                    result = measure() if time.monotonic() - start < TIMEOUT_SECONDS else {"error": "timeout"}
                except pytest.fail.Exception as error:  # Machine.run's report of a failed process
                    result = {"error": str(error).strip().splitlines()[-1]}
                results.setdefault(name, []).append(parameters | result)
                results["elapsed_seconds"] = round(time.monotonic() - start)
                output_path.write_text(json.dumps(results, indent=1) + "\n")
                print(results["elapsed_seconds"], name, json.dumps(parameters | result), flush=True)


if __name__ == "__main__":
    if len(sys.argv) < 2 or not SECTIONS.keys() >= set(sys.argv[2:]):
        sys.exit(f"{__doc__}\nThe sections are {', '.join(SECTIONS)}.")
    run_benchmark(Path(sys.argv[1]), sys.argv[2:] or list(SECTIONS))
