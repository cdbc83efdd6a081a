"""The description and the fix for each OOM cause. Framework-specific text is in `_RECOMMENDATIONS`."""

from dataclasses import dataclass
from typing import NamedTuple

from gpumem_magic.analysis.oom_causes import Cause, MemoryStats
from gpumem_magic.sizes import format_bytes

GENERIC_CAPACITY_FIX = "Reduce the batch size, the input size or the model size."
GENERIC_FRAGMENTATION_FIX = "Allocate long-lived tensors first, and keep tensor sizes uniform."
HOST_RAM_FIX = "Load less data at once, use fewer data-loading workers, or check that the model is on the GPU."

_SMALL_REQUEST_FRACTION = 0.02  # of the allocated bytes


@dataclass(frozen=True)
class Recommendations:
    disable_gradients: str = "Disable gradients for this code."
    store_host_values: str = "Store plain numbers or copies in host memory instead."
    defragment: str = GENERIC_FRAGMENTATION_FIX
    cap_setting: str = "the allocator's cap"
    enable_growth: str = "Let the allocator grow on demand."
    release_models: str = ""
    after_failed_allocation: str = "The framework continued without that memory."


_RECOMMENDATIONS = {
    "pytorch": Recommendations(
        disable_gradients="Run this code under `with torch.no_grad():`; model.eval() does not disable gradients.",
        store_host_values="Store `.item()` or `.detach().cpu()` instead; `.cpu()` alone keeps the autograd graph.",
        defragment="Set PYTORCH_CUDA_ALLOC_CONF=expandable_segments:True and restart the kernel. "
        "Windows does not support that setting, so try max_split_size_mb:128 there. "
        "Run the cell under %%gpumem to see in advance which setting helps.",
        cap_setting="torch.cuda.set_per_process_memory_fraction",
        after_failed_allocation="PyTorch then frees its cache and retries.",
    ),
    "tensorflow": Recommendations(
        disable_gradients="Move this code out of the GradientTape.",
        store_host_values="Store `.numpy()` instead. predict() keeps all its results on the GPU, so call it on slices.",
        defragment="Set TF_GPU_ALLOCATOR=cuda_malloc_async and restart the kernel.",
        cap_setting="per_process_gpu_memory_fraction or memory_limit",
        enable_growth="Restart, and call tf.config.experimental.set_memory_growth(gpu, True) before TensorFlow's "
        "first op.",
        release_models=" Then call keras.backend.clear_session().",
        after_failed_allocation="TensorFlow continued without that memory, possibly more slowly.",
    ),
}

CAUSE_DESCRIPTIONS = {
    Cause.TOO_LARGE_FOR_GPU: "one allocation is larger than the GPU",
    Cause.WORKING_SET_TOO_BIG: "the job needs more GPU memory than is available",
    Cause.FRAGMENTATION: "memory is fragmented, so no free block is large enough",
    Cause.OTHER_PROCESS: "another process or library is using the GPU",
    Cause.CAP: "a memory fraction caps the allocator",
    Cause.SEGMENT_RESERVE: "the request exceeds the maximum size of an expandable segment",
    Cause.DRIVER_FAILURE: "the driver failed an allocation although memory was free",
    Cause.HOST_RAM: "the host ran out of RAM, not GPU memory",
    Cause.NOT_FATAL_WARNING: "this is only a warning",
    Cause.UNDETERMINED: "the memory statistics do not identify the cause",
}


class Advice(NamedTuple):
    evidence: str
    fix: str
    saves_bytes: int | None = None


def get_recommendations(framework: str) -> Recommendations:
    return _RECOMMENDATIONS.get(framework, Recommendations())


def capitalize_first(text: str) -> str:
    return text[:1].upper() + text[1:]


