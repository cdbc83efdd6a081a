"""The markers that hooks insert among the allocator's events. A Span also starts a span, and an int sets the layer."""

from dataclasses import dataclass

from gpumem_magic.backends.tensorflow.labeled_graph import LabeledGraph
from gpumem_magic.backends.tensorflow.variable_scanner import VariableRecord
from gpumem_magic.builder.spans import Span
from gpumem_magic.importers.xplane.bfc_tracker import Chunk


@dataclass(frozen=True)
class GraphRun:
    """The start of a run of `graph`, or the end of the current run if `graph` is None."""

    graph: LabeledGraph | None
    call_site: int = 0
    is_end_of_data: bool = False  # the run that ended only found its iterator exhausted


@dataclass(frozen=True)
class LineEnd:
    call_site: int


@dataclass(frozen=True)
class Inputs:
    sizes: tuple[tuple[str, int], ...]  # (device name, bytes)


@dataclass(frozen=True)
class BackwardBoundary:
    """Blocks that an eager backward pass allocates and does not free are gradients."""

    is_end: bool


@dataclass(frozen=True, eq=False)
class LiveVariables:
    records: list[VariableRecord]


@dataclass(frozen=True, eq=False)
class AllocatorSnapshot:
    """The allocators' current state, by allocator name. Events between the last read and this marker are skipped."""

    memory_maps: dict[str, list[Chunk]]
    in_use_bytes: dict[str, int]  # of allocators without a memory map
    padding_chunks: dict[str, dict[int, int]]  # sizes by address
    records: list[VariableRecord]


@dataclass(frozen=True)
class FailedCopy:
    op: str  # the eager op whose operand was copied; empty in a graph
    operand_sizes: tuple[int, ...]  # in bytes, of each operand that needed a copy
    is_from_host: bool
    dataset_function: str


@dataclass(frozen=True)
class OomError:
    time_us: int
    op: str
    requested_bytes: int | None
    is_size_inferred: bool
    call_site: int
    copy: FailedCopy | None = None


@dataclass(frozen=True, eq=False)
class FailedAllocation:
    allocator: str
    chunks: list[Chunk]
    error: OomError | None  # None if TensorFlow recovered without raising


@dataclass(frozen=True)
class UserLabel:
    """From the public `mark` function."""

    text: str


type Marker = (
    int
    | Span
    | UserLabel
    | GraphRun
    | LineEnd
    | Inputs
    | BackwardBoundary
    | LiveVariables
    | AllocatorSnapshot
    | FailedAllocation
)
