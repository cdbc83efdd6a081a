"""Runs the notebooks on the stand-in and stores them with their outputs: python -m scripts.notebooks [NAME ...]"""

import os
import re
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import nbformat
from nbclient import NotebookClient
from nbformat import NotebookNode

from tests.standin.build import get_library_variables, get_option_variables

ROOT = Path(__file__).parents[1]
NOTEBOOK_DIRECTORY = ROOT / "notebooks"
METADATA = {
    "kernelspec": {"display_name": "Python 3", "language": "python", "name": "python3"},
    "language_info": {"name": "python"},
}
WIDGET_MIME_TYPE = "application/vnd.jupyter.widget-view+json"
# In a traceback, the directory of an installed package, of Python's own library or of a cell's temporary file.
DIRECTORY_PATTERN = re.compile(r"~?/[\w./@+-]*/(?:site-packages|dist-packages|python3\.\d+|ipykernel_\d+)/")


def execute_notebook(notebook: NotebookNode) -> None:
    """Runs in a temporary directory, because some notebooks write files."""
    with tempfile.TemporaryDirectory() as directory:
        shutil.copytree(NOTEBOOK_DIRECTORY / "samples", Path(directory, "samples"))
        gpu_variables = get_option_variables(memory="8G", shared=Path(directory, "processes"))
        # Use this checkout's code, and skip the user's IPython startup files.
        isolation_variables = {"PYTHONPATH": str(ROOT), "IPYTHONDIR": str(Path(directory, "ipython"))}
        environment = os.environ | get_library_variables() | gpu_variables | isolation_variables
        environment.pop("CUDA_VISIBLE_DEVICES", None)
        client = NotebookClient(
            notebook, timeout=300, record_timing=False, store_widget_state=False, coalesce_streams=True
        )
        client.execute(cwd=directory, env=environment, stderr=subprocess.DEVNULL)


def clean_notebook(notebook: NotebookNode) -> None:
    notebook.metadata = nbformat.from_dict(METADATA)
    for cell in notebook.cells:
        cell.metadata = nbformat.from_dict({"tags": cell.metadata.tags} if cell.metadata.get("tags") else {})
        if cell.cell_type != "code":
            continue
        cell.outputs = [output for output in cell.outputs if should_store_output(output)]
        errors = [output for output in cell.outputs if output.output_type == "error"]
        if "raises-exception" in cell.metadata.get("tags", []) and not any(map(is_out_of_memory, errors)):
            sys.exit(f"This cell should have run out of memory:\n{cell.source}")
        for error in errors:
            error.evalue = DIRECTORY_PATTERN.sub("…/", error.evalue)
            error.traceback = [DIRECTORY_PATTERN.sub("…/", entry) for entry in error.traceback]


def is_out_of_memory(error: NotebookNode) -> bool:
    return error.ename in ("OutOfMemoryError", "ResourceExhaustedError")


def should_store_output(output: NotebookNode) -> bool:
    """The frameworks log to stderr, and a widget does not work without its kernel."""
    return output.get("name") != "stderr" and WIDGET_MIME_TYPE not in output.get("data", {})


def find_local_directories(text: str) -> list[str]:
    directories = (ROOT, Path.home(), sys.prefix, tempfile.gettempdir())
    # A path can occur by chance inside base64.
    without_base64 = re.sub(r"[A-Za-z\d+/=]{200,}", "", text)
    return [str(directory) for directory in directories if f"{directory}/" in without_base64]


def refresh_notebook(path: Path) -> None:
    start_seconds = time.monotonic()
    notebook = nbformat.read(path, 4)
    execute_notebook(notebook)
    clean_notebook(notebook)
    if directories := find_local_directories(nbformat.writes(notebook)):
        sys.exit(f"{path.name} was not stored, because its outputs contain {', '.join(directories)}")
    nbformat.write(notebook, path)
    print(f"{path.name}: {path.stat().st_size / 1000:.0f} kB, {time.monotonic() - start_seconds:.0f} s", flush=True)


if __name__ == "__main__":
    paths_by_name = {path.stem: path for path in sorted(NOTEBOOK_DIRECTORY.glob("*.ipynb"))}
    names = [Path(argument).stem for argument in sys.argv[1:]] or list(paths_by_name)
    if not paths_by_name.keys() >= set(names):
        sys.exit(f"{__doc__}\nThe names are {', '.join(paths_by_name)}.")
    for name in names:
        refresh_notebook(paths_by_name[name])
