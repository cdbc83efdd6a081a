"""Notes survive double clicks, reruns and reloads in a real JupyterLab, and its shortcuts keep working."""

import json
import random
import re
import time

import pytest
from playwright.sync_api import expect

import gpumem_magic as gm
from gpumem_magic.trace.model import Note
from gpumem_magic.trace.notes import carry_over_notes, merge_notes, serialize_notes
from tests.support.lab import execute_command, run_all_cells
from tests.support.machine import ROOT
from tests.support.viewer import (
    SETUP_CELL,
    TRAINING_CELL,
    expect_notes,
    read_note_texts,
    run_new_cell,
    save_and_read_notes,
    wait_until_idle,
    write_notes,
)

LOAD_CELL = f"%load_ext gpumem_magic\n%gpumem_load {ROOT / 'tests/data/resnet18.gpumem'}"


@pytest.fixture
def open_notebook(lab, page, request):
    """Return a function that writes a notebook, runs it and returns its file name."""
    name = f"{request.node.originalname}.ipynb"

    def open_and_run(*sources):
        lab.write(name, sources)
        lab.open(page, name)
        run_all_cells(page)
        expect(page.locator(".viewer").first).to_be_visible()
        return name

    yield open_and_run
    page.evaluate("() => panel.sessionContext.shutdown()")


def wait_until_saved(page, path, expected_texts):
    deadline = time.monotonic() + 20
    while time.monotonic() < deadline and not all(text in path.read_text("utf-8") for text in expected_texts):
        page.wait_for_timeout(200)
    assert read_note_texts(path) == expected_texts


def start_cell(page, index):
    page.evaluate("(index) => { panel.content.activeCellIndex = index }", index)
    page.evaluate("() => { window.running = jupyterapp.commands.execute('notebook:run-cell') }")


def run_cell(page, index, source=None):
    if source is not None:
        page.evaluate("([i, source]) => panel.model.cells.get(i).sharedModel.setSource(source)", [index, source])
    start_cell(page, index)
    page.evaluate("async () => { await running }")


def reload_while_busy(page, name):
    """`LabServer.open` would wait for an idle kernel."""
    page.reload()
    page.wait_for_function("window.jupyterapp?.commands.hasCommand('docmanager:open')")
    page.evaluate(
        """async (path) => {
            await jupyterapp.restored;
            window.panel = await jupyterapp.commands.execute("docmanager:open", {path});
        }""",
        name,
    )
    page.wait_for_function("panel.sessionContext.session?.kernel?.connectionStatus === 'connected'")


def test_double_click_deletes_one_note_and_undo_restores_it(lab, page, open_notebook):
    name = open_notebook(LOAD_CELL)
    write_notes(page, "first", "second", "third")
    page.get_by_label("Delete note 1").dblclick(delay=100)
    assert save_and_read_notes(lab, page, name) == ["second", "third"]
    assert not re.search(r"first(&quot;|</li>)", (lab.directory / name).read_text("utf-8"))

    page.get_by_label("Edit note 2").click()
    page.get_by_role("textbox", name="Note", exact=True).fill("")
    page.keyboard.press("Enter")
    expect_notes(page, "second")
    page.get_by_role("button", name="undo").last.click()
    expect_notes(page, "second", "third")
    page.get_by_role("button", name="undo").dblclick(delay=100)
    expect_notes(page, "first", "second", "third")
    assert save_and_read_notes(lab, page, name) == ["first", "second", "third"]
    expect(run_new_cell(page, "%gpumem_note")).to_contain_text(re.compile(r"1\. .*first\s+2\. .*second\s+3\. .*third"))


def test_notebook_shortcuts_work_in_focused_report(lab, page, open_notebook):
    name = open_notebook("x = 1", LOAD_CELL, "y = 2")
    write_notes(page, "from the chart")
    page.locator("canvas.timeline").press("ControlOrMeta+s")
    wait_until_saved(page, lab.directory / name, ["from the chart"])
    page.keyboard.type("ddx")  # unmodified letters would delete and cut the cell

    page.locator("canvas.timeline").press("n")
    expect(page.get_by_role("textbox", name="Note", exact=True)).to_be_focused()
    page.keyboard.type("replaced")
    page.keyboard.press("ControlOrMeta+a")
    page.keyboard.type("from the editor typo")
    page.keyboard.press("Control+Backspace")  # outside a text box, this merges two cells
    page.keyboard.press("ControlOrMeta+s")
    wait_until_saved(page, lab.directory / name, ["from the chart", "from the editor"])
    expect(page.locator(".jp-CodeCell")).to_have_count(3)

    page.get_by_role("tab", name="Steps").press("ControlOrMeta+Shift+c")
    expect(page.locator(".jp-ModalCommandPalette")).to_be_visible()
    page.keyboard.press("Escape")
    page.locator("canvas.timeline").click()
    page.keyboard.press("Shift+Enter")
    expect(page.locator(".jp-InputPrompt").nth(1)).to_have_text("[4]:")
    expect_notes(page, "from the chart", "from the editor")


