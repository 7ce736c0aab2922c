"""What is left in each pool and block. A block is opened only where its counts cannot say."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from functools import cached_property

from ipamgc.core.addresses import Address, Span, SpanSet, block_name, parse_cidr
from ipamgc.core.allocator.eligibility import eligibility_of
from ipamgc.core.model import Allocation, BlockUse, Owner, Pool
from ipamgc.core.pools import block_length, block_span_at
from ipamgc.core.view import Cluster

# Calico takes another node's empty block only once that node has had it this long.
RECLAIM_SECONDS = 60


@dataclass
class PoolUse:
    """`pool` is None for the blocks that lie in no pool."""

    pool: Pool | None
    # Whether this version of Calico allocates from it at all, and to pods.
    enabled: bool = False
    serves_pods: bool = False
    size: int = 0
    reserved: int = 0
    free: int = 0
    free_but_reserved: int = 0
    cooling: int = 0
    total_blocks: int = 0
    free_blocks: int = 0
    blocks_by_node: Counter[str] = field(default_factory=Counter)
    allocated_by_node: Counter[str] = field(default_factory=Counter)
    borrowed_by_node: Counter[str] = field(default_factory=Counter)
    malformed_block: str = ""
    # Allocations that are kept though nothing shows them in use, by the reason of their verdict.
    kept: Counter[str] = field(default_factory=Counter)

    @property
    def blocks(self) -> int:
        return self.blocks_by_node.total()

    @property
    def allocated(self) -> int:
        return self.allocated_by_node.total()

    @property
    def borrowed(self) -> int:
        return self.borrowed_by_node.total()

    @property
    def is_mostly_reserved(self) -> bool:
        """Whether reservations, more than allocations, are why nothing is free."""
        unreserved = self.size - self.reserved
        return not self.free and self.free_but_reserved > unreserved

    @property
    def fullest_node(self) -> tuple[str, int]:
        nodes = (item for item in self.allocated_by_node.items() if item[0])
        return min(nodes, key=lambda item: (-item[1], item[0]), default=("", 0))


@dataclass(slots=True)
class Room:
    """What is left in a block. `free` leaves out reserved addresses."""

    span: Span
    host: str
    free: int
    empty: bool = False
    malformed: bool = False
    # Allocations that name a node.
    on_nodes: int = 0


class Stock:
    """It is empty until `count` has run to its end."""

    def __init__(self, cluster: Cluster, now: float) -> None:
        self.cluster, self.now, self.pools = cluster, now, cluster.pools()
        self.eligibility = eligibility_of(self.pools, cluster.info)
        self.features = self.eligibility.features
        self.reserved = SpanSet(span for held in cluster.reservations() for span in held.spans)
        # By pool, with "" for the blocks that lie in none.
        self.uses: dict[str, PoolUse] = {}
        self.rooms: dict[str, Room] = {}
        # Of each pool, the blocks that Calico would look up and find an address in.
        self.with_room: dict[str, dict[str, Room]] = defaultdict(dict)
        self.blocks_of: dict[str, list[str]] = defaultdict(list)
        # The fixed addresses that `take` was given.
        self.taken: set[Address | None] = set()
        self._reclaimable: dict[str, dict[str, Room]] = {}
        self._unmade: dict[str, Iterator[Span]] = {}

    def count(self, kept: Mapping[str, Counter[str]]) -> Iterator[None]:
        """Yields wherever the caller may pause. `kept` is by block."""
        for pool in self.pools:
            if pool.span:
                self.uses[pool.name] = self._unused(pool, pool.span)
            yield
        for block in self.cluster.block_uses():
            home = self.pools.around(block.span)
            use = self.uses[home.name] if home else self.uses.setdefault("", PoolUse(None))
            use.blocks_by_node[block.host] += 1
            if block.name in kept:
                use.kept.update(kept[block.name])
            for node, count in block.by_node.items():
                use.allocated_by_node[node] += count
                if node and node != block.host:
                    use.borrowed_by_node[node] += count
            if block.span:
                self._deduct(block, block.span)
            yield

    def _unused(self, pool: Pool, span: Span) -> PoolUse:
        rules, length, gaps = self.eligibility, block_length(pool), self.reserved.gaps(span)
        use = PoolUse(pool, not rules.why_off(pool), not rules.why_not_for_pods(pool), span.size)
        use.free = sum(gap.size for gap in gaps)
        use.reserved = use.free_but_reserved = span.size - use.free
        use.total_blocks = span.size // length
        use.free_blocks = sum(run.size // length for run in self._claimable(pool, span))
        return use

    def _claimable(self, pool: Pool, span: Span) -> list[Span]:
        """Calico claims any block that is not wholly reserved."""
        return SpanSet(
            Span(block_span_at(pool, gap.first).first, block_span_at(pool, gap.last).last)
            for gap in self.reserved.gaps(span)
        ).spans

    def _deduct(self, counts: BlockUse, span: Span) -> None:
        """Take a block, and what it holds, from every pool that covers it."""
        taken, reserved = sum(counts.by_node.values()), self.reserved.within(span)
        usable = sum(gap.size for gap in self.reserved.gaps(span)) if reserved else span.size
        on_nodes, taken_and_reserved, cooling = taken - counts.by_node.get("", 0), 0, 0
        empty = not taken
        # Addresses in cooldown, and those that Windows reserves, name no node.
        needs_opening = reserved or on_nodes < taken or counts.irregular
        if block := self.cluster.block(counts.name) if needs_opening else None:
            if block.deleted:
                # Calico finishes deleting it when it next reads it.
                return
            held = [a for a in block.allocations if not self.has_cooled(a)]
            taken, cooling = len(held), sum(a.owner is Owner.COOLDOWN for a in held)
            taken_and_reserved = sum(self.reserved.holds(span.first + a.ordinal) for a in held)
            empty = all(a.owner is Owner.WINDOWS for a in held)
        free = 0 if counts.irregular else usable - taken + taken_and_reserved
        room = Room(span, counts.host, free, empty, counts.irregular, on_nodes)
        self.rooms[counts.name] = room
        self.blocks_of[counts.host].append(counts.name)
        for pool in self.pools.covering(span):
            use = self.uses[pool.name]
            use.free = max(0, use.free - taken + taken_and_reserved)
            use.free_but_reserved -= taken_and_reserved
            use.cooling += cooling
            use.malformed_block = counts.name if counts.irregular else use.malformed_block
            # Calico looks blocks up by exact CIDR, so those of another size are not in its way.
            if span.size == block_length(pool):
                use.free_blocks -= bool(usable and use.free_blocks)
                if free:
                    self.with_room[pool.name][counts.name] = room

    def has_cooled(self, allocation: Allocation) -> bool:
        if not self.features.cooldown or allocation.released_at is None:
            return False
        return allocation.released_at + self.cluster.ipam_config.cooldown_seconds < self.now

    @cached_property
    def affinities(self) -> dict[str, dict[str, Span]]:
        """By "host:NODE", the blocks that it has claimed, made or not, in Calico's order."""
        claimed: dict[str, dict[str, Span]] = defaultdict(dict)
        affinities = sorted(self.cluster.affinities(), key=lambda affinity: affinity.name)
        for each in affinities:
            if not each.deleted and not each.unreadable:
                room = self.rooms.get(name := block_name(each.cidr))
                span = room.span if room else parse_cidr(each.cidr, strict=False)
                claimed[f"{'virtual' if each.virtual else 'host'}:{each.node}"][name] = span
        # A dump may leave the affinities out.
        for name, room in () if affinities else self.rooms.items():
            claimed[f"host:{room.host}"][name] = room.span
        return claimed

    def reclaimable(self, pool: str) -> dict[str, Room]:
        """The empty blocks that Calico would take from one node for another."""
        if pool not in self._reclaimable:
            rooms = self.with_room[pool].items() if self.features.reclaims_empty_blocks else ()
            self._reclaimable[pool] = {n: r for n, r in rooms if r.empty and self._may_reclaim(n)}
        return self._reclaimable[pool]

    def _may_reclaim(self, name: str) -> bool:
        """It is taken by releasing its owner's affinity, so there must be one."""
        block = self.cluster.block(name)
        if block is None or (block.claimed_at or 0) + RECLAIM_SECONDS > self.now:
            return False
        return name in self.affinities[block.affinity]

    def take(self, node: str, pool: Pool, block: Span | None, fixed: Address | None) -> None:
        """Give the node one address, as Calico would. Only the model changes."""
        span = block or next(self._unmade.setdefault(pool.name, self._unmade_blocks(pool)))
        name = block_name(span.cidr)
        if is_new := name not in self.rooms:
            self._deduct(BlockUse(name, span, node, {}), span)
        room = self.rooms[name]
        if is_new or (fixed is None and name in self.reclaimable(pool.name)):
            self.affinities[f"host:{room.host}"].pop(name, None)
            self.affinities[f"host:{node}"][name], room.host = span, node
        self.taken.add(fixed)
        room.empty = False
        room.free -= bool(room.free and (fixed is None or not self.reserved.holds(fixed)))
        for each in self.pools.covering(span):
            self.reclaimable(each.name).pop(name, None)
            if not room.free:
                self.with_room[each.name].pop(name, None)

    def _unmade_blocks(self, pool: Pool) -> Iterator[Span]:
        for run in self._claimable(pool, pool.span) if pool.span else ():
            for first in range(run.first, run.last + 1, block_length(pool)):
                if block_name((span := block_span_at(pool, first)).cidr) not in self.rooms:
                    yield span
