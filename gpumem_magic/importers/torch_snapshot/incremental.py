"""Decodes one device's memory history into a TraceBuilder, entry by entry, while it is being recorded.

Entries give requested sizes, but PyTorch's counters sum block sizes. A block keeps a remainder that is too small to
split off, so the decoder tracks the layout of the large pool to compute each block's size.
"""

from bisect import bisect_left, bisect_right, insort
from collections.abc import Callable, Iterable

from gpumem_magic.allocators.settings import SMALL_REQUEST_BYTES, AllocatorSettings
from gpumem_magic.builder.trace_builder import ADDRESS, FREE_EVENT, IS_EXPANDABLE, REQUESTED, SIZE, TraceBuilder
from gpumem_magic.importers.torch_snapshot.schema import FREE_ACTIONS, INVERSE_SEGMENT_ACTION, Entry, Frames
from gpumem_magic.trace.model import NEVER_FREED


def parse_allocator_settings(snapshot: Entry) -> AllocatorSettings:
    """Return the settings in `snapshot` that affect block sizes."""
    settings = snapshot.get("allocator_settings", {})
    divisions_by_mib = settings.get("roundup_power2_divisions", {})
    divisions = tuple(divisions_by_mib[key] for key in sorted(divisions_by_mib.keys(), key=int))
    max_split_bytes = max(0, settings.get("max_split_size", 0)) or AllocatorSettings.max_split_bytes
    return AllocatorSettings(max_split_bytes=max_split_bytes, power2_divisions=divisions if any(divisions) else ())


