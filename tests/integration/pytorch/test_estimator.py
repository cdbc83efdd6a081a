"""The estimate on a machine without a GPU."""

import inspect
import math
import random
from contextlib import nullcontext
from functools import partial

import psutil
import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import gpumem_magic as gm
from gpumem_magic.backends.pytorch.estimator import event_source
from tests.support import workloads
from tests.support.helpers import GIB, MIB, allocate_mib, get_device_summary


def test_peaks_match_real_allocator(gpu):
    def measure_peaks(device):
        rng, tensors = random.Random(3), []
        with gm.record() as recording:
            for _ in range(400):
                tensors.append(allocate_mib(2 ** rng.uniform(-12, 5), device))
                if rng.random() < 0.45:
                    del tensors[rng.randrange(len(tensors))]
        if device == "cuda":
            return torch.cuda.max_memory_allocated(), torch.cuda.max_memory_reserved()
        summary = get_device_summary(recording)
        return summary["peak_allocated_bytes"], summary["peak_reserved_bytes"]

    assert gpu.without_gpu().run(lambda: measure_peaks("cpu")) == gpu.run(lambda: measure_peaks("cuda"))


def record_training():
    event_source._READ_INTERVAL_S = 0
    model = nn.Sequential(nn.Linear(256, 512, bias=False), nn.Tanh(), nn.Linear(512, 128, bias=False))
    optimizer = torch.optim.Adam(model.parameters())
    with gm.record(limit="6GB") as recording:
        first_line = inspect.currentframe().f_lineno
        for _ in range(3):
            inputs = torch.ones(100, 256)
            model(inputs).sum().backward()
            optimizer.step()
            optimizer.zero_grad()
    return recording, first_line


@pytest.fixture(scope="module")
def training(gpu):
    @gpu.without_gpu().run
    def result():
        recording, first_line = record_training()
        return recording.trace, first_line

    trace, first_line = result
    return gm.Recording(trace), first_line


def test_summary_has_steps_and_limit(training):
    summary = training[0].summary()
    (device,) = summary["devices"]
    assert summary["source"] == "estimated"
    assert (device["steps"], device["total_bytes"], device["limit_bytes"]) == (3, None, 6 * GIB)


def test_blocks_have_layers_and_categories(training):
    table = training[0].to_dataframe()
    blocks = table[table.requested_bytes == 256 * 512 * 4]
    assert set(blocks.layer) == {"model.0"}
    assert [(blocks.category == category).sum() for category in ("parameters", "gradients", "optimizer")] == [1, 3, 2]


def test_blocks_have_source_lines(training):
    recording, first_line = training
    table = recording.to_dataframe()
    expected = {"inputs": {2}, "activations": {3}, "optimizer": {4}}
    assert {category: set(table[table.category == category].line - first_line) for category in expected} == expected


def test_every_view_says_estimate(training):
    bundle = training[0]._repr_mimebundle_()
    for view in (bundle["text/plain"], bundle["text/html"], training[0].plot().get_suptitle()):
        assert "Estimated peak" in view


def test_profiler_writes_nothing_to_stderr(gpu, capfd):
    gpu.without_gpu().run(lambda: str(record_training()[0]))
    assert capfd.readouterr().err == ""


def test_existing_weights_count_but_existing_data_does_not(gpu):
    @gpu.without_gpu().run
    def summary():
        older, data = nn.Linear(30 * 256, 1024, bias=False), allocate_mib(100, "cpu")
        with gm.record() as recording:
            newer = allocate_mib(20, "cpu")
            del older
        del newer, data
        return get_device_summary(recording)

    assert (summary["peak_allocated_bytes"], summary["end_allocated_bytes"]) == (50 * MIB, 20 * MIB)


def count_linear_calls(profile):
    return sum(event.name == "aten::linear" for event in profile.events())


def test_user_profiler_inside_recording_ends_estimate(gpu):
    @gpu.without_gpu().run
    def outcome():
        workload = workloads.build_mlp("cpu", batch_size=2)
        with gm.record() as recording:
            allocate_mib(100, "cpu")
            with torch.profiler.profile() as profile:
                workload.model(workload.batch()[0])
        return count_linear_calls(profile), recording.summary()

    call_count, summary = outcome
    assert call_count == 5
    assert summary["devices"][0]["peak_allocated_bytes"] > 100 * MIB
    assert "The estimate ends where your code started PyTorch's profiler" in summary["caveats"][0]


def test_user_profiler_around_recording_prevents_estimate(gpu):
    @gpu.without_gpu().run
    def outcome():
        workload = workloads.build_mlp("cpu", batch_size=2)
        with torch.profiler.profile() as profile, gm.record() as recording:
            workload.model(workload.batch()[0])
        return count_linear_calls(profile), str(recording)

    call_count, report = outcome
    assert call_count == 5
    assert "needs PyTorch's profiler, which is already running" in report


