"""A cell's output and the standalone page: static HTML that the viewer replaces where scripts run."""

import base64
from html import escape
from itertools import zip_longest
from typing import Any

from gpumem_magic.analysis.device_profile import DeviceProfile, get_most_constrained
from gpumem_magic.analysis.trace_analysis import Analysis
from gpumem_magic.garbage_collection import pause_gc
from gpumem_magic.report import image
from gpumem_magic.report.device_rows import render_device_rows_html, select_detailed_profiles
from gpumem_magic.report.embedding import encode_embedded_trace
from gpumem_magic.report.findings import format_fix, format_heading
from gpumem_magic.report.gpu_verdicts import GpuVerdicts
from gpumem_magic.report.headline import Headline
from gpumem_magic.report.many_devices import MAX_CELL_VIEW_BYTES, MAX_PAGE_VIEW_BYTES
from gpumem_magic.report.notes import format_marks, render_notes_html
from gpumem_magic.report.projection import PlanSection, count_causes
from gpumem_magic.report.remarks import collect_remarks
from gpumem_magic.report.text import build_tables, render_text
from gpumem_magic.report.viewer_bundle import read_viewer_bundle
from gpumem_magic.report.viewer_data import VIEW_VERSION, pack_viewer_data
from gpumem_magic.sizes import format_bytes
from gpumem_magic.trace.embedding import MIME_TYPE, NOTES_ATTRIBUTE, RECORDING_ATTRIBUTE
from gpumem_magic.trace.notes import serialize_notes

_MAX_LABEL_LENGTH = 60
_ALIGN_LEFT = ' align="left" style="text-align:left"'  # GitHub strips styles, but keeps the attribute


@pause_gc()
def build_mime_bundle(analysis: Analysis, max_multi_device_bytes: int = MAX_CELL_VIEW_BYTES) -> dict[str, Any]:
    bundle: dict[str, Any] = {"text/plain": render_text(analysis)}
    trace, profiles, _ = analysis
    if not profiles:
        return bundle
    png = base64.b64encode(image.render_png(get_most_constrained(profiles), trace.notes)).decode()
    viewer_data = pack_viewer_data(analysis, max_multi_device_bytes=max_multi_device_bytes)
    html = (
        f'<div class="tex2jax_ignore mathjax_ignore" data-gpumem="{viewer_data}" '
        f'{RECORDING_ATTRIBUTE}="{encode_embedded_trace(analysis)}" '
        f'{NOTES_ATTRIBUTE}="{escape(serialize_notes(trace.notes))}">{_render_static_report(analysis, png)}</div>'
        f"<script>(() => {{\n{read_viewer_bundle()}gpumemViewer.mountOutputs();\n}})();</script>"
    )
    return bundle | {"text/html": html, "image/png": png, MIME_TYPE: {"id": trace.id, "view_version": VIEW_VERSION}}


def render_page(*analyses: Analysis) -> str:
    """Return a standalone HTML document. Its Content-Security-Policy blocks all external resources."""
    body = "<hr>".join(
        build_mime_bundle(analysis, MAX_PAGE_VIEW_BYTES).get("text/html")
        or f"<pre>{escape(render_text(analysis))}</pre>"
        for analysis in analyses
    )
    policy = "default-src 'none'; img-src data:; script-src 'unsafe-inline'; style-src 'unsafe-inline'"
    return (
        f'<!doctype html><html lang="en"><meta charset="utf-8"><meta name="viewport" content="width=device-width">'
        f'<meta http-equiv="Content-Security-Policy" content="{policy}"><meta name="color-scheme" content="light dark">'
        f"<title>{escape(analyses[0].trace.name[:80] or 'GPU memory')} · gpumem-magic</title>"
        f'<body style="max-width:1200px;margin:16px auto;padding:0 16px;font-family:system-ui,sans-serif">{body}'
    )


def _render_static_report(analysis: Analysis, png: str) -> str:
    trace, profiles, findings = analysis
    alt_text = escape(Headline.from_profile(get_most_constrained(profiles)).sentence)
    elements = [
        f'<img src="data:image/png;base64,{png}" width="100%" style="max-width:{image.WIDTH_PX}px" alt="{alt_text}">'
    ]
    for index, profile in enumerate(select_detailed_profiles(profiles)):
        headline, verdicts = Headline.from_profile(profile), GpuVerdicts.from_profile(profile)
        elements.append(
            f"<p><b>{escape(headline.sentence)}</b><br>{escape(headline.detail)}<br>{escape(headline.caption)}</p>"
        )
        if index == 0:
            finding_elements = [
                f"<p><b>{escape(format_heading(finding, trace))}.</b> {escape(finding.evidence)}<br>"
                f"{escape(format_fix(finding))}</p>"
                for finding in findings
            ]
            finding_elements.insert(count_causes(findings), PlanSection.from_profiles(profiles).render_html())
            elements += [*finding_elements, render_device_rows_html(profiles)]
        verdict_lines = map(escape, [verdicts.sentence, *verdicts.format_lines()])
        elements += [f"<p>{'<br>'.join(verdict_lines)}</p>", _render_table(profile)]
    elements += [f"<p><i>{escape(remark)}</i></p>" for remark in collect_remarks(trace) + format_marks(trace)]
    return "".join(elements) + render_notes_html(trace.notes)


def _render_table(profile: DeviceProfile) -> str:
    tables = build_tables(profile)
    header = "".join(f'<th colspan="2"{_ALIGN_LEFT}>{title}</th>' for title in tables)
    body = "</tr><tr>".join(
        "".join(_render_cells(*entry) if entry else "<td></td><td></td>" for entry in row)
        for row in zip_longest(*tables.values())
    )
    return f'<table cellpadding="4"><thead><tr>{header}</tr></thead><tbody><tr>{body}</tr></tbody></table>'


def _render_cells(label: str, size_bytes: int) -> str:
    if len(label) > _MAX_LABEL_LENGTH:
        label = f"{label[:_MAX_LABEL_LENGTH]}…"
    return f'<td align="right">{format_bytes(size_bytes)}</td><td{_ALIGN_LEFT}>{escape(label)}</td>'
