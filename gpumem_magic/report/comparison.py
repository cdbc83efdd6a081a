"""The comparison of two recordings, as JSON, text, a figure and a cell output."""

import base64
from html import escape
from typing import TYPE_CHECKING, Any

from gpumem_magic.analysis.diff import PeakDiff, SizeChange
from gpumem_magic.analysis.formatting import CATEGORY_LABELS
from gpumem_magic.printable import replace_unprintable
from gpumem_magic.report import plots
from gpumem_magic.report.bands import NO_LAYER_LABEL
from gpumem_magic.sizes import format_bytes

if TYPE_CHECKING:
    from gpumem_magic.report.inline_figure import InlineFigure

_MAX_LAYER_ROWS = 12
IMAGE_ALT_TEXT = "The two timelines"


class Comparison:
    """Displays as tables and a chart in a notebook. `print` shows the tables only."""

    def __init__(self, diffs: list[PeakDiff], names: tuple[str, str]) -> None:
        self._diffs, self._names = diffs, names

    def summary(self) -> dict[str, Any]:
        """Return a JSON-serializable dict. Each size is a pair of byte counts: before and after."""
        devices = [
            {
                "device": diff.before.device.name,
                "peak_allocated_bytes": list(diff.allocated),
                "peak_reserved_bytes": list(diff.reserved),
                "by_category": {category.name.lower(): list(sizes) for category, sizes in diff.by_category.items()},
                "by_layer": {name: list(sizes) for name, sizes in diff.by_layer.items()},
            }
            for diff in self._diffs
        ]
        return {"names": list(self._names), "devices": devices}

    def plot(self) -> "InlineFigure":
        """Return a matplotlib figure that overlays the two recordings' peak steps."""
        return plots.plot_comparison([(diff.before, diff.after) for diff in self._diffs], self._names)

    def __repr__(self) -> str:
        paragraphs = []
        for diff in self._diffs:
            paragraphs.append("\n".join(self._describe_change(diff)))
            paragraphs += [
                "\n".join(f"{before:>12}{after:>12}{change:>13}  {label}" for label, before, after, change in table)
                for table in _build_tables(diff)
            ]
        return replace_unprintable("\n\n".join(paragraphs))

    def _repr_mimebundle_(self, **_options: Any) -> dict[str, str]:
        png, elements = base64.b64encode(self.plot()._repr_png_()).decode(), []
        for diff in self._diffs:
            first, *rest = map(escape, self._describe_change(diff))
            elements.append(f"<p>{'<br>'.join([f'<b>{first}</b>', *rest])}</p>")
            elements.append('<div style="display:flex;flex-wrap:wrap;gap:0 32px;align-items:start">')
            elements += [*map(_render_table, _build_tables(diff)), "</div>"]
        image = f'<img src="data:image/png;base64,{png}" style="max-width:100%" alt="{IMAGE_ALT_TEXT}">'
        html = f'<div class="tex2jax_ignore mathjax_ignore">{elements[0]}{image}{"".join(elements[1:])}</div>'
        return {"text/plain": repr(self), "text/html": html, "image/png": png}

    def _describe_change(self, diff: PeakDiff) -> list[str]:
        before_name, after_name = self._names
        fraction = diff.allocated.change_bytes / max(1, diff.allocated.before_bytes)
        size = f"{format_bytes(abs(diff.allocated.change_bytes))} ({abs(fraction):.0%})"
        change = f"{size} {'less' if fraction < 0 else 'more'} than" if fraction else "the same size as"
        sentences = [f"{diff.after.device.name}: {after_name} peaks at {change} {before_name}."]
        for name, profile in zip(self._names, (diff.before, diff.after), strict=True):
            if any(oom_event.is_fatal for oom_event in profile.device.oom_events):
                sentences.append(f"{name} ran out of memory, so it needs more than is shown.")
            if profile.device.source == "estimated":
                sentences.append(f"{name} is an estimate, made without a GPU.")
            elif profile.device.source == "simulated":
                sentences.append(f"{name} is simulated.")
        if diff.before.peak.phase != diff.after.peak.phase:
            phases = " to ".join(profile.peak.phase.name.lower() for profile in (diff.before, diff.after))
            sentences.append(f"The peak has moved to another phase, from {phases}.")
        return sentences


def _build_tables(diff: PeakDiff) -> list[list[tuple[str, str, str, str]]]:
    """Return the category table and the layer table. The first row of each is its header."""
    categories = [(CATEGORY_LABELS[category], sizes) for category, sizes in diff.by_category.items() if any(sizes)]
    layers = [(name or NO_LAYER_LABEL, sizes) for name, sizes in diff.by_layer.items()]
    if len(rest := [sizes for _, sizes in layers[_MAX_LAYER_ROWS:]]) > 1:
        layers[_MAX_LAYER_ROWS:] = [(f"{len(rest):,} more", SizeChange(*map(sum, zip(*rest, strict=True))))]
    tables = {"At the peak": [*categories, ("allocated", diff.allocated), ("reserved", diff.reserved)], "Layer": layers}
    return [
        [(title, "before", "after", "change"), *(_format_row(*row) for row in rows)] for title, rows in tables.items()
    ]


def _format_row(label: str, sizes: SizeChange) -> tuple[str, str, str, str]:
    sign = "+" if sizes.change_bytes > 0 else ""
    change = sign + format_bytes(sizes.change_bytes) if sizes.change_bytes else ""
    return label, format_bytes(sizes.before_bytes), format_bytes(sizes.after_bytes), change


def _render_table(table: list[tuple[str, str, str, str]]) -> str:
    rows = (
        f'<tr><{tag} style="text-align:left">' + f"</{tag}><{tag}>".join(map(escape, row)) + f"</{tag}></tr>"
        for row, tag in zip(table, ["th", *["td"] * len(table)], strict=False)
    )
    return f'<table style="margin:0">{"".join(rows)}</table>'
