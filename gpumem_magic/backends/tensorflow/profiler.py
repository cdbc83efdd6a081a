"""Runs TensorFlow's profiler, which records the allocator's events and the markers in one time order."""

import re
import shutil
import tempfile
from collections.abc import Hashable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import tensorflow as tf

from gpumem_magic.backends.tensorflow import private
from gpumem_magic.capture.stderr import filter_stderr
from gpumem_magic.importers.xplane.xspace import MARKER_PREFIX, XSpace, parse_xspace

_PROFILER_LOG_LINE = re.compile(
    rb"(?m)^.*(?:(?:profiler_session|save_profile|profiler_lock)\.cc:\d+\]|absl::InitializeLog\(\) is called).*\n"
)
# Memory events need host level 2. Device tracing would start CUPTI.
_OPTIONS = {"host_tracer_level": 2, "python_tracer_level": 0, "device_tracer_level": 0, "delay_ms": 0}


@dataclass(frozen=True)
class _IntOption:
    """TensorFlow 2.22 parses a plain int as a bool, and then ignores the option."""

    value: int

    def __index__(self) -> int:
        return self.value


class Profiler:
    """Uses its own session, so that the user's `tf.profiler.experimental.stop()` cannot consume its events."""

    def __init__(self) -> None:
        self.create_session = private.native_profiler.ProfilerSession
        self._session: Any = None
        self._log_directory = ""
        self._marker_names: dict[Hashable, str] = {}

    @property
    def is_running(self) -> bool:
        return self._session is not None

    def start_session(self) -> None:
        """Do nothing while another profiler runs: a process can have only one."""
        if private.is_user_profiler_running():
            return
        with filter_stderr(_PROFILER_LOG_LINE), tempfile.TemporaryDirectory(prefix="gpumem-") as self._log_directory:
            self._session = self.create_session()
            try:
                self._session.start(self._log_directory, {name: _IntOption(value) for name, value in _OPTIONS.items()})
            except tf.errors.AlreadyExistsError:
                self._session = None

    def add_marker(self, marker: Hashable) -> None:
        name = self._marker_names.get(marker)
        if name is None:
            name = self._marker_names[marker] = f"{MARKER_PREFIX}{len(self._marker_names)}"
        private.TraceMe(name).Stop()

    def stop_session(self, *, restart: bool) -> tuple[XSpace, list[Any]]:
        """Return the events, and the table of markers that they refer to by index."""
        marker_table, self._marker_names = list(self._marker_names), {}
        log_directory = Path(self._log_directory)
        log_directory.mkdir(mode=0o700)  # created late, so that a killed kernel leaves no directory
        try:
            with filter_stderr(_PROFILER_LOG_LINE):
                session, self._session = self._session, None
                session.export_to_tb()
                del session
            if restart:
                self.start_session()
            (path,) = log_directory.rglob("*.xplane.pb")
            return parse_xspace(path.read_bytes()), marker_table
        finally:
            shutil.rmtree(log_directory)

    def discard_session(self) -> None:
        with filter_stderr(_PROFILER_LOG_LINE):
            self._session = None
