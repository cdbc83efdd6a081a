"""Connects a recording to its planner: validates the user's changes, and adds the projection after a fatal OOM."""

import operator
import typing
from collections.abc import Iterable, Mapping
from dataclasses import fields, replace
from difflib import get_close_matches
from typing import Any

from gpumem_magic.analysis.device_profile import DeviceProfile, create_profiles
from gpumem_magic.analysis.projection import extrapolate_projection
from gpumem_magic.analysis.replay.fit import check_fit
from gpumem_magic.analysis.replay.replayed_device import build_replayed_device
from gpumem_magic.builder.trace_builder import TraceBuilder
from gpumem_magic.capture.capture_warnings import CaptureWarnings
from gpumem_magic.capture.simulator import StepDescription
from gpumem_magic.errors import SimulationError
from gpumem_magic.planning.planner import Planner
from gpumem_magic.planning.search import ProgressCallback
from gpumem_magic.redaction.text import redact_text
from gpumem_magic.report.plan import describe_changes
from gpumem_magic.sizes import GIB, GpuSpec
from gpumem_magic.trace.changes import Changes
from gpumem_magic.trace.model import PlanSet, Trace

_MAX_VALUE_BY_KEY = {
    "batch_size": 1 << 20,
    "gradient_accumulation_steps": 1 << 20,
    "sequence_length": 1 << 24,
    "image_size": 1 << 16,
    "logits_to_keep": 1 << 24,
    "prefill_chunk_size": 1 << 24,
}
_TYPE_BY_KEY = {field.name: field.type for field in fields(Changes)}
_SNAPSHOT_WARNING_PREFIX = "The step cannot be simulated"


def parse_changes(values: Mapping[str, Any], planner: Planner) -> Changes:
    """Validate the keyword arguments of `Recording.simulate`. None, False and the recorded value change nothing."""
    parsed = {key: _parse_value(key, value) for key, value in values.items()}
    step = planner.step
    if parsed.get("checkpointing") is True:
        parsed["checkpointing"] = _require_checkpoint_layers(step)
    return Changes(**{key: value for key, value in parsed.items() if value and value != getattr(step, key, None)})


def simulate_trace(planner: Planner, changes: Changes) -> Trace:
    trace = planner.simulate(changes)
    if changes.allocator_settings:
        trace = _apply_allocator_settings(trace, changes.allocator_settings)
    return replace(trace, name=f"simulated with {describe_changes(changes)}" if changes.to_dict() else "simulated")


def describe_missing_planner(trace: Trace) -> str:
    """Return why a recording of this process, with simulation enabled, has no planner."""
    if any(device.source == "estimated" for device in trace.devices):
        return "it ran without a GPU, so it is only an estimate"
    if warning := next((each for each in trace.warnings if each.startswith(_SNAPSHOT_WARNING_PREFIX)), None):
        return f"copying the model failed{warning.removeprefix(_SNAPSHOT_WARNING_PREFIX)}"
    return "no call of a supported model on a GPU was recorded"


def has_fatal_oom(trace: Trace) -> bool:
    return any(oom.is_fatal for device in trace.devices for oom in device.oom_events)


def add_projection(trace: Trace, planner: Planner | None, obstacle: str) -> Trace:
    """`trace` has a fatal OOM. `obstacle` is why `planner` is None. An internal error becomes a warning."""
    warnings = CaptureWarnings()
    if planner and planner.profile.fatal_oom:
        obstacle = "the simulator had an internal error"
        with warnings.catch_internal_error("The failed step could not be simulated"):
            try:
                projected = planner.project()
                tables = {"layers": projected.layers, "lines": projected.lines, "stacks": projected.stacks}
                return replace(trace, projection=projected.projection, **tables)  # type: ignore[arg-type]
            except SimulationError as error:
                obstacle = redact_text(str(error))
    elif planner:
        obstacle = f"the model was called on {planner.profile.device.name}, and another device ran out of memory"
    with warnings.catch_internal_error("The failed step could not be extrapolated"):
        profile = next(profile for profile in create_profiles(trace) if profile.fatal_oom)
        trace = replace(trace, projection=extrapolate_projection(profile, obstacle))
    return replace(trace, warnings=trace.warnings + warnings.get_messages())


