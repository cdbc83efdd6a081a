"""Layer names of modules that are in variables, shared, replaced, compiled or deeply nested."""

import sys
from contextlib import suppress

import pytest
import torch
from torch import nn
from torch.jit._trace import trace  # PyTorch 2.16 has no public name for it

import gpumem_magic as gm
from tests.support.helpers import GIB, MIB, get_device_summary

ROW_COUNT, WIDTH = 4096, 1024
OUTPUT_BYTES = ROW_COUNT * WIDTH * 4


def record_output_layers(model):
    with gm.record() as recording:
        output = model(torch.empty(ROW_COUNT, WIDTH, device="cuda"))
    del output
    table = recording.to_dataframe()
    return table[(table.size_bytes == OUTPUT_BYTES) & (table.layer != "")].layer.tolist()


class UnregisteredCaller(nn.Module):
    def __init__(self, functions):
        super().__init__()
        self.functions = functions  # a plain list, so its modules are not submodules

    def forward(self, inputs):
        return self.functions[0](inputs)


def test_names_come_from_variables_then_classes(gpu):
    class Trainer:
        @property
        def failing_property(self):
            raise AssertionError("the variable search ran user code")

    @gpu.run
    def table():
        def create_pair():
            return nn.Sequential(nn.Linear(8, 8), nn.Linear(8, 8)).cuda()

        alias = create_pair()
        container = nn.ModuleDict({"encoder": alias})
        unused, models, trainer = create_pair(), {"critic": create_pair()}, Trainer()
        blocks = [nn.Linear(8, 8).cuda() for _ in range(2)]
        trainer.model = create_pair()
        weights = nn.Parameter(torch.ones(8, 8, device="cuda"))
        with gm.record() as recording:
            hidden = torch.ones(8, device="cuda")
            for block in blocks:
                hidden = block(hidden)
            output = nn.Linear(8, 8).cuda()(trainer.model(models["critic"](alias(hidden @ weights))))
            nn.MSELoss()(output, hidden).backward()
        del container, unused
        return recording.to_dataframe()

    paths = ("container.encoder", "unused", "blocks", "models.critic", "trainer.model")
    expected = {f"{path}.{index}" for path in paths for index in (0, 1)} | {"weights", "Linear"}
    assert set(table[table.category == "parameters"].layer) == expected
    assert "MSELoss" in set(table.layer)


def test_replaced_model_has_separate_layers(gpu):
    @gpu.run
    def by_layer():
        model = nn.Linear(1024, 1024, bias=False).cuda()
        loss = model(torch.ones(1024, device="cuda", requires_grad=True)).sum()
        with gm.record() as recording:
            model = nn.Linear(1024, 512, bias=False).cuda()
            torch.empty(1 << 24, device="cuda")
        del loss
        return get_device_summary(recording)["at_peak"]["by_layer"]

    assert (by_layer["model (replaced)"], by_layer["model"]) == (4 * MIB, 2 * MIB)


def test_compiled_model_keeps_its_name(gpu):
    @gpu.run
    def layers():
        model = nn.Sequential(nn.Linear(8, 8), nn.GELU()).cuda()
        compiled_model = torch.compile(model, backend="aot_eager")
        with gm.record() as recording:
            compiled_model(torch.ones(8, device="cuda")).sum().backward()
        return set(recording.to_dataframe().layer)

    assert "model.0" in layers
    assert {layer.partition(".")[0] for layer in layers} == {"", "model"}


def test_traced_model_weights_have_layers(gpu):
    @gpu.run
    def table():
        inputs = torch.ones(8, device="cuda")
        model = trace(nn.Sequential(nn.Linear(8, 8), nn.Linear(8, 8)).cuda(), inputs)
        with gm.record() as recording:
            model(inputs)
        return recording.to_dataframe()

    assert set(table[table.category == "parameters"].layer) == {"model.0", "model.1"}


def test_shared_module_is_named_by_its_calling_block(gpu):
    @gpu.run
    def layers():
        shared = nn.Sequential(nn.SiLU())
        model = nn.Sequential(*[nn.Sequential(nn.Linear(WIDTH, WIDTH), shared) for _ in range(3)])
        return record_output_layers(model.cuda())

    assert layers == [f"model.{index}.{child}" for index in range(3) for child in ("0", "1.0")]


def test_module_repeated_in_a_container_gets_each_index(gpu):
    @gpu.run
    def layers():
        activation, linear = nn.SiLU(), nn.Linear(WIDTH, WIDTH)
        return record_output_layers(nn.Sequential(linear, activation, linear, activation).cuda())

    assert layers == [f"model.{index}" for index in range(4)]


def test_unregistered_module_is_named_by_each_caller(gpu):
    def create_model():
        functions = [nn.SiLU()]
        callers = [UnregisteredCaller(functions) for _ in range(2)]
        return nn.Sequential(nn.Linear(WIDTH, WIDTH), *callers).cuda()

    assert gpu.run(lambda: record_output_layers(create_model())) == ["model.0", "model.1.SiLU", "model.2.SiLU"]


def test_oom_in_shared_module_names_the_failing_block(gpu):
    @gpu.with_standin(memory="1G").run
    def layers():
        activation, started_indexes = nn.Upsample(scale_factor=2), []
        model = nn.Sequential(*[nn.Sequential(nn.Identity(), activation) for _ in range(12)])
        for index, block in enumerate(model):
            block.register_forward_pre_hook(lambda *_, index=index: started_indexes.append(index))
        with suppress(torch.OutOfMemoryError), gm.record() as recording:
            model(torch.empty(1, 1, MIB, device="cuda"))
        return get_device_summary(recording)["failures"][0]["layer"], f"model.{started_indexes[-1]}.1"

    actual, expected = layers
    assert actual == expected != "model.0.1"


@pytest.mark.parametrize("raises_oom", [True, False])
def test_model_local_to_a_function_has_one_name(gpu, raises_oom):
    def build_and_train():
        network = nn.Sequential(*[nn.Linear(WIDTH, WIDTH) for _ in range(8)]).cuda()
        network(torch.empty((GIB // 8 if raises_oom else MIB) // WIDTH, WIDTH, device="cuda")).sum().backward()
        return network

    @gpu.with_standin(memory="2G").run
    def layers():
        with suppress(torch.OutOfMemoryError), gm.record() as recording:
            alias = build_and_train()  # noqa: F841 - a second name for the model
        assert bool(recording.summary()["error"]) == raises_oom
        return set(recording.to_dataframe().layer)

    assert layers - {""} == {f"network.{index}" for index in range(8)}


@pytest.mark.parametrize(("depth", "recursion_limit"), [(300, 1_000), (1_100, 4_000)])
def test_deeply_nested_model_records_saves_and_loads(gpu, tmp_path, depth, recursion_limit):
    @gpu.run
    def peak_bytes():
        sys.setrecursionlimit(recursion_limit)
        model = nn.Linear(16, 16).cuda()
        for _ in range(depth):
            model = nn.Sequential(model)
        model(torch.zeros(8, 16, device="cuda"))  # this depth works without a recording
        with gm.record() as recording:
            model(torch.zeros(8, 16, device="cuda"))
        assert (sys.getrecursionlimit(), recording.summary()["caveats"]) == (recursion_limit, [])
        recording.save(tmp_path / "deep.gpumem")
        return torch.cuda.max_memory_allocated()

    loaded = gm.load(tmp_path / "deep.gpumem")
    assert get_device_summary(loaded)["peak_allocated_bytes"] == peak_bytes
    assert "text/html" in loaded._repr_mimebundle_()
