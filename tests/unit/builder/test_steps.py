"""Splitting spans into steps, on loops that are generated from known steps."""

from hypothesis import given, settings
from hypothesis import strategies as st

from gpumem_magic.builder.spans import Span, SpanTable
from gpumem_magic.builder.steps import find_step_spans
from gpumem_magic.trace.model import Phase

TRAINING_PASS = [
    Span(Phase.FORWARD, called_layer=1),
    Span(Phase.FORWARD),
    Span(Phase.BACKWARD),
    Span(Phase.OTHER, after_backward=True),
]
EVALUATION_PASS = [Span(Phase.FORWARD, called_layer=1, is_evaluation=True), Span(Phase.OTHER)]


@given(
    steps=st.lists(st.tuples(st.sampled_from([0, 0, 2, 5]), st.integers(1, 3)), min_size=2, max_size=12),
    optimizer_count=st.integers(1, 3),
)
@settings(max_examples=50)
def test_step_covers_all_optimizers_but_not_validation(steps, optimizer_count):
    spans, expected = [Span(Phase.OTHER)], []
    for evaluation_count, pass_count in steps:
        spans += EVALUATION_PASS * evaluation_count
        first = len(spans) if evaluation_count else len(spans) - 1
        for optimizer in range(1, optimizer_count + 1):
            spans += [*TRAINING_PASS * pass_count, Span(Phase.OPTIMIZER), Span(Phase.OTHER, after_optimizer=optimizer)]
        expected.append((first, len(spans) - 1))
    step_spans = find_step_spans(SpanTable(spans), is_truncated=False)
    assert list(zip(step_spans.first.tolist(), step_spans.end.tolist(), strict=True)) == expected
