"""The files that `Recording.share` writes."""

import re
from dataclasses import replace
from functools import cache
from html import unescape

import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st
from markdown_it import MarkdownIt

import gpumem_magic as gm
from gpumem_magic.report.markdown import render_markdown
from gpumem_magic.trace.model import Layer, Note, SourceLine
from tests.support.machine import ROOT

TRACE = gm.load(ROOT / "tests/data/resnet18-oom.gpumem").trace
RECORDING = gm.Recording(replace(TRACE, cell_lines=[0], notes=[Note("a", 1, "see /home/someone/data")]))
MARKDOWN_TOKENS = [
    *("*", "_", "`", "```", "[", "](", ")", "<b>", "<!--", "&amp;"),
    *("|", "\\", "\n", "# ", "~~", "1. ", "a", " ", "-"),
]
AUTOLINKS = ["@someone", "#12", "https://example.org", "www.example.org", ":smile:"]
MARKUP = st.lists(st.sampled_from(MARKDOWN_TOKENS + AUTOLINKS), min_size=1, max_size=8).map("".join).filter(str.strip)


def create_recording(text, count=1):
    return gm.Recording(
        replace(
            TRACE,
            name=text,
            layers=[Layer(layer.name and layer.name + text, "") for layer in TRACE.layers],
            lines=[SourceLine(text, 1, text) for _ in TRACE.lines],
            cell_lines=[0] * count,
            notes=[Note(f"{number:09}", 1, text) for number in range(count)],
            warnings=[text] * count,
            environment={f"{text}{number}": text for number in range(count)},
        )
    )


@cache
def render_issue_html(text):
    markdown = render_markdown(create_recording(text).analysis)
    return MarkdownIt("commonmark").enable(["table", "strikethrough"]).render(markdown)


@pytest.fixture(scope="module")
def bundle(tmp_path_factory):
    return RECORDING.share(tmp_path_factory.mktemp("bundles") / "issue")


@pytest.fixture(scope="module")
def bundle_without_source(bundle):
    return RECORDING.share(bundle, source=False)


@settings(max_examples=60)
@given(MARKUP)
@example("1. ")
@example("12. a")
def test_user_text_renders_literally(text):
    html = render_issue_html(text)
    assert re.findall(r"</?\w+", html) == re.findall(r"</?\w+", render_issue_html("plain"))
    note = re.search(r"<ol>\n<li>(.*)</li>", html)[1]
    assert unescape(note).replace("\u2060", "") == " ".join(text.split())
    assert [link for link in AUTOLINKS if link in html.partition("<pre>")[0]] == []


def test_markdown_is_truncated_to_github_limit():
    text = render_markdown(create_recording("`😀*" * 60, count=2_000).analysis)
    assert len(text.encode("utf-16-le")) // 2 < 60_000
    assert "more in the attached report" in text
    assert "more lines" in text


def test_bundle_has_four_files(bundle):
    assert {path.name for path in bundle.iterdir()} == {"issue.md", "report.png", "report.html", "recording.zip"}


def test_existing_directory_is_not_reused(bundle, bundle_without_source):
    assert (bundle.name, bundle_without_source.name) == ("issue", "issue-2")


def test_markdown_describes_run(bundle):
    text, code = (bundle / "issue.md").read_text("utf-8"), TRACE.lines[0].text
    for expected in ("H100", "limit: 4.00 GiB", "| driver | 5", "| torch | 2.11", "see \\~/data", code, "Cause: "):
        assert expected in text
    assert "cross_entropy" in text


@pytest.mark.parametrize("name", ["recording.zip", "report.html"])
def test_attachment_loads_redacted(bundle, name):
    recording = gm.load(bundle / name)
    assert recording.summary()["devices"] == RECORDING.summary()["devices"]
    assert "someone" not in str(recording)


def test_source_false_removes_source(bundle_without_source):
    for name in ("recording.zip", "report.html"):
        assert not any(line.text for line in gm.load(bundle_without_source / name).trace.lines)
    for name in ("issue.md", "report.html"):
        assert "cross_entropy" not in (bundle_without_source / name).read_text("utf-8")
