"""Pickles that are not snapshots, or that would exhaust time or memory."""

import collections
import io
import pickle
import struct

import pytest

from gpumem_magic import FileError
from gpumem_magic.importers.torch_snapshot.importer import read_snapshot
from gpumem_magic.importers.torch_snapshot.safe_pickle import MAX_PICKLE_BYTES
from tests.support.importer_files import load_snapshot

ENTRY = {"action": "alloc", "addr": 0, "size": 1, "stream": 0}


def create_pickle(opcodes):
    return b"\x80\x04" + opcodes + b"."


@pytest.mark.parametrize(
    ("content", "reason"),
    [
        (b"", "not a PyTorch memory snapshot"),
        (b"cos\nsystem\n(S'true'\ntR.", "not a PyTorch memory snapshot"),
        (create_pickle(b"cos\nsystem\n)R"), r"Python objects \(os.system\)"),
        (pickle.dumps(collections.OrderedDict()), r"Python objects \(collections.OrderedDict\)"),
        (pickle.dumps({"loss": [0.5]}), "pickled dict without segments"),
        (pickle.dumps({"segments": []}), "no memory on any GPU"),
        (b"\x80\x06N.", "protocol 6; upgrade"),
        (create_pickle(b"K\x01Q"), "stored objects"),
        (create_pickle(b"Nr\xff\xff\xff\x7f"), "memo index"),
        (create_pickle(b"\x8e" + struct.pack("<Q", 1 << 40)), "opcode 0x8e"),
        (create_pickle(b"X\xff\xff\xff\xff"), "truncated"),
        (create_pickle(b"\x95" + struct.pack("<Q", 1 << 40) + b"N"), "truncated"),
        (create_pickle(b"})" + b"\x85" * 1_000_000 + b"Ns"), "tuples"),
        (create_pickle(b"})" + b"q\x00h\x00\x86" * 200 + b"Ns"), "tuples"),
        (create_pickle(b"]" * 1_000_000 + b"a" * 999_999), "nested"),
        (create_pickle(b"]" + b"]K\x00a" * 200_000 + b"a" * 200_000), "nested"),
        (pickle.dumps({"segments": [{"address": 1 << 200}]}), "more than 64 bits"),
        (pickle.dumps({"segments": [], "device_traces": [[ENTRY] * 100_000] * 200}), "shared references expand"),
        (pickle.dumps({"segments": [{"blocks": [{}] * 50_000}] * 50_000}), "shared references expand"),
        (pickle.dumps({"segments": [], "device_traces": [[]] * 300}), "300 devices"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_invalid_pickle_is_rejected_with_reason(content, reason):
    with pytest.raises(FileError, match=reason):
        load_snapshot(content)


def test_frame_ending_inside_opcode_is_safe():
    """Read from a file, an older unpickler would drop the integer's first byte and misparse the rest."""
    content = create_pickle(b"\x95" + struct.pack("<Q", 2) + b"M\x00\x00")
    try:
        pickle.loads(content)
        expected = "pickled int without segments"
    except pickle.UnpicklingError:  # newer ones check the frame's end
        expected = "truncated or damaged"
    with pytest.raises(FileError, match=expected):
        load_snapshot(content)


def test_shared_frame_list_is_read_once():
    frames = [{"filename": "a.py", "line": number, "name": "f"} for number in range(1, 5_000)]
    entries = [ENTRY | {"addr": 512 * number, "frames": frames} for number in range(50_000)]
    assert len(load_snapshot({"segments": [], "device_traces": [entries]}).stacks) == 2


def test_checkpoint_is_identified():
    torch = pytest.importorskip("torch")
    for is_zip in (True, False):
        torch.save({"weight": torch.zeros(2)}, file := io.BytesIO(), _use_new_zipfile_serialization=is_zip)
        with pytest.raises(FileError, match="checkpoint"):
            read_snapshot(file)


def test_oversized_file_is_rejected_unread(tmp_path):
    with (tmp_path / "sparse").open("w+b") as file:
        file.truncate(MAX_PICKLE_BYTES + 1)
        with pytest.raises(FileError, match="over the limit of 8"):
            read_snapshot(file)
