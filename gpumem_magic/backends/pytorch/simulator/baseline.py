"""Simulates the step unchanged, and derives from that run which changes apply to it."""

import ast
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from typing import Any, Literal

import torch
from torch import Tensor, nn

from gpumem_magic.backends.pytorch import private
from gpumem_magic.backends.pytorch.simulator.generation import run_generation
from gpumem_magic.backends.pytorch.simulator.interpreter import Namespace, get_accumulation_modulus
from gpumem_magic.backends.pytorch.simulator.snapshot import Driver, StepSnapshot, iter_submodules
from gpumem_magic.backends.pytorch.simulator.step_runner import StepProgram, StepResult, StepRunner
from gpumem_magic.backends.pytorch.simulator.step_source import (
    StepSource,
    find_step_source,
    has_call,
)
from gpumem_magic.backends.pytorch.simulator.tensor_spec import InputDimensions, TensorSpec
from gpumem_magic.errors import SimulationError

type ValueKind = Literal["tensor", "mapping", "sequence", "scalar", "other"]  # the first three have a batch dimension

_MIN_SAVING_RATIO = 1.5  # of what a checkpointed block retains to its output


@dataclass(kw_only=True)
class Baseline:
    snapshot: StepSnapshot
    program: StepProgram
    result: StepResult = field(init=False)
    skipped_source: StepSource | None = None  # the statements, if only the model call could be replayed
    # The innermost expressions that supply batched inputs, each with its kind and its first tensor on the meta device.
    inputs: dict[ast.expr, tuple[ValueKind, Tensor]] = field(default_factory=dict)
    variable_kinds: dict[str, ValueKind] = field(default_factory=dict)  # after the first pass

    @property
    def is_training(self) -> bool:
        return self.result.backward_count > 0

    @cached_property
    def module_paths(self) -> dict[int, str]:
        """The expression for each module of the snapshot in the frame that starts the loop, by id."""
        paths: dict[int, str] = {}
        for name, root in self.snapshot.state.setup_variables.items():
            for path, module in iter_submodules(root, name) if isinstance(root, nn.Module) else ():
                paths.setdefault(id(module), path)
        return paths

    @cached_property
    def called_modules(self) -> list[nn.Module]:
        """The outermost modules with parameters that the step calls."""
        modules = self.snapshot.state.modules
        called = [self.snapshot.state.model, *(modules[index] for index in self.result.retained_bytes)]
        inner_ids = {id(child) for module in called for child in list_children(module, recursive=True)}
        return list({id(each): each for each in called if id(each) not in inner_ids and list_parameters(each)}.values())

    @cached_property
    def checkpoint_blocks(self) -> list[nn.Module]:
        """The repeated blocks, in call order, or else the composite modules that retain activations."""
        modules = self.snapshot.state.modules
        sizes = {id(modules[index]): pair for index, pair in self.result.retained_bytes.items()}

        def find_blocks(module: nn.Module, *, is_item: bool, is_root: bool = False) -> list[nn.Module]:
            children, is_container = list_children(module), isinstance(module, nn.ModuleList | nn.Sequential)
            is_callable = id(module) in sizes and bool(children) and not is_root
            if is_callable and is_item and not is_container and not _has_block_list(module, sizes):
                return [module]
            inner = [block for child in children for block in find_blocks(child, is_item=is_container)]
            return inner if len(inner) > 1 or not is_callable else [module]

        blocks = {
            id(block): block for root in self.called_modules for block in find_blocks(root, is_item=False, is_root=True)
        }
        return [
            blocks[key]
            for key, (retained_bytes, output_bytes) in sizes.items()
            if key in blocks and key in self.module_paths and retained_bytes > _MIN_SAVING_RATIO * output_bytes > 0
        ]

    def observe_input(self, node: ast.expr, value: Any) -> None:
        if (kind := self._classify_value(value)) in ("tensor", "mapping", "sequence"):
            tensor = value if kind == "tensor" else next(iter(value.values() if kind == "mapping" else value))
            if not any(child in self.inputs for child in ast.walk(node)):
                self.inputs[node] = (kind, torch.empty(tensor.shape, dtype=tensor.dtype, device="meta"))

    def observe_variables(self, namespace: Namespace) -> None:
        self.variable_kinds = {name: self._classify_value(value) for name, value in namespace.items()}

    def _classify_value(self, value: Any) -> ValueKind:
        def is_batched(item: Any) -> bool:
            is_data = isinstance(item, Tensor) and not isinstance(item, nn.Parameter)
            return is_data and item.shape[:1] == (self.program.dimensions.batch_size,)

        if isinstance(value, Tensor):
            return "tensor" if is_batched(value) else "scalar" if value.numel() == 1 else "other"
        if isinstance(value, Mapping) and value and all(map(is_batched, value.values())):
            return "mapping"
        if type(value) in (list, tuple) and value and all(map(is_batched, value)):
            return "sequence"
        return "scalar" if type(value) in (bool, int, float) else "other"


