"""Calico's search for any address in the pools that may be used, or for one that is named."""

from collections.abc import Sequence

from ipamgc.core.addresses import Address, Span, format_address
from ipamgc.core.allocator import fixes
from ipamgc.core.allocator.answers import Answer, Reason, refused, served, unknown
from ipamgc.core.allocator.eligibility import Pools
from ipamgc.core.allocator.requests import Host, family_of
from ipamgc.core.allocator.stock import Claimed, Stock, block_length
from ipamgc.core.model import Allocation, Owner, Pool
from ipamgc.core.words import named

# Windows takes four addresses of each IPv4 block, and Calico wants one to spare.
_SMALLEST_WINDOWS_BLOCK = 8

WINDOWS_NEEDS_STRICT_AFFINITY = refused(
    Reason.STRICT_AFFINITY,
    "the node runs Windows, which needs strictAffinity, and that is off",
    fixes.STRICT_AFFINITY,
)


class Supply:
    def __init__(self, stock: Stock) -> None:
        self._stock, self._config = stock, stock.cluster.ipam_config
        self._shortages: dict[tuple[str, ...], Answer] = {}

    def counted(self, node: str, pools: Sequence[Pool]) -> list[tuple[Claimed, Pool]]:
        """The affinities that count against the block limit, whether or not they have a block."""
        counted = []
        for claimed in self._stock.claimed_by(node):
            for pool in pools:
                if pool.span and pool.span.holds(claimed.span.first):
                    counted.append((claimed, pool))
                    break
        return counted

    def find(self, node: str, family: int, pools: Sequence[Pool], *, windows: bool) -> Answer:
        if windows and not self._config.strict_affinity:
            return WINDOWS_NEEDS_STRICT_AFFINITY
        answer = self._search(node, family, pools, windows and family == 4)
        if not answer.reason:
            return answer
        answer = answer._replace(pools=tuple(pool.name for pool in pools))
        for pool in pools:
            if malformed := self._stock.of(pool).malformed:
                return answer.resting_on(f"what Calico makes of malformed block {malformed[0]}")
        return answer

    def _search(self, node: str, family: int, pools: Sequence[Pool], windows: bool) -> Answer:
        stock, config = self._stock, self._config
        if windows and all(block_length(pool) < _SMALLEST_WINDOWS_BLOCK for pool in pools):
            return _too_small_for_windows(pools)
        counted = self.counted(node, pools)
        for (span, block), pool in counted:
            if block is None and stock.unreserved(span):
                return served(pool.name, "from a block that the node has claimed and not yet made")
            if block and block.host == node and stock.room(block).free:
                return served(pool.name, "from a block of the node's own")
        # Neither of these two falls back on borrowing.
        if len(counted) >= config.block_limit:
            detail = (
                f"the node has {len(counted)} of {config.block_limit} IPv{family} blocks, "
                "and none has an address to give"
            )
            fix = fixes.raise_block_limit(config, len(counted))
            return refused(Reason.BLOCK_LIMIT, detail, fix)
        if not config.auto_allocate_blocks:
            detail = "the node has no block with room, and autoAllocateBlocks is off"
            return refused(Reason.NO_FREE_BLOCK, detail)
        if claim := self._claim(node, pools, windows):
            return claim
        for pool in () if config.strict_affinity else pools:
            if stock.of(pool).with_room:
                return served(pool.name, "borrowed from a block that is not the node's")
        key = tuple(pool.name for pool in pools)
        if key not in self._shortages:
            self._shortages[key] = self._shortage(pools)
        return self._shortages[key]

    def _claim(self, node: str, pools: Sequence[Pool], windows: bool) -> Answer | None:
        def claiming(pool: Pool, detail: str) -> Answer:
            if windows and block_length(pool) < _SMALLEST_WINDOWS_BLOCK:
                return _too_small_for_windows([pool])
            return served(pool.name, detail)

        for pool in pools:
            left = self._stock.of(pool)
            if left.has_unclaimed_block:
                return claiming(pool, "from a new block")
            if node in left.hosts_with_room:
                return served(pool.name, "from a block of the node's own")
        for pool in pools:
            if self._stock.of(pool).has_reclaimable_block:
                return claiming(pool, "from an empty block that it takes from another node")
        return None

    def _shortage(self, pools: Sequence[Pool]) -> Answer:
        stocks = [self._stock.of(pool) for pool in pools]
        where = named("pool", [pool.name for pool in pools])
        if not any(stock.fits_a_block for stock in stocks):
            return refused(Reason.NO_FREE_BLOCK, f"the blockSize of {where} is wider than the pool")
        if free := sum(stock.total.free for stock in stocks):
            detail = (
                f"every block of {where} is taken, and strictAffinity forbids borrowing "
                f"the {free:,} free in other blocks"
            )
            return refused(Reason.NO_FREE_BLOCK, detail)
        reserved = sum(stock.free_but_reserved for stock in stocks)
        reservations = sorted(
            reservation.name
            for reservation in self._stock.cluster.reservations()
            if any(span.overlaps(stock.span) for span in reservation.spans for stock in stocks)
        )
        by = named("IPReservation", reservations)
        # A few reserved addresses in a pool that pods have filled are not the cause.
        if reserved > sum(s.total.taken - s.total.taken_and_reserved for s in stocks):
            detail = f"all {reserved:,} free addresses of {where} are reserved by {by}"
            return refused(Reason.ALL_RESERVED, detail)
        cooling = sum(stock.total.cooling for stock in stocks)
        detail = f"no address is free in {where}"
        detail += f"; {reserved:,} reserved by {by}" if reserved else ""
        detail += f"; {cooling:,} in cooldown" if cooling else ""
        return refused(Reason.NO_FREE_ADDRESS, detail)


