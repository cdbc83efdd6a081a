"""The hint that the GPU work ran in a child process, which is not recorded."""

import multiprocessing
import subprocess
import sys
import time

import pytest
import torch

import gpumem_magic as gm
from tests.support.helpers import allocate_mib

CHILD_CODE = "import time, torch; tensor = torch.empty(9, device='cuda'); time.sleep(3)"


def allocate_in_subprocess():
    subprocess.run([sys.executable, "-c", CHILD_CODE], check=True)


def allocate_in_fork():
    child = multiprocessing.get_context("fork").Process(target=exec, args=(CHILD_CODE, {}))
    child.start()
    child.join()


def run_data_loader_workers():
    list(torch.utils.data.DataLoader([1.5], num_workers=1, batch_size=None, collate_fn=time.sleep))


def run_cpu_subprocess():
    subprocess.run([sys.executable, "-c", "import time; time.sleep(1)"], check=True)


def allocate_in_fork_and_parent():
    allocate_in_fork()
    allocate_mib(1)


def allocate_in_parent_and_subprocess():
    allocate_mib(1)
    allocate_in_subprocess()


@pytest.mark.parametrize(
    ("workload", "expects_hint"),
    [
        (allocate_in_fork, True),
        (allocate_in_fork_and_parent, False),
        (run_cpu_subprocess, False),
        pytest.param(allocate_in_subprocess, True, marks=pytest.mark.exhaustive),
        pytest.param(run_data_loader_workers, False, marks=pytest.mark.exhaustive),
        pytest.param(allocate_in_parent_and_subprocess, False, marks=pytest.mark.exhaustive),
    ],
)
def test_hint_appears_if_only_child_uses_gpu(gpu, workload, expects_hint):
    @gpu.run
    def report():
        with gm.record() as recording:
            workload()
        return str(recording)

    assert ("child process" in report and "gpumem-magic run" in report) == expects_hint
