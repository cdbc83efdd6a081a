"""One recording session, from installing the hooks to the finished trace."""

import os
import platform
import time
from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial
from typing import Any, ClassVar

import psutil

from gpumem_magic.analysis.persistent_memory import has_unexplained_memory, may_have_garbage
from gpumem_magic.analysis.timeline import sum_live_bytes
from gpumem_magic.builder.sources import Cell, SourceTable
from gpumem_magic.capture import nvml
from gpumem_magic.capture.backend import CaptureContext, Recorder
from gpumem_magic.capture.capture_warnings import RECORDING_FAILED_WARNING, CaptureWarnings
from gpumem_magic.capture.child_processes import ChildProcessMonitor
from gpumem_magic.capture.exceptions import parse_memory_error
from gpumem_magic.capture.memory_sample import MemorySample
from gpumem_magic.capture.oom_cleanup import add_deletable_variables, record_error, release_oom_memory
from gpumem_magic.capture.patches import call_when_imported
from gpumem_magic.capture.rank import get_process_rank
from gpumem_magic.capture.referrers.garbage import find_garbage_root
from gpumem_magic.capture.referrers.roots import Root, collect_variable_roots
from gpumem_magic.capture.referrers.search import find_ipython_only_memory, find_retained_memory
from gpumem_magic.capture.registry import BACKENDS, load_backend
from gpumem_magic.capture.simulator import StepSimulator
from gpumem_magic.trace.downsampling import slice_from_event
from gpumem_magic.trace.model import Device, RetainedMemory, Trace
from gpumem_magic.trace.oom_message import MessageKind
from gpumem_magic.version import VERSION

_SEARCH_TIMEOUT_S = 0.5
_MAX_RETAINED_ENTRIES = 40  # for each device
_SEARCH_FAILED_WARNING = "The search for the variables that hold memory failed"
_SPILL_WARNING = (
    "More memory was reserved than the GPU has: the driver spilled into host memory, as it does on Windows and WSL. "
    "That is slow, and on other systems the run would have failed."
)


class _Capture:
    """The recorders and their hooks. A process has at most one, which overlapping sessions share."""

    def __init__(self, context: CaptureContext) -> None:
        self.context = context
        self.recorders: list[Recorder] = []
        self.session_count = 0
        self.child_monitor = ChildProcessMonitor(lambda: self.get_step_count() > 0)
        context.exit_stack.callback(self.child_monitor.stop)

    def start_recorders(self) -> None:
        for framework_module in BACKENDS:
            start_recorder = partial(self._start_recorder, framework_module)
            self.context.exit_stack.callback(call_when_imported(framework_module, start_recorder))

    def get_step_count(self) -> int:
        return max((recorder.optimizer_step_count for recorder in self.recorders), default=0)

    def _start_recorder(self, framework_module: str) -> None:
        with self.context.warnings.catch_internal_error(RECORDING_FAILED_WARNING):
            if recorder := load_backend(framework_module).start_recorder(self.context):
                self.recorders.append(recorder)


