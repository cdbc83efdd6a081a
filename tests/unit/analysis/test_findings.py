"""Properties of the findings for random traces."""

import json
from dataclasses import replace

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

import gpumem_magic as gm
from gpumem_magic.trace.model import AutogradGraphs, NonAllocatorSample, OomEvent, Phase
from tests.support.helpers import GIB
from tests.support.random_traces import action_lists, build_trace

optional_sizes = st.none() | st.integers(0, 2 * GIB)


@given(action_lists, st.tuples(*[optional_sizes] * 5), st.randoms(use_true_random=True))
def test_findings_are_sorted_and_refer_to_valid_events(actions, sizes, rng):
    trace = build_trace(actions * 3)
    (device,), (requested_bytes, limit_bytes, cap_bytes, context_bytes, other_bytes) = trace.devices, sizes
    events, steps, starts = device.sampled_events.event.tolist(), device.steps, device.phases.start_event
    forward_rows = np.flatnonzero(device.phases.phase[:-1] == Phase.FORWARD)
    ones = np.ones_like(forward_rows)
    non_allocator_bytes = other_bytes and other_bytes + (context_bytes or 0)
    has_own_cap = cap_bytes is not None and rng.random() < 0.5
    categories = np.array(rng.choices(range(8), k=len(device.allocations)), dtype=np.int64)
    device = replace(
        device,
        source="measured",
        total_bytes=16 * GIB,
        limit_bytes=limit_bytes,
        allocator=replace(device.allocator, cap_bytes=cap_bytes, has_own_cap=has_own_cap),
        non_allocator_samples=[
            NonAllocatorSample(0, context_bytes, context_bytes and other_bytes, non_allocator_bytes)
        ],
        oom_events=[OomEvent(rng.choice(events), requested_bytes, None, 1, 1, True)] if requested_bytes else [],
        input_shapes=["", "scalar", "8×10", "8×20", "8×35", "8×900", "8×900, 8"],
        steps=replace(steps, input_shapes=np.array(rng.choices(range(7), k=len(steps)), dtype=np.int64)),
        autograd_graphs=AutogradGraphs(starts[forward_rows], starts[forward_rows + 1], ones, ones),
        allocations=replace(device.allocations, category=categories),
    )
    recording = gm.Recording(replace(trace, devices=[device], error="Error" if requested_bytes else ""))
    findings = json.loads(json.dumps(recording.summary()["findings"]))
    severities = [("error", "warning", "info").index(finding["severity"]) for finding in findings]
    assert severities == sorted(severities)
    assert (0 in severities) == bool(requested_bytes)
    for finding in findings:
        assert finding["event"] in events
        assert (finding["saves_bytes"] or 0) >= 0
