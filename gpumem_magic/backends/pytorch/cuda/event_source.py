"""Reads the events of PyTorch's CUDA allocator from its memory history."""

import threading
import time
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch

from gpumem_magic.backends.pytorch import private
from gpumem_magic.backends.pytorch.cuda import device
from gpumem_magic.backends.pytorch.cuda.counter_sampler import ENTRIES_PER_ALLOCATION, CounterSampler
from gpumem_magic.backends.pytorch.cuda.counters_only_range import skip_counters_only_range
from gpumem_magic.backends.pytorch.cuda.memory_history import MAX_BUFFER_CAPACITY, MemoryHistory
from gpumem_magic.backends.pytorch.tracking.annotation_log import AnnotationLog, SpanOwnership, TagDecoder, do_nothing
from gpumem_magic.backends.pytorch.workspaces import describe_workspaces
from gpumem_magic.builder.devices import DeviceEvents
from gpumem_magic.builder.trace_builder import TraceBuilder
from gpumem_magic.capture import limits
from gpumem_magic.capture.backend import CaptureContext
from gpumem_magic.capture.capture_warnings import READ_FAILED_WARNING
from gpumem_magic.capture.memory_sample import MemorySample
from gpumem_magic.capture.sampling import MIN_DETAILED_STEPS
from gpumem_magic.capture.wrappers import wrap_method
from gpumem_magic.garbage_collection import pause_gc
from gpumem_magic.importers.torch_snapshot.incremental import IncrementalDecoder, parse_allocator_settings
from gpumem_magic.importers.torch_snapshot.schema import Entry, Frames
from gpumem_magic.importers.torch_snapshot.skipped_actions import restore_segments
from gpumem_magic.interrupts import defer_interrupts
from gpumem_magic.trace.model import DeviceInfo, NonAllocatorSample

ALLOCATIONS_PER_READ = 100_000
FULL_DETAIL_ALLOCATIONS = 8_000  # sampling mode starts after this many, once MIN_DETAILED_STEPS have run
MIN_BUFFER_CAPACITY = 15_000

_MAX_FULL_DETAIL_ALLOCATIONS = 300_000  # sampling mode starts after this many, regardless of the step count
_BOUNDARIES_PER_STEP = 3
_INTERVALS_PER_BUFFER = 8
_MIN_ALLOCATIONS_PER_READ = 5_000
_MAX_PENDING_OWNERSHIP_MAPS = 5_000  # they also accumulate while a model trains on the CPU
_SECONDS_BETWEEN_CHECKS = 0.05

_OVERFLOW_WARNING = "PyTorch's memory history overflowed its max_entries, so the charts skip some events."
_USER_OVERFLOW_WARNING = (
    "Your own memory history overflowed its max_entries or leaves out allocations, so the charts skip some events."
)
_MISSED_EVENTS_WARNING = "Some events were missed, most likely on another thread. The charts resynchronize after them."
_SKIPPED_EVENTS_WARNING = (
    "Your own memory history lacks some events, as with skip_actions. The charts resynchronize after them."
)
_ALLOCATOR_DISABLED_WARNING = (
    "The code disabled PyTorch's caching allocator. Tensors that it created meanwhile are in no counter and no chart, "
    "so the true peak may be higher."
)


