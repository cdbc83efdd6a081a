"""Times the methods, magics and commands: python -m tests.standin python -m benchmarks.diagnosis"""

import io
import json
import sys
import tempfile
from collections.abc import Callable
from contextlib import redirect_stdout
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import torch
from nbformat import v4
from torch import nn

import gpumem_magic as gm
from benchmarks.speed import Training, measure_seconds
from gpumem_magic.capture import device_usage
from gpumem_magic.cli import commands
from gpumem_magic.trace.model import Rank
from tests.support import workloads

OOM_MESSAGE = json.loads((Path(__file__).parents[1] / "tests/data/resnet18-oom.json").read_text())["message"]


def print_timing(label: str, input_size: str, operation: Callable[[], Any]) -> None:
    print(f"| {label} | {input_size} | {min(measure_seconds(operation) for _ in range(2)):.3f} s |", flush=True)


def benchmark_recordings() -> None:
    training = Training(workloads.build_transformer)
    for step_count in (3, 32, 320):
        with gm.record(full=True) as recording:
            training.run(step_count)
        trace, size = recording.trace, f"{step_count * training.count_events_per_step():,} events"
        print_timing("`summary()`, with findings", size, lambda trace=trace: gm.Recording(trace).summary())
        print_timing(
            "`%gpumem_diff`", size, lambda recording=recording: gm.diff(recording, recording)._repr_mimebundle_()
        )
        print_timing("`%gpumem_fit`", size, lambda recording=recording: recording.fit("T4"))
        panel = recording.what_if()
        panel.size_gib.value *= 1.1
        print_timing(
            "The panel, another size",
            size,
            lambda panel=panel: panel.size_gib.set_trait("value", panel.size_gib.value * 1.01),
        )
        panel.settings["expandable_segments"].value = True
        divisions = panel.settings["roundup_power2_divisions"]
        print_timing(
            "The panel, another setting", size, lambda control=divisions: control.set_trait("index", control.index + 1)
        )


def benchmark_many_modules() -> None:
    model = nn.Sequential(*(nn.Sequential(*(nn.Linear(256, 256) for _ in range(99))) for _ in range(100))).cuda()
    optimizer, traces = torch.optim.AdamW(model.parameters()), []
    for batch_size in (64, 128):
        with gm.record() as recording:
            for _ in range(3):
                model(torch.ones(batch_size, 256, device="cuda")).sum().backward()
                optimizer.step()
                optimizer.zero_grad()
        traces.append(recording.trace)
    for label, operation in {
        "The report": lambda recording: recording._repr_mimebundle_(),
        "`%gpumem_fit`": lambda recording: recording.fit("T4"),
        "`%gpumem_fit --batch`": lambda recording: recording.fit("T4", other_batch=gm.Recording(traces[1])),
        "Opening the what-if panel": lambda recording: recording.what_if(),
        '`plot("fragmentation")`': lambda recording: recording.plot("fragmentation")._repr_png_(),
    }.items():
        print_timing(label, "3 steps of 10,000 modules", lambda operation=operation: operation(gm.Recording(traces[0])))


def benchmark_files() -> None:
    training = Training(workloads.build_transformer)
    with gm.record() as recording:
        training.run(1_000)
    trace = recording.trace
    print_timing("The report", "1,000 transformer steps", lambda: gm.Recording(trace)._repr_mimebundle_())
    with tempfile.TemporaryDirectory() as directory:
        job_path, notebook_path = Path(directory, "job.gpumem"), Path(directory, "reports.ipynb")
        copies = [replace(trace, id=f"{index:012x}") for index in range(64)]
        for index, copy in enumerate(copies):
            gm.Recording(replace(copy, rank=Rank(index, 64, "job", 0, 1))).save(
                job_path.with_suffix(f".rank{index}.gpumem")
            )
        outputs = [v4.new_output("display_data", gm.Recording(copy)._repr_mimebundle_()) for copy in copies[:30]]
        notebook_path.write_text(
            v4.writes(v4.new_notebook(cells=[v4.new_code_cell(outputs=[output]) for output in outputs]))
        )
        for path, size in ((job_path, "64 ranks"), (notebook_path, "a notebook with 30 reports")):
            print_timing("`load`", size, partial(gm.load, path))
            print_timing("`show`", size, partial(run_command, "show", path))
            print_timing("`show --json`", size, partial(run_command, "show", "--json", path))
        print_timing(
            "`share`", size, partial(run_command, "share", notebook_path, "-o", notebook_path.with_stem("public"))
        )


def run_command(*arguments: object) -> None:
    with redirect_stdout(io.StringIO()):
        assert commands.main(list(map(str, arguments))) == 0


def benchmark_referrers() -> None:
    cases = {
        "10 modules": lambda: nn.Sequential(*(nn.Linear(8, 8) for _ in range(10))).cuda(),
        "10,000 modules": lambda: nn.Sequential(*(nn.Linear(8, 8) for _ in range(10_000))).cuda(),
        "a million numbers and a tensor": lambda: [*range(1_000_000), torch.zeros(8, device="cuda")],
        "a million CPU tensors": lambda: list(torch.zeros(1_000_000).unbind()),
    }
    for size, create_value in cases.items():
        namespace = {"value": create_value()}
        print_timing("`%gpumem_who`", size, lambda namespace=namespace: device_usage.measure_device_usage(namespace))
        print_timing(
            "`%gpumem_free`", size, lambda namespace=namespace: device_usage.release_ipython_references(namespace)
        )


def benchmark_logs() -> None:
    line = "2026-03-01 10:11:12,123 - INFO - step 1234: loss 0.25, 812 tokens/s\n"
    for megabytes in (0, 1, 10):
        log = line * (megabytes * 1_000_000 // len(line)) + OOM_MESSAGE
        print_timing(
            "`explain`", f"a log of {megabytes} MB" if megabytes else "one message", lambda log=log: gm.explain(log)
        )


if __name__ == "__main__":
    print("| Operation | Input | Time |\n|---|---|---|")
    sections = {
        "recordings": benchmark_recordings,
        "many_modules": benchmark_many_modules,
        "files": benchmark_files,
        "referrers": benchmark_referrers,
        "logs": benchmark_logs,
    }
    for name in sys.argv[1:] or sections:
        sections[name]()
