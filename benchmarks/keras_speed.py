"""Measures the recording overhead in TensorFlow: python -m tests.standin python -m benchmarks.keras_speed

Arguments select sections: an execution mode (fit, xla, function, eager), `application` or `memory`.
"""

import gc
import statistics
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import keras
import psutil
import tensorflow as tf

import gpumem_magic as gm
from tests.support import keras_workloads as workloads

STEP_COUNT = 1_000
ROUND_COUNTS = {"fit": 7, "xla": 7, "function": 7, "eager": 1}
APPLICATION_ROUND_COUNTS = {"fit": 3, "xla": 3}
MODE_LABELS = {"fit": "`fit`", "xla": "`fit`, XLA", "function": "`tf.function`", "eager": "eager"}
BATCH_SIZE = 8  # so that copying the input does not hide the costs
MEMORY_STEP_COUNTS = (1_000, 100_000)
SAMPLE_INTERVAL_SECONDS = 0.01


def build_mobilenet_v2(keras_module: Any) -> tuple[Any, int]:
    return keras_module.applications.MobileNetV2((96, 96, 3), weights=None, classes=workloads.CLASS_COUNT), BATCH_SIZE


@contextmanager
def record_and_report() -> Iterator[None]:
    with gm.record() as recording:
        yield
    recording._repr_mimebundle_()


def get_cpu_seconds() -> float:
    """Includes child processes."""
    times = psutil.Process().cpu_times()
    return float(time.process_time() + times.children_user + times.children_system)


def measure_cell_seconds(train: Callable[[int], Any], step_count: int, context: AbstractContextManager[Any]) -> float:
    gc.collect()
    start_seconds = get_cpu_seconds()
    with context:
        train(step_count)
    return get_cpu_seconds() - start_seconds


def create_warm_trainer(model: Any, mode: str) -> Callable[[int], Any]:
    """Warm up, so that graph tracing and imports are not timed."""
    train: Callable[[int], Any] = workloads.make_trainer(keras, model, BATCH_SIZE, mode)[0]
    measure_cell_seconds(train, 3, record_and_report())
    return train


def measure_overhead_row(build: Callable[[Any], Any], mode: str, round_count: int) -> str:
    train, context_factories = create_warm_trainer(build(keras)[0], mode), (nullcontext, record_and_report)
    timings = [
        [measure_cell_seconds(train, STEP_COUNT, create_context()) for create_context in context_factories]
        for _ in range(round_count)
    ]
    plain_s, ratio = (
        statistics.median(plain for plain, _ in timings),
        statistics.median(recorded / plain for plain, recorded in timings),
    )
    name = build.__name__.removeprefix("build_")
    return f"| {name} | {MODE_LABELS[mode]} | {1000 * plain_s / STEP_COUNT:.1f} ms | x{ratio:.2f} |"


def measure_extra_host_bytes(step_count: int) -> int:
    """Return the peak growth of resident memory between an unrecorded run and the end of the report."""
    model = keras.Sequential([keras.Input((8,)), keras.layers.Dense(workloads.CLASS_COUNT)])
    train, process, finished = (
        workloads.make_trainer(keras, model, BATCH_SIZE, "function")[0],
        psutil.Process(),
        threading.Event(),
    )
    train(STEP_COUNT)
    initial_bytes = peak_bytes = process.memory_info().rss

    def sample_memory() -> None:
        nonlocal peak_bytes
        while not finished.wait(SAMPLE_INTERVAL_SECONDS):
            peak_bytes = max(peak_bytes, process.memory_info().rss)

    threading.Thread(target=sample_memory, daemon=True).start()
    measure_cell_seconds(train, step_count, record_and_report())
    finished.set()
    return int(peak_bytes - initial_bytes)


def main(sections: list[str]) -> None:
    print(f"TensorFlow {tf.__version__}, Keras {keras.__version__}")
    rows = [
        (build, mode, ROUND_COUNTS[mode])
        for mode in MODE_LABELS
        if mode in sections
        for build in (workloads.build_dense, workloads.build_attention)
    ]
    if "application" in sections:
        rows += [(build_mobilenet_v2, mode, round_count) for mode, round_count in APPLICATION_ROUND_COUNTS.items()]
    if rows:
        print(f"\n| Model | Execution mode | Plain step | Cell of {STEP_COUNT:,} steps |\n|---|---|---|---|")
    for row in rows:
        print(measure_overhead_row(*row), flush=True)
    if "memory" in sections:
        print("\n| Steps | Extra host memory |\n|---|---|", flush=True)
        for step_count in MEMORY_STEP_COUNTS:  # each in a new process, because freed memory stays resident
            subprocess.run([sys.executable, "-m", "benchmarks.keras_speed", str(step_count)], check=True)


if __name__ == "__main__":
    if sys.argv[1:] and sys.argv[1].isdecimal():
        print(f"| {int(sys.argv[1]):,} | {measure_extra_host_bytes(int(sys.argv[1])) / 1e6:.0f} MB |")
    else:
        main(sys.argv[1:] or [*MODE_LABELS, "application", "memory"])