class IncrementalDecoder:
    def __init__(self, builder: TraceBuilder, get_call_site: Callable[[Frames], int] = lambda _frames: 0) -> None:
        self.settings = AllocatorSettings()
        self.has_private_pools = False
        self._builder = builder
        self._get_call_site = get_call_site
        self._boundaries: list[int] = []  # where a free block of the large pool can end: block starts and segment ends

    def sync_with_segments(self, segments: list[Entry], *, force_commit: bool = False) -> bool:
        """Update the builder to match `segments`, and return whether it changed."""
        builder = self._builder
        expected_segments = {segment["address"]: segment for segment in segments}
        self.has_private_pools |= any(any(segment.get("segment_pool_id", ())) for segment in segments)
        expected_blocks = {
            block["address"]: (block, segment["stream"])
            for segment in segments
            for block in segment["blocks"]
            if block["state"] != "inactive"
        }
        before = (builder.allocated_bytes, builder.reserved_bytes, set(builder.blocks), set(builder.segments))
        for address, row in list(builder.segments.items()):
            if address not in expected_segments or expected_segments[address]["total_size"] != row[SIZE]:
                builder.remove_segment(address)
        for address, row in list(builder.blocks.items()):
            block = expected_blocks.get(address, (None,))[0]
            if not block or (block["size"], block["requested_size"]) != (row[SIZE], row[REQUESTED]):
                builder.release(address)
        for address, segment in expected_segments.items():
            if address not in builder.segments:
                is_expandable = segment.get("is_expandable", False)
                builder.add_segment(address, segment["total_size"], segment["stream"], is_expandable=is_expandable)
        for address, (block, stream) in expected_blocks.items():
            if address not in builder.blocks:
                builder.allocate(address, block["size"], block["requested_size"], stream, call_site=0)
            if block["state"] != "active_allocated":
                builder.free(address)
        self._boundaries = sorted(
            [address for address, row in builder.blocks.items() if row[SIZE] > SMALL_REQUEST_BYTES]
            + [address + row[SIZE] for address, row in builder.segments.items() if not row[IS_EXPANDABLE]]
        )
        after = (builder.allocated_bytes, builder.reserved_bytes, set(builder.blocks), set(builder.segments))
        if after != before or force_commit or not builder.event:
            builder.commit_event()
        return after != before

    def rewind_segments(self, entries: list[Entry], final_segments: list[Entry]) -> list[Entry]:
        """Return the segments as they were before `entries`, for a history whose start is missing.

        Blocks that `entries` free get their rounded size, because their unsplit remainder is unknown.
        """
        decoder = IncrementalDecoder(builder := TraceBuilder())
        decoder.sync_with_segments(final_segments)
        for entry in reversed(entries):
            action, address = entry["action"], entry.get("addr", 0)
            if action == "alloc" and address in builder.blocks:
                builder.release(address)
            elif action in FREE_ACTIONS and address not in builder.blocks:
                builder.allocate(address, self.settings.round_size(entry["size"]), entry["size"], entry["stream"], 0)
            elif action in INVERSE_SEGMENT_ACTION:
                decoder.apply_segment_action(INVERSE_SEGMENT_ACTION[action], address, entry["size"], entry["stream"])
        segments: dict[int, Entry] = {
            start: {
                "address": start,
                "total_size": size,
                "stream": stream,
                "is_expandable": is_expandable,
                "blocks": [],
            }
            for _, _, start, size, stream, is_expandable in builder.segments.values()
        }
        for address, row in builder.blocks.items():
            if segment := builder.find_segment(address):
                block = {"address": address, "size": row[SIZE], "requested_size": row[REQUESTED]}
                segments[segment[ADDRESS]]["blocks"].append(block | {"state": "active_allocated"})
        return list(segments.values())

    def decode_entries(
        self, entries: Iterable[Entry], on_metadata: Callable[[str], None] = lambda _metadata: None
    ) -> None:
        """Call `on_metadata` whenever the entries' `user_metadata` changes."""
        builder, blocks = self._builder, self._builder.blocks
        metadata = None
        pending_free_us = None  # a free is committed late, so that an immediate completion joins its event
        for entry in entries:
            action, address = entry["action"], entry.get("addr", 0)
            if pending_free_us is not None:
                if action != "free_completed" or address not in blocks or blocks[address][FREE_EVENT] != builder.event:
                    builder.commit_event(pending_free_us)
                pending_free_us = None
            if entry.get("user_metadata", "") != metadata:
                on_metadata(metadata := entry.get("user_metadata", ""))
            if action == "alloc":
                self._allocate_block(address, entry)
            elif action == "free_requested" and address in blocks and blocks[address][FREE_EVENT] == NEVER_FREED:
                builder.free(address)
                pending_free_us = entry.get("time_us", 0)
                continue
            elif action == "free_completed" and address in blocks:
                self._release_block(address)
            elif action in INVERSE_SEGMENT_ACTION:
                self.has_private_pools |= any(entry.get("pool_id", ()))
                self.apply_segment_action(action, address, entry["size"], entry["stream"])
            elif action == "oom":
                call_site = self._get_call_site(entry.get("frames", []))
                builder.add_oom_event(entry["size"], entry.get("device_free"), call_site, stream=entry["stream"])
            else:
                continue
            builder.commit_event(entry.get("time_us", 0))
        if pending_free_us is not None:
            builder.commit_event(pending_free_us)

    def apply_segment_action(self, action: str, start: int, size_bytes: int, stream: int) -> None:
        builder = self._builder
        if action == "segment_alloc" and start not in builder.segments:
            builder.add_segment(start, size_bytes, stream)
            insort(self._boundaries, start + size_bytes)
        elif action == "segment_free" and start in builder.segments and not builder.segments[start][IS_EXPANDABLE]:
            del self._boundaries[bisect_left(self._boundaries, start + builder.segments[start][SIZE])]
            builder.remove_segment(start)
        elif action == "segment_map":
            builder.map_range(start, size_bytes, stream)
        elif action == "segment_unmap":
            builder.unmap_range(start, size_bytes)

    def _allocate_block(self, address: int, entry: Entry) -> None:
        if address in self._builder.blocks:  # the entry of its free is missing
            self._release_block(address)
        size_bytes = self.settings.round_size(entry["size"])
        if size_bytes > SMALL_REQUEST_BYTES:
            index = bisect_right(self._boundaries, address)
            free_bytes = self._boundaries[index] - address if index < len(self._boundaries) else size_bytes
            if 0 < free_bytes - size_bytes < self.settings.get_min_split_bytes(size_bytes):
                segment = self._builder.find_segment(address)
                size_bytes = free_bytes if segment and not segment[IS_EXPANDABLE] else size_bytes
            self._boundaries.insert(index, address)
        call_site = self._get_call_site(entry.get("frames", []))
        self._builder.allocate(address, size_bytes, entry["size"], entry["stream"], call_site)

    def _release_block(self, address: int) -> None:
        if self._builder.blocks[address][SIZE] > SMALL_REQUEST_BYTES:
            del self._boundaries[bisect_left(self._boundaries, address)]
        self._builder.release(address)
