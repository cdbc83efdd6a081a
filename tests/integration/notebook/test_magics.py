"""The magics' options and outputs, in a real kernel."""

import json
import os
import subprocess
import sys

import pytest

import gpumem_magic as gm
from tests.support.helpers import GIB, MIB

WIDGET_MIME_TYPE = "application/vnd.jupyter.widget-view+json"


@pytest.fixture(scope="module")
def slow_cell(kernel):
    """A recorded cell that runs long enough for live view updates."""
    return kernel.run("%%gpumem --limit 3GB\nimport time\nstep()\ntime.sleep(1)")


def test_live_view_shows_usage_and_limit(slow_cell):
    (display,) = slow_cell.get_contents("display_data")
    updates = [message["data"]["state"].get("value", "") for message in slow_cell.get_contents("comm_msg")]
    assert WIDGET_MIME_TYPE in display["data"]
    assert any("allocated" in update and "of the 3.00 GiB limit" in update for update in updates)


def test_report_replaces_live_view(slow_cell):
    assert set(slow_cell.report) == {"text/plain", "text/html", "image/png", "application/vnd.gpumem+json"}
    assert len(slow_cell.get_contents("comm_close")) == len(slow_cell.get_contents("comm_open"))


def test_report_size_is_bounded(slow_cell):
    assert len(json.dumps(slow_cell.report)) < 500_000


def test_report_survives_clear_output(kernel):
    cell = kernel.run("%%gpumem\nfrom IPython.display import clear_output\nstep()\nclear_output()")
    assert cell.report["text/plain"].startswith("Peak: ")


def test_oom_gives_one_traceback_and_report(kernel):
    cell = kernel.run("%%gpumem --limit 2GB\nstep()\nhuge = torch.empty(1 << 30, device='cuda')")
    assert (cell.status, len(cell.tracebacks)) == ("error", 1)
    assert "OutOfMemoryError" in cell.tracebacks[0]
    headline = cell.report["text/plain"].splitlines()[0]
    assert headline.startswith("Out of memory: 4.00 GiB requested")
    assert headline.endswith(("] line 3.", "this cell line 3."))
    assert kernel.evaluate("torch.cuda.get_per_process_memory_fraction()") == 1


def test_who_lists_last_traceback_once(kernel):
    kernel.run("def fail():\n    first, second = (torch.ones(1 << 20, device='cuda') for _ in 'ab')\n    1 / 0")
    kernel.run("fail()")
    assert kernel.run("%gpumem_who").printed.count("the last traceback") == 1
    assert "8.0 MiB of tensors released" in kernel.run("%gpumem_free").printed


def test_quiet_recording_is_named_and_saved(kernel, kernel_directory):
    kernel.run("run = 7")
    cell = kernel.run('%%gpumem --quiet --name "run {run}" --save “my run.gpumem”  # a comment\nstep()')
    assert (cell.status, cell.displays, cell.printed) == ("ok", [], "")
    assert gm.load(kernel_directory / "my run.gpumem").summary() == kernel.evaluate("gm.last('run 7').summary()")


def test_widget_output_keeps_static_fallbacks(kernel):
    report = kernel.run("%%gpumem --widget\nstep()").report
    assert set(report) == {WIDGET_MIME_TYPE, "text/plain", "text/html", "image/png"}


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ("--limit 6", "'6' needs a unit, as in 6GB"),
        ("--limit lots", "neither a size nor a known GPU"),
        ("--limit 4000GB", "is more than cuda:0 has"),
        ("--limit 1MB", "is less than cuda:0 already needs"),
        ("--limit", "expected at least one argument"),
        ("--limt 6GB", "'--limt' is not an option; usage: %%gpumem [--name N] [--limit SIZE]"),
        ("--name 'open", "quotation mark is not closed"),
        ("--save no/such/directory.gpumem", "there is no directory"),
    ],
)
def test_invalid_option_prevents_execution(kernel, options, cause):
    cell = kernel.run(f"%%gpumem {options}\nprint('it ran')")
    (line,) = cell.printed.splitlines()
    assert (cell.status, cell.tracebacks, cell.displays) == ("error", [], [])
    assert line.startswith("UsageError: ")
    assert cause in line
    assert not kernel.evaluate("torch._C._cuda_isHistoryEnabled()")
    assert kernel.evaluate("torch.cuda.get_per_process_memory_fraction()") == 1


def test_outputs_contain_no_secrets_or_local_paths(kernel, kernel_directory):
    token = "hf_" + "aB3" * 12
    cell = kernel.run(f"%%gpumem --save private.gpumem\nlogin = '{token}', '/home/carol/data', step()")
    lines = repr(gm.load(kernel_directory / "private.gpumem").analysis.trace.lines)
    assert "login = 'hf_***', '~/data', step()" in lines
    assert not [
        secret
        for secret in (token, "carol", "ipykernel_", str(kernel_directory))
        if secret in lines + json.dumps(cell.report)
    ]


