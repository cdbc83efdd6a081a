"""The roots of the referrer search: the user's variables, and IPython's output cache and last traceback."""

import re
import sys
from collections.abc import Iterator, Mapping
from traceback import walk_tb
from types import ModuleType
from typing import Any, NamedTuple

from gpumem_magic.builder.sources import get_ipython_shell, is_user_file, iter_user_frames
from gpumem_magic.capture.variables import get_frame_locals, get_module_name, iter_class_members

LAST_TRACEBACK = "the last traceback"
GARBAGE = "garbage in reference cycles"
DROPPED = object()  # the replacement of an output that is deleted

_LAST_ERROR_NAMES = ("last_exc", "last_type", "last_value", "last_traceback")
_LAST_OUTPUT_NAMES = ("_", "__", "___")
_OUTPUT_NAME = re.compile(r"_{1,3}|_\d+")
_DUNDER_NAME = re.compile(r"__.+__")


class Root(NamedTuple):
    name: str
    value: Any
    is_ipython_owned: bool = False


def collect_variable_roots(namespace: Mapping[str, Any], error: BaseException | None = None) -> list[Root]:
    """Include the locals of the user's frames, on the stack or in the traceback of `error`."""
    shell = get_ipython_shell()
    hidden = shell.user_ns_hidden if shell and namespace is shell.user_ns else {}
    variables = [(name, value) for name, value in list(namespace.items()) if hidden.get(name, hidden) is not value]
    traceback_entries = walk_tb(error.__traceback__ if error else None)
    traceback_frames = (frame for frame, _ in traceback_entries if is_user_file(frame.f_code.co_filename))
    for frame in [*iter_user_frames(sys._getframe()), *traceback_frames]:
        variables += get_frame_locals(frame)
    unique_variables = {(name, id(value)): (name, value) for name, value in variables if _is_regular_name(name)}
    return [root for name, value in unique_variables.values() for root in _expand_variable(name, value)]


def collect_ipython_roots() -> list[Root]:
    shell = get_ipython_shell()
    error_references = [getattr(sys, name, None) for name in _LAST_ERROR_NAMES]
    outputs = {}
    if shell:
        error_references += [
            getattr(shell.InteractiveTB, "tb", None),
            getattr(shell.last_execution_result, "error_in_exec", None),
        ]
        outputs = _get_cached_outputs(shell)
    value_by_name = outputs | {LAST_TRACEBACK: error_references}
    return [Root(name, value, is_ipython_owned=True) for name, value in value_by_name.items()]


def clear_last_traceback() -> None:
    for name in vars(sys).keys() & _LAST_ERROR_NAMES:
        delattr(sys, name)
    if shell := get_ipython_shell():
        shell.InteractiveTB.tb = shell.SyntaxTB.tb = None
        shell.InteractiveTB.pdb = None  # it references the frames that %debug has shown, and is recreated on demand
        if shell.last_execution_result:
            shell.last_execution_result.error_in_exec = None


def replace_outputs(replacements: dict[int, Any]) -> None:
    """Rebind IPython's references to the outputs whose ids are in `replacements`. The user's bindings are kept."""
    if not (shell := get_ipython_shell()):
        return
    outputs, last_result = shell.history_manager.output_hist, shell.last_execution_result

    def get_replacement(value: Any, if_dropped: Any) -> Any:
        replacement = replacements.get(id(value), value)
        return if_dropped if replacement is DROPPED else replacement

    for execution_count, value in list(outputs.items()):
        if replacements.get(id(value)) is DROPPED:
            del outputs[execution_count]
        else:
            outputs[execution_count] = get_replacement(value, None)
    if last_result:
        last_result.result = get_replacement(last_result.result, None)
    for name, value in _get_hidden_outputs(shell).items():
        if id(value) in replacements:
            was_bound_by_ipython = _is_bound_by_ipython(shell, name)
            del shell.user_ns_hidden[name]
            if was_bound_by_ipython and (name in _LAST_OUTPUT_NAMES or replacements[id(value)] is not DROPPED):
                # "" is the initial value of `_`. Without interactive=False, IPython would treat it as the user's.
                shell.push({name: get_replacement(value, "")}, interactive=False)
            elif was_bound_by_ipython:
                del shell.user_ns[name]
    for name in _LAST_OUTPUT_NAMES:
        setattr(shell.displayhook, name, get_replacement(getattr(shell.displayhook, name, ""), ""))


def _expand_variable(name: str, value: Any) -> Iterator[Root]:
    """Add the members of a user-defined class or module, which can be tensors. The search traverses neither type."""
    members: Any = ()
    if issubclass(type(value), type) and get_module_name(value) == "__main__":
        members = iter_class_members(value)
    elif type(value) is ModuleType and type(file := vars(value).get("__file__")) is str and is_user_file(file):
        members = list(vars(value).items())
    yield Root(name, value)
    yield from (Root(f"{name}.{key}", member) for key, member in members if _is_regular_name(key))


def _is_regular_name(name: object) -> bool:
    return type(name) is str and not _DUNDER_NAME.fullmatch(name)


def _get_cached_outputs(shell: Any) -> dict[str, Any]:
    """Key them by the names that the user sees. IPython keeps references without a name too, as after `for _ in`."""
    outputs = {f"Out[{count}]": value for count, value in list(shell.history_manager.output_hist.items())}
    outputs |= {name: shell.user_ns[name] for name in _LAST_OUTPUT_NAMES if _is_bound_by_ipython(shell, name)}
    internal_values = [
        *_get_hidden_outputs(shell).values(),
        *(getattr(shell.displayhook, name, None) for name in _LAST_OUTPUT_NAMES),
    ]
    named_ids = set(map(id, outputs.values()))
    unnamed_by_id = {id(value): value for value in internal_values if id(value) not in named_ids}
    return outputs | {f"earlier output {number}": value for number, value in enumerate(unnamed_by_id.values(), 1)}


def _get_hidden_outputs(shell: Any) -> dict[str, Any]:
    return {name: value for name, value in shell.user_ns_hidden.items() if _OUTPUT_NAME.fullmatch(name)}


def _is_bound_by_ipython(shell: Any, name: str) -> bool:
    return name in shell.user_ns and name in shell.user_ns_hidden and shell.user_ns[name] is shell.user_ns_hidden[name]
