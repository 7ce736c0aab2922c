"""What the decoders share. Anyone who can create a pod writes its annotations.

One function reads both JSON and protobuf. `text`, `texts`, `seconds` and `has` bridge the two.
"""

import re
from collections.abc import Container, Iterable, Mapping
from typing import Annotated, Any

import msgspec

from ipamgc.core.addresses import Address, address_or_none
from ipamgc.core.model import LONGEST_REQUEST, Request
from ipamgc.core.times import parse_rfc3339

CALICO = "cni.projectcalico.org/"
REQUESTS = tuple(
    CALICO + name for name in ("ipv4pools", "ipv6pools", "ipFamilies", "ipAddrs", "ipAddrsNoIpam")
)


# The API server stores any bytes in some strings.
Text = Annotated[str | None, "bytes"]
Time = Annotated[str | None, "Time"]


class Condition(msgspec.Struct, gc=False, rename="camel"):
    type: Annotated[str, 1] = ""
    status: Annotated[str | bool, 2] = ""
    last_transition_time: Annotated[Time, 4] = None


def text(value: object) -> str:
    return value.decode("utf-8", "replace") if isinstance(value, bytes) else str(value or "")


def seconds(time: object) -> int | None:
    return (parse_rfc3339(time) if isinstance(time, str) else getattr(time, "seconds", 0)) or None


def has(parent: Any, field: str) -> bool:
    is_json = parent is None or isinstance(parent, msgspec.Struct)
    return bool(getattr(parent, field, None) if is_json else parent.HasField(field))


def texts(values: Any, only: Container[str] | None = None) -> Mapping[str, str]:
    """The API server stores any bytes in an annotation, and replaces them like this in JSON."""
    if values is None or isinstance(values, dict):
        return values or {}
    return {k: values[k].decode("utf-8", "replace") for k in values if only is None or k in only}


def read_request(annotations: Mapping[str, str], uid: str = "") -> Request:
    asked = [annotations.get(key, "") for key in REQUESTS]
    if sum(map(len, asked)) > LONGEST_REQUEST:
        return Request(uid=uid, oversized=True)
    ipv4_pools, ipv6_pools, families, addresses, no_ipam = asked
    return Request(ipv4_pools, ipv6_pools, families, addresses, no_ipam, uid)


def required(name: object) -> str:
    if not name or not isinstance(name, str):
        raise ValueError("metadata.name is missing")
    return name


# A pod on a dozen dual-stack networks names about 25.
MOST_CLAIMS = 256
TOO_MANY = f"its annotations name more than {MOST_CLAIMS} addresses, so they claim none"
# Words that prove to be no address take time too, so they have a limit of their own.
_MOST_WORDS = 4 * MOST_CLAIMS

_ADDRESS_LIKE = re.compile(r"\d{1,3}(?:\.\d{1,3}){3}|[0-9a-fA-F]{0,4}(?::[0-9a-fA-F]{0,4}){2,7}")


class _Network(msgspec.Struct, gc=False):
    ips: list[str] | None = None


_decode_networks = msgspec.json.Decoder(list[_Network] | None).decode


def _parse(words: set[str]) -> tuple[set[Address], list[str]]:
    """The addresses, and the words that are none."""
    read = {word: address_or_none(word) for word in words}
    return {a for a in read.values() if a is not None}, [w for w in words if read[w] is None]


def _salvage(text: str) -> set[Address] | None:
    words = set(_ADDRESS_LIKE.findall(text))
    found = _parse(words)[0] if len(words) <= _MOST_WORDS else None
    return None if found is None or len(found) > MOST_CLAIMS else found


def salvage_addresses(text: str) -> tuple[Address, ...]:
    """Whatever in unreadable text could be an address, or nothing if that is past the limit."""
    return tuple(sorted(_salvage(text) or ()))


def listed_addresses(texts: Iterable[str]) -> tuple[tuple[Address, ...], str]:
    """Addresses in lists such as `10.0.0.1/32,fd00::1/128`, and what was wrong with them."""
    words = {part.partition("/")[0].strip() for text in texts for part in text.split(",")} - {""}
    if len(words) > _MOST_WORDS:
        return (), TOO_MANY
    found, bad = _parse(words)
    salvaged = _salvage(" ".join(bad)) if bad else set()
    if salvaged is None or len(found := found | salvaged) > MOST_CLAIMS:
        return (), TOO_MANY
    return tuple(sorted(found)), "it names an address that is not one" if bad else ""


def network_addresses(statuses: Iterable[str]) -> tuple[tuple[Address, ...], str]:
    """The same for Multus's network-status."""
    texts, problem = [], ""
    for status in statuses:
        try:
            texts += [ip for n in _decode_networks(status or "[]") or () for ip in n.ips or ()]
        except (msgspec.DecodeError, RecursionError):
            texts.append(status)
            problem = "its network-status annotation is unreadable"
    found, bad_address = listed_addresses(texts)
    return found, TOO_MANY if bad_address == TOO_MANY else problem or bad_address
