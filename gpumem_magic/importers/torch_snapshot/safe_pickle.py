"""Unpickles plain data only, in time and memory that are linear in the file size.

Rejecting globals prevents code execution, but a few bytes could still make the unpickler zero a 64 GiB memo, or hash a
tuple so deeply nested that the interpreter crashes. A regular expression therefore validates every opcode first.
"""

import io
import pickle
import re
from functools import cache
from typing import Any, BinaryIO, NoReturn

from gpumem_magic.errors import FileError
from gpumem_magic.importers.validation import check_file_size, sanitize_line
from gpumem_magic.sizes import GIB

MAX_PICKLE_BYTES = 8 * GIB

_MAX_PROTOCOL = 5
_TORCH_SAVE_MAGIC = (0x1950A86A20F9469CFC6C).to_bytes(10, "little")
_TRUNCATED = "it is a truncated or damaged pickle"
_OPCODE_BATCH_SIZE = 4096
_MAX_OPCODE_BYTES = 260
_MIN_BYTES_PER_OPCODE = 1.25  # a snapshot has about 2 or more; empty containers have 1, and expand 70-fold
_REJECTED_OPCODES = {
    pickle.LONG_BINPUT: "an impossible memo index",
    **dict.fromkeys((pickle.LONG1, pickle.LONG4), "an integer of more than 64 bits"),
    **dict.fromkeys((pickle.PERSID, pickle.BINPERSID), "references to tensors or other stored objects"),
    **dict.fromkeys((pickle.TUPLE, pickle.TUPLE1, pickle.TUPLE2, pickle.TUPLE3), "tuples other than pairs of numbers"),
}


def is_pickle(head: bytes) -> bool:
    return bool(re.match(rb"\x80[\x02-\x0f]", head))


def load_data_pickle(file: BinaryIO) -> tuple[Any, int]:
    """Return the unpickled value and the size of `file` in bytes."""
    size_bytes = file.seek(0, io.SEEK_END)
    check_file_size(size_bytes, MAX_PICKLE_BYTES)
    file.seek(0)
    _check_head(file.read(32))
    file.seek(size_bytes - 1)
    if file.read(1) != pickle.STOP:
        raise FileError(_TRUNCATED)
    file.seek(0)
    content = file.read()
    _check_opcodes(content)
    try:
        return _DataUnpickler(_SinglePeekReader(content)).load(), size_bytes
    except (pickle.UnpicklingError, EOFError) as error:
        raise FileError(_TRUNCATED) from error


def _check_head(head: bytes) -> None:
    if head.startswith(b"PK") or _TORCH_SAVE_MAGIC in head:
        raise FileError("it is a checkpoint or other archive, as torch.save writes, not a memory snapshot")
    if not is_pickle(head):
        raise FileError("it is not a PyTorch memory snapshot, which is a pickle of protocol 2 or later")
    if head[1] > _MAX_PROTOCOL:
        raise FileError(f"it has pickle protocol {head[1]}; upgrade gpumem-magic to read it")


def _check_opcodes(content: bytes) -> None:
    """Validate up to the opcode at which the unpickler stops: STOP, or a global, which `find_class` rejects by name."""
    match, position = _compile_allowed_opcodes(len(content).bit_length()).match, 0
    while True:
        if batch := match(content, position):
            is_dense = batch.end() - position < _MIN_BYTES_PER_OPCODE * _OPCODE_BATCH_SIZE
            position = batch.end()
            if is_dense and match(content, position):
                raise FileError(
                    "it is a pickle whose containers are nested or packed too densely for a memory snapshot"
                )
        elif (opcode := content[position : position + 1]) == pickle.BINUNICODE:
            position += 5 + int.from_bytes(content[position + 1 : position + 5], "little")
        elif opcode in (pickle.STOP, pickle.GLOBAL, pickle.STACK_GLOBAL):
            return
        elif not opcode or match(content[position : position + _MAX_OPCODE_BYTES].ljust(_MAX_OPCODE_BYTES, b"\0")):
            raise FileError(_TRUNCATED)
        else:
            description = _REJECTED_OPCODES.get(opcode, f"the opcode {opcode[0]:#04x}")
            raise FileError(
                f"it is a damaged pickle or not a memory snapshot: it has {description} at byte {position:,}"
            )


@cache
def _compile_allowed_opcodes(memo_bits: int) -> re.Pattern[bytes]:
    """See `pickletools` for the opcodes. The most frequent come first."""

    def match_prefixed(max_length: int, padding: str = "") -> str:
        return "|".join(rf"\x{length:02x}{padding}.{{{length}}}" for length in range(max_length + 1))

    frame = r"\x95.{8}"
    pair_suffix = rf"(?:(?:{frame})?(?:K.|M..|J....)(?:{frame})?\x86)?"  # a pool id is the only tuple
    memo_index = "".join(rf"[\x00-\x{((1 << memo_bits) - 1) >> shift & 0xFF:02x}]" for shift in (0, 8, 16, 24))
    opcodes = [
        "j....", "h.", r"[\x94(}\]ueas\x88\x89N)]",
        rf"\x8a(?:{match_prefixed(8)}|\x09.{{8}}\x00)",
        f"K.{pair_suffix}", f"M..{pair_suffix}", f"J....{pair_suffix}",
        "q.", f"r{memo_index}", rf"\x8c(?:{match_prefixed(255)})",
        "X(?:" + match_prefixed(255, r"\x00\x00\x00") + ")",
        "G.{8}", frame, r"\x80.",
    ]  # fmt: skip
    return re.compile(f"(?s)(?:{'|'.join(opcodes)}){{1,{_OPCODE_BATCH_SIZE}}}".encode())


class _SinglePeekReader:
    """Returns all of `content` from one `peek`.

    From a file, the unpickler reads one frame at a time and drops the rest of a frame that ends inside an opcode. It
    could then execute opcodes other than the validated ones.
    """

    def __init__(self, content: bytes) -> None:
        self._content = content

    def peek(self, _size: int) -> bytes:
        content, self._content = self._content, b""
        return content

    def read(self, _size: int = 0) -> bytes:
        return b""

    readline = read


class _DataUnpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> NoReturn:
        qualified_name = sanitize_line(f"{module[:60]}.{name[:40]}")
        raise FileError(
            f"it is a pickle of Python objects ({qualified_name}), not a memory snapshot; none of it was run"
        )
