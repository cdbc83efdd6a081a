"""Finds each variable's layer and category. Runs no op, because reading a variable for its address can copy it."""

import sys
import time
import weakref
from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import tensorflow as tf

from gpumem_magic.backends.keras_introspection import (
    get_gradient_accumulators,
    get_own_weights,
    get_slot_variables,
    match_slots_to_owners,
)
from gpumem_magic.backends.tensorflow import private
from gpumem_magic.backends.tensorflow.layer_namer import LayerNamer
from gpumem_magic.builder.sources import is_user_class, iter_user_frames
from gpumem_magic.builder.spans import OptimizerParameters, encode_ownership
from gpumem_magic.capture.variables import collect_variables, find_instances
from gpumem_magic.trace.model import NEVER_FREED, NO_LAYER, Category

type _CachedParameters = tuple[list[int], OptimizerParameters]  # with the ids of the weights


@dataclass(eq=False)
class VariableRecord:
    """Matched with a block by size. `layer` can change later, because a model is built before it is named."""

    index: int
    device: str  # such as "GPU:0"; empty if the runtime chooses
    size_bytes: int
    layer: int = NO_LAYER
    category: Category = Category.PARAMETERS
    deleted_at_us: int = NEVER_FREED
    accumulated_layer: int | None = None  # for a gradient accumulator, the gradients' layer or NO_LAYER

    @property
    def owner_layer(self) -> int:
        return self.accumulated_layer or self.layer

    @property
    def ownership(self) -> int:
        category = self.category if self.accumulated_layer is None else Category.GRADIENTS
        return encode_ownership(self.owner_layer, category)


