"""Importing real PyTorch snapshots."""

import copy
import pickle
import sys

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from gpumem_magic import FileError, Recording
from gpumem_magic.builder.trace_builder import TraceBuilder
from gpumem_magic.importers.torch_snapshot.incremental import IncrementalDecoder
from gpumem_magic.sizes import GIB, MIB
from gpumem_magic.trace.model import Category, Phase
from tests.support.importer_files import (
    EDGE_INTEGERS,
    assert_rejected_or_rendered,
    dump_snapshot,
    get_alarm_causes,
    get_memory_stats,
    load_snapshot,
    mutate_bytes,
    render_all_views,
    train_and_dump,
)

KEYWORDS = st.sampled_from(
    ["alloc", "free", "oom", "segment_free", "segment_map", "segment_unmap", "inactive", "<layer>"]
)
FUZZ_VALUES = (
    EDGE_INTEGERS
    | KEYWORDS
    | st.sampled_from([None, True, 1.5, 1 << 63, "", "\x1b\n\ud800", [], {}, [[]], [{}], (0, 1)])
)


@pytest.fixture
def snapshot(snapshots):
    return pickle.loads(snapshots["complete"].content)


def summarize_device(snapshot):
    return Recording(load_snapshot(snapshot)).summary()["devices"][0]


def get_entries(snapshot):
    return snapshot["device_traces"][0]


def get_frames(snapshot):
    blocks = [block for segment in snapshot["segments"] for block in segment["blocks"]]
    return [frame for entry in get_entries(snapshot) + blocks for frame in entry["frames"]]


@pytest.mark.parametrize("name", ["complete", "alloc_frames", "no_frames", "fused", "leak"])
def test_statistics_match_pytorch_counters(snapshots, name):
    recorded, device = snapshots[name], summarize_device(snapshots[name].content)
    assert (device["peak_allocated_bytes"], device["peak_reserved_bytes"], device["end_allocated_bytes"]) == recorded[
        1:4
    ]


@pytest.mark.parametrize("name", ["complete", "alloc_frames", "no_frames", "fused"])
def test_healthy_training_has_steps_and_no_alarm(snapshots, name):
    trace = load_snapshot(snapshots[name].content)
    assert (len(trace.devices[0].steps), get_alarm_causes(trace)) == (4, [])


@pytest.mark.parametrize("name", ["complete", "alloc_frames", "fused"])
def test_categories_are_inferred(snapshots, name):
    allocations, weights_bytes = (
        load_snapshot(snapshots[name].content).devices[0].allocations,
        snapshots[name].weights_bytes,
    )
    bytes_by_category = np.bincount(allocations.category, allocations.requested_bytes)
    assert bytes_by_category[Category.PARAMETERS] == weights_bytes
    assert bytes_by_category[Category.OPTIMIZER] == pytest.approx(2 * weights_bytes, abs=100)
    assert bytes_by_category[Category.GRADIENTS] == pytest.approx(4 * weights_bytes, abs=100)
    assert bytes_by_category[Category.INPUTS] == 4 * 3000 * 700 * 4


def test_layers_and_lines_come_from_user_code(snapshots):
    trace = load_snapshot(snapshots["complete"].content)
    assert any(layer.name.endswith("train_and_dump.importer_files.encode.Linear") for layer in trace.layers)
    assert ("importer_files.py", "encode") in {(line.file, line.text) for line in trace.lines}


def test_all_phases_are_inferred(snapshots):
    assert set(load_snapshot(snapshots["complete"].content).devices[0].phases.phase) == set(Phase)


def test_all_views_render(snapshots):
    assert all(render_all_views(load_snapshot(snapshots["complete"].content)))


def test_leak_is_detected(snapshots):
    assert get_alarm_causes(load_snapshot(snapshots["leak"].content)) == ["leak"]


def test_wrapped_ring_buffer_has_correct_peak(snapshots):
    trace = load_snapshot(snapshots["ring_buffer"].content)
    assert get_memory_stats(trace)[0]["peak_allocated_bytes"] == snapshots["ring_buffer"].peak_allocated_bytes
    assert get_alarm_causes(trace) == []


