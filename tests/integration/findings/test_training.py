"""Findings for runs without an OOM, with savings checked by reruns, and healthy runs that have no alarm."""

import copy
import random
from collections import deque

import pytest
import torch
from torch import nn

import gpumem_magic as gm
from tests.support import models, workloads
from tests.support.findings import (
    Encoder,
    create_batch,
    create_wide_model,
    get_alarm_causes,
    parse_number_after,
    record_findings,
    run_train_step,
)
from tests.support.helpers import MIB


def create_trainer(**model_options):
    model = Encoder(**model_options).cuda()
    optimizer = torch.optim.AdamW(model.parameters())
    return model, optimizer, lambda x: run_train_step(model, optimizer, x)


@pytest.mark.parametrize("method", ["cpu", "mean"])
def test_leak_has_its_rate_line_and_referrer(gpu, method):
    @gpu.run
    def result():
        model, history, allocated_sizes = Encoder(depth=1).cuda(), {"train": [], "val": []}, []

        def evaluate():
            for _ in range(6):
                output = model(create_batch())
                history["val"].append(getattr(output, method)())
                allocated_sizes.append(torch.cuda.memory_allocated())

        return record_findings(evaluate)[0], allocated_sizes[-1] - allocated_sizes[-2]

    finding, bytes_per_step = result
    assert (finding["cause"], finding["holder"]) == ("leak", "history['val']")
    assert parse_number_after("grows by", finding["message"]) == pytest.approx(bytes_per_step, rel=0.05)
    assert "keep their autograd graphs alive" in finding["message"]
    assert "output = model(create_batch())" in finding["message"]


def test_tensor_concatenated_at_every_step_is_a_leak(gpu):
    @gpu.run
    def findings():
        (_, _, run_step), inputs = create_trainer(depth=1), {"all": create_batch()}

        def train():
            for _ in range(10):
                run_step(x := create_batch())
                inputs["all"] = torch.cat([inputs["all"], x])

        return record_findings(train)

    assert (get_alarm_causes(findings), findings[0]["holder"]) == (["leak"], "inputs['all']")
    assert parse_number_after("grows by", findings[0]["message"]) == pytest.approx(2 * MIB, rel=0.2)


@pytest.mark.parametrize("device", ["cuda", "cpu"])
def test_validation_outputs_leak_only_on_the_gpu(gpu, device):
    @gpu.run
    def findings():
        model, x, predictions = create_wide_model(1024), torch.zeros(1024, 1024, device="cuda"), []
        optimizer = torch.optim.SGD(model.parameters())

        def train_and_validate():
            run_train_step(model, optimizer, x)
            with torch.no_grad():
                predictions.extend(model(x).to(device) for _ in range(12))

        return record_findings(train_and_validate)

    assert get_alarm_causes(findings) == (["leak"] if device == "cuda" else [])
    if device == "cuda":
        assert (findings[0]["holder"], findings[0]["saves_bytes"]) == ("predictions", 48 * MIB)


def test_leak_is_found_without_a_gpu(gpu):
    @gpu.without_gpu().run
    def findings():
        model, predictions = Encoder(depth=1), []
        return record_findings(lambda: [predictions.append(model(torch.zeros(4, 64, 256))) for _ in range(6)])

    assert (findings[0]["cause"], findings[0]["holder"]) == ("leak", "predictions")


@pytest.mark.parametrize("is_grad_enabled", [True, False])
def test_evaluation_without_no_grad_has_its_line(gpu, is_grad_enabled):
    @gpu.run
    def findings():
        model, _, run_step = create_trainer()

        def train_and_evaluate():
            for _ in range(2):
                for _ in range(3):
                    run_step(create_batch())
                with torch.set_grad_enabled(is_grad_enabled):
                    for _ in range(3):
                        model.eval()(create_batch(32)).sum().item()
                model.train()

        return record_findings(train_and_evaluate)

    assert get_alarm_causes(findings) == (["no_backward"] if is_grad_enabled else [])
    if is_grad_enabled:
        assert "model.eval()(create_batch(32))" in findings[0]["message"]


# A step ends with the optimizer step, so the broadcast after step 7 belongs to step 8.
@pytest.mark.parametrize(("is_broadcast", "step", "expected"), [(False, 7, "16×1024×256"), (True, 8, "reshape(-1, 1)")])
def test_outlier_has_its_step_and_shape_or_line(gpu, is_broadcast, step, expected):
    @gpu.run
    def findings():
        _, _, run_step = create_trainer(depth=2)

        def train():
            for step_number in range(1, 13):
                run_step(x := create_batch(16, 1024 if step_number == 7 and not is_broadcast else 120 + step_number))
                if step_number == 7 and is_broadcast:
                    x[:, :4].reshape(-1, 1) - x[:, :4].reshape(-1)

        return record_findings(train)

    assert (get_alarm_causes(findings), findings[0]["step"]) == (["outlier_step"], step)
    assert expected in findings[0]["message"]


