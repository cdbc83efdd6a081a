"""matplotlib figures, which users can restyle and export."""

from dataclasses import replace
from typing import TYPE_CHECKING, Any, Literal, cast

import numpy as np
from numpy.typing import NDArray

from gpumem_magic.analysis.device_profile import DeviceProfile
from gpumem_magic.analysis.fragmentation import compute_free_block_stats
from gpumem_magic.analysis.memory_state import select_live
from gpumem_magic.analysis.step_counters import UNKNOWN
from gpumem_magic.printable import replace_unprintable
from gpumem_magic.report import axes, palette
from gpumem_magic.report.bands import Bands, Grouping
from gpumem_magic.report.continuation import WIDTH_FRACTION, Continuation
from gpumem_magic.report.headline import Headline
from gpumem_magic.report.series import COUNTER_COLORS, UNKNOWN_LABEL, Series, sample_series
from gpumem_magic.sizes import format_bytes
from gpumem_magic.trace.table import Column, Mask

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

    from gpumem_magic.report.inline_figure import InlineFigure

Chart = Literal["timeline", "fragmentation"]

_MAX_POINT_COUNT = 2_000


def plot_profile(profile: DeviceProfile, chart: Chart, by: Grouping) -> "Figure":
    """The figure is not registered with pyplot, so it is displayed once and freed with its last reference."""
    from gpumem_magic.report.inline_figure import InlineFigure

    if chart not in ("timeline", "fragmentation"):
        raise ValueError(f"chart must be 'timeline' or 'fragmentation', not {chart!r}")
    bands = Bands.from_profile(profile, by)
    figure = InlineFigure(figsize=(11, 4.5 if chart == "timeline" else 6.5), layout="constrained")
    figure.suptitle(
        replace_unprintable(Headline.from_profile(profile).sentence),
        x=0.01,
        ha="left",
        fontsize="medium",
        parse_math=False,
        wrap=True,
    )
    if chart == "timeline":
        _draw_timeline(figure.subplots(), profile, bands)
    else:
        free_block_plot, segment_plot = figure.subplots(2, height_ratios=(1, 2))
        _draw_free_blocks(free_block_plot, profile)
        _draw_segments(segment_plot, profile, bands)
    return figure


def plot_comparison(pairs: list[tuple[DeviceProfile, DeviceProfile]], names: tuple[str, str]) -> "InlineFigure":
    """For each of `pairs`, overlay the two peak steps, scaled to the same width."""
    from gpumem_magic.report.inline_figure import InlineFigure

    figure = InlineFigure(figsize=(10, 0.4 + 2.4 * len(pairs)), layout="constrained")
    for plot, pair in zip(figure.subplots(len(pairs), squeeze=False)[:, 0], pairs, strict=True):
        for profile, name, color in zip(pair, names, palette.SERIES, strict=False):
            positions, sizes = _sample_peak_step(profile)
            plot.fill_between(positions, sizes, step="post", color=color, alpha=0.25, lw=0)
            plot.step(positions, sizes, where="post", color=color, lw=1, label=name)
        top_bytes = max(1, int(1.08 * max(profile.peak.allocated_bytes for profile in pair)))
        plot.set(xlim=(0, 1), ylim=(0, top_bytes), xticks=[])
        name = replace_unprintable(pair[0].device.name)
        plot.set_xlabel(f"allocated on {name} during the peak step", parse_math=False)
        plot.spines[["top", "right"]].set_visible(False)
        plot.set_yticks(*zip(*axes.compute_byte_ticks(top_bytes), strict=True))
        _add_legend(plot, list(plot.lines)[::-1], list(names)[::-1])
    return figure


def _sample_peak_step(profile: DeviceProfile) -> tuple[NDArray[np.float64], NDArray[np.float64]]:
    """Return positions from 0 to 1 and their allocated bytes. If the peak is in no step, sample the whole run."""
    timeline, steps, axis = profile.timeline, profile.device.steps, axes.TimeAxis(profile)
    bounds = (timeline.event[0], timeline.event[-1] + 1)
    if step := profile.peak.step:
        bounds = (steps.start_event[step - 1], steps.end_event[step - 1])
    start, end = axis.get_position(bounds).tolist()
    series = _sample_stairs(profile, axis, (start, end))
    return (series.start_position - start) / (end - start), _mask_unknown(series.peak_bytes)


