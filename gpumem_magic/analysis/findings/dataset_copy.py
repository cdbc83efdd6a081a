"""The finding for an OOM while TensorFlow copied a whole data set to the GPU."""

import ast
from contextlib import suppress

from gpumem_magic.analysis.findings.finding import Finding, Severity
from gpumem_magic.analysis.findings.rule_context import RuleContext
from gpumem_magic.sizes import format_bytes
from gpumem_magic.trace.model import Category

_MIN_FRACTION = 0.1  # of the available memory: a smaller data set is not what filled the GPU
_DEFAULT_BATCH_SIZE = "32"
_POSITIONAL_PARAMETERS = {
    "fit": ("x", "y", "batch_size", "epochs", "verbose", "callbacks", "validation_split", "validation_data"),
    "evaluate": ("x", "y", "batch_size", "verbose", "sample_weight", "steps", "callbacks"),
    "predict": ("x", "batch_size", "verbose", "steps", "callbacks"),
}


def find_dataset_copy(context: RuleContext) -> Finding | None:
    oom = context.fatal_oom
    if not oom or not (function := oom.dataset_function):
        return None
    line, live = context.get_innermost_line(oom.stack), context.focus.allocations
    # One array can nearly fill the GPU, so that the copy of a second, small one fails.
    copied_bytes = int(live.size_bytes[(live.stack == oom.stack) & (live.category == Category.INPUTS)].sum())
    if oom.requested_bytes + copied_bytes < _MIN_FRACTION * (context.available_bytes or 0):
        return None
    size = ("at least " if oom.is_size_lower_bound else "") + format_bytes(oom.requested_bytes)
    return Finding(
        "dataset_on_gpu",
        Severity.ERROR,
        f"{function} copies the whole data set to the GPU",
        f"It converts each array to one tensor, regardless of the batch size. An array of {size} failed, "
        f"and TensorFlow's pool is limited to {format_bytes(context.available_bytes)}.",
        format_fix(function, "" if line is None else context.trace.lines[line].text),
        step=context.focus.step,
        line=line,
        event=context.focus.event,
        tab="Source",
    )


def format_fix(function: str, source_line: str) -> str:
    """Return the fix for a call of `function`, with the user's variables if `source_line` has the whole call."""
    if function not in _POSITIONAL_PARAMETERS:
        return f'Keep the data set in host memory: call {function} under `with tf.device("CPU"):`.'
    call = _parse_call(function, source_line)
    receiver, arguments = call or ("model", _get_default_arguments(function))
    batch_size = _pop_source(arguments, "batch_size") or _DEFAULT_BATCH_SIZE
    arrays = [_pop_source(arguments, name) for name in ("x", "y", "sample_weight")]
    elements = ", ".join(filter(None, arrays))
    statements = [_format_slices("dataset", f"({elements})" if arrays[1] else f"({elements},)")]
    should_shuffle = function == "fit" and _pop_source(arguments, "shuffle") != "False"
    statements.append(f"dataset = dataset{'.shuffle(len(dataset))' if should_shuffle else ''}.batch({batch_size})")
    notes = ["Several inputs go in a tuple or dict, not a list."]
    if function == "fit":
        arguments["shuffle"] = ast.Constant(False)  # Keras warns that it cannot shuffle a Dataset
        if isinstance(arguments.get("validation_data"), ast.Tuple | ast.List):
            slices = _format_slices("validation", _pop_source(arguments, "validation_data"))
            statements.append(f"{slices}.batch({_pop_source(arguments, 'validation_batch_size') or batch_size})")
            arguments["validation_data"] = ast.Name("validation")
        elif "validation_data" in arguments or not call:
            notes.append("If validation_data has arrays, convert them the same way.")
        if _pop_source(arguments, "validation_split"):
            notes.append("validation_split needs arrays: slice them, and pass a second Dataset as validation_data.")
    keywords = (f"{name}={ast.unparse(value)}" for name, value in arguments.items())
    return (
        f'Keep the data in host memory, so that only a batch is copied at a time: run `with tf.device("CPU"): '
        f"{'; '.join(statements)}`, then call `{receiver}.{function}({', '.join(['dataset', *keywords])})`. "
        + " ".join(notes)
    )


def _format_slices(name: str, elements: str) -> str:
    return f"{name} = tf.data.Dataset.from_tensor_slices({elements})"


def _get_default_arguments(function: str) -> dict[str, ast.expr]:
    return {name: ast.Name(name) for name in ("x", "y", "batch_size") if name in _POSITIONAL_PARAMETERS[function]}


def _parse_call(function: str, source_line: str) -> tuple[str, dict[str, ast.expr]] | None:
    """Return the source of the call's receiver and its arguments by name, or None if they are not all on the line."""
    with suppress(SyntaxError, ValueError, RecursionError):
        for node in ast.walk(ast.parse(source_line.strip())):
            if isinstance(node, ast.Call) and isinstance(node.func, ast.Attribute) and node.func.attr == function:
                arguments = dict(zip(_POSITIONAL_PARAMETERS[function], node.args, strict=False))
                arguments |= {keyword.arg or "": keyword.value for keyword in node.keywords}
                is_unpacked = "" in arguments or any(isinstance(argument, ast.Starred) for argument in node.args)
                return None if is_unpacked or "x" not in arguments else (ast.unparse(node.func.value), arguments)
    return None


def _pop_source(arguments: dict[str, ast.expr], name: str) -> str:
    """Return "" for an argument that is absent or None. A list becomes a tuple, which tf.data does not stack."""
    source = ast.unparse(_convert_lists(arguments.pop(name))) if name in arguments else ""
    return "" if source == "None" else source


def _convert_lists(node: ast.expr) -> ast.expr:
    return ast.Tuple(list(map(_convert_lists, node.elts))) if isinstance(node, ast.List | ast.Tuple) else node