@pytest.mark.parametrize("keeps_optimizer", [True, False])
def test_orphaned_optimizer_is_named(gpu, keeps_optimizer):
    @gpu.run
    def result():
        model, x = create_wide_model(1024), torch.zeros(8, 1024, device="cuda")
        old_optimizer = torch.optim.Adam(model.parameters())
        run_train_step(model, old_optimizer, x)
        old_optimizer = old_optimizer if keeps_optimizer else None
        with gm.record() as recording:
            model = create_wide_model(1024)
            optimizer = torch.optim.Adam(model.parameters())
            run_train_step(model, optimizer, x)
        before_bytes = torch.cuda.memory_allocated()
        del old_optimizer
        return recording.summary()["findings"], before_bytes - torch.cuda.memory_allocated()

    findings, freed_bytes = result
    assert get_alarm_causes(findings) == (["stale_holder"] if keeps_optimizer else [])
    if keeps_optimizer:
        assert findings[0]["holder"] == "old_optimizer.state"
        assert findings[0]["saves_bytes"] == pytest.approx(freed_bytes, rel=0.01)


def prepare_random_lengths():
    (_, _, run_step), rng = create_trainer(depth=1), random.Random(0)
    return lambda: [run_step(create_batch(16, int(rng.lognormvariate(4.8, 0.4)))).shape for _ in range(150)]


def prepare_sorted_lengths():
    model, optimizer, _ = create_trainer(depth=1)

    def train():
        for length in range(64, 400, 16):
            output = model(x := create_batch(64, length))
            output.sum().backward()
            optimizer.step()
        return x

    return train


def prepare_gradient_accumulation():
    model, optimizer, _ = create_trainer(depth=2)

    def train():
        for batch_number in range(1, 23):
            model(create_batch()).sum().backward()
            if batch_number % 4 == 0:
                optimizer.step()
                optimizer.zero_grad()

    return train


def prepare_detached_losses_and_queue():
    (_, _, run_step), losses, recent = create_trainer(depth=1), [], deque(maxlen=5)
    return lambda: [(losses.append(run_step(x := create_batch()).detach()), recent.append(x)) for _ in range(20)]


def prepare_bounded_cache():
    (_, _, run_step), masks = create_trainer(depth=1), {}
    return lambda: [
        (run_step(create_batch()).shape, masks.setdefault(index % 5, create_batch()).shape) for index in range(20)
    ]


def prepare_gpt2_generation():
    import transformers

    config = transformers.GPT2Config(n_layer=4, vocab_size=1024, bos_token_id=0, eos_token_id=0)
    model = transformers.GPT2LMHeadModel(config).cuda().eval()

    @torch.no_grad()
    def generate():
        cache = None
        for length in [128] + [1] * 30:
            tokens = torch.zeros(64, length, dtype=torch.long, device="cuda")
            cache = model(tokens, past_key_values=cache, use_cache=True).past_key_values

    return generate


def prepare_list_cache_generation():
    class Attention(nn.Module):
        def __init__(self):
            super().__init__()
            self.project, self.keys = nn.Linear(4096, 4096, device="cuda"), []

        def forward(self, x):
            self.keys.append(self.project(x))
            return torch.stack(self.keys).mean(0)

    model = Attention()
    return torch.no_grad()(lambda: [model(torch.zeros(128, 4096, device="cuda")).shape for _ in range(12)])


def prepare_gan_with_teacher():
    generator, critic, teacher = (Encoder(depth=1).cuda() for _ in range(3))
    generator.head = nn.Linear(256, 256).cuda()
    optimizers = [torch.optim.Adam(model.parameters()) for model in (critic, generator)]

    def train():
        for _ in range(6):
            fake = generator(create_batch())
            (critic(create_batch()) - critic(fake.detach())).mean().backward()
            optimizers[0].step()
            with torch.no_grad():
                target = teacher(fake)
            (critic(fake) - target).mean().backward()
            optimizers[1].step()

    return train


def prepare_trainer_object():
    model = nn.Sequential(nn.Sequential(create_wide_model(1024)))
    state = {"trainer": (torch.optim.Adam(model.parameters()), model, copy.deepcopy(model), create_batch())}
    del model
    x = torch.zeros(512, 1024, device="cuda")
    return lambda: [run_train_step(state["trainer"][1], state["trainer"][0], x).shape for _ in range(5)]


def prepare_ensemble():
    members = [Encoder(depth=1).cuda() for _ in range(5)]
    optimizer = torch.optim.Adam(nn.ModuleList(members).parameters())
    return lambda: [
        run_train_step(lambda x: sum(member(x) for member in members), optimizer, create_batch()) for _ in range(6)
    ]


@pytest.mark.parametrize(
    "prepare",
    [
        prepare_random_lengths,
        prepare_sorted_lengths,
        prepare_gradient_accumulation,
        prepare_detached_losses_and_queue,
        prepare_bounded_cache,
        prepare_gpt2_generation,
        prepare_list_cache_generation,
        prepare_gan_with_teacher,
        prepare_trainer_object,
        prepare_ensemble,
    ],
)
def test_healthy_pattern_has_no_alarm(gpu, prepare):
    assert get_alarm_causes(gpu.run(lambda: record_findings(prepare()))) == []


@pytest.mark.parametrize(
    "name",
    [
        "lstm",
        "resnet18",
        *(pytest.param(name, marks=pytest.mark.exhaustive) for name in ("gpt2", "densenet121", "speech")),
    ],
)
def test_standard_model_has_no_alarm(gpu, name):
    def train():
        workload = models.MODELS[name]("cuda")
        workloads.train(workload, torch.optim.AdamW(workload.model.parameters()), 6)

    assert get_alarm_causes(gpu.run(lambda: record_findings(train))) == []
