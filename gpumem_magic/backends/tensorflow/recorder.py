"""Records TensorFlow's memory from the moment that its runtime starts."""

import os
import sys
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from typing import Any

import tensorflow as tf

from gpumem_magic.allocators.bfc import FIRST_REGION_BYTES, get_headroom_bytes
from gpumem_magic.backends.tensorflow import limit_padding, markers, private, runtime
from gpumem_magic.backends.tensorflow.event_collector import EventCollector
from gpumem_magic.backends.tensorflow.failed_copies import is_copy_error
from gpumem_magic.backends.tensorflow.hooks import CallTracker, Hooks
from gpumem_magic.backends.tensorflow.layer_namer import LayerNamer
from gpumem_magic.backends.tensorflow.pass_tracker import LineTracing, PassTracker
from gpumem_magic.backends.tensorflow.runtime import Gpu
from gpumem_magic.backends.tensorflow.simulator.step_simulator import create_simulator
from gpumem_magic.backends.tensorflow.tracked_device import TrackedDevice
from gpumem_magic.backends.tensorflow.variable_blocks import resolve_variable_ownership
from gpumem_magic.backends.tensorflow.variable_scanner import VariableScanner
from gpumem_magic.builder.devices import DeviceEvents, build_devices
from gpumem_magic.builder.trace_builder import SIZE, TraceBuilder
from gpumem_magic.capture import cuda_driver, limits, nvml
from gpumem_magic.capture.backend import CaptureContext
from gpumem_magic.capture.capture_warnings import RECORDING_FAILED_WARNING
from gpumem_magic.capture.exceptions import iter_exception_chain
from gpumem_magic.capture.memory_sample import MemorySample
from gpumem_magic.capture.patches import patch_environment_variable
from gpumem_magic.capture.simulator import StepSimulator
from gpumem_magic.capture.variables import find_self_in_traceback
from gpumem_magic.importers.xplane.bfc_tracker import BfcTracker, EstimatedBfcTracker
from gpumem_magic.interrupts import defer_interrupts
from gpumem_magic.trace.model import AllocatorInfo, Device, DeviceInfo, NonAllocatorSample, Trace

_CPU_ALLOCATORS = ("bfc_cpu_allocator_for_gpu", "mklcpu")  # the second is oneDNN's, and serves only large blocks
_CPU_BFC_VARIABLE = "TF_CPU_ALLOCATOR_USE_BFC"
# The estimate's error bounds, as fractions of its peak. docs/estimate.md has the measurements.
_MARGIN_BELOW_FRACTION = 0.4  # on a GPU, graphs are fused and compiled, and then need much less memory
_MARGIN_ABOVE_FRACTION = 0.05
_MODELLED_LAYOUT_WARNING = (
    "Some of {}'s events or earlier chunks could not be observed. Its totals come from the allocator, "
    "but in some ranges the fragmentation chart is a model."
)
_NO_CPU_EVENTS_WARNING = (
    "TensorFlow's CPU allocator emitted no events. For an estimate, restart the kernel and record the first cell that "
    f"uses TensorFlow, or set {_CPU_BFC_VARIABLE}=true before it."
)


