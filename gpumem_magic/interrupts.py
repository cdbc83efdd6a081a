"""Defers signal handlers during work that their exceptions must not interrupt."""

import signal
import sys
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

_DEFERRED_SIGNALS = signal.valid_signals() - {signal.SIGTERM}  # capture/termination.py defers SIGTERM


@contextmanager
def defer_interrupts() -> Iterator[None]:
    """The Python handler of a signal that arrives in the block, such as SIGINT or SIGALRM, runs at its end."""
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    handlers = {int(number): handler for number in _DEFERRED_SIGNALS if callable(handler := signal.getsignal(number))}
    pending_signals: list[int] = []
    try:
        with ExitStack() as exit_stack:
            for number, handler in handlers.items():
                exit_stack.callback(signal.signal, number, handler)
                signal.signal(number, lambda received, _frame: pending_signals.append(received))
            yield
    finally:
        for number in dict.fromkeys(pending_signals):
            handlers[number](number, sys._getframe())
