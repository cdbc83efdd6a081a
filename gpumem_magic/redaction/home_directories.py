"""Finds home directories in paths of any machine: Linux, macOS, Windows, WSL and network mounts."""

import re
from collections.abc import Iterator
from typing import NamedTuple

from gpumem_magic.redaction.identities import is_generic_name
from gpumem_magic.redaction.patterns import MASK, get_line_prefix

_SLASH = r"(?:[\\/]{1,8}|(?:%(?:25)?(?:2[Ff]|5[Cc])){1,2})"
_WORD = r"\w(?:[\w~-]|[.@']\w|%[89A-F][\dA-F]){0,63}"
_SPACE = "(?: |%20)"
# Large sites group homes by initial or by domain: /homes/j/jdoe, /afs/cern.ch/user/j/jdoe, /home/CORP/jdoe.
_DOMAIN = r"(?<=home/)(?:[A-Z]{2,15}|[\w-]{1,30}\.[\w-]{1,30}\.[a-z]{2,5})"
_GROUP = rf"(?:/(?:users?|[a-z]{{1,2}}(?=/\w{{3,32}}/)|[a-z](?=/\w{{3}})|{_DOMAIN})(?=/\w))?"
_HOME = re.compile(
    r"(?:(?P<home>(?:net|user|nfs|i)?[Hh]ome(?:s|dirs?)?\d{0,2}\$?)|(?P<users>Users|USERS)\$?"
    rf"|(?P<ambiguous>users?\d{{0,2}}\$?|people|staff|students|u)){_GROUP}{_SLASH}(?P<name>{_WORD})"
)
_HINTS = ("ome", "ser", "SER", "people", "staff", "students", "/u/")
_REST_OF_NAME = re.compile(rf"(?:{_SPACE}{_WORD}){{1,3}}(?={_SLASH}|>)|(?:{_SPACE}(?=[A-Z]){_WORD}){{1,3}}(?!:)")
_ROOT = re.compile(
    rf"(?:(?P<drive>(?:(?<![A-Za-z])[A-Za-z](?::|%3[Aa])|(?<!\w)(?:/mnt|/cygdrive)?/[a-zA-Z]){_SLASH})"
    rf"|(?P<nested>[\w.~*$-])?(?:\\?[\\/]|%(?:25)?2[Ff]))\Z"
)
_WEB_ADDRESS = re.compile(r"https?://(?!localhost|127\.)[^\s?#='\"<>]*\Z")
_FILE_OR_INITIAL = re.compile(r"[\w.-]{0,64}\.[a-z\d]{1,5}(?![\w.\\/-])|\w(?![\w.@'~%-])")
_NETWORK_MOUNT = re.compile(
    r"(?:/(?:afs|beegfs|ceph(?:fs)?|cluster|data|efs|eos|export|fsx?|global|gpfs|lustre|mnt|nas|net|nfs|panfs|scratch"
    r"|storage|vol|Volumes|work)\d{0,2}/|(?<![\w:\\])(?:\\\\|//)[\w.$-]+[\\/]|(?:smb|nfs|hdfs)://)(?:[\w.$\\/-]{0,80})\Z"
)


class HomeDirectory(NamedTuple):
    start: int
    end: int
    replacement: str
    user_name: str


def find_home_directories(text: str) -> Iterator[HomeDirectory]:
    if not any(hint in text for hint in _HINTS):
        return
    index = 0
    while match := _HOME.search(text, index):
        index = match.start("name")
        if not (root := _ROOT.search(text, max(0, match.start() - 24), match.start())):
            continue
        line_prefix = get_line_prefix(text, match.start())
        if _WEB_ADDRESS.search(line_prefix):
            continue
        is_windows_profile = root["drive"] and match[0].lower().startswith("users")
        end = match.end()
        if (is_windows_profile or "\\" in root[0]) and (rest := _REST_OF_NAME.match(text, end)):
            end = rest.end()
        user_name = text[index:end]
        if match["ambiguous"] and not (is_windows_profile or _NETWORK_MOUNT.search(line_prefix)):
            continue  # a web service's route
        if is_windows_profile or not (root["nested"] or root["drive"]):
            yield HomeDirectory(root.start(), end, "~", user_name)
        elif not (is_generic_name(user_name) or _FILE_OR_INITIAL.match(text, index)):  # such as /nfs/home/NAME
            yield HomeDirectory(index, end, MASK, user_name)
        index = end
