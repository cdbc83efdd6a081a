"""Notes that `%gpumem_note` adds after a report was displayed."""

import nbformat
import pytest

import gpumem_magic as gm
from tests.support.machine import ROOT


@pytest.fixture(scope="module")
def kernel(gpu, tmp_path_factory):
    with gpu.without_gpu().start_kernel(tmp_path_factory.mktemp("kernel")) as kernel:
        yield kernel


@pytest.fixture
def report(kernel):
    return kernel.run(f"%gpumem_load {ROOT / 'tests/data/resnet18.gpumem'}").report


def test_notes_in_later_outputs_are_loaded(kernel, report, tmp_path):
    lines = ("--step 2 --layer model.fc don't {x} $y # z", "second", "--edit 2 — changed", "third", "--delete 3")
    bundles = [report, *(kernel.run(f"%gpumem_note {line}").report for line in lines)]
    outputs = [nbformat.v4.new_output("display_data", bundle) for bundle in bundles]
    nbformat.write(nbformat.v4.new_notebook(cells=[nbformat.v4.new_code_cell("", outputs=outputs)]), tmp_path / "a")
    notes = [(note["place"], note["text"]) for note in gm.load(tmp_path / "a").summary()["notes"]]
    assert notes == [("step 2 · backward · model.fc", "don't {x} $y # z"), ("", "— changed")]


@pytest.mark.usefixtures("report")
def test_invalid_note_arguments_are_explained(kernel):
    for line, expected in (("--layer fc x", "try model.fc"), ("--at 9999 x", "up to 2279"), ("--step 1", "some text")):
        assert expected in kernel.run(f"%gpumem_note {line}").printed
