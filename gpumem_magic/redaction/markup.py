"""The parts of a text that the rules must not see: colour codes, HTML tags, scripts and encoded data."""

import html
import re

_ENCODED_DATA = re.compile(r';base64,\s*(?:[A-Za-z\d+/]{60,}\r?\n)*[A-Za-z\d+/=]*|data-gpumem(?:-recording)?="[^"]*"')
_SCRIPT_OR_STYLE = r"<script\b.*?(?:</script|\Z)|<style\b.*?(?:</style|\Z)"
_SCRIPTS_AND_STYLES = re.compile(_SCRIPT_OR_STYLE, re.DOTALL | re.IGNORECASE)
_MARKUP = re.compile(rf"{_SCRIPT_OR_STYLE}|<(?!/?span\b)/?[a-z][^<>]*>|&#?\w{{1,8}};", re.DOTALL | re.IGNORECASE)

TEXT_ATTRIBUTE = re.compile(r"""\b(?:title|alt|value|aria-label)=(?:"[^"<>]*"|'[^'<>]*')""")
# These two can occur inside a word. The group makes `split` keep them.
COLOUR_CODE = re.compile(r"(\x1b\[[\d;?]*[A-Za-z])")
SPAN_TAG = re.compile(r"(</?span\b[^<>]*>)")


def strip_colours(text: str) -> str:
    return COLOUR_CODE.sub("", text)


def blank_encoded_data(text: str) -> str:
    """Replace each character of encoded data with NUL, which keeps all indices."""
    return _blank_matches(_ENCODED_DATA, text) if ";base64," in text or "data-gpumem" in text else text


def blank_markup(page: str) -> str:
    """As `blank_encoded_data`, and also for scripts, entities and every tag but `span`."""
    return _blank_matches(_MARKUP, blank_encoded_data(page))


def unescape_markup(page: str) -> str:
    """Return `page` without scripts and `span` tags, and with its entities decoded."""
    return html.unescape(SPAN_TAG.sub("", _SCRIPTS_AND_STYLES.sub("\n", page)))


def _blank_matches(pattern: re.Pattern[str], text: str) -> str:
    return pattern.sub(lambda match: "\0" * len(match[0]), text)
