"""Records PyTorch by joining the annotations of the hooks with the events of the allocator."""

from typing import Protocol

import torch

from gpumem_magic.backends.pytorch import compatibility, private
from gpumem_magic.backends.pytorch.cuda.event_source import CudaEventSource
from gpumem_magic.backends.pytorch.estimator.event_source import EstimatedEventSource
from gpumem_magic.backends.pytorch.simulator.selection import create_simulator
from gpumem_magic.backends.pytorch.simulator.snapshot import SnapshotCollector
from gpumem_magic.backends.pytorch.tracking.annotation_log import AnnotationLog
from gpumem_magic.backends.pytorch.tracking.fake_tensors import FAKE_TENSORS_WARNING
from gpumem_magic.backends.pytorch.tracking.hooks import install_hooks
from gpumem_magic.backends.pytorch.tracking.phase_tracker import PhaseTracker
from gpumem_magic.backends.pytorch.tracking.tensor_scanner import filter_model_tensors, map_ownership
from gpumem_magic.backends.pytorch.tracking.unsupported_devices import UnsupportedDeviceDetector
from gpumem_magic.builder.devices import DeviceEvents, build_devices
from gpumem_magic.builder.spans import Span
from gpumem_magic.capture.backend import CaptureContext
from gpumem_magic.capture.exceptions import iter_exception_chain
from gpumem_magic.capture.memory_sample import MemorySample
from gpumem_magic.capture.simulator import StepSimulator
from gpumem_magic.capture.variables import find_self_in_traceback
from gpumem_magic.trace.model import NO_LAYER, Device, Phase, Trace


class EventSource(Protocol):
    def handle_pass_boundary(self, ended_span: int) -> None:
        """Sample the counters, or read the events if enough have accumulated."""

    def read_events(self) -> None:
        """Move all pending events into the trace builders."""

    def get_device_events(self) -> list[DeviceEvents]: ...

    def sample_memory(self) -> list[MemorySample]: ...


class TorchRecorder:
    def __init__(self, context: CaptureContext) -> None:
        self._context = context
        self._annotations = AnnotationLog()
        self._snapshots = SnapshotCollector(
            lambda module: self._tracker.namer.layer_by_module_id.get(id(module), NO_LAYER)
        )
        self._tracker = PhaseTracker(self._annotations, context, self._snapshots, self._handle_pass_boundary)
        self._event_source: EventSource | None = None
        self._unsupported_devices = UnsupportedDeviceDetector(context.layers)
        self._has_used_cuda = False
        context.exit_stack.callback(self._close)
        existing_tensors = []
        with context.warnings.catch_internal_error("Weights from before the recording have no layer"):
            existing_tensors = self._tracker.scan_tensors()
            self._tracker.fake_tensors.ignore_variables(tensor for tensor, _ in existing_tensors)
        self._annotations.begin_span(Span(Phase.OTHER), map_ownership(existing_tensors))
        if private.has_gpu():
            context.exit_stack.callback(compatibility.call_when_allocator_ready(self._start_cuda, context.warnings))
        else:
            weights = filter_model_tensors(existing_tensors)
            self._event_source = EstimatedEventSource(self._annotations, context, weights)
        install_hooks(self._tracker, context.exit_stack)
        self._tracker.tagger.refresh_tag()

    @property
    def optimizer_step_count(self) -> int:
        return self._tracker.optimizer_step_count

    def get_environment(self) -> dict[str, str]:
        return compatibility.get_versions()

    def sample_memory(self) -> list[MemorySample]:
        return self._event_source.sample_memory() if self._event_source else []

    def add_mark(self, label: str) -> None:
        self._annotations.begin_span(self._annotations.spans[-1].with_mark(label))
        self._tracker.tagger.refresh_tag()

    def get_last_events(self) -> dict[str, int]:
        if not self._event_source:
            return {}
        self._event_source.read_events()
        return {device.name: device.builder.event - 1 for device in self._event_source.get_device_events()}

    def build_devices(self, error: BaseException | None) -> list[Device]:
        tracker, warnings, spans = self._tracker, self._context.warnings, self._annotations.spans
        with warnings.catch_internal_error("Some weights have no layer"):
            # A module that failed in its constructor or in `to()` may be reachable only from the traceback.
            unnamed_modules = [
                (path, module)
                for path, module in find_self_in_traceback(error, (torch.nn.Module,))
                if id(module) not in tracker.namer.layer_by_module_id
            ]
            owned_tensors = tracker.scan_tensors(unnamed_modules)
            self._unsupported_devices.record_devices(owned_tensors)
            self._annotations.record_ownership(map_ownership(owned_tensors))
            tracker.tagger.refresh_tag()
            tracker.fake_tensors.check_variables(tensor for tensor, _ in owned_tensors)
        if tracker.fake_tensors.has_fake_tensors:
            warnings.add(FAKE_TENSORS_WARNING)
            if not tracker.fake_tensors.has_real_call:
                return []
        device_warnings = self._unsupported_devices.format_warnings(spans.distinct, has_used_cuda=self._has_used_cuda)
        for warning in device_warnings:
            warnings.add(warning)
        # With the model on an unsupported device, an estimate would cover only the few tensors on the CPU.
        if not self._event_source or (device_warnings and not self._has_used_cuda):
            return []
        self._event_source.read_events()
        has_fatal_oom = any(
            isinstance(cause, torch.cuda.OutOfMemoryError) or "CUDA out of memory" in str(cause)
            for cause in iter_exception_chain(error)
        )
        events, sources = self._event_source.get_device_events(), self._context.sources
        return build_devices(events, spans, sources, is_truncated=error is not None, has_fatal_oom=has_fatal_oom)

    def create_simulator(self, trace: Trace, error: BaseException | None) -> StepSimulator | None:
        return create_simulator(self._snapshots, trace, self._context.sources, error)

    def _start_cuda(self) -> None:
        self._event_source = CudaEventSource(self._annotations, self._context, self._tracker.tagger.refresh_tag)
        self._has_used_cuda = True
        self._tracker.tagger.refresh_tag()

    def _close(self) -> None:
        self._tracker.close()
        self._event_source = None  # frees its tables without waiting for the cycle collector

    def _handle_pass_boundary(self, ended_span: int) -> None:
        # A model that is local to a function no longer exists at the end of the recording.
        if not self._has_used_cuda and self._unsupported_devices.has_new_layers:
            self._unsupported_devices.record_devices(self._tracker.scan_tensors())
        if self._event_source:
            self._event_source.handle_pass_boundary(ended_span)
            for callback in self._context.between_pass_callbacks:
                callback()
        else:
            self._annotations.pending_ownership.clear()  # nothing is on a GPU yet
