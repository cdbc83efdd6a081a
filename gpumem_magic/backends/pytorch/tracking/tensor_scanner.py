"""Finds the addresses of weights, gradients, optimizer state and inputs. It keeps no tensor alive."""

import threading
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import chain, islice
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor
from torch.nn import Module, Parameter
from torch.optim import Optimizer

from gpumem_magic.backends.pytorch import private
from gpumem_magic.backends.pytorch.private import get_local_tensor, get_parameter_dict, get_storage_address
from gpumem_magic.backends.pytorch.tracking.annotation_log import OwnershipMap
from gpumem_magic.backends.pytorch.tracking.gradient_access import GradientFilter, GradientOwners
from gpumem_magic.backends.pytorch.tracking.keras_adapter import (
    KerasOptimizerView,
    get_keras_optimizer_classes,
    get_own_parameters,
)
from gpumem_magic.backends.pytorch.tracking.module_namer import ModuleNamer
from gpumem_magic.backends.pytorch.tracking.module_tree import list_parameters
from gpumem_magic.builder.spans import CATEGORY_COUNT, VARIABLE_OWNERSHIP, OptimizerParameters, encode_ownership
from gpumem_magic.capture.signals import is_from_signal_handler
from gpumem_magic.capture.variables import find_instances
from gpumem_magic.trace.model import NO_LAYER, Category

type OwnedTensor = tuple[Tensor, int]  # a tensor and its ownership

_DDP_BUCKETS_NAME, _FSDP_SHARD_NAME = "(DDP buckets)", "(FSDP shard)"
_MAX_CONTAINER_ITEMS = 64
_MAX_RESCAN_INTERVAL = 100  # steps
_GRADIENTS = int(Category.GRADIENTS)


@dataclass
class _RescanSchedule:
    """Weights and optimizer state rarely move, so the interval between scans grows while they are unchanged."""

    _persistent_ownership: OwnershipMap | None = None
    _interval: int = 0
    _remaining_skips: int = 0

    def is_due(self) -> bool:
        self._remaining_skips -= 1
        return self._remaining_skips < 0

    def record_scan(self, owned_tensors: list[OwnedTensor]) -> OwnershipMap:
        ownership = map_ownership(owned_tensors)
        persistent = {address: owner for address, owner in ownership.items() if owner % CATEGORY_COUNT != _GRADIENTS}
        is_unchanged, self._persistent_ownership = persistent == self._persistent_ownership, persistent
        self._interval = min(_MAX_RESCAN_INTERVAL, 4 * self._interval + 8) if is_unchanged else 0
        self._remaining_skips = self._interval
        return ownership


@dataclass
class _OptimizerSchedule(_RescanSchedule):
    parameters: OptimizerParameters | None = None
    state_count: int = -1  # len(optimizer.state) at the last scan


