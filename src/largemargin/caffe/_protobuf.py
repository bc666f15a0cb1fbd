"""Makes protobuf message classes from nested dicts, so that the schema needs no compiler.

A dict maps each field's name to one of these:

    3, 0.5, True, "text", b""   a scalar of that type, with that default
    {...}                       a message
    Choice(...)                 an enum
    [field]                     a repeated field
    Numbered(7, field)          a field with the number it has in binary files
    Only(False)                 a scalar that Caffe has, and that we honour at this value alone
"""

from dataclasses import dataclass
from typing import Any

from google.protobuf import descriptor_pool, message_factory
from google.protobuf.descriptor_pb2 import DescriptorProto, FileDescriptorProto
from google.protobuf.descriptor_pb2 import FieldDescriptorProto as Field

Message = Any  # Its fields exist only at run time.

_SCALARS = {
    int: Field.TYPE_INT64,
    float: Field.TYPE_FLOAT,  # Caffe's settings are 32-bit, and its results depend on that.
    bool: Field.TYPE_BOOL,
    str: Field.TYPE_STRING,
    bytes: Field.TYPE_BYTES,
}


@dataclass(frozen=True)
class Choice:
    """An enum: its values' names, numbered from 0, and the number of the default."""

    names: str
    default: int = 0


@dataclass(frozen=True)
class Numbered:
    """A field of a binary file. Text files go by names alone."""

    number: int
    field: object


@dataclass(frozen=True)
class Only:
    """A setting that is supported only at its default, where it changes nothing."""

    default: object


def message_class(name: str, fields: dict[str, Any]) -> Any:
    """Return the class of a proto2 message with these fields."""
    file = FileDescriptorProto(name=f"{name}.proto", syntax="proto2")
    _describe(file.message_type.add(name=name), fields)
    pool = descriptor_pool.DescriptorPool()  # Our own, so that pycaffe can be imported beside us.
    pool.Add(file)
    return message_factory.GetMessageClass(pool.FindMessageTypeByName(name))


def choice(message: Message, field: str) -> str:
    """Return the name of an enum field's value."""
    values = message.DESCRIPTOR.fields_by_name[field].enum_type.values_by_number
    return values[getattr(message, field)].name


def _describe(message: DescriptorProto, fields: dict[str, Any]) -> None:
    for number, (name, kind) in enumerate(fields.items(), start=1):
        field = message.field.add(name=name, number=number, label=Field.LABEL_OPTIONAL)
        if isinstance(kind, Numbered):
            field.number, kind = kind.number, kind.field
        if isinstance(kind, Only):
            kind = kind.default
        if isinstance(kind, list):
            field.label, kind = Field.LABEL_REPEATED, kind[0]

        type_name = name.title().replace("_", "")
        if isinstance(kind, dict):
            field.type, field.type_name = Field.TYPE_MESSAGE, type_name
            _describe(message.nested_type.add(name=type_name), kind)
        elif isinstance(kind, Choice):
            field.type, field.type_name = Field.TYPE_ENUM, type_name
            enum = message.enum_type.add(name=type_name)
            for value, value_name in enumerate(kind.names.split()):
                enum.value.add(name=value_name, number=value)
            field.default_value = enum.value[kind.default].name
        else:
            field.type = _SCALARS[type(kind)]
            if kind:
                field.default_value = "true" if kind is True else str(kind)
