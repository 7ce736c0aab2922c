"""The envelopes of lists, watch events and errors, in JSON and in Kubernetes protobuf.

Objects stay raw bytes here. Anything that is not plainly the expected envelope is an error, so
that no error page or cut-off body can pass for an empty list.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import msgspec
from google.protobuf.message import DecodeError

from ipamgc.errors import ApiError, ReplyTooLargeError
from ipamgc.kube.resources import Resource
from ipamgc.protobuf import declare

JSON = "application/json"
PROTOBUF = "application/vnd.kubernetes.protobuf"

# etcd stores at most a few MiB an object, and the API server accepts 3 MiB.
MAX_EVENT_BYTES = 16 << 20
# A larger page is asked for again with fewer items.
MAX_REPLY_BYTES = 64 << 20

Raw = bytes | msgspec.Raw

_LONGEST_HEAD = 7
_ITEM_TAG = 2 << 3 | 2
_ITEMS_OPEN = b'"items":['
_MAGIC = b"k8s\0"
_PB = declare(
    "envelope",
    TypeMeta={"kind": (2, "string")},
    Unknown={"type": (1, "TypeMeta"), "raw": (2, "bytes")},
    ListMeta={"version": (2, "string"), "next": (3, "string"), "remaining": (4, "int")},
    List={"metadata": (1, "ListMeta"), "items": (2, "[]bytes")},
    # Unknown again, read in one step: each copy of a page costs more than parsing it.
    WrappedList={"type": (1, "TypeMeta"), "list": (2, "List")},
    ObjectMeta={"version": (6, "string")},
    Object={"metadata": (1, "ObjectMeta")},
    Extension={"raw": (1, "bytes")},
    Event={"type": (1, "string"), "object": (2, "Extension")},
    Status={"message": (3, "string"), "reason": (4, "string"), "code": (6, "int")},
)
_UNDECODABLE = (msgspec.DecodeError, DecodeError, UnicodeError, RecursionError)


class Page(NamedTuple):
    version: str
    # Where the following page starts, if there is one.
    next: Any
    items: Sequence[Any]
    protobuf: bool
    size: int
    # How many items follow this page.
    remaining: int = 0


class Event(NamedTuple):
    type: str
    version: str
    raw: Raw


class _Meta(msgspec.Struct):
    version: str = msgspec.field(default="", name="resourceVersion")
    next: str = msgspec.field(default="", name="continue")
    remaining: int = msgspec.field(default=0, name="remainingItemCount")


class _Object(msgspec.Struct):
    kind: str = ""
    metadata: _Meta = msgspec.field(default_factory=_Meta)


class _List(msgspec.Struct):
    kind: str
    metadata: _Meta
    items: list[msgspec.Raw] | None


class _Items(msgspec.Struct):
    items: list[msgspec.Raw]


class _Event(msgspec.Struct):
    type: str
    object: msgspec.Raw


_decode_object = msgspec.json.Decoder(_Object).decode
_decode_event = msgspec.json.Decoder(_Event).decode


def _parse(message: str, body: bytes) -> Any:
    if not body.startswith(_MAGIC):
        raise DecodeError("no Kubernetes prefix")
    return _PB[message].FromString(memoryview(body)[len(_MAGIC) :])


def _unwrap(body: bytes) -> tuple[str, bytes]:
    unknown = _parse("Unknown", body)
    return unknown.type.kind, unknown.raw


@contextmanager
def _reading_a_list(kind: str) -> Iterator[None]:
    try:
        yield
    except _UNDECODABLE as error:
        raise ApiError(f"the reply is not a {kind}List: {error}") from None


def read_page(body: bytes, *, protobuf: bool, kind: str) -> Page:
    with _reading_a_list(kind):
        if protobuf:
            wrapped = _parse("WrappedList", body)
            found, listed = wrapped.type.kind, wrapped.list
        else:
            listed = msgspec.json.decode(body, type=_List)
            found = listed.kind
    meta = listed.metadata
    if found != f"{kind}List" or not meta.version:
        raise ApiError(f"the reply is not a {kind}List")
    return Page(meta.version, meta.next, listed.items or (), protobuf, len(body), meta.remaining)


def read_event(frame: bytes, *, protobuf: bool, kind: str) -> Event:
    """Raise the Status of an ERROR event."""
    try:
        if protobuf:
            message = _PB["Event"].FromString(frame)
            if message.type == "ERROR":
                raise status_error("watch", 0, message.object.raw)
            found, raw = _unwrap(message.object.raw)
            event = Event(message.type, _PB["Object"].FromString(raw).metadata.version, raw)
        else:
            decoded = _decode_event(frame)
            if decoded.type == "ERROR":
                raise status_error("watch", 0, bytes(decoded.object))
            header = _decode_object(decoded.object)
            found = header.kind
            event = Event(decoded.type, header.metadata.version, decoded.object)
    except _UNDECODABLE as error:
        raise ApiError(f"unreadable {kind} watch event: {error}") from None
    known = event.type in ("ADDED", "MODIFIED", "DELETED", "BOOKMARK")
    if not known or found != kind or not event.version:
        raise ApiError(f"unexpected event in the {kind} watch")
    return event


def status_error(what: str, code: int, body: bytes, retry_after: float = 0) -> ApiError:
    status: Any
    try:
        if body.startswith(_MAGIC):
            message = _PB["Status"].FromString(_unwrap(body)[1])
            status = {"message": message.message, "reason": message.reason, "code": message.code}
        else:
            status = msgspec.json.decode(body)
    except _UNDECODABLE:
        status = None
    if not isinstance(status, dict):
        status = {"message": body[:200].decode(errors="replace")}
    if not code and isinstance(status.get("code"), int):
        code = status["code"]
    text = " ".join(str(status.get("message", "")).split())[:500]
    return ApiError(f"{what}: {code} {text}", code=code, status=status, retry_after=retry_after)


class Framer:
    """Cuts a watch stream into events: lines of JSON, or length-prefixed protobuf."""

    def __init__(self, *, protobuf: bool) -> None:
        self._protobuf = protobuf
        self._buffer = bytearray()

    @property
    def mid_event(self) -> bool:
        return bool(self._buffer)

    def feed(self, chunk: bytes) -> Iterator[bytes]:
        buffer = self._buffer
        buffer += chunk
        while buffer:
            if self._protobuf:
                start, size = 4, int.from_bytes(buffer[:4]) if len(buffer) >= 4 else 0
                end = start + size
            else:
                start, end = 0, buffer.find(b"\n") + 1 or len(buffer) + 1
            if end > MAX_EVENT_BYTES:
                raise ReplyTooLargeError(f"a watch event is over {MAX_EVENT_BYTES >> 20} MiB")
            if end > len(buffer):
                return
            frame = bytes(buffer[start:end])
            del buffer[:end]
            if not frame.isspace():
                yield frame


def _refuse_if_too_large(unread: bytes) -> None:
    if len(unread) > MAX_EVENT_BYTES:
        raise ReplyTooLargeError(f"an item of the list is over {MAX_EVENT_BYTES >> 20} MiB")


def _field(data: bytes, at: int) -> tuple[int, int] | None:
    """Where the content of the field at this place starts and ends, once its length is here."""
    size = shift = 0
    for place, byte in enumerate(data[at + 1 : at + _LONGEST_HEAD], at + 2):
        size |= (byte & 127) << shift
        if byte < 128:
            return place, place + size
        shift += 7
    if len(data) >= at + _LONGEST_HEAD:
        raise ApiError("the list is not protobuf")
    return None


class ProtobufListStream:
    def __init__(self, resource: Resource) -> None:
        self._kind, self._version = resource.kind, ""
        self._unread = b""
        # Bytes of items that are still to be cut.
        self._left = 0

    def feed(self, chunk: bytes) -> Page:
        data, items = self._unread + chunk, []
        began = at = 0 if self._version else self._read_head(data)
        last = began + self._left
        while at < last and (field := _field(data, at)):
            start, end = field
            if data[at] != _ITEM_TAG or end > last:
                raise ApiError(f"the reply is not a {self._kind}List")
            if end > len(data):
                break
            items.append(data[start:end])
            at = end
        self._left -= at - began
        self._unread = b"" if self._version and not self._left else data[at:]
        _refuse_if_too_large(self._unread)
        return Page("", "", items, protobuf=True, size=at - began)

    def finish(self) -> Page:
        if self._left or not self._version:
            raise ApiError(f"the reply is not a whole {self._kind}List")
        return Page(self._version, "", (), protobuf=True, size=0)

    def _read_head(self, data: bytes) -> int:
        """Where the items start, or 0 if that has not arrived."""
        kind = _field(data, len(_MAGIC))
        body = kind and _field(data, kind[1])
        meta = body and _field(data, body[0])
        if not (kind and body and meta) or meta[1] > len(data):
            return 0
        with _reading_a_list(self._kind):
            found = _unwrap(data[: kind[1]])[0]
            head = _PB["ListMeta"].FromString(data[slice(*meta)])
        if found != f"{self._kind}List" or not head.version or head.next:
            raise ApiError(f"the reply is not a whole {self._kind}List")
        self._version, self._left = head.version, body[1] - meta[1]
        return meta[1]


class JsonListStream:
    """For custom resources, whose keys the server sorts, so that every item starts alike.

    That start only suggests a cut. What comes before it is closed and parsed as a list of its own,
    which fails unless the cut lies between two items.
    """

    def __init__(self, resource: Resource) -> None:
        self._kind = resource.kind
        self._next_item = (
            f',{{"apiVersion":"{resource.api_version}","kind":"{resource.kind}","metadata":'
        ).encode()
        # The reply so far, less the items that were given out.
        self._unread = b""

    def feed(self, chunk: bytes) -> Page:
        data = self._unread = self._unread + chunk
        cut = data.rfind(self._next_item)
        opening = data.find(_ITEMS_OPEN, 0, max(cut, 0))
        if opening < 0:
            _refuse_if_too_large(data)
            return Page("", "", (), protobuf=False, size=0)
        with _reading_a_list(self._kind):
            items = msgspec.json.decode(data[:cut] + b"]}", type=_Items).items
        self._unread = data[: opening + len(_ITEMS_OPEN)] + data[cut + 1 :]
        return Page("", "", items, protobuf=False, size=cut)

    def finish(self) -> Page:
        page = read_page(self._unread, protobuf=False, kind=self._kind)
        if page.next:
            raise ApiError(f"the reply is not a whole {self._kind}List")
        return page
