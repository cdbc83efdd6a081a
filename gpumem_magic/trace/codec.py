"""Converts the data model to JSON values and integer columns and back, under the keys of `schema.py`."""

import types
import typing
from collections.abc import Callable, Mapping
from dataclasses import fields
from typing import Any

import numpy as np

from gpumem_magic.trace.model import AllocatorInfo
from gpumem_magic.trace.schema import COLUMN_DEFAULTS, INLINE, KEYS
from gpumem_magic.trace.table import Column, Table


def encode_value(value: Any, path: str, columns: dict[str, Column]) -> Any:
    """A table becomes its row count, and its columns are added to `columns` by their paths."""
    if isinstance(value, list):
        return [encode_value(item, f"{path}/{index}", columns) for index, item in enumerate(value)]
    if type(value) not in KEYS:
        return value
    items = {key: getattr(value, name) for name, key in KEYS[type(value)].items()}
    if isinstance(value, Table):
        columns.update({f"{path}/{key}": column for key, column in items.items()})
        return len(value)
    encoded = {key: encode_value(item, f"{path}/{key}", columns) for key, item in items.items()}
    inlined = encoded.pop(INLINE, {})
    return encoded | inlined


def decode_value(value_type: Any, value: Any, path: str, columns: Mapping[str, Callable[[], Column]]) -> Any:
    """Build a `value_type` from JSON, ignoring unknown keys. Raise ValueError if `value` has another type."""
    origin, arguments = typing.get_origin(value_type), typing.get_args(value_type)
    if origin in (types.UnionType, typing.Union):
        return None if value is None else decode_value(arguments[0], value, path, columns)
    if origin is typing.Literal and value in arguments:
        return value
    if origin is list and isinstance(value, list):
        return [decode_value(arguments[0], item, f"{path}/{index}", columns) for index, item in enumerate(value)]
    if origin is dict and isinstance(value, dict):
        return {key: decode_value(arguments[1], item, path, columns) for key, item in value.items()}
    if origin is None and issubclass(value_type, Table):
        return _decode_table(value_type, value, path, columns)
    if value_type in KEYS and isinstance(value, dict):
        if value_type is AllocatorInfo:  # files of version 0.1 name only the framework
            value = {"allocator_kind": "bfc" if value.get("framework") == "tensorflow" else "caching"} | value
        value = value | {INLINE: value}
        present = [(field, key) for field in fields(value_type) if (key := KEYS[value_type][field.name]) in value]
        return value_type(
            **{field.name: decode_value(field.type, value[key], f"{path}/{key}", columns) for field, key in present}
        )
    if type(value) is value_type and (value_type is not int or abs(value) < 1 << 63):
        return value
    raise ValueError(f"unexpected value at {path}")


def _decode_table(
    value_type: type[Table], row_count: Any, path: str, columns: Mapping[str, Callable[[], Column]]
) -> Table:
    defaults = COLUMN_DEFAULTS.get(value_type, {})
    stored = {
        name: columns[f"{path}/{key}"]()
        for name, key in KEYS[value_type].items()
        if key not in defaults or f"{path}/{key}" in columns
    }
    if any(len(column) != row_count for column in stored.values()):
        raise ValueError(f"unexpected value at {path}")
    missing = {
        name: np.full(row_count, defaults[key], np.int64)
        for name, key in KEYS[value_type].items()
        if name not in stored
    }
    return value_type(**stored, **missing)
