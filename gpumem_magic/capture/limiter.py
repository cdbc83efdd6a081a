"""The interface of a framework's memory limiter, and the state that all limiters share."""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Protocol

from gpumem_magic.capture.patches import Undo
from gpumem_magic.sizes import Size

# By device index. The key None applies to every device without its own entry.
type RequestedLimits = dict[int | None, Size | None]

FREE_MEMORY_ADVICE = "free some tensors (the last traceback can hold them too) or choose a larger size"


class MemoryLimiter(Protocol):
    limit_bytes: dict[int, int]  # the limits in effect, by device index

    def activate_on_startup(self, state: "LimitState") -> Undo:
        """Call `state.activate_limiter` when the framework's GPU runtime starts, or now if it is running."""

    def apply_limits(self, requested: RequestedLimits, *, must_fit: bool) -> None:
        """Raise LimitError, and change nothing, if `must_fit` is set and a limit is out of range."""

    def refresh_limits(self) -> None: ...

    def describe_limits(self) -> str: ...


@dataclass
class LimitState:
    requested: RequestedLimits = field(default_factory=dict)
    persistent: RequestedLimits = field(default_factory=dict)  # `requested` without a limit for one cell or block
    active_limiters: dict[str, MemoryLimiter] = field(default_factory=dict)  # by backend name
    has_gpu_by_backend: dict[str, bool] = field(default_factory=dict)
    is_user_request: bool = False  # True during the call that sets a limit, whose caller can receive an error

    @property
    def has_no_gpu(self) -> bool:
        return bool(self.has_gpu_by_backend) and not any(self.has_gpu_by_backend.values())

    def activate_limiter(self, backend_name: str, limiter: MemoryLimiter) -> None:
        with self.catch_startup_error():
            limiter.apply_limits(self.requested, must_fit=True)
            self.active_limiters[backend_name] = limiter

    @contextmanager
    def catch_startup_error(self) -> Iterator[None]:
        """Outside a user request, warn instead of raising: an error would break the framework for the process."""
        try:
            yield
        except Exception as error:
            if self.is_user_request:
                raise
            if not self.active_limiters:
                self.requested = self.persistent = {}
            warnings.warn_explicit(f"no limit was set: {error}", UserWarning, "gpumem", 0)


def get_requested_size(requested: RequestedLimits, device_index: int) -> Size | None:
    return requested.get(device_index, requested.get(None))
