"""The state of the kernel after many recordings, and after the extension is unloaded."""

import pytest

from tests.support.helpers import GIB

RECORDED_CELL = "%%gpumem --quiet --limit 4GB\nstep()"
DEFINE_GET_STATE = """
import gc, sys, threading, ipywidgets
def get_state():
    shell = get_ipython()
    owners = (torch.nn.Module, torch.autograd, torch._C, torch._C._cudart, shell.display_pub)
    gc.collect()
    return {
        "patches": [
            name for owner in owners for name, value in list(vars(owner).items())
            if "gpumem_magic" in str(getattr(getattr(value, "__code__", None), "co_filename", ""))
        ],
        "hooks": [len(sys.modules["torch.optim.optimizer"]._global_optimizer_post_hooks), repr(sys.gettrace())],
        "threads": sorted(thread.name for thread in threading.enumerate() if "gpumem" in thread.name),
        "shell": [
            len(shell.input_transformers_cleanup), len(shell.configurables), len(shell.Completer.custom_matchers),
            sum(map(len, shell.events.callbacks.values())), len(shell.kernel.comm_manager.comms),
        ],
        "objects": sum(str(type(value).__module__).startswith("gpumem_magic") for value in gc.get_objects()),
    }
"""


@pytest.fixture(scope="module", autouse=True)
def define_get_state(kernel):
    assert kernel.run(DEFINE_GET_STATE).status == "ok"


def test_recordings_and_reloads_leak_nothing(kernel):
    for _ in range(5):  # fills the list of recent recordings
        kernel.run(RECORDED_CELL)
    before = kernel.evaluate("get_state()")
    for index in range(60):
        should_reload = index % 30 == 0
        assert kernel.run(RECORDED_CELL.replace("--quiet", "") if should_reload else RECORDED_CELL).status == "ok"
        if should_reload:
            kernel.run("%reload_ext gpumem_magic")
    after = kernel.evaluate("get_state()")
    assert after.pop("objects") < before.pop("objects") + 50
    assert after == before
    assert (after["patches"], after["threads"]) == ([], [])


def test_unload_removes_limit_and_magics(kernel):
    gpu_bytes = kernel.evaluate("torch.cuda.mem_get_info()[1]")
    kernel.run("%gpumem_limit 2GB")
    assert kernel.evaluate("torch.cuda.mem_get_info()[1]") == 2 * GIB
    unload_cell = kernel.run("%unload_ext gpumem_magic")
    state = kernel.evaluate(
        "(get_state()['patches'], torch.cuda.mem_get_info()[1], torch.cuda.get_per_process_memory_fraction())"
    )
    magic_cell = kernel.run(RECORDED_CELL)
    kernel.run("%load_ext gpumem_magic")
    assert "No limit" in unload_cell.printed
    assert state == ([], gpu_bytes, 1)
    assert "Cell magic `%%gpumem` not found" in magic_cell.printed
