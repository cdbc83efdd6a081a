"""Turns Changes into the program of a simulation, and into the matching edits of the user's source."""

import ast
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import torch

from gpumem_magic.backends.pytorch.simulator import setup_code
from gpumem_magic.backends.pytorch.simulator.baseline import Baseline
from gpumem_magic.backends.pytorch.simulator.generation import run_generation
from gpumem_magic.backends.pytorch.simulator.pass_rewrite import PassRewrite
from gpumem_magic.backends.pytorch.simulator.snapshot import Driver, StepState
from gpumem_magic.backends.pytorch.simulator.step_source import find_setup_statement
from gpumem_magic.backends.pytorch.simulator.tensor_spec import InputDimensions
from gpumem_magic.capture.code_edits import Assignment, Edit, find_assignment, iter_calls, set_keywords
from gpumem_magic.errors import SimulationError
from gpumem_magic.trace.changes import Changes

_MIN_BFLOAT16_CAPABILITY = 8
_TRAINER_OPTIMIZERS = {"fused": "adamw_torch_fused", "8bit": "adamw_8bit", "adafactor": "adafactor", "sgd": "sgd"}


def get_half_dtype(device: torch.device) -> torch.dtype:
    """Older GPUs, such as the T4, emulate bfloat16 and have no fused attention for it."""
    return torch.bfloat16 if torch.cuda.get_device_capability(device)[0] >= _MIN_BFLOAT16_CAPABILITY else torch.float16


