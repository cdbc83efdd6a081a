"""Names, finds and groups the files of a distributed job, one for each rank."""

import glob
import hashlib
import os
import re
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import NamedTuple

from gpumem_magic.sizes import QUOTES
from gpumem_magic.trace.model import Rank, Trace
from gpumem_magic.trace.ranks import is_same_job, merge_ranks

SUFFIX = ".gpumem"

_RANK_PART = re.compile(r"\.rank\d+(?=(\.[^.]*)?$)")
_BLOCK_PART = re.compile(r"\.block(\d+)(?=\.rank\d+(\.[^.]*)?$)")
_BLOCK_KEY_SEPARATOR = "/"

_use_counts_by_path: Counter[str] = Counter()
_block_counts_by_call_site: Counter[str] = Counter()


class FileTrace(NamedTuple):
    path: Path
    name: str
    trace: Trace


def get_rank_path(path: Path, rank: Rank | None) -> Path:
    """run.gpumem becomes run.rank3.gpumem, unless the name already contains the rank."""
    if rank is None or not path.name or re.search(rf"rank[-_]?0*{rank.index}(?!\d)", path.name):
        return path
    return path.with_name(f"{path.stem}.rank{rank.index}{path.suffix}")


def insert_name_part(path: Path, part: str) -> Path:
    """run.gpumem becomes run.PART.gpumem, and run.rank3.gpumem becomes run.PART.rank3.gpumem."""
    rank_part = _RANK_PART.search(path.name)
    index = rank_part.start() if rank_part else len(path.stem)
    return path.with_name(f"{path.name[:index]}.{part}{path.name[index:]}")


def get_default_path(name: str) -> Path:
    """Return the path for a rank whose recording was given no path."""
    return Path((re.sub(r"[^\w-]+", "-", name)[:100] or "gpumem") + SUFFIX).absolute()


def reserve_path(path: Path) -> Path:
    """Return `path` on its first use in this process, then NAME.block2.gpumem and so on."""
    key = str(path).casefold()  # the file system may be case-insensitive
    _use_counts_by_path[key] += 1
    use_count = _use_counts_by_path[key]
    return path if use_count == 1 else insert_name_part(path, f"block{use_count}")


def add_block_key(rank: Rank, call_site: str) -> Rank:
    """Identify a block by `call_site` and its repetition, which match even if some ranks record additional blocks."""
    _block_counts_by_call_site[call_site] += 1
    key = hashlib.sha256(ascii([call_site, _block_counts_by_call_site[call_site]]).encode()).hexdigest()[:12]
    return replace(rank, job_digest=f"{rank.job_digest}{_BLOCK_KEY_SEPARATOR}{key}")


def expand_path(path_spec: str | os.PathLike[str]) -> list[Path]:
    """Return the file itself, a directory's recordings, the rank files of a job name, or a glob's matches, if any."""
    path = parse_path(path_spec)
    if os.path.isdir(path):  # noqa: PTH112 - it never raises
        return _glob_sorted(f"{glob.escape(str(path))}/*{SUFFIX}")
    if os.path.lexists(path):
        return [path]
    return find_rank_files(path) or _glob_sorted(str(path))


def parse_path(path_spec: str | os.PathLike[str]) -> Path:
    return Path(os.path.expanduser(path_spec if os.path.lexists(path_spec) else str(path_spec).strip().strip(QUOTES)))  # noqa: PTH111 - it never raises


def find_rank_files(path: Path) -> list[Path]:
    """Return the files that ranks saved under the name `path`, in block order."""
    candidates = _glob_sorted(f"{glob.escape(str(path.parent / path.stem))}*.rank[0-9]*{glob.escape(path.suffix)}")
    files = [
        file
        for file in candidates
        if path.name in (_RANK_PART.sub("", file.name), _RANK_PART.sub("", _BLOCK_PART.sub("", file.name)))
    ]
    return sorted(files, key=_get_block_number)


