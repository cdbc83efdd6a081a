"""`%gpumem_who`, `%gpumem_free`, `%gpumem_explain` and the OOM hint, in a real kernel."""

import re

import pytest
import torch

import gpumem_magic as gm
from gpumem_magic.capture.device_usage import measure_device_usage
from gpumem_magic.report.usage import format_device_usage
from tests.support.findings import get_alarm_causes, parse_number_after
from tests.support.helpers import GIB, MIB

SETUP = """
import torch, gpumem_magic as gm
def mib(count): return torch.empty(count << 20, dtype=torch.uint8, device="cuda")
def fail():
    local = mib(64)
    mib(1 << 20)
"""


@pytest.fixture(scope="module")
def shared_kernel(gpu, tmp_path_factory):
    with gpu.start_kernel(tmp_path_factory.mktemp("referrers")) as started:
        started.run("import gc, torch, torch._dynamo\ngc.freeze()")  # later collections skip the imported objects
        yield started


@pytest.fixture
def kernel(shared_kernel):
    shared_kernel.run("%reset -f\n%gpumem_free")
    assert shared_kernel.run(SETUP).status == "ok"
    return shared_kernel


def run_who(kernel):
    return kernel.run("%gpumem_who").printed


def find_row(label, text):
    rows = [line for line in text.splitlines() if re.match(rf" +[\d.]+ \w+  {re.escape(label)}", line)]
    assert len(rows) == 1, text
    return rows[0]


def get_row_bytes(label, text):
    return parse_number_after("^", find_row(label, text))


def unwrap_lines(text):
    return " ".join(text.split())


def test_unrecorded_oom_gets_a_hint_and_an_explanation(kernel):
    hint = kernel.run("fail()").printed
    assert len(hint.splitlines()) == 2
    assert "%gpumem_free" in hint
    assert "too_large_for_card" in kernel.run("%gpumem_explain").printed


@pytest.mark.parametrize("code", ["1 / 0", "%%gpumem\nfail()", "%gpumem fail()"])
def test_other_errors_and_recorded_cells_get_no_hint(kernel, code):
    assert kernel.run(code).printed == ""


def test_explain_rejects_an_unrelated_error(kernel):
    kernel.run("1 / 0")
    assert "ZeroDivisionError contains no out-of-memory message" in kernel.run("%gpumem_explain").printed


def test_last_traceback_is_listed_and_released(kernel):
    before_bytes = kernel.evaluate("torch.cuda.memory_allocated()")
    kernel.run("variable = mib(32)\nfail()")
    assert get_row_bytes("the last traceback", run_who(kernel)) == 64 * MIB
    assert "64.0 MiB of tensors released" in kernel.run("%gpumem_free").printed
    assert kernel.evaluate("torch.cuda.memory_allocated()") == before_bytes + 32 * MIB
    assert "traceback" not in run_who(kernel)


def test_traceback_is_released_after_debugging(kernel):
    for _ in range(2):
        kernel.run("fail()")
        debug_cell = kernel.run("%debug", allow_stdin=True, stdin_hook=lambda _: kernel.client.input("quit"))
        assert debug_cell.status == "ok"
        assert "64.0 MiB of tensors released" in kernel.run("%gpumem_free").printed


def test_replaced_traceback_is_released_as_garbage(kernel):
    kernel.run("fail()")
    kernel.run("1 / 0")
    assert "%gpumem_free" in run_who(kernel)
    text = kernel.run("%gpumem_free").printed
    assert "garbage" in text
    assert "64.0 MiB of tensors released" in text


def test_oom_finding_names_an_unrelated_traceback(kernel):
    kernel.run("def work():\n    tensors = []\n    for _ in range(count): tensors.append(mib(100))")
    kernel.run("%gpumem_limit 2GB\ncount = 30\nwork()")
    assert "working_set_too_big" in kernel.run("%gpumem_explain").printed
    kernel.run("%gpumem_free\ndef divide():\n    local = mib(1500)\n    1 / 0\ndivide()")
    kernel.run("%%gpumem\ncount = 8\nwork()")
    first = kernel.evaluate("gm.last().summary()['findings'][0]")
    assert (first["cause"], first["severity"], first["holder"]) == ("stale_holder", "error", "the last traceback")
    kernel.run("count = 30\nwork()")
    kernel.run("%gpumem_free")
    kernel.run("%%gpumem\ncount = 8\nwork()")
    kernel.run("%gpumem_limit off")
    assert get_alarm_causes(kernel.evaluate("gm.last().summary()['findings']")) == []


def test_free_releases_cached_outputs_but_not_variables(kernel):
    count = kernel.run("deleted = mib(48)\ndeleted").get_contents("execute_result")[0]["execution_count"]
    kernel.run("live = mib(16)\nlive")
    kernel.run("del deleted")
    text = run_who(kernel)
    assert get_row_bytes(f"Out[{count}]", text) == 48 * MIB
    assert find_row(f"Out[{count}]", text).endswith("also held by __")
    kernel.run("___ = 'user value'")
    assert "48.0 MiB of tensors released" in kernel.run("%gpumem_free").printed
    assert kernel.evaluate(f"({count} in Out, '_{count}' in globals())") == (False, False)
    assert kernel.evaluate(f"(Out[{count + 1}] is live is _, ___)") == (True, "user value")
    kernel.run("del ___")
    kernel.run("7")
    assert kernel.evaluate("_") == 7


