"""Compares the caching allocator model with PyTorch's allocator on the same random requests."""

import os
import random
from bisect import bisect_right

import pytest
import torch

import gpumem_magic as gm
from gpumem_magic.allocators.caching import CachingAllocator
from gpumem_magic.allocators.driver import Driver
from gpumem_magic.allocators.settings import parse_settings
from gpumem_magic.importers.torch_snapshot.incremental import parse_allocator_settings
from tests.support.helpers import MIB, get_profile
from tests.support.reruns import set_allocator_settings

GPU_BYTES, CONTEXT_BYTES = 1024 * MIB, 300 * MIB
CAP = "per_process_memory_fraction:0.6"
SETTINGS = [
    "",
    CAP,
    "max_split_size_mb:24",
    f"max_split_size_mb:64,max_non_split_rounding_mb:40,{CAP}",
    "large_segment_size_mb:32",
    "roundup_power2_divisions:4",
    "roundup_power2_divisions:[4:2,16:8,>:4]",
    "garbage_collection_threshold:0.5",
    f"garbage_collection_threshold:0.5,{CAP}",
    f"garbage_collection_threshold:0.7,max_split_size_mb:32,{CAP}",
    "expandable_segments:True",
    f"expandable_segments:True,garbage_collection_threshold:0.5,roundup_power2_divisions:2,{CAP}",
    "expandable_segments:True,max_split_size_mb:40",
]
if torch.__version__ >= "2.16":
    SETTINGS += [
        "large_segment_size_mb:48,max_split_size_mb:48MB",
        "roundup_power2_divisions:[>:4]",
        "expandable_segments:True,expandable_segments_reserve:1.0",
        "expandable_segments:True,expandable_segments_reserve:2G,expandable_segments_reserve_by_class:[a:2G,b:0.5]",
    ]
SEED_COUNT = int(os.environ.get("GPUMEM_SEEDS", "3"))


def run_random_operations(seed):
    """Return each operation with its resulting address, and the allocated and reserved bytes after it."""
    rng, live_blocks, log = random.Random(seed), [], []
    streams = [torch.cuda.default_stream(), torch.cuda.Stream()]
    for _ in range(1500):
        action, address = rng.random(), None
        if action < 0.01:
            operation = ("empty",)
            torch.cuda.empty_cache()
        elif action < 0.47 and live_blocks:
            operation = ("free", rng.randrange(len(live_blocks)))
            del live_blocks[operation[1]]
        else:
            size_bytes = rng.choice([3 * MIB, 30 * MIB, MIB // 4, *(int(2 ** rng.uniform(n, 27)) for n in (0, 19))])
            operation = ("allocate", size_bytes, int(rng.random() < 0.2))
            try:
                with torch.cuda.stream(streams[operation[2]]):
                    live_blocks.append(torch.empty(size_bytes, dtype=torch.uint8, device="cuda"))
                address = live_blocks[-1].data_ptr()
            except torch.OutOfMemoryError:
                pass
        stats = torch.cuda.memory_stats_as_nested_dict()
        log.append(
            (operation, address, *(stats[f"{kind}_bytes"]["all"]["current"] for kind in ("allocated", "reserved")))
        )
    return log


def record_real_runs(settings_text, seeds):
    set_allocator_settings(settings_text)
    runs = []
    for seed in seeds:
        with gm.record() as recording:
            log = run_random_operations(seed)
        torch.cuda.empty_cache()
        runs.append((log, get_profile(recording).device.segments))
    return runs, parse_allocator_settings(torch.cuda.memory._snapshot())


class AddressLoggingDriver(Driver):
    def __init__(self, *arguments, **options):
        super().__init__(*arguments, **options)
        self.starts = []

    def assign_address(self, size_bytes):
        self.starts = sorted([*self.starts, address := super().assign_address(size_bytes)])
        return address


def count_matching_operations(settings, log, recorded_segments):
    """The model assigns its own addresses, so each segment must keep a constant offset from the real ones."""
    driver, live_blocks, offsets = (
        AddressLoggingDriver(GPU_BYTES - CONTEXT_BYTES, recorded_segments=recorded_segments),
        [],
        {},
    )
    model = CachingAllocator(driver, settings, GPU_BYTES)
    for count, ((kind, *arguments), address, *counters) in enumerate(log):
        if kind == "empty":
            model.empty_cache()
        elif kind == "free":
            model.free(live_blocks.pop(*arguments))
        elif block := model.allocate(*arguments):
            live_blocks.append(block)
            offset = block[0] - (address or 0)
            if offsets.setdefault(driver.starts[bisect_right(driver.starts, block[0]) - 1], offset) != offset:
                return count
        if [sum(live_block[1] for live_block in live_blocks), driver.reserved_bytes] != counters:
            return count
    return len(log)


@pytest.mark.parametrize("settings_text", SETTINGS)
@pytest.mark.parametrize("seeds", [range(1), pytest.param(range(1, SEED_COUNT), marks=pytest.mark.exhaustive)], ids=str)
def test_addresses_ooms_and_counters_match_pytorch(gpu, settings_text, seeds):
    machine = gpu.with_standin(memory=GPU_BYTES, context=CONTEXT_BYTES)
    runs, real_settings = machine.run(lambda: record_real_runs(settings_text, seeds))
    settings = parse_settings(settings_text)
    sizes = [3 << power for power in range(36)]
    assert list(map(settings.round_size, sizes)) == list(map(real_settings.round_size, sizes))
    for log, segments in runs:
        assert any(operation[0] == "allocate" and not address for operation, address, *_ in log)
        # The tie-breaking rule depends on PyTorch's version.
        assert max(count_matching_operations(settings, log, order) for order in (None, segments)) == len(log)
