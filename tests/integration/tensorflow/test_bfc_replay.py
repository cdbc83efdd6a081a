"""The model of TensorFlow's BFC allocator, compared with the real one."""

import random
from bisect import bisect_right
from functools import partial

import pytest

import gpumem_magic as gm
from gpumem_magic.allocators.bfc import BfcAllocator
from gpumem_magic.sizes import GpuSpec
from tests.integration.replay.test_caching_allocator import AddressLoggingDriver
from tests.support import keras_workloads, reruns
from tests.support.helpers import GIB, MIB, get_profile
from tests.support.keras_workloads import get_memory_info, import_tensorflow

build_large_batch_model = partial(keras_workloads.build_dense, batch_size=16_384)


@pytest.mark.parametrize("allows_growth", [False, True])
def test_random_requests_match_real_addresses_and_ooms(tf_gpu, allows_growth):
    # The pool must be a whole number of pages, or TensorFlow 2.22 lets it outgrow its size.
    @tf_gpu.with_standin(memory="1025M").with_variables(TF_FORCE_GPU_ALLOW_GROWTH=str(allows_growth).lower()).run
    def result():
        tf, rng, tensors, operations = import_tensorflow(disable_oom_retry=True), random.Random(5), [], []
        with gm.record() as recording:
            for _ in range(700):
                if rng.random() < 0.47 and tensors:
                    index = rng.randrange(len(tensors))
                    del tensors[index]
                    operations.append(("free", index, None))
                    continue
                length = int(2 ** rng.uniform(rng.choice([0, 16]), 25.5))
                try:
                    tensors.append(tf.raw_ops.Empty(shape=[length], dtype="float32"))
                    operations.append(("allocate", 4 * length, get_memory_info()["current"]))
                except tf.errors.ResourceExhaustedError:
                    operations.append(("oom", 4 * length, None))
        profile = get_profile(recording)
        return operations, profile.device, profile.replayer.model.get_available_bytes(GpuSpec(1025 * MIB))

    operations, device, pool_bytes = result
    assert any(action == "oom" for action, _, _ in operations)
    driver, live_blocks = AddressLoggingDriver(pool_bytes, recorded_segments=device.segments), []
    model, real_addresses = BfcAllocator(driver, allow_growth=allows_growth), iter(device.allocations.address.tolist())
    scratch_block = model.allocate(int(device.allocations.requested_bytes[0]))  # the device allocates it at startup
    # The model assigns its own addresses, so each region must keep a constant offset from the real ones.
    offset_by_region = {scratch_block[0]: scratch_block[0] - next(real_addresses)}
    for position, (action, argument, expected_bytes) in enumerate(operations):
        if action == "free":
            model.free(live_blocks.pop(argument))
            continue
        block = model.allocate(argument)
        assert bool(block) == (action == "allocate"), position
        if block:
            live_blocks.append(block)
            region_start = driver.starts[bisect_right(driver.starts, block[0]) - 1]
            offset = block[0] - next(real_addresses)
            assert offset_by_region.setdefault(region_start, offset) == offset, position
            assert sum(live_block[1] for live_block in [scratch_block, *live_blocks]) == expected_bytes, position


@pytest.mark.parametrize(
    ("mode", "allows_growth"), [("eager", True), pytest.param("xla", False, marks=pytest.mark.exhaustive)]
)
def test_verdicts_near_minimum_size_match_reruns(tf_gpu, mode, allows_growth):
    case = reruns.create_keras_case("", build_large_batch_model, mode, allow_growth=allows_growth, steps=2)
    verdicts = [(predicted, actual) for _, predicted, actual in reruns.compare_verdicts(tf_gpu, case, (-0.2, 0.01))]
    assert verdicts == [(False, False), (True, True)]


@pytest.fixture(scope="module")
def graph_recording(tf_gpu):
    return reruns.record_case(tf_gpu, reruns.create_keras_case("", build_large_batch_model, "function", steps=2))


def test_graph_near_minimum_size_has_no_verdict(graph_recording):
    result = graph_recording.fit(f"{graph_recording.summary()['devices'][0]['smallest_card_bytes']}B")
    assert (result["fits"], result["outcome"]) == (None, "too_close_to_call")
    assert "rewrites a graph" in result["message"]


def test_replayed_pool_size_matches_named_gpu(tf_gpu, graph_recording):
    @tf_gpu.with_standin(memory="14912M", capability="7.5").run
    def expected_pool_bytes():
        return import_tensorflow().compat.v1.Session().list_devices()[1].memory_limit_bytes

    assert graph_recording.fit("T4")["peak_reserved_bytes"] == pytest.approx(expected_pool_bytes, abs=2 * MIB)


def test_replay_applies_memory_growth(graph_recording):
    assert graph_recording.fit("T4", "TF_FORCE_GPU_ALLOW_GROWTH=true")["peak_reserved_bytes"] < 2 * GIB


def test_what_if_panel_offers_memory_growth(graph_recording):
    panel = graph_recording.what_if()
    panel.card.value, panel.settings["memory growth"].value = "T4 16GB", True
    assert "Fits the T4" in panel.children[2].value
