"""Tab completion on a magic's line: options, GPU names and recording names."""

import argparse
import re
from collections.abc import Callable
from functools import partial
from typing import Any

from IPython.core import completer as ipython_completer

from gpumem_magic import api
from gpumem_magic.capture.patches import Undo
from gpumem_magic.notebook import options
from gpumem_magic.sizes import get_known_gpus

_PARSER_BY_MAGIC = {parser.prog.lstrip("%"): parser for parser in options.PARSERS}
_VALUES_BY_METAVAR: dict[object, Callable[[], list[str]]] = {
    "SIZE": lambda: [gpu.name for gpu in get_known_gpus()],
    "A": api.list_recording_names,
    "B": api.list_recording_names,
    "EVENT": lambda: ["peak", "failure"],
}
_MAGIC_LINE = re.compile(r"\s*%%?(\w+)(\s.*)")
_LAST_OPTION = re.compile(r".*\s(--[\w-]+)[=\s]\s*(.*)")


def install_completer(completer: Any) -> Undo:
    """A `complete_command` hook would be simpler, but it cannot suppress IPython's other completions."""
    if hasattr(ipython_completer, "context_matcher"):
        matchers, matcher = completer.custom_matchers, ipython_completer.context_matcher()(_match_context)
    else:  # before IPython 8.6
        matchers, matcher = completer.magic_arg_matchers, lambda _line: _match_legacy(completer)
    matchers.append(matcher)
    return partial(matchers.remove, matcher)


def _match_context(context: Any) -> Any:
    completions = _find_completions(context.text_until_cursor, context.token)
    return {"completions": list(map(ipython_completer.SimpleCompletion, completions)), "suppress": bool(completions)}


def _match_legacy(completer: Any) -> list[str]:
    return _find_completions(completer.text_until_cursor, completer.splitter.split_line(completer.text_until_cursor))


def _find_completions(line: str, word: str) -> list[str]:
    """Return replacements for `word`, the end of `line`. If there are none, IPython offers files and variables."""
    magic = _MAGIC_LINE.fullmatch(line)
    if not magic or magic[1] not in _PARSER_BY_MAGIC:
        return []
    parser, arguments = _PARSER_BY_MAGIC[magic[1]], magic[2]
    flags = [flag for flag in parser._option_string_actions if flag not in arguments.removesuffix(word).split()]
    if word.startswith("-"):
        return [flag for flag in flags if flag.startswith(word)]
    action, partial_value = _find_current_argument(parser, arguments)
    if not action:
        return [] if arguments.strip() else flags
    prefix = partial_value.lstrip("\"'")
    values = _VALUES_BY_METAVAR.get(action.metavar, list)()
    if parser is options.LIMIT and action.metavar == "SIZE":
        values.append("off")
    values = [value for value in values if value.lower().startswith(prefix.lower())]
    if action.nargs is None and prefix == partial_value:  # the argument is a single unquoted word
        return [f'"{value}"' if " " in value else value for value in values if partial_value == word]
    return [value[len(prefix) - len(word) :] for value in values]


def _find_current_argument(parser: argparse.ArgumentParser, arguments: str) -> tuple[argparse.Action | None, str]:
    """Return the action for the last of `arguments`, and its partial value."""
    if option := _LAST_OPTION.fullmatch(arguments):
        return parser._option_string_actions.get(option[1]), option[2]
    action = next((action for action in parser._actions if not action.option_strings), None)
    return action, arguments.rpartition(" ")[2] if action and action.nargs is None else arguments.lstrip()