@pytest.mark.parametrize(
    "settings", ["", "expandable_segments:True", "max_split_size_mb:32,roundup_power2_divisions:4"]
)
def test_random_requests_match_counters_and_live_decoder(gpu, settings):
    @gpu.run
    def recorded():
        import random

        import torch

        torch._C._accelerator_setAllocatorSettings(settings)
        torch.cuda.memory._record_memory_history(context=None)
        random_source, tensors, side_stream = random.Random(1), {}, torch.cuda.Stream()
        for iteration in range(1500):
            tensors[random_source.randrange(40)] = tensor = torch.empty(
                int(2 ** random_source.uniform(8, 26)), dtype=torch.int8, device=0
            )
            if iteration % 50 == 0:
                tensor.record_stream(side_stream)
            if iteration % 400 == 0:
                torch.cuda.empty_cache()
        return dump_snapshot()

    (device,) = load_snapshot(recorded.content).devices
    assert list(get_memory_stats(load_snapshot(recorded.content))[0].values())[::2][:2] == list(recorded[1:3])
    assert device.allocator.settings == settings
    if not settings:
        decoder = IncrementalDecoder(builder := TraceBuilder())
        decoder.sync_with_segments([])
        decoder.decode_entries(get_entries(pickle.loads(recorded.content)))
        for name in ("alloc_event", "free_event", "reuse_event", "size_bytes"):
            assert (getattr(device.allocations, name) == getattr(builder.build_tables().blocks, name)).all()


def test_oom_diagnosis_is_limited_to_evidence(gpu):
    @gpu.with_standin(memory="2G").run
    def recorded():
        import torch

        def request_and_dump(size_bytes):
            with pytest.raises(torch.OutOfMemoryError):
                torch.empty(size_bytes, dtype=torch.int8, device=0)
            return dump_snapshot().content

        torch.cuda.memory._record_memory_history(stacks="python")
        tensor = torch.empty(GIB, dtype=torch.int8, device=0)
        contents = {"full": request_and_dump(GIB), "huge": request_and_dump(3 * GIB)}
        torch.cuda.set_per_process_memory_fraction(0.55)
        contents["capped"] = request_and_dump(300 * MIB)
        tensor[:10].clone()
        return contents | {"survived": dump_snapshot().content}

    assert {name: get_alarm_causes(load_snapshot(content)) for name, content in recorded.items()} == {
        "full": ["working_set_too_big"],
        "huge": ["undetermined"],
        "capped": ["undetermined"],
        "survived": [],
    }
    assert GIB < summarize_device(recorded["full"])["total_bytes"] <= 2 * GIB
    assert summarize_device(recorded["huge"])["total_bytes"] is None


@pytest.fixture
def legacy_snapshot(snapshot):
    """The same history in the format from before PyTorch 2.1."""
    legacy = copy.deepcopy(snapshot)
    del legacy["allocator_settings"], legacy["external_annotations"]
    legacy["device_traces"][0] = [
        {key: entry[key] for key in ("addr", "size", "stream")}
        | {"action": entry["action"].removesuffix("_completed"), "frames": copy.deepcopy(entry["frames"])}
        for entry in get_entries(legacy)
        if entry["action"] != "free_requested"
    ]
    for segment in legacy["segments"]:
        del segment["is_expandable"], segment["segment_pool_id"]
        for block in segment["blocks"]:
            history_entry = {
                "addr": block.pop("address"),
                "real_size": block.pop("requested_size"),
                "frames": block.pop("frames"),
            }
            block["history"] = [history_entry]
    return legacy


def test_legacy_format_has_same_statistics(snapshot, legacy_snapshot):
    assert get_memory_stats(load_snapshot(pickle.dumps(legacy_snapshot, 2))) == get_memory_stats(
        load_snapshot(snapshot)
    )


def test_segment_list_gives_final_state(snapshot, legacy_snapshot):
    trace = load_snapshot(legacy_snapshot["segments"])
    assert (
        get_memory_stats(trace)[0]["peak_allocated_bytes"]
        == get_memory_stats(load_snapshot(snapshot))[0]["end_allocated_bytes"]
    )
    assert {Category.PARAMETERS, Category.OPTIMIZER} <= set(trace.devices[0].allocations.category)
    assert "no history" in trace.warnings[0]
    render_all_views(trace)


