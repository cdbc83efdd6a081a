"""The plan and the simulated rest of a failed step in the viewer."""

from dataclasses import replace

import pytest
from playwright.sync_api import expect

import gpumem_magic as gm
from tests.support.planning import record_script
from tests.support.projections import MARKUP_CODE, TRAINING, replace_plan_code
from tests.support.viewer import count_pixel_colors, show_report


@pytest.fixture(scope="module")
def trace(gpu):
    return gpu.run(lambda: record_script(TRAINING, "2GiB").analysis.trace)


def test_plan_follows_the_cause_and_its_code_is_copied(page, trace):
    show_report(page, gm.Recording(replace_plan_code(trace, MARKUP_CODE)))
    expect(page.locator(".findings .severity")).to_have_text(["Cause", "Plan"])
    expect(page.locator(".plan details pre")).to_be_hidden()
    expect(page.locator("#markup")).to_have_count(0)
    page.get_by_role("button", name="copy", exact=True).click()
    expect(page.get_by_role("button", name="copied")).to_be_visible()
    page.evaluate("document.body.append(document.createElement('textarea'))")
    page.locator("body > textarea").press("Control+V")
    expect(page.locator("body > textarea")).to_have_value(MARKUP_CODE)


@pytest.mark.parametrize("width", [1200, 400])
def test_continuation_is_drawn_and_labelled_as_simulated(page, trace, width):
    page.set_viewport_size({"width": width, "height": 1400})
    show_report(page, gm.Recording(trace))
    canvas = page.locator("canvas.continuation")
    canvas.hover()
    expect(page.locator(".tooltip")).to_contain_text("simulated")
    assert len(count_pixel_colors(canvas)) > 10
    assert page.evaluate("document.documentElement.scrollWidth") <= width


def test_simulated_recording_has_no_times(page, trace):
    show_report(page, gm.Recording(replace(trace, devices=[trace.projection.simulated_device], projection=None)))
    expect(page.locator(".readout")).to_contain_text("· simulated ·")
    expect(page.locator("canvas.continuation")).to_be_hidden()
