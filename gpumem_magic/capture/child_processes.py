"""Detects GPU work in child processes, which a recording cannot see."""

import multiprocessing.process
import sys
import threading
import time
from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

import psutil

from gpumem_magic.capture import nvml
from gpumem_magic.capture.registry import BACKENDS

_MIN_POLL_INTERVAL_S = 0.25
_MAX_CPU_FRACTION = 0.01  # each poll iterates over every process on the machine
_MIN_DETECTIONS = 2  # between fork and exec, every child maps this process's libraries
_ADVICE = (
    "A recording sees only its own process. Start a script with `gpumem-magic run script.py` "
    "(or `torchrun -m gpumem_magic run script.py`), or put `with gpumem_magic.record():` inside the launched function."
)


class ChildProcessMonitor:
    """Polls from a thread, because the children have exited by the end. It stops when `is_training` returns True."""

    def __init__(self, is_training: Callable[[], bool]) -> None:
        self._is_training = is_training
        self._has_child_on_gpu = False
        self._framework_detections_by_pid: Counter[int] = Counter()
        self._initial_pids = _get_child_pids()
        self._stop_event = threading.Event()
        self._thread = threading.Thread(target=self._poll_children, name="gpumem-children", daemon=True)
        self._thread.start()

    def stop(self) -> None:
        if self._thread.is_alive():  # False in a forked child, where the event's lock may never be released
            self._stop_event.set()
            self._thread.join()

    def get_warnings(self) -> list[str]:
        """Call only if this process allocated no GPU memory."""
        if self._has_child_on_gpu:
            return [f"A child process used the GPU, and this process did not. {_ADVICE}"]
        if max(self._framework_detections_by_pid.values(), default=0) >= _MIN_DETECTIONS:
            return [f"This process allocated no GPU memory, but a child process had PyTorch or TensorFlow. {_ADVICE}"]
        return []

    def _poll_children(self) -> None:
        interval_s = _MIN_POLL_INTERVAL_S
        with suppress(Exception):  # an internal error only loses the warning
            while not (self._stop_event.wait(interval_s) or self._has_child_on_gpu or self._is_training()):
                start_s = time.thread_time()
                if pids := _get_child_pids() - self._initial_pids:
                    self._inspect_children(pids)
                else:
                    interval_s = max(_MIN_POLL_INTERVAL_S, (time.thread_time() - start_s) / _MAX_CPU_FRACTION)

    def _inspect_children(self, pids: set[int]) -> None:
        self._has_child_on_gpu = any(process.pid in pids for gpu in nvml.list_gpus() for process in gpu.processes)
        # DataLoader workers are daemons. active_children() would reap processes that the user's code waits for.
        children = list(multiprocessing.process._children)  # type: ignore[attr-defined]
        worker_pids = {process.pid for process in children if process.daemon}
        if forkserver := sys.modules.get("multiprocessing.forkserver"):  # it imports the main script for its workers
            worker_pids.add(forkserver._forkserver._forkserver_pid)
        self._framework_detections_by_pid.update(filter(_has_loaded_framework, pids - worker_pids))


def _get_child_pids() -> set[int]:
    try:
        return {child.pid for child in psutil.Process().children(recursive=True)}
    except (psutil.Error, OSError):
        return set()


def _has_loaded_framework(pid: int) -> bool:
    """Always False outside Linux."""
    try:
        memory_maps = Path(f"/proc/{pid}/maps").read_bytes()
    except OSError:
        return False
    return any(entry.native_library in memory_maps for entry in BACKENDS.values())
