"""Runs the statements of a step on copies of their variables, and skips every statement that is no computation."""

import ast
import inspect
import linecache
from collections.abc import Callable, Iterable
from contextlib import ExitStack, suppress
from copy import deepcopy
from functools import lru_cache, partial
from itertools import islice
from types import CodeType, FunctionType, MethodType, ModuleType
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from gpumem_magic.backends.pytorch.simulator.call_policy import is_computation
from gpumem_magic.backends.pytorch.simulator.host_values import iter_tensors
from gpumem_magic.backends.pytorch.simulator.pass_tracker import PassTracker
from gpumem_magic.backends.pytorch.simulator.step_source import find_function, get_assigned_names, has_call
from gpumem_magic.builder.sources import CodeLocation, is_user_file
from gpumem_magic.capture.code_edits import SourceFile, contains_line

type Namespace = dict[str, Any]

_GUARD, _INPUT, _VALUE = "__gpumem_guard__", "__gpumem_input__", "__gpumem_value__"
_MAX_ITERATION_COUNT = 10_000
_INPUT_NODES = (ast.Name, ast.Attribute, ast.Subscript, ast.Call)


class PassFailure(BaseException):
    """Carries an exception from a model or a backward pass, which must not be skipped like a logging call."""


class _Jump(BaseException):
    def __init__(self, statement: ast.stmt, value: Any = None) -> None:
        self.statement, self.value = statement, value


class _RejectedCallError(Exception):
    def __init__(self, *, has_tensor: bool) -> None:
        self.has_tensor = has_tensor


class _Instrumenter(ast.NodeTransformer):
    def __init__(self, input_indexes: dict[int, int]) -> None:
        self._input_indexes = input_indexes

    def generic_visit(self, node: ast.AST) -> ast.AST:
        index = self._input_indexes.get(id(node))
        node = super().generic_visit(node)
        if isinstance(node, ast.Call):
            node.func = ast.Call(ast.Name(_GUARD, ast.Load()), [node.func], [])
        if index is not None and isinstance(node, _INPUT_NODES):
            return ast.Call(ast.Name(_INPUT, ast.Load()), [ast.Constant(index), node], [])
        return node


