"""Runs in sampling mode, compared with PyTorch's counters and with the same run in full detail."""

import random
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch import nn

import gpumem_magic as gm
from gpumem_magic.analysis.detailed_steps import get_detailed_step_mask
from gpumem_magic.analysis.step_counters import UNKNOWN, get_step_counters
from gpumem_magic.backends.pytorch.cuda import counter_sampler, event_source
from gpumem_magic.capture.session import Session
from tests.support.findings import (
    Encoder,
    create_batch,
    get_alarm_causes,
    get_finding,
    parse_number_after,
    run_train_step,
)
from tests.support.helpers import MIB, allocate_mib, get_device_summary, get_profile


def lower_sampling_thresholds():
    """Make a few hundred steps count as a long run."""
    event_source.FULL_DETAIL_ALLOCATIONS, event_source.MIN_BUFFER_CAPACITY = 1_000, 1_000
    event_source._SECONDS_BETWEEN_CHECKS, counter_sampler._ROWS_PER_MERGE = 0, 50


def record_training(lengths, *, after_step=lambda _step, _loss: None, **options):
    """Return the recording, and `memory_allocated()` after each optimizer step."""
    lower_sampling_thresholds()
    model = Encoder(depth=2).cuda()
    optimizer, end_bytes = torch.optim.AdamW(model.parameters()), []
    optimizer.register_step_post_hook(lambda *_: end_bytes.append(torch.cuda.memory_allocated()))
    with suppress(torch.OutOfMemoryError), gm.record(**options) as recording:
        for step, length in enumerate(lengths, 1):
            after_step(step, run_train_step(model, optimizer, create_batch(sequence_length=length)))
    return recording, end_bytes


def generate_lengths(step_count, length_by_step=None):
    """Return a random sequence length for each step that `length_by_step` does not set."""
    generator = random.Random(2)
    return [(length_by_step or {}).get(step, generator.randrange(60, 200)) for step in range(1, step_count + 1)]


OUTLIER_LENGTHS = generate_lengths(300, {170: 900, 230: 700})


@pytest.fixture(
    scope="module",
    params=[
        pytest.param((True, ""), id="reset"),
        pytest.param((False, ""), id="default", marks=pytest.mark.exhaustive),
        pytest.param((False, "expandable_segments:True"), id="expandable", marks=pytest.mark.exhaustive),
        pytest.param((True, "expandable_segments:True"), id="reset-expandable", marks=pytest.mark.exhaustive),
    ],
)
def outlier_runs(gpu, request):
    """The same run in sampling mode and with `full=True`. The code may reset the peak counters after each step."""
    resets_peaks, settings = request.param

    def record(*, full):
        torch._C._accelerator_setAllocatorSettings(settings)
        after_step = (lambda *_: torch.cuda.reset_peak_memory_stats()) if resets_peaks else lambda *_: None
        recording, end_bytes = record_training(OUTLIER_LENGTHS, after_step=after_step, full=full)
        return SimpleNamespace(
            summary=recording.summary(),
            device=get_profile(recording).device,
            expected_end_bytes=end_bytes,
            text=str(recording),
            fit=dict(recording.fit("T4")),
        )

    return gpu.run(lambda: record(full=False)), gpu.run(lambda: record(full=True))


def test_first_last_and_peak_steps_are_detailed(outlier_runs):
    sampled, reference = outlier_runs
    is_detailed = get_detailed_step_mask(sampled.device)
    assert get_detailed_step_mask(reference.device).all()
    assert is_detailed[[0, 5, 169, 298, 299]].all()
    assert is_detailed.sum() < 80
    assert "In this long run, steps 1–" in sampled.text


def test_replay_of_detailed_steps_matches_full_run(outlier_runs):
    sampled, reference = outlier_runs
    assert "The replay covers steps 1–" in sampled.fit["message"]
    assert sampled.fit["smallest_card_bytes"] == pytest.approx(reference.fit["smallest_card_bytes"], rel=0.1)


def test_every_step_has_shape_and_end_bytes(outlier_runs):
    sampled, _ = outlier_runs
    steps = sampled.device.steps
    shapes = [sampled.device.input_shapes[index] for index in steps.input_shapes]
    assert shapes == [f"16×{length}×256" for length in OUTLIER_LENGTHS]
    assert steps.end_allocated_bytes.tolist() == pytest.approx(sampled.expected_end_bytes, abs=2 * MIB)


def test_peak_breakdown_matches_full_run(outlier_runs):
    sampled, reference = (run.summary["devices"][0] for run in outlier_runs)
    for key in ("steps", "peak_allocated_bytes", "peak_reserved_bytes", "end_allocated_bytes"):
        assert sampled[key] == reference[key]
    for key in ("step", "allocated_bytes", "by_category", "by_layer"):
        assert sampled["at_peak"][key] == reference["at_peak"][key]


def test_outlier_step_is_reported(outlier_runs):
    summary = outlier_runs[0].summary
    assert get_alarm_causes(summary["findings"]) == ["outlier_step"]
    assert (summary["findings"][0]["step"], summary["caveats"]) == (170, [])


