"""Find allocator settings that reduce the memory requirement in a replay."""

from typing import NamedTuple

from gpumem_magic.analysis.replay.fit import MAX_CONFIRM_REQUESTS, find_min_gpu_bytes
from gpumem_magic.analysis.replay.replayer import Replayer
from gpumem_magic.sizes import GpuSpec


class Tuning(NamedTuple):
    settings: str
    instruction: str
    min_gpu_bytes: int


def find_tuning(replayer: Replayer, gpu: GpuSpec) -> Tuning | None:
    """Return the first alternative setting with which the recording fits `gpu`."""
    model, truncated = replayer.model, replayer.sequence.truncate(MAX_CONFIRM_REQUESTS)
    if model.get_available_bytes(gpu) < truncated.peak_requested_bytes:
        return None
    for settings in model.list_alternative_settings():
        if replayer.is_on_windows and "expandable_segments" in settings:
            continue  # PyTorch ignores this setting on Windows
        if all(
            replayer.run_replay(gpu, settings, sequence).is_successful for sequence in (truncated, replayer.sequence)
        ):
            min_gpu_bytes = min(gpu.size_bytes, find_min_gpu_bytes(replayer, settings))
            return Tuning(settings, model.format_instruction(settings), min_gpu_bytes)
    return None