class Interpreter:
    def __init__(self, tracker: PassTracker, intern_call_site: Callable[[CodeLocation], int]) -> None:
        self.replacements: dict[ast.stmt, list[ast.stmt]] = {}
        self.input_nodes: list[ast.expr] = []
        self.on_input: Callable[[ast.expr, Any], Any] = lambda _node, value: value
        self.taken_lines: set[int] = set()  # an `if` takes the branch that contains one of them
        self.is_update_step = True  # an `if` around an optimizer step follows this, and not its condition
        self.skipped: dict[CodeLocation, bool] = {}  # whether the statement passed a tensor to a rejected call
        self.has_pending_gradients = False  # then `zero_grad` is skipped, because accumulation continues
        self.is_probe = False
        self._tracker = tracker
        self._intern_call_site = intern_call_site
        self._codes: WeakKeyDictionary[ast.AST, CodeType] = WeakKeyDictionary()
        self._filename = ""

    def run(self, statements: Iterable[ast.stmt], namespace: Namespace, filename: str) -> Any:
        """Return the value of a `return` statement, if there is one."""
        namespace.update(
            {_GUARD: self._guard_call, _INPUT: lambda index, value: self.on_input(self.input_nodes[index], value)}
        )
        outer_filename, self._filename = self._filename, filename
        try:
            self._run_body(statements, namespace)
        except _Jump as jump:
            return jump.value
        finally:
            self._filename = outer_filename
        return None

    def evaluate(self, node: ast.expr, namespace: Namespace) -> Any:
        return eval(self._compile(node), namespace)

    def _compile(self, node: ast.expr | ast.stmt) -> CodeType:
        if node not in self._codes:
            memo: dict[int, Any] = {}
            duplicate = deepcopy(node, memo)
            indexes = {id(memo[id(each)]): index for index, each in enumerate(self.input_nodes) if id(each) in memo}
            duplicate = _Instrumenter(indexes).visit(duplicate)
            tree = ast.Expression(duplicate) if isinstance(node, ast.expr) else ast.Module([duplicate], [])
            mode = "eval" if isinstance(node, ast.expr) else "exec"
            self._codes[node] = compile(ast.fix_missing_locations(tree), self._filename, mode)
        return self._codes[node]

    def _run_body(self, statements: Iterable[ast.stmt], namespace: Namespace) -> None:
        for original in statements:
            for statement in self.replacements.get(original, [original]):
                location = (self._filename, statement.lineno)
                self._tracker.set_call_site(self._intern_call_site(location))
                try:
                    self._run_statement(statement, namespace)
                except Exception as error:  # noqa: BLE001 - the statement logs, saves or uses an unavailable object
                    self.skipped[location] = isinstance(error, _RejectedCallError) and error.has_tensor
                    for name in get_assigned_names([statement]):
                        namespace.pop(name, None)

    def _run_statement(self, statement: ast.stmt, namespace: Namespace) -> None:
        match statement:
            case ast.If():
                self._run_body(
                    statement.body if self._takes_branch(statement, namespace) else statement.orelse, namespace
                )
            case ast.With():
                with ExitStack() as contexts:
                    for item in statement.items:
                        with suppress(_RejectedCallError, AttributeError):  # such as a timer or a profiler
                            contexts.enter_context(self.evaluate(item.context_expr, namespace))
                    self._run_body(statement.body, namespace)
            case ast.Try():
                self._run_body([*statement.body, *statement.orelse, *statement.finalbody], namespace)
            case ast.For() | ast.While():
                self._run_loop(statement, namespace)
            case ast.Return():
                raise _Jump(statement, statement.value and self.evaluate(statement.value, namespace))
            case ast.Break() | ast.Continue():
                raise _Jump(statement)
            case ast.Assign() | ast.AugAssign() | ast.AnnAssign() | ast.Delete() | ast.Expr():
                if not _writes_shared_object(statement, namespace):
                    exec(self._compile(statement), namespace)

    def _takes_branch(self, statement: ast.If, namespace: Namespace) -> bool:
        for body in (statement.body, statement.orelse):
            if any(contains_line(node, line) for node in body for line in self.taken_lines):
                return body is statement.body
        if get_accumulation_modulus(statement):
            return self.is_update_step
        if any(isinstance(node, ast.Break | ast.Continue | ast.Raise) for node in statement.body):
            return False  # it ends the run, or skips a batch
        return bool(self.evaluate(statement.test, namespace))

    def _run_loop(self, loop: ast.For | ast.While, namespace: Namespace) -> None:
        if isinstance(loop, ast.While):
            for _ in range(2 if has_call(loop, "backward") else _MAX_ITERATION_COUNT):
                if not (self.evaluate(loop.test, namespace) and self._run_iteration(loop, namespace)):
                    break
            return
        items = islice(self.evaluate(loop.iter, namespace), _MAX_ITERATION_COUNT)
        omitted_count = 0
        if has_call(loop, "backward") or _is_batch_loop(loop):  # later iterations are like the last
            all_items = list(items)
            kept_items = all_items[:1] if self.is_probe or len(all_items) < 2 else [all_items[0], all_items[-1]]
            items, omitted_count = islice(kept_items, None), len(all_items) - len(kept_items)
        assignment = ast.copy_location(ast.Assign([loop.target], ast.Name(_VALUE, ast.Load())), loop)
        lengths = {name: len(value) for name, value in namespace.items() if type(value) is list}
        for namespace[_VALUE] in items:
            exec(self._compile(assignment), namespace)
            if not self._run_iteration(loop, namespace):
                break
            _repeat_appended_tensors(namespace, lengths, omitted_count)
            omitted_count = 0
        namespace.pop(_VALUE, None)

    def _run_iteration(self, loop: ast.For | ast.While, namespace: Namespace) -> bool:
        """Return whether the loop continues."""
        try:
            self._run_body(loop.body, namespace)
        except _Jump as jump:
            if isinstance(jump.statement, ast.Return):
                raise
            return isinstance(jump.statement, ast.Continue)
        return True

    def _guard_call(self, function: Any) -> Any:
        name, owner = getattr(function, "__name__", ""), getattr(function, "__self__", None)
        if function is print:
            return lambda *_args, **_kwargs: None
        if function is torch.inference_mode:
            return lambda mode=True: torch.set_grad_enabled(not mode and torch.is_grad_enabled())
        if name in ("backward", "manual_backward") or function is torch.autograd.grad:
            # Accelerate, Fabric and Lightning take the loss as an argument.
            is_native = isinstance(owner, Tensor) or function in (torch.autograd.backward, torch.autograd.grad)
            return partial(_run_pass, self._tracker.run_backward, function if is_native else Tensor.backward)
        if name == "step" and isinstance(owner, Optimizer | torch.amp.GradScaler):
            self.has_pending_gradients = not self.is_update_step
        if self.has_pending_gradients and name in ("step", "zero_grad", "unscale_", "update"):
            return lambda *_args, **_kwargs: None
        if name != "forward" and (definition := _find_user_definition(function)):
            return partial(self._call_user_function, function, definition)
        if not is_computation(function):
            return _reject_call
        if isinstance(function, nn.Module) or (isinstance(owner, nn.Module) and name == "forward"):
            return partial(_run_pass, self._tracker.run_forward, function)
        return function

    def _call_user_function(self, function: Any, definition: ast.FunctionDef, /, *args: Any, **kwargs: Any) -> Any:
        if isinstance(function, MethodType):
            function, args = function.__func__, (function.__self__, *args)
        arguments = inspect.signature(function, follow_wrapped=False).bind(*args, **kwargs)
        arguments.apply_defaults()
        namespace = function.__globals__ | inspect.getclosurevars(function).nonlocals | arguments.arguments
        try:
            return self.run(definition.body, namespace, function.__code__.co_filename)
        finally:
            namespace.clear()


