"""A recording while the user's code uses the memory history and its metadata, or disables the allocator."""

from contextlib import nullcontext
from functools import partial

import pytest
import torch
from torch import nn
from torch.cuda import memory

import gpumem_magic as gm
from tests.support.helpers import MIB, allocate_mib, get_device_summary, get_profile


def create_model():
    return nn.Sequential(nn.Linear(1024, 2048), nn.ReLU(), nn.Linear(2048, 1024)).cuda()


def train_steps(model):
    for _ in range(3):
        model(torch.ones(4096, 1024, device="cuda")).sum().backward()
        model.zero_grad()


def list_history_entries():
    return [entry for entry in memory._snapshot()["device_traces"][0] if entry["action"] != "snapshot"]


def list_allocation_mib():
    return [entry["size"] // MIB for entry in list_history_entries() if entry["action"] == "alloc"]


def record_with_history(**options):
    model = create_model()
    if options:
        memory._record_memory_history(stacks="python", **options)
    with gm.record() as recording:
        train_steps(model)
        gm.mark("between")
        with gm.record():  # reads the history once more
            train_steps(model)
    summary, timeline = get_device_summary(recording), get_profile(recording).timeline
    assert timeline.allocated_bytes.max() == torch.cuda.max_memory_allocated()
    assert timeline.reserved_bytes.max() == torch.cuda.max_memory_reserved()
    at_peak = summary["at_peak"]
    return at_peak["by_layer"], at_peak["by_category"], summary["smallest_card_bytes"], summary["steps"]


@pytest.mark.parametrize(
    "skipped", [[], ["free_requested"], ["free_completed"], ["snapshot"], ["segment_alloc", "segment_free"]], ids=str
)
def test_skipped_actions_do_not_change_report(gpu, skipped):
    assert gpu.run(partial(record_with_history, skip_actions=skipped)) == gpu.run(record_with_history)


@pytest.mark.parametrize("options", [{"skip_actions": ["alloc"]}, {"enabled": "state"}], ids=str)
def test_history_without_allocations_cannot_be_replayed(gpu, options):
    @gpu.run
    def summary():
        model = create_model()
        memory._record_memory_history(stacks="python", **options)
        with gm.record() as recording:
            train_steps(model)
        assert recording.summary()["devices"][0]["peak_allocated_bytes"] == torch.cuda.max_memory_allocated()
        return recording.summary()

    assert summary["devices"][0]["smallest_card_bytes"] is None
    assert "Your own memory history" in summary["caveats"][0]


@pytest.mark.parametrize("starts_inside", [False, True])
def test_user_metadata_is_unchanged(gpu, starts_inside):
    def list_metadata(create_context):
        model = create_model()
        if not starts_inside:
            memory._record_memory_history(stacks="python")
        with create_context() as recording:
            train_steps(model)
            memory._set_memory_metadata("user label")
            if starts_inside:
                memory._record_memory_history(stacks="python")
            train_steps(model)
            inner_metadata = memory._get_memory_metadata()
        if recording:
            assert get_device_summary(recording)["at_peak"]["by_layer"].keys() >= {"model.0", "model.1", "model.2"}
        entries = [entry for entry in memory._snapshot()["device_traces"][0] if entry["action"] == "alloc"]
        return inner_metadata, memory._get_memory_metadata(), [entry["user_metadata"] for entry in entries]

    assert gpu.run(partial(list_metadata, gm.record)) == gpu.run(partial(list_metadata, nullcontext))


@pytest.mark.skipif(torch.__version__ < "2.16", reason="needs record_pinned_host_memory")
@pytest.mark.parametrize("starts_inside", [False, True])
def test_pinned_host_history_keeps_running(gpu, starts_inside):
    def list_host_actions(create_context):
        model = create_model()
        start_host_history = partial(
            memory._record_memory_history, stacks="python", record_pinned_host_memory=True, record_cuda=False
        )
        if not starts_inside:
            start_host_history()
            torch.empty(1000, pin_memory=True)
        with create_context() as recording:
            if starts_inside:
                start_host_history()
            train_steps(model)
            torch.empty(2000, pin_memory=True)
        if recording:
            assert get_device_summary(recording)["at_peak"]["allocated_bytes"] == torch.cuda.max_memory_allocated()
        torch.empty(3000, pin_memory=True)
        snapshot = memory._snapshot()
        return [(entry["action"], entry["size"]) for entry in snapshot["host_traces"]], snapshot["device_traces"]

    assert gpu.run(partial(list_host_actions, gm.record)) == gpu.run(partial(list_host_actions, nullcontext))


def test_disabled_allocator_cannot_be_replayed(gpu):
    @gpu.run
    def summary():
        with gm.record() as recording:
            tensor = allocate_mib(2)
            memory.caching_allocator_enable(False)
            allocate_mib(500)
            memory.caching_allocator_enable(True)
        with pytest.raises(gm.GpumemError, match="disabled the caching allocator"):
            recording.fit("T4")
        del tensor
        return recording.summary()

    assert summary["devices"][0]["smallest_card_bytes"] is None
    assert "disabled PyTorch's caching allocator" in summary["caveats"][0]


@pytest.mark.skipif(torch.__version__ < "2.16", reason="needs caching_allocator_disabled")
def test_allocator_disabled_before_recording_is_reported(gpu):
    @gpu.run
    def report():
        allocate_mib(1)
        with memory.caching_allocator_disabled(), gm.record() as recording:
            allocate_mib(500)
        return repr(recording)

    assert report == "PyTorch cannot be recorded: its caching allocator is disabled."


def test_running_user_history_survives(gpu):
    @gpu.run
    def result():
        memory._record_memory_history(stacks="python")
        memory._set_memory_metadata("user label")
        model = nn.Linear(8, 8).cuda()
        allocate_mib(300)
        with gm.record() as recording:
            model(torch.ones(8, device="cuda")).sum().backward()
            allocate_mib(40)
        entry_count = len(list_history_entries())
        model(torch.ones(8, device="cuda")).sum().backward()
        return list_allocation_mib(), list_history_entries()[entry_count:], get_device_summary(recording)

    sizes_mib, later_entries, summary = result
    assert [size_mib for size_mib in sizes_mib if size_mib >= 40] == [300, 40]
    assert {entry["user_metadata"] for entry in later_entries} == {"user label", ""}
    assert later_entries[0]["frames"]
    assert 40 * MIB <= summary["peak_allocated_bytes"] < 300 * MIB
    assert summary["at_peak"]["by_layer"]["model"]


def test_user_history_starts_and_stops_inside_a_recording(gpu):
    @gpu.run
    def result():
        with gm.record() as recording:
            allocate_mib(10)
            memory._record_memory_history(stacks="python")
            allocate_mib(20)
            user_mib = list_allocation_mib()
            memory._record_memory_history(None)
            allocate_mib(30)
        assert get_device_summary(recording)
        return user_mib, (recording.to_dataframe().requested_bytes // MIB).tolist(), torch._C._cuda_isHistoryEnabled()

    assert result == ([20], [10, 20, 30], False)


def test_overflowed_user_history_uses_the_counter_peak(gpu):
    @gpu.run
    def result():
        memory._record_memory_history(stacks="python", max_entries=20)
        with gm.record() as recording:
            allocate_mib(500)
            tensors = [allocate_mib(30) for _ in range(10)]
            for _ in range(50):
                allocate_mib(40)
        del tensors
        return recording.summary(), int(get_profile(recording).timeline.allocated_bytes.max()), str(recording)

    summary, trace_peak_bytes, report = result
    assert (summary["devices"][0]["peak_allocated_bytes"], trace_peak_bytes) == (500 * MIB, 340 * MIB)
    assert "overflowed its max_entries" in report
    assert "The peak itself was not recorded" in report
