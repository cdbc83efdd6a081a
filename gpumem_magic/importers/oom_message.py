"""Parses an out-of-memory message in pasted text or a complete log, in linear time.

Lines can be wrapped at any position, so the text is matched in lower case with all whitespace removed.
"""

import math
import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from enum import IntEnum, auto
from itertools import pairwise
from typing import Any, NamedTuple

from gpumem_magic.errors import SizeError
from gpumem_magic.sizes import parse_size
from gpumem_magic.trace.oom_message import MessageKind, OomMessage

_MAX_MESSAGE_LENGTH = 6_000  # it lists every process on the GPU
_LOOKBEHIND_LENGTH = 400
_MAX_REPEAT_COUNT = 64  # a log often repeats an abbreviated message, once for each rank
_OVERFLOW_BYTES = 1 << 60
_LARGEST_BIN = "268435456"

_ESCAPED_BREAK = re.compile(r'\\\\?(?:r\\\\?)?n(?:",(?=\n))?|<br ?/?>')  # also JSON in JSON, and a notebook's file
_MARKUP = re.compile(
    r"""(?x)
        (?:\x1b | \\{1,2}(?:x1b|u001b|033) | \^\[ | \ufffd | ␛ | ) \[[\d;]{1,20}m   # a colour, however it was escaped
      | \x1b\[[\d;]{0,20}[A-Za-z]
      | \\(?:t|u[\da-f]{4}|xa0) | &\#?\w{2,6};   # no escaped character is part of a size
    """
)
_RANK = re.compile(r"(?m)^(\[(?:rank|default)\d{1,5}\]|\[\d{1,5},\d{1,5}\](?=<)|\([^()\n]{0,60}pid=\d{1,9})")
_PREFIX = re.compile(
    r"""(?mx)^(?:
        [^\S\n]+ | [>|\#*│┃+!"]+ | // | -(?=\s)                                       # indents, quotes and boxes
      | \[[^\]\n]{0,80}\](?:<\w{1,9}>)?: | \[(?![\d, ]+\])[^\[\]\n]{1,80}\]           # tags, but not shapes
      | \([^()\n]{0,60}pid=[^()\n]{0,60}\)                                            # Ray and vLLM
      | [EWIF]\d{3,4}\ [\d:.]{8,30}\ {1,9}\d{1,20}\                                   # glog, with its thread
      | [A-Z][a-z]{2}\ [\ \d]\d\ [\d:]{8}\ \S{1,60}\ \S{1,60}:                        # syslog
      | \d{1,9}\.\ds\s\d{1,9}(?=\s)                                                   # Kaggle
      | (?:\d{2,4}[-/]){1,2}\d\d[ T]? (?=\s?\d\d?:)                                   # a date
      | \d\d?:\d\d:\d\d(?:[.,]\d{1,9})?Z?(?:\+\d\d:\d\d)?:?                           # a time
      | (?:ERROR|WARNING|INFO|DEBUG|CRITICAL|wandb|std(?:err|out)(?:\ F)?)\b:? | [EWI](?:\d{4})?(?=\s)
      | (?=[^|\n]{1,80}\|)[\w.-]{1,60}\ {1,20}\|(?![^\S\n]*$)                         # a service, not a box's edge
      | (?=[A-Za-z_.-]{0,40}\d)[\w.-]{1,60}(?:\[\d{1,9}\])?:(?=\s)                    # a numbered host or task
    ){1,24}"""
)
_IGNORED_BYTES = bytes([*range(33), 127, *b"`*|\\'\""])

