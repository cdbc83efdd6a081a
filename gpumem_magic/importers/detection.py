"""Detects a file's format from its content, not its name, and calls the matching importer."""

import gzip
import tempfile
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, BinaryIO, cast

from gpumem_magic.errors import FileError
from gpumem_magic.importers import notebook
from gpumem_magic.importers.torch_snapshot.importer import read_snapshot
from gpumem_magic.importers.torch_snapshot.safe_pickle import is_pickle
from gpumem_magic.importers.trace_redaction import redact_trace
from gpumem_magic.importers.validation import check_file_size
from gpumem_magic.sizes import GIB, MIB, format_bytes
from gpumem_magic.trace import file
from gpumem_magic.trace.model import Trace

MAX_DECOMPRESSED_BYTES = 8 * GIB
MAX_COMPRESSION_RATIO = 250  # it applies above _RATIO_EXEMPT_BYTES

_RATIO_EXEMPT_BYTES = 256 * MIB
_HEAD_BYTES = 512
_FORMATS = "a .gpumem recording, a notebook or page with reports, a PyTorch memory snapshot or a TensorFlow profile"


def read_traces(path: Path) -> list[Trace]:
    """Return at least one trace, or raise FileError."""
    try:
        if path.is_dir():
            raise FileError("it is a directory with no .gpumem file; name a file in it")
        with path.open("rb") as stream:
            if stream.seekable():
                return _read_stream(stream, may_decompress=True)
            with _copy_to_temporary_file(stream, MAX_DECOMPRESSED_BYTES) as copy:
                return _read_stream(copy, may_decompress=True)
    except FileError as error:
        raise FileError(f"cannot open {path}: {error}") from error
    except OSError as error:
        raise FileError(f"cannot open {path}: {error.strerror}") from error


def _read_stream(stream: BinaryIO, *, may_decompress: bool) -> list[Trace]:
    head = stream.read(_HEAD_BYTES)
    size_bytes = stream.seek(0, 2)
    stream.seek(0)
    if not head:
        raise FileError("it is empty")
    if head.startswith(b"PK") and file.is_recording(stream):
        return [redact_trace(file.read_trace(stream))]
    if head.startswith((b"PK", b"\x1f\x8b")):
        if not may_decompress:
            raise FileError("it is an archive within an archive; unpack it first")
        max_bytes = min(MAX_DECOMPRESSED_BYTES, max(_RATIO_EXEMPT_BYTES, MAX_COMPRESSION_RATIO * size_bytes))
        with _decompress(stream, head, max_bytes) as inner:
            return _read_stream(inner, may_decompress=False)
    if is_pickle(head):  # of any content, so that the error can say what it holds
        return [read_snapshot(stream)]
    if head.startswith(b"version https://git-lfs"):
        raise FileError("it is a Git LFS pointer; fetch the file itself with `git lfs pull`")
    from gpumem_magic.importers.xplane import importer  # protobuf is slow to import

    if importer.is_profile(head):
        check_file_size(size_bytes, importer.MAX_PROFILE_BYTES)
        return [importer.read_profile(stream.read())]
    if notebook.is_json_or_html(head):
        check_file_size(size_bytes, notebook.MAX_TEXT_BYTES)
        return list(map(redact_trace, notebook.read_embedded_traces(stream.read())))
    raise FileError(f"it is not {_FORMATS}")


@contextmanager
def _decompress(stream: BinaryIO, head: bytes, max_bytes: int) -> Iterator[BinaryIO]:
    """GitHub accepts most of these formats as attachments only in a zip or gzip file."""
    stream.seek(0)
    try:
        inner = _open_only_member(zipfile.ZipFile(stream), max_bytes) if head.startswith(b"PK") else gzip.open(stream)  # noqa: SIM115
        with inner, _copy_to_temporary_file(cast(IO[bytes], inner), max_bytes) as copy:
            yield copy
    except (zipfile.BadZipFile, gzip.BadGzipFile, zlib.error, EOFError, RuntimeError, UnicodeError) as error:
        raise FileError(f"it is damaged or truncated ({str(error)[:120]})") from error


def _open_only_member(archive: zipfile.ZipFile, max_bytes: int) -> IO[bytes]:
    members = [
        member for member in archive.infolist() if not (member.is_dir() or member.filename.startswith("__MACOSX/"))
    ]
    if any(member.filename.endswith("/data.pkl") for member in members):
        raise FileError("it is a checkpoint from torch.save, not a memory snapshot")
    if len(members) != 1:
        raise FileError(f"it is a zip of {len(members):,} files, not a recording; unpack it and open one of them")
    file.validate_zip_member(members[0], max_bytes)
    return archive.open(members[0])


@contextmanager
def _copy_to_temporary_file(stream: IO[bytes], max_bytes: int) -> Iterator[BinaryIO]:
    with tempfile.TemporaryFile() as copy:
        while chunk := stream.read(MIB):
            if copy.tell() + len(chunk) > max_bytes:
                raise FileError(f"it decompresses to more than its limit of {format_bytes(max_bytes)}")
            copy.write(chunk)
        copy.seek(0)
        yield cast(BinaryIO, copy)
