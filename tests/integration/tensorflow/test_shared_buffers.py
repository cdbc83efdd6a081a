"""`%gpumem_who` counts a buffer once, however many tensors and variables share it."""

import pytest

from gpumem_magic.capture import device_usage
from tests.support.helpers import MIB
from tests.support.keras_workloads import allocate_chunk, get_memory_info, import_tensorflow


@pytest.mark.parametrize("has_headroom", [False, True])
@pytest.mark.parametrize(
    ("source", "shares_buffer"),
    [
        ("a = tf.Variable(allocate(64)); b = a.read_value()", True),
        pytest.param("a = allocate(64); b = tf.Variable(a)", True, marks=pytest.mark.exhaustive),
        pytest.param("a = tf.Variable(allocate(64)); b = tf.reshape(a, [-1])", True, marks=pytest.mark.exhaustive),
        ("a = tf.Variable(allocate(64)); b = tf.Variable(allocate(64)); b.assign(a)", True),
        ("a = allocate(64); b = a[:16384]", True),
        ("a = tf.Variable(allocate(64)); b = allocate(64)", False),
        ("a, b = tf.Variable(allocate(64)), tf.Variable(allocate(64)); a.sparse_read([0]); b.sparse_read([0])", False),
    ],
)
def test_traced_bytes_match_allocator(tf_gpu, source, shares_buffer, has_headroom):
    @tf_gpu.run
    def result():
        namespace = {"tf": import_tensorflow(), "allocate": allocate_chunk}
        allocate_chunk(512 if has_headroom else 1)
        exec(source, namespace)
        info_before, allocators = get_memory_info(), []
        for names in ("ab", "ba"):
            usages, _ = device_usage.measure_device_usage({name: namespace[name] for name in names})
            allocators += usages[0].allocators
        return info_before, get_memory_info(), allocators

    info_before, info_after, allocators = result
    assert info_before == info_after
    assert info_before["current"] // MIB == (64 if shares_buffer else 128)
    for allocator in allocators:
        assert allocator.traced_bytes // MIB == info_before["current"] // MIB
        referrers = sorted(sorted({"a", "b"} & set(retained.referrers)) for retained in allocator.retained_memory)
        assert referrers == ([["a", "b"]] if shares_buffer else [["a"], ["b"]])
