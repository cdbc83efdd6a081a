"""The dispatch mode that runs operators on fake tensors. This is the hot path of a simulation.

Output metadata comes from PyTorch's meta kernels and is cached by the metadata of the inputs, so repeated blocks and
later steps cost one dictionary lookup for each operator.
"""

import sys
from collections.abc import Callable
from enum import Enum, auto
from functools import cache
from typing import Any, NamedTuple

import torch
from torch import Tensor

from gpumem_magic.backends.pytorch import private
from gpumem_magic.backends.pytorch.simulator.allocation_log import AllocationLog
from gpumem_magic.backends.pytorch.simulator.fake_tensor import FakeTensor, create_fake_tensor
from gpumem_magic.backends.pytorch.simulator.host_values import (
    HostValues,
    is_host_tensor,
    is_integral,
    iter_tensors,
    map_tensors,
)
from gpumem_magic.backends.pytorch.simulator.kernels import KernelCost, KernelModel
from gpumem_magic.errors import SimulationError

aten = torch.ops.aten
_META = torch.device("meta")
_CPU = torch.device("cpu")
_MAX_OPERATOR_COUNT = 2_000_000
_NO_OPS = frozenset({"record_stream", "_assert_async", "_assert_tensor_metadata"})
_UNDECLARED_VIEWS = frozenset({"_unsafe_view", "unsafe_split", "unsafe_split_with_sizes"})


class _Kind(Enum):
    COMPUTE = auto()
    VIEW = auto()
    METADATA = auto()  # reads or changes only sizes and strides
    COMPOSITE = auto()  # reaches the mode under inference_mode only
    VALUE_DEPENDENT = auto()
    RESIZE = auto()
    NO_OP = auto()


class _NewTensor(NamedTuple):
    shape: torch.Size
    strides: tuple[int, ...]
    dtype: torch.dtype


class _Signature(NamedTuple):
    """The result of an operator for one combination of input metadata."""

    outputs: Any  # nested as the result is: a _NewTensor, an _Input, or a value
    device: torch.device
    cost: KernelCost
    has_integral_output: bool


class _Input(NamedTuple):
    tensor_index: int
    resized: _NewTensor | None  # for `out=`


type SignatureCache = dict[Any, _Signature]


@cache
def _classify_operator(operator: Any) -> _Kind:
    name, tags = operator.overloadpacket.__name__, operator.tags
    if name in _NO_OPS:
        return _Kind.NO_OP
    if name in ("resize_", "resize_as_"):
        return _Kind.RESIZE
    if private.has_kernel(operator, "CompositeImplicitAutograd") and not private.has_kernel(operator, "CUDA"):
        return _Kind.COMPOSITE
    if torch.Tag.inplace_view in tags or operator.namespace in ("prim", "profiler") or name.startswith(("is_", "sym_")):
        return _Kind.METADATA
    if operator.is_view or name in _UNDECLARED_VIEWS:
        return _Kind.VIEW
    if torch.Tag.data_dependent_output in tags or torch.Tag.dynamic_output_shape in tags:
        return _Kind.VALUE_DEPENDENT
    return _Kind.COMPUTE


