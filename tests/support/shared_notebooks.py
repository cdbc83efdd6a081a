"""Builds notebooks with planted secrets, sanitizes them, and extracts their text."""

import base64
import io
import json
import re
import zipfile
import zlib

import nbformat
from nbformat import v4

from gpumem_magic.importers.notebook import join_text
from gpumem_magic.sharing.notebook_sanitizer import sanitize_notebook
from gpumem_magic.sharing.provenance import remove_stamp

USER, HOST = "someuser", "somehost7"
RANDOM_TEXT = "q7Zr4Kx9" + "Wm2Lp8Vt" + "5Nc3Hd6B" + "y1Fg0Js8Ue4T"
HEX = "0a1b2c3d4e" * 4
TOKEN = "hf" + "_" + RANDOM_TEXT[:34]


def create_stream_cell(*chunks, source=""):
    return v4.new_code_cell(source, outputs=[v4.new_output("stream", text=chunk) for chunk in chunks])


def create_display_cell(*bundles):
    return v4.new_code_cell(outputs=[v4.new_output("display_data", bundle) for bundle in bundles])


def sanitize_cells(directory, *cells, **metadata):
    """Return the copy and the summary. Assert that the copy is valid and that sanitizing is idempotent."""
    original, copy, second_copy = (directory / f"{name}.ipynb" for name in ("original", "copy", "again"))
    content = nbformat.writes(v4.new_notebook(cells=list(cells), metadata=metadata)).encode()
    original.write_bytes(content)
    summary = sanitize_notebook(original, copy)
    assert original.read_bytes() == content
    assert "Nothing had to change" in sanitize_notebook(copy, second_copy)
    assert remove_stamp(json.loads(second_copy.read_bytes())) == remove_stamp(json.loads(copy.read_bytes()))
    nbformat.validate(json.loads(copy.read_bytes()))
    return nbformat.read(copy, 4), summary


def extract_all_text(notebook):
    """Return all text that a reader can recover: without colors, with streams joined and reports decompressed."""
    texts = [json.dumps(notebook, ensure_ascii=False)]
    for outputs in (cell.get("outputs", []) for cell in notebook.cells):
        texts.append("".join(output.get("text", "") for output in outputs))
        for page in (join_text(output.get("data", {}).get("text/html")) for output in outputs):
            for is_recording, encoded in re.findall(r'data-gpumem(-recording)?="([^"]*)"', page):
                raw = base64.b64decode(encoded)
                content = zipfile.ZipFile(io.BytesIO(raw)).read("gpumem.json") if is_recording else zlib.decompress(raw)
                texts.append(content.decode(errors="replace"))
    return re.sub(r"(?:\x1b|\\u001b)\[[\d;]*m", "", "\n".join(texts))
