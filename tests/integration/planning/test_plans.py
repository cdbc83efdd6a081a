"""The code of a plan, applied as written, fits the GPU that the script failed on."""

import pytest
import torch

from gpumem_magic.sizes import GIB, MIB
from tests.support.planning import apply_code, execute_script, measure_peak, record_script
from tests.support.training_scripts import SCRIPTS, create_language_script, create_trainer_script, format_model

SMALL_LLAMA = format_model(
    "Llama", hidden_size=512, intermediate_size=1024, num_hidden_layers=3, num_attention_heads=8, vocab_size=32000
)
LONG_PROMPT = SMALL_LLAMA + "tokens = torch.ones(1, 16384, dtype=torch.long, device='cuda')\n"
CLASSIFIER = """\
import torch
from torch import nn
torch.manual_seed(0)
model = nn.Sequential(*(nn.Sequential(nn.Linear(256, 1024), nn.GELU(), nn.Linear(1024, 256)) for _ in range(6))).cuda()
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
inputs, labels = torch.randn(32768, 256).cuda(), torch.randint(256, (32768,)).cuda()
for step in range(2):
    logits = model(inputs)
    loss = nn.functional.cross_entropy(logits, labels)
    optimizer.zero_grad(); loss.backward()
    torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    optimizer.step()
    accuracy = (logits.argmax(1) == labels).float().mean()
"""
# Each case has a script, the GPU's size, and changes that some plan must have.
CASES = {
    "own loop": (CLASSIFIER, "1700MiB", {"batch_size", "checkpointing", "precision"}),
    "batch size 1": (create_language_script(SMALL_LLAMA, 1, 8192), "4000MiB", {"chunked_loss"}),
    "trainer": (create_trainer_script(SMALL_LLAMA, 8, 1024), "3GiB", {"gradient_accumulation_steps"}),
    "inference": (LONG_PROMPT + "logits = model(tokens).logits[:, -1]\n", "1100MiB", {"no_grad"}),
    "weights": (SMALL_LLAMA.replace("32000", "256000"), "1GiB", {"precision"}),
    "moved weights": (
        "import torch\nmodel = torch.nn.Embedding(1 << 18, 1024, device='meta')\nmodel.to_empty(device='cuda')\n",
        "1GiB",
        {"precision"},
    ),
    "several backward passes": (SCRIPTS["gan"], "2900MiB", set()),
}
EXHAUSTIVE_CASES = {
    "lightning": (SCRIPTS["lightning vit"], "3GiB", {"gradient_accumulation_steps"}),
    "generate": (SCRIPTS["generate"], "2GiB", {"prefill_chunk_size"}),
    "peft": (SCRIPTS["qwen2 lora trainer"], "2500MiB", {"checkpointing"}),
}


def plan_and_rerun(script, limit):
    recording = record_script(script, limit)
    assert recording.trace.error == "OutOfMemoryError"
    plans = [plan for plan in recording.planner.plan().plans if not plan.changes.allocator_settings]
    return [(plan, measure_peak(apply_code(script, plan.code), limit)) for plan in plans]


@pytest.mark.parametrize(
    "name", [*CASES, *(pytest.param(name, marks=pytest.mark.exhaustive) for name in EXHAUSTIVE_CASES)]
)
def test_every_plan_fits_when_applied(gpu, name):
    script, limit, expected_keys = (CASES | EXHAUSTIVE_CASES)[name]
    results = gpu.run(lambda: plan_and_rerun(script, limit))
    assert results
    assert {key for plan, _ in results for key in plan.changes.to_dict()} >= expected_keys
    for plan, measured_bytes in results:
        assert plan.peak_allocated_bytes == pytest.approx(measured_bytes, rel=0.02), plan.code


def test_old_gpu_gets_float16_with_a_scaler(gpu):
    results = gpu.with_standin(capability="7.5").run(lambda: plan_and_rerun(CLASSIFIER, "1700MiB"))
    ((plan, measured_bytes),) = [result for result in results if result[0].changes.precision]
    assert "torch.float16" in plan.code
    assert "scaler.unscale_(optimizer)" in plan.code
    assert plan.peak_allocated_bytes == pytest.approx(measured_bytes, rel=0.02)


def test_plans_that_keep_the_numerics_give_the_same_weights(gpu):
    """The edited scripts run on the CPU, where values are real."""

    @gpu.run
    def differences():
        def train_on_cpu(script):
            variables = execute_script(script.replace(".cuda()", "").replace("32768", "16400").replace("1024", "16"))
            return torch.cat(
                [variables["accuracy"][None], *(each.flatten() for each in variables["model"].parameters())]
            )

        plans = record_script(CLASSIFIER, "1700MiB").planner.plan().plans
        expected = train_on_cpu(CLASSIFIER)
        return [
            (train_on_cpu(apply_code(CLASSIFIER, plan.code)) - expected).abs().max().item()
            for plan in plans
            if not plan.changes_numerics
        ]

    assert len(differences) >= 2
    assert max(differences) < 1e-6


def test_masked_code_says_so(gpu):
    script = CLASSIFIER.replace(
        "cross_entropy(logits, labels)", "cross_entropy(logits, labels) * len('/home/alice/data')"
    )
    code = gpu.run(lambda: record_script(script, "1700MiB").planner.plan().plans[0].code)
    assert "alice" not in code
    assert code.endswith("keep your own values.")


def test_gan_is_not_split_into_micro_batches(gpu):
    """The generator's gradient would not reach it through reassembled outputs."""
    plans = gpu.run(lambda: record_script(SCRIPTS["gan"], "1500MiB").planner.plan().plans)
    assert [plan.code for plan in plans if plan.changes.batch_size] == []


def test_without_a_plan_a_sufficient_gpu_is_named(gpu):
    script = "import torch\nwith torch.device('cuda'):\n    model = torch.nn.Embedding(1 << 21, 1024)\n"
    plan_set = gpu.run(lambda: record_script(script, "2GiB").planner.plan())
    assert plan_set.plans == []
    assert "The model needs 8.00 GiB" in plan_set.message
    assert "fits the RTX 3060" in plan_set.message


def test_largest_batch_fits_and_a_larger_one_fails(gpu):
    @gpu.run
    def peaks():
        script = CLASSIFIER.replace("32768", "{0}")
        batch_size = record_script(script.format(1024), "2GiB").planner.find_largest("batch_size")
        return [measure_peak(script.format(size), "2GiB") for size in (batch_size, batch_size * 5 // 4)]

    assert peaks[0] > GIB + 300 * MIB
    assert peaks[1] is None
