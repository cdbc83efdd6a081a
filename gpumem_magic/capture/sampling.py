"""The sampling policy for long runs: a few steps are detailed (have every event), and the rest are counters-only.

Every backend details the first steps, logs counters for the others, and backs off from recurring triggers. A backend
with a ring buffer can read a step after the fact. One without it must decide in advance, with `SamplingSchedule`.
"""

from array import array
from collections import Counter
from enum import Enum, auto

from gpumem_magic.builder.trace_builder import CounterSamples
from gpumem_magic.trace.model import UNKNOWN_PEAK

MIN_DETAILED_STEPS = 8  # at the start of a run
BACKOFF_FACTOR = 4  # multiplies the wait each time the same trigger recurs

_INITIAL_STEPS = 2 * MIN_DETAILED_STEPS  # of a run whose length is unknown
_INITIAL_EVENTS = 10_000  # estimated profiler events; at most a third are allocator events
_FINAL_STEPS = 3
_LONG_FIT_STEPS = 100
_STEPS_PER_WINDOW = _FINAL_STEPS + 1  # an epoch may end with a call that finds no data
_MAX_WAIT_STEPS = 1_000
_INPUT_GROWTH_FACTOR = 1.25


class CounterLog:
    """One device's counters, with a row for each interval between two samples."""

    def __init__(self) -> None:
        self.peak_allocated_bytes = 0  # so far; it survives resets of the allocator's own peak
        self.rows = array("q")  # the fields of CounterSamples, row by row

    def append_row(
        self, span: int, event_count: int, peak_bytes: int, reserved_bytes: int, allocated_bytes: int
    ) -> bool:
        """Return whether `peak_bytes` is a new peak. Otherwise the interval's own peak is unknown."""
        is_new_peak = peak_bytes > self.peak_allocated_bytes
        if is_new_peak:
            self.peak_allocated_bytes = peak_bytes
        interval_peak_bytes = peak_bytes if is_new_peak else UNKNOWN_PEAK
        self.rows.extend((span, event_count, interval_peak_bytes, reserved_bytes, allocated_bytes))
        return is_new_peak

    def drain_samples(self) -> CounterSamples:
        rows, self.rows = self.rows, array("q")
        return CounterSamples.from_rows(rows)


class DetailTrigger(Enum):
    NEW_CODE = auto()
    LARGER_INPUT = auto()
    FINAL_STEPS = auto()
    OOM = auto()
    NEW_PEAK = auto()


# A leak sets a new peak at every step.
_INITIAL_WAIT_STEPS = dict.fromkeys(DetailTrigger, 1) | {DetailTrigger.NEW_PEAK: 250}


class SamplingSchedule:
    """Decides before each step whether it is detailed."""

    def __init__(self) -> None:
        self.step = 0  # the most recently started
        self.event_count = 0
        self._last_detailed_step = self._last_initial_step = _INITIAL_STEPS
        self._wait_steps = dict(_INITIAL_WAIT_STEPS)
        self._next_allowed_step: Counter[DetailTrigger] = Counter()
        self._max_input_elements: dict[int, int] = {}  # by the model's layer
        self._max_detailed_elements: dict[int, int] = {}  # the same, over detailed steps
        self._batch_index = 0

    @property
    def needs_detail(self) -> bool:
        return self.step <= self._last_detailed_step or self.event_count < _INITIAL_EVENTS

    def restart_initial_steps(self) -> None:
        self.event_count = 0
        self._last_detailed_step = self._last_initial_step = self.step + _INITIAL_STEPS

    def request_detail(self, trigger: DetailTrigger) -> None:
        """Detail the next few steps. That is slow, so a recurring `trigger` backs off exponentially."""
        if self.step >= self._next_allowed_step[trigger] and self._extend_window():
            self._next_allowed_step[trigger] = self.step + self._wait_steps[trigger]
            self._wait_steps[trigger] = min(BACKOFF_FACTOR * self._wait_steps[trigger], _MAX_WAIT_STEPS)

    def observe_call(self, model_layer: int, input_elements: int) -> None:
        if model_layer not in self._max_input_elements:
            self.request_detail(DetailTrigger.NEW_CODE)
        elif input_elements <= self._max_input_elements[model_layer]:
            return
        elif input_elements > _INPUT_GROWTH_FACTOR * self._max_detailed_elements.get(model_layer, 0):
            self._extend_window()  # no backoff: this may be the peak step, and such growth cannot recur often
        else:
            self.request_detail(DetailTrigger.LARGER_INPUT)
        self._max_input_elements[model_layer] = input_elements
        if self.step < self._last_detailed_step:
            self._max_detailed_elements[model_layer] = input_elements

    def observe_batch(self, batch_index: int, remaining_batches: int) -> None:
        """For a training loop of known length, in which one step can run several batches."""
        batches_per_step, self._batch_index = max(1, batch_index - self._batch_index), batch_index
        starts_long_fit = remaining_batches > _LONG_FIT_STEPS and not batch_index
        if remaining_batches <= _FINAL_STEPS * batches_per_step:
            self.request_detail(DetailTrigger.FINAL_STEPS)
        elif starts_long_fit and self._last_detailed_step == self._last_initial_step:
            # Reading one step of a large graph takes ten times as long as running it.
            self._last_detailed_step = min(self._last_detailed_step, self.step + MIN_DETAILED_STEPS)

    def _extend_window(self) -> bool:
        """Return whether any step was added to the detailed ones."""
        previous_step = self._last_detailed_step
        self._last_detailed_step = max(previous_step, self.step + _STEPS_PER_WINDOW)
        return self._last_detailed_step > previous_step
