"""The device list of a job with many ranks."""

from playwright.sync_api import expect

import gpumem_magic as gm
from tests.support.distributed_jobs import write_rank_files


def test_click_selects_any_rank(page, tmp_path):
    job_path = write_rank_files(tmp_path / "run.gpumem", range(64), 64)
    page.goto(gm.load(job_path).save(tmp_path / "run.html").as_uri())
    rows = page.locator(".devices > button")
    expect(rows).to_have_count(64)
    rows.last.click()
    expect(rows.last).to_have_attribute("aria-pressed", "true")
    expect(page.locator("header .detail")).to_contain_text("rank 63 cuda:0")
    expect(page.locator(".readout").first).to_contain_text("At the peak")
