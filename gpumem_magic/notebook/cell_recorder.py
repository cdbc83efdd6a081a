"""Records one `%%gpumem` cell: shows the live view while it runs, then replaces that with the report."""

import argparse
import sys
import weakref
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path
from typing import TYPE_CHECKING, Any

from IPython.core.interactiveshell import InteractiveShell
from IPython.display import DisplayHandle

from gpumem_magic.api import Recorder
from gpumem_magic.autosave import Autosave
from gpumem_magic.builder.sources import Cell
from gpumem_magic.capture.exceptions import parse_memory_error
from gpumem_magic.capture.patches import patch_attribute
from gpumem_magic.errors import BudgetError, GpumemError
from gpumem_magic.interrupts import defer_interrupts
from gpumem_magic.notebook.cell_notes import cell_notes
from gpumem_magic.notebook.options import raise_as_usage_error
from gpumem_magic.notebook.progress import show_progress
from gpumem_magic.recording import Recording
from gpumem_magic.redaction.text import redact_text
from gpumem_magic.trace.embedding import MIME_TYPE
from gpumem_magic.trace.file import validate_output_path

if TYPE_CHECKING:
    from gpumem_magic.notebook.live_view import LiveView


class CellRecorder:
    def __init__(self, shell: InteractiveShell, args: argparse.Namespace, filename: str, source: str) -> None:
        """Start recording. Invalid `args` raise UsageError here, before the user's code runs."""
        self._shell = shell
        self._args = args
        self._has_front_end = hasattr(shell, "kernel")
        self._handle = DisplayHandle()
        self._live_view: LiveView | None = None
        self._progress_handle: DisplayHandle | None = None
        self._was_cleared = False
        self._is_saved = False
        self._exit_stack = ExitStack()
        self._notes_key = cell_notes.create_key(shell, f"{args.name}\n{source}")
        # The cell may change the working directory.
        self._save_path = Path(args.save).expanduser().absolute() if args.save else None
        with raise_as_usage_error():
            if self._save_path:
                validate_output_path(self._save_path)
            self._recorder = Recorder(
                args.limit,
                args.name,
                shell.user_ns,
                Cell(filename, source),
                args.budget,
                is_full=args.full,
                simulates=not args.no_simulate,
            )
            self._recording = self._recorder.__enter__()
        if self._save_path:
            session = self._recorder.session
            session.call_between_passes(Autosave(session, self._recording, self._save_path, args.name))

    def show_live_view(self) -> None:
        if not self._has_front_end or self._args.quiet:
            return
        from gpumem_magic.notebook.live_view import LiveView

        self._live_view = LiveView(self._recorder.session)
        self._live_view.start()
        self._exit_stack.callback(self._live_view.stop)
        self._handle.display(
            _build_widget_bundle(self._live_view.widget) | {"text/plain": "gpumem: recording…"}, raw=True
        )
        publisher = self._shell.display_pub
        clear_output: Any = publisher.clear_output

        def clear_and_track(*args: Any, **kwargs: Any) -> None:
            self._was_cleared = True
            clear_output(*args, **kwargs)

        self._exit_stack.callback(patch_attribute(publisher, "clear_output", clear_and_track))
        show_traceback: Any = self._shell.showtraceback

        def reserve_progress_output(*args: Any, **kwargs: Any) -> None:
            """Below a long traceback, the progress bar would be out of sight."""
            if not self._args.no_simulate and parse_memory_error(sys.exception()):
                self._progress_handle = DisplayHandle()
                self._progress_handle.display({"text/plain": ""}, raw=True)
            show_traceback(*args, **kwargs)

        self._exit_stack.callback(patch_attribute(self._shell, "showtraceback", reserve_progress_output))

    def finish(self, error: BaseException | None) -> None:
        """Interrupts are deferred, so that a second press of Stop does not discard the report."""
        violation = None
        with defer_interrupts():
            try:
                self._exit_stack.close()
            finally:
                try:
                    self._recorder.__exit__(None, error, None)
                except BudgetError as budget_error:
                    violation = budget_error
            cell_notes.attach(self._notes_key, self._recording)
            needs_simulation = self._recording.has_pending_simulation and (self._save_path or not self._args.quiet)
            is_report_delayed = needs_simulation and not self._has_front_end  # a terminal cannot update its output
            if self._save_path:
                with self._recording.postpone_simulation():
                    self._is_saved = _save_with_note_updates(self._recording, self._save_path)
            if not self._args.quiet and not is_report_delayed:
                self._show_report()
        if needs_simulation:
            self._complete_simulation()
        if not self._args.quiet and is_report_delayed:
            self._show_report()
        if violation:
            raise violation

    def _complete_simulation(self) -> None:
        """An interrupt only ends the simulation, so that the cell still ends with the user's error."""
        recording = self._recording
        try:
            with show_progress(self._shell, self._progress_handle) as on_progress:
                if recording.planner:
                    on_progress(0.0, "")
                recording.complete_projection()
                self._publish_trace()
                if recording.has_pending_simulation:
                    recording.complete_plan(on_progress)
                    self._publish_trace()
        except KeyboardInterrupt:
            recording.cancel_simulation()
            if not (recording.trace.projection and recording.trace.projection.plan_set):
                print("gpumem: the simulation was interrupted; %gpumem_plan searches for a plan.", file=sys.stderr)

    def _publish_trace(self) -> None:
        """Update the saved file and the displayed report."""
        with defer_interrupts(), self._recording.postpone_simulation():
            if self._save_path and self._is_saved:
                _try_save(self._recording.save, self._save_path)
            if self._has_front_end and not self._args.quiet:
                self._handle.update(self._try_build_report(), raw=True)

    def _try_build_report(self) -> dict[str, Any]:
        try:
            with self._recording.postpone_simulation():
                return self._build_report()
        except Exception as render_error:  # noqa: BLE001 - the cell's own outcome must stay visible
            detail = redact_text(repr(render_error))
            return {"text/plain": f"gpumem: the report could not be drawn ({detail}); see gpumem_magic.last()."}

    def _show_report(self) -> None:
        report = self._try_build_report()
        # JupyterLab hides an output whose widget closes, even if another widget has replaced it.
        needs_new_output = self._was_cleared or self._args.widget
        if self._live_view and needs_new_output:
            self._handle.update({"text/plain": ""}, raw=True)  # the cleared output may have been a different one
        if self._live_view and not needs_new_output:
            self._handle.update(report, raw=True)
        else:
            self._handle = DisplayHandle()
            self._handle.display(report, raw=True)
        if self._has_front_end and not self._args.widget:
            update_on_note_change(self._handle, self._recording)
        if self._live_view:
            self._live_view.close()

    def _build_report(self) -> dict[str, Any]:
        if not self._has_front_end:
            return {"text/plain": repr(self._recording)}
        bundle: dict[str, Any] = self._recording._repr_mimebundle_()
        if self._args.widget and "text/html" in bundle:
            # The other MIME types stay in the bundle, for front ends without widgets.
            del bundle[MIME_TYPE]  # JupyterLab would prefer it
            bundle = _build_widget_bundle(self._recording.widget()) | bundle
        return bundle


def update_on_note_change(handle: DisplayHandle, recording: Recording) -> None:
    """Redisplay `recording` in `handle` whenever it has notes that the output lacks."""
    proxy = weakref.proxy(recording)
    recording.add_note_listener(
        lambda is_displayed: None if is_displayed else handle.update(proxy._repr_mimebundle_(), raw=True)
    )


def _save_with_note_updates(recording: Recording, path: Path) -> bool:
    proxy = weakref.proxy(recording)
    recording.add_note_listener(lambda _is_displayed: _try_save(proxy.save_notes, path))
    return _try_save(recording.save, path)


def _try_save(save: Callable[[Path], object], path: Path) -> bool:
    try:
        save(path)
    except GpumemError as save_error:
        print(redact_text(f"gpumem: {save_error}. gpumem_magic.last().save(...) can still write it."), file=sys.stderr)
        return False
    return True


def _build_widget_bundle(widget: Any) -> dict[str, Any]:
    """Build the bundle manually, because ipywidgets 7 displays widgets without a display id for updates."""
    view = {"version_major": 2, "version_minor": 0, "model_id": widget.model_id}
    return {"application/vnd.jupyter.widget-view+json": view}
