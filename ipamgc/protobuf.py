"""Protobuf messages declared in a few lines. Fields that are left out are never decoded."""

from types import UnionType
from typing import Any, get_args, get_origin, get_type_hints

from google.protobuf import descriptor_pb2, descriptor_pool, message_factory
from msgspec import Struct

_SCALARS = {
    "string": "TYPE_STRING",
    "bytes": "TYPE_BYTES",
    "bool": "TYPE_BOOL",
    "int": "TYPE_INT64",
}
_PLAIN = {str: "string", bool: "bool", int: "int", dict: "map"}
_MAP_ENTRY = {"key": (1, "string"), "value": (2, "bytes")}


def _describe(message: Any, fields: dict[str, tuple[int, str]]) -> None:
    for name, (number, declared) in fields.items():
        kind = declared.removeprefix("[]")
        label = "LABEL_REPEATED" if kind != declared or kind == "map" else "LABEL_OPTIONAL"
        if kind == "map":
            kind = f"{name.title()}Entry"
            _describe(message.nested_type.add(name=kind, options={"map_entry": True}), _MAP_ENTRY)
        of_type = {"type": _SCALARS[kind]} if kind in _SCALARS else {"type_name": kind}
        message.field.add(name=name, number=number, label=label, **of_type)


def declare(package: str, **messages: dict[str, tuple[int, str]]) -> dict[str, Any]:
    """Message classes by name.

    A field is (number, type). A type is a scalar, a message, `[]type`, or `map` (string to bytes).
    """
    file = descriptor_pb2.FileDescriptorProto(name=f"{package}.proto", package=package)
    for name, fields in messages.items():
        _describe(file.message_type.add(name=name), fields)
    classes = message_factory.GetMessages([file], descriptor_pool.DescriptorPool())
    return {name: classes[f"{package}.{name}"] for name in messages}


def message_like(shape: type[Struct]) -> Any:
    """The message with this struct's field names, so that one function can read either.

    Each field is `Annotated` with its number, after its type where that is not the same as in JSON.
    """
    messages: dict[str, dict[str, tuple[int, str]]] = {"Time": {"seconds": (1, "int")}}

    def type_of(hint: Any) -> str:
        if get_origin(hint) is UnionType:
            return type_of(get_args(hint)[0])
        if get_origin(hint) is list:
            return f"[]{type_of(get_args(hint)[0])}"
        if not (isinstance(hint, type) and issubclass(hint, Struct)):
            return _PLAIN[get_origin(hint) or hint]
        fields = messages[hint.__name__] = {}
        for name, annotated in get_type_hints(hint, include_extras=True).items():
            plain, *declared, number = get_args(annotated)
            fields[name] = number, declared[0] if declared else type_of(plain)
        return hint.__name__

    name = type_of(shape)
    return declare(name, **messages)[name]
