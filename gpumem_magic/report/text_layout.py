"""Line wrapping and size tables for plain-text output."""

import textwrap
from collections.abc import Iterable
from typing import Any

from gpumem_magic.sizes import format_bytes

_LINE_WIDTH = 110


class PrintedDict(dict[str, Any]):
    """A JSON-serializable result that IPython displays with the subclass's `repr`, not as a dict."""

    def _repr_pretty_(self, printer: Any, _is_cycle: bool) -> None:
        printer.text(repr(self))


def wrap_paragraph(paragraph: str, indent: str = "") -> str:
    return textwrap.fill(
        paragraph, _LINE_WIDTH, initial_indent=indent, subsequent_indent=indent, break_on_hyphens=False
    )


def format_size_table(title: str, rows: Iterable[tuple[str, int | None]]) -> str:
    return "\n".join([title, *(format_size_row(*row) for row in rows)])


def format_size_row(label: str, size_bytes: int | None) -> str:
    return f"{format_bytes(size_bytes):>12}  {label}"
