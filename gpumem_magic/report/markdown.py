"""The report as the Markdown body of a GitHub issue."""

import re
from collections.abc import Iterable, Iterator
from itertools import accumulate, zip_longest

from gpumem_magic.analysis.device_profile import DeviceProfile
from gpumem_magic.analysis.trace_analysis import Analysis
from gpumem_magic.printable import replace_unprintable
from gpumem_magic.report.device_rows import DEVICE_ROWS_TITLE, build_device_rows, select_detailed_profiles
from gpumem_magic.report.findings import format_fix, format_heading
from gpumem_magic.report.gpu_verdicts import GpuVerdicts
from gpumem_magic.report.headline import Headline
from gpumem_magic.report.notes import format_marks, format_note
from gpumem_magic.report.plan import describe_plan
from gpumem_magic.report.projection import PlanSection, count_causes, format_alternative, format_plan_heading
from gpumem_magic.report.remarks import collect_remarks
from gpumem_magic.report.text import build_tables
from gpumem_magic.sizes import format_bytes
from gpumem_magic.trace.model import Trace
from gpumem_magic.trace.notes import get_active_notes

# In characters, by section title. With the headings the total is under 60,000; GitHub's limit is 65,536.
_MAX_SECTION_LENGTHS = {
    "": 3_000,
    "Findings": 12_000,
    "Cause": 4_000,  # this section and the next two replace "Findings"
    "Projection": 5_000,
    "Other findings": 3_000,
    "Notes": 15_000,
    DEVICE_ROWS_TITLE: 5_000,
    "Memory": 5_000,
    "Environment": 4_000,
}
_MAX_SOURCE_LENGTH = 14_000
_MARKUP = re.compile(r"[\\`*\[\]<>|~&$#!]|(?<![^\W_])_|_(?![^\W_])|^[-+=]")
_LIST_NUMBER = re.compile(r"^(\d+)([.)])(?= |$)")
# GitHub turns these into mentions, links or emoji. An invisible word joiner after the match prevents that.
_AUTOLINK = re.compile(r"@(?=\w)|#(?=\d)|:(?=//|[a-z+])|(?<=www)(?=\.)|(?<=\bGH-)", re.IGNORECASE)


def render_markdown(analysis: Analysis) -> str:
    trace, profiles, findings = analysis
    detailed_profiles = select_detailed_profiles(profiles)
    finding_items = [
        f"- **{_escape(format_heading(finding, trace))}.** {_escape(finding.evidence)} {_escape(format_fix(finding))}\n"
        for finding in findings
    ]
    items_by_title = {"Findings": finding_items}
    if plan_section := PlanSection.from_profiles(profiles):
        items_by_title = {
            "Cause": finding_items[: count_causes(findings)],
            "Projection": list(_iter_plan_items(plan_section)),
            "Other findings": finding_items[count_causes(findings) :],
        }
    note_items = (
        f"{number}. {_escape(format_note(note))}\n" for number, note in enumerate(get_active_notes(trace.notes), 1)
    )
    device_items = (
        f"- {_escape(row.name)}: {format_bytes(row.peak_bytes)}; {row.description}\n"
        for row in build_device_rows(profiles)
    )
    sections = [
        _render_section("", _iter_summary(trace, detailed_profiles)),
        *(_render_section(title, items) for title, items in items_by_title.items()),
        _render_section("Notes", note_items),
        _render_section(DEVICE_ROWS_TITLE, device_items),
        _render_section("Memory", map(_render_table, detailed_profiles)),
        _render_section("Environment", _iter_environment_rows(trace, detailed_profiles)),
        _render_source(trace),
    ]
    return "\n".join(filter(None, sections))


def _escape(text: str) -> str:
    """Return `text` on one line, with Markdown syntax and GitHub's autolinks disabled."""
    unlinked = _AUTOLINK.sub("\\g<0>\u2060", " ".join(replace_unprintable(text).split()))
    return _LIST_NUMBER.sub(r"\1\\\2", _MARKUP.sub(r"\\\g<0>", unlinked))


