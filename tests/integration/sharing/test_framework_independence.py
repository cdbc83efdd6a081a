"""Opening a recording needs no framework."""

import subprocess
import sys

from tests.support.machine import ROOT


def test_report_imports_no_framework():
    code = f"""
import sys, gpumem_magic as gm
recording = gm.load({str(ROOT / "tests/data/standin-oom-v1.gpumem")!r})
assert recording._repr_mimebundle_()["text/html"] and recording.summary()
print(sorted({{"torch", "matplotlib"}} & set(sys.modules)))
"""
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "[]"
