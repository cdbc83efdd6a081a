"""This process's rank in a distributed job. It makes no collective call, so a dead rank cannot block it."""

import hashlib
import os
import sys
import time

from gpumem_magic.trace.model import MAX_WORLD_SIZE, Rank

_JOB_VARIABLES = ("TORCHELASTIC_RUN_ID", "TORCHELASTIC_RESTART_COUNT", "MASTER_PORT", "SLURM_JOB_ID")  # no hostnames


def get_process_rank(started_s: int = 0) -> Rank | None:
    """Return None unless the job has several ranks."""
    index, world_size = _read_rank_and_world_size()
    if not (0 <= index < world_size and 1 < world_size <= MAX_WORLD_SIZE):
        return None
    job_digest = hashlib.sha256(ascii([os.environ.get(name) for name in _JOB_VARIABLES]).encode()).hexdigest()[:12]
    return Rank(index, world_size, job_digest, started_s, int(time.time()))


def _read_rank_and_world_size() -> tuple[int, int]:
    distributed = sys.modules.get("torch.distributed")
    if distributed and hasattr(distributed, "is_initialized") and distributed.is_initialized():
        return distributed.get_rank(), distributed.get_world_size()
    try:
        return int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
    except (KeyError, ValueError):
        return 0, 1
