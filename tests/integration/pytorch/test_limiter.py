"""A limit makes PyTorch behave as it does on a smaller GPU."""

import ctypes
import random
import time

import pytest
import torch

import gpumem_magic as gm
from tests.support import workloads
from tests.support.helpers import GIB, MIB, allocate_mib, get_allocation_count, get_device_summary


def allocate_until_oom():
    """Return the index of the failed request, and the allocator's state at that point."""
    rng, tensors = random.Random(2), []
    while True:
        try:
            tensors.append(allocate_mib(rng.uniform(0.1, 40)))
        except RuntimeError:  # without NVML, PyTorch 2.11 fails while formatting its OutOfMemoryError
            return get_allocation_count(), torch.cuda.memory_allocated(), torch.cuda.memory_reserved()
        if rng.random() < 0.3:
            del tensors[rng.randrange(len(tensors))]


def train_until_oom():
    workload = workloads.build_transformer("cuda", batch_size=72)
    with pytest.raises(RuntimeError, match=r"out of memory|NVML"):
        workloads.train(workload, torch.optim.AdamW(workload.model.parameters()), 2)
    return get_allocation_count(), torch.cuda.max_memory_allocated()


def with_limit(size, job):
    """Return a job that sets the limit `size`, and then runs `job`."""

    def run_limited():
        gm.limit(size)
        return job()

    return run_limited


DRIVER_OPTIONS = [{"context": "555M"}, {"nvml": "broken"}, {"nvml": "wddm"}]


@pytest.mark.parametrize(
    ("job", "options"),
    [
        (train_until_oom, {}),
        *((allocate_until_oom, options) for options in [{}, *DRIVER_OPTIONS]),
        *(pytest.param(train_until_oom, options, marks=pytest.mark.exhaustive) for options in DRIVER_OPTIONS),
    ],
)
def test_oom_matches_a_small_gpu_unlike_a_memory_fraction(gpu, job, options):
    def run_with_fraction():
        torch.cuda.set_per_process_memory_fraction(2 / 16)
        return job()

    expected, large_gpu = gpu.with_standin(memory="2G", **options).run(job), gpu.with_standin(memory="16G", **options)
    assert large_gpu.run(with_limit("2GB", job)) == expected
    assert large_gpu.run(run_with_fraction) != expected


def test_memory_queries_match_a_small_gpu(gpu):
    def query_memory():
        tensor = allocate_mib(100)
        sizes = [
            torch.cuda.mem_get_info(),
            torch.accelerator.get_memory_info(),
            torch.cuda.get_device_properties().total_memory,
        ]
        torch.cuda.set_per_process_memory_fraction(0.5)
        del tensor
        return *sizes, torch.cuda.get_per_process_memory_fraction(), allocate_until_oom()

    expected = gpu.with_standin(memory="2G").run(query_memory)
    assert gpu.with_standin(memory="16G").run(with_limit("12,5 %", query_memory)) == expected


