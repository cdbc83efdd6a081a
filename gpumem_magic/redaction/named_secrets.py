"""Finds the values that are assigned to, or passed as, a sensitive name."""

import re
from collections.abc import Iterator

from gpumem_magic.redaction.expressions import StringLiteral, parse_expression
from gpumem_magic.redaction.patterns import (
    find_substrings,
    get_line_prefix,
    get_open_delimiter,
    is_shell_command,
    to_ascii_lowercase,
)
from gpumem_magic.redaction.sensitive_names import KEYWORDS, Sensitivity, classify_name
from gpumem_magic.redaction.unquoted_values import find_unquoted_value
from gpumem_magic.redaction.values import SecretSpan, has_random_run, is_placeholder

_MAX_NAME_PREFIX = 80
# An expression is read once for each sensitive name that encloses it. These limits keep the time linear.
_MAX_TOKENS, _MAX_NESTING, _MAX_NESTED_TOKENS = 5_000, 3, 6

_VALUE, _TUPLE, _ARGUMENTS = ",;:=\n", ";:\n", ";"  # what ends each kind of expression

_NAME_CHARACTERS = re.compile(r"[\w-]*")
_QUOTE = r"""(?i:[rbfut]{0,2})\\{0,7}["']"""
_CLOSING_QUOTE = r"""\\{0,7}["']"""
_OPERATOR = r"[ \t]*+(?:=>|[:+=!]?=)(?:\s*+(?=[\"']))?"
_ANNOTATION = r"[ \t]*+:[ \t]*+[\w.\"]++(?:\[[^=\n]{0,80}\])?(?: ?\| ?[\w.\[\]]++){0,4}"
_SUBSCRIPT = r"\[[^\[\]\n]{0,60}+\]"
_REST_OF_KEY = rf"[\w. -]{{0,40}}+{_CLOSING_QUOTE}"
# What follows the name, up to its value.
_SYNTAX = re.compile(
    rf"(?:{_REST_OF_KEY}\]|(?:{_SUBSCRIPT}){{1,3}}|{_ANNOTATION})?{_OPERATOR}"  # name = , x["name"] = , name[0] =
    rf"|{_REST_OF_KEY}:\s*+|{_CLOSING_QUOTE}[ \t]*+(?:=>|=(?!=)|:\s*+)"  # "name":
    rf"|{_CLOSING_QUOTE}[)\]]\s++or\s++"  # getenv("name") or
    rf"|[ \t]*+:[ \t]*+(?={_QUOTE}|\[{_QUOTE})|(?: is)? +(?={_QUOTE})"  # name: "...", --name "..."
    rf"|(?P<attribute>(?:\.\w++){{1,3}} = )"
    rf"|(?P<first_argument>{_CLOSING_QUOTE}\s*+,\s*+)"
    r"|(?P<unpacking>(?:, ?[\w.]++){1,8}\)? ?=(?!=))"
    r"|(?P<call> ?\()"
)
_PASS_IN_PROSE = re.compile(r"(?i)(?<=[a-z] )pass(?! ?=)\b|pass (?!=)")  # "forward pass: ...", "pass resnet50 to"
_TARGET_LIST = re.compile(r"""\s*+(?:[\w.\[\]"']++ = )*\(?(?:[\w.]++, ?)*[\w.]*""")
_CODE_AFTER_STRING = re.compile(r"""\s*(["'])(?:[\s),.+%\]}:;]|$)""")
_SETTER_CALL = re.compile(
    r"(?i)(?:get|set|put|add|pop|env|conf|option|param|header)\w{0,40}\((?:\w+[,=])?\s*+[\"'][\w.]*\Z"
)
_DEFAULT_ARGUMENT = re.compile(r"(?:[^()]|\([^()]*+\)){0,300}?\bdefault ?=")
_LOGIN_FUNCTION = re.compile(
    r"(?i)(?!(?:get|load|read|fetch|is|has|test)(?:_|pass))"
    r"(?:\w*(?:log_?in|auth|authenticate|credentials?|password|secret(?:str)?)|(?:set|save)_?\w*(?:token|key))"
)
_ASSIGNMENT_TARGET = re.compile(r"(?m)^[ \t]*+(\w++)(?:: ?str)?[ \t]*+=(?!=)")
_TEMPLATE_FIELD = re.compile(r"\{[^{}]*\}")
_AUTHORIZATION_SCHEME = re.compile(r"(?i)(?:bearer|basic|token)(?: +|$)")
_SPECIAL_TOKEN = re.compile(r"<[|/]?[a-zA-Z_]{1,30}\d?\|?>|\[[A-Z_]{1,12}\]")
_LINE_CONTENT = re.compile(r"\S(?:[^\n]*\S)?")


