"""The example notebooks and their stored outputs."""

import importlib.util
import re
import shutil

import nbformat
import pytest

import gpumem_magic as gm
from tests.support.machine import ROOT

NOTEBOOKS = sorted((ROOT / "notebooks").glob("*.ipynb"))
# The cause of the error finding of each recorded cell, when there is a GPU.
EXPECTED_CAUSES = {
    "quickstart": [None, "working_set_too_big", None],
    "small-card": ["working_set_too_big"],
    "filing-an-issue": [None],
    "keras": [None, None, "too_large_for_card"],
    "four-reports": ["cap", "other_process", "outlier_step"],
}


def read_code_cells(path):
    return [cell for cell in nbformat.read(path, 4).cells if cell.cell_type == "code"]


@pytest.mark.parametrize(
    ("name", "has_gpu"),
    [
        ("quickstart", True),
        ("quickstart", False),
        ("small-card", True),
        ("filing-an-issue", True),
        ("four-reports", True),
        pytest.param("keras", True, marks=pytest.mark.exhaustive),
        *(pytest.param(name, False, marks=pytest.mark.exhaustive) for name in EXPECTED_CAUSES if name != "quickstart"),
    ],
)
def test_notebook_runs(gpu, tmp_path, name, has_gpu):
    framework = "tensorflow" if name in ("keras", "four-reports") else "torch"
    if not importlib.util.find_spec(framework):
        pytest.skip(f"{framework} is not installed")
    shutil.copytree(ROOT / "notebooks/samples", tmp_path / "samples")
    if has_gpu:
        machine = gpu.with_variables(STANDIN_SHARED=str(tmp_path / "tenants"))
    else:  # more threads would only contend with other tests
        machine = gpu.without_gpu().with_variables(OMP_NUM_THREADS="1")
    causes = []
    with machine.start_kernel(tmp_path) as kernel:
        for cell in read_code_cells(ROOT / f"notebooks/{name}.ipynb"):
            result = kernel.run(cell.source)
            should_fail = has_gpu and "raises-exception" in cell.metadata.get("tags", [])
            assert result.status == ("error" if should_fail else "ok"), result.tracebacks
            if cell.source.split()[0] == "%%gpumem":
                assert result.report["text/plain"].startswith("Estimated peak") != has_gpu
                findings = kernel.evaluate("gm.last().summary()['findings']")
                causes.append(next((finding["cause"] for finding in findings if finding["severity"] == "error"), None))
    assert causes == (EXPECTED_CAUSES[name] if has_gpu else [None] * len(EXPECTED_CAUSES[name]))


@pytest.mark.parametrize("path", NOTEBOOKS, ids=lambda path: path.stem)
def test_stored_outputs_are_from_one_run(path):
    """`python -m scripts.notebooks` regenerates the outputs."""
    cells = read_code_cells(path)
    assert [cell.execution_count for cell in cells] == list(range(1, len(cells) + 1))


@pytest.mark.parametrize("path", NOTEBOOKS, ids=lambda path: path.stem)
def test_stored_outputs_name_their_gpu(path):
    assert re.search("stand-in driver.*not a real GPU", nbformat.read(path, 4).cells[0].source)
    for cell in read_code_cells(path):
        if cell.source.split()[0] in ("%%gpumem", "%gpumem_load"):
            gpu_name = "NVIDIA H100" if "samples/" in cell.source else "Stand-in GPU"
            assert gpu_name in cell.outputs[0].data["text/plain"]
    assert "Stand-in GPU" in repr(gm.load(f"{path}#1"))


@pytest.mark.parametrize("path", NOTEBOOKS, ids=lambda path: path.stem)
def test_notebook_size_is_bounded(path):
    assert path.stat().st_size < 1_000_000


@pytest.mark.parametrize("path", NOTEBOOKS, ids=lambda path: path.stem)
def test_notebook_has_no_machine_details(path):
    notebook = nbformat.read(path, 4)
    assert set(notebook.metadata) == {"kernelspec", "language_info"}
    assert {key for cell in notebook.cells for key in cell.metadata} <= {"tags"}
    without_base64 = re.sub(r"[A-Za-z\d+/=]{200,}", "", path.read_text("utf-8"))
    forbidden = r'jupyter\.widget-|"stderr"|/(?:home|root|tmp|Users)/|site-packages|ipykernel_\d'
    assert re.findall(forbidden, without_base64) == []
