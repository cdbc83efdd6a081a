"""Properties of the replay for random request sequences."""

from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from gpumem_magic import Recording, load
from gpumem_magic.analysis.device_profile import DeviceProfile
from gpumem_magic.analysis.replay import extrapolation
from gpumem_magic.analysis.replay.fit import check_fit
from gpumem_magic.analysis.replay.replayed_device import build_replayed_device
from gpumem_magic.builder.trace_builder import TraceBuilder
from gpumem_magic.sizes import MIB, GpuSpec
from gpumem_magic.trace.downsampling import select_live_ranges, slice_from_event
from gpumem_magic.trace.validation import validate_trace
from tests.support.random_traces import action_lists, build_trace

start_events, gpu_sizes_mib = st.integers(0, 40), st.integers(280, 500)
allocator_settings = st.sampled_from(
    [None, "expandable_segments:True", "max_split_size_mb:24,roundup_power2_divisions:4"]
)


def build_trace_suffix(actions, start_event):
    trace = build_trace(actions)
    return replace(trace, devices=[slice_from_event(trace.devices[0], min(start_event, len(actions)))])


@given(action_lists, start_events, gpu_sizes_mib, allocator_settings)
def test_replayed_blocks_are_disjoint_and_inside_segments(actions, start_event, gpu_mib, settings_text):
    trace, builder = build_trace_suffix(actions, start_event), TraceBuilder()
    replayer = DeviceProfile(trace, trace.devices[0]).replayer
    fit = check_fit(replayer, GpuSpec(gpu_mib * MIB), settings_text, builder=builder)
    device = build_replayed_device(replayer, fit, builder)
    validate_trace(replace(trace, devices=[device]))
    for event in device.sampled_events.event[::7]:
        blocks, segments = (
            select_live_ranges(table, np.array([event])) for table in (device.allocations, device.segments)
        )
        blocks = blocks.take(np.argsort(blocks.address))
        assert segments.size_bytes.sum() <= max(0, gpu_mib * MIB - replayer.model.cuda_context_bytes)
        assert (blocks.size_bytes >= blocks.requested_bytes).all()
        assert (np.diff(blocks.address) >= blocks.size_bytes[:-1]).all()
        starts, ends = blocks.address[:, None], (blocks.address + blocks.size_bytes)[:, None]
        assert ((segments.address <= starts) & (ends <= segments.address + segments.size_bytes)).any(axis=1).all()


@given(action_lists, start_events, gpu_sizes_mib, allocator_settings)
def test_minimum_gpu_size_agrees_with_the_verdict(actions, start_event, gpu_mib, settings_text):
    recording = Recording(build_trace_suffix(actions, start_event))
    result = recording.fit(f"{gpu_mib}MB", settings_text)
    assert result["fits"] == (result["smallest_card_bytes"] <= gpu_mib * MIB) == (result["fails_at"] is None)
    assert recording.fit(f"{result['smallest_card_bytes']}B", settings_text)["fits"]


@pytest.mark.parametrize("settings_text", [None, "expandable_segments:True"])
def test_memoizing_repeated_steps_changes_no_block(settings_text, monkeypatch):
    monkeypatch.setattr(extrapolation, "STEADY_STATE_STEP_COUNT", 40)
    (profile,) = load(Path(__file__).parents[3] / "data/resnet18.gpumem").analysis.profiles
    grouped = extrapolation.extend_to_steady_state(profile.replayer.sequence, profile.device)
    ungrouped = replace(grouped, step_starts=np.arange(0))
    assert len({group.pattern for group in grouped.operation_groups}) < len(grouped.operation_groups) / 2
    for ratio in (0.97, 1, 1.1, 3):
        gpu = GpuSpec(int(ratio * profile.requirement.min_gpu_bytes))
        actual, expected = (
            profile.replayer.run_replay(gpu, settings_text, sequence) for sequence in (grouped, ungrouped)
        )
        assert [block and block[:2] for block in actual.blocks] == [block and block[:2] for block in expected.blocks]
        assert (actual.failed_row, actual.peak_reserved_bytes) == (expected.failed_row, expected.peak_reserved_bytes)
    assert len(set(map(id, actual.blocks))) < len(set(map(id, expected.blocks))), "no group was memoized"


@given(action_lists, gpu_sizes_mib)
@settings(max_examples=30)
def test_panel_draws_any_replay(actions, gpu_mib):
    panel = Recording(build_trace([(1, 0), *actions])).what_if()
    initial_data = panel.children[3]._packed
    panel.size_gib.value, panel.settings["expandable_segments"].value = gpu_mib / 1024, True
    assert panel.children[3]._packed != initial_data