def get_accumulation_modulus(statement: ast.stmt) -> ast.expr | None:
    """Return `n` for a statement such as `if (index + 1) % n == 0: optimizer.step()`."""
    if not (isinstance(statement, ast.If) and has_call(statement, "step") and not has_call(statement, "backward")):
        return None
    operations = (node for node in ast.walk(statement.test) if isinstance(node, ast.BinOp))
    return next((node.right for node in operations if isinstance(node.op, ast.Mod)), None)


def _is_batch_loop(loop: ast.For) -> bool:
    """Whether `loop` is the one that a plan adds around micro-batches."""
    return has_call(loop.body[0], "slice")


def _repeat_appended_tensors(namespace: Namespace, lengths: dict[str, int], repeat_count: int) -> None:
    """Extend each list that grew beyond its entry in `lengths`, as the omitted iterations would."""
    for name, length in lengths.items():
        if repeat_count and type(values := namespace.get(name)) is list:
            appended = list(iter_tensors(values[length:]))
            values += [tensor.detach().clone() for _ in range(repeat_count) for tensor in appended]


def _run_pass(run: Callable[..., Any], function: Any, /, *args: Any, **kwargs: Any) -> Any:
    try:
        return run(function, args, kwargs)
    except Exception as error:
        raise PassFailure from error


def _reject_call(*args: Any, **kwargs: Any) -> None:
    raise _RejectedCallError(has_tensor=any(tensor.numel() > 1 for tensor in iter_tensors((args, kwargs))))


def _find_user_definition(function: Any) -> ast.FunctionDef | None:
    function = function.__func__ if isinstance(function, MethodType) else function
    if type(function) is not FunctionType or not is_user_file(function.__code__.co_filename):
        return None
    filename = function.__code__.co_filename
    return find_function(_parse_file(filename, "".join(linecache.getlines(filename))), function.__code__.co_firstlineno)


@lru_cache(maxsize=8)
def _parse_file(filename: str, source: str) -> SourceFile:
    return SourceFile(filename, source.splitlines(keepends=True))


def _writes_shared_object(statement: ast.stmt, namespace: Namespace) -> bool:
    """Python modules and classes are not copied, so an assignment to their attributes would be real."""
    for target in ast.walk(statement):
        if isinstance(target, ast.Attribute | ast.Subscript) and not isinstance(target.ctx, ast.Load):
            roots = (node.id for node in ast.walk(target.value) if isinstance(node, ast.Name))
            if any(isinstance(namespace.get(name), ModuleType | type) for name in roots):
                return True
    return False
