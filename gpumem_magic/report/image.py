"""The PNG that replaces the viewer where scripts do not run.

Every recorded cell waits for it, so it uses Pillow: importing matplotlib takes longer than drawing the whole image.
"""

import io
import textwrap
from itertools import pairwise

import numpy as np
from PIL import Image, ImageDraw, ImageFont

from gpumem_magic.analysis.device_profile import DeviceProfile
from gpumem_magic.analysis.step_counters import UNKNOWN
from gpumem_magic.report import axes, palette
from gpumem_magic.report.bands import Bands
from gpumem_magic.report.continuation import CONTINUATION_LABEL, WIDTH_FRACTION, Continuation
from gpumem_magic.report.headline import Headline
from gpumem_magic.report.notes import downsample_marks
from gpumem_magic.report.plan import describe_plan
from gpumem_magic.report.projection import PlanSection, format_plan_heading
from gpumem_magic.report.series import COUNTER_COLORS, UNKNOWN_LABEL, Series, sample_series
from gpumem_magic.sizes import format_bytes
from gpumem_magic.trace.model import Note
from gpumem_magic.trace.notes import get_active_notes
from gpumem_magic.trace.table import Column, Mask

WIDTH_PX, HEIGHT_PX = 920, 380
_MARGIN_PX = 14
_LEFT_PX, _RIGHT_PX, _TOP_PX, _BOTTOM_PX = 70, 660, 118, 352  # the timeline's edges
_TEXT_COLOR, _MUTED_COLOR, _GRID_COLOR = "#202124", "#5f6368", "#e4e6ea"
_HATCH_COLOR, _HATCH_SPACING_PX = "#d3d7dd", 8
_SIMULATED_FILL_COLOR, _SIMULATED_HATCH_COLOR = "#eeebfa", "#cbc3f0"
_FOOTER_LINE_PX, _FOOTER_LINE_LENGTH, _MAX_FOOTER_LINE_COUNT = 17, 140, 5


def render_png(profile: DeviceProfile, notes: list[Note]) -> bytes:
    footer_lines = _build_footer_lines(PlanSection.from_profiles([profile]))
    canvas = _Canvas(HEIGHT_PX + _FOOTER_LINE_PX * len(footer_lines) + (_MARGIN_PX if footer_lines else 0))
    _draw_headline(canvas, Headline.from_profile(profile))
    bands = Bands.from_profile(profile)
    axis = axes.TimeAxis(profile)
    continuation = Continuation.from_profile(profile)
    right_px = _RIGHT_PX - (round(WIDTH_FRACTION * (_RIGHT_PX - _LEFT_PX)) if continuation else 0)
    series = sample_series(profile, axis, right_px - _LEFT_PX)
    _draw_byte_axis(canvas, profile)
    if continuation:
        _draw_continuation(canvas, profile, continuation, right_px)
    _draw_timeline(canvas, profile, axis, series, bands, notes, right_px=right_px)
    for index, (line, color) in enumerate(footer_lines):
        canvas.draw_text((_MARGIN_PX, HEIGHT_PX + 10 + _FOOTER_LINE_PX * index), line, color)
    _draw_legend(canvas, bands)
    _draw_counter_legend(canvas, series)
    file = io.BytesIO()
    canvas.image.quantize(128, Image.Quantize.FASTOCTREE).save(file, "PNG")
    return file.getvalue()


class _Canvas:
    def __init__(self, height_px: int) -> None:
        self.image = Image.new("RGB", (WIDTH_PX, height_px), "white")
        self.draw = ImageDraw.Draw(self.image)
        self._fonts = {size: ImageFont.load_default(size) for size in (12, 15)}

    def draw_text(
        self, point: tuple[float, float], text: str, color: str = _TEXT_COLOR, *, anchor: str = "lm", size: int = 12
    ) -> float:
        """Return the width of the drawn text in pixels."""
        text = " ".join(text.replace("×", "x").split())  # the built-in font has no multiplication sign
        self.draw.text(point, text, color, self._fonts[size], anchor)
        return self.draw.textlength(text, self._fonts[size])

    def draw_swatch(self, x: float, y: float, color: str) -> None:
        self.draw.rectangle((x, y - 4, x + 8, y + 4), color)

    def draw_hatch(self, left: int, top: int, right: int, bottom: int, spacing_px: int = _HATCH_SPACING_PX) -> None:
        y, x = np.ogrid[top:bottom, left:right]
        self.image.paste(_HATCH_COLOR, (left, top), Image.fromarray((x + y) % spacing_px == 0))


