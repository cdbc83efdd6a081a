"""The `Recording` class, which the public API returns."""

import hashlib
import os
import secrets
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from functools import cached_property, partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal
from weakref import WeakSet

from gpumem_magic import simulation
from gpumem_magic.analysis.device_profile import DeviceProfile, create_profiles, require_replayable, select_profile
from gpumem_magic.analysis.findings import Finding, collect_findings
from gpumem_magic.analysis.note_anchors import anchor_note
from gpumem_magic.analysis.trace_analysis import Analysis
from gpumem_magic.capture.session import Session
from gpumem_magic.capture.simulator import StepSimulator
from gpumem_magic.errors import GpumemError, SimulationError
from gpumem_magic.garbage_collection import pause_gc
from gpumem_magic.importers.rank_files import get_rank_path
from gpumem_magic.planning.planner import Planner
from gpumem_magic.planning.search import ProgressCallback
from gpumem_magic.redaction.text import redact_text
from gpumem_magic.report import note_sync, plots
from gpumem_magic.report.bands import Grouping
from gpumem_magic.report.dataframe import to_dataframe
from gpumem_magic.report.fit import FitReport, resolve_gpu
from gpumem_magic.report.html_output import build_mime_bundle, render_page
from gpumem_magic.report.notes import build_note_output
from gpumem_magic.report.plan import PlanReport
from gpumem_magic.report.remarks import collect_remarks
from gpumem_magic.report.summary import build_summary
from gpumem_magic.report.text import render_text
from gpumem_magic.sharing.issue_bundle import redact_for_sharing, write_issue_bundle
from gpumem_magic.sharing.recording_file import RecordingFile, Writer
from gpumem_magic.sharing.snapshot_export import write_snapshot
from gpumem_magic.sizes import format_bytes, parse_size
from gpumem_magic.trace import file
from gpumem_magic.trace.embedding import MIME_TYPE
from gpumem_magic.trace.model import Note, PlanSet, Trace
from gpumem_magic.trace.notes import MAX_NOTE_LENGTH, get_active_notes, get_next_order, is_carried, merge_notes

if TYPE_CHECKING:
    from matplotlib.figure import Figure

    from gpumem_magic.report.panel import WhatIfPanel
    from gpumem_magic.report.widget import ReportWidget

DEFAULT_ISSUE_DIRECTORY = "gpumem-issue"

type FileFormat = Literal["recording", "page", "snapshot"]

_FORMAT_BY_SUFFIX: dict[str, FileFormat] = {".html": "page", ".htm": "page", ".pickle": "snapshot", ".pkl": "snapshot"}
_LOADED_OBSTACLE = "it was loaded from a file, which has no model"
_DISABLED_OBSTACLE = "it was recorded with --no-simulate or simulate=False"
_SIMULATED_OBSTACLE = "it is itself a simulation; use the recording that it was made from"
_live_recordings: "WeakSet[Recording]" = WeakSet()


def _ignore_progress(_fraction: float, _subject: str) -> None:
    pass


