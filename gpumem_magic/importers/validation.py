"""Limits for untrusted files. A rejection is a FileError whose one-line message follows "cannot open FILE: "."""

from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np

from gpumem_magic.errors import FileError
from gpumem_magic.printable import replace_unprintable
from gpumem_magic.sizes import GIB, format_bytes
from gpumem_magic.trace.table import Column

MAX_BLOCK_BYTES = 4096 * GIB
MAX_DEVICE_COUNT = 256


@contextmanager
def convert_parse_errors(format_name: str) -> Iterator[None]:
    """Convert any error to FileError. Parsers assume the expected types, which is much faster than checking them."""
    try:
        yield
    except FileError:
        raise
    except MemoryError as error:
        raise FileError(f"there is not enough host RAM to read this {format_name}") from error
    except OSError as error:
        raise FileError(error.strerror or "it cannot be read") from error
    except Exception as error:
        cause = f"key {error} is missing" if isinstance(error, KeyError) else str(error)
        raise FileError(f"it is a damaged {format_name} ({sanitize_line(cause[:120])})") from error


def sanitize_line(text: str) -> str:
    """Replace line breaks, control characters and lone surrogates with spaces."""
    return replace_unprintable(text).replace("\n", " ")


def check_file_size(size_bytes: int, max_bytes: int) -> None:
    if size_bytes > max_bytes:
        raise FileError(f"it is {format_bytes(size_bytes)}, over the limit of {format_bytes(max_bytes)}")


def check_range(description: str, values: Column, maximum: int) -> Column:
    if np.min(values, initial=0) < 0 or np.max(values, initial=0) > maximum:
        raise ValueError(f"{description} out of range")
    return values
