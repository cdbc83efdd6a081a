"""Projections and plans against plain reruns: `python -m benchmarks.planning [speed | SCRIPT ...]`.

Each script fails on GPUs of several sizes. The code of the first plan is applied to it, and it runs again.
"""

import contextlib
import io
import os
import statistics
import sys
import time

from gpumem_magic.sizes import MIB
from gpumem_magic.trace.changes import Changes
from tests.support.machine import Machine, detect_real_gpu
from tests.support.planning import apply_code, execute_script, measure_peak, record_script
from tests.support.training_scripts import LORA, SCRIPTS, create_language_script, format_model

SIZE_FRACTIONS = (0.85, 0.65, 0.5, 0.35)  # of the script's peak, besides the CUDA context
CONTEXT_BYTES = 600 * MIB
LLAMA_8B = format_model("Llama", dtype="bfloat16", vocab_size=128256, intermediate_size=14336, num_key_value_heads=8)


def measure_script(script: str) -> list[dict[str, float | None]]:
    rows = []
    with contextlib.redirect_stdout(io.StringIO()):
        peak_bytes = measure_peak(script)
        for fraction in SIZE_FRACTIONS:
            limit = f"{int(fraction * peak_bytes + CONTEXT_BYTES) // MIB}MiB"
            recording = record_script(script, limit)
            if not recording.trace.error:
                continue
            row = {"projection_error": recording.planner.project().projection.peak_allocated_bytes / peak_bytes - 1}
            if plans := recording.planner.plan().plans:
                plan = plans[0]
                rerun_bytes = measure_peak(apply_code(script, plan.code), limit, plan.changes.allocator_settings)
                row["plan_error"] = rerun_bytes and plan.peak_allocated_bytes / rerun_bytes - 1
            rows.append(row)
    return rows


def print_accuracy(machine: Machine, names: list[str]) -> None:
    all_rows = []
    for name in names:
        rows = machine.run(lambda name=name: measure_script(SCRIPTS[name]))
        all_rows += rows
        plans = [format_error(row["plan_error"]) if "plan_error" in row else "no plan" for row in rows]
        projections = [format_error(row["projection_error"]) for row in rows]
        print(f"{name:26} projected", *projections, "  planned", *plans, flush=True)
    planned = [row["plan_error"] for row in all_rows if "plan_error" in row]
    fit_count = sum(error is not None for error in planned)
    print(f"{len(all_rows)} pairs, {len(planned)} with a plan, {fit_count} fit on the rerun")
    for label, errors in (("projected", [row["projection_error"] for row in all_rows]), ("planned", planned)):
        sizes = [abs(error) for error in errors if error is not None]
        print(f"{label} peak: median error {statistics.median(sizes):.2%}, worst {max(sizes):.2%}")


def format_error(error: float | None) -> str:
    return "OOM" if error is None else f"{error:+.2%}"


def measure_speed() -> dict[str, float]:
    """CPU seconds for Llama 8B, with 4 sequences of 2,048 tokens on a 24 GiB GPU."""
    from torch._subclasses.fake_tensor import FakeTensorMode
    from torch.distributed._tools.mem_tracker import MemTracker

    def measure(function: object) -> float:
        start = time.process_time()
        function()
        return time.process_time() - start

    planner = record_script(create_language_script(LLAMA_8B + LORA, 4, 2048), "24GiB").planner
    seconds = {"LoRA projection": measure(planner.project), "LoRA plan": measure(planner.plan)}
    one_step = (
        "optimizer = torch.optim.AdamW(model.parameters(), foreach=True)\n"
        "tokens = torch.ones(1, 2048, dtype=torch.long, device='cuda')\n"
    )
    step = "model(tokens, labels=tokens).loss.backward()\noptimizer.step()\n"
    planner = record_script(LLAMA_8B + one_step + step, "24GiB").planner
    planner.project()
    seconds["one step, simulated"] = measure(lambda: planner.simulate(Changes(sequence_length=2040)))
    with FakeTensorMode(allow_non_fake_inputs=True):
        variables, tracker = execute_script(LLAMA_8B + one_step), MemTracker()
        tracker.track_external(variables["model"], variables["optimizer"])
        with tracker:
            seconds["one step, MemTracker"] = measure(lambda: execute_script(step, variables))
    return seconds


if __name__ == "__main__":
    os.environ.setdefault("OMP_NUM_THREADS", "1")
    gpu = Machine(has_real_gpu=detect_real_gpu())
    with contextlib.closing(gpu if gpu.has_real_gpu else gpu.with_standin(memory="80G")) as machine:
        if sys.argv[1:] == ["speed"]:
            for label, cpu_seconds in machine.run(measure_speed).items():
                print(f"{label:24}{cpu_seconds:6.2f} s")
        else:
            print_accuracy(machine, sys.argv[1:] or list(SCRIPTS))