class SimulationMode(private.DispatchMode):
    def __init__(
        self,
        log: AllocationLog,
        kernels: KernelModel,
        signatures: SignatureCache,
        on_unknown_value: Callable[[], None],
    ) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.values = HostValues(log.host_values)
        self.flop_count = 0
        self.cudnn_margin_bytes = 0
        self.has_read_condition = False
        self.reads_conditions_as_false = False
        self.get_backward_layer: Callable[[int], int] | None = None  # by sequence number, during a backward pass
        self._log = log
        self._kernels = kernels
        self._signatures = signatures
        self._on_unknown_value = on_unknown_value
        self._operator_count = 0
        self._workspace_keys: set[tuple[int, bool]] = set()

    def __torch_dispatch__(self, operator: Any, _types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, kind = kwargs or {}, _classify_operator(operator)
        if kind is _Kind.COMPUTE:
            return self._compute(operator, args, kwargs)
        if kind is _Kind.VIEW:
            with private.disable_torch_dispatch():
                result = operator(*args, **kwargs)
                return map_tensors(_as_fake_tensor, result) if type(args[0]) is FakeTensor else result
        if kind is _Kind.METADATA:
            with private.disable_torch_dispatch():
                return operator(*args, **kwargs)
        if kind is _Kind.COMPOSITE:
            with self:
                return private.call_composite_kernel(operator, *args, **kwargs)
        if kind is _Kind.NO_OP:
            return None
        if all(map(is_host_tensor, iter_tensors(args))):
            return operator(*args, **kwargs)
        if kind is _Kind.RESIZE:
            resized = torch.empty(args[1].shape if isinstance(args[1], Tensor) else args[1], device=_META)
            return self._resize(args[0], _NewTensor(resized.shape, resized.stride(), args[0].dtype))
        return self._compute_from_values(operator, args, kwargs)

    def create_tensor(self, shape: Any, strides: Any, dtype: torch.dtype, device: torch.device) -> FakeTensor:
        tensor = create_fake_tensor(shape, strides, dtype, device)
        self._log.track_tensor(tensor, device)
        return tensor

    def _compute(self, operator: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        tensors: list[Tensor] = []
        key = (operator, _build_key(args, tensors), _build_key(kwargs.items(), tensors) if kwargs else None)
        signature = self._signatures.get(key)
        if signature is None:
            target = kwargs.get("device") or _CPU
            if all(map(is_host_tensor, tensors)) and target.type != "cuda" and not _is_large_factory(tensors, args):
                return operator(*args, **(kwargs | {"pin_memory": False} if "pin_memory" in kwargs else kwargs))
            if target.type == "meta" or any(tensor.is_meta for tensor in tensors):
                return operator(*map_tensors(_to_meta, args), **map_tensors(_to_meta, kwargs))
            if operator is aten._to_copy.default and kwargs.get("device") == _CPU and args[0].is_cuda:
                return self._copy_to_host(args[0], kwargs)
            signature = self._signatures[key] = self._infer_signature(operator, args, kwargs, tensors)
        self._operator_count += 1
        if self._operator_count > _MAX_OPERATOR_COUNT:
            raise SimulationError(f"the step runs more than {_MAX_OPERATOR_COUNT:,} operators")
        outputs, device, cost, has_integral_output = signature
        if self.get_backward_layer and (node_number := private.get_current_node_number()) is not None:
            self._log.layer = self.get_backward_layer(node_number)
            if operator is aten.add.Tensor and _is_gradient_accumulation(args, outputs):
                result = create_fake_tensor(outputs.shape, outputs.strides, outputs.dtype, device)
                self._log.transfer_request(args[0], result)
                return result
        if type(outputs) is _NewTensor:
            result = self.create_tensor(*outputs, device)
        else:
            result = self._create_outputs(outputs, device, tensors)
        if cost is not KernelModel.NO_COST and device == self._log.device:
            self._apply_cost(cost)
        if has_integral_output:
            self.values.propagate(operator, args, kwargs, list(iter_tensors(result)))
        return result

    def _create_outputs(self, outputs: Any, device: torch.device, tensors: list[Tensor]) -> Any:
        if type(outputs) is _NewTensor:
            return self.create_tensor(*outputs, device)
        if type(outputs) is _Input:
            tensor = tensors[outputs.tensor_index]
            return self._resize(tensor, outputs.resized) if outputs.resized else tensor
        if isinstance(outputs, list | tuple):
            return type(outputs)([self._create_outputs(output, device, tensors) for output in outputs])
        return outputs

    def _apply_cost(self, cost: KernelCost) -> None:
        self.flop_count += cost.flop_count
        self.cudnn_margin_bytes = max(self.cudnn_margin_bytes, cost.cudnn_margin_bytes)
        self._log.add_scratch(cost.scratch_bytes)
        # A persistent workspace exists once for each thread, and the backward pass has its own thread.
        key = (cost.persistent_workspace_bytes, self.get_backward_layer is not None)
        if key[0] and key not in self._workspace_keys:
            self._workspace_keys.add(key)
            if self._kernels.needs_persistent_workspace(is_backward=key[1]):
                self._log.allocate(key[0])

    def _infer_signature(self, operator: Any, args: Any, kwargs: dict[str, Any], tensors: list[Tensor]) -> _Signature:
        if any(type(tensor) is not FakeTensor and tensor.is_cuda and tensor.requires_grad for tensor in tensors):
            raise SimulationError("the step uses a trainable tensor that is not reachable from its variables")
        if operator.overloadpacket is aten._cudnn_init_dropout_state:  # C++ would cache it for the next real step
            raise SimulationError("it calls cuDNN's RNN directly")
        meta_args, meta_kwargs = map_tensors(_to_meta, args), map_tensors(_to_meta, kwargs)
        meta_inputs = list(iter_tensors((meta_args, meta_kwargs)))
        index_by_id = {id(tensor): index for index, tensor in enumerate(meta_inputs)}
        device = kwargs.get("device") or next((tensor.device for tensor in tensors if tensor.is_cuda), _CPU)
        if device.type == "cuda" and device.index is None:
            device = torch.device("cuda", torch.cuda.current_device())
        if "device" in kwargs:
            meta_kwargs["device"] = _META
        meta_kwargs.pop("pin_memory", None)
        try:
            # An operator with no result, such as an in-place foreach operator, needs no meta kernel.
            has_result = bool(private.get_operator_schema(operator).returns)
            result = self._kernels.run_meta_kernel(operator, meta_args, meta_kwargs) if has_result else None
        except NotImplementedError as error:
            raise SimulationError(f"the operator {operator} has no meta kernel") from error

        def describe_output(output: Tensor) -> _NewTensor | _Input:
            layout = _NewTensor(output.shape, output.stride(), output.dtype)
            if (index := index_by_id.get(id(output))) is None:
                return layout
            return _Input(index, None if tensors[index].shape == output.shape else layout)

        return _Signature(
            map_tensors(describe_output, result),
            device,
            self._kernels.get_cost(operator, meta_args, meta_kwargs, result),
            any(is_integral(output.dtype) for output in iter_tensors(result)),
        )

    def _resize(self, tensor: Tensor, layout: _NewTensor) -> Tensor:
        with private.disable_torch_dispatch():
            storage = self.create_tensor(*layout, tensor.device).untyped_storage()
            return tensor.set_(storage, 0, layout.shape, layout.strides)

    def _copy_to_host(self, tensor: Tensor, kwargs: dict[str, Any]) -> Tensor:
        dtype, value = kwargs.get("dtype") or tensor.dtype, self.values.get_value(tensor)
        if is_integral(tensor.dtype) and not self.values.is_known(tensor):
            self._on_unknown_value()
        if value is not None:
            return value.to(dtype, copy=True)
        if _is_large_factory([], [tensor.shape]):
            return self.create_tensor(tensor.shape, torch.empty(tensor.shape, device=_META).stride(), dtype, _CPU)
        return torch.zeros(tensor.shape, dtype=dtype)

    def _compute_from_values(self, operator: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        values = self.values
        if operator is aten.index.Tensor:
            indexes = [part for index in args[1] for part in self._expand_mask(index)]
            return self._compute(operator, (args[0], indexes), kwargs)
        if kwargs.get("output_size") is not None or operator.overloadpacket is aten._ctc_loss:
            return self._compute(operator, args, kwargs)
        inputs, is_scalar = list(iter_tensors(args)), torch.Tag.data_dependent_output in operator.tags
        is_known = all(map(values.is_known, inputs))
        if not is_known:
            self._on_unknown_value()
        # An unknown mask selects every element, which is an upper bound.
        result = values.call_operator(operator, args, kwargs, lambda tensor: values.assume_value(tensor, not is_scalar))
        if type(result) is bool and is_known:
            self.has_read_condition = True
            return result and not self.reads_conditions_as_false

        def upload(host_tensor: Tensor) -> Tensor:
            tensor = self.create_tensor(host_tensor.shape, host_tensor.stride(), host_tensor.dtype, inputs[0].device)
            values.store_result(tensor, host_tensor, is_assumed=not is_known)
            return tensor

        return map_tensors(upload, result)

    def _expand_mask(self, index: Tensor | None) -> list[Tensor | None]:
        if index is None or index.dtype not in (torch.bool, torch.uint8):
            return [index]
        with self:
            return list(index.nonzero().unbind(1))


def _build_key(values: Any, tensors: list[Tensor]) -> tuple[Any, ...]:
    """Return the metadata of `values` as a hashable key, and append their tensors to `tensors`."""
    key: list[Any] = []
    for value in values:
        kind = type(value)
        if kind is FakeTensor:
            tensors.append(value)
            key += (value.shape, value.stride(), value.dtype, value.get_device())
        elif kind is list or kind is tuple:
            key.append(_build_key(value, tensors))
        elif isinstance(value, Tensor):
            tensors.append(value)
            key += (value.shape, value.stride(), value.dtype, value.device, value.requires_grad)
        else:
            key += (kind, value)  # 1, 1.0 and True are equal, but promote differently
    return tuple(key)


def _as_fake_tensor(tensor: Tensor) -> Tensor:
    return tensor if type(tensor) is FakeTensor else private.make_subclass(FakeTensor, tensor)


def _to_meta(tensor: Tensor) -> Tensor:
    return torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device=_META)


def _is_large_factory(tensors: list[Tensor], args: Any) -> bool:
    """Whether an operator with no tensor input would create more than 2**20 elements in host memory."""
    shape = None if tensors else next((value for value in args if isinstance(value, list | torch.Size)), None)
    return shape is not None and torch.Size(shape).numel() > 1 << 20


def _is_gradient_accumulation(args: Any, output: _NewTensor) -> bool:
    """Autograd adds a second gradient to the first in place, except while a dispatch mode is active."""
    first, second = args[:2]
    return (
        not torch.is_grad_enabled()
        and type(first) is FakeTensor
        and type(second) is FakeTensor
        and (first.shape, first.stride(), first.dtype) == output
        and private.get_storage_id(first) != private.get_storage_id(second)
        and private.get_storage_use_count(first) == 1
        and private.get_tensor_use_count(first) <= 3
        and sys._getframe(3).f_code.co_name != "backward"
    )
