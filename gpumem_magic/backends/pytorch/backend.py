"""The PyTorch backend. Its parts are imported on demand, because other versions and CPU builds lack their imports."""

import torch

from gpumem_magic.backends.pytorch import private
from gpumem_magic.backends.pytorch.compatibility import describe_unsupported_version
from gpumem_magic.capture.backend import Backend, CaptureContext, Recorder
from gpumem_magic.capture.inspector import TensorInspector
from gpumem_magic.capture.limiter import MemoryLimiter
from gpumem_magic.errors import LimitError

_COUNTERS_ONLY_NOTICE = (
    "so this report is from its counters. The peak is exact, but there are no layers, lines or individual blocks, "
    "and a step has its own peak only if it exceeds all earlier steps."
)


class TorchBackend:
    name = "pytorch"

    def start_recorder(self, context: CaptureContext) -> Recorder | None:
        if reason := describe_unsupported_version():
            context.warnings.add(f"PyTorch cannot be recorded: {reason}.")
            return None
        if warning := _describe_missing_history():
            from gpumem_magic.backends.pytorch.cuda.counter_recorder import CounterRecorder

            return CounterRecorder(context, warning)
        from gpumem_magic.backends.pytorch.recorder import TorchRecorder

        return TorchRecorder(context)

    def create_limiter(self) -> MemoryLimiter | None:
        if reason := describe_unsupported_version(for_limit=True):
            raise LimitError(f"PyTorch cannot be limited: {reason}")
        if not private.has_gpu():
            return None
        from gpumem_magic.backends.pytorch.cuda.limiter import CudaLimiter

        return CudaLimiter(self.name)

    def create_inspector(self, *, on_host: bool) -> TensorInspector | None:
        if not (on_host or torch.cuda.is_initialized()) or describe_unsupported_version():
            return None
        from gpumem_magic.backends.pytorch.inspector import TorchInspector

        return TorchInspector(self.name, on_host=on_host)


def _describe_missing_history() -> str:
    """Return a warning if only the allocator's counters can be recorded, or else ""."""
    if not private.has_gpu():
        return ""
    if torch.cuda.get_allocator_backend() == "cudaMallocAsync":
        return f"The cudaMallocAsync backend keeps no history, {_COUNTERS_ONLY_NOTICE}"
    if private.can_tag_events():
        return ""
    return (
        f"PyTorch {torch.__version__.partition('+')[0]} cannot label its allocations, {_COUNTERS_ONLY_NOTICE} "
        "PyTorch 2.10 or later gives the full report."
    )


BACKEND: Backend = TorchBackend()
