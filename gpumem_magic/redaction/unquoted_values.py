"""Finds an unquoted value after a sensitive name: in a shell line, a URL, a connection string, YAML or prose."""

import re
from collections.abc import Iterator

from gpumem_magic.redaction.patterns import get_line_prefix, get_open_delimiter, is_shell_command
from gpumem_magic.redaction.sensitive_names import Sensitivity, classify_name
from gpumem_magic.redaction.values import SecretSpan, has_random_run, is_made_of_words, is_placeholder

# The first 64 characters decide whether a value is a secret.
_VALUE = re.compile(
    r"(?P<separator>[ \t]{0,40}+(?:=(?!=)|:(?= ))[ \t]{0,40}+| is:? | {1,9}+(?!-))"
    r"""(?P<value>[^\s"'`\0]{1,64}+)"""
)
_VALUE_END = re.compile(r"\\[nr]|</")
_VALUE_REMAINDER = re.compile(r"""[^\s"'`\0\\<;&,)]*""")
_WORD = re.compile(r"\S+")
_YAML_BLOCK = re.compile(r": *[|>][-+]? *\r?\n([ \t]++)(?:[^\n]*+\n\1)*[^\n]*")
_CONNECTION_STRING_VALUE = re.compile(r"""\{[^{}\n]{1,200}\}(?=;)|[^;"'\n]{1,200}""")
_ENV_COMMAND = re.compile(r"""(?:%(?:set_)?env +|env', ['"]|ENV +|setx +|setenv +|(?:config|configure) set +)\Z""")
_LITERAL_OR_TYPE = re.compile(
    r"(?i:none|true|false|null|nil|yes|no|str|bytes|bool|int|float|dict|list|any|string|optional|required|secretstr)"
)
_NUMBER = re.compile(r"[-+]?[\d.,_]++(?:e[-+]?\d+)?[a-zA-Z%/]{0,3}")
_PATH = re.compile(r"(?:~|\.{0,2})/(?![A-Za-z\d+/]{30,}=*$)\S*|[A-Z]:[\\/]\S*|\S*\.(?:json|txt|ya?ml|pem)")
_CODE = re.compile(r"[-(\[{*]*(?:[A-Za-z_][\w.]*+[(\[].*|[a-zA-Z_]+\.[a-zA-Z_][\w.]*+[,)\]}:;]*)|[(\[{\\].*")
_VARIABLE = re.compile(r"([A-Za-z_]\w*+)([,)\]}:;].*)?")
_LONG_WORD = re.compile(r"[A-Za-z\d]{24}")
_LINE_END = re.compile(r"[ \t\r]*(?:#|\n|\Z)")


def find_unquoted_value(text: str, name_start: int, name_end: int, sensitivity: Sensitivity) -> Iterator[SecretSpan]:
    is_password = sensitivity is Sensitivity.PASSWORD
    if sensitivity >= Sensitivity.CREDENTIAL and (block := _YAML_BLOCK.match(text, name_end)):
        for word in _WORD.finditer(text, block.end(1), block.end()):
            yield SecretSpan(*word.span(), is_password)
        return
    if not (match := _VALUE.match(text, name_end)):
        return
    name, separator, line_prefix = text[name_start:name_end], match["separator"], get_line_prefix(text, name_start)
    start, value = match.start("value"), _VALUE_END.split(match["value"], maxsplit=1)[0]
    if len(value) <= 2 and text.startswith(("'", '"'), match.end()) and value.isalpha():
        return  # the prefix of a string literal
    if line_prefix.endswith(("?", "&", "&amp;")):
        value = value.partition("&")[0]
    elif is_password and separator == "=" and line_prefix.endswith(";") and get_open_delimiter(line_prefix):
        value = field[0] if (field := _CONNECTION_STRING_VALUE.match(text, start)) else value
        if value.startswith("{") and not value[1:-1].replace(".", "").isidentifier():
            start, value = start + 1, value[1:-1]  # ODBC's quoting
    elif not is_password or "=" in value:
        value = value.partition(";")[0].partition("&")[0]
    is_line_end = bool(_LINE_END.match(text, start + len(value)))
    trimmed = value.rstrip(",.;)]}\\")
    if len(trimmed) < 3 or _is_not_secret(value, trimmed, is_password=is_password):
        return
    if is_placeholder(value.rstrip(",.;)]\\"), line_prefix) or value.startswith("{"):
        return
    if _is_literal_context(name, separator, line_prefix):
        is_secret = sensitivity >= Sensitivity.CREDENTIAL or name.isupper() or not is_made_of_words(trimmed)
        is_secret = is_secret and not _is_quoted_code(value, line_prefix)
    else:
        is_secret = not _CODE.fullmatch(value) and _is_secret_by_form(value, separator, sensitivity, is_line_end)
    if is_secret:
        end = start + len(trimmed)
        remainder = _VALUE_REMAINDER.match(text, match.end()) if start + len(value) == match.end() else None
        yield SecretSpan(start, remainder.end() if remainder and remainder[0] else end, is_password)