def test_fractional_limit_is_rejected(gpu):
    @gpu.without_gpu().run
    def message():
        with pytest.raises(gm.LimitError) as raised:
            gm.limit(0.5)
        return str(raised.value)

    assert "no GPU was found" in message


def test_absolute_limit_reports_missing_gpu(gpu):
    assert "There is no GPU" in gpu.without_gpu().run(lambda: str(gm.limit("T4")))


def test_cuda_only_blocks_are_attributed(gpu):
    def list_large_blocks(device):
        model = nn.Sequential(nn.Linear(256, 512, bias=False), nn.Dropout(), nn.Linear(512, 128, bias=False)).to(device)
        optimizer = torch.optim.Adam(model.parameters())
        with gm.record() as recording:
            for _ in range(2):
                model(torch.ones(100, 256, device=device)).square().mean().backward()
                optimizer.step()
                optimizer.zero_grad()
        table = recording.to_dataframe()
        table = table[table.requested_bytes > 50_000]
        return sorted(zip(table.requested_bytes, table.layer, table.category, table.phase, table.line, strict=True))

    assert gpu.without_gpu().run(lambda: list_large_blocks("cpu")) == gpu.with_standin(capability="8.0").run(
        lambda: list_large_blocks("cuda")
    )


def test_recording_leaves_results_bitwise_identical(gpu):
    def train(recording_context):
        event_source._READ_INTERVAL_S = 0
        torch.manual_seed(0)
        encoder, lstm = nn.TransformerEncoderLayer(32, 4, 64), nn.LSTM(32, 32, num_layers=2, dropout=0.1)
        weights = [*encoder.parameters(), *lstm.parameters()]
        optimizer, losses = torch.optim.AdamW(weights), []
        with recording_context():
            for _ in range(3):
                optimizer.zero_grad()
                encoded = checkpoint(encoder, torch.randn(10, 4, 32, requires_grad=True), use_reentrant=True)
                losses.append(lstm(encoded)[0].square().mean())
                losses[-1].backward()
                optimizer.step()
        tensors = [*losses, *weights, *(tensor.grad for tensor in weights), torch.get_rng_state()]
        return [tensor.detach().numpy().tobytes() for tensor in tensors]

    assert gpu.without_gpu().run(lambda: train(gm.record)) == gpu.without_gpu().run(lambda: train(nullcontext))


def test_profiler_never_restarts_inside_operator(gpu):
    @gpu.without_gpu().run
    def restarts():
        event_source._READ_INTERVAL_S = 0
        restart_contexts, current_context, start = set(), "outside", event_source.CpuProfiler.start
        event_source.CpuProfiler.start = lambda profiler: (restart_contexts.add(current_context), start(profiler))
        layer = nn.Linear(8, 8)

        def call_layer_from(name, result):
            nonlocal current_context
            current_context = name
            with torch.no_grad():
                layer(layer.weight)
            current_context = "outside"
            return result

        class Custom(torch.autograd.Function):
            forward = staticmethod(lambda _, tensor: call_layer_from("function", tensor.clone()))

        @torch.library.custom_op("test::operator", mutates_args=())
        def operator(tensor: torch.Tensor) -> torch.Tensor:
            return call_layer_from("operator", tensor.clone())

        with gm.record():
            Custom.apply(layer.weight)
            with torch.inference_mode():
                Custom.apply(layer.weight)
            operator(layer.weight.detach())
            with torch.autograd.graph.saved_tensors_hooks(partial(call_layer_from, "hook"), lambda tensor: tensor):
                layer.weight.exp()
        return restart_contexts

    assert restarts == {"outside"}


def test_optimizer_error_restores_operator_recording(gpu):
    @gpu.without_gpu().run
    def names():
        optimizer = torch.optim.SGD([nn.Parameter(torch.ones(8))])
        with gm.record(), pytest.raises(ZeroDivisionError):
            optimizer.step(lambda: 1 / 0)
        with torch.profiler.profile() as profile:
            torch.ones(8)
        return {event.name for event in profile.events()}

    assert "aten::ones" in names


@pytest.mark.parametrize("loop", ["allocates nothing", "is one pass"])
def test_host_memory_is_bounded_in_long_loop(gpu, loop):
    class Sampler(nn.Module):
        def forward(self, tensor, count):
            for _ in range(count):
                tensor.t().t_().zero_()

    @gpu.without_gpu().run
    def growth_bytes():
        event_source._READ_INTERVAL_S = math.inf  # so that the size of a read does not depend on the host's load
        tensor, sampler = torch.ones(4, 4), Sampler()
        run, sizes_bytes = sampler if loop == "is one pass" else sampler.forward, []
        with gm.record():
            for count in (8_000, 24_000):
                run(tensor, count)
                sizes_bytes.append(psutil.Process().memory_info().rss)
        return sizes_bytes[1] - sizes_bytes[0]

    assert growth_bytes < 20 * MIB
