"""The objects in one file, each with its kind, whatever kind of list they came in."""

import gzip
import io
from collections.abc import Callable, Iterator
from functools import reduce
from typing import Any, TypeAlias

import msgspec
from msgspec import inspect

from ipamgc.core.symptoms import SHAPES
from ipamgc.datastore.decoders.codecs import CODECS, READ_ANNOTATIONS
from ipamgc.dumps import limits
from ipamgc.dumps.files import Text
from ipamgc.dumps.limits import DumpError
from ipamgc.dumps.parsers import Piece, json_pieces, yaml_pieces
from ipamgc.kube.client import Body

# The keys to keep of a mapping, or of each mapping in a list. None keeps a value whole.
Fields: TypeAlias = "dict[str, Fields] | None"

MAX_WAITING_BYTES = 64 << 20


def _union(first: Fields, second: Fields) -> Fields:
    if first is None or second is None:
        return None
    return first | second | {key: _union(first[key], second[key]) for key in first.keys() & second}


def _fields(shape: inspect.Type) -> Fields:
    match shape:
        case inspect.StructType() | inspect.TypedDictType():
            return {
                field.encode_name: dict.fromkeys(sorted(READ_ANNOTATIONS))
                if field.encode_name == "annotations" and _fields(field.type) is None
                else _fields(field.type)
                for field in shape.fields
                # They name a pod's environment variables, and only a write needs them.
                if field.encode_name != "managedFields"
            }
        case inspect.CollectionType():
            return _fields(shape.item_type)
        case inspect.UnionType():
            members = [member for member in shape.types if not isinstance(member, inspect.NoneType)]
            return reduce(_union, map(_fields, members))
        case _:
            return None


FIELDS = {kind: _fields(inspect.type_info(codec.shape)) for kind, codec in CODECS.items()}
SYMPTOM_FIELDS = {kind: _fields(inspect.type_info(shape)) for kind, shape in SHAPES.items()}
FIELDS_OF_ANY_KIND = reduce(_union, [*FIELDS.values(), *SYMPTOM_FIELDS.values()])


def only(fields: Fields, value: Any) -> Any:
    if fields is not None and isinstance(value, list):
        return [only(fields, item) for item in value]
    if fields is not None and isinstance(value, dict):
        return {key: only(inner, value[key]) for key, inner in fields.items() if key in value}
    return value


class _Waiting:
    """A typed list's items name no kind, and with sorted keys the list's comes after them."""

    def __init__(self, name: str) -> None:
        self._name, self._held = name, io.BytesIO()
        self._writer = gzip.GzipFile(fileobj=self._held, mode="wb", compresslevel=1)

    def add(self, item: Body) -> None:
        self._writer.write(msgspec.json.encode(only(FIELDS_OF_ANY_KIND, item)) + b"\n")
        if self._held.tell() > MAX_WAITING_BYTES:
            raise DumpError(
                f"{self._name}: its items come before the list's kind, and are over the limit of "
                f"{MAX_WAITING_BYTES >> 20} MiB for those: save it with `kubectl get`"
            )

    def __iter__(self) -> Iterator[Body]:
        self._writer.close()
        self._held.seek(0)
        return map(msgspec.json.decode, gzip.GzipFile(fileobj=self._held, mode="rb"))


def objects(text: Text, count: Callable[[], None]) -> Iterator[Body]:
    """Every object, and after its items each list. `count` is called as each is parsed."""
    waiting, empty = None, True
    try:
        for value, is_item, document in _pieces(text):
            count()
            empty = empty and not value
            if not isinstance(value, dict):
                raise DumpError(f"{text.name}: an item of this list is not an object")
            if is_item and not (value.get("kind") or document.get("kind")):
                if "metadata" in value:
                    waiting = waiting or _Waiting(text.name)
                    waiting.add(value)
                continue
            if not is_item:
                yield from (_of_list(document, item) for item in waiting or ())
                waiting = None
            yield from _flatten(_of_list(document, value) if is_item else value, count)
    except RecursionError:
        raise DumpError(f"{text.name}: {limits.TOO_DEEP}") from None
    except UnicodeError:
        raise DumpError(f"{text.name}: a \\u escape in it is out of range") from None
    if empty:
        raise DumpError(f"{text.name}: it is empty: did kubectl fail? Save it again, or remove it")


def _pieces(text: Text) -> Iterator[Piece]:
    """One behind the parser, so that a cut is blamed and not the object that it went through."""
    held: list[Piece] = []
    for piece in (json_pieces if text.is_json else yaml_pieces)(text):
        if piece.key is None:
            _refuse_broken(text, piece.document)
        yield from held
        held = [piece]
    yield from held


def _refuse_broken(text: Text, document: Body) -> None:
    kind = str(document.get("kind"))
    if kind == "Status" and document.get("status") != "Success":
        said = [str(document[key]) for key in ("code", "reason", "message") if key in document]
        raise DumpError(f"{text.name}: it is the API server's refusal: {' '.join(said):.300}")
    # Unlike JSON, YAML that is cut short is mostly still valid.
    if not text.is_json and {"apiVersion", "items"} <= document.keys() and kind[-4:] != "List":
        raise DumpError(
            f"{text.name}: it was cut short: kubectl ends a YAML list with a `kind: List` line"
        )


def _of_list(document: Body, item: Body) -> Body:
    if item.get("kind"):
        return item
    kind = str(document.get("kind", "")).removesuffix("List")
    return {**item, "apiVersion": document.get("apiVersion", "v1"), "kind": kind}


def _flatten(value: Body, count: Callable[[], None]) -> Iterator[Body]:
    """A list inside a list, as `jq --slurp` makes."""
    if str(value.get("kind")).endswith("List") and isinstance(value.get("items"), list):
        for item in value["items"]:
            count()
            if isinstance(item, dict):
                yield from _flatten(_of_list(value, item), count)
    yield value
