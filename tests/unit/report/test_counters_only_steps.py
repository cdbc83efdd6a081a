"""Static output for steps that have counters but no events."""

import base64
import io
import json

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image

import gpumem_magic as gm
from gpumem_magic.analysis.device_profile import DeviceProfile
from gpumem_magic.analysis.intervals import compute_intervals, measure_partial_intervals
from gpumem_magic.analysis.step_counters import UNKNOWN, get_step_counters
from gpumem_magic.report import axes, image, palette
from gpumem_magic.report.series import END_LABEL, UNKNOWN_LABEL, sample_series
from gpumem_magic.trace.downsampling import select_events
from tests.support.charts import get_plotted_bytes, get_step_position
from tests.support.helpers import get_profile
from tests.support.long_recordings import (
    STORED_PATH,
    create_noisy_recording,
    create_recording,
    read_stored_expectations,
)
from tests.support.random_traces import action_lists, build_trace

MAX_OUTPUT_BYTES = 1_100_000


@pytest.mark.parametrize("step", [900, 1500, 2000])
def test_plot_draws_step_end_counter(step):
    recording, (end_bytes, _) = gm.load(STORED_PATH), read_stored_expectations()
    profile, (plot,) = get_profile(recording), recording.plot().axes
    assert end_bytes[step - 2] <= get_plotted_bytes(plot, END_LABEL, profile, step) <= end_bytes[step + 1]
    assert get_plotted_bytes(plot, "model", profile, step) == 0
    assert get_plotted_bytes(plot, UNKNOWN_LABEL, profile, step) == 1  # the full height, because the peak is unknown


@pytest.mark.parametrize("step", [900, 1500, 2000])
def test_png_draws_step_end_counter(step):
    profile, (end_bytes, _) = get_profile(gm.load(STORED_PATH)), read_stored_expectations()
    pixels = np.array(Image.open(io.BytesIO(image.render_png(profile, []))).convert("RGB")).astype(int)
    fraction = get_step_position(profile, step) / axes.TimeAxis(profile).end
    x = round(image._LEFT_PX + fraction * (image._RIGHT_PX - image._LEFT_PX))
    column = pixels[image._TOP_PX : image._BOTTOM_PX, x]
    height_px = (abs(column - list(bytes.fromhex(palette.COUNTER_END[1:]))).max(axis=1) < 10).sum()
    assert height_px == pytest.approx(end_bytes[step - 1] / axes.compute_axis_max_bytes(profile) * len(column), abs=3)


def test_fragmentation_plot_has_no_value():
    recording = gm.load(STORED_PATH)
    plot, profile = recording.plot("fragmentation").axes[0], get_profile(recording)
    assert (
        get_plotted_bytes(plot, "other free blocks", profile, 1500)
        == 0
        < get_plotted_bytes(plot, "other free blocks", profile, 5)
    )
    assert [get_plotted_bytes(plot, UNKNOWN_LABEL, profile, step) for step in (5, 1500)] == [0, 1]


def test_note_location_has_step_but_no_phase():
    recording = gm.load(STORED_PATH)
    recording.note("here", step=1500)
    (note,) = recording.summary()["notes"]
    assert (note["place"], note["event"]) == ("step 1500", get_profile(recording).device.steps.end_event[1499] - 1)


@given(action_lists, st.integers(2, 60), st.integers(1, 40))
@settings(max_examples=60, deadline=None)
def test_downsampling_keeps_real_values_and_peak(action_list, stride, column_count):
    trace = build_trace(action_list * 2)
    (device,) = trace.devices
    timeline, events = DeviceProfile(trace, device).timeline, device.sampled_events.event
    is_kept = (events % stride == 0) | (events == events[-1]) | (events == timeline.peak_event)
    profile = DeviceProfile(trace, select_events(device, is_kept))
    counters = get_step_counters(profile)
    intervals = compute_intervals(events[is_kept], counters)
    covered = [
        event
        for start, end in zip(intervals.start_event, intervals.end_event, strict=True)
        for event in range(start, end)
    ]
    assert covered == events[~is_kept].tolist()
    for table in (intervals, measure_partial_intervals(intervals, counters, timeline)):
        for row, (start, end) in enumerate(zip(table.start_event, table.end_event, strict=True)):
            assert table.peak_bytes[row] in (UNKNOWN, timeline.allocated_bytes[start:end].max())
            assert table.max_end_bytes[row] in (UNKNOWN, *timeline.allocated_bytes[end - 1 : end + 1])
    known_peaks = {*intervals.peak_bytes, *profile.timeline.allocated_bytes}
    assert known_peaks >= set(device.steps.peak_allocated_bytes[device.steps.start_event < device.steps.end_event])
    series = sample_series(profile, axes.TimeAxis(profile), column_count)
    assert series.top_bytes.max() == timeline.allocated_bytes.max()


def reopen_from_html(recording, directory):
    return gm.load(recording.save(directory / "run.html"))


def test_noisy_steps_give_bounded_output():
    recording, _ = create_noisy_recording()
    bundle = recording._repr_mimebundle_()
    assert len(json.dumps(bundle)) < MAX_OUTPUT_BYTES
    assert base64.b64decode(bundle["image/png"]).startswith(b"\x89PNG")


def test_embedded_noisy_steps_have_valid_bounds(tmp_path):
    recording, end_bytes = create_noisy_recording()
    copy = reopen_from_html(recording, tmp_path)
    counters = get_step_counters(get_profile(copy))
    assert (counters.min_end_bytes <= end_bytes).all()
    assert (end_bytes <= counters.max_end_bytes).all()
    assert counters.max_end_bytes.max() == end_bytes.max()
    assert counters.peak_bytes[61_233] == 1 << 30
    assert "upper bounds" in str(copy)


@pytest.mark.parametrize("leak_bytes", [0, 4096])
def test_embedded_regular_steps_stay_exact(tmp_path, leak_bytes):
    end_bytes = (1 << 20) + leak_bytes * np.arange(100_000)
    copy = reopen_from_html(create_recording(end_bytes), tmp_path)
    assert get_step_counters(get_profile(copy)).min_end_bytes.tolist() == end_bytes.tolist()
    assert "upper bounds" not in str(copy)


def test_replay_has_unknown_reserved_bytes():
    profile = get_profile(gm.load(STORED_PATH))
    replay = DeviceProfile(profile.trace, profile.device, is_replay=True)
    reserved_bytes = get_step_counters(replay).max_reserved_bytes
    assert reserved_bytes[1499] == UNKNOWN < reserved_bytes[4]
