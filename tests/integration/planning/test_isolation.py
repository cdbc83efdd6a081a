"""A simulation changes nothing that the user can observe."""

import contextlib
import gc
import io
import pickle
import random
import weakref

import numpy as np
import pytest
import torch

from gpumem_magic.backends.pytorch.simulator.fake_tensor import FakeTensor
from gpumem_magic.sizes import GpuSpec
from gpumem_magic.trace.changes import Changes
from tests.support.helpers import get_allocation_count
from tests.support.planning import execute_script, record_script

# Every statement that is no computation has an effect that the test can see.
SCRIPT = """\
import functools, logging, os, random, warnings
import numpy as np
import torch
from torch import nn
import gpumem_magic as gm

activations, hook_calls, call_count = [], [], 0

@functools.cache
def create_mask(size):
    return torch.ones(size, device="cuda")

class Block(nn.Module):
    history = []
    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(256, 1024), nn.BatchNorm1d(1024), nn.Dropout(), nn.Linear(1024, 256))
        self.outputs = {{}}
    def forward(self, hidden):
        global call_count
        call_count += 1
        print("forward", random.random(), np.random.rand(), torch.rand(1))
        warnings.warn(f"call {{call_count}}")
        logging.warning("forward")
        with open({directory!r} + "/log.txt", "a") as file:
            file.write("forward")
        torch.save(self.layers[0].bias, {directory!r} + "/bias.pt")
        activations.append(hidden[0].detach().clone())
        Block.history.append(call_count)
        self.outputs[call_count] = call_count
        return self.layers(hidden) * create_mask((len(hidden), 1))

model = nn.Sequential(Block(), Block(), Block()).cuda()
model[0].register_forward_hook(lambda *_: hook_calls.append("module"))
model[0].layers[0].weight.register_hook(lambda _: hook_calls.append("tensor"))
nn.modules.module.register_module_forward_pre_hook(lambda *_: hook_calls.append("global"))
optimizer = torch.optim.AdamW(model.parameters())
optimizer.register_step_post_hook(lambda *_: hook_calls.append("optimizer"))
scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 1)
inputs, losses = torch.randn(4096, 256, device="cuda"), []
with gm.record() as recording:
    for step in range(2):
        optimizer.zero_grad()
        loss = model(inputs).square().mean()
        loss.backward()
        optimizer.step()
        scheduler.step()
        losses.append(loss.item())
        os.environ["COMPLETED_STEPS"] = str(len(losses))
        os.mkdir({directory!r} + f"/step{{len(losses)}}")
"""


def observe_state(variables, directory):
    model, optimizer = variables["model"], variables["optimizer"]
    tensors = [*model.state_dict(keep_vars=True).values(), *(each.grad for each in model.parameters())]
    tensors += [tensor for state in optimizer.state.values() for tensor in state.values()]
    return {
        "allocation_count": get_allocation_count(),
        "tensors": [(id(tensor), tensor.data_ptr(), tensor.dtype, tensor._version) for tensor in tensors],
        "optimizer": (type(optimizer), optimizer.param_groups[0]["lr"], variables["scheduler"].last_epoch),
        "random_state": pickle.dumps(
            (
                random.getstate(),
                np.random.get_state(),
                torch.get_rng_state().tolist(),
                torch.cuda.get_rng_state().tolist(),
            )
        ),
        "files": {path.name: path.is_file() and path.read_bytes() for path in directory.iterdir()},
        "environment": dict(variables["os"].environ),
        "hook_calls": list(variables["hook_calls"]),
        "variables": (len(variables["activations"]), variables["call_count"], list(variables["losses"])),
        "attributes": (list(type(model[0]).history), dict(model[0].outputs), sorted(vars(model[0]))),
        "methods": dict(vars(type(model[0]))) | {"history": None},
        "fake_tensor_count": sum(type(value) is FakeTensor for value in gc.get_objects()),
    }


@pytest.fixture(scope="module")
def observations(gpu, tmp_path_factory):
    directory = tmp_path_factory.mktemp("isolation")

    def job():
        variables = execute_script(SCRIPT.format(directory=str(directory)))
        planner, output = variables["recording"].planner, io.StringIO()
        before = observe_state(variables, directory)
        with contextlib.redirect_stdout(output), contextlib.redirect_stderr(output):
            context_bytes = planner.profile.replayer.model.cuda_context_bytes
            plans = planner.plan(GpuSpec(context_bytes + planner.profile.peak_allocated_bytes * 9 // 10)).plans
            planner.simulate(Changes(precision="bfloat16", optimizer="sgd"))
        gc.collect()
        after = observe_state(variables, directory)
        return {key: before[key] == after[key] for key in before}, output.getvalue(), len(plans)

    return gpu.run(job)


def test_state_is_unchanged(observations):
    is_equal_by_key, _, plan_count = observations
    assert plan_count > 0
    assert [key for key, is_equal in is_equal_by_key.items() if not is_equal] == []


def test_nothing_is_printed(observations):
    assert observations[1] == ""


def test_snapshot_keeps_no_model_alive(gpu):
    @gpu.run
    def result():
        script = (
            "import torch, weakref, builtins\n"
            "model = torch.nn.Linear(1024, 1024).cuda()\n"
            "builtins.model_reference = weakref.ref(model)\n"
            "model(torch.randn(64, 1024, device='cuda')).sum().backward()\n"
        )
        recording = record_script(script)
        gc.collect()
        torch._C._cuda_clearCublasWorkspaces()
        reference: weakref.ref = __import__("builtins").model_reference
        return reference(), torch.cuda.memory_allocated(), recording.planner.step.batch_size

    assert result == (None, 0, 64)
