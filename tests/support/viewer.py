"""Helpers that drive the viewer in a browser, on a bare page and in JupyterLab."""

import io
from contextlib import contextmanager

from PIL import Image
from playwright.sync_api import expect

import gpumem_magic as gm
from gpumem_magic.report import palette
from tests.support.lab import execute_command

SETUP_CELL = """%load_ext gpumem_magic
import pathlib, time, torch, gpumem_magic as gm
from torch.nn import Linear, ReLU, Sequential
model = Sequential(Linear(1024, 2048), ReLU(), Linear(2048, 2048), ReLU(), Linear(2048, 512)).cuda()
optimizer = torch.optim.SGD(model.parameters())"""
TRAINING_CELL = """%%gpumem --limit 4GB
for _ in range(3):
    model(torch.ones(1024, 1024, device="cuda")).sum().backward()
    optimizer.step()"""


@contextmanager
def open_page(context):
    """Yield a new page, and assert afterwards that it threw no error."""
    page, errors = context.new_page(), []
    page.on("pageerror", lambda error: errors.append(error))  # Playwright cannot wrap a built-in method
    yield page
    page.close()
    assert [error for error in errors if not _is_jupyterlab_error(error)] == []


def _is_jupyterlab_error(error):
    return "/static/" in (error.stack or "")


def show_report(page, recording):
    """Display `recording` on a bare page, and return the timeline's locator."""
    page.set_content(f'<body style="height:4000px">{recording._repr_mimebundle_()["text/html"]}')
    expect(page.locator(".viewer")).to_be_visible()
    return page.locator("canvas.timeline")


def read_state(page, expression):
    """Evaluate `store.<expression>` after the next frame."""
    return page.evaluate(f"""async () => {{
        await new Promise(requestAnimationFrame);
        return (await document.querySelector('[data-gpumem]').gpumem).{expression};
    }}""")


def count_pixel_colors(locator):
    image = Image.open(io.BytesIO(locator.screenshot())).convert("RGB")
    return {f"#{bytes(color).hex()}": count for count, color in image.getcolors(1 << 24)}


def expect_working_viewer(page):
    """Assert that the layers are drawn and that a click moves the cursor."""
    chart = page.locator("canvas.timeline").first
    expect(page.locator(".readout").first).to_contain_text("At the peak")
    assert len(count_pixel_colors(chart).keys() & set(palette.SERIES)) >= 3
    chart.click(position={"x": 90, "y": 100})
    expect(page.locator(".readout").first).to_contain_text("At the cursor: step 1")


def wait_until_idle(page):
    page.wait_for_function("panel.sessionContext.session.kernel.status === 'idle'")


def run_new_cell(page, source):
    """Append a cell, run it and return the locator of its output area."""
    page.evaluate("() => { panel.content.activeCellIndex = panel.content.widgets.length - 1 }")
    execute_command(page, "notebook:insert-cell-below")
    page.evaluate("(source) => panel.content.activeCell.model.sharedModel.setSource(source)", source)
    execute_command(page, "notebook:run-cell")
    return page.locator(".jp-CodeCell").last.locator(".jp-OutputArea")


def write_notes(page, *texts):
    for text in texts:
        page.get_by_role("button", name="add note").first.click()
        expect(page.get_by_role("alert").filter(has_text="cannot be saved")).to_have_count(0)
        page.get_by_role("textbox", name="Note", exact=True).fill(text)
        page.keyboard.press("Enter")
        expect(page.locator(".note-text").last).to_have_text(text)


def expect_notes(page, *texts):
    expect(page.locator(".note-text")).to_have_text(list(texts))


def read_note_texts(path):
    return [note["text"] for note in gm.load(path).summary()["notes"]]


def save_and_read_notes(lab, page, notebook_name):
    execute_command(page, "docmanager:save")
    return read_note_texts(lab.directory / notebook_name)