def _draw_timeline(plot: "Axes", profile: DeviceProfile, bands: Bands) -> None:
    focus, axis = profile.focus, axes.TimeAxis(profile)
    series = _sample_stairs(profile, axis)
    positions = series.start_position
    if bands.labels:
        sizes = bands.compute_sizes(profile, series.timeline_row)
        plot.stackplot(positions, sizes, labels=bands.labels, colors=bands.colors, step="post", lw=0)
    for label, (bottom, top) in series.get_counter_bands().items():
        plot.fill_between(positions, bottom, top, step="post", color=COUNTER_COLORS[label], lw=0, label=label)
    _hatch_unknown(plot, positions, series.is_peak_unknown)
    plot.step(
        positions,
        _mask_unknown(series.reserved_bytes),
        where="post",
        color=palette.CUDA_CONTEXT,
        lw=1,
        label="reserved",
    )
    top_bytes = axes.compute_axis_max_bytes(profile)
    if (ceiling := axes.compute_ceiling(profile)) and ceiling[0] <= top_bytes:
        plot.axhline(ceiling[0], color=palette.FAILURE, lw=1, ls="--", label=ceiling[1])
    if focus.oom_event:
        request_top_bytes = focus.allocated_bytes + focus.oom_event.requested_bytes
        plot.vlines(
            axis.get_center(focus.event),
            focus.allocated_bytes,
            request_top_bytes,
            palette.FAILURE,
            lw=4,
            label="OOM request",
        )
    if continuation := Continuation.from_profile(profile):
        column_positions = np.linspace(axis.end, axis.end / (1 - WIDTH_FRACTION), len(continuation.allocated_bytes))
        plot.fill_between(
            column_positions,
            continuation.allocated_bytes,
            facecolor=f"{palette.SIMULATED}22",
            edgecolor=palette.SIMULATED,
            hatch="//",
            ls="--",
            label=continuation.peak_label,
        )
    _format_time_axes(plot, profile, axis, top_bytes)


def _draw_free_blocks(plot: "Axes", profile: DeviceProfile) -> None:
    axis = axes.TimeAxis(profile)
    series = _sample_stairs(profile, axis)
    stats = compute_free_block_stats(
        profile.device, profile.timeline.event[series.timeline_row[series.is_sampled_event]]
    )
    sizes = np.zeros((2, len(series)), dtype=np.int64)
    sizes[:, series.is_sampled_event] = stats.largest_bytes, stats.free_bytes - stats.largest_bytes
    labels = ("largest free block", "other free blocks")
    plot.stackplot(series.start_position, sizes, labels=labels, colors=palette.FREE_BLOCKS, step="post", lw=0)
    _hatch_unknown(plot, series.start_position, ~series.is_sampled_event)
    plot.axvline(axis.get_center(profile.focus.event), color=palette.CUDA_CONTEXT, lw=1, label="event shown below")
    top_bytes = int(stats.free_bytes.max(initial=0))
    min_bytes = int(stats.largest_bytes.min(initial=top_bytes))
    _format_time_axes(plot, profile, axis, max(1, int(1.05 * top_bytes)))
    if 2 * min_bytes > top_bytes > min_bytes:  # one very large free block would hide the variation
        plot.set_yticks([min_bytes, top_bytes], [format_bytes(min_bytes), format_bytes(top_bytes)])
        plot.set_ylim(min_bytes, top_bytes)


