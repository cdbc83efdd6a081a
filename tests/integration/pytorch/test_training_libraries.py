"""Training code of real libraries, with and without a recording: the report is correct, and nothing else changes."""

import gc
import importlib
import multiprocessing
import os
import warnings
from concurrent.futures import ProcessPoolExecutor
from contextlib import nullcontext

import pytest
import torch

import gpumem_magic as gm
from tests.support import training_programs
from tests.support.findings import get_alarm_causes
from tests.support.helpers import get_allocator_events, get_device_summary, get_profile

# By the name of the program, a layer that must have activations.
EXPECTED_LAYERS = {
    "train_gpt2": "model.transformer.h.1.mlp.act",
    "train_lora": "model.base_model.model.transformer.h.0.attn.c_attn.lora_B.default",
    "generate_tokens": "model.transformer.h.0.attn",
    "train_lightning": "model.encoder.3",
    "train_torchvision": "model.features.3.block.0.1",
    "train_with_amp": "model.3",
    "train_checkpointed": "model.3",
    "train_gan": "generator.0",
    "train_in_thread": "model.3",
    "train_beside_thread": "model.3",
    "compute_sample_gradients": "model.3",
    "train_scripted": "model",
    "train_compiled": "model.2",
}
EXHAUSTIVE_ON_CUDA = {"train_lora", "train_compiled"}
DEFAULT_ON_CPU = {"train_with_amp", "train_checkpointed", "train_in_thread"}
CUDA_CASES = [
    pytest.param((name, "cuda"), id=name, marks=[pytest.mark.exhaustive] if name in EXHAUSTIVE_ON_CUDA else [])
    for name in EXPECTED_LAYERS
]
CPU_CASES = [
    pytest.param((name, "cpu"), id=f"{name}-cpu", marks=[] if name in DEFAULT_ON_CPU else [pytest.mark.exhaustive])
    for name in EXPECTED_LAYERS
    if name != "train_compiled"  # its C++ code takes half a minute to build
]


def run_program(name, device, is_recorded):
    """Return the program's observable behaviour, and the report or else the peak from PyTorch's counter."""
    if device == "cpu":
        os.environ["CUDA_VISIBLE_DEVICES"] = ""
        torch.set_num_threads(1)
    else:
        torch.cuda.memory._record_memory_history(context=None)
    torch.manual_seed(0)
    gc.disable()  # its timing depends on every allocated object, and it frees tensors that libraries leave in cycles
    with warnings.catch_warnings(record=True) as caught, gm.record() if is_recorded else nullcontext() as recording:
        losses = getattr(training_programs, name)(device)
    counters = torch._dynamo.utils.counters
    behaviour = {
        "output": losses if device == "cpu" else get_allocator_events(),
        "warnings": [str(warning.message) for warning in caught],
        "compilation": (counters["stats"]["unique_graphs"], dict(counters["graph_break"]), counters["frames"]["total"]),
    }
    if not is_recorded:
        return behaviour, torch.cuda.max_memory_allocated() if device == "cuda" else None
    table = recording.to_dataframe()
    return behaviour, {
        "summary": get_device_summary(recording),
        "traced_peak_bytes": int(get_profile(recording).timeline.allocated_bytes.max()),
        "alarms": get_alarm_causes(recording.summary()["findings"]),
        "layers_with_activations": set(table.layer[table.category == "activations"]),
    }


def run_in_fork(*args):
    with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as pool:
        future = pool.submit(run_program, *args)
        return future.exception() or future.result()


def run_cases(cases):
    """The libraries take seconds to import, so each run is a fork of one process that has imported them."""
    import lightning  # noqa: F401
    import torchvision  # noqa: F401
    from transformers import GPT2LMHeadModel, Trainer  # noqa: F401

    if any(name == "train_lora" for name, _ in cases):
        importlib.import_module("peft")
    gc.freeze()  # otherwise a collection in a fork would copy every page
    if ("train_compiled", "cuda") in cases:
        run_in_fork("train_compiled", "cuda", False)  # so that both runs find Inductor's cache filled
    return {case: [run_in_fork(*case, is_recorded) for is_recorded in (False, True)] for case in cases}


@pytest.fixture(scope="module")
def results_by_case(gpu, request):
    """Run only the cases of the selected tests."""
    cases = {item.callspec.params["case"] for item in request.session.items if item.path == request.path}
    return gpu.with_variables(TORCHINDUCTOR_COMPILE_THREADS="1").run(lambda: run_cases(cases))


@pytest.fixture
def runs(results_by_case, case):
    """The results of `run_program` without and with a recording."""
    for result in results_by_case[case]:
        if isinstance(result, BaseException):
            raise result
    return results_by_case[case]


@pytest.mark.parametrize("case", CUDA_CASES)
def test_peak_is_exact(runs):
    (_, peak_bytes), (_, report) = runs
    assert report["traced_peak_bytes"] == peak_bytes


@pytest.mark.parametrize("case", CUDA_CASES + CPU_CASES)
def test_steps_are_counted_without_alarms(runs):
    _, (_, report) = runs
    assert (report["summary"]["steps"], report["alarms"]) == (training_programs.STEP_COUNT, [])


@pytest.mark.parametrize("case", CUDA_CASES)
def test_peak_is_attributed_to_layers(runs, case):
    (_, peak_bytes), (_, report) = runs
    at_peak = report["summary"]["at_peak"]
    workspace_bytes = at_peak["by_category"]["workspace"]
    assert EXPECTED_LAYERS[case[0]] in report["layers_with_activations"]
    assert at_peak["by_layer"][""] - workspace_bytes < 0.05 * (peak_bytes - workspace_bytes)


@pytest.mark.parametrize("case", CUDA_CASES)
def test_allocations_warnings_and_graphs_are_unchanged(runs):
    (expected, _), (recorded, _) = runs
    assert expected["output"]
    assert recorded == expected


@pytest.mark.parametrize("case", CPU_CASES)
def test_cpu_losses_are_bit_identical(runs):
    (expected, _), (recorded, _) = runs
    assert len(set(expected["output"])) >= training_programs.STEP_COUNT
    assert recorded == expected
