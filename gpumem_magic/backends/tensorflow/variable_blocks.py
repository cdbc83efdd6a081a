"""Matches each variable with a live block of its size."""

from collections import defaultdict
from dataclasses import replace

import numpy as np

from gpumem_magic.allocators import bfc
from gpumem_magic.backends.tensorflow.variable_scanner import VariableRecord
from gpumem_magic.builder.spans import WEAK_OWNERSHIPS
from gpumem_magic.builder.trace_builder import (
    ADDRESS,
    ALLOC_EVENT,
    FREE_EVENT,
    NO_OWNER,
    OWNERSHIP,
    REQUESTED,
    LabelledBlocks,
)
from gpumem_magic.importers.xplane.bfc_tracker import BfcTracker
from gpumem_magic.trace.model import NEVER_FREED

_REPLACEABLE_OWNERSHIPS = (NO_OWNER, *WEAK_OWNERSHIPS)
_CLOCK_TOLERANCE_US = 2_000  # between Python's clock and the profiler's


class VariableBlocks:
    """A matched block's ownership is `NO_OWNER - 1 - record.index` until `resolve_variable_ownership` runs."""

    def __init__(self, pool: BfcTracker) -> None:
        self.record_by_address: dict[int, VariableRecord] = {}
        self._pool = pool
        self._block_by_record: dict[VariableRecord, list[int]] = {}

    def find_unmatched(self, records: list[VariableRecord]) -> list[VariableRecord]:
        blocks = self._block_by_record
        return [
            record
            for record in records
            if record.size_bytes and (record not in blocks or blocks[record][FREE_EVENT] != NEVER_FREED)
        ]

    def match_blocks(self, records: list[VariableRecord]) -> None:
        """The newest variable of each size gets the newest block of that size."""
        round_size = int if self._pool.is_exact else bfc.round_chunk_size
        unmatched_by_size = defaultdict(list)
        for record in self.find_unmatched(records):
            unmatched_by_size[round_size(record.size_bytes)].append(record)
        for block in reversed(self._pool.builder.blocks.values()):
            if not unmatched_by_size:
                break
            is_replaceable = block[OWNERSHIP] in _REPLACEABLE_OWNERSHIPS
            if is_replaceable and (size_bytes := round_size(block[REQUESTED])) in unmatched_by_size:
                record = unmatched_by_size[size_bytes].pop()
                self.record_by_address[block[ADDRESS]], self._block_by_record[record] = record, block
                block[OWNERSHIP] = NO_OWNER - 1 - record.index
                if not unmatched_by_size[size_bytes]:
                    del unmatched_by_size[size_bytes]

    def release_block(self, address: int, time_us: int) -> None:
        """Call before the free. A live variable is rematched, since `assign` gives it the new value's block."""
        record = self.record_by_address.pop(address)
        old_block = self._block_by_record.get(record)
        if not old_block or old_block[ADDRESS] != address:
            return
        del self._block_by_record[record]
        if time_us < record.deleted_at_us - _CLOCK_TOLERANCE_US:
            self.match_blocks([record])
            new_block = self._block_by_record.get(record)
            if new_block and not new_block[ALLOC_EVENT] and not old_block[ALLOC_EVENT]:
                old_block[OWNERSHIP] = NO_OWNER  # both blocks predate the recording, so the first match was wrong


def resolve_variable_ownership(blocks: LabelledBlocks, records: list[VariableRecord]) -> LabelledBlocks:
    ownership, is_variable = blocks.ownership.copy(), blocks.ownership < NO_OWNER
    record_ownerships = np.array([record.ownership for record in records], np.int64)
    ownership[is_variable] = record_ownerships[NO_OWNER - 1 - ownership[is_variable]]
    return replace(blocks, ownership=ownership)
