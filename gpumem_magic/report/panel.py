"""The what-if panel: controls for the GPU, the allocator and the step, and the charts of the resulting replay."""

from collections.abc import Callable
from dataclasses import replace
from html import escape
from typing import Any, NamedTuple

import ipywidgets as widgets

from gpumem_magic.allocators.settings import GROWTH_OFF, GROWTH_ON, AllocatorSettings
from gpumem_magic.analysis.device_profile import DeviceProfile, get_most_constrained
from gpumem_magic.analysis.fit_result import FitResult
from gpumem_magic.analysis.replay.allocator_models import CachingModel
from gpumem_magic.analysis.replay.fit import FitOutcome, MemoryRequirement, check_fit
from gpumem_magic.analysis.replay.replayed_device import build_replayed_device
from gpumem_magic.analysis.replay.scope import is_rocm
from gpumem_magic.analysis.trace_analysis import Analysis
from gpumem_magic.builder.trace_builder import TraceBuilder
from gpumem_magic.capture.simulator import StepDescription
from gpumem_magic.errors import GpumemError
from gpumem_magic.report.fit import list_assumptions
from gpumem_magic.report.gpu_verdicts import GpuVerdicts
from gpumem_magic.report.widget import ReplayWidget
from gpumem_magic.sizes import GIB, MIB, GpuSpec, get_known_gpus
from gpumem_magic.trace.model import Trace

_CUSTOM_SIZE = "Custom size"
_SLIDER_RANGE_RATIO = 2  # to the minimum GPU size
_UNTRUNCATED_LABEL = {"description_width": "initial"}
_AS_RECORDED = ("as recorded", None)


class SimulatedStep(NamedTuple):
    device_name: str
    description: StepDescription
    simulate: Callable[[dict[str, Any]], Trace]  # takes the keyword arguments of `Recording.simulate`


