"""Infers layers and phases from op names, because a profile contains no graph."""

import re
from collections.abc import Iterable
from contextlib import suppress

from google.protobuf.message import DecodeError

from gpumem_magic.builder.layer_table import LayerTable
from gpumem_magic.importers.validation import sanitize_line
from gpumem_magic.importers.xplane import op_names
from gpumem_magic.importers.xplane.op_names import GRADIENT_SCOPE, GRAPPLER_AFFIX, UNIQUE_SUFFIX, XLA_LAUNCH_OP, Scope
from gpumem_magic.importers.xplane.xla_buffers import BufferSlice, OpLabel, compute_block_layouts, parse_hlo
from gpumem_magic.trace.model import NO_LAYER, Phase

_MAX_NAME_LENGTH = 400
_MAX_COMPARISON_COUNT = 100_000  # of op names with module names; it would otherwise be quadratic in the file size
_OPTIMIZER_SCOPE = re.compile(
    r"(?i)(adam|adamw|adamax|nadam|sgd|rmsprop|adagrad|adadelta|adafactor|ftrl|lamb|lion|muon|\w*optimizer)(_\d+)?"
)

type _Layouts = dict[int, list[BufferSlice]]  # by block size


class OpLabeler:
    def __init__(self, ops: Iterable[str], xla_modules: dict[str, bytes]) -> None:
        self.layers = LayerTable()
        self.has_opaque_programs = self.has_backward = False
        self._xla_modules = xla_modules
        self._comparison_count = 0
        self._layouts_by_module: dict[str, _Layouts] = {}
        self._layouts_by_op: dict[str | None, list[_Layouts]] = {}
        self._forward_scopes: set[Scope] = set()
        self._labels: dict[str | None, OpLabel] = {None: OpLabel(NO_LAYER, Phase.OTHER)}
        self._add_ops(ops)

    def get_label(self, op: str | None) -> OpLabel:
        return self._labels[op]

    def get_root_layer(self, layer: int) -> int:
        return self.layers.intern_layer(self.layers.layers[layer].name.partition(".")[0], "name scope")

    def find_slices(self, op: str | None, requested_bytes: int) -> list[BufferSlice]:
        """Return the slices of an XLA program's block, or []. `op` is None if an uncompiled function ran it."""
        if op not in self._layouts_by_op:
            is_xla = op is None or XLA_LAUNCH_OP.search(op[-_MAX_NAME_LENGTH:])
            modules = list(self._xla_modules) if is_xla and self._comparison_count < _MAX_COMPARISON_COUNT else []
            self._comparison_count += len(modules)
            matches = [
                module
                for module in modules
                if op and op_names.is_compiled_from(module[:_MAX_NAME_LENGTH], op[:_MAX_NAME_LENGTH])
            ]
            self._layouts_by_op[op] = list(map(self._get_layouts, matches or modules))
            self.has_opaque_programs |= bool(op and is_xla and not any(self._layouts_by_op[op]))
        return next((layouts[requested_bytes] for layouts in self._layouts_by_op[op] if requested_bytes in layouts), [])

    def _get_layouts(self, module: str) -> _Layouts:
        if module not in self._layouts_by_module:
            self._layouts_by_module[module] = {}
            with suppress(DecodeError, LookupError):  # the block is then not sliced, and the trace has a warning
                hlo = parse_hlo(self._xla_modules[module])
                self._add_ops(
                    instruction.metadata.op_name
                    for computation in hlo.hlo_module.computations
                    for instruction in computation.instructions
                )
                self._layouts_by_module[module] = {
                    block_bytes: slices
                    for block_bytes, slices in compute_block_layouts(hlo, self.get_label).items()
                    if all(0 <= offset <= block_bytes - size_bytes for offset, size_bytes, *_ in slices)
                }
        return self._layouts_by_module[module]

    def _add_ops(self, ops: Iterable[str]) -> None:
        names = {
            op: GRAPPLER_AFFIX.sub("", sanitize_line(op[:_MAX_NAME_LENGTH])) for op in ops if op not in self._labels
        }
        forward_scopes = [_get_scope(name) for name in names.values() if not GRADIENT_SCOPE.match(name)]
        self.has_backward |= len(forward_scopes) < len(names)
        self._forward_scopes |= op_names.expand_scope_prefixes(forward_scopes)
        self._labels |= {op: self._infer_label(name) for op, name in names.items()}

    def _infer_label(self, name: str) -> OpLabel:
        scope, phase = _get_scope(name), Phase.FORWARD
        if GRADIENT_SCOPE.match(name):
            gradient_scope = op_names.strip_control_flow(op_names.get_gradient_scope(name))
            scope, phase = op_names.find_enclosing_scope(gradient_scope, self._forward_scopes), Phase.BACKWARD
        elif scope and _OPTIMIZER_SCOPE.fullmatch(scope[0]):
            scope, phase = (UNIQUE_SUFFIX.sub("", scope[0]),), Phase.OPTIMIZER
        elif not scope:  # in eager mode, the name is only the op type
            op_type = "" if XLA_LAUNCH_OP.search(name) else UNIQUE_SUFFIX.sub("", name.rpartition("/")[2])
            return OpLabel(self.layers.intern_layer(op_names.format_layer_name((op_type,)), "op"), Phase.OTHER)
        return OpLabel(self.layers.intern_layer(op_names.format_layer_name(scope), "name scope"), phase)


def _get_scope(op_name: str) -> Scope:
    return op_names.strip_control_flow(tuple(op_name.split("/")[:-1]))
