"""A limit gives TensorFlow the pool that it gets on a GPU of that size."""

import warnings

import pytest

import gpumem_magic as gm
from tests.support.helpers import GIB, MIB, allocate_mib, get_device_summary, get_profile
from tests.support.keras_workloads import allocate_chunk, get_memory_info, import_tensorflow

HEADROOM_MIB = 1536  # what TensorFlow leaves free on the stand-in GPU


def find_max_allocation_mib():
    """Binary search. It needs `disable_oom_retry`, or each failure takes seconds."""
    low_mib, high_mib = 0, 1 << 15
    while high_mib - low_mib > 1:
        middle_mib = (low_mib + high_mib) // 2
        try:
            allocate_chunk(middle_mib)
            low_mib = middle_mib
        except import_tensorflow().errors.ResourceExhaustedError:
            high_mib = middle_mib
    return low_mib


def measure_pool(on_stage=lambda _stage: None):
    """Start TensorFlow. Return the allocated bytes with one tensor, and the largest allocation in MiB without it."""
    on_stage("before import")
    import_tensorflow(disable_oom_retry=True)
    on_stage("after import")
    tensor = allocate_chunk(300)
    on_stage("after startup")
    allocated_bytes = get_memory_info()["current"]
    del tensor
    return allocated_bytes, find_max_allocation_mib()


@pytest.mark.parametrize(
    ("size", "capability", "stages"),
    [
        ("4G", "8.0", ["after import", "after startup"]),
        ("6G", "7.5", ["after import", "after startup"]),
        pytest.param("2047M", "8.0", ["after import", "after startup"], marks=pytest.mark.exhaustive),
        pytest.param("4G", "8.0", ["before import"], marks=pytest.mark.exhaustive),
    ],
)
def test_pool_matches_a_small_gpu(gpu, tf_gpu, size, capability, stages):
    options = {"capability": capability, "context": "420M"}
    expected_bytes, expected_mib = tf_gpu.with_standin(memory=size, **options).run(measure_pool)
    for limit_stage in stages:

        def set_limit(stage, limit_stage=limit_stage):
            if stage == limit_stage:
                gm.limit(f"{size}iB")

        machine = (gpu if limit_stage == "before import" else tf_gpu).with_standin(other="1G", **options)
        allocated_bytes, max_mib = machine.run(lambda set_limit=set_limit: measure_pool(set_limit))
        assert (allocated_bytes, max_mib) == (expected_bytes, pytest.approx(expected_mib, abs=2)), limit_stage


def test_each_gpu_gets_its_own_pool(tf_gpu):
    @tf_gpu.with_standin(gpus=2, memory="16G,8G", context="333M").run
    def pools_mib():
        gm.limit("4 GiB", device=1)
        tf, sizes_mib = import_tensorflow(disable_oom_retry=True), []
        for index in range(2):
            with tf.device(f"GPU:{index}"):
                sizes_mib.append(find_max_allocation_mib())
        return sizes_mib

    assert pools_mib[0] >= 16384 - 333 - HEADROOM_MIB - 2
    assert pools_mib[1] == pytest.approx(4096 - 333 - HEADROOM_MIB, abs=2)


@pytest.fixture(scope="module")
def late_limit(tf_gpu):
    """A 4 GiB limit that is set after startup, with 300 MiB allocated around a free block of 50 MiB."""

    @tf_gpu.with_standin().run
    def result():
        import_tensorflow(disable_oom_retry=True)
        tensors = [allocate_chunk(size_mib) for size_mib in (100, 50, 200)]
        del tensors[1]
        values = {"max_before_mib": find_max_allocation_mib()}
        with gm.record() as recording:
            values["status"] = str(gm.limit("4 GiB"))
            allocate_chunk(500)
        values |= {"counters": get_memory_info(), "max_limited_mib": find_max_allocation_mib()}
        gm.limit("off")
        return values | {
            "max_after_mib": find_max_allocation_mib(),
            "summary": get_device_summary(recording),
            "reserved_bytes": get_profile(recording).peak.reserved_bytes,
        }

    return result


def test_late_limit_pads_the_pool(late_limit):
    assert late_limit["max_limited_mib"] == pytest.approx(4096 - 300 - HEADROOM_MIB - 350, abs=2)
    assert "padding" in late_limit["status"]


def test_padding_is_excluded_from_statistics(late_limit):
    summary, at_peak = late_limit["summary"], late_limit["summary"]["at_peak"]
    assert summary["peak_allocated_bytes"] == at_peak["allocated_bytes"] == late_limit["counters"]["peak"] < 801 * MIB
    assert summary["limit_bytes"] == 4 * GIB
    assert round(late_limit["reserved_bytes"] / MIB) == pytest.approx(4096 - 300 - HEADROOM_MIB, abs=2)
    assert at_peak["context_bytes"] == pytest.approx(300 * MIB, abs=2 * MIB)


def test_removing_a_late_limit_releases_the_padding(late_limit):
    assert late_limit["max_after_mib"] == late_limit["max_before_mib"]


def test_temporary_limit_at_startup_ends_with_its_block(tf_gpu):
    @tf_gpu.with_standin().run
    def result():
        tf = import_tensorflow(disable_oom_retry=True)
        with pytest.raises(tf.errors.ResourceExhaustedError), gm.record(limit=0.25) as recording:
            allocate_chunk(3000)
        return get_device_summary(recording), find_max_allocation_mib(), str(gm.limit(None))

    summary, max_after_mib, status = result
    assert (summary["limit_bytes"], summary["failures"][0]["requested_bytes"]) == (4 * GIB, 3000 * MIB)
    assert summary["peak_reserved_bytes"] < 2300 * MIB
    assert max_after_mib > 14_000
    assert status.startswith("No limit")