class WhatIfPanel(widgets.VBox):  # type: ignore[misc]
    """The controls are the widgets `card`, `size_gib` and `device`, and the values of `settings` and `changes`."""

    def __init__(self, profiles: list[DeviceProfile], step: SimulatedStep | None = None) -> None:
        self._profiles, most_constrained = profiles, get_most_constrained(profiles)
        has_rocm = any(is_rocm(profile.device) for profile in profiles)
        self._gpu_by_name = {} if has_rocm else {gpu.name: gpu for gpu in get_known_gpus()}
        self._is_updating = False
        self._verdict, self._charts, self._settings_row = widgets.HTML(), ReplayWidget(), _create_row()
        self.settings: dict[str, Any] = {}
        self.changes = _create_change_controls(step.description) if step else {}
        self._step, self._changes_row = step, _create_row(*self.changes.values())
        self._recorded_values = self._get_change_values()
        self._cached_profile: tuple[object, DeviceProfile] | None = None  # the GPU controls do not simulate again
        self.card = _create_dropdown("GPU", [_CUSTOM_SIZE, *self._gpu_by_name], _CUSTOM_SIZE)
        self.size_gib = widgets.FloatSlider(
            description="GiB", step=0.01, continuous_update=False, style=_UNTRUNCATED_LABEL
        )
        self.size_gib.layout.flex = "1 1 300px"
        self.device = _create_dropdown(
            "Device", [profile.device.name for profile in profiles], most_constrained.device.name
        )
        self._show_device()
        self.card.observe(self._on_gpu_change, "value")
        self.size_gib.observe(self._on_size_change, "value")
        self.device.observe(self._show_device, "value")
        for control in self.changes.values():
            control.observe(self._redraw, "value")
        device_controls = [self.device] if len(profiles) > 1 else []
        gpu_row = _create_row(*device_controls, self.card, self.size_gib)
        controls = widgets.VBox([self._settings_row, self._changes_row]) if self.changes else self._settings_row
        super().__init__([gpu_row, controls, self._verdict, self._charts])

    def __repr__(self) -> str:
        """Return the fallback text for terminals and for notebooks without a kernel."""
        verdicts = GpuVerdicts.from_profile(self._profile)
        return "\n".join(
            [verdicts.sentence, *verdicts.format_lines(), "The what-if panel needs a notebook with a running kernel."]
        )

    def _repr_mimebundle_(self, **options: Any) -> Any:
        """Override the text/plain entry, which ipywidgets truncates."""
        return super()._repr_mimebundle_(**options) | {"text/plain": repr(self)}

    @property
    def _profile(self) -> DeviceProfile:
        return self._profiles[int(self.device.index)]

    @property
    def _is_step_device(self) -> bool:
        return self._step is not None and self._step.device_name == self._profile.device.name

    def _get_change_values(self) -> dict[str, Any]:
        return {key: control.value for key, control in self.changes.items()}

    def _get_replayed_profile(self) -> DeviceProfile:
        """Return the simulation of the selected changes, or without any the recorded or projected step."""
        values = self._get_change_values() if self._is_step_device else {}
        changes = {key: value for key, value in values.items() if value != self._recorded_values[key]}
        cache_key = (self.device.index, changes)
        if not self._cached_profile or self._cached_profile[0] != cache_key:
            if changes and self._step:
                self._verdict.value = "Simulating…"
                trace = self._step.simulate(changes)
                self._cached_profile = cache_key, DeviceProfile(trace, trace.devices[0])
            else:
                self._cached_profile = cache_key, self._profile.simulated_profile or self._profile
        return self._cached_profile[1]

    def _show_device(self, _change: object = None) -> None:
        profile = self._profile.simulated_profile or self._profile
        requirement, model = profile.requirement, profile.replayer.model
        self._changes_row.layout.display = None if self._is_step_device else "none"
        assert isinstance(requirement, MemoryRequirement)
        if isinstance(model, CachingModel):
            self.settings = _create_caching_controls(model.recorded_settings)
        else:
            self.settings = {"memory growth": _create_checkbox("memory growth", is_on=not model.is_preallocating(None))}
        self._recorded_settings = self._format_settings()
        self._settings_row.children = list(self.settings.values())
        for control in self.settings.values():
            control.observe(self._redraw, "value")
        self._slider_max_gib = _SLIDER_RANGE_RATIO * requirement.min_gpu_bytes / GIB
        self._select_gpu(_CUSTOM_SIZE, requirement.min_gpu_bytes / GIB)

    def _on_gpu_change(self, _change: object) -> None:
        if not self._is_updating and self.card.value in self._gpu_by_name:
            self._select_gpu(self.card.value, self._gpu_by_name[self.card.value].size_bytes / GIB)

    def _on_size_change(self, _change: object) -> None:
        if not self._is_updating:
            self._select_gpu(_CUSTOM_SIZE, self.size_gib.value)

    def _select_gpu(self, name: str, size_gib: float) -> None:
        self._is_updating = True
        try:
            self.size_gib.max = max(self._slider_max_gib, size_gib)
            self.card.value, self.size_gib.value = name, size_gib
        finally:
            self._is_updating = False
        self._redraw()

    def _format_settings(self) -> str:
        if "memory growth" in self.settings:
            return GROWTH_ON if self.settings["memory growth"].value else GROWTH_OFF
        values = {key: control.value for key, control in self.settings.items() if control.value}
        if self._profile.replayer.model.get_cap_bytes(GpuSpec(GIB), None):
            values.setdefault("per_process_memory_fraction", 1.0)  # if omitted, the recorded fraction would apply
        return ",".join(f"{key}:{value}" for key, value in values.items())

    def _redraw(self, _change: object = None) -> None:
        settings, builder = self._format_settings(), TraceBuilder()
        gpu = self._gpu_by_name.get(self.card.value) or GpuSpec(int(self.size_gib.value * GIB))
        try:
            profile = self._get_replayed_profile()
            fit = check_fit(
                profile.replayer, gpu, None if settings == self._recorded_settings else settings, builder=builder
            )
        except GpumemError as error:
            self._verdict.value = escape(str(error))
            self._charts.layout.display = "none"  # they show other settings
            return
        self._charts.layout.display = None
        if profile.device.source == "simulated":
            self._slider_max_gib = max(self._slider_max_gib, _SLIDER_RANGE_RATIO * profile.peak_reserved_bytes / GIB)
            self.size_gib.max = max(self.size_gib.max, self._slider_max_gib)
        device = build_replayed_device(profile.replayer, fit, builder)
        trace = replace(profile.trace, devices=[device], name="Replay", error="", notes=[], projection=None)
        self._charts.set_analysis(Analysis(trace, [DeviceProfile(trace, device, is_replay=True)], []))
        self._verdict.value = _render_verdict(FitResult(profile, fit), self._profile)