def needs_automatic_plan(trace: Trace) -> bool:
    """A profile has no projection if memory accumulates across steps, which no plan would fix."""
    projection = trace.projection
    if not (projection and projection.simulated_device) or projection.plan_set:
        return False
    return any(profile.projection for profile in create_profiles(trace))


def search_plans(planner: Planner, on_progress: ProgressCallback) -> tuple[PlanSet | None, list[str]]:
    """Return the plans for the recorded GPU or limit, or None and a warning with the cause."""
    warnings = CaptureWarnings()
    with warnings.catch_internal_error("The search for a plan failed"):
        return planner.plan(None, on_progress), []
    return None, warnings.get_messages()


def _parse_value(key: str, value: Any) -> Any:
    if key not in _TYPE_BY_KEY:
        raise SimulationError(f"{key!r} is not a change; {_suggest_name(key, _TYPE_BY_KEY)}")
    if value is None:
        return None
    if key in _MAX_VALUE_BY_KEY:
        return _parse_size(key, value)
    if key == "checkpointing":
        return _parse_checkpointing(value)
    if key in ("precision", "optimizer"):
        choices = typing.get_args(typing.get_args(_TYPE_BY_KEY[key])[0])
        if not isinstance(value, str) or value not in choices:
            raise SimulationError(f"{key}={_format_value(value)} is not one of {', '.join(map(repr, choices))}")
    elif key == "allocator_settings":
        if not isinstance(value, str):
            raise SimulationError(f"{key}={_format_value(value)} is not a string such as 'expandable_segments:True'")
    elif not isinstance(value, bool):
        raise SimulationError(f"{key}={_format_value(value)} is neither True nor False")
    return value


def _parse_size(key: str, value: Any) -> int:
    try:
        size = 0 if isinstance(value, bool) else operator.index(value)
    except TypeError:
        size = 0
    if not 1 <= size <= _MAX_VALUE_BY_KEY[key]:
        raise SimulationError(f"{key}={_format_value(value)} is not an integer from 1 to {_MAX_VALUE_BY_KEY[key]:,}")
    return size


def _parse_checkpointing(value: Any) -> bool | list[str]:
    if isinstance(value, bool):
        return value
    if not isinstance(value, list | tuple) or not all(isinstance(name, str) for name in value):
        raise SimulationError(f"checkpointing={_format_value(value)} is neither True nor a list of layer names")
    return list(dict.fromkeys(value))


def _require_checkpoint_layers(step: StepDescription) -> list[str]:
    if not step.is_training:
        raise SimulationError("checkpointing does not apply: the step has no backward pass")
    if not step.checkpoint_layers:
        raise SimulationError(
            "checkpointing=True found no blocks that are not checkpointed yet; pass a list of layer names"
        )
    return step.checkpoint_layers


def _suggest_name(name: str, known_names: Iterable[str]) -> str:
    candidates = list(known_names)
    matches = get_close_matches(name, candidates, 1) or [each for each in candidates if name in each]
    return f"did you mean {matches[0]!r}?" if matches else f"the changes are {', '.join(candidates)}"


def _format_value(value: Any) -> str:
    is_huge = isinstance(value, int) and value.bit_length() > 128  # `repr` rejects integers with thousands of digits
    return "<a huge integer>" if is_huge else repr(value)[:60]


def _apply_allocator_settings(trace: Trace, settings: str) -> Trace:
    """Lay the simulated requests out again with `settings`, on a GPU that is large enough for any of them."""
    (device,), builder = trace.devices, TraceBuilder()
    profile = DeviceProfile(trace, device)
    fit = check_fit(profile.replayer, GpuSpec(8 * profile.peak_reserved_bytes + 8 * GIB), settings, builder=builder)
    if not fit.replay.is_successful:
        raise SimulationError(f"allocator_settings={settings!r} caps the memory; pass them to fit() with a GPU size")
    replayed = build_replayed_device(profile.replayer, fit, builder)
    device = replace(
        device,
        allocations=replayed.allocations,
        segments=replayed.segments,
        steps=replayed.steps,
        allocator=replace(device.allocator, settings=settings),
    )
    return replace(trace, devices=[device])
