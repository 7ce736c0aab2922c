"""etcd's gRPC messages, as far as we use them, and its errors."""

from enum import Enum, auto
from typing import Any, NamedTuple

from ipamgc.errors import RequestError
from ipamgc.protobuf import declare

_HEADER = {"header": (1, "Header")}
_KEYS = {"key": (1, "bytes"), "range_end": (2, "bytes")}
MESSAGES = declare(
    "etcd",
    Header={"cluster_id": (1, "int"), "revision": (3, "int")},
    KeyValue={
        "key": (1, "bytes"),
        "create_revision": (2, "int"),
        "mod_revision": (3, "int"),
        "value": (5, "bytes"),
    },
    RangeRequest={
        **_KEYS,
        "limit": (3, "int"),
        "revision": (4, "int"),
        "sort_order": (5, "int"),
        "sort_target": (6, "int"),
        "keys_only": (8, "bool"),
        "count_only": (9, "bool"),
        "min_mod_revision": (10, "int"),
    },
    # `count` is of all keys in the range, whatever the limit and the filters.
    RangeReply={**_HEADER, "kvs": (2, "[]KeyValue"), "more": (3, "bool"), "count": (4, "int")},
    Put={"key": (1, "bytes"), "value": (2, "bytes")},
    Operation={"range": (1, "RangeRequest"), "put": (2, "Put"), "delete": (3, "RangeRequest")},
    Outcome={"range": (1, "RangeReply")},
    Equals={"target": (2, "int"), "key": (3, "bytes"), "mod_revision": (6, "int")},
    TxnRequest={"compare": (1, "Equals"), "success": (2, "Operation"), "failure": (3, "Operation")},
    TxnReply={**_HEADER, "succeeded": (2, "bool"), "outcome": (3, "Outcome")},
    Create={**_KEYS, "start_revision": (3, "int")},
    WatchRequest={"create": (1, "Create"), "progress": (3, "bytes")},
    Event={"deleted": (1, "bool"), "kv": (2, "KeyValue")},
    WatchReply={
        **_HEADER,
        "created": (3, "bool"),
        "canceled": (4, "bool"),
        "compact_revision": (5, "int"),
        "cancel_reason": (6, "string"),
        "events": (11, "[]Event"),
    },
    AuthenticateRequest={"name": (1, "string"), "password": (2, "string")},
    AuthenticateReply={**_HEADER, "token": (2, "string")},
    StatusRequest={},
    StatusReply={**_HEADER, "version": (2, "string")},
)
BY_MOD_REVISION = 2
NEWEST_FIRST = {"sort_target": 3, "sort_order": 2}


class Range(NamedTuple):
    """The keys from `key` up to `range_end`, or with no end that one key."""

    key: bytes
    # Never empty, which etcd takes for "all that follow".
    range_end: bytes | None = None

    @classmethod
    def under(cls, prefix: str) -> "Range":
        first = prefix.encode()
        return cls(first, first[:-1] + bytes([first[-1] + 1]))


class Entry(NamedTuple):
    key: str
    mod_revision: int
    create_revision: int
    value: bytes

    @classmethod
    def of(cls, kv: Any) -> "Entry":
        return cls(kv.key.decode(errors="replace"), kv.mod_revision, kv.create_revision, kv.value)


class Fault(Enum):
    # The request never left.
    UNREACHABLE = auto()
    # It may have been carried out.
    NO_ANSWER = auto()
    # What we hold is too old to go on from, or may be of another etcd.
    OUT_OF_STEP = auto()
    TOO_LARGE = auto()
    TLS = auto()
    DENIED = auto()
    REFUSED = auto()


_ADVICE = {
    Fault.UNREACHABLE: "check that its endpoints are reachable",
    Fault.NO_ANSWER: (
        "check that it is healthy, that Calico uses this URL, and that it accepts our client "
        "certificate"
    ),
    Fault.TLS: "check ETCD_CA_CERT_FILE, ETCD_CERT_FILE and ETCD_KEY_FILE, and the URLs' scheme",
    Fault.DENIED: "check ETCD_USERNAME and ETCD_PASSWORD, or the certificate's user, and its role",
}
# A watch gives no code, and versions of etcd differ in theirs, so these go by its words.
_DENIALS = (
    "invalid auth token",
    "revision of auth store is old",
    "revision in header is old",
    "user name is empty",
    "authentication failed",
    "permission denied",
)


class EtcdError(RequestError):
    def __init__(self, message: str, fault: Fault) -> None:
        super().__init__(message)
        self.fault = fault
        self.is_transient = fault in (Fault.UNREACHABLE, Fault.NO_ANSWER, Fault.OUT_OF_STEP)
        self.may_have_happened = fault is Fault.NO_ANSWER
        self.is_denied = fault is Fault.DENIED
        self.is_expired = fault is Fault.OUT_OF_STEP
        self.is_too_large = fault is Fault.TOO_LARGE

    @classmethod
    def of_reply(cls, what: str, message: str, fault: Fault = Fault.NO_ANSWER) -> "EtcdError":
        text = " ".join(message.split())[:300]
        if any(words in text for words in _DENIALS):
            fault = Fault.DENIED
        return cls(f"{what}: {text}", Fault.OUT_OF_STEP if "required revision" in text else fault)

    @property
    def with_advice(self) -> str:
        advice = _ADVICE.get(self.fault)
        return f"Cannot use Calico's etcd ({self}): {advice}" if advice else str(self)