class CudaEventSource:
    def __init__(self, annotations: AnnotationLog, context: CaptureContext, refresh_tag: Callable[[], None]) -> None:
        self._annotations = annotations
        self._sources, self._warnings = context.sources, context.warnings
        self._can_sample = not context.records_all_events
        self._device_indexes = range(torch.cuda.device_count())
        self._active_indexes: list[int] = []  # of the devices that have a CUDA context
        self._builders = [TraceBuilder() for _ in self._device_indexes]
        self._decoders = [IncrementalDecoder(builder, self._intern_call_site) for builder in self._builders]
        self._non_allocator_samples: list[list[NonAllocatorSample]] = [[] for _ in self._device_indexes]
        self._replay_obstacles: dict[int, str] = {}  # by device index
        self._call_site_cache: dict[tuple[int, ...], int] = {}
        self._allocator_settings = ""
        self._read_lock = threading.Lock()
        self._next_check_s = 0.0
        self._next_read_count = 0  # the allocation count at which a read is due
        for index in self._device_indexes:
            torch.cuda.reset_peak_memory_stats(index)
        self._sampler = CounterSampler(len(self._device_indexes), context.exit_stack)
        self._boundary_count, self._initial_allocation_count = 0, self._count_allocations()
        self._history = MemoryHistory(self._try_read_events, refresh_tag, context.exit_stack)
        context.exit_stack.callback(wrap_method(*private.ENABLE_ALLOCATOR, self._handle_allocator_toggle))
        context.exit_stack.callback(self._stop_tagging)
        self.read_events()
        annotations.set_tag, annotations.set_stack_capture = self._history.set_tag, self._history.set_stack_capture

    def handle_pass_boundary(self, ended_span: int) -> None:
        sampler, annotations = self._sampler, self._annotations
        if self._is_sampling:
            sampler.sample_counters(self._active_indexes, ended_span)
            if sampler.should_read_history(self._history.buffer_capacity):
                self._resize_buffer()
                self.read_events()
            else:
                oldest_span = sampler.find_oldest_buffered_span(self._history.buffer_capacity)
                annotations.merge_old_ownership(oldest_span)
                sampler.merge_old_rows(annotations.spans, oldest_span)
        self._boundary_count += 1
        if time.monotonic() >= self._next_check_s:
            self._active_indexes = list(filter(private.has_cuda_context, self._device_indexes))
            if not self._is_sampling:
                self._read_if_due()
            # Each GPU has its own backward thread, whose tag only a hook can set.
            annotations.can_infer_layers = self._is_sampling and len(self._active_indexes) == 1
            # Refreshing a limit may empty the cache, which would invalidate a CUDA graph capture.
            if limits.is_limit_set() and not torch.cuda.is_current_stream_capturing():
                with defer_interrupts():
                    limits.refresh_limits()
            self._next_check_s = time.monotonic() + _SECONDS_BETWEEN_CHECKS

    def read_events(self) -> None:
        annotations = self._annotations
        with defer_interrupts(), self._read_lock, pause_gc():
            ownership = annotations.drain_ownership()
            annotations.read_spans = range(annotations.read_spans.stop, len(annotations.spans))
            snapshot, histories = self._history.read_new_entries()
            self._allocator_settings = snapshot.get("allocator_settings", {}).get("PYTORCH_CUDA_ALLOC_CONF", "")
            for index, (entries, is_complete) in zip(self._device_indexes, histories, strict=False):
                self._decode_device(index, snapshot, entries, ownership, is_complete=is_complete)
            self._call_site_cache.clear()
            interval = ALLOCATIONS_PER_READ
            if self._history.is_user_owned:
                # Each read copies the whole history, which may be a ring buffer, so read when half of it is new.
                entry_count = max(map(len, snapshot["device_traces"]))
                interval = max(_MIN_ALLOCATIONS_PER_READ, entry_count // (2 * ENTRIES_PER_ALLOCATION))
            self._next_read_count = self._count_allocations() + interval
            del snapshot, histories  # before garbage collection resumes, or it would traverse every entry

    def get_device_events(self) -> list[DeviceEvents]:
        thread_count = max(1, len(self._annotations.calling_threads))
        return [
            DeviceEvents(f"cuda:{index}", builder, self._build_info(index), describe_workspaces(builder, thread_count))
            for index, builder in enumerate(self._builders)
            if builder.event > 1 or builder.reserved_bytes
        ]

    def sample_memory(self) -> list[MemorySample]:
        return device.sample_memory(self._device_indexes)

    @property
    def _is_sampling(self) -> bool:
        return self._annotations.is_sampling and not self._history.is_user_owned

    def _read_if_due(self) -> None:
        """Also start sampling mode once the run is long."""
        total_count = self._count_allocations()
        recorded_count = total_count - self._initial_allocation_count
        has_min_steps = self._boundary_count >= MIN_DETAILED_STEPS * _BOUNDARIES_PER_STEP
        is_long_run = recorded_count >= (FULL_DETAIL_ALLOCATIONS if has_min_steps else _MAX_FULL_DETAIL_ALLOCATIONS)
        has_ownership_backlog = len(self._annotations.pending_ownership) > _MAX_PENDING_OWNERSHIP_MAPS
        if is_long_run and self._can_sample and not self._history.is_user_owned:
            self._annotations.is_sampling = True
            self._sampler.max_interval_allocations = _BOUNDARIES_PER_STEP * recorded_count // self._boundary_count // 2
            self._resize_buffer()
            self.read_events()
        elif total_count >= self._next_read_count or has_ownership_backlog:
            self.read_events()

    def _resize_buffer(self) -> None:
        """A read takes time proportional to the size of the ring buffer, so it holds only a few steps."""
        capacity = _INTERVALS_PER_BUFFER * ENTRIES_PER_ALLOCATION * self._sampler.max_interval_allocations
        self._history.buffer_capacity = min(MAX_BUFFER_CAPACITY, max(MIN_BUFFER_CAPACITY, capacity))

    def _handle_allocator_toggle(self, is_enabled: bool) -> None:
        if not is_enabled:
            self._warnings.add(_ALLOCATOR_DISABLED_WARNING)
            reason = "it disabled the caching allocator, so some allocations were not recorded"
            self._replay_obstacles = dict.fromkeys(self._device_indexes, reason)

    def _try_read_events(self) -> None:
        with self._warnings.catch_internal_error(READ_FAILED_WARNING):
            self.read_events()

    def _decode_device(
        self,
        index: int,
        snapshot: dict[str, Any],
        entries: list[Entry],
        ownership: list[SpanOwnership],
        *,
        is_complete: bool,
    ) -> None:
        builder, decoder, is_user_owned = self._builders[index], self._decoders[index], self._history.is_user_owned
        decoder.settings = parse_allocator_settings(snapshot)
        segments = [segment for segment in snapshot["segments"] if segment["device"] == index]
        samples = self._sampler.drain_samples(index)
        if not is_complete and self._is_sampling:
            entries, ownership = skip_counters_only_range(builder, decoder, samples, entries, segments, ownership)
            self._annotations.read_spans = range(builder.span + 1, self._annotations.read_spans.stop)
        elif not is_complete:
            self._warnings.add(_USER_OVERFLOW_WARNING if is_user_owned else _OVERFLOW_WARNING)
            decoder.sync_with_segments(decoder.rewind_segments(entries, segments))
        elif is_user_owned:
            entries = restore_segments(entries, segments, builder.segments)
        tag_decoder = TagDecoder(builder, ownership, builder.blocks)
        decoder.decode_entries(entries, tag_decoder.apply_tag)
        tag_decoder.apply_tag("")
        has_started = builder.event > 0
        next_segments = [segment for segment in snapshot["next_segments"] if segment["device"] == index]
        has_missed_events = decoder.sync_with_segments(next_segments) and has_started
        if has_missed_events and is_complete:
            self._warnings.add(_SKIPPED_EVENTS_WARNING if is_user_owned else _MISSED_EVENTS_WARNING)
        if is_user_owned and (has_missed_events or not is_complete):
            self._replay_obstacles.setdefault(index, "your own memory history lacks some of its events")
        tag_decoder.apply_ownership()
        builder.compact()
        if builder.reserved_bytes or builder.event > 1:
            with self._warnings.catch_internal_error("GPU memory outside the allocator is unknown"):
                sample = NonAllocatorSample(builder.event - 1, *device.measure_non_allocator_memory(index))
                self._non_allocator_samples[index].append(sample)

    def _intern_call_site(self, frames: Frames) -> int:
        key = tuple(map(id, frames))  # within one snapshot, equal frames are the same object
        call_site = self._call_site_cache.get(key)
        if call_site is None:
            locations = [(frame["filename"], frame["line"]) for frame in frames]
            call_site = self._call_site_cache[key] = self._sources.intern_call_site(locations)
        return call_site

    def _count_allocations(self) -> int:
        return sum(private.get_memory_stats(index)["allocation"]["all"]["allocated"] for index in self._device_indexes)

    def _build_info(self, index: int) -> DeviceInfo:
        counters, properties = self._sampler.devices[index], torch.cuda.get_device_properties(index)
        info, has_private_pools = device.get_device_info(index), self._decoders[index].has_private_pools
        return replace(
            info,
            resident_threads=properties.multi_processor_count * properties.max_threads_per_multi_processor,
            allocator=replace(info.allocator, settings=self._allocator_settings, has_private_pools=has_private_pools),
            replay_obstacle=self._replay_obstacles.get(index, ""),
            non_allocator_samples=list(self._non_allocator_samples[index]),
            counter_peak_allocated_bytes=counters.peak_allocated_bytes,
            counter_peak_reserved_bytes=counters.peak_reserved_bytes,
        )

    def _stop_tagging(self) -> None:
        """Autograd's threads keep their last tag. An empty tensor's backward pass resets it without allocating."""
        self._annotations.set_tag = self._annotations.set_stack_capture = do_nothing
        if not self._annotations.has_run_backward() or self._history.is_in_fork():
            return
        with torch.inference_mode(False), torch.enable_grad():
            for index in filter(private.has_cuda_context, self._device_indexes):
                empty = torch.empty(0, device=f"cuda:{index}", requires_grad=True)
                empty.register_hook(lambda _: self._history.restore_metadata())
                empty.backward(empty.detach())
