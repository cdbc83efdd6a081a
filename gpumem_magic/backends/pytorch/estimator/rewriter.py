"""Traverses the profiled calls, and applies each operator's rule."""

from collections.abc import Iterator
from functools import cache

from gpumem_magic.backends.pytorch.estimator import fusion, rules
from gpumem_magic.backends.pytorch.estimator.autocast import AutocastModel
from gpumem_magic.backends.pytorch.estimator.calls import Call, Event, Item, iter_events
from gpumem_magic.backends.pytorch.estimator.host_copies import HostCopies, WeightsMark
from gpumem_magic.backends.pytorch.estimator.libraries import LibraryWorkspaces
from gpumem_magic.backends.pytorch.estimator.optimizers import ForeachStep
from gpumem_magic.backends.pytorch.estimator.stream import AllocationStream, Block
from gpumem_magic.backends.pytorch.private import has_cpu_kernel
from gpumem_magic.capture.capture_warnings import CaptureWarnings

_CONDITIONAL_COPY_OPERATORS = ("aten::contiguous", "aten::reshape", "aten::flatten")
_COPY_OPERATORS = (*_CONDITIONAL_COPY_OPERATORS, "aten::clone")
_RELATIVE_ERROR, _RELATIVE_ERROR_WITH_AUTOCAST = 0.03, 0.08  # of the peak; see docs/estimate.md
_MAX_PENDING_NODES = 100_000  # nothing reports that a graph was discarded