def test_healthy_run_has_no_alarm(gpu):
    findings = gpu.with_standin(memory="2G").run(
        lambda: record_training(generate_lengths(150))[0].summary()["findings"]
    )
    assert get_alarm_causes(findings) == []


def test_late_oom_has_step_and_layer(gpu):
    machine, lengths = gpu.with_standin(memory="2G"), generate_lengths(120, {110: 9000})
    sampled = machine.run(lambda: record_training(lengths)[0].summary())
    reference = machine.run(lambda: record_training(lengths, full=True)[0].summary())
    assert len(sampled["devices"][0]["detailed_steps"]) > 1  # sampling mode began before the OOM
    for key in ("step", "layer", "requested_bytes", "allocated_bytes", "by_layer"):
        assert sampled["devices"][0]["failures"][-1][key] == reference["devices"][0]["failures"][-1][key]
    assert sampled["findings"][0]["cause"] == "outlier_step"


@pytest.mark.parametrize("step_interval", [1, pytest.param(40, marks=pytest.mark.exhaustive)])
def test_leak_rate_is_measured_from_counters(gpu, step_interval):
    @gpu.run
    def result():
        history = []

        def leak_memory(step, _loss):
            if step % step_interval == 0:
                history.append(torch.empty(step_interval * MIB // 4, device="cuda"))

        recording, _ = record_training([32] * 400, after_step=leak_memory)
        return recording.summary()["findings"], int(get_detailed_step_mask(get_profile(recording).device).sum())

    findings, detailed_step_count = result
    leak = get_finding(findings, "leak")
    assert parse_number_after("grows by", leak["message"]) == pytest.approx(MIB, rel=0.2)
    assert leak["saves_bytes"] == pytest.approx(400 * MIB, rel=0.2)
    assert detailed_step_count < (40 if step_interval == 1 else 120)


@pytest.mark.parametrize("leak_mib", [0, pytest.param(2, marks=pytest.mark.exhaustive)])
def test_step_counters_match_pytorch(gpu, leak_mib):
    @gpu.run
    def result():
        lower_sampling_thresholds()
        model, history, expected = Encoder(depth=2).cuda(), [], []
        optimizer = torch.optim.AdamW(model.parameters())

        def read_counters(*_):
            expected.append(
                (torch.cuda.memory_allocated(), torch.cuda.max_memory_allocated(), torch.cuda.max_memory_reserved())
            )

        optimizer.register_step_post_hook(read_counters)
        with gm.record() as recording:
            for length in [128] * 300 if leak_mib else generate_lengths(300):
                torch.cuda.reset_peak_memory_stats()
                history.append(allocate_mib(leak_mib))
                run_train_step(model, optimizer, create_batch(sequence_length=length))
        profile = get_profile(recording)
        return get_step_counters(profile), ~get_detailed_step_mask(profile.device), np.array(expected).T

    counters, is_counters_only, (end_bytes, peak_bytes, reserved_bytes) = result
    assert is_counters_only.sum() > 200
    has_peak = counters.peak_bytes != UNKNOWN
    is_new_peak = peak_bytes > np.append(0, np.maximum.accumulate(peak_bytes)[:-1])
    assert has_peak[is_new_peak].all()
    assert has_peak.all() == bool(leak_mib)
    for actual, expected in (
        (counters.peak_bytes[has_peak & is_counters_only], peak_bytes[has_peak & is_counters_only]),
        (counters.min_end_bytes[is_counters_only], end_bytes[is_counters_only]),
        (counters.min_reserved_bytes[is_counters_only], reserved_bytes[is_counters_only]),
    ):
        assert actual.tolist() == expected.tolist()


def test_reserved_peak_survives_empty_cache(gpu):
    @gpu.run
    def result():
        history, expected = [], []

        def allocate_and_release(step, _loss):
            history.append(allocate_mib(12))
            allocate_mib(200 + step * 2)
            expected.append(torch.cuda.memory_reserved())
            torch.cuda.empty_cache()

        recording, _ = record_training([32] * 150, after_step=allocate_and_release)
        profile = get_profile(recording)
        return (
            get_step_counters(profile).max_reserved_bytes[100],
            expected[99],
            get_detailed_step_mask(profile.device)[100],
        )

    reserved_bytes, expected_bytes, is_detailed = result
    assert (reserved_bytes, is_detailed) == (expected_bytes, False)


# With the larger buffer, the detailed steps alone show the leak.
@pytest.mark.parametrize("buffer_capacity", [1_000, pytest.param(15_000, marks=pytest.mark.exhaustive)])
def test_leak_starting_in_counters_only_range(gpu, buffer_capacity):
    @gpu.run
    def result():
        history = []

        def leak(step, _loss):
            event_source.MIN_BUFFER_CAPACITY = buffer_capacity
            if step > 250:
                history.append(allocate_mib(2))

        recording, _ = record_training([32] * 400, after_step=leak)
        table = recording.to_dataframe()
        leaked = table[table.freed.isna() & (table.requested_bytes == 2 * MIB) & (table.category == "other")]
        return recording.summary()["findings"], len(leaked), leaked.step.dropna().tolist()

    findings, block_count, known_steps = result
    assert parse_number_after("grows by", get_finding(findings, "leak")["message"]) == pytest.approx(2 * MIB, rel=0.05)
    assert block_count == 150
    assert 0 < len(known_steps) == len(set(known_steps)) < 50  # each step leaked one block


class SkippingEncoder(Encoder):
    """Skips one of its identical blocks."""

    skipped_index = 0

    def forward(self, x):
        for index, layer in enumerate(self.blocks):
            x = x if index == self.skipped_index else layer(x)
        return self.head(x)


def exhaust_memory(_gradient):
    torch.cuda.empty_cache()
    torch.cuda.set_per_process_memory_fraction(0.0)


@pytest.mark.parametrize(
    "scenario", [pytest.param("variable_length", marks=pytest.mark.exhaustive), "checkpointed", "oom", "changed"]
)
def test_backward_layers_are_inferred_without_hooks(gpu, scenario):
    def record_layers(*, full):
        lower_sampling_thresholds()
        model = (
            SkippingEncoder(3) if scenario == "changed" else Encoder(2, use_checkpointing=scenario == "checkpointed")
        ).cuda()
        optimizer = torch.optim.AdamW(model.parameters())
        with suppress(torch.OutOfMemoryError), gm.record(full=full) as recording:
            for step, length in enumerate(generate_lengths(60, {1: 200}), 1):
                model.skipped_index, x = step // 60, create_batch(sequence_length=length).requires_grad_()
                if scenario == "oom" and step == 60:
                    model.head.weight.register_hook(exhaust_memory)
                run_train_step(model, optimizer, x)
                had_hooks = Session._shared.recorders[0]._tracker.hook_policy.should_hook_layers
        table, oom_events = recording.to_dataframe(), get_device_summary(recording)["failures"]
        assert bool(oom_events) == (scenario == "oom")
        last_backward = table[(table.step == 60) & (table.phase == "backward")]
        return [*last_backward.layer, *(oom_event["layer"] for oom_event in oom_events)], had_hooks

    (sampled, had_hooks), (reference, _) = (gpu.run(partial(record_layers, full=full)) for full in (False, True))
    assert not had_hooks
    assert len(set(reference)) > 3
    assert all(actual in (expected, "model") for actual, expected in zip(sampled, reference, strict=True))
    assert (sampled == reference) == (scenario != "changed")


def test_inference_loop_is_bounded_and_keeps_marks(gpu):
    @gpu.run
    def result():
        lower_sampling_thresholds()
        model = nn.Sequential(*(nn.Linear(256, 256) for _ in range(20))).cuda()
        with gm.record() as recording, torch.no_grad():
            for step in range(1, 2001):
                if step == 1000:
                    gm.mark("middle")
                model(torch.ones(5000 if step == 1234 else 100, 256, device="cuda"))
        device = get_profile(recording).device
        marked_step = (device.steps.end_event <= device.marks[0].event).sum() + 1
        return get_device_summary(recording), torch.cuda.max_memory_allocated(), len(device.sampled_events), marked_step

    summary, peak_bytes, event_count, marked_step = result
    assert (summary["steps"], summary["at_peak"]["step"], summary["at_peak"]["allocated_bytes"]) == (
        2000,
        1234,
        peak_bytes,
    )
    assert event_count < 10_000
    assert marked_step == pytest.approx(1000, abs=2)


def test_threads_sharing_model_keep_peak_layers(gpu):
    @gpu.run
    def result():
        lower_sampling_thresholds()
        model = nn.Sequential(nn.Linear(256, 1024), nn.Linear(1024, 256)).cuda()
        run_inference = torch.no_grad()(lambda batch_size: model(torch.ones(batch_size, 256, device="cuda")).shape)
        with gm.record() as recording, ThreadPoolExecutor(4) as pool:
            list(pool.map(run_inference, [64] * 2000 + [100_000]))
        return recording.summary(), torch.cuda.max_memory_allocated()

    summary, peak_bytes = result
    assert summary["devices"][0]["peak_allocated_bytes"] == peak_bytes
    assert summary["devices"][0]["at_peak"]["by_layer"]["model.0"] >= 100_000 * 1024 * 4
    assert not any("Error" in warning for warning in summary["caveats"])


def test_killed_kernel_leaves_partial_recording(gpu, tmp_path):
    with gpu.start_kernel(tmp_path) as kernel:
        kernel.run("import torch, gpumem_magic.autosave\ngpumem_magic.autosave.INITIAL_INTERVAL_S = 0.2")
        kernel.run("model = torch.nn.Linear(64, 64).cuda()")
        kernel.client.execute("%%gpumem --save run.gpumem\nwhile True: model(model.weight).sum().backward()")
        deadline = time.monotonic() + 120
        while not (tmp_path / "run.gpumem").exists() and time.monotonic() < deadline:
            time.sleep(0.05)
    summary = gm.load(tmp_path / "run.gpumem").summary()
    assert summary["devices"][0]["at_peak"]["by_layer"]["model"] > 0
    assert summary["caveats"] == ["This recording was saved during the run, so its end is missing."]
