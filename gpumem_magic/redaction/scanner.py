"""The first pass: collects the secrets and names that any text of a document reveals."""

import re
from collections.abc import Iterator
from enum import Enum, auto
from typing import NamedTuple

from gpumem_magic.redaction.home_directories import find_home_directories
from gpumem_magic.redaction.identities import find_names, get_local_identity
from gpumem_magic.redaction.markup import blank_encoded_data, strip_colours, unescape_markup
from gpumem_magic.redaction.named_secrets import NamedSecretFinder
from gpumem_magic.redaction.patterns import MASK, get_line_prefix
from gpumem_magic.redaction.secret_formats import KEY_PREFIX, find_formatted_secrets, find_random_strings
from gpumem_magic.redaction.values import SecretSpan, has_random_run

_COMMON_WORD = re.compile(r"[A-Za-z_ -]{1,10}|\d{1,8}|.{1,5}")
_MAX_SECRET_LENGTH = 500  # of a longer secret, only this much is searched for in other texts
_OPENING_QUOTE = re.compile(r"""\s+[rbf]?["']""")


class TextKind(Enum):
    SOURCE = auto()  # the user's code; a user name can also be a variable there
    PROSE = auto()  # other user input: notes, Markdown, labels, file names
    OUTPUT = auto()  # what a program printed
    SCRIPT = auto()  # generated code, such as JavaScript and HTML tags
    MARKUP = auto()  # OUTPUT between the tags, and SCRIPT inside them


class KnownSecret(NamedTuple):
    """A `value` that can also be an ordinary word is a secret only in an output, after its `prefix`."""

    value: str
    prefix: str = ""


class SensitiveDataScanner:
    def __init__(self) -> None:
        self.home_directories, names = get_local_identity()
        self.names = set(names)
        self.secrets: set[KnownSecret] = set()
        self._span_cache: dict[str, list[SecretSpan]] = {}

    def scan(self, text: str, kind: TextKind) -> str:
        """Return `text` unchanged, so that one traversal of a document serves both passes."""
        plain = strip_colours(blank_encoded_data(text))
        if kind is TextKind.MARKUP:
            plain = unescape_markup(plain)
        self.names.update(home.user_name for home in find_home_directories(plain))
        self.secrets.update(_select_known_secrets(plain, self.find_secrets(plain, kind)))
        if kind not in (TextKind.SOURCE, TextKind.SCRIPT):
            self.names.update(find_names(plain))
        return text

    def find_secrets(self, text: str, kind: TextKind) -> list[SecretSpan]:
        if text not in self._span_cache:
            self._span_cache[text] = [*NamedSecretFinder(text).find_secrets(), *find_formatted_secrets(text)]
        spans = self._span_cache[text]
        if kind in (TextKind.SCRIPT, TextKind.MARKUP):  # a mask in `event.key === "Enter"` would break the script
            spans = [span for span in spans if span.is_confirmed or has_random_run(text[span.start : span.end])]
        else:
            spans = [*spans, *find_random_strings(text, is_user_input=kind is not TextKind.OUTPUT)]
        trimmed = (_skip_key_prefix(text, span) for span in spans)
        return [span for span in trimmed if text[span.start : span.end] not in ("", MASK)]


def _skip_key_prefix(text: str, span: SecretSpan) -> SecretSpan:
    prefix = KEY_PREFIX.match(text, span.start, span.end)
    return span._replace(start=prefix.end()) if prefix else span


def _select_known_secrets(text: str, spans: list[SecretSpan]) -> Iterator[KnownSecret]:
    """Yield the values to mask in other texts too. `key="input_ids"` must not mask every `input_ids`."""
    for span in spans:
        value = text[span.start : min(span.end, span.start + _MAX_SECRET_LENGTH)]
        if MASK in value:
            continue
        if has_random_run(value) or (span.is_confirmed and not _COMMON_WORD.fullmatch(value)):
            yield KnownSecret(value)
        elif _OPENING_QUOTE.fullmatch(line_prefix := get_line_prefix(text, span.start)):
            yield KnownSecret(value, line_prefix)  # a traceback can quote this line without the name above it
