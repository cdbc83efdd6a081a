"""The allocator models against traces from real GPUs."""

import os
from itertools import pairwise, product
from pathlib import Path

import numpy as np
import pytest

import gpumem_magic as gm
from gpumem_magic.allocators.base import SegmentSnapshot
from gpumem_magic.allocators.bfc import BfcAllocator
from gpumem_magic.allocators.driver import UNLIMITED_BYTES, Driver
from gpumem_magic.analysis.replay.batch_size import build_scalable_sequence
from gpumem_magic.analysis.replay.fit import FitOutcome, check_fit
from gpumem_magic.builder.trace_builder import TraceBuilder
from gpumem_magic.importers.xplane.xspace import ALLOCATION, parse_xspace
from gpumem_magic.sizes import GIB, MIB, GpuSpec

DATA_DIRECTORY = Path(__file__).parents[3] / "data"


@pytest.fixture
def corpus():
    if "GPUMEM_CORPUS" not in os.environ:
        pytest.skip("GPUMEM_CORPUS is not set to a directory of real snapshots")
    return Path(os.environ["GPUMEM_CORPUS"])


def load_replayer(name):
    return gm.load(DATA_DIRECTORY / f"{name}.gpumem").analysis.profiles[0].replayer


def count_misplaced_blocks(replayer):
    """A replayed segment corresponds to one real segment, so all its blocks must have the same address offset."""
    builder, requests = TraceBuilder(), replayer.sequence.requests
    result = replayer.run_replay(GpuSpec(UNLIMITED_BYTES), builder=builder)
    requests = requests.take(requests.address > 0)  # a failed request has no address
    addresses, sizes_bytes = np.array([block[:2] for block in result.blocks[: len(requests)]]).T
    segment_indices = np.searchsorted(np.unique(builder.build_segments().address), addresses, side="right")
    _, first_rows, inverse = np.unique(segment_indices, return_index=True, return_inverse=True)
    offsets = addresses - requests.address
    return int(((offsets != offsets[first_rows[inverse]]) | (sizes_bytes != requests.size_bytes)).sum())


def test_replay_reproduces_h100_addresses():
    replayer = load_replayer("resnet18")
    assert count_misplaced_blocks(replayer) == 0
    result = replayer.run_replay(GpuSpec(UNLIMITED_BYTES))
    assert result.peak_reserved_bytes == replayer.device.counter_peak_reserved_bytes


def test_wrong_tie_break_rule_misplaces_h100_blocks():
    replayer = load_replayer("resnet18")
    replayer._tie_break_segments = None
    assert count_misplaced_blocks(replayer) > 0


def test_small_batch_predicts_h100_oom_of_large_batch():
    small, large = load_replayer("resnet18"), load_replayer("resnet18-oom")
    expected = large.device.oom_events[-1]
    gpu = GpuSpec(large.device.allocator.cap_bytes + small.model.cuda_context_bytes)
    fit = check_fit(small, gpu, sequence=build_scalable_sequence(small, 64, large, 192).scale_to(192))
    assert large.device.limit_bytes == 4 * GIB
    assert (fit.outcome, fit.replay.failed_request_bytes) == (FitOutcome.FAILS, expected.requested_bytes)
    assert abs(fit.replay.sequence.requests.alloc_event[fit.replay.failed_row] - expected.event) < 10


@pytest.mark.needs_corpus
def test_replay_reproduces_corpus_snapshot_addresses(corpus):
    request_count = 0
    for path in (corpus / "snapshots").glob("*.pickle"):
        for profile in gm.load(path).analysis.profiles:
            if len(profile.replayer.sequence.requests) > profile.replayer.sequence.initial_block_count:
                assert count_misplaced_blocks(profile.replayer) == 0, path.name
                request_count += len(profile.replayer.sequence.requests)
    assert request_count > 15_000


def matches_bfc_model(events, regions, initial_blocks):
    allocator = BfcAllocator(Driver(0), allow_growth=False)
    segments = [
        SegmentSnapshot(start, size, 0, False, [block for block in initial_blocks if 0 <= block[0] - start < size])
        for start, size in regions
    ]
    live_blocks = dict(
        zip((address for address, _ in initial_blocks), allocator.restore_segments(segments), strict=True)
    )
    real_starts = dict(zip(allocator._segment_bytes, (start for start, _ in regions), strict=True))
    for _, kind, _, address, size_bytes, requested_bytes, *_ in events:
        if kind != ALLOCATION:
            allocator.free(live_blocks.pop(address))
            continue
        block = live_blocks[address] = allocator.allocate(requested_bytes)
        if not block:
            return False
        model_start = max(start for start in real_starts if start <= block[0])
        if (block[0] - model_start + real_starts[model_start], block[1]) != (address, size_bytes):
            return False
    return True


@pytest.mark.needs_corpus
def test_bfc_model_reproduces_corpus_profile_addresses(corpus):
    """A profile starts mid-run and shows only the ranges that it used, so each region may be larger."""
    paths = list((corpus / "xplanes").glob("*.pb"))
    assert paths
    for path in paths:
        events = [event for event in parse_xspace(path.read_bytes()).events if event[2] == "GPU_0_bfc"]
        used_ranges, seen_addresses, initial_blocks = [], set(), []
        for start, end in sorted({(event[3], event[3] + event[4]) for event in events}):
            is_region_boundary = start % (32 * MIB) == 0
            if used_ranges and start < sum(used_ranges[-1]) + (not is_region_boundary):
                previous_start, previous_size = used_ranges[-1]
                used_ranges[-1] = (previous_start, max(previous_size, end - previous_start))
            else:
                used_ranges.append((start, end - start))
        for _, kind, _, address, size_bytes, *_ in events:
            if kind != ALLOCATION and address not in seen_addresses:
                initial_blocks.append((address, size_bytes))
            seen_addresses.add(address)
        options = [{(start, size), (start, 2 << size.bit_length()), (start, 16 * GIB)} for start, size in used_ranges]
        layouts = (regions for regions in product(*options) if all(sum(a) <= b[0] for a, b in pairwise(regions)))
        assert any(matches_bfc_model(events, regions, sorted(initial_blocks)) for regions in layouts), path.name
