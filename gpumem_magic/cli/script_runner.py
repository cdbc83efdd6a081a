"""Runs a script as `python` would, inside a recording."""

import atexit
import builtins
import gc
import io
import os
import sys
import threading
from collections.abc import Sequence
from contextlib import suppress
from functools import partial
from importlib.machinery import SourceFileLoader
from pathlib import Path
from types import ModuleType

from gpumem_magic.analysis.device_profile import get_most_constrained
from gpumem_magic.api import Recorder
from gpumem_magic.autosave import Autosave
from gpumem_magic.builder.sources import Cell
from gpumem_magic.capture.rank import get_process_rank
from gpumem_magic.capture.termination import SigtermHandler, Terminated
from gpumem_magic.errors import BudgetError, FileError, GpumemError
from gpumem_magic.importers.rank_files import get_default_path, get_rank_path, reserve_path
from gpumem_magic.recording import Recording
from gpumem_magic.redaction.text import redact_text
from gpumem_magic.report.headline import Headline
from gpumem_magic.report.remarks import NO_MEMORY_USED
from gpumem_magic.trace.file import validate_output_path

OVER_BUDGET_STATUS = 3


def run_script(
    script: str,
    arguments: Sequence[str],
    limit: str | None,
    budget: str | None,
    save: str | None,
    *,
    is_full: bool,
    simulates: bool,
) -> None:
    """Exit with the script's status. The report goes to stderr, so that stdout has only the script's output."""
    path, save_path = Path(script).absolute(), Path(save).expanduser().absolute() if save else None
    if save_path:
        validate_output_path(get_rank_path(save_path, get_process_rank()))
    loader = SourceFileLoader("__main__", str(path))
    try:
        source = loader.get_source("__main__") or ""
    except (ImportError, SyntaxError, UnicodeError) as read_error:
        raise FileError(f"cannot run {script}: {getattr(read_error.__cause__, 'strerror', read_error)}") from read_error
    module = sys.modules["__main__"] = ModuleType("__main__")
    vars(module).update(__file__=str(path), __loader__=loader, __builtins__=builtins, __cached__=None)
    sys.argv[:], sys.path[0] = [script, *arguments], str(path.resolve().parent)
    recorder = Recorder(
        limit, path.stem, vars(module), Cell(str(path), source), budget, is_full=is_full, simulates=simulates
    )
    recording, process_id = recorder.__enter__(), os.getpid()
    if save_path:
        recorder.session.call_between_passes(Autosave(recorder.session, recording, save_path, path.stem))
    rank_path = reserve_path(save_path or get_default_path(path.stem))  # before the script's own record() blocks
    finish = partial(_finish_recording, recorder, recording, rank_path, is_save_requested=bool(save_path))
    sigterm_handler = SigtermHandler(finish) if get_process_rank() else None
    error: BaseException | None = None
    try:
        try:
            error = _execute_script(source, path, module)
            recorder.update_rank()
            if not isinstance(error, Terminated):
                _run_shutdown_sequence()
        finally:
            if sigterm_handler:
                sigterm_handler.defer_signal()
    except (KeyboardInterrupt, Terminated) as interrupt:
        error = error if _get_exit_status(error) else interrupt
    if os.getpid() != process_id:  # a forked child that reached the script's end has no recording of its own
        sys.exit(_get_exit_status(error))
    status = finish(error)
    if sigterm_handler:
        sigterm_handler.uninstall()
    if sys.version_info >= (3, 15) and sum(not thread.daemon for thread in threading.enumerate()) > 1:
        _exit_without_joining(status)
    sys.exit(status)


def _exit_without_joining(status: str | int | None) -> None:
    """After an interrupted join, Python 3.15 would wait for the threads again as it finalizes."""
    for value in gc.get_objects():
        if issubclass(type(value), io.TextIOWrapper | io.BufferedWriter | io.BufferedRandom):
            with suppress(OSError, ValueError):  # the file is closed
                value.flush()
    os._exit(status if isinstance(status, int) else int(status is not None))


