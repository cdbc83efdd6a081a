"""Writes the files for a bug report, in formats that GitHub accepts as attachments."""

from dataclasses import replace
from itertools import chain, count
from pathlib import Path

from gpumem_magic.analysis.device_profile import get_most_constrained
from gpumem_magic.analysis.trace_analysis import Analysis
from gpumem_magic.errors import FileError
from gpumem_magic.redaction.text import redact_text
from gpumem_magic.report import image
from gpumem_magic.report.embedding import serialize_within_limit
from gpumem_magic.report.html_output import render_page
from gpumem_magic.report.markdown import render_markdown
from gpumem_magic.sharing.source_removal import remove_source
from gpumem_magic.trace.model import Trace

_MAX_RECORDING_BYTES = 24_000_000  # GitHub's limit is 25 MB


def redact_for_sharing(trace: Trace, *, has_source: bool = True) -> Trace:
    """Redact the name, and the notes, which can come from the browser. The rest was redacted when it was recorded."""
    notes = [replace(note, text=redact_text(note.text)) for note in trace.notes]
    trace = replace(trace, notes=notes, name=redact_text(trace.name))
    return trace if has_source else remove_source(trace)


def write_issue_bundle(analysis: Analysis, requested_directory: Path) -> Path:
    """Return the directory written: `requested_directory` if it is new or empty, or else the first unused NAME-N."""
    contents = {"issue.md": render_markdown(analysis).encode(errors="replace")}
    if profiles := analysis.profiles:
        contents |= {
            "report.png": image.render_png(get_most_constrained(profiles), analysis.trace.notes),
            "report.html": render_page(analysis).encode(errors="replace"),
            "recording.zip": serialize_within_limit(analysis, _MAX_RECORDING_BYTES, 1 << 62),
        }
    try:
        parent, stem = requested_directory.parent, requested_directory.name or "gpumem-issue"
        candidates = chain([requested_directory], (parent / f"{stem}-{number}" for number in count(2)))
        directory = next(
            path for path in candidates if not path.exists() or (path.is_dir() and not any(path.iterdir()))
        )
        directory.mkdir(parents=True, exist_ok=True)
        for name, content in contents.items():
            (directory / name).write_bytes(content)
    except OSError as error:
        raise FileError(f"cannot write to {requested_directory}: {error.strerror}") from error
    return directory
