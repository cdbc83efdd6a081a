"""Projections, simulations and plans of one recording."""

from dataclasses import replace
from functools import cached_property

from gpumem_magic.analysis.device_profile import DeviceProfile
from gpumem_magic.analysis.replay.fit import COMMON_GPUS, LARGER_GPUS
from gpumem_magic.analysis.replay.scope import is_rocm
from gpumem_magic.capture.simulator import BudgetExceeded, StepDescription, StepSimulator
from gpumem_magic.errors import SimulationError
from gpumem_magic.planning import parameters
from gpumem_magic.planning.search import PlanSearch, ProgressCallback
from gpumem_magic.planning.target import Candidate, Target
from gpumem_magic.redaction.text import redact_source, redact_text
from gpumem_magic.sizes import GpuSpec, format_bytes, parse_size
from gpumem_magic.trace.changes import Changes
from gpumem_magic.trace.model import Plan, PlanSet, Projection, Trace

_TOLERANCE_FRACTION = 0.02  # by which the recording may exceed the simulation
_MAX_PLAN_COUNT = 4
_RESTART_CODE = """\
# Restart Python, and run this before any other code:
import os
os.environ["PYTORCH_CUDA_ALLOC_CONF"] = "{}\""""
_MAX_SCALE = 4096  # of the largest batch size or sequence length to the recorded one


