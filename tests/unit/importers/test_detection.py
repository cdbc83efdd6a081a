"""Loading reports from notebooks, HTML pages and archives, and rejecting other files."""

import gzip
import io
import json
import zipfile

import nbformat
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from nbconvert import HTMLExporter

import gpumem_magic as gm
from gpumem_magic.cli.commands import main
from gpumem_magic.importers import detection
from gpumem_magic.report import embedding
from tests.support.machine import ROOT

COMPLETE_PATH, OOM_PATH = ROOT / "tests/data/resnet18.gpumem", ROOT / "tests/data/resnet18-oom.gpumem"


def create_zip(method=zipfile.ZIP_DEFLATED, **members):
    with zipfile.ZipFile(file := io.BytesIO(), "w", method) as archive:
        for name, content in members.items():
            archive.writestr(name, content)
    return file.getvalue()


@pytest.fixture(scope="module")
def recordings():
    complete, failed = gm.load(COMPLETE_PATH), gm.load(OOM_PATH)
    failed.note("here", at="failure")
    return complete, failed


@pytest.fixture(scope="module")
def notebook_text(recordings):
    outputs = [nbformat.v4.new_output("display_data", recording._repr_mimebundle_()) for recording in recordings]
    return nbformat.writes(nbformat.v4.new_notebook(cells=[nbformat.v4.new_code_cell("", outputs=outputs)]))


@pytest.fixture
def notebook_path(notebook_text, tmp_path):
    (path := tmp_path / "any#name").write_text(notebook_text, "utf-8")
    return path


@pytest.fixture
def run_show(capsys):
    def run_command(*args, expected_status=0):
        assert main(["show", *map(str, args)]) == expected_status
        return capsys.readouterr().out

    return run_command


@pytest.mark.parametrize(
    "encode",
    [
        str.encode,
        lambda text: text.replace("\n", "\r\n").encode("utf-8-sig"),
        lambda text: text.encode("utf-16"),
        lambda text: gzip.compress(text.encode()),
        lambda text: create_zip(**{"directory/": "", "directory/a.ipynb": text, "__MACOSX/._a": "x"}),
    ],
    ids=["utf-8", "utf-8-sig", "utf-16", "gzip", "zip"],
)
def test_notebook_loads_in_any_encoding(notebook_text, recordings, tmp_path, encode):
    (path := tmp_path / "any#name").write_bytes(encode(notebook_text))
    assert gm.load(path).summary() == recordings[1].summary()
    assert gm.load(f"{path}#1").trace.id == recordings[0].trace.id


@pytest.mark.parametrize("selector", ["1", "ResNet-18"])
def test_report_is_selected_by_number_or_name(notebook_path, recordings, selector):
    assert gm.load(f"{notebook_path}#{selector}").fit("2GB") == recordings[0].fit("2GB")


def test_unknown_selector_lists_reports(notebook_path):
    with pytest.raises(gm.FileError, match="no report '3'; it has ResNet-18, ResNet-18 in 4 GB"):
        gm.load(f"{notebook_path}#3")


def test_nbconvert_html_loads(notebook_text, recordings, run_show, tmp_path):
    html, _ = HTMLExporter().from_notebook_node(nbformat.reads(notebook_text, 4))
    (path := tmp_path / "a.html").write_text(html, "utf-8")
    summaries = list(map(json.loads, run_show(path, "--json").splitlines()))
    assert summaries == [recording.summary() for recording in recordings]


def test_show_html_loads_and_can_be_rewritten(notebook_path, recordings, run_show, tmp_path):
    for _ in range(2):
        run_show(notebook_path, "--html", tmp_path / "a.html")
    summaries = list(map(json.loads, run_show(tmp_path / "a.html", "--json").splitlines()))
    assert summaries == [recording.summary() for recording in recordings]


def test_show_snapshot_loads_and_can_be_rewritten(notebook_path, recordings, run_show, tmp_path):
    for _ in range(2):
        run_show(f"{notebook_path}#1", "--snapshot", tmp_path / "a.pickle")
    (device,) = gm.load(tmp_path / "a.pickle").summary()["devices"]
    assert device["peak_allocated_bytes"] == recordings[0].summary()["devices"][0]["peak_allocated_bytes"]


