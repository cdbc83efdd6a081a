"""Compares the estimate, the stand-in and the limit with a real GPU: python -m benchmarks.accuracy [peaks.json]"""

import json
import subprocess
import sys
from bisect import bisect_left
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, closing, contextmanager, nullcontext
from functools import partial
from pathlib import Path
from typing import Any

import torch

import gpumem_magic as gm
from tests.support import models, workloads
from tests.support.helpers import MIB, get_device_summary
from tests.support.machine import Machine

STEP_COUNT = 2
SIZES_MIB = range(16, 2048, 16)
_ALLOCATOR_SCRIPT = """
import sys, torch
for line in sys.stdin:
    tensor = None
    torch.cuda.empty_cache()
    tensor = torch.empty(torch.cuda.mem_get_info()[0] - int(line), dtype=torch.uint8, device="cuda")
    print(torch.cuda.mem_get_info()[0], flush=True)
"""


def train_model(name: str, device: str) -> None:
    workload = models.MODELS[name](device)
    workloads.train(workload, torch.optim.AdamW(workload.model.parameters()), STEP_COUNT)


def measure_counter_peaks(name: str) -> dict[str, int]:
    train_model(name, "cuda")
    return {"allocated_bytes": torch.cuda.max_memory_allocated(), "reserved_bytes": torch.cuda.max_memory_reserved()}


def measure_recorded_peak(name: str, device: str) -> int:
    torch.set_num_threads(4)
    with gm.record() as recording:
        train_model(name, device)
    return get_device_summary(recording)["at_peak"]["allocated_bytes"]


def compare_peaks(name: str) -> dict[str, Any]:
    capability = "{}.{}".format(*torch.cuda.get_device_capability())  # it determines the size of cuBLAS's workspace
    with closing(Machine(has_real_gpu=True)) as gpu:
        return gpu.run(partial(measure_counter_peaks, name)) | {
            "recorded": gpu.run(partial(measure_recorded_peak, name, "cuda")),
            "standin": gpu.with_standin(capability=capability).run(partial(measure_counter_peaks, name))[
                "allocated_bytes"
            ],
            "estimate": gpu.without_gpu().run(partial(measure_recorded_peak, name, "cpu")),
        }


def report_peaks() -> dict[str, Any]:
    print("| Model | Real GPU's peak | Recorded | Stand-in | Estimate |\n|---|---|---|---|---|")
    peaks_by_model = {}
    with ThreadPoolExecutor(7) as executor:
        for name, row in zip(models.MODELS, executor.map(compare_peaks, models.MODELS), strict=True):
            errors = [f"{row.pop('recorded') - row['allocated_bytes']:+,} B"]
            errors += [f"{row.pop(method) / row['allocated_bytes'] - 1:+.1%}" for method in ("standin", "estimate")]
            print(f"| {name} | {row['allocated_bytes'] / MIB:,.0f} MiB | {' | '.join(errors)} |", flush=True)
            peaks_by_model[name] = row
    return peaks_by_model


def check_training_fits(name: str, create_limit: Callable[[], AbstractContextManager[Any]] = nullcontext) -> bool:
    try:
        torch.cuda.init()  # so that an impossible limit is an error
        with create_limit():
            train_model(name, "cuda")
    except (RuntimeError, gm.LimitError):  # cuBLAS and cuDNN raise their own errors on a full GPU
        return False
    return True


@contextmanager
def apply_limit(size_mib: int) -> Iterator[None]:
    gm.limit(f"{size_mib} MiB")
    yield


@contextmanager
def apply_memory_fraction(size_mib: int) -> Iterator[None]:
    torch.cuda.set_per_process_memory_fraction(size_mib * MIB / torch.cuda.mem_get_info()[1])
    yield


def record_with_limit(size_mib: int) -> AbstractContextManager[Any]:
    return gm.record(limit=f"{size_mib} MiB")


@contextmanager
def start_memory_consumer() -> Iterator[Callable[[int], None]]:
    """Yield a function that makes another process occupy all but `size_mib`, so that the driver itself fails."""
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen([sys.executable, "-c", _ALLOCATOR_SCRIPT], **pipes) as process:

        def set_free_memory(size_mib: int) -> None:
            print(size_mib * MIB, file=process.stdin, flush=True)
            assert abs(int(process.stdout.readline()) - size_mib * MIB) <= 2 * MIB

        yield set_free_memory


def format_minimum_size(is_enough: Callable[[int], bool]) -> str:
    index = bisect_left(SIZES_MIB, True, key=is_enough)
    return f"{SIZES_MIB[index]:,} MiB" if index < len(SIZES_MIB) else f"over {SIZES_MIB[-1]:,} MiB"


def report_limits() -> None:
    print("\n| Model | Real GPU, memory occupied | Limit, recorded | Limit, not recorded | Memory fraction |")
    print("|---|---|---|---|---|")

    def fits_in_free_memory(name: str, size_mib: int) -> bool:
        set_free_memory(size_mib)
        return gpu.run(partial(check_training_fits, name))

    def fits_under_limit(method: Callable[[int], AbstractContextManager[Any]], name: str, size_mib: int) -> bool:
        return gpu.run(partial(check_training_fits, name, partial(method, size_mib)))

    with closing(Machine(has_real_gpu=True)) as gpu:
        for name in ("mlp", "lstm", "transformer", "resnet18"):
            with start_memory_consumer() as set_free_memory:
                cells = [format_minimum_size(partial(fits_in_free_memory, name))]
            methods = (record_with_limit, apply_limit, apply_memory_fraction)
            cells += [format_minimum_size(partial(fits_under_limit, method, name)) for method in methods]
            print(f"| {name} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    results = {
        "card": torch.cuda.get_device_name(),
        "torch": torch.__version__,
        "steps": STEP_COUNT,
        "peaks": report_peaks(),
    }
    for path in sys.argv[1:]:
        Path(path).write_text(json.dumps(results, indent=1) + "\n")
    report_limits()
