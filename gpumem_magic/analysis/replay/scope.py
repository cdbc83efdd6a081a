"""What a recording's verdicts cannot cover: the rest of a run that ended early, and another vendor's GPUs."""

import re

from gpumem_magic.analysis.replay.request_sequence import get_fatal_oom
from gpumem_magic.trace.model import Device, Trace

ROCM_LIMITATION = "it was recorded on ROCm, whose kernels, workspaces and context differ from an NVIDIA GPU's"

_AMD_GPU_NAME = re.compile(r"\b(?:AMD|Radeon|Instinct)\b")


def describe_early_end(trace: Trace) -> str:
    """Return why the recording lacks the rest of its run, or "" if the run finished."""
    if trace.error in ("KeyboardInterrupt", "CancelledError"):
        return "the run was interrupted"
    if trace.error:
        return f"the run ended with {trace.error}"
    if any(map(get_fatal_oom, trace.devices)):
        return "the run ran out of memory"
    return "the recording was saved before the run ended" if trace.is_partial else ""


def is_rocm(device: Device) -> bool:
    """Files that were saved without `Device.is_rocm` have only the GPU's name."""
    return device.is_rocm or bool(_AMD_GPU_NAME.search(device.gpu_name))
