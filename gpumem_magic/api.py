"""The functions that `gpumem_magic` exports."""

import os
import re
import sys
import time
from collections import deque
from collections.abc import Mapping
from contextlib import ExitStack, nullcontext
from dataclasses import replace
from functools import lru_cache
from pathlib import Path
from types import TracebackType
from typing import Any

from gpumem_magic.analysis.budget import describe_budget_violation
from gpumem_magic.analysis.device_profile import get_most_constrained, has_many_devices
from gpumem_magic.analysis.diff import compare_profiles
from gpumem_magic.analysis.message_diagnosis import diagnose_message
from gpumem_magic.builder.sources import Cell
from gpumem_magic.capture import device_usage, limits
from gpumem_magic.capture.exceptions import parse_memory_error
from gpumem_magic.capture.limits import LimitStatus
from gpumem_magic.capture.rank import get_process_rank
from gpumem_magic.capture.session import Session
from gpumem_magic.capture.termination import SigtermHandler
from gpumem_magic.errors import BudgetError, GpumemError
from gpumem_magic.importers.loading import load_traces
from gpumem_magic.importers.oom_message import parse_oom_message
from gpumem_magic.importers.rank_files import add_block_key, expand_path, get_default_path, reserve_path
from gpumem_magic.interrupts import defer_interrupts
from gpumem_magic.recording import Recording
from gpumem_magic.redaction.text import redact_text
from gpumem_magic.report.comparison import Comparison
from gpumem_magic.report.explanation import Explanation
from gpumem_magic.sizes import QUOTES, parse_size
from gpumem_magic.trace.model import Rank
from gpumem_magic.trace.oom_message import MessageKind

MAX_TEXT_LENGTH = 100_000_000  # characters
_MAX_LABEL_LENGTH = 60

_recent_recordings: deque[Recording] = deque(maxlen=4)  # keeps recent reports available for notes
_recording_by_name: dict[str, Recording] = {}


class Recorder:
    """The context manager that `record` returns."""

    session: Session

    def __init__(
        self,
        limit: str | float | None,
        name: str,
        namespace: Mapping[str, Any],
        cell: Cell | None = None,
        budget: str | float | None = None,
        *,
        is_full: bool = False,
        simulates: bool = True,
        call_site: str = "",
    ) -> None:
        self._call_site = call_site
        self._is_full = is_full
        self._simulates = simulates
        self._budget = None if budget is None else parse_size(budget)
        self._limit = None if limit is None else parse_size(limit)
        self._name = name
        self._namespace = namespace
        self._cell = cell

    def __enter__(self) -> Recording:
        self._recording = Recording()
        self._started_s = int(time.time())
        self._rank = get_process_rank(self._started_s)
        with ExitStack() as exit_stack:
            warning = Session.release_previous_oom()  # first, because that memory could exceed the limit
            if self._limit:
                exit_stack.enter_context(limits.apply_temporary_limit(self._limit))
            limits.refresh_limits()
            self.session = Session(
                self._namespace,
                self._cell,
                records_all_events=self._is_full,
                simulates=self._simulates,
                warning=warning,
            )
            self._exit_stack = exit_stack.pop_all()
        return self._recording

    def __exit__(self, _error_type: object, error: BaseException | None, _traceback: TracebackType | None) -> None:
        with defer_interrupts(), self._exit_stack:
            trace = self.session.finish(error)
            trace = replace(trace, name=redact_text(self._name), rank=self._get_final_rank(trace.rank))
            self._recording.finish(trace, self.session.simulator)
            if not self._simulates:
                self._recording.disable_simulation()
            _register_recording(self._recording, self._name)
        if error or not self._budget:
            return
        if violation := describe_budget_violation(self._recording.analysis, self._budget):
            raise BudgetError(violation)

    def update_rank(self) -> None:
        """Call before code that may destroy the process group, which can be the only source of the rank."""
        self._rank = get_process_rank(self._started_s) or self._rank

    def _get_final_rank(self, current_rank: Rank | None) -> Rank | None:
        rank = current_rank or (self._rank and replace(self._rank, ended_s=int(time.time())))
        return add_block_key(rank, f"{self._name}:{self._call_site}") if rank and self._call_site else rank