def _draw_headline(canvas: _Canvas, headline: Headline) -> None:
    canvas.draw_text(
        (_MARGIN_PX, 18), headline.sentence[:200], palette.FAILURE if headline.is_oom else _TEXT_COLOR, size=15
    )
    canvas.draw_text((_MARGIN_PX, 38), f"{headline.request} {headline.caption}"[:200], _MUTED_COLOR)
    total_bytes = max(1, sum(part.size_bytes for part in headline.parts) + (headline.free_bytes or 0))
    canvas.draw.rectangle((_MARGIN_PX, 52, WIDTH_PX - _MARGIN_PX, 68), "#f1f3f4")
    bar_x = label_x = float(_MARGIN_PX)
    label_y = 82
    for part in headline.parts:
        width_px = part.size_bytes / total_bytes * (WIDTH_PX - 2 * _MARGIN_PX)
        canvas.draw.rectangle((bar_x, 52, bar_x + max(0, width_px), 68), part.color)
        bar_x += width_px
        label = f"{part.label} {format_bytes(part.size_bytes)}"
        if label_x > WIDTH_PX - max(190, 7 * len(label)):  # a character is under 7 px wide on average
            label_x, label_y = _MARGIN_PX, label_y + 17
        canvas.draw_swatch(label_x, label_y, part.color)
        label_x += 28 + canvas.draw_text((label_x + 13, label_y), label)


def _build_footer_lines(section: PlanSection) -> list[tuple[str, str]]:
    """Return the text and color of each line. The code is omitted, because it cannot be copied from an image."""
    summary = next((f"{format_plan_heading(plan)}. {describe_plan(plan)}" for plan in section.plans), section.message)
    return [
        (line, color)
        for text, color in ((summary, _TEXT_COLOR), (" ".join(section.assumptions), _MUTED_COLOR))
        for line in textwrap.wrap(text, _FOOTER_LINE_LENGTH, max_lines=_MAX_FOOTER_LINE_COUNT)
    ]


def _compute_y(size_bytes: int, top_bytes: int) -> float:
    return _BOTTOM_PX - min(1, size_bytes / top_bytes) * (_BOTTOM_PX - _TOP_PX)


def _draw_byte_axis(canvas: _Canvas, profile: DeviceProfile) -> None:
    top_bytes = axes.compute_axis_max_bytes(profile)
    for size_bytes, label in axes.compute_byte_ticks(top_bytes):
        y = _compute_y(size_bytes, top_bytes)
        canvas.draw.line((_LEFT_PX, y, _RIGHT_PX, y), _GRID_COLOR)
        canvas.draw_text((_LEFT_PX - 6, y), label, _MUTED_COLOR, anchor="rm")


def _draw_continuation(canvas: _Canvas, profile: DeviceProfile, continuation: Continuation, left_px: int) -> None:
    sizes, top_bytes = continuation.allocated_bytes.tolist(), axes.compute_axis_max_bytes(profile)
    points = [
        (x, _compute_y(size_bytes, top_bytes))
        for x, size_bytes in zip(np.linspace(left_px, _RIGHT_PX, len(sizes)).tolist(), sizes, strict=True)
    ]
    area = Image.new("1", canvas.image.size)
    ImageDraw.Draw(area).polygon([(left_px, _BOTTOM_PX), *points, (_RIGHT_PX, _BOTTOM_PX)], 1)
    rows, columns = np.ogrid[: area.height, : area.width]
    is_hatched = np.asarray(area) & ((rows + columns) % _HATCH_SPACING_PX == 0)
    canvas.image.paste(_SIMULATED_FILL_COLOR, mask=area)
    canvas.image.paste(_SIMULATED_HATCH_COLOR, mask=Image.fromarray(is_hatched))
    for index, segment in enumerate(pairwise(points)):
        if index % 7 < 5:  # a dashed line
            canvas.draw.line(segment, palette.SIMULATED, 2)
    peak_x, peak_y = points[sizes.index(max(sizes))]
    label_x = min(max(peak_x, left_px + 75), _RIGHT_PX - 75)
    canvas.draw_text((label_x, peak_y - 10), continuation.peak_label, anchor="mm")
    canvas.draw.line((left_px, _BOTTOM_PX, left_px, _BOTTOM_PX + 5), _GRID_COLOR)
    canvas.draw_text((left_px + 3, _BOTTOM_PX + 12), CONTINUATION_LABEL, _MUTED_COLOR)


