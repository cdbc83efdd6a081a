"""Simulated peaks equal those of plain reruns, and what cannot be simulated is named."""

import pytest

from gpumem_magic.analysis.device_profile import DeviceProfile
from gpumem_magic.errors import SimulationError
from gpumem_magic.sizes import MIB
from gpumem_magic.trace.changes import Changes
from tests.support.planning import measure_peak, record_script
from tests.support.training_scripts import SCRIPTS

DEFAULT_SCRIPTS = ("resnet50", "lstm", "gan", "unet", "encoder")

TEMPLATE = """\
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint
class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding = nn.Embedding(8000, 512)
        self.blocks = nn.ModuleList(nn.TransformerEncoderLayer(512, 8, batch_first=True) for _ in range(4))
        self.head = nn.Linear(512, 8000, bias=False)
        self.head.weight = self.embedding.weight
    def forward(self, tokens):
        hidden = self.embedding(tokens)
        for block in self.blocks:
            hidden = {block_call}
        {statement}
        return self.head(hidden)
model = Model().to(torch.{dtype}).cuda()
optimizer = torch.optim.{optimizer}
tokens = torch.ones({batch_size}, {length}, dtype=torch.long, device="cuda")
for index in range(2 * {accumulation_steps}):
    with torch.autocast("cuda", torch.bfloat16, enabled={is_autocast}):
        loss = nn.functional.cross_entropy(model(tokens).flatten(0, 1), tokens.flatten())
    loss.backward()
    if (index + 1) % {accumulation_steps} == 0:
        optimizer.step()
        optimizer.zero_grad()
"""
DEFAULTS = {
    "block_call": "block(hidden)",
    "statement": "pass",
    "dtype": "float32",
    "optimizer": "AdamW(model.parameters())",
    "batch_size": 8,
    "length": 256,
    "accumulation_steps": 1,
    "is_autocast": False,
}
BLOCKS = [f"model.blocks.{index}" for index in range(4)]
CHANGES = {
    "batch size": (Changes(batch_size=32), {"batch_size": 32}),
    "accumulation": (Changes(batch_size=4, gradient_accumulation_steps=3), {"batch_size": 4, "accumulation_steps": 3}),
    "sequence length": (Changes(sequence_length=640), {"length": 640}),
    "autocast": (Changes(precision="autocast"), {"is_autocast": True}),
    "bfloat16": (Changes(precision="bfloat16"), {"dtype": "bfloat16"}),
    "checkpointing": (Changes(checkpointing=BLOCKS), {"block_call": "checkpoint(block, hidden, use_reentrant=False)"}),
    "fused": (
        Changes(batch_size=1, optimizer="fused"),
        {"batch_size": 1, "optimizer": "AdamW(model.parameters(), fused=True)"},
    ),
    "adafactor": (Changes(optimizer="adafactor"), {"optimizer": "Adafactor(model.parameters())"}),
    "sgd": (Changes(batch_size=1, optimizer="sgd"), {"batch_size": 1, "optimizer": "SGD(model.parameters())"}),
}


def format_script(**values):
    return TEMPLATE.format(**DEFAULTS | values)


def get_peak(trace):
    return DeviceProfile(trace, trace.devices[0]).peak_allocated_bytes


@pytest.fixture(scope="module")
def peaks(gpu):
    def job():
        planner = record_script(format_script()).planner
        return {
            name: (get_peak(planner.simulate(changes)), measure_peak(format_script(**values)))
            for name, (changes, values) in CHANGES.items()
        }

    return gpu.run(job)


@pytest.mark.parametrize("name", CHANGES)
def test_change_matches_rerun(peaks, name):
    simulated_bytes, measured_bytes = peaks[name]
    assert simulated_bytes == pytest.approx(measured_bytes, rel=0.02)


@pytest.mark.parametrize(
    "name", [name if name in DEFAULT_SCRIPTS else pytest.param(name, marks=pytest.mark.exhaustive) for name in SCRIPTS]
)
def test_projection_matches_unlimited_run(gpu, name):
    @gpu.with_standin(memory="80G").run
    def result():
        peak_bytes = measure_peak(SCRIPTS[name])
        recording = record_script(SCRIPTS[name], f"{peak_bytes // 2 // MIB + 500}MiB")
        return recording.trace.error, recording.planner.project().projection.peak_allocated_bytes, peak_bytes

    error, projected_bytes, measured_bytes = result
    assert error == "OutOfMemoryError"
    assert projected_bytes == pytest.approx(measured_bytes, rel=0.02)


def test_custom_kernel_is_named_with_its_line(gpu):
    @gpu.run
    def message():
        with pytest.raises(SimulationError) as raised:
            record_script(format_script(statement="address = hidden.data_ptr()")).planner.project()
        return str(raised.value)

    assert message == "train.py line 15 cannot be simulated: a custom kernel reads the address of a tensor"


def test_value_dependent_shape_is_named_with_its_line(gpu):
    @gpu.run
    def assumptions():
        script = format_script(statement="scale = hidden.abs().max().item()")
        return record_script(script).planner.project().projection.assumptions

    assert any("reads tensor values in train.py line 15" in text for text in assumptions)


def test_unreachable_loss_is_stated(gpu):
    @gpu.run
    def assumptions():
        script = format_script().replace("nn.functional.cross_entropy(", "operator.call(nn.functional.cross_entropy, ")
        return record_script(f"import operator; {script}").planner.project().projection.assumptions

    assert any("is assumed to be a cross-entropy" in text for text in assumptions)


def test_unrelated_variables_do_not_prevent_a_simulation(gpu):
    variables = "import io, threading; others = [io.StringIO(), threading.local(), iter([1]), {1: int}]"

    @gpu.run
    def result():
        recording = record_script(f"{variables}; first, second, third, *_ = others; {format_script()}")
        return recording.trace.warnings, recording.planner.step.batch_size

    assert result == ([], 8)


def test_leak_is_not_attributed_to_the_step(gpu):
    @gpu.run
    def projection():
        script = format_script(accumulation_steps=1).replace("range(2 * 1)", "range(100)")
        script = script.replace("for index", "results = []\nfor index") + "    results.append(model(tokens).detach())\n"
        return record_script(script, "3GiB").planner.project().projection

    assert projection.unexplained_bytes > projection.peak_allocated_bytes / 3
