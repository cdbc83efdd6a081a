"""The recording's use of TensorFlow's profiler: sharing it with the user's code, and bounding its memory."""

import os
from pathlib import Path
from types import SimpleNamespace

import psutil
import pytest

import gpumem_magic as gm
from gpumem_magic.importers.xplane.xspace import parse_xspace
from tests.support import keras_workloads as workloads
from tests.support.helpers import MIB, get_profile
from tests.support.keras_workloads import allocate_chunk, get_memory_info, import_tensorflow


def read_planes(path):
    from tensorflow.tsl.profiler.protobuf.xplane_pb2 import XSpace

    return XSpace.FromString(path.read_bytes()).planes


def list_event_names(log_directory):
    (path,) = log_directory.rglob("*.xplane.pb")
    return [
        plane.event_metadata[event.metadata_id].name
        for plane in read_planes(path)
        for line in plane.lines
        for event in line.events
    ]


@pytest.fixture(scope="module")
def tensorboard_run(tf_gpu, tmp_path_factory):
    log_directory = tmp_path_factory.mktemp("tensorboard")

    @tf_gpu.run
    def result():
        import keras

        model, batch_size = workloads.build_dense(keras)
        train, _ = workloads.make_trainer(keras, model, batch_size, "fit")
        with gm.record() as recording:
            train(6, callbacks=[keras.callbacks.TensorBoard(log_directory, profile_batch=(1, 2), write_graph=False)])
        profile = get_profile(recording)
        blocks, last_peak_event = profile.device.allocations, profile.device.steps.peak_event[-1]
        is_live = (blocks.alloc_event <= last_peak_event) & (last_peak_event < blocks.free_event)
        return SimpleNamespace(
            summary=recording.summary(),
            peak_bytes=profile.peak.allocated_bytes,
            expected_peak_bytes=get_memory_info()["peak"],
            event_names=list_event_names(log_directory),
            layer_fraction=blocks.size_bytes[is_live & (blocks.layer > 0)].sum() / blocks.size_bytes[is_live].sum(),
        )

    return result


def test_tensorboard_profile_is_unaffected(tensorboard_run):
    assert tensorboard_run.event_names.count("MemoryAllocation") > 100
    assert not any("gpumem" in name for name in tensorboard_run.event_names)


def test_recording_resumes_after_tensorboard_profile(tensorboard_run):
    (warning,) = tensorboard_run.summary["caveats"]
    assert "your own TensorFlow profiler" in warning
    assert tensorboard_run.summary["devices"][0]["steps"] == 6
    assert tensorboard_run.peak_bytes == tensorboard_run.expected_peak_bytes
    assert tensorboard_run.layer_fraction > 0.9


def test_layers_are_polled_under_user_profiler(tf_gpu, tmp_path):
    @tf_gpu.run
    def result():
        import keras

        tf = import_tensorflow()
        model, batch_size = workloads.build_dense(keras)
        train, _ = workloads.make_trainer(keras, model, batch_size, "eager")
        tf.profiler.experimental.start(str(tmp_path))
        with gm.record() as recording:
            train(2)
        tf.profiler.experimental.stop()
        return recording.summary(), get_memory_info(), list_event_names(tmp_path)

    summary, memory_info, event_names = result
    (device,) = summary["devices"]
    assert "only polled" in summary["caveats"][0]
    assert device["at_peak"]["allocated_bytes"] == memory_info["peak"]
    assert device["end_allocated_bytes"] == memory_info["current"]
    assert device["steps"] == 2
    assert device["at_peak"]["by_layer"]["model.inner.wider"] >= 4 * 4096 * 2048
    assert event_names.count("MemoryAllocation") > 100


@pytest.mark.parametrize("loops_in_graph", [False, True])
def test_profiler_host_memory_is_bounded(tf_gpu, loops_in_graph):
    """Without a bound, these 1.5 million events take over 2 GiB."""

    @tf_gpu.with_standin().run
    def result():
        import resource

        tf = import_tensorflow()

        def run_step(x):
            for _ in range(25):
                x = tf.transpose(tf.concat([x, x], 0))[:, :64]
            return x

        @tf.function
        def run_loop(x):
            return tf.while_loop(
                lambda index, _: index < 3000, lambda index, x: (index + 1, run_step(x)), (0, x), parallel_iterations=1
            )[1]

        run_graph_step, x = tf.function(run_step), tf.zeros((64, 64))
        run_graph_step(x)
        baseline_bytes = psutil.Process().memory_info().rss
        with gm.record(full=True) as recording:
            for _ in range(1 if loops_in_graph else 3000):
                (run_loop if loops_in_graph else run_graph_step)(x)
            allocate_chunk(10)
        growth_bytes = 1024 * resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - baseline_bytes
        profile = get_profile(recording)
        return growth_bytes, profile.peak.allocated_bytes, get_memory_info()["peak"], int(profile.timeline.event[-1])

    growth_bytes, peak_bytes, expected_peak_bytes, event_count = result
    assert event_count > 50_000
    assert peak_bytes == expected_peak_bytes
    assert growth_bytes < 700 * MIB


@pytest.mark.needs_corpus
def test_parser_matches_tensorflow_schema_on_corpus():
    paths = list(Path(os.environ.get("GPUMEM_CORPUS", "/nonexistent")).rglob("*.xplane.pb"))
    if not paths:
        pytest.skip("GPUMEM_CORPUS has no profiles")
    for path in paths:
        (plane,) = (plane for plane in read_planes(path) if plane.name == "/host:CPU")
        stats = (stat for line in plane.lines for event in line.events for stat in event.stats)
        address_stats = (stat for stat in stats if plane.stat_metadata[stat.metadata_id].name == "addr")
        expected_addresses = sorted(stat.int64_value or stat.uint64_value for stat in address_stats)
        assert sorted(event[3] for event in parse_xspace(path.read_bytes()).events) == expected_addresses
