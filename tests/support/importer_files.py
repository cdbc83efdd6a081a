"""Creates PyTorch snapshots, and loads and checks imported traces."""

import io
import json
import os
import pickle
import pickletools
import tempfile
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import pytest
from hypothesis import strategies as st

from gpumem_magic import FileError, GpumemError, Recording, diff
from gpumem_magic.importers.torch_snapshot.importer import read_snapshot
from gpumem_magic.report.viewer_data import pack_viewer_data
from gpumem_magic.sharing.snapshot_export import write_snapshot

# Files from real GPUs. They belong to other people, so they are not in this repository.
CORPUS = Path(os.environ.get("GPUMEM_CORPUS", "/nonexistent"))
CORPUS_CASES = json.loads((CORPUS / "expected.json").read_text()) if "GPUMEM_CORPUS" in os.environ else []
EDGE_INTEGERS = st.sampled_from([-1, 0, 1, 511, 1 << 20, 3 << 20, 1 << 31, 1 << 41, 1 << 52, (1 << 63) - 1])
# The opcodes of protocol 4 that the unpickler in PyTorch's MemoryViz.js supports.
_VIEWER_OPCODES = {
    *("PROTO", "FRAME", "STOP", "MARK", "MEMOIZE", "BINGET", "LONG_BINGET", "EMPTY_DICT", "EMPTY_LIST", "TUPLE2"),
    *("APPEND", "APPENDS", "SETITEM", "SETITEMS", "BININT", "BININT1", "BININT2", "LONG1", "NEWTRUE", "NEWFALSE"),
    *("SHORT_BINUNICODE", "BINUNICODE"),
}


class RecordedFile(NamedTuple):
    content: bytes
    peak_allocated_bytes: int
    peak_reserved_bytes: int = 0
    end_allocated_bytes: int = 0
    weights_bytes: int = 0

    def __repr__(self):
        return f"<a file of {len(self.content)} bytes>"


def dump_snapshot(weights_bytes=0):
    import torch

    with tempfile.TemporaryDirectory() as directory:
        torch.cuda.memory._dump_snapshot(f"{directory}/dump")
        content = Path(directory, "dump").read_bytes()
    counters = torch.cuda.max_memory_allocated(), torch.cuda.max_memory_reserved(), torch.cuda.memory_allocated()
    return RecordedFile(content, *counters, weights_bytes)


def train_and_dump(step_count=4, *, fused=False, has_leak=False, **history_options):
    import torch

    class Net(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.first, self.second = torch.nn.Linear(700, 1500), torch.nn.Linear(1500, 700)

        def encode(self, x):
            return self.first(x).relu()

        def forward(self, x):
            return self.second(self.encode(x))

    torch.cuda.memory._record_memory_history(None)
    torch.cuda.empty_cache()
    torch.cuda.reset_peak_memory_stats()
    torch.cuda.memory._record_memory_history(**history_options)
    model, outputs = Net().cuda(), []
    optimizer = torch.optim.Adam(model.parameters(), fused=fused)
    for _ in range(step_count):
        output = model(torch.zeros(3000, 700).cuda())
        output.square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()
        if has_leak:
            outputs.append(output)
    return dump_snapshot(sum(parameter.nbytes for parameter in model.parameters()))


def load_snapshot(snapshot):
    """`snapshot` is a file's content, or the unpickled value."""
    return read_snapshot(io.BytesIO(snapshot if isinstance(snapshot, bytes) else pickle.dumps(snapshot)))


def export_snapshot(trace):
    file = io.BytesIO()
    write_snapshot(trace, file)
    return file.getvalue()


def get_memory_stats(trace):
    """Return each device's statistics that do not depend on labels."""
    return [
        {key: value for key, value in device.items() if key.startswith(("peak_", "end_"))}
        for device in Recording(trace).summary()["devices"]
    ]


def get_alarm_causes(trace):
    return [finding["cause"] for finding in Recording(trace).summary()["findings"] if finding["severity"] != "info"]


def render_all_views(trace):
    recording = Recording(trace)
    views = [recording.summary(), repr(recording), recording._repr_mimebundle_(), recording.plot()]
    try:
        views += [repr(recording.fit("6GB")), repr(diff(recording, recording))]
    except GpumemError as error:
        assert "cannot be replayed" in str(error)  # noqa: PT017
    return views


def assert_export_round_trips(trace):
    """The export has no counter peaks, so the comparison is with the peaks of the trace's events."""
    no_counters = {"counter_peak_allocated_bytes": None, "counter_peak_reserved_bytes": None}
    trace = replace(trace, devices=[replace(device, **no_counters) for device in trace.devices])
    imported = load_snapshot(export_snapshot(trace))
    assert get_memory_stats(imported) == get_memory_stats(trace)
    expected, actual = (Recording(copy).summary()["devices"][0]["at_peak"]["by_layer"] for copy in (trace, imported))
    assert actual == expected


def assert_pytorch_reads_export(trace):
    memory_viz = pytest.importorskip("torch.cuda._memory_viz")
    content = export_snapshot(trace)
    assert content[1] == 4  # the pickle protocol
    assert {opcode.name for opcode, _, _ in pickletools.genops(content)} <= _VIEWER_OPCODES
    snapshot = pickle.loads(content)
    for tool in (memory_viz.trace_plot, memory_viz.segment_plot, memory_viz.segsum, memory_viz.trace):
        assert tool(snapshot)
    memory_viz.memory(snapshot, format_flamegraph=str)


def assert_rejected_or_rendered(read_trace, content):
    """`read_trace` must raise a FileError of one short line, or return a trace that can be displayed and exported."""
    try:
        trace = read_trace(content)
    except FileError as error:
        message = str(error)
    else:
        recording, message = Recording(trace), ""
        recording.summary()
        repr(recording).encode()
        pack_viewer_data(recording.analysis)
        export_snapshot(trace)
    assert message.isprintable()
    assert len(message) < 250


def mutate_bytes(data, content):
    """`data` is Hypothesis's `st.data()` object."""
    mutated = bytearray(content)
    random = data.draw(st.randoms(use_true_random=True))
    for _ in range(data.draw(st.integers(1, 3))):
        mutated[random.randrange(len(content))] = random.randrange(256)
    return bytes(mutated)
