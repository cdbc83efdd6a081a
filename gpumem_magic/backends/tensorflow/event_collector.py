"""Feeds the trace builders: from the profiler in batches, or else from the allocator's counters.

The counters are *polled* at each marker while the user's profiler runs, and *sampled* at each pass in the
counters-only steps of a long run.
"""

import os
import sys
import threading
import time
from bisect import insort
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from gpumem_magic.backends.tensorflow import limit_padding, markers, memory_map, private
from gpumem_magic.backends.tensorflow.event_reader import EventReader
from gpumem_magic.backends.tensorflow.oom_monitor import OomMonitor
from gpumem_magic.backends.tensorflow.profiler import Profiler
from gpumem_magic.backends.tensorflow.tracked_device import TrackedDevice
from gpumem_magic.backends.tensorflow.variable_scanner import VariableScanner
from gpumem_magic.capture.backend import CaptureContext
from gpumem_magic.capture.capture_warnings import READ_FAILED_WARNING
from gpumem_magic.capture.patches import patch_attribute
from gpumem_magic.capture.sampling import DetailTrigger, SamplingSchedule
from gpumem_magic.capture.wrappers import ExitCallback, wrap_method
from gpumem_magic.garbage_collection import pause_gc
from gpumem_magic.importers.xplane.bfc_tracker import Chunk
from gpumem_magic.importers.xplane.xspace import XSpace
from gpumem_magic.interrupts import defer_interrupts

EVENTS_PER_READ = 60_000  # the profiler's buffer is unbounded, and stopping it takes nearly 2 kB per event
_MAX_READ_INTERVAL_SECONDS = 10  # bounds events that no hook estimates, such as those of tf.data's threads
_USER_PROFILER_WARNING = (
    "While your own TensorFlow profiler ran, memory was only polled at each layer and step, because a process can "
    "have only one profiler. In that period, graph steps show only new peaks and no layers, and the fragmentation "
    "chart is a model."
)
_ESTIMATE_PAUSED_WARNING = (
    "The estimate pauses while your own TensorFlow profiler runs, because a process can have only one profiler."
)
_NO_EVENTS_WARNING = (
    "The cuda_malloc_async allocator emits no events, so memory was only polled at each layer and step."
)
_BLOCK_MARKERS = (markers.Inputs, markers.BackwardBoundary, markers.LiveVariables)


