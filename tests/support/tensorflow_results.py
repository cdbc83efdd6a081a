"""Reads values from TensorFlow recordings, and the expected values from TensorFlow's own files."""

import numpy as np

from tests.support.helpers import get_profile


def get_requested_bytes_by_layer(recording, category, event=None):
    """Sum the blocks of `category` that are live at `event`, which defaults to the last one."""
    profile = get_profile(recording)
    blocks, bytes_by_layer = profile.device.allocations, {}
    event = profile.timeline.event[-1] if event is None else event
    is_live = (blocks.alloc_event <= event) & (event < blocks.free_event)
    for row in np.flatnonzero((blocks.category == category) & is_live):
        name = profile.trace.layers[blocks.layer[row]].name
        bytes_by_layer[name] = bytes_by_layer.get(name, 0) + int(blocks.requested_bytes[row])
    return bytes_by_layer


def sum_layer_bytes(bytes_by_layer, prefix):
    return sum(size_bytes for name, size_bytes in bytes_by_layer.items() if name.startswith(prefix))


def list_blocks(memory_state):
    """Return sorted (address, bytes) pairs."""
    blocks = memory_state.allocations
    return sorted(zip(blocks.address.tolist(), blocks.size_bytes.tolist(), strict=True))


def read_last_memory_dump(prefix):
    """Return the sorted (address, bytes) of the allocated chunks, and the free chunks' sizes, at the last OOM."""
    from tensorflow.core.protobuf.bfc_memory_map_pb2 import MemoryDump

    chunks = MemoryDump.FromString(max(prefix.parent.glob(f"{prefix.name}*")).read_bytes()).chunk
    allocated = sorted((chunk.address, chunk.size) for chunk in chunks if chunk.in_use)
    return allocated, [chunk.size for chunk in chunks if not chunk.in_use]
