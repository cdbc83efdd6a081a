"""Records PyTorch from its counters alone, sampling them around each backward pass and optimizer step."""

import sys
from collections import defaultdict
from dataclasses import replace
from traceback import walk_tb
from typing import Any

import torch
from torch.compiler import is_compiling
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook

from gpumem_magic.analysis.message_diagnosis import diagnose_message
from gpumem_magic.backends.pytorch import compatibility, private
from gpumem_magic.backends.pytorch.cuda import device
from gpumem_magic.backends.pytorch.cuda.counter_series import CounterSeries
from gpumem_magic.backends.pytorch.private import exclude_from_compile
from gpumem_magic.builder.spans import Span, SpanTable
from gpumem_magic.capture.backend import CaptureContext
from gpumem_magic.capture.capture_warnings import RECORDING_FAILED_WARNING
from gpumem_magic.capture.exceptions import iter_exception_chain, parse_memory_error
from gpumem_magic.capture.memory_sample import MemorySample
from gpumem_magic.capture.simulator import StepSimulator
from gpumem_magic.capture.wrappers import ExitCallback, wrap_method
from gpumem_magic.trace.model import NO_LAYER, Device, NonAllocatorSample, OomEvent, Phase, Trace
from gpumem_magic.trace.oom_message import MessageKind


