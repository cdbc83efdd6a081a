"""Reads the BFC allocator's own list of chunks.

TensorFlow has no Python API for it, so C++ functions are called by their mangled names. Those depend on the build, so
the calls are first probed in a forked child, where a crash is harmless.
"""

import os
import signal
import warnings

from gpumem_magic.backends.tensorflow import private
from gpumem_magic.backends.tensorflow.runtime import Gpu
from gpumem_magic.importers.xplane.bfc_tracker import Chunk

_PROBE_TIMEOUT_SECONDS = 3

_verified_gpus: set[Gpu] = set()


def read_memory_maps(gpus: list[Gpu]) -> dict[str, list[Chunk]]:
    """Return the chunks by allocator name. An allocator that cannot be read is omitted."""
    if (unverified_gpus := set(gpus) - _verified_gpus) and _probe_in_fork(unverified_gpus):
        _verified_gpus.update(unverified_gpus)
    return {
        gpu.allocator: parse_chunks(dump)
        for gpu in gpus
        if gpu in _verified_gpus and (dump := private.dump_memory_map(gpu.index, takes_lock=True))
    }


def parse_chunks(dump: bytes) -> list[Chunk]:
    return [
        Chunk(chunk.address, chunk.size, chunk.requested_size if chunk.in_use else 0)
        for chunk in private.MemoryDump.FromString(dump).chunk
    ]


def get_largest_free_bytes(chunks: list[Chunk]) -> int:
    return max((chunk.size_bytes for chunk in chunks if not chunk.requested_bytes), default=0)


def _probe_in_fork(gpus: set[Gpu]) -> bool:
    """Return whether a child process could read the map of each of `gpus`."""
    if not hasattr(os, "fork"):
        return False
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # about forking with threads; the child needs none of them
        try:
            child_pid = os.fork()
        except OSError:
            return False
    if not child_pid:
        try:
            _run_probe(gpus)
            os._exit(0)
        finally:
            os._exit(1)
    return not os.waitpid(child_pid, 0)[1]


def _run_probe(gpus: set[Gpu]) -> None:
    import resource

    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    os.dup2(os.open(os.devnull, os.O_WRONLY), 2)
    signal.signal(signal.SIGALRM, signal.SIG_DFL)
    signal.alarm(_PROBE_TIMEOUT_SECONDS)
    for gpu in gpus:
        dump = private.dump_memory_map(gpu.index, takes_lock=False)  # a thread that held the lock is not in the child
        if dump and private.MemoryDump.FromString(dump).allocator_name != gpu.allocator:
            raise ValueError(f"the memory map of {gpu.name} is not from {gpu.allocator}")
