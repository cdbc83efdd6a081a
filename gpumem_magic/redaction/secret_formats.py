"""Finds secrets by their own format: API keys, JWTs, PEM blocks, URLs with credentials and random strings."""

import re
from collections.abc import Iterator

from gpumem_magic.redaction.patterns import get_line_prefix
from gpumem_magic.redaction.values import SecretSpan, has_random_run, is_made_of_words, is_placeholder, is_random

# The prefix stays, so that a reader can tell which kind of key was masked.
KEY_PREFIX = re.compile(
    r"hf_|api_org_|gh[pousr]_|github_pat_|gl(?:pat|dt|ft|soat|rt|cbt|imt|ptt|agent|oas)-|GR1348941|[sr]k_(?:live|test)_"
    r"|sk-|xox[a-z]-|xapp-|AKIA|ASIA|ABIA|ACCA|AIza|GOCSPX-|KGAT_|wandb_v1_|gsk_|r8_|nvapi-|xai-|pplx-|tvly-|lsv2_"
    r"|pcsk_|pypi-|npm_|sq0(?:csp|atp)-|dckr_pat_|dop_v1_|shpat_|whsec_|rpa_"
)
_LONG_WORD = re.compile(r"(?<![\w+/.:-])[\w+/.:-]{19,}+=*", re.ASCII)
_WORD_START = r"(?:(?<![A-Za-z\d])|(?<=\\[nt])|(?<=/bot))"
_KEY_FORMAT = re.compile(
    rf"{_WORD_START}(?:(?:{KEY_PREFIX.pattern})(?P<key_body>[\w-]{{16,}}+)"
    r"|(?:SG|ya29)\.(?P<dotted_body>[\w-]{20,}+(?:\.[\w-]{20,}+)?)"  # SendGrid, Google OAuth
    r"|eyJ[\w-]{8,}+(?:={0,2}\.[\w-]{2,}+|\.(?=\.)){0,4}+"  # JWT
    r"|\d{8,10}:[\w-]{35}(?![\w-])"  # Telegram
    r"|[MNO][\w-]{23,25}\.[\w-]{6}\.[\w-]{27,}+"  # Discord
    r"|[\da-z]{32}-us\d\d?\b"  # Mailchimp
    r"|(?:AC|SK|dapi)[\da-f]{32}\b)",  # Twilio, Databricks
    re.ASCII,
)
_KEY_BODY_HINT = re.compile(r"[A-Za-z\d]{20}|[a-z\d][A-Z][\w-]{0,20}?[a-z\d][A-Z]|[A-Z\d]{16}")
_BASE64_WORD = re.compile(r"[\w+/-]{32,}+=*", re.ASCII)
_ALPHANUMERIC_WORD = re.compile(r"[\da-f]{8}(?:-[\da-f]{4}){3}-[\da-f]{12}|[A-Za-z\d+]{20,}+=*")
_HEXADECIMAL = re.compile(r"[\da-f-]+")
_DIGEST_LABEL = re.compile(
    r"(?i)(?:sha\d*|md5|hash|digest|checksum|commit|revision|blob|tree|resolve|snapshots|\.git@)"
)
_MAX_OUTPUT_KEY_LENGTH = 200  # a longer random word in an output is encoded data

_PEM_BLOCK = re.compile(r"-----BEGIN [A-Z\d ]{1,40}-----(?P<body>(?:[^-]|-(?!----)){0,20000}+)(?P<footer>-----END)?")
_PEM_LINE = re.compile(r"(?:(?<=\\[nr])|(?<![\\A-Za-z\d+/]))([A-Za-z\d+/]++=*)")

_URL = re.compile(r"""://(?P<rest>(?:[^\s"'`\0\\:]++|:(?!//)|\\(?![nr]))++)""")
_MAX_USER_INFO_LENGTH = 2_000
_URL_USER_INFO = re.compile(r"(?P<user>[^:/]*+):(?!\d{1,5}[/?])(?P<password>[^/]+|[^@]+)@|(?P<token>[^:/@]++)@")
_DATABASE_SCHEME = re.compile(
    r"(?i)(?:postgres(?:ql)?|mysql|mariadb|mongodb|rediss?|amqps?|mssql|sqlserver|oracle|snowflake|clickhouse|neo4j)"
    r"(?:\+\w+)?\Z"
)
_WEBHOOK = re.compile(
    r"(?:hooks\.[\w.]+/(?:services/)?|[\w.-]{0,80}webhook[\w.-]{0,80}/|(?:hc-ping\.com|ntfy\.sh|maker\.ifttt\.com)/"
    r"|(?P<generic>[^?]{0,200}?/(?:web)?hooks?/))(?P<path>[^<>)\]]+)"
)
_MARKED_VALUES = [  # a substring of every match, and a pattern whose first group is the secret
    (substring, re.compile(pattern))
    for substring, pattern in (
        ("earer ", r"[Bb]earer ((?=[\w.~+/-]{0,40}[\d=A-Z])[\w.~+/=-]{8,}+)"),
        ("Basic ", r"Basic ((?=[\w+/]{1,40}[\d=A-Z])[A-Za-z\d+/]{8,}+=*)(?![ \w-]{2})"),
        ("curl", r"""curl\b[^\n]{0,200}? (?:-u|--user) ?["']?[^\s:"']{0,80}:([^\s"']++)"""),
        ("mysql", r"""mysql[^\n]{0,200}? -p["']?([^\s"']++)"""),
        (" -p", r"""(?:sshpass|login)\b[^\n]{0,200}? -p ?["']?([^\s"']++)"""),
        ("redis-cli", r"""redis-cli\b[^\n]{0,200}? -a ["']?([^\s"']++)"""),
        ("login ", r"""login (?:--[\w-]{1,20} ){0,3}["']?((?=[\w-]{0,40}\d)[\w-]{20,}+)"""),
        ("ig", r"[?&;](?:sig|(?:X-Amz-|X-Goog-)?[Ss]ignature)=([\w%+/=-]{16,}+)"),
        ("@tcp(", r""":([^\s:"']{1,200})@tcp\("""),  # Go's MySQL DSN
        ("-stdin", r"""echo ["']?([^\s"'|]{1,200}+)["']? ?\|[^\n]{0,200}?--password-stdin"""),
        ("jdbc:oracle:", r"""jdbc:oracle:\w{1,9}:([^\s"']++)"""),
    )
]


