"""Waits for TensorFlow's runtime to start, which fixes the size of each GPU's pool. Never starts it."""

import os
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any

import tensorflow as tf

from gpumem_magic.backends.tensorflow import private
from gpumem_magic.capture.patches import Undo, patch_attribute
from gpumem_magic.capture.wrappers import wrap_method

RESTART_ADVICE = "restart the kernel and set the limit before TensorFlow first uses the GPU"
POOL_FIXED_BY_SESSION = f"a tf.compat.v1.Session has already fixed TensorFlow's pool; {RESTART_ADVICE}"


@dataclass(frozen=True)
class Gpu:
    """A logical GPU. Virtual devices of one physical GPU have the same `cuda_index`."""

    index: int
    cuda_index: int
    limit_bytes: int  # of its pool
    allows_growth: bool  # according to the config and the environment

    @property
    def name(self) -> str:
        return f"GPU:{self.index}"

    @property
    def allocator(self) -> str:
        return f"GPU_{self.index}_bfc"


@dataclass(frozen=True, eq=False)
class StartupListener:
    # Takes the mutable ConfigProto, an ExitStack that closes after startup, and whether the startup is eager.
    before_start: Callable[[Any, ExitStack, bool], None]
    after_start: Callable[[list[Gpu]], None]


_listeners: list[StartupListener] = []
_patches = ExitStack()


def add_startup_listener(listener: StartupListener) -> Undo:
    """Notify `listener` once: now, or when the user's code starts the eager context, or creates or runs a Session."""
    if eager_context := private.get_initialized_context():
        listener.after_start(_list_eager_gpus(eager_context))
        return lambda: None
    if not _listeners:
        _patch_startup()
    _listeners.append(listener)
    if has_only_sessions():
        for session in private.find_open_sessions():
            register_session(session)

    def remove_listener() -> None:
        if listener in _listeners:
            _listeners.remove(listener)
        if not _listeners:
            _patches.close()

    return remove_listener


def register_session(session: Any) -> None:
    if _listeners and not session.sess_str:
        limits_bytes = [device.memory_limit_bytes for device in session.list_devices() if device.device_type == "GPU"]
        _notify_after_start(_list_gpus(private.get_session_config(session), limits_bytes))


def list_running_gpus() -> list[Gpu]:
    """Return no GPUs if the runtime has not started."""
    gpus: list[Gpu] = []
    remove_listener = add_startup_listener(StartupListener(lambda *_: None, gpus.extend))
    remove_listener()
    return gpus


def has_only_sessions() -> bool:
    """If so, the pools exist, but allocating from them would start the eager context."""
    return private.has_created_session() and not private.get_initialized_context()


def get_cuda_indexes(config: Any) -> list[int]:
    """Return the CUDA index of each logical GPU of `config`. Do not call before the runtime is about to start."""
    options = config.gpu_options
    visible_indexes = [int(index) for index in options.visible_device_list.split(",") if index.strip()]
    indexes = visible_indexes or list(range(len(tf.config.list_physical_devices("GPU"))))
    indexes = indexes[: config.device_count.get("GPU")]
    virtual_counts = [len(device.memory_limit_mb) or 1 for device in options.experimental.virtual_devices]
    pairs = zip(indexes, virtual_counts or [1] * len(indexes), strict=False)
    return [index for index, count in pairs for _ in range(count)]


def _patch_startup() -> None:
    original_ensure_initialized, original_session_init = private.Context.ensure_initialized, private.Session.__init__

    def ensure_initialized(eager_context: Any) -> None:
        __tracebackhide__ = True
        if private.is_initialized(eager_context) or not _listeners:
            original_ensure_initialized(eager_context)
            return
        config = eager_context.config
        with _notify_before_start(config, is_eager=True) as exit_stack:
            exit_stack.callback(patch_attribute(private.Context, "config", property(lambda _self: config)))
            original_ensure_initialized(eager_context)
        _notify_after_start(_list_eager_gpus(eager_context))

    def init_session(session: Any, target: str = "", graph: Any = None, config: Any = None) -> None:
        __tracebackhide__ = True
        if target or not isinstance(config, tf.compat.v1.ConfigProto | None):
            original_session_init(session, target, graph, config)
            return
        config_copy = tf.compat.v1.ConfigProto()
        config_copy.CopyFrom(private.get_default_config() if config is None else config)
        with _notify_before_start(config_copy, is_eager=False):
            original_session_init(session, target, graph, config_copy)
        register_session(session)

    _patches.callback(patch_attribute(private.Context, "ensure_initialized", ensure_initialized))
    _patches.callback(patch_attribute(private.Session, "__init__", init_session))
    _patches.callback(wrap_method(*private.SESSION_RUN, lambda session, *_: register_session(session)))


def _notify_before_start(config: Any, *, is_eager: bool) -> ExitStack:
    with ExitStack() as exit_stack:
        if not private.has_created_session():  # otherwise the pools already exist
            for listener in _listeners:
                listener.before_start(config, exit_stack, is_eager)
        return exit_stack.pop_all()


def _notify_after_start(gpus: list[Gpu]) -> None:
    listeners, _listeners[:] = list(_listeners), []
    _patches.close()
    for listener in listeners:
        listener.after_start(gpus)


def _list_eager_gpus(eager_context: Any) -> list[Gpu]:
    return _list_gpus(eager_context.config, private.get_pool_limits_bytes(eager_context))


def _list_gpus(config: Any, limits_bytes: list[int]) -> list[Gpu]:
    override = os.environ.get("TF_FORCE_GPU_ALLOW_GROWTH")
    allows_growth = override == "true" if override in ("true", "false") else config.gpu_options.allow_growth
    pairs = zip(get_cuda_indexes(config), limits_bytes, strict=False)
    return [Gpu(index, cuda_index, limit_bytes, allows_growth) for index, (cuda_index, limit_bytes) in enumerate(pairs)]
