"""The process's GPU memory limits. A limit is pending until the user's code starts a framework's GPU runtime."""

import importlib.util
import re
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial

from gpumem_magic.capture import nvml
from gpumem_magic.capture.limiter import LimitState, RequestedLimits, get_requested_size
from gpumem_magic.capture.patches import call_when_imported
from gpumem_magic.capture.registry import BACKENDS, get_backend, load_backend
from gpumem_magic.errors import LimitError
from gpumem_magic.sizes import Size, format_bytes

_state = LimitState()
_startup_hooks = ExitStack()


@dataclass(frozen=True, repr=False)
class LimitStatus:
    """A description of the current limits, which a notebook displays as plain text."""

    text: str

    def __repr__(self) -> str:
        return self.text


def set_limit(size: Size | None, device: int | str | None = None) -> None:
    """If `device` is None, replace every limit."""
    _request_limits({None: size} if device is None else _state.requested | {_parse_device_index(device): size})
    _state.persistent = _state.requested


@contextmanager
def apply_temporary_limit(size: Size) -> Iterator[None]:
    previous = _state.requested
    _request_limits({None: size})
    temporary = _state.requested
    try:
        yield
    finally:
        if _state.requested is temporary:  # otherwise the block has set its own limit
            _apply_limits(previous)


def refresh_limits() -> None:
    """Measure the CUDA context again, because it grows as kernels load."""
    for limiter in _state.active_limiters.values():
        limiter.refresh_limits()


def is_limit_set() -> bool:
    return bool(_state.requested)


def is_limit_pending() -> bool:
    return bool(_state.requested) and not _state.active_limiters and not _state.has_no_gpu


def get_limit_bytes(backend_name: str, device_index: int) -> int | None:
    if limiter := _state.active_limiters.get(backend_name):
        return limiter.limit_bytes.get(device_index)
    if _state.active_limiters:
        return None
    size = get_requested_size(_state.requested, device_index)
    return int(size.amount) if size and not size.is_fraction else None


def get_limit_status() -> LimitStatus:
    warnings = [
        entry.pending_limit_warning
        for framework_module, entry in BACKENDS.items()
        if entry.pending_limit_warning and _state.persistent and _may_start_later(framework_module)
    ]
    return LimitStatus("\n".join([_describe_limits(), *warnings]))


def _request_limits(requested: RequestedLimits) -> None:
    """Apply and validate `requested`. On LimitError, restore the previous limits."""
    previous = _state.requested
    try:
        _state.is_user_request = True
        _apply_limits(requested)
        if not _state.active_limiters:
            _validate_pending_limits()
    except LimitError:
        _state.is_user_request = False
        _apply_limits(previous)
        raise
    finally:
        _state.is_user_request = False


def _apply_limits(requested: RequestedLimits) -> None:
    _state.requested = requested if any(requested.values()) else {}
    _startup_hooks.close()
    # Preallocated pools come first, because a caching allocator gets the memory that they leave.
    for framework_module in reversed(BACKENDS):
        backend = get_backend(framework_module)
        if backend and (limiter := _state.active_limiters.get(backend.name)):
            limiter.apply_limits(_state.requested, must_fit=_state.is_user_request)
            if not limiter.limit_bytes and not _state.requested:
                del _state.active_limiters[backend.name]
        elif _state.requested:
            _startup_hooks.callback(call_when_imported(framework_module, partial(_schedule_limiter, framework_module)))


def _schedule_limiter(framework_module: str) -> None:
    with _state.catch_startup_error():
        backend = load_backend(framework_module)
        limiter = backend.create_limiter()
        _state.has_gpu_by_backend[backend.name] = limiter is not None
        if limiter:
            _startup_hooks.callback(limiter.activate_on_startup(_state))


def _validate_pending_limits() -> None:
    largest_bytes = nvml.get_largest_gpu_bytes()
    for size in filter(None, _state.requested.values()):
        if size.is_fraction and _state.has_no_gpu:
            raise LimitError(
                f"the limit {size} is a fraction of GPU memory, but no GPU was found; pass an absolute size such as 6GB"
            )
        if largest_bytes and not _state.has_no_gpu and size.to_bytes(largest_bytes) > largest_bytes:
            raise LimitError(f"{size} is more than the largest GPU here has, {format_bytes(largest_bytes)}")


def _may_start_later(framework_module: str) -> bool:
    """Whether the framework is not limited yet, and could still start on a GPU."""
    if backend := get_backend(framework_module):
        return backend.name not in _state.active_limiters and _state.has_gpu_by_backend.get(backend.name, False)
    return not _state.has_no_gpu and importlib.util.find_spec(framework_module) is not None


def _describe_limits() -> str:
    if _state.active_limiters:
        return "\n".join(limiter.describe_limits() for limiter in _state.active_limiters.values())
    if not _state.requested:
        return "No limit: each GPU has its full size."
    sizes_text = "; ".join(
        (str(size) if size else "none") + ("" if device_index is None else f" on cuda:{device_index}")
        for device_index, size in _state.requested.items()
    )
    if _state.has_no_gpu:
        return f"Limit: {sizes_text}. There is no GPU, so estimates are drawn against it and nothing fails."
    default_size, gpu_bytes = _state.requested.get(None), nvml.get_largest_gpu_bytes()
    if default_size and default_size.is_fraction and gpu_bytes:
        sizes_text += f" ({format_bytes(default_size.to_bytes(gpu_bytes))} of {format_bytes(gpu_bytes)})"
    return (
        f"Limit: {sizes_text}. It takes effect when PyTorch or TensorFlow first uses a GPU. "
        "The CUDA context is measured then, and the allocator gets the rest."
    )


def _parse_device_index(device: int | str) -> int:
    if match := re.fullmatch(r"(?:(?:cuda|gpu):? ?)?(\d{1,3})", str(device).strip().lower()):
        return int(match[1])
    raise LimitError(f"{str(device)[:40]!r} is not a device; pass an index or a name such as 0 or cuda:0")
