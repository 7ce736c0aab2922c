"""Addresses of both families as plain integers, and ranges of them."""

import ipaddress
import re
from bisect import bisect_left, bisect_right, insort
from collections import Counter
from collections.abc import Collection, Iterable, Iterator
from contextlib import suppress
from functools import lru_cache
from typing import Generic, NamedTuple, TypeVar

T = TypeVar("T")
Address = int

# Added to every IPv6 address, so that the two families never meet and still sort.
IPV6 = 1 << 128
LAST_ADDRESS = 2 * IPV6 - 1

_OCTETS = {str(value): value for value in range(256)}


class Span(NamedTuple):
    """Consecutive addresses, both ends included."""

    first: Address
    last: Address

    @property
    def size(self) -> int:
        return self.last - self.first + 1

    @property
    def family(self) -> int:
        return 6 if self.first >= IPV6 else 4

    @property
    def prefix(self) -> int:
        """For a span that is a network."""
        return (32 if self.family == 4 else 128) - (self.size.bit_length() - 1)

    @property
    def cidr(self) -> str:
        return f"{format_address(self.first)}/{self.prefix}"

    def holds(self, address: Address) -> bool:
        return self.first <= address <= self.last

    def covers(self, other: "Span") -> bool:
        return self.first <= other.first and other.last <= self.last

    def overlaps(self, other: "Span") -> bool:
        return self.first <= other.last and other.first <= self.last


def parse_address(text: str) -> Address:
    """Raise ValueError unless the text is one address."""
    try:
        # Several times quicker than ipaddress, and called once for every pod.
        a, b, c, d = text.split(".")
        return _OCTETS[a] << 24 | _OCTETS[b] << 16 | _OCTETS[c] << 8 | _OCTETS[d]
    except (KeyError, ValueError):
        address = ipaddress.IPv6Address(text)
        return int(address.ipv4_mapped) if address.ipv4_mapped else IPV6 + int(address)


def address_or_none(text: str) -> Address | None:
    try:
        return parse_address(text)
    except ValueError:
        return None


def format_address(address: Address) -> str:
    if address >= IPV6:
        return str(ipaddress.IPv6Address(address - IPV6))
    return str(ipaddress.IPv4Address(address))


# One change to a block asks for its span several times.
@lru_cache(maxsize=1024)
def parse_cidr(text: str, *, strict: bool = True) -> Span:
    """Raise ValueError unless the text is a network. Strict also refuses host bits."""
    network = ipaddress.ip_network(text, strict=strict)
    first = int(network.network_address) + (IPV6 if network.version == 6 else 0)
    return Span(first, first + network.num_addresses - 1)


def span_of_cidr(text: str) -> Span | None:
    """As `parse_cidr`, but host bits are dropped, and other text gives None."""
    try:
        return parse_cidr(text, strict=False)
    except ValueError:
        return None


# Go takes what lies in here for IPv4.
_MAPPED = parse_cidr("::ffff:0:0/96")


def parse_go_network(text: str) -> Span | None:
    """An address or a CIDR as Go reads it. Python would also take a netmask or a zone."""
    span = span_of_cidr(text) if re.fullmatch(r"[^/%]+(/[0-9]+)?", text) else None
    if span and _MAPPED.covers(span):
        return Span(span.first - _MAPPED.first, span.last - _MAPPED.first)
    return span


def block_name(cidr: str) -> str:
    """The name under which Calico stores the block with this CIDR."""
    return cidr.replace(".", "-").replace(":", "-").replace("/", "-")


def span_of_name(name: str) -> Span | None:
    """The addresses of the block that Calico would store under this name."""
    address, _, prefix = name.rpartition("-")
    for separator in ".:":
        with suppress(ValueError):
            return parse_cidr(f"{address.replace('-', separator)}/{prefix}")
    return None


def networks_around(addresses: Collection[Address]) -> Iterator[Span]:
    """For each family, the smallest network that holds all of these."""
    for some in ([a for a in addresses if a < IPV6], [a for a in addresses if a >= IPV6]):
        if some:
            size = 1 << (min(some) ^ max(some)).bit_length()
            yield Span(some[0] - some[0] % size, some[0] - some[0] % size + size - 1)


class SpanSet:
    """Many spans, merged once so that each question about them is a binary search."""

    def __init__(self, spans: Iterable[Span]) -> None:
        # In order. They neither overlap nor touch.
        self.spans: list[Span] = []
        for span in sorted(spans):
            if self.spans and span.first <= self.spans[-1].last + 1:
                self.spans[-1] = Span(self.spans[-1].first, max(self.spans[-1].last, span.last))
            else:
                self.spans.append(span)

    def within(self, whole: Span) -> list[Span]:
        """The spans that overlap `whole`, uncut."""
        start = bisect_left(self.spans, whole.first, key=lambda span: span.last)
        end = bisect_right(self.spans, whole.last, key=lambda span: span.first)
        return self.spans[start:end]

    def holds(self, address: Address) -> bool:
        return bool(self.within(Span(address, address)))

    def gaps(self, whole: Span) -> list[Span]:
        """What is left of `whole` outside them all."""
        left, start = [], whole.first
        for span in self.within(whole):
            if span.first > start:
                left.append(Span(start, span.first - 1))
            start = span.last + 1
        return [*left, Span(start, whole.last)] if start <= whole.last else left


class NetworkIndex(Generic[T]):
    """Things by the network that each covers. Networks either nest or are apart."""

    def __init__(self) -> None:
        self._by_span: dict[Span, tuple[T, ...]] = {}
        self._sizes: Counter[int] = Counter()
        self.spans: list[Span] = []

    def add(self, span: Span, thing: T) -> None:
        if span not in self._by_span:
            insort(self.spans, span)
            self._sizes[span.size] += 1
        self._by_span[span] = (*self._by_span.get(span, ()), thing)

    def remove(self, span: Span, thing: T) -> None:
        self._by_span[span] = tuple(other for other in self._by_span[span] if other != thing)
        if not self._by_span[span]:
            del self._by_span[span], self.spans[bisect_left(self.spans, span)]
            self._sizes -= Counter([span.size])

    def covering(self, span: Span) -> list[T]:
        """A network starts at a multiple of its size, so each size has one place to look."""
        found: list[T] = []
        for size in self._sizes:
            first = span.first - span.first % size
            if span.last < first + size:
                found += self._by_span.get(Span(first, first + size - 1), ())
        return found

    def overlapping(self, span: Span) -> list[T]:
        start, end = (bisect_left(self.spans, (at,)) for at in (span.first, span.last + 1))
        inside = (other for other in self.spans[start:end] if other.size < span.size)
        return self.covering(span) + [thing for other in inside for thing in self._by_span[other]]