def _is_not_secret(value: str, trimmed: str, *, is_password: bool) -> bool:
    if _NUMBER.fullmatch(trimmed):
        return not (trimmed.isdecimal() and len(trimmed) >= (4 if is_password else 16))
    is_reference = _PATH.fullmatch(trimmed) or _LITERAL_OR_TYPE.fullmatch(trimmed)
    return bool(is_reference or value.startswith("<"))


def _is_literal_context(name: str, separator: str, line_prefix: str) -> bool:
    """In Python, `token=abc` passes a variable. In a string, a comment, a URL or a shell line, `abc` is the value."""
    if separator.isspace():
        return name.startswith("--") or bool(_ENV_COMMAND.search(line_prefix[-20:]))
    if separator != "=":
        return False
    is_option_or_parameter = name.startswith("--") or line_prefix.endswith(("?", "&", ";"))
    is_environment_file = name.isupper() and not line_prefix
    return bool(
        is_option_or_parameter
        or is_environment_file
        or is_shell_command(line_prefix)
        or get_open_delimiter(line_prefix)
    )


def _is_quoted_code(value: str, line_prefix: str) -> bool:
    """Whether `value` is an argument of a call in a comment or a string, as in `# login(token=token)`."""
    if is_shell_command(line_prefix):
        return False
    delimiter = get_open_delimiter(line_prefix)
    if delimiter and delimiter != "#" and "(" not in line_prefix.rpartition(delimiter)[2]:
        return False
    variable = _VARIABLE.fullmatch(value)
    return bool(_CODE.fullmatch(value) or (variable and variable[2] and is_made_of_words(variable[1])))


def _is_secret_by_form(value: str, separator: str, sensitivity: Sensitivity, is_line_end: bool) -> bool:
    """Where `value` can also be a variable or a word of prose."""
    variable = _VARIABLE.fullmatch(value)
    is_prose = separator.isspace() or "is" in separator
    if variable and "_" in variable[1] and variable[1] in (variable[1].lower(), variable[1].upper()):
        return not is_made_of_words(variable[1]) and has_random_run(variable[1])
    if sensitivity is not Sensitivity.PASSWORD:
        min_length = 8 if sensitivity is Sensitivity.CREDENTIAL and not separator.isspace() else 16
        is_long_word = sensitivity is Sensitivity.CREDENTIAL and _LONG_WORD.search(value)
        return bool(is_long_word) or (len(value) >= min_length and has_random_run(value))
    if variable and variable[2] and not is_prose:
        return has_random_run(variable[1])  # an argument or a dict value
    word = value.rstrip(",.;:)]}!?")
    if re.search(r"\d", word) or has_random_run(word):
        return len(word) >= 6 or not separator.isspace()
    # `password: swordfish` and `password=swordfish`, but not `password = default` or `password=password`
    return is_line_end and not is_prose and separator != " = " and classify_name(word) is not Sensitivity.PASSWORD
