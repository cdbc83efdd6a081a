"""cuBLAS workspaces, whether PyTorch allocates one for each operation or they are persistent."""

import pytest
import torch
from torch import nn

import gpumem_magic as gm
from gpumem_magic.trace.model import Category
from tests.support import workloads
from tests.support.helpers import MIB, allocate_mib, get_device_summary, get_profile

parametrize_cache_setting = pytest.mark.parametrize("cache_setting", ["0", "1"])


def train_small_model(device):
    model = nn.Sequential(nn.Linear(512, 512), nn.ReLU(), nn.Linear(512, 10)).to(device)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for _ in range(3):
        model(torch.ones(64, 512, device=device)).sum().backward()
        optimizer.step()
        optimizer.zero_grad()


def measure_peak(workspace_bytes=None):
    if workspace_bytes is not None:
        torch.backends.cuda.cublas_workspace_size(workspace_bytes)
        torch.backends.cuda.cublaslt_workspace_size(workspace_bytes)
    train_small_model("cuda")
    return torch.cuda.max_memory_allocated()


def record_training(device):
    with gm.record() as recording:
        train_small_model(device)
    return get_device_summary(recording), get_profile(recording).device.margin_above_bytes


@pytest.mark.skipif(torch.__version__ < "2.14", reason="needs cublas_workspace_size")
@parametrize_cache_setting
@pytest.mark.parametrize("capability", ["8.0", "9.0"])
def test_workspace_category_equals_peak_difference(gpu, cache_setting, capability):
    machine = gpu.with_standin(capability=capability).with_variables(TORCH_CUBLAS_WORKSPACE_CACHE=cache_setting)
    expected_bytes = machine.run(measure_peak) - machine.run(lambda: measure_peak(512))
    summary, _ = machine.run(lambda: record_training("cuda"))
    assert summary["at_peak"]["by_category"]["workspace"] == pytest.approx(expected_bytes, abs=MIB // 4)


@parametrize_cache_setting
def test_estimate_matches_workspace_behaviour(gpu, cache_setting):
    machine = gpu.with_variables(TORCH_CUBLAS_WORKSPACE_CACHE=cache_setting)
    summary, margin_bytes = machine.without_gpu().run(lambda: record_training("cpu"))
    estimated_bytes = summary["peak_allocated_bytes"]
    assert estimated_bytes == pytest.approx(machine.with_standin(capability="8.0").run(measure_peak), rel=0.03)
    assert estimated_bytes < machine.with_standin(capability="9.0").run(measure_peak) <= estimated_bytes + margin_bytes


@parametrize_cache_setting
def test_nested_tensor_of_workspace_size_is_not_workspace(gpu, cache_setting):
    @gpu.with_standin(capability="9.0").with_variables(TORCH_CUBLAS_WORKSPACE_CACHE=cache_setting).run
    def categories():
        with gm.record() as recording:
            nested_lists = [[[[allocate_mib(32), allocate_mib(32).untyped_storage()]]]]
        del nested_lists
        return get_profile(recording).device.allocations.category.tolist()

    assert categories == [Category.OTHER] * 2


def test_matmul_named_conv1d_needs_its_workspace(gpu):
    def train_step():
        from transformers.pytorch_utils import Conv1D

        model = nn.Sequential(Conv1D(2048, 2048), Conv1D(2048, 2048)).cuda()
        model(torch.ones(4096, 2048, device="cuda")).sum().backward()

    @gpu.with_standin(capability="9.0").run
    def predictions():
        with gm.record() as recording:
            train_step()
        smallest_mib = get_device_summary(recording)["smallest_card_bytes"] // MIB
        return {size_mib: recording.fit(f"{size_mib}MB")["fits"] for size_mib in (smallest_mib, smallest_mib - 10)}

    def check_rerun_fits():
        try:
            train_step()
        except torch.OutOfMemoryError:
            return False
        return True

    reruns = {mib: gpu.with_standin(capability="9.0", memory=mib * MIB).run(check_rerun_fits) for mib in predictions}
    assert predictions == reruns
    assert list(reruns.values()) == [True, False]


def test_tensor_of_workspace_size_is_not_workspace(gpu):
    @gpu.run
    def table():
        with gm.record() as recording:
            tensors = [torch.empty(size, dtype=torch.uint8, device="cuda") for size in (8519680, 32 * MIB, MIB)]
        del tensors
        return recording.to_dataframe()

    assert set(table.category) == {"other"}


def test_persistent_workspace_equals_cleared_bytes(gpu):
    @gpu.with_variables(TORCH_CUBLAS_WORKSPACE_CACHE="1").run
    def result():
        workload = workloads.build_mlp("cuda")
        with gm.record() as recording:
            workloads.train(workload, torch.optim.SGD(workload.model.parameters()), 2)
        allocated_bytes = torch.cuda.memory_allocated()
        torch._C._cuda_clearCublasWorkspaces()
        return get_device_summary(recording), allocated_bytes - torch.cuda.memory_allocated()

    summary, cleared_bytes = result
    assert summary["at_peak"]["by_category"]["workspace"] == cleared_bytes > 0