class _BlockRecorder(Recorder):
    """Also saves each rank's recording to a file, because a launcher's processes exit with the job."""

    def __enter__(self) -> Recording:
        is_distributed, self._sigterm_handler = bool(get_process_rank()), None
        recording = super().__enter__()
        if is_distributed:
            self._sigterm_handler = SigtermHandler(self._finish_and_save)
        return recording

    def __exit__(self, _error_type: object, error: BaseException | None, _traceback: TracebackType | None) -> None:
        with defer_interrupts(), self._sigterm_handler.defer_during_block() if self._sigterm_handler else nullcontext():
            self._finish_and_save(error)

    def _finish_and_save(self, error: BaseException | None) -> None:
        try:
            super().__exit__(None, error, None)
        finally:
            if self._recording.is_finished and self._recording.trace.rank:
                try:
                    with self._recording.postpone_simulation():  # the launcher may be about to kill this process
                        self._recording.save(reserve_path(get_default_path(self._name)))
                except GpumemError as save_error:
                    print(redact_text(f"gpumem: {save_error}"), file=sys.stderr)


def _register_recording(recording: Recording, name: str) -> None:
    _recent_recordings.append(recording)
    if name:
        _recording_by_name[name] = recording


def record(
    limit: str | float | None = None,
    budget: str | float | None = None,
    *,
    name: str = "",
    full: bool = False,
    simulate: bool = True,
) -> Recorder:
    """Record a `with` block. The recording can be read after the block exits, also if it raised an exception.

    `limit` makes each GPU behave like one of that size during the block. If the block allocates more than `budget`, or
    would not fit the GPU that `budget` names, it raises BudgetError on exit. `full` details every step of a long run.

    After a fatal OOM, the first use of the report runs the step again on a fake copy of the model, to project its peak
    and to find a plan. `simulate=False` turns that off, and with it `Recording.simulate` and `Recording.plan`.

    In a job of several ranks, each also writes NAME.rankN.gpumem, or with no name gpumem.rankN.gpumem. Further
    blocks with the same name write NAME.block2.rankN.gpumem and so on.
    """
    caller = sys._getframe(1)
    call_site = f"{Path(caller.f_code.co_filename).name}:{caller.f_lineno}"
    return _BlockRecorder(
        limit, name, caller.f_globals, budget=budget, is_full=full, simulates=simulate, call_site=call_site
    )


def mark(label: str) -> None:
    """Add `label` to the timeline at the current event. Outside a recording, do nothing."""
    Session.add_mark(_normalize_label(str(label)))


@lru_cache(maxsize=256)
def _normalize_label(text: str) -> str:
    return redact_text(" ".join(text.split()))[:_MAX_LABEL_LENGTH]


def last(name: str | None = None) -> Recording:
    """Return the latest recording, or the latest one named `name`."""
    if name is not None and name not in _recording_by_name:
        raise GpumemError(f"no recording is named {name!r}; known names: {', '.join(_recording_by_name) or 'none'}")
    if not _recent_recordings:
        raise GpumemError("nothing has been recorded yet; use %%gpumem or gpumem_magic.record()")
    return _recent_recordings[-1] if name is None else _recording_by_name[name]


def list_recording_names() -> list[str]:
    return list(_recording_by_name)


def load(path: str | os.PathLike[str], *more: str | os.PathLike[str]) -> Recording:
    """Open a recording, a notebook or HTML file with reports, a PyTorch snapshot or a TensorFlow profile.

    This needs no framework or GPU, and executes nothing in the file. If the file has several reports, return the last;
    `FILE#2` or `FILE#name` selects another. To merge the ranks of a job into one recording, pass their files, a glob
    pattern, their directory, or the path that they were saved under.
    """
    return list(load_all(path, *more).values())[-1]


def load_all(*paths: str | os.PathLike[str]) -> dict[str, Recording]:
    """Return the recordings in `paths` by name, with each job's ranks merged."""
    return {name: Recording(trace) for name, trace in load_traces(paths).items()}


