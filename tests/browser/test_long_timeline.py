"""The viewer for counters-only steps. Expected values are PyTorch's counters."""

import io
import re
from dataclasses import replace

import numpy as np
import pytest
import torch
from PIL import Image
from playwright.sync_api import expect

import gpumem_magic as gm
from gpumem_magic.analysis.intervals import compute_intervals
from gpumem_magic.analysis.step_counters import get_step_counters
from gpumem_magic.report import palette, viewer_data
from gpumem_magic.sizes import format_bytes
from gpumem_magic.trace.downsampling import select_events
from tests.support.findings import Encoder, create_batch, run_train_step
from tests.support.helpers import MIB, get_profile
from tests.support.long_recordings import (
    STORED_PATH,
    create_noisy_recording,
    create_recording,
    read_stored_expectations,
)
from tests.support.viewer import read_state, show_report

PLOT_TOP_PX, RULER_PX = 6, 34


@pytest.fixture(scope="module")
def recording():
    return gm.load(STORED_PATH)


def read_column(page, expression):
    return np.array(read_state(page, f"device.{expression}.join()").split(","), dtype=np.int64)


def go_to_step(page, step):
    field = page.get_by_label("Go to step")
    field.fill(str(step))
    field.press("Enter")
    expect(page.locator(".readout")).to_contain_text(re.compile(rf"step {step}\b"))


def measure_counter_bytes(page, x):
    """Return the height of the step-end area in one column of the timeline, and the bytes of one pixel."""
    page.mouse.move(0, 0)
    top_bytes = read_state(page, "device.top_bytes")
    image = np.array(Image.open(io.BytesIO(page.locator("canvas.timeline").screenshot())).convert("RGB"))
    pixel_bytes = top_bytes / (len(image) - PLOT_TOP_PX - RULER_PX)
    return (image[:, x] == list(bytes.fromhex(palette.COUNTER_END[1:]))).all(axis=1).sum() * pixel_bytes, pixel_bytes


def test_step_input_selects_counters_only_step(page, recording):
    end_bytes, _ = read_stored_expectations()
    show_report(page, recording)
    go_to_step(page, 1500)
    expected = format_bytes(end_bytes[1499])
    expect(page.locator(".readout")).to_contain_text(f"counters only · {expected} allocated at step end, peak unknown")
    (start, end), step_start, step_end = (
        read_state(page, name) for name in ("range", "device.steps.start[1499]", "device.steps.end[1499]")
    )
    assert start < step_start < step_end < end < start + 3 * (step_end - step_start)
    expect(page.locator(".legend .row", has_text="step end")).to_contain_text(expected)
    expect(page.locator(".legend button.row").first).to_contain_text("unknown")


def test_counters_only_step_is_drawn_and_clickable(page, recording):
    end_bytes, _ = read_stored_expectations()
    chart = show_report(page, recording)
    page.get_by_role("button", name="whole run").click()
    chart.hover(position={"x": 700, "y": 60})
    hovered_step = int(re.match(r"step (\d+)", page.locator(".tooltip").inner_text())[1])
    expect(page.locator(".tooltip")).to_contain_text(format_bytes(end_bytes[hovered_step - 1]))
    drawn_bytes, pixel_bytes = measure_counter_bytes(page, 700)
    assert drawn_bytes == pytest.approx(end_bytes[hovered_step - 1], abs=3 * pixel_bytes)
    chart.click(position={"x": 700, "y": 60})
    expect(page.get_by_label("Go to step")).to_have_value(str(hovered_step))


def test_tabs_show_unknown_and_link_to_detailed_event(page, recording):
    end_bytes, _ = read_stored_expectations()
    show_report(page, recording)
    go_to_step(page, 1500)
    page.get_by_role("tab", name="Steps").click()
    panel = page.get_by_role("tabpanel")
    expect(panel.locator(".row", has_text="peak")).to_have_text("peakunknown")
    expect(panel.locator(".row", has_text="at step end")).to_contain_text(format_bytes(end_bytes[1499]))
    for tab in ("Fragmentation", "Source", "Layers"):
        page.get_by_role("tab", name=tab).click()
        expect(panel).to_contain_text("unknown at the cursor", use_inner_text=True)
        assert not re.search(r"\d (.i)?B|%", panel.inner_text())
    panel.get_by_role("button", name="next detailed event").click()
    expect(panel.locator("table")).to_be_visible()
    assert read_state(page, "cursorStep") > 1500


