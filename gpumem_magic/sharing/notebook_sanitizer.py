"""Writes a copy of a notebook that is safe to post in public."""

import json
import stat
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from gpumem_magic.errors import FileError
from gpumem_magic.importers.notebook import MAX_TEXT_BYTES, join_text, parse_notebook
from gpumem_magic.redaction.identities import find_queried_names
from gpumem_magic.redaction.markup import strip_colours
from gpumem_magic.redaction.redactor import Redactor
from gpumem_magic.redaction.scanner import SensitiveDataScanner
from gpumem_magic.sharing.change_log import ChangeLog
from gpumem_magic.sharing.notebook_editor import NotebookEditor
from gpumem_magic.sharing.provenance import add_stamp, find_conflict, remove_stamp
from gpumem_magic.sizes import format_bytes
from gpumem_magic.trace import file


def sanitize_notebook(input_path: Path, output_path: Path) -> str:
    """Return a summary of the changes."""
    change_log = ChangeLog()
    try:
        _check_target(input_path, output_path)
        notebook = add_stamp(
            _redact_notebook(remove_stamp(_read_notebook(input_path)), change_log), input_path, output_path
        )
        # A lone surrogate becomes the JSON escape that it was read from.
        content = f"{json.dumps(notebook, indent=1, ensure_ascii=False)}\n".encode(errors="backslashreplace")
        _check_target(input_path, output_path)  # again, because an editor can have saved it in the meantime
    except FileError as error:
        raise FileError(f"cannot share {input_path}: {error}") from error
    except RecursionError as error:
        raise FileError(f"cannot share {input_path}: its JSON is nested too deeply") from error
    except OSError as error:
        raise FileError(f"cannot share {input_path}: {error.strerror}") from error
    file.write_atomically(output_path, lambda stream: stream.write(content))
    return change_log.format_summary(output_path, len(content))


def _check_target(input_path: Path, output_path: Path) -> None:
    """Raise unless `output_path` is a new file, or an unedited copy that `share` wrote from `input_path`."""
    if not output_path.exists():
        file.validate_output_path(output_path)
        return
    if output_path.samefile(input_path):
        raise FileError(f"{output_path} is the same file, and the original is never altered; choose another name")
    if not output_path.is_file():
        raise FileError(f"{output_path} exists and is not a regular file; choose another name")
    try:
        existing = _read_notebook(output_path)
    except (FileError, OSError):
        existing = {}
    if conflict := find_conflict(existing, input_path, output_path):
        raise FileError(f"{output_path} {conflict}, so it is not replaced; choose another name, or delete it first")
    if not output_path.stat().st_mode & stat.S_IWUSR:
        raise FileError(f"{output_path} is read-only; choose another name, or make it writable")


def _read_notebook(path: Path) -> dict[str, Any]:
    with path.open("rb") as stream:
        # A pipe has no size to check in advance.
        if path.stat().st_size > MAX_TEXT_BYTES or len(content := stream.read(MAX_TEXT_BYTES + 1)) > MAX_TEXT_BYTES:
            raise FileError(f"it is larger than the limit of {format_bytes(MAX_TEXT_BYTES)}; clear some outputs")
    if not content:
        raise FileError("it is empty")
    encoding = json.detect_encoding(content)
    if not content[:4096].decode(encoding, errors="ignore").lstrip().startswith(("{", "[")):
        raise FileError("it is not a notebook, which is JSON")
    try:
        return parse_notebook(content.decode(encoding))
    except UnicodeError as error:
        raise FileError("it is truncated or not in UTF-8, as a notebook must be") from error


def _redact_notebook(notebook: dict[str, Any], change_log: ChangeLog) -> dict[str, Any]:
    """Make two passes, because the last cell can reveal a name or a secret that the first one prints."""
    scanner = SensitiveDataScanner()
    NotebookEditor(scanner.scan, ChangeLog()).edit_notebook(notebook)
    scanner.names.update(_find_declared_names(notebook))
    redactor = Redactor(scanner, change_log.add_change)
    redacted = NotebookEditor(redactor.redact, change_log).edit_notebook(notebook)
    for number, cell in enumerate(redacted["cells"], 1):
        if redactor.contains_name(join_text(cell.get("source"))):
            change_log.cell_number = number
            change_log.add_unchecked("A user's or host's name in the source, outside any path, string or comment")
    return redacted


def _find_declared_names(notebook: dict[str, Any]) -> Iterator[str]:
    """Yield the user and host names that only their location in `notebook` identifies as names."""
    authors = _get_nested(notebook, "metadata", "authors")
    names = [_get_nested(author, "name") for author in authors] if isinstance(authors, list) else []
    for cell in notebook["cells"]:
        names.append(_get_nested(cell, "metadata", "executionInfo", "user", "displayName"))
        outputs = (
            join_text(output.get("text") or _get_nested(output, "data", "text/plain"))
            for output in cell.get("outputs", ())
        )
        yield from find_queried_names(join_text(cell.get("source")), strip_colours("\n".join(outputs)))
    yield from (name for name in names if isinstance(name, str))


def _get_nested(value: Any, *keys: str) -> Any:
    for key in keys:
        value = value.get(key) if isinstance(value, dict) else None
    return value
