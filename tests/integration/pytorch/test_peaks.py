"""The trace, compared with PyTorch's own counters."""

import random
from contextlib import suppress
from itertools import groupby

import numpy as np
import pytest
import torch

import gpumem_magic as gm
from gpumem_magic.analysis.fragmentation import compute_free_block_stats
from gpumem_magic.backends.pytorch.cuda import event_source
from gpumem_magic.builder import trace_builder
from tests.support import workloads
from tests.support.helpers import GIB, MIB, allocate_mib, get_device_summary, get_profile

ALLOCATOR_SETTINGS = [
    "",
    "expandable_segments:True",
    "roundup_power2_divisions:[4:2,16:8,>:1]",
    pytest.param("max_split_size_mb:24", marks=pytest.mark.exhaustive),
    pytest.param("roundup_power2_divisions:4", marks=pytest.mark.exhaustive),
    pytest.param("garbage_collection_threshold:0.5", marks=pytest.mark.exhaustive),
]


def get_trace_peaks(recording, device=0):
    timeline = get_profile(recording, device).timeline
    return int(timeline.allocated_bytes.max()), int(timeline.reserved_bytes.max())


def get_counter_peaks(device=0):
    return torch.cuda.max_memory_allocated(device), torch.cuda.max_memory_reserved(device)


def run_random_operation(rng, tensors, side_stream):
    action = rng.random()
    if action < 0.02:
        torch.cuda.empty_cache()
    elif action < 0.47 and tensors:
        tensor = tensors.pop(rng.randrange(len(tensors)))
        if rng.random() < 0.2:
            tensor.record_stream(side_stream)
    else:
        with torch.cuda.stream(side_stream if rng.random() < 0.2 else None), suppress(torch.OutOfMemoryError):
            size_bytes = int(2 ** rng.uniform(*rng.choice([(0, 21), (19, 27)])))
            tensors.append(torch.empty(size_bytes, dtype=torch.uint8, device="cuda"))


def get_allocator_state():
    blocks = [block for segment in torch.cuda.memory_snapshot() for block in segment["blocks"]]
    free_sizes = [block["size"] for block in blocks if block["state"] == "inactive"]
    return torch.cuda.memory_allocated(), torch.cuda.memory_reserved(), sum(free_sizes), max(free_sizes, default=0)


def list_trace_states(recording):
    """Return the values of `get_allocator_state` at each event."""
    profile = get_profile(recording)
    timeline, free_blocks = profile.timeline, compute_free_block_stats(profile.device, profile.timeline.event)
    columns = (timeline.allocated_bytes, timeline.reserved_bytes, free_blocks.free_bytes, free_blocks.largest_bytes)
    return list(map(tuple, np.column_stack(columns).tolist()))


@pytest.mark.parametrize("settings", ALLOCATOR_SETTINGS)
def test_random_program_states_match_the_allocator(gpu, settings):
    @gpu.run
    def missing_states():
        torch._C._accelerator_setAllocatorSettings(settings)
        torch.cuda.set_per_process_memory_fraction(0.6 * GIB / torch.cuda.mem_get_info()[1])
        rng, tensors, side_stream, missing = random.Random(1), [], torch.cuda.Stream(), []
        for _ in range(12):
            with gm.record() as recording:
                expected_states = []
                for _ in range(250):
                    run_random_operation(rng, tensors, side_stream)
                    expected_states.append(get_allocator_state())
            assert get_trace_peaks(recording) == get_counter_peaks()
            # PyTorch still counts a freed block as requested while another stream uses it.
            requested_bytes = get_device_summary(recording)["peak_requested_bytes"]
            assert requested_bytes <= torch.cuda.memory_stats()["requested_bytes.all.peak"]
            trace_states = iter(list_trace_states(recording))  # an iterator, so that the order must match too
            missing += [state for state, _ in groupby(expected_states) if state not in trace_states]
        return missing

    assert missing_states == []


