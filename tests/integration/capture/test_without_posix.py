"""Simulates Windows: POSIX-only APIs are removed, and files and pipes use a legacy encoding."""

import subprocess
import sys

SCRIPT = """
import os, signal, sys, warnings
import torch, torch._dynamo, matplotlib.figure, psutil
warnings.filterwarnings("error", category=EncodingWarning, module="gpumem_magic")
sys.modules.update(fcntl=None, resource=None, pwd=None, grp=None, termios=None)
for name in ("fork", "register_at_fork", "getuid", "geteuid", "sysconf", "fchmod", "O_NONBLOCK", "O_NOFOLLOW"):
    delattr(os, name)
del signal.SIGHUP, signal.SIGKILL, signal.SIGALRM

import gpumem_magic as gm
from gpumem_magic.cli.commands import main
größe = torch.nn.Linear(1024, 1024).cuda()
with gm.record(limit="2GB", name="模型") as recording:
    größe(torch.ones(8, 1024, device="cuda")).sum().backward()
    try:
        torch.empty(1 << 32, device="cuda")
    except torch.OutOfMemoryError as error:
        open("powershell.log", "w", encoding="utf-16").write(str(error))
recording.note("✓ 模型")
recording.save("run.gpumem"), recording.save("run.html"), recording.share()
assert [note["text"] for note in gm.load("run.html").summary()["notes"]] == ["✓ 模型"]
assert recording.summary()["caveats"] == []
sys.exit(main(["show", "run.gpumem"]) or main(["explain", "powershell.log"]))
"""


def test_main_workflow_needs_no_posix_or_utf8(gpu, tmp_path):
    (tmp_path / "script.py").write_text(SCRIPT, "utf-8")
    environment = gpu.with_variables(PYTHONIOENCODING="cp1252", PYTHONWARNDEFAULTENCODING="1").get_environment()
    process = subprocess.run(
        [sys.executable, "script.py"],
        env=environment,
        cwd=tmp_path,
        capture_output=True,
        encoding="cp1252",
        check=False,
    )
    assert process.returncode == 0, process.stderr
    assert "  größe\n" in process.stdout
    assert "16.00 GiB" in process.stdout.partition("Next step")[0].rpartition("Largest lines")[2]
