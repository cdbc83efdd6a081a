"""Searches combinations of changes for those that make a step fit.

The search compares *probes*, which simulate one pass. Whole steps and a replay then verify each result.
"""

import time
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial, reduce
from itertools import islice

from gpumem_magic.capture.simulator import BudgetExceeded, StepSimulator
from gpumem_magic.errors import SimulationError
from gpumem_magic.planning import parameters
from gpumem_magic.planning.parameters import Parameter
from gpumem_magic.planning.target import Candidate, Target
from gpumem_magic.trace.changes import Changes

type ProgressCallback = Callable[[float, str], None]  # the finished fraction, and what is being simulated
type Search = Callable[[], Changes | None]

_ALTERNATIVES_TIMEOUT_S = 5  # after this, a search that has a plan starts no other
_EXPECTED_SIMULATION_COUNT = 8
_MAX_VERIFICATION_COUNT = 5
_SLACK_FRACTION = 0.03  # of the budget, which each failed verification withholds from the search
_EXPANDABLE = "expandable_segments:True"


class PlanSearch:
    def __init__(
        self, simulator: StepSimulator, baseline: Candidate, target: Target, on_progress: ProgressCallback
    ) -> None:
        self._simulator, self._baseline, self._target, self._on_progress = simulator, baseline, target, on_progress
        self._step = step = simulator.describe_step()
        self._budget_bytes = max(1, target.get_budget_bytes(baseline))
        self._slack_bytes = 0
        self._candidates: dict[tuple[str, bool], Candidate | None] = {(repr(Changes()), True): baseline}
        self._unsupported: set[str] = set()
        self._parameters = parameters.list_parameters(step)
        self._lossless_options = [each for each in step.options if not parameters.changes_numerics(each, step)]
        self._lossy_options = [each for each in step.options if each not in self._lossless_options]

    def find_plans(self) -> list[tuple[Changes, Candidate]]:
        """Return changes that fit, in no particular order."""
        plans, replayer = list(self._iter_plans()), self._baseline.profile.replayer
        if replayer.is_on_windows or _EXPANDABLE not in replayer.model.list_alternative_settings():
            return plans
        # Expandable segments hardly fragment, so they need less margin. They also need a restart, so they come last.
        self._target = replace(self._target, settings=_EXPANDABLE, has_layout_margin=False)
        settings = Changes(allocator_settings=_EXPANDABLE)
        if self._target.fits(self._baseline):
            return [*plans, (settings, self._baseline)]
        return plans or [(changes.merge(settings), candidate) for changes, candidate in islice(self._iter_plans(), 1)]

    def find_smallest(self) -> Candidate:
        """Simulate every change that leaves the inputs as they are."""
        parts = self._keep_supported([*self._lossless_options, *self._lossy_options, *_list_extremes(self._parameters)])
        return self._simulate(_merge(parts), is_probe=False, is_bounded=False) or self._baseline

    def _iter_plans(self) -> Iterator[tuple[Changes, Candidate]]:
        deadline, found = time.monotonic() + _ALTERNATIVES_TIMEOUT_S, list[Changes]()

        def combine_if_needed() -> Changes | None:
            return self._combine() if all(parameters.changes_numerics(each, self._step) for each in found) else None

        searches: list[Search] = [
            *(partial(self._maximize, Changes(), parameter) for parameter in self._parameters),
            *(partial(self._try_option, option) for option in self._lossless_options),
            combine_if_needed,
            *(partial(self._try_option, option) for option in self._lossy_options[:2]),
        ]
        for search in searches:
            if found and time.monotonic() > deadline:
                return
            if (plan := self._verify(search)) and plan[0] not in found:
                found.append(plan[0])
                yield plan

    def _verify(self, search: Search) -> tuple[Changes, Candidate] | None:
        """Repeat `search` with a smaller budget until its result fits in whole steps."""
        self._slack_bytes = 0
        for attempt in range(1, _MAX_VERIFICATION_COUNT + 1):
            if not (changes := search()):
                return None
            candidate = self._simulate(changes, is_probe=False) if changes.to_dict() else None
            if candidate and self._target.fits(candidate):
                return changes, candidate
            spare_bytes = self._get_budget_bytes() - (self._probe(changes) or self._get_budget_bytes())
            self._slack_bytes += max(spare_bytes + 1, int(attempt * _SLACK_FRACTION * self._budget_bytes))
        return None

    def _try_option(self, option: Changes) -> Changes | None:
        return option if self._fits(option) else None

    def _combine(self) -> Changes | None:
        """Add options, the least disturbing first, until the extreme parameter values fit; then relax."""
        adjustable = [each for each in self._parameters if self._keep_supported(_list_extremes([each]))]
        extremes, options = _list_extremes(adjustable), list[Changes]()
        remaining_options = iter(self._keep_supported([*self._lossless_options, *self._lossy_options]))
        while not self._fits(_merge([*options, *extremes])):
            if options and repr(_merge([*options, *extremes])) in self._unsupported:
                options.pop()
            if (option := next(remaining_options, None)) is None:
                input_size = parameters.get_input_size_parameter(self._step)
                return self._maximize(_merge([*options, *extremes]), input_size) if input_size else None
            options = [each for each in options if each.to_dict().keys() != option.to_dict().keys()] + [option]
        for option in reversed(options[:-1]):
            if self._fits(_merge([*(each for each in options if each != option), *extremes])):
                options.remove(option)
        # Checkpointing costs compute, so it is reduced before the batch size grows; unless that changes the numerics.
        indexes = range(len(adjustable))
        for index in indexes if self._step.has_batch_norm else reversed(indexes):
            base = _merge([*options, *extremes[:index], *extremes[index + 1 :]])
            relaxed = self._maximize_value(base, adjustable[index])
            if relaxed == adjustable[index].recorded_value:
                extremes[index] = Changes()
            elif relaxed is not None:
                extremes[index] = adjustable[index].to_changes(relaxed)
        return _merge([*options, *extremes])

    def _maximize(self, base: Changes, parameter: Parameter) -> Changes | None:
        value = self._maximize_value(base, parameter)
        if value is None:
            return None
        return base.merge(parameter.to_changes(min(value, parameter.values[-1])))

    def _maximize_value(self, base: Changes, parameter: Parameter) -> int | None:
        """Return the largest value that fits, which may be the recorded one. It interpolates between two probes."""
        budget_bytes, values = self._get_budget_bytes(), parameter.values
        lower_value, lower_bytes = values[0], self._probe(base.merge(parameter.to_changes(values[0])))
        if lower_bytes is None or lower_bytes > budget_bytes:
            return None
        upper_value, upper_bytes = parameter.recorded_value, self._probe(base, is_bounded=False)
        if upper_bytes is not None and upper_bytes <= budget_bytes:
            return upper_value
        while upper_bytes is not None:
            spare_bytes = (1 - _SLACK_FRACTION) * budget_bytes - lower_bytes  # so that few verifications fail
            limit = lower_value + (upper_value - lower_value) * spare_bytes / (upper_bytes - lower_bytes)
            value = max((each for each in values if each <= limit and each < upper_value), default=lower_value)
            if value <= lower_value:
                break
            required_bytes = self._probe(base.merge(parameter.to_changes(value)), is_bounded=False)
            if required_bytes is not None and required_bytes <= budget_bytes:
                lower_value, lower_bytes = value, required_bytes
            else:
                upper_value, upper_bytes = value, required_bytes
        return lower_value

    def _keep_supported(self, options: list[Changes]) -> list[Changes]:
        """Drop the changes that have no code, or whose simulation has failed."""
        for option in options:
            try:
                self._simulator.format_code(option)
            except SimulationError:
                self._unsupported.add(repr(option))
        return [option for option in options if repr(option) not in self._unsupported]

    def _get_budget_bytes(self) -> int:
        return self._budget_bytes - self._slack_bytes

    def _fits(self, changes: Changes) -> bool:
        required_bytes = self._probe(changes)
        return required_bytes is not None and required_bytes <= self._get_budget_bytes()

    def _probe(self, changes: Changes, *, is_bounded: bool = True) -> int | None:
        """Return the peak with its margin, or None if it is above the budget or cannot be simulated."""
        candidate = self._simulate(changes, is_probe=True, is_bounded=is_bounded)
        return candidate.peak_bytes + self._target.get_margin_bytes(candidate) if candidate else None

    def _simulate(self, changes: Changes, *, is_probe: bool, is_bounded: bool = True) -> Candidate | None:
        key = (repr(changes), is_probe)
        is_cached = key in self._candidates and (is_bounded or self._candidates[key] is not None)
        if not is_cached and key[0] not in self._unsupported:
            count = len(self._candidates)
            self._on_progress(count / (count + _EXPECTED_SIMULATION_COUNT), ", ".join(changes.to_dict()))
            self._candidates[key], budget_bytes = None, self._budget_bytes if is_bounded else None
            try:
                simulation = self._simulator.simulate(changes, budget_bytes, as_code=True, is_probe=is_probe)
                self._candidates[key] = Candidate(simulation)
            except BudgetExceeded:
                pass
            except SimulationError:
                self._unsupported.add(key[0])
        return self._candidates.get(key)


def _list_extremes(adjustable: list[Parameter]) -> list[Changes]:
    return [parameter.to_changes(parameter.values[0]) for parameter in adjustable]


def _merge(parts: list[Changes]) -> Changes:
    return reduce(Changes.merge, parts, Changes())
