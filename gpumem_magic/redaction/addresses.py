"""Finds e-mail and IP addresses, and tells them from matrix products, slices and version numbers."""

import ipaddress
import re
from collections.abc import Iterator

from gpumem_magic.redaction.patterns import get_line_prefix, get_open_delimiter

_EMAIL_DOMAIN = re.compile(r"(?:@|%40)(?!self\.)(?:[^\W_][\w-]{0,62}+\.){1,8}(?P<top_level>[A-Za-z]{2,24}+)(?![\w(\[])")
_REVERSED_LOCAL_PART = re.compile(r"[\w.+-]{0,63}\w(?![\w])|[\w.+-]{64}")
_COMMON_TOP_LEVEL = re.compile(
    r"(?i)com|org|net|edu|gov|mil|info|io|ai|co|dev|me|eu|us|uk|de|fr|ch|nl|se|it|es|pl|ru|cn|jp|kr|in|ca|au|br"
)
_NOT_TOP_LEVEL = re.compile(r"mT|mH|weight|bias|data|grad|real|imag|values|png|jpe?g|svg|js|css|py|service")

# It starts at the first dot, because a pattern that starts with a literal is searched much faster.
_IPV4_TAIL = re.compile(r"\.(?<=\d\.)\d{1,3}\.\d{1,3}\.\d{1,3}(?![A-Za-z\d]|\.\d|\+)")
_FIRST_OCTET = re.compile(r"(?:(?<![A-Za-z\d.])|(?<=\\[nt])|(?<=\.\.))\d{1,3}\Z")
_EC2_HOST_NAME = re.compile(r"-(?:(?<=\bip-)|(?<=\bec2-))(\d{1,3}(?:-\d{1,3}){3})(?!\d)")
_IPV6_TAIL = re.compile(r"(?i):(?<=(?<![\w.])[23f][\da-f]{3}:)[\da-f]{0,4}(?::[\da-f]{0,4}){1,6}+(?![\w:])")
_NETWORK_PREFIX = re.compile(
    r"(?i)(?://|@|(?:(?<![a-z])(?:ips?|inet|at|ssh|ping)|host|addr|server|master|node|endpoint|proxy|connect)"
    r"\w{0,10}\W{1,6}(?:to )?)\Z"
)
_PORT_OR_PREFIX_LENGTH = re.compile(r""":\d|/\d\d?\b|['"], \d{2,5}\)""")
_VERSION_OPERATOR = re.compile(
    r"""(?i)(?:[=~!]=|[<>]=|(?<![- ])[<>]|[a-z\d]-|(?:version|release)\w*\W{1,6}|[a-z]/)\Z"""
)
_VERSION_CONTEXT = re.compile(
    r"(?i)(?:version|nvidia|cuda|cudnn|cublas|nccl\W*\Z|tensorrt|opencv|driver|linux|wsl|section|\bpip\b|site-packages"
    r"|dist-packages|install)[^#\"']*+\Z|^[a-z][\w.-]* {2,}\Z"
)
_MAX_MAJOR_VERSION = 40


def find_addresses(text: str, *, is_source: bool) -> Iterator[tuple[int, int]]:
    if "@" in text or "%40" in text:
        yield from _find_email_addresses(text, is_source=is_source)
    yield from _find_ipv4_addresses(text)
    yield from (match.span(1) for match in _EC2_HOST_NAME.finditer(text))
    for match in _IPV6_TAIL.finditer(text):
        start, end = match.start() - 4, match.end()
        end -= text.endswith(":", start, end) and not text.endswith("::", start, end)
        is_slice = re.fullmatch(r"\d+::\d*", text[start:end])
        if not is_slice and _is_identifying(text[start:end]):
            yield start, end


def _find_email_addresses(text: str, *, is_source: bool) -> Iterator[tuple[int, int]]:
    for domain in _EMAIL_DOMAIN.finditer(text):
        line_prefix = get_line_prefix(text, domain.start())
        if not (local_part := _REVERSED_LOCAL_PART.match(line_prefix[::-1])):
            continue
        before = line_prefix[: -local_part.end()]
        start = domain.start() - local_part.end()
        if before.endswith("\\") and text[start] in "nt":
            start += 1
        is_url_user_info = re.search(r"://[^\s/'\"]*\Z", before)
        if (
            is_url_user_info
            or text[start : domain.start()] in ("", "git")
            or _NOT_TOP_LEVEL.fullmatch(domain["top_level"])
        ):
            continue
        is_code = is_source and not get_open_delimiter(line_prefix) and not line_prefix.lstrip().startswith(("!", "%"))
        if not is_code or _COMMON_TOP_LEVEL.fullmatch(domain["top_level"]):
            yield start, domain.end()


def _find_ipv4_addresses(text: str) -> Iterator[tuple[int, int]]:
    for tail in _IPV4_TAIL.finditer(text):
        octet = _FIRST_OCTET.search(text, max(0, tail.start() - 3), tail.start())
        if octet and _is_identifying(octet[0] + tail[0]) and not _is_version(text, octet, tail.end()):
            yield octet.start(), tail.end()


def _is_version(text: str, first_octet: re.Match[str], end: int) -> bool:
    """CUDA's libraries have versions such as 12.1.3.1."""
    line_prefix = get_line_prefix(text, first_octet.start())
    if _NETWORK_PREFIX.search(line_prefix[-30:]) or _PORT_OR_PREFIX_LENGTH.match(text, end):
        return False
    if int(first_octet[0]) > _MAX_MAJOR_VERSION:
        return text.endswith(".0.0", 0, end) and line_prefix.endswith("/")  # Chrome/120.0.0.0
    return bool(_VERSION_OPERATOR.search(line_prefix[-30:]) or _VERSION_CONTEXT.search(line_prefix))


def _is_identifying(candidate: str) -> bool:
    """Whether `candidate` is a valid address other than a loopback address, a wildcard or a netmask."""
    try:
        address = ipaddress.ip_address(candidate)
    except ValueError:
        return False
    return not (address.is_loopback or candidate.startswith(("0.", "255.")))
