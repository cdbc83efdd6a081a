"""Infers call sites, layer names, phases and categories from a snapshot's stack frames."""

import re
from collections.abc import Iterable
from functools import cache, lru_cache
from itertools import batched, chain, groupby, takewhile
from operator import index
from typing import Any, NamedTuple

import numpy as np

from gpumem_magic.builder.layer_table import LayerTable
from gpumem_magic.builder.sources import LIBRARY_FILE, CodeLocation, SourceTable
from gpumem_magic.importers.torch_snapshot.schema import LAYER_FILE, PHASE_FILE, Entry, Frames, iter_values
from gpumem_magic.importers.validation import sanitize_line
from gpumem_magic.redaction.patterns import MASK
from gpumem_magic.redaction.text import redact_source, redact_text
from gpumem_magic.trace.model import NO_LAYER, Category, Phase
from gpumem_magic.trace.table import Column
from gpumem_magic.trace.validation import MAX_LAYER_DEPTH

UNKNOWN = -1  # for a phase or a category

_PROFILER_FILE = "none"
_MAX_TEXT_LENGTH = 400
_MAX_COMPONENT_LENGTH = 40
_OUTER_COMPONENT_COUNT, _INNER_COMPONENT_COUNT = 2, 3
_MAX_IDENTITY_COUNT = 64
_MAX_LABEL_COUNT = 256
_STACK_BATCH_SIZE = 4096
_HIP_FRAME = re.compile(r"HIPCachingAllocator|\b(?:c10|at)::hip::|lib(?:c10|torch)_hip")
_NATIVE_FILE = re.compile(r"(?i)^(\?\?|:?)$|\.(c|cc|cpp|cxx|cu|cuh|h|hpp|inc|o|s|so[.\d]*|dll|pyd|tcc)$|/include/")
_INSTALLATION_FILE = re.compile(r"(?i)/lib(64)?/python\d|(python|conda|/envs/)[^/]*/lib/|/bin/[^/.]+$")
_TORCH_FILE = re.compile(r"/torch/(_|(nn|optim|autograd|cuda|utils|distributed|fx|amp|jit|functional|serialization)\b)")
_IDENTITY_IN_PATH = re.compile(r"(?i)(?:/(?:home\d*|users)/|^//)([^/]{3,})/")
_TORCH_MODULE_FILE = re.compile(r"/torch/nn/modules/(?!module\.|container\.)(\w+)\.py$")
_BACKWARD_NODE = re.compile(r"autograd::generated::(\w+?)Backward\w*::apply")
_MODULE_CALL_FUNCTIONS = ("_call_impl", "_wrapped_call_impl")
_BACKWARD_FUNCTIONS = ("_engine_run_backward", "_make_grads", "unpack_hook")
_PARAMETER_FACTORY = re.compile(
    r"/torch/nn/modules/\w+\.py:(_apply|__init__|reset_parameters)$|-packages/.*:(from_pretrained|_load_pretrained_model)$"
)
_CLASS_NAMES = {"batchnorm": "BatchNorm", "instancenorm": "InstanceNorm", "sparse": "Embedding", "rnn": "RNN"}


class _Frame(NamedTuple):
    location: CodeLocation | None  # None for native code
    function: str
    phase: int = UNKNOWN  # it applies to all callees
    component: str = ""  # of the layer name
    class_name: str = ""
    creates_parameters: bool = False


type _Stack = tuple[_Frame, ...]  # innermost first


class StackInfo(NamedTuple):
    call_site: int
    layer: int
    phase: int
    category: int = UNKNOWN
    called_layer: int = NO_LAYER  # the outermost module
    is_recomputation: bool = False


class ImportedSources(SourceTable):
    """The paths are untrusted and from another machine, so no file is opened and no directory name is kept."""

    def __init__(self) -> None:
        super().__init__(None)
        self.texts: dict[CodeLocation, str] = {}

    def _is_user_file(self, filename: str) -> bool:
        return _is_user_file(filename)

    def _get_redacted_line(self, location: CodeLocation) -> str:
        return redact_source(self.texts[location])

    def format_filename(self, filename: str) -> str:
        if cell := re.match(r"<ipython-input-(\d+)", filename):
            return f"In[{cell[1]}]"
        return f"cell {_get_stem(filename)}" if "/ipykernel_" in filename else redact_text(filename.rpartition("/")[2])


