"""Rerunning a cell after an out-of-memory error, in a real kernel on a 2 GiB GPU."""

import re

import pytest

from tests.support.findings import get_alarm_causes, parse_number_after
from tests.support.helpers import MIB

SETUP = """
import gc, torch, gpumem_magic as gm
from torch import nn
model = nn.Sequential(*[layer for _ in range(12) for layer in (nn.Linear(1024, 1024), nn.Tanh())]).cuda()
optimizer = torch.optim.SGD(model.parameters())
def create_batch(row_count): return torch.ones(row_count, 1024, device="cuda")
def train(row_count):
    model(create_batch(row_count)).sum().backward()
    optimizer.step()
    optimizer.zero_grad()
def drop_in_cycle(size_mib):
    cycle = [torch.empty(size_mib << 20, dtype=torch.uint8, device="cuda")]
    cycle.append(cycle)
"""
OOM_BATCH_SIZE, SAFE_BATCH_SIZE = 65_536, 16_384


@pytest.fixture(scope="module")
def shared_kernel(gpu, tmp_path_factory):
    with gpu.with_standin(memory="2G").start_kernel(tmp_path_factory.mktemp("oom_cleanup")) as started:
        started.run("import gc, torch, torch._dynamo\ngc.freeze()")  # later collections skip the imported objects
        yield started


@pytest.fixture
def kernel(shared_kernel):
    shared_kernel.run("%reset -f\n%gpumem_free")
    assert shared_kernel.run(SETUP + "gc.disable()").status == "ok"  # so that no test depends on the collector's timing
    return shared_kernel


def get_findings(kernel):
    return kernel.evaluate("gm.last().summary()['findings']")


@pytest.mark.parametrize(
    ("first_line", "cell_between"),
    [
        ("%%gpumem\n", "pass"),
        ("%gpumem ", "1 / 0"),
        ("", "pass"),
        ("", "1 / 0"),
        pytest.param("%%gpumem\n", "1 / 0", marks=pytest.mark.exhaustive),
        pytest.param("%gpumem ", "pass", marks=pytest.mark.exhaustive),
    ],
)
def test_rerun_with_fitting_batch_succeeds(kernel, first_line, cell_between):
    before_bytes = kernel.evaluate("torch.cuda.memory_allocated()")
    assert kernel.run(f"{first_line}train({OOM_BATCH_SIZE})").status == "error"
    kernel.run(cell_between)
    retained_bytes = kernel.evaluate("torch.cuda.memory_allocated()") - before_bytes
    rerun = kernel.run(f"%%gpumem\ntrain({SAFE_BATCH_SIZE})")
    assert rerun.status == "ok"
    assert parse_number_after("Released", rerun.report["text/plain"]) == pytest.approx(retained_bytes, rel=0.01)
    assert get_alarm_causes(get_findings(kernel)) == []
    assert "Released" not in kernel.run(f"%%gpumem\ntrain({SAFE_BATCH_SIZE})").report["text/plain"]


def test_release_precedes_the_cell_limit(kernel):
    kernel.run(f"train({OOM_BATCH_SIZE})")
    assert kernel.run("%%gpumem --limit 1GB\ntrain(1024)").status == "ok"


def test_debug_works_after_a_recorded_oom(kernel):
    kernel.run(f"%%gpumem\ntrain({OOM_BATCH_SIZE})")
    commands = iter(["p input.shape", "quit"])
    debug_cell = kernel.run("%debug", allow_stdin=True, stdin_hook=lambda _: kernel.client.input(next(commands)))
    assert f"[{OOM_BATCH_SIZE}, 1024]" in debug_cell.printed


def test_traceback_of_another_error_is_kept(kernel):
    kernel.run("def fail():\n    batch = create_batch(65_536)\n    1 / 0\nfail()")
    kernel.run("%%gpumem\ntrain(1024)")
    assert kernel.evaluate("type(__import__('sys').last_value).__name__") == "ZeroDivisionError"
    assert get_findings(kernel)[0]["holder"] == "the last traceback"


def test_deleting_the_named_variables_makes_the_rerun_fit(kernel):
    cell = "%%gpumem\noutput = model(create_batch(row_count))\nloss = output.sum()\nloss.backward()\nmodel.zero_grad()"
    assert kernel.run("row_count = 30_000").status == "ok"
    assert kernel.run(cell).status == "error"
    (warning,) = [finding for finding in get_findings(kernel) if finding["cause"] == "retained_graph"]
    kernel.run("row_count = 24_000")
    assert kernel.run(cell).status == "error"
    cause = get_findings(kernel)[0]
    assert (cause["cause"], cause["severity"], cause["fix"]) == ("retained_graph", "error", warning["fix"])
    assert kernel.run(re.search("`(.*)`", cause["fix"])[1]).status == "ok"
    assert kernel.run(cell).status == "ok"


def test_variable_that_the_cell_reads_first_is_not_deleted(kernel):
    kernel.run("state = create_batch(30_000)")
    assert kernel.run("%%gpumem\nstate = model(state)\nstate.sum().backward()").status == "error"
    assert "retained_graph" not in [finding["cause"] for finding in get_findings(kernel)]


def test_garbage_is_the_cause_and_collecting_it_is_the_fix(kernel):
    assert kernel.run(f"%%gpumem\ndrop_in_cycle(1000)\ntrain({SAFE_BATCH_SIZE})").status == "error"
    cause = get_findings(kernel)[0]
    assert (cause["cause"], cause["severity"], cause["saves_bytes"]) == ("garbage", "error", 1000 * MIB)
    assert kernel.run(f"%%gpumem\ndrop_in_cycle(1000)\ngc.collect()\ntrain({SAFE_BATCH_SIZE})").status == "ok"


def test_who_separates_garbage_from_live_memory(kernel):
    kernel.run("live = create_batch(16_384)\ncycle = [live, create_batch(8_192)]\ncycle.append(cycle)\ndel cycle")
    before_bytes = kernel.evaluate("torch.cuda.memory_allocated()")
    text = kernel.run("%gpumem_who").printed
    assert re.search(r"64.0 MiB  live\n", text)
    assert "32.0 MiB  garbage in reference cycles" in text
    assert kernel.evaluate("torch.cuda.memory_allocated()") == before_bytes
    assert kernel.evaluate("(gc.collect(), torch.cuda.memory_allocated())")[1] == before_bytes - 32 * MIB


@pytest.mark.parametrize(
    ("gpu_value", "expected"),
    [
        ("torch.tensor(0.5).cuda()", "Tensor"),
        ("model(create_batch(1024)).sum()", "Tensor"),
        ("create_batch(1024).int()", "NoneType"),
    ],
)
def test_free_keeps_the_rest_of_a_cached_result(kernel, gpu_value, expected):
    before_bytes = kernel.evaluate("(train(1), torch.cuda.memory_allocated())")[1]
    output_cell = kernel.run(f"dict(accuracy=[0.9, 0.95], details=('run 1', {gpu_value}))")
    result = f"Out[{output_cell.get_contents('execute_result')[0]['execution_count']}]"
    kernel.run("%gpumem_free")
    remaining = kernel.evaluate(f"({result}['accuracy'], type({result}['details'][1]).__name__, {result} is _)")
    assert remaining == ([0.9, 0.95], expected, True)
    assert kernel.evaluate("torch.cuda.memory_allocated()") - before_bytes <= 512
