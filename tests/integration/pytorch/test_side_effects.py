"""A recording does not change the behaviour of the user's code, and removes its hooks when it ends."""

import copy
import gc
import inspect
import pickle
import signal
import sys
import threading
import traceback
import warnings
import weakref
from contextlib import nullcontext, suppress

import pytest
import torch
from torch import nn
from torch.jit._script import script  # PyTorch 2.16 has no public name for these
from torch.jit._trace import trace

import gpumem_magic as gm
from gpumem_magic.backends.pytorch.cuda import event_source
from gpumem_magic.backends.pytorch.tracking.layer_tagger import MAX_PENDING_HOOKS
from gpumem_magic.backends.pytorch.tracking.module_calls import TOOL_NAME
from gpumem_magic.backends.pytorch.tracking.tensor_scanner import TensorScanner
from gpumem_magic.importers.torch_snapshot.incremental import IncrementalDecoder
from tests.support import workloads
from tests.support.helpers import MIB, allocate_mib, get_allocator_events, get_device_summary


def select_machine(gpu, device):
    return gpu if device == "cuda" else gpu.without_gpu()


def list_monitoring_tools():
    return [sys.monitoring.get_tool(tool_id) for tool_id in range(6)]


def get_global_state(device):
    """Return everything that a recording patches, registers or enables."""
    patched_objects = (
        *list_monitoring_tools(),
        torch.autograd._engine_run_backward,
        getattr(torch._C, "_cuda_record_memory_history", None),
        signal.getsignal(signal.SIGINT),
    )
    hook_count = len(sys.modules["torch.optim.optimizer"]._global_optimizer_pre_hooks)
    is_recording = torch._C._cuda_isHistoryEnabled() if device == "cuda" else torch.autograd._profiler_enabled()
    modes = (sys.gettrace(), threading.active_count(), gc.isenabled(), torch.is_grad_enabled())
    return list(map(id, patched_objects)), hook_count, is_recording, modes


def test_allocator_events_are_unchanged(gpu):
    def collect_events(create_context):
        torch.cuda.memory._record_memory_history(context=None)
        with create_context():
            workload = workloads.build_lstm("cuda")
            scratch = allocate_mib(50)
            workload.model(workload.batch()[0])
            del scratch  # the scan of this frame's variables must not keep it alive
            workloads.train(workload, torch.optim.AdamW(workload.model.parameters()), 3, autocast=True)
        return get_allocator_events()

    assert gpu.run(lambda: collect_events(gm.record)) == gpu.run(lambda: collect_events(nullcontext))


@pytest.mark.parametrize(
    ("device", "stride"), [("cuda", 1), ("cpu", 5), pytest.param("cpu", 1, marks=pytest.mark.exhaustive)]
)
def test_interrupt_in_any_function_propagates_and_cleans_up(gpu, device, stride):
    @select_machine(gpu, device).run
    def errors():
        signal.signal(signal.SIGINT, signal.default_int_handler)  # a shell's background job ignores SIGINT
        model = nn.Sequential(nn.Linear(8, 8), nn.Linear(8, 8)).to(device)
        optimizer, called_codes = torch.optim.Adam(model.parameters()), {}

        def record_step(interrupted_code=None):
            def profile_call(frame, event, _argument):
                code = frame.f_code
                if event == "call" and "gpumem_magic" in code.co_filename and code not in called_codes:
                    called_codes[code] = None
                    if code is interrupted_code:
                        signal.raise_signal(signal.SIGINT)

            called_codes.clear()
            sys.setprofile(profile_call)
            try:
                with gm.record() as recording:
                    model(torch.ones(8, device=device)).sum().backward()
                    optimizer.step()
            finally:
                sys.setprofile(None)
            return recording

        record_step()
        record_step()
        # Python itself drops an interrupt while it closes a generator, and can deliver one before any `__exit__`.
        codes = [code for code in called_codes if not code.co_flags & inspect.CO_GENERATOR]
        codes = [code for code in codes if (code.co_name, code.co_filename) != ("__exit__", gm.api.__file__)]
        initial_state, messages = get_global_state(device), []
        for code in codes[::stride]:
            with suppress(KeyboardInterrupt):
                record_step(code)
                if code in called_codes:
                    messages.append(f"interrupt lost in {code}")
            if get_global_state(device) != initial_state:
                return [*messages, f"state not restored after an interrupt in {code}"]
        assert len(codes) > 100
        assert get_device_summary(record_step())["steps"] == 1
        return messages

    assert errors == []


