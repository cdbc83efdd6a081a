"""Stamps a shared notebook, so that `share` can recognise its own unedited copy and replace nothing else."""

import hashlib
import json
import os
from contextlib import suppress
from pathlib import Path
from typing import Any

from gpumem_magic.redaction.scanner import TextKind
from gpumem_magic.redaction.text import redact

_METADATA_KEY = "gpumem_magic_share"

type Notebook = dict[str, Any]


def add_stamp(notebook: Notebook, input_path: Path, output_path: Path) -> Notebook:
    metadata = notebook.get("metadata", {})
    stamp = {
        "origin": _compute_origin_digest(input_path, output_path),
        "content": _compute_digest(notebook | {"metadata": metadata}),
    }
    return notebook | {"metadata": metadata | {_METADATA_KEY: stamp}}


def remove_stamp(notebook: Notebook) -> Notebook:
    if not isinstance(metadata := notebook.get("metadata"), dict):
        return notebook
    return notebook | {"metadata": {key: value for key, value in metadata.items() if key != _METADATA_KEY}}


def find_conflict(existing: Notebook, input_path: Path, output_path: Path) -> str | None:
    """Return why `existing`, the content of `output_path`, is not an unedited copy of `input_path`, or None."""
    metadata = existing.get("metadata")
    stamp = metadata.get(_METADATA_KEY) if isinstance(metadata, dict) else None
    if not isinstance(stamp, dict):
        return "exists and is not a copy that `share` wrote"
    if stamp.get("origin") != _compute_origin_digest(input_path, output_path):
        return "is a shared copy of another notebook"
    if stamp.get("content") != _compute_digest(remove_stamp(existing)):
        return "was edited after `share` wrote it"
    return None


def _compute_origin_digest(input_path: Path, output_path: Path) -> str:
    """The digest is public, so the path is redacted first: a user name could be guessed from its hash.

    The path is relative, so that both files can move together.
    """
    path = str(input_path.resolve())
    with suppress(ValueError):  # they are on different Windows drives
        path = os.path.relpath(path, output_path.resolve().parent)
    return _compute_digest([redact(Path(path).as_posix(), TextKind.OUTPUT), input_path.stat().st_uid])


def _compute_digest(value: Any) -> str:
    """It does not depend on indentation, line endings or key order."""
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()
