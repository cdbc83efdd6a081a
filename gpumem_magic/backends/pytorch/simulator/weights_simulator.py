"""The StepSimulator of a model that did not fit while it was loaded. No step ran, so it covers the weights."""

import ast
from functools import cached_property, partial
from typing import Literal

import torch

from gpumem_magic.allocators.layout import Request, lay_out_requests
from gpumem_magic.backends.pytorch.simulator.change_compiler import find_model_loader, get_half_dtype
from gpumem_magic.backends.pytorch.simulator.loading import ModelBuilder
from gpumem_magic.backends.pytorch.simulator.setup_code import has_base_class
from gpumem_magic.backends.pytorch.simulator.snapshot import StepSnapshot, StepState
from gpumem_magic.backends.pytorch.simulator.step_runner import StepProgram, StepRunner
from gpumem_magic.backends.pytorch.simulator.tensor_spec import InputDimensions
from gpumem_magic.builder.devices import DeviceEvents, build_devices
from gpumem_magic.builder.sources import SourceTable
from gpumem_magic.builder.spans import Span, encode_ownership
from gpumem_magic.capture.code_edits import Assignment, format_edits, iter_calls, set_keywords
from gpumem_magic.capture.simulator import Simulation, StepDescription, create_simulated_info
from gpumem_magic.errors import SimulationError
from gpumem_magic.trace.changes import Changes
from gpumem_magic.trace.model import NO_LAYER, Category, Device, Phase, Trace


class WeightsSimulator:
    def __init__(
        self, snapshot: StepSnapshot, build_model: ModelBuilder, trace: Trace, device: Device, sources: SourceTable
    ) -> None:
        self._snapshot, self._build_model = snapshot, build_model
        self._trace, self._device, self._sources = trace, device, sources

    @property
    def device_name(self) -> str:
        return self._device.name

    def describe_step(self) -> StepDescription:
        is_bfloat16 = get_half_dtype(self._snapshot.device) == torch.bfloat16
        precision: Literal["bfloat16", "float16"] = "bfloat16" if is_bfloat16 else "float16"
        return StepDescription(
            is_training=False,
            has_step=False,
            weight_bytes=sum(count * dtype.itemsize for count, dtype in self._weights),
            options=[Changes(precision=precision)] if any(dtype == torch.float32 for _, dtype in self._weights) else [],
        )

    def simulate(
        self, changes: Changes, budget_bytes: int | None = None, *, as_code: bool = False, is_probe: bool = False
    ) -> Simulation:
        if changes.to_dict().keys() - {"precision", "allocator_settings"} or changes.precision in (
            "autocast",
            "half_frozen",
        ):
            raise SimulationError("the recording ended before a step, so only the precision of the weights can change")
        if as_code:
            self.format_code(changes)
        sizes_bytes = [
            count * (2 if changes.precision and dtype.is_floating_point else dtype.itemsize)
            for count, dtype in self._weights
        ]
        ownerships = dict.fromkeys(range(1, len(sizes_bytes) + 1), encode_ownership(NO_LAYER, Category.PARAMETERS))
        requests = [Request(size_bytes, 0) for size_bytes in (self._snapshot.other_bytes, *sizes_bytes)]
        events = [(index, 0, NO_LAYER) for index, request in enumerate(requests) if request.size_bytes]
        builder = lay_out_requests(requests, events, ownerships, int(self._snapshot.other_bytes > 0))
        device_events = DeviceEvents(self._device.name, builder, create_simulated_info(self._device))
        devices = build_devices(
            [device_events], [Span(Phase.OTHER)], self._sources, is_truncated=False, has_fatal_oom=False
        )
        trace = self._trace
        return Simulation(
            trace=Trace(
                devices, trace.layers, trace.lines, trace.stacks, trace.cell_lines, environment=trace.environment
            ),
            assumptions=["The run ended while the model was loaded, so this covers its weights and no step."],
        )

    def format_code(self, changes: Changes) -> str:
        if not changes.precision:
            return ""
        dtype, locations = f"torch.{changes.precision}", self._snapshot.locations
        preamble = "" if self._snapshot.has_torch_name else "import torch\n"
        if has_base_class(self._snapshot.state.model, "PreTrainedModel") and (loader := find_model_loader(locations)):
            edit = loader.edit_call(partial(set_keywords, dtype=dtype, torch_dtype=None), preamble)
        else:
            file, line_number = locations[0]
            statements = file.find_statement_path(line_number)[-1:]
            if not (move := next(iter_calls(statements, "cuda", "to", "to_empty"), None)):
                raise SimulationError("the statement that moves the model to the GPU was not found")
            edit = Assignment(file, statements[0], move).edit_call(partial(_cast_before_move, dtype), preamble)
        return format_edits([edit], self._sources.format_filename)

    @cached_property
    def _weights(self) -> list[tuple[int, torch.dtype]]:
        """The element count and dtype of each parameter and buffer."""
        weights: list[tuple[int, torch.dtype]] = []

        def list_weights(state: StepState, _tracker: object) -> None:
            model = self._build_model(state)
            weights.extend((tensor.numel(), tensor.dtype) for tensor in (*model.parameters(), *model.buffers()))

        program = StepProgram(source=None, dimensions=InputDimensions(), is_grad_enabled=False, call_model=list_weights)
        StepRunner(self._snapshot, self._sources).run(program, 0)
        return weights


def _cast_before_move(dtype: str, call: ast.Call) -> None:
    if isinstance(call.func, ast.Attribute):
        call.func.value = ast.parse(f"({ast.unparse(call.func.value)}).to({dtype})", mode="eval").body
