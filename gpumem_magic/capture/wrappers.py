"""Wraps a framework's methods with enter and exit callbacks, without changing tracebacks."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from functools import wraps
from typing import Any

from gpumem_magic.capture.patches import Undo, patch_attribute

type ExitCallback = Callable[[], None] | None


def wrap_method(
    owner: Any, name: str, on_enter: Callable[..., ExitCallback], guard: AbstractContextManager[None] | None = None
) -> Undo:
    """`on_enter` receives the call's arguments, and may return a callback for its end. Both run inside `guard`."""
    original, guard = getattr(owner, name), guard or nullcontext()

    @wraps(original)  # AutoGraph skips the wrapper because it has the original's module name
    def call_wrapped(*args: Any, **kwargs: Any) -> Any:
        __tracebackhide__ = True
        on_exit = None
        with guard:
            on_exit = on_enter(*args, **kwargs)
        try:
            return original(*args, **kwargs)
        except BaseException as error:
            drop_wrapper_frame(error)
            raise
        finally:
            if on_exit:
                with guard:
                    on_exit()

    return patch_attribute(owner, name, call_wrapped)


def drop_wrapper_frame(error: BaseException) -> None:
    """Remove the caller's frame from the traceback of `error`. A bare `raise` does not add it again."""
    if error.__traceback__:
        error.__traceback__ = error.__traceback__.tb_next
