"""Checks verdicts and batch sizes with reruns on small stand-in GPUs: python -m benchmarks.fit [torch|keras|batch]"""

import os
import sys
from collections.abc import Iterator
from contextlib import closing
from functools import partial

from tests.support import keras_workloads, models, reruns, workloads
from tests.support.machine import Machine
from tests.support.reruns import RerunCase, create_keras_case, create_torch_case

OFFSETS = [sign * fraction for fraction in (0.002, 0.006, 0.012, 0.02, 0.04) for sign in (-1, 1)]
SETTINGS = ("expandable_segments:True", "max_split_size_mb:32", "roundup_power2_divisions:4")


def generate_torch_cases() -> Iterator[RerunCase]:
    for index, (name, build) in enumerate(list(models.MODELS.items())[:14]):
        yield create_torch_case(name, build, is_built_earlier=index % 2 == 1)
    for name, settings in zip(("gpt2", "resnet18", "lstm"), SETTINGS, strict=True):
        yield create_torch_case(f"{name}, {settings}", models.MODELS[name], settings=settings, is_built_earlier=True)
    yield create_torch_case("gpt2, autocast", workloads.build_gpt2, autocast=True)
    yield create_torch_case("ragged", reruns.create_ragged_workload, steps=12)
    yield create_torch_case(f"ragged, {SETTINGS[0]}", reruns.create_ragged_workload, steps=12, settings=SETTINGS[0])


def generate_keras_cases() -> Iterator[RerunCase]:
    for name, batch_size, mode, has_growth in (
        ("dense", 65_536, "eager", True),
        ("convolutional", 1024, "eager", False),
        ("attention", 512, "xla", False),
        ("dense", 65_536, "xla", True),
        ("convolutional", 1024, "function", False),
    ):
        build = partial(getattr(keras_workloads, f"build_{name}"), batch_size=batch_size)
        yield create_keras_case(
            f"{name}, {mode}{', growth' if has_growth else ''}", build, mode, allow_growth=has_growth
        )


def report_verdicts(gpu: Machine, cases: Iterator[RerunCase]) -> None:
    print(
        "| Case | Pairs | Reruns that fit | Too close to call | Offsets with a wrong verdict |\n|---|---|---|---|---|"
    )
    for case in cases:
        results = list(reruns.compare_verdicts(gpu, case, OFFSETS))
        wrong_offsets = [f"{offset:+.1%}" for offset, verdict, rerun_fits in results if verdict is (not rerun_fits)]
        undecided_count = sum(verdict is None for _, verdict, _ in results)
        counts = f"{len(results)} | {sum(rerun_fits for *_, rerun_fits in results)} | {undecided_count}"
        print(f"| {case.name} | {counts} | {', '.join(wrong_offsets)} |", flush=True)


def report_batch_sizes(gpu: Machine) -> None:
    print("| Model | Recorded at | GPU size | Predicted | Runs | By bisection |\n|---|---|---|---|---|---|")
    for name, build, sizes in (
        ("resnet18", workloads.build_resnet, (8, 16)),
        ("lstm", workloads.build_lstm, (16, 24)),
        ("transformer", workloads.build_transformer, (4, 8)),
        ("gpt2", workloads.build_gpt2, (1, 2)),
        ("mlp", workloads.build_mlp, (512, 2048)),
        ("ragged", reruns.create_ragged_workload, (8, 32)),
    ):
        for gpu_mib in (2048, 5754, 14_912):
            results = reruns.compare_batch_sizes(
                gpu, lambda size, build=build: create_torch_case("", partial(build, batch_size=size)), sizes, gpu_mib
            )
            print(
                f"| {name} | {sizes[0]}, {sizes[1]} | {gpu_mib:,} MiB | {' | '.join(map(str, results))} |", flush=True
            )


if __name__ == "__main__":
    for section in sys.argv[1:] or ("torch", "keras", "batch"):
        libraries = "torchvision transformers.models.gpt2.modeling_gpt2"
        os.environ["GPUMEM_PRELOAD"] = "tensorflow keras" if section == "keras" else libraries
        with closing(Machine(has_real_gpu=False)) as machine:
            if section == "batch":
                report_batch_sizes(machine)
            else:
                report_verdicts(machine, generate_keras_cases() if section == "keras" else generate_torch_cases())
