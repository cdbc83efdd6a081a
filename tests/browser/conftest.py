import os
import shutil

import pytest
from playwright.sync_api import expect, sync_playwright

from tests.support.lab import LabServer
from tests.support.viewer import open_page

expect.set_options(timeout=25_000)


@pytest.fixture(scope="session")
def browser_context():
    """A context that can reach only 127.0.0.1. The tests share it, so that JupyterLab loads from its cache."""
    names = (os.environ.get("GPUMEM_BROWSER", "chromium"), "chromium-browser", "google-chrome")
    path = next(filter(None, map(shutil.which, names)), None)
    if not path:
        pytest.skip("Chromium was not found on PATH or in GPUMEM_BROWSER")
    with sync_playwright() as playwright:
        arguments = ["--no-proxy-server", "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"]
        browser = playwright.chromium.launch(executable_path=path, args=arguments)
        yield browser.new_context(viewport={"width": 1200, "height": 1400})


@pytest.fixture
def page(browser_context):
    with open_page(browser_context) as new_page:
        yield new_page


@pytest.fixture(scope="session")
def lab(gpu, tmp_path_factory):
    server = LabServer(gpu.get_environment(), tmp_path_factory.mktemp("lab"))
    yield server
    server.close()
