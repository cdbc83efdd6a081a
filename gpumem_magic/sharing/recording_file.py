"""Writes a recording's file, and keeps a backup of an earlier recording that the new one does not supersede."""

import os
import shutil
from collections.abc import Callable
from contextlib import suppress
from itertools import count, takewhile
from pathlib import Path
from typing import BinaryIO

from gpumem_magic.errors import FileError
from gpumem_magic.importers.detection import read_traces
from gpumem_magic.importers.rank_files import insert_name_part
from gpumem_magic.trace import file
from gpumem_magic.trace.model import Trace
from gpumem_magic.trace.notes import get_active_notes, merge_notes

type Writer = Callable[[BinaryIO], object]


class RecordingFile:
    """One recording's file, across its autosaves, its final save and its note updates."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._signature: tuple[int, ...] | None = None  # after the last write
        self._pending_backups: list[Path] = []  # created by autosaves, when the run's outcome was unknown
        self._kept_backups: list[Path] = []

    def back_up_job_path(self, job_path: Path) -> None:
        """For a rank's file: a single-process file at `job_path` would shadow it. One of the ranks moves it."""
        with suppress(FileError, OSError):
            file.validate_output_path(job_path)
            self._kept_backups.append(job_path.rename(_find_unused_backup_path(job_path)))

    def pop_backups(self) -> list[Path]:
        """Return the backups that were kept since the last call."""
        backups, self._kept_backups = self._kept_backups, []
        return backups

    def write_progress(self, writer: Writer) -> None:
        self._pending_backups += self._replace_content(writer, None)

    def write(self, trace: Trace, writer: Writer) -> None:
        self._kept_backups += self._replace_content(writer, trace)
        while self._pending_backups:
            backup = self._pending_backups.pop()
            if not _can_replace(backup, trace):
                self._kept_backups.append(backup)
            else:
                with suppress(OSError):
                    backup.unlink()

    def relocate(self, trace_id: str) -> None:
        """If a later run has taken `path`, switch to this recording's backup, or else to an unused backup path."""
        if self._signature is None or self._is_unchanged():
            return
        candidates = [self.path, *reversed(_list_backups(self.path))]
        existing_path = next((path for path in candidates if trace_id in _read_ids(path)), None)
        if existing_path or os.path.lexists(self.path):
            self.path = existing_path or _find_unused_backup_path(self.path)

    def _is_unchanged(self) -> bool:
        return self._signature is not None and self._signature == _get_signature(self.path)

    def _replace_content(self, writer: Writer, trace: Trace | None) -> list[Path]:
        """`trace` is None while the run is in progress."""
        file.validate_output_path(self.path)
        has_other_content = self.path.is_file() and self.path.stat().st_size > 0 and not self._is_unchanged()
        needs_backup = has_other_content and not (trace and _can_replace(self.path, trace))
        backups = [_copy_to_backup(self.path)] if needs_backup else []
        try:
            file.write_atomically(self.path, writer)
        except FileError:
            for backup in backups:  # `path` is intact
                backup.unlink()
            raise
        self._signature = _get_signature(self.path)
        return backups


def _can_replace(path: Path, new: Trace) -> bool:
    """An unreadable file may be from a newer release, so it is kept."""
    try:
        return all(_is_superseded(old, new) for old in read_traces(path))
    except FileError:
        return False


def _is_superseded(old: Trace, new: Trace) -> bool:
    if new.id == old.id:
        return merge_notes(new.notes, old.notes) == merge_notes(new.notes)
    if any(note not in new.notes for note in get_active_notes(old.notes)):
        return False
    if not (old.devices and new.devices):
        return not old.devices
    return not new.error or (new.error == old.error and _count_steps(new) >= _count_steps(old))


def _count_steps(trace: Trace) -> int:
    return max(len(device.steps) for device in trace.devices)


def _read_ids(path: Path) -> list[str]:
    try:
        return [trace.id for trace in read_traces(path)] if path.is_file() else []
    except FileError:
        return []


def _get_signature(path: Path) -> tuple[int, ...] | None:
    try:
        status = path.stat()
    except OSError:
        return None
    return status.st_ino, status.st_mtime_ns, status.st_size


def _copy_to_backup(path: Path) -> Path:
    """A copy, so that `path` exists at every instant. Hard links are unavailable on many mounted drives."""
    backup = _find_unused_backup_path(path)
    try:
        with path.open("rb") as source:
            file.write_atomically(backup, lambda target: shutil.copyfileobj(source, target))
    except OSError as error:
        raise FileError(f"cannot back up {path}: {error.strerror}") from error
    with suppress(OSError):
        shutil.copystat(path, backup)
    return backup


def _list_backups(path: Path) -> list[Path]:
    return list(takewhile(os.path.lexists, (insert_name_part(path, f"backup{number}") for number in count(1))))


def _find_unused_backup_path(path: Path) -> Path:
    return insert_name_part(path, f"backup{len(_list_backups(path)) + 1}")
