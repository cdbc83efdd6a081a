"""The data model of one recording.

Each device numbers its own *events*: 0 is the initial state, and every change of allocator state adds one.
A block or segment is live at event `e` when `alloc_event <= e < free_event`.
"""

from dataclasses import dataclass, field
from enum import IntEnum
from typing import Literal

from gpumem_magic.trace.changes import Changes
from gpumem_magic.trace.table import Column, Table

NEVER_FREED = 1 << 52  # the `free_event` of a range that outlives the recording; exact as a JavaScript number
MAX_WORLD_SIZE = 1 << 20
NO_LAYER = 0
NO_STACK = 0
UNKNOWN_PEAK = -1  # the peak of a counters-only step that stayed below the run's earlier peak

_FRAMEWORK_BY_MODULE = {"torch": "pytorch", "tensorflow": "tensorflow"}


class Phase(IntEnum):
    OTHER = 0
    FORWARD = 1
    BACKWARD = 2
    OPTIMIZER = 3


class Category(IntEnum):
    """In stacking order, with persistent memory at the bottom."""

    PARAMETERS = 0
    OPTIMIZER = 1
    WORKSPACE = 2
    OTHER = 3
    INPUTS = 4
    GRADIENTS = 5
    ACTIVATIONS = 6
    TEMPORARIES = 7


@dataclass(frozen=True, eq=False)
class SampledEvents(Table):
    """The events at which the memory state is exact: all of them, unless the trace was downsampled."""

    event: Column
    time_us: Column  # since the first event


@dataclass(frozen=True, eq=False)
class AddressRanges(Table):
    """Address ranges with lifetimes, sorted by `alloc_event`."""

    alloc_event: Column
    free_event: Column
    address: Column
    size_bytes: Column
    stream: Column


@dataclass(frozen=True, eq=False)
class Segments(AddressRanges):
    """Memory that the allocator reserved from the driver. Resizing a segment ends its row and starts a new one."""

    is_expandable: Column


@dataclass(frozen=True, eq=False)
class Blocks(AddressRanges):
    """Allocated blocks. `size_bytes` is the size that the framework counts as allocated."""

    reuse_event: Column  # later than `free_event` if another stream still used the block
    requested_bytes: Column


@dataclass(frozen=True, eq=False)
class Allocations(Blocks):
    layer: Column
    phase: Column
    category: Column
    stack: Column


@dataclass(frozen=True, eq=False)
class Phases(Table):
    """Each phase lasts until the next one starts."""

    start_event: Column
    phase: Column


@dataclass(frozen=True, eq=False)
class Steps(Table):
    """Row 0 is step 1. A long run has events for some steps only, and the allocator's counters for the rest."""

    start_event: Column
    end_event: Column  # exclusive
    peak_event: Column
    peak_allocated_bytes: Column
    peak_reserved_bytes: Column
    end_allocated_bytes: Column
    input_shapes: Column  # index into Device.input_shapes


@dataclass(frozen=True)
class LayerRequest:
    layer: int
    size_bytes: int


@dataclass(frozen=True)
class OomEvent:
    """A failed allocation."""

    event: int
    requested_bytes: int
    free_bytes: int | None  # on the whole GPU, according to the driver
    layer: int
    stack: int
    is_fatal: bool  # false if the code caught the error and continued
    op: str = ""
    is_size_inferred: bool = False  # from the op's inputs, because the error had no size
    layer_requests: list[LayerRequest] = field(default_factory=list)  # if it served several layers; largest first
    stream: int = 0
    is_size_lower_bound: bool = False  # known only to exceed the largest free block
    is_host_copy: bool = False  # of data from host memory
    dataset_function: str = ""  # the function, such as fit, that was copying a whole dataset


@dataclass(frozen=True)
class NonAllocatorSample:
    """GPU memory in use outside the allocator. None means unknown."""

    event: int
    cuda_context_bytes: int | None
    other_processes_bytes: int | None
    non_allocator_bytes: int | None  # their sum, which can be known when neither term is


