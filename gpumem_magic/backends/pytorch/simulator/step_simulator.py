"""The StepSimulator of PyTorch."""

import inspect
from dataclasses import replace
from difflib import SequenceMatcher
from functools import cached_property
from itertools import islice
from typing import Literal

import torch

from gpumem_magic.allocators.layout import lay_out_requests
from gpumem_magic.backends.pytorch import private, workspaces
from gpumem_magic.backends.pytorch.simulator import setup_code
from gpumem_magic.backends.pytorch.simulator.baseline import Baseline, list_children, list_parameters, run_baseline
from gpumem_magic.backends.pytorch.simulator.change_compiler import ChangeCompiler, get_half_dtype, is_autocast_enabled
from gpumem_magic.backends.pytorch.simulator.snapshot import Driver, StepSnapshot
from gpumem_magic.backends.pytorch.simulator.step_runner import StepResult, StepRunner
from gpumem_magic.builder.attribution import WorkspaceHints
from gpumem_magic.builder.devices import DeviceEvents, build_devices
from gpumem_magic.builder.sources import SourceTable
from gpumem_magic.capture.code_edits import format_edits
from gpumem_magic.capture.simulator import Simulation, StepDescription, create_simulated_info
from gpumem_magic.errors import SimulationError
from gpumem_magic.sizes import format_bytes
from gpumem_magic.trace.changes import Changes
from gpumem_magic.trace.model import Device, Phase, Trace

_MAX_COMPARED_REQUESTS = 300
_MIN_OTHER_FRACTION = 0.02  # of the peak; less memory outside the step is not worth a sentence