class ChangeCompiler:
    """With `needs_code`, a change that cannot be written as an edit raises SimulationError."""

    def __init__(self, baseline: Baseline, layer_names: list[str], changes: Changes, *, needs_code: bool) -> None:
        self._baseline, self._snapshot = baseline, baseline.snapshot
        self._changes, self._needs_code = changes, needs_code
        self._layer_names = layer_names
        self.program = program = replace(baseline.program, setup=[], replacements={}, extra_variables={"torch": torch})
        self._setup_codes: list[str] = []
        self._call_updates: dict[ast.stmt, tuple[Assignment, list[Callable[[ast.Call], None]]]] = {}
        self._driver = self._snapshot.driver
        self._rewrite = (
            PassRewrite(baseline, program.source) if program.source and self._driver == Driver.USER else None
        )
        self._apply_input_size()
        self._apply_inference_changes()
        self._apply_precision()
        self._apply_optimizer()
        self._apply_checkpointing()
        if changes.chunked_loss:
            self._add_setup_code(setup_code.format_chunked_loss(baseline))
        self._apply_batch_size()
        self._replacements = self._rewrite.get_replacements() if self._rewrite else []
        for statements, code in self._replacements:
            new_statements = ast.parse(code).body
            for node in (node for root in new_statements for node in ast.walk(root)):
                ast.copy_location(node, statements[0])
            program.replacements |= {statement: [] for statement in statements} | {statements[0]: new_statements}

    def list_edits(self) -> list[Edit]:
        source, edits = self.program.source, []
        for assignment, updates in self._call_updates.values():
            edits.append(assignment.edit_call(partial(_apply_updates, updates)))
        if self._setup_codes:
            location, statement = self._snapshot.setup_location, None
            if location:
                statement = find_setup_statement(*location, set(self._snapshot.state.setup_variables))
            if not (location and statement):
                raise SimulationError("the source of the code that starts the loop is unavailable")
            edits.append(Edit(location[0], [statement], "\n".join(self._setup_codes), is_insertion=True))
        edits += [Edit(source.file, statements, code) for statements, code in self._replacements if source]
        if not self._snapshot.has_torch_name:
            edits = [
                edit._replace(code=f"import torch\n{edit.code}") if "torch." in edit.code else edit for edit in edits
            ]
        return edits

    def _apply_input_size(self) -> None:
        changes, dimensions = self._changes, self.program.dimensions
        image_shape = None
        if changes.sequence_length and not dimensions.sequence_length:
            raise SimulationError("sequence_length does not apply: the model's first input has no sequence dimension")
        if changes.image_size:
            if not dimensions.image_shape:
                raise SimulationError("image_size does not apply: the model's first input is not a batch of images")
            height, width = (
                size * changes.image_size // max(dimensions.image_shape) for size in dimensions.image_shape
            )
            image_shape = (max(height, 1), max(width, 1))
        if not (changes.sequence_length or image_shape):
            return
        if self._needs_code and self._rewrite:
            if changes.sequence_length:
                self._rewrite.truncate_sequences(changes.sequence_length)
            if image_shape:
                self._rewrite.resize_images(image_shape)
            return
        self.program.resized_dimensions = InputDimensions(None, changes.sequence_length, image_shape)
        if self._needs_code:
            if self._driver != Driver.TRAINER or image_shape:
                raise SimulationError("the input size is set in code that a plan cannot edit")
            trainer = self._find_trainer_name()
            self._setup_codes.append(
                f"{trainer}.data_collator = lambda rows, collate={trainer}.data_collator: {{\n"
                f"    key: value[:, :{changes.sequence_length}] if value.dim() > 1 else value\n"
                "    for key, value in collate(rows).items()\n}"
            )

    def _apply_inference_changes(self) -> None:
        changes, program = self._changes, self.program
        if not (changes.no_grad or changes.logits_to_keep or changes.prefill_chunk_size):
            return
        if self._baseline.is_training:
            raise SimulationError("no_grad, logits_to_keep and prefill_chunk_size do not apply to a training step")
        if self._driver == Driver.GENERATE and changes.prefill_chunk_size:
            program.call_model = partial(run_generation, self._snapshot.max_length, changes.prefill_chunk_size)
            self._update_call(["generate"], prefill_chunk_size=str(changes.prefill_chunk_size))
            return
        rewrite = self._require_rewrite()
        if changes.prefill_chunk_size:
            from transformers import DynamicCache

            program.extra_variables["DynamicCache"] = DynamicCache
            rewrite.chunk_prefill(changes.prefill_chunk_size)
        if changes.logits_to_keep:
            rewrite.set_call_keywords(logits_to_keep=str(changes.logits_to_keep))
        if changes.no_grad:
            rewrite.enter_context("torch.no_grad()")

    def _apply_precision(self) -> None:
        precision, program, baseline = self._changes.precision, self.program, self._baseline
        if not precision:
            return
        dtype = {"bfloat16": torch.bfloat16, "float16": torch.float16}.get(precision) or get_half_dtype(
            self._snapshot.device
        )
        if precision != "autocast":
            self._cast_weights(dtype, is_frozen_only=precision == "half_frozen")
            program.setup.append(setup_code.clear_optimizer_state)
        if precision in ("bfloat16", "float16"):
            if self._rewrite and self._needs_code:
                self._rewrite.cast_inputs(dtype)
            else:
                program.input_dtype = dtype
            if self._driver == Driver.LIGHTNING:
                program.autocast_dtype = None
        elif is_autocast_enabled(baseline):
            return
        elif self._driver == Driver.TRAINER:
            program.setup.append(partial(_wrap_forward_as_accelerate_does, dtype))
            self._update_training_arguments(**{"bf16" if dtype == torch.bfloat16 else "fp16": "True"})
        elif self._driver == Driver.LIGHTNING:
            program.autocast_dtype = dtype
            self._update_call(["Trainer"], precision='"bf16-mixed"' if dtype == torch.bfloat16 else '"16-mixed"')
        elif self._rewrite:
            self._rewrite.enter_context(f'torch.autocast("cuda", dtype={dtype})')
            if dtype == torch.float16 and baseline.is_training:
                self._add_setup_code(self._rewrite.scale_gradients())
        else:
            program.autocast_dtype = dtype
            self._require_no_code("autocast")

    def _cast_weights(self, dtype: torch.dtype, *, is_frozen_only: bool) -> None:
        baseline = self._baseline
        is_peft = setup_code.has_base_class(self._snapshot.state.model, "PeftModel")
        loader = None
        if (
            setup_code.find_pretrained_model(baseline)
            and len(baseline.called_modules) == 1
            and is_frozen_only == is_peft
        ):
            loader = find_model_loader(self._snapshot.locations)
        if not self._needs_code or loader or (self._driver == Driver.LIGHTNING and not is_frozen_only):
            self.program.setup.append(partial(_cast_model, dtype, is_frozen_only, baseline))
            if loader:
                self._add_call_update(loader, partial(set_keywords, dtype=str(dtype), torch_dtype=None))
            elif self._needs_code:
                self._update_call(["Trainer"], precision='"bf16-true"' if dtype == torch.bfloat16 else '"16-true"')
            return
        self._add_setup_code(setup_code.format_weight_cast(baseline, dtype, is_frozen_only=is_frozen_only))
        self.program.logs_setup = True  # the float32 weights are on the GPU first

    def _apply_optimizer(self) -> None:
        kind, optimizers = self._changes.optimizer, self._snapshot.state.optimizers
        if not kind:
            return
        if not (optimizers and self._baseline.is_training):
            raise SimulationError("optimizer does not apply: the step uses none")
        if self._driver == Driver.TRAINER and kind == "adafactor":
            self.program.setup.append(_use_transformers_adafactor)
        else:
            self.program.setup.append(partial(setup_code.replace_optimizers, kind=kind))
        if self._driver == Driver.TRAINER:
            self._update_training_arguments(optim=repr(_TRAINER_OPTIMIZERS[kind]))
        elif self._needs_code:
            assignment = find_assignment(self._snapshot.locations, [type(optimizers[0]).__name__])
            if len(optimizers) > 1 or not assignment:
                raise SimulationError("the statement that creates the optimizer was not found")
            self._add_call_update(assignment, partial(setup_code.edit_optimizer_call, kind=kind))

    def _apply_checkpointing(self) -> None:
        names, baseline = self._changes.checkpointing, self._baseline
        if not names:
            return
        if not baseline.is_training:
            raise SimulationError("checkpointing does not apply: the step has no backward pass")
        module_by_name = dict(zip(self._layer_names, self._snapshot.state.modules, strict=True))
        if unknown_names := [name for name in names if name not in module_by_name]:
            raise SimulationError(f"checkpointing names the layer {unknown_names[0]!r}, which the step does not have")
        blocks = [module_by_name[name] for name in names]
        code = setup_code.format_checkpointing(baseline, blocks)
        if self._driver == Driver.TRAINER and "\n" not in code:
            self.program.setup.append(setup_code.create_code_runner(code))
            name = setup_code.get_checkpointing_name(baseline)
            self._update_training_arguments(**{name: "True", f"{name}_kwargs": '{"use_reentrant": False}'})
        else:
            self._add_setup_code(code)

    def _apply_batch_size(self) -> None:
        changes, program, is_training = self._changes, self.program, self._baseline.is_training
        batch_size, accumulation_steps = changes.batch_size, changes.gradient_accumulation_steps
        if batch_size and not program.dimensions.batch_size:
            raise SimulationError("batch_size does not apply: the batch dimension of the model's inputs is unknown")
        if accumulation_steps and not is_training:
            raise SimulationError("gradient_accumulation_steps does not apply: the step has no backward pass")
        if not (batch_size or accumulation_steps):
            return
        if self._needs_code and self._rewrite and batch_size:
            self._rewrite.split_batch(batch_size)
            program.splits_batch = is_training
            return
        program.resized_dimensions = program.resized_dimensions._replace(batch_size=batch_size)
        program.accumulation_steps = accumulation_steps or program.accumulation_steps
        if self._driver == Driver.TRAINER and is_training:
            self._update_training_arguments(
                per_device_train_batch_size=str(batch_size), gradient_accumulation_steps=str(program.accumulation_steps)
            )
        elif self._driver == Driver.TRAINER:
            self._update_training_arguments(per_device_eval_batch_size=str(batch_size))
        elif self._driver == Driver.LIGHTNING and is_training:
            self._update_call(["Trainer"], accumulate_grad_batches=str(program.accumulation_steps))
            self._update_call(
                ["DataLoader"],
                lambda node: not any(word in ast.unparse(node) for word in ("val", "test")),
                batch_size=str(batch_size),
            )
        else:
            self._require_no_code("batch_size")

    def _add_setup_code(self, code: str) -> None:
        self._setup_codes.append(code)
        self.program.setup.append(setup_code.create_code_runner(code))

    def _require_rewrite(self) -> PassRewrite:
        if not self._rewrite:
            raise SimulationError("the change needs the source of the statement that calls the model")
        return self._rewrite

    def _require_no_code(self, change_name: str) -> None:
        if self._needs_code:
            raise SimulationError(f"{change_name} is set in code that a plan cannot edit")

    def _update_training_arguments(self, **code_by_name: str) -> None:
        self._update_call(["TrainingArguments", "Seq2SeqTrainingArguments", "SFTConfig", "DPOConfig"], **code_by_name)

    def _update_call(
        self, names: list[str], accepts: Callable[[ast.stmt], bool] | None = None, /, **code_by_name: str
    ) -> None:
        if self._needs_code:
            if not (assignment := find_assignment(self._snapshot.locations, names, accepts)):
                raise SimulationError(f"the call of {names[0]} was not found in the source")
            self._add_call_update(assignment, lambda call: set_keywords(call, **code_by_name))

    def _add_call_update(self, assignment: Assignment, update: Callable[[ast.Call], None]) -> None:
        previous, updates = self._call_updates.setdefault(assignment.statement, (assignment, []))
        if previous.call is not assignment.call:
            raise SimulationError(f"two calls in line {assignment.statement.lineno} would have to change")
        updates.append(update)

    def _find_trainer_name(self) -> str:
        file, line_number = self._snapshot.setup_location or self._snapshot.locations[0]
        call = next(iter_calls(file.find_statement_path(line_number)[-1:], "train"), None)
        if not (call and isinstance(call.func, ast.Attribute) and isinstance(call.func.value, ast.Name)):
            raise SimulationError("no variable refers to the Trainer")
        return call.func.value.id


