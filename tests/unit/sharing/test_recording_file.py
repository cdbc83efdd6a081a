"""What saving does to an existing file."""

import os
import stat
from dataclasses import replace

import pytest

import gpumem_magic as gm
from gpumem_magic.cli import commands
from gpumem_magic.trace.model import Note
from tests.support.machine import ROOT

FIXTURE = ROOT / "tests/data/resnet18.gpumem"
NOTE = Note("a", 1, "Why?", order=1)
COMPLETE, NO_DEVICES = {}, {"devices": []}
NAME_ERROR, OOM = {"error": "NameError"}, {"error": "OutOfMemoryError"}

posix_only = pytest.mark.skipif(os.name != "posix", reason="it needs POSIX file types")


def create_recording(name, **changes):
    return gm.Recording(replace(gm.load(FIXTURE).trace, id="", name=name, **changes))


def read_names(directory):
    return {path.name: gm.load(path).summary()["name"] for path in directory.iterdir()}


@pytest.mark.parametrize(
    ("old", "new", "expects_backup"),
    [
        (COMPLETE, COMPLETE, False),
        (OOM, COMPLETE, False),
        (OOM, OOM, False),
        (NO_DEVICES, NAME_ERROR, False),
        (COMPLETE, NAME_ERROR, True),
        (COMPLETE, OOM, True),
        (COMPLETE, NO_DEVICES, True),
        (OOM, NAME_ERROR, True),
        ({"notes": [NOTE]}, COMPLETE, True),
        ({"notes": [NOTE]}, {"notes": [NOTE]}, False),
    ],
)
def test_recording_is_replaced_only_when_superseded(tmp_path, capsys, old, new, expects_backup):
    path = create_recording("old", **old).save(tmp_path / "run.gpumem")
    create_recording("new", **new).save(path)
    backups = {"run.backup1.gpumem": "old"} if expects_backup else {}
    assert read_names(tmp_path) == {"run.gpumem": "new", **backups}
    assert ("kept as run.backup1.gpumem" in capsys.readouterr().err) == expects_backup


def test_shorter_run_with_the_same_error_keeps_a_backup(tmp_path):
    shorter = gm.load(FIXTURE.with_stem("resnet18-oom")).trace  # 1 step, and FIXTURE has 3
    path = create_recording("long", **OOM).save(tmp_path / "run.gpumem")
    gm.Recording(replace(shorter, name="short", **OOM)).save(path)
    assert read_names(tmp_path) == {"run.gpumem": "short", "run.backup1.gpumem": "long"}


@pytest.mark.parametrize("suffix", ["gpumem", "html"])
def test_repeated_failures_never_replace_a_backup(tmp_path, suffix):
    for name, outcome in [("a", COMPLETE), ("b", NAME_ERROR), ("c", NAME_ERROR), ("d", COMPLETE), ("e", NAME_ERROR)]:
        create_recording(name, **outcome).save(tmp_path / f"run.{suffix}")
    assert read_names(tmp_path) == {f"run.{suffix}": "e", f"run.backup1.{suffix}": "a", f"run.backup2.{suffix}": "d"}


def test_stale_copy_backs_up_newer_notes(tmp_path):
    stale = create_recording("run")
    annotated = gm.load(path := stale.save(tmp_path / "run.gpumem"))
    annotated.note("added elsewhere")
    annotated.save(path)
    assert list(tmp_path.iterdir()) == [path]
    stale.save(path)
    assert gm.load(tmp_path / "run.backup1.gpumem").summary() == annotated.summary()


def test_unreadable_file_is_backed_up(tmp_path):
    (tmp_path / "run.gpumem").write_text("from a newer release")
    gm.load(FIXTURE).save(tmp_path / "run.gpumem")
    assert (tmp_path / "run.backup1.gpumem").read_text() == "from a newer release"


@posix_only
@pytest.mark.parametrize("name", ["pipe.gpumem", "pipe", "link.gpumem"])
def test_special_file_is_rejected_without_being_opened(tmp_path, name):
    os.mkfifo(tmp_path / "pipe.gpumem")
    os.mkfifo(tmp_path / "pipe")
    (tmp_path / "link.gpumem").symlink_to("pipe")
    with pytest.raises(gm.FileError, match="not a regular file"):
        gm.load(FIXTURE).save(tmp_path / name)
    assert stat.S_ISFIFO((tmp_path / name).stat().st_mode)


@pytest.mark.parametrize("option", [None, "--html", "--snapshot"])
def test_read_only_file_is_rejected_even_for_root(tmp_path, capsys, option):
    path = create_recording("old").save(tmp_path / "run.gpumem")
    path.chmod(0o444)
    if option:
        assert commands.main(["show", str(FIXTURE), option, str(path)]) == 1
        assert "the file is read-only" in capsys.readouterr().err
    else:
        with pytest.raises(gm.FileError, match="the file is read-only"):
            create_recording("new").save(path)
    assert read_names(tmp_path) == {"run.gpumem": "old"}


@posix_only
def test_symbolic_link_is_resolved(tmp_path):
    script, link = tmp_path / "train.py", tmp_path / "latest.gpumem"
    script.write_text("train()")
    link.symlink_to(script)
    with pytest.raises(gm.FileError, match="was not written by gpumem-magic"):
        gm.load(FIXTURE).save(link)
    assert script.read_text() == "train()"
    script.unlink()
    gm.load(FIXTURE).save(link)
    assert link.is_symlink()
    assert gm.load(script).summary() == gm.load(FIXTURE).summary()
