"""Keeps the framework log lines that profiling causes out of the cell's output."""

import os
import re
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def filter_stderr(pattern: re.Pattern[bytes]) -> Iterator[None]:
    """Drop matches of `pattern` from what native code writes to file descriptor 2, and forward the rest."""
    with tempfile.TemporaryFile() as buffer_file:
        original_descriptor = os.dup(2)
        try:
            os.dup2(buffer_file.fileno(), 2)
            yield
        finally:
            os.dup2(original_descriptor, 2)
            os.close(original_descriptor)
            buffer_file.seek(0)
            os.write(2, pattern.sub(b"", buffer_file.read()))
