"""Distinguishes exceptions from the user's signal handlers, such as timeouts, from internal errors."""

import inspect
from contextlib import suppress
from itertools import pairwise
from traceback import walk_tb
from types import FrameType, TracebackType
from typing import Any


def is_from_signal_handler(error: BaseException) -> bool:
    """Python calls a handler on top of the interrupted frame, and passes that frame as the last argument."""
    frames = [frame for frame, _ in walk_tb(error.__traceback__)]
    return any(_has_signal_arguments(callee, caller) for caller, callee in pairwise(frames))


class suppress_internal(suppress):  # noqa: N801 - named like its base class
    """Like `contextlib.suppress`, except that an exception from a signal handler propagates."""

    def __exit__(
        self, error_type: type[BaseException] | None, error: BaseException | None, traceback: TracebackType | None
    ) -> bool:
        if error is None:
            return False
        return super().__exit__(error_type, error, traceback) and not is_from_signal_handler(error)


def _has_signal_arguments(callee: FrameType, interrupted: FrameType) -> bool:
    code = callee.f_code
    has_varargs = bool(code.co_flags & inspect.CO_VARARGS)
    if not has_varargs and code.co_argcount < 2:
        return False
    variables = callee.f_locals
    arguments: list[Any] = [variables.get(name) for name in code.co_varnames[: code.co_argcount]]
    varargs = variables.get(code.co_varnames[code.co_argcount + code.co_kwonlyargcount]) if has_varargs else None
    if type(varargs) is tuple:
        arguments += varargs
    return any(issubclass(type(signum), int) and frame is interrupted for signum, frame in pairwise(arguments))
