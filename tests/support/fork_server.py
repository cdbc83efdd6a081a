"""Runs each job in a fresh fork of one process that has imported torch but never initialized CUDA."""

import gc
import importlib
import os
import pickle
import sys
import traceback
from contextlib import suppress
from pathlib import Path

import cloudpickle

_PRELOADED_MODULES = (
    "torch",
    "torch._dynamo",
    "pandas",
    "pytest",
    "gpumem_magic.api",
    "gpumem_magic.backends.pytorch.recorder",
    "gpumem_magic.backends.pytorch.inspector",
    "tests.support.workloads",
)


def run_job(path):
    with path.open("rb") as file:
        os.environ.update(pickle.load(file))
        try:
            outcome = cloudpickle.dumps((pickle.load(file)(), None))
        except BaseException:  # noqa: BLE001 - the test fails with it
            outcome = cloudpickle.dumps((None, traceback.format_exc()))
    path.with_suffix(".outcome").write_bytes(outcome)


def serve_jobs():
    gc.disable()  # collections only slow the imports down
    for name in (*_PRELOADED_MODULES, *os.environ.get("GPUMEM_PRELOAD", "").split()):
        importlib.import_module(name)
    with suppress(ImportError):  # on a CPU build of PyTorch
        importlib.import_module("gpumem_magic.backends.pytorch.cuda.event_source")
        importlib.import_module("gpumem_magic.backends.pytorch.cuda.limiter")
    gc.freeze()  # otherwise a collection in each fork would copy these pages
    gc.enable()
    for line in sys.stdin:
        path = Path(line.strip())
        if not (child_pid := os.fork()):
            log = os.open(path.with_suffix(".log"), os.O_WRONLY | os.O_CREAT)
            os.dup2(log, 1)
            os.dup2(log, 2)
            try:
                run_job(path)
                sys.stdout.flush()
            finally:
                os._exit(0)
        print(os.waitpid(child_pid, 0)[1], flush=True)


if __name__ == "__main__":
    if len(sys.argv) > 1:
        run_job(Path(sys.argv[1]))
    else:
        serve_jobs()
        os._exit(0)  # interpreter shutdown takes a second with the frameworks loaded
