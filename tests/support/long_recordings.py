"""Long recordings whose step counters are known."""

import json
from dataclasses import replace
from pathlib import Path

import numpy as np

import gpumem_magic as gm
from gpumem_magic.trace.model import NEVER_FREED, UNKNOWN_PEAK, CountersOnlyRanges, Steps
from tests.support.random_traces import build_trace

# A PyTorch run of 2,400 steps that leaks 1 MiB in each, saved by a release that drew no counters.
# The JSON file has `memory_allocated()` after each `optimizer.step()`, and that release's data for the viewer.
STORED_PATH = Path(__file__).parents[1] / "data" / "long-leak-v2.gpumem"


def read_stored_expectations():
    expectations = json.loads(STORED_PATH.with_suffix(".json").read_text())
    return np.cumsum(expectations["end_allocated_differences"]), expectations["packed_view"]


def create_recording(end_bytes, peak_bytes=None, event_counts=10, shape_indexes=0):
    """Return a recording of counters-only steps between two sampled events."""
    trace = build_trace([(512, 1)] * 2)
    (device,), step_count = trace.devices, len(end_bytes)
    event_counts, shape_indexes = (np.broadcast_to(values, step_count) for values in (event_counts, shape_indexes))
    end_events = 3 + np.cumsum(event_counts)
    peak_bytes = np.full(step_count, UNKNOWN_PEAK) if peak_bytes is None else peak_bytes
    reserved_bytes = (np.maximum.accumulate(np.maximum(end_bytes, peak_bytes)) >> 21) + 1 << 21
    assert (device.allocations.free_event == NEVER_FREED).all()
    sampled_events = replace(
        device.sampled_events,
        event=np.append(device.sampled_events.event, end_events[-1]),
        time_us=np.array([0, 1, 2, 1_000_003]),
    )
    steps = Steps(
        end_events - event_counts, end_events, end_events - 1, peak_bytes, reserved_bytes, end_bytes, shape_indexes
    )
    device = replace(
        device,
        sampled_events=sampled_events,
        steps=steps,
        counters_only_ranges=CountersOnlyRanges.from_rows([(3, end_events[-1])]),
        input_shapes=[f"16×{index}" for index in range(shape_indexes.max() + 1)],
        counter_peak_allocated_bytes=int(max(end_bytes.max(), peak_bytes.max())),
    )
    return gm.Recording(replace(trace, devices=[device]))


def create_noisy_recording(step_count=100_000):
    """Random sizes, shapes and event counts compress worst. Step 61,234 has the peak."""
    generator = np.random.default_rng(0)
    end_bytes = 512 * (np.arange(step_count) * 8 + generator.integers(100_000, 120_000, step_count))
    peak_bytes = np.full(step_count, UNKNOWN_PEAK)
    peak_bytes[61_233] = 1 << 30
    event_counts, shape_indexes = generator.integers(10, 40, step_count), generator.integers(0, 3000, step_count)
    return create_recording(end_bytes, peak_bytes, event_counts, shape_indexes), end_bytes
