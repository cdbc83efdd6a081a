"""Each OOM cause on the real allocator, with a similar control run that has no alarm."""

import platform
import random
import re

import psutil
import pytest
import torch

import gpumem_magic as gm
from gpumem_magic.sizes import format_bytes
from tests.support.findings import (
    Encoder,
    create_batch,
    create_wide_model,
    get_alarm_causes,
    parse_number_after,
    record_findings,
    run_train_step,
)
from tests.support.helpers import GIB, MIB, allocate_mib


def record_training(machine, shapes, *, limit=None, **model_options):
    def record():
        model = Encoder(**model_options).cuda()
        optimizer = torch.optim.AdamW(model.parameters())
        return record_findings(
            lambda: [run_train_step(model, optimizer, create_batch(*shape)).shape for shape in shapes], limit=limit
        )

    return machine.run(record)


def record_allocations(block_count, mib=100, device="cuda"):
    return record_findings(lambda: [allocate_mib(mib, device) for _ in range(block_count)])


def test_oversized_batch_is_a_working_set_that_is_too_big(gpu):
    findings = record_training(gpu.with_standin(memory="2G"), [(256, 128)] * 2, depth=8)
    assert get_alarm_causes(findings) == ["working_set_too_big"]
    assert [finding["saves_bytes"] for finding in findings] == [None]


@pytest.mark.parametrize(("batch_size", "use_checkpointing"), [(32, False), (256, True)])
def test_smaller_batch_or_checkpointing_avoids_the_oom(gpu, batch_size, use_checkpointing):
    machine, shapes = gpu.with_standin(memory="2G"), [(batch_size, 128)] * 2
    assert get_alarm_causes(record_training(machine, shapes, depth=8, use_checkpointing=use_checkpointing)) == []


def test_limit_counts_as_gpu_size_and_not_as_cap(gpu):
    assert get_alarm_causes(record_training(gpu, [(256, 128)] * 2, depth=8, limit="2GB")) == ["working_set_too_big"]


def test_optimizer_oom_is_fixed_by_fused(gpu):
    def record_step(fused):
        model = create_wide_model(6144)
        optimizer = torch.optim.Adam(model.parameters(), fused=fused)
        return record_findings(lambda: run_train_step(model, optimizer, torch.zeros(8, 6144, device="cuda")))

    machine = gpu.with_standin(memory="2400M")
    findings = machine.run(lambda: record_step(None))
    assert get_alarm_causes(findings) == ["working_set_too_big"]
    assert get_alarm_causes(machine.run(lambda: record_step(True))) == []


def test_unintended_broadcast_has_its_line_and_shape(gpu):
    def record_step(target_shape):
        model = torch.nn.Linear(8, 1).cuda()

        def run_step():
            error = model(torch.zeros(200_000, 8, device="cuda")) - torch.zeros(target_shape, device="cuda")
            error.mean().backward()

        return record_findings(run_step)

    finding = gpu.run(lambda: record_step((200_000,)))[0]
    assert (finding["cause"], finding["step"]) == ("too_large_for_card", 1)
    assert "error = model(" in finding["message"]
    assert "200000×200000 float32" in finding["message"]
    assert get_alarm_causes(gpu.run(lambda: record_step((200_000, 1)))) == []


@pytest.mark.parametrize(
    ("option", "expected"), [("other", "process 4190001 (other-process)"), ("graphics", "display")]
)
def test_other_process_is_named_with_its_gpu_and_size(gpu, option, expected):
    def record(usage):
        return gpu.with_standin(gpus=2, memory="4G", **{option: usage}).run(
            lambda: record_allocations(20, device="cuda:1")
        )

    (finding,) = record("0,3G")
    assert (finding["cause"], finding["device"], finding["saves_bytes"]) == ("other_process", "cuda:1", 3 * GIB)
    assert expected in finding["message"]
    assert record("3G,0") == []


@pytest.mark.parametrize("nvml", ["wddm", "container"])
def test_other_process_is_found_without_nvml_sizes(gpu, nvml):
    findings = gpu.with_standin(memory="8G", other="6G", nvml=nvml).run(lambda: record_allocations(30))
    assert get_alarm_causes(findings) == ["other_process"]


def test_memory_fraction_is_a_cap(gpu):
    def record(fraction):
        torch.cuda.set_per_process_memory_fraction(fraction)
        return record_allocations(30)

    assert get_alarm_causes(gpu.with_standin().run(lambda: record(0.1))) == ["cap"]
    assert gpu.with_standin().run(lambda: record(0.3)) == []


def test_driver_failure_is_not_cap_or_fragmentation(gpu):
    def record():
        platform.system = lambda: "Windows"
        torch.cuda.set_per_process_memory_fraction(1.0)
        return record_allocations(30, mib=198)

    (finding,) = gpu.with_standin(memory="24G", refuse_beyond="4G", nvml="wddm").run(record)
    assert finding["cause"] == "driver_refused_with_free_memory"
    commit_limit = format_bytes(psutil.virtual_memory().total + psutil.swap_memory().total)
    for expected in ("not fragmentation", "max_split_size_mb cannot help", f"commit limit is {commit_limit}"):
        assert expected in finding["message"]
    assert gpu.with_standin(memory="24G", nvml="wddm").run(record) == []


