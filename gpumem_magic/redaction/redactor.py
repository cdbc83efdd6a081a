"""The second pass: masks what the rules and the scanner found, also across colour codes and markup."""

import html
import re
from bisect import bisect_right
from collections.abc import Callable, Iterator
from functools import lru_cache
from itertools import accumulate, chain
from typing import NamedTuple
from urllib.parse import quote

from gpumem_magic.redaction.addresses import find_addresses
from gpumem_magic.redaction.home_directories import find_home_directories
from gpumem_magic.redaction.identities import get_name_variants
from gpumem_magic.redaction.markup import COLOUR_CODE, SPAN_TAG, TEXT_ATTRIBUTE, blank_encoded_data, blank_markup
from gpumem_magic.redaction.patterns import MASK, STRING_LITERAL, build_alternation, compile_word_pattern
from gpumem_magic.redaction.scanner import SensitiveDataScanner, TextKind

_HOMES = "Home directories replaced"
_NAMES = "User and host names masked"
_SECRETS = "Tokens, keys and passwords masked"
_ADDRESSES = "E-mail and IP addresses masked"

_MIN_NAME_LENGTH = 3  # a shorter name is part of ordinary text, and is masked only in paths
_PATH = re.compile(
    r"""(?<![\w)\]<])[\\/]{1,4}[\w.~*][^\s"'<>()`]*|(?<=["'`(])[\w.-]+[\\/][^\s"'<>()`]*|(?<![\w.-])[\w.-]+@[\w.-]+"""
    r"""|(?<=[~}])[\w\\/][^\s"'<>()`]*|(?<![\w./-])[\w.-]+/[\w.-]+/[\w./-]*"""
)
_TEXT_IN_SOURCE = re.compile(rf"{STRING_LITERAL}|#.*|^[ \t]*!.*", re.MULTILINE)


class _Edit(NamedTuple):
    start: int
    end: int
    replacement: str
    description: str


class _IdentityPatterns(NamedTuple):
    any_name: re.Pattern[str]
    long_name: re.Pattern[str]
    local_home: re.Pattern[str]


class Redactor:
    def __init__(self, scanner: SensitiveDataScanner, on_change: Callable[[str], None] | None = None) -> None:
        """`on_change` receives a description of each edit, which never contains the masked text."""
        self._scanner, self._on_change = scanner, on_change
        self._identity = _compile_identity_patterns(frozenset(scanner.names), tuple(scanner.home_directories))
        self._prefix_lengths = {
            encode(prefix + value): len(encode(prefix))
            for value, prefix in scanner.secrets
            for encode in (str, html.escape, lambda text: quote(text, safe="", errors="replace"))
        }
        self._known_secret = re.compile(build_alternation(self._prefix_lengths)) if scanner.secrets else None

    def redact(self, text: str, kind: TextKind) -> str:
        """The result has as many lines as `text`."""
        if kind is not TextKind.MARKUP:
            return self._apply_edits(text, blank_encoded_data(text), COLOUR_CODE, kind)
        text = self._apply_edits(text, blank_markup(text), SPAN_TAG, TextKind.OUTPUT)
        text = TEXT_ATTRIBUTE.sub(lambda attribute: self.redact(attribute[0], TextKind.OUTPUT), text)
        return self.redact(text, TextKind.SCRIPT)

    def contains_name(self, text: str) -> bool:
        return bool(self._identity.long_name.search(blank_encoded_data(text)))

    def _apply_edits(self, text: str, blanked: str, formatting: re.Pattern[str], kind: TextKind) -> str:
        """`blanked` has the length of `text`. Matches of `formatting` are skipped, and kept inside a masked span."""
        parts = formatting.split(blanked)
        edits = sorted(self._find_edits("".join(parts[::2]), kind), key=lambda edit: (edit.start, -edit.end))
        if not edits:
            return text
        formatting_indices = list(accumulate(map(len, parts[::2])))
        offsets = [0, *accumulate(map(len, parts[1::2]))]
        output, copied_end = [], 0
        for edit in edits:
            first, last = (bisect_right(formatting_indices, index) for index in (edit.start, edit.end - 1))
            start, end = edit.start + offsets[first], edit.end + offsets[last]
            if start >= copied_end:
                output += [text[copied_end:start], edit.replacement]
                if self._on_change:
                    self._on_change(edit.description)
            if end > copied_end:
                output += formatting.findall(text, max(start, copied_end), end)
                copied_end = end
        return "".join([*output, text[copied_end:]])

    def _find_edits(self, text: str, kind: TextKind) -> Iterator[_Edit]:
        yield from (_Edit(span.start, span.end, MASK, _SECRETS) for span in self._scanner.find_secrets(text, kind))
        for match in self._known_secret.finditer(text) if self._known_secret else ():
            prefix_length = self._prefix_lengths[match[0]]
            if not prefix_length or kind is TextKind.OUTPUT:
                yield _Edit(match.start() + prefix_length, match.end(), MASK, _SECRETS)
        yield from (_Edit(home.start, home.end, home.replacement, _HOMES) for home in find_home_directories(text))
        if any(home in text for home in self._scanner.home_directories):
            yield from (_Edit(*match.span(), "~", _HOMES) for match in self._identity.local_home.finditer(text))
        if kind is not TextKind.SCRIPT:
            addresses = find_addresses(text, is_source=kind is TextKind.SOURCE)
            yield from (_Edit(*span, MASK, _ADDRESSES) for span in addresses)
        yield from (_Edit(*match.span(), MASK, _NAMES) for match in self._find_names(text, kind))

    def _find_names(self, text: str, kind: TextKind) -> Iterator[re.Match[str]]:
        identity = self._identity
        if not identity.any_name.search(text):
            return
        if kind is TextKind.SOURCE:
            spans = (part.span() for part in _TEXT_IN_SOURCE.finditer(text))
            yield from chain.from_iterable(identity.long_name.finditer(text, *span) for span in spans)
        elif kind is not TextKind.SCRIPT:
            yield from identity.long_name.finditer(text)
        for path in _PATH.finditer(text):
            yield from identity.any_name.finditer(text, *path.span())


@lru_cache(maxsize=8)
def _compile_identity_patterns(names: frozenset[str], home_directories: tuple[str, ...]) -> _IdentityPatterns:
    variants = {variant for name in names for variant in get_name_variants(name)}
    homes = build_alternation(home for home in home_directories if len(home) >= _MIN_NAME_LENGTH)
    return _IdentityPatterns(
        compile_word_pattern(variants),
        compile_word_pattern(variant for variant in variants if len(variant) >= _MIN_NAME_LENGTH),
        re.compile(rf"(?<![\w.~/-]){homes}(?![\w.-])"),
    )