def _draw_timeline(
    canvas: _Canvas,
    profile: DeviceProfile,
    axis: axes.TimeAxis,
    series: Series,
    bands: Bands,
    notes: list[Note],
    *,
    right_px: int,
) -> None:
    top_bytes = axes.compute_axis_max_bytes(profile)
    px_per_position = (right_px - _LEFT_PX) / axis.end

    def to_x(position: float) -> float:
        return _LEFT_PX + position * px_per_position

    def to_y(size_bytes: int) -> float:
        return _compute_y(size_bytes, top_bytes)

    for position, label in axes.compute_step_ticks(profile, axis, (right_px - _LEFT_PX) // 65):
        canvas.draw.line((to_x(position), _TOP_PX, to_x(position), _BOTTOM_PX + 5), _GRID_COLOR)
        if right_px == _RIGHT_PX or to_x(position) + 50 < right_px:  # it must not overlap the continuation's label
            canvas.draw_text((to_x(position) + 3, _BOTTOM_PX + 12), label, _MUTED_COLOR)

    edges = (_LEFT_PX + np.append(series.start_position, axis.end) * px_per_position).round().astype(int)

    def build_outline(sizes: Column, first_row: int = 0, end_row: int = len(series)) -> list[float]:
        y = _BOTTOM_PX - sizes / top_bytes * (_BOTTOM_PX - _TOP_PX)
        return list(np.column_stack([edges[:-1], y, edges[1:], y])[first_row:end_row].ravel().tolist())

    for first_row, end_row in _find_runs(series.is_peak_unknown):
        canvas.draw_hatch(edges[first_row], _TOP_PX, edges[end_row], _BOTTOM_PX)
    counter_areas = [(COUNTER_COLORS[label], tops) for label, (_, tops) in series.get_counter_bands().items()]
    band_areas = list(zip(bands.colors, bands.compute_sizes(profile, series.timeline_row).cumsum(axis=0), strict=True))
    for areas, is_drawn in ((counter_areas, ~series.is_sampled_event), (band_areas, series.is_sampled_event)):
        for first_row, end_row in _find_runs(is_drawn & (series.top_bytes != UNKNOWN)):
            for color, tops in reversed(areas):
                outline = build_outline(tops, first_row, end_row)
                canvas.draw.polygon([outline[0], _BOTTOM_PX, *outline, outline[-2], _BOTTOM_PX], color)
    if series.reserved_bytes.max() <= top_bytes:
        for first_row, end_row in _find_runs(series.reserved_bytes != UNKNOWN):
            canvas.draw.line(build_outline(series.reserved_bytes, first_row, end_row), _MUTED_COLOR)
        label_row = np.where(series.reserved_bytes == UNKNOWN, -1, series.reserved_bytes - series.top_bytes).argmax()
        label_x = min(max(edges[label_row], _LEFT_PX + 30), right_px - 30)
        line_y = to_y(series.reserved_bytes[label_row])
        has_space_below = to_y(series.top_bytes[label_row]) - line_y > 16
        canvas.draw_text((label_x, line_y + (9 if has_space_below else -14)), "reserved", _MUTED_COLOR, anchor="mm")
    if (ceiling := axes.compute_ceiling(profile)) and ceiling[0] <= top_bytes:
        canvas.draw.line((_LEFT_PX, to_y(ceiling[0]), _RIGHT_PX, to_y(ceiling[0])), palette.FAILURE)
        canvas.draw_text((_LEFT_PX + 4, to_y(ceiling[0]) - 8), ceiling[1], palette.FAILURE)
    markers: list[tuple[int | None, str]] = [
        (mark.event, mark.label[:20]) for mark in downsample_marks(profile.device, 8)
    ]
    markers += [
        (note.event, str(number))
        for number, note in enumerate(get_active_notes(notes), 1)
        if note.device == profile.device.name
    ]
    for event, label in markers:
        if event is not None:
            x = to_x(axis.get_center(event))
            canvas.draw.line((x, _TOP_PX, x, _BOTTOM_PX), palette.NOTE)
            canvas.draw_text((x + 3, _TOP_PX + (4 if label.isdecimal() else 18)), label, palette.NOTE)
    focus = profile.focus
    x, y = to_x(axis.get_center(focus.event)), to_y(focus.allocated_bytes)
    if focus.oom_event:
        request_top = to_y(focus.allocated_bytes + focus.oom_event.requested_bytes)
        canvas.draw.rectangle((x - 2, request_top, x + 2, y), palette.FAILURE)
    canvas.draw.ellipse((x - 3, y - 3, x + 3, y + 3), _TEXT_COLOR)


def _find_runs(mask: Mask) -> list[list[int]]:
    """Return the first row and the end row of each run of True."""
    return list(np.flatnonzero(np.diff(mask, prepend=False, append=False)).reshape(-1, 2).tolist())


def _draw_counter_legend(canvas: _Canvas, series: Series) -> None:
    """Draw the legend right-aligned above the timeline."""
    labels = [*series.get_counter_bands(), *([UNKNOWN_LABEL] if series.is_peak_unknown.any() else [])]
    x, y = _RIGHT_PX, _TOP_PX - 7
    for label in reversed(labels):
        x -= round(canvas.draw_text((x, y), label, _MUTED_COLOR, anchor="rm")) + 13
        if label == UNKNOWN_LABEL:
            canvas.draw_hatch(x, y - 4, x + 9, y + 5, spacing_px=3)
        else:
            canvas.draw_swatch(x, y, COUNTER_COLORS[label])
        x -= 12


def _draw_legend(canvas: _Canvas, bands: Bands) -> None:
    rows = zip(bands.labels, bands.colors, bands.focus_bytes, strict=True)
    for rank, (label, color, size_bytes) in enumerate(reversed(list(rows))):
        y = _TOP_PX + 6 + 16 * rank
        canvas.draw_swatch(_RIGHT_PX + 12, y, color)
        canvas.draw_text((_RIGHT_PX + 26, y), label if len(label) <= 27 else "..." + label[-26:].split(".", 1)[-1])
        canvas.draw_text((WIDTH_PX - _MARGIN_PX, y), format_bytes(size_bytes), _MUTED_COLOR, anchor="rm")