def test_interrupt_during_a_read_loses_no_events(gpu):
    @gpu.run
    def summary():
        event_source.ALLOCATIONS_PER_READ, event_source._SECONDS_BETWEEN_CHECKS = 5, 0
        model, decode_entries = nn.Linear(8, 8).cuda(), IncrementalDecoder.decode_entries

        def interrupt_decoding(decoder, entries, on_metadata):
            if entries:
                signal.raise_signal(signal.SIGINT)
                IncrementalDecoder.decode_entries = decode_entries
            decode_entries(decoder, entries, on_metadata)

        def trigger_read():
            [allocate_mib(10) for _ in range(10)]
            model(torch.ones(8, device="cuda"))

        IncrementalDecoder.decode_entries = interrupt_decoding
        signal.signal(signal.SIGINT, signal.default_int_handler)
        with pytest.raises(KeyboardInterrupt), gm.record() as recording:
            trigger_read()
        return get_device_summary(recording)

    assert summary["at_peak"]["allocated_bytes"] >= 100 * MIB


@pytest.fixture(scope="module", params=["cuda", "cpu"])
def failed_run(gpu, request):
    device = request.param

    @select_machine(gpu, device).run
    def result():
        def train_then_fail():
            workload = workloads.build_mlp(device, batch_size=2)
            workloads.train(workload, torch.optim.Adam(workload.model.parameters()), 2)
            references = [weakref.ref(workload.model), weakref.ref(workload.model[0].weight)]
            del workload
            is_alive.extend(reference() is not None for reference in references)
            nn.Linear(2, 2)(torch.ones(3))

        torch.optim.Adam([torch.ones(1, device=device)])  # PyTorch installs its own patches at the first use
        initial_state, is_alive = get_global_state(device), []
        with pytest.raises(RuntimeError, match="shapes cannot be multiplied"), gm.record():
            train_then_fail()
        return {"initial_state": initial_state, "final_state": get_global_state(device), "is_alive": is_alive}

    return result


def test_global_state_is_restored_after_an_error(failed_run):
    assert failed_run["final_state"] == failed_run["initial_state"]


def test_model_and_weights_are_not_kept_alive(failed_run):
    assert failed_run["is_alive"] == [False, False]


@pytest.mark.parametrize("recording_count", [10, pytest.param(1, marks=pytest.mark.exhaustive)])
def test_deep_graph_is_freed_without_stack_overflow(gpu, recording_count):
    @gpu.run
    def recorded_warnings():
        cell, head = nn.Tanh(), nn.Linear(1, 1).cuda()
        state = torch.ones(1, device="cuda", requires_grad=True)
        for _ in range(recording_count):
            with gm.record() as recording:
                for _ in range(100 // recording_count):
                    for _ in range(1000):
                        state = cell(state)
                    head(state.detach()).backward()
        del state
        return recording.summary()["caveats"]

    assert "waiting for a backward pass" in recorded_warnings[0]


def test_freed_graphs_return_their_hook_budget(gpu):
    @gpu.run
    def summary():
        model, outputs = nn.Sequential(*(nn.Linear(1, 1) for _ in range(100))).cuda(), []
        call_count = MAX_PENDING_HOOKS // len(model) + 10
        with gm.record() as recording:
            for _ in range(call_count):
                model(torch.ones(1, device="cuda"))
            for _ in range(call_count):
                outputs.append(model(torch.ones(1, device="cuda")))
                outputs[-1].backward()
        return recording.summary()

    assert summary["caveats"] == []


@pytest.mark.parametrize("device", ["cuda", "cpu"])
def test_data_loader_workers_do_not_record(gpu, device):
    class HookProbe(torch.utils.data.Dataset):
        def __len__(self):
            return 2

        def __getitem__(self, _index):
            return TOOL_NAME in list_monitoring_tools() or bool(sys.gettrace()) or torch.autograd._profiler_enabled()

    @select_machine(gpu, device).run
    def result():
        with gm.record() as recording:
            allocate_mib(1, device)
            # Only forked workers inherit hooks.
            loader = torch.utils.data.DataLoader(HookProbe(), num_workers=2, multiprocessing_context="fork")
            is_hooked = [batch.item() for batch in loader]
            allocate_mib(30, device)
        return is_hooked, get_device_summary(recording)["peak_allocated_bytes"]

    assert result == ([False, False], 30 * MIB)


def test_jit_trace_and_strict_subclass_are_unchanged(gpu):
    class StrictTensor(torch.Tensor):
        @classmethod
        def __torch_function__(cls, function, types, args=(), kwargs=None):
            is_supported = function is nn.functional.linear
            return super().__torch_function__(function, types, args, kwargs or {}) if is_supported else NotImplemented

    def trace_model(create_context):
        model, inputs = nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 2)).cuda(), torch.ones(3, 2, device="cuda")
        with create_context() as recording, warnings.catch_warnings(record=True) as caught_warnings:
            warnings.simplefilter("always")
            model(inputs.as_subclass(StrictTensor))
            traced_model = trace(model, inputs)
            traced_model(inputs)
        assert recording is None or get_device_summary(recording)
        return traced_model.code, [str(warning.message) for warning in caught_warnings]

    assert gpu.run(lambda: trace_model(gm.record)) == gpu.run(lambda: trace_model(nullcontext))