def is_autocast_enabled(baseline: Baseline) -> bool:
    """Accelerate enters autocast inside the model's `forward`."""
    return baseline.snapshot.autocast_dtype is not None or "_original_forward" in vars(baseline.snapshot.state.model)


def find_model_loader(locations: Any) -> Assignment | None:
    def loads_model(statement: ast.stmt) -> bool:
        receivers = [ast.unparse(call.func) for call in iter_calls([statement], "from_pretrained", "from_config")]
        return len(receivers) == 1 and not any(
            word in receivers[0] for word in ("Tokenizer", "Config", "Processor", "Extractor", "Peft")
        )

    return find_assignment(locations, ["from_pretrained", "from_config"], loads_model)


def _apply_updates(updates: list[Callable[[ast.Call], None]], call: ast.Call) -> None:
    for update in updates:
        update(call)


def _cast_model(dtype: torch.dtype, is_frozen_only: bool, baseline: Baseline, state: StepState) -> None:
    called_ids = set(map(id, baseline.called_modules))
    for template, module in zip(baseline.snapshot.state.modules, state.modules, strict=True):
        for parameter in module.parameters() if id(template) in called_ids and is_frozen_only else ():
            if parameter.is_floating_point() and not parameter.requires_grad:
                parameter.data = parameter.data.to(dtype)
        if id(template) in called_ids and not is_frozen_only:
            module.to(dtype)


def _wrap_forward_as_accelerate_does(dtype: torch.dtype, state: StepState) -> None:
    from accelerate.utils import convert_outputs_to_fp32

    state.model.forward = convert_outputs_to_fp32(torch.autocast("cuda", dtype)(state.model.forward))


def _use_transformers_adafactor(state: StepState) -> None:
    from transformers.optimization import Adafactor

    for optimizer in state.optimizers:
        new = Adafactor(
            [{"params": group["params"]} for group in optimizer.param_groups],
            lr=1e-3,
            scale_parameter=False,
            relative_step=False,
        )
        setup_code.replace_optimizer(optimizer, new)
