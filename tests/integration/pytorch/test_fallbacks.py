"""Configurations in which PyTorch's allocator has no memory history, or is not in use."""

from contextlib import suppress
from types import SimpleNamespace

import pytest
import torch
from torch import nn
from torch._subclasses.fake_tensor import FakeTensorMode

import gpumem_magic as gm
from gpumem_magic.trace.model import UNKNOWN_PEAK
from tests.support.helpers import GIB, allocate_mib, get_device_summary, get_profile


def create_model(device):
    return nn.Sequential(nn.Linear(1024, 2048), nn.ReLU(), nn.Linear(2048, 8)).to(device)


def list_warning_prefixes(summary):
    return [warning.partition(",")[0] for warning in summary["caveats"]]


@pytest.fixture(scope="module")
def async_run(gpu, tmp_path_factory):
    """Recordings with the cudaMallocAsync backend, and PyTorch's own counters."""
    path = tmp_path_factory.mktemp("async") / "run.gpumem"

    @gpu.with_variables(PYTORCH_CUDA_ALLOC_CONF="backend:cudaMallocAsync").run
    def result():
        backward, peaks, baselines = torch.autograd.backward, [], []
        with gm.record() as recording:
            model = create_model("cuda")
            optimizer = torch.optim.Adam(model.parameters())
            optimizer.register_step_post_hook(lambda *_: baselines.append(torch.cuda.memory_allocated()))
            for index, row_count in enumerate((2048, 8192, 2048, 4096, 1024)):
                if index == 3:
                    torch.cuda.reset_peak_memory_stats()
                model(torch.ones(row_count, 1024, device="cuda")).sum().backward()
                optimizer.step()
                peaks.append(torch.cuda.max_memory_allocated())
            with gm.record() as nested:
                allocate_mib(1)
            nested_peak_bytes = torch.cuda.max_memory_allocated()
        with suppress(torch.OutOfMemoryError), gm.record(limit="2GB") as limited:
            [allocate_mib(100) for _ in range(30)]
        allocate_mib(2 * 1024)  # fails unless the limit has been removed
        recording.save(path)
        return SimpleNamespace(
            peaks=peaks,
            baselines=baselines,
            nested_peak_bytes=nested_peak_bytes,
            nested_summary=nested.summary(),
            limited_summary=limited.summary(),
            is_backward_restored=torch.autograd.backward is backward,
        )

    result.recording = gm.load(path)
    return result


def test_async_peak_matches_the_counters(async_run):
    peak_bytes = async_run.recording.summary()["devices"][0]["peak_allocated_bytes"]
    assert peak_bytes == max(async_run.peaks) == async_run.peaks[1]


def test_async_step_has_a_peak_only_if_it_sets_one(async_run):
    steps, peaks = get_profile(async_run.recording).device.steps, async_run.peaks
    assert steps.peak_allocated_bytes.tolist() == [peaks[0], peaks[1], UNKNOWN_PEAK, peaks[3], UNKNOWN_PEAK]
    assert steps.end_allocated_bytes.tolist() == async_run.baselines


def test_async_nested_recording_has_its_own_peak(async_run):
    peak_bytes = async_run.nested_summary["devices"][0]["peak_allocated_bytes"]
    assert peak_bytes == async_run.nested_peak_bytes < async_run.peaks[-1]


def test_async_recording_is_counters_only(async_run):
    assert list_warning_prefixes(async_run.recording.summary()) == ["The cudaMallocAsync backend keeps no history"]
    with pytest.raises(gm.GpumemError, match="only its counters were recorded"):
        async_run.recording.fit("T4")


def test_async_oom_under_a_limit_is_diagnosed(async_run):
    assert async_run.limited_summary["devices"][0]["limit_bytes"] == 2 * GIB
    assert async_run.limited_summary["findings"][0]["cause"] == "working_set_too_big"


def test_async_recording_restores_backward(async_run):
    assert async_run.is_backward_restored


def test_no_caching_variable_is_reported(gpu):
    @gpu.with_variables(PYTORCH_NO_CUDA_MEMORY_CACHING="1").run
    def report():
        with gm.record() as recording:
            allocate_mib(10)
        return repr(recording)

    assert report == "PyTorch cannot be recorded: PYTORCH_NO_CUDA_MEMORY_CACHING disables its caching allocator."


@pytest.mark.parametrize("device", ["cpu", "cuda"])
def test_unsupported_device_gives_a_warning_and_no_trace(gpu, device):
    """The meta device substitutes for MPS and XPU."""

    @(gpu if device == "cuda" else gpu.without_gpu()).run
    def summaries():
        def train_step(model_device):
            model = create_model(model_device)
            model(torch.ones(64, 1024).to(model_device)).sum().backward()

        with gm.record() as unsupported:
            train_step("meta")
        unused_model = create_model("meta")
        with gm.record() as supported:
            train_step(device)
        del unused_model
        return unsupported.summary(), supported.summary()

    unsupported, supported = summaries
    assert unsupported["devices"] == []
    assert list_warning_prefixes(unsupported) == ["The model is on the meta device"]
    assert (len(supported["devices"]), supported["caveats"]) == (1, [])


@pytest.mark.parametrize("device", ["cpu", "cuda"])
@pytest.mark.parametrize("has_model", [True, False])
def test_fake_tensors_give_a_warning_and_no_trace(gpu, device, has_model):
    @(gpu if device == "cuda" else gpu.without_gpu()).run
    def summaries():
        real_inputs = torch.ones(64, 1024, device=device)
        with gm.record() as fake, FakeTensorMode():
            fake_inputs = torch.ones(64, 1024, device=device)
            with torch.device(device):
                fake_outputs = nn.Linear(1024, 1024)(fake_inputs) if has_model else fake_inputs * 2
        with gm.record() as real:
            real_outputs = real_inputs * 2
        del fake_outputs, real_outputs
        return fake.summary(), real.summary()

    fake, real = summaries
    assert fake["devices"] == []
    assert list_warning_prefixes(fake) == ["The code ran on fake tensors (FakeTensorMode)"]
    assert (len(real["devices"]), real["caveats"]) == (1, [])


def test_estimate_follows_swapped_parameters(gpu):
    @gpu.without_gpu().run
    def parameter_bytes():
        torch.__future__.set_swap_module_params_on_conversion(True)
        with gm.record() as recording:
            model = create_model("cpu").to(torch.bfloat16)
            model.load_state_dict(model.state_dict())
            model(torch.ones(2048, 1024, dtype=torch.bfloat16))
        expected = sum(parameter.nbytes for parameter in model.parameters())
        return get_device_summary(recording)["at_peak"]["by_category"]["parameters"], expected

    actual, expected = parameter_bytes
    assert actual == pytest.approx(expected, rel=0.01)