class Session:
    _shared: ClassVar[_Capture | None] = None

    def __init__(
        self,
        namespace: Mapping[str, Any],
        cell: Cell | None = None,
        *,
        records_all_events: bool = False,
        simulates: bool = True,
        warning: str = "",
    ) -> None:
        """Start recording. Layers are named after the variables in `namespace` and in the calling frames."""
        self._first_event_by_device: dict[str, int] = {}  # empty unless this session is nested
        self._initial_ipython_memory: dict[str, list[RetainedMemory]] = {}
        self._callbacks: list[Callable[[], None]] = []
        self._started_s = int(time.time())
        self._cell = cell
        self._simulates = simulates
        self.simulator: StepSimulator | None = None  # set by `finish`
        if Session._shared is None:
            context = CaptureContext(
                namespace, SourceTable(cell), records_all_events=records_all_events, takes_step_snapshots=simulates
            )
            Session._shared = _Capture(context)
        self._capture = Session._shared
        self._context = self._capture.context
        self._capture.session_count += 1
        try:
            warnings = self._context.warnings
            if warning:
                warnings.add(warning)
            with warnings.catch_internal_error(_SEARCH_FAILED_WARNING):
                self._initial_ipython_memory = find_ipython_only_memory(namespace)
            if self._capture.session_count == 1:
                self._capture.start_recorders()
            else:
                with warnings.catch_internal_error("A nested recording includes earlier events"):
                    for recorder in self._capture.recorders:
                        self._first_event_by_device |= recorder.get_last_events()
        except BaseException:
            self._release_capture()
            raise

    @classmethod
    def release_previous_oom(cls) -> str:
        """Release an earlier OOM's memory, unless a session is active. Return a warning for the report, or ""."""
        warnings = CaptureWarnings()
        with warnings.catch_internal_error("The memory of the last out-of-memory error could not be released"):
            return "" if cls._shared else release_oom_memory()
        return warnings.get_messages()[0]

    @classmethod
    def is_active(cls) -> bool:
        return cls._shared is not None

    @classmethod
    def add_mark(cls, label: str) -> None:
        if capture := cls._shared:
            with capture.context.warnings.catch_internal_error("Some marks are missing"):
                for recorder in capture.recorders:
                    recorder.add_mark(label)

    def sample_memory(self) -> list[MemorySample]:
        return [sample for recorder in self._capture.recorders for sample in recorder.sample_memory()]

    def get_step_count(self) -> int:
        return self._capture.get_step_count()

    def call_between_passes(self, callback: Callable[[], None]) -> None:
        """Register `callback`, which may call `build_trace`, until the session ends."""

        def call_guarded() -> None:
            with self._context.warnings.catch_internal_error("The recording could not be saved during the run"):
                callback()

        self._callbacks.append(call_guarded)
        self._context.between_pass_callbacks.append(call_guarded)

    def build_trace(self, error: BaseException | None = None) -> Trace:
        context, environment = self._context, _get_environment()
        devices: list[Device] = []
        for recorder in self._capture.recorders:
            environment |= recorder.get_environment()
            with context.warnings.catch_internal_error("The recording could not be read"):
                devices += map(self._drop_earlier_events, recorder.build_devices(error))
        return Trace(
            devices=devices,
            layers=list(context.layers.layers),
            lines=list(context.sources.lines),
            stacks=list(context.sources.stacks),
            cell_lines=context.sources.cell_lines,
            error=type(error).__name__ if error else "",
            environment=environment,
            warnings=context.warnings.get_messages(),
            rank=get_process_rank(self._started_s),
        )

    def finish(self, error: BaseException | None) -> Trace:
        warnings = self._context.warnings
        try:
            record_error(error)
            while self._callbacks:
                self._context.between_pass_callbacks.remove(self._callbacks.pop())
            trace = self.build_trace(error)
            with warnings.catch_internal_error("The step cannot be simulated"):
                simulators = (recorder.create_simulator(trace, error) for recorder in self._capture.recorders)
                self.simulator = next(filter(None, simulators), None) if self._simulates else None
        finally:
            self._release_capture()
        with warnings.catch_internal_error(_SEARCH_FAILED_WARNING):
            trace = replace(trace, devices=self._add_retained_memory(trace.devices, error))
        if any(map(_has_spilled, trace.devices)):
            warnings.add(_SPILL_WARNING)
        if not any(device.allocations.alloc_event.any() for device in trace.devices):
            for warning in self._capture.child_monitor.get_warnings():
                warnings.add(warning)
        trace = replace(trace, warnings=warnings.get_messages())
        return _add_commit_limit(_add_non_allocator_error(trace, error))

    def _add_retained_memory(self, devices: list[Device], error: BaseException | None) -> list[Device]:
        """The referrer search is slow, so it runs only if a finding could name a referrer."""
        final, namespace = {}, self._context.namespace
        if any(has_unexplained_memory(device) for device in devices if device.source != "counted"):
            final = _find_final_retained_memory(devices, collect_variable_roots(namespace, error))
        if self._cell and _has_fatal_oom(devices):
            final = {name: add_deletable_variables(entries, self._cell, namespace) for name, entries in final.items()}
        updated_devices = []
        for device in devices:
            entries = self._initial_ipython_memory.get(device.name, []) + final.get(device.name, [])
            updated_devices.append(replace(device, retained_memory=entries[:_MAX_RETAINED_ENTRIES]))
        return updated_devices

    def _drop_earlier_events(self, device: Device) -> Device:
        first_event = self._first_event_by_device.get(device.name)
        return device if first_event is None else slice_from_event(device, first_event)

    def _release_capture(self) -> None:
        self._capture.session_count -= 1
        if not self._capture.session_count:
            self._stop_capture()

    @classmethod
    def _stop_capture(cls) -> None:
        capture, cls._shared = cls._shared, None
        if capture:
            with capture.context.warnings.catch_internal_error("Some hooks could not be removed"):
                capture.context.exit_stack.close()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=Session._stop_capture)  # otherwise DataLoader workers would keep recording


def _find_final_retained_memory(devices: list[Device], roots: list[Root]) -> dict[str, list[RetainedMemory]]:
    """Finding garbage takes a full collection, so it runs only if `roots` leave much memory unexplained."""
    on_host = any(device.source == "estimated" for device in devices)
    result = find_retained_memory(roots, _SEARCH_TIMEOUT_S, on_host=on_host)
    if result.is_complete and any(may_have_garbage(device, result.addresses) for device in devices):
        garbage_root = find_garbage_root()
        if garbage_root.value:
            result = find_retained_memory([*roots, garbage_root], _SEARCH_TIMEOUT_S)
    return result.retained_by_device


def _has_fatal_oom(devices: list[Device]) -> bool:
    return any(oom_event.is_fatal for device in devices for oom_event in device.oom_events)


def _has_spilled(device: Device) -> bool:
    if not device.total_bytes or device.allocator.preallocates:
        return False
    return bool(sum_live_bytes(device.segments, device.segments.alloc_event).max(initial=0) > device.total_bytes)


def _add_non_allocator_error(trace: Trace, error: BaseException | None) -> Trace:
    """Add the details of an `error` from host memory, or from a library that allocates GPU memory itself."""
    message = None if _has_fatal_oom(trace.devices) else parse_memory_error(error)
    if message and message.kind is MessageKind.HOST:
        return replace(trace, host_request_bytes=message.fields.get("requested", message.implied_bytes) or 0)
    return replace(trace, failed_library=message.subject) if message else trace


def _add_commit_limit(trace: Trace) -> Trace:
    if platform.system() != "Windows":
        return trace
    page_file_bytes = psutil.swap_memory().total
    return replace(
        trace, commit_limit_bytes=psutil.virtual_memory().total + page_file_bytes, page_file_bytes=page_file_bytes
    )


def _get_environment() -> dict[str, str]:
    environment = {"gpumem-magic": VERSION, "python": platform.python_version(), "system": platform.system()}
    if driver_version := nvml.get_driver_version():
        environment["driver"] = driver_version
    return environment
