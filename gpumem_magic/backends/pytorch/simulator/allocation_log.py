"""The allocations and frees of a simulation, in order."""

import weakref
from collections.abc import Iterable
from functools import partial
from typing import Any

import torch

from gpumem_magic.allocators.layout import Request
from gpumem_magic.backends.pytorch.private import get_storage_id
from gpumem_magic.builder.spans import Span
from gpumem_magic.capture.simulator import BudgetExceeded
from gpumem_magic.trace.model import NO_LAYER, Phase


class AllocationLog:
    def __init__(self, device: torch.device) -> None:
        self.device = device
        self.requests: list[Request] = []
        self.events: list[tuple[int, int, int]] = []  # request index (its complement for a free), span and layer
        self.spans = [Span(Phase.OTHER)]
        self.ownerships: dict[int, int] = {}  # by request index
        self.layer = NO_LAYER
        self.call_site = 0
        self.requested_bytes = 0
        self.peak_requested_bytes = 0
        self.budget_bytes = float("inf")
        self._is_frozen = False
        self.host_values: dict[int, Any] = {}  # by storage id; an entry is dropped with its storage
        self._live: dict[int, tuple[int, weakref.ref[Any]]] = {}  # by storage id

    def begin_span(self, span: Span) -> None:
        self.spans.append(span)

    def track_tensor(self, tensor: torch.Tensor, device: torch.device) -> None:
        """Log the allocation of the new storage of `tensor`, and its free when that happens."""
        storage, storage_id = tensor.untyped_storage(), get_storage_id(tensor)
        index = self.allocate(size_bytes) if device == self.device and (size_bytes := storage.nbytes()) else -1
        self._live[storage_id] = (index, weakref.ref(storage, partial(self._on_free, storage_id)))

    def allocate(self, size_bytes: int) -> int:
        """Return the index of the request."""
        self.requested_bytes += size_bytes
        if self.requested_bytes > self.peak_requested_bytes:
            self.peak_requested_bytes = self.requested_bytes
        if self.requested_bytes > self.budget_bytes:
            self.budget_bytes = float("inf")  # `finally` blocks may allocate
            raise BudgetExceeded
        index = len(self.requests)
        self.requests.append(Request(size_bytes, self.call_site))
        self.events.append((index, len(self.spans) - 1, self.layer))
        return index

    def free(self, index: int) -> None:
        self.requested_bytes -= self.requests[index].size_bytes
        self.events.append((~index, len(self.spans) - 1, self.layer))

    def add_scratch(self, sizes_bytes: Iterable[int]) -> None:
        for index in [self.allocate(size_bytes) for size_bytes in sizes_bytes if size_bytes]:
            self.free(index)

    def transfer_request(self, source: torch.Tensor, target: torch.Tensor) -> None:
        """Let the new storage of `target` continue the allocation of `source`, as if the operator ran in place."""
        source_id, target_id = get_storage_id(source), get_storage_id(target)
        index, reference = self._live[source_id]
        self._live[source_id] = (-1, reference)
        self._live[target_id] = (index, weakref.ref(target.untyped_storage(), partial(self._on_free, target_id)))

    def set_owner(self, tensor: torch.Tensor, ownership: int) -> None:
        if (entry := self._live.get(get_storage_id(tensor))) and entry[0] >= 0:
            self.ownerships.setdefault(entry[0], ownership)

    def discard_history(self) -> int:
        """Keep only the allocations that are live, and return their count."""
        freed = {~index for index, _, _ in self.events if index < 0}
        self.events = [event for event in self.events if event[0] >= 0 and event[0] not in freed]
        self.peak_requested_bytes = self.requested_bytes
        return len(self.events)

    def cancel_last_allocation(self, tensor: torch.Tensor) -> None:
        """Remove the allocation of `tensor` from the log, if it is the latest event."""
        storage_id = get_storage_id(tensor)
        index, reference = self._live.get(storage_id, (-1, None))
        if reference and index >= 0 and self.events[-1][0] == index:
            self.events.pop()
            self.requested_bytes -= self.requests[index].size_bytes
            self._live[storage_id] = (-1, reference)

    def freeze(self) -> None:
        """Stop logging, so that the teardown of the simulation is not part of it."""
        self._is_frozen = True

    @property
    def live_storage_count(self) -> int:
        return len(self._live)

    def _on_free(self, storage_id: int, _reference: object) -> None:
        self.host_values.pop(storage_id, None)
        if (index := self._live.pop(storage_id)[0]) >= 0 and not self._is_frozen:
            self.free(index)