def run_baseline(snapshot: StepSnapshot, runner: StepRunner, taken_lines: set[int]) -> Baseline:
    """Run the user's statements. If they do not reach the model or their backward call, replay the model call."""
    replay = StepProgram(
        source=None,
        dimensions=_find_dimensions(snapshot),
        accumulation_steps=snapshot.accumulation_steps,
        autocast_dtype=snapshot.autocast_dtype,
        is_grad_enabled=snapshot.is_grad_enabled,
    )
    if snapshot.driver == Driver.GENERATE:
        replay.call_model = partial(run_generation, snapshot.max_length, None)
    source = None
    if snapshot.step_location and snapshot.driver != Driver.GENERATE:
        source = find_step_source(*snapshot.step_location, returns_loss=snapshot.driver != Driver.USER)
    if source:
        baseline = Baseline(snapshot=snapshot, program=_create_source_program(snapshot, source, replay, taken_lines))
        program = replace(baseline.program, on_input=baseline.observe_input, on_pass_end=baseline.observe_variables)
        baseline.result = runner.run(program, snapshot.other_bytes)
        baseline.program.input_nodes = list(baseline.inputs)
        is_driven = snapshot.driver != Driver.USER and snapshot.is_grad_enabled
        expects_backward = is_driven or any(has_call(node, "backward") for node in source.statements)
        if len(baseline.result.log.spans) > 1 and (baseline.is_training or not expects_backward):
            return baseline
        if expects_backward and not snapshot.state.optimizers:
            raise SimulationError("the statements from the model call to the backward pass cannot be simulated")
    baseline = Baseline(snapshot=snapshot, program=replay, skipped_source=source)
    baseline.result = runner.run(replay, snapshot.other_bytes)
    return baseline


def _create_source_program(
    snapshot: StepSnapshot, source: StepSource, replay: StepProgram, taken_lines: set[int]
) -> StepProgram:
    """A mode that was active at the call belongs around the statements, unless they enter it themselves."""
    assert snapshot.step_location
    path = source.file.find_statement_path(snapshot.step_location[1])
    contexts = [
        ast.unparse(item.context_expr)
        for node in path[path.index(source.statements[0]) :]
        if isinstance(node, ast.With)
        for item in node.items
    ]
    has_backward = any(has_call(node, "backward") for node in source.statements)
    enters_grad_mode = any(name in context for context in contexts for name in ("grad", "inference_mode"))
    return replace(
        replay,
        source=source,
        taken_lines=taken_lines,
        accumulation_steps=_find_accumulation_steps(snapshot, source),
        autocast_dtype=None if contexts and (has_backward or "autocast" in str(contexts)) else snapshot.autocast_dtype,
        is_grad_enabled=snapshot.is_grad_enabled or enters_grad_mode or has_backward,
        input_nodes=list(_iter_input_candidates(source, snapshot.state.variables)),
    )


