"""The result of a rule."""

from dataclasses import dataclass
from enum import IntEnum
from typing import Literal


class Severity(IntEnum):
    ERROR = 0  # it caused the run to fail
    WARNING = 1
    INFO = 2


@dataclass(frozen=True)
class Finding:
    cause: str
    severity: Severity
    title: str
    evidence: str
    fix: str
    saves_bytes: int | None = None
    referrer: str | None = None
    step: int | None = None
    layer: str | None = None
    line: int | None = None  # index into Trace.lines
    device: str | None = None
    # The viewer's cursor position and tab for this finding:
    event: int | None = None
    tab: Literal["Layers", "Fragmentation", "Source", "Steps"] = "Layers"
