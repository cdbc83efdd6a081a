"""Redacts one self-contained text."""

from gpumem_magic.redaction.redactor import Redactor
from gpumem_magic.redaction.scanner import SensitiveDataScanner, TextKind


def redact_source(source: str) -> str:
    """For code, and for expressions such as layer names. Pass the whole cell or file, as a secret can span lines."""
    return redact(source, TextKind.SOURCE)


def redact_text(text: str) -> str:
    """For notes, labels, file names and messages."""
    return redact(text, TextKind.PROSE)


def redact(text: str, kind: TextKind) -> str:
    scanner = SensitiveDataScanner()
    scanner.scan(text, kind)
    return Redactor(scanner).redact(text, kind)
