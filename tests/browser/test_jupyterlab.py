"""Reports and widgets in a real JupyterLab. The tests share one page and kernel where they can."""

import json
import subprocess
import sys

import pytest
from playwright.sync_api import expect

import gpumem_magic as gm
from gpumem_magic.sizes import format_bytes
from gpumem_magic.trace.embedding import MIME_TYPE
from tests.support.helpers import get_profile
from tests.support.lab import LabServer, execute_command, run_all_cells, start_all_cells
from tests.support.long_recordings import STORED_PATH, read_stored_expectations
from tests.support.viewer import (
    SETUP_CELL,
    TRAINING_CELL,
    count_pixel_colors,
    expect_working_viewer,
    open_page,
    run_new_cell,
    wait_until_idle,
    write_notes,
)

QUIET_TRAINING_CELL = TRAINING_CELL.replace("--limit 4GB", "--quiet")


@pytest.fixture(scope="module")
def shared_page(browser_context, lab):
    """A notebook whose kernel has run SETUP_CELL."""
    lab.write("shared.ipynb", [SETUP_CELL])
    with open_page(browser_context) as page:
        lab.open(page, "shared.ipynb")
        run_all_cells(page)
        yield page
        page.evaluate("() => panel.sessionContext.shutdown()")


def replace_cells(page, *sources):
    page.evaluate(
        """(sources) => {
            const notebook = panel.model.sharedModel, oldCount = notebook.cells.length;
            notebook.insertCells(oldCount, sources.map((source) => ({cell_type: "code", source})));
            notebook.deleteCellRange(0, oldCount);
        }""",
        sources,
    )


def run_cells(page, *sources):
    replace_cells(page, *sources)
    run_all_cells(page)


@pytest.fixture(scope="module")
def saved_notebook(lab, shared_page):
    """The JSON of a notebook with one report, as JupyterLab saved it."""
    run_cells(shared_page, SETUP_CELL, TRAINING_CELL)
    expect(shared_page.locator(".viewer")).to_be_visible()
    execute_command(shared_page, "docmanager:save")
    notebook = lab.read("shared.ipynb")
    (lab.directory / "saved.ipynb").write_text(json.dumps(notebook))
    return notebook


def test_report_replaces_live_view(lab, shared_page):
    replace_cells(shared_page, f"{TRAINING_CELL}\nwhile not pathlib.Path('go').exists(): time.sleep(0.05)")
    start_all_cells(shared_page)
    try:
        expect(shared_page.locator(".widget-html")).to_contain_text("reserved of the 4.00 GiB limit")
    finally:
        (lab.directory / "go").touch()
    expect_working_viewer(shared_page)
    expect(shared_page.locator(".widget-html")).to_have_count(0)


def test_error_in_recorded_cell_stops_run_all(shared_page):
    replace_cells(shared_page, "%%gpumem --quiet\n1 / 0", "print('too', 'far')")
    start_all_cells(shared_page)
    expect(shared_page.locator(".jp-OutputArea").first).to_contain_text("ZeroDivisionError")
    wait_until_idle(shared_page)
    expect(shared_page.get_by_text("too far")).to_have_count(0)


def test_unmodified_keys_stay_in_the_report(shared_page):
    run_cells(shared_page, TRAINING_CELL, "x = 1")
    expect_working_viewer(shared_page)
    shared_page.locator("canvas.timeline").press("p")
    expect(shared_page.locator(".readout")).to_contain_text("At the peak")
    shared_page.keyboard.type("dd")  # JupyterLab's shortcut for deleting a cell
    expect(shared_page.locator(".jp-CodeCell")).to_have_count(2)


def test_report_follows_the_theme(shared_page):
    run_cells(shared_page, TRAINING_CELL)
    execute_command(shared_page, "apputils:change-theme", theme="JupyterLab Dark")
    expect(shared_page.locator(".viewer.dark")).to_be_visible()
    expect(shared_page.locator("#jupyterlab-splash")).to_have_count(0)
    colors = count_pixel_colors(shared_page.locator("canvas.timeline"))
    assert any(color >= "#d0d0d0" and color[1:3] == color[5:7] for color in colors)  # light gray text
    execute_command(shared_page, "apputils:change-theme", theme="JupyterLab Light")
    expect(shared_page.locator(".viewer.dark")).to_have_count(0)
    expect(shared_page.locator("#jupyterlab-splash")).to_have_count(0)


def test_viewer_updates_widget_traits(shared_page):
    observer_cell = """from ipywidgets import Label
label = Label()
viewer.observe(lambda change: setattr(label, "value", f"{change.name} is {change.new}"), ["cursor", "selection"])
label"""
    run_cells(shared_page, QUIET_TRAINING_CELL, "viewer = gm.last().widget()\nviewer", observer_cell)
    expect_working_viewer(shared_page)
    shared_page.locator("canvas.timeline").press("Home")
    expect(shared_page.get_by_text("cursor is 0")).to_be_visible()
    shared_page.locator(".legend").get_by_text("model.4").click()
    expect(shared_page.get_by_text("selection is model.4")).to_be_visible()