_SIZE = r"\d{1,20}(?:\.\d{1,9})?(?:[kmgt]i?b|bytes|b|[kmgt](?=\())"
_CACHING_STARTS = re.compile(r"outofmemory\.triedtoalloc|mpsbackendoutofmemory|ondevice\d{1,3}wouldexceedallowed")
_CACHING_PARTS = re.compile(
    rf"triedtoallocate(?<!youtriedtoallocate)[\d.]{{1,20}}[kmg]ib|btotalcapacity;|totalcapaci?tyof{_SIZE}ofwhich"
    rf"|isallocatedbypytorch|currentlyallocated:{_SIZE}requested"
)
# Each pattern has enough context not to match the lines after a truncated message.
_CACHING_FIELDS = {
    "requested": r"(?:triedtoallocate|requested:)(SIZE)",
    "total": r"(?:totalcapaci?tyof|devicelimit:)(SIZE)|(SIZE)totalcapacity",
    "allocated": r"(SIZE)(?:alreadyallocated|isallocatedby)|(?:currently|mps)allocated:(SIZE)",
    "free": r"(SIZE)isfree|allocated;(SIZE)free|accordingtocuda\):(SIZE)",
    "reserved": r"(SIZE)reservedintotal",
    "cached": r"free;(SIZE)cached",
    "reserved_unallocated": r"(SIZE)isreservedby",
    "allowed": r"(SIZE)allowed;|(?:maxallowed|memoryfraction\)):(SIZE)",
    "this_process": r"thisprocesshas(SIZE)",
    "private_pools": r"(SIZE)allocatedinprivatepools",
    "other_allocations": r"otherallocations:(SIZE)",
    "segment_reserve": r"expandable-segmentreserveof(SIZE)",
}
_POOL_REQUEST = re.compile(
    r"(?:(?:\((?P<allocator>[\w-]{1,40})\)ranoutofmemory|outofmemorywhile)tryingtoallocate|failedtoallocaterequestfor)"
    rf"(?P<size>{_SIZE})(?:\((?:roundedto)?(?P<exact>\d{{1,20}})b?\))?(?P<warning>withfreed_by|\.thecaller)?"
)
_POOL_STATE = re.compile(rf"binfor{_SIZE}was|limit:\d{{1,20}}inuse:|sumtotalofin-usechunks")
_ASYNC_REQUEST = re.compile(
    r"gpu_async_(\d{1,3})cumemallocasyncfailedtoallocate(\d{1,20})"
    r"(?:.{0,200}?freememory/totalmemory:(\d{1,20})/(\d{1,20}))?"
)
_TENSOR = re.compile(
    r"oomwhenallocatingtensor(?:with|of)shape\[(?P<shape>[\d,]{0,400})\]"
    r"(?:andtype(?P<dtype>b?float(?:16|32|64)?|double|half|bool|complex(?:64|128)|u?int(?:8|16|32|64)|string))?"
    r"(?:on[\w/:]{0,80}?(?P<kind>[cg])pu:(?P<device>\d{1,3})(?:byallocator(?P<host>\w{0,8}host))?)?"
)
_SIZED_HOST = re.compile(
    rf"(?:youtriedtoallocate|memoryerror:unabletoallocate|exhausted:outofmemoryallocating)({_SIZE})"
)
_HOST = re.compile(
    r"std::bad_alloc|cannotallocatememory|defaultcpuallocator|posix_memalign\(&data"
    r"|iskilledbysignal:(?:killed|buserror)|pagingfileistoosmall"
)
_PINNED = re.compile(r"failedtoalloc(\d{1,20}bytes)onhost"), re.compile(r"pinnedhostmemoryofsize:(\d{1,13})")
_RETRY = re.compile(r"failedtoallocate(?:devicememoryof)?[\d.]{1,20}[a-z]{0,3}\((\d{1,20})bytes\)")
_CACHING_WARNING = re.compile(r"failedwithoomondevice(\d{1,3})whiletryingto(?:allocate|map)(\d{1,20})bytes")
# In order of priority. Each names the GPU or its framework, as Java, gRPC and databases use the same words.
_ERRORS_WITHOUT_STATISTICS = {
    r"(?:cuda|hip)(?:runtime)?error(?!_).{0,60}?outofmemory|cudaoutofmemory|cudaerrormemoryallocation": "a CUDA call",
    r"cumemalloc.{0,60}?outofmemory|cuinit:cuda_error_out_of_memory": "a CUDA call",
    r"cublas_status_(?:not_initialized|alloc_failed)": "cuBLAS",
    r"cudnn_status_(?:not_initialized|alloc_failed|internal_error)": "cuDNN",
    r"validcudnnalgorithm|getconvolutionalgorithm": "cuDNN",
    r"failedtoallocatememory\[|dsttensorisnotinitialized|resourceexhaustederror(?::|\(see|traceback)"
    r"|resource_?exhausted:(?:oom|outofmemory|failedtoalloc)": "a TensorFlow op",
    r"outofmemoryerror:(?:allocationon|hip|xpu|outofmemory)|torch\.(?:cuda\.)?outofmemoryerror:"
    r"|nvml_success==r": "an allocation",
}
_HARMLESS_WARNINGS = {
    "garbagecollection:deallocatefreememory": "'Garbage collection: deallocate free memory regions'",
    "indicatesthatthisisnotafailure": "'ran out of memory ... this is not a failure'",
    "cantreducememoryusebelow": "'Can't reduce memory use below'",
}
_ITEM_BYTES = {"float": 4, "double": 8, "half": 2, "bool": 1}


