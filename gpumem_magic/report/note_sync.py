"""Synchronizes notes between the kernel and the front end."""

from collections.abc import Callable
from contextlib import suppress
from typing import Any

from gpumem_magic.errors import GpumemError
from gpumem_magic.trace.model import Note
from gpumem_magic.trace.notes import parse_notes, serialize_notes

_COMM_TARGET = "gpumem_notes"  # opened by viewer/lab-notes.js


def register_comm_target(
    receive: Callable[[str, list[Note]], list[Note] | None], acknowledge: Callable[[str], None]
) -> None:
    """Synchronize notes with the page in three messages.

    `receive` gets a recording's id and the page's notes, and returns the merged notes, or None for an unknown id.
    `acknowledge` gets the id once the page displays the merged notes.
    """

    def on_open(comm: Any, message: dict[str, Any]) -> None:
        data, notes = message["content"]["data"], None
        with suppress(GpumemError, LookupError):
            notes = receive(data["id"], parse_notes(data["notes"]))
        if notes is None:
            comm.close()
        else:
            comm.on_close(lambda _message: acknowledge(data["id"]))
            comm.send({"notes": serialize_notes(notes)})

    if manager := getattr(_get_kernel(), "comm_manager", None):
        manager.register_target(_COMM_TARGET, on_open)


def unregister_comm_target() -> None:
    if manager := getattr(_get_kernel(), "comm_manager", None):
        manager.targets.pop(_COMM_TARGET, None)


def display_in_kernel(bundle: dict[str, Any]) -> None:
    """Display `bundle` only in a kernel, where a notebook can save the output."""
    if _get_kernel():
        from IPython.display import display

        display(bundle, raw=True)


def _get_kernel() -> Any:
    from IPython.core.getipython import get_ipython

    return getattr(get_ipython(), "kernel", None)