def test_show_markdown_has_every_report(notebook_path, run_show):
    assert run_show(notebook_path, "--markdown").count("### Memory") == 2


def test_show_does_not_overwrite_input(notebook_text, run_show, tmp_path):
    (path := tmp_path / "a.ipynb").write_text(notebook_text, "utf-8")
    run_show(path, "--html", path, expected_status=1)
    assert path.read_text("utf-8") == notebook_text


def test_downsampled_copy_warns_and_keeps_peak(tmp_path, monkeypatch):
    monkeypatch.setattr(embedding, "_MAX_ALLOCATION_COUNT", 600)
    recording = gm.load(COMPLETE_PATH)
    copy = gm.load(recording.save(tmp_path / "report.html"))
    assert "This copy was downsampled" in str(copy)
    assert "downsampled" in copy.fit("T4")["message"]
    assert copy.summary()["devices"][0]["at_peak"] == recording.summary()["devices"][0]["at_peak"]


@pytest.mark.parametrize(
    ("content", "reason"),
    [
        (b"", "it is empty"),
        (b"\x89PNG\r\n", "it is not a .gpumem recording, a notebook"),
        (b'{"cells": [', "damaged or truncated"),
        (b'{"a": 1}', "not a version 4 notebook"),
        (b'{"cells": [1, {"outputs": [{"data": {"text/html": [3]}}]}]}', "notebook with no report"),
        (b'{"a":' * 100_000, "nested too deeply"),
        (b"<!DOCTYPE html><title>GitHub</title>", "download the raw file"),
        (b'<div data-gpumem-recording="UEsDBA==">', "damaged or truncated"),
        (b"version https://git-lfs.github.com/spec/v1", "git lfs pull"),
        (create_zip(**{"model/data.pkl": "", "model/version": ""}), "checkpoint"),
        (create_zip(a="", b=""), "zip of 2 files"),
        (create_zip(zipfile.ZIP_BZIP2, a="{}"), "other than deflate"),
        (gzip.compress(create_zip(a="")), "archive within an archive"),
        (gzip.compress(bytes(1 << 21), mtime=0), "more than its limit"),
        (create_zip(a=bytes(1 << 21)), "over the limit"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_unsupported_file_is_rejected_in_one_line(tmp_path, monkeypatch, content, reason):
    monkeypatch.setattr(detection, "_RATIO_EXEMPT_BYTES", 1 << 20)
    (tmp_path / "file").write_bytes(content)
    with pytest.raises(gm.FileError, match=rf"^cannot open .*{reason}[^\n]*$"):
        gm.load(tmp_path / "file")


@settings(max_examples=50)
@given(st.data())
def test_damaged_notebook_loads_or_is_rejected(notebook_text, tmp_path_factory, data):
    path = tmp_path_factory.getbasetemp() / "damaged"
    anchor = data.draw(st.sampled_from(["{", "data-gpumem-recording", "data-gpumem-notes", "vnd.gpumem"]))
    start = notebook_text.index(anchor) + data.draw(st.integers(0, 200) | st.integers(0, 30_000))
    insertion = data.draw(st.text('AZ09"\\<>[]{}&;,: ', max_size=4))
    end = start + data.draw(st.sampled_from([len(insertion), 4, len(notebook_text)]))
    path.write_text(notebook_text[:start] + insertion + notebook_text[end:])
    try:
        report = str(gm.load(path))
    except gm.FileError as error:
        assert "\n" not in str(error)  # noqa: PT017
    else:
        assert "ResNet" in report


def test_newer_embedded_format_is_rejected(tmp_path, monkeypatch):
    recording = gm.load(COMPLETE_PATH)
    with monkeypatch.context() as patch:
        patch.setattr("gpumem_magic.trace.file.FORMAT_VERSION", 99)
        recording.save(tmp_path / "report.html")
    with pytest.raises(gm.FileError, match="format version 99; upgrade"):
        gm.load(tmp_path / "report.html")
