"""In a real kernel, a recorded cell does what the same cell does without the magic."""

import re

import pytest

BODIES = {
    "last value": "step()\n40 + 2",
    "semicolon": "step()\n40 + 2;",
    "assignment": "answer = step()",
    "await": "import asyncio\nawait asyncio.sleep(0.01)\nstep()\n'woke'",
    "shell line": "!echo from the shell\nstep()",
    "line magic": "%env GPUMEM_TEST=1\nwhere = %pwd\nstep()\nlen(where) > 0",
    "nested cell": "get_ipython().run_cell('print(1)')\nget_ipython().run_cell('')\nstep()\nprint(2)",
    "cell magic": "%%capture caught\nprint('hidden')\nstep()",
    "multi-line string": "step()\nprint('''one\n    two {step} $step''')",
    "indented as pasted": "\n    step()\n    print('ran')",
    "prompts as pasted": ">>> step()\n>>> print('ran')",
    "windows line ends": "step()\r\nprint('ran')\r\n",
    "error": "step()\n\nmodel(torch.ones(3, device='cuda'))",
    "exit": "step()\nraise SystemExit(3)",
}


def get_observable_result(cell):
    frames = [re.findall(r"(?m)^Cell In\S+ line (\d+)|^File (\S+):", traceback) for traceback in cell.tracebacks]
    return cell.status, cell.value, re.sub(r".*UserWarning: To exit.*\n.*\n", "", cell.printed), frames


@pytest.mark.parametrize("body", BODIES.values(), ids=BODIES)
def test_recorded_cell_matches_plain_cell(kernel, body):
    # Line 1 is the magic, so the plain cell needs an extra line for the traceback line numbers to match.
    plain = kernel.run(f"#\n{body}" if body == BODIES["error"] else body)
    recorded = kernel.run(f"%%gpumem\n{body}")
    assert get_observable_result(recorded) == get_observable_result(plain)
    assert recorded.report["text/plain"].startswith("Peak: ")
    assert kernel.evaluate("gm.last().summary()['devices'][0]['steps']") == 1 + body.count("model(")


def test_last_value_is_stored_in_history(kernel):
    kernel.run("%%gpumem\n'remember me'")
    assert kernel.evaluate("(_, Out[max(Out)])") == ("remember me", "remember me")


def test_traceback_shows_original_source(kernel):
    (traceback,) = kernel.run("%%gpumem --name failing\n1 / 0").tracebacks
    assert "%%gpumem --name failing" in traceback
    assert "----> 2 1 / 0" in traceback
    assert "run_line_magic" not in traceback


def test_syntax_error_starts_no_recording(kernel):
    cell = kernel.run("%%gpumem\nstep()\nif if")
    assert (cell.status, cell.displays) == ("error", [])
    assert "line 3" in cell.tracebacks[0]
    assert not kernel.evaluate("torch._C._cuda_isHistoryEnabled()")


@pytest.mark.parametrize("loop", ["while True: step()", "import asyncio\nwhile True: await asyncio.sleep(0.05)"])
def test_interrupt_shows_report_and_cleans_up(kernel, loop):
    cell = kernel.run(f"%%gpumem\nstep()\nprint('running', flush=True)\n{loop}", interrupt_on="running")
    assert cell.status == "error"
    assert "The run was interrupted." in cell.report["text/plain"]
    threads = "[thread.name for thread in __import__('threading').enumerate() if 'gpumem' in thread.name]"
    state = f"(torch._C._cuda_isHistoryEnabled(), __import__('sys').monitoring.get_tool(4), {threads})"
    assert kernel.evaluate(state) == (False, None, [])


def test_run_magic_records_names_and_lines(kernel, kernel_directory):
    (kernel_directory / "train.py").write_text(
        "import torch\n"
        "def main():\n"
        "    net = torch.nn.Sequential(torch.nn.Linear(4096, 4096)).cuda()\n"
        "    net(torch.ones(4096, device='cuda')).sum().backward()\n"
        "if __name__ == '__main__':\n"
        "    main()\n"
    )
    text = kernel.run("%%gpumem\n%run train.py").report["text/plain"]
    assert re.search(r"128\.\d MiB  net\.0\n", text)
    assert "train.py:3  net = torch.nn.Sequential(torch.nn.Linear(4096, 4096)).cuda()" in text


@pytest.mark.parametrize(
    "code",
    [
        "%gpumem --limit 3 GiB --name line {'a': step(), 'b': '{x} $y'}['b']",
        "get_ipython().run_cell_magic('gpumem', '--limit 3GB', 'step()\\n\"{x} $y\"')",
    ],
)
def test_line_magic_returns_value_and_report(kernel, code):
    cell = kernel.run(code)
    assert cell.value == "'{x} $y'"
    assert "of the 3.00 GiB limit" in cell.report["text/plain"]


def test_line_magic_reports_error_once(kernel):
    failed = kernel.run("%gpumem step(); 1 / 0")
    assert (failed.status, len(failed.tracebacks)) == ("error", 1)
    assert "The run ended with ZeroDivisionError" in failed.report["text/plain"]


def test_silent_request_ends_recording(kernel):
    kernel.run("%%gpumem --name silent\nstep()", silent=True)
    assert kernel.evaluate("(gm.last().summary()['name'], torch._C._cuda_isHistoryEnabled())") == ("silent", False)


def test_interrupt_during_finish_keeps_report(kernel):
    cell = kernel.run(
        "%%gpumem\n"
        "import signal\n"
        "step()\n"
        "def interrupted(*args):\n"
        "    gm.Recording.finish = finish\n"
        "    signal.raise_signal(signal.SIGINT)\n"
        "    finish(*args)\n"
        "finish, gm.Recording.finish = gm.Recording.finish, interrupted"
    )
    assert (cell.status, cell.printed) == ("error", "")
    assert cell.report["text/plain"].startswith("Peak: ")