class Recording:
    """The GPU memory usage of one cell or block. A notebook displays it as the report, and `print` gives the text."""

    def __init__(self, trace: Trace | None = None) -> None:
        self._trace: Trace | None = None
        self.planner: Planner | None = None
        self._planner_obstacle = _LOADED_OBSTACLE  # why `planner` is None
        self._is_projection_pending = self._is_plan_pending = False
        self._is_simulation_postponed = False
        self._is_loaded = trace is not None  # otherwise this process recorded it, and saves it under its rank
        self._note_listeners: list[Callable[[bool], object]] = []
        self._displayed_notes: list[Note] | None = None  # the page's notes, until it acknowledges the kernel's
        self._deleted_notes: list[Note] = []  # for undo; never saved
        self._file_by_path: dict[Path, RecordingFile] = {}
        if trace:
            self._store_trace(trace)

    def summary(self) -> dict[str, Any]:
        """Return the main statistics as a JSON-serializable dict. Sizes are in bytes, and None means unknown."""
        return build_summary(self.analysis)

    def fit(
        self,
        size: str | float,
        settings: str | None = None,
        *,
        other_batch: "Recording | None" = None,
        batch_sizes: tuple[int, int] | None = None,
        largest_batch: bool = False,
        longest_sequence: bool = False,
    ) -> FitReport:
        """Replay the recording on a GPU of `size`, with the allocator `settings` or else the recorded ones.

        After a fatal OOM, the simulated whole step is replayed. `largest_batch` and `longest_sequence` also find the
        largest batch size and sequence length that fit, by simulation.

        A loaded file cannot be simulated. For its largest batch size pass `other_batch`, a recording of the same code
        at another batch size. `batch_sizes` is this recording's and `other_batch`'s; by default they are inferred from
        the input shapes.
        """
        if batch_sizes and other_batch is None:
            raise GpumemError("batch_sizes (--batch-sizes) needs a second recording, at another batch size")
        other_profiles = None if other_batch is None else require_replayable(other_batch.require_profiles("replay"))
        profiles = require_replayable(self.require_profiles("replay"))
        is_requested = {"batch_size": largest_batch and other_batch is None, "sequence_length": longest_sequence}
        maxima: dict[str, int | None] = {}
        for name in filter(is_requested.get, is_requested):
            if settings is not None:
                raise GpumemError(f"the largest {name} is simulated with the recorded allocator; omit settings")
            hint = "; pass a recording at another batch size as other_batch (--batch)" if name == "batch_size" else ""
            planner = self._require_planner(hint)
            maxima[name] = planner.find_largest(name, resolve_gpu(planner.profile, parse_size(size)))
        return FitReport(profiles, parse_size(size), settings, other_profiles, batch_sizes, maxima)

    def simulate(self, **changes: Any) -> "Recording":
        """Return a recording of whole steps with `changes`, simulated on a fake copy of the model in unlimited memory.

        The changes are `batch_size`, `gradient_accumulation_steps`, `sequence_length`, `image_size`, `precision`
        ("autocast", "half_frozen", "bfloat16" or "float16"), `checkpointing` (True, or a list of layer names),
        `optimizer` ("fused", "8bit", "adafactor" or "sgd"), `chunked_loss`, `no_grad`, `logits_to_keep`,
        `prefill_chunk_size` and `allocator_settings`. Raise SimulationError if the step cannot be simulated.
        """
        planner = self._require_planner()
        recording = Recording(simulation.simulate_trace(planner, simulation.parse_changes(changes, planner)))
        recording._planner_obstacle = _SIMULATED_OBSTACLE
        return recording

    def plan(self, size: str | float | None = None, *, on_progress: ProgressCallback = _ignore_progress) -> PlanReport:
        """Return the changes with which the step fits a GPU of `size`, by default the recorded GPU or limit.

        A loaded file has only the plans that were saved with it. `on_progress(fraction, subject)` is called before each
        simulation.
        """
        parsed_size = None if size is None else parse_size(size)
        profile = self.planner.profile if self.planner else select_profile(None, self.require_profiles("plan"))
        gpu = None if parsed_size is None else resolve_gpu(profile, parsed_size)
        stored = self.trace.projection and self.trace.projection.plan_set
        if stored and (gpu is None or (gpu.size_bytes == stored.gpu_bytes and not self.planner)):
            return PlanReport(stored)
        hint = f"; its stored plans are for {format_bytes(stored.gpu_bytes)}" if stored and not self.planner else ""
        planner = self._require_planner(hint)
        on_progress(0.0, "")
        self.complete_projection()
        plan_set = planner.plan(gpu, on_progress)
        if gpu is None and simulation.needs_automatic_plan(self.trace):
            self._store_plan_set(plan_set)
        return PlanReport(plan_set)

    def what_if(self) -> "WhatIfPanel":
        """Return an ipywidget that replays the recording with the GPU, allocator settings and changes chosen in it."""
        from gpumem_magic.report.panel import SimulatedStep, WhatIfPanel

        profiles, step = require_replayable(self.require_profiles("replay")), None
        with suppress(Exception):  # the replay needs no simulator; the panel then has no controls for the step
            planner = self._require_planner()
            step = SimulatedStep(planner.profile.device.name, planner.step, self._simulate_trace)
        return WhatIfPanel(profiles, step)

    def note(
        self,
        text: str,
        *,
        at: int | str | None = None,
        step: int | None = None,
        layer: str | None = None,
        device: str | None = None,
    ) -> None:
        """Add a note to the whole run, or to an event and a `layer`.

        `at` is "peak", "failure", a mark's label or an event number. `step` selects the peak of that step.
        """
        if not text.strip():
            raise GpumemError("a note needs some text")
        notes = self.trace.notes
        note = Note("", 0, _normalize_text(text), order=get_next_order(notes))
        if (at, step, layer, device) != (None,) * 4:
            note = anchor_note(note, select_profile(device, self.require_profiles("point at")), at, step, layer or "")
        # Rerunning the cell must not duplicate the note, even if only the page has the first copy.
        note = replace(note, id=hashlib.sha256(ascii([self.trace.id, note]).encode()).hexdigest()[:12])
        duplicates = (other for other in notes if replace(other, id=note.id, revision=0, order=note.order) == note)
        self._write_note(next(duplicates, note), text)

    def edit_note(self, number: int, text: str) -> None:
        """Replace the text of note `number`, counted from 1 as in the report. An empty `text` deletes the note."""
        notes = get_active_notes(self._get_displayed_notes())
        if not 1 <= number <= len(notes):
            raise GpumemError(f"there is no note {number}; the recording has {len(notes)}")
        self._write_note(notes[number - 1], text)

    def restore_note(self) -> None:
        """Undo the latest deletion of a note."""
        notes = get_active_notes(self.trace.notes)
        # Skip a note that the page has restored, and a carried note that a new note has replaced.
        self._deleted_notes = [
            deleted
            for deleted in self._deleted_notes
            if not any(note.id == deleted.id or (is_carried(deleted) and note.text == deleted.text) for note in notes)
        ]
        if not self._deleted_notes:
            raise GpumemError("there is no deleted note to restore")
        note = self._deleted_notes.pop()
        self._write_note(note, note.text)

    def save(self, path: str | os.PathLike[str]) -> Path:
        """Write a .gpumem file, an .html page or a PyTorch snapshot (.pickle), depending on the suffix of `path`.

        Only a writable regular file that is named *.gpumem, or that gpumem-magic wrote, is replaced. If notes would be
        lost, or a failed run would replace a better one, the earlier file is kept as run.backup1.gpumem. In a job of
        several ranks, run.gpumem becomes run.rank0.gpumem and so on. Return the path that was written.
        """
        requested_path = Path(path).expanduser()
        for message in self.write_file(requested_path):
            print(f"gpumem: {message}", file=sys.stderr)
        return self._get_rank_path(requested_path)

    def share(self, folder: str | os.PathLike[str] = DEFAULT_ISSUE_DIRECTORY, *, source: bool = True) -> Path:
        """Write the files for an issue to the new directory `folder`, and return it. `source=False` omits all code."""
        self.complete_plan()
        active_ids = {note.id for note in get_active_notes(self.trace.notes)}
        notes = [note for note in self._get_displayed_notes() if note.id in active_ids]
        trace = redact_for_sharing(replace(self.trace, notes=notes), has_source=source)
        analysis = self.analysis._replace(trace=trace) if source else Analysis.from_trace(trace)
        return write_issue_bundle(analysis, Path(folder).expanduser())

    def plot(self, chart: plots.Chart = "timeline", *, by: Grouping = "layer", device: str | None = None) -> "Figure":
        """Return a matplotlib figure colored by "layer", "category" or "line". `device` defaults to the fullest."""
        if chart == "fragmentation":
            _require_blocks(self.trace)
        return plots.plot_profile(select_profile(device, self.require_profiles("draw")), chart, by)

    def widget(self) -> "ReportWidget":
        """Return the viewer as an ipywidget, with the traits `cursor`, `selection` and `device`."""
        from gpumem_magic.report.widget import ReportWidget

        self.require_profiles("draw")
        widget = ReportWidget(self.analysis, self.update_notes)
        self.add_note_listener(lambda _is_displayed: widget.set_notes(self.trace.notes))
        return widget

    def to_dataframe(self) -> Any:
        """Return a pandas DataFrame with one row for each allocation. Requires pandas."""
        _require_blocks(self.trace)
        return to_dataframe(self.trace)

    def __repr__(self) -> str:
        return render_text(self.analysis) if self.is_finished else "<Recording in progress>"

    def _repr_mimebundle_(self, **_options: Any) -> dict[str, Any]:
        note_sync.register_comm_target(self._receive_notes, self._acknowledge_notes)
        bundle: dict[str, Any] = build_mime_bundle(self.analysis) if self.is_finished else {"text/plain": repr(self)}
        if self._is_loaded and MIME_TYPE in bundle:
            bundle[MIME_TYPE]["is_loaded"] = True  # not a rerun, so the cell's previous notes do not carry over
        return bundle

    def __getstate__(self) -> dict[str, Any]:
        """The planner's fake copy of the model cannot be pickled."""
        self.complete_plan()
        obstacle = "it is a copy, which has no model" if self.planner else self._planner_obstacle
        return vars(self) | {"planner": None, "_planner_obstacle": obstacle}

    # The remaining public members serve the rest of this package. They are not part of the documented API.

    @property
    def is_finished(self) -> bool:
        return self._trace is not None

    @property
    def trace(self) -> Trace:
        """Unlike the trace of a cached profile, this one has the latest notes."""
        if self._trace is None:
            raise GpumemError("a recording can be read once its `with` block has ended")
        return self._trace

    @property
    def analysis(self) -> Analysis:
        self.complete_plan()
        return Analysis(self.trace, self._profiles, self._findings)

    @property
    def has_pending_simulation(self) -> bool:
        """Whether `complete_plan` has work to do and may do it now. An active recording would record it."""
        is_pending = self._is_projection_pending or self._is_plan_pending
        return is_pending and not self._is_simulation_postponed and not Session.is_active()

    def finish(self, trace: Trace, simulator: StepSimulator | None = None) -> None:
        """After a fatal OOM, the projection and the plan are computed when a view or a file first needs them."""
        self._store_trace(trace)
        self.planner = Planner(simulator, self.trace) if simulator else None
        self._planner_obstacle = simulation.describe_missing_planner(trace)
        self._is_projection_pending = simulation.has_fatal_oom(trace)

    def disable_simulation(self) -> None:
        self.planner, self._planner_obstacle = None, _DISABLED_OBSTACLE
        self.cancel_simulation()

    def complete_projection(self) -> None:
        """Each pending stage is attempted once, so that a view does not restart one that the user interrupted."""
        if self._is_projection_pending and self.has_pending_simulation:
            self._is_projection_pending = False
            self._update_trace(simulation.add_projection(self.trace, self.planner, self._planner_obstacle))
            self._is_plan_pending = simulation.needs_automatic_plan(self.trace)

    def complete_plan(self, on_progress: ProgressCallback = _ignore_progress) -> None:
        self.complete_projection()
        if self.planner and self.has_pending_simulation:
            self._is_plan_pending = False
            plan_set, warnings = simulation.search_plans(self.planner, on_progress)
            if plan_set:
                self._store_plan_set(plan_set)
            else:
                self._update_trace(replace(self.trace, warnings=self.trace.warnings + warnings))

    def cancel_simulation(self) -> None:
        """Drop the pending stages. `plan` and `simulate` still work."""
        self._is_projection_pending = self._is_plan_pending = False

    @contextmanager
    def postpone_simulation(self) -> Iterator[None]:
        """In the block, views and files have only the stages that are already complete."""
        was_postponed, self._is_simulation_postponed = self._is_simulation_postponed, True
        try:
            yield
        finally:
            self._is_simulation_postponed = was_postponed

    def require_profiles(self, action: str) -> list[DeviceProfile]:
        """Return at least one profile, or raise GpumemError. `action` is the verb for the error message."""
        self.complete_projection()
        if not self._profiles:
            raise GpumemError(f"there is nothing to {action}. {' '.join(collect_remarks(self.trace))}")
        return self._profiles

    def get_redacted_analysis(self) -> Analysis:
        return self.analysis._replace(trace=redact_for_sharing(self.trace))

    def create_writer(self, file_format: FileFormat) -> Writer:
        """Only a page runs the analysis, which would slow down an autosaving run."""
        if file_format == "snapshot":
            _require_blocks(self.trace)
            return partial(write_snapshot, redact_for_sharing(self.trace))
        if file_format == "page":
            content = render_page(self.get_redacted_analysis()).encode(errors="replace")
        else:
            content = file.serialize_trace(redact_for_sharing(self.trace))
        return lambda stream: stream.write(content)

    def write_file(self, path: Path) -> list[str]:
        """Save to `path` without printing. Return a message for each backup."""
        rank_path = self._get_rank_path(path)
        output = self._get_file(rank_path)
        output.path = rank_path.absolute()  # undoes `relocate`
        file.validate_output_path(rank_path)
        self.complete_plan()
        output.write(redact_for_sharing(self.trace), self.create_writer(_get_format(rank_path)))
        if rank_path != path:
            output.back_up_job_path(path)
        return [f"the earlier recording was kept as {redact_text(backup.name)}" for backup in output.pop_backups()]

    def save_progress(self, trace: Trace, path: Path) -> None:
        """Save `trace`, the part of this recording that exists so far."""
        rank_path = get_rank_path(path, trace.rank)
        output = self._get_file(rank_path)
        output.write_progress(Recording(trace).create_writer(_get_format(rank_path)))
        if rank_path != path:
            output.back_up_job_path(path)

    def save_notes(self, path: Path) -> None:
        """Update the file that `save(path)` wrote, without replacing a later run's file."""
        output = self._get_file(self._get_rank_path(path))
        output.relocate(self.trace.id)
        output.write(redact_for_sharing(self.trace), self.create_writer(_get_format(path)))

    def add_note_listener(self, listener: Callable[[bool], object]) -> None:
        """Call `listener(is_displayed)` after each change. `is_displayed` is True if the output already shows it."""
        self._note_listeners.append(listener)

    def update_notes(self, notes: list[Note], *, is_displayed: bool = False) -> None:
        trace = self.trace
        notes = merge_notes(notes, trace.notes)  # for equal revisions the existing note wins, as in the page
        if notes != trace.notes:
            deleted_ids = {note.id for note in notes if not note.text}
            self._deleted_notes += [note for note in get_active_notes(trace.notes) if note.id in deleted_ids]
            self._trace = replace(trace, notes=notes)
            for listener in self._note_listeners:
                listener(is_displayed)

    def reset_note_numbers(self) -> None:
        """Make note numbers refer to the kernel's notes instead of those that the page last sent."""
        self._displayed_notes = None

    @cached_property
    def _profiles(self) -> list[DeviceProfile]:
        return create_profiles(self.trace)

    @cached_property
    def _findings(self) -> list[Finding]:
        with pause_gc():
            return collect_findings(self.trace, self._profiles)

    def _store_trace(self, trace: Trace) -> None:
        self._trace = replace(trace, id=trace.id or secrets.token_hex(6))
        _live_recordings.add(self)

    def _update_trace(self, trace: Trace) -> None:
        """Keep the latest notes, which the page may have sent during a simulation."""
        self._trace = replace(trace, notes=self.trace.notes)
        for cached_name in ("_profiles", "_findings"):
            vars(self).pop(cached_name, None)

    def _store_plan_set(self, plan_set: PlanSet) -> None:
        assert self.trace.projection
        self._is_plan_pending = False
        self._update_trace(replace(self.trace, projection=replace(self.trace.projection, plan_set=plan_set)))

    def _require_planner(self, hint: str = "") -> Planner:
        """`hint` ends the error message if there is no planner."""
        if self.is_finished and not self.planner:
            raise SimulationError(f"this recording cannot be simulated: {self._planner_obstacle}{hint}")
        if Session.is_active() or not self.planner:
            raise SimulationError("cannot simulate while a recording is active; do it after its cell or `with` block")
        return self.planner

    def _simulate_trace(self, changes: dict[str, Any]) -> Trace:
        return self.simulate(**changes).trace

    def _get_rank_path(self, path: Path) -> Path:
        return get_rank_path(path, None if self._is_loaded else self.trace.rank)

    def _get_file(self, path: Path) -> RecordingFile:
        return self._file_by_path.setdefault(path.absolute(), RecordingFile(path.absolute()))

    def _write_note(self, note: Note, text: str) -> None:
        revision = 1 + max((other.revision for other in self.trace.notes if other.id == note.id), default=0)
        note = replace(note, revision=revision, text=_normalize_text(text))
        if self._displayed_notes is not None:
            self._displayed_notes = merge_notes(self._displayed_notes, [note])
        self.update_notes([note])
        note_sync.display_in_kernel(build_note_output(self.trace, note))

    def _get_displayed_notes(self) -> list[Note]:
        """A cell that was queued before the page received the kernel's notes refers to those that the page had."""
        return self.trace.notes if self._displayed_notes is None else self._displayed_notes

    @staticmethod
    def _receive_notes(recording_id: str, page_notes: list[Note]) -> list[Note] | None:
        recordings = _find_recordings(recording_id)
        all_notes = merge_notes(page_notes, *(recording.trace.notes for recording in recordings))
        for recording in recordings:
            recording._displayed_notes = page_notes
            recording.update_notes(all_notes, is_displayed=True)
        return all_notes if recordings else None

    @staticmethod
    def _acknowledge_notes(recording_id: str) -> None:
        for recording in _find_recordings(recording_id):
            recording.reset_note_numbers()


def _normalize_text(text: str) -> str:
    if len(text) > MAX_NOTE_LENGTH:
        raise GpumemError(f"a note has at most {MAX_NOTE_LENGTH:,} characters, and this one has {len(text):,}")
    return redact_text("\n".join(text.strip().splitlines()))


def _get_format(path: Path) -> FileFormat:
    return _FORMAT_BY_SUFFIX.get(path.suffix.lower(), "recording")


def _require_blocks(trace: Trace) -> None:
    if any(device.source == "counted" for device in trace.devices):
        raise GpumemError("the recording has only the allocator's counters, and no individual allocations")


def _find_recordings(recording_id: str) -> list[Recording]:
    """Loading a saved recording creates a second object with the same id."""
    return [recording for recording in list(_live_recordings) if recording.trace.id == recording_id]