class Rewriter:
    def __init__(self, warnings: CaptureWarnings) -> None:
        self.stream = AllocationStream()
        self._libraries = LibraryWorkspaces(self.stream)
        self._autocast = AutocastModel(self.stream)
        self._error_guard = warnings.catch_internal_error("Some operators are estimated as they ran on the CPU")
        self._backward_kernels: dict[int, fusion.BackwardKernel] = {}  # by the node's sequence number
        self._host_copies = HostCopies(self.stream)
        self._is_in_backward = False

    def rewrite(self, items: list[Item]) -> list[Event]:
        self._rewrite_items(items)
        events, self.stream.events = self.stream.events, []
        return events

    def compute_margins(self, peak_bytes: int) -> tuple[int, int]:
        """Return how many bytes below and above `peak_bytes` the allocated peak on a real GPU may be."""
        error_bytes = round(
            peak_bytes * (_RELATIVE_ERROR_WITH_AUTOCAST if self._autocast.was_used else _RELATIVE_ERROR)
        )
        return error_bytes, error_bytes + self._libraries.margin_bytes

    def _rewrite_items(self, items: list[Item]) -> None:
        start = 0
        while start < len(items):
            item, end = items[start], start + 1
            if isinstance(item, Event):
                end = self._copy_events(items, start)
            elif item.is_node:
                was_in_backward, self._is_in_backward = self._is_in_backward, True
                end = self._rewrite_nodes(item, items, start)
                self._is_in_backward = was_in_backward
            else:
                with self._error_guard:
                    self._autocast.enter_call(item, is_in_backward=self._is_in_backward)
                self._rewrite_call(item)
                self._autocast.exit_call(item)
            start = end

    def _copy_events(self, items: list[Item], start: int) -> int:
        """Copy events up to the next tag or call, and return the end index. An optimizer step is one such run."""
        events: list[Event] = []
        for index in range(start, len(items)):
            if isinstance(event := items[index], Call):
                break
            if isinstance(event.mark, ForeachStep):
                self._rewrite_optimizer_step(events, event.mark)
                return index + 1
            events.append(event)
            if isinstance(event.mark, str):
                break
        for event in events:
            if isinstance(event.mark, WeightsMark):
                self._host_copies.add_weights(event.mark)
            else:
                self.stream.copy_event(event)
        return start + len(events)

    def _rewrite_optimizer_step(self, events: list[Event], step: ForeachStep) -> None:
        with self.stream.replace_allocations(events) as state:
            for allocation in state:
                self.stream.allocate(allocation)
            for sizes_bytes in step.temporaries_bytes:
                self.stream.add_scratch(sizes_bytes)

    def _rewrite_nodes(self, node: Call, items: list[Item], start: int) -> int:
        """Rewrite the node at `start`, with any others that CUDA fuses with it, and return the end index."""
        kernel = self._backward_kernels.get(node.sequence_number)
        if not kernel or _has_recomputation(node):
            self._rewrite_items(node.items)
            return start + 1
        end = self._find_fused_nodes_end(items, start, kernel)
        if kernel.uses_cublas:
            self._libraries.use_cublas(is_in_backward=True)
        fusion.run_backward(self.stream, items[start:end], kernel)
        return end

    def _find_fused_nodes_end(self, items: list[Item], start: int, kernel: fusion.BackwardKernel) -> int:
        """An operator's nodes run consecutively, with only AccumulateGrad nodes between them."""
        end = start + 1
        for index in range(end, len(items)):
            item = items[index]
            if isinstance(item, Event) or item.name.endswith("AccumulateGrad"):
                continue
            if (
                not item.is_node
                or self._backward_kernels.get(item.sequence_number) is not kernel
                or _has_recomputation(item)
            ):
                break
            end = index + 1
        return end

    def _rewrite_call(self, call: Call) -> None:
        name = call.name
        if kernel := name in rules.FUSION_RULES and self._find_fused_kernel(call):
            self._rewrite_fused_call(call, kernel)
        elif not call.items:
            self._host_copies.add_copy(call)
        elif name in _CONDITIONAL_COPY_OPERATORS and (block := self._find_contiguous_source(call)):
            with self.stream.replace_allocations(call.items) as allocations:
                for copy in allocations:
                    self.stream.add_alias(copy, block)
        elif _is_kernel(name) and not _is_autocast_wrapper(call):
            self._rewrite_kernel(call)
        else:
            self._rewrite_items(call.items)

    def _find_fused_kernel(self, call: Call) -> fusion.FusedKernel | None:
        if _is_autocast_wrapper(call) and call.name != "aten::cross_entropy_loss":
            return None
        with self._error_guard:
            return rules.FUSION_RULES[call.name](call)
        return None

    def _rewrite_fused_call(self, call: Call, kernel: fusion.FusedKernel) -> None:
        self._libraries.add_cudnn_margin(kernel.cudnn_margin_bytes)
        if kernel.uses_cublas:
            self._libraries.use_cublas(is_in_backward=self._is_in_backward)
        fusion.run_forward(self.stream, call, kernel, self._autocast)
        pending = self._backward_kernels
        pending |= dict.fromkeys(call.get_created_sequence_numbers(), kernel.backward)
        if len(pending) > _MAX_PENDING_NODES:
            self._backward_kernels = dict(list(pending.items())[-_MAX_PENDING_NODES // 2 :])

    def _rewrite_kernel(self, call: Call) -> None:
        """A CPU kernel's temporaries do not exist on CUDA, except for contiguous copies of its inputs."""
        stream = self.stream
        with stream.replace_allocations(call.items) as allocations:
            copy_events = () if call.name in rules.STRIDED_INPUT_OPERATORS else _iter_input_copies(call)
            copies = stream.add_blocks(event.size_bytes for event in copy_events if event not in allocations)
            self._autocast.allocate_results(call, allocations)
            with self._error_guard:
                if rule := rules.SCRATCH_RULES.get(call.name):
                    stream.add_scratch(rule(call))
                self._libraries.record_kernel(call, allocations, is_in_backward=self._is_in_backward)
            stream.release_blocks(copies)

    def _find_contiguous_source(self, copy: Call) -> Block | None:
        source = copy.inputs[0]
        block = self.stream.get_block(source.storage_data_ptr) if source else None
        return block if block and block.contiguous_view == (source.sizes, source.strides) else None


@cache
def _is_kernel(name: str) -> bool:
    """Whether the operator has its own CPU kernel. The others decompose into the same operators on CUDA."""
    if name in rules.HAS_CPU_KERNEL or not name.startswith("aten::"):
        return rules.HAS_CPU_KERNEL.get(name, False)
    return has_cpu_kernel(name)


def _is_autocast_wrapper(call: Call) -> bool:
    """Autocast casts the inputs and calls the operator again."""
    return any(isinstance(item, Call) and item.name == call.name for item in call.items)


def _has_recomputation(node: Call) -> bool:
    """A checkpoint runs its forward pass inside the first node that asks for a saved tensor."""
    return any(call.name in rules.FUSION_RULES for call in node.iter_calls())


def _iter_input_copies(call: Call) -> Iterator[Event]:
    for item in call.items:
        if isinstance(item, Call) and item.name in _COPY_OPERATORS:
            yield from (event for event in iter_events(item.items) if event.size_bytes > 0 and event.mark is None)
