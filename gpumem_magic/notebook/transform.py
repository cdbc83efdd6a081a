"""Input transformers: IPython itself runs a `%%gpumem` cell's body, and a `?` in a magic's arguments is not help."""

import re
import tokenize
from typing import Any, Self

from IPython.core.inputtransformer2 import EscapedCommand, TransformerManager, cell_magic

BEGIN_OPTION = "--this-cell"

_MAGIC_LINE = re.compile(r"%%gpumem(?:\s+(.*))?")
_MAGIC_WITH_ARGUMENTS = re.compile(r"%gpumem_\w+\s+\S|gpumem_(?:note|explain)\s+[^\s=].*\?\s*$")


def transform_cell_magic(lines: list[str]) -> list[str]:
    """Replace the `%%gpumem` line with a call that starts recording. The other lines keep their numbers."""
    magic = _MAGIC_LINE.fullmatch(lines[0].strip()) if lines else None
    if not magic:
        return lines
    body = lines[1:]
    cleanup_transforms: list[Any] = TransformerManager().cleanup_transforms
    for transform in cleanup_transforms:
        body = transform(body)
    blank_lines = ["\n"] * (len(lines) - 1 - len(body))
    options = f"{BEGIN_OPTION} {magic[1] or ''}".strip()
    return [f"get_ipython().run_line_magic('gpumem', {options!r})\n", *blank_lines, *cell_magic(body)]


# Makes IPython skip it when checking whether a cell is complete. Otherwise a terminal would run the first line alone.
transform_cell_magic.has_side_effects = True  # type: ignore[attr-defined]


class MagicWithArguments(EscapedCommand):
    """Transforms `%gpumem_note Is this a leak?` before IPython's `HelpEnd` reads it as help on `leak`."""

    priority = 0

    @classmethod
    def find(cls, tokens_by_line: list[list[tokenize.TokenInfo]]) -> Self | None:
        for tokens in tokens_by_line:
            first_token = next(
                (token for token in tokens if token.type not in (tokenize.INDENT, tokenize.DEDENT)), None
            )
            if first_token and _MAGIC_WITH_ARGUMENTS.match(first_token.line, first_token.start[1]):
                return cls(first_token.start)
        return None

    def transform(self, lines: list[str]) -> list[str]:
        line, column = lines[self.start_line], self.start_col
        # Automagic omits the %, and a pasted line may have a tab or a no-break space after the name.
        command = re.sub(r"^%?(\w+)\s+", r"%\1 ", line[column:])
        lines = [*lines[: self.start_line], line[:column] + command, *lines[self.start_line + 1 :]]
        return super().transform(lines)  # type: ignore[no-any-return, no-untyped-call]
