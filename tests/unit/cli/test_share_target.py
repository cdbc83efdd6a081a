"""Which existing file `gpumem-magic share -o` replaces."""

import json
import os

import nbformat
import pytest
from nbformat import v4

from gpumem_magic.cli.commands import main


def write_notebook(path, source):
    path.parent.mkdir(exist_ok=True)
    nbformat.write(v4.new_notebook(cells=[v4.new_code_cell(source)]), path)
    return path


def run_share(original, copy):
    return main(["share", str(original), "-o", str(copy)])


def assert_not_replaced(original, copy, capsys, expected_message):
    content = copy.read_bytes()
    assert run_share(original, copy) == 1
    (line,) = capsys.readouterr().err.splitlines()
    assert expected_message in line
    assert copy.read_bytes() == content


@pytest.fixture
def original(tmp_path):
    return write_notebook(tmp_path / "project/train.ipynb", "x = 1")


@pytest.fixture
def copy(original):
    path = original.with_name("public.ipynb")
    assert run_share(original, path) == 0
    return path


def test_unedited_copy_is_replaced(original, copy):
    write_notebook(original, "x = 2")
    assert run_share(original, copy) == 0
    assert nbformat.read(copy, 4).cells[0].source == "x = 2"


def test_moved_copy_with_crlf_is_recognized(tmp_path, copy, monkeypatch):
    copy.write_bytes(copy.read_bytes().replace(b"\n", b"\r\n"))
    monkeypatch.chdir(copy.parent.rename(tmp_path / "moved"))
    assert run_share("train.ipynb", "public.ipynb") == 0


@pytest.mark.parametrize("content", [json.dumps(v4.new_notebook()), "{", "", '{"cells": [], "metadata": 1}'])
def test_unrelated_file_is_not_replaced(original, capsys, content):
    unrelated = original.with_name("thesis.ipynb")
    unrelated.write_text(content)
    assert_not_replaced(original, unrelated, capsys, "is not a copy that `share` wrote")


def test_swapped_arguments_do_not_replace_the_original(original, copy, capsys):
    assert_not_replaced(copy, original, capsys, "is not a copy that `share` wrote")


@pytest.mark.parametrize("name", ["project/other.ipynb", "other/train.ipynb"])
def test_copy_of_another_notebook_is_not_replaced(tmp_path, copy, capsys, name):
    assert_not_replaced(write_notebook(tmp_path / name, "x = 1"), copy, capsys, "copy of another notebook")


@pytest.mark.parametrize(
    "edit",
    [
        lambda notebook: notebook.cells[0].update(source="x = 3"),
        lambda notebook: notebook.cells[0].outputs.append(v4.new_output("stream", text="1")),
        lambda notebook: notebook.cells.append(v4.new_markdown_cell("A remark")),
        lambda notebook: notebook.metadata.update(title="Training"),
    ],
)
def test_edited_copy_is_not_replaced(original, copy, capsys, edit):
    notebook = nbformat.read(copy, 4)
    edit(notebook)
    nbformat.write(notebook, copy)
    assert_not_replaced(original, copy, capsys, "was edited after")


def test_read_only_copy_is_not_replaced(original, copy, capsys):
    copy.chmod(0o444)
    assert_not_replaced(original, copy, capsys, "read-only")


def test_named_pipe_is_not_opened(original, capsys):
    pipe = original.with_name("pipe.ipynb")
    os.mkfifo(pipe)
    assert run_share(original, pipe) == 1
    assert "not a regular file" in capsys.readouterr().err


def test_bad_input_leaves_the_earlier_copy(original, copy, capsys):
    original.write_text("{")
    assert_not_replaced(original, copy, capsys, "truncated")
