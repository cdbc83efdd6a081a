"""Merging and serialization of notes, which the kernel, the browser and a saved notebook exchange."""

import json
from collections.abc import Iterable
from dataclasses import replace
from typing import Any

from gpumem_magic.errors import FileError
from gpumem_magic.trace.codec import decode_value, encode_value
from gpumem_magic.trace.model import Note

MAX_NOTE_LENGTH = 5_000  # characters

_CARRIED_ORDER_OFFSET = 1_000_000  # sorts notes from earlier runs last, so a rerun numbers its own notes from 1


def merge_notes(*note_lists: Iterable[Note]) -> list[Note]:
    """Keep each note's highest revision, or on a tie the first. The order, and so the numbering, matches the viewer's.

    A carried note is deleted once the new run has a note with the same text, as after Run All.
    """
    latest_by_id: dict[str, Note] = {}
    for note in (note for notes in note_lists for note in notes):
        if note.id not in latest_by_id or note.revision > latest_by_id[note.id].revision:
            latest_by_id[note.id] = note
    current_texts = {note.text for note in latest_by_id.values() if note.text and not is_carried(note)}
    return [
        replace(note, text="", revision=note.revision + 1) if is_carried(note) and note.text in current_texts else note
        for note in sorted(latest_by_id.values(), key=lambda note: (note.order, note.id))
    ]


def carry_over_notes(notes: list[Note]) -> list[Note]:
    """Copy `notes` for a rerun's recording, where their events are invalid. Deleted notes stay deleted."""

    def detach(note: Note) -> Note:
        location = " · ".join(filter(None, ["earlier run", note.location]))
        return Note(note.id, note.revision, note.text, location, order=note.order + _CARRIED_ORDER_OFFSET)

    return [note if is_carried(note) else detach(note) for note in notes]


def get_next_order(notes: list[Note]) -> int:
    return 1 + max((note.order % _CARRIED_ORDER_OFFSET for note in notes), default=0)


def is_carried(note: Note) -> bool:
    return note.order >= _CARRIED_ORDER_OFFSET


def get_active_notes(notes: list[Note]) -> list[Note]:
    """Return the notes that are not deleted. Every view numbers them from 1."""
    return [note for note in notes if note.text]


def serialize_notes(notes: list[Note]) -> str:
    return json.dumps(encode_value(notes, "notes", {}))


def parse_notes(text: Any) -> list[Note]:
    try:
        return decode_value(list[Note], json.loads(text), "notes", {})  # type: ignore[no-any-return]
    except (RecursionError, TypeError, ValueError) as error:
        raise FileError("its notes are damaged") from error
