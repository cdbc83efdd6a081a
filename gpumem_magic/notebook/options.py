"""The magics' argument parsers. They accept pasted text with typographic quotes and dashes."""

import argparse
import re
import shlex
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from itertools import takewhile
from typing import Any, NoReturn

from IPython.core.error import UsageError

from gpumem_magic.errors import GpumemError
from gpumem_magic.options import SIZE_EXAMPLES, JoinWords, add_fit_options, add_record_options
from gpumem_magic.redaction.text import redact_text
from gpumem_magic.sizes import find_gpu_name_end

_SMART_QUOTES = str.maketrans("“”„‘’", '"""\'\'')
_WORDS: dict[str, Any] = {"nargs": "+", "action": JoinWords}
_OPTIONAL_WORDS: dict[str, Any] = _WORDS | {"nargs": "*"}
_OF_HELP = "a recording's name or file; the default is the last recording"


def _format_metavar(action: argparse.Action) -> str:
    return " ".join(action.metavar) if isinstance(action.metavar, tuple) else action.metavar or ""


class _SingleValueFormatter(argparse.HelpFormatter):
    """Shows a value of several words as SIZE, not as SIZE [SIZE ...]."""

    def _format_args(self, action: argparse.Action, default_metavar: str) -> str:
        metavar = _format_metavar(action) or default_metavar
        return f"[{metavar}]" if action.nargs == "*" else metavar


class MagicParser(argparse.ArgumentParser):
    def __init__(self, prog: str, *examples: str, text_metavar: str = "") -> None:
        """`text_metavar` represents, in the usage line, the unparsed text that may follow the options."""
        super().__init__(prog=prog, add_help=False, allow_abbrev=False, formatter_class=_SingleValueFormatter)
        self.color = False  # Python 3.14 would put color codes into the usage, because ipykernel sets FORCE_COLOR
        self.examples, self._text_metavar = examples, text_metavar

    def format_usage_line(self) -> str:
        return " ".join([*self.format_usage().split()[1:], *self._text_metavar.split()])

    def describe_arguments(self) -> list[tuple[str, str]]:
        """Return the syntax and the help text of each argument."""
        return [
            (" ".join([*action.option_strings, _format_metavar(action)]).strip(), str(action.help) % {})
            for action in self._actions
        ]

    def build_option_pattern(self, predicate: Callable[[argparse.Action], bool]) -> str:
        """Return a regex that matches the names, without dashes, of the options that satisfy `predicate`."""
        names = (name[2:] for name, action in self._option_string_actions.items() if predicate(action))
        return f"(?:{'|'.join(names)})"

    def error(self, message: str) -> NoReturn:
        raise UsageError(f"{message} (see {self.prog}?)")

    def parse_line(self, line: str) -> argparse.Namespace:
        normalized = re.sub(r"(?<!\S)[–—]-?(?=[a-z])", "--", line.translate(_SMART_QUOTES))
        lexer = shlex.shlex(re.sub(r"\s", " ", normalized), posix=True)
        lexer.whitespace_split, lexer.escape, lexer.commenters = True, "", ""  # a Windows path has backslashes
        try:
            words = list(takewhile(lambda word: not word.startswith("#"), lexer))
        except ValueError:
            self.error("a quotation mark is not closed")
        args, unknown = self.parse_known_args(words)
        if unknown:
            usage = f"usage: {self.format_usage_line()}"
            raise UsageError(usage if unknown[0] in ("-h", "--help") else f"{unknown[0]!r} is not an option; {usage}")
        return args


def add_help[F: Callable[..., Any]](parser: MagicParser) -> Callable[[F], F]:
    """Return a decorator that appends the usage, arguments and examples of `parser` to a magic's docstring."""

    def decorate(magic: F) -> F:
        arguments = "\n".join(f"  {syntax:<19}{help_text}" for syntax, help_text in parser.describe_arguments())
        examples = "\n  ".join(["Examples:", *parser.examples]) if parser.examples else ""
        sections = [magic.__doc__, f"Usage: {parser.format_usage_line()}", arguments, examples]
        magic.__doc__ = "\n\n".join(filter(None, sections))
        return magic

    return decorate


@contextmanager
def raise_as_usage_error() -> Iterator[None]:
    """Convert GpumemError to UsageError, which IPython shows as one line without a traceback."""
    try:
        yield
    except GpumemError as error:
        raise UsageError(redact_text(str(error))) from None


RECORD = MagicParser("%%gpumem", "%%gpumem --limit GTX 1660 --save run.gpumem", "%gpumem --name small train()")
RECORD.add_argument(
    "--name",
    metavar="N",
    default="",
    help="name the recording, for the other magics and gpumem_magic.last(N)",
    **_WORDS,
)
add_record_options(RECORD, **_WORDS)
RECORD.add_argument("--quiet", action="store_true", help="show nothing; gpumem_magic.last() returns the recording")
RECORD.add_argument(
    "--widget", action="store_true", help="show the report as an ipywidget, which needs a running kernel"
)

LIMIT = MagicParser("%gpumem_limit", "%gpumem_limit 6GB", "%gpumem_limit T4 --device 1", "%gpumem_limit off")
LIMIT.add_argument("size", metavar="SIZE", help=f"{SIZE_EXAMPLES}; off removes the limit", **_OPTIONAL_WORDS)
LIMIT.add_argument("--device", metavar="D", help="limit only this GPU, such as 1 or cuda:1")

