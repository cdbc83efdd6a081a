"""Parses the Python function that Inductor generates for a graph, to attribute each of its buffers to a weight.

Neither compiled code nor its cache retains the modules. But the code still allocates one buffer at a time, and passes
the buffers to kernels together with weights.
"""

import ast
from collections.abc import Callable, Iterator, Mapping, Set
from dataclasses import dataclass
from types import CodeType

NO_WEIGHT = -1

_EMPTY_FACTORIES = ("empty_strided", "empty")
_NON_ALLOCATING_CALLS = ("reinterpret_tensor", "alloc_from_pool", "copy_if_misaligned", "get_raw_stream")
_CALLBACK_PLACEHOLDER = "gpumem callback"


@dataclass
class _Buffer:
    allocation_index: int | None  # None for an argument
    weight: int = NO_WEIGHT  # the index of the argument that it is attributed to
    is_weight: bool = False  # or a cast of one
    is_unwritten: bool = False
    was_read: bool = False


class GeneratedCall:
    def __init__(self, source: str) -> None:
        functions = (node for node in ast.walk(ast.parse(source)) if isinstance(node, ast.FunctionDef))
        self._function = next(function for function in functions if function.name == "call")
        self._statements = list(_iter_statements(self._function.body))
        allocations = (
            statement
            for statement in self._statements
            if isinstance(statement, ast.Assign) and _get_callee(statement) not in ("", *_NON_ALLOCATING_CALLS)
        )
        self._allocation_indexes: dict[ast.stmt, int] = {node: index for index, node in enumerate(allocations)}

    def map_allocations_to_weights(self, weights: Set[int], second_uses: Mapping[int, int]) -> list[int]:
        """Return a weight for each allocation. A weight is an index into the arguments, which are in order of use.

        Once a kernel has read a tied weight, its value in `second_uses` replaces it.
        """
        owners = [NO_WEIGHT] * len(self._allocation_indexes)
        unpacking = self._function.body[0]
        argument_names = _iter_names(unpacking.targets[0]) if isinstance(unpacking, ast.Assign) else ()
        buffers = {
            name: _Buffer(None, index if index in weights else NO_WEIGHT, is_weight=index in weights)
            for index, name in enumerate(argument_names)
        }
        for statement, next_statement in zip(self._statements, [*self._statements[1:], None], strict=True):
            if not isinstance(statement, ast.Assign | ast.Expr) or _get_callee(statement).startswith("assert"):
                continue
            operands = [buffers[name] for name in _iter_names(statement.value) if name in buffers]
            target = next(_iter_names(statement.targets[0]), "") if isinstance(statement, ast.Assign) else ""
            if statement in self._allocation_indexes:
                buffers[target] = _Buffer(self._allocation_indexes[statement], is_unwritten=True)
                if not _get_callee(statement).startswith(_EMPTY_FACTORIES):
                    _attribute_kernel_outputs([*operands, buffers[target]], owners, second_uses)
            elif not target:
                _attribute_kernel_outputs(operands, owners, second_uses)
            elif operands:
                buffers[target] = operands[0]
                # `buf1 = buf0; del buf0` reuses a buffer.
                if isinstance(next_statement, ast.Delete) and next_statement.lineno == statement.end_lineno:
                    operands[0].is_unwritten, operands[0].is_weight = True, False
        return owners

    def compile_with_callback(self, filename: str, before_allocation: Callable[[int], None]) -> CodeType:
        """Return code with the same line numbers that passes each allocation's index to `before_allocation`."""
        _insert_callbacks(self._function.body, self._allocation_indexes)
        module = compile(ast.Module([self._function], []), filename, "exec", dont_inherit=True)
        code = next(constant for constant in module.co_consts if isinstance(constant, CodeType))
        # As a constant, the callback needs no global name, and stays valid in a call that outlasts the recording.
        constants = (before_allocation if value == _CALLBACK_PLACEHOLDER else value for value in code.co_consts)
        return code.replace(co_consts=tuple(constants))


def _attribute_kernel_outputs(operands: list[_Buffer], owners: list[int], second_uses: Mapping[int, int]) -> None:
    """Outputs belong to the last weight among `operands`, or without one, to the same weight as the inputs."""
    weights = [buffer for buffer in operands if buffer.is_weight]
    weight = max((buffer.weight for buffer in weights or operands), default=NO_WEIGHT)
    is_cast = bool(weights) and all(buffer.is_weight or buffer.is_unwritten for buffer in operands)
    if len(weights) == 1 and weights[0].was_read:  # with other weights, it is more likely an inlined embedding
        weight = second_uses.get(weight, weight)
    for buffer in operands:
        buffer.was_read = not buffer.is_unwritten
        if buffer.is_unwritten:
            buffer.is_weight = is_cast and buffer.weight == NO_WEIGHT
            buffer.weight, buffer.is_unwritten = weight, False
            if buffer.allocation_index is not None:
                owners[buffer.allocation_index] = weight


def _iter_statements(body: list[ast.stmt]) -> Iterator[ast.stmt]:
    for statement in body:
        if isinstance(statement, ast.With):
            yield from _iter_statements(statement.body)
        else:
            yield statement


def _insert_callbacks(body: list[ast.stmt], allocation_indexes: dict[ast.stmt, int]) -> None:
    new_body: list[ast.stmt] = []
    for statement in body:
        if isinstance(statement, ast.With):
            _insert_callbacks(statement.body, allocation_indexes)
        elif statement in allocation_indexes:
            call = ast.parse(f"{_CALLBACK_PLACEHOLDER!r}.__call__({allocation_indexes[statement]})").body[0]
            new_body.append(call)
            for node in ast.walk(call):
                ast.copy_location(node, statement)
        new_body.append(statement)
    body[:] = new_body


def _get_callee(statement: ast.Assign | ast.Expr) -> str:
    return ast.unparse(statement.value.func) if isinstance(statement.value, ast.Call) else ""


def _iter_names(root: ast.AST) -> Iterator[str]:
    return (node.id for node in ast.walk(root) if isinstance(node, ast.Name))
