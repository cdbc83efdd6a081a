"""The viewer as an ipywidget."""

from collections.abc import Callable
from typing import Any

import anywidget
import traitlets

from gpumem_magic.analysis.device_profile import get_most_constrained
from gpumem_magic.analysis.trace_analysis import Analysis
from gpumem_magic.report.text import render_text
from gpumem_magic.report.viewer_bundle import read_viewer_bundle
from gpumem_magic.report.viewer_data import pack_viewer_data
from gpumem_magic.trace.model import Note
from gpumem_magic.trace.notes import parse_notes, serialize_notes

_MAX_REPLAY_ALLOCATION_COUNT = 12_000  # low enough for the controls to respond immediately


class ReportWidget(anywidget.AnyWidget):
    """The traits are synchronized with the viewer in both directions."""

    _esm = f"{read_viewer_bundle()}export default {{ render: gpumemViewer.renderWidget }};"
    _packed = traitlets.Unicode().tag(sync=True)
    _notes = traitlets.Unicode().tag(sync=True)

    device = traitlets.Unicode(help="The device shown, such as 'cuda:0'.").tag(sync=True)
    cursor = traitlets.Int(help="The event at the cursor, as in to_dataframe()'s born and freed.").tag(sync=True)
    selection = traitlets.Unicode(help="The selected layer's name, or ''.").tag(sync=True)

    def __init__(self, analysis: Analysis, on_notes_change: Callable[[list[Note]], None]) -> None:
        self._device_names = [device.name for device in analysis.trace.devices]
        self._text = render_text(analysis)
        profile = get_most_constrained(analysis.profiles)
        super().__init__(_packed=pack_viewer_data(analysis), device=profile.device.name, cursor=profile.focus.event)
        self.set_notes(analysis.trace.notes)
        self.observe(lambda change: on_notes_change(parse_notes(change.new)), "_notes")

    def set_notes(self, notes: list[Note]) -> None:
        self._notes = serialize_notes(notes)

    @traitlets.validate("device")
    def _validate_device(self, proposal: Any) -> str:
        if proposal["value"] not in self._device_names:
            raise traitlets.TraitError(f"the recording has {', '.join(self._device_names)}, not {proposal['value']!r}")
        return str(proposal["value"])

    def __repr__(self) -> str:
        return self._text


class ReplayWidget(anywidget.AnyWidget):
    """The what-if panel's viewer, whose data is replaced after each replay."""

    _esm = f"{read_viewer_bundle()}export default {{ render: gpumemViewer.renderReplay }};"
    _packed = traitlets.Unicode().tag(sync=True)

    def set_analysis(self, analysis: Analysis) -> None:
        self._packed = pack_viewer_data(analysis, _MAX_REPLAY_ALLOCATION_COUNT)
