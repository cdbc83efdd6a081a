"""Notes and marks in static output. `viewer/lab-outputs.js` rewrites the same text and HTML formats."""

from html import escape
from typing import Any

from gpumem_magic.trace.embedding import MIME_TYPE
from gpumem_magic.trace.model import Device, Mark, Note, Trace
from gpumem_magic.trace.notes import get_active_notes, serialize_notes

_MAX_DRAWN_MARKS = 500
_MAX_LISTED_MARKS = 12


def format_note(note: Note) -> str:
    return f"{note.location}: {note.text}" if note.location else note.text


def format_notes(notes: list[Note]) -> str:
    """Return the last section of a text report. Every line after its title is indented."""
    lines = [
        f"\n  {number}. " + format_note(note).replace("\n", "\n     ")
        for number, note in enumerate(get_active_notes(notes), 1)
    ]
    return "\n\nNotes:" + "".join(lines) if lines else ""


def render_notes_html(notes: list[Note]) -> str:
    items = "".join(f"<li>{escape(format_note(note))}</li>" for note in get_active_notes(notes)).replace("\n", "<br>")
    content = f"<p><b>Notes</b></p><ol>{items}</ol>" if items else ""
    return f'<div class="gpumem-notes">{content}</div>'


def build_note_output(trace: Trace, note: Note) -> dict[str, Any]:
    """Return a separate output for `note`, because a display update does not reach a reloaded page."""
    active_ids = [active.id for active in get_active_notes(trace.notes)]
    if note.id in active_ids:
        target = f" on {trace.name}" if trace.name else ""
        message = f"Note {active_ids.index(note.id) + 1}{target}. {format_note(note)}"
    else:  # the remaining notes are renumbered, and the report may not show that
        message = "Note deleted; %gpumem_note --undo restores it." + format_notes(trace.notes)
    return {"text/plain": message, MIME_TYPE: {"id": trace.id, "notes": serialize_notes([note])}}


def downsample_marks(device: Device, max_count: int = _MAX_DRAWN_MARKS) -> list[Mark]:
    return device.marks[:: len(device.marks) // (max_count + 1) + 1]


def format_marks(trace: Trace) -> list[str]:
    """Return one paragraph, or none if `trace` has no marks."""
    labels = list(dict.fromkeys(mark.label for device in trace.devices for mark in device.marks))
    if len(labels) > _MAX_LISTED_MARKS:
        labels[_MAX_LISTED_MARKS:] = [f"and {len(labels) - _MAX_LISTED_MARKS:,} more"]
    return [f"Marks: {', '.join(labels)}."] if labels else []