def _render_verdict(result: FitResult, recorded: DeviceProfile) -> str:
    color = {FitOutcome.FITS: "#4477aa", FitOutcome.FAILS: "#cc3311"}.get(result.fit.outcome, "#ddaa33")
    sentences = [result.requirement_text, *result.list_notes(), *list_assumptions(result.profile, recorded)]
    return (
        f'<div role="status" style="line-height:1.45;padding:4px 8px;margin:4px 0;border-left:3px solid {color}">'
        f"<b>{escape(result.title)}.</b> {escape(' '.join(sentences))}</div>"
    )


def _create_change_controls(step: StepDescription) -> dict[str, Any]:
    """Return the controls that apply to `step`, by their keyword in `Recording.simulate`."""
    controls = {}
    if step.batch_size:
        controls["batch_size"] = _create_integer_field("batch size", step.batch_size)
    if step.is_training:
        controls["gradient_accumulation_steps"] = _create_integer_field(
            "accumulation steps", step.gradient_accumulation_steps
        )
    if step.sequence_length:
        controls["sequence_length"] = _create_integer_field("sequence length", step.sequence_length)
    precisions = ["autocast", "bfloat16"] if step.has_step else []
    precisions += [option.precision for option in step.options if option.precision]
    if precisions:
        options = [_AS_RECORDED, *((name, name) for name in dict.fromkeys(precisions))]
        controls["precision"] = _create_dropdown("precision", options, None)
    if step.checkpoint_layers:
        controls["checkpointing"] = _create_checkbox("activation checkpointing", is_on=False)
    if step.is_training:
        options = [_AS_RECORDED, *((name, name) for name in ("fused", "8bit", "adafactor", "sgd"))]
        controls["optimizer"] = _create_dropdown("optimizer", options, None)
    return controls


def _create_caching_controls(recorded: AllocatorSettings) -> dict[str, Any]:
    """Return the controls by their key in PYTORCH_CUDA_ALLOC_CONF."""
    default, divisions = AllocatorSettings(), recorded.power2_divisions
    division_list = f"[{','.join(f'{1 << power}:{count}' for power, count in enumerate(divisions))}]"
    choices: dict[str, tuple[list[Any], Any]] = {
        "max_split_size_mb": (
            [32, 64, 128, 256, 512],
            _get_non_default_mib(recorded.max_split_bytes, default.max_split_bytes),
        ),
        "roundup_power2_divisions": (
            [2, 4, 8, 16],
            division_list if len(set(divisions)) > 1 else max(divisions, default=0),
        ),
        "garbage_collection_threshold": ([0.6, 0.8, 0.9], recorded.garbage_collection_threshold),
        "per_process_memory_fraction": ([0.5, 0.8, 0.9, 0.95], recorded.memory_fraction % 1),
        # These have no presets, so they get a control only if the recording set them.
        "large_segment_size_mb": ([], _get_non_default_mib(recorded.large_segment_bytes, default.large_segment_bytes)),
        "max_non_split_rounding_mb": (
            [],
            _get_non_default_mib(recorded.max_non_split_rounding_bytes, default.max_non_split_rounding_bytes),
        ),
    }
    controls = {"expandable_segments": _create_checkbox("expandable_segments", is_on=recorded.expandable_segments)}
    for key, (presets, value) in choices.items():
        if values := list(dict.fromkeys(filter(None, [*presets, value]))):
            controls[key] = _create_dropdown(
                key, [("off", 0), *((str(option)[:12], option) for option in values)], value
            )
    return controls


def _get_non_default_mib(size_bytes: int | None, default_bytes: int | None) -> int:
    return 0 if size_bytes is None or size_bytes == default_bytes else size_bytes // MIB


def _create_dropdown(label: str, options: list[Any], value: Any) -> Any:
    layout = {"width": "max-content"}
    return widgets.Dropdown(description=label, options=options, value=value, style=_UNTRUNCATED_LABEL, layout=layout)


def _create_integer_field(label: str, value: int) -> Any:
    return widgets.IntText(value, description=label, style=_UNTRUNCATED_LABEL, layout={"width": f"{len(label) + 12}ch"})


def _create_checkbox(label: str, *, is_on: bool) -> Any:
    return widgets.Checkbox(is_on, description=label, indent=False, layout={"width": "max-content"})


def _create_row(*controls: Any) -> Any:
    return widgets.Box(controls, layout={"flex_flow": "row wrap", "grid_gap": "0 14px"})
