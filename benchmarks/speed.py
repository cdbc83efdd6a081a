"""Measures the recording overhead in PyTorch: python -m tests.standin python -m benchmarks.speed"""

import gc
import json
import resource
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from pathlib import Path
from typing import Any

import torch
from torch.cuda import _memory_viz
from torch.distributed._tools.mem_tracker import MemTracker

import gpumem_magic as gm
from tests.support import reruns, workloads

ROUND_COUNT = 15
STEPS_PER_ROUND = 30
MODEL_BUILDERS = (
    workloads.build_transformer,
    workloads.build_resnet,
    workloads.build_gpt2,
    workloads.build_lstm,
    workloads.build_mlp,
)


class Training:
    def __init__(self, build: Callable[[str], workloads.Workload]) -> None:
        self.workload = build("cuda")
        self.optimizer = torch.optim.AdamW(self.workload.model.parameters())
        self.run(3)

    def run(self, step_count: int) -> None:
        workloads.train(self.workload, self.optimizer, step_count)
        torch.cuda.synchronize()

    def count_events_per_step(self) -> int:
        """PyTorch has three events per block: an allocation, its free, and the free's completion."""
        initial_count = torch.cuda.memory_stats()["allocation.all.allocated"]
        self.run(1)
        return 3 * (torch.cuda.memory_stats()["allocation.all.allocated"] - initial_count)


@contextmanager
def record_with_pytorch() -> Iterator[None]:
    torch.cuda.memory._record_memory_history()
    try:
        yield
    finally:
        torch.cuda.memory._record_memory_history(None)


def record_full() -> AbstractContextManager[gm.Recording]:
    return gm.record(full=True)


def measure_seconds(operation: Callable[[], Any]) -> float:
    start_seconds = time.process_time()  # CPU time excludes other load on the machine
    operation()
    return time.process_time() - start_seconds


def measure_step_seconds(training: Training, context: AbstractContextManager[Any], step_count: int) -> float:
    gc.collect()
    with context:
        return measure_seconds(lambda: training.run(step_count)) / step_count


def report_step_overhead() -> None:
    print(
        "| Model | Plain step | Events per step | gpumem | PyTorch's recorder | MemTracker |\n|---|---|---|---|---|---|"
    )
    for build in MODEL_BUILDERS:
        training = Training(build)
        rounds = [
            [
                measure_step_seconds(training, create_context(), STEPS_PER_ROUND)
                for create_context in (nullcontext, record_full, record_with_pytorch)
            ]
            for _ in range(ROUND_COUNT)
        ]
        plain_s = statistics.median(timings[0] for timings in rounds)
        gpumem_ratio, pytorch_ratio = (
            statistics.median(timings[column] / timings[0] for timings in rounds) for column in (1, 2)
        )
        mem_tracker_ratio = min(measure_step_seconds(training, MemTracker(), 1) for _ in range(3)) / plain_s
        cells = [
            f"{1000 * plain_s:.1f} ms",
            f"{training.count_events_per_step():,}",
            *(f"x{ratio:.2f}" for ratio in (gpumem_ratio, pytorch_ratio)),
        ]
        print(
            f"| {build.__name__.removeprefix('build_')} | {' | '.join(cells)} | x{mem_tracker_ratio:.0f} |", flush=True
        )


def report_long_runs() -> None:
    print("\n| Model | 1,000 plain steps | gpumem, with the report | PyTorch's recorder, unread | Output |")
    print("|---|---|---|---|---|")
    for build in (*MODEL_BUILDERS[:3], reruns.create_ragged_workload, workloads.build_mlp):
        training, output_sizes = Training(build), []

        def record_and_report(training: Training = training, output_sizes: list[int] = output_sizes) -> None:
            with gm.record() as recording:
                training.run(1_000)
            output_sizes.append(len(json.dumps(recording._repr_mimebundle_())))

        rounds = [
            (
                1_000 * measure_step_seconds(training, nullcontext(), 1_000),
                measure_seconds(record_and_report),
                1_000 * measure_step_seconds(training, record_with_pytorch(), 1_000),
            )
            for _ in range(3)
        ]
        ratios = " | ".join(
            f"x{statistics.median(timings[column] / timings[0] for timings in rounds):.2f}" for column in (1, 2)
        )
        name = build.__name__.removeprefix("build_")
        print(f"| {name} | {rounds[1][0]:.1f} s | {ratios} | {max(output_sizes) / 1000:.0f} kB |", flush=True)


