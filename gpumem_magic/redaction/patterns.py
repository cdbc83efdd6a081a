"""Regular expression helpers and lexical patterns that the redaction rules share."""

import re
from collections.abc import Iterable, Iterator
from itertools import groupby, takewhile

MASK = "***"
MAX_LOOKBEHIND = 300  # characters of context before a match; the bound keeps the time linear on long lines

# The closing quote is optional, so that a match never backtracks and truncated text is still covered.
STRING_LITERAL = (
    r"(?P<triple>\"\"\"|''')(?P<multiline_body>(?:\\[\s\S]|(?!(?P=triple))[\s\S])*+)(?P=triple)?"
    r"|(?P<quote>[\"'])(?P<body>(?:\\[\s\S]|(?!(?P=quote))[^\n])*+)(?P=quote)?"
)
_COMPLETE_CODE = re.compile(r"""(?:[^"'#]|"(?:\\.|[^"\\])*+"|'(?:\\.|[^'\\])*+')*+""")
_SHELL_COMMAND = re.compile(
    r"\s*+(?:[!%$]|export |set |env |ENV |get_ipython\(\)\.(?:system|getoutput|run_line_magic))"
)


def get_line_prefix(text: str, index: int) -> str:
    """Return the part of the line before `index`, at most MAX_LOOKBEHIND characters."""
    return text[max(0, index - MAX_LOOKBEHIND) : index].rpartition("\n")[2]


def get_open_delimiter(line_prefix: str) -> str:
    """Return the quote or `#` that is still open at the end of `line_prefix`, or "" in code."""
    code = _COMPLETE_CODE.match(line_prefix)
    return line_prefix[code.end() : code.end() + 1] if code else ""


def is_shell_command(line_prefix: str) -> bool:
    """Whether the line is a shell command or a magic, also as IPython has transformed it."""
    return bool(_SHELL_COMMAND.match(line_prefix))


def to_ascii_lowercase(text: str) -> str:
    """Unlike `str.lower`, this never changes the length, so indices stay valid."""
    return text.encode("ascii", "replace").lower().decode()


def find_substrings(text: str, substrings: Iterable[str]) -> Iterator[int]:
    """Yield the start index of each occurrence, unordered. `str.find` is much faster than a regex alternation."""
    for substring in substrings:
        index = -1
        while (index := text.find(substring, index + 1)) >= 0:
            yield index


def compile_word_pattern(words: Iterable[str]) -> re.Pattern[str]:
    """Match any of `words` in any case. A word can also start after an escape, such as %2F or a quoted newline."""
    start = r"(?:(?<![A-Za-z0-9])|(?<=%[0-9A-F]{2})|(?<=\\[nt]))"
    return re.compile(rf"{start}{build_alternation(word.lower() for word in words)}(?![A-Za-z0-9])", re.IGNORECASE)


def build_alternation(literals: Iterable[str], max_depth: int = 20) -> str:
    """Return a pattern for the longest of `literals`. It is a trie, so thousands cost little more than one."""
    ordered = sorted(set(literals), reverse=True)
    if len(ordered) < 2 or not max_depth:
        return f"(?:{'|'.join(map(re.escape, ordered))})" if ordered else "(?!)"
    pairs = zip(ordered[0], ordered[-1], strict=False)
    prefix = "".join(first for first, _ in takewhile(lambda pair: pair[0] == pair[1], pairs))
    branches = groupby((literal[len(prefix) :] for literal in ordered), key=lambda suffix: suffix[:1])
    return f"{re.escape(prefix)}(?:{'|'.join(build_alternation(branch, max_depth - 1) for _, branch in branches)})"
