"""Timelines and free block statistics, compared with a naive reference implementation."""

import numpy as np
import pytest
from hypothesis import given, settings, strategies

from gpumem_magic.analysis.fragmentation import compute_free_block_stats
from gpumem_magic.analysis.timeline import Timeline
from gpumem_magic.builder import trace_builder
from gpumem_magic.trace.downsampling import find_bucket_peaks, select_events
from tests.support.random_traces import action_lists, build_trace


def list_live_ranges(ranges, event):
    rows = zip(ranges.alloc_event, ranges.free_event, ranges.address, ranges.size_bytes, strict=True)
    return sorted((address, address + size) for start, end, address, size in rows if start <= event < end)


def compute_expected_totals(device, event):
    blocks, segments = list_live_ranges(device.allocations, event), list_live_ranges(device.segments, event)
    free_sizes = []
    for start, end in segments:
        edges = [start, *(edge for block in blocks if start <= block[0] < end for edge in block), end]
        free_sizes += [right - left for left, right in zip(edges[::2], edges[1::2], strict=True)]
    assert min(free_sizes, default=0) >= 0, "blocks overlap"
    allocated_bytes, reserved_bytes = (sum(end - start for start, end in ranges) for ranges in (blocks, segments))
    return [allocated_bytes, reserved_bytes, sum(free_sizes), max(free_sizes, default=0)]


def compute_totals(device):
    timeline, stats = Timeline.from_device(device), compute_free_block_stats(device, device.sampled_events.event)
    return np.column_stack([timeline.allocated_bytes, timeline.reserved_bytes, stats.free_bytes, stats.largest_bytes])


@given(action_lists, strategies.integers(1, 9))
def test_totals_are_exact_at_any_sampled_events(actions, stride):
    (device,) = build_trace(actions).devices
    downsampled = select_events(device, device.sampled_events.event % stride == 0)
    expected = [compute_expected_totals(device, event) for event in downsampled.sampled_events.event]
    assert compute_totals(downsampled).tolist() == expected


@given(action_lists)
@settings(max_examples=50)
def test_builder_downsampling_keeps_totals_and_peaks(actions):
    (full,) = build_trace(actions * 3).devices
    with pytest.MonkeyPatch.context() as patch:
        for name, value in (("CHUNK_EVENTS", 10), ("_PEAKS_PER_DOWNSAMPLED_CHUNK", 1), ("_EVENTS_AROUND_NEW_PEAK", 1)):
            patch.setattr(trace_builder, name, value)
        (downsampled,) = build_trace(actions * 3).devices
    totals, full_totals = compute_totals(downsampled), compute_totals(full)
    assert totals.tolist() == full_totals[downsampled.sampled_events.event].tolist()
    assert totals.max(axis=0)[:2].tolist() == full_totals.max(axis=0)[:2].tolist()
    assert downsampled.steps.peak_allocated_bytes.tolist() == full.steps.peak_allocated_bytes.tolist()


@given(strategies.lists(strategies.integers(0, 50), min_size=1), strategies.integers(1, 20))
def test_bucket_peaks_include_the_maximum(values, bucket_count):
    rows = find_bucket_peaks(np.array(values), bucket_count)
    assert len(rows) <= bucket_count
    assert values.index(max(values)) in rows