class _Detail(IntEnum):
    NONE = auto()
    WARNING = auto()
    ERROR = auto()
    STATISTICS = auto()


class _Candidate(NamedTuple):
    detail: _Detail
    position: int
    message: OomMessage


def parse_oom_message(log: str) -> OomMessage | None:
    """Return the last of the most detailed messages in `log`."""
    text = _normalize_text(log)
    finders = (
        _find_caching_errors,
        _find_pool_errors,
        _find_host_errors,
        _find_errors_without_statistics,
        _find_warnings,
    )
    candidates = (candidate for find_candidates in finders for candidate in find_candidates(text))
    best = max(candidates, key=lambda candidate: candidate[:2], default=None)
    if not best:
        return None
    message = best.message
    harmless = [description for phrase, description in _HARMLESS_WARNINGS.items() if phrase in text]
    if message.kind is not MessageKind.RETRY and _RETRY.search(text):
        harmless.append("'failed to allocate ... from device', after which the allocator requests less")
    return replace(message, harmless_warnings=harmless)


def _normalize_text(log: str) -> str:
    """Also remove control characters, including the zero bytes of UTF-16 that was decoded as UTF-8."""
    text = _ESCAPED_BREAK.sub("\n", log.replace("\0", "")).replace("\r", "\n")
    text = _PREFIX.sub("", _group_lines_by_rank(_MARKUP.sub("", text)))
    return text.encode("ascii", "ignore").translate(None, _IGNORED_BYTES).decode().lower()


def _group_lines_by_rank(text: str) -> str:
    """Ranks that fail together interleave their lines. The last rank to mention memory is placed last."""
    untagged, *parts = _RANK.split(text)
    by_rank: dict[str, list[str]] = {}
    for tag, lines in zip(parts[::2], parts[1::2], strict=True):
        by_rank.setdefault(tag, []).append(tag + lines)
        if "memory" in lines:
            by_rank[tag] = by_rank.pop(tag)
    return "\n".join([untagged, *map("".join, by_rank.values())])


def _find_caching_errors(text: str) -> Iterator[_Candidate]:
    if starts := [match.start() for match in _CACHING_STARTS.finditer(text)][-_MAX_REPEAT_COUNT:]:
        messages = [_parse_caching_error(text[start:end]) for start, end in pairwise([*starts, len(text)])]
        yield _Candidate(_Detail.STATISTICS, starts[-1], _select_most_complete(messages))
    elif fragment := _find_last_match(_CACHING_PARTS, text):  # its start is truncated
        yield _Candidate(
            _Detail.STATISTICS,
            fragment.start(),
            _parse_caching_error(text[max(0, fragment.start() - _LOOKBEHIND_LENGTH) :]),
        )


def _find_pool_errors(text: str) -> Iterator[_Candidate]:
    fatal = [match for match in _POOL_REQUEST.finditer(text) if not match["warning"]]
    if request := _find_last_match(_ASYNC_REQUEST, text):
        yield _Candidate(_Detail.STATISTICS, request.start(), _parse_async_error(text, request))
    elif last := max(filter(None, (*fatal[-1:], _find_last_match(_TENSOR, text))), key=re.Match.start, default=None):
        allocator_request = next((match for match in reversed(fatal) if match["allocator"]), None)
        yield _Candidate(_Detail.STATISTICS, last.start(), _parse_pool_error(text, last, allocator_request))
    elif state := _find_last_match(_POOL_STATE, text):
        yield _Candidate(
            _Detail.ERROR, state.start(), _add_pool_state(OomMessage(MessageKind.POOL, "tensorflow", {}), text)
        )


def _find_host_errors(text: str) -> Iterator[_Candidate]:
    if sized := _find_last_match(_SIZED_HOST, text):
        yield _Candidate(
            _Detail.STATISTICS, sized.start(), OomMessage(MessageKind.HOST, "", {"requested": _parse_bytes(sized[1])})
        )
    elif unsized := _find_last_match(_HOST, text):  # workers are also killed after a GPU OOM
        yield _Candidate(_Detail.ERROR, unsized.start(), OomMessage(MessageKind.HOST, "", {}))
    if pinned := _find_last_match(_PINNED[0], text) or _find_last_match(_PINNED[1], text):
        message = OomMessage(MessageKind.HOST, "tensorflow", {"requested": _parse_bytes(pinned[1])})
        yield _Candidate(_Detail.WARNING, pinned.start(), message)