def test_metadata_and_private_pools_are_kept(gpu):
    @gpu.run
    def recorded():
        import torch

        torch.cuda.memory._record_memory_history(context=None)
        torch.cuda.memory._set_memory_metadata("warm.up")
        with torch.cuda.use_mem_pool(_pool := torch.cuda.MemPool()):
            _tensor = torch.empty(MIB, device=0)
        return dump_snapshot()

    trace = load_snapshot(recorded.content)
    assert trace.devices[0].allocator.has_private_pools
    assert summarize_device(recorded.content)["at_peak"]["by_layer"]["warm_up"] == 4 * MIB


def test_profiler_snapshot_keeps_categories_and_modules(gpu):
    @gpu.run
    def recorded():
        import torch
        from torch.cuda._memory_viz import _profile_to_snapshot

        options = {"profile_memory": True, "record_shapes": True, "with_stack": True}
        with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU], **options) as profile:
            weights_bytes = train_and_dump(context=None).weights_bytes
        return pickle.dumps(_profile_to_snapshot(profile)), weights_bytes

    at_peak = summarize_device(recorded[0])["at_peak"]
    assert at_peak["by_category"]["parameters"] == pytest.approx(recorded[1], rel=0.001)
    assert any("Net_0" in layer for layer in at_peak["by_layer"])
    assert any("made from a profile" in warning for warning in load_snapshot(recorded[0]).warnings)


def test_unknown_action_is_skipped_with_warning(snapshot):
    before = get_memory_stats(load_snapshot(snapshot))
    get_entries(snapshot).insert(5, {"action": "teleport"})
    assert get_memory_stats(load_snapshot(snapshot)) == before
    assert any("unknown action" in warning for warning in load_snapshot(snapshot).warnings)


@pytest.mark.parametrize("directory", ["/home/zelda/work", "C:\\Users\\zelda\\work", "\\\\zelda\\share", "/mnt/zelda"])
def test_directories_and_user_names_are_removed(snapshot, directory):
    for frame in get_frames(snapshot):
        if frame["filename"] == train_and_dump.__code__.co_filename:
            frame["filename"] = f"{directory}/{'net' if directory.startswith('/mnt') else 'zelda_net'}.py"
    trace = load_snapshot(snapshot)
    assert any(line.file.endswith("net.py") for line in trace.lines)
    assert "zelda" not in repr(trace)


def test_files_named_in_frames_are_not_opened(snapshot, tmp_path):
    secret_path, opened_paths = tmp_path / "secret.py", []
    secret_path.write_text("classified\n" * 200)
    for frame in get_frames(snapshot):
        frame["filename"] = str(secret_path)
    sys.addaudithook(
        lambda event, details: event == "open" and details[0] == str(secret_path) and opened_paths.append(1)
    )
    assert "classified" not in repr(load_snapshot(snapshot))
    assert not opened_paths


def test_self_referencing_snapshot_is_rejected(snapshot):
    snapshot["device_traces"][0][0]["size"] = snapshot
    with pytest.raises(FileError, match="damaged"):
        load_snapshot(snapshot)


@given(st.data())
def test_truncated_snapshot_is_rejected(snapshots, data):
    content = snapshots["complete"].content
    with pytest.raises(FileError, match="truncated"):
        load_snapshot(content[: data.draw(st.integers(2, len(content) - 1))])


@given(st.data())
def test_mutated_bytes_are_handled(snapshots, data):
    assert_rejected_or_rendered(load_snapshot, mutate_bytes(data, snapshots["ring_buffer"].content))


@given(st.data())
def test_mutated_structure_is_handled(snapshots, data):
    snapshot = pickle.loads(snapshots["ring_buffer"].content)
    random_source = data.draw(st.randoms(use_true_random=True))
    for _ in range(data.draw(st.integers(1, 4))):
        parent, key = snapshot, random_source.choice([*snapshot, "segments", "device_traces"])
        while isinstance(child := parent[key], (dict, list)) and child and random_source.random() < 0.93:
            parent, key = child, random_source.choice(list(child) if isinstance(child, dict) else range(len(child)))
        if parent is not snapshot and random_source.random() < 0.2:
            del parent[key]
        else:
            same_type_values = {int: EDGE_INTEGERS, str: KEYWORDS}.get(type(child), FUZZ_VALUES)
            parent[key] = copy.deepcopy(data.draw(same_type_values | FUZZ_VALUES))
    assert_rejected_or_rendered(load_snapshot, snapshot)
