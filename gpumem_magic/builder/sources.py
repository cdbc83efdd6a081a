"""Distinguishes user code from library code, and interns its source lines and stacks."""

import linecache
import os
import re
import sys
import sysconfig
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import cache, lru_cache
from pathlib import Path, PurePath
from types import FrameType
from typing import Any

from gpumem_magic.interrupts import defer_interrupts
from gpumem_magic.redaction.text import redact_source, redact_text
from gpumem_magic.trace.model import SourceLine

type CodeLocation = tuple[str, int]  # `co_filename` and a line number

_MAX_LINE_LENGTH = 240
_MAX_CELL_LINES = 2_000
_MAX_STACK_DEPTH = 32
_LIBRARY_DIRECTORIES = tuple(
    f"{directory}{os.sep}"
    for directory in (Path(__file__).parents[1], sysconfig.get_path("stdlib"), sysconfig.get_path("scripts"))
)
LIBRARY_FILE = re.compile(
    r"[\\/](site|dist)-packages[\\/]|[\\/](torchinductor_|__autograph_generated_)|^<(?!ipython-input|stdin|python-input)"
)
_CELL_FILE = re.compile(r"ipykernel_\d+[\\/]\d+\.py$|^<ipython-input")


@dataclass(frozen=True)
class Cell:
    """The notebook cell being recorded."""

    filename: str
    source: str


@cache
def is_user_file(filename: str) -> bool:
    directories = _LIBRARY_DIRECTORIES + _find_install_directories()
    return not filename.startswith(directories) and not LIBRARY_FILE.search(filename)


@cache
def _find_install_directories() -> tuple[str, ...]:
    """Find the targets of `pip install --target`. One that contains the working directory also has user code."""
    directories = []
    for entry in sys.path:
        with suppress(OSError, TypeError):
            directory = Path(entry).absolute()
            if any(directory.glob("*.dist-info")) and not Path.cwd().is_relative_to(directory):
                directories.append(f"{directory}{os.sep}")
    return tuple(directories)


def is_user_class(cls: type) -> bool:
    filename = getattr(sys.modules.get(cls.__module__), "__file__", None)
    return filename is None or is_user_file(filename)  # a notebook has no file


def get_ipython_shell() -> Any:
    return sys.modules["IPython"].get_ipython() if "IPython" in sys.modules else None


def iter_user_frames(frame: FrameType | None) -> Iterator[FrameType]:
    """Yield from `frame` outwards."""
    while frame:
        if is_user_file(frame.f_code.co_filename):
            yield frame
        frame = frame.f_back


@lru_cache(maxsize=32)
def _redact_lines(source: str) -> list[str]:
    """The whole cell or file is redacted at once, because the name that marks a secret can be on an earlier line."""
    return redact_source(source).removesuffix("\n").split("\n") if source else []


class SourceTable:
    """A *call site* is a stack of user lines plus the allocating line, which can be in a library."""

    def __init__(self, cell: Cell | None) -> None:
        self.lines: list[SourceLine] = []
        self.stacks: list[list[int]] = [[]]
        self.stack_by_call_site = [0]
        self._cell_filename = cell.filename if cell else ""
        self._line_indexes: dict[CodeLocation, int] = {}
        self._stack_indexes: dict[tuple[CodeLocation, ...], int] = {(): 0}
        self._call_site_indexes: dict[tuple[int, CodeLocation], int] = {}
        self._redacted_files: dict[str, list[str]] = {}
        texts = _redact_lines(cell.source)[:_MAX_CELL_LINES] if cell else []
        self.cell_lines = [self._add_line((self._cell_filename, number), text) for number, text in enumerate(texts, 1)]

    def intern_stack(self, locations: Iterable[CodeLocation]) -> int:
        """`locations` is ordered from the innermost frame outwards."""
        user_locations = tuple(location for location in locations if self._is_user_file(location[0]))
        if user_locations not in self._stack_indexes:
            with defer_interrupts():  # linecache would swallow a signal handler's TimeoutError
                lines = list(dict.fromkeys(map(self._intern_line, user_locations)))
            self._stack_indexes[user_locations] = len(self.stacks)
            self.stacks.append(lines if len(lines) <= _MAX_STACK_DEPTH else lines[: _MAX_STACK_DEPTH - 1] + lines[-1:])
        return self._stack_indexes[user_locations]

    def intern_frame_stack(self, frame: FrameType | None) -> int:
        return self.intern_stack((caller.f_code.co_filename, caller.f_lineno) for caller in iter_user_frames(frame))

    def intern_frame_call_site(self, frame: FrameType | None) -> int:
        locations = [(caller.f_code.co_filename, caller.f_lineno) for caller in iter_user_frames(frame)]
        return self.intern_call_site(locations)

    def intern_call_site(self, locations: list[CodeLocation]) -> int:
        if not locations:
            return 0
        key = (self.intern_stack(locations), locations[0])
        if key not in self._call_site_indexes:
            self._call_site_indexes[key] = len(self.stack_by_call_site)
            self.stack_by_call_site.append(key[0])
        return self._call_site_indexes[key]

    def _is_user_file(self, filename: str) -> bool:
        return is_user_file(filename)

    def _get_redacted_line(self, location: CodeLocation) -> str:
        filename, line_number = location
        if filename not in self._redacted_files:
            linecache.checkcache(filename)  # a script may have been edited since its last run
            self._redacted_files[filename] = _redact_lines("".join(linecache.getlines(filename)))
        lines = self._redacted_files[filename]
        return lines[line_number - 1] if 0 < (line_number or 0) <= len(lines) else ""

    def _intern_line(self, location: CodeLocation) -> int:
        if location not in self._line_indexes:
            self._add_line(location, self._get_redacted_line(location))
        return self._line_indexes[location]

    def _add_line(self, location: CodeLocation, redacted_text: str) -> int:
        filename, line_number = location
        self._line_indexes[location] = len(self.lines)
        text = redacted_text.rstrip()[:_MAX_LINE_LENGTH]
        self.lines.append(SourceLine(self.format_filename(filename), line_number or 0, text))
        return self._line_indexes[location]

    def format_filename(self, filename: str) -> str:
        """Directories outside the project are omitted, because they often contain user names."""
        shell = get_ipython_shell()
        if (execution_count := getattr(shell and shell.compile, "_filename_map", {}).get(filename)) is not None:
            return f"In[{execution_count}]"
        if _CELL_FILE.search(filename):  # IPython 7 does not map files to cells
            return "this cell" if filename == self._cell_filename else "another cell"
        path = PurePath(filename)
        label = path.name
        with suppress(OSError, RuntimeError, ValueError):  # outside the working directory, or that was deleted
            if not Path.home().is_relative_to(Path.cwd()):
                label = path.relative_to(Path.cwd()).as_posix()
        return redact_text(label)