class Planner:
    """Each method may raise SimulationError."""

    def __init__(self, simulator: StepSimulator, trace: Trace) -> None:
        self._simulator = simulator
        self._trace = trace
        self.profile = DeviceProfile(trace, next(each for each in trace.devices if each.name == simulator.device_name))

    @cached_property
    def step(self) -> StepDescription:
        return self._simulator.describe_step()

    def project(self) -> Trace:
        """Return the recorded trace with its projection, and with any source lines that only the simulation reached."""
        baseline, simulated = self._baseline, self._baseline.simulation.trace
        projection = Projection(
            device=self.profile.device.name,
            simulated_device=simulated.devices[0],
            peak_allocated_bytes=baseline.peak_bytes + self._unexplained_bytes,
            margin_bytes=baseline.simulation.margin_bytes,
            unexplained_bytes=self._unexplained_bytes,
            weight_bytes=self.step.weight_bytes,
            has_step=self.step.has_step,
            assumptions=self._list_assumptions(baseline),
        )
        return replace(
            self._trace, layers=simulated.layers, lines=simulated.lines, stacks=simulated.stacks, projection=projection
        )

    def simulate(self, changes: Changes) -> Trace:
        candidate = Candidate(self._simulator.simulate(changes))
        return replace(candidate.simulation.trace, warnings=self._list_assumptions(candidate))

    def plan(
        self, gpu: GpuSpec | None = None, on_progress: ProgressCallback = lambda _fraction, _text: None
    ) -> PlanSet:
        """`gpu` defaults to the recorded GPU or limit, less what other processes use."""
        target, baseline, step = self._get_target(gpu), self._baseline, self.step
        plan_set = PlanSet(
            gpu_bytes=target.gpu.size_bytes,
            gpu_name=target.gpu.name,
            available_bytes=max(0, target.get_budget_bytes(baseline)),
        )
        subject = "The step" if step.has_step else "The model"
        requirement = f"{subject} needs {format_bytes(baseline.peak_bytes)}"
        available = f"{target.gpu} has {format_bytes(plan_set.available_bytes)} available"
        has_failed_there = self.profile.fatal_oom and target.gpu.size_bytes <= (self.profile.capacity_bytes or 0)
        if not has_failed_there and replace(target, has_layout_margin=False).fits(baseline):
            return replace(plan_set, fits_unchanged=True, message=f"{requirement} and fits unchanged: {available}.")
        search = PlanSearch(self._simulator, baseline, target, on_progress)
        found = sorted(search.find_plans(), key=lambda pair: parameters.get_disturbance(pair[0], step))
        plans = [self._build_plan(changes, candidate, target) for changes, candidate in found[:_MAX_PLAN_COUNT]]
        if plans:
            return replace(plan_set, plans=plans, message=f"{requirement}, and {available}.")
        smallest = search.find_smallest()
        message = f"{requirement}, and {available}. No simulated change makes it fit"
        if step.has_step:
            message += f": the weights alone take {format_bytes(step.weight_bytes)}"
        if smallest.peak_bytes < baseline.peak_bytes:
            message += f", and with every change it needs {format_bytes(smallest.peak_bytes)}"
        return replace(plan_set, message=f"{message}. {self._describe_sufficient_gpu(smallest)}")

    def find_largest(self, name: str, gpu: GpuSpec | None = None) -> int | None:
        """Return the largest "batch_size" or "sequence_length" that fits, or None if not even 1 does."""
        target, recorded_value = self._get_target(gpu), getattr(self.step, name)
        if not recorded_value:
            raise SimulationError(f"the {name} of the step is unknown")
        budget_bytes = target.get_budget_bytes(self._baseline)

        def fits(value: int) -> bool:
            try:
                changes = Changes(batch_size=value) if name == "batch_size" else Changes(sequence_length=value)
                return target.fits(Candidate(self._simulator.simulate(changes, max(budget_bytes, 1))))
            except BudgetExceeded:
                return False

        lower, upper = 0, recorded_value
        while upper < _MAX_SCALE * recorded_value and fits(upper):
            lower, upper = upper, 2 * upper
        while upper - lower > max(1, lower // 50):
            middle = (lower + upper) // 2
            lower, upper = (middle, upper) if fits(middle) else (lower, middle)
        return lower or None

    @cached_property
    def _baseline(self) -> Candidate:
        return Candidate(self._simulator.simulate(Changes()))

    @cached_property
    def _unexplained_bytes(self) -> int:
        """What the recording needed beyond the simulated peak, as when memory accumulates from step to step."""
        profile, oom = self.profile, self.profile.fatal_oom
        measured_bytes = max(
            profile.peak_allocated_bytes, profile.focus.allocated_bytes + oom.requested_bytes if oom else 0
        )
        simulated_bytes = self._baseline.peak_bytes
        excess_bytes = measured_bytes - simulated_bytes
        tolerance_bytes = _TOLERANCE_FRACTION * simulated_bytes + self._baseline.simulation.margin_bytes
        return excess_bytes if excess_bytes > tolerance_bytes else 0

    def _get_target(self, gpu: GpuSpec | None) -> Target:
        if gpu:
            return Target(gpu, self._unexplained_bytes)
        if not self.profile.capacity_bytes:
            raise SimulationError("the recording does not have the size of its GPU; pass a size, such as 16GB")
        return Target(
            GpuSpec(self.profile.capacity_bytes), self._unexplained_bytes + self.profile.other_processes_bytes
        )

    def _list_assumptions(self, candidate: Candidate) -> list[str]:
        assumptions = list(candidate.simulation.assumptions)
        if self._unexplained_bytes:
            assumptions.append(
                f"The recording needed {format_bytes(self._unexplained_bytes)} more than the simulated step. "
                "Plans leave that much free."
            )
        return list(map(redact_text, assumptions))

    def _build_plan(self, changes: Changes, candidate: Candidate, target: Target) -> Plan:
        settings = changes.allocator_settings
        code = self._simulator.format_code(replace(changes, allocator_settings=None))
        if settings:
            code = f"{_RESTART_CODE.format(settings)}\n{code}".strip()
        if (redacted_code := redact_source(code)) != code:
            code = f"{redacted_code}\n# Paths or secrets are masked above: keep your own values."
        recomputed_fraction = self._baseline.simulation.recomputed_fraction
        return Plan(
            changes=changes,
            peak_allocated_bytes=candidate.peak_bytes,
            min_gpu_bytes=min(candidate.find_min_gpu_bytes(settings), target.gpu.size_bytes),
            extra_compute_fraction=round(max(0.0, candidate.simulation.recomputed_fraction - recomputed_fraction), 3),
            changes_numerics=parameters.changes_numerics(changes, self.step),
            code=code,
        )

    def _describe_sufficient_gpu(self, smallest: Candidate) -> str:
        gpus = (
            []
            if is_rocm(self.profile.device)
            else [parse_size(name).to_gpu_spec(0) for name in (*COMMON_GPUS, *LARGER_GPUS)]
        )
        if gpu := next((gpu for gpu in gpus if Target(gpu, self._unexplained_bytes).fits(smallest)), None):
            return f"That fits {gpu}."
        return f"That needs a GPU with {format_bytes(smallest.find_min_gpu_bytes())}, or several GPUs."
