"""Decides which forward passes register backward hooks, which are most of the cost of a counters-only step.

A pass needs none if a recorded backward pass ran the same graph: `builder.layer_inference` copies that pass's layers.
"""

from gpumem_magic.backends.pytorch.tracking.annotation_log import AnnotationLog
from gpumem_magic.builder.spans import Span
from gpumem_magic.capture.sampling import BACKOFF_FACTOR
from gpumem_magic.trace.model import Phase

_MAX_BACKWARDS_PER_GRAPH = 3  # a GAN's generator graph serves several backward passes
_MIN_KNOWN_STREAK = 4


class BackwardHookPolicy:
    def __init__(self, annotations: AnnotationLog) -> None:
        self.should_hook_layers = True
        self.called_layers: list[int] = []  # within the outermost call
        self._annotations = annotations
        self._graph_hash = self._last_graph_hash = 0
        self._known_graph_hashes: set[int] = set()
        self._read_spans = annotations.read_spans
        self._max_input_elements = 0
        self._unhooked_backward_count = 0  # upcoming backward passes that may reach nodes without hooks
        self._known_streak = 0  # consecutive backward passes through known graphs
        self._required_streak = _MIN_KNOWN_STREAK

    def begin_pass(self, input_elements: int) -> None:
        """A pass with the largest `input_elements` so far is always hooked, because it is likely to set the peak."""
        is_routine = self._known_streak >= self._required_streak and input_elements <= self._max_input_elements
        self._max_input_elements = max(self._max_input_elements, input_elements)
        self.should_hook_layers = not (is_routine and self._annotations.can_infer_layers)
        if not self.should_hook_layers:
            self._unhooked_backward_count = _MAX_BACKWARDS_PER_GRAPH

    def end_call(self, node_count: int) -> None:
        if node_count:
            self._graph_hash = hash((self._graph_hash, node_count, *self.called_layers))
        self.called_layers.clear()

    def begin_backward(self) -> Span:
        if self._read_spans is not self._annotations.read_spans:
            self._read_spans = self._annotations.read_spans
            self._known_graph_hashes |= {
                span.graph_hash
                for span in self._annotations.spans.get_distinct_spans(self._read_spans)
                if span.graph_hash and not span.needs_layer_inference
            }
        # With no module call since the last backward pass, this one runs the same graph again.
        self._last_graph_hash = graph_hash = self._graph_hash or hash((self._last_graph_hash,))
        span = Span(Phase.BACKWARD, graph_hash=graph_hash, needs_layer_inference=self._unhooked_backward_count > 0)
        if graph_hash in self._known_graph_hashes:
            self._known_streak += 1
        else:
            self._known_streak = 0
            if not self.should_hook_layers:  # a model whose graph keeps changing then keeps its hooks
                self._required_streak *= BACKOFF_FACTOR
        self._graph_hash, self._unhooked_backward_count = 0, max(0, self._unhooked_backward_count - 1)
        return span
