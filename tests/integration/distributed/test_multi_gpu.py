"""Several GPUs in one process."""

import torch
from torch import nn

import gpumem_magic as gm
from tests.support.distributed_jobs import get_findings_by_cause


def record_split_model(first_count, second_count):
    with gm.record() as recording:
        first = nn.Sequential(*(nn.Linear(2048, 2048, device="cuda:0") for _ in range(first_count)))
        second = nn.Sequential(*(nn.Linear(2048, 2048, device="cuda:1") for _ in range(second_count)))
        second(first(torch.empty(8, 2048, device="cuda:0")).to("cuda:1")).sum().backward()
    return recording.summary(), str(recording), [torch.cuda.max_memory_allocated(index) for index in range(2)]


def test_uneven_split_is_an_imbalance(gpu):
    machine = gpu.with_standin(gpus=2, memory="4G")
    summary, text, peaks = machine.run(lambda: record_split_model(2, 8))
    assert [device["peak_allocated_bytes"] for device in summary["devices"]] == peaks
    imbalance = get_findings_by_cause(summary)["imbalance"]
    assert (imbalance["device"], imbalance["saves_bytes"]) == ("cuda:1", (peaks[1] - peaks[0]) // 2)
    assert "Move layers" in imbalance["fix"]
    assert [line.split()[3] for line in text.splitlines() if "###" in line] == ["cuda:1", "cuda:0"]


def test_even_split_has_no_finding(gpu):
    summary, _, _ = gpu.with_standin(gpus=2, memory="4G").run(lambda: record_split_model(5, 5))
    assert not {"imbalance", "tightest_card"} & get_findings_by_cause(summary).keys()


def test_replicas_keep_original_layer_names(gpu):
    @gpu.with_standin(gpus=2).run
    def recording():
        # With a GPU listed twice, PyTorch copies the weights without NCCL, which the stand-in lacks.
        model = nn.DataParallel(nn.Sequential(nn.Linear(512, 4096), nn.Linear(4096, 8)).cuda(), device_ids=[0, 1, 1])
        with gm.record() as recording:
            model(torch.empty(4096, 512, device="cuda"))
        return [layer.name for layer in recording.trace.layers], recording.summary()

    names, summary = recording
    assert names == ["", "model", "model.0", "model.1"]
    assert summary["devices"][1]["at_peak"]["by_layer"]["model.0"] >= 1024 * 4096 * 4