def test_traceback_has_no_profiler_frame(gpu):
    @gpu.run
    def filenames():
        with pytest.raises(RuntimeError) as error_info, gm.record():
            nn.Sequential(nn.Linear(2, 2))(torch.ones(3))
        return [frame.filename for frame in traceback.extract_tb(error_info.tb)]

    assert any("linear.py" in filename for filename in filenames)
    assert not any("gpumem_magic" in filename for filename in filenames)


def test_model_can_be_copied_pickled_and_scripted(gpu):
    @gpu.run
    def result():
        model = nn.Sequential(nn.Linear(2, 2)).cuda()
        attributes = set(vars(model))
        with gm.record() as recording:
            model(torch.ones(2, device="cuda"))
            for clone in (copy.deepcopy(model), pickle.loads(pickle.dumps(model)), script(model)):
                clone(torch.ones(2, device="cuda")).sum().backward()
            is_modified = b"gpumem" in pickle.dumps(model) or set(vars(model)) > attributes | {"__overloads__"}
        return is_modified, recording.summary()["caveats"]

    assert result == (False, [])


def test_internal_error_becomes_a_warning(gpu):
    @gpu.run
    def summary():
        TensorScanner.scan_after_backward = lambda _: 1 / 0
        with gm.record() as recording:
            nn.Linear(2, 2).cuda()(torch.ones(2, device="cuda")).sum().backward()
            allocate_mib(50)
        return recording.summary()

    assert summary["caveats"] == ["Some layers or phases may be wrong (ZeroDivisionError: division by zero)"]
    assert summary["devices"][0]["peak_allocated_bytes"] >= 50 * MIB


def test_cpu_only_code_does_not_initialize_cuda(gpu):
    @gpu.run
    def result():
        queued_count = len(torch.cuda._queued_calls)
        with gm.record(limit=0.5) as recording:
            nn.Linear(2, 2)(torch.ones(2))
        return torch.cuda.is_initialized(), len(torch.cuda._queued_calls) - queued_count, str(recording)

    assert result == (False, 0, "No GPU memory was used.")


class GraphBreakModel(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second = nn.Linear(8, 8), nn.Linear(8, 8)

    def forward(self, inputs):
        hidden = self.first(inputs)
        torch._dynamo.graph_break()
        return self.second(hidden)


def compile_module(model):
    return torch.compile(model, backend="aot_eager")


def compile_in_place(model):
    model.compile(backend="aot_eager")
    return model


def compile_function(model):
    return torch.compile(lambda inputs: model(inputs).sin(), backend="aot_eager")


def compile_with_hook(model):
    next(model.children()).register_forward_hook(lambda _module, _args, output: output + 1)
    return compile_module(model)


@pytest.mark.parametrize(
    ("compile_model", "device"),
    [
        (compile_module, "cpu"),
        (compile_in_place, "cuda"),
        pytest.param(compile_function, "cuda", marks=pytest.mark.exhaustive),
        pytest.param(compile_with_hook, "cuda", marks=pytest.mark.exhaustive),
    ],
)
def test_compile_has_no_new_graph_break_or_warning(gpu, compile_model, device):
    def collect_compile_stats(create_context):
        models = [GraphBreakModel().to(device), nn.Sequential(nn.Linear(8, 8), nn.ReLU()).to(device)]
        optimizer = torch.optim.SGD(nn.ModuleList(models).parameters())
        first, second = map(compile_model, models)
        with warnings.catch_warnings(record=True) as caught_warnings:
            warnings.simplefilter("always")
            for create_step_context in (create_context, nullcontext, create_context):
                with create_step_context() as recording:
                    second(first(torch.ones(8, device=device))).sum().backward()
                    optimizer.step()
                assert recording is None or get_device_summary(recording)["steps"] == 1
        counters = torch._dynamo.utils.counters
        return {
            "graph_count": counters["stats"]["unique_graphs"],
            "graph_break_count": sum(counters["graph_break"].values()),
            "frame_count": counters["frames"]["total"],
            "warnings": [str(warning.message) for warning in caught_warnings],
        }

    machine = select_machine(gpu, device)
    expected = machine.run(lambda: collect_compile_stats(nullcontext))
    assert machine.run(lambda: collect_compile_stats(gm.record)) == expected
