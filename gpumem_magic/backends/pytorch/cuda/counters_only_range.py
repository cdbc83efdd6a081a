"""Advances a trace builder across counters-only steps, to the first complete interval in the ring buffer."""

from collections import defaultdict
from itertools import cycle

from gpumem_magic.backends.pytorch.tracking.annotation_log import OwnershipMap, SpanOwnership, parse_span_index
from gpumem_magic.builder.spans import CATEGORY_COUNT
from gpumem_magic.builder.trace_builder import (
    ALLOC_EVENT,
    CALL_SITE,
    LAYER,
    NO_OWNER,
    OWNERSHIP,
    REQUESTED,
    SPAN,
    CounterSamples,
    TraceBuilder,
)
from gpumem_magic.importers.torch_snapshot.incremental import IncrementalDecoder
from gpumem_magic.importers.torch_snapshot.schema import Entry
from gpumem_magic.trace.model import NO_LAYER, Category

_PERSISTENT_CATEGORIES = (Category.PARAMETERS, Category.OPTIMIZER)
_MAPS_PER_STEP = 3  # inputs, gradients and optimizer state


def skip_counters_only_range(
    builder: TraceBuilder,
    decoder: IncrementalDecoder,
    samples: CounterSamples,
    entries: list[Entry],
    segments: list[Entry],
    ownership: list[SpanOwnership],
) -> tuple[list[Entry], list[SpanOwnership]]:
    """Return the parts of `entries` and `ownership` that remain to be decoded."""
    spans = [parse_span_index(entry.get("user_metadata", "")) for entry in entries]
    first_span = next((span for span in spans if span is not None), builder.span)
    interval_ends = samples.span[samples.span >= first_span]
    has_later_interval = len(interval_ends) and interval_ends[0] < max(filter(None, spans), default=0)
    last_skipped = int(interval_ends[0]) if has_later_interval else first_span - 1
    start = next((index for index, span in enumerate(spans) if span is not None and span > last_skipped), 0)
    builder.skip_events(samples.take(samples.span <= last_skipped))
    sync_event = builder.event
    decoder.sync_with_segments(decoder.rewind_segments(entries[start:], segments), force_commit=True)
    _attribute_new_blocks(builder, sync_event, [owners for span, owners in ownership if span <= last_skipped])
    return entries[start:], [(span, owners) for span, owners in ownership if span > last_skipped]


def _attribute_new_blocks(builder: TraceBuilder, sync_event: int, ownership_maps: list[OwnershipMap]) -> None:
    """Attribute the blocks that were allocated in the range, which have no events and so first appear at `sync_event`.

    A block without an owner is assumed to continue an accumulation, and copies an older block of the same size.
    """
    ownership_by_address: OwnershipMap = {}
    for owners in ownership_maps[:-_MAPS_PER_STEP]:
        ownership_by_address |= {
            address: owner for address, owner in owners.items() if owner % CATEGORY_COUNT in _PERSISTENT_CATEGORIES
        }
    for owners in ownership_maps[-_MAPS_PER_STEP:]:
        ownership_by_address |= owners
    older_blocks = defaultdict(list)
    for block in builder.blocks.values():
        if 0 < block[ALLOC_EVENT] < sync_event and block[OWNERSHIP] == NO_OWNER and block[SPAN]:
            older_blocks[block[REQUESTED]].append(block)
    templates_by_size = {size_bytes: cycle(blocks) for size_bytes, blocks in older_blocks.items()}
    for address, block in builder.blocks.items():
        if block[ALLOC_EVENT] == sync_event:
            block[OWNERSHIP], block[SPAN], block[LAYER] = ownership_by_address.get(address, NO_OWNER), 0, NO_LAYER
            if block[OWNERSHIP] == NO_OWNER and block[REQUESTED] in templates_by_size:
                template = next(templates_by_size[block[REQUESTED]])
                block[CALL_SITE], block[SPAN], block[LAYER] = template[CALL_SITE], template[SPAN], template[LAYER]