class EventCollector:
    def __init__(
        self, context: CaptureContext, scanner: VariableScanner, device_by_allocator: dict[str, TrackedDevice]
    ) -> None:
        self.reader = EventReader(device_by_allocator)
        self.schedule = SamplingSchedule()
        self.is_counters_only = False
        self.after_read: Callable[[], None] = lambda: None
        self._context = context
        self._scanner = scanner
        self._gpus = [device.gpu for device in self.reader.devices if device.gpu]
        self._samplers = [device.sampler for device in self.reader.devices if device.sampler]
        self._profiler = Profiler()
        self._lock = threading.RLock()
        self._pid = os.getpid()
        self._unread_count = 0
        self._pass_count = 0
        self._read_deadline = 0.0
        self._has_events = not self._gpus or os.environ.get("TF_GPU_ALLOCATOR") != "cuda_malloc_async"
        self._has_memory_maps = False
        self._is_closed = False
        exit_stack = context.exit_stack.enter_context(ExitStack())
        self._oom_monitor = OomMonitor(context, exit_stack)
        exit_stack.callback(self._close)
        exit_stack.callback(patch_attribute(private.native_profiler, "ProfilerSession", self._create_user_session))
        exit_stack.callback(limit_padding.add_resize_observer(self._skip_events))
        guard = context.warnings.catch_internal_error("The peak may be too low")
        exit_stack.callback(wrap_method(*private.PEAK_RESET, self._enter_peak_reset, guard))
        self._resynchronize()

    def add_marker(self, marker: markers.Marker) -> None:
        with self._lock:
            self.add_estimated_events(1)
            self._sample_oom_events()
            if self._profiler.is_running:
                self._profiler.add_marker(marker)
            elif self.is_counters_only:
                if isinstance(marker, markers.UserLabel):
                    self._sample_counters(event_count=1)
                if not isinstance(marker, _BLOCK_MARKERS):
                    self.reader.apply_marker(marker, 0)
            elif not self._is_closed:
                self._poll_counters()
                self.reader.apply_marker(marker, _get_time_us())

    def add_estimated_events(self, event_count: int) -> None:
        """The profiler does not report how many events it holds, so the hooks estimate that."""
        self._unread_count += event_count
        self.schedule.event_count += event_count

    def begin_pass(self, *, begins_step: bool, is_evaluation: bool) -> None:
        """Call before an outermost model or graph call. Switches between detailed and counters-only mode."""
        schedule = self.schedule
        schedule.step += begins_step
        with self._lock:
            self._sample_oom_events()
            if self.is_counters_only and schedule.needs_detail:
                self._end_counters_only()
            elif self.is_counters_only and is_evaluation:  # the previous evaluation step ends at this call
                self._sample_counters(event_count=1)
            elif begins_step and self._profiler.is_running and not schedule.needs_detail and self._can_sample():
                self.read_events(restart=False)
                self.is_counters_only = True
                for sampler in self._samplers:
                    sampler.begin_counters_only(self._pass_count)

    def end_pass(self) -> None:
        """Call at the end of any outermost pass, before the next span starts."""
        self._pass_count += 1
        with self._lock:
            self._sample_oom_events()
            if self.is_counters_only:
                self._sample_counters()

    def read_events_if_due(self) -> None:
        """Call only while no graph runs. Also restarts the profiler once the user's has stopped."""
        if self.is_counters_only:
            return
        if not self._profiler.is_running:
            if self._has_events and not self._is_closed and not private.is_user_profiler_running():
                with self._lock:
                    self._poll_counters()
                    self._resynchronize()
        elif self._unread_count > EVENTS_PER_READ or time.monotonic() > self._read_deadline:
            self.read_events()

    def restart_sampling(self) -> None:
        """Give a nested recording its own detailed initial steps."""
        with self._lock:
            self.schedule.restart_initial_steps()
            if self.is_counters_only:
                self._end_counters_only()

    def flush_events(self) -> None:
        """Bring the builders up to date, including any snapshot that the first read queues."""
        self.read_events()
        if self.reader.needs_snapshot:
            self.read_events()

    def read_events(self, *, is_idle: bool = True, restart: bool = True) -> None:
        """Unless `is_idle`, ops are running: events are lost during the restart, and a memory map would be stale."""
        guard = self._context.warnings.catch_internal_error(READ_FAILED_WARNING)
        with guard, defer_interrupts(), self._lock, pause_gc():
            if self._profiler.is_running:
                self._unread_count, self._read_deadline = 0, time.monotonic() + _MAX_READ_INTERVAL_SECONDS
                call_site = self._context.sources.intern_frame_call_site(sys._getframe())
                self._profiler.add_marker(markers.LineEnd(call_site))
                self._replay_events(*self._profiler.stop_session(restart=restart))
                is_exact = all(device.pool.is_exact for device in self.reader.devices)
                is_out_of_sync = is_idle and restart and self._has_memory_maps and not is_exact
            else:
                self._read_counters()
                is_out_of_sync = self.is_counters_only
            if is_out_of_sync:
                self._resynchronize()
            self._update_peaks()
            self.after_read()

    def _replay_events(self, xspace: XSpace, marker_table: list[markers.Marker]) -> None:
        for time_us, failure in self._oom_monitor.drain_failed_allocations():
            marker_event: Any = (time_us, len(marker_table), *[None] * 9)
            insort(xspace.events, marker_event, key=lambda event: event[0])
            marker_table.append(failure)
        self.reader.replay_events(xspace, marker_table)
        for device in self.reader.devices:
            device.builder.compact()

    def _resynchronize(self) -> None:
        """Take a snapshot of the allocators, and continue from it with events if the profiler is available."""
        if self._has_events and not self._profiler.is_running and not self.is_counters_only:
            self._profiler.start_session()
        self._read_deadline = time.monotonic() + _MAX_READ_INTERVAL_SECONDS
        memory_maps = memory_map.read_memory_maps(self._gpus)
        self._has_memory_maps = bool(memory_maps)
        snapshot = self._create_snapshot(memory_maps)
        self._update_peaks()
        if self._profiler.is_running:
            self.reader.needs_snapshot = True
            self._profiler.add_marker(snapshot)
        else:
            self.reader.apply_marker(snapshot, _get_time_us())

    def _create_snapshot(self, memory_maps: dict[str, list[Chunk]]) -> markers.AllocatorSnapshot:
        in_use_bytes = {
            gpu.allocator: counters[0]
            for gpu in self._gpus
            if gpu.allocator not in memory_maps and (counters := private.read_counters(gpu.name))
        }
        padding_chunks = {gpu.allocator: limit_padding.get_chunks(gpu) for gpu in self._gpus}
        return markers.AllocatorSnapshot(memory_maps, in_use_bytes, padding_chunks, self._scanner.get_live_records())

    def _enter_peak_reset(self, *_args: Any, **_kwargs: Any) -> ExitCallback:
        """Save the peaks before the user's code resets them."""
        with self._lock:
            if not self._profiler.is_running:
                self._read_counters()
            self._update_peaks()
        return self._update_peaks

    def _update_peaks(self) -> None:
        for sampler in self._samplers:
            sampler.update_peak()

    def _read_counters(self) -> None:
        if self.is_counters_only:
            self._sample_oom_events()
            self._sample_counters(event_count=0)
        else:
            self._poll_counters()

    def _end_counters_only(self) -> None:
        with defer_interrupts():
            self._read_counters()
            self._oom_monitor.drain_failed_allocations()  # TensorFlow recovered from these, and their maps are stale
            self.is_counters_only, self._unread_count = False, 0
            self._resynchronize()

    def _can_sample(self) -> bool:
        """A process that has only `tf.compat.v1` sessions has no counters."""
        return bool(self._gpus and not self._context.records_all_events and private.get_initialized_context())

    def _sample_counters(self, event_count: int | None = None) -> None:
        has_new_peak = False
        for sampler in self._samplers:
            has_new_peak |= sampler.sample_counters(event_count)
        if has_new_peak:
            self.schedule.request_detail(DetailTrigger.NEW_PEAK)

    def _sample_oom_events(self) -> None:
        """In counters-only mode, the memory map dumped at an OOM replaces the events that led to it."""
        if self.is_counters_only and self._oom_monitor.has_unread_errors:
            self._sample_counters()
            self.schedule.request_detail(DetailTrigger.OOM)
            for time_us, failure in self._oom_monitor.drain_failed_allocations():
                if failure.error and (device := self.reader.device_by_allocator.get(failure.allocator)):
                    snapshot = self._create_snapshot({failure.allocator: failure.chunks})
                    device.apply_snapshot(failure.allocator, snapshot, time_us)
                    self.reader.apply_marker(failure, time_us)

    def _poll_counters(self) -> None:
        call_site, time_us = self._context.sources.intern_frame_call_site(sys._getframe()), _get_time_us()
        for sampler in self._samplers:
            sampler.poll_counters(call_site, time_us)
            if sampler.was_polled:
                self._context.warnings.add(_USER_PROFILER_WARNING if self._has_events else _NO_EVENTS_WARNING)
        if not self._gpus:
            self._context.warnings.add(_ESTIMATE_PAUSED_WARNING)
            self.reader.devices[0].pool.mark_inexact()
        if self._oom_monitor.has_unread_errors:
            self._replay_events(XSpace([], {}), [])

    def _create_user_session(self) -> Any:
        """Stop this profiler first, so that the user's can start."""
        if self._profiler.is_running:
            self.read_events(restart=False)
        return self._profiler.create_session()

    @contextmanager
    def _skip_events(self) -> Iterator[None]:
        with self._lock:
            self.read_events()
            try:
                yield
            finally:
                self._resynchronize()

    def _close(self) -> None:
        self._is_closed = True
        if os.getpid() == self._pid:  # in a forked child, the profiler's locks may never be released
            with self._lock:
                self._profiler.discard_session()


def _get_time_us() -> int:
    return time.time_ns() // 1000
