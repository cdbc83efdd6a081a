"""Records a chunk that XLA allocated as one block for each buffer slice."""

from gpumem_magic.builder.spans import encode_ownership
from gpumem_magic.builder.trace_builder import OWNERSHIP
from gpumem_magic.importers.xplane.bfc_tracker import AddressRange, BfcTracker
from gpumem_magic.importers.xplane.xla_buffers import BufferSlice


def allocate_slices(
    tracker: BfcTracker, address: int, chunk: AddressRange, slices: list[BufferSlice], call_site: int
) -> None:
    """The first span indexes must equal the Phase values, because the slices of one event differ in phase."""
    builder, requested_bytes = tracker.builder, sum(buffer_slice.size_bytes for buffer_slice in slices)
    (start, chunk_bytes), span = chunk, builder.span
    for offset, size_bytes, builder.layer, builder.span, category in slices:
        remainder_bytes = chunk_bytes - requested_bytes if offset + size_bytes == requested_bytes else 0
        builder.allocate(start + offset, size_bytes + remainder_bytes, size_bytes, 0, call_site)
        if len(slices) > 1:  # a chunk with a single result may be a variable's next value
            builder.blocks[start + offset][OWNERSHIP] = encode_ownership(builder.layer, category)
    builder.span = span
    tracker.set_chunk_blocks(address, [start + buffer_slice.offset for buffer_slice in slices])
