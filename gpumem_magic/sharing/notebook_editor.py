"""Applies a text editor to every string of a notebook, including embedded reports, and removes its widgets."""

import json
import operator
import re
from collections.abc import Callable
from dataclasses import fields, is_dataclass, replace
from functools import partial
from itertools import islice
from typing import Any

from gpumem_magic.analysis.trace_analysis import Analysis
from gpumem_magic.errors import FileError
from gpumem_magic.importers.notebook import join_text, read_html_traces
from gpumem_magic.importers.trace_redaction import TextEditor, edit_plans, edit_source_lines
from gpumem_magic.redaction.patterns import MASK
from gpumem_magic.redaction.scanner import TextKind
from gpumem_magic.redaction.sensitive_names import Sensitivity, classify_name
from gpumem_magic.report.comparison import IMAGE_ALT_TEXT
from gpumem_magic.report.html_output import build_mime_bundle
from gpumem_magic.sharing.change_log import ChangeLog
from gpumem_magic.trace.changes import Changes
from gpumem_magic.trace.embedding import MIME_TYPE
from gpumem_magic.trace.model import AllocatorInfo, Device, Note, Trace
from gpumem_magic.trace.notes import parse_notes, serialize_notes
from gpumem_magic.trace.table import Table

_WIDGET_MIME_PREFIX = "application/vnd.jupyter.widget-"
_BINARY_MIME_TYPE = re.compile(r"image/(?!svg)|audio/|video/|application/(?:pdf|octet-stream)")
_REPORT_ATTRIBUTE = re.compile(r"data-gpumem(?:-recording)?=")
_COMPARISON_IMAGE = re.compile(rf'<img src="data:image/png;base64,[^"]*"[^<>]*alt="{IMAGE_ALT_TEXT}">')
_ENCODED_DATA = "Images and other encoded data"
# Identifiers and enumerations, which other code looks up. Every other string field of a trace is edited.
_FIXED_FIELDS = {
    Trace: {"id"},
    Note: {"id"},
    Device: {"source", "framework"},
    AllocatorInfo: {"kind"},
    Changes: {"precision", "optimizer"},
}
_FIXED_KEYS = {"id", "cell_type", "output_type", "execution_count", "nbformat", "nbformat_minor"}
_ACCOUNT_KEYS = {
    "executionInfo": ("user", "user_tz"),
    "colab": ("authorship_tag", "provenance", "mount_file_id"),
    "vscode": ("interpreter",),  # a hash of its path
}
type _JSON = dict[str, Any]


