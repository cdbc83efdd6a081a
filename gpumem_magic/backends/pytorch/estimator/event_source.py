"""The event source for a machine without a GPU: estimated CUDA requests, replayed through the allocator model."""

import math
import time
import weakref
from collections import Counter
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch.optim.optimizer import Optimizer, register_optimizer_step_post_hook

from gpumem_magic.allocators.base import Block
from gpumem_magic.allocators.caching import CachingAllocator
from gpumem_magic.allocators.driver import Driver
from gpumem_magic.backends.pytorch import private
from gpumem_magic.backends.pytorch.estimator.calls import MAX_SCALAR_BYTES, OPERATOR_RAN, Event
from gpumem_magic.backends.pytorch.estimator.host_copies import WeightsMark
from gpumem_magic.backends.pytorch.estimator.optimizers import estimate_foreach_step
from gpumem_magic.backends.pytorch.estimator.profiler import CpuProfiler
from gpumem_magic.backends.pytorch.estimator.rewriter import Rewriter
from gpumem_magic.backends.pytorch.estimator.stream import KeyChangeMark, WorkspaceMark
from gpumem_magic.backends.pytorch.tracking.annotation_log import AnnotationLog, TagDecoder, do_nothing
from gpumem_magic.builder.devices import DeviceEvents
from gpumem_magic.builder.sources import CodeLocation
from gpumem_magic.builder.spans import encode_ownership
from gpumem_magic.builder.trace_builder import ADDRESS, OWNERSHIP, TraceBuilder
from gpumem_magic.capture import limits
from gpumem_magic.capture.backend import CaptureContext
from gpumem_magic.capture.capture_warnings import READ_FAILED_WARNING
from gpumem_magic.capture.line_tracer import LineTracer
from gpumem_magic.capture.memory_sample import MemorySample
from gpumem_magic.capture.signals import suppress_internal
from gpumem_magic.garbage_collection import pause_gc
from gpumem_magic.interrupts import defer_interrupts
from gpumem_magic.trace.model import NO_LAYER, AllocatorInfo, Category, DeviceInfo, Phase

_READ_INTERVAL_S = 0.3  # the profiler needs 2 kB per event when it stops
_RETRY_INTERVAL_S = 0.01
_MAX_UNREAD_MARKS = 5_000
_MIN_IDLE_LINE_EXECUTIONS = 300


