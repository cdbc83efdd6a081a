"""Reads the traces and notes that are embedded in a notebook or an HTML page."""

import base64
import io
import json
from collections.abc import Iterator
from dataclasses import replace
from html.parser import HTMLParser
from typing import Any

from gpumem_magic.errors import FileError
from gpumem_magic.sizes import MIB
from gpumem_magic.trace import file
from gpumem_magic.trace.embedding import MIME_TYPE, NOTES_ATTRIBUTE, RECORDING_ATTRIBUTE
from gpumem_magic.trace.model import Note, Trace
from gpumem_magic.trace.notes import merge_notes, parse_notes

MAX_TEXT_BYTES = 512 * MIB
MAX_REPORT_COUNT = 500

_MAX_DECOMPRESSED_BYTES = 256 * MIB  # for each report; it is enough for two million steps


def is_json_or_html(head: bytes) -> bool:
    return _decode_text(head).lstrip().startswith(("{", "<"))


def read_embedded_traces(content: bytes) -> list[Trace]:
    """Return one trace for each id, even if several outputs embed it."""
    text, notes_by_id = _decode_text(content), dict[str, list[Note]]()
    if text.lstrip().startswith("<"):
        pages, format_name = [text], "page"
    else:
        bundles, format_name = list(iter_mime_bundles(parse_notebook(text))), "notebook"
        pages = [join_text(bundle.get("text/html")) for bundle in bundles]
        for payload in (bundle.get(MIME_TYPE) for bundle in bundles):
            if isinstance(payload, dict) and "notes" in payload:
                notes_by_id.setdefault(str(payload.get("id")), []).extend(parse_notes(payload["notes"]))
    if sum(page.count(RECORDING_ATTRIBUTE) for page in pages) > MAX_REPORT_COUNT:
        raise FileError(f"it has more reports than the limit of {MAX_REPORT_COUNT}")
    traces_by_id: dict[str, Trace] = {}
    for trace in (trace for page in pages for trace in read_html_traces(page)):
        earlier = traces_by_id.get(trace.id, trace)
        traces_by_id[trace.id] = replace(
            earlier, notes=merge_notes(earlier.notes, trace.notes, notes_by_id.get(trace.id, []))
        )
    if not traces_by_id:
        hint = (
            "save it with its outputs" if format_name == "notebook" else "if it is a GitHub page, download the raw file"
        )
        raise FileError(f"it is a {format_name} with no report in it; {hint}")
    return list(traces_by_id.values())


def parse_notebook(text: str) -> dict[str, Any]:
    try:
        notebook = json.loads(text)
    except RecursionError as error:
        raise FileError("its JSON is nested too deeply") from error
    except ValueError as error:
        raise FileError(f"its JSON is damaged or truncated ({str(error)[:120]})") from error
    if not isinstance(notebook, dict) or not isinstance(notebook.get("cells"), list):
        raise FileError("it is JSON, but not a version 4 notebook")
    return notebook


def iter_mime_bundles(notebook: dict[str, Any]) -> Iterator[dict[str, Any]]:
    """Yield the `data` of each rich output."""
    for cell in notebook["cells"]:
        outputs = cell.get("outputs") if isinstance(cell, dict) else None
        for output in outputs if isinstance(outputs, list) else ():
            if isinstance(output, dict) and isinstance(output.get("data"), dict):
                yield output["data"]


def join_text(value: Any) -> str:
    """A notebook stores text as one string or as a list of lines."""
    return "".join(part for part in (value if isinstance(value, list) else [value]) if isinstance(part, str))


def read_html_traces(html: str) -> list[Trace]:
    if RECORDING_ATTRIBUTE not in html:
        return []
    parser = _ReportParser()
    try:
        parser.feed(html)
        contents = [
            (base64.b64decode(attributes[RECORDING_ATTRIBUTE] or ""), attributes)
            for attributes in parser.report_attributes
        ]
    except (AssertionError, ValueError) as error:
        raise FileError("a report in it is damaged") from error
    return [
        replace(
            file.read_trace(io.BytesIO(content), _MAX_DECOMPRESSED_BYTES),
            notes=parse_notes(attributes.get(NOTES_ATTRIBUTE) or "[]"),
        )
        for content, attributes in contents
    ]


class _ReportParser(HTMLParser):
    def __init__(self) -> None:
        super().__init__()
        self.report_attributes: list[dict[str, str | None]] = []

    def handle_starttag(self, tag: str, attrs: list[tuple[str, str | None]]) -> None:
        if RECORDING_ATTRIBUTE in (attributes := dict(attrs)):
            self.report_attributes.append(attributes)


def _decode_text(content: bytes) -> str:
    return content.decode(json.detect_encoding(content), errors="replace")
