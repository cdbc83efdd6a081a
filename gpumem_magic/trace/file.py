"""The .gpumem file: a zip of one JSON document and raw integer columns. See docs/file-format.md."""

import io
import json
import os
import stat
import typing
import uuid
import zipfile
import zlib
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pathlib import Path

import numpy as np

from gpumem_magic.errors import FileError
from gpumem_magic.sizes import GIB, MIB, format_bytes
from gpumem_magic.trace.codec import decode_value, encode_value
from gpumem_magic.trace.model import Trace
from gpumem_magic.trace.table import Column
from gpumem_magic.trace.validation import validate_trace

FORMAT_VERSION = 2
MAX_UNPACKED_BYTES = 4 * GIB
MAX_DOCUMENT_BYTES = 256 * MIB

_DOCUMENT_NAME = "gpumem.json"
_SIGNATURES = ("· gpumem-magic</title>".encode(), b"gpumem-magic export")
_HEADER_BYTES = 2048  # a signature is within this prefix
_COLUMN_DTYPE = "<i8"
_WRITE_PERMISSIONS = stat.S_IWUSR | stat.S_IWGRP | stat.S_IWOTH


def validate_output_path(path: Path) -> None:
    """Raise FileError unless a recording can be written to `path` without overwriting an unrelated file."""
    try:
        target = _resolve_writable_path(path)
        if target.exists() and target.suffix != ".gpumem" and not _is_own_output(target):
            raise FileError(f"{path} was not written by gpumem-magic, so it is not overwritten; choose another name")
    except OSError as error:
        raise FileError(f"cannot save to {path}: {error.strerror}") from error


def write_atomically(path: Path, write_content: Callable[[typing.BinaryIO], object]) -> None:
    """If the process dies at any point, `path` has either its old content or the complete new content."""
    try:
        target = _resolve_writable_path(path)
        temporary_path = target.with_name(f".gpumem-{uuid.uuid4().hex}.tmp")
        try:
            with temporary_path.open("xb") as file:
                write_content(file)
                file.flush()
                os.fsync(file.fileno())
            if target.exists():
                temporary_path.chmod(target.stat().st_mode)
            temporary_path.replace(target)
        finally:
            with suppress(OSError):
                temporary_path.unlink()
    except OSError as error:
        raise FileError(f"cannot save to {path}: {error.strerror}") from error


def _resolve_writable_path(path: Path) -> Path:
    """Follow symbolic links. A rename ignores the target's type and permissions, so both are checked here."""
    with suppress(FileNotFoundError, NotADirectoryError):
        mode = path.stat().st_mode
        if stat.S_ISDIR(mode):
            raise FileError(f"cannot save to {path}: it is a directory")
        if not stat.S_ISREG(mode):
            raise FileError(f"cannot save to {path}: it is not a regular file")
        if not (mode & _WRITE_PERMISSIONS and os.access(path, os.W_OK)):  # os.access is always true for root
            raise FileError(f"cannot save to {path}: the file is read-only")
    target = path.resolve() if path.is_symlink() else path
    if not target.parent.is_dir():
        raise FileError(f"cannot save to {path}: there is no directory {target.parent}")
    if not os.access(target.parent, os.W_OK):
        raise FileError(f"cannot save to {path}: the directory is read-only")
    return target


def serialize_trace(trace: Trace) -> bytes:
    file = io.BytesIO()
    with zipfile.ZipFile(file, "w", zipfile.ZIP_DEFLATED, compresslevel=3) as archive:
        columns: dict[str, Column] = {}
        document = {"version": FORMAT_VERSION, "trace": encode_value(trace, "trace", columns)}
        for name, column in columns.items():
            archive.writestr(name, _encode_byte_planes(column))
        archive.writestr(_DOCUMENT_NAME, json.dumps(document))
    return file.getvalue()


def read_trace(file: typing.BinaryIO, max_bytes: int | None = None) -> Trace:
    max_bytes = max_bytes or MAX_UNPACKED_BYTES
    try:
        with zipfile.ZipFile(file) as archive:
            for member in archive.infolist():
                validate_zip_member(member, MAX_DOCUMENT_BYTES if member.filename == _DOCUMENT_NAME else max_bytes)
            _validate_size("its content", sum(member.file_size for member in archive.infolist()), max_bytes)
            document = json.loads(_read_member(archive, _DOCUMENT_NAME))
            if document["version"] > FORMAT_VERSION:
                raise FileError(f"it has format version {document['version']}; upgrade gpumem-magic to read it")
            decode = _decode_raw_column if document["version"] == 1 else _decode_byte_planes

            def read_column(name: str) -> Column:
                return decode(_read_member(archive, name))

            columns = {name: partial(read_column, name) for name in archive.namelist()}
            trace: Trace = decode_value(Trace, document["trace"], "trace", columns)
        validate_trace(trace)
    except FileError:
        raise
    except (
        zipfile.BadZipFile,
        zlib.error,
        EOFError,
        LookupError,
        OSError,
        RuntimeError,
        TypeError,
        ValueError,
    ) as error:
        raise FileError(f"it is damaged or truncated ({str(error)[:120]})") from error
    return trace


def is_recording(file: Path | typing.BinaryIO) -> bool:
    try:
        with zipfile.ZipFile(file) as archive:
            return _DOCUMENT_NAME in archive.namelist()
    except (zipfile.BadZipFile, OSError, RuntimeError, ValueError):
        return False


def validate_zip_member(member: zipfile.ZipInfo, max_bytes: int) -> None:
    """`zipfile` decompresses bzip2 and LZMA without bound, regardless of `member.file_size`."""
    if member.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
        raise FileError("it is a zip that uses a method other than deflate; unpack it first")
    _validate_size("its index" if member.filename == _DOCUMENT_NAME else "its content", member.file_size, max_bytes)


def _read_member(archive: zipfile.ZipFile, name: str) -> bytes:
    """Without a size argument, `read` decompresses everything before it truncates to the declared size."""
    with archive.open(name) as member:
        return member.read(archive.getinfo(name).file_size)


def _is_own_output(path: Path) -> bool:
    """Whether `path` is empty, or a recording, HTML page or snapshot that this package wrote."""
    with path.open("rb") as file:
        header = file.read(_HEADER_BYTES)
    return not header or is_recording(path) or any(signature in header for signature in _SIGNATURES)


def _validate_size(subject: str, size_bytes: int, most_bytes: int) -> None:
    if size_bytes > most_bytes:
        raise FileError(
            f"{subject} unpacks to {format_bytes(size_bytes)}, over the limit of {format_bytes(most_bytes)}"
        )


def _encode_byte_planes(column: Column) -> bytes:
    """Delta-encode `column` and group its bytes by significance. Training steps repeat, so this deflates well."""
    return np.diff(column, prepend=0).astype(_COLUMN_DTYPE).view(np.uint8).reshape(-1, 8).T.tobytes()


def _decode_byte_planes(planes: bytes) -> Column:
    return np.frombuffer(planes, np.uint8).reshape(8, -1).T.copy().view(_COLUMN_DTYPE).ravel().cumsum()


def _decode_raw_column(content: bytes) -> Column:
    return np.frombuffer(content, _COLUMN_DTYPE)