class EstimatedEventSource:
    def __init__(
        self, annotation_log: AnnotationLog, context: CaptureContext, existing_weights: Iterable[torch.Tensor]
    ) -> None:
        if private.is_profiler_enabled():
            raise RuntimeError("without a GPU the estimate needs PyTorch's profiler, which is already running")
        exit_stack = context.exit_stack
        self._annotation_log = annotation_log
        self._sources = context.sources
        self._warnings = context.warnings
        self._builder = TraceBuilder()
        self._allocator = CachingAllocator(Driver(builder=self._builder))
        self._allocator_blocks: dict[int, Block] = {}  # by address in the allocator model
        self._blocks: dict[int, list[int]] = {}  # the builder's rows by stream key, usually a CPU address
        self._finalizers: dict[int, weakref.finalize[[int], torch.UntypedStorage]] = {}
        self._peak_bytes = 0
        self._next_read_s = time.monotonic() + _READ_INTERVAL_S
        self._profiler = CpuProfiler()
        self._rewriter = Rewriter(context.warnings)
        self._line_tracer = context.line_tracer
        # Lines that ran many times without calling an operator or allocating.
        self._idle_lines: set[tuple[CodeLocation, ...]] = set()
        self._unread_mark_count = 0
        exit_stack.callback(self._stop)
        for address, size_bytes in self._watch_weights(existing_weights).items():
            self._allocate(address, size_bytes, 0)
            self._rewriter.stream.add_existing_block(address, size_bytes)
        self._builder.commit_event()
        self._profiler.start()
        annotation_log.set_tag, annotation_log.register_weights = self._set_tag, self._register_weights
        exit_stack.callback(register_optimizer_step_post_hook(self._on_optimizer_step).remove)
        exit_stack.callback(private.patch_profiler_start(self._wrap_profiler_start))
        exit_stack.callback(private.patch_tensor_swap(self._wrap_tensor_swap))
        for callback in (LineTracer.on_call, LineTracer.on_user_event, CpuProfiler.mark, EstimatedEventSource._set_tag):
            private.exclude_from_compile(recursive=True)(callback)
        self._line_tracer.add_listener(self._on_line_end, exit_stack)

    def handle_pass_boundary(self, ended_span: int) -> None:
        if time.monotonic() >= self._next_read_s:
            self.read_events()

    def read_events(self) -> None:
        if not self._profiler.is_on_this_thread():
            return
        can_read = self._profiler.can_restart()
        self._unread_mark_count, self._next_read_s = 0, math.inf  # or notify_listeners would read recursively
        try:
            if can_read:
                with defer_interrupts(), pause_gc():
                    self._line_tracer.notify_listeners()
                    items = self._profiler.stop()
                    self._profiler.start()
                    self._replay_events(self._rewriter.rewrite(items))
        finally:
            self._next_read_s = time.monotonic() + (_READ_INTERVAL_S if can_read else _RETRY_INTERVAL_S)

    def get_device_events(self) -> list[DeviceEvents]:
        below_bytes, above_bytes = self._rewriter.compute_margins(self._peak_bytes)
        info = DeviceInfo(
            allocator=AllocatorInfo(kind="caching"),
            framework="pytorch",
            source="estimated",
            limit_bytes=limits.get_limit_bytes("pytorch", 0),
            margin_below_bytes=below_bytes,
            margin_above_bytes=above_bytes,
        )
        return [DeviceEvents("cpu", self._builder, info)] if self._builder.reserved_bytes else []

    def sample_memory(self) -> list[MemorySample]:
        builder, limit_bytes = self._builder, limits.get_limit_bytes("pytorch", 0)
        counters = (builder.allocated_bytes, builder.reserved_bytes, self._peak_bytes, limit_bytes)
        return [MemorySample("cpu", *counters, is_limited=bool(limit_bytes), is_estimate=True)]

    def _set_tag(self, tag: str) -> None:
        # An optimizer's many small operators are costly to record, and its rule does not need them.
        # Recording those under vmap or grad would keep their tensors alive.
        is_transformed = private.is_in_functorch_transform()
        self._profiler.set_operator_recording(
            self._annotation_log.spans[-1].phase != Phase.OPTIMIZER and not is_transformed
        )
        self._profiler.mark_autocast()
        self._profiler.mark(tag)
        self._read_if_due()

    @private.exclude_from_compile(recursive=False)
    def _on_optimizer_step(self, optimizer: Optimizer, _args: Any, _kwargs: Any) -> None:
        if not torch.compiler.is_compiling():
            self._mark_optimizer_step(optimizer)

    @private.exclude_from_compile(recursive=True)
    def _mark_optimizer_step(self, optimizer: Optimizer) -> None:
        with self._warnings.catch_internal_error("An optimizer is estimated as it ran on the CPU"):
            if step := estimate_foreach_step(optimizer):
                self._profiler.mark(step)

    def _on_line_end(self, locations: tuple[CodeLocation, ...]) -> bool:
        if locations in self._idle_lines:
            return False
        self._profiler.mark(locations)
        self._profiler.mark_autocast()
        self._read_if_due()
        return True

    def _read_if_due(self) -> None:
        """Called within a pass too, because one pass can be a long loop."""
        self._unread_mark_count += 1
        if self._unread_mark_count > _MAX_UNREAD_MARKS or time.monotonic() >= self._next_read_s:
            with self._warnings.catch_internal_error(READ_FAILED_WARNING):
                self.read_events()

    def _watch_weights(self, weights: Iterable[torch.Tensor]) -> dict[int, int]:
        """Return the sizes of new storages by address. Finalizers report their frees, which the profiler may miss."""
        self._finalizers = {address: finalizer for address, finalizer in self._finalizers.items() if finalizer.alive}
        bytes_by_address = {}
        for tensor in weights:
            with suppress_internal(RuntimeError, ValueError):  # sparse, or not yet initialized
                storage, address = tensor.untyped_storage(), private.get_storage_address(tensor)
                if tensor.is_cpu and address not in self._finalizers and storage.nbytes() > MAX_SCALAR_BYTES:
                    bytes_by_address[address] = storage.nbytes()
                    self._finalizers[address] = weakref.finalize(storage, self._profiler.mark, address)
        return bytes_by_address

    def _register_weights(self, weights: Iterable[torch.Tensor]) -> None:
        if self._profiler.is_on_this_thread():
            self._profiler.mark(WeightsMark(self._watch_weights(weights)))

    def _replay_events(self, events: list[Event]) -> None:
        builder = self._builder
        decoder = TagDecoder(builder, self._annotation_log.drain_ownership(), self._blocks)
        for (time_us, address, size_bytes, mark), call_site in zip(
            events, self._resolve_call_sites(events), strict=True
        ):
            if isinstance(mark, str):
                decoder.apply_tag(mark)
            elif isinstance(mark, KeyChangeMark):
                self._blocks[mark.key] = self._blocks.pop(mark.old_key)
            elif isinstance(mark, WorkspaceMark):
                self._blocks[mark.key][OWNERSHIP] = encode_ownership(NO_LAYER, Category.WORKSPACE)
            elif size_bytes < 0:
                self._free(address, time_us)
            elif mark is None:
                self._allocate(address, size_bytes, call_site)
                builder.commit_event(time_us)
        decoder.apply_ownership()
        builder.compact()

    def _resolve_call_sites(self, events: list[Event]) -> list[int]:
        """Each line is marked when it ends, so an event belongs to the next such mark."""
        execution_counts = Counter(mark for *_, mark in events if type(mark) is tuple)
        call_site_by_line = {line: self._sources.intern_call_site(list(reversed(line))) for line in execution_counts}
        call_sites, line = [], ()
        for _, _, size_bytes, mark in reversed(events):
            if type(mark) is tuple:
                line = mark
            elif mark is OPERATOR_RAN or (mark is None and size_bytes > 0):
                execution_counts[line] = 0
            call_sites.append(call_site_by_line.get(line, 0))
        self._idle_lines |= {line for line, count in execution_counts.items() if count >= _MIN_IDLE_LINE_EXECUTIONS}
        return call_sites[::-1]

    def _allocate(self, key: int, requested_bytes: int, call_site: int) -> None:
        block = self._allocator.allocate(requested_bytes)
        assert block
        address, size_bytes, _ = block
        self._allocator_blocks[address] = block
        self._builder.allocate(address, size_bytes, requested_bytes, 0, call_site)
        self._blocks[key] = self._builder.blocks[address]
        self._peak_bytes = max(self._peak_bytes, self._builder.allocated_bytes)

    def _free(self, key: int, time_us: int) -> None:
        if block := self._blocks.pop(key, None):
            self._allocator.free(self._allocator_blocks.pop(block[ADDRESS]))
            self._builder.release(block[ADDRESS])
            self._builder.commit_event(time_us)

    def _wrap_profiler_start(self, prepare: Callable[..., Any]) -> Callable[..., Any]:
        def stop_and_prepare(*args: Any, **kwargs: Any) -> Any:
            if self._profiler.is_on_this_thread():
                self._warnings.add("The estimate ends where your code started PyTorch's profiler: only one can run.")
                with self._warnings.catch_internal_error(READ_FAILED_WARNING):
                    self.read_events()
                    self._stop()
            return prepare(*args, **kwargs)

        return stop_and_prepare

    def _wrap_tensor_swap(self, swap: Callable[..., None]) -> Callable[..., None]:
        """`swap_tensors` rejects a tensor with weak references, which the profiler holds until it is read."""

        def swap_unreferenced(*tensors: torch.Tensor) -> None:
            with suppress_internal(RuntimeError):
                return swap(*tensors)
            with self._warnings.catch_internal_error(READ_FAILED_WARNING):
                self.read_events()
            return swap(*tensors)

        return swap_unreferenced

    def _stop(self) -> None:
        self._annotation_log.set_tag = self._annotation_log.register_weights = do_nothing
        while self._finalizers:
            self._finalizers.popitem()[1].detach()
        if self._profiler.is_on_this_thread():
            self._profiler.stop()
