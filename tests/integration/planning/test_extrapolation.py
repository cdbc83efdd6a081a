"""The projection of a step that cannot be simulated brackets the peak of a rerun without a limit."""

from gpumem_magic.analysis.device_profile import create_profiles
from gpumem_magic.analysis.projection import extrapolate_projection
from tests.support.planning import measure_peak, record_script

SCRIPT = """\
import torch
from torch import nn
model = nn.TransformerEncoder(nn.TransformerEncoderLayer(256, 8, batch_first=True), 12).cuda()
optimizer = torch.optim.AdamW(model.parameters())
for batch_size in {batch_sizes}:
    loss = model(torch.randn(batch_size, 512, 256, device="cuda")).mean()
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
"""


def extrapolate_script(script, limit):
    return extrapolate_projection(create_profiles(record_script(script, limit).trace)[0], "a custom kernel")


def compare_with_rerun(script):
    return extrapolate_script(script, "2GiB"), measure_peak(script)


def test_rerun_peak_is_within_margin_after_oom_in_first_step(gpu):
    projection, expected_bytes = gpu.run(lambda: compare_with_rerun(SCRIPT.format(batch_sizes=[32])))
    assert 0 <= expected_bytes - projection.peak_allocated_bytes <= projection.margin_bytes < expected_bytes / 4
    assert "of the 12 in model.layers" in projection.assumptions[0]
    assert "Gradients and optimizer state are not included" in projection.assumptions[-1]


def test_rerun_peak_is_within_margin_after_oom_in_later_step(gpu):
    projection, expected_bytes = gpu.run(lambda: compare_with_rerun(SCRIPT.format(batch_sizes=[2, 32])))
    assert 0 <= expected_bytes - projection.peak_allocated_bytes <= projection.margin_bytes < expected_bytes / 4
    assert "Gradients take" in projection.assumptions[-1]


def test_oom_in_first_block_has_only_the_obstacle(gpu):
    projection = gpu.run(lambda: extrapolate_script(SCRIPT.format(batch_sizes=[512]), "2GiB"))
    assert (projection.peak_allocated_bytes, projection.assumptions) == (None, [])
    assert projection.obstacle == "a custom kernel"
