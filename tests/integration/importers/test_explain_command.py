import json
import subprocess
import sys

import gpumem_magic as gm
from tests.support.machine import ROOT

MESSAGE = json.loads((ROOT / "tests/data/resnet18-oom.json").read_text())["message"]


def run_explain(*args, **options):
    command = [sys.executable, "-X", "importtime", "-m", "gpumem_magic", "explain", *args]
    return subprocess.run(command, capture_output=True, text=True, check=False, **options)


def test_file_is_read_without_importing_torch(tmp_path):
    (tmp_path / "log").write_text(MESSAGE, "utf-16")
    result = run_explain(tmp_path / "log", "--json")
    assert json.loads(result.stdout) == gm.explain(MESSAGE)
    assert " torch\n" not in result.stderr


def test_standard_input_is_read():
    assert run_explain("-", input=MESSAGE).stdout.strip() == str(gm.explain(MESSAGE))


def test_missing_file_is_an_error(tmp_path):
    result = run_explain(tmp_path / "missing")
    assert (result.returncode, result.stdout) == (1, "")
    assert "No such file" in result.stderr
