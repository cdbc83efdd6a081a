"""Helpers that many GPU tests share."""

from itertools import groupby

import torch

from gpumem_magic.analysis.device_profile import DeviceProfile

MIB = 1 << 20
GIB = 1 << 30


def allocate_mib(mib, device="cuda"):
    return torch.empty(int(mib * MIB), dtype=torch.uint8, device=device)


def get_profile(recording, device=0) -> DeviceProfile:
    """Statistics from the trace alone. The summary's peaks can come from the counters that tests compare with."""
    return recording.analysis.profiles[device]


def get_device_summary(recording):
    summary = recording.summary()
    assert summary["caveats"] == [], summary["caveats"]
    (device,) = summary["devices"]
    return device


def get_allocator_events():
    """Consecutive frees are sorted, because a discarded graph frees its tensors in no fixed order."""
    entries = [entry for entry in torch.cuda.memory._snapshot()["device_traces"][0] if entry["action"] != "snapshot"]
    runs = groupby(entries, key=lambda entry: entry["action"].partition("_")[0])
    sizes_by_run = [(action, [entry["size"] for entry in run]) for action, run in runs]
    return [(action, sorted(sizes) if action == "free" else sizes) for action, sizes in sizes_by_run]


def get_allocation_count():
    return torch.cuda.memory_stats().get("allocation.all.allocated", 0)
