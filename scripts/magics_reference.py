"""Writes each magic's usage and options into docs/magics.md, from its parser: python -m scripts.magics_reference"""

import re
from pathlib import Path

from gpumem_magic.notebook.options import PARSERS

PAGE = Path(__file__).resolve().parents[1] / "docs/magics.md"


def update_reference_page(page: str) -> str:
    """The reference follows the magic's heading, between two comments."""
    for parser in PARSERS:
        rows = [
            f"| `{syntax}` | {description[0].upper()}{description[1:]} |\n"
            for syntax, description in parser.describe_arguments()
        ]
        table = "".join(["\n| Argument | Meaning |\n|---|---|\n", *rows]) if rows else ""
        before, heading, after = page.partition(f"## `{parser.prog}`\n\n")
        if not heading:
            raise SystemExit(f"{PAGE.name} has no heading for {parser.prog}")
        prose = re.sub(r"(?s)\A<!-- generated -->.*?<!-- end -->\n\n", "", after)
        usage = f"```text\n{parser.format_usage_line()}\n```\n"
        page = f"{before}{heading}<!-- generated -->\n\n{usage}{table}\n<!-- end -->\n\n{prose}"
    return page


if __name__ == "__main__":
    PAGE.write_text(update_reference_page(PAGE.read_text("utf-8")), "utf-8")