class NamedSecretFinder:
    def __init__(self, text: str) -> None:
        self._text = text
        self._enclosing_ends: list[int] = []
        self._aliases: dict[str, Sensitivity] = {}  # variables that are passed as a credential

    def find_secrets(self) -> Iterator[SecretSpan]:
        unquoted_end = 0
        for start, end in _find_names(self._text):
            sensitivity = classify_name(self._text[start:end][-_MAX_NAME_PREFIX:])
            if sensitivity is Sensitivity.PASSWORD and _PASS_IN_PROSE.match(self._text, start):
                sensitivity = Sensitivity.KEYWORD
            if syntax := _SYNTAX.match(self._text, end):
                yield from self._find_in_syntax(start, syntax, sensitivity)
            if sensitivity > Sensitivity.ORDINARY and start >= unquoted_end:
                for span in find_unquoted_value(self._text, start, end, sensitivity):
                    unquoted_end = span.end
                    yield span
        if aliases := self._aliases.copy():
            self._enclosing_ends = []
            for target in _ASSIGNMENT_TARGET.finditer(self._text):
                if target[1] in aliases:
                    yield from self._find_in_expression(target.end(), aliases[target[1]], _VALUE, include_calls=False)

    def _find_in_syntax(self, name_start: int, syntax: re.Match[str], sensitivity: Sensitivity) -> Iterator[SecretSpan]:
        text, value_start = self._text, syntax.end()
        name = text[name_start : syntax.start()][-_MAX_NAME_PREFIX:]
        if syntax["call"]:
            if _LOGIN_FUNCTION.fullmatch(name) and not text.endswith(("def ", "class "), 0, name_start):
                yield from self._find_in_expression(value_start, Sensitivity.PASSWORD, _ARGUMENTS)
            return
        if not sensitivity or (syntax["attribute"] and sensitivity < Sensitivity.CREDENTIAL):
            return
        line_prefix = get_line_prefix(text, name_start)
        if syntax["first_argument"]:
            before = text[max(0, name_start - _MAX_NAME_PREFIX) : name_start]
            is_pair = sensitivity is Sensitivity.PASSWORD and before.endswith(('("', "('"))
            if is_pair or name.startswith("--") or _SETTER_CALL.search(before):
                yield from self._find_default(value_start, sensitivity)
        elif syntax["unpacking"]:
            if _is_statement(line_prefix, syntax):
                yield from self._find_in_expression(value_start, sensitivity, _TUPLE, include_calls=False)
        elif not self._is_string_end(line_prefix, syntax):
            if syntax[0].strip() in ("==", "!=", "", "is") and sensitivity < Sensitivity.PASSWORD:
                # `key == "loss"`, or prose about the key "loss"
                sensitivity = Sensitivity.CREDENTIAL if name.startswith("--") else Sensitivity.ORDINARY
            is_statement = _is_statement(line_prefix, syntax)
            yield from self._find_in_expression(value_start, sensitivity, _TUPLE if is_statement else _VALUE)

    def _is_string_end(self, line_prefix: str, syntax: re.Match[str]) -> bool:
        """In `input("token: ")`, the quote after the name closes a string and does not open one."""
        quote = _CODE_AFTER_STRING.match(self._text, syntax.end())
        if not quote or "'" in syntax[0] or '"' in syntax[0]:
            return False
        return quote[1] == get_open_delimiter(line_prefix.replace("#", ""))

    def _find_default(self, start: int, sensitivity: Sensitivity) -> Iterator[SecretSpan]:
        """Of `getenv("NAME", value)` or `add_argument("--name", help="...", default=value)`."""
        if default := _DEFAULT_ARGUMENT.match(self._text, start):
            yield from self._find_in_expression(default.end(), sensitivity, _VALUE)
        elif not self._text.startswith(('"-', "'-"), start):
            yield from self._find_in_expression(start, sensitivity, _VALUE)

    def _find_in_expression(
        self, start: int, sensitivity: Sensitivity, terminators: str, *, include_calls: bool = True
    ) -> Iterator[SecretSpan]:
        self._enclosing_ends = [end for end in self._enclosing_ends if end > start]
        is_too_deep = len(self._enclosing_ends) >= _MAX_NESTING
        is_credential = sensitivity >= Sensitivity.CREDENTIAL
        max_tokens = _MAX_NESTED_TOKENS if is_too_deep else _MAX_TOKENS
        expression = parse_expression(
            self._text, start, max_tokens, terminators, include_calls=include_calls and is_credential
        )
        if not is_too_deep:
            self._enclosing_ends.append(expression.end)
        if is_credential:
            self._aliases |= dict.fromkeys(expression.variables, sensitivity)
        for string in expression.strings:
            yield from _find_in_string(self._text, string, sensitivity)