def test_keyboard_reaches_every_step(page, recording):
    chart = show_report(page, recording)
    go_to_step(page, 1500)
    for key, expected_step in (("ArrowRight", 1501), ("PageDown", 1502), ("PageUp", 1501), ("Shift+PageDown", 1561)):
        chart.press(key)
        assert read_state(page, "cursorStep") + 1 == expected_step
        assert read_state(page, "isCursorVisible")
    zoomed_range = read_state(page, "range")
    chart.press("0")
    chart.press("z")
    assert read_state(page, "range") == pytest.approx(zoomed_range, abs=8)
    page.get_by_role("tab", name="Steps").click()
    for key, expected_step in (("ArrowLeft", 1560), ("End", 2400), ("ArrowRight", 2400), ("Home", 1)):
        page.locator("canvas.steps").press(key)
        expect(page.locator(".details").last).to_contain_text(f"Step {expected_step} of 2400")
    unreachable_steps = page.evaluate("""async () => {
        const store = await document.querySelector('[data-gpumem]').gpumem, {start, end} = store.device.steps;
        return [...start.keys()].filter((step) => {
            store.selectStep(step);
            return store.cursorPosition < start[step] || store.cursorPosition >= end[step];
        });
    }""")
    assert unreachable_steps == []
    chart.press("n")
    assert read_state(page, "draft.place").startswith("step 2400")


def test_python_note_links_to_its_step(page):
    recording = gm.load(STORED_PATH)
    recording.note("here", step=1234)
    show_report(page, recording)
    page.locator("button.anchor").click()
    expect(page.locator(".readout")).to_contain_text("step 1234 · counters only")


def test_legacy_output_draws_its_stored_steps(page, recording):
    end_bytes, encoded_view = read_stored_expectations()
    html = recording._repr_mimebundle_()["text/html"]
    page.set_content(re.sub(r'data-gpumem="[^"]*"', f'data-gpumem="{encoded_view}"', html))
    drawn_bytes = read_column(page, "steps.max_end_bytes")
    has_value = drawn_bytes >= 0
    assert 1000 < has_value.sum() < 2400
    assert drawn_bytes[has_value].tolist() == end_bytes[has_value].tolist()
    stored_step, missing_step = (1500 + int(mask[1499:].argmax()) for mask in (has_value, ~has_value))
    go_to_step(page, stored_step)
    expect(page.locator(".readout")).to_contain_text(format_bytes(end_bytes[stored_step - 1]))
    go_to_step(page, missing_step)
    expect(page.locator(".readout")).to_contain_text("memory unknown")


def test_downsampled_steps_keep_their_peaks(page, gpu, tmp_path, monkeypatch):
    @gpu.run
    def peaks():
        model, peak_bytes = Encoder(depth=1).cuda(), []
        optimizer = torch.optim.AdamW(model.parameters())
        with gm.record(full=True) as recording:
            for step in range(300):
                torch.cuda.reset_peak_memory_stats()
                run_train_step(model, optimizer, create_batch(sequence_length=50 + step * 37 % 100))
                peak_bytes.append(torch.cuda.max_memory_allocated())
        recording.save(tmp_path / "full.gpumem")
        return peak_bytes

    monkeypatch.setattr(viewer_data, "MAX_PACKED_BYTES", 1)
    show_report(page, gm.load(tmp_path / "full.gpumem"))
    interval_count = 0
    for step in range(130, 145):
        go_to_step(page, step)
        expect(page.locator(".readout")).to_contain_text(format_bytes(peaks[step - 1]))
        interval_count += "counters" in page.locator(".readout").inner_text()
    assert interval_count > 3


def test_python_and_javascript_find_the_same_intervals(page):
    trace = get_profile(gm.load(STORED_PATH)).trace
    (device,) = trace.devices
    is_kept = np.random.default_rng(0).random(len(device.sampled_events)) < 0.1
    is_kept[[0, -1]] = True
    recording = gm.Recording(replace(trace, devices=[select_events(device, is_kept)]))
    profile = get_profile(recording)
    expected = compute_intervals(profile.timeline.event, get_step_counters(profile)).get_columns()
    expected["event"] = expected.pop("start_event")
    del expected["end_event"]
    show_report(page, recording)
    rows = {name: read_column(page, f"moments.{name}") for name in (*expected, "allocated_bytes")}
    for name, column in expected.items():
        assert rows[name][rows["allocated_bytes"] < 0].tolist() == column.tolist(), name


def test_100_000_regular_steps_are_exact(page):
    end_bytes = MIB + 4096 * np.arange(100_000)
    show_report(page, create_recording(end_bytes))
    go_to_step(page, 76_543)
    assert read_state(page, "device.steps.min_end_bytes.join()") == ",".join(map(str, end_bytes))
    expect(page.locator(".readout")).to_contain_text(f"{format_bytes(end_bytes[76_542])} allocated at step end")


def test_100_000_noisy_steps_have_bounds_and_exact_peak(page):
    recording, end_bytes = create_noisy_recording()
    chart = show_report(page, recording)
    min_bytes, max_bytes = (read_column(page, f"steps.{name}") for name in ("min_end_bytes", "max_end_bytes"))
    assert ((min_bytes <= end_bytes) & (end_bytes <= max_bytes) & (max_bytes - min_bytes < 11 * MIB)).all()
    go_to_step(page, 76_543)
    expected = f"{format_bytes(min_bytes[76_542])} to {format_bytes(max_bytes[76_542])}"
    expect(page.locator(".readout")).to_contain_text(expected)
    chart.press("p")
    expect(page.locator(".readout")).to_contain_text(re.compile(r"At the peak: step 61234 .* peak 1\.00 GiB"))