class TensorScanner:
    def __init__(self, namer: ModuleNamer) -> None:
        self._namer = namer
        self._layer_by_parameter_id: dict[int, int] = {}
        self._weight_schedule = _RescanSchedule()
        self._optimizer_schedules: WeakKeyDictionary[Optimizer, _OptimizerSchedule] = WeakKeyDictionary()
        self._gradient_owners = GradientOwners()
        self._thread_id = threading.get_ident()

    def record_training_thread(self, owner: Module | Optimizer) -> None:
        """Record that the calling thread runs a model with gradients, or steps an optimizer."""
        if isinstance(owner, Module):
            self._gradient_owners.record_use(owner, list_parameters)
        else:
            self._gradient_owners.record_use(owner, _iter_optimizer_parameters)

    def scan_variables(self, variables: list[tuple[str, Any]]) -> list[OwnedTensor]:
        """Name the modules that are reachable from `variables`, and return every reachable tensor."""
        keras_classes = get_keras_optimizer_classes()
        instances = list(find_instances(variables, (Module, Optimizer, Tensor, *keras_classes)))
        self._namer.name_modules([(path, value) for path, value in instances if issubclass(type(value), Module)])
        optimizers = [value for _, value in instances if issubclass(type(value), Optimizer)]
        if keras_classes:
            optimizers += [
                KerasOptimizerView.from_optimizer(candidate)
                for _, value in instances
                for candidate in (value, getattr(value, "__dict__", {}).get("optimizer"))
                if issubclass(type(candidate), keras_classes)
            ]
        for optimizer in optimizers:
            self._optimizer_schedules.setdefault(optimizer, _OptimizerSchedule())
        optimized_ids = set(map(id, chain.from_iterable(map(_iter_optimizer_parameters, optimizers))))
        can_read_gradient = self._gradient_owners.create_filter()
        weights, other_tensors = self.scan_modules(can_read_gradient), []
        has_modules, visited_ids = bool(weights), {id(tensor) for tensor, _ in weights}
        with private.disable_subclass_torch_function():
            for path, value in instances:
                if issubclass(type(value), Tensor) and id(value) not in visited_ids:
                    visited_ids.add(id(value))
                    # If there is a model, a plain tensor that requires a gradient is more likely its input.
                    is_weight = isinstance(value, Parameter) or id(value) in optimized_ids or not has_modules
                    if is_weight and value.requires_grad and value.is_leaf:
                        layer = self._namer.table.intern_layer(path, "Tensor")
                        weights += self._scan_parameter(value, layer, can_read_gradient)
                    else:
                        other_tensors.append((value, VARIABLE_OWNERSHIP))
        states = (self._scan_optimizer(optimizer, can_read_gradient) for optimizer in optimizers)
        return [*other_tensors, *weights, *chain.from_iterable(states)]

    def scan_modules(self, can_read_gradient: GradientFilter | None = None) -> list[OwnedTensor]:
        can_read_gradient = can_read_gradient or self._gradient_owners.create_filter()
        owned_tensors: list[OwnedTensor] = []
        for module, layer in self._namer.iter_modules_with_weights():
            for parameter in get_own_parameters(module):
                if parameter is not None:
                    owned_tensors += self._scan_parameter(parameter, layer, can_read_gradient)
            if buffers := private.get_buffer_dict(module):
                ownership = encode_ownership(layer, Category.PARAMETERS)
                owned_tensors += [(buffer, ownership) for buffer in buffers.values() if buffer is not None]
        return [*owned_tensors, *self._scan_flat_buffers(can_read_gradient)]

    def scan_after_backward(self) -> OwnershipMap:
        """Gradients are reallocated at every step, so they are scanned every time, and weights only when due."""
        if self._weight_schedule.is_due():
            return self._weight_schedule.record_scan(self.scan_modules())
        unsafe_ids = self._gradient_owners.get_unsafe_ids()
        # This runs for every weight at every step, so it avoids function calls.
        gradients = [
            (gradient if type(gradient) is Tensor else get_local_tensor(gradient), layer * CATEGORY_COUNT + _GRADIENTS)
            for module, layer in self._namer.iter_modules_with_weights()
            for parameter in get_parameter_dict(module).values() or get_own_parameters(module)
            if parameter is not None and (type(parameter) is Parameter or parameter.is_leaf)
            if id(parameter) not in unsafe_ids and (gradient := parameter.grad) is not None
        ]
        return map_ownership(chain(gradients, self._scan_flat_buffers()))

    def scan_after_step(self, optimizer: Optimizer) -> OwnershipMap:
        schedule = self._optimizer_schedules.setdefault(optimizer, _OptimizerSchedule())
        if schedule.state_count == len(optimizer.state) and not schedule.is_due():
            return {}
        schedule.state_count = len(optimizer.state)
        return schedule.record_scan(self._scan_optimizer(optimizer, self._gradient_owners.create_filter()))

    def get_parameter_layers(self, values: Iterable[Any]) -> tuple[int | None, ...]:
        """The layer is None for a parameter that no scan has found, and NO_LAYER for any other type of value."""
        layers = self._layer_by_parameter_id
        return tuple(layers.get(id(value)) if isinstance(value, Parameter) else NO_LAYER for value in values)

    def get_last_layers(self) -> dict[int, int]:
        """Map each parameter's id to the last layer that has it. Only for a tied weight is that not its owner."""
        modules = reversed(list(self._namer.iter_modules_with_weights()))
        return {id(parameter): layer for module, layer in modules for parameter in get_own_parameters(module)}

    def find_optimizer(self, parameter: Tensor) -> Optimizer | None:
        for optimizer in self._optimizer_schedules:
            if id(parameter) in map(id, _iter_optimizer_parameters(optimizer)):
                return optimizer
        return None

    def get_stepped_parameters(self, optimizer: Optimizer) -> OptimizerParameters:
        schedule = self._optimizer_schedules.setdefault(optimizer, _OptimizerSchedule())
        if schedule.parameters is None or schedule.state_count != len(optimizer.state):
            layers_by_size: dict[int, list[int]] = defaultdict(list)
            trainable = [parameter for parameter in _iter_optimizer_parameters(optimizer) if parameter.requires_grad]
            # With a closure, as in Lightning, the gradients do not exist yet.
            for parameter in [parameter for parameter in trainable if parameter.grad is not None] or trainable:
                layer = self._layer_by_parameter_id.get(id(parameter), NO_LAYER)
                layers_by_size[get_local_tensor(parameter).numel() * parameter.element_size()].append(layer)
            schedule.parameters = OptimizerParameters(layers_by_size)
        return schedule.parameters

    def _scan_optimizer(self, optimizer: Optimizer, can_read_gradient: GradientFilter) -> list[OwnedTensor]:
        owned_tensors: list[OwnedTensor] = []
        accumulator_ids = vars(optimizer).get("accumulator_ids", ())
        for parameter in _iter_optimizer_parameters(optimizer):
            layer = self._layer_by_parameter_id.get(id(parameter), NO_LAYER)
            for tensor in iter_tensors(optimizer.state.get(parameter)):
                category = Category.GRADIENTS if id(tensor) in accumulator_ids else Category.OPTIMIZER
                owned_tensors.append((get_local_tensor(tensor), encode_ownership(layer, category)))
            owned_tensors += self._scan_parameter(parameter, layer, can_read_gradient)
        return [*owned_tensors, *self._scan_flat_buffers(can_read_gradient)]

    def _scan_flat_buffers(self, can_read_gradient: GradientFilter | None = None) -> Iterator[OwnedTensor]:
        """These must be listed last, because the weights or gradients of many layers can be views of one of them."""
        for wrapper, path in self._namer.iter_flat_buffer_wrappers():
            if (flat_parameter := private.get_flat_parameter(wrapper)) is not None:
                layer = self._namer.table.intern_layer(f"{path}.{_FSDP_SHARD_NAME}", "FlatParameter")
                can_read_gradient = can_read_gradient or self._gradient_owners.create_filter()
                yield from self._scan_parameter(flat_parameter, layer, can_read_gradient)
            elif threading.get_ident() == self._thread_id:  # a thread blocked in backward holds the reducer's lock
                for bucket in private.get_gradient_buckets(wrapper):
                    layer = self._namer.table.intern_layer(f"{path}.{_DDP_BUCKETS_NAME}", "GradBucket")
                    yield bucket, encode_ownership(layer, _GRADIENTS)

    def _scan_parameter(self, parameter: Tensor, layer: int, can_read_gradient: GradientFilter) -> list[OwnedTensor]:
        self._layer_by_parameter_id[id(parameter)] = layer
        owned_tensors = [(get_local_tensor(parameter), encode_ownership(layer, Category.PARAMETERS))]
        if parameter.is_leaf and can_read_gradient(id(parameter)) and (gradient := parameter.grad) is not None:
            owned_tensors.append((get_local_tensor(gradient), encode_ownership(layer, _GRADIENTS)))
        return owned_tensors