def load_and_register(path: str, *more: str) -> dict[str, Recording]:
    """Load recordings for lookup by name. A name that another recording already has gets the file's stem as prefix."""
    recordings = {}
    for name, recording in load_all(path, *more).items():
        trace = recording.trace
        is_taken = name in _recording_by_name and _recording_by_name[name].trace.id != trace.id
        unique_name = f"{redact_text(Path(path).stem)}#{name}" if is_taken and trace.name else name
        recordings[unique_name] = recording
        _register_recording(recording, unique_name)
    return recordings


def diff(before: Recording | str | os.PathLike[str], after: Recording | str | os.PathLike[str]) -> Comparison:
    """Compare two recordings at their peaks. `before` and `after` can also be recording names or paths."""
    old_name, old = _resolve_recording(before, "the first")
    new_name, new = _resolve_recording(after, "the second")
    diffs = compare_profiles(old.require_profiles("compare"), new.require_profiles("compare"))
    if has_many_devices(new.trace):
        old_profile = get_most_constrained([pair.before for pair in diffs])
        new_profile = get_most_constrained([pair.after for pair in diffs])
        diffs = [pair for pair in diffs if pair.before is old_profile or pair.after is new_profile]
    return Comparison(diffs, (old_name, new_name))


def find_recording(reference: str | None, *, may_load: bool = True) -> Recording:
    """Return the recording whose id, name or path is `reference`, or the latest one if `reference` is empty."""
    if not reference:
        return last()
    by_id = {recording.trace.id: recording for recording in (*_recent_recordings, *_recording_by_name.values())}
    if reference in by_id:
        return by_id[reference]
    if re.fullmatch("[0-9a-f]{12}", reference) and reference not in _recording_by_name:
        raise GpumemError("the kernel no longer has that recording; %gpumem_load this notebook's file to restore it")
    return _resolve_recording(reference, "")[1] if may_load else last(reference)


def _resolve_recording(reference: Recording | str | os.PathLike[str], default_name: str) -> tuple[str, Recording]:
    if isinstance(reference, Recording):
        return reference.trace.name or default_name, reference
    if isinstance(reference, str) and reference in _recording_by_name:
        return reference, _recording_by_name[reference]
    if _recording_by_name and "#" not in str(reference) and not expand_path(reference):
        raise GpumemError(
            f"{str(reference)!r} is neither a file nor a recording's name; known names: {', '.join(_recording_by_name)}"
        )
    path = Path(reference)
    return redact_text(path.name if "#" in path.suffix else path.stem), load(reference)


def explain(text: str | bytes | BaseException | None = None) -> Explanation:
    """Diagnose an out-of-memory message, log or exception. `text` defaults to the last uncaught exception."""
    source = getattr(sys, "last_value", None) if text is None else text
    if source is None:
        raise GpumemError("there is no last error to explain; pass the text of the message")
    if isinstance(source, BaseException):
        message = parse_memory_error(source)
    elif len(source) > MAX_TEXT_LENGTH:
        raise GpumemError(f"the text has over {MAX_TEXT_LENGTH:,} characters; pass only the part around the error")
    else:
        message = parse_oom_message(source.decode(errors="replace") if isinstance(source, bytes) else source)
    if not message:
        subject = f"the {type(source).__name__}" if isinstance(source, BaseException) else "the text"
        raise GpumemError(f"{subject} contains no out-of-memory message from PyTorch, TensorFlow, JAX or CUDA")
    if not isinstance(source, BaseException):
        return Explanation(message, diagnose_message(message))
    device_index = message.fields.get("device", 0)
    if message.kind is MessageKind.POOL:  # the message lacks the pool size, so read it from this process
        for allocator in device_usage.list_allocators():
            if allocator.device == f"GPU:{device_index}" and allocator.preallocates:
                message = replace(message, fields={"total": allocator.reserved_bytes} | message.fields)
    return Explanation(message, diagnose_message(message, limits.get_limit_bytes(message.framework, device_index)))


def limit(size: str | float | None, device: int | str | None = None) -> LimitStatus:
    """Make every GPU, or only `device`, behave like a GPU of `size`. None or "off" removes the limit."""
    is_off = size is None or str(size).strip().strip(QUOTES).lower() in ("off", "none")
    limits.set_limit(None if size is None or is_off else parse_size(size), device)
    return limits.get_limit_status()
