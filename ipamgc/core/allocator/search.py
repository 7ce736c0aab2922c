"""Calico's search for any address in the pools that may be used, or for one that is named."""

from collections.abc import Iterator

from ipamgc.core.addresses import Address, Span, block_name, format_address
from ipamgc.core.allocator.answers import Answer, Reason, refused, served, unknown
from ipamgc.core.allocator.capacity import Stock
from ipamgc.core.allocator.eligibility import is_only_disabled
from ipamgc.core.model import Allocation, Node, Owner, Pool
from ipamgc.core.pools import block_length
from ipamgc.core.words import named

# Windows takes four addresses of each IPv4 block, and Calico wants one to spare.
_SMALLEST_WINDOWS_BLOCK = 8
_WINDOWS_NEEDS_STRICT_AFFINITY = refused(
    Reason.STRICT_AFFINITY, "the node runs Windows, which needs strictAffinity, and that is off"
)

# Names of pools of one family, in the order that Calico tries them.
Names = tuple[str, ...]


class Supply:
    def __init__(self, stock: Stock) -> None:
        self._stock, self._config = stock, stock.cluster.ipam_config
        self._pools = stock.eligibility.by_name
        self._last_shortage = unknown("")

    def counted(self, node: str, pools: Names) -> Iterator[tuple[str, Span, str]]:
        """Block, span and pool of each affinity that counts against the block limit."""
        for name, span in self._stock.affinities[f"host:{node}"].items():
            covering = self._stock.pools.covering(Span(span.first, span.first))
            if usable := [pool.name for pool in covering if pool.name in pools]:
                yield name, span, min(usable, key=pools.index)

    def find(self, node: Node, family: int, pools: Names) -> Answer:
        if node.windows and not self._config.strict_affinity:
            return _WINDOWS_NEEDS_STRICT_AFFINITY
        answer = self._search(node.name, family, pools, node.windows and family == 4)
        if not answer.reason:
            return answer
        answer = answer._replace(pools=pools)
        for pool in pools:
            if malformed := self._stock.uses[pool].malformed_block:
                return answer.resting_on(f"what Calico makes of malformed block {malformed}")
        return answer

    def _search(self, node: str, family: int, pools: Names, windows: bool) -> Answer:
        stock, config = self._stock, self._config
        if windows and not any(map(self._suits_windows, pools)):
            return _too_small_for_windows(pools)
        owned = 0
        for name, span, pool in self.counted(node, pools):
            owned, room = owned + 1, stock.rooms.get(name)
            if room is None and stock.reserved.gaps(span):
                return served(pool, "from a block that the node has claimed and not yet made", span)
            if room and room.host == node and room.free:
                return served(pool, "from a block of the node's own", span)
        # Neither of these two falls back on borrowing.
        if owned >= config.block_limit:
            detail = f"the node has {owned} of {config.block_limit} IPv{family} blocks"
            return refused(Reason.BLOCK_LIMIT, f"{detail}, and none has an address to give")
        if not config.auto_allocate_blocks:
            detail = "the node has no block with room, and autoAllocateBlocks is off"
            return refused(Reason.NO_FREE_BLOCK, detail)
        if claim := self._claim(node, pools):
            too_small = windows and not self._suits_windows(claim.pools[0])
            return _too_small_for_windows(claim.pools) if too_small else claim
        for pool in () if config.strict_affinity else pools:
            for room in stock.with_room[pool].values():
                return served(pool, "borrowed from a block that is not the node's", room.span)
        if self._last_shortage.pools != pools:
            self._last_shortage = self._shortage(pools)._replace(pools=pools)
        return self._last_shortage

    def _suits_windows(self, pool: str) -> bool:
        return block_length(self._pools[pool]) >= _SMALLEST_WINDOWS_BLOCK

    def _claim(self, node: str, pools: Names) -> Answer | None:
        stock = self._stock
        for pool in pools:
            if stock.uses[pool].free_blocks:
                return served(pool, "from a new block")
            for room in map(stock.with_room[pool].get, stock.blocks_of[node]):
                if room and room.host == node:
                    return served(pool, "from a block of the node's own", room.span)
        for pool in pools:
            for room in stock.reclaimable(pool).values():
                detail = "from an empty block that it takes from another node"
                return served(pool, detail, room.span)
        return None

    def _shortage(self, pools: Names) -> Answer:
        stock, where = self._stock, named("pool", pools)
        uses = [stock.uses[pool] for pool in pools]
        if not any(use.total_blocks for use in uses):
            return refused(Reason.NO_FREE_BLOCK, f"the blockSize of {where} is wider than the pool")
        if free := sum(room.free for pool in pools for room in stock.with_room[pool].values()):
            detail = f"every block of {where} is taken, and strictAffinity forbids borrowing"
            return refused(Reason.NO_FREE_BLOCK, f"{detail} the {free:,} free in other blocks")
        reserved = sum(use.free_but_reserved for use in uses)
        reservations = sorted(
            held.name
            for held in (stock.cluster.reservations() if reserved else ())
            if any(p.name in pools for span in held.spans for p in stock.pools.overlapping(span))
        )
        by = named("IPReservation", reservations)
        # A few reserved addresses in a pool that pods have filled are not the cause.
        if reserved > sum(use.size - use.reserved - use.free for use in uses):
            detail = f"all {reserved:,} free addresses of {where} are reserved by {by}"
            return refused(Reason.ALL_RESERVED, detail)
        cooling = sum(use.cooling for use in uses)
        detail = f"no address is free in {where}"
        detail += f"; {reserved:,} reserved by {by}" if reserved else ""
        detail += f"; {cooling:,} in cooldown" if cooling else ""
        return refused(Reason.NO_FREE_ADDRESS, detail)


