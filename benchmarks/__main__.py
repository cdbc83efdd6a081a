"""Runs each benchmark of docs/performance.md in its own process: python -m tests.standin python -m benchmarks"""

import subprocess
import sys
import tempfile
from pathlib import Path

if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as directory:
        snapshot_path = str(Path(directory, "million.pickle"))
        benchmarks = [
            ["speed"],
            ["keras_speed"],
            ["viewer"],
            ["diagnosis"],
            ["opening", "--record", snapshot_path],
            ["opening", snapshot_path],
        ]
        for name, *arguments in benchmarks:
            subprocess.run([sys.executable, "-m", f"benchmarks.{name}", *arguments], check=True)
