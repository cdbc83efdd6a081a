"""The report as plain text, for terminals and for front ends that render nothing else."""

from gpumem_magic.analysis.device_profile import DeviceProfile
from gpumem_magic.analysis.trace_analysis import Analysis
from gpumem_magic.printable import replace_unprintable
from gpumem_magic.report.bands import Bands
from gpumem_magic.report.device_rows import format_device_rows, select_detailed_profiles
from gpumem_magic.report.findings import format_fix, format_heading
from gpumem_magic.report.gpu_verdicts import GpuVerdicts
from gpumem_magic.report.headline import Headline
from gpumem_magic.report.notes import format_marks, format_notes
from gpumem_magic.report.projection import PlanSection, count_causes
from gpumem_magic.report.remarks import collect_remarks
from gpumem_magic.report.text_layout import format_size_table, wrap_paragraph

_MAX_ROW_COUNT = 8
_MAX_LABEL_LENGTH = 90


def render_text(analysis: Analysis) -> str:
    trace, profiles, findings = analysis
    finding_paragraphs = [
        f"{format_heading(finding, trace)}\n"
        + "\n".join(wrap_paragraph(text, "    ") for text in (finding.evidence, format_fix(finding)) if text)
        for finding in findings
    ]
    cause_count = count_causes(findings)
    finding_paragraphs[cause_count:cause_count] = PlanSection.from_profiles(profiles).format_paragraphs()
    paragraphs = [] if profiles else finding_paragraphs
    for index, profile in enumerate(select_detailed_profiles(profiles)):
        headline, verdicts = Headline.from_profile(profile), GpuVerdicts.from_profile(profile)
        paragraphs.append(f"{headline.sentence}\n{headline.detail}\n{headline.caption}")
        if index == 0:
            paragraphs += finding_paragraphs + format_device_rows(profiles)
        paragraphs.append("\n".join(filter(None, [wrap_paragraph(verdicts.sentence), *verdicts.format_lines()])))
        paragraphs += [
            format_size_table(title, ((label[:_MAX_LABEL_LENGTH], size_bytes) for label, size_bytes in rows))
            for title, rows in build_tables(profile).items()
            if rows
        ]
    paragraphs += collect_remarks(trace) + format_marks(trace)
    return replace_unprintable("\n\n".join(paragraphs) + format_notes(trace.notes))


def build_tables(profile: DeviceProfile) -> dict[str, list[tuple[str, int]]]:
    """Return the (label, bytes) rows of each table at `profile.focus`, by table title."""
    headline = Headline.from_profile(profile)
    has_peak = profile.peak.allocated_bytes == profile.peak_allocated_bytes
    title = "At the OOM" if headline.is_oom else "At the peak" if has_peak else "At the highest detailed event"
    tables = {title: [(part.label, part.size_bytes) for part in headline.parts]}
    if headline.free_bytes is not None:
        tables[title].append(("free", headline.free_bytes))
    if profile.device.source != "counted":
        tables["Largest layers"] = _list_largest(Bands.from_profile(profile, "layer"))
        tables["Largest lines"] = _list_largest(Bands.from_profile(profile, "line"))
    return tables


def _list_largest(bands: Bands) -> list[tuple[str, int]]:
    rows = sorted((row for row in zip(bands.labels, bands.focus_bytes, strict=True) if row[1]), key=lambda row: -row[1])
    if len(rows) <= _MAX_ROW_COUNT + 1:
        return rows
    return [*rows[:_MAX_ROW_COUNT], ("the rest", sum(size_bytes for _, size_bytes in rows[_MAX_ROW_COUNT:]))]
