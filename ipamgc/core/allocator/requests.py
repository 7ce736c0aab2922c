"""Who asks Calico for an address, and for what, read as Calico's CNI plugin reads it."""

from functools import lru_cache
from typing import NamedTuple

import msgspec

from ipamgc.core.addresses import IPV6, Address, address_or_none
from ipamgc.core.allocator.answers import Answer, Reason, refused, unknown
from ipamgc.core.model import LONGEST_REQUEST, Features, Labels, Node, Request
from ipamgc.core.words import shortened

NAME_LABEL = "kubernetes.io/metadata.name"


class NodeTraits(NamedTuple):
    node: Node
    # A mask of the pools whose nodeSelector matches.
    selected: int


class NamespaceTraits(NamedTuple):
    name: str
    labels: Labels
    # A mask of the pools whose namespaceSelector matches.
    selected: int
    request: Request
    seen: bool

    @property
    def sort(self) -> tuple[int, Request, bool]:
        """Namespaces of one sort get the same answers."""
        return self.selected, self.request, self.seen


_FAMILIES = {"IPv4": 4, "IPv6": 6}
_decode_list = msgspec.json.Decoder(list[str | None] | None).decode


class NamedPools(NamedTuple):
    """Names or CIDRs, and the annotation that gave them: "" if there is none."""

    entries: tuple[str, ...] = ()
    source: str = ""


class ParsedRequest(NamedTuple):
    pools: dict[int, NamedPools]
    # None leaves them to the node's CNI file.
    families: tuple[int, ...] | None = None
    addresses: tuple[Address, ...] = ()


class _InvalidError(Exception):
    pass


def family_of(address: Address) -> int:
    return 6 if address >= IPV6 else 4


# Few are kept, since one may name hundreds of pools.
@lru_cache(maxsize=64)
def parse_request(pod: Request, namespace: Request, features: Features) -> ParsedRequest | Answer:
    if pod.oversized or namespace.oversized:
        whose = "pod" if pod.oversized else "namespace"
        limits = f"{LONGEST_REQUEST:,} characters, or the room that is kept for long ones"
        return unknown(f"the {whose}'s annotations, which pass {limits}")
    try:
        return _parse(pod, namespace, features)
    except _InvalidError as error:
        return refused(Reason.INVALID_REQUEST, str(error))


def _parse(pod: Request, namespace: Request, features: Features) -> ParsedRequest | Answer:
    def inherited(annotation: str, own: str, default: str) -> tuple[tuple[str, ...], str]:
        if not (own or default):
            return (), ""
        source = f"the {'pod' if own else 'namespace'}'s {annotation} annotation"
        return _strings(own or default, source), source

    pools = {
        4: NamedPools(*inherited("ipv4pools", pod.ipv4_pools, namespace.ipv4_pools)),
        6: NamedPools(*inherited("ipv6pools", pod.ipv6_pools, namespace.ipv6_pools)),
    }
    families = (pod.families, namespace.families) if features.ip_families else ("", "")
    names, source = inherited("ipFamilies", *families)
    for name in names:
        if name not in _FAMILIES:
            raise _InvalidError(f"{source} has {shortened(name)!r}, which is not IPv4 or IPv6")
    if pod.addresses and pod.addresses_no_ipam:
        raise _InvalidError("the pod has both the ipAddrs and the ipAddrsNoIpam annotation")
    if pod.addresses_no_ipam:
        _addresses(pod.addresses_no_ipam, "the pod's ipAddrsNoIpam annotation")
        return unknown("whether the node's CNI file turns on ip_addrs_no_ipam")
    if pod.addresses:
        return ParsedRequest(pools, None, _addresses(pod.addresses, "the pod's ipAddrs annotation"))
    if source and not names:
        raise _InvalidError(f"{source} names no family")
    return ParsedRequest(pools, tuple(sorted({_FAMILIES[name] for name in names})) or None)


def _strings(text: str, source: str) -> tuple[str, ...]:
    try:
        # Go reads null as an empty list, and in a list as an empty string.
        return tuple(entry or "" for entry in _decode_list(text) or ())
    except (msgspec.DecodeError, UnicodeError):
        raise _InvalidError(f"{source} is not a JSON list of strings: {shortened(text)}") from None


def _addresses(text: str, source: str) -> tuple[Address, ...]:
    by_family: dict[int, Address] = {}
    for entry in _strings(text, source):
        # Python takes a zone after %, and Go does not.
        if "%" in entry or (address := address_or_none(entry)) is None:
            raise _InvalidError(f"{source} has {shortened(entry)!r}, which is no address")
        if family_of(address) in by_family:
            raise _InvalidError(f"{source} has more than one IPv{family_of(address)} address")
        by_family[family_of(address)] = address
    if not by_family:
        raise _InvalidError(f"{source} has no address")
    return tuple(by_family.values())