@dataclass(frozen=True, eq=False)
class AutogradGraphs(Table):
    """The calls of a model that saved activations for a backward pass."""

    start_event: Column
    end_event: Column  # exclusive
    layer: Column
    stack: Column  # of the call


@dataclass(frozen=True, eq=False)
class CountersOnlyRanges(Table):
    """Event ranges with only counter samples. A block that outlives one has `last_event` as its `alloc_event`."""

    start_event: Column
    last_event: Column


@dataclass(frozen=True)
class Process:
    """Another process on the GPU."""

    pid: int
    name: str  # of its executable, without directory or arguments
    is_graphics: bool
    size_bytes: int | None


@dataclass(frozen=True)
class RetainedMemory:
    """Storages that the same variables keep alive."""

    referrers: list[str]  # reference paths, such as history['val']
    size_bytes: int
    storage_count: int
    largest_storage_path: str
    graph_bytes: int  # the part of `size_bytes` that is only saved for a backward pass
    model_count: int
    is_ipython_only: bool  # referenced only by cached outputs or the stored traceback
    is_orphaned: bool  # referenced by an optimizer whose parameters belong to no model
    # The first few thousand storages, to find them in a trace.
    addresses: list[int]
    sizes_bytes: list[int]
    is_garbage: bool = False  # unreachable, and waiting for the cyclic garbage collector
    # After an OOM, the notebook's variables that reference it, if the cell assigns each before reading it.
    deletable_variables: list[str] = field(default_factory=list)


@dataclass(frozen=True)
class Mark:
    """An event that the user's code labelled."""

    event: int
    label: str


@dataclass(frozen=True, kw_only=True)
class AllocatorInfo:
    """An allocator's algorithm and configuration."""

    kind: Literal["caching", "bfc"]
    settings: str = ""
    cap_bytes: int | None = None  # the maximum that the allocator may reserve
    has_own_cap: bool = False  # the cap is built in, and not the user's memory fraction or limit
    preallocates: bool = False  # so that its reserved bytes say nothing about the requirement
    headroom_bytes: int = 0  # what its default cap would leave free on the GPU
    has_private_pools: bool = False


@dataclass(frozen=True, kw_only=True)
class DeviceInfo:
    """What a recorder or importer knows about a device apart from its events."""

    framework: str
    # A "counted" device is counters-only: one block and one segment represent the allocated and reserved totals.
    source: Literal["measured", "estimated", "imported", "counted", "simulated"]
    allocator: AllocatorInfo
    gpu_name: str = ""
    gpu_index: int | None = None  # the CUDA ordinal; two frameworks on one GPU are two devices
    capability_major: int = 8  # determines TensorFlow's headroom
    resident_threads: int = 132 * 2048  # bounds a reduction's scratch space; by default an H100's
    total_bytes: int | None = None
    limit_bytes: int | None = None
    replay_obstacle: str = ""  # why the recorded events are incomplete, which rules out a replay
    has_rewritable_graphs: bool = False  # the framework rewrites them when they nearly fill the GPU
    has_compiled_steps: bool = False  # the compiler reduces their memory when they exceed the GPU
    # For an estimate: how far below and above it the allocated peak on a real GPU may be.
    margin_below_bytes: int = 0
    margin_above_bytes: int = 0
    processes: list[Process] = field(default_factory=list)
    non_allocator_samples: list[NonAllocatorSample] = field(default_factory=list)
    # The framework's own peak counters. They exceed the trace's only where events were lost.
    counter_peak_allocated_bytes: int | None = None
    counter_peak_reserved_bytes: int | None = None
    is_rocm: bool = False  # an AMD GPU


@dataclass(frozen=True, kw_only=True)
class Device(DeviceInfo):
    name: str
    sampled_events: SampledEvents
    allocations: Allocations
    segments: Segments
    phases: Phases
    steps: Steps
    input_shapes: list[str]
    oom_events: list[OomEvent]
    autograd_graphs: AutogradGraphs = field(default_factory=lambda: AutogradGraphs.from_rows([]))
    counters_only_ranges: CountersOnlyRanges = field(default_factory=lambda: CountersOnlyRanges.from_rows([]))
    marks: list[Mark] = field(default_factory=list)
    # IPython's references are from the start of the recording, and the others from its end.
    retained_memory: list[RetainedMemory] = field(default_factory=list)
    rank: int | None = None  # set in a trace that merges several ranks


