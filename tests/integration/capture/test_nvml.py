"""Memory outside the allocator, with NVML in each of its modes."""

import ctypes

import pynvml
import pytest
import torch

import gpumem_magic as gm
from gpumem_magic.capture.device_usage import measure_device_usage
from gpumem_magic.capture.nvml import list_gpus
from gpumem_magic.report.usage import format_device_usage
from tests.support.helpers import GIB, MIB, allocate_mib, get_device_summary

SECOND_UUID = "00000000-0000-0000-0000-000000000002"


def measure_peak_breakdown():
    """Return the total, CUDA context and other processes' bytes at the peak."""
    with gm.record() as recording:
        tensor = allocate_mib(100)
    summary = get_device_summary(recording)
    assert summary["at_peak"]["free_bytes"] == torch.cuda.mem_get_info(tensor.device)[0]
    return summary["total_bytes"], summary["at_peak"]["context_bytes"], summary["at_peak"]["other_processes_bytes"]


def get_usages(**variables):
    return measure_device_usage(variables)[0]


def test_breakdown_adds_up_to_the_gpu_total(gpu):
    @gpu.run
    def result():
        with gm.record() as recording:
            allocate_mib(100)
        return get_device_summary(recording), torch.cuda.mem_get_info()[1]

    summary, total_bytes = result
    keys = ("allocated_bytes", "cached_bytes", "context_bytes", "other_processes_bytes", "free_bytes")
    assert sum(summary["at_peak"][key] for key in keys) == summary["total_bytes"] == total_bytes


@pytest.mark.parametrize(
    ("nvml", "visible_devices"), [("normal", "1,0"), ("normal", f"GPU-{SECOND_UUID}"), ("mig", f"MIG-{SECOND_UUID}")]
)
def test_gpus_are_matched_by_uuid(gpu, nvml, visible_devices):
    machine = gpu.with_standin(gpus=2, memory="8G,24G", context="100M,500M", other="3G,1G", graphics="0,256M")
    machine = machine.with_standin(nvml=nvml).with_variables(CUDA_VISIBLE_DEVICES=visible_devices)
    assert machine.run(measure_peak_breakdown) == (24 * GIB, 500 * MIB, 1280 * MIB)


@pytest.mark.parametrize("nvml", ["broken", "wddm", "wsl", "container", "isolated"])
def test_unavailable_sizes_are_none(gpu, nvml):
    assert gpu.with_standin(nvml=nvml, other="1G").run(measure_peak_breakdown) == (16 * GIB, None, None)


def test_only_process_in_a_container_is_this_one(gpu):
    assert gpu.with_standin(nvml="container").run(measure_peak_breakdown) == (16 * GIB, 300 * MIB, 0)


def test_unified_memory_is_measured_through_cuda(gpu):
    assert gpu.with_standin(nvml="unified", other="1G").run(measure_peak_breakdown) == (16 * GIB, 300 * MIB, GIB)


def test_small_unattributed_usage_is_cuda_context(gpu):
    assert gpu.with_standin(graphics="9M").run(measure_peak_breakdown) == (16 * GIB, 309 * MIB, 0)


@pytest.mark.parametrize("nvml", ["normal", "mig"])
def test_unused_gpu_excludes_driver_reserved_memory(gpu, nvml):
    (usage,) = gpu.with_standin(nvml=nvml, memory="8G", other="1G").run(get_usages)
    assert (usage.total_bytes, usage.non_allocator_bytes) == (8 * GIB, GIB)


def test_gpu_is_listed_when_memory_info_v2_fails(gpu):
    (status,) = gpu.with_standin(nvml="wsl", memory="8G", other="1G", driver_reserved="512M").run(list_gpus)
    assert (status.total_bytes, status.free_bytes) == (8 * GIB + 512 * MIB, 7 * GIB)


def test_who_names_driver_reserved_memory_when_v2_fails(gpu):
    usages = gpu.with_standin(nvml="wsl", driver_reserved="512M").run(get_usages)
    assert "512.0 MiB  driver-reserved memory and other processes" in format_device_usage(usages, is_complete=True)


def test_listed_total_equals_cuda_total(gpu):
    @gpu.run
    def totals():
        uuid = str(torch.cuda.get_device_properties(0).uuid)
        (status,) = [status for status in list_gpus() if status.uuid == uuid]
        pynvml.nvmlInit()
        nvml_bytes = pynvml.nvmlDeviceGetMemoryInfo(pynvml.nvmlDeviceGetHandleByIndex(status.nvml_index)).total
        return status.total_bytes, torch.cuda.mem_get_info()[1], nvml_bytes

    listed_bytes, cuda_bytes, nvml_bytes = totals
    assert listed_bytes == cuda_bytes < nvml_bytes


def test_who_excludes_driver_reserved_memory(gpu):
    machine = gpu.with_standin(memory="4G", driver_reserved="517M")
    before, after = machine.run(lambda: (get_usages(), get_usages(tensor=allocate_mib(100))))
    for usages, expected_usage in ((before, "0 B"), (after, "400.0 MiB")):
        text = format_device_usage(usages, is_complete=True)
        assert f"4.00 GiB: {expected_usage} in use" in text
        assert "0 B  other processes" in text


def test_oom_finding_excludes_driver_reserved_memory(gpu):
    @gpu.with_standin(memory="2G", driver_reserved="1G").run
    def summary():
        with pytest.raises(torch.OutOfMemoryError), gm.record() as recording:
            [allocate_mib(100) for _ in range(20)]
        return recording.summary()

    (failure,) = summary["devices"][0]["failures"]
    assert (failure["context_bytes"], failure["other_processes_bytes"]) == (300 * MIB, 0)
    assert summary["findings"][0]["cause"] == "working_set_too_big"
    assert "other_process" not in [finding["cause"] for finding in summary["findings"]]


def test_pending_limit_is_relative_to_cuda_total(gpu):
    @gpu.with_standin(memory="8G", driver_reserved="512M").run
    def result():
        with pytest.raises(gm.LimitError, match=r"8\.00 GiB"):
            gm.limit("8.25GB")
        return repr(gm.limit("50%")), torch.cuda.mem_get_info()[1]

    status, total_bytes = result
    assert total_bytes == 4 * GIB
    assert "(4.00 GiB of 8.00 GiB)" in status


def test_unknown_library_memory_belongs_to_this_process(gpu):
    @gpu.with_standin(other="1G").run
    def usage():
        ctypes.CDLL(None).cudaMalloc(ctypes.byref(ctypes.c_void_p()), ctypes.c_size_t(200 * MIB))
        return get_usages()[0]

    assert (usage.cuda_context_bytes, usage.non_allocator_bytes) == (500 * MIB, GIB + 500 * MIB)


def test_spill_into_host_memory_is_reported(gpu):
    @gpu.with_standin(nvml="wddm", memory="2G", spill="4G").run
    def summary():
        with gm.record() as recording:
            allocate_mib(3072)
        return recording.summary()

    (warning,) = summary["caveats"]
    assert "spilled into host memory" in warning
    assert summary["devices"][0]["at_peak"]["free_bytes"] == 0
