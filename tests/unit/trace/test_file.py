"""The .gpumem file."""

import json
import os
import pickle
import zipfile
from contextlib import suppress
from pathlib import Path

import pytest
from hypothesis import given, settings, strategies

import gpumem_magic as gm
from gpumem_magic.trace import file
from tests.support.random_traces import action_lists, build_trace

VERSION_1 = Path(__file__).parents[2] / "data" / "standin-oom-v1.gpumem"


@pytest.fixture(scope="module")
def recording_path(tmp_path_factory):
    return tmp_path_factory.mktemp("files") / "run.gpumem"


def write_modified_copy(target, modify):
    with zipfile.ZipFile(VERSION_1) as source, zipfile.ZipFile(target, "w", zipfile.ZIP_DEFLATED) as copy:
        members = {name: source.read(name) for name in source.namelist()}
        document = json.loads(members.pop("gpumem.json"))
        modify(document, members)
        for name, content in (members | {"gpumem.json": json.dumps(document)}).items():
            copy.writestr(name, content)
    return target


@given(action_list=action_lists)
@settings(max_examples=25)
def test_save_and_load_round_trip(recording_path, action_list):
    recording = gm.Recording(build_trace(action_list))
    loaded = gm.load(recording.save(recording_path))
    assert loaded.summary() == recording.summary()
    assert loaded.to_dataframe().equals(recording.to_dataframe())


def test_version_1_file_matches_pytorch_counters():
    device = gm.load(VERSION_1).summary()["devices"][0]
    expected = json.loads(VERSION_1.with_suffix(".json").read_text())
    assert {key: device[key] for key in expected} == expected
    assert device["failures"][0]["layer"].startswith("model.")


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (pickle.dumps({"weights": []}), "not a memory snapshot"),
        (b"PK\x05\x06" + bytes(18), "zip of 0 files"),
        (b"PK\x03\x04 and then nothing", "damaged or truncated"),
    ],
)
def test_other_file_types_are_rejected(recording_path, content, message):
    recording_path.write_bytes(content)
    with pytest.raises(gm.FileError, match=message):
        gm.load(recording_path)


def test_missing_file_is_rejected(tmp_path):
    with pytest.raises(gm.FileError, match="No such file"):
        gm.load(tmp_path / "missing.gpumem")


def test_newer_version_is_rejected(recording_path):
    with pytest.raises(gm.FileError, match="format version 99; upgrade"):
        gm.load(write_modified_copy(recording_path, lambda document, _: document.update(version=99)))


def test_oversized_file_is_rejected(monkeypatch):
    monkeypatch.setattr(file, "MAX_UNPACKED_BYTES", 1024)
    with pytest.raises(gm.FileError, match=r"over the limit of 1\.0 KiB"):
        gm.load(VERSION_1)


@given(data=strategies.data())
def test_corrupted_bytes_are_rejected_or_harmless(recording_path, data):
    content = bytearray(VERSION_1.read_bytes())
    content[data.draw(strategies.integers(0, len(content) - 1))] ^= data.draw(strategies.integers(1, 255))
    recording_path.write_bytes(content[: data.draw(strategies.sampled_from([None, None, len(content) // 2]))])
    with suppress(gm.FileError):
        assert gm.load(recording_path).summary() == gm.load(VERSION_1).summary()


@given(data=strategies.data())
def test_corrupted_values_are_rejected_or_rendered(recording_path, data):
    def modify(document, members):
        if data.draw(strategies.booleans()):
            name = data.draw(strategies.sampled_from(sorted(members)))
            value = data.draw(strategies.sampled_from([-1, 0, 1, 10**6, 2**62]))
            members[name] = members[name][:-8] + value.to_bytes(8, "little", signed=True)
            return
        container, key = document, "trace"
        while isinstance(container[key], dict | list) and container[key] and data.draw(strategies.integers(0, 9)):
            container = container[key]
            key = data.draw(
                strategies.sampled_from(list(container) if isinstance(container, dict) else range(len(container)))
            )
        container[key] = data.draw(strategies.sampled_from([None, -1, 0, 10**30, "", "<b>", [], {}, True]))

    with suppress(gm.FileError):
        recording = gm.load(write_modified_copy(recording_path, modify))
        assert recording._repr_mimebundle_()["text/plain"]
        assert json.dumps(recording.summary())


def test_save_does_not_overwrite_unrelated_file(tmp_path):
    script = tmp_path / "train.py"
    script.write_text("original")
    with pytest.raises(gm.FileError, match="was not written by gpumem-magic, so it is not overwritten"):
        gm.load(VERSION_1).save(script)
    assert script.read_text() == "original"
    assert list(tmp_path.iterdir()) == [script]


def test_failed_save_keeps_previous_content(tmp_path, monkeypatch):
    path = gm.load(VERSION_1).save(tmp_path / "run.gpumem")
    expected = path.read_bytes()

    def raise_disk_full(_descriptor):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr(os, "fsync", raise_disk_full)
    with pytest.raises(gm.FileError, match="No space left"):
        gm.Recording(build_trace([])).save(path)
    assert path.read_bytes() == expected
    assert list(tmp_path.iterdir()) == [path]


def test_version_2_file_keeps_its_note():
    new, old = gm.load(VERSION_1.with_name("standin-oom-v2.gpumem")).summary(), gm.load(VERSION_1).summary()
    assert [note["text"] for note in new["notes"]] == ["A note."]
    assert new | {"notes": []} == old
