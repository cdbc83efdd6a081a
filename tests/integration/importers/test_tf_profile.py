"""Importing real TensorFlow profiles."""

import importlib.util
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from gpumem_magic import FileError, Recording
from gpumem_magic.importers.xplane.importer import is_profile, read_profile
from gpumem_magic.importers.xplane.proto_schema import compile_schema
from gpumem_magic.importers.xplane.xspace import _get_message_class
from gpumem_magic.sizes import MIB
from tests.support.importer_files import (
    EDGE_INTEGERS,
    RecordedFile,
    assert_export_round_trips,
    assert_pytorch_reads_export,
    assert_rejected_or_rendered,
    get_alarm_causes,
    get_memory_stats,
    mutate_bytes,
    render_all_views,
)

# Protobuf preserves the fields that this schema omits.
SPACE = compile_schema(
    {
        "Space": ["1 planes Plane*"],
        "Plane": ["3 lines Line*"],
        "Line": ["4 events Event*"],
        "Event": ["2 offset_ps int64", "4 stats Stat*"],
        "Stat": ["3 natural uint64", "4 whole int64"],
    }
)("Space")


@pytest.fixture(scope="module")
def profiles(tf_gpu):
    """Each has TensorFlow's own peak."""
    if not importlib.util.find_spec("tensorflow"):
        pytest.skip("TensorFlow is not installed")

    @tf_gpu.with_standin(gpus=2).run
    def recorded_files():
        import keras
        import numpy as np
        import tensorflow as tf

        def record_profile(job):
            tf.config.experimental.reset_memory_stats("GPU:0")
            with tempfile.TemporaryDirectory() as directory:
                with tf.profiler.experimental.Profile(directory):
                    job()
                content = next(Path(directory).rglob("*.xplane.pb")).read_bytes()
            return RecordedFile(content, tf.config.experimental.get_memory_info("GPU:0")["peak"])

        def allocate_on_both_gpus():
            for name, length in (("GPU:0", 1 << 20), ("GPU:1", 1 << 22)):
                with tf.device(name):
                    tf.raw_ops.Empty(shape=[length], dtype=tf.float32)

        recorded = {"idle": record_profile(lambda: None), "two_gpus": record_profile(allocate_on_both_gpus)}
        for name, is_compiled in (("graph", False), ("xla", True)):
            layers = [keras.layers.Dense(512, "relu", name="fc1"), keras.layers.Dense(512, "relu", name="fc2")]
            model = keras.Sequential([keras.Input((64,)), *layers, keras.layers.Dense(4, name="head")], name="net")
            model.compile("adam", "mse", jit_compile=is_compiled)
            data = np.zeros((5 * 1024, 64), "f"), np.zeros((5 * 1024, 4), "f")
            model.fit(*data, batch_size=1024, verbose=0)
            recorded[name] = record_profile(lambda: model.fit(*data, batch_size=1024, verbose=0))  # noqa: B023

        model = keras.Sequential([keras.Input((32, 32, 3)), keras.layers.Conv2D(32, 3), keras.layers.Dense(3)])
        model.compile("adam", "mse", jit_compile=False)
        with tempfile.TemporaryDirectory() as directory:
            data = np.zeros((640, 32, 32, 3), "f"), np.zeros((640, 30, 30, 3), "f")
            callback = keras.callbacks.TensorBoard(directory, write_graph=False, profile_batch=(2, 8))
            model.fit(*data, batch_size=64, verbose=0, callbacks=[callback])
            recorded["callback"] = RecordedFile(
                max((path.read_bytes() for path in Path(directory).rglob("*.xplane.pb")), key=len), 0
            )
        return recorded

    return recorded_files


@pytest.fixture(scope="module", params=["graph", "xla"])
def training_profile(profiles, request):
    return profiles[request.param]


@pytest.fixture(scope="module")
def trace(training_profile):
    return read_profile(training_profile.content)


@pytest.fixture(scope="module")
def device(trace):
    (device,) = Recording(trace).summary()["devices"]
    return device


def test_profile_is_detected(training_profile):
    assert is_profile(training_profile.content[:64])


def test_peak_matches_tensorflow_counter(training_profile, device):
    assert device["peak_allocated_bytes"] == training_profile.peak_allocated_bytes