def test_outputs_are_released_after_a_loop_binds_underscore(kernel):
    for code in ("mib(20)", "mib(12)", "for _ in range(3): pass", "1", "2", "3"):
        kernel.run(code)
    assert "held by _\n" not in run_who(kernel)
    assert "32.0 MiB of tensors released" in kernel.run("%gpumem_free").printed
    assert kernel.evaluate("_") == 2


def test_path_to_a_retained_graph(kernel):
    kernel.run(
        """
model = torch.nn.Sequential(torch.nn.Linear(512, 2048), torch.nn.Tanh()).cuda()
history = {"train": [1.0], "val": [0, 0, 0, model(torch.ones(4096, 512, device="cuda")).sum().cpu()]}
"""
    )
    text = run_who(kernel)
    assert get_row_bytes("history['val'][3]", text) == (8 + 32) * MIB
    assert "graph" in find_row("history['val'][3]", text)
    assert "not traced" not in text


def test_shared_storage_counts_once(kernel):
    kernel.run("class Box: __slots__ = ('view',)\nbase, box = mib(24), Box()\nbox.view = base[:5]")
    text = run_who(kernel)
    assert get_row_bytes("base", text) == get_row_bytes("base: also held by box.view", text) == 24 * MIB
    assert "not traced" not in text


def test_optimizer_of_a_deleted_model_is_reported(kernel):
    kernel.run(
        """
model = torch.nn.Linear(4, 4).cuda()
old = torch.nn.Linear(1024, 1024, bias=False).cuda()
old_optimizer = torch.optim.Adam(old.parameters())
old.weight.grad = torch.zeros_like(old.weight)
old_optimizer.step()
del old
"""
    )
    text = run_who(kernel)
    assert get_row_bytes("old_optimizer.state", text) == 16 * MIB
    assert "old model's weights" in unwrap_lines(text)
    assert "not traced" not in text


def test_weights_belong_to_the_model_not_the_optimizer(kernel):
    kernel.run(
        """
class Trainer: pass
trainer, other = Trainer(), torch.nn.Linear(4, 4).cuda()
trainer.model = torch.nn.Linear(1024, 1024, bias=False).cuda()
for depth in range(3): trainer.model = torch.nn.Sequential(trainer.model)
trainer.optimizer = torch.optim.Adam(trainer.model.parameters())
"""
    )
    text = run_who(kernel)
    assert get_row_bytes("trainer.model", text) == 4 * MIB
    assert "no model has" not in text
    assert "old model's weights" not in unwrap_lines(text)


def test_special_tensors_and_many_variables_count_once(kernel):
    kernel.run(
        """
def zeros(*shape, dtype=torch.float): return torch.zeros(*shape, dtype=dtype, device="cuda")
csr = torch.sparse_csr_tensor(zeros(4, dtype=int), zeros(1 << 21, dtype=int), zeros(1 << 21), (3, 3))
weight = torch.nn.Parameter(torch.sparse_coo_tensor(zeros(2, 1 << 20, dtype=int), zeros(1 << 20), (3, 3)))
jagged = torch.nested.nested_tensor_from_jagged(zeros(1 << 20, 4), torch.tensor([0, 1 << 20], device="cuda"))
retained = zeros(1 << 22).requires_grad_() * 2
retained.retain_grad()
retained.sum().backward()
__private = mib(14)
globals().update({f"small{index}": mib(1) for index in range(60)})
"""
    )
    text = run_who(kernel)
    expected_mib = {"csr": 24, "weight": 20, "jagged": 16, "retained": 64, "__private": 14}
    assert {name: round(get_row_bytes(name, text) / MIB) for name in expected_mib} == expected_mib
    assert get_row_bytes("other variables", text) == 53 * MIB
    assert "not traced" not in text


def test_search_runs_no_user_code(kernel):
    setup_cell = kernel.run(
        """
calls = []
def record_call(*_args, **_kwargs):
    calls.append(1)
    raise RuntimeError
class Meta(type):
    __getattr__ = __repr__ = record_call
class HookedDict(dict, metaclass=Meta):
    __getattribute__ = __iter__ = __len__ = __eq__ = __repr__ = __bool__ = items = values = record_call
    __class__ = __dict__ = property(record_call)
class HookedTensor(torch.Tensor):
    grad = grad_fn = device = property(record_call)
hooked_dict, hooked_tensor = HookedDict(inner=mib(4)), mib(6).as_subclass(HookedTensor)
HookedTensor.__torch_function__ = classmethod(record_call)
with torch.autograd.graph.saved_tensors_hooks(lambda tensor: tensor.detach(), record_call):
    packed = torch.ones(2 << 20, device="cuda", requires_grad=True).exp().sum()
"""
    )
    assert setup_cell.status == "ok"
    text = run_who(kernel)
    assert [get_row_bytes(label, text) for label in ("hooked_dict['inner']", "hooked_tensor")] == [4 * MIB, 6 * MIB]
    assert kernel.evaluate("calls") == []


