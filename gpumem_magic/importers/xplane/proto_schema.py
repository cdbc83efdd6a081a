"""Builds protobuf message classes from a compact schema, so that reading needs no generated code from TensorFlow."""

from collections.abc import Callable
from functools import cache
from typing import Any

from google.protobuf import descriptor_pb2, descriptor_pool, message_factory


def compile_schema(schema: dict[str, list[str]]) -> Callable[[str], Any]:
    """Return a function from message name to class. A field is "NUMBER NAME TYPE", followed by * if it is repeated."""
    field = descriptor_pb2.FieldDescriptorProto
    file = descriptor_pb2.FileDescriptorProto(name="schema.proto")
    for message_name, declarations in schema.items():
        message = file.message_type.add(name=message_name)
        for number, field_name, type_name in map(str.split, declarations):
            label = field.LABEL_REPEATED if type_name.endswith("*") else field.LABEL_OPTIONAL
            type_name = type_name.rstrip("*")
            type_arguments = (
                {"type": "TYPE_MESSAGE", "type_name": f".{type_name}"}
                if type_name in schema
                else {"type": f"TYPE_{type_name.upper()}"}
            )
            message.field.add(name=field_name, number=int(number), label=label, **type_arguments)
    pool = descriptor_pool.DescriptorPool()
    pool.Add(file)
    return cache(lambda name: message_factory.GetMessageClass(pool.FindMessageTypeByName(name)))