def report_cell_overhead() -> None:
    print("\n| Events | Steps | Whole cell | End to report | `_snapshot` + `trace_plot` | Output | Save | Load |")
    print("|---|---|---|---|---|---|---|---|")
    training = Training(workloads.build_transformer)
    for event_count in (10_000, 100_000, 1_000_000, 3_000_000):
        step_count = event_count // training.count_events_per_step()
        plain_s = step_count * measure_step_seconds(training, nullcontext(), step_count)
        start_seconds = time.process_time()
        with record_full() as recording:
            training.run(step_count)
            end_seconds = time.process_time()
        output_bytes = len(json.dumps(recording._repr_mimebundle_()))
        report_seconds = time.process_time()
        with tempfile.TemporaryDirectory() as directory:
            path = Path(directory, "run.gpumem")
            save_s, load_s = measure_seconds(lambda: recording.save(path)), measure_seconds(lambda: gm.load(path))  # noqa: B023
        cells = [
            f"x{(report_seconds - start_seconds) / plain_s:.2f}",
            f"{report_seconds - end_seconds:.2f} s",
            format_trace_plot_time(training, step_count, event_count),
        ]
        cells += [f"{output_bytes / 1000:.0f} kB", f"{save_s:.2f} s", f"{load_s:.2f} s"]
        print(f"| {event_count:,} | {step_count} | {' | '.join(cells)} |", flush=True)


def format_trace_plot_time(training: Training, step_count: int, event_count: int) -> str:
    if event_count > 1_000_000:
        return "not run"
    torch.cuda.memory._record_memory_history(stacks="python")  # its default, C++ stacks, is even slower
    training.run(step_count)
    seconds = measure_seconds(lambda: _memory_viz.trace_plot(torch.cuda.memory._snapshot()))
    torch.cuda.memory._record_memory_history(None)
    return f"{seconds:.2f} s"


def report_host_memory() -> None:
    """Must run first, because the process's high-water mark never falls."""
    mlp, transformer = Training(workloads.build_mlp), Training(workloads.build_transformer)
    before_kib = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    for name, training, step_count in (("MLP", mlp, 1_000), ("transformer", transformer, 1_000), ("MLP", mlp, 100_000)):
        with gm.record() as recording:
            training.run(step_count)
            end_seconds = time.process_time()
        output_bytes = len(json.dumps(recording._repr_mimebundle_()))
        extra_kib = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before_kib
        output = f"{output_bytes / 1000:.0f} kB of output after {time.process_time() - end_seconds:.1f} s"
        print(f"At {step_count:,} {name} steps: {extra_kib / 1024:.0f} MiB more host memory, {output}\n", flush=True)


def report_import_time() -> None:
    code = (
        "import time, IPython; shell = IPython.InteractiveShell.instance(); start = time.perf_counter();"
        "shell.run_line_magic('load_ext', 'gpumem_magic'); print(time.perf_counter() - start)"
    )
    seconds = statistics.median(float(subprocess.check_output([sys.executable, "-c", code])) for _ in range(5))
    print(f"\n%load_ext, including the import of NumPy: {seconds:.2f} s")


if __name__ == "__main__":
    print(f"torch {torch.__version__} on {torch.cuda.get_device_name()}\n")
    sections = {
        "host_memory": report_host_memory,
        "long_runs": report_long_runs,
        "step_costs": report_step_overhead,
        "report_costs": report_cell_overhead,
        "import_cost": report_import_time,
    }
    for name in sys.argv[1:] or sections:
        sections[name]()
