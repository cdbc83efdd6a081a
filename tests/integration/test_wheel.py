"""The built wheel, installed outside the checkout."""

import json
import subprocess
import sys
from pathlib import Path

from tests.support.machine import ROOT


def test_installed_wheel_is_self_contained(tmp_path):
    subprocess.run([sys.executable, "-m", "build", "--no-isolation", "--outdir", tmp_path, ROOT], check=True)
    (wheel,) = tmp_path.glob("*.whl")
    subprocess.run(
        [sys.executable, "-m", "pip", "install", "--no-deps", "--target", tmp_path / "site", wheel], check=True
    )
    code = f"""
import gpumem_magic as gm
from gpumem_magic.sizes import parse_size
assert "mountOutputs" in gm.load({str(ROOT / "tests/data/standin-oom-v1.gpumem")!r})._repr_mimebundle_()["text/html"]
assert parse_size("T4")
print(gm.__file__)
"""
    installed = Path(subprocess.check_output([sys.executable, "-c", code], cwd=tmp_path / "site", text=True).strip())
    assert installed.parent == tmp_path / "site" / "gpumem_magic"
    assert installed.with_name("py.typed").exists()
    renderer = tmp_path / "site/share/jupyter/labextensions/gpumem-magic"
    assert (renderer / json.loads((renderer / "package.json").read_text())["jupyterlab"]["_build"]["load"]).exists()
    assert installed.with_name("viewer").joinpath("lab.js").read_text() == (renderer / "static/lab.js").read_text()