def find_formatted_secrets(text: str) -> Iterator[SecretSpan]:
    for word in _LONG_WORD.finditer(text):
        yield from _find_keys(text, *word.span())
    yield from _find_pem_lines(text)
    yield from _find_url_secrets(text)
    for substring, pattern in _MARKED_VALUES:
        for match in pattern.finditer(text) if substring in text else ():
            if not is_placeholder(match[1], get_line_prefix(text, match.start(1))):
                yield SecretSpan(*match.span(1), is_confirmed=True)


def _find_keys(text: str, start: int, end: int) -> Iterator[SecretSpan]:
    for key in _KEY_FORMAT.finditer(text, start, end):
        body = key["key_body"]
        is_identifier = body and not _KEY_BODY_HINT.search(body) and not has_random_run(body)  # hf_hub_download_url
        if not is_identifier:
            yield SecretSpan(*key.span(key.lastgroup or 0), is_confirmed=True)


def find_random_strings(text: str, *, is_user_input: bool) -> Iterator[SecretSpan]:
    """Outputs are full of hashes and IDs, so an unlabelled hexadecimal string is a secret only in user input."""
    for word in _LONG_WORD.finditer(text):
        if word[0].startswith("_Z") or (len(word[0]) > _MAX_OUTPUT_KEY_LENGTH and not is_user_input):
            continue  # a C++ symbol, or data
        for match in _BASE64_WORD.finditer(text, *word.span()):
            if _is_mixed_case(match[0]) and is_random(match[0]) and _has_few_separators(match[0]):
                yield SecretSpan(*match.span())
        for match in _ALPHANUMERIC_WORD.finditer(text, *word.span()):
            if _HEXADECIMAL.fullmatch(match[0]):
                is_digest = _DIGEST_LABEL.search(get_line_prefix(text, match.start())[-30:])
                is_secret = is_user_input and not is_digest and not match[0].rstrip("e").isdecimal()
            else:
                is_secret = (is_user_input or _is_mixed_case(match[0])) and is_random(match[0])
            if is_secret:
                yield SecretSpan(*match.span())


def _is_mixed_case(word: str) -> bool:
    return min(sum(map(str.isupper, word)), sum(map(str.islower, word))) * 6 >= len(word)


def _has_few_separators(word: str) -> bool:
    """Paths and model names such as Qwen/Qwen2-VL-7B-Instruct-GPTQ-Int4 have more separators than base64."""
    parts = re.split("[-_/]", word)
    return len(parts) * 8 <= len(word) and not any(len(part) >= 4 and is_made_of_words(part) for part in parts)


def _find_pem_lines(text: str) -> Iterator[SecretSpan]:
    """The lines can be separate string literals with code between them. A block without a footer was truncated."""
    for block in _PEM_BLOCK.finditer(text):
        words = list(_PEM_LINE.finditer(text, *block.span("body")))
        for word in words:
            is_last_line = block["footer"] and word is words[-1] and len(word[1]) % 4 == 0
            is_full_line = len(word[1]) >= 16 and (block["footer"] or is_random(word[1]))
            if is_last_line or is_full_line or (word[1].endswith("=") and len(word[1]) % 4 == 0 and block["footer"]):
                yield SecretSpan(*word.span(1), is_confirmed=len(word[1]) >= 16)


def _find_url_secrets(text: str) -> Iterator[SecretSpan]:
    for url in _URL.finditer(text):
        start, end = url.span("rest")
        if user_info := _URL_USER_INFO.match(text, start, min(end, start + _MAX_USER_INFO_LENGTH)):
            group = "password" if user_info["password"] else "token"
            is_user_name = group == "token" and is_made_of_words(user_info[group])
            if not is_user_name and not is_placeholder(user_info[group], get_line_prefix(text, start)):
                yield SecretSpan(*user_info.span(group), is_confirmed=True)
        if _DATABASE_SCHEME.search(text, max(0, url.start() - 30), url.start()) and "{" not in url["rest"]:
            yield SecretSpan(start, start + len(url["rest"].partition("<")[0].rstrip(",.;)]\\")))
        webhook = _WEBHOOK.match(text, start, end)
        is_documentation = webhook and webhook["generic"] and is_made_of_words(webhook["path"])
        if webhook and not is_documentation and not is_placeholder(webhook["path"], get_line_prefix(text, start)):
            yield SecretSpan(*webhook.span("path"))