class TorchSimulator:
    def __init__(
        self, snapshot: StepSnapshot, taken_lines: set[int], trace: Trace, device: Device, sources: SourceTable
    ) -> None:
        """`taken_lines` has the lines of the step that called a model in the recording."""
        self._snapshot, self._taken_lines = snapshot, taken_lines
        self._trace, self._device, self._sources = trace, device, sources
        self._runner = StepRunner(snapshot, sources)
        self._layer_names = [trace.layers[layer].name for layer in snapshot.layers]

    @property
    def device_name(self) -> str:
        return self._device.name

    def describe_step(self) -> StepDescription:
        baseline = self._baseline
        dimensions, roots = baseline.program.dimensions, baseline.called_modules
        name_by_id = dict(zip(map(id, self._snapshot.state.modules), self._layer_names, strict=True))
        storages = {parameter.storage for root in roots for parameter in list_parameters(root)}
        modules = [module for root in roots for module in list_children(root, recursive=True)]
        is_checkpointed = baseline.result.recomputed_fraction > 0
        return StepDescription(
            is_training=baseline.is_training,
            weight_bytes=sum(storage.size_bytes for storage in storages if storage.device == self._snapshot.device),
            batch_size=dimensions.batch_size,
            gradient_accumulation_steps=baseline.program.accumulation_steps,
            sequence_length=dimensions.sequence_length,
            image_size=dimensions.image_shape and max(dimensions.image_shape),
            has_batch_norm=any(private.is_batch_norm(module) and module.training for module in modules),
            checkpoint_layers=[name_by_id[id(block)] for block in baseline.checkpoint_blocks]
            if baseline.is_training and not is_checkpointed
            else [],
            options=self._list_options(),
            supports_chunked_prefill=not baseline.is_training and self._accepts_logits_to_keep(),
        )

    def simulate(
        self, changes: Changes, budget_bytes: int | None = None, *, as_code: bool = False, is_probe: bool = False
    ) -> Simulation:
        baseline, changes = self._baseline, replace(changes, allocator_settings=None)
        if changes == Changes():
            return self._build_simulation(baseline.result)
        compiler = ChangeCompiler(baseline, self._layer_names, changes, needs_code=as_code)
        if as_code:
            compiler.list_edits()
        compiler.program.is_probe = is_probe
        result = self._runner.run(compiler.program, self._snapshot.other_bytes, budget_bytes)
        failed_locations = result.skipped.keys() - baseline.result.skipped.keys()
        if failed_locations or bool(result.backward_count) != baseline.is_training:
            location = min(failed_locations, default=None)
            subject = f"{self._sources.format_filename(location[0])} line {location[1]}" if location else "the step"
            raise SimulationError(f"{subject} fails with the changes {changes.to_dict()}")
        batch_sizes = [shape[0] for shape in result.first_input_shapes if shape]
        if changes.batch_size and batch_sizes and batch_sizes[0] != changes.batch_size:
            raise SimulationError("batch_size cannot be changed: the step computes its inputs in a way that fixes it")
        return self._build_simulation(result)

    def format_code(self, changes: Changes) -> str:
        compiler = ChangeCompiler(self._baseline, self._layer_names, changes, needs_code=True)
        return format_edits(compiler.list_edits(), self._sources.format_filename)

    @cached_property
    def _baseline(self) -> Baseline:
        baseline = run_baseline(self._snapshot, self._runner, self._taken_lines)
        if baseline.result.has_read_condition and (similarity := self._compute_similarity(baseline.result)) < 1:
            # The recording shows which branch the real values took, as for a mask that is skipped without padding.
            program = replace(baseline.program, reads_conditions_as_false=True)
            try:
                result = self._runner.run(program, self._snapshot.other_bytes)
            except SimulationError:
                return baseline
            if self._compute_similarity(result) > similarity:
                baseline.program, baseline.result = program, result
        return baseline

    def _compute_similarity(self, result: StepResult) -> float:
        """Compare the sizes of the first requests of the recorded and the simulated step. 1 means equal."""
        allocations, steps, log = self._device.allocations, self._device.steps, result.log
        is_forward = (allocations.phase == Phase.FORWARD) & (allocations.layer > 0)
        if len(steps):
            is_fatal = any(oom.is_fatal for oom in self._device.oom_events)
            row = -1 if is_fatal else int(steps.peak_allocated_bytes.argmax())
            is_forward &= allocations.alloc_event >= steps.start_event[row]
        recorded = allocations.requested_bytes[is_forward][:_MAX_COMPARED_REQUESTS].tolist()
        simulated = (
            log.requests[index].size_bytes
            for index, span, layer in log.events
            if index >= 0 and layer and log.spans[span].phase == Phase.FORWARD
        )
        return SequenceMatcher(None, recorded, list(islice(simulated, len(recorded))), autojunk=False).ratio()

    def _list_options(self) -> list[Changes]:
        baseline, state = self._baseline, self._snapshot.state
        parameters = [
            each for root in baseline.called_modules for each in list_parameters(root) if each.dtype == torch.float32
        ]
        frozen_count = sum(each.shape.numel() for each in parameters if not each.requires_grad)
        trainable_count = sum(each.shape.numel() for each in parameters if each.requires_grad)
        all_count = sum(each.shape.numel() for root in baseline.called_modules for each in list_parameters(root))
        is_float32 = 2 * (frozen_count + trainable_count) > all_count
        has_bfloat16 = get_half_dtype(self._snapshot.device) == torch.bfloat16
        half_precision: Literal["bfloat16", "float16"] = "bfloat16" if has_bfloat16 else "float16"
        if not baseline.is_training:
            can_keep_logits = self._accepts_logits_to_keep() and not state.kwargs.get("logits_to_keep")
            is_applicable = {
                Changes(no_grad=True): self._snapshot.is_grad_enabled,
                Changes(logits_to_keep=1): can_keep_logits and state.kwargs.get("labels") is None,
                Changes(precision=half_precision): is_float32,
            }
        else:
            is_adam = len(state.optimizers) == 1 and isinstance(state.optimizers[0], setup_code.FUSABLE_OPTIMIZERS)
            is_applicable = {
                Changes(optimizer="fused"): is_adam and not state.optimizers[0].defaults.get("fused"),
                Changes(chunked_loss=True): setup_code.supports_chunked_loss(baseline),
                Changes(precision="autocast"): is_float32 and not is_autocast_enabled(baseline),
                Changes(precision="half_frozen"): is_float32 and frozen_count > trainable_count,
                Changes(optimizer="adafactor"): is_adam,
                Changes(precision="bfloat16"): is_float32 and has_bfloat16 and frozen_count <= trainable_count,
            }
        return [option for option, applies in is_applicable.items() if applies]

    def _accepts_logits_to_keep(self) -> bool:
        model = self._snapshot.state.model
        is_pretrained = setup_code.has_base_class(model, "PreTrainedModel")
        return is_pretrained and "logits_to_keep" in inspect.signature(type(model).forward).parameters

    def _build_simulation(self, result: StepResult) -> Simulation:
        log, recorded = result.log, self._device
        builder = lay_out_requests(log.requests, log.events, log.ownerships, result.initial_count)
        sizes_bytes = workspaces.get_workspace_sizes()
        hints = (
            WorkspaceHints((), sizes_bytes) if workspaces.are_workspaces_persistent() else WorkspaceHints(sizes_bytes)
        )
        info = create_simulated_info(recorded)
        (device,) = build_devices(
            [DeviceEvents(recorded.name, builder, info, hints)],
            log.spans,
            self._sources,
            is_truncated=False,
            has_fatal_oom=False,
        )
        trace = Trace(
            devices=[device],
            layers=self._trace.layers,
            lines=list(self._sources.lines),
            stacks=list(self._sources.stacks),
            cell_lines=self._trace.cell_lines,
            environment=self._trace.environment,
        )
        return Simulation(
            trace=trace,
            assumptions=self._list_assumptions(result),
            recomputed_fraction=result.recomputed_fraction,
            margin_bytes=result.cudnn_margin_bytes,
        )

    def _list_assumptions(self, result: StepResult) -> list[str]:
        snapshot, baseline, assumptions = self._snapshot, self._baseline, []
        if result.assumed_loss:
            assumptions.append(f"The loss could not be simulated, and is assumed to be {result.assumed_loss}.")
        elif baseline.skipped_source:
            assumptions.append("Only the model call was simulated, and not the statements around it.")
        skipped = [
            f"{self._sources.format_filename(name)} line {number}"
            for (name, number), has_tensor in result.skipped.items()
            if has_tensor
        ]
        if skipped:
            assumptions.append(
                f"A call in {', '.join(skipped[:3])} was not simulated, and is assumed to allocate nothing."
            )
        if result.unknown_value_locations:
            assumptions.append(
                f"The model reads tensor values in {', '.join(result.unknown_value_locations[:3])}. "
                "The simulation assumes evenly distributed indices, masks that select everything, "
                "and zero for any other value."
            )
        if snapshot.has_compiled_code:
            assumptions.append("Compiled code was simulated in eager mode, which usually needs more memory.")
        if snapshot.driver == Driver.GENERATE and snapshot.max_length:
            assumptions.append(f"Generation is assumed to reach its maximum length of {snapshot.max_length:,} tokens.")
        if snapshot.other_bytes > _MIN_OTHER_FRACTION * result.log.peak_requested_bytes:
            assumptions.append(f"{format_bytes(snapshot.other_bytes)} outside the step is assumed to stay allocated.")
        return assumptions
