"""Parses the names of TensorFlow ops."""

import re
from collections.abc import Container

type Scope = tuple[str, ...]

GRADIENT_SCOPE = re.compile(r"(?:^|.*/)(?:gradient_tape|gradients)(?:_\d+)?/")
XLA_LAUNCH_OP = re.compile(r"^__|PartitionedCall(_\d+)?$|xla_run$")
GRAPPLER_AFFIX = re.compile(
    r"(-\d+)*-\w+-LayoutOptimizer.*|ArithmeticOptimizer/[A-Za-z]+_((Leaf|Internal)_\d+_)?|(/_\d+)+$"
)
UNIQUE_SUFFIX = re.compile(r"_\d+$")  # a graph appends it to a duplicate name
_CONTROL_FLOW = re.compile(r"(while|cond|body|then|else|replica|(Stateful)?PartitionedCall|)(_\d+)*")
_MAX_SCOPE_DEPTH = 12


def strip_control_flow(scope: Scope) -> Scope:
    return tuple(component for component in scope if not _CONTROL_FLOW.fullmatch(component))


def format_layer_name(scope: Scope) -> str:
    return ".".join(component.replace(".", "_") for component in strip_control_flow(scope)[:_MAX_SCOPE_DEPTH])


def get_gradient_scope(op_name: str) -> Scope:
    return tuple(GRADIENT_SCOPE.sub("", op_name).partition("_grad/")[0].split("/")[:-1])


def expand_scope_prefixes(scopes: list[Scope]) -> set[Scope]:
    return {scope[:depth] for scope in scopes for depth in range(len(scope) + 1)}


def find_enclosing_scope(scope: Scope, forward_scopes: Container[Scope]) -> Scope:
    """Gradient ops are scoped under the name of their forward op, which is not a layer."""
    while scope and scope not in forward_scopes:
        scope = scope[:-1]
    return scope


def is_compiled_from(module_name: str, function_name: str) -> bool:
    """Return whether XLA compiled the module `module_name` from the function `function_name`."""
    module, function = (re.sub(r"[\W_]+", "_", name) for name in (module_name, function_name))
    return f"{function.rstrip('_')}_" in module
