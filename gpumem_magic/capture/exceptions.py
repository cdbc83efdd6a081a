"""Extracts out-of-memory details from an exception object."""

from collections.abc import Iterator
from contextlib import suppress

from gpumem_magic.importers.oom_message import parse_oom_message
from gpumem_magic.trace.oom_message import MessageKind, OomMessage

_MAX_CHAIN_LENGTH = 10
_MAX_MESSAGE_LENGTH = 100_000


def iter_exception_chain(error: BaseException | None) -> Iterator[BaseException]:
    """Yield `error` and its causes. Libraries often wrap the allocator's error in their own."""
    for _ in range(_MAX_CHAIN_LENGTH):
        if error is None:
            return
        yield error
        error = error.__cause__ or (error.__context__ if "memory" in _format_error(error).lower() else None)


def parse_memory_error(error: BaseException | None) -> OomMessage | None:
    chain = list(iter_exception_chain(error))
    text = "\n".join(f"{type(cause).__name__}: {_format_error(cause)}" for cause in chain)
    if chain and (message := parse_oom_message(text)):
        return message
    return OomMessage(MessageKind.HOST, "", {}) if any(isinstance(cause, MemoryError) for cause in chain) else None


def _format_error(error: BaseException) -> str:
    with suppress(Exception):  # a user-defined __str__ can raise
        return str(error)[-_MAX_MESSAGE_LENGTH:]
    return ""
