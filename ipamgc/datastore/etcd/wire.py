"""The messages of etcd's JSON gateway: bytes are base64, and 64-bit numbers are strings.

Each reply must have a header, so that no error page can pass for an empty range.
"""

from enum import Enum, auto
from typing import Any, NamedTuple, TypeVar

import msgspec
from msgspec import Struct, field

from ipamgc.errors import RequestError


class Fault(Enum):
    # The request never left.
    UNREACHABLE = auto()
    # It may have been carried out.
    NO_ANSWER = auto()
    # What we hold is too old to go on from, or may be of another etcd.
    OUT_OF_STEP = auto()
    TOO_LARGE = auto()
    TLS = auto()
    TOKEN = auto()
    DENIED = auto()
    NAMED_CERTIFICATE = auto()
    NO_GATEWAY = auto()
    REFUSED = auto()


_ADVICE = {
    Fault.UNREACHABLE: "check that its endpoints are reachable",
    Fault.NO_ANSWER: "check that it is healthy, and that it accepts our client certificate",
    Fault.TLS: "check ETCD_CA_CERT_FILE, ETCD_CERT_FILE and ETCD_KEY_FILE, and the URLs' scheme",
    Fault.TOKEN: "check ETCD_USERNAME and ETCD_PASSWORD",
    Fault.DENIED: "check ETCD_USERNAME and ETCD_PASSWORD, and that user's role",
    Fault.NAMED_CERTIFICATE: (
        "with authentication on, etcd's gateway takes only a client certificate with no common "
        "name, together with ETCD_USERNAME and ETCD_PASSWORD"
    ),
    Fault.NO_GATEWAY: "it must be etcd 3.4 or later, with enable-grpc-gateway on",
}
# A watch gives no code, so these go by etcd's own words.
_BY_MESSAGE = {
    "invalid auth token": Fault.TOKEN,
    "revision of auth store is old": Fault.TOKEN,
    "revision in header is old": Fault.TOKEN,
    "user name is empty": Fault.TOKEN,
    "authentication failed": Fault.DENIED,
    "permission denied": Fault.DENIED,
    "required revision": Fault.OUT_OF_STEP,
    "CommonName of client": Fault.NAMED_CERTIFICATE,
}
_BY_STATUS = {400: Fault.REFUSED, 401: Fault.TOKEN, 403: Fault.DENIED, 404: Fault.NO_GATEWAY}


class EtcdError(RequestError):
    def __init__(self, message: str, fault: Fault) -> None:
        super().__init__(message)
        self.fault = fault

    @classmethod
    def of_reply(cls, what: str, status: int, message: Any) -> "EtcdError":
        text = " ".join(str(message).split())[:300]
        by_status = _BY_STATUS.get(status, Fault.NO_ANSWER)
        fault = next((fault for words, fault in _BY_MESSAGE.items() if words in text), by_status)
        return cls(f"{what}: {text or status}", fault)

    @property
    def is_transient(self) -> bool:
        return self.fault in (Fault.UNREACHABLE, Fault.NO_ANSWER, Fault.OUT_OF_STEP)

    @property
    def is_denied(self) -> bool:
        return self.fault in (Fault.TOKEN, Fault.DENIED, Fault.NAMED_CERTIFICATE)

    @property
    def may_have_happened(self) -> bool:
        return self.fault is Fault.NO_ANSWER

    @property
    def with_advice(self) -> str:
        advice = _ADVICE.get(self.fault)
        return f"Cannot use Calico's etcd ({self}): {advice}" if advice else str(self)


T = TypeVar("T")


class Range(NamedTuple):
    """The keys from `first` up to `end`, or with no end that one key."""

    first: bytes
    end: bytes = b""

    @classmethod
    def under(cls, prefix: str) -> "Range":
        first = prefix.encode()
        return cls(first, first[:-1] + bytes([first[-1] + 1]))

    @property
    def fields(self) -> dict[str, Any]:
        return {"key": self.first, "range_end": self.end}


class Entry(Struct, gc=False):
    raw_key: bytes = field(name="key")
    mod_revision: int
    create_revision: int = 0
    value: bytes = b""

    @property
    def key(self) -> str:
        return self.raw_key.decode(errors="replace")


class Header(Struct, gc=False):
    revision: int
    cluster_id: int = 0


class RangeReply(Struct, gc=False):
    header: Header
    kvs: list[Entry] = []
    more: bool = False
    # Of all keys in the range, whatever the limit and the filters.
    count: int = 0


class _Found(Struct, gc=False):
    count: int = 0


class _Response(Struct, gc=False):
    response_range: _Found | None = None


class TxnReply(Struct, gc=False):
    header: Header
    succeeded: bool = False
    responses: list[_Response] = []


class TokenReply(Struct, gc=False):
    token: str


class Event(Struct, gc=False):
    kv: Entry
    type: str = "PUT"


class WatchResult(Struct, gc=False):
    events: list[Event] = []
    created: bool = False
    canceled: bool = False
    cancel_reason: str = ""
    compact_revision: int = 0


class _WatchLine(Struct, gc=False):
    result: WatchResult | None = None
    error: Any = None


def decode(what: str, body: bytes, shape: type[T]) -> T:
    try:
        return msgspec.json.decode(body, type=shape, strict=False)
    except (ValueError, RecursionError) as error:
        raise EtcdError(f"{what}: unreadable reply: {error}", Fault.NO_ANSWER) from None


def refusal(what: str, status: int, body: bytes) -> EtcdError:
    try:
        found = msgspec.json.decode(body)
        message = (found if "message" in found else found["error"])["message"]
    except (ValueError, RecursionError, TypeError, KeyError):
        message = body[:300].decode(errors="replace")
    return EtcdError.of_reply(what, status, message)


def watch_result(what: str, line: bytes) -> WatchResult:
    result = decode(what, line, _WatchLine).result
    if result is None:
        raise refusal(what, 0, line)
    if result.compact_revision:
        raise EtcdError(f"{what}: its revision has been compacted", Fault.OUT_OF_STEP)
    if result.canceled:
        raise EtcdError.of_reply(what, 0, result.cancel_reason or "etcd ended it")
    return result