def _find_accumulation_steps(snapshot: StepSnapshot, source: StepSource) -> int:
    expressions = [
        get_accumulation_modulus(node)
        for root in source.statements
        for node in ast.walk(root)
        if isinstance(node, ast.If)
    ]
    if source.tail:
        iterable = source.loop.iter if isinstance(source.loop, ast.For) else None
        is_range = isinstance(iterable, ast.Call) and ast.unparse(iterable.func) == "range"
        expressions.append(iterable.args[-1] if is_range and isinstance(iterable, ast.Call) else ast.Constant(2))
    for expression in filter(None, expressions):
        root, *attributes = ast.unparse(expression).split(".")
        value = expression.value if isinstance(expression, ast.Constant) else snapshot.state.variables.get(root)
        for name in attributes:
            value = getattr(value, "__dict__", {}).get(name)
        return value if type(value) is int and value > 0 else 2
    return snapshot.accumulation_steps


def _iter_input_candidates(source: StepSource, variables: Namespace) -> Iterator[ast.expr]:
    assigned_names = source.result_names
    roots = [node for node in source.pass_statements if node not in source.prefetch_statements]
    for parent in (node for root in roots for node in ast.walk(root)):
        for node in ast.iter_child_nodes(parent):
            if not isinstance(node, ast.Name | ast.Attribute | ast.Subscript | ast.Call):
                continue
            is_callee = isinstance(parent, ast.Call) and node is parent.func
            is_container = isinstance(node, ast.Name) and isinstance(variables.get(node.id), Mapping | list | tuple)
            is_looked_up = is_container and isinstance(parent, ast.Subscript | ast.Attribute)
            names = {child.id for child in ast.walk(node) if isinstance(child, ast.Name)}
            is_loaded = isinstance(getattr(node, "ctx", ast.Load()), ast.Load)
            if is_loaded and not (is_callee or is_looked_up or names & assigned_names):
                yield node


def _find_dimensions(snapshot: StepSnapshot) -> InputDimensions:
    values = [*snapshot.state.args, *snapshot.state.kwargs.values()]
    values = list(values[0].values()) if values and isinstance(values[0], Mapping) else values
    inputs = [value for value in values if isinstance(value, TensorSpec | Tensor) and value.shape]
    if not inputs:
        return InputDimensions()
    shape, is_float = inputs[0].shape, inputs[0].dtype.is_floating_point
    modules = [module for _, module in iter_submodules(snapshot.state.model)]
    if len(shape) == 4:
        return InputDimensions(shape[0], image_shape=(shape[2], shape[3]))
    if any(vars(module).get("batch_first") is False for module in modules):  # the first dimension may be the sequence
        return InputDimensions()
    has_channels = any(isinstance(module, nn.Conv1d) for module in modules)
    has_sequence = len(shape) == (3 if is_float else 2) and not (is_float and has_channels)
    return InputDimensions(shape[0], shape[1] if has_sequence else None)


def list_children(module: nn.Module, *, recursive: bool = False) -> list[nn.Module]:
    if recursive:
        return [child for _, child in iter_submodules(module)][1:]
    return [child for child in private.get_child_dict(module).values() if isinstance(child, nn.Module)]


def list_parameters(root: nn.Module) -> list[TensorSpec]:
    parameters = (each for _, module in iter_submodules(root) for each in private.get_parameter_dict(module).values())
    return list(dict.fromkeys(each for each in parameters if isinstance(each, TensorSpec)))


def _has_block_list(module: nn.Module, sizes: Mapping[int, Any]) -> bool:
    """Whether `module` is a stage: it has a list of several composite modules of one class."""
    for child in list_children(module):
        items = list_children(child) if isinstance(child, nn.ModuleList | nn.Sequential) else []
        if len(items) > 1 and len(set(map(type, items))) == 1 and list_children(items[0]) and id(items[0]) in sizes:
            return True
    return False
