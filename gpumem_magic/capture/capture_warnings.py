"""Warnings about what a recording lacks. An internal error becomes a warning, and never reaches the user's code."""

from dataclasses import dataclass

from gpumem_magic.capture.signals import is_from_signal_handler
from gpumem_magic.redaction.text import redact_text

RECORDING_FAILED_WARNING = "The memory could not be recorded"
READ_FAILED_WARNING = "Some events could not be read"


class CaptureWarnings:
    def __init__(self) -> None:
        self._messages: dict[str, str] = {}  # by warning; a message may add the details of an error

    def add(self, warning: str) -> None:
        self._messages[warning] = warning

    def catch_internal_error(self, warning: str) -> "_ErrorGuard":
        """Return a reusable context manager that suppresses an error, and adds `warning` with its details."""
        return _ErrorGuard(self._messages, warning)

    def get_messages(self) -> list[str]:
        return list(self._messages.values())


@dataclass(frozen=True)
class _ErrorGuard:
    messages: dict[str, str]
    warning: str

    def __enter__(self) -> None:
        pass

    def __exit__(self, _error_type: object, error: BaseException | None, _traceback: object) -> bool:
        if not isinstance(error, Exception) or is_from_signal_handler(error):
            return False
        detail = redact_text(str(error).partition("\n")[0])[:200]
        self.messages.setdefault(self.warning, f"{self.warning} ({type(error).__name__}: {detail})")
        return True
