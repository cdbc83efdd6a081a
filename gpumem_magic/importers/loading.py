"""Loads the traces that a list of paths refers to, and gives each a unique name."""

import hashlib
import os
import sys
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from gpumem_magic.errors import FileError
from gpumem_magic.importers.detection import read_traces
from gpumem_magic.importers.rank_files import (
    FileTrace,
    expand_path,
    find_rank_files,
    merge_job_traces,
    parse_path,
    select_latest_run,
)
from gpumem_magic.importers.validation import sanitize_line
from gpumem_magic.redaction.text import redact_text
from gpumem_magic.sizes import QUOTES
from gpumem_magic.trace.model import Trace


def load_traces(paths: Iterable[str | os.PathLike[str]]) -> dict[str, Trace]:
    """Return the traces by name, with the ranks of each job merged."""
    file_traces: list[FileTrace] = []
    seen_files: set[Path] = set()
    for path_spec in paths:
        files = [file for file in expand_path(path_spec) or [Path(path_spec)] if file not in seen_files]
        seen_files.update(files)
        traces = [FileTrace(file, name, trace) for file in files for name, trace in _read_selected_traces(file).items()]
        path = parse_path(path_spec)
        is_job_name = not os.path.lexists(path) and bool(find_rank_files(path))
        file_traces += select_latest_run(traces) if is_job_name else traces
        _warn_about_newer_rank_files(path)
    traces_by_name: dict[str, Trace] = {}
    for name, trace in merge_job_traces(file_traces):
        traces_by_name[f"{name} ({len(traces_by_name) + 1})" if name in traces_by_name else name] = trace
    return traces_by_name


def _read_selected_traces(path: Path) -> dict[str, Trace]:
    """Return every trace in `path`, or those that FILE#2 or FILE#name selects. Unnamed ones take the file's name."""
    path_spec = str(path) if os.path.lexists(path) else str(path).strip().strip(QUOTES)
    filename, separator, selector = path_spec.rpartition("#")
    has_selector = separator and not os.path.lexists(path_spec) and Path(filename).expanduser().is_file()
    file = Path(filename if has_selector else path_spec).expanduser()
    traces, selected = read_traces(file), dict[str, Trace]()
    for number, trace in enumerate(traces, 1):
        if not has_selector or selector in (str(number), trace.name):
            default_name = redact_text(file.stem) + (f"#{number}" if len(traces) > 1 else "")
            name = default_name if trace.name in ("", *selected) else trace.name
            selected[name] = replace(trace, id=trace.id or _derive_id(trace))
    if not selected:
        names = ", ".join(trace.name or str(number) for number, trace in enumerate(traces, 1))
        raise FileError(f"{file} has no report {selector!r}; it has {sanitize_line(names)[:200]}")
    return selected


def _warn_about_newer_rank_files(path: Path) -> None:
    """Ranks move a file with their job's name to a backup, but not if their files were copied from another host."""
    with suppress(OSError):
        if path.is_file() and any(file.stat().st_mtime > path.stat().st_mtime for file in find_rank_files(path)):
            name, pattern = redact_text(path.name), redact_text(f"{path.stem}.rank*{path.suffix}")
            print(f"gpumem: opening {name}, but {pattern} are newer; pass that pattern to open them", file=sys.stderr)


def _derive_id(trace: Trace) -> str:
    """Snapshots and profiles have no id, and their notes need one that is the same on every load."""
    digest = hashlib.sha256(ascii([trace.name, trace.error, [device.name for device in trace.devices]]).encode())
    for device in trace.devices:
        for table in (device.sampled_events, device.allocations):
            for column in table.get_columns().values():
                digest.update(column.tobytes())
    return digest.hexdigest()[:12]