def test_widget_traits_update_viewer(shared_page):
    run_cells(shared_page, QUIET_TRAINING_CELL, "viewer = gm.last().widget()\nviewer")
    expect_working_viewer(shared_page)
    code = "viewer.selection = 'model.0'; viewer.cursor = gm.last().summary()['devices'][0]['at_peak']['event']"
    shared_page.evaluate("(code) => { panel.sessionContext.session.kernel.requestExecute({code}) }", code)
    expect(shared_page.locator(".readout")).to_contain_text("At the peak")
    expect(shared_page.locator("tr.selected")).to_contain_text("0 Linear")


def test_widget_cursor_enters_counters_only_step(shared_page):
    end_bytes, _ = read_stored_expectations()
    event = get_profile(gm.load(STORED_PATH)).device.steps.end_event[1499] - 1
    run_cells(shared_page, f"viewer = gm.load({str(STORED_PATH)!r}).widget()\nviewer.cursor = {event}\nviewer")
    readout = shared_page.locator(".readout")
    expect(readout).to_contain_text(f"step 1500 · counters only · {format_bytes(end_bytes[1499])}")
    shared_page.get_by_label("Go to step").select_text()
    shared_page.keyboard.type("1234\n")  # JupyterLab's command mode must not consume the digits
    expect(readout).to_contain_text(f"step 1234 · counters only · {format_bytes(end_bytes[1233])}")


def test_widget_notes_synchronize_with_the_kernel(shared_page):
    run_cells(shared_page, TRAINING_CELL.replace("4GB", "4GB --widget"))
    write_notes(shared_page, "in the widget")
    expect(run_new_cell(shared_page, "%gpumem_note")).to_contain_text("in the widget")
    run_new_cell(shared_page, "%gpumem_note --delete 1")
    expect(shared_page.locator(".notes li")).to_have_text(["Deleted: in the widgetundo"])


def test_what_if_panel_redraws_for_gpu_and_setting(shared_page):
    page = shared_page
    run_cells(page, QUIET_TRAINING_CELL.replace("(1024, 1024,", "(200_000, 1024,"), "%gpumem_fit")
    verdict = page.get_by_role("status").filter(has_text="The run needs")
    expect(verdict).to_contain_text("Fits a GPU with")
    expect(page.get_by_role("tab", name="Fragmentation")).to_have_attribute("aria-selected", "true")
    page.get_by_label("GPU", exact=True).select_option(index=1)
    expect(verdict).to_contain_text("Does not fit the GTX 1650")
    expect(page.locator(".viewer .headline")).to_contain_text("Out of memory")
    page.get_by_role("tab", name="Steps").click()
    page.get_by_label("expandable_segments").check()
    expect(page.locator(".viewer .detail")).to_contain_text("expandable_segments:True")
    expect(page.get_by_role("tab", name="Steps")).to_have_attribute("aria-selected", "true")
    assert len(count_pixel_colors(page.locator("canvas.timeline"))) > 5


def test_saved_output_has_every_mime_type(saved_notebook):
    (output,) = saved_notebook["cells"][1]["outputs"]
    assert set(output["data"]) == {"text/html", "image/png", "text/plain", MIME_TYPE}


@pytest.mark.usefixtures("saved_notebook")
def test_reopened_report_needs_no_kernel(lab, page):
    lab.open(page, "saved.ipynb", with_kernel=False)
    expect_working_viewer(page)
    assert page.evaluate("panel.sessionContext.session") is None


@pytest.fixture
def lab_without_renderer(gpu, tmp_path):
    server = LabServer(gpu.without_gpu().get_environment(), tmp_path, has_renderer=False)
    yield server
    server.close()


def test_untrusted_report_is_static_without_renderer(lab_without_renderer, page, saved_notebook):
    # This server has its own signature database, so it does not trust the notebook.
    (lab_without_renderer.directory / "untrusted.ipynb").write_text(json.dumps(saved_notebook))
    lab_without_renderer.open(page, "untrusted.ipynb", with_kernel=False)
    output = page.locator(".jp-RenderedHTML")
    expect(output.locator("table")).to_contain_text("model.2")
    expect(output.locator("img")).to_have_js_property("naturalWidth", 920)
    expect(output).not_to_contain_text("mountOutputs")
    expect(page.locator(".viewer")).to_have_count(0)


@pytest.mark.usefixtures("saved_notebook")
@pytest.mark.parametrize("flags", [[], pytest.param(["--execute"], marks=pytest.mark.exhaustive)])
def test_html_export_works_offline(lab, page, flags):
    command = [sys.executable, "-m", "nbconvert", "--to=html", "--output=exported", *flags, "saved.ipynb"]
    subprocess.run(command, cwd=lab.directory, env=lab.environment, check=True)
    page.route(lambda url: url.startswith("http"), lambda route: route.abort())
    page.goto((lab.directory / "exported.html").as_uri())
    expect_working_viewer(page)