def _render_section(title: str, items: Iterable[str]) -> str:
    body, omitted_count = _join_within_limit(list(items), _MAX_SECTION_LENGTHS[title])
    if omitted_count:
        body += f"\n*{omitted_count:,} more in the attached report.*\n"
    return f"### {title}\n\n{body}" if title and body else body


def _join_within_limit(items: list[str], max_length: int) -> tuple[str, int]:
    """Join the leading `items` that fit, and count the rest. GitHub measures length in UTF-16 code units."""
    lengths = (len(item.encode("utf-16-le", "replace")) // 2 for item in items)
    count = sum(end <= max_length for end in accumulate(lengths))
    return "".join(items[:count]), len(items) - count


def _iter_summary(trace: Trace, profiles: list[DeviceProfile]) -> Iterator[str]:
    if profiles:
        headline, verdicts = Headline.from_profile(profiles[0]), GpuVerdicts.from_profile(profiles[0])
        yield f"**{_escape(headline.sentence)}**\n{_escape(headline.detail)}\n\n"
        yield _escape(" ".join([verdicts.sentence, *(f"{line}." for line in verdicts.format_lines())])) + "\n"
    yield from (f"\n> {_escape(remark)}\n" for remark in collect_remarks(trace) + format_marks(trace))


def _iter_plan_items(section: PlanSection) -> Iterator[str]:
    if section.message:
        yield f"{_escape(section.message)}\n"
    for plan in section.plans[:1]:
        yield f"**{_escape(format_plan_heading(plan))}.** {_escape(describe_plan(plan))}\n\n"
        if plan.code:
            yield _fence_code(f"{replace_unprintable(plan.code)}\n") + "\n"
    yield from (f"- {_escape(format_alternative(plan))}\n" for plan in section.plans[1:])
    if section.assumptions:
        yield f"\n> {_escape(' '.join(section.assumptions))}\n"


def _render_table(profile: DeviceProfile) -> str:
    tables = {title: rows for title, rows in build_tables(profile).items() if rows}
    rows = (
        "".join(f"| {_escape(cell[0][:80])} | {format_bytes(cell[1])} " if cell else "| | " for cell in row) + "|"
        for row in zip_longest(*tables.values())
    )
    header = "".join(f"| {title} | " for title in tables) + "|\n" + "|---|---:" * len(tables) + "|"
    return "\n".join([_escape(Headline.from_profile(profile).caption), "", header, *rows, "", ""])


def _iter_environment_rows(trace: Trace, profiles: list[DeviceProfile]) -> Iterator[str]:
    yield "| | |\n|---|---|\n"
    for key, value in ({"driver": "unknown"} | trace.environment).items():
        yield f"| {_escape(key)} | {_escape(value)} |\n"
    for device in (profile.device for profile in profiles):
        fields = [
            f"{device.gpu_name or 'unknown GPU'}, {format_bytes(device.total_bytes)}",
            f"limit: {format_bytes(device.limit_bytes) if device.limit_bytes else 'none'}",
            f"allocator settings: {device.allocator.settings or 'default'}",
        ]
        yield f"| {_escape(device.name)} | {_escape('; '.join(fields))} |\n"


def _render_source(trace: Trace) -> str:
    lines = [replace_unprintable(trace.lines[index].text) + "\n" for index in trace.cell_lines]
    code, omitted_count = _join_within_limit(lines, _MAX_SOURCE_LENGTH)
    if omitted_count:
        code += f"# {omitted_count:,} more lines\n"
    return f"### The cell\n\n{_fence_code(code)}" if code.strip() else ""


def _fence_code(code: str) -> str:
    """`code` ends with a line feed. The fence is longer than any run of backticks in it."""
    code = re.sub("`{20,}", "`" * 20, code)
    fence = "`" * max([3, *(len(backticks) + 1 for backticks in re.findall("`+", code))])
    return f"{fence}python\n{code}{fence}\n"
