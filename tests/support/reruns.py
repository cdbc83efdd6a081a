"""Compare verdicts and batch sizes with reruns on stand-in GPUs. `benchmarks.fit` runs more cases."""

import random
import re
import tempfile
from bisect import bisect_left
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import torch

import gpumem_magic as gm
from tests.support import keras_workloads, workloads
from tests.support.helpers import MIB


@dataclass(frozen=True)
class RerunCase:
    """`prepare` runs the code of earlier cells, and returns the cell to record."""

    name: str
    prepare: Callable[[], Callable[[], None]]


def set_allocator_settings(settings):
    torch._C._accelerator_setAllocatorSettings(settings)


def create_torch_case(name, build_workload, *, steps=4, settings="", is_built_earlier=False, autocast=False):
    def prepare():
        set_allocator_settings(settings)
        prebuilt = build_workload("cuda") if is_built_earlier else None

        def run_cell():
            workload = prebuilt or build_workload("cuda")
            workloads.train(workload, torch.optim.AdamW(workload.model.parameters()), steps, autocast=autocast)

        return run_cell

    return RerunCase(name, prepare)


def create_ragged_workload(device, batch_size=32):
    """Batches vary in sequence length, load on a side stream, and sometimes call `empty_cache`."""
    workload, rng, side_stream = workloads.build_transformer(device), random.Random(0), torch.cuda.Stream()

    def load_batch():
        if rng.random() < 0.3:
            torch.cuda.empty_cache()
        with torch.cuda.stream(side_stream):
            tokens, labels = workloads.make_token_loader((batch_size, rng.randrange(40, 200)), device)()
        tokens.record_stream(torch.cuda.current_stream())
        return tokens, labels

    return workloads.Workload(workload.model, load_batch, workload.loss)


def create_keras_case(name, build_model, mode, *, allow_growth=False, steps=3):
    def prepare():
        tf = keras_workloads.import_tensorflow(disable_oom_retry=True)
        tf.config.experimental.set_memory_growth(tf.config.list_physical_devices("GPU")[0], allow_growth)
        return lambda: keras_workloads.make_trainer(tf.keras, *build_model(tf.keras), mode)[0](steps)

    return RerunCase(name, prepare)


def record_case(gpu, case, *, limit=None, allow_oom=False, **standin_options):
    """Record `case` on a stand-in GPU, of 32 GiB by default."""
    with tempfile.TemporaryDirectory() as directory:
        path = Path(directory, "run.gpumem")

        def record_and_save():
            run_cell = case.prepare()
            with suppress(torch.OutOfMemoryError if allow_oom else ()), gm.record(limit) as recording:
                run_cell()
            recording.save(path)

        gpu.with_standin(**{"memory": "32G"} | standin_options).run(record_and_save)
        return gm.load(path)


def check_rerun_fits(gpu, case, gpu_bytes):
    """Run `case` without recording on a stand-in GPU of `gpu_bytes`, and return whether it finishes."""

    def run_case():
        try:
            case.prepare()()
        except Exception as error:
            if not re.search("OOM|[Oo]ut of memory|RESOURCE_EXHAUSTED|ResourceExhausted", repr(error) + str(error)):
                raise
            return False
        return True

    return gpu.with_standin(memory=gpu_bytes).run(run_case)


def compare_verdicts(gpu, case, offsets):
    """Yield (offset, predicted, actual) for GPUs whose size differs from the reported minimum by each fraction."""
    recording = record_case(gpu, case)
    min_gpu_bytes = recording.summary()["devices"][0]["smallest_card_bytes"]
    for offset in offsets:
        gpu_mib = round(min_gpu_bytes * (1 + offset) / MIB / 2) * 2
        yield offset, recording.fit(f"{gpu_mib}MiB")["fits"], check_rerun_fits(gpu, case, gpu_mib * MIB)


def compare_batch_sizes(gpu, create_case, recorded_sizes, gpu_mib):
    """Return the predicted maximum batch size, whether it fits, and the maximum that bisection with reruns finds."""
    first, second = (record_case(gpu, create_case(size)) for size in recorded_sizes)
    predicted = first.fit(f"{gpu_mib}MiB", other_batch=second)["largest_batch_size"]

    def is_too_large(size):
        return not check_rerun_fits(gpu, create_case(size), gpu_mib * MIB)

    upper_bound = next(1 << power for power in range(max(recorded_sizes).bit_length(), 30) if is_too_large(1 << power))
    actual = bisect_left(range(upper_bound), True, upper_bound // 2, key=is_too_large) - 1
    return predicted, not is_too_large(predicted), actual
