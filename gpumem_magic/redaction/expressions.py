"""Finds the string literals that make up the value of an expression.

This is a lexer and not `ast`, because the text can be a cell with magics, a traceback, JSON or a note.
"""

import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from enum import Enum, auto
from typing import NamedTuple

from gpumem_magic.redaction.patterns import STRING_LITERAL

_TOKEN = re.compile(
    rf"(?:[ \t\r]|\\\r?\n|#[^\n]*)*+(?:(?P<prefix>(?i:[rbfut]{{0,2}}))(?P<string>{STRING_LITERAL}"
    r"""|(?P<escaped_quote>\\{1,7}["'])(?P<escaped_body>(?:(?!(?P=escaped_quote))[^\n])*+)(?P=escaped_quote)?)"""
    r"|(?P<word>\w+)|(?P<operator>[=!]=|[\s\S]))"
)
_DICT_KEY_END = re.compile(r"[ \t]*:")
_KEYWORDS = {"if", "else", "or", "and", "not", "in", "is", "for", "await", "lambda"}
# The first argument is the name of a setting, and a later one is its default.
_LOOKUP_FUNCTION = re.compile(r"(?i)get(?!pass)\w*|pop|setdefault|\w*env\w*|config")
# The arguments are prompts, paths or separators.
_NON_VALUE_FUNCTION = re.compile(
    r"(?i)input|\w*getpass|\w*prompt|_?ask\w*|print|open|\w*path|expanduser|(?:read|load|from_\w*file)\w*|[lr]?(?:split|strip)"
    r"|(?:en|de)code|replace|r?partition|(?:starts|ends)with|remove(?:pre|suf)fix|hasattr|isinstance|to|einsum"
)
# A keyword argument is classified by its own name, so `token = sample(logits, device="cuda")` has no secret.
_VALUE_PARAMETERS = {"default", "value", "fallback"}
# The arguments become the value.
_CONVERSION_FUNCTION = re.compile(r"(?i)str|bytes|join|format|dedent|\w*b64decode|fromhex|secret\w*|field")


class StringLiteral(NamedTuple):
    start: int  # of the text between the quotes
    end: int
    is_template: bool  # an f-string or a t-string


class _Scope(Enum):
    VALUE = auto()
    DICT = auto()
    LOOKUP_NAME = auto()
    KEYWORD_ARGUMENT = auto()
    IGNORED = auto()


@dataclass
class Expression:
    end: int
    strings: list[StringLiteral] = field(default_factory=list)
    variables: list[str] = field(default_factory=list)  # those that are the whole value, or a whole argument


def parse_expression(text: str, start: int, max_tokens: int, terminators: str, *, include_calls: bool) -> Expression:
    """Read from `start` to the first of `terminators` outside brackets, or to an unmatched closing bracket.

    Subscripts, dict keys and compared strings are not part of the value. The arguments of an unknown function are,
    if `include_calls` is set.
    """
    expression, scopes, previous, variable = Expression(start), [_Scope.VALUE], "", ""
    for token in _iterate_tokens(text, start, max_tokens):
        word, operator = token["word"], token["operator"]
        is_outermost, follows_operand = len(scopes) == 1, _is_operand(previous)
        if variable and operator in (",", ")", "\n"):
            expression.variables.append(variable)
        variable = ""
        if token["string"]:
            if is_outermost and follows_operand and previous != '"':
                break  # prose
            if _is_value(text, token, scopes[-1], previous):
                body = next(name for name in ("body", "multiline_body", "escaped_body") if token[name] is not None)
                expression.strings.append(StringLiteral(*token.span(body), bool(set(token["prefix"]) & set("fFtT"))))
        elif word:
            if is_outermost and ((follows_operand and word not in _KEYWORDS) or word == "lambda"):
                break
            variable = word if is_outermost and previous in ("", ",", "=") else ""
        elif operator in ("(", "[", "{"):
            scopes.append(_classify_scope(operator, previous, scopes[-1], include_calls=include_calls))
        elif operator in (")", "]", "}"):
            if is_outermost:
                break
            scopes.pop()
        elif is_outermost and operator in terminators:
            break
        elif operator == "," and scopes[-1] in (_Scope.LOOKUP_NAME, _Scope.KEYWORD_ARGUMENT):
            scopes[-1] = _Scope.VALUE
        elif operator == "=" and not is_outermost and scopes[-1] in (_Scope.VALUE, _Scope.LOOKUP_NAME):
            scopes[-1] = _Scope.VALUE if previous in _VALUE_PARAMETERS else _Scope.KEYWORD_ARGUMENT
        expression.end = token.end()
        if operator != "\n":
            previous = word or operator or '"'
    else:
        expression.variables += [variable] if variable else []
    return expression


def _iterate_tokens(text: str, index: int, max_tokens: int) -> Iterator[re.Match[str]]:
    for _ in range(max_tokens):
        if not (token := _TOKEN.match(text, index)):
            return
        yield token
        index = token.end()


def _is_operand(token: str) -> bool:
    return token in ('"', ")", "]", "}") or (token.replace("_", "x").isalnum() and token not in _KEYWORDS)


def _is_value(text: str, token: re.Match[str], scope: _Scope, previous: str) -> bool:
    if scope is _Scope.DICT:
        return not _DICT_KEY_END.match(text, token.end())
    return scope is _Scope.VALUE and previous not in ("==", "!=", "in", "if")


def _classify_scope(bracket: str, previous: str, parent: _Scope, *, include_calls: bool) -> _Scope:
    if parent not in (_Scope.VALUE, _Scope.DICT) or previous == "in":
        return _Scope.IGNORED
    if bracket == "{" or (bracket, previous) == ("(", "dict"):
        return _Scope.DICT
    if not _is_operand(previous):
        return _Scope.VALUE
    if bracket == "[" or _NON_VALUE_FUNCTION.fullmatch(previous) or (previous == "getattr" and not include_calls):
        return _Scope.IGNORED
    if _LOOKUP_FUNCTION.fullmatch(previous):
        return _Scope.LOOKUP_NAME
    return _Scope.VALUE if include_calls or _CONVERSION_FUNCTION.fullmatch(previous) else _Scope.IGNORED
