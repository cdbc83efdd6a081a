"""Checks whether the installed PyTorch and its allocator can be recorded."""

from collections.abc import Callable

import torch

from gpumem_magic.backends.pytorch import private
from gpumem_magic.capture.capture_warnings import RECORDING_FAILED_WARNING, CaptureWarnings
from gpumem_magic.capture.patches import Undo


def get_versions() -> dict[str, str]:
    return {"torch": str(torch.__version__)} | ({"cuda": torch.version.cuda} if torch.version.cuda else {})


def describe_unsupported_version(*, for_limit: bool = False) -> str:
    """Return the reason, or "" for a supported version. Check it before importing the rest of this package."""
    if private.has_required_apis(for_limit=for_limit):
        return ""
    return f"version {torch.__version__.partition('+')[0]} is not supported; install PyTorch 2.10 or later"


def call_when_allocator_ready(callback: Callable[[], None], warnings: CaptureWarnings) -> Undo:
    """Call `callback` when CUDA is initialized, or add a warning if PyTorch's allocator is not in use then."""

    def check_allocator() -> None:
        with warnings.catch_internal_error(RECORDING_FAILED_WARNING):
            if reason := private.describe_unsupported_allocator():
                warnings.add(f"PyTorch cannot be recorded: {reason}.")
            else:
                callback()

    return private.call_on_cuda_init(check_allocator)
