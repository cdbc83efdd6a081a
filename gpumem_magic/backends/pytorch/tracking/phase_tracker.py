"""Tracks the phases of training, and writes a span to the annotation log for each."""

import sys
from collections.abc import Callable
from threading import RLock, get_ident
from typing import Any, Protocol

from torch import is_grad_enabled
from torch.nn import Module
from torch.optim import Optimizer

from gpumem_magic.backends.pytorch import private
from gpumem_magic.backends.pytorch.tracking.annotation_log import AnnotationLog, OwnershipMap
from gpumem_magic.backends.pytorch.tracking.backward_hook_policy import BackwardHookPolicy
from gpumem_magic.backends.pytorch.tracking.fake_tensors import FakeTensorDetector
from gpumem_magic.backends.pytorch.tracking.layer_tagger import MAX_PENDING_HOOKS, LayerTagger
from gpumem_magic.backends.pytorch.tracking.module_namer import ModuleNamer
from gpumem_magic.backends.pytorch.tracking.tensor_scanner import (
    OwnedTensor,
    TensorScanner,
    filter_model_tensors,
    iter_tensors,
    map_ownership,
)
from gpumem_magic.builder.sources import iter_user_frames
from gpumem_magic.builder.spans import INPUT_OWNERSHIP, VARIABLE_OWNERSHIP, Span, format_shapes
from gpumem_magic.capture.backend import CaptureContext
from gpumem_magic.capture.variables import collect_variables
from gpumem_magic.capture.wrappers import ExitCallback
from gpumem_magic.interrupts import defer_interrupts
from gpumem_magic.trace.model import NO_LAYER, Phase

_IDLE_SPAN = Span(Phase.OTHER)
_LOSS_SPAN = Span(Phase.FORWARD)
_HOOK_LIMIT_WARNING = (
    f"Graphs of over {MAX_PENDING_HOOKS:,} module calls were waiting for a backward pass, "
    "so some of its temporaries have no layer."
)

_exclude_from_compile = private.exclude_from_compile(recursive=True)


class CallObserver(Protocol):
    def observe_call(self, module: Module, span: Span, element_count: int) -> None:
        """Called before each outermost call of a module with parameters."""