class VariableScanner:
    def __init__(self, namer: LayerNamer, namespace: Mapping[str, Any]) -> None:
        self.namer = namer
        self.records: list[VariableRecord] = []
        self.needs_scan = True  # variables were created since the last scan
        self.optimizers: weakref.WeakSet[Any] = weakref.WeakSet()
        self._namespace = namespace
        self._parameters_by_optimizer: weakref.WeakKeyDictionary[Any, _CachedParameters] = weakref.WeakKeyDictionary()
        self._live_variables: dict[int, tuple[VariableRecord, weakref.ref[Any]]] = {}  # by id

    def get_live_records(self) -> list[VariableRecord]:
        return [record for record, _ in list(self._live_variables.values())]

    def get_records(self, variable: Any) -> list[VariableRecord]:
        """Return one record per replica of `variable`."""
        return [
            self._intern_record(resource, private.shorten_device_name(resource.device))
            for resource in private.iter_resource_variables(variable)
        ]

    def find_records_by_handle(self, tensors: Iterable[Any]) -> list[VariableRecord | None]:
        """For each tensor, return the record of the variable whose handle it is, or None."""
        live_variables = list(self._live_variables.values())
        record_by_handle_id = {id(private.get_handle(reference())): record for record, reference in live_variables}
        return [record_by_handle_id.get(id(tensor)) for tensor in tensors]

    def register_variable(self, variable: Any) -> list[VariableRecord]:
        self.needs_scan = True
        return self.get_records(variable)

    def scan_variables(self, extra_roots: Iterable[tuple[str, Any]] = ()) -> None:
        """Name the models in the user's Python variables, and set the owner of every reachable weight and slot."""
        self.needs_scan = False
        self._parameters_by_optimizer.clear()
        layer_classes = private.get_layer_classes()
        optimizer_classes = private.get_imported_classes(private.OPTIMIZER_STEPS)
        all_classes = (*layer_classes, *optimizer_classes, *private.get_variable_classes())
        roots = [*collect_variables(iter_user_frames(sys._getframe()), self._namespace), *extra_roots]
        instances = list(find_instances(roots, all_classes))
        self.namer.name_layers([(path, value) for path, value in instances if issubclass(type(value), layer_classes)])

        weights: dict[int, tuple[Any, int]] = {}  # id -> (weight, layer index)
        for layer, named_layer in reversed(list(self.namer.iter_live_layers())):  # the first layer owns a shared weight
            weights |= {id(weight): (weight, named_layer.index) for weight in get_own_weights(layer)}
            # A compiled model holds its optimizer in an attribute, as does one with a custom training step.
            self.optimizers |= {value for value in vars(layer).values() if issubclass(type(value), optimizer_classes)}
            if is_user_class(type(layer)):  # Keras 3 does not list the plain tf.Variables of a layer
                attributes = [
                    (f"{named_layer.path}.{name}", value) for name, value in vars(layer).items() if name[0] != "_"
                ]
                nested = find_instances(attributes, all_classes)
                instances += [(path, value) for path, value in nested if issubclass(type(value), tf.Variable)]
        owned_records = {record for weight, layer in weights.values() for record in self._set_owner(weight, layer)}

        self.optimizers |= {value for _, value in instances if issubclass(type(value), optimizer_classes)}
        optimizers = list(self.optimizers)
        slots = [slot for optimizer in optimizers for slot in get_slot_variables(optimizer)]
        owned_records |= {record for slot in slots for record in self.get_records(slot)}
        for path, value in instances:  # any other variable is a layer of its own
            is_variable = not issubclass(type(value), layer_classes + optimizer_classes)
            if is_variable and (records := set(self.get_records(value)) - owned_records):
                weights[id(value)] = (value, self.namer.table.intern_layer(path, "Variable"))
                owned_records |= records
                self._set_owner(*weights[id(value)], Category.PARAMETERS if value.trainable else Category.OTHER)
        accumulator_ids = {id(slot) for optimizer in optimizers for slot in get_gradient_accumulators(optimizer)}
        for slot, layer in match_slots_to_owners(slots, weights.values(), NO_LAYER):
            self._set_owner(slot, layer, Category.GRADIENTS if id(slot) in accumulator_ids else Category.OPTIMIZER)

    def scan_graph(self, graph: Any) -> dict[str, VariableRecord]:
        """Return the records of a `tf.compat.v1` graph by op name. A slot's name scope is the name of its weight."""
        variables = [*graph.get_collection("variables"), *graph.get_collection("local_variables")]
        trainable_names = {variable.op.name for variable in variables if variable.trainable}
        scopes, records = [], []
        for variable in variables:
            scope_name = variable.op.name.rpartition("/")[0]
            is_slot = scope_name in trainable_names and not variable.trainable
            scopes.append(tuple(scope_name.split("/")[: -1 if is_slot else None]))
            records.append(self._intern_record(variable, ""))
            records[-1].category = Category.OPTIMIZER if is_slot else Category.PARAMETERS
        layer_by_scope = self.namer.resolve_scopes(scopes)
        for record, scope in zip(records, scopes, strict=True):
            record.layer = layer_by_scope[scope]
        return {variable.op.name: record for variable, record in zip(variables, records, strict=True)}

    def get_optimizer_parameters(self, optimizer: Any, weights: list[Any]) -> OptimizerParameters:
        """Return the same object while `weights` is unchanged, so that the steps' spans compare equal."""
        cache, weight_ids = self._parameters_by_optimizer, list(map(id, weights))
        if optimizer not in cache or cache[optimizer][0] != weight_ids:
            layers_by_size = defaultdict(list)
            for weight in weights:
                for record in self.get_records(weight):
                    layers_by_size[record.size_bytes].append(record.layer)
            cache[optimizer] = (weight_ids, OptimizerParameters(layers_by_size))
        return cache[optimizer][1]

    def _set_owner(self, variable: Any, layer: int, category: Category = Category.PARAMETERS) -> list[VariableRecord]:
        records = self.get_records(variable)
        for record in records:
            record.layer, record.category = layer, category
        return records

    def _intern_record(self, resource: Any, device: str) -> VariableRecord:
        resource_id = id(resource)
        if resource_id not in self._live_variables:
            size_bytes = (resource.shape.num_elements() or 0) * resource.dtype.base_dtype.size
            record = VariableRecord(len(self.records), device, size_bytes)

            def record_deletion(_reference: object) -> None:
                record.deleted_at_us = time.time_ns() // 1000
                self._live_variables.pop(resource_id, None)

            self.records.append(record)
            self._live_variables[resource_id] = (record, weakref.ref(resource, record_deletion))
        return self._live_variables[resource_id][0]