class TensorFlowRecorder:
    def __init__(self, context: CaptureContext) -> None:
        self._context = context
        self._scanner = VariableScanner(LayerNamer(context.layers), context.namespace)
        self._collector: EventCollector | None = None
        self._non_allocator_samples: dict[Gpu, list[NonAllocatorSample]] = {}
        self._peak_warnings: list[str] = []
        with defer_interrupts():  # or a patch could be applied without its undo being registered
            self._hooks = Hooks(context)
            context.exit_stack.callback(self._add_peak_warnings)
            listener = runtime.StartupListener(self._enable_cpu_events, self._start_tracking)
            context.exit_stack.callback(runtime.add_startup_listener(listener))

    @property
    def optimizer_step_count(self) -> int:
        return self._hooks.tracker.passes.optimizer_step_count if self._hooks.tracker else 0

    @property
    def _devices(self) -> list[TrackedDevice]:
        return self._collector.reader.devices if self._collector else []

    def get_environment(self) -> dict[str, str]:
        versions = {name: getattr(sys.modules.get(name), "__version__", None) for name in ("keras", "tf_keras")}
        return {"tensorflow": tf.__version__} | {name: str(version) for name, version in versions.items() if version}

    def sample_memory(self) -> list[MemorySample]:
        return [_sample_device(device) for device in self._devices]

    def add_mark(self, label: str) -> None:
        if self._collector:
            self._collector.add_marker(markers.UserLabel(label))

    def get_last_events(self) -> dict[str, int]:
        if self._collector:
            self._collector.restart_sampling()
            self._collector.flush_events()
        return {device.name: device.builder.event - 1 for device in self._devices}

    def create_simulator(self, trace: Trace, error: BaseException | None) -> StepSimulator | None:
        tracker = self._hooks.tracker
        return create_simulator(tracker.graphs.steps, trace, self._context.sources) if tracker else None

    def build_devices(self, error: BaseException | None) -> list[Device]:
        if not self._collector:
            return []
        warnings, reader = self._context.warnings, self._collector.reader
        with warnings.catch_internal_error("Some weights have no layer"):
            self._scanner.scan_variables(find_self_in_traceback(error, private.get_layer_classes()))
            self._collector.add_marker(markers.LiveVariables(self._scanner.get_live_records()))
        self._collector.flush_events()
        resolve_ownership = partial(resolve_variable_ownership, records=self._scanner.records)
        device_events = []
        for device in self._devices:
            gpu, builder = device.gpu, device.builder
            if device.sampler and device.pool.was_modelled and not device.sampler.was_polled:
                warnings.add(_MODELLED_LAYOUT_WARNING.format(device.name))
            if not gpu and builder.event < 2 and any(span.called_layer for span in reader.spans):
                warnings.add(_NO_CPU_EVENTS_WARNING)
            elif builder.event > 1 or builder.reserved_bytes:
                info = replace(
                    self._build_gpu_info(gpu, device) if gpu else _build_estimate_info(builder),
                    has_rewritable_graphs=reader.ran_plain_graphs,
                    has_compiled_steps=reader.ran_xla,
                    limit_bytes=_get_limit_bytes(gpu),
                )
                device_events.append(DeviceEvents(device.name, builder, info, resolve_ownership=resolve_ownership))
        has_fatal_oom = any(
            isinstance(cause, tf.errors.ResourceExhaustedError) or is_copy_error(cause)
            for cause in iter_exception_chain(error)
        )
        spans, sources = list(reader.spans), self._context.sources
        devices = build_devices(
            device_events, spans, sources, is_truncated=error is not None, has_fatal_oom=has_fatal_oom
        )
        samplers = {device.name: device.sampler for device in self._devices if device.sampler}
        self._peak_warnings = [
            samplers[device.name].format_peak_warning(device) for device in devices if device.name in samplers
        ]
        return devices

    def _add_peak_warnings(self) -> None:
        """Runs when the recording ends, because the peak can move until then and a warning cannot be removed."""
        for warning in filter(None, self._peak_warnings):
            self._context.warnings.add(warning)

    def _enable_cpu_events(self, config: Any, exit_stack: ExitStack, _is_eager: bool) -> None:
        """Without a GPU, only the BFC allocator reports every tensor, and it must be selected at startup."""
        with self._context.warnings.catch_internal_error(RECORDING_FAILED_WARNING):
            if not runtime.get_cuda_indexes(config) and _CPU_BFC_VARIABLE not in os.environ:
                exit_stack.callback(patch_environment_variable(_CPU_BFC_VARIABLE, "true"))

    def _start_tracking(self, gpus: list[Gpu]) -> None:
        context = self._context
        with defer_interrupts(), context.warnings.catch_internal_error(RECORDING_FAILED_WARNING):
            with context.warnings.catch_internal_error("Weights from before the recording have no layer"):
                self._scanner.scan_variables()
            device_by_allocator = {
                gpu.allocator: TrackedDevice(gpu, BfcTracker(cuda_driver.find_allocation_range, gpu.limit_bytes))
                for gpu in gpus
            } or dict.fromkeys(_CPU_ALLOCATORS, TrackedDevice(None, EstimatedBfcTracker()))
            self._collector = EventCollector(context, self._scanner, device_by_allocator)
            self._collector.after_read = self._sample_non_allocator_memory
            lines = LineTracing(context, self._hooks.end_line)
            self._hooks.tracker = CallTracker(context, PassTracker(context, self._scanner, self._collector, lines))
            lines.set_listening(True)

    def _sample_non_allocator_memory(self) -> None:
        for device in self._devices:
            if (gpu := device.gpu) and device.pool.has_real_regions:
                with self._context.warnings.catch_internal_error("GPU memory outside the allocator is unknown"):
                    builder, properties = device.builder, cuda_driver.get_device_properties(gpu.cuda_index)
                    usage = nvml.query_memory_usage(properties.uuid)
                    memory = usage.compute_non_allocator_memory(properties.total_bytes, builder.reserved_bytes)
                    sample = NonAllocatorSample(builder.event - 1, *memory)
                    self._non_allocator_samples.setdefault(gpu, []).append(sample)

    def _build_gpu_info(self, gpu: Gpu, device: TrackedDevice) -> DeviceInfo:
        pool, properties = device.pool, cuda_driver.get_device_properties(gpu.cuda_index)
        allows_growth = gpu.allows_growth
        if pool.has_real_regions and not pool.padding_bytes:  # the setting may have changed after startup
            region_sizes = [segment[SIZE] for segment in device.builder.segments.values()]
            is_preallocated = max(region_sizes) > gpu.limit_bytes - FIRST_REGION_BYTES
            allows_growth = not is_preallocated and (allows_growth or min(region_sizes) <= FIRST_REGION_BYTES)
        samples = list(self._non_allocator_samples.get(gpu, ()))
        first_sample = samples[0] if samples else NonAllocatorSample(0, None, None, None)
        if limit_bytes := _get_limit_bytes(gpu):
            available_bytes = limit_bytes - (first_sample.cuda_context_bytes or 0)
        else:
            available_bytes = properties.total_bytes - (first_sample.non_allocator_bytes or 0)
        has_counters = private.read_counters(gpu.name) is not None
        return DeviceInfo(
            framework="tensorflow",
            source="measured",
            gpu_name=properties.name,
            gpu_index=properties.index,
            capability_major=properties.capability_major,
            total_bytes=properties.total_bytes,
            allocator=AllocatorInfo(
                kind="bfc",
                cap_bytes=max(gpu.limit_bytes - pool.padding_bytes, device.builder.reserved_bytes),
                has_own_cap=True,
                preallocates=pool.has_real_regions and (not allows_growth or pool.padding_bytes > 0),
                settings=f"memory growth {'on' if allows_growth else 'off'}",
                headroom_bytes=get_headroom_bytes(available_bytes, properties.capability_major),
            ),
            processes=nvml.list_other_processes(properties.uuid),
            non_allocator_samples=samples,
            counter_peak_allocated_bytes=device.sampler.peak_bytes if device.sampler and has_counters else None,
        )