class StackTable:
    """Interns the stacks of a snapshot. A stack's id is its index in `stack_infos`; id 0 has no frames."""

    def __init__(self) -> None:
        self.sources, self.layers = ImportedSources(), LayerTable()
        self.stack_infos = [StackInfo(0, NO_LAYER, UNKNOWN)]
        self.has_native_frames = self.has_exported_layers = self.is_from_windows = self.is_from_rocm = False
        self._id_by_info: dict[StackInfo, int] = {self.stack_infos[0]: 0}
        self._id_by_pointers: dict[bytes, int] = {b"": 0}
        self._id_by_stack: dict[tuple[_Stack, str], int] = {}
        self._stack_by_id: dict[int, _Stack] = {0: ()}
        self._frame_by_pointer: dict[int, _Frame] = {}  # the snapshot keeps the dicts alive
        self._parse_frame_cached = cache(self._parse_frame)
        self._identities: set[str] = set()

    def intern_stacks(self, entries: list[Entry]) -> Column:
        """Return each entry's stack id. A list of frames that several entries share is read once."""
        frame_lists = list(iter_values(entries, "frames", ()))
        _, first_rows, inverse = np.unique(_get_pointers(frame_lists), return_index=True, return_inverse=True)
        rows = np.sort(first_rows)
        batches = batched(map(frame_lists.__getitem__, rows.tolist()), _STACK_BATCH_SIZE, strict=False)
        stack_ids = np.zeros(len(frame_lists), dtype=np.int64)
        stack_ids[rows] = np.fromiter(chain.from_iterable(map(self._intern_batch, batches)), np.int64, len(rows))
        return stack_ids[first_rows[inverse]]

    def apply_labels(self, stack_ids: Column, entries: list[Entry]) -> Column:
        """Return the ids of stacks whose layers are nested under each entry's user metadata or compiled region."""
        for key, default in (("user_metadata", ""), ("compile_context", "N/A")):
            labels = list(iter_values(entries, key, default))
            if labels.count(default) == len(labels):
                continue
            labels = [label if isinstance(label, str) and label != default else "" for label in labels]
            if len(set(labels)) <= _MAX_LABEL_COUNT:  # more are counters, such as the step number
                return np.fromiter(map(cache(self._apply_label), stack_ids.tolist(), labels), np.int64, len(stack_ids))
        return stack_ids

    def mask_identities(self, text: str) -> str:
        """Mask the user and host names that occur in the frames' paths."""
        names = "|".join(map(re.escape, sorted(self._identities, reverse=True))) or "(?!)"
        return re.sub(rf"(?i)(?<![a-z0-9])(?:{names})(?![a-z0-9])", MASK, text)

    def _intern_batch(self, frame_lists: tuple[Frames, ...]) -> list[int]:
        """Since PyTorch 2.1, equal frames are the same dict, so the pointers to a list's dicts identify the stack."""
        pointers = _get_pointers(chain.from_iterable(frame_lists)).tobytes()
        ends = (np.cumsum(list(map(len, frame_lists))) * np.dtype(np.intp).itemsize).tolist()
        keys = list(map(pointers.__getitem__, map(slice, [0, *ends], ends)))
        for key, frames in dict(zip(keys, frame_lists, strict=True)).items():
            if key not in self._id_by_pointers:
                self._id_by_pointers[key] = self._intern_stack(tuple(map(self._get_frame, frames)), "")
        return list(map(self._id_by_pointers.__getitem__, keys))

    def _apply_label(self, stack_id: int, label: str) -> int:
        return self._intern_stack(self._stack_by_id[stack_id], _sanitize_component(label)) if label else stack_id

    def _intern_stack(self, stack: _Stack, label: str) -> int:
        stack = tuple(frame for frame in stack if frame.location or frame.phase != UNKNOWN)
        if (stack, label) not in self._id_by_stack:
            info = self._infer_stack_info(stack, label)
            stack_id = self._id_by_stack[stack, label] = self._id_by_info.setdefault(info, len(self.stack_infos))
            if stack_id == len(self.stack_infos):
                self.stack_infos.append(info)
                self._stack_by_id[stack_id] = stack
        return self._id_by_stack[stack, label]

    def _get_frame(self, raw_frame: Entry) -> _Frame:
        if (frame := self._frame_by_pointer.get(id(raw_frame))) is None:
            line_number, text = raw_frame.get("line", 0), ""
            if isinstance(line_number, str):  # as in traceback.FrameSummary
                line_number, text = raw_frame.get("lineno", 0), line_number[:_MAX_TEXT_LENGTH]
            line_number = min(max(0, index(line_number or 0)), 1 << 31)
            filename, function = raw_frame["filename"][-_MAX_TEXT_LENGTH:], raw_frame["name"][:_MAX_TEXT_LENGTH]
            frame = self._parse_frame_cached(filename, line_number, function, text)
            self._frame_by_pointer[id(raw_frame)] = frame
        return frame

    def _parse_frame(self, filename: str, line_number: int, function: str, text: str) -> _Frame:
        self.is_from_windows |= bool(re.match(r"[A-Za-z]:\\", filename))
        filename, function = sanitize_line(filename).replace("\\", "/"), sanitize_line(function)
        if len(self._identities) < _MAX_IDENTITY_COUNT:
            self._identities.update(_IDENTITY_IN_PATH.findall(filename))
        if filename == LAYER_FILE:
            name, _, class_name = function.removesuffix(")").rpartition(" (")
            name = ".".join(name.split(".")[: MAX_LAYER_DEPTH - 1])
            return _Frame((filename, 0), function, component=name, class_name=class_name)
        if filename == PHASE_FILE:
            return _Frame((filename, 0), function, Phase.__members__.get(function.upper(), UNKNOWN))
        if filename == _PROFILER_FILE:  # in a snapshot converted from a profile, `function` is an event name
            if call := re.fullmatch(r"([^()]+\.py)\((\d{1,9})\): (.*)", function):
                return self._parse_frame_cached(f"/{call[1]}", int(call[2]), call[3], "")
            if function.startswith("nn.Module: "):
                return _Frame(None, "", Phase.FORWARD, _sanitize_component(function.removeprefix("nn.Module: ")))
            return _Frame(None, "")
        if _NATIVE_FILE.search(filename):
            self.has_native_frames = True
            self.is_from_rocm |= bool(_HIP_FRAME.search(f"{filename} {function}"))
            if node := _BACKWARD_NODE.search(function):
                return _Frame(None, "", Phase.BACKWARD, _sanitize_component(node[1]))
            return _Frame(None, "", Phase.BACKWARD if "autograd::Engine::" in function else UNKNOWN)
        if not line_number:
            return _Frame(None, "")
        self.sources.texts[filename, line_number] = sanitize_line(text) or function
        module = _TORCH_MODULE_FILE.search(filename)
        return _Frame(
            (filename, line_number),
            function,
            _infer_phase(filename, function),
            _infer_component(filename, function),
            _CLASS_NAMES.get(module[1], module[1].capitalize()) if module else "",
            bool(_PARAMETER_FACTORY.search(f"{filename}:{function}")),
        )

    def _infer_stack_info(self, stack: _Stack, label: str) -> StackInfo:
        call_site = self.sources.intern_call_site([frame.location for frame in stack if frame.location])
        if stack and stack[-1].location == (PHASE_FILE, 0):
            return self._read_exported_info(call_site, stack[0], stack[-1].phase)
        phases = [frame.phase for frame in stack if frame.phase != UNKNOWN]
        # The innermost phase applies, because an optimizer's closure runs complete forward and backward passes.
        phase = phases[0] if phases else Phase.OTHER if stack else UNKNOWN
        if phase == Phase.OPTIMIZER and _is_in_closure(stack):
            phase = Phase.OTHER
        is_recomputation = phase == Phase.FORWARD and Phase.BACKWARD in phases
        if is_recomputation:
            phase = Phase.BACKWARD
        category = Category.PARAMETERS if any(frame.creates_parameters for frame in stack) else UNKNOWN
        if phase == Phase.OPTIMIZER and any(frame.function == "_init_group" for frame in stack):
            category = Category.OPTIMIZER
        layer = self._intern_layer(stack, label, is_backward=phase == Phase.BACKWARD)
        called_layer = self._intern_layer(_trim_to_root_module(stack), "") if phase == Phase.FORWARD else NO_LAYER
        return StackInfo(call_site, layer, phase, category, called_layer, is_recomputation)

    def _read_exported_info(self, call_site: int, innermost: _Frame, phase: int) -> StackInfo:
        self.has_exported_layers = True
        name = innermost.component if innermost.location == (LAYER_FILE, 0) else ""
        layer = self.layers.intern_layer(name, innermost.class_name)
        called_layer = self.layers.intern_layer(name.partition(".")[0], "") if phase == Phase.FORWARD else NO_LAYER
        return StackInfo(call_site, layer, phase, called_layer=called_layer)

    def _intern_layer(self, stack: _Stack, label: str, *, is_backward: bool = False) -> int:
        components = [name for name, _ in groupby(frame.component for frame in reversed(stack) if frame.component)]
        if len(components) > _OUTER_COMPONENT_COUNT + _INNER_COMPONENT_COUNT:
            del components[_OUTER_COMPONENT_COUNT:-_INNER_COMPONENT_COUNT]
        if is_backward and components[:1] != ["backward"]:
            components.insert(0, "backward")
        class_name = next((frame.class_name for frame in stack if frame.class_name), "")
        name = ".".join(filter(None, [label, *components, class_name]))
        return self.layers.intern_layer(name, class_name or "function")


