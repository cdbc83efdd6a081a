"""The framework-independent description of a run, which a backend's hooks produce.

A run is split into *spans* at every phase change. A block's *ownership* encodes the layer and category of its tensor.
"""

from array import array
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from itertools import islice
from typing import NamedTuple

import numpy as np

from gpumem_magic.trace.model import NO_LAYER, NO_STACK, Category, Phase
from gpumem_magic.trace.table import Column

CATEGORY_COUNT = len(Category)
_MAX_SHAPE_COUNT = 8


@dataclass(frozen=True, eq=False)
class OptimizerParameters:
    """The parameters that an optimizer updates: for each size in bytes, their layers in order."""

    layers_by_size: dict[int, list[int]]


class Span(NamedTuple):
    phase: Phase
    stack: int = NO_STACK  # for allocations that have no stack of their own
    called_layer: int = NO_LAYER  # the outermost module, if its call starts the span
    input_shapes: str = ""
    is_evaluation: bool = False  # the call builds no autograd graph
    is_recomputation: bool = False  # a checkpointed forward pass, within backward
    graph_hash: int = 0  # in backward, a hash of the calls that built its graph
    needs_layer_inference: bool = False  # some of those calls ran without layer hooks
    after_backward: bool = False
    after_optimizer: int = 0  # the id of the optimizer whose step has just ended
    optimizer_parameters: OptimizerParameters | None = None
    clears_workspaces: bool = False  # the span frees cuBLAS workspaces, and nothing else
    mark: str = ""

    def with_mark(self, label: str) -> "Span":
        """Return a continuation of this span that starts at a mark."""
        return self._replace(called_layer=NO_LAYER, after_backward=False, after_optimizer=0, mark=label)


class SpanTable:
    """The dictionary-encoded spans of a run. A long run repeats a few spans, so each is stored and evaluated once."""

    def __init__(self, spans: Iterable[Span] = ()) -> None:
        self.distinct: list[Span] = []
        self._code_by_span: dict[Span, int] = {}
        self._codes = array("i")  # for each span, its index in `distinct`
        for span in spans:
            self.append(span)

    def __len__(self) -> int:
        return len(self._codes)

    def __getitem__(self, index: int) -> Span:
        return self.distinct[self._codes[index]]

    def append(self, span: Span) -> None:
        if (code := self._code_by_span.get(span)) is None:
            code = self._code_by_span[span] = len(self.distinct)
            self.distinct.append(span)
        self._codes.append(code)

    def copy(self) -> "SpanTable":
        """Use a copy for the methods below, during which no thread may call `append`."""
        table = SpanTable()
        table._codes, table.distinct, table._code_by_span = self._codes[:], self.distinct[:], dict(self._code_by_span)
        return table

    def get_distinct_spans(self, indexes: range) -> set[Span]:
        return {self.distinct[code] for code in set(self._codes[indexes.start : indexes.stop])}

    def get_distinct_indexes(self, indexes: Column | int | slice) -> Column:
        """Return the positions in `distinct` of the spans at `indexes`."""
        return np.asarray(self._codes)[indexes]

    def map_values(self, get_value: Callable[[Span], int], indexes: Column | int) -> Column:
        return np.array(list(map(get_value, self.distinct)), dtype=np.int64)[self.get_distinct_indexes(indexes)]

    def find_indexes(self, predicate: Callable[[Span], object]) -> Column:
        return np.flatnonzero(np.array([bool(predicate(span)) for span in self.distinct])[np.asarray(self._codes)])


def encode_ownership(layer: int, category: int) -> int:
    return layer * CATEGORY_COUNT + category


# These name no layer, and any other ownership overrides them: a weight that is passed to a module stays a weight.
INPUT_OWNERSHIP = encode_ownership(NO_LAYER, Category.INPUTS)
VARIABLE_OWNERSHIP = encode_ownership(NO_LAYER, Category.OTHER)
WEAK_OWNERSHIPS = (INPUT_OWNERSHIP, VARIABLE_OWNERSHIP)


def format_shapes(shapes: Iterable[Iterable[object]]) -> str:
    return ", ".join("×".join(map(str, shape)) or "scalar" for shape in islice(shapes, _MAX_SHAPE_COUNT))
