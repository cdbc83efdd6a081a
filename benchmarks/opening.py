"""Compares the time to open and summarize a snapshot with the time to unpickle it.

    python -m tests.standin python benchmarks/opening.py --record big.pickle   # or on a GPU, without the stand-in
    python benchmarks/opening.py big.pickle

It calls `pickle.load`, so pass only a file that you trust.
"""

import argparse
import gc
import pickle
import statistics
import time
from collections.abc import Callable
from pathlib import Path

from gpumem_magic import Recording
from gpumem_magic.garbage_collection import pause_gc
from gpumem_magic.importers.torch_snapshot.importer import read_snapshot

STEPS_PER_MILLION_ENTRIES = 330
ROUND_COUNT = 3


def record_snapshot(path: Path) -> None:
    import torch

    torch.cuda.memory._record_memory_history(stacks="python")
    model = torch.nn.TransformerEncoder(torch.nn.TransformerEncoderLayer(256, 4, 1024, batch_first=True), 12).cuda()
    optimizer = torch.optim.AdamW(model.parameters())
    for _ in range(STEPS_PER_MILLION_ENTRIES):
        model(torch.randn(8, 256, 256).cuda()).square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()
    torch.cuda.memory._dump_snapshot(str(path))


def report_timings(path: Path) -> None:
    def load_pickle() -> object:
        with path.open("rb") as file:
            return pickle.load(file)

    def open_snapshot() -> object:
        with path.open("rb") as file:
            return Recording(read_snapshot(file)).summary()

    operations = {
        "opening": open_snapshot,
        "pickle.load": load_pickle,
        "pickle.load, gc paused": pause_gc()(load_pickle),
    }
    rounds = [[measure_cpu_seconds(operation) for operation in operations.values()] for _ in range(ROUND_COUNT)]
    medians_s = [statistics.median(times_s) for times_s in zip(*rounds, strict=True)]
    for name, median_s in zip(operations, medians_s, strict=True):
        print(f"{name:32}{median_s:6.2f} s   opening takes {medians_s[0] / median_s:.2f} times that")


def measure_cpu_seconds(operation: Callable[[], object]) -> float:
    gc.collect()
    start_s = time.process_time()
    _result = operation()  # freeing it is not timed
    return time.process_time() - start_s


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("path", type=Path)
    parser.add_argument("--record", action="store_true", help="write a snapshot of a million entries")
    arguments = parser.parse_args()
    (record_snapshot if arguments.record else report_timings)(arguments.path)
