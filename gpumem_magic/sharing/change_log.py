"""Lists what sanitizing changed in a notebook and what the user must check, without quoting any content."""

from collections import defaultdict
from pathlib import Path

_MAX_LISTED_CELL_COUNT = 12
_GITHUB_MAX_ATTACHMENT_BYTES, _GITHUB_MAX_PREVIEW_BYTES = 25_000_000, 2_000_000


class ChangeLog:
    def __init__(self) -> None:
        self.cell_number = 0  # of the current cell, from 1; 0 is the notebook's metadata
        self._changes: dict[str, set[int]] = defaultdict(set)
        self._unchecked: dict[str, set[int]] = defaultdict(set)

    def add_change(self, description: str) -> None:
        self._changes[description].add(self.cell_number)

    def add_unchecked(self, description: str) -> None:
        self._unchecked[description].add(self.cell_number)

    def format_summary(self, output_path: Path, size_bytes: int) -> str:
        heading = "What changed:" if self._changes else "Nothing had to change."
        lines = [f"Wrote {output_path}. {heading}", *_format_rows(self._changes)]
        if self._unchecked:
            lines += ["Check these yourself, because they were left unchanged:", *_format_rows(self._unchecked)]
        size = f"The copy is {size_bytes / 1e6:.1f} MB"
        if size_bytes > _GITHUB_MAX_ATTACHMENT_BYTES:
            lines.append(f"{size}, over GitHub's 25 MB limit for attachments. Zip it, or clear some outputs.")
        elif size_bytes > _GITHUB_MAX_PREVIEW_BYTES:
            lines.append(f"{size}. GitHub accepts it as an attachment, but may not preview more than about 2 MB.")
        return "\n".join(lines)


def _format_rows(cells_by_description: dict[str, set[int]]) -> list[str]:
    return [f"  {description}: {_format_locations(cells)}" for description, cells in cells_by_description.items()]


def _format_locations(cell_numbers: set[int]) -> str:
    locations = []
    if numbers := sorted(cell_numbers - {0}):
        listed, omitted_count = numbers[:_MAX_LISTED_CELL_COUNT], len(numbers) - _MAX_LISTED_CELL_COUNT
        suffix = f" and {omitted_count:,} more" if omitted_count > 0 else ""
        locations.append(f"{'cells' if len(numbers) > 1 else 'cell'} {', '.join(map(str, listed))}{suffix}")
    if 0 in cell_numbers:
        locations.append("the notebook's metadata")
    return "; ".join(locations)