def test_limit_is_enforced_on_the_default_gpu(gpu):
    @gpu.run
    def total_bytes():
        allocate_mib(1)
        gm.limit("2GB")
        free_bytes, limited_bytes = torch.cuda.mem_get_info()
        allocate_mib(free_bytes // MIB - 64)
        with pytest.raises(torch.OutOfMemoryError):
            allocate_mib(free_bytes // MIB + 64)
        return limited_bytes

    assert total_bytes == 2 * GIB


def test_removing_the_limit_restores_the_original_state(gpu):
    def get_state():
        functions = [
            torch._C._cudart.cudaMemGetInfo,
            torch._C._cuda_setMemoryFraction,
            torch._C._cuda_getMemoryFraction,
        ]
        sizes = (torch.cuda.mem_get_info()[1], torch.cuda.get_device_properties().total_memory)
        return torch.cuda.get_per_process_memory_fraction(), sizes, list(map(id, functions))

    @gpu.run
    def states():
        torch.cuda.set_per_process_memory_fraction(0.77)
        before = get_state()
        gm.limit(0.5)
        gm.limit("1.5GB")
        during = get_state()
        gm.limit(None)
        allocate_mib(1600)
        return before, during, get_state()

    before, during, after = states
    assert after == before != during


def test_temporary_limit_restores_the_persistent_one(gpu):
    @gpu.with_standin(memory="16G").run
    def result():
        gm.limit("8GB")
        with pytest.raises(torch.OutOfMemoryError), gm.record(limit="1GB") as recording:
            allocate_mib(900)
        return get_device_summary(recording), torch.cuda.mem_get_info()[1], str(recording)

    summary, total_after_bytes, text = result
    assert (summary["limit_bytes"], summary["total_bytes"], total_after_bytes) == (GIB, 16 * GIB, 8 * GIB)
    assert "with 724.0 MiB free of the 1.00 GiB limit" in text


def test_each_device_has_its_own_limit(gpu):
    def get_totals_gib():
        return [torch.cuda.mem_get_info(index)[1] // GIB for index in (0, 1)]

    @gpu.with_standin(gpus=2, memory="16G,8G").run
    def totals_gib():
        gm.limit("2GB", device="cuda:1")
        allocate_mib(1, "cuda:1")
        assert not torch._C._cuda_hasPrimaryContext(0)
        totals = [get_totals_gib()]
        for size, device in ((0.5, None), (None, 0)):
            gm.limit(size, device)
            totals.append(get_totals_gib())
        with pytest.raises(gm.LimitError, match="there is no cuda:2; PyTorch sees 2 GPUs"):
            gm.limit(0.5, device=2)
        return totals

    assert totals_gib == [[16, 2], [8, 4], [16, 4]]


def test_limit_on_two_gpus_initializes_only_the_used_one(gpu):
    def allocate_on_second_gpu():
        torch.cuda.set_device(1)
        with gm.record():  # like a new cell, this measures the CUDA contexts again
            return allocate_until_oom(), torch._C._cuda_hasPrimaryContext(0)

    machine = gpu.with_standin(gpus=2, context="555M")
    expected = machine.with_standin(memory="2G").run(allocate_on_second_gpu)
    assert machine.with_standin(memory="16G").run(with_limit("2GB", allocate_on_second_gpu)) == expected


def test_oversized_limit_is_rejected_before_cuda_starts(gpu):
    @gpu.with_standin(memory="16G").run
    def is_initialized():
        with pytest.raises(gm.LimitError, match=r"20\.00 GiB is more than .* 16\.00 GiB"):
            gm.limit("20GB")
        return torch.cuda.is_initialized()

    assert not is_initialized


def test_rejected_limit_keeps_the_previous_one(gpu):
    @gpu.with_standin(memory="16G").run
    def result():
        tensor = allocate_mib(900)
        status = str(gm.limit("4GB"))
        with pytest.raises(gm.LimitError, match=r"1\.00 GiB is less .* 900\.0 MiB allocated .* 300\.0 MiB of CUDA"):
            gm.limit("1GB")
        with pytest.raises(gm.LimitError, match=r"20\.00 GiB is more than cuda:0 has, 16\.00 GiB"):
            gm.limit("20GB")
        return status, torch.cuda.mem_get_info(tensor.device)[1]

    status, total_bytes = result
    assert "4.00 GiB: 300.0 MiB of CUDA context + 3.71 GiB for PyTorch's allocator" in status
    assert total_bytes == 4 * GIB


def test_cached_segments_cannot_bypass_a_limit(gpu):
    @gpu.run
    def reserved_bytes():
        allocate_mib(3000)
        gm.limit("2GB")
        with pytest.raises(torch.OutOfMemoryError):
            allocate_mib(3000)
        return torch.cuda.memory_reserved()

    assert reserved_bytes == 0


def test_invalid_pending_limit_does_not_break_cuda(gpu):
    @gpu.with_standin(memory="16G").run
    def total_bytes():
        gm.limit("100MB")
        with pytest.warns(UserWarning, match=r"no limit was set: 100\.0 MiB is less than .* 300\.0 MiB of CUDA"):
            allocate_mib(500)
        return torch.cuda.mem_get_info()[1]

    assert total_bytes == 16 * GIB


def test_cache_of_a_larger_temporary_limit_is_released(gpu):
    @gpu.with_standin(memory="16G").run
    def reserved_bytes():
        allocate_mib(1)
        gm.limit("2GB")
        with gm.record(limit="8GB"):
            allocate_mib(6000)
        with pytest.raises(torch.OutOfMemoryError):
            allocate_mib(5000)
        return torch.cuda.memory_reserved()

    assert reserved_bytes == 0


def test_cap_shrinks_when_the_cuda_context_grows(gpu):
    @gpu.with_standin(memory="16G").run
    def summary():
        model = torch.nn.Identity()
        with gm.record(limit="2GB") as recording:
            allocate_mib(1600)
            ctypes.CDLL(None).cudaMalloc(ctypes.byref(ctypes.c_void_p()), ctypes.c_size_t(200 * MIB))
            time.sleep(0.1)  # loading kernels also takes time
            model(torch.ones(1, device="cuda"))
            with pytest.raises(torch.OutOfMemoryError):
                allocate_mib(1600)
        return get_device_summary(recording)

    assert summary["failures"][0]["context_bytes"] == 500 * MIB
