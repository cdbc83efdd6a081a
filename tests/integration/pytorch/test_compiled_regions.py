"""Layers within the regions of torch.compile, compared with the same model in eager mode."""

import sys

import pytest
import torch
from torch import nn

import gpumem_magic as gm
from gpumem_magic.backends.pytorch.tracking.compiled_regions import COMPILER_LAYER
from tests.support.helpers import MIB, get_device_summary, get_profile

ROW_COUNT = 4096
COMPILED_MODES = ["wrapped", "in_place", "already_compiled"]


class TiedLanguageModel(nn.Module):
    """Each layer's output has a distinct size, and the head is tied to the embedding."""

    def __init__(self):
        super().__init__()
        self.embed, self.head = nn.Embedding(1536, 128), nn.Linear(128, 1536, bias=False)
        self.body = nn.Sequential(nn.Linear(128, 512), nn.Linear(512, 768), nn.Linear(768, 128))
        self.head.weight = self.embed.weight

    def forward(self, tokens):
        return self.head(self.body(self.embed(tokens)))


def record_training(model, call_model):
    optimizer = torch.optim.SGD(model.parameters())
    with gm.record() as recording:
        for _ in range(2):
            call_model(torch.zeros(ROW_COUNT, dtype=torch.long, device="cuda")).sum().backward()
            optimizer.step()
    table = recording.to_dataframe()
    large_rows = table[(table.step == 2) & (table.requested_bytes >= 2 * MIB) & (table.category != "workspace")]
    forward_rows = large_rows[large_rows.phase == "forward"]
    return {
        "outputs": sorted(zip(forward_rows.layer, forward_rows.requested_bytes, strict=True)),
        "input_shapes": set(get_profile(recording).device.input_shapes),
        "step_count": get_device_summary(recording)["steps"],
        "backward_layers": set(large_rows[large_rows.phase == "backward"].layer),
        "layers": set(table.layer),
    }


@pytest.fixture(scope="module")
def runs(gpu, tmp_path_factory):
    cache_directory = str(tmp_path_factory.mktemp("inductor"))

    @gpu.with_variables(TORCHINDUCTOR_CACHE_DIR=cache_directory, TORCHINDUCTOR_COMPILE_THREADS="1").run
    def results():
        model = TiedLanguageModel().cuda()
        by_mode = {"eager": record_training(model, model), "wrapped": record_training(model, torch.compile(model))}
        model.compile()
        by_mode |= {mode: record_training(model, model) for mode in ("in_place", "already_compiled")}
        generated_modules = [module for name, module in sys.modules.items() if "compile_tasks." in name]
        codes = [module.call.__code__ for module in generated_modules if hasattr(module, "call")]
        return by_mode | {"has_callback": [any(map(callable, code.co_consts)) for code in codes]}

    return results


@pytest.mark.parametrize("mode", COMPILED_MODES)
def test_forward_layers_match_eager_mode(runs, mode):
    assert len(runs["eager"]["outputs"]) == 5
    for key in ("outputs", "input_shapes", "step_count"):
        assert runs[mode][key] == runs["eager"][key]


@pytest.mark.parametrize("mode", COMPILED_MODES)
def test_backward_pass_belongs_to_the_region(runs, mode):
    assert runs[mode]["backward_layers"] - {""} == {"model"}


def test_compiler_layer_appears_only_while_compiling(runs):
    assert COMPILER_LAYER in runs["wrapped"]["layers"]
    assert COMPILER_LAYER not in runs["already_compiled"]["layers"]


def test_generated_code_is_restored(runs):
    assert set(runs["has_callback"]) == {False}


def test_compiled_optimizer_has_state_and_ends_a_step(gpu):
    @gpu.with_variables(TORCHINDUCTOR_COMPILE_THREADS="1").run
    def result():
        def train_with_accumulation():
            model = nn.Linear(2048, 2048, bias=False).cuda()
            optimizer = torch.optim.Adam(model.parameters())
            compiled_step = torch.compile(optimizer.step)
            for index in range(6):
                model(torch.ones(ROW_COUNT * index, 2048, device="cuda")).sum().backward()
                if index % 2:
                    compiled_step()
            return sum(tensor.nbytes for tensor in optimizer.state[model.weight].values())

        with gm.record() as recording:
            state_bytes = train_with_accumulation()
        return get_device_summary(recording), state_bytes

    summary, state_bytes = result
    assert summary["steps"] == 3
    assert summary["at_peak"]["by_category"]["optimizer"] == pytest.approx(state_bytes, abs=512)