def _too_small_for_windows(pools: Names) -> Answer:
    where = named("pool", pools)
    detail = f"the node runs Windows, which needs blocks of /29 or wider, unlike those of {where}"
    return refused(Reason.NO_MATCHING_POOL, detail)


def assign(address: Address, node: Node, stock: Stock, *, held: bool) -> Answer:
    """`held`: the pod's last sandbox had the address, so the plugin releases it first."""
    rules, text, point = stock.eligibility, format_address(address), Span(address, address)
    holding = sorted(stock.pools.covering(point), key=lambda pool: pool.name)
    pool = next((pool for pool in holding if not rules.why_off(pool)), None)
    if pool is None:
        off = next(filter(None, map(rules.why_off, holding)), None)
        where = f"pool {off.pool}, which {off.why}" if off else "no pool"
        answer = refused(Reason.ADDRESS_OUTSIDE_POOLS, f"{text} is in {where}")
        answer = answer._replace(disabled=tuple(p.name for p in holding if is_only_disabled(p)))
    elif stock.features.checks_use_of_fixed_address and (use := rules.why_not_for_pods(pool)):
        answer = refused(Reason.NO_MATCHING_POOL, f"{text} is in pool {pool.name}, which {use.why}")
    elif node.windows and not stock.cluster.ipam_config.strict_affinity:
        answer = _WINDOWS_NEEDS_STRICT_AFFINITY
    else:
        answer = _in_block(address, node.name, pool, stock, held)._replace(pools=(pool.name,))
    return answer._replace(family=point.family, address=address)


def _in_block(address: Address, node: str, pool: Pool, stock: Stock, held: bool) -> Answer:
    text, length = format_address(address), block_length(pool)
    first = address - address % length
    span = Span(first, first + length - 1)
    room = stock.rooms.get(name := block_name(span.cidr))
    if room is None:
        return served(pool.name, f"{text}, in a new block", span)
    if room.malformed:
        return unknown(f"what Calico makes of malformed block {name}")
    if stock.cluster.ipam_config.strict_affinity and room.host != node:
        owner = f"belongs to node {room.host}" if room.host else "belongs to no node"
        detail = f"{text} is in block {span.cidr}, which {owner}, and strictAffinity is on"
        return refused(Reason.STRICT_AFFINITY, detail)
    block = None if held else stock.cluster.block(name)
    for allocation in block.allocations if block else ():
        if allocation.ordinal == address - first and not stock.has_cooled(allocation):
            return refused(Reason.ADDRESS_TAKEN, f"{text} is {_holder(allocation, stock)}")
    if address in stock.taken or not (held or room.free or stock.reserved.holds(address)):
        return refused(Reason.ADDRESS_TAKEN, f"{text} goes to a pod that asks before this one")
    return served(pool.name, f"{text}, which {'it held before' if held else 'is free'}", span)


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
