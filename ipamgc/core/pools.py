"""The cluster's pools, by the addresses that they cover."""

from collections.abc import Iterable, Iterator

from ipamgc.core.addresses import Address, NetworkIndex, Span
from ipamgc.core.model import Pool


class Pools(NetworkIndex[Pool]):
    def __init__(self, pools: Iterable[Pool]) -> None:
        super().__init__()
        self._pools = sorted(pools, key=lambda pool: pool.name)
        for pool in self._pools:
            if pool.span:
                self.add(pool.span, pool)

    def __iter__(self) -> Iterator[Pool]:
        return iter(self._pools)

    def __len__(self) -> int:
        return len(self._pools)

    def around(self, span: Span | None) -> Pool | None:
        """The pool that covers the span. Of several, an enabled one."""
        covering = self.covering(span) if span else []
        if len(covering) == 1:
            return covering[0]
        return min(covering, key=lambda p: (p.retired, not p.allocatable, p.name), default=None)

    def block_at(self, address: Address) -> Span:
        return block_span_at(self.around(Span(address, address)), address)


def block_length(pool: Pool) -> int:
    """Addresses in each of the pool's blocks, which may be more than the pool has."""
    return 1 << ((128 if pool.span and pool.span.family == 6 else 32) - pool.block_size)


def block_span_at(pool: Pool | None, address: Address) -> Span:
    """The block that the pool has, or would make, for this address. With none, Calico's default."""
    step = (pool or Pool("")).addresses_per_block
    first = address - address % step
    return Span(first, first + step - 1)
