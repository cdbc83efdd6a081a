"""Classifies a candidate value: random, made of words, or a placeholder."""

import re
from typing import NamedTuple

from gpumem_magic.redaction.patterns import is_shell_command

_ALPHANUMERIC_RUN = re.compile(r"[A-Za-z\d]{8,}")
_WORD = re.compile(r"[A-Z][a-z]{2,}+|[a-z]{4,}+")
_PRONOUNCEABLE = re.compile(r"(?i)[^aeiouy]{0,3}+(?:[aeiouy]{1,3}+[^aeiouy]{0,5}+)++")
_DIGITS = re.compile(r"\d+")
_SEGMENT = re.compile(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])|\d+")
_WORD_OR_NUMBER = re.compile(r"(?:[A-Z]?[a-z]{1,15}+|[A-Z]{1,15}+)\d{0,2}|\d{1,17}[a-z]{0,2}|(?:[A-Z][a-z]{2,15}+)+")
_PLACEHOLDER = re.compile(r"\$?\{+[A-Za-z_ ][^{}]*\}+|\{\}|\$[A-Z_]+|\$\(.*|%(?:\(\w+\))?s|<[A-Za-z][A-Za-z _-]*>")
_SHELL_EXPANSION = re.compile(r"\$\w+|\$?\{.*")


class SecretSpan(NamedTuple):
    start: int
    end: int
    is_confirmed: bool = False  # by its format or by a name such as `password`, so it is a secret elsewhere too


def is_random(value: str) -> bool:
    """Identifiers such as GPT2ForSequenceClassification consist of words; keys mix digits and cases throughout."""
    word_fraction = sum(map(len, filter(_PRONOUNCEABLE.fullmatch, _WORD.findall(value)))) / len(value)
    if (number_count := len(_DIGITS.findall(value))) >= 3:
        return word_fraction < 0.15 * (number_count + 1)
    return word_fraction < 0.5 and len(_SEGMENT.findall(value)) * 4 >= len(value)


def has_random_run(value: str) -> bool:
    return any(map(is_random, _ALPHANUMERIC_RUN.findall(value)))


def is_made_of_words(value: str) -> bool:
    return all(map(_WORD_OR_NUMBER.fullmatch, re.findall(r"[^\W_]+", value)))


def is_placeholder(value: str, line_prefix: str) -> bool:
    """Whether `value` only refers to a secret. Outside a shell command, `$ecret` is a password."""
    if _PLACEHOLDER.fullmatch(value):
        return True
    return bool(_SHELL_EXPANSION.fullmatch(value)) and is_shell_command(line_prefix)
