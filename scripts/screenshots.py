"""Regenerates the manual's screenshots from the notebooks, on the stand-in: python -m scripts.screenshots"""

import os
import shutil
import tempfile
from pathlib import Path

from playwright.sync_api import Page, sync_playwright

from tests.standin.build import get_library_variables, get_option_variables
from tests.support.lab import LabServer, execute_command, run_all_cells

ROOT = Path(__file__).parents[1]
MAX_CODE_HEIGHT_PX = 250
OUTLIER_CELLS = [
    """%load_ext gpumem_magic
import random, torch
from torch import nn
model = nn.TransformerEncoder(nn.TransformerEncoderLayer(256, 4, 1024, batch_first=True), 4).cuda()
optimizer = torch.optim.AdamW(model.parameters())
lengths = [*random.Random(0).choices(range(100, 400), k=30), 5000]""",
    """%%gpumem --limit 4GB
for length in lengths:
    model(torch.zeros(16, length, 256, device="cuda")).square().mean().backward()
    optimizer.step()
    optimizer.zero_grad()""",
]


def save_screenshot(page: Page, cell_text: str, name: str, tab: str) -> None:
    cell = page.locator(".jp-CodeCell", has_text=cell_text)
    cell.get_by_role("tab", name=tab).click()
    cell.evaluate("(cell) => cell.scrollIntoView()")
    page.evaluate("document.activeElement.blur()")
    page.add_style_tag(content=".jp-cell-toolbar, .jp-Collapser { visibility: hidden }")
    page.wait_for_timeout(1000)
    code_box, report_box = cell.locator(".jp-InputArea-editor").bounding_box(), cell.locator(".viewer").bounding_box()
    if code_box["height"] > MAX_CODE_HEIGHT_PX:
        code_box = report_box
    height = report_box["y"] + report_box["height"] - code_box["y"]
    clip = {"x": code_box["x"] - 8, "y": code_box["y"] - 4, "width": code_box["width"] + 16, "height": height + 4}
    page.screenshot(path=ROOT / "docs" / name, clip=clip)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as directory, sync_playwright() as playwright:
        shutil.copytree(ROOT / "notebooks", directory, dirs_exist_ok=True)
        lab = LabServer(
            os.environ | get_library_variables() | get_option_variables(memory="6G", other="600M"), Path(directory)
        )
        try:
            browser = playwright.chromium.launch(executable_path=shutil.which("chromium"))
            page = browser.new_page(viewport={"width": 1200, "height": 4000}, device_scale_factor=1.5)
            lab.open(page, "keras.ipynb")
            run_all_cells(page)
            save_screenshot(page, "--name baseline", "report-keras.png", "Layers")
            lab.write("outlier.ipynb", OUTLIER_CELLS)
            lab.open(page, "outlier.ipynb")
            run_all_cells(page)
            save_screenshot(page, "%%gpumem", "report-findings.png", "Steps")
            lab.open(page, "quickstart.ipynb")
            run_all_cells(page)
            save_screenshot(page, "--name baseline", "report-light.png", "Layers")
            save_screenshot(page, "--name failed", "report-plan.png", "Layers")
            lab.open(page, "small-card.ipynb")
            run_all_cells(page)
            execute_command(page, "apputils:change-theme", theme="JupyterLab Dark")
            page.locator("#jupyterlab-splash").wait_for(state="detached")
            save_screenshot(page, "--name large", "report-dark.png", "Fragmentation")
        finally:
            lab.close()