def _find_names(text: str) -> Iterator[tuple[int, int]]:
    """Yield the span of each identifier or option that contains a keyword."""
    end = 0
    for index in sorted(find_substrings(to_ascii_lowercase(text), KEYWORDS)):
        if index >= end:
            start = index - _measure_name(text[max(0, index - _MAX_NAME_PREFIX) : index][::-1], 0)
            end = index + _measure_name(text, index)
            yield start, end


def _measure_name(text: str, start: int) -> int:
    name = _NAME_CHARACTERS.match(text, start)
    return name.end() - start if name else 0


def _is_statement(line_prefix: str, syntax: re.Match[str]) -> bool:
    """Whether this is an assignment statement, whose value can be a tuple, and not an indented keyword argument."""
    operator = syntax[0].rstrip()
    is_assignment = operator.endswith(" =") or (operator.endswith("=") and not line_prefix[:1].isspace())
    return is_assignment and bool(_TARGET_LIST.fullmatch(line_prefix))


def _find_in_string(text: str, string: StringLiteral, sensitivity: Sensitivity) -> Iterator[SecretSpan]:
    start, end = string.start, string.end
    if scheme := _AUTHORIZATION_SCHEME.match(text, start, end):
        start = scheme.end() if scheme[0].endswith(" ") else start
    value = text[start:end]
    is_password = sensitivity is Sensitivity.PASSWORD
    literal_text = _TEMPLATE_FIELD.sub("", value) if string.is_template else value
    line_prefix = get_line_prefix(text, start)
    if is_shell_command(line_prefix) and is_placeholder(value, line_prefix):
        return
    if _SPECIAL_TOKEN.fullmatch(value) and not is_password:
        return
    if len(literal_text.strip()) < 3 and not any(map(str.isalnum, literal_text)):
        return  # empty, or a separator
    is_computed = literal_text != value and sensitivity is Sensitivity.KEYWORD  # f"{prefix}.weight"
    if (is_computed or sensitivity is Sensitivity.ORDINARY) and not has_random_run(literal_text):
        return
    for line in _LINE_CONTENT.finditer(text, start, end):
        yield SecretSpan(*line.span(), is_password and literal_text == value)
