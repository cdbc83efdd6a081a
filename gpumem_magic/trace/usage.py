"""A GPU's current memory usage, without a recording. None means unknown."""

from dataclasses import dataclass, field

from gpumem_magic.trace.model import Process, RetainedMemory


@dataclass(frozen=True)
class AllocatorUsage:
    device: str
    framework: str
    gpu_uuid: str
    gpu_name: str
    total_bytes: int
    limit_bytes: int | None
    allocated_bytes: int
    reserved_bytes: int
    non_allocator_bytes: int | None  # all other memory in use on the GPU
    preallocates: bool = False
    block_bytes: dict[int, int] = field(default_factory=dict)  # by address; a block can be larger than its tensor
    workspace_addresses: frozenset[int] = frozenset()  # of the blocks that have a library's workspace size
    retained_memory: list[RetainedMemory] = field(default_factory=list)  # the largest few dozen
    traced_bytes: int = 0  # all memory with a known referrer, including what `retained_memory` omits
    workspace_bytes: int = 0

    @property
    def untraced_bytes(self) -> int:
        return max(0, self.allocated_bytes - self.traced_bytes - self.workspace_bytes)


@dataclass(frozen=True)
class DeviceUsage:
    title: str
    total_bytes: int
    allocators: list[AllocatorUsage]
    cuda_context_bytes: int | None
    non_allocator_bytes: int | None  # the CUDA context plus other processes
    processes: list[Process]
    includes_driver_reserved: bool = False  # in `total_bytes` and `non_allocator_bytes`, if NVML omits its size


@dataclass(frozen=True)
class ReleasedReferences:
    """The names of the IPython references that `%gpumem_free` released."""

    dropped: list[str]
    pruned: list[str]  # cached outputs that lost only their GPU tensors and graphs