def build_advice(cause: Cause, stats: MemoryStats, framework: str, *, device_noun: str = "GPU") -> Advice:
    """`cause` is the first result of `rank_causes(stats)`. `device_noun` names what `stats.total_bytes` measures."""
    recommendations = get_recommendations(framework)
    requested, free, total = map(format_bytes, (stats.requested_bytes, stats.free_bytes, stats.total_bytes))
    is_small_request = _SMALL_REQUEST_FRACTION * (stats.allocated_bytes or 0) > (stats.requested_bytes or 0)
    prefix = f"The request was only {requested}, so memory was already full. " if is_small_request else ""
    match cause:
        case Cause.TOO_LARGE_FOR_GPU:
            capacity = f"the whole {device_noun} ({total})" if stats.total_bytes else "any GPU"
            return Advice(
                f"The request of {requested} is larger than {capacity}, so freeing memory cannot help.",
                "Check the shapes on that line for an unintended broadcast or an oversized input, or split the "
                "operation into chunks.",
            )
        case Cause.CAP:
            return Advice(
                f"{prefix}The allocator may reserve only {format_bytes(stats.cap_bytes)} of the {device_noun}'s "
                f"{total}, and {free} more was free. A lower fraction only lowers this cap; it saves no memory.",
                f"Raise or remove {recommendations.cap_setting}; a library may have set it.",
                stats.free_bytes,
            )
        case Cause.SEGMENT_RESERVE:
            return Advice(
                f"expandable_segments_reserve limits each segment to {format_bytes(stats.segment_reserve_bytes)}, "
                f"and a request of {requested} cannot span segments.",
                "Remove expandable_segments_reserve and expandable_segments_reserve_by_class from "
                "PYTORCH_CUDA_ALLOC_CONF or PYTORCH_ALLOC_CONF, and restart.",
            )
        case Cause.DRIVER_FAILURE:
            cap = f" or the cap of {format_bytes(stats.cap_bytes)}" if stats.cap_bytes else ""
            return Advice(
                f"{free} was free for a request of {requested}. The cause is not fragmentation{cap}, and "
                "max_split_size_mb cannot help.",
                "On Windows and WSL, GPU memory counts against the commit limit, which is RAM plus the page file: "
                "check it in Task Manager, and enlarge the page file. Elsewhere, check `ulimit -v` and any GPU quota.",
            )
        case Cause.OTHER_PROCESS:
            if stats.other_processes_bytes is None:
                saves_bytes = stats.external_bytes
                usage = (
                    f"{format_bytes(stats.non_allocator_bytes)} is in use outside this allocator, "
                    "far more than a CUDA context"
                )
            elif stats.other_libraries_bytes > stats.other_processes_bytes:
                saves_bytes = stats.other_libraries_bytes
                usage = f"Another library in this process, such as TensorFlow, holds about {format_bytes(saves_bytes)}"
            else:
                saves_bytes = stats.other_processes_bytes
                usage = f"Other processes hold {format_bytes(saves_bytes)}"
            allocated = format_bytes(stats.allocated_bytes)
            return Advice(
                f"{usage}. The {device_noun} has {total}, and this job had allocated {allocated}.",
                "Find the process with %gpumem_who or nvidia-smi and stop it, or select another GPU with "
                "CUDA_VISIBLE_DEVICES.",
                saves_bytes,
            )
        case Cause.FRAGMENTATION:
            return Advice(
                f"{format_bytes(stats.cached_bytes)} was reserved but unallocated and {free} was free, but no free "
                f"block could hold {requested}.",
                recommendations.defragment,
            )
        case Cause.WORKING_SET_TOO_BIG:
            required_bytes = (stats.allocated_bytes or 0) + (stats.requested_bytes or 0)
            available_bytes = (stats.total_bytes or 0) - (stats.non_allocator_bytes or 0)
            evidence = (
                f"{prefix}Including the failed request, the job needed at least {format_bytes(required_bytes)}, "
                f"and {format_bytes(available_bytes)} was available to it."
            )
            if required_bytes < available_bytes:
                evidence += " That is not enough, because an allocator always loses a few percent to fragmentation."
            return Advice(evidence, GENERIC_CAPACITY_FIX)
    return Advice("", "Run the cell again under %%gpumem to record the GPU's memory at the failure.")