@dataclass(frozen=True)
class Layer:
    name: str  # a dotted path; "" for NO_LAYER
    class_name: str


@dataclass(frozen=True)
class SourceLine:
    file: str
    line_number: int
    text: str

    @property
    def location(self) -> str:
        return f"{self.file} line {self.line_number}"


@dataclass(frozen=True)
class Note:
    """The kernel and the browser each hold a copy of a note. A merge keeps the highest `revision`."""

    id: str
    revision: int
    text: str  # empty once it is deleted
    location: str = ""  # a readable description of `device`, `event` and `layer`
    device: str = ""
    event: int | None = None
    layer: str = ""
    order: int = 0  # one more than the highest order when the note was created


@dataclass(frozen=True)
class Rank:
    """One process of a distributed job."""

    index: int
    world_size: int
    job_digest: str  # of the launcher's settings
    started_s: int  # by the machine's clock
    ended_s: int

    def __post_init__(self) -> None:
        if not 0 <= self.index < self.world_size <= MAX_WORLD_SIZE:
            raise ValueError("its ranks are inconsistent")


@dataclass(frozen=True, kw_only=True)
class Plan:
    """Changes with which a simulated step fits."""

    changes: Changes
    peak_allocated_bytes: int
    min_gpu_bytes: int
    extra_compute_fraction: float  # recomputed FLOPs, relative to those of the step
    changes_numerics: bool
    code: str


@dataclass(frozen=True, kw_only=True)
class PlanSet:
    gpu_bytes: int
    gpu_name: str
    available_bytes: int  # to the allocator
    fits_unchanged: bool = False
    message: str = ""
    plans: list[Plan] = field(default_factory=list)  # the least disturbing first


@dataclass(frozen=True, kw_only=True)
class Projection:
    """What the step that ended in a fatal OOM needs in unlimited memory."""

    device: str
    peak_allocated_bytes: int | None = None  # None if it could be neither simulated nor extrapolated
    simulated_device: Device | None = None  # its layers and stacks are those of the trace
    obstacle: str = ""  # why there is no `simulated_device`
    margin_bytes: int = 0  # how much more the step may need
    unexplained_bytes: int = 0  # the part of the peak that was measured, but that the simulated step lacks
    weight_bytes: int | None = None
    has_step: bool = True  # False if the run ended while the weights were loaded
    assumptions: list[str] = field(default_factory=list)
    plan_set: PlanSet | None = None  # for the recorded GPU or limit


@dataclass(frozen=True)
class Trace:
    devices: list[Device]
    layers: list[Layer]
    lines: list[SourceLine]
    stacks: list[list[int]]  # the user's lines, innermost first; empty for NO_STACK
    cell_lines: list[int] = field(default_factory=list)  # the recorded cell, top to bottom
    id: str = ""  # the same in every copy, so that notes find it
    notes: list[Note] = field(default_factory=list)
    name: str = ""
    error: str = ""  # the class of the exception that ended the recording
    # If that error is about memory, but is not an OOM event of a recorded allocator:
    host_request_bytes: int | None = None  # for a host OOM; 0 if the size is unknown
    failed_library: str = ""  # such as cuBLAS
    commit_limit_bytes: int | None = None  # on Windows: RAM plus the page file
    page_file_bytes: int | None = None
    environment: dict[str, str] = field(default_factory=dict)
    warnings: list[str] = field(default_factory=list)  # what the recording lacks, and why
    rank: Rank | None = None
    is_partial: bool = False  # saved while the run was in progress
    projection: Projection | None = None

    @property
    def frameworks(self) -> list[str]:
        """The frameworks that used a device, or else those that were imported."""
        imported = [name for module, name in _FRAMEWORK_BY_MODULE.items() if module in self.environment]
        return list(dict.fromkeys(device.framework for device in self.devices)) or imported
