"""A real JupyterLab server, and a notebook open in it."""

import json
import re
import secrets
import shutil
import subprocess
import sys
import time
from pathlib import Path

import nbformat

ROOT = Path(__file__).parents[2]
TIMEOUT_MS = 120_000


class LabServer:
    def __init__(self, environment, directory, *, has_renderer=True):
        self.directory = directory
        self._token = secrets.token_hex()
        isolated = {
            f"JUPYTER{name}_DIR": str(directory / f".{name}")
            for name in ("_CONFIG", "_DATA", "_RUNTIME", "LAB_SETTINGS")
        }
        isolated["JUPYTER_PREFER_ENV_PATH"] = "0"  # otherwise the installed renderer would take precedence
        self.environment = environment | isolated | {"JUPYTERLAB_WORKSPACES_DIR": str(directory / ".workspaces")}
        # The layout that the wheel installs, with the files of this checkout.
        renderer = directory / "._DATA/labextensions/gpumem-magic"
        renderer.mkdir(parents=True)
        shutil.copy(ROOT / "labextension/package.json", renderer)
        shutil.copytree(ROOT / "gpumem_magic/viewer", renderer / "static")
        disabled = {"disabledExtensions": {"gpumem-magic": not has_renderer}}
        (directory / "._CONFIG/labconfig").mkdir(parents=True)
        (directory / "._CONFIG/labconfig/page_config.json").write_text(json.dumps(disabled))
        notification_settings = (
            directory / ".LAB_SETTINGS/@jupyterlab/apputils-extension/notification.jupyterlab-settings"
        )
        notification_settings.parent.mkdir(parents=True)
        notification_settings.write_text(json.dumps({"fetchNews": "false"}))
        options = [
            "--no-browser",
            "--allow-root",
            "--ip=127.0.0.1",
            "--port=0",
            "--expose-app-in-browser",
            f"--IdentityProvider.token={self._token}",
            "--LabApp.news_url=None",
            "--LabApp.check_for_updates_class=jupyterlab.NeverCheckForUpdate",
            "--LabApp.extension_manager=readonly",
        ]
        with (directory / ".log").open("w") as log:
            command = [sys.executable, "-m", "jupyterlab", *options]
            self._server = subprocess.Popen(command, env=self.environment, cwd=directory, stdout=log, stderr=log)
        deadline = time.monotonic() + TIMEOUT_MS / 1000
        while not (match := re.search(r"http://127\.0\.0\.1:[1-9]\d*", (directory / ".log").read_text())):
            assert self._server.poll() is None, (directory / ".log").read_text()
            assert time.monotonic() < deadline
            time.sleep(0.1)
        self._url = match[0]

    def close(self):
        self._server.terminate()
        self._server.wait()

    def write(self, name, sources):
        cells = [nbformat.v4.new_code_cell(source) for source in sources]
        kernel = {"name": "python3", "display_name": "Python 3"}
        nbformat.write(nbformat.v4.new_notebook(cells=cells, metadata={"kernelspec": kernel}), self.directory / name)

    def read(self, name):
        return json.loads((self.directory / name).read_text("utf-8"))

    def open(self, page, name, *, with_kernel=True):
        page.set_default_timeout(TIMEOUT_MS)
        page.goto(f"{self._url}/lab/workspaces/{secrets.token_hex(4)}?token={self._token}")
        page.wait_for_function("window.jupyterapp?.commands.hasCommand('docmanager:open')")
        page.evaluate(
            """async ([path, withKernel]) => {
                await jupyterapp.restored;
                const none = {shouldStart: false, canStart: false, shouldReuse: false};
                const kernelPreference = withKernel ? undefined : none;
                window.panel = await jupyterapp.commands.execute("docmanager:open", {path, kernelPreference});
                await panel.context.ready;
                if (withKernel) await panel.sessionContext.ready;
                jupyterapp.shell.collapseLeft();
            }""",
            [name, with_kernel],
        )
        if with_kernel:
            page.wait_for_function("panel.sessionContext.session?.kernel?.status === 'idle'")


def execute_command(page, name, **arguments):
    page.evaluate("async ([name, args]) => { await jupyterapp.commands.execute(name, args) }", [name, arguments])


def start_all_cells(page):
    page.evaluate("() => { window.running = jupyterapp.commands.execute('notebook:run-all-cells') }")


def run_all_cells(page):
    start_all_cells(page)
    page.evaluate("async () => { await running }")
