from gpumem_magic.analysis.device_profile import create_profiles
from tests.support.random_traces import LAYER_NAMES, build_trace


def test_repeated_blocks_fold_into_one_node():
    (profile,) = create_profiles(build_trace([(512, layer) for layer in range(len(LAYER_NAMES))]))
    folded = {node.name: (node.repeat_count, node.focus_bytes) for node in profile.folded_tree.nodes}
    assert folded["net.blocks.*"] == (3, 6 * 512)
    assert folded["net.blocks.*.fc"] == (1, 3 * 512)
    assert "net.blocks.2.fc" in [node.name for node in profile.unfolded_tree.nodes]
