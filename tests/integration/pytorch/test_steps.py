"""Step detection in different kinds of training loop."""

import pytest
import torch
from torch import nn

import gpumem_magic as gm
from tests.support.helpers import get_device_summary, get_profile


def run_passes(model):
    model(torch.ones(8, device="cuda")).sum().backward()


def accumulate_gradients(model, optimizer):
    for _ in range(3):
        for _ in range(4):
            run_passes(model)
        optimizer.step()
    with torch.no_grad():
        model(torch.ones(8, device="cuda"))


def alternate_optimizers(model, first_optimizer):
    second_optimizer = torch.optim.SGD(model.parameters())
    for _ in range(3):
        for optimizer in (first_optimizer, second_optimizer):
            run_passes(model)
            optimizer.step()


def replace_optimizer(model, first_optimizer):
    for optimizer in (first_optimizer, first_optimizer, torch.optim.SGD(model.parameters())):
        run_passes(model)
        optimizer.step()


def step_with_closure(model, optimizer):
    for _ in range(3):
        optimizer.step(lambda: run_passes(model))


def train_without_optimizer(model, _optimizer):
    for _ in range(3):
        run_passes(model)


def evaluate_model(model, _optimizer):
    with torch.inference_mode():
        for _ in range(3):
            model(torch.ones(8, device="cuda"))


@pytest.mark.parametrize(
    "run_loop",
    [
        accumulate_gradients,
        alternate_optimizers,
        replace_optimizer,
        step_with_closure,
        train_without_optimizer,
        evaluate_model,
    ],
)
def test_loop_has_three_steps(gpu, run_loop):
    @gpu.run
    def step_count():
        model = nn.Linear(8, 8).cuda()
        with gm.record() as recording:
            run_loop(model, torch.optim.SGD(model.parameters()))
        return get_device_summary(recording)["steps"]

    assert step_count == 3


def test_transforms_and_validation_are_not_training_steps(gpu):
    @gpu.run
    def result():
        model, transform = nn.Linear(100, 4096).cuda(), nn.Sequential(nn.Tanh(), nn.Softplus())
        optimizer = torch.optim.SGD(model.parameters())

        def create_batch(row_count):
            return torch.stack([transform(torch.ones(100)) for _ in range(16)]).repeat(row_count // 16, 1).cuda()

        def run_validation():
            with torch.no_grad():
                for _ in range(4):
                    model(create_batch(8192))

        with gm.record() as training:
            for _ in range(2):
                for _ in range(3):
                    model(create_batch(16)).sum().backward()
                    optimizer.step()
                run_validation()
        with gm.record() as validation:
            run_validation()
        return get_profile(training).device, str(training), get_device_summary(validation)["steps"]

    device, report, validation_step_count = result
    assert (len(device.steps), device.input_shapes, validation_step_count) == (6, ["16×100"], 4)
    assert device.steps.peak_allocated_bytes.max() < 8192 * 4096 * 4
    assert "in the forward pass of model, after step 3." in report
