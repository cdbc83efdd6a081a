"""Encodes the step counters for the viewer. `viewer/intervals.js` decodes them."""

import json
import zlib
from typing import Any

import numpy as np

from gpumem_magic.analysis.step_counters import UNKNOWN, StepCounters, bucket_counters
from gpumem_magic.trace.table import Column

_MAX_BUCKET_COUNT, _MIN_BUCKET_COUNT = 2_000, 250
_BYTES_PER_BUCKET = 40  # deflated
_SAMPLE_COUNT, _STEPS_PER_SAMPLE = 20, 500


def encode_steps(
    counters: StepCounters, input_shapes: list[str], required_events: Column, max_bytes: int
) -> dict[str, Any]:
    """The values are exact if they deflate to about `max_bytes`, and otherwise ranges over buckets of steps."""
    bucket_count = max(_MIN_BUCKET_COUNT, min(_MAX_BUCKET_COUNT, max_bytes // _BYTES_PER_BUCKET))
    if len(counters) > bucket_count and _estimate_size(counters, input_shapes) > max_bytes:
        counters = bucket_counters(counters, required_events, bucket_count)
    return _encode_counters(counters, input_shapes)


def _estimate_size(counters: StepCounters, input_shapes: list[str]) -> int:
    """Deflate evenly spaced samples of adjacent steps, since deflating all of them is slow."""
    sample_stride = max(_STEPS_PER_SAMPLE, len(counters) // _SAMPLE_COUNT)
    sample = counters.take(np.arange(len(counters)) % sample_stride < _STEPS_PER_SAMPLE)
    document = json.dumps(_encode_counters(sample, input_shapes), separators=(",", ":"))
    return len(zlib.compress(document.encode(), 5)) * len(counters) // len(sample)


def _encode_counters(counters: StepCounters, input_shapes: list[str]) -> dict[str, Any]:
    """Columns are relative to each other, so that what varies from step to step is stored once."""
    used_shapes, shape_indexes = np.unique(counters.input_shapes, return_inverse=True)
    has_peak = counters.peak_bytes != UNKNOWN
    columns = {
        "skipped_event_count": counters.start_event - np.append(0, counters.end_event)[:-1],
        "event_count": counters.end_event - counters.start_event,
        "events_after_peak": counters.end_event - 1 - counters.peak_event,
        "peak_above_end_bytes": np.where(has_peak, counters.peak_bytes - counters.max_end_bytes, UNKNOWN),
        "end_change_bytes": np.diff(counters.max_end_bytes, prepend=0),
        "end_range_change_bytes": np.diff(counters.max_end_bytes - counters.min_end_bytes, prepend=0),
        "reserved_change_bytes": np.diff(counters.max_reserved_bytes, prepend=0),
        "reserved_range_change_bytes": np.diff(counters.max_reserved_bytes - counters.min_reserved_bytes, prepend=0),
        "input_shapes": shape_indexes,
    }
    return {
        "step_counters": {name: column.tolist() for name, column in columns.items()},
        "input_shapes": [None if index == UNKNOWN else input_shapes[index] for index in used_shapes.tolist()],
    }
