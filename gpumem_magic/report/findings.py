"""Findings as text and as JSON."""

from typing import Any

from gpumem_magic.analysis.findings import Finding, Severity
from gpumem_magic.sizes import format_bytes
from gpumem_magic.trace.model import Trace

SEVERITY_LABELS = {Severity.ERROR: "Cause", Severity.WARNING: "Warning", Severity.INFO: "Note"}


def format_title(finding: Finding, trace: Trace) -> str:
    needs_device_name = len(trace.devices) > 1 and finding.device and finding.device not in finding.title
    return f"{finding.device}: {finding.title}" if needs_device_name else finding.title


def format_heading(finding: Finding, trace: Trace) -> str:
    return f"{SEVERITY_LABELS[finding.severity]}: {format_title(finding, trace)}"


def format_saving(finding: Finding) -> str:
    return f"frees about {format_bytes(finding.saves_bytes)}" if finding.saves_bytes else ""


def format_fix(finding: Finding) -> str:
    return f"Fix: {finding.fix}" + (f" That {format_saving(finding)}." if finding.saves_bytes else "")


def serialize_finding(finding: Finding, trace: Trace) -> dict[str, Any]:
    return {
        "cause": finding.cause,
        "severity": finding.severity.name.lower(),
        "message": " ".join(filter(None, [f"{format_title(finding, trace)}.", finding.evidence, format_fix(finding)])),
        "holder": finding.referrer,
        "step": finding.step,
        "device": finding.device,
        "layer": finding.layer,
        "line": None if finding.line is None else trace.lines[finding.line].location,
        "event": finding.event,
        "fix": finding.fix,
        "saves_bytes": finding.saves_bytes,
    }