def test_steps_are_inferred(device):
    assert device["steps"] == 5


def test_layers_and_activations_are_inferred(device):
    assert any(layer.startswith("net") and "fc" in layer for layer in device["at_peak"]["by_layer"])
    assert device["at_peak"]["by_category"]["activations"] >= 2 * MIB


def test_healthy_training_has_no_alarm(trace):
    assert get_alarm_causes(trace) == []


def test_all_views_render(trace):
    assert all(render_all_views(trace))


def test_xla_export_keeps_statistics_and_layers(profiles):
    assert_export_round_trips(read_profile(profiles["xla"].content))


def test_pytorch_tools_read_xla_export(profiles):
    assert_pytorch_reads_export(read_profile(profiles["xla"].content))


def test_tensorboard_batches_2_to_8_are_seven_steps(profiles):
    assert len(read_profile(profiles["callback"].content).devices[0].steps) == 7


@pytest.mark.parametrize(("vendor", "has_verdicts"), [("Nvidia", True), ("AMD", False)])
def test_only_nvidia_profiles_get_nvidia_verdicts(profiles, vendor, has_verdicts):
    space = _get_message_class("Space")()
    plane = space.planes.add(name="/device:GPU:0")
    plane.stat_names.add(key=1).value.name = b"device_vendor"
    plane.stats.add(metadata_id=1, text=vendor)
    trace = read_profile(profiles["graph"].content + space.SerializeToString())
    assert bool(Recording(trace).summary()["devices"][0]["cards"]) == has_verdicts


def test_each_gpu_is_a_device(profiles):
    first, second = get_memory_stats(read_profile(profiles["two_gpus"].content))
    assert first["peak_allocated_bytes"] == profiles["two_gpus"].peak_allocated_bytes
    assert second["peak_allocated_bytes"] >= 16 * MIB


def test_missing_memory_events_are_explained(profiles):
    with pytest.raises(FileError, match=r"no GPU memory events.*host_tracer_level"):
        read_profile(profiles["idle"].content)


@pytest.mark.parametrize("content", [b"", b"\n\n# notes", b"\x80\x04N."])
def test_other_content_is_not_a_profile(content):
    assert not is_profile(content)
    with pytest.raises(FileError, match="not a TensorFlow profile"):
        read_profile(content)


def test_loading_imports_no_framework(profiles, snapshots, tmp_path):
    (tmp_path / "profile").write_bytes(profiles["xla"].content)
    (tmp_path / "snapshot").write_bytes(snapshots["complete"].content)
    script = """
import sys
import gpumem_magic.sharing.snapshot_export
for path in sys.argv[1:]:
    str(gpumem_magic.load(path))
print(sorted({"torch", "tensorflow", "keras"} & sys.modules.keys()))
"""
    command = [sys.executable, "-c", script, tmp_path / "profile", tmp_path / "snapshot"]
    assert subprocess.check_output(command, text=True).strip() == "[]"


@given(st.data())
def test_truncated_profile_is_handled(profiles, data):
    content = profiles["graph"].content
    assert_rejected_or_rendered(read_profile, content[: data.draw(st.integers(0, len(content) - 1))])


@settings(max_examples=40)
@given(st.data(), st.sampled_from(["graph", "xla"]))
def test_mutated_bytes_are_handled(profiles, data, name):
    assert_rejected_or_rendered(read_profile, mutate_bytes(data, profiles[name].content))


@settings(max_examples=40)
@given(st.data(), st.sampled_from(["graph", "xla"]))
def test_mutated_structure_is_handled(profiles, data, name):
    space, random = SPACE.FromString(profiles[name].content), data.draw(st.randoms(use_true_random=True))
    lines = [line for plane in space.planes for line in plane.lines]
    events = [(line, event) for line in lines for event in line.events if len(event.stats) > 8]
    for line, event in random.sample(events, data.draw(st.integers(1, 6))):
        stat = random.choice(event.stats)
        match random.randrange(5):
            case 0:
                line.events.remove(event)
            case 1:
                event.stats.remove(stat)
            case 2:
                event.offset_ps = data.draw(EDGE_INTEGERS)
            case _:
                stat.ClearField("natural")
                stat.whole = data.draw(EDGE_INTEGERS)
    assert_rejected_or_rendered(read_profile, space.SerializeToString())