def _build_estimate_info(builder: TraceBuilder) -> DeviceInfo:
    tables = builder.build_tables()
    peak_bytes = int(tables.span_stats.peak_allocated_bytes.max(initial=0))
    # The events do not identify a convolution's operands, but its input and output are each at most the largest block.
    cudnn_workspace_bytes = 2 * int(tables.blocks.size_bytes.max(initial=0))
    return DeviceInfo(
        framework="tensorflow",
        allocator=AllocatorInfo(kind="bfc"),
        source="estimated",
        margin_below_bytes=round(peak_bytes * _MARGIN_BELOW_FRACTION),
        margin_above_bytes=round(peak_bytes * _MARGIN_ABOVE_FRACTION) + cudnn_workspace_bytes,
    )


def _sample_device(device: TrackedDevice) -> MemorySample:
    gpu, capacity_bytes = device.gpu, _get_limit_bytes(device.gpu)
    is_limited = bool(capacity_bytes)
    allocated_bytes = peak_bytes = device.builder.allocated_bytes
    if gpu and device.sampler:
        if counters := private.read_counters(gpu.name):
            allocated_bytes, peak_bytes = (value - limit_padding.get_size_bytes(gpu) for value in counters)
        peak_bytes = max(peak_bytes, device.sampler.peak_bytes)
        capacity_bytes = capacity_bytes or cuda_driver.get_device_properties(gpu.cuda_index).total_bytes
    reserved_bytes = max(device.builder.reserved_bytes, allocated_bytes)
    return MemorySample(device.name, allocated_bytes, reserved_bytes, peak_bytes, capacity_bytes, is_limited, not gpu)


def _get_limit_bytes(gpu: Gpu | None) -> int | None:
    return limits.get_limit_bytes("tensorflow", gpu.index if gpu else 0)
