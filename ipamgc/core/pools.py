"""The cluster's pools, by the addresses that they cover."""

from bisect import bisect_left
from collections.abc import Iterable, Iterator

from ipamgc.core.addresses import Address, Span, block_name
from ipamgc.core.model import Pool


class Pools:
    def __init__(self, pools: Iterable[Pool]) -> None:
        self._pools = sorted(pools, key=lambda pool: pool.name)
        self._by_span: dict[Span, list[Pool]] = {}
        for pool in self._pools:
            if pool.span:
                self._by_span.setdefault(pool.span, []).append(pool)
        self._sizes = {span.size for span in self._by_span}
        self._spans = sorted(self._by_span)

    def __iter__(self) -> Iterator[Pool]:
        return iter(self._pools)

    def __len__(self) -> int:
        return len(self._pools)

    def covering(self, span: Span) -> list[Pool]:
        """A CIDR starts at a multiple of its size, so there is one place to look for each size."""
        found: list[Pool] = []
        for size in self._sizes:
            first = span.first - span.first % size
            if span.last < first + size:
                found += self._by_span.get(Span(first, first + size - 1), ())
        return found

    def overlapping(self, span: Span) -> list[Pool]:
        """CIDRs either nest or are apart."""
        start, end = (bisect_left(self._spans, Span(at, 0)) for at in (span.first, span.last + 1))
        inside = (other for other in self._spans[start:end] if other.size < span.size)
        return self.covering(span) + [pool for other in inside for pool in self._by_span[other]]


def pool_of(pools: Pools, span: Span | None) -> Pool | None:
    """The pool that covers the span. Of several, an enabled one."""
    covering = pools.covering(span) if span else []
    if len(covering) == 1:
        return covering[0]
    return min(covering, key=lambda p: (p.retired, not p.allocatable, p.name), default=None)


def block_length(pool: Pool) -> int:
    """Addresses in each of the pool's blocks, which may be more than the pool has."""
    return 1 << ((128 if pool.span and pool.span.family == 6 else 32) - pool.block_size)


def block_span_at(pool: Pool | None, address: Address) -> Span:
    """The block that the pool has, or would make, for this address. With none, Calico's default."""
    step = (pool or Pool("")).addresses_per_block
    first = address - address % step
    return Span(first, first + step - 1)


def block_name_at(pool: Pool | None, address: Address) -> str:
    return block_name(block_span_at(pool, address).cidr)
