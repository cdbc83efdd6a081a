"""Writes changes as edits of the user's `fit`, `compile` and optimizer calls."""

import ast
from collections.abc import Callable
from functools import partial

from gpumem_magic.backends.tensorflow.simulator.step_capture import RecordedStep
from gpumem_magic.capture.code_edits import (
    Assignment,
    Edit,
    find_assignment,
    get_callee_name,
    iter_calls,
    set_keywords,
)
from gpumem_magic.errors import SimulationError
from gpumem_magic.trace.changes import Changes

OPTIMIZER_CLASS_NAMES = {"adafactor": "Adafactor", "sgd": "SGD"}

_BATCH_SIZE_POSITIONS = {"fit": 2, "evaluate": 2, "predict": 1}
_STEP_COUNT_KEYWORDS = ("steps_per_epoch", "steps")
_COMMON_OPTIMIZER_KEYWORDS = ("learning_rate", "weight_decay", "clipnorm", "clipvalue", "global_clipnorm", "use_ema",
                              "ema_momentum", "ema_overwrite_frequency", "gradient_accumulation_steps")  # fmt: skip
_POLICY_NAME = "mixed_float16"  # with mixed_bfloat16, `predict` fails to convert its results in TensorFlow 2.22
_LOADER_NAMES = ("load_model", "from_preset", "from_pretrained", "from_config", "model_from_json")
_POLICY_SETTER_NAMES = ("set_global_policy", "set_dtype_policy")


def list_edits(step: RecordedStep, changes: Changes) -> list[Edit]:
    edits = []
    if changes.batch_size and changes.batch_size != step.batch_size:
        edits.append(_edit_batch_size(step, changes.batch_size))
    if changes.optimizer or changes.gradient_accumulation_steps not in (None, step.model.accumulation_steps):
        edits.append(_edit_optimizer(step, changes))
    if changes.precision:
        edits.append(_edit_policy(step))
    return edits


def _get_preamble(step: RecordedStep) -> str:
    return "" if step.loop.has_keras_name else "import keras\n"


def _get_keyword(call: ast.Call, name: str) -> ast.expr | None:
    return next((keyword.value for keyword in call.keywords if keyword.arg == name), None)


def _update_argument(call: ast.Call, position: int, name: str, update: Callable[[str], str]) -> None:
    """`update` receives the code of the argument, or "" if the call does not pass it."""
    value = call.args[position] if position < len(call.args) else _get_keyword(call, name)
    code = update(ast.unparse(value) if value else "")
    if position < len(call.args):
        call.args[position] = ast.parse(code, mode="eval").body
    else:
        set_keywords(call, **{name: code})


def _require_explicit_arguments(call: ast.Call) -> None:
    if any(isinstance(each, ast.Starred) for each in call.args) or any(not each.arg for each in call.keywords):
        raise SimulationError(f"the call of {get_callee_name(call)} passes its arguments with * or **")


def _edit_batch_size(step: RecordedStep, batch_size: int) -> Edit:
    loop, called_loop = step.loop, step.loop.outer or step.loop
    if loop.outer and (loop.outer.name, loop.name) != ("fit", "evaluate"):
        raise SimulationError(f"{loop.name} was called during {loop.outer.name}")
    if loop.input_kind == "other":
        raise SimulationError(f"the batch size is set by the data loader that was passed to {called_loop.name}")
    file, line_number = called_loop.locations[0] if called_loop.locations else (None, 0)
    statements = file.find_statement_path(line_number)[-1:] if file else []
    if not file or not (found := next(iter_calls(statements, called_loop.name), None)):
        raise SimulationError(f"the call of {called_loop.name} was not found")
    _require_explicit_arguments(found)
    rebatch = f"({{}}).rebatch({batch_size})".format

    def scale_step_count(call: ast.Call, name: str) -> None:
        if value := _get_keyword(call, name):
            if step.batch_size % batch_size:
                raise SimulationError(f"{name} cannot be scaled to batch_size={batch_size}")
            factor = step.batch_size // batch_size
            is_literal = isinstance(value, ast.Constant)
            if not is_literal:
                set_keywords(call, **{name: f"({ast.unparse(value)}) * {factor}"})
            elif isinstance(count := ast.literal_eval(value), int):
                set_keywords(call, **{name: str(count * factor)})

    def update_call(call: ast.Call) -> None:
        validation_data = _get_keyword(call, "validation_data")
        if called_loop.has_validation_dataset and validation_data:
            set_keywords(call, validation_data=rebatch(ast.unparse(validation_data)))
        elif loop.outer or _get_keyword(call, "validation_batch_size"):
            set_keywords(call, validation_batch_size=str(batch_size))
        scale_step_count(call, "validation_steps")
        if loop.outer:
            return
        if loop.input_kind == "dataset":
            _update_argument(call, 0, "x", rebatch)
        if loop.input_kind == "array" or (validation_data and not loop.has_validation_dataset):
            _update_argument(call, _BATCH_SIZE_POSITIONS[loop.name], "batch_size", lambda _: str(batch_size))
        for name in _STEP_COUNT_KEYWORDS:
            scale_step_count(call, name)

    return Assignment(file, statements[0], found).edit_call(update_call)