def select_latest_run(file_traces: list[FileTrace]) -> list[FileTrace]:
    """Drop the files that an earlier run with more ranks or blocks left under the same name. Sort oldest first."""
    ranks = [(file_trace, file_trace.trace.rank) for file_trace in file_traces if file_trace.trace.rank]
    if len(ranks) < len(file_traces) or not ranks:
        return file_traces
    ranks.sort(key=lambda pair: pair[1].started_s)
    latest = _remove_block_key(ranks[-1][1])
    start_times = {rank.index: rank.started_s for file_trace, rank in ranks if _get_block_number(file_trace.path) == 1}
    return [
        file_trace
        for file_trace, rank in ranks
        if (_remove_block_key(rank).job_digest, rank.world_size) == (latest.job_digest, latest.world_size)
        and rank.ended_s >= start_times.get(rank.index, 0)
    ]


def _get_block_number(path: Path) -> int:
    return int(block_part[1]) if (block_part := _BLOCK_PART.search(path.name)) else 1


def _remove_block_key(rank: Rank) -> Rank:
    return replace(rank, job_digest=rank.job_digest.partition(_BLOCK_KEY_SEPARATOR)[0])


def _glob_sorted(pattern: str) -> list[Path]:
    return [Path(name) for name in sorted(glob.glob(pattern))]  # noqa: PTH207 - the pattern can be absolute


@dataclass
class _Job:
    label: tuple[str, str]  # the recording's name, and its file name without the rank
    ranks: list[Rank] = field(default_factory=list)
    rows: list[int] = field(default_factory=list)

    def can_merge(self, other: "_Job") -> bool:
        return self.label == other.label and all(is_same_job(a, b) for a in self.ranks for b in other.ranks)


def _merge_jobs(parts: Iterable[_Job]) -> list[_Job]:
    jobs: list[_Job] = []
    open_jobs: list[_Job] = []
    for part in parts:
        if job := next((open_job for open_job in open_jobs if open_job.can_merge(part)), None):
            job.ranks += part.ranks
            job.rows += part.rows
        else:
            jobs.append(part)
            open_jobs.append(part)
        open_jobs = [job for job in open_jobs if len(job.ranks) < job.ranks[0].world_size]
    return jobs


def _group_ranks(file_traces: list[FileTrace]) -> list[_Job]:
    """Match blocks by their keys first. Ranks that record in different branches then match by block number."""

    def get_label(row: int, file_name: str) -> tuple[str, str]:
        return file_traces[row].trace.name, _RANK_PART.sub("", file_name) if _RANK_PART.search(file_name) else ""

    ranks = [(row, file_trace.trace.rank) for row, file_trace in enumerate(file_traces) if file_trace.trace.rank]
    ranks.sort(key=lambda pair: pair[1].started_s)
    by_key = _merge_jobs(
        _Job(get_label(row, _BLOCK_PART.sub("", file_traces[row].path.name)), [rank], [row]) for row, rank in ranks
    )
    return _merge_jobs(
        _Job(
            get_label(job.rows[0], file_traces[job.rows[0]].path.name),
            list(map(_remove_block_key, job.ranks)),
            job.rows,
        )
        for job in by_key
    )


def merge_job_traces(file_traces: list[FileTrace]) -> list[tuple[str, Trace]]:
    """Return each report's name and trace. A job takes the index of its first rank."""
    reports = {row: (name, trace) for row, (_, name, trace) in enumerate(file_traces)}
    merged_ids: set[str] = set()  # record() writes files of its own, which can duplicate those from save()
    for job in sorted(
        _group_ranks(file_traces), key=lambda job: -sum(len(file_traces[row].trace.notes) for row in job.rows)
    ):
        if len(job.rows) > 1:
            name = _RANK_PART.sub("", reports[job.rows[0]][0])
            by_rank = {rank.index: reports.pop(row)[1] for rank, row in zip(job.ranks, job.rows, strict=True)}
            if (merged_trace := merge_ranks(by_rank, job.ranks[0].world_size)).id not in merged_ids:
                merged_ids.add(merged_trace.id)
                reports[min(job.rows)] = (name, merged_trace)
    return [reports[row] for row in sorted(reports)]
