import pytest

SETUP = """
import torch
from torch import nn
model = nn.Sequential(nn.Linear(256, 512), nn.ReLU(), nn.Linear(512, 8)).cuda()
optimizer = torch.optim.SGD(model.parameters())
def step():
    model(torch.ones(64, 256, device="cuda")).sum().backward()
    optimizer.step()
"""


@pytest.fixture(scope="session")
def kernel_directory(tmp_path_factory):
    return tmp_path_factory.mktemp("notebook")


@pytest.fixture(scope="session")
def kernel(gpu, kernel_directory):
    """A shared kernel that has a model on the GPU and a `step` function."""
    with gpu.start_kernel(kernel_directory) as shared_kernel:
        assert shared_kernel.run(SETUP).status == "ok"
        yield shared_kernel