def _find_errors_without_statistics(text: str) -> Iterator[_Candidate]:
    for pattern, subject in _ERRORS_WITHOUT_STATISTICS.items():
        match = _find_last_match(re.compile(pattern), text)
        # Newer TensorFlow logs a retry as an error.
        if match and not _RETRY.search(text, max(0, match.start() - 90), match.start()):
            framework = "tensorflow" if "TensorFlow" in subject else "pytorch"
            yield _Candidate(_Detail.ERROR, -1, OomMessage(MessageKind.NO_STATISTICS, framework, {}, subject))
            return


def _find_warnings(text: str) -> Iterator[_Candidate]:
    if retries := list(_RETRY.finditer(text)):
        sizes = [int(match[1]) for match in retries]
        while len(sizes) > 1 and sizes[-2] > sizes[-1]:  # back to the request that began the last series
            sizes.pop()
        yield _Candidate(
            _Detail.WARNING, retries[-1].start(), OomMessage(MessageKind.RETRY, "tensorflow", {"requested": sizes[-1]})
        )
    if retry := _find_last_match(_CACHING_WARNING, text):
        fields = {"requested": int(retry[2]), "device": int(retry[1])}
        yield _Candidate(_Detail.WARNING, retry.start(), OomMessage(MessageKind.WARNING, "pytorch", fields))
    if (request := _find_last_match(_POOL_REQUEST, text)) and request["warning"]:
        yield _Candidate(
            _Detail.WARNING,
            request.start(),
            OomMessage(MessageKind.WARNING, "tensorflow", _parse_request_fields(request)),
        )
    elif any(phrase in text for phrase in _HARMLESS_WARNINGS):
        yield _Candidate(_Detail.NONE, 0, OomMessage(MessageKind.WARNING, "tensorflow", {}))


def _select_most_complete(messages: list[OomMessage]) -> OomMessage:
    """Return the longest copy of the last message that includes the allocator's state."""
    last = next((message for message in reversed(messages) if "allocated" in message.fields), messages[-1])
    copies = (message for message in reversed(messages) if message.fields | last.fields == message.fields)
    return max(copies, key=lambda message: len(message.fields))


def _parse_caching_error(text: str) -> OomMessage:
    text = text[:_MAX_MESSAGE_LENGTH].partition("ifreserved")[0]  # PyTorch's generic advice ends the message
    fields: dict[str, Any] = _drop_none(
        **{name: _find_size(text, pattern) for name, pattern in _CACHING_FIELDS.items()}
    )
    if device := re.search(r"(?:gpu|ondevice)(\d{1,3})(?:;|has|would)", text):
        fields["device"] = int(device[1])
    if processes := re.findall(rf"process(\d{{1,10}})has({_SIZE})", text):
        fields["processes"] = [{"pid": int(pid), "bytes": _parse_bytes(size)} for pid, size in processes]
    return OomMessage(
        MessageKind.CACHING,
        "pytorch",
        fields,
        implied_bytes=_OVERFLOW_BYTES if "morethan1eb" in text else None,
        may_hide_cap="hasatotalcapac" in text and "allowed" not in fields,
    )


def _parse_async_error(text: str, request: re.Match[str]) -> OomMessage:
    """With cuda_malloc_async, TensorFlow has no fixed pool and allocates from the driver on demand."""
    device, requested, free, total = (value and int(value) for value in request.groups())
    in_use = re.search(r"limit:\d{1,20}inuse:(\d{1,20})", text[request.end() :][:_MAX_MESSAGE_LENGTH])
    fields = _drop_none(requested=requested, total=total, allocated=in_use and int(in_use[1]), free=free, device=device)
    return OomMessage(MessageKind.CACHING, "tensorflow", fields)


