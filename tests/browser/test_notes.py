"""Notes in a real JupyterLab with its default settings, and where they cannot be saved."""

import re
from dataclasses import replace

import nbformat
import pytest
from playwright.sync_api import expect

import gpumem_magic as gm
from gpumem_magic.trace.model import Layer, Mark, Note, SourceLine
from tests.support.lab import start_all_cells
from tests.support.machine import ROOT
from tests.support.viewer import (
    SETUP_CELL,
    TRAINING_CELL,
    expect_notes,
    run_new_cell,
    save_and_read_notes,
    wait_until_idle,
    write_notes,
)

MARKUP = '<img src=x onerror="window.ran=1"></script><script>window.ran=1</script>**b** [l](javascript:x) $x$'


def test_notes_are_saved_in_every_kernel_state(lab, page):
    name, busy_cell = "notes.ipynb", "while not pathlib.Path('noted').exists(): time.sleep(0.05)"
    lab.write(name, [SETUP_CELL, TRAINING_CELL + "\n    gm.mark('stepped')", busy_cell])
    lab.open(page, name)
    start_all_cells(page)
    page.locator(".legend").get_by_text("model.2").click()
    page.locator("canvas.timeline").press("+")
    canvas_marker = page.locator("canvas.timeline").evaluate("canvas => (canvas.isOriginal = true)")
    write_notes(page, "busy")
    assert save_and_read_notes(lab, page, name) == ["busy"]
    assert page.locator("canvas.timeline").evaluate("canvas => canvas.isOriginal") == canvas_marker
    expect(page.locator(".anchor")).to_contain_text(re.compile(r"step \d · \w+ · model.2"))
    (lab.directory / "noted").touch()
    wait_until_idle(page)

    write_notes(page, "idle")
    run_new_cell(page, "%gpumem_note --at peak it's from Python")
    expect_notes(page, "busy", "idle", "it's from Python")
    assert save_and_read_notes(lab, page, name) == ["busy", "idle", "it's from Python"]

    lab.open(page, name)
    write_notes(page, "reloaded")
    run_new_cell(page, "gm.last().note('Python, reloaded', step=2)")
    expect(page.locator(".note-text").last).to_have_text("Python, reloaded")
    page.get_by_label("Delete note 2").click()
    page.get_by_label("Edit note 1").click()
    page.get_by_role("textbox", name="Note", exact=True).fill("edited")
    page.get_by_role("button", name="Save note").click()
    expected = ["edited", "it's from Python", "reloaded", "Python, reloaded"]
    expect(run_new_cell(page, "%gpumem_share")).to_contain_text("Wrote issue.md")
    assert re.findall(r"(?m)^\d\. .*: (.*)$", (lab.directory / "gpumem-issue/issue.md").read_text()) == expected

    page.evaluate("() => panel.sessionContext.shutdown()")
    write_notes(page, "shut down")
    assert save_and_read_notes(lab, page, name) == [*expected, "shut down"]
    (output,) = nbformat.read(lab.directory / name, 4).cells[1].outputs
    recording = gm.load(lab.directory / name)
    # The browser writes the text and the list as Python would.
    assert output.data["text/plain"] == str(recording)
    list_items = [
        re.findall("<li[^>]*>(.*?)</li>", data["text/html"]) for data in (output.data, recording._repr_mimebundle_())
    ]
    assert list_items[0] == [item.replace("&#x27;", "'") for item in list_items[1]]


@pytest.fixture(scope="module")
def hostile_recording():
    """A recording with MARKUP in every text field."""
    trace = gm.load(ROOT / "tests/data/resnet18-oom.gpumem").analysis.trace
    return gm.Recording(
        replace(
            trace,
            name=MARKUP,
            layers=[Layer(layer.name and layer.name + MARKUP, MARKUP) for layer in trace.layers],
            lines=[SourceLine(MARKUP, line.line_number, MARKUP) for line in trace.lines],
            cell_lines=[0],
            notes=[Note("a", 1, MARKUP, MARKUP, "cuda:0", 150, MARKUP)],
            devices=[replace(trace.devices[0], marks=[Mark(100, MARKUP)], gpu_name=MARKUP)],
            warnings=[MARKUP],
        )
    )


def expect_only_text(page):
    expect(page.locator(".note-text").first).to_have_text(MARKUP)
    for tab in ("Fragmentation", "Source", "Steps", "Layers"):
        page.get_by_role("tab", name=tab).click()
        page.locator("canvas.timeline").hover()
    assert page.evaluate("window.ran") is None
    expect(page.locator("img[src=x], a[href^=javascript]")).to_have_count(0)


def write_untrusted_notebook(lab, name, *bundles):
    outputs = [nbformat.v4.new_output("display_data", bundle) for bundle in bundles]
    nbformat.write(
        nbformat.v4.new_notebook(cells=[nbformat.v4.new_code_cell("", outputs=outputs)]), lab.directory / name
    )


def test_renderer_treats_untrusted_markup_as_text(lab, page, hostile_recording):
    bundle = hostile_recording._repr_mimebundle_()
    bundle["text/html"] += "<script>window.ran = 1</script><img src=x onerror='window.ran = 1'>"
    write_untrusted_notebook(lab, "untrusted.ipynb", bundle)
    lab.open(page, "untrusted.ipynb", with_kernel=False)
    write_notes(page, MARKUP)
    expect_only_text(page)
    assert save_and_read_notes(lab, page, "untrusted.ipynb") == [MARKUP, MARKUP]
    assert not page.evaluate("panel.model.cells.get(0).trusted")
    with page.context.browser.new_page(java_script_enabled=False) as static_page:
        static_page.set_content("".join(lab.read("untrusted.ipynb")["cells"][0]["outputs"][0]["data"]["text/html"]))
        expect(static_page.locator("li").last).to_contain_text(MARKUP)


def test_unsupported_report_falls_back_to_static_html(lab, page, hostile_recording):
    bundle = hostile_recording._repr_mimebundle_()
    (mime_type,) = [key for key in bundle if "gpumem" in key]
    newer = bundle | {mime_type: bundle[mime_type] | {"view_version": 99}}
    corrupt = bundle | {"text/html": bundle["text/html"].replace('data-gpumem="', 'data-gpumem="AAAA')}
    write_untrusted_notebook(lab, "unsupported.ipynb", newer, corrupt)
    lab.open(page, "unsupported.ipynb", with_kernel=False)
    expect(page.locator(".jp-OutputArea img[src^='data:']")).to_have_count(2)
    expect(page.locator(".jp-OutputArea table")).to_have_count(2)
    assert page.evaluate("window.ran") is None


def test_html_page_treats_markup_as_text(page, hostile_recording, tmp_path):
    page.goto(hostile_recording.save(tmp_path / "report.html").as_uri())
    expect_only_text(page)


def test_html_page_offers_a_command_instead_of_saving(page, hostile_recording, tmp_path, gpu):
    page.goto(hostile_recording.save(tmp_path / "report.html").as_uri())
    page.locator("canvas.timeline").press("n")
    expect(page.get_by_role("alert")).to_contain_text("cannot be saved")
    expect(page.get_by_role("button", name="Save note")).to_have_count(0)
    page.keyboard.type("why {here}?")
    location = page.locator(".editor p").first.inner_text().removeprefix("Note on ")
    with gpu.without_gpu().start_kernel(tmp_path) as kernel:
        kernel.run("%gpumem_load report.html")
        assert kernel.run(page.locator(".command").inner_text()).status == "ok"
        note = kernel.evaluate("gm.last().summary()['notes'][-1]")
    assert (note["text"], note["place"], note["event"]) == ("why {here}?", location, 201)