def _get_pointers(values: Iterable[Any]) -> Any:
    """Return the `id` of each value, without creating an integer object for each."""
    return np.frombuffer(np.fromiter(values, object).tobytes(), np.intp)


def _is_in_closure(stack: _Stack) -> bool:
    """PyTorch's `step` calls no user code except the closure. Another library's `step` may."""
    callees = list(takewhile(lambda frame: frame.phase != Phase.OPTIMIZER, stack))
    filenames = [frame.location[0] for frame in callees if frame.location]
    calls_user_code = stack[len(callees)].function == "step" and any(map(_is_user_file, filenames))
    return calls_user_code or any("closure" in frame.function for frame in callees)


def _trim_to_root_module(stack: _Stack) -> _Stack:
    """Return the outermost module's `forward` frame and its callers."""
    start = max(depth for depth, frame in enumerate(stack) if frame.phase == Phase.FORWARD)
    while start and stack[start].function != "forward":
        start -= 1
    return stack[start:]


@lru_cache(maxsize=4096)
def _is_user_file(filename: str) -> bool:
    return not any(pattern.search(filename) for pattern in (LIBRARY_FILE, _INSTALLATION_FILE, _TORCH_FILE))


def _infer_phase(filename: str, function: str) -> int:
    if "/torch/optim/" in filename and function in ("step", "wrapper"):
        return Phase.OPTIMIZER
    if function == "forward" and not _TORCH_FILE.search(filename):
        return Phase.FORWARD
    if "/torch/nn/modules/module.py" in filename and function in _MODULE_CALL_FUNCTIONS:
        return Phase.FORWARD
    if function == "backward" or (_TORCH_FILE.search(filename) and function in _BACKWARD_FUNCTIONS):
        return Phase.BACKWARD
    return UNKNOWN


def _infer_component(filename: str, function: str) -> str:
    """A frame has no class name, so a `forward` is named after its file, also in a model library."""
    if function == "forward" and not _TORCH_FILE.search(filename):
        is_cell = re.search("ipykernel_|ipython-input", filename)
        return function if is_cell else _sanitize_component(_get_stem(filename))
    if "/torch/optim/" in filename and function == "wrapper":
        return "optimizer"
    return _sanitize_component(function) if _is_user_file(filename) and not function.startswith("<") else ""


def _get_stem(filename: str) -> str:
    return filename.rpartition("/")[2].removesuffix(".py")


def _sanitize_component(text: str) -> str:
    return redact_text(sanitize_line(text[:_MAX_TEXT_LENGTH])).replace(".", "_")[:_MAX_COMPONENT_LENGTH]
