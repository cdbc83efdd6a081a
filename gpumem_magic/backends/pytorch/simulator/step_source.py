"""Finds the statements of one step in the user's source."""

import ast
from collections.abc import Iterable
from dataclasses import dataclass, field
from itertools import pairwise

from gpumem_magic.capture.code_edits import SourceFile, iter_bodies, iter_calls

_LOOPS = (ast.For, ast.While)
_FUNCTIONS = (ast.FunctionDef, ast.AsyncFunctionDef)


@dataclass(frozen=True, eq=False)
class StepSource:
    """A step runs `prefix`, then `statements`, which start with the first model call."""

    file: SourceFile
    statements: list[ast.stmt]
    prefix: list[ast.stmt] = field(default_factory=list)
    tail: list[ast.stmt] = field(default_factory=list)  # the optimizer step that follows an accumulation loop
    loop: ast.For | ast.While | None = None
    is_function: bool = False  # its variables end with the step

    @property
    def pass_statements(self) -> list[ast.stmt]:
        """The statements from the first model call to the first backward call; without one, only the call."""
        end = next((index for index, node in enumerate(self.statements) if has_call(node, "backward")), 0)
        return self.statements[: end + 1]

    @property
    def prefetch_statements(self) -> list[ast.stmt]:
        """The statements of the pass that load the next batch into the variables that the model call has read."""
        first, *later = self.pass_statements
        result_names, input_names = get_assigned_names([first]), get_loaded_names([first])
        prefetches = []
        for node in later:
            if get_assigned_names([node]) & input_names and not get_loaded_names([node]) & (
                result_names | get_assigned_names([node])
            ):
                prefetches.append(node)
            else:
                result_names |= get_assigned_names([node])
        return prefetches

    @property
    def result_names(self) -> set[str]:
        """The variables that the pass computes."""
        return get_assigned_names(node for node in self.pass_statements if node not in self.prefetch_statements)

    @property
    def reloaded_names(self) -> set[str]:
        """The variables that each iteration assigns before the model call, such as the batch."""
        return get_assigned_names([*self.prefix, *([self.loop.target] if isinstance(self.loop, ast.For) else [])])


def has_call(node: ast.AST, *names: str) -> bool:
    return any(iter_calls([node], *names))


def get_assigned_names(nodes: Iterable[ast.AST]) -> set[str]:
    names = (node for root in nodes for node in ast.walk(root) if isinstance(node, ast.Name))
    return {name.id for name in names if not isinstance(name.ctx, ast.Load)}


def get_loaded_names(nodes: Iterable[ast.AST]) -> set[str]:
    names = (node for root in nodes for node in ast.walk(root) if isinstance(node, ast.Name))
    return {name.id for name in names if isinstance(name.ctx, ast.Load)}


def find_function(file: SourceFile, first_line_number: int) -> ast.FunctionDef | None:
    """`first_line_number` is that of a code object, which counts the decorators."""
    return next(
        (
            node
            for node in ast.walk(file.tree)
            if isinstance(node, ast.FunctionDef)
            and min([node.lineno, *(each.lineno for each in node.decorator_list)]) == first_line_number
        ),
        None,
    )


def get_local_path(file: SourceFile, line_number: int) -> tuple[list[ast.stmt], list[ast.stmt]]:
    """Return the body of the function or module that contains `line_number`, and the statement path within it."""
    path = file.find_statement_path(line_number)
    start = max((index + 1 for index, node in enumerate(path) if isinstance(node, _FUNCTIONS)), default=0)
    return (next(iter_bodies(path[start - 1])) if start else file.tree.body), path[start:]


def find_step_source(file: SourceFile, line_number: int, *, returns_loss: bool) -> StepSource | None:
    """`returns_loss` means that a library calls the function, and runs the backward pass on its result."""
    outer_body, path = get_local_path(file, line_number)
    if not path:
        return None
    bodies = [outer_body] + [
        next(body for body in iter_bodies(parent) if child in body) for parent, child in pairwise(path)
    ]
    remainders = [body[body.index(node) :] for body, node in zip(bodies, path, strict=True)]
    if returns_loss:
        return StepSource(file, remainders[0], is_function=True)

    def find_depth(name: str, first_depth: int, last_depth: int) -> int | None:
        depths = range(last_depth, first_depth - 1, -1)
        return next((depth for depth in depths if any(has_call(node, name) for node in remainders[depth])), None)

    loop_depths = [depth + 1 for depth, node in enumerate(path[:-1]) if isinstance(node, _LOOPS)]
    backward_depth = find_depth("backward", 0, len(path) - 1)
    depth = len(path) - 1 if backward_depth is None else backward_depth
    loop_depth = max((each for each in loop_depths if each <= depth), default=0)
    step_depth = find_depth("step", loop_depth, depth)
    depth = depth if step_depth is None else step_depth
    statements, tail = remainders[depth], []
    if not loop_depth:
        statements = _truncate_after_step(statements)
    elif step_depth is None and backward_depth is not None:
        following = remainders[loop_depth - 1][1:]
        tail = _truncate_after_step(following) if any(has_call(node, "step") for node in following) else []
    prefix = [
        node for index in range(loop_depth, depth + 1) for node in bodies[index][: bodies[index].index(path[index])]
    ]
    loop = path[loop_depth - 1] if loop_depth else None
    assert loop is None or isinstance(loop, _LOOPS)
    is_function = outer_body is not file.tree.body and not loop
    return StepSource(file, statements, prefix if loop or is_function else [], tail, loop, is_function)


def _truncate_after_step(statements: list[ast.stmt]) -> list[ast.stmt]:
    """Drop the code after the first optimizer step and its `zero_grad`, or else after the first backward call."""
    for name in ("step", "backward"):
        if (end := next((index for index, node in enumerate(statements) if has_call(node, name)), None)) is not None:
            while end + 1 < len(statements) and has_call(statements[end + 1], "zero_grad", "step", "update"):
                end += 1
            return statements[: end + 1]
    return statements[:1]


def find_setup_statement(file: SourceFile, line_number: int, model_names: set[str]) -> ast.stmt | None:
    """Return the statement before which setup code belongs: the outermost loop that does not create the model."""
    _, path = get_local_path(file, line_number)
    loops = (node for node in path if isinstance(node, _LOOPS) and not get_assigned_names([node]) & model_names)
    return next(loops, path[-1] if path else None)
