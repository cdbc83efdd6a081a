"""Saves a running recording periodically, so that a file exists if the process is killed."""

import time
from dataclasses import replace
from pathlib import Path

from gpumem_magic.capture.session import Session
from gpumem_magic.recording import Recording
from gpumem_magic.redaction.text import redact_text

INITIAL_INTERVAL_S, MAX_INTERVAL_S = 5, 40

_PARTIAL_WARNING = "This recording was saved during the run, so its end is missing."


class Autosave:
    """A callback that saves the trace so far, at intervals that grow to `MAX_INTERVAL_S`."""

    def __init__(self, session: Session, recording: Recording, path: Path, name: str) -> None:
        self._session, self._recording, self._path, self._name = session, recording, path, name
        self._interval_s = INITIAL_INTERVAL_S
        self._deadline_s = time.monotonic() + self._interval_s

    def __call__(self) -> None:
        if time.monotonic() < self._deadline_s:
            return
        self._interval_s = min(MAX_INTERVAL_S, 4 * self._interval_s)
        self._deadline_s = time.monotonic() + self._interval_s
        trace = self._session.build_trace()
        warnings = [*trace.warnings, _PARTIAL_WARNING]
        partial_trace = replace(trace, name=redact_text(self._name), warnings=warnings, is_partial=True)
        self._recording.save_progress(partial_trace, self._path)