@pytest.fixture(scope="module")
def early_limit(gpu):
    """A 4 GiB limit that is set before TensorFlow is imported, with memory growth."""

    @gpu.with_standin().run
    def result():
        values = {"pending_status": str(gm.limit("4 GiB"))}
        tf = import_tensorflow(disable_oom_retry=True)
        tf.config.experimental.set_memory_growth(tf.config.list_physical_devices("GPU")[0], True)
        with gm.record() as recording:
            allocate_chunk(100)
        values |= {"summary": get_device_summary(recording), "max_mib": find_max_allocation_mib()}
        with pytest.raises(gm.LimitError) as raised:
            gm.limit("8 GiB")
        gm.limit("3 GiB")
        values |= {"error": str(raised.value), "max_lowered_mib": find_max_allocation_mib()}
        return values | {"final_status": str(gm.limit("off"))}

    return result


def test_early_limit_keeps_memory_growth(early_limit):
    summary = early_limit["summary"]
    assert (summary["allocator_settings"], summary["peak_reserved_bytes"]) == ("memory growth on", 130 * MIB)
    assert early_limit["max_mib"] == pytest.approx(4096 - 300 - HEADROOM_MIB, abs=4)


def test_early_limit_can_be_lowered(early_limit):
    assert early_limit["max_lowered_mib"] == pytest.approx(3072 - 300 - HEADROOM_MIB, abs=4)


def test_raising_or_removing_an_early_limit_needs_a_restart(early_limit):
    assert "only a restart can raise or remove it" in early_limit["pending_status"]
    assert "restart the kernel" in early_limit["error"]
    assert "still acts as a GPU of 4.00 GiB" in early_limit["final_status"]
    assert "Restart the kernel" in early_limit["final_status"]


def test_rejected_limit_changes_nothing(tf_gpu):
    @tf_gpu.with_standin().run
    def result():
        import_tensorflow(disable_oom_retry=True)
        _tensor = allocate_chunk(3000)
        before_mib = find_max_allocation_mib()
        for size, reason in {"4 GiB": "already holds", "400 MiB": "no pool", "20 GiB": "more than"}.items():
            with pytest.raises(gm.LimitError, match=reason):
                gm.limit(size)
        return before_mib, find_max_allocation_mib()

    before_mib, after_mib = result
    assert after_mib == before_mib


@pytest.mark.parametrize("fraction", [0, 0.5])
def test_session_gets_the_fixed_pool_of_a_small_gpu(tf_gpu, fraction):
    def measure_pool_bytes(limit=None):
        v1 = import_tensorflow().compat.v1
        gm.limit(limit)
        config = v1.ConfigProto(gpu_options=v1.GPUOptions(per_process_gpu_memory_fraction=fraction))
        with warnings.catch_warnings():
            warnings.simplefilter("error", UserWarning)
            devices = v1.Session(config=config).list_devices()
        with pytest.raises(gm.LimitError, match="restart the kernel"):
            gm.limit("3 GiB")
        assert config.gpu_options.per_process_gpu_memory_fraction == fraction
        return devices[-1].memory_limit_bytes

    expected_bytes = tf_gpu.with_standin(memory="6G").run(measure_pool_bytes)
    assert tf_gpu.with_standin().run(lambda: measure_pool_bytes("6 GiB")) == pytest.approx(expected_bytes, abs=2 * MIB)


def test_pytorch_gets_the_memory_outside_the_pool(tf_gpu):
    def measure_free_mib(limit=None):
        import torch

        allocate_chunk(1)
        gm.limit(limit)
        allocate_mib(1)
        return torch.cuda.mem_get_info()[0] // MIB

    expected_mib = tf_gpu.with_standin(memory="4G").run(measure_free_mib)
    assert tf_gpu.with_standin().run(lambda: measure_free_mib("4 GiB")) == pytest.approx(expected_mib, abs=4)


@pytest.mark.parametrize(
    "limit_stage",
    [pytest.param("before import", marks=pytest.mark.exhaustive), "after import", "after PyTorch", "after startup"],
)
def test_status_mentions_restart_only_for_a_permanent_limit(gpu, tf_gpu, limit_stage):
    @(gpu if limit_stage == "before import" else tf_gpu).with_standin().run
    def result():
        statuses = []

        def set_limit(stage):
            if limit_stage == "after PyTorch" and stage == "after import":
                allocate_mib(1)
            elif stage != limit_stage:
                return
            statuses.append(str(gm.limit("4 GiB")))

        measure_pool(set_limit)
        gm.limit("off")
        return statuses[0], find_max_allocation_mib()

    status, available_mib = result
    is_permanent = available_mib <= 4096
    assert is_permanent == (limit_stage != "after startup")
    assert ("only a restart can raise or remove it" in status) == is_permanent


def test_temporary_limit_that_a_session_fixes_warns(tf_gpu):
    @tf_gpu.with_standin().run
    def pool_bytes():
        v1 = import_tensorflow().compat.v1
        with pytest.warns(UserWarning, match="only a restart can raise or remove it"), gm.record(limit="4 GiB"):
            v1.Session().close()
        return v1.Session().list_devices()[-1].memory_limit_bytes

    assert pool_bytes < 4 * GIB