def map_ownership(owned_tensors: Iterable[OwnedTensor]) -> OwnershipMap:
    """Of tensors that share a storage, the last one determines its ownership."""
    ownership_by_address: OwnershipMap = {}
    for tensor, ownership in owned_tensors:
        try:
            ownership_by_address[get_storage_address(tensor)] = ownership
        except RuntimeError as error:  # the tensor has no storage of its own
            if is_from_signal_handler(error):
                raise
            if type(tensor) is Tensor and tensor.layout is torch.sparse_coo:
                for method_name in private.SPARSE_COO_PART_METHODS:
                    ownership_by_address[get_storage_address(getattr(tensor, method_name)())] = ownership
    return ownership_by_address


def filter_model_tensors(owned_tensors: Iterable[OwnedTensor]) -> Iterator[Tensor]:
    """Yield weights, gradients and optimizer state. Other tensors, such as a dataset, may stay on the host."""
    return (tensor for tensor, ownership in owned_tensors if ownership != VARIABLE_OWNERSHIP)


def iter_tensors(value: Any, depth: int = 3) -> Iterator[Tensor]:
    """Yield the tensors in a call's arguments or result, up to `depth` containers deep."""
    if isinstance(value, Tensor):
        yield value
    elif depth and isinstance(value, tuple | list | dict):
        for item in islice(dict.values(value) if isinstance(value, dict) else value, _MAX_CONTAINER_ITEMS):
            if isinstance(item, Tensor):
                yield item
            elif item is not None:
                yield from iter_tensors(item, depth - 1)


def _iter_optimizer_parameters(optimizer: Optimizer) -> Iterator[Tensor]:
    return chain.from_iterable(group["params"] for group in vars(optimizer).get("param_groups", ()))
