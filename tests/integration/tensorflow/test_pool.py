"""Regions, chunks and OOM events, compared with the BFC allocator's own statistics."""

import os
import random
from types import SimpleNamespace

import numpy as np
import pytest

import gpumem_magic as gm
from gpumem_magic.analysis.fragmentation import compute_free_block_stats
from gpumem_magic.report.headline import Headline
from tests.support import keras_workloads as workloads
from tests.support.helpers import GIB, MIB, allocate_mib, get_device_summary, get_profile
from tests.support.keras_workloads import allocate_chunk, get_memory_info, import_tensorflow
from tests.support.tensorflow_results import list_blocks, read_last_memory_dump


def allocate_and_free_randomly(tensors, seed, operation_count, max_mib=60):
    rng = random.Random(seed)
    for _ in range(operation_count):
        if tensors and rng.random() < 0.47:
            del tensors[rng.randrange(len(tensors))]
        else:
            tensors.append(allocate_chunk(rng.choice([0.01, 1, max_mib]) * rng.uniform(0.1, 1)))


def collect_event_stats():
    """Return a list that receives each event's (allocated bytes, fragmentation), parsed with TensorFlow's schema."""
    from tensorflow.tsl.profiler.protobuf.xplane_pb2 import XSpace

    from gpumem_magic.backends.tensorflow import profiler

    event_stats, original_parse_xspace = [], profiler.parse_xspace

    def parse_and_collect(content):
        (plane,) = (plane for plane in XSpace.FromString(content).planes if plane.name == "/host:CPU")
        rows = []
        for line in plane.lines:
            for event in line.events:
                stats = {plane.stat_metadata[stat.metadata_id].name: stat for stat in event.stats}
                if "addr" in stats and plane.stat_metadata[stats["allocator_name"].ref_value].name == "GPU_0_bfc":
                    time_ps = 1000 * line.timestamp_ns + event.offset_ps
                    rows.append((time_ps, stats["bytes_allocated"].int64_value, stats["fragmentation"].double_value))
        event_stats.extend(row[1:] for row in sorted(rows))
        return original_parse_xspace(content)

    profiler.parse_xspace = parse_and_collect
    return event_stats


@pytest.mark.parametrize("allows_growth", [pytest.param(False, marks=pytest.mark.exhaustive), True])
def test_fragmentation_matches_allocator_at_every_event(tf_gpu, allows_growth):
    @tf_gpu.with_variables(TF_FORCE_GPU_ALLOW_GROWTH=str(allows_growth).lower()).run
    def result():
        import keras

        from gpumem_magic.backends.tensorflow import event_collector

        event_collector.EVENTS_PER_READ = 500
        tensors, event_stats = [], collect_event_stats()
        allocate_and_free_randomly(tensors, seed=1, operation_count=200)
        model, batch_size = workloads.build_dense(keras)
        with gm.record() as recording:
            allocate_and_free_randomly(tensors, seed=2, operation_count=600, max_mib=200)
            for mode in ("xla", "function"):
                workloads.make_trainer(keras, model, batch_size, mode)[0](2)
        profile = get_profile(recording)
        free_blocks = compute_free_block_stats(profile.device, profile.timeline.event[1:])
        fragmentation = 1 - free_blocks.largest_bytes / free_blocks.free_bytes
        return profile.timeline.allocated_bytes[1:], fragmentation, np.array(event_stats), recording.summary()

    allocated_bytes, fragmentation, expected, summary = result
    assert summary["caveats"] == []
    assert len(expected) > 1000
    assert (allocated_bytes == expected[:, 0]).all()
    np.testing.assert_allclose(fragmentation, expected[:, 1], atol=2e-6)


@pytest.mark.parametrize("allows_growth", [False, True])
def test_memory_growth_setting_is_reported(tf_gpu, allows_growth):
    @tf_gpu.with_variables(TF_FORCE_GPU_ALLOW_GROWTH=str(allows_growth).lower()).run
    def result():
        with gm.record() as recording:
            allocate_and_free_randomly([], seed=2, operation_count=200, max_mib=200)
        return get_device_summary(recording), len(get_profile(recording).device.segments), repr(recording)

    summary, region_count, text = result
    assert (region_count > 4) == allows_growth
    assert summary["allocator_settings"] == f"memory growth {'on' if allows_growth else 'off'}"
    assert ("unused pool" in text) == ("reserved up front" in text) != allows_growth