def _parse_pool_error(text: str, last: re.Match[str], allocator_request: re.Match[str] | None) -> OomMessage:
    """TensorFlow logs the request, then the state of its pool, and then raises an error with the tensor's shape."""
    fields, implied_bytes, is_host = {}, None, False
    if last.re is _TENSOR:
        shape, dtype = [int(length[:20]) for length in last["shape"].split(",") if length], last["dtype"] or ""
        bits = re.search(r"\d+", dtype)
        item_bytes = int(bits[0]) // 8 if bits else _ITEM_BYTES.get(dtype, 0)
        implied_bytes = min(_OVERFLOW_BYTES, math.prod(shape) * item_bytes) or None
        is_host = last["kind"] == "c" or bool(last["host"])
        fields = _drop_none(
            shape=shape, dtype=dtype or None, device=int(last["device"]) if last["kind"] == "g" else None
        )
    else:
        fields = _parse_request_fields(last)
    if allocator_request:
        fields = _parse_request_fields(allocator_request) | fields
        is_host |= not re.fullmatch(r"gpu_?\d*_bfc", allocator_request["allocator"])
    if is_host:
        return OomMessage(MessageKind.HOST, "tensorflow", fields, implied_bytes=implied_bytes)
    framework = "jax" if "xlaruntimeerror" in text or "jaxruntimeerror" in text else "tensorflow"
    return _add_pool_state(OomMessage(MessageKind.POOL, framework, fields, implied_bytes=implied_bytes), text)


def _add_pool_state(message: OomMessage, text: str) -> OomMessage:
    created = _find_last_match(
        re.compile(
            rf"gpu:{message.fields.get('device', 0)}with(\d{{1,9}}mb)memory(?:.{{0,40}}?name:([\w-]{{1,40}}),)?"
        ),
        text,
    )
    stats = _find_last_match(re.compile(r"limit:(\d{1,20})inuse:(\d{1,20})"), text)
    limit = _find_last_match(re.compile(r"memory_limit_:(\d{1,20})"), text) or created
    in_use_bytes = int(stats[2]) if stats else _find_size(text, r"in-usechunks:(SIZE)", use_last=True)
    total = stats or limit
    gpu_bytes = _find_size(text, r"totalmemory:(SIZE)", use_last=True)
    with suppress(SizeError):
        gpu_bytes = gpu_bytes or parse_size(created[2] or "" if created else "").to_bytes(0)
    pool_size = _find_last_match(
        re.compile(r"totalbytesinpool:(\d{1,20})|total_region_allocated_bytes_:(\d{1,20})"), text
    )
    binned_bytes, binned_used_bytes = _sum_bins(text)
    requested = None if message.implied_bytes else _find_size(text, "binfor(SIZE)was", use_last=True)
    return replace(
        message,
        fields=_drop_none(requested=requested, total=total and _parse_bytes(total[1]), allocated=in_use_bytes)
        | message.fields,
        pool_bytes=int(pool_size[1] or pool_size[2]) if pool_size else binned_bytes,
        pool_used_bytes=binned_used_bytes,
        gpu_bytes=gpu_bytes,
        gpu_free_bytes=_find_size(text, r"freememory:(SIZE)", use_last=True),
        mentions_memory_fraction=bool(re.search(r"memory_fraction[=:]0?\.\d|memory_limit=\d", text)),
    )


def _sum_bins(text: str) -> tuple[int, int] | tuple[None, None]:
    """Return the total and used bytes. The largest bins hold nearly all, so they suffice in a truncated log."""
    pattern = rf"bin\((\d{{1,12}})\):totalchunks.{{0,40}}?\.({_SIZE})allocatedforchunks\.({_SIZE})inuse"
    bins = {bin_size: (_parse_bytes(total), _parse_bytes(used)) for bin_size, total, used in re.findall(pattern, text)}
    if _LARGEST_BIN not in bins:
        return None, None
    return sum(total for total, _ in bins.values()), sum(used for _, used in bins.values())


def _parse_request_fields(request: re.Match[str]) -> dict[str, Any]:
    device = re.fullmatch(r"gpu_(\d{1,3})_bfc", request["allocator"] or "")
    return _drop_none(requested=_parse_bytes(request["exact"] or request["size"]), device=device and int(device[1]))


def _drop_none(**values: Any) -> dict[str, Any]:
    return {name: value for name, value in values.items() if value is not None}


def _find_last_match(pattern: re.Pattern[str], text: str) -> re.Match[str] | None:
    match = None
    for match in pattern.finditer(text):  # noqa: B007
        pass
    return match


def _find_size(text: str, pattern: str, *, use_last: bool = False) -> int | None:
    compiled = re.compile(pattern.replace("SIZE", _SIZE))
    match = _find_last_match(compiled, text) if use_last else compiled.search(text)
    return _parse_bytes(match[match.lastindex or 0]) if match else None


def _parse_bytes(size: str) -> int:
    """Every unit in these messages is binary."""
    number = size.rstrip("kmgtibyes")
    power = "bkmgt".index(size[len(number) :][:1] or "b")
    return round(float(number) * 1024**power) if power or "." in number else int(number)
