"""Annotations from the hooks, buffered until the allocator's events are read.

A *tag* is a string with the current span and layer, which is attached to each event. An *ownership* is the layer and
category of the tensor that is at an address when a span begins.
"""

from collections import deque
from collections.abc import Callable, Iterable
from functools import lru_cache
from typing import Any

from gpumem_magic.builder.spans import VARIABLE_OWNERSHIP, WEAK_OWNERSHIPS, Span, SpanTable
from gpumem_magic.builder.trace_builder import NO_OWNER, OWNERSHIP, TraceBuilder
from gpumem_magic.trace.model import NO_LAYER, Phase

TAG_PREFIX = "gm"

type OwnershipMap = dict[int, int]  # by storage address
type SpanOwnership = tuple[int, OwnershipMap]  # with the index of the span at whose start it applies


class AnnotationLog:
    def __init__(self) -> None:
        self.spans = SpanTable([Span(Phase.OTHER)])
        self.pending_ownership: deque[SpanOwnership] = deque()
        self.is_sampling = False  # in sampling mode, no stacks are captured within a pass
        self.can_infer_layers = False
        self.calling_threads: set[int] = set()
        self.read_spans = range(0)  # the spans for which the latest read had every event
        # The event source replaces these three.
        self.set_tag: Callable[[str], None] = do_nothing
        self.set_stack_capture: Callable[[bool], None] = do_nothing
        self.register_weights: Callable[[Iterable[Any]], None] = do_nothing
        self._span_prefix = f"{TAG_PREFIX}0:"

    def begin_span(self, span: Span, ownership: OwnershipMap | None = None) -> None:
        if ownership:
            self.pending_ownership.append((len(self.spans), ownership))
        self._span_prefix = f"{TAG_PREFIX}{len(self.spans)}:"
        self.spans.append(span)

    def record_ownership(self, ownership: OwnershipMap) -> None:
        """Ownership applies at the start of a span, so this begins a new span of the current phase."""
        current = self.spans[-1]
        self.begin_span(Span(current.phase, optimizer_parameters=current.optimizer_parameters), ownership)

    def tag_layer(self, layer: int) -> None:
        """Tag the calling thread's subsequent events with the current span and `layer`."""
        self.set_tag(f"{self._span_prefix}{layer}")

    def has_run_backward(self) -> bool:
        return any(span.phase == Phase.BACKWARD for span in self.spans.distinct)

    def merge_old_ownership(self, first_buffered_span: int) -> None:
        """Merge the maps of the spans before `first_buffered_span`, whose events have been overwritten."""
        pending = self.pending_ownership
        while len(pending) > 1 and pending[1][0] < first_buffered_span:
            merged = pending.popleft()[1]
            merged |= pending[0][1]
            pending[0] = (pending[0][0], merged)

    def drain_ownership(self) -> list[SpanOwnership]:
        return [self.pending_ownership.popleft() for _ in range(len(self.pending_ownership))]


class TagDecoder:
    """Sets a builder's span and layer from tags, and applies each ownership map when its span begins."""

    def __init__(self, builder: TraceBuilder, ownership: list[SpanOwnership], blocks: dict[int, list[int]]) -> None:
        """`blocks` has the live rows of `builder`, keyed by the addresses that `ownership` uses."""
        self._builder = builder
        self._blocks = blocks
        self._pending_ownership = deque(ownership)

    def apply_tag(self, tag: str) -> None:
        span = parse_span_index(tag)
        self._builder.layer = NO_LAYER if span is None else int(tag.partition(":")[2])
        if span and span > self._builder.span:
            self._builder.span = span
            self.apply_ownership(span)

    def apply_ownership(self, last_span: float = float("inf")) -> None:
        blocks, pending = self._blocks, self._pending_ownership
        while pending and pending[0][0] <= last_span:
            for address, ownership in pending.popleft()[1].items():
                block = blocks.get(address)
                if block and (ownership not in WEAK_OWNERSHIPS or block[OWNERSHIP] in (NO_OWNER, VARIABLE_OWNERSHIP)):
                    block[OWNERSHIP] = ownership


@lru_cache(maxsize=1024)
def parse_span_index(tag: str) -> int | None:
    """Return None for an untagged thread's event or the user's own metadata."""
    span, _, layer = tag.removeprefix(TAG_PREFIX).partition(":")
    return int(span) if tag.startswith(TAG_PREFIX) and span.isdecimal() and layer.isdecimal() else None


def do_nothing(_value: object) -> None:
    """The default for the callbacks of AnnotationLog while there is no event source."""