@pytest.mark.parametrize("settings", ["", pytest.param("expandable_segments:True", marks=pytest.mark.exhaustive)])
def test_training_peaks_equal_the_counters(gpu, settings):
    builders = (workloads.build_mlp, workloads.build_resnet, workloads.build_lstm, workloads.build_transformer)

    @(gpu.with_variables(PYTORCH_CUDA_ALLOC_CONF=settings) if settings else gpu).run
    def comparisons():
        pairs = []
        for build_workload in builders:
            with gm.record() as recording:
                workload = build_workload("cuda")
                optimizer = torch.optim.AdamW(workload.model.parameters())
                workloads.train(workload, optimizer, 2)
                torch.cuda.empty_cache()
                workloads.train(workload, optimizer, 1, autocast=True)
            summary = get_device_summary(recording)
            summary_values = [summary[key] for key in ("peak_requested_bytes", "end_allocated_bytes", "steps")]
            expected_values = [torch.cuda.memory_stats()["requested_bytes.all.peak"], torch.cuda.memory_allocated(), 3]
            pairs.append(((*get_trace_peaks(recording), *summary_values), (*get_counter_peaks(), *expected_values)))
        return pairs

    for actual, expected in comparisons:
        assert actual == expected


def test_peak_survives_a_counter_reset(gpu):
    @gpu.run
    def peaks():
        with gm.record() as recording:
            allocate_mib(100)
            counter_peak_bytes = torch.cuda.max_memory_allocated()
            torch.cuda.reset_peak_memory_stats()
            allocate_mib(10)
        return get_device_summary(recording)["peak_allocated_bytes"], counter_peak_bytes

    assert peaks == (100 * MIB, 100 * MIB)


@pytest.fixture(scope="module")
def multi_gpu_run(gpu):
    @gpu.with_standin(gpus=3, memory="4G,8G,2G").run
    def result():
        with gm.record() as recording:
            first, second = torch.nn.Linear(512, 512).to(0), torch.nn.Linear(512, 4096).to(1)
            second(first(torch.ones(64, 512, device=0)).cpu().to(1)).sum().backward()
        return {
            "summary": recording.summary(),
            "trace_peaks": [get_trace_peaks(recording, index) for index in (0, 1)],
            "counter_peaks": [get_counter_peaks(index) for index in (0, 1)],
            "has_unused_context": torch._C._cuda_hasPrimaryContext(2),
        }

    return result


def test_each_gpu_has_its_own_statistics(multi_gpu_run):
    devices = multi_gpu_run["summary"]["devices"]
    assert {device["device"]: device["total_bytes"] for device in devices} == {"cuda:0": 4 * GIB, "cuda:1": 8 * GIB}
    assert [set(device["at_peak"]["by_layer"]) for device in devices] == [{"", "first"}, {"", "second"}]
    assert multi_gpu_run["trace_peaks"] == multi_gpu_run["counter_peaks"]
    assert multi_gpu_run["summary"]["caveats"] == []


def test_unused_gpu_gets_no_cuda_context(multi_gpu_run):
    assert not multi_gpu_run["has_unused_context"]


def test_downsampling_keeps_the_peak_of_every_step(gpu):
    @gpu.run
    def result():
        event_source.ALLOCATIONS_PER_READ, event_source._SECONDS_BETWEEN_CHECKS = 300, 0
        trace_builder.CHUNK_EVENTS, trace_builder._EVENTS_AROUND_NEW_PEAK = 2_000, 50
        model = workloads.build_mlp("cuda").model
        optimizer, counter_peaks = torch.optim.Adam(model.parameters()), []
        with gm.record(full=True) as recording:
            for step in range(1, 301):
                torch.cuda.reset_peak_memory_stats()
                model(torch.ones(20_000 if step == 140 else 50 + step % 7, 1000, device="cuda")).sum().backward()
                optimizer.step()
                counter_peaks.append(torch.cuda.max_memory_allocated())
                optimizer.zero_grad()
        return get_profile(recording).device, get_device_summary(recording)["at_peak"], counter_peaks

    device, at_peak, counter_peaks = result
    assert device.steps.peak_allocated_bytes.tolist() == counter_peaks
    assert len(device.sampled_events) < device.sampled_events.event[-1] / 2
    assert (at_peak["step"], at_peak["allocated_bytes"]) == (140, max(counter_peaks))
    assert device.input_shapes[device.steps.input_shapes[139]] == "20000×1000"
    assert at_peak["by_layer"]["model.1"] >= 20_000 * 3000 * 4


def test_nested_recording_covers_only_its_own_block(gpu):
    @gpu.run
    def result():
        with gm.record() as outer:
            allocate_mib(200)
            tensor = allocate_mib(20)
            with gm.record() as inner:
                allocate_mib(40)
            allocate_mib(60)
        del tensor
        return get_device_summary(outer), get_device_summary(inner), torch._C._cuda_isHistoryEnabled()

    outer, inner, is_history_enabled = result
    assert (outer["peak_allocated_bytes"], inner["peak_allocated_bytes"]) == (200 * MIB, 60 * MIB)
    assert not is_history_enabled
