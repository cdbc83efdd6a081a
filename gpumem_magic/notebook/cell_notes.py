"""Carries notes from a cell's previous recording to its next one. viewer/lab-rerun.js covers kernel restarts."""

import weakref
from typing import Any

from IPython.core.interactiveshell import InteractiveShell

from gpumem_magic.recording import Recording
from gpumem_magic.trace.model import Note
from gpumem_magic.trace.notes import carry_over_notes


class CellNotes:
    def __init__(self) -> None:
        self._notes_by_key: dict[tuple[str, int], list[Note]] = {}
        self._execution_id: object = None
        self._recording_index = 0

    def create_key(self, shell: InteractiveShell, source: str) -> tuple[str, int]:
        """Return the running cell's id, or `source` if the front end sends none, and the recording's index in it."""
        request: dict[str, Any] = getattr(shell, "parent_header", None) or {}
        execution_id = request.get("header", {}).get("msg_id") or shell.execution_count
        self._recording_index = self._recording_index + 1 if execution_id == self._execution_id else 0
        self._execution_id = execution_id
        metadata = request.get("metadata") or {}
        cell_id = metadata.get("cellId") or metadata.get("colab", {}).get("cell_id")
        return str(cell_id or source), self._recording_index

    def attach(self, key: tuple[str, int], recording: Recording) -> None:
        """Give `recording` the previous notes for `key`, and track its notes for the next run."""
        recording.update_notes(carry_over_notes(self._notes_by_key.get(key, [])))
        notes = self._notes_by_key[key] = list(recording.trace.notes)
        proxy = weakref.proxy(recording)

        def update_notes(_is_displayed: bool) -> None:
            notes[:] = proxy.trace.notes

        recording.add_note_listener(update_notes)


cell_notes = CellNotes()  # outlives %reload_ext, as the recordings do