def _execute_script(source: str, path: Path, module: ModuleType) -> BaseException | None:
    """Run the script's main thread. Print and return its exception."""
    try:
        exec(compile(source, path, "exec", dont_inherit=True), vars(module))
    except SystemExit as exit_request:
        return SystemExit(exit_request.code)  # as in Python, its frames are freed before other threads continue
    except BaseException as raised:  # noqa: BLE001 - printed below, as the interpreter would
        error = raised.with_traceback(raised.__traceback__ and raised.__traceback__.tb_next)
    else:
        return None
    if not isinstance(error, Terminated):
        sys.excepthook(type(error), error, error.__traceback__)
    return error


def _run_shutdown_sequence() -> None:
    """Drain thread pools, join non-daemon threads and run `atexit` handlers, in the interpreter's order.

    An `atexit` handler of our own would run too late to set the exit status.
    """
    # The interpreter calls `_shutdown` again at exit, which would resume an interrupted join.
    join_threads, vars(threading)["_shutdown"] = vars(threading)["_shutdown"], lambda: None
    try:
        join_threads()
    except KeyboardInterrupt:
        atexit._run_exitfuncs()
        raise
    atexit._run_exitfuncs()


def _get_exit_status(error: BaseException | None) -> str | int | None:
    if isinstance(error, SystemExit):
        return error.code
    return 130 if isinstance(error, KeyboardInterrupt) else int(bool(error))


def _finish_recording(
    recorder: Recorder, recording: Recording, path: Path, error: BaseException | None, *, is_save_requested: bool
) -> str | int | None:
    """End, save and report the recording. Return the exit status."""
    status = _get_exit_status(error)
    messages: list[object] = []
    try:
        recorder.__exit__(None, error if status else None, None)
    except BudgetError as violation:
        messages, status = [violation], OVER_BUDGET_STATUS
    rank = recording.trace.rank
    if rank or isinstance(error, Terminated):  # the launcher may be about to kill this process
        recording.cancel_simulation()
    try:
        if is_save_requested or rank:
            with recording.postpone_simulation():  # the measurement is safe even if the simulation is killed
                messages[:0] = recording.write_file(path)
        if recording.has_pending_simulation:
            messages += _complete_simulation(recording)
            if is_save_requested:
                messages += recording.write_file(path)
        if rank and not rank.index:
            messages.insert(
                0, f"to compare the ranks, run this in the directory of their files: gpumem-magic show {path.name}"
            )
    except GpumemError as save_error:
        messages, status = [*messages, save_error], status or 1
    if not getattr(sys.stdout, "closed", False):
        sys.stdout.flush()
    lines = [_format_report(recording), *(redact_text(f"\ngpumem-magic: {message}") for message in messages)]
    stream = sys.__stderr__ if getattr(sys.stderr, "closed", False) else sys.stderr  # it may be a closed log file
    print("\n".join(lines) + "\n", end="", file=stream, flush=True)  # one write, because ranks share the stream
    return status


def _complete_simulation(recording: Recording) -> list[str]:
    """Return a message if it was interrupted."""
    try:
        if _is_terminal(sys.stderr):
            print("gpumem-magic: simulating the failed step; press Ctrl+C to skip that", file=sys.stderr, flush=True)
        recording.complete_plan()
    except KeyboardInterrupt:
        recording.cancel_simulation()
        return ["the simulation was interrupted, so the report has no plan"]
    return []


def _is_terminal(stream: object) -> bool:
    """The script may have closed or replaced `stream`."""
    return isinstance(stream, io.TextIOBase) and not stream.closed and stream.isatty()


def _format_report(recording: Recording) -> str:
    """Return the full report, or a single line on ranks other than 0."""
    trace, profiles, _ = recording.analysis
    if not (trace.rank and trace.rank.index):
        return f"\n{recording}"
    sentence = Headline.from_profile(get_most_constrained(profiles)).sentence if profiles else NO_MEMORY_USED
    return f"gpumem-magic: rank {trace.rank.index}: {sentence}"
