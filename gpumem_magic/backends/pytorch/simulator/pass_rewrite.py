"""Rewrites the statements of the user's own loop, from the model call to the backward call."""

import ast
import textwrap
from collections.abc import Callable
from copy import deepcopy
from typing import Any

import torch
from torch import Tensor

from gpumem_magic.backends.pytorch.simulator.baseline import Baseline
from gpumem_magic.backends.pytorch.simulator.generation import get_cache_parameter
from gpumem_magic.backends.pytorch.simulator.step_source import (
    StepSource,
    get_assigned_names,
    get_loaded_names,
    get_local_path,
    has_call,
)
from gpumem_magic.backends.pytorch.simulator.tensor_spec import TensorSpec
from gpumem_magic.capture.code_edits import get_callee_name, iter_bodies, iter_calls, set_keywords
from gpumem_magic.errors import SimulationError

_PREFILL_ARGUMENTS = ("input_ids", "attention_mask", "use_cache", "logits_to_keep")
_CACHE_PARAMETERS = ("cache", "past_key_values")


class PassRewrite:
    """Call the methods in the order of their definitions, then `get_replacements`."""

    def __init__(self, baseline: Baseline, source: StepSource) -> None:
        self._baseline = baseline
        self._source = source
        self._original = source.pass_statements
        self._copies: dict[int, Any] = {}
        self._statements: list[ast.stmt] = deepcopy(self._original, self._copies)
        self._conversions: list[Callable[[str, Tensor], str]] = []
        self._other_replacements: dict[ast.stmt, str] = {}
        self._backward_template = "{loss}.backward()"
        self._loss = ""
        self._before: list[str] = []
        self._wrap_forward: list[Callable[[str], str]] = []
        self._wrap_pass: list[Callable[[str], str]] = []
        self._is_changed = False
        self._names = {node.id for node in ast.walk(source.file.tree) if isinstance(node, ast.Name)}

    def truncate_sequences(self, length: int) -> None:
        old_length = self._baseline.program.dimensions.sequence_length
        self._map_inputs(lambda code, tensor: f"{code}[:, :{length}]" if tensor.shape[1:2] == (old_length,) else code)

    def resize_images(self, shape: tuple[int, int]) -> None:
        def resize(code: str, tensor: Tensor) -> str:
            is_image = tensor.dim() == 4 and tensor.is_floating_point()
            return f"torch.nn.functional.interpolate({code}, size={shape}, mode='bilinear')" if is_image else code

        self._map_inputs(resize)

    def cast_inputs(self, dtype: torch.dtype) -> None:
        self._map_inputs(lambda code, tensor: f"{code}.to({dtype})" if tensor.is_floating_point() else code)

    def set_call_keywords(self, **code_by_name: str) -> None:
        set_keywords(self._find_model_call(), **code_by_name)
        self._is_changed = True

    def chunk_prefill(self, chunk_size: int) -> None:
        call, state = self._find_model_call(), self._baseline.snapshot.state
        if len(call.args) > 1 or state.kwargs.keys() - {*_PREFILL_ARGUMENTS, *_CACHE_PARAMETERS}:
            raise SimulationError("chunked prefill supports only the inputs input_ids and attention_mask")
        keywords = {keyword.arg: ast.unparse(keyword.value) for keyword in call.keywords}

        def get_argument(name: str) -> str:
            return keywords.get(name) or f"{keywords.get(None)}[{name!r}]"

        tokens = ast.unparse(call.args[0]) if call.args else get_argument("input_ids")
        start, cache = self._get_free_name("start"), self._get_free_name("cache")
        if cache_parameter := next((name for name in _CACHE_PARAMETERS if name in state.kwargs), None):
            cache = get_argument(cache_parameter)
        else:
            cache_parameter = get_cache_parameter(state.model)
            self._before.append("from transformers import DynamicCache")
            self._before.append(f"{cache} = DynamicCache(config={ast.unparse(call.func)}.config)")
        end = f"{start} + {chunk_size}"
        mask = f"{get_argument('attention_mask')}[:, :{end}]" if "attention_mask" in state.kwargs else None
        call.args, call.keywords = [ast.parse(f"{tokens}[:, {start}:{end}]", mode="eval").body], []
        set_keywords(call, attention_mask=mask, **{cache_parameter: cache}, use_cache="True", logits_to_keep="1")
        header = f"for {start} in range(0, {tokens}.shape[1], {chunk_size}):"
        self._wrap_forward.append(lambda code: f"{header}\n{_indent(code)}")
        self._is_changed = True

    def enter_context(self, context_code: str) -> None:
        self._split_backward()
        new_context = ast.parse(context_code, mode="eval").body
        assert isinstance(new_context, ast.Call)
        # A context such as `autocast(enabled=False)` would override a new one around it.
        existing_calls = list(iter_calls(self._statements, get_callee_name(new_context)))
        for call in existing_calls:
            call.func, call.args, call.keywords = new_context.func, new_context.args, new_context.keywords
        if not existing_calls:
            self._wrap_forward.append(lambda code: f"with {context_code}:\n{_indent(code)}")
        self._is_changed = True

    def scale_gradients(self) -> str:
        """Use a GradScaler, and return the code that creates it."""
        scaler, statements = self._get_free_name("scaler"), self._source.statements + self._source.tail
        simple_statements = [
            node
            for root in statements
            for node in ast.walk(root)
            if isinstance(node, ast.stmt) and not any(iter_bodies(node))
        ]
        variables = self._baseline.snapshot.state.variables
        optimizers = [name for name, value in variables.items() if isinstance(value, torch.optim.Optimizer)]
        steps = [
            (node, name) for node in simple_statements for name in optimizers if ast.unparse(node) == f"{name}.step()"
        ]
        if len(steps) != 1:
            raise SimulationError("float16 autocast needs one `optimizer.step()` statement for its GradScaler")
        ((step, optimizer),) = steps
        self._other_replacements[step] = f"{scaler}.step({optimizer})\n{scaler}.update()"
        for node in simple_statements:
            if has_call(node, "clip_grad_norm_", "clip_grad_value_"):
                self._other_replacements[node] = f"{scaler}.unscale_({optimizer})\n{ast.unparse(node)}"
        self._backward_template = f"{scaler}.scale({{loss}}).backward()"
        return f"{scaler} = torch.amp.GradScaler()"

    def split_batch(self, micro_batch_size: int) -> None:
        """Run the pass on slices of the batch, and reassemble the results that later statements use."""
        baseline, original = self._baseline, self._original
        if any(has_call(node, "backward") for node in self._source.statements[len(original) :]):
            raise SimulationError("a step with several backward passes cannot be split into micro-batches")
        self._require_separable_inputs()
        self._split_backward()
        start, part = self._get_free_name("start"), self._get_free_name("part")
        names = [
            ast.unparse(node)
            for node, (kind, _) in baseline.inputs.items()
            if kind == "tensor" and isinstance(node, ast.Name)
        ]
        keys = [key for key, value in baseline.snapshot.state.kwargs.items() if isinstance(value, TensorSpec)]
        mappings = [ast.unparse(node) for node, (kind, _) in baseline.inputs.items() if kind == "mapping"]
        names += [
            f"{name}[{key!r}]"
            for name in mappings
            for key in keys
            if key in baseline.snapshot.state.variables.get(name, ())
        ]
        batch_size = baseline.program.dimensions.batch_size or micro_batch_size
        length = f"len({names[0]})" if names else str(batch_size)  # the last batch of an epoch can be smaller
        self._map_inputs(lambda code, _tensor: f"{code}[{part}]")
        if self._loss and not any(
            word in ast.unparse(node) for node in original for word in ("'sum'", ".sum().backward")
        ):
            weight = f"* len({names[0]}[{part}]) / {length}" if names else f"/ {batch_size // micro_batch_size}"
            self._loss = f"({self._loss} {weight})"
        zero_calls = [node for node in self._statements if isinstance(node, ast.Expr) and has_call(node, "zero_grad")]
        prefetches = [self._copies[id(node)] for node in self._source.prefetch_statements]
        self._statements = [node for node in self._statements if node not in (*zero_calls, *prefetches)]
        if any(has_call(node, "zero_grad", "step") for node in self._statements):
            raise SimulationError("the optimizer is used between the model call and the backward call")
        self._before += map(ast.unparse, zero_calls)
        collected = {name: self._get_free_name(f"{name}_parts") for name in self._list_batched_results()}
        self._before += [f"{parts} = []" for parts in collected.values()]
        appends = [f"{parts}.append({name}.detach())" for name, parts in collected.items()]
        joins = [f"{name} = torch.cat({parts})\ndel {parts}" for name, parts in collected.items()]
        header = f"for {start} in range(0, {length}, {micro_batch_size}):\n"
        header += f"    {part} = slice({start}, {start} + {micro_batch_size})"
        self._wrap_pass.append(
            lambda code: "\n".join(
                [header, _indent("\n".join([code, *appends])), *joins, *map(ast.unparse, prefetches)]
            )
        )

    def get_replacements(self) -> list[tuple[list[ast.stmt], str]]:
        """Return each run of original statements with the code that replaces it."""
        replacements = [([statement], code) for statement, code in self._other_replacements.items()]
        if not self._is_changed:
            return replacements
        substitutes = {id(self._copies[id(node)]): self._format_input(node) for node in self._baseline.inputs}
        code = "\n".join(ast.unparse(_Substituter(substitutes).visit(node)) for node in self._statements)
        for wrap in self._wrap_forward:
            code = wrap(code)
        if self._loss:
            code += "\n" + self._backward_template.format(loss=self._loss)
        for wrap in self._wrap_pass:
            code = wrap(code)
        return [(self._original, "\n".join([*self._before, code])), *replacements]

    def _get_free_name(self, name: str) -> str:
        return self._get_free_name(f"{name}_") if name in self._names else name

    def _map_inputs(self, convert: Callable[[str, Tensor], str]) -> None:
        self._conversions.append(convert)
        self._is_changed |= any(convert("value", tensor) != "value" for _, tensor in self._baseline.inputs.values())

    def _format_input(self, node: ast.expr) -> str:
        """The last conversion, which slices the batch, applies first, so that the others copy less."""
        kind, tensor = self._baseline.inputs[node]
        code = ast.unparse(node) if kind == "tensor" else "value"
        for convert in reversed(self._conversions):
            code = convert(code, tensor)
        if kind == "tensor" or code == "value":
            return code if kind == "tensor" else ast.unparse(node)
        template = "{{key: {} for key, value in {}.items()}}" if kind == "mapping" else "[{} for value in {}]"
        return template.format(code, ast.unparse(node))

    def _find_model_call(self) -> ast.Call:
        variables, model = self._baseline.snapshot.state.variables, self._baseline.snapshot.state.model
        names = [name for name, value in variables.items() if value is model]
        if not (calls := list(iter_calls(self._statements, *names))):
            raise SimulationError("the step does not call the model through a variable")
        return calls[0]

    def _split_backward(self) -> None:
        """Separate the backward call from the statements that compute the loss."""
        last = self._statements[-1]
        if self._loss or not self._baseline.is_training:
            return
        call = last.value if isinstance(last, ast.Expr) else None
        if not (
            isinstance(call, ast.Call) and isinstance(call.func, ast.Attribute) and get_callee_name(call) == "backward"
        ):
            raise SimulationError("the backward call is not a statement of the loop's own body")
        receiver = ast.unparse(call.func.value)
        if call.args and not call.keywords and receiver in ("accelerator", "fabric", "self.accelerator", "self.fabric"):
            loss, self._backward_template = call.args[0], f"{receiver}.backward({{loss}})"
        elif call.args or call.keywords:
            raise SimulationError("the backward call has arguments")
        elif isinstance(scale := call.func.value, ast.Call) and get_callee_name(scale) == "scale":
            loss, self._backward_template = scale.args[0], f"{ast.unparse(scale.func)}({{loss}}).backward()"
        else:
            loss = call.func.value
        self._statements.pop()
        self._loss = loss.id if isinstance(loss, ast.Name) else self._get_free_name("loss")
        if not isinstance(loss, ast.Name):
            self._statements.append(ast.Assign([ast.Name(self._loss, ast.Store())], loss, lineno=0))

    def _require_separable_inputs(self) -> None:
        """Each micro-batch must start from the same variables, and every input must have the batch dimension."""
        assigned_names: set[str] = set()
        for statement in (node for root in self._original for node in ast.walk(root) if isinstance(node, ast.stmt)):
            targets = get_assigned_names([statement]) if not any(iter_bodies(statement)) else set()
            loads = get_loaded_names([statement])
            comprehension_names = get_assigned_names(
                [node.target for node in ast.walk(statement) if isinstance(node, ast.comprehension)]
            )
            if carried := (targets & loads) - assigned_names - comprehension_names:
                raise SimulationError(f"the pass reassigns its input {min(carried)}")
            assigned_names |= targets
        batch_size = self._baseline.program.dimensions.batch_size
        if not self._baseline.inputs or any(
            shape and shape[0] not in (1, batch_size) for shape in self._baseline.result.first_input_shapes
        ):
            raise SimulationError("not every input of the model has the batch dimension first")

    def _list_batched_results(self) -> list[str]:
        body, _ = get_local_path(self._source.file, self._original[0].lineno)
        scope = [self._source.loop] if self._source.loop else body
        later_nodes = [
            node
            for root in scope
            for node in ast.walk(root)
            if getattr(node, "lineno", 0) > (self._original[-1].end_lineno or 0)
        ]
        loss_owners = {
            id(node.value) for node in later_nodes if isinstance(node, ast.Attribute) and node.attr == "loss"
        }
        used_names = {node.id for node in later_nodes if isinstance(node, ast.Name) and id(node) not in loss_owners}
        result_names = self._source.result_names
        if not self._baseline.is_training:  # the results are the purpose of inference
            used_names = result_names
            if not result_names and not isinstance(self._original[-1], ast.Expr):
                raise SimulationError("the result of the model call is not assigned to a variable")
        kinds = {name: self._baseline.variable_kinds.get(name, "scalar") for name in sorted(result_names & used_names)}
        if other_names := [name for name, kind in kinds.items() if kind not in ("tensor", "scalar")]:
            raise SimulationError(f"{other_names[0]} cannot be reassembled from micro-batches")
        return [name for name, kind in kinds.items() if kind == "tensor"]


class _Substituter(ast.NodeTransformer):
    def __init__(self, code_by_node_id: dict[int, str]) -> None:
        self._code_by_node_id = code_by_node_id

    def visit(self, node: ast.AST) -> Any:
        code = self._code_by_node_id.get(id(node))
        return ast.parse(code, mode="eval").body if code else self.generic_visit(node)


def _indent(code: str) -> str:
    return textwrap.indent(code, "    ")