def fragment_memory():
    blocks = []
    for _ in range(15):
        allocate_mib(100)
        blocks.append(torch.empty(2 * MIB, dtype=torch.uint8, device="cuda"))
        blocks.append(allocate_mib(98))
    del blocks[1::2]
    allocate_mib(600)


@pytest.fixture(scope="module")
def fragmentation_finding(gpu):
    (finding,) = gpu.with_standin(memory="2G").run(lambda: record_findings(fragment_memory))
    return finding


def test_fragmentation_names_the_pinning_blocks(fragmentation_finding):
    message = fragmentation_finding["message"]
    assert fragmentation_finding["cause"] == "fragmentation"
    assert parse_number_after("largest free block was", message) == 98 * MIB
    assert "15 live blocks totalling 30.0 MiB keep 1.44 GiB" in message
    assert "blocks.append(torch.empty(2" in message


def test_recommended_setting_fixes_fragmentation(gpu, fragmentation_finding):
    name, value = re.search(r"(\w+_CONF)=(\S+)", fragmentation_finding["fix"]).groups()
    machine = gpu.with_standin(memory="2G").with_variables(**{name: value})
    assert machine.run(lambda: record_findings(fragment_memory)) == []


def list_causes(recording):
    """Omit other processes, which a real GPU can have."""
    findings = recording.summary()["findings"]
    return [(finding["cause"], finding["severity"]) for finding in findings if finding["cause"] != "other_process"]


def test_host_oom_is_not_a_gpu_oom(gpu):
    @gpu.run
    def causes():
        with pytest.raises(RuntimeError), gm.record() as recording:  # noqa: PT012
            allocate_mib(1)
            torch.empty(1 << 46, dtype=torch.uint8)
        return list_causes(recording)

    assert causes == [("host_ram", "error")]


def test_caught_oom_is_only_a_note(gpu):
    @gpu.run
    def causes():
        with gm.record() as recording, pytest.raises(torch.OutOfMemoryError):
            allocate_mib(1 << 20)
        return list_causes(recording)

    assert causes == [("not_fatal_warning", "info")]


@pytest.fixture(scope="module")
def typical_shapes():
    rng = random.Random(1)
    return [(16, rng.randrange(100, 400)) for _ in range(40)]


@pytest.fixture(scope="module")
def long_batch_findings(gpu, typical_shapes):
    return record_training(gpu.with_standin(memory="2G"), [*typical_shapes, (16, 2600)])


def test_rare_long_batch_is_the_root_cause(long_batch_findings):
    finding, *other_findings = long_batch_findings
    assert (finding["cause"], finding["severity"], finding["step"]) == ("outlier_step", "error", 41)
    assert "leak" not in get_alarm_causes(other_findings)
    for expected in ("16×2600×256", "blocks.*", "nothing leaks"):
        assert expected in finding["message"]


def test_typical_lengths_have_no_alarm(gpu, typical_shapes):
    assert get_alarm_causes(record_training(gpu.with_standin(memory="2G"), typical_shapes)) == []


def test_leak_causes_an_oom_near_the_predicted_step(gpu):
    def record(step_count):
        model, history = Encoder(depth=1).cuda(), []
        optimizer = torch.optim.SGD(model.parameters())

        def train():
            for _ in range(step_count):
                run_train_step(model, optimizer, create_batch())
                history.append(model(create_batch()).mean())

        return record_findings(train)

    machine = gpu.with_standin(memory="2G")
    warning, (error, *other_findings) = machine.run(lambda: record(10))[0], machine.run(lambda: record(500))
    assert (warning["cause"], warning["severity"], warning["holder"]) == ("leak", "warning", "history")
    assert (error["cause"], error["severity"], error["holder"]) == ("leak", "error", "history")
    assert "outlier_step" not in get_alarm_causes(other_findings)
    assert 10 + parse_number_after("out of memory in about", warning["message"]) == pytest.approx(
        error["step"], rel=0.1
    )


@pytest.mark.skipif(torch.__version__ < "2.16", reason="needs expandable_segments_reserve")
@pytest.mark.parametrize(
    ("option", "expected"),
    [
        (",expandable_segments_reserve:2G", ("segment_reserve",) * 2),
        pytest.param(",expandable_segments_reserve:0.25", ("segment_reserve",) * 2, marks=pytest.mark.exhaustive),
        ("", None),
    ],
)
def test_request_above_segment_reserve_names_the_setting(gpu, option, expected):
    @gpu.with_standin(memory="8G").with_variables(PYTORCH_CUDA_ALLOC_CONF=f"expandable_segments:True{option}").run
    def causes():
        try:
            with gm.record() as recording:
                allocate_mib(3072)
        except torch.OutOfMemoryError as error:
            return recording.summary()["findings"][0]["cause"], gm.explain(str(error))["cause"]
        return None

    assert causes == expected
