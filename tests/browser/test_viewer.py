"""The viewer on a bare page. Its values must equal those that Python computes."""

import pytest
from playwright.sync_api import expect

import gpumem_magic as gm
from gpumem_magic.analysis.memory_state import MemoryState
from gpumem_magic.report import palette
from gpumem_magic.sizes import format_bytes
from tests.support.findings import Encoder, create_batch
from tests.support.machine import ROOT
from tests.support.random_traces import LAYER_NAMES, build_trace
from tests.support.viewer import count_pixel_colors, read_state, show_report


@pytest.fixture(scope="module")
def recording():
    return gm.load(ROOT / "tests/data/standin-oom-v1.gpumem")


def test_tabs_match_python_at_the_cursor(page, recording):
    chart, (trace, (profile,), _) = show_report(page, recording), recording.analysis
    expect(page.locator(".readout")).to_contain_text("At the OOM")
    for x in (150, 420, 700):
        chart.click(position={"x": x, "y": 50})
        memory_state = MemoryState.from_event(profile.device, read_state(page, "cursorEvent"))
        allocations = memory_state.allocations
        expect(page.locator(".readout")).to_contain_text(f"step {memory_state.step}")
        expect(page.locator(".readout")).to_contain_text(f"{format_bytes(memory_state.allocated_bytes)} allocated")

        page.get_by_role("tab", name="Layers").click()
        model_row = page.locator("tr", has=page.locator("button[title='model']"))
        expect(model_row.locator("td.size").first).to_have_text(
            format_bytes(allocations.size_bytes[allocations.layer > 0].sum())
        )

        page.get_by_role("tab", name="Fragmentation").click()
        expect(page.locator(".row", has_text="largest free block")).to_contain_text(
            format_bytes(memory_state.largest_free_block_bytes)
        )
        assert count_pixel_colors(page.locator("canvas.map")).keys() & set(palette.SERIES)

        page.get_by_role("tab", name="Source").click()
        stacks = [
            stack
            for stack, lines in enumerate(trace.stacks)
            if any("optimizer.step" in trace.lines[line].text for line in lines)
        ]
        line_bytes = sum(
            size for size, stack in zip(allocations.size_bytes, allocations.stack, strict=True) if stack in stacks
        )
        expect(page.locator("tr", has_text="optimizer.step()").locator("td.size")).to_have_text(
            format_bytes(line_bytes) if line_bytes else ""
        )

        page.get_by_role("tab", name="Steps").click()
        step_peak = format_bytes(profile.device.steps.peak_allocated_bytes[memory_state.step - 1])
        expect(page.locator(".details .row", has_text="peak")).to_contain_text(step_peak)


def drag_timeline(page, from_x, to_x):
    """Return the visible range after the drag."""
    box = page.locator("canvas.timeline").bounding_box()
    page.mouse.move(box["x"] + from_x, box["y"] + 180)
    page.mouse.down()
    page.mouse.move(box["x"] + to_x, box["y"] + 180, steps=3)
    page.mouse.up()
    return read_state(page, "range")


def test_drag_zooms_and_button_resets(page, recording):
    show_report(page, recording)
    full_range = read_state(page, "range")
    start, end = drag_timeline(page, 300, 500)
    assert full_range[0] < start < end < full_range[1]
    page.get_by_role("button", name="whole run").click()
    assert read_state(page, "range") == full_range


def test_shift_drag_pans(page, recording):
    show_report(page, recording)
    start, end = drag_timeline(page, 300, 500)
    page.keyboard.down("Shift")
    panned = drag_timeline(page, 500, 400)
    page.keyboard.up("Shift")
    assert panned[0] > start
    assert panned[1] - panned[0] == pytest.approx(end - start)


def test_tooltip_names_the_layer(page, recording):
    show_report(page, recording).hover(position={"x": 400, "y": 200})
    expect(page.locator(".tooltip")).to_contain_text("· model.")


def test_wheel_zooms_only_with_control(page, recording):
    show_report(page, recording).hover()
    start, end = read_state(page, "range")
    page.keyboard.down("Control")
    page.mouse.wheel(0, -100)
    page.keyboard.up("Control")
    page.wait_for_timeout(100)
    zoomed = read_state(page, "range")
    assert zoomed[1] - zoomed[0] < end - start
    page.mouse.wheel(0, 40)
    page.wait_for_function("scrollY > 0")
    assert read_state(page, "range") == zoomed