def test_search_reaches_the_end_of_a_million_items(kernel):
    kernel.run("items = [[index] for index in range(1_000_000)] + [mib(10)]")
    assert get_row_bytes("items[1000000]", run_who(kernel)) == 10 * MIB


def test_search_timeout_gives_a_partial_result(kernel):
    kernel.run(
        """
from unittest.mock import patch
class Node(dict): pass
tensor, nodes = mib(6), [Node(children=[[]]) for _ in range(200_000)]
mib(8)
"""
    )
    text = kernel.run(
        "with patch('gpumem_magic.capture.device_usage._SEARCH_TIMEOUT_S', 0.1):\n    %gpumem_who"
    ).printed
    assert get_row_bytes("tensor", text) == 6 * MIB
    assert "timed out" in text
    assert "Only IPython holds" not in text  # the unvisited nodes could also reference the output


def test_deep_graph_can_be_freed_after_a_search(kernel):
    kernel.run("state = torch.ones(1, device='cuda', requires_grad=True)")
    for _ in range(4):
        kernel.run("for _ in range(24_000): state = state.tanh()")
        assert "state" in run_who(kernel)
    assert kernel.run("del state").status == "ok"


@pytest.fixture(scope="module")
def limited_container_text(gpu):
    @gpu.with_standin(memory="8G", other="1G", nvml="container").run
    def text():
        tensor = torch.empty(GIB, dtype=torch.uint8, device="cuda")
        gm.limit("2GB")
        return format_device_usage(measure_device_usage({"tensor": tensor})[0], is_complete=True)

    return unwrap_lines(text)


def test_free_memory_under_a_limit_is_labelled_as_real(limited_container_text):
    assert "free on the real GPU" in limited_container_text


def test_process_list_in_a_container_is_explained(limited_container_text):
    assert "the list includes this process" in limited_container_text


@pytest.fixture(scope="module")
def shared_gpu_outputs(gpu, tmp_path_factory):
    """The outputs of the magics on a GPU that other processes use, before and after 1 GiB is cached."""
    machine = gpu.with_standin(gpus=2, memory="8G", other="1G,2G", graphics="200M,0")
    with machine.start_kernel(tmp_path_factory.mktemp("shared")) as started:
        unused = run_who(started)
        started.run("import torch\ntorch.empty(1 << 30, dtype=torch.uint8, device='cuda');")
        cached = run_who(started).partition("GPU 1 (")[0]
        return {"unused": unused, "cached": cached, "free": started.run("%gpumem_free").printed}


def test_unused_gpu_shows_other_processes(shared_gpu_outputs):
    assert "GPU 0 (Stand-in GPU), 8.00 GiB: 1.20 GiB in use" in shared_gpu_outputs["unused"]


def test_rows_add_up_to_the_nvml_total(shared_gpu_outputs):
    text = shared_gpu_outputs["cached"]
    labels = ("allocated", "cuda:0's cache", "this process's CUDA context", "process 4190001", "display process")
    assert [get_row_bytes(label, text) for label in labels] == [0, GIB, 300 * MIB, GIB, 200 * MIB]
    assert "8.00 GiB: 2.49 GiB in use" in text


def test_cache_is_not_reported_as_a_leak(shared_gpu_outputs):
    assert "Neither is a leak" in unwrap_lines(shared_gpu_outputs["cached"])


def test_free_returns_the_cache_to_the_gpu(shared_gpu_outputs):
    assert "1.00 GiB returned to the GPU" in shared_gpu_outputs["free"]


@pytest.fixture(scope="module")
def kernel_without_gpu(gpu, tmp_path_factory):
    with gpu.without_gpu().start_kernel(tmp_path_factory.mktemp("no_gpu")) as started:
        yield started


def is_torch_imported(kernel):
    return kernel.evaluate("'torch' in __import__('sys').modules")


@pytest.mark.parametrize("prefix", ["%gpumem_explain ", "%%gpumem_explain\nTraceback:\n"])
def test_pasted_message_needs_no_framework(kernel_without_gpu, prefix):
    message = "CUDA out of memory. Tried to allocate 3.00 GiB (GPU 0; 2.00 GiB total capacity; {0} $x"
    assert "too_large_for_card" in kernel_without_gpu.run(prefix + message).printed
    assert not is_torch_imported(kernel_without_gpu)


def test_who_needs_no_framework(gpu, kernel_without_gpu):
    expected_start = "GPU 0 (" if gpu.has_real_gpu else "No GPU"  # NVML ignores CUDA_VISIBLE_DEVICES
    assert run_who(kernel_without_gpu).startswith(expected_start)
    assert not is_torch_imported(kernel_without_gpu)


def test_free_needs_no_framework(kernel_without_gpu):
    assert kernel_without_gpu.run("%gpumem_free").status == "ok"
    assert not is_torch_imported(kernel_without_gpu)