def _edit_optimizer(step: RecordedStep, changes: Changes) -> Edit:
    class_name, locations = step.model.optimizer_class_name, step.loop.locations

    def update_constructor(call: ast.Call) -> None:
        if changes.optimizer:
            call.func = ast.parse(f"keras.optimizers.{OPTIMIZER_CLASS_NAMES[changes.optimizer]}", mode="eval").body
            call.args = call.args[:1]
            call.keywords = [each for each in call.keywords if each.arg in _COMMON_OPTIMIZER_KEYWORDS]
        if steps := changes.gradient_accumulation_steps:
            set_keywords(call, gradient_accumulation_steps=str(steps) if steps > 1 else None)

    def replace_name(_code: str) -> str:
        constructor = ast.Call(ast.parse(f"keras.optimizers.{class_name}", mode="eval").body, [], [])
        update_constructor(constructor)
        return ast.unparse(constructor)

    if compile_call := find_assignment(locations, ["compile"], _is_model_compile):
        call = compile_call.call
        argument = call.args[0] if call.args else _get_keyword(call, "optimizer")
        is_default = argument is None and all(each.arg for each in call.keywords) and class_name == "RMSprop"
        if is_default or (isinstance(argument, ast.Constant) and str(argument.value).lower() == class_name.lower()):
            update = partial(_update_argument, position=0, name="optimizer", update=replace_name)
            return compile_call.edit_call(update, _get_preamble(step))
        locations = [(compile_call.file, call.end_lineno or call.lineno), *locations]
    if not (constructor_call := find_assignment(locations, [class_name])):
        raise SimulationError(f"the statement that creates the {class_name} optimizer was not found")
    return constructor_call.edit_call(update_constructor, _get_preamble(step) if changes.optimizer else "")


def _is_model_compile(statement: ast.stmt) -> bool:
    """Exclude the built-in function and `re.compile`, whose results are used."""
    return isinstance(statement, ast.Expr) and isinstance(getattr(statement.value, "func", None), ast.Attribute)


def _edit_policy(step: RecordedStep) -> Edit:
    """A layer takes the global policy when it is created, so the policy is set before the first statement that can."""
    files = list(dict.fromkeys(file for file, _ in step.loop.locations))
    trees = [file.tree for file in files]
    if call := next(iter_calls(trees, *_LOADER_NAMES, *_POLICY_SETTER_NAMES), None):
        raise SimulationError(f"the code calls {get_callee_name(call)}, which determines the dtype policy")

    def creates_layer(node: ast.AST) -> bool:
        return isinstance(node, ast.Call) and (
            get_callee_name(node) in step.model.layer_class_names or "applications." in ast.unparse(node.func)
        )

    for file in reversed(files):
        if statement := next((each for each in file.tree.body if any(map(creates_layer, ast.walk(each)))), None):
            first = next(iter(getattr(statement, "decorator_list", ())), None)
            if first:
                raise SimulationError("the model is created in a decorated definition")
            code = f'import keras\nkeras.mixed_precision.set_global_policy("{_POLICY_NAME}")'
            return Edit(file, [statement], code, is_insertion=True)
    raise SimulationError("the statements that create the model's layers were not found")
