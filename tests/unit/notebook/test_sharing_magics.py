"""`%gpumem_note` and its input transformer, in an in-process shell."""

import pytest
from IPython.core.interactiveshell import InteractiveShell

import gpumem_magic as gm
from tests.support.machine import ROOT

FIXTURE = ROOT / "tests/data/resnet18.gpumem"


def get_note_texts():
    return [note["text"] for note in gm.last().summary()["notes"]]


@pytest.fixture
def shell():
    shell = InteractiveShell.instance()
    shell.run_cell("%load_ext gpumem_magic")
    shell.run_cell(f"%gpumem_load {FIXTURE}")
    yield shell
    shell.run_cell("%unload_ext gpumem_magic")


@pytest.mark.parametrize(
    ("source", "expected"),
    [
        ("%gpumem_note Is this a leak?", ["Is this a leak?"]),
        ("%gpumem_note --at peak leak??", ["leak??"]),
        ("%gpumem_note\tIsn't it (a leak?", ["Isn't it (a leak?"]),
        ("%gpumem_note why x = %y?  ", ["why x = %y?"]),
        ("gpumem_note Automagic too?", ["Automagic too?"]),
        (
            "%gpumem_note first?\nif True:\n    %gpumem_note second?\n%gpumem_note third?",
            ["first?", "second?", "third?"],
        ),
        ("%%time\n%gpumem_note nested?", ["nested?"]),
        ("%%gpumem_note Really?\nWhy?", ["Really?\nWhy?"]),
        ("text = '''\n%gpumem_note quoted?\n'''\nassert text == '\\n%gpumem_note quoted?\\n'", []),
    ],
)
def test_trailing_question_mark_is_part_of_note(shell, source, expected):
    shell.run_cell(source).raise_error()
    assert get_note_texts() == expected


@pytest.mark.parametrize("source", ["%gpumem_note?", "%gpumem_note??", "%%gpumem_note?", "gpumem_note?"])
def test_question_mark_after_name_shows_help(shell, capsys, source):
    shell.run_cell(source)
    assert "Add a note to the last recording" in capsys.readouterr().out


def test_explain_accepts_trailing_question_mark(shell, capsys):
    message = "CUDA out of memory. Tried to allocate 198.00 MiB (GPU 0; 24.00 GiB total capacity). Any ideas?"
    shell.run_cell(f"%gpumem_explain {message}")
    assert str(gm.explain(message)) in capsys.readouterr().out


def test_undo_restores_notes_in_reverse_order(shell, capsys):
    shell.run_cell("%gpumem_note a\n%gpumem_note --at peak b\n%gpumem_note c")
    before = gm.last().summary()["notes"]
    shell.run_cell(f"%gpumem_note --delete 2\n%gpumem_note --delete 1\n%gpumem_note --undo --of {gm.last().trace.id}")
    assert get_note_texts() == ["a", "c"]
    shell.run_cell("%gpumem_note --undo")
    assert gm.last().summary()["notes"] == before
    shell.run_cell("%gpumem_note --undo")
    assert "no deleted note" in capsys.readouterr().err


def test_repeated_note_keeps_its_edited_copy(shell):
    shell.run_cell("%gpumem_note a\n%gpumem_note a\n%gpumem_note --at peak a\n%gpumem_note --edit 1 b\n%gpumem_note a")
    assert get_note_texts() == ["b", "a", "a"]