class NotebookEditor:
    def __init__(self, edit: TextEditor, change_log: ChangeLog) -> None:
        self._edit, self._change_log = edit, change_log

    def edit_notebook(self, notebook: _JSON) -> _JSON:
        return self._edit_node(notebook, cells=self._edit_cells)

    def _edit_node(self, node: Any, **editors: Callable[[Any], Any]) -> _JSON:
        """`node` is a notebook, a cell or an output. `editors` replace the default editor for their keys."""
        editors = {"metadata": self._edit_metadata, **editors}
        return {
            key: value if key in _FIXED_KEYS else editors.get(key, self._edit_value)(value)
            for key, value in self._require_type(node, dict).items()
        }

    def _require_type(self, value: Any, expected_type: type) -> Any:
        if not isinstance(value, expected_type):
            cell_number = self._change_log.cell_number
            raise FileError(f"its cell {cell_number} is damaged" if cell_number else "its metadata is damaged")
        return value

    def _edit_cells(self, cells: list[Any]) -> list[_JSON]:
        edited = []
        for self._change_log.cell_number, cell in enumerate(cells, 1):
            is_prose = isinstance(cell, dict) and cell.get("cell_type") == "markdown"
            edit_source = partial(self._edit_source, kind=TextKind.PROSE if is_prose else TextKind.SOURCE)
            edited.append(
                self._edit_node(
                    cell, source=edit_source, outputs=self._edit_outputs, attachments=self._edit_attachments
                )
            )
        self._change_log.cell_number = 0
        return edited

    def _edit_source(self, source: Any, kind: TextKind) -> Any:
        if ";base64," in join_text(source):
            self._change_log.add_unchecked(_ENCODED_DATA)
        return self._edit_text(source, kind)

    def _edit_attachments(self, attachments: Any) -> Any:
        if not attachments:
            return attachments
        self._change_log.add_unchecked("Attachments")
        return {name: self._edit_bundle(bundle) for name, bundle in self._require_type(attachments, dict).items()}

    def _edit_metadata(self, metadata: Any) -> Any:
        metadata = dict(self._require_type(metadata, dict))
        if "widgets" in metadata:
            del metadata["widgets"]
            self._change_log.add_change("Widget state removed")
        for section, keys in _ACCOUNT_KEYS.items():
            if isinstance(details := metadata.get(section), dict) and any(map(details.get, keys)):
                metadata[section] = {key: value for key, value in details.items() if key not in keys}
                self._change_log.add_change("Account details removed")
        return self._edit_value(metadata)

    def _edit_outputs(self, outputs: Any) -> list[_JSON]:
        self._require_type(outputs, list)
        edited = [
            self._edit_node(output, data=self._edit_bundle, name=str, text=lambda text: text) for output in outputs
        ]
        chunks_by_stream: dict[str, list[_JSON]] = {}
        for output in edited:
            if "text" in output:
                chunks_by_stream.setdefault(output.get("name", ""), []).append(output)
        for chunks in chunks_by_stream.values():
            self._edit_stream(chunks)
        return [new for new, old in zip(edited, outputs, strict=True) if new.get("data") or not old.get("data")]

    def _edit_stream(self, chunks: list[_JSON]) -> None:
        """Edit in place. A chunk can end inside a name, so if the text changes, it gets the lines that end in it."""
        texts = [join_text(chunk["text"]) for chunk in chunks]
        stream_text = "".join(texts)
        if (edited := self._edit(stream_text, TextKind.OUTPUT)) != stream_text:
            lines = iter(re.split("(?<=\n)", edited))
            for chunk, text in zip(chunks, texts, strict=True):
                line_count = None if chunk is chunks[-1] else text.count("\n")
                chunk["text"] = [line for line in islice(lines, line_count) if line]

    def _edit_bundle(self, bundle: Any) -> _JSON:
        mime_types = [key for key in self._require_type(bundle, dict) if not key.startswith(_WIDGET_MIME_PREFIX)]
        if len(mime_types) < len(bundle):
            self._change_log.add_change("Widget views removed")
        bundle = {mime_type: bundle[mime_type] for mime_type in mime_types}
        edited = {mime_type: self._edit_content(mime_type, content) for mime_type, content in bundle.items()}
        html = join_text(bundle.get("text/html"))
        if _REPORT_ATTRIBUTE.search(html):
            return self._edit_report(bundle, edited, html)
        if _COMPARISON_IMAGE.search(html):
            if edited != bundle:
                edited.pop("image/png", None)
                edited["text/html"] = _COMPARISON_IMAGE.sub("", join_text(edited["text/html"]))
                self._change_log.add_change("Comparison image removed, because it shows the same names")
        elif ";base64," in html or any(_BINARY_MIME_TYPE.match(key) or "svg" in key for key in bundle):
            self._change_log.add_unchecked(_ENCODED_DATA)
        return edited

    def _edit_content(self, mime_type: str, content: Any) -> Any:
        if mime_type == MIME_TYPE and isinstance(content, dict):
            return self._edit_notes(content) if "notes" in content else content
        if mime_type.endswith("json") or isinstance(content, dict):
            return self._edit_value(content)
        if _BINARY_MIME_TYPE.match(mime_type):
            return content
        if mime_type.endswith(("html", "xml")):
            return self._edit_text(content, TextKind.MARKUP)
        return self._edit_text(content, TextKind.SCRIPT if "javascript" in mime_type else TextKind.OUTPUT)

    def _edit_notes(self, payload: _JSON) -> Any:
        try:
            notes = parse_notes(payload["notes"])
        except FileError:
            return self._edit_value(payload)
        edited = self._edit_value(notes)
        return payload if edited is notes else payload | {"notes": serialize_notes(edited)}

    def _edit_report(self, bundle: _JSON, edited_bundle: _JSON, html: str) -> _JSON:
        """The image and the viewer data repeat the trace's strings, so they are rebuilt from the edited trace."""
        try:
            traces = read_html_traces(html)
        except FileError:
            traces = []
        edited_traces = [self._edit_trace(trace) for trace in traces]
        if traces and all(map(operator.is_, edited_traces, traces)) and edited_bundle == bundle:
            return bundle
        if len(edited_traces) == 1:
            self._change_log.add_change("Report rebuilt from its masked recording")
            return build_mime_bundle(Analysis.from_trace(edited_traces[0]))
        self._change_log.add_change("Report reduced to its text, because its recording cannot be read")
        return {"text/plain": edited_bundle.get("text/plain", "An unreadable report was removed here.")}

    def _edit_trace(self, trace: Trace) -> Any:
        lines = edit_source_lines(trace, self._edit)
        edit_code = partial(self._edit_text, kind=TextKind.SOURCE)
        projection = trace.projection and edit_plans(trace.projection, edit_code, edit_code)
        is_unchanged = lines == trace.lines and projection is trace.projection
        return self._edit_value(trace if is_unchanged else replace(trace, lines=lines, projection=projection))

    def _edit_text(self, value: Any, kind: TextKind) -> Any:
        """`value` is a string or a list of lines, and the result has the same form."""
        text = join_text(value)
        if (edited := self._edit(text, kind)) == text:
            return value
        return edited.splitlines(keepends=True) if isinstance(value, list) else edited

    def _edit_value(self, value: Any) -> Any:
        """`value` is JSON or part of a trace. Return the same object if nothing in it changes."""
        if isinstance(value, str):
            return self._edit_text(value, TextKind.OUTPUT)
        if isinstance(value, list):
            items = [self._edit_value(item) for item in value]
            return value if all(map(operator.is_, items, value)) else items
        if isinstance(value, dict):
            entries = {self._edit_value(key): self._edit_dict_item(key, item) for key, item in value.items()}
            return value if all(key in value and item is value[key] for key, item in entries.items()) else entries
        if is_dataclass(value) and not isinstance(value, Table | type):
            fixed_names = _FIXED_FIELDS.get(type(value), ())
            old = {field.name: getattr(value, field.name) for field in fields(value) if field.name not in fixed_names}
            changed = {name: new for name, item in old.items() if (new := self._edit_value(item)) is not item}
            return replace(value, **changed) if changed else value
        return value

    def _edit_dict_item(self, key: str, item: Any) -> Any:
        """`key` can be the only sign that `item` is a secret, as in papermill's parameters."""
        if key == "bdata":  # Plotly's base64 arrays
            return item
        if not isinstance(item, str | list) or classify_name(key[-80:]) <= Sensitivity.ORDINARY:
            return self._edit_value(item)
        if isinstance(item, list):
            elements = [self._edit_dict_item(key, element) for element in item]
            return item if all(map(operator.is_, elements, item)) else elements
        name = re.sub(r"\W", "_", key[-80:])
        literal = json.dumps(item, ensure_ascii=False)
        edited = self._edit(f"{name}={literal}", TextKind.OUTPUT).partition("=")[2]
        if edited == literal:
            return self._edit_value(item)
        try:
            return self._edit_value(json.loads(edited))
        except ValueError:  # a mask ends inside an escape sequence
            return MASK