def test_rerun_keeps_notes_across_errors_restarts_and_reloads(lab, page, open_notebook):
    name = open_notebook(SETUP_CELL, TRAINING_CELL, "%gpumem_note from Python")
    write_notes(page, "deleted", "from the viewer")
    page.get_by_label("Delete note 2").click()
    location = page.locator(".anchor").last.inner_text().lstrip("0123456789")
    run_cell(page, 1)
    expect_notes(page, "from Python", "from the viewer")
    expect(page.locator(".anchor").last).to_contain_text("earlier run")

    # Neither the kernel nor the saved notebook has the notes after these steps.
    page.evaluate("() => panel.sessionContext.restartKernel()")
    run_cell(page, 1)
    expect(page.locator(".viewer")).to_have_count(0)
    execute_command(page, "docmanager:save")
    lab.open(page, name)
    run_all_cells(page)
    expect(page.locator(".anchor")).to_have_text(["1", f"2earlier run · {location}"])
    expect_notes(page, "from Python", "from the viewer")
    assert save_and_read_notes(lab, page, name) == ["from Python", "from the viewer"]
    assert [note["event"] for note in gm.load(lab.directory / name).summary()["notes"]] == [None, None]
    listing = run_new_cell(page, "%gpumem_note")
    expect(listing).to_have_text(f"Notes:\n  1. from Python\n  2. earlier run · {location}: from the viewer")

    run_cell(page, 1, LOAD_CELL)
    expect(page.locator(".legend")).to_contain_text("layer1")
    expect_notes(page)


def test_run_all_does_not_duplicate_notes(page, open_notebook):
    open_notebook(LOAD_CELL, "%gpumem_note from Python")
    write_notes(page, "from the viewer")
    run_all_cells(page)
    run_cell(page, 1)
    expect(run_new_cell(page, "%gpumem_note")).to_have_text(
        "Notes:\n  1. from Python\n  2. step 2 · backward: from the viewer"
    )
    expect_notes(page, "from Python", "from the viewer")


def test_reload_shows_the_kernels_notes(lab, page, open_notebook):
    name = open_notebook(LOAD_CELL)
    write_notes(page, "deleted before the reload", "saved")
    execute_command(page, "docmanager:save")
    page.get_by_label("Delete note 1").click()
    write_notes(page, "unsaved")
    expect(run_new_cell(page, "%gpumem_note")).to_contain_text("unsaved")

    lab.open(page, name)
    expect_notes(page, "saved", "unsaved")
    confirmation = run_new_cell(page, "%gpumem_note from Python").element_handle()
    expect_notes(page, "saved", "unsaved", "from Python")
    run_new_cell(page, "%gpumem_note --delete 1")
    expect_notes(page, "unsaved", "from Python")
    assert confirmation.inner_text().strip() == "Note 2 on ResNet-18. from Python"
    page.get_by_label("Delete note 2").click()
    expect(run_new_cell(page, "%gpumem_share reloaded")).to_contain_text("Wrote issue.md")
    assert read_note_texts(lab.directory / "reloaded/recording.zip") == ["unsaved"]
    execute_command(page, "docmanager:save")
    assert "from Python" not in str([cell["outputs"] for cell in lab.read(name)["cells"]])


def test_queued_cells_use_displayed_notes(lab, page, open_notebook):
    busy_cell = "import os, time\nwhile os.path.exists('busy'): time.sleep(0.05)"
    name = open_notebook(LOAD_CELL, busy_cell, "")
    write_notes(page, "one", "two", "three")
    execute_command(page, "docmanager:save")
    page.get_by_label("Delete note 1").click()
    write_notes(page, "hidden")
    (lab.directory / "busy").touch()
    start_cell(page, 1)
    page.wait_for_function("panel.sessionContext.session.kernel.status === 'busy'")

    reload_while_busy(page, name)
    expect_notes(page, "one", "two", "three")
    source = "%gpumem_note --delete 2\n%gpumem_share queued"
    page.evaluate("(source) => panel.model.cells.get(2).sharedModel.setSource(source)", source)
    start_cell(page, 2)
    expect(page.locator(".jp-InputPrompt").last).to_have_text("[*]:")
    (lab.directory / "busy").unlink()
    expect(page.locator(".jp-OutputArea").last).to_contain_text("Wrote issue.md")
    wait_until_idle(page)
    expect_notes(page, "three", "hidden")
    assert read_note_texts(lab.directory / "queued/recording.zip") == ["three"]


def test_javascript_and_python_merge_notes_identically(page):
    generator = random.Random(0)

    def generate_notes():
        texts, locations = ["", "x", "y", "z"], ["", "step 1"]
        return [
            Note(
                note_id,
                generator.randint(1, 3),
                generator.choice(texts),
                generator.choice(locations),
                "cuda:0",
                7,
                "fc",
                generator.randint(0, 3),
            )
            for note_id in generator.sample("abcdef", 4)
        ]

    cases = [[generate_notes() for _ in range(3)] for _ in range(200)]
    script = """async ([source, cases]) => {
        const {mergeNotes, carryOverNotes} = await import(`data:text/javascript,${encodeURIComponent(source)}`);
        return cases.map(([a, b, c]) => mergeNotes(a, carryOverNotes(mergeNotes(b, carryOverNotes(c)))));
    }"""
    source = (ROOT / "gpumem_magic/viewer/notes.js").read_text("utf-8")
    actual = page.evaluate(script, [source, [[json.loads(serialize_notes(notes)) for notes in case] for case in cases]])
    assert actual == [
        json.loads(serialize_notes(merge_notes(a, carry_over_notes(merge_notes(b, carry_over_notes(c))))))
        for a, b, c in cases
    ]
