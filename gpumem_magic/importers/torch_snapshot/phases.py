"""Infers spans from the phases of individual events, because no hooks recorded them."""

import re
from dataclasses import dataclass
from operator import index
from typing import NamedTuple

import numpy as np

from gpumem_magic.builder.spans import Span
from gpumem_magic.importers.torch_snapshot.frames import UNKNOWN
from gpumem_magic.importers.torch_snapshot.schema import Entry
from gpumem_magic.trace.model import Phase
from gpumem_magic.trace.table import Column, Table

_PHASE_ANNOTATION = re.compile(r"\W*(forward|backward|optimizer)(\W*$|\.step#)")


@dataclass(frozen=True, eq=False)
class PhaseHints(Table):
    """What each event's own stack implies."""

    phase: Column  # or UNKNOWN
    called_layer: Column
    is_recomputation: Column


class AnnotatedRange(NamedTuple):
    """A `record_function` range, such as the one that PyTorch puts around each optimizer step."""

    start_us: int
    end_us: int
    phase: Phase


def parse_annotations(entries: list[Entry]) -> list[AnnotatedRange]:
    start_us_by_name: dict[str, int] = {}
    ranges = []
    for entry in entries:
        name = entry["name"][:100].lower()
        if match := _PHASE_ANNOTATION.match(name):
            if entry["stage"] == "START":
                start_us_by_name[name] = index(entry["time_us"])
            elif name in start_us_by_name:
                phase = Phase[match[1].upper()]
                ranges.append(AnnotatedRange(start_us_by_name.pop(name), index(entry["time_us"]), phase))
    return ranges


def infer_spans(
    hints: PhaseHints, time_us: Column, annotations: list[AnnotatedRange], *, is_interrupted: bool
) -> tuple[list[Span], Column]:
    """Return the spans, and each event's span index. The first spans, one per phase, are for preexisting blocks."""
    time_us, phase = np.maximum.accumulate(time_us), hints.phase.copy()
    ranges = np.array(annotations, dtype=np.int64).reshape(-1, 3)
    lacks_frames = (phase == UNKNOWN).all()
    for annotated_phase in (Phase.FORWARD, Phase.BACKWARD, Phase.OPTIMIZER):
        starts_us, ends_us = np.sort(ranges[ranges[:, 2] == annotated_phase, :2], axis=0).T
        is_inside = np.searchsorted(starts_us, time_us) > np.searchsorted(ends_us, time_us, side="right")
        # An optimizer step can run a closure, which keeps its phase.
        is_overridable = (hints.phase == Phase.OTHER) & (annotated_phase != Phase.OPTIMIZER)
        phase[is_inside & (is_overridable | lacks_frames)] = annotated_phase
    # An optimizer step that allocates nothing has no event, only an annotation.
    step_count = np.searchsorted(np.sort(ranges[ranges[:, 2] == Phase.OPTIMIZER, 1]), time_us)
    phase[(np.diff(step_count, prepend=0) > 0) & (phase == UNKNOWN)] = Phase.OTHER

    events = np.flatnonzero(phase != UNKNOWN)
    keys = np.array([phase, hints.called_layer, hints.is_recomputation, step_count])[:, events]
    starts = np.flatnonzero(np.diff(keys, prepend=-1).any(axis=0))
    spans = [
        Span(Phase(span_phase), called_layer=called_layer, is_recomputation=bool(is_recomputation))
        for span_phase, called_layer, is_recomputation, _ in keys.T[starts].tolist()
    ]
    _assign_loss_and_hook_phases(spans)
    spans.append(Span(Phase.OTHER))
    follows_step = (np.diff(keys[3, starts], prepend=step_count[min(1, len(phase) - 1)]) > 0).tolist()
    _mark_pass_ends(spans, [*follows_step, False], is_interrupted=is_interrupted)
    initial_spans = [*map(Span, Phase), Span(Phase.OTHER)]
    event_span = np.searchsorted(events[starts], np.arange(len(phase)), side="right") + len(initial_spans) - 1
    return initial_spans + spans, event_span


def _assign_loss_and_hook_phases(spans: list[Span]) -> None:
    """Code without a phase is the loss between a forward and a backward span, and a hook between two backward spans."""
    has_model_calls = any(span.called_layer for span in spans)
    for row in range(1, len(spans) - 1):
        previous, current, following = (span.phase for span in spans[row - 1 : row + 2])
        is_hook = previous == Phase.BACKWARD and has_model_calls
        if current == Phase.OTHER and following == Phase.BACKWARD and (previous == Phase.FORWARD or is_hook):
            spans[row] = Span(previous)


def _mark_pass_ends(spans: list[Span], follows_annotated_step: list[bool], *, is_interrupted: bool) -> None:
    """Mark the ends of backward passes and optimizer steps, and the model calls that no backward pass follows."""
    previous_phases = [Phase.OTHER, *(span.phase for span in spans[:-1])]
    if is_interrupted:
        previous_phases[-1] = Phase.OTHER
    transitions = list(zip(previous_phases, spans, strict=True))
    after_backward = [previous == Phase.BACKWARD != span.phase for previous, span in transitions]
    after_step = [previous == Phase.OPTIMIZER != span.phase for previous, span in transitions]
    # A fused optimizer allocates only in its first step, so without annotations its later steps are undetectable.
    are_steps_visible = any(follows_annotated_step) or sum(after_step) > 1 or sum(after_backward) <= 1
    layers_called_later: set[int] = set()
    for row, span in reversed(list(enumerate(spans))):
        spans[row] = span._replace(
            is_evaluation=span.called_layer in layers_called_later,
            after_backward=after_backward[row],
            after_optimizer=int(are_steps_visible and (after_step[row] or follows_annotated_step[row])),
        )
        if span.phase == Phase.BACKWARD:
            layers_called_later.clear()
        elif span.called_layer:
            layers_called_later.add(span.called_layer)