@pytest.mark.parametrize("allows_growth", [False, True])
def test_state_at_oom_matches_memory_dump(tf_gpu, tmp_path, allows_growth):
    dump_prefix = tmp_path / "dump"
    variables = {"TF_FORCE_GPU_ALLOW_GROWTH": str(allows_growth).lower(), "TF_BFC_MEMORY_DUMP": str(dump_prefix)}

    @tf_gpu.with_standin(memory="2G").with_variables(**variables).run
    def result():
        tf, tensors = import_tensorflow(disable_oom_retry=True), []
        with pytest.raises(tf.errors.ResourceExhaustedError), gm.record() as recording:  # noqa: PT012
            allocate_and_free_randomly(tensors, seed=3, operation_count=150)
            allocate_chunk(400)  # with growth, this leaves an empty region, which the pool then releases
            allocate_chunk(700)
            allocate_chunk(1400)
        state = get_profile(recording).focus
        actual = (list_blocks(state), state.cached_bytes, state.largest_free_block_bytes)
        return actual, read_last_memory_dump(dump_prefix), get_device_summary(recording)["failures"]

    actual, (expected_blocks, free_sizes), (oom,) = result
    assert actual == (expected_blocks, sum(free_sizes), max(free_sizes))
    assert (oom["requested_bytes"], oom["op"], oom["fatal"]) == (1400 * MIB, "Empty", True)


def record_training_oom(tf_gpu, mode):
    @tf_gpu.with_standin(memory="2G").run
    def result():
        tf = import_tensorflow(disable_oom_retry=True)
        import keras

        layers = [keras.layers.Dense(64), keras.layers.Dense(1 << 17, "tanh", name="huge"), keras.layers.Dense(10)]
        model = keras.Sequential([keras.Input((8,)), *layers])
        train, _ = workloads.make_trainer(keras, model, 4096, mode)
        with pytest.raises(tf.errors.ResourceExhaustedError) as raised, gm.record() as recording:
            train(1)
        headline = Headline.from_profile(get_profile(recording))
        return get_device_summary(recording)["failures"], raised.value.message, f"{headline.sentence} {headline.detail}"

    (oom,), error_message, headline_text = result
    assert oom["fatal"]
    assert oom["line"].startswith("tests/support/keras_workloads.py")
    return oom, error_message, headline_text


@pytest.mark.parametrize("mode", ["fit", "eager"])
def test_oom_has_size_op_and_layer(tf_gpu, mode):
    oom, _, headline_text = record_training_oom(tf_gpu, mode)
    assert (oom["requested_bytes"], oom["layer"], oom["phase"]) == (2 * GIB, "model.huge", "forward")
    assert oom["op"].endswith("MatMul")
    assert "2.00 GiB requested in the forward pass of model.huge, step 1" in headline_text


def test_xla_oom_is_split_by_layer(tf_gpu):
    oom, error_message, headline_text = record_training_oom(tf_gpu, "xla")
    assert f"allocate {oom['requested_bytes'] / GIB:.2f}GiB" in error_message
    assert "one block for the whole compiled step" in headline_text
    assert "% for model.huge" in headline_text


@pytest.mark.parametrize("is_graph", [False, True])
def test_elementwise_oom_size_is_inferred(tf_gpu, is_graph):
    @tf_gpu.with_standin(memory="2G").run
    def result():
        tf = import_tensorflow(disable_oom_retry=True)

        def fill_and_square(size_mib):
            operand = tf.fill((size_mib, 1024, 256), 1.0)
            return operand, tf.square(operand)

        with gm.record() as recording, pytest.raises(tf.errors.ResourceExhaustedError, match="failed to allocate"):
            (tf.function(fill_and_square) if is_graph else fill_and_square)(tf.constant(900))
        return get_device_summary(recording)["failures"], get_profile(recording).device.oom_events[0].is_size_inferred

    (oom,), is_size_inferred = result
    assert (oom["requested_bytes"], oom["op"], oom["fatal"]) == (900 * MIB, "Square", False)
    assert is_size_inferred


@pytest.fixture(scope="module")
def graph_oom(tf_gpu, tmp_path_factory):
    """An OOM in a graph, while TF_BFC_MEMORY_DUMP names a directory that does not exist."""
    dump_prefix = tmp_path_factory.mktemp("dumps") / "missing" / "dump"

    @tf_gpu.with_standin(memory="2G").with_variables(TF_BFC_MEMORY_DUMP=str(dump_prefix)).run
    def result():
        import keras

        tf = import_tensorflow(disable_oom_retry=True)
        model = keras.Sequential([keras.Input((8,)), keras.layers.Dense(1 << 16, name="wide")])

        @tf.function
        def forward(x):
            return model(x)

        with pytest.raises(tf.errors.ResourceExhaustedError) as raised, gm.record() as recording:
            forward(tf.zeros((1 << 14, 8)))
        return SimpleNamespace(report_text=repr(recording), error_message=str(raised.value))

    return result


def test_oom_is_reported_with_missing_dump_directory(graph_oom):
    assert "4.00 GiB requested in the forward pass of model.wide" in graph_oom.report_text


