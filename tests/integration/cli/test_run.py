"""`gpumem-magic run`, compared with `python`."""

import signal
import subprocess
import sys

import pytest

import gpumem_magic as gm
from tests.support.helpers import MIB, get_device_summary
from tests.support.machine import ROOT

TRAINING_SCRIPT = """import pickle, sys, torch
from sibling import WIDTH
class Net(torch.nn.Linear): ...
if __name__ == "__main__":
    net = pickle.loads(pickle.dumps(Net(WIDTH, WIDTH))).cuda()
    net(torch.ones(int(sys.argv[1]), WIDTH, device="cuda")).sum().backward()
    print(sys.argv, __file__, torch.cuda.max_memory_allocated())
"""
LATE_WORK_SCRIPT = """import atexit, sys, threading, time, torch
from concurrent.futures import ThreadPoolExecutor
def work():
    time.sleep(0.5)
    torch.empty(400 << 20, dtype=torch.uint8, device="cuda")
    print(torch.cuda.max_memory_allocated())
held = torch.ones(1, device="cuda")
"""
SHUTDOWN_ORDER_SCRIPT = """import atexit, sys, threading, time
from concurrent.futures import ThreadPoolExecutor
class Local:
    def __del__(self): print("frame freed")
def after_main():
    threading.main_thread().join()
    print("thread")
def main(local):
    atexit.register(print, "first handler")
    atexit.register(print, "second handler")
    threading.Thread(target=time.sleep, args=[600], daemon=True).start()
    threading.Thread(target=after_main).start()
    sys.exit(5)
pool = ThreadPoolExecutor()
pool.submit(lambda: (time.sleep(0.5), print("pool")))
main(Local())
"""


def run_python(gpu, directory, *arguments):
    return subprocess.run(
        [sys.executable, *arguments], capture_output=True, text=True, cwd=directory, env=gpu.get_environment()
    )


@pytest.fixture
def directory(tmp_path):
    (tmp_path / "code").mkdir()
    (tmp_path / "code/train.py").write_text(TRAINING_SCRIPT, "utf-8-sig", newline="\r\n")
    (tmp_path / "code/sibling.py").write_text("WIDTH = 1024")
    return tmp_path


def test_output_is_unchanged_and_budget_fails(gpu, directory):
    script = ["code/train.py", "4096", "--save", "--", "-h"]
    plain = run_python(gpu, directory, *script)
    recorded = run_python(
        gpu, directory, "-m", "gpumem_magic", "run", "--budget", "20MB", "--save", "a.gpumem", *script
    )
    assert (recorded.stdout, recorded.returncode) == (plain.stdout, 3)
    assert "over the budget of 20.0 MiB" in recorded.stderr.splitlines()[-1]
    device = get_device_summary(gm.load(directory / "a.gpumem"))
    assert device["peak_allocated_bytes"] == int(plain.stdout.split()[-1])
    assert device["at_peak"]["by_layer"]["net"] > 4 * MIB


def test_oom_leaves_traceback_report_and_file(gpu, directory):
    options = ["--limit", "2GB", "--save", "a.gpumem"]
    recorded = run_python(gpu, directory, "-m", "gpumem_magic", "run", *options, "code/train.py", "300000")
    traceback, _, report = recorded.stderr.partition("\nOut of memory: ")
    assert (recorded.returncode, "OutOfMemoryError" in traceback, "gpumem_magic" in traceback) == (1, True, False)
    assert "train.py line 6" in report
    assert gm.load(directory / "a.gpumem").summary()["findings"][0]["cause"] == "working_set_too_big"


@pytest.mark.parametrize("code", ["import sys; sys.exit(7)", "raise SystemExit('message')", "def (", "exit()", "1 / 0"])
def test_exit_matches_python(gpu, tmp_path, code):
    (tmp_path / "a.py").write_text(code)
    plain, recorded = (
        run_python(gpu.without_gpu(), tmp_path, *arguments, "a.py") for arguments in ([], ["-m", "gpumem_magic", "run"])
    )
    assert recorded.returncode == plain.returncode
    assert plain.stderr in recorded.stderr


@pytest.mark.parametrize(
    "start",
    [
        "threading.Thread(target=work).start()",
        pytest.param("ThreadPoolExecutor().submit(work); sys.exit()", marks=pytest.mark.exhaustive),
        pytest.param("atexit.register(work)", marks=pytest.mark.exhaustive),
    ],
)
def test_budget_includes_work_after_main_thread(gpu, tmp_path, start):
    (tmp_path / "a.py").write_text(LATE_WORK_SCRIPT + start)
    result = run_python(gpu, tmp_path, "-m", "gpumem_magic", "run", "--budget", "100MB", "--save", "a.gpumem", "a.py")
    assert result.returncode == 3, result.stderr
    assert get_device_summary(gm.load(tmp_path / "a.gpumem"))["peak_allocated_bytes"] == int(result.stdout)


def test_shutdown_order_matches_python(gpu, tmp_path):
    (tmp_path / "a.py").write_text(SHUTDOWN_ORDER_SCRIPT)
    plain, recorded = (
        run_python(gpu.without_gpu(), tmp_path, *arguments, "a.py") for arguments in ([], ["-m", "gpumem_magic", "run"])
    )
    assert plain.stdout.splitlines() == ["frame freed", "pool", "thread", "second handler", "first handler"]
    assert (recorded.stdout, recorded.returncode) == (plain.stdout, 5)


@pytest.mark.skipif(sys.platform == "win32", reason="it sends SIGINT")
def test_interrupt_ends_thread_join_and_saves(gpu, tmp_path):
    (tmp_path / "a.py").write_text(
        "import atexit, concurrent.futures, signal, time\n"
        "signal.signal(signal.SIGINT, signal.default_int_handler)\n"
        "atexit.register(print, 'handler')\n"
        "concurrent.futures.ThreadPoolExecutor().submit(lambda: (time.sleep(1), print(flush=True), time.sleep(600)))"
    )
    command = [sys.executable, "-m", "gpumem_magic", "run", "--save", "a.gpumem", "a.py"]
    process = subprocess.Popen(
        command, cwd=tmp_path, env=gpu.without_gpu().get_environment(), stdout=subprocess.PIPE, text=True
    )
    try:
        process.stdout.readline()
        process.send_signal(signal.SIGINT)
        assert (process.communicate(timeout=60)[0], process.returncode) == ("handler\n", 130)
    finally:
        process.kill()
    assert gm.load(tmp_path / "a.gpumem").summary()["error"] == "KeyboardInterrupt"


def test_failed_rerun_keeps_backup(gpu, tmp_path):
    earlier = gm.load(ROOT / "tests/data/resnet18.gpumem").save(tmp_path / "a.gpumem").read_bytes()
    (tmp_path / "a.py").write_text("misspelled")
    result = run_python(gpu.without_gpu(), tmp_path, "-m", "gpumem_magic", "run", "--save", "a.gpumem", "a.py")
    assert result.stderr.splitlines()[-1] == "gpumem-magic: the earlier recording was kept as a.backup1.gpumem"
    assert (tmp_path / "a.backup1.gpumem").read_bytes() == earlier
    assert gm.load(tmp_path / "a.gpumem").summary()["error"] == "NameError"
