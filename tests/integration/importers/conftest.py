import pytest

from tests.support.importer_files import train_and_dump


@pytest.fixture(scope="session")
def snapshots(gpu):
    """Real snapshots, each with PyTorch's own counters."""
    return gpu.run(
        lambda: {
            "complete": train_and_dump(stacks="python"),
            "ring_buffer": train_and_dump(stacks="python", max_entries=300),
            "alloc_frames": train_and_dump(stacks="python", context="alloc"),
            "no_frames": train_and_dump(context=None),
            "fused": train_and_dump(stacks="python", fused=True),
            "leak": train_and_dump(stacks="python", step_count=8, has_leak=True),
        }
    )
