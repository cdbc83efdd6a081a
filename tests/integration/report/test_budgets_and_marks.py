"""`record(budget=...)` and `mark`."""

import pytest
import torch

import gpumem_magic as gm
from tests.support import workloads
from tests.support.helpers import MIB, allocate_mib, get_device_summary, get_profile


def test_block_within_budget_passes(gpu):
    @gpu.with_standin().run
    def peaks():
        with gm.record(budget="100MB") as by_size:
            allocate_mib(100)
        with gm.record(budget="GTX 1650") as by_gpu:
            allocate_mib(3400)
        return [get_device_summary(recording)["peak_allocated_bytes"] for recording in (by_size, by_gpu)]

    assert peaks == [100 * MIB, 3400 * MIB]


@pytest.mark.parametrize(
    ("budget", "size_mib", "message"),
    [("GTX 1650", 3700, "Does not fit the GTX 1650"), (0.005, 100, r"over the budget of 81\.9 MiB")],
)
def test_block_over_budget_raises_and_is_readable(gpu, budget, size_mib, message):
    @gpu.with_standin().run
    def peak_bytes():
        with pytest.raises(gm.BudgetError, match=message), gm.record(budget=budget) as recording:
            allocate_mib(size_mib)
        return get_device_summary(recording)["peak_allocated_bytes"]

    assert peak_bytes >= size_mib * MIB


def test_block_exception_takes_precedence_over_budget(gpu):
    @gpu.with_standin().run
    def error_name():
        with pytest.raises(ZeroDivisionError), gm.record(budget="1MB") as recording:
            allocate_mib(100).numel() / 0
        return recording.summary()["error"]

    assert error_name == "ZeroDivisionError"


@pytest.mark.parametrize("device", ["cuda", "cpu"])
def test_marks_have_exact_events_and_keep_steps(gpu, device):
    @(gpu if device == "cuda" else gpu.without_gpu()).run
    def result():
        gm.mark("outside a recording")
        workload = workloads.build_mlp(device, batch_size=8)
        workload.model[2].register_forward_hook(lambda *_: gm.mark("inside"))
        with gm.record() as recording:
            workloads.train(workload, torch.optim.SGD(workload.model.parameters()), 2)
            tensor = allocate_mib(50, device)
            gm.mark("allocated")
            del tensor
            gm.mark("freed")
        summary, timeline = get_device_summary(recording), get_profile(recording).timeline
        return summary["steps"], [(mark["label"], timeline.allocated_bytes[mark["event"]]) for mark in summary["marks"]]

    step_count, marks = result
    assert (step_count, [label for label, _ in marks]) == (2, ["inside", "inside", "allocated", "freed"])
    assert marks[2][1] - marks[3][1] == 50 * MIB