class CounterRecorder:
    def __init__(self, context: CaptureContext, warning: str) -> None:
        """`warning` explains why the recording is counters-only."""
        self.optimizer_step_count = 0
        self._context, self._warning = context, warning
        self._guard = context.warnings.catch_internal_error(RECORDING_FAILED_WARNING)
        self._spans = SpanTable([Span(Phase.OTHER)])
        self._series_by_device: dict[int, CounterSeries] = defaultdict(CounterSeries)
        self._device_indexes = range(0)  # until CUDA is initialized
        self._is_in_backward = False
        context.exit_stack.callback(compatibility.call_when_allocator_ready(self._start_recording, context.warnings))

    def get_environment(self) -> dict[str, str]:
        return compatibility.get_versions()

    def sample_memory(self) -> list[MemorySample]:
        return device.sample_memory(self._list_active_devices())

    def add_mark(self, label: str) -> None:
        self._begin_span(self._spans[-1].with_mark(label))

    def get_last_events(self) -> dict[str, int]:
        """A nested recording starts here. Its peak can be measured only by resetting the counters."""
        self._reset_peaks()
        return {f"cuda:{index}": len(series) - 1 for index, series in self._series_by_device.items()}

    def create_simulator(self, trace: Trace, error: BaseException | None) -> StepSimulator | None:
        """Module calls are not intercepted here, so there is no snapshot of a step."""
        return None

    def build_devices(self, error: BaseException | None) -> list[Device]:
        self._sample_counters()
        oom_event_by_device, devices = self._record_fatal_oom(error), []
        for index, series in sorted(self._series_by_device.items()):
            oom_events = [oom_event_by_device[index]] if index in oom_event_by_device else []
            if series.is_used or oom_events:
                sample = NonAllocatorSample(len(series) - 1, *device.measure_non_allocator_memory(index))
                info = replace(device.get_device_info(index), source="counted", non_allocator_samples=[sample])
                devices.append(series.build_device(self._spans.copy(), f"cuda:{index}", info, oom_events))
        if devices:
            self._context.warnings.add(self._warning)
        return devices

    def _start_recording(self) -> None:
        exit_stack = self._context.exit_stack
        self._device_indexes = range(torch.cuda.device_count())
        self._reset_peaks()
        for index in self._list_active_devices():
            allocated_bytes, reserved_bytes = device.get_allocated_bytes(index), device.get_reserved_bytes(index)
            self._series_by_device[index] = CounterSeries(allocated_bytes, reserved_bytes)
        exit_stack.callback(wrap_method(torch.autograd, "backward", self._enter_backward, self._guard))
        exit_stack.callback(register_optimizer_step_pre_hook(self._enter_step).remove)
        exit_stack.callback(register_optimizer_step_post_hook(self._leave_step).remove)
        for target in private.PEAK_RESETS:
            exit_stack.callback(wrap_method(*target, self._handle_peak_reset, self._guard))

    def _reset_peaks(self) -> None:
        reset_peak_stats = private.RESET_PEAK_STATS.get_value()  # patched, so that `_handle_peak_reset` runs
        for index in self._list_active_devices():  # with cudaMallocAsync, a reset creates a CUDA context
            reset_peak_stats(index)

    def _handle_peak_reset(self, index: int) -> None:
        if self._sample_counters() and index in self._series_by_device:
            self._series_by_device[index].reset_peaks()

    def _list_active_devices(self) -> list[int]:
        return list(filter(private.has_cuda_context, self._device_indexes))

    @exclude_from_compile(recursive=True)
    def _enter_backward(self, *_args: Any, **_kwargs: Any) -> ExitCallback:
        if self._is_in_backward or is_compiling():  # reentrant checkpointing nests backward passes
            return None
        self._begin_span(Span(Phase.BACKWARD))
        self._is_in_backward, outer_error = True, sys.exception()

        @exclude_from_compile(recursive=True)
        def leave_backward() -> None:
            self._is_in_backward = False
            if sys.exception() is outer_error:  # after a new exception, the run may end in this phase
                self._begin_span(Span(Phase.OTHER, after_backward=True))
                for callback in self._context.between_pass_callbacks:
                    callback()

        return leave_backward

    @exclude_from_compile(recursive=False)
    def _enter_step(self, *_args: Any) -> None:
        if not is_compiling():
            self._begin_span(Span(Phase.OPTIMIZER))

    @exclude_from_compile(recursive=False)
    def _leave_step(self, optimizer: object, *_args: Any) -> None:
        # If one optimizer steps another, only the inner step counts.
        if not is_compiling() and not self._spans[-1].after_optimizer:
            self.optimizer_step_count += 1
            self._begin_span(Span(Phase.OTHER, after_optimizer=id(optimizer)))

    @exclude_from_compile(recursive=True)
    def _begin_span(self, span: Span) -> None:
        with self._guard:
            self._sample_counters()
            self._spans.append(span)

    def _sample_counters(self) -> bool:
        """Return False during CUDA graph capture, which a query to the driver's memory pool would invalidate."""
        indexes = self._list_active_devices()
        if indexes and torch.cuda.current_device() in indexes and torch.cuda.is_current_stream_capturing():
            return False
        for index in indexes:
            self._series_by_device[index].add_counters(len(self._spans) - 1, private.get_memory_stats(index))
        return True

    def _record_fatal_oom(self, error: BaseException | None) -> dict[int, OomEvent]:
        """Return at most one event, by device index. Only the message of `error` has the state at the OOM."""
        causes = iter_exception_chain(error)
        oom_error = next((cause for cause in causes if isinstance(cause, torch.cuda.OutOfMemoryError)), None)
        message = parse_memory_error(oom_error)
        if not (oom_error and message and message.kind is MessageKind.CACHING):
            return {}
        index, stats = message.fields.get("device", 0), diagnose_message(message).stats
        if index not in self._series_by_device or stats.requested_bytes is None or stats.allocated_bytes is None:
            return {}
        # With cudaMallocAsync, a cap applies to allocated memory, so cached memory does not count against it.
        includes_cache = torch.cuda.get_allocator_backend() == "native" or device.get_real_fraction(index) == 1
        series = self._series_by_device[index]
        event = series.add_oom_event(len(self._spans) - 1, stats.allocated_bytes, includes_cache=includes_cache)
        locations = [(frame.f_code.co_filename, line) for frame, line in walk_tb(oom_error.__traceback__)]
        stack = self._context.sources.intern_stack(reversed(locations))
        # Free memory is left as None: the message rounds it, and the GPU still has the exact value.
        return {index: OomEvent(event, stats.requested_bytes, None, NO_LAYER, stack, is_fatal=True)}
