"""Measures false positives and speed on installed packages: python -m tests.support.measure_redaction PACKAGE..."""

import importlib.util
import sys
import time
from pathlib import Path

from gpumem_magic.redaction.text import redact_source


def measure_package(name):
    sources = [path.read_text("utf-8") for path in Path(importlib.util.find_spec(name).origin).parent.rglob("*.py")]
    start = time.process_time()
    redacted = list(map(redact_source, sources))
    seconds_per_million = (time.process_time() - start) / sum(map(len, sources)) * 1e6
    pairs = zip("\n".join(sources).split("\n"), "\n".join(redacted).split("\n"), strict=True)
    is_masked = [before != after for before, after in pairs if before.strip()]
    return (
        f"{name}: {sum(is_masked) / len(is_masked):.2%} of {len(is_masked):,} lines masked, "
        f"{seconds_per_million:.2f} s per million characters"
    )


if __name__ == "__main__":
    for package in sys.argv[1:]:
        print(measure_package(package))
