"""IncrementalDecoder on snapshots from real GPUs."""

import pytest

from gpumem_magic.analysis.timeline import sum_live_bytes
from gpumem_magic.builder.trace_builder import TraceBuilder
from gpumem_magic.garbage_collection import pause_gc
from gpumem_magic.importers.torch_snapshot.incremental import IncrementalDecoder, parse_allocator_settings
from gpumem_magic.importers.torch_snapshot.safe_pickle import load_data_pickle
from tests.support.importer_files import CORPUS, CORPUS_CASES

COMPLETE_CASES = [case for case in CORPUS_CASES if case["file"].endswith(".pickle") and "complete" in case["shows"]]


@pytest.mark.needs_corpus
def test_history_leads_to_final_state():
    if not CORPUS_CASES:
        pytest.skip("GPUMEM_CORPUS does not name a directory of real snapshots")
    assert COMPLETE_CASES
    for case in COMPLETE_CASES:
        with pause_gc():
            check_case(case)


def check_case(case):
    with (CORPUS / case["file"]).open("rb") as file:
        snapshot, _ = load_data_pickle(file)
    for name, expected in case["devices"].items():
        gpu_index = int(name.removeprefix("cuda:"))
        decoder = IncrementalDecoder(builder := TraceBuilder())
        decoder.settings = parse_allocator_settings(snapshot)
        decoder.sync_with_segments([])
        decoder.decode_entries(snapshot["device_traces"][gpu_index])
        tables = builder.build_tables()
        assert builder.allocated_bytes == expected["end_allocated_bytes"], case["file"]
        assert sum_live_bytes(tables.segments, tables.sampled_events.event).max() == expected["peak_reserved_bytes"]
        final_segments = [segment for segment in snapshot["segments"] if segment["device"] == gpu_index]
        assert not decoder.sync_with_segments(final_segments)
