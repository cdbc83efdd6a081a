"""Stored recordings lose no value when fields are renamed. The released-* files are from commit bc81f66."""

import base64
import gzip
import html
import io
import json
import re
import typing
import zipfile
from dataclasses import fields
from pathlib import Path

import numpy as np
import pytest

import gpumem_magic as gm
from gpumem_magic.trace.model import Allocations, Trace
from gpumem_magic.trace.schema import COLUMN_DEFAULTS, KEYS
from gpumem_magic.trace.table import Table

DATA_DIRECTORY = Path(__file__).parents[2] / "data"
RELEASED_PATHS = set((DATA_DIRECTORY / "released-keys.txt").read_text().split())


def list_key_paths(value_type, path="trace"):
    """Yields each path with its class and its key."""
    for argument in typing.get_args(value_type):
        yield from list_key_paths(argument, path)
    for field in fields(value_type) if value_type in KEYS else ():
        key = KEYS[value_type][field.name]
        yield f"{path}/{key}", value_type, key
        yield from list_key_paths(field.type, f"{path}/{key}" if key else path)


def flatten_json(value, path):
    if not (isinstance(value, dict | list) and value):
        return {path: value}
    items = value.items() if isinstance(value, dict) else enumerate(value)
    return {name: leaf for key, item in items for name, leaf in flatten_json(item, f"{path}/{key}").items()}


def read_values(content):
    """Every value and column by its path, decoded as docs/file-format.md describes."""
    with zipfile.ZipFile(io.BytesIO(content)) as archive:
        members = {name: archive.read(name) for name in archive.namelist()}
    document = json.loads(members.pop("gpumem.json"))
    values = flatten_json(document["trace"], "trace")
    for name, member in members.items():
        if document["version"] == 1:
            values[name] = np.frombuffer(member, "<i8").tolist()
        else:
            differences = np.frombuffer(member, np.uint8).reshape(8, -1).T.tobytes()
            values[name] = np.frombuffer(differences, "<i8").cumsum().tolist()
    return values


def read_stored_values(path):
    if path.suffix == ".gpumem":
        return read_values(path.read_bytes())
    page = gzip.decompress(path.read_bytes()).decode()
    if ".ipynb" in path.suffixes:
        page = "".join(json.loads(page)["cells"][0]["outputs"][0]["data"]["text/html"])
    recording, notes = (re.search(f'data-gpumem-{name}="([^"]+)"', page)[1] for name in ("recording", "notes"))
    values = read_values(base64.b64decode(recording))
    del values["trace/notes"]
    return values | flatten_json(json.loads(html.unescape(notes)), "trace/notes")


@pytest.mark.parametrize(
    "name",
    [
        "standin-oom-v1.gpumem",
        "standin-oom-v2.gpumem",
        "released-v2.gpumem",
        "released-v2.html.gz",
        "released-v2.ipynb.gz",
    ],
)
def test_every_stored_value_survives(name, tmp_path):
    expected = read_stored_values(DATA_DIRECTORY / name)
    saved = read_values(gm.load(DATA_DIRECTORY / name).save(tmp_path / "copy.gpumem").read_bytes())
    assert {path: saved.get(path, "missing") for path in expected} == expected


def test_released_keys_remain():
    assert RELEASED_PATHS - {path for path, *_ in list_key_paths(Trace)} == set()


@pytest.mark.parametrize("value_type", KEYS, ids=lambda value_type: value_type.__name__)
def test_each_field_has_a_unique_key(value_type):
    assert set(KEYS[value_type]) == {field.name for field in fields(value_type)}
    assert len(set(KEYS[value_type].values())) == len(KEYS[value_type])


def test_new_columns_of_released_tables_have_defaults():
    missing = [
        path
        for path, value_type, key in list_key_paths(Trace)
        if issubclass(value_type, Table) and path not in RELEASED_PATHS and path.rpartition("/")[0] in RELEASED_PATHS
        if key not in COLUMN_DEFAULTS.get(value_type, {})
    ]
    assert missing == []


def test_missing_column_needs_a_default(tmp_path, monkeypatch):
    path = tmp_path / "older.gpumem"
    with zipfile.ZipFile(DATA_DIRECTORY / "released-v2.gpumem") as source, zipfile.ZipFile(path, "w") as copy:
        for name in source.namelist():
            if not name.endswith("allocations/stream"):
                copy.writestr(name, source.read(name))
    with pytest.raises(gm.FileError, match="allocations/stream"):
        gm.load(path)
    monkeypatch.setitem(COLUMN_DEFAULTS, Allocations, {"stream": 7})
    assert set(gm.load(path).to_dataframe().stream) == {7}
