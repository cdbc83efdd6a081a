"""The widget that plots memory usage against the limit while a cell runs."""

import threading
import time
from collections import defaultdict
from html import escape

import ipywidgets

from gpumem_magic.capture.memory_sample import MemorySample
from gpumem_magic.capture.session import Session
from gpumem_magic.report import palette
from gpumem_magic.sizes import format_bytes

_UPDATE_INTERVAL_S = 0.25
_MAX_POINT_COUNT = 240
_HEIGHT_PX = 56


class LiveView:
    def __init__(self, session: Session) -> None:
        self.widget = ipywidgets.HTML("gpumem: recording…")
        self._session = session
        self._history_by_device: dict[str, list[tuple[int, int]]] = defaultdict(list)  # allocated and reserved bytes
        self._started_s = time.monotonic()
        self._stop_event = threading.Event()
        self._thread = threading.Thread(target=self._update_until_stopped, name="gpumem live view", daemon=True)

    def start(self) -> None:
        self._thread.start()

    def stop(self) -> None:
        self._stop_event.set()
        self._thread.join()

    def close(self) -> None:
        for widget in (self.widget.layout, self.widget.style, self.widget):
            widget.close()

    def _update_until_stopped(self) -> None:
        while not self._stop_event.wait(_UPDATE_INTERVAL_S):
            try:
                self.widget.value = self._render_html()
            except Exception as error:  # noqa: BLE001 - the recording must continue
                self.widget.value = f"gpumem: recording, without a live view ({escape(type(error).__name__)})"
                return

    def _render_html(self) -> str:
        step_count = self._session.get_step_count()
        progress = f"{time.monotonic() - self._started_s:.0f} s" + (
            f" · {step_count:,} optimizer steps" if step_count > 1 else ""
        )
        charts = "".join(self._render_device(sample) for sample in self._session.sample_memory())
        return (
            f'<div style="line-height:1.6"><span style="opacity:.7">gpumem: recording · {progress}</span>{charts}</div>'
        )

    def _render_device(self, sample: MemorySample) -> str:
        history = self._history_by_device[sample.device]
        history.append((sample.allocated_bytes, sample.reserved_bytes))
        del history[:-_MAX_POINT_COUNT]
        caption = (
            f"<b>{escape(sample.device)}{' (estimate)' if sample.is_estimate else ''}</b> "
            f"{format_bytes(sample.allocated_bytes)} allocated · peak {format_bytes(sample.peak_allocated_bytes)} · "
            f"{format_bytes(sample.reserved_bytes)} reserved"
        )
        if sample.capacity_bytes:
            caption += f" of the {format_bytes(sample.capacity_bytes)} {'limit' if sample.is_limited else 'GPU'}"
        top_bytes = max(sample.capacity_bytes or 1, *(reserved for _, reserved in history))
        areas = "".join(
            _render_area([point[column] / top_bytes for point in history], color)
            for column, color in ((1, palette.CACHE), (0, palette.SERIES[0]))
        )
        border = f"border-top:1px dashed {palette.FAILURE};" if top_bytes == sample.capacity_bytes else ""
        return (
            f'<div>{caption}</div><svg viewBox="0 0 {max(40, len(history))} 1" preserveAspectRatio="none" '
            f'style="display:block;width:600px;max-width:100%;height:{_HEIGHT_PX}px;{border}background:#8881">{areas}</svg>'
        )


def _render_area(fractions: list[float], color: str) -> str:
    outline = "".join(f"V{1 - fraction:.3f}h1" for fraction in fractions)
    return f'<path d="M0 1{outline}V1z" fill="{color}"/>'
