"""Classifies a variable, parameter, dict key or option by how likely it is to hold a secret."""

import re
from enum import IntEnum
from functools import lru_cache

# Every sensitive name contains one of these in lower case.
KEYWORDS = (
    "token",
    "secret",
    "key",
    "pass",
    "pw",
    "cred",
    "auth",
    "login",
    "log_in",
    "cookie",
    "webhook",
    "dsn",
    "conn",
)

_CAMEL_CASE_BOUNDARY = re.compile(r"(?<=[a-z\d])(?=[A-Z])|(?<=[A-Z])(?=[A-Z][a-z]{2})")
_KEYWORD = re.compile(r"token|secret|key|pass|pw|credential")
# Ordinary words that contain a keyword, and a tokenizer's special tokens.
_ORDINARY_WORD = re.compile(
    r"tokeni[sz]|key(?:word|board|point|frame|stroke|error)|(?:missing|unexpected)_keys|(?:mon|tur|hoc|don|hot)key|secretar|upward|stepwise|groupwise"
    r"|pass(?:age|enger|ive|thr)|(?:by|com|sur|low_?|high_?|band_?)pass"
    r"|(?<![a-z])(?:pad|[be]o[a-z]|unk|sep|cls|mask|special|start|end|stop|image|video|audio|prefix|suffix)_?tokens?"
)
_PASSWORD_NAME = re.compile(
    r"(?:pass_?(?:w(?:or)?d|phrase|code)|(?<![a-z])(?:db)?pass|pwd?|secret(?:_?(?:access_?)?key)?)s?[_\d]*$"
)
_CREDENTIAL_NAME = re.compile(
    r"(?:token|credentials?|(?<![a-z])(?:creds?|auth|authorization|cookies?|dsn)|webhook(?:_url)?"
    r"|conn(?:ection)?_?str(?:ing)?"
    r"|(?:api|access|account|app|auth|client|encryption|license|master|private|signing|subscription)_?key(?:_id)?s?)"
    r"[_\d]*$|pass_?w(?:or)?d|secret"
)


class Sensitivity(IntEnum):
    NONE = 0
    ORDINARY = 1  # tokenizer, pad_token: only a random value is masked
    KEYWORD = 2  # sort_key, tokens: every string is masked
    CREDENTIAL = 3  # api_key, hf_token: also strings inside calls
    PASSWORD = 4  # password, db_pw: also unquoted words and numbers


@lru_cache(maxsize=4096)
def classify_name(name: str) -> Sensitivity:
    lowercase = name.lower().replace("-", "_")
    if not _KEYWORD.search(_ORDINARY_WORD.sub("x", lowercase)) and _KEYWORD.search(lowercase):
        return Sensitivity.ORDINARY
    snake_case = _CAMEL_CASE_BOUNDARY.sub("_", name).lower().replace("-", "_")
    if _PASSWORD_NAME.search(snake_case):
        return Sensitivity.PASSWORD
    if _CREDENTIAL_NAME.search(snake_case) or name.endswith("_KEY"):
        return Sensitivity.CREDENTIAL
    return Sensitivity.KEYWORD if _KEYWORD.search(lowercase) else Sensitivity.NONE
