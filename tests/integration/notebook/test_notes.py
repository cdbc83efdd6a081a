"""Notes and saved files across reruns, in a real kernel."""

import pytest

import gpumem_magic as gm
from tests.support.machine import ROOT

FIXTURE = ROOT / "tests/data/resnet18.gpumem"


def read_note_texts(path):
    return [note["text"] for note in gm.load(path).summary()["notes"]]


def run_with_cell_id(kernel, source, cell_id):
    """Send the metadata that JupyterLab and VS Code send."""
    client = kernel.client
    request = client.session.msg("execute_request", {"code": source, "silent": False}, metadata={"cellId": cell_id})
    client.shell_channel.send(request)
    assert client.get_shell_msg(timeout=180)["content"]["status"] == "ok"


def test_delete_lists_new_numbers(kernel):
    kernel.run(f"%gpumem_load {FIXTURE}\n%gpumem_note a\n%gpumem_note b")
    assert kernel.run("%gpumem_note --delete 1").report["text/plain"].endswith("Notes:\n  1. b")


def test_edited_cell_keeps_notes_without_duplicates(kernel):
    source = "%gpumem --quiet --name left step()\n%gpumem --quiet --name right step()"
    run_with_cell_id(kernel, source, "first")
    kernel.run("%gpumem_note --of left --at peak interactive\n%gpumem_note --of right scripted")
    for edit_count in range(2):
        run_with_cell_id(kernel, f"{source}\nedit_count = {edit_count}", "first")
        kernel.run("%gpumem_note --of right scripted")
    (note,) = kernel.evaluate("gm.last('left').summary()['notes']")
    assert (note["text"], note["event"]) == ("interactive", None)
    assert note["place"].startswith("earlier run · step 1")
    assert [(note["place"], note["text"]) for note in kernel.evaluate("gm.last().summary()['notes']")] == [
        ("", "scripted")
    ]
    run_with_cell_id(kernel, source, "second")
    assert kernel.evaluate("gm.last().summary()['notes']") == []


def test_failed_rerun_backs_up_annotated_file(kernel, kernel_directory):
    path, backup = kernel_directory / "annotated.gpumem", kernel_directory / "annotated.backup1.gpumem"
    kernel.run("%%gpumem --name good --save annotated.gpumem\nstep()")
    kernel.run("%gpumem_note --at peak first")
    assert "kept as annotated.backup1.gpumem" in kernel.run("%%gpumem --save annotated.gpumem\nmisspelled").printed
    kernel.run("%gpumem_note --of good second")
    assert gm.load(path).summary()["error"] == "NameError"
    assert gm.load(backup).summary() == kernel.evaluate("gm.last('good').summary()")
    assert (read_note_texts(path), read_note_texts(backup)) == ([], ["first", "second"])


def test_note_on_old_recording_keeps_newer_file(kernel, kernel_directory):
    for name in ("older", "newer"):
        kernel.run(f"%%gpumem --quiet --name {name} --save replaced.gpumem\nstep()")
    kernel.run("%gpumem_note --of older late")
    assert gm.load(kernel_directory / "replaced.gpumem").summary()["name"] == "newer"
    assert read_note_texts(kernel_directory / "replaced.backup1.gpumem") == ["late"]


@pytest.mark.parametrize(("ending", "expects_backup"), [("pass", False), ("misspelled", True)])
def test_autosave_keeps_backup_until_success(kernel, kernel_directory, ending, expects_backup):
    path, backup = kernel_directory / f"{ending}.gpumem", kernel_directory / f"{ending}.backup1.gpumem"
    earlier = gm.load(FIXTURE).save(path).read_bytes()
    kernel.run("import pathlib\nfrom gpumem_magic import autosave")
    kernel.run("interval_s, autosave.INITIAL_INTERVAL_S = autosave.INITIAL_INTERVAL_S, 0")
    body = f"step(); step()\nstate_during_run = sorted(pathlib.Path().glob('{ending}.*')), gm.load('{path.name}')\n"
    body += f"backup_size = pathlib.Path('{backup.name}').stat().st_size\n"
    kernel.run(f"%%gpumem --quiet --save {path.name}\n{body}{ending}")
    kernel.run("autosave.INITIAL_INTERVAL_S = interval_s")
    assert kernel.evaluate("([file.name for file in state_during_run[0]], backup_size)") == (
        [backup.name, path.name],
        len(earlier),
    )
    assert "its end is missing" in kernel.evaluate("str(state_during_run[1])")
    assert gm.load(path).summary() == kernel.evaluate("gm.last().summary()")
    assert [file.read_bytes() for file in kernel_directory.glob(f"{ending}.backup*")] == (
        [earlier] if expects_backup else []
    )