def _too_small_for_windows(pools: Sequence[Pool]) -> Answer:
    where = named("pool", [pool.name for pool in pools])
    detail = f"the node runs Windows, which needs blocks of /29 or wider, unlike those of {where}"
    return refused(Reason.NO_MATCHING_POOL, detail)


def assign(address: Address, host: Host, pools: Pools, stock: Stock, *, held: bool) -> Answer:
    """`held`: the pod's last sandbox had the address, so the plugin releases it first."""
    family, text = family_of(address), format_address(address)
    holding = [pool for pool in pools.of_family[family] if pool.span and pool.span.holds(address)]
    pool = next((pool for pool in holding if not pools.why_off(pool)), None)
    if pool is None:
        off = next(filter(None, map(pools.why_off, holding)), None)
        where = f"pool {off.pool}, which {off.why}" if off else "no pool"
        answer = refused(Reason.ADDRESS_OUTSIDE_POOLS, f"{text} is in {where}")
    elif stock.features.checks_use_of_fixed_address and (use := pools.why_not_for_pods(pool)):
        answer = refused(Reason.NO_MATCHING_POOL, f"{text} is in pool {pool.name}, which {use.why}")
    elif host.windows and not stock.cluster.ipam_config.strict_affinity:
        answer = WINDOWS_NEEDS_STRICT_AFFINITY
    else:
        answer = _in_block(address, host.name, pool, stock, held)._replace(pools=(pool.name,))
    return answer._replace(family=family, address=address)


def _in_block(address: Address, node: str, pool: Pool, stock: Stock, held: bool) -> Answer:
    text, length = format_address(address), block_length(pool)
    first = address - address % length
    span = Span(first, first + length - 1)
    use = next((use for use in stock.blocks_in(Span(first, first)) if use.span == span), None)
    block = stock.cluster.block(use.name) if use else None
    if use is None or block is None:
        return served(pool.name, f"{text}, in a new block")
    if use.irregular:
        return unknown(f"what Calico makes of malformed block {use.name}")
    if stock.cluster.ipam_config.strict_affinity and block.host != node:
        owner = f"belongs to node {block.host}" if block.host else "belongs to no node"
        detail = f"{text} is in block {block.cidr}, which {owner}, and strictAffinity is on"
        return refused(Reason.STRICT_AFFINITY, detail)
    for allocation in () if held else block.allocations:
        if allocation.ordinal == address - first and not stock.has_cooled(allocation):
            return refused(Reason.ADDRESS_TAKEN, f"{text} is {_holder(allocation, stock)}")
    return served(pool.name, f"{text}, which {'it held before' if held else 'is free'}")


def _holder(allocation: Allocation, stock: Stock) -> str:
    match allocation.owner:
        case Owner.POD:
            pod = stock.cluster.pod(allocation.pod)
            if pod is None or pod.finished:
                return (
                    f"booked for pod {allocation.pod}, which {'has finished' if pod else 'is gone'}"
                )
            earlier = "another sandbox of " if pod.waiting else ""
            return f"booked for {earlier}pod {allocation.pod}"
        case Owner.TUNNEL:
            return f"the tunnel address of node {allocation.node}"
        case Owner.VM:
            return f"booked for VM {allocation.vm or allocation.handle}"
        case Owner.LOAD_BALANCER:
            return f"booked for Service {allocation.service or allocation.handle}"
        case Owner.WINDOWS:
            return "reserved for a Windows node"
        case Owner.COOLDOWN:
            return "in cooldown"
    return f"booked under handle {allocation.handle}" if allocation.handle else "booked"