def test_oom_error_omits_wrapper_frames(graph_oom):
    assert "defined at" in graph_oom.error_message
    assert "gpumem_magic/" not in graph_oom.error_message


def test_totals_are_exact_without_memory_map(tf_gpu):
    @tf_gpu.run
    def result():
        import keras

        from gpumem_magic.backends.tensorflow import private

        private._RECORD_MEMORY_MAP = "missing_symbol"
        tensors, event_stats = [], collect_event_stats()
        allocate_and_free_randomly(tensors, seed=4, operation_count=100)
        model, batch_size = workloads.build_dense(keras)
        with gm.record() as recording:
            allocate_and_free_randomly(tensors, seed=5, operation_count=200)
            tensors.clear()
            workloads.make_trainer(keras, model, batch_size, "function")[0](1)
        return get_profile(recording).timeline.allocated_bytes[1:].tolist(), event_stats, recording.summary()["caveats"]

    allocated_bytes, event_stats, (warning,) = result
    assert allocated_bytes == [expected_bytes for expected_bytes, _ in event_stats]
    assert "the fragmentation chart is a model" in warning


def test_two_gpus_are_separate_devices(tf_gpu):
    @tf_gpu.with_standin(gpus=2, memory="4G,8G", name="Small,Large").run
    def result():
        tf = import_tensorflow()
        with gm.record() as recording:
            for index, size_mib in enumerate((30, 70)):
                with tf.device(f"GPU:{index}"):
                    allocate_chunk(size_mib)
        return recording.summary()["devices"], [get_memory_info(f"GPU:{index}")["peak"] for index in range(2)]

    devices, expected_peaks = result
    assert [(device["device"], device["card"], device["total_bytes"]) for device in devices] == [
        ("GPU:0", "Small", 4 * GIB),
        ("GPU:1", "Large", 8 * GIB),
    ]
    assert [device["at_peak"]["allocated_bytes"] for device in devices] == expected_peaks


@pytest.fixture(scope="module")
def two_framework_run(gpu, tmp_path_factory):
    path = tmp_path_factory.mktemp("two_frameworks") / "run.gpumem"

    @gpu.with_standin(other="1G").run
    def result():
        import torch

        with gm.record() as recording:
            net = torch.nn.Linear(1024, 1024).cuda()
            tensor = allocate_mib(100)
            import keras

            model, batch_size = workloads.build_dense(keras)
            workloads.make_trainer(keras, model, batch_size, "function")[0](1)
            del net, tensor
        recording.save(path)
        return SimpleNamespace(
            path=path,
            summary=recording.summary(),
            expected_peaks=[torch.cuda.max_memory_allocated(), get_memory_info()["peak"]],
            bar_bytes={part.label: part.size_bytes for part in Headline.from_profile(get_profile(recording)).parts},
        )

    return result


def test_two_frameworks_share_one_recording(two_framework_run):
    summary = two_framework_run.summary
    assert (summary["framework"], summary["caveats"]) == ("pytorch+tensorflow", [])
    assert [device["at_peak"]["allocated_bytes"] for device in summary["devices"]] == two_framework_run.expected_peaks
    assert "model.wide" in summary["devices"][1]["at_peak"]["by_layer"]


def test_other_frameworks_pool_is_not_cuda_context(two_framework_run):
    bar_bytes = two_framework_run.bar_bytes
    assert bar_bytes["reserved by GPU:0"] == two_framework_run.summary["devices"][1]["peak_reserved_bytes"]
    assert abs(bar_bytes["CUDA context"] - 300 * MIB) < 2 * MIB


def test_two_framework_recording_round_trips(two_framework_run):
    assert gm.load(two_framework_run.path).summary() == two_framework_run.summary


@pytest.mark.parametrize("mode", [pytest.param("fit", marks=pytest.mark.exhaustive), "eager"])
def test_cpu_estimate_is_near_gpu_peak(tf_gpu, mode):
    def record_training():
        with gm.record() as recording:
            import keras

            model, _ = workloads.build_dense(keras)
            workloads.make_trainer(keras, model, 1024, mode)[0](2)
        return recording.summary(), repr(recording), "TF_CPU_ALLOCATOR_USE_BFC" in os.environ

    estimate, text, is_variable_still_set = tf_gpu.without_gpu().run(record_training)
    (estimated_device,), (measured_device,) = estimate["devices"], tf_gpu.run(record_training)[0]["devices"]
    assert (estimate["source"], estimate["caveats"], is_variable_still_set) == ("estimated", [], False)
    assert "Estimate: no GPU was found" in text
    assert estimated_device["steps"] == 2
    assert estimated_device["peak_allocated_bytes"] == pytest.approx(measured_device["peak_allocated_bytes"], rel=0.25)
    assert estimated_device["at_peak"]["by_layer"][""] < 0.1 * estimated_device["peak_allocated_bytes"]
