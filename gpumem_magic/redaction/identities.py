"""User and host names: this machine's, and those that any machine's output reveals."""

import getpass
import re
import socket
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from urllib.parse import unquote

# Masking these would hide nothing, and would garble ordinary code.
_GENERIC_NAME = re.compile(
    r"(?i)admin|administrator|app|azureuser|cloud|codespace|colab|conda|cuda|data|datasets?|debian|default|dev|docker"
    r"|(?:ec2|sagemaker|studio-lab)-user|git|gpu|guest|home|host|hostname|jovyan|jupyter|kaggle|lab|linux|linuxbrew"
    r"|local|localhost|main|master|me|models?|name|node|nobody|none|notebooks?|null|public|python|pytorch|ray|root"
    r"|runner|server|shared|staff|tensorflow|test|torch|train|ubuntu|unknown|users?|username|vscode|work|workspace|[\d.]+"
)
_NAME = r"(\w[\w.-]{0,63})"
_START = r"(?<![\w.-])"
_NAME_HINT = re.compile(
    r"@|linux |darwin |nccl|host|node|user|logname|uid=|logged in|\.\.\.|rw|r-"
    r"|token=|ssh-|tfevents|torchinductor|-of-|socket|m\)|:\d\d 20"
)
_NAME_PATTERNS = [
    re.compile(pattern)
    for pattern in (
        rf"{_START}{_NAME}@{_NAME}(?::\s?[~/]|:?[$#](?:\s|$)| \S{{1,80}}(?:\][$#]| [%$](?:\s|$))| MINGW)",  # prompts
        rf"\b(?:ssh|scp|rsync) [^@]{{0,80}}?{_START}(?!git@){_NAME}@{_NAME}",
        rf"\b(?:Linux|Darwin) {_NAME} \d+\.\d+\.\d",  # uname -a
        rf"\bsys(?:tem|name)='\w+', node(?:name)?='{_NAME}",  # Python's uname
        rf"{_START}{_NAME}:\d+:\d+ \[\d+\] (?:\S+ )?NCCL ",
        rf"^\s*host\s+: {_NAME}\s*$",  # torchrun's report of a failure
        rf"\bThe node '{_NAME}_\d+_\d+'",  # its rendezvous
        rf"\bsocket\b.{{0,80}}?\[{_NAME}\]:\d",
        rf"""\b(?:USER|LOGNAME|USERNAME|HOSTNAME|COMPUTERNAME|SLURM\w{{1,12}}(?:USER|NODENAME|HOST))"""
        rf"""(?:=|['"]: ['"]){_NAME}(?![\w.(\[-])""",
        rf"(?i)^\W{{0,9}}(?:host ?name|user ?name): {{1,20}}(?!str\b){_NAME}\s*$",
        rf'"username": ?"{_NAME}", ?"key"',  # kaggle.json
        rf"://{_NAME}:\d+/(?:lab|tree)?\?token=",  # Jupyter's own address
        rf"ssh-remote(?:\+|%2[Bb]){_NAME}",  # VS Code's links
        rf"\buid=\d+\({_NAME}",
        rf"\b[Ll]ogged in as:? {_NAME}",
        rf"^[-dl][-rwxsStT]{{9}}[.+@]? +\d+ {_NAME} ",  # ls -l
        rf"\btfevents\.\d+\.{_NAME}(?:\.\d+){{2}}",
        rf"/(?:torchinductor_|pytest-of-){_NAME}",
        # nvidia-smi cuts off the start of a program's path.
        rf" \.\.\.(?:(?:o?m)?e|s?e?r?s)?[\\/]{_NAME}[\\/]\.?(?:\w*conda|miniforge|venv|env|local|pyenv|AppData)",
        rf" \.\.\.(?:o?me|s?ers)[\\/]{_NAME}[\\/]",
        rf" \.\.\.{_NAME}[\\/](?:\w+conda\d|miniforge3|\.conda|\.local|AppData)",
        rf"^{_NAME} +\w{{3}} \w{{3}} +\d+ [\d:]{{8}} \d{{4}} +\d{{3}}\.\d",  # gpustat
        rf" {_NAME}(?::[\w/]{{1,40}})?\(\d+M\)",
    )
]
_NAME_QUERY = re.compile(r"whoami|!\s*hostname|\$USER|get(?:user|login|hostname|fqdn)\(\)|platform\.node\(\)")
_QUERY_RESULT = re.compile(rf"(?m)^'?{_NAME}'?\r?$")
_MAX_QUERY_RESULTS = 3  # more lines of one word are some other output
_MAX_CHUNK_LENGTH = 4_000  # characters; it bounds the cost of backtracking


def get_local_identity() -> tuple[list[str], list[str]]:
    """Return this machine's home directories, and its user and host names."""
    host_name = socket.gethostname()
    home_directories, names = [], [host_name, host_name.partition(".")[0]]
    with suppress(ImportError, KeyError, OSError, RuntimeError):  # a container's or a service's user may have neither
        home_directories.append(str(Path.home()))
        names.append(getpass.getuser())
    return home_directories, names


def is_generic_name(name: str) -> bool:
    return bool(_GENERIC_NAME.fullmatch(name))


def find_names(output: str) -> Iterator[str]:
    """Yield the user and host names in a program's output."""
    for line in dict.fromkeys(_split_into_chunks(output)):
        if _NAME_HINT.search(line.lower()):
            yield from (
                name for pattern in _NAME_PATTERNS for match in pattern.finditer(line) for name in match.groups()
            )


def find_queried_names(source: str, output: str) -> list[str]:
    """`!whoami` and the like print a name with no context."""
    results = _QUERY_RESULT.findall(output) if _NAME_QUERY.search(source) else []
    return results if len(results) <= _MAX_QUERY_RESULTS else []


def get_name_variants(name: str) -> set[str]:
    """A full name also appears as its parts, and a host name as its first label."""
    name = name.strip(". ")
    decoded = unquote(name)
    variants = {name, decoded, decoded.replace(" ", "%20"), *decoded.split(), re.split("[.@]", decoded)[0]}
    if is_generic_name(name):
        return set()
    return {variant for variant in variants if 1 < len(variant) < 100 and not is_generic_name(variant)}


def _split_into_chunks(text: str) -> Iterator[str]:
    """Yield each line, and a very long one in overlapping chunks."""
    for line in text.splitlines():
        for start in range(0, max(1, len(line) - _MAX_CHUNK_LENGTH // 4), _MAX_CHUNK_LENGTH * 3 // 4):
            yield line[start : start + _MAX_CHUNK_LENGTH]
