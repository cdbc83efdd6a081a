"""Handles SIGTERM, which a launcher sends to the remaining ranks when one rank fails."""

import os
import signal
import socket
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import FrameType

_GRACE_PERIOD_S = 3  # torchrun sends SIGKILL after 30 s


class Terminated(BaseException):
    """Unwinds the script on SIGTERM, as KeyboardInterrupt does on SIGINT."""


class SigtermHandler:
    """Active until `uninstall`. It yields to the script's own handler, and does nothing outside the main thread."""

    def __init__(self, on_timeout: Callable[[Terminated], object]) -> None:
        """Python runs no handler while blocked in a collective. A watchdog thread then calls `on_timeout` and exits."""
        self._on_timeout = on_timeout
        self._shutdown_lock = threading.Lock()
        self._has_received_signal = False
        self._watchdog: threading.Thread | None = None
        if (
            signal.getsignal(signal.SIGTERM) is not signal.SIG_DFL
            or threading.current_thread() is not threading.main_thread()
        ):
            return
        self._reader, self._writer = socket.socketpair()
        self._writer.setblocking(False)
        signal.signal(signal.SIGTERM, self._handle_signal)
        if (previous_fd := signal.set_wakeup_fd(self._writer.fileno(), warn_on_full_buffer=False)) != -1:
            signal.set_wakeup_fd(previous_fd)  # it belongs to an event loop, and a process has only one
        self._watchdog = threading.Thread(target=self._run_watchdog, name="gpumem-sigterm", daemon=True)
        self._watchdog.start()
        _active_handlers.append(self)

    def defer_signal(self) -> None:
        """Defer SIGTERM until `uninstall`. If `on_timeout` has started, this never returns."""
        self._shutdown_lock.acquire()

    @contextmanager
    def defer_during_block(self) -> Iterator[None]:
        self.defer_signal()
        try:
            yield
        finally:
            self.uninstall()

    def uninstall(self) -> None:
        """Restore the default handler, and deliver a deferred SIGTERM."""
        if self._watchdog and self in _active_handlers:
            self._restore_default_handler()
            if self._has_received_signal:
                signal.raise_signal(signal.SIGTERM)
            self._writer.shutdown(socket.SHUT_WR)
            self._watchdog.join()
            self._writer.close()
            self._reader.close()

    @property
    def _is_current_handler(self) -> bool:
        return signal.getsignal(signal.SIGTERM) == self._handle_signal

    def _restore_default_handler(self) -> None:
        _active_handlers.remove(self)
        if self._is_current_handler:
            signal.signal(signal.SIGTERM, signal.SIG_DFL)
        if (current_fd := signal.set_wakeup_fd(-1)) != self._writer.fileno():
            signal.set_wakeup_fd(current_fd)

    def _handle_signal(self, _signum: int, _frame: FrameType | None) -> None:
        if self._is_current_handler:  # some handlers chain to the one that they replaced
            self._has_received_signal = True
            if self not in _active_handlers:  # other code has reinstalled it after `uninstall`
                signal.signal(signal.SIGTERM, signal.SIG_DFL)
                signal.raise_signal(signal.SIGTERM)
            if not self._shutdown_lock.locked():
                raise Terminated

    def _run_watchdog(self) -> None:
        while signal_numbers := self._reader.recv(64):
            if signal.SIGTERM in signal_numbers and self._is_current_handler:
                time.sleep(_GRACE_PERIOD_S)
                if self._shutdown_lock.acquire(blocking=False):
                    try:
                        self._on_timeout(Terminated())
                    finally:
                        os._exit(128 + signal.SIGTERM)


_active_handlers: list[SigtermHandler] = []


def _restore_handlers_in_child() -> None:
    """A process pool also stops its workers with SIGTERM."""
    while _active_handlers:
        _active_handlers[-1]._restore_default_handler()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_restore_handlers_in_child)