class PhaseTracker:
    def __init__(
        self,
        annotations: AnnotationLog,
        context: CaptureContext,
        snapshots: CallObserver,
        on_pass_boundary: Callable[[int], None],
    ) -> None:
        """`on_pass_boundary` gets the index of the span that has ended. It is safe for it to read events."""
        self.namer = ModuleNamer(context.layers)
        self.scanner = TensorScanner(self.namer)
        self.tagger = LayerTagger(annotations)
        self.hook_policy = BackwardHookPolicy(annotations)
        self.fake_tensors = FakeTensorDetector()
        self.snapshots = snapshots
        self.guard = context.warnings.catch_internal_error("Some layers or phases may be wrong")
        self.optimizer_step_count = 0
        self.has_unused_gradients = False  # a backward pass has run since the last optimizer step
        self._annotations = annotations
        self._context = context
        self._on_pass_boundary = on_pass_boundary
        self._lock = RLock()  # several threads may call models
        self._phase_thread_id: int | None = None  # the thread inside a pass or a step; only it begins spans
        self._backward_span: Span | None = None
        self._backward_depth = 0
        self._optimizer_span: Span | None = None  # set during a step, which may run a closure
        self._optimizer_id = 0
        self._unnamed_classes: set[str] = set()

    def scan_tensors(self, extra_variables: list[tuple[str, Any]] | None = None) -> list[OwnedTensor]:
        with defer_interrupts():
            variables = collect_variables(iter_user_frames(sys._getframe()), self._context.namespace)
            return self.scanner.scan_variables(variables + (extra_variables or []))

    def close(self) -> None:
        self.tagger.close()
        self.namer.clear_modules()

    @_exclude_from_compile
    def name_unregistered_module(self, module: Module) -> int:
        """Return a layer for a module that is not a submodule of its caller."""
        with self._lock, self.guard:
            return self.namer.name_by_class(module, self.tagger.thread.layer)
        return self.tagger.thread.layer

    @_exclude_from_compile
    def name_shared_call(self, module: Module, first_layer: int) -> int:
        with self._lock, self.guard:
            return self.namer.name_shared_call(module, first_layer, self.tagger.thread.layer)
        return first_layer

    def discover_weights(self) -> None:
        """Scan for weights that compiled code uses without calling their modules."""
        with self._lock:
            owned_tensors = self.scan_tensors()
            self._annotations.register_weights(filter_model_tensors(owned_tensors))
            self._annotations.record_ownership(map_ownership(owned_tensors))

    @_exclude_from_compile
    def enter_forward(self, module: Module, arguments: tuple[Any, ...], created_node_count: int = 0) -> None:
        """Begin an outermost module call, for which autograd has already created `created_node_count` nodes."""
        thread, annotations = self.tagger.thread, self._annotations
        thread.is_in_forward, thread.pass_first_node = True, None
        if private.is_replica(module):
            return
        with self._lock, self.guard, private.disable_subclass_torch_function():
            owned_tensors = [] if id(module) in self.namer.layer_by_module_id else self._discover_module(module)
            if owned_tensors:
                annotations.register_weights(filter_model_tensors(owned_tensors))
            traits, inputs = self.namer.get_traits(module), list(iter_tensors(arguments))
            self.namer.reset_call_counts()
            self.fake_tensors.check_call(inputs)
            if self._backward_span and private.is_in_backward():
                self._begin_pass(self._backward_span._replace(is_recomputation=True), {}, created_node_count)
                return
            annotations.calling_threads.add(get_ident())
            if traits.has_parameters and is_grad_enabled():
                self.scanner.record_training_thread(module)
            # A call during another thread's pass gets layers but no span, unless it trains while the other evaluates.
            if self._is_other_thread_in_pass() and not (is_grad_enabled() and annotations.spans[-1].is_evaluation):
                if owned_tensors:
                    annotations.pending_ownership.append((len(annotations.spans), map_ownership(owned_tensors)))
                return
            self._on_pass_boundary(len(annotations.spans) - 1)
            # Data transforms and metrics are modules too. They get layers, but are not a forward pass.
            if traits.has_parameters or any(tensor.requires_grad for tensor in inputs):
                self.tagger.recount_hooks()
                element_count = sum(tensor.numel() for tensor in inputs)
                if is_grad_enabled():
                    self.hook_policy.begin_pass(element_count)
                span = Span(
                    Phase.FORWARD,
                    called_layer=self.namer.layer_by_module_id[id(module)],
                    input_shapes=format_shapes(tensor.shape for tensor in inputs if not tensor.is_nested),
                    is_evaluation=not is_grad_enabled(),
                )
                ownership = map_ownership(owned_tensors)
                for address in map_ownership((tensor, INPUT_OWNERSHIP) for tensor in inputs):
                    if ownership.get(address, VARIABLE_OWNERSHIP) == VARIABLE_OWNERSHIP:
                        ownership[address] = INPUT_OWNERSHIP
                if not traits.runs_user_code or annotations.is_sampling:
                    annotations.set_stack_capture(False)
                self._phase_thread_id = get_ident()
                span = self._attach_stack(span)
                if traits.has_parameters and self._context.takes_step_snapshots:
                    with self._context.warnings.catch_internal_error("The step cannot be simulated"):
                        self.snapshots.observe_call(module, span, element_count)
                self._begin_pass(span, ownership, created_node_count)
            elif owned_tensors:
                annotations.record_ownership(map_ownership(owned_tensors))

    @_exclude_from_compile
    def leave_forward(self) -> None:
        thread = self.tagger.thread
        thread.is_in_forward, first_node = False, thread.pass_first_node
        with self._lock, self.guard:
            if self._backward_span and private.is_in_backward():
                if first_node is not None:
                    self._begin_span(self._backward_span)
                return
            if self._is_other_thread_in_pass():
                return
            node_count = 0
            if first_node is not None and is_grad_enabled():
                node_count = private.get_next_sequence_number() - first_node
            self.hook_policy.end_call(node_count)
            if first_node is None:
                return
            self._release_phase_thread()
            self._annotations.set_stack_capture(True)
            # A call that built a graph is followed by the loss, which is part of the forward pass.
            self._begin_span(_LOSS_SPAN if node_count else self._optimizer_span or _IDLE_SPAN)

    @_exclude_from_compile
    def enter_backward(self, outputs: Any) -> int:
        """Return the `outer_layer` for `leave_backward`."""
        self._backward_depth += 1
        with self._lock, self.guard:
            if not self._backward_span:  # reentrant checkpointing nests backward passes
                self._phase_thread_id = get_ident()
                self._annotations.set_stack_capture(False)
                self._backward_span = self._attach_stack(self.hook_policy.begin_backward())
                self._annotations.begin_span(self._backward_span)
            if not self.tagger.has_hook_budget:
                self._context.warnings.add(_HOOK_LIMIT_WARNING)
            self.tagger.recount_hooks()
        return self.tagger.switch_layer(self.tagger.thread.layer, outputs)

    @_exclude_from_compile
    def leave_backward(self, outer_layer: int) -> None:
        self._backward_depth -= 1
        self.tagger.thread.layer = outer_layer
        with self._lock, self.guard:
            if self._backward_depth:
                self.tagger.refresh_tag()
                return
            self._backward_span, self.has_unused_gradients = None, True
            self._annotations.set_stack_capture(True)
            if outer_layer != NO_LAYER:  # a backward pass inside a module's forward, as for a gradient penalty
                self._begin_span(_LOSS_SPAN)
            else:
                self._release_phase_thread()
                next_span = self._optimizer_span or _IDLE_SPAN
                self._begin_span(next_span._replace(after_backward=True), self.scanner.scan_after_backward())
                self._on_pass_boundary(len(self._annotations.spans) - 2)

    @_exclude_from_compile
    def enter_optimizer(self, optimizer: Optimizer) -> None:
        with self._lock, self.guard:
            self._optimizer_id, self._phase_thread_id = id(optimizer), get_ident()
            self.has_unused_gradients = False
            self.scanner.record_training_thread(optimizer)
            parameters = self.scanner.get_stepped_parameters(optimizer)
            self._optimizer_span = Span(Phase.OPTIMIZER, optimizer_parameters=parameters)
            if self._annotations.is_sampling:
                self._annotations.set_stack_capture(False)
                self._optimizer_span = self._attach_stack(self._optimizer_span)
            self._begin_span(self._optimizer_span)

    @_exclude_from_compile
    def leave_optimizer(self, optimizer: Optimizer) -> None:
        with self._lock, self.guard:
            # If one optimizer steps another, only the inner step counts.
            optimizer_id = self._optimizer_id if self._optimizer_span else 0
            self.optimizer_step_count += bool(optimizer_id)
            self._optimizer_span = self._phase_thread_id = None
            self._begin_span(Span(Phase.OTHER, after_optimizer=optimizer_id), self.scanner.scan_after_step(optimizer))
            self._annotations.set_stack_capture(True)
            self._on_pass_boundary(len(self._annotations.spans) - 2)

    def enter_workspace_clearing(self) -> ExitCallback:
        """The blocks that this call frees are cuBLAS workspaces. Lightning makes it after `fit`."""
        current_span = self._annotations.spans[-1].with_mark("")
        self._begin_span(current_span._replace(clears_workspaces=True))
        return lambda: self._begin_span(current_span)

    def _is_other_thread_in_pass(self) -> bool:
        return self._phase_thread_id not in (None, get_ident())

    def _release_phase_thread(self) -> None:
        if not self._optimizer_span:  # otherwise the pass ran in the closure of a step
            self._phase_thread_id = None

    def _attach_stack(self, span: Span) -> Span:
        """While no user code runs, every allocation has the current stack, so PyTorch need not capture any."""
        return span._replace(stack=self._context.sources.intern_frame_stack(sys._getframe()))

    def _discover_module(self, module: Module) -> list[OwnedTensor]:
        # nn.MSELoss()(a, b) and net[:10](x) create a module at every call, and one scan for its class is enough.
        class_name = type(module).__qualname__
        is_temporary = class_name in self._unnamed_classes and not self.namer.has_unnamed_weights(module)
        owned_tensors = [] if is_temporary else self.scan_tensors()
        if id(module) in self.namer.layer_by_module_id:
            return owned_tensors
        self._unnamed_classes.add(class_name)
        self.namer.name_by_class(module, NO_LAYER)
        return owned_tensors if is_temporary else owned_tensors + self.scanner.scan_modules()

    def _begin_pass(self, span: Span, ownership: OwnershipMap, created_node_count: int) -> None:
        """Unlike `_begin_span`, this sets no tag: the module call sets its own next."""
        self.tagger.thread.pass_first_node = private.get_next_sequence_number() - created_node_count
        self._annotations.begin_span(span, ownership)

    def _begin_span(self, span: Span, ownership: OwnershipMap | None = None) -> None:
        self._annotations.begin_span(span, ownership)
        self.tagger.refresh_tag()