def test_limit_and_recording_before_torch_import(gpu, tmp_path):
    with gpu.with_standin(memory="16G").start_kernel(tmp_path) as new_kernel:
        assert (
            "takes effect when PyTorch or TensorFlow first uses a GPU"
            in new_kernel.run("%gpumem_limit GTX 1660").printed
        )
        assert "did not import PyTorch" in new_kernel.run("%%gpumem\npass").report["text/plain"]
        assert (
            new_kernel.evaluate("[name for name in ('torch', 'matplotlib') if name in __import__('sys').modules]") == []
        )
        cell = new_kernel.run("%%gpumem\nimport torch\nnet = torch.nn.Linear(2048, 2048, bias=False).cuda()")
        assert "5.62 GiB (GTX 1660 6GB): 300.0 MiB of CUDA context + 5.33 GiB for PyTorch's allocator" in cell.printed
        (device,) = new_kernel.evaluate("gm.last().summary()")["devices"]
        assert (device["limit_bytes"], device["at_peak"]["by_layer"]) == (5754 * MIB, {"": 0, "net": 16 * MIB})
        assert not new_kernel.evaluate("'torch._dynamo' in __import__('sys').modules")
        assert "No limit" in new_kernel.run("%gpumem_limit off").printed
        assert new_kernel.evaluate("torch.cuda.mem_get_info()[1]") == 16 * GIB


def test_cap_follows_growing_cuda_context(gpu, tmp_path):
    with gpu.with_standin(memory="16G").start_kernel(tmp_path) as new_kernel:
        new_kernel.run("import ctypes, torch\ntorch.ones(1, device='cuda')\n%gpumem_limit 2GB")
        new_kernel.run("ctypes.CDLL(None).cudaMalloc(ctypes.byref(ctypes.c_void_p()), ctypes.c_size_t(200 << 20))")
        assert new_kernel.run("torch.empty(1600 << 20, dtype=torch.uint8, device='cuda');").status == "error"
        assert "500.0 MiB of CUDA context + 1.51 GiB" in new_kernel.run("%gpumem_limit").printed


def test_terminal_ipython_prints_text_report(gpu, tmp_path):
    cells = ["%load_ext gpumem_magic", "%%gpumem\nimport torch\nheld = torch.ones(1 << 22)"]
    code = "; ".join(f"get_ipython().run_cell({cell!r})" for cell in cells)
    environment = gpu.without_gpu().get_environment() | {"IPYTHONDIR": os.fspath(tmp_path)}
    result = subprocess.run(
        [sys.executable, "-m", "IPython", "-c", code], env=environment, capture_output=True, text=True, check=True
    )
    assert "Estimated peak: 16.0 MiB allocated" in result.stdout
    assert ":3  held = torch.ones(1 << 22)" in result.stdout
    assert result.stderr == ""


def test_terminal_input_ends_at_empty_line(kernel):
    cells = ("%%gpumem", "%%gpumem --full\nstep()", "%%gpumem\nstep()\n\n")
    statuses = kernel.evaluate(f"[get_ipython().check_complete(cell)[0] for cell in {cells!r}]")
    assert statuses == ["incomplete", "incomplete", "complete"]


@pytest.fixture(scope="module")
def fit_kernel(kernel):
    """`kernel`, with the recordings "few" and "many" at two batch sizes."""
    for name, batch_size in (("few", 64), ("many", 256)):
        body = f"model(torch.ones({batch_size}, 256, device='cuda')).sum().backward()"
        kernel.run(f"%%gpumem --name {name} --quiet\n{body}")
    return kernel


@pytest.mark.parametrize(
    ("line", "expected_start"),
    [
        ("gtx 1660", "Fits the GTX 1660 6GB (5.62 GiB)"),
        ("1,5 GB --of few --batch many", "The largest batch size that fits"),
        ("2GB —settings “expandable_segments: True”", "Fits"),
    ],
)
def test_fit_accepts_pasted_arguments(fit_kernel, line, expected_start):
    assert fit_kernel.run(f"%gpumem_fit {line}").printed.startswith(expected_start)


@pytest.mark.parametrize(
    ("line", "message"),
    [("6", "needs a unit"), ("--batch few", "pass a GPU or size first"), ("T4 --of missing", "few, many")],
)
def test_fit_reports_usage_errors(fit_kernel, line, message):
    cell = fit_kernel.run(f"%gpumem_fit {line}")
    assert (cell.status, cell.tracebacks) == ("error", [])
    assert message in cell.printed


def test_fit_without_size_opens_panel(fit_kernel):
    (panel,) = fit_kernel.run("%gpumem_fit").get_contents("display_data")
    assert WIDGET_MIME_TYPE in panel["data"]
    assert panel["data"]["text/plain"].startswith("The run needs a GPU of ")
    assert panel["data"]["text/plain"].endswith("needs a notebook with a running kernel.")


def test_cell_over_budget_fails_after_report(kernel):
    cell = kernel.run("%%gpumem --budget 1 MB\nstep()")
    assert (cell.status, cell.report["text/plain"][:5]) == ("error", "Peak:")
    assert [traceback.partition(":")[0] for traceback in cell.tracebacks] == ["BudgetError"]


def test_note_updates_file_of_cell_over_budget(kernel, kernel_directory):
    kernel.run("%%gpumem --budget 1 MB --save budget.gpumem\nstep()")
    kernel.run("%gpumem_note saved")
    assert [note["text"] for note in gm.load(kernel_directory / "budget.gpumem").summary()["notes"]] == ["saved"]


@pytest.mark.parametrize(("budget", "status"), [("1 MB", "error"), ("4 GB", "ok")])
def test_line_magic_checks_budget(kernel, budget, status):
    assert kernel.run(f"%gpumem --budget {budget} step()").status == status
