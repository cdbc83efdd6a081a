"""Reads a GPU allocator's counters, which replace the events wherever those are not recorded."""

import numpy as np

from gpumem_magic.analysis.timeline import sum_live_bytes
from gpumem_magic.backends.tensorflow import limit_padding, private
from gpumem_magic.backends.tensorflow.runtime import Gpu
from gpumem_magic.capture.sampling import CounterLog
from gpumem_magic.importers.xplane.bfc_tracker import BfcTracker
from gpumem_magic.sizes import format_bytes
from gpumem_magic.trace.model import Device

_PEAK_TOLERANCE = 1.01  # a graph's ops run in no fixed order, so the peaks of identical steps differ slightly


class CounterSampler:
    def __init__(self, gpu: Gpu, pool: BfcTracker) -> None:
        """Resets the allocator's peak."""
        self.was_polled = False  # polling found changes that have no events
        self._gpu = gpu
        self._pool = pool
        self._log = CounterLog()  # excludes limit padding
        self._events_per_pass = 0
        self._baseline_peak_bytes = 0  # at the start of the current counters-only range
        self._counters_only_peak_bytes = 0
        self._raw_peak_bytes = 0  # the allocator's own counter at the last poll, including limit padding
        private.reset_peak(gpu.name)

    @property
    def peak_bytes(self) -> int:
        """Of the whole recording."""
        return self._log.peak_allocated_bytes

    def update_peak(self) -> None:
        self._raw_peak_bytes = (private.read_counters(self._gpu.name) or (0, 0))[1]
        unpadded_bytes = self._raw_peak_bytes - limit_padding.get_size_bytes(self._gpu)
        self._log.peak_allocated_bytes = max(self.peak_bytes, unpadded_bytes)

    def poll_counters(self, call_site: int, time_us: int) -> None:
        """Add synthetic events for any new peak since the last poll, and for the current total."""
        if not (counters := private.read_counters(self._gpu.name)):
            self.was_polled = True
            return
        pool, (in_use_bytes, peak_bytes) = self._pool, counters
        for total_bytes in (peak_bytes, in_use_bytes) if peak_bytes > self._raw_peak_bytes else (in_use_bytes,):
            if total_bytes != pool.builder.allocated_bytes + pool.padding_bytes:
                pool.reconcile_total(total_bytes, call_site)
                pool.builder.commit_event(time_us)
                self.was_polled = True
        self._raw_peak_bytes = peak_bytes

    def begin_counters_only(self, pass_count: int) -> None:
        """At the first call, all `pass_count` passes were detailed, so they give the event count of a typical pass."""
        self._events_per_pass = self._events_per_pass or max(1, self._pool.builder.event // max(1, pass_count))
        self._baseline_peak_bytes = self.peak_bytes

    def sample_counters(self, event_count: int | None) -> bool:
        """End an interval of `event_count` events (None: a typical pass). Return whether the peak rose significantly.

        An interval of 0 events is logged only if it set a new peak.
        """
        builder, padding_bytes = self._pool.builder, limit_padding.get_size_bytes(self._gpu)
        in_use_bytes, peak_bytes = private.read_counters(self._gpu.name) or (padding_bytes, padding_bytes)
        in_use_bytes, peak_bytes = in_use_bytes - padding_bytes, peak_bytes - padding_bytes
        event_count = self._events_per_pass if event_count is None else event_count
        if not event_count and peak_bytes <= self.peak_bytes:
            return False
        reserved_bytes = max(builder.reserved_bytes, self.peak_bytes, peak_bytes)  # the pool's size has no counter
        if not self._log.append_row(builder.span, event_count, peak_bytes, reserved_bytes, in_use_bytes):
            return False
        self._counters_only_peak_bytes = peak_bytes
        return peak_bytes > _PEAK_TOLERANCE * self._baseline_peak_bytes

    def flush_samples(self) -> bool:
        """Advance the builder over the logged intervals. Return whether there were any."""
        builder, samples = self._pool.builder, self._log.drain_samples()
        span, builder.span = builder.span, 0  # the builder's span is already past those of the samples
        builder.skip_events(samples)
        builder.span = span
        return len(samples) > 0

    def format_peak_warning(self, device: Device) -> str:
        """Return "" unless the recording's peak is in a counters-only range."""
        steps, peak_bytes = device.steps, self.peak_bytes
        if self._counters_only_peak_bytes < max(1, peak_bytes):
            return ""
        if peak_bytes <= _PEAK_TOLERANCE * sum_live_bytes(device.allocations, device.sampled_events.event).max():
            return ""
        location = "outside the steps"
        if len(step_indexes := np.flatnonzero(steps.peak_allocated_bytes == peak_bytes)):
            shapes = device.input_shapes[steps.input_shapes[step_indexes[0]]]
            location = f"in step {step_indexes[0] + 1:,}" + (f" (input {shapes})" if shapes else "")
        return (
            f"{device.name}'s peak of {format_bytes(peak_bytes)} occurred {location}, where only counters were "
            "recorded. Record with --full, or record(full=True), to see its layers."
        )