def _draw_segments(plot: "Axes", profile: DeviceProfile, bands: Bands) -> None:
    """Draw one row for each segment, largest first, with a height proportional to its size."""
    from matplotlib.collections import PolyCollection
    from matplotlib.colors import to_rgba_array
    from matplotlib.patches import Patch

    segments = select_live(profile.device.segments, profile.focus.event)
    blocks = profile.focus.allocations.take(np.argsort(profile.focus.allocations.address))
    band_indexes, start_rows = bands.get_band_indexes(blocks), np.searchsorted(blocks.address, segments.address)
    end_rows = np.searchsorted(blocks.address, segments.address + segments.size_bytes)
    top_bytes, ticks, boxes, color_indexes = 0, [], [np.zeros((0, 4))], [np.arange(0)]
    for row in np.argsort(-segments.size_bytes, kind="stable"):
        size_bytes, rows = int(segments.size_bytes[row]), slice(start_rows[row], end_rows[row])
        offsets, label = blocks.address[rows] - segments.address[row], format_bytes(size_bytes)
        used_bytes = int((offsets + blocks.size_bytes[rows]).max(initial=0))
        if 0 < 2 * used_bytes < size_bytes > profile.focus.reserved_bytes / 2:
            size_bytes = used_bytes * 9 // 8
            label = f"first {format_bytes(size_bytes)}\nof {label}"
        lefts, rights = np.append(0, offsets), np.append(size_bytes, offsets + blocks.size_bytes[rows])
        bounds = np.broadcast_arrays(lefts / size_bytes, rights / size_bytes, top_bytes, top_bytes + size_bytes)
        boxes.append(np.column_stack(bounds))
        color_indexes.append(np.append(0, 1 + band_indexes[rows]))
        ticks.append((top_bytes + size_bytes / 2, label, size_bytes))
        top_bytes += size_bytes
    # Use one collection, because adding a collection takes time linear in the number of existing ones.
    corners = np.concatenate(boxes)[:, [[0, 2], [0, 3], [1, 3], [1, 2]]]
    face_colors = to_rgba_array([palette.CACHE, *bands.colors])[np.concatenate(color_indexes)]
    plot.add_collection(
        PolyCollection(cast(Any, corners), facecolors=face_colors, edgecolor="white", lw=0.3), autolim=False
    )
    label_by_position = {position: label for position, label, size_bytes in ticks if size_bytes > top_bytes / 25}
    plot.set(
        xlim=(0, 1),
        ylim=(max(1, top_bytes), 0),
        xticks=[],
        xlabel="segments (a block's area is proportional to its size)",
    )
    plot.set_yticks(list(label_by_position), list(label_by_position.values()))
    handles = [Patch(color=color) for color in (palette.CACHE, *bands.colors)]
    _add_legend(plot, handles, ["free block", *bands.labels])


def _sample_stairs(
    profile: DeviceProfile, axis: axes.TimeAxis, position_range: tuple[int, int] | None = None
) -> Series:
    """Repeat the last row at the end position, so that a step plot draws its full width."""
    series = sample_series(profile, axis, _MAX_POINT_COUNT, position_range)
    end_position = position_range[1] if position_range else axis.end
    extended = series.take(np.append(np.arange(len(series)), len(series) - 1))
    return replace(extended, start_position=np.append(series.start_position, end_position))


def _mask_unknown(sizes: Column) -> NDArray[np.float64]:
    """matplotlib leaves a gap at NaN."""
    return np.where(sizes == UNKNOWN, np.nan, sizes)


def _hatch_unknown(plot: "Axes", positions: Column, is_unknown: Mask) -> None:
    """Hatch the background over the full height, so that it suggests no value."""
    if is_unknown.any():
        plot.fill_between(
            positions,
            is_unknown.astype(float),
            step="post",
            transform=plot.get_xaxis_transform(),
            facecolor="none",
            edgecolor=palette.CACHE,
            hatch="///",
            lw=0,
            zorder=0,
            label=UNKNOWN_LABEL,
        )


def _format_time_axes(plot: "Axes", profile: DeviceProfile, axis: axes.TimeAxis, top_bytes: int) -> None:
    plot.set(ylim=(0, top_bytes), xlabel="allocator events in order (wider for larger allocations)", xticks=[])
    plot.margins(x=0.004)
    plot.spines[["top", "right"]].set_visible(False)
    plot.set_yticks(*zip(*axes.compute_byte_ticks(top_bytes), strict=True))
    if steps := axes.compute_step_ticks(profile, axis, 10):
        plot.set_xticks(*zip(*steps, strict=True), ha="left")
    _add_legend(plot, *plot.get_legend_handles_labels())


def _add_legend(plot: "Axes", handles: list[Any], labels: list[str]) -> None:
    short_labels = [label if len(label) <= 48 else f"{label[:47]}…" for label in map(replace_unprintable, labels)]
    legend = plot.legend(
        handles[::-1], short_labels[::-1], loc="upper left", bbox_to_anchor=(1, 1), frameon=False, fontsize="small"
    )
    for text in legend.get_texts():
        text.set_parse_math(False)  # labels quote the user's code