def test_keyboard_moves_cursor_and_zooms(page, recording):
    chart = show_report(page, recording)
    for key in ("Home", "ArrowRight", "ArrowRight", "ArrowRight", "ArrowLeft", "+"):
        chart.press(key)
    assert read_state(page, "cursorEvent") == 2
    assert read_state(page, "range[1]") < 0.6 * read_state(page, "device.end")
    chart.press("f")
    expect(page.locator(".readout")).to_contain_text("At the OOM")


def test_arrow_key_switches_tab(page, recording):
    show_report(page, recording)
    page.get_by_role("tab", name="Layers").press("ArrowRight")
    expect(page.locator("canvas.map")).to_be_visible()


def test_layer_expands_and_collapses(page, recording):
    show_report(page, recording)
    legend = page.locator(".legend")
    legend.locator("button[data-key$='*.self_attn']").click()
    expect(legend).to_contain_text("self_attn.out_proj")
    expect(page.locator(".viewer tbody").first).to_contain_text("out_proj")
    legend.get_by_text("collapse").click()
    expect(legend).not_to_contain_text("out_proj")


def test_repeated_blocks_unfold(page, recording):
    show_report(page, recording)
    page.get_by_role("button", name="fold repeats").click()
    expect(page.locator(".legend")).to_contain_text("layers.1")


def test_layer_table_sorts_by_column(page, recording):
    show_report(page, recording)
    names = page.locator("tbody button.truncate")
    by_total = names.all_inner_texts()
    page.get_by_role("button", name="Parameters").click()
    assert sorted(names.all_inner_texts()) == sorted(by_total) != names.all_inner_texts() != by_total


def test_legend_groups_by_category(page, recording):
    show_report(page, recording)
    page.get_by_role("button", name="category").click()
    expect(page.locator(".legend")).to_contain_text("activations")


def test_nothing_overflows_at_700_px(page, recording):
    page.set_viewport_size({"width": 700, "height": 900})
    show_report(page, recording)
    for tab in page.get_by_role("tab").all():
        tab.click()
        assert read_state(page, "tab") == tab.inner_text()
        assert page.evaluate("document.documentElement.scrollWidth") <= 700
    assert page.locator(".viewer").bounding_box()["height"] < 1000


def test_markup_in_names_and_source_stays_text(page):
    markup = "<img src=x onerror=window['ran']=1></script>"
    show_report(page, gm.Recording(build_trace([(512, 1)] * 4, ["", markup, *LAYER_NAMES[2:]], markup)))
    expect(page.locator(".legend")).to_contain_text(markup)
    page.get_by_role("tab", name="Source").click()
    expect(page.locator("td.code").first).to_contain_text(markup)
    assert page.evaluate("window.ran") is None


def test_empty_recording_draws_every_tab(page):
    show_report(page, gm.Recording(build_trace([])))
    for tab in page.get_by_role("tab").all():
        tab.click()
        assert read_state(page, "tab") == tab.inner_text()
    expect(page.locator(".details").last).to_contain_text("No steps")


def test_finding_moves_charts_to_its_evidence(page, gpu, tmp_path):
    @gpu.run
    def findings():
        model, outputs = Encoder(depth=1).cuda(), {"<img src=x onerror=ran=1>": []}
        with gm.record() as recording:
            for _ in range(6):
                outputs["<img src=x onerror=ran=1>"].append(model(create_batch()))
        recording.save(tmp_path / "leak.gpumem")
        return recording.summary()["findings"]

    reopened = gm.load(tmp_path / "leak.gpumem")
    assert reopened.summary()["findings"] == findings
    show_report(page, reopened)
    rows = page.locator(".findings li")
    expect(rows.first).to_contain_text("held by outputs['<img src=x onerror=ran=1>']")
    expect(rows.first).to_contain_text(findings[0]["fix"])
    for index, tab in ((1, "Source"), (0, "Steps")):
        rows.nth(index).get_by_role("button").press("Enter")
        assert (read_state(page, "cursorEvent"), read_state(page, "tab")) == (findings[index]["event"], tab)
        expect(rows.nth(index)).to_contain_text(findings[index]["fix"])
        expect(rows.nth(1 - index)).not_to_contain_text("Fix:")
    assert page.evaluate("window.ran") is None