DIFF = MagicParser("%gpumem_diff", "%gpumem_diff plain mixed")
DIFF.add_argument("before", metavar="A", help="a recording's name or file")
DIFF.add_argument("after", metavar="B", help="the recording to compare with A")

FIT = MagicParser(
    "%gpumem_fit", "%gpumem_fit T4", "%gpumem_fit T4 --largest-batch", "%gpumem_fit 6GB --of small --batch large"
)
FIT.add_argument("size", metavar="SIZE", help=SIZE_EXAMPLES, **_OPTIONAL_WORDS)
FIT.add_argument("--of", metavar="A", help=_OF_HELP)
add_fit_options(FIT, "B", **_WORDS)
FIT.add_argument("--largest-batch", action="store_true", help="find the largest batch size that fits, by simulation")
FIT.add_argument("--longest-sequence", action="store_true", help="find the longest sequence that fits, by simulation")

PLAN = MagicParser("%gpumem_plan", "%gpumem_plan", "%gpumem_plan T4 --of large")
PLAN.add_argument(
    "size", metavar="SIZE", help=f"{SIZE_EXAMPLES}; the default is the recorded GPU or limit", **_OPTIONAL_WORDS
)
PLAN.add_argument("--of", metavar="A", help=_OF_HELP)

NOTE = MagicParser("%gpumem_note", "%gpumem_note --at peak The logits are kept twice", text_metavar="[TEXT]")
NOTE.add_argument("--of", metavar="A", help="a recording's name; the default is the last recording")
NOTE.add_argument("--at", metavar="EVENT", help="peak, failure, a mark's label or an event number")
NOTE.add_argument("--step", metavar="N", type=int, help="attach the note to the peak of step N")
NOTE.add_argument("--layer", metavar="NAME", help="a layer, as the report names it")
NOTE.add_argument("--device", metavar="D", help="a device, such as cuda:1; the default is the fullest")
NOTE.add_argument("--edit", metavar="N", type=int, help="replace the text of note N")
NOTE.add_argument("--delete", metavar="N", type=int, help="delete note N")
NOTE.add_argument("--undo", action="store_true", help="restore the note that was deleted last")

SHARE = MagicParser("%gpumem_share")
SHARE.add_argument(
    "folder", metavar="FOLDER", help="the output directory; the default is gpumem-issue", **_OPTIONAL_WORDS
)
SHARE.add_argument("--of", metavar="A", help=_OF_HELP)
SHARE.add_argument("--no-source", action="store_true", help="omit your source code from all the files")

LOAD = MagicParser("%gpumem_load", "%gpumem_load run.gpumem", "%gpumem_load theirs.ipynb#2")
LOAD.add_argument("file", metavar="FILE", help="the file to open; FILE#2 selects a notebook's second report", **_WORDS)

WHO = MagicParser("%gpumem_who")
FREE = MagicParser("%gpumem_free")
EXPLAIN = MagicParser("%gpumem_explain", text_metavar="[MESSAGE]")

PARSERS = (RECORD, LIMIT, FIT, PLAN, DIFF, NOTE, SHARE, LOAD, WHO, FREE, EXPLAIN)

_VALUE = r"""(?:"[^"]*"|'[^']*'|\S+)"""
# In `%gpumem --limit 6 GiB train()`, a unit or a GPU's model number belongs to the size and not to the statement.
_SIZE_SUFFIX = r"(?:\s+(?:\d{2,4}\b|A\d000\b|(?i:\d{1,3}gb|[kmgt]i?b|ti|super)\b|%)(?=\s))*"
_RECORD_OPTION = re.compile(
    rf"\s*--(?:(?:{RECORD.build_option_pattern(lambda action: action.nargs == 0)}|help)\b"
    rf"|{RECORD.build_option_pattern(lambda action: action.metavar == 'SIZE')}[=\s]\s*(?P<size>{_VALUE}){_SIZE_SUFFIX}"
    rf"|{RECORD.build_option_pattern(lambda action: action.nargs != 0)}[=\s]\s*{_VALUE}"
    r"|[a-z]\S*)"
)
_NOTE_OPTION = re.compile(
    rf"\s*(?:--|[–—]){NOTE.build_option_pattern(lambda action: action.nargs == 0)}\b"
    rf"|\s*(?:--|[–—](?={NOTE.build_option_pattern(lambda action: action.nargs != 0)}\b))"
    rf"[a-z]+(?:[=\s]\s*(?:“[^”]*”|{_VALUE}))?"
)


def split_statement(line: str) -> tuple[str, str]:
    """Split the line of `%gpumem` into its leading options and the unmodified statement."""
    return _split_options(line, _RECORD_OPTION)


def split_note(line: str) -> tuple[str, str]:
    """Split the line of `%gpumem_note` into its leading options and the unmodified text."""
    return _split_options(line, _NOTE_OPTION)


def _split_options(line: str, pattern: re.Pattern[str]) -> tuple[str, str]:
    end = 0
    while option := pattern.match(line, end):
        end = option.end()
        if option.groupdict().get("size"):
            end = max(end, find_gpu_name_end(line, option.start("size")))
    return line[:end], line[end:].strip()
