"""Compares each notebook's host memory without a GPU with Binder's 2 GB: python -m benchmarks.notebooks

Run it on Linux, in the environment of binder/: the CUDA builds use more memory. It fails if a notebook exceeds 2 GB.
"""

import json
import os
import secrets
import shutil
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from importlib import metadata
from pathlib import Path
from urllib.request import ProxyHandler, build_opener

import nbformat
import psutil
from nbclient import NotebookClient

NOTEBOOK_DIRECTORY = Path(__file__).parents[1] / "notebooks"
BINDER_BYTES = 2 * 10**9
SAMPLE_INTERVAL_SECONDS = 0.02
SERVER_TIMEOUT_SECONDS = 60


def read_peak_bytes(process: psutil.Process) -> int:
    """Return Linux's high-water mark of resident memory, which includes spikes between two samples."""
    lines = Path(f"/proc/{process.pid}/status").read_text().splitlines()
    return next((int(line.split()[1]) * 1024 for line in lines if line.startswith("VmHWM:")), 0)


def measure_kernel_peak(notebook: nbformat.NotebookNode, directory: Path) -> int:
    """Return the peak memory of the kernel and its concurrent child processes."""
    # Without a GPU no cell may fail, whatever its tags say.
    client = NotebookClient(notebook, timeout=600, force_raise_errors=True)
    environment = os.environ | {"CUDA_VISIBLE_DEVICES": ""}
    max_bytes = 0
    with ThreadPoolExecutor(1) as pool:
        future = pool.submit(client.execute, cwd=str(directory), env=environment, stderr=subprocess.DEVNULL)
        while not future.done():
            with suppress(OSError, psutil.Error):  # a process has just ended
                max_bytes = max(max_bytes, sum(map(read_peak_bytes, psutil.Process().children(recursive=True))))
            time.sleep(SAMPLE_INTERVAL_SECONDS)
        future.result()
    return max_bytes


def measure_server_peak(directory: Path) -> int:
    """Return the peak memory of a JupyterLab server that has served its page and every notebook."""
    runtime_directory, token = directory / ".runtime", secrets.token_hex()
    command = [sys.executable, "-m", "jupyterlab", "--no-browser", "--allow-root", "--ip=127.0.0.1", "--port=0"]
    directory_variables = {f"JUPYTER_{name}_DIR": str(runtime_directory) for name in ("RUNTIME", "DATA", "CONFIG")}
    environment = os.environ | directory_variables | {"JUPYTER_TOKEN": token}
    server = subprocess.Popen(command, cwd=directory, env=environment, stderr=subprocess.DEVNULL)
    try:
        url = wait_for_server_url(runtime_directory / f"jpserver-{server.pid}.json")
        for page in ("lab", *(f"api/contents/{path.name}" for path in directory.glob("*.ipynb"))):
            with build_opener(ProxyHandler({})).open(f"{url}{page}?token={token}") as response:
                response.read()
        return read_peak_bytes(psutil.Process(server.pid))
    finally:
        server.terminate()
        server.wait()


def wait_for_server_url(server_file: Path) -> str:
    deadline = time.monotonic() + SERVER_TIMEOUT_SECONDS
    while time.monotonic() < deadline:
        with suppress(OSError, ValueError):
            return json.loads(server_file.read_text())["url"]
        time.sleep(0.1)
    sys.exit(f"JupyterLab did not write {server_file} within {SERVER_TIMEOUT_SECONDS} s")


def main() -> None:
    package_names = ("torch", "tensorflow", "tensorflow-cpu", "jupyterlab")
    versions = {distribution.name.replace("_", "-"): distribution.version for distribution in metadata.distributions()}
    print(", ".join(f"{name} {versions[name]}" for name in package_names if name in versions))
    too_large = []
    with tempfile.TemporaryDirectory() as temporary_directory:
        directory = shutil.copytree(
            NOTEBOOK_DIRECTORY, Path(temporary_directory, "notebooks"), ignore=shutil.ignore_patterns("gpumem-issue*")
        )
        server_bytes = measure_server_peak(directory)
        print(f"\n| Notebook | Kernel | With the server's {server_bytes / 1e9:.2f} GB | Time |\n|---|---|---|---|")
        for path in sorted(directory.glob("*.ipynb")):
            start_seconds = time.monotonic()
            kernel_bytes = measure_kernel_peak(nbformat.read(path, 4), directory)
            sizes = f"{kernel_bytes / 1e9:.2f} GB | {(kernel_bytes + server_bytes) / 1e9:.2f} GB"
            print(f"| {path.stem} | {sizes} | {time.monotonic() - start_seconds:.0f} s |", flush=True)
            if kernel_bytes + server_bytes >= BINDER_BYTES:
                too_large.append(path.stem)
    if too_large:
        sys.exit(f"Too large for Binder: {', '.join(too_large)}")


if __name__ == "__main__":
    main()
