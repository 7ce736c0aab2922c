"""The slim cache: every table, behind the view that the rules read."""

from collections.abc import Collection, Iterable, Iterator
from sys import intern
from typing import Any

from msgspec.structs import replace

from ipamgc.cache.blocks import BlockTable
from ipamgc.cache.pods import PodTable
from ipamgc.config_status import parse_status
from ipamgc.core.addresses import LAST_ADDRESS, Address, Span, SpanSet, address_or_none, block_name
from ipamgc.core.model import (
    NOT_IN_DUMP,
    Affinity,
    Block,
    BlockUse,
    Claim,
    ClusterInfo,
    Handle,
    Installation,
    IpamConfig,
    Namespace,
    Node,
    ObjectKind,
    Pod,
    Pool,
    Reservation,
    namespace_of,
)
from ipamgc.core.pools import Pools
from ipamgc.core.view import Claims, why_unheard
from ipamgc.tables import Listener, PlainTable, StoredTable, Table, unheard


def _affine_block(affinity: Affinity) -> list[str]:
    return [intern(block_name(affinity.cidr))]


class Cache:
    def __init__(self, listener: Listener[Any] = unheard) -> None:
        self.pod_table = PodTable(listener)
        self.node_table = PlainTable[Node](ObjectKind.NODE, listener, lambda node: node.claims)
        self.namespace_table = StoredTable(ObjectKind.NAMESPACE, Namespace, listener)
        self.block_table = BlockTable(listener)
        self.handle_table = StoredTable(ObjectKind.HANDLE, Handle, listener)
        self.affinity_table = PlainTable[Affinity](ObjectKind.AFFINITY, listener, _affine_block)
        self.pool_table = PlainTable[Pool](ObjectKind.POOL, listener)
        self.reservation_table = PlainTable[Reservation](ObjectKind.RESERVATION, listener)
        self.ipam_config_table = PlainTable[IpamConfig](ObjectKind.IPAM_CONFIG, listener)
        self.info_table = PlainTable[ClusterInfo](ObjectKind.INFO, listener)
        # Kinds that a Role or a dump keeps from us: their empty tables prove nothing.
        self.unseen: set[ObjectKind] = set()
        # Namespaces whose pods a dump left out.
        self.unseen_namespaces: set[str] = set()
        self._pools = (0, Pools(()))
        # VMs are not watched. The rules ask, someone looks them up, and the rules ask again.
        self.vms_gone: dict[str, bool] = {}
        self.vms_asked: set[str] = set()
        # What is not watched either, and is put here by whoever reads it.
        self.silent_nodes: dict[str, str] = {}
        self.installation = Installation()
        self.used_elsewhere: dict[Address, tuple[str, ...]] = {}
        self._recalled: object = None
        # Why Calico's IPAM does not serve this cluster's pods, as of the last survey.
        self.other_ipam = ""

    @property
    def index(self) -> "Cache":
        return self

    def table(self, kind: ObjectKind) -> Table[Any]:
        table: Table[Any] = getattr(self, f"{kind.name.lower()}_table")
        return table

    @property
    def tables(self) -> list[Table[Any]]:
        return [*map(self.table, ObjectKind)]

    def close(self) -> None:
        for table in self.tables:
            table.close()

    @property
    def ipam_config(self) -> IpamConfig:
        return self.ipam_config_table.get("default") or IpamConfig("default")

    @property
    def info(self) -> ClusterInfo | None:
        return self.info_table.get("default")

    def note_use(self, address: Address, node: str) -> None:
        """A container may outlive its Pod. Then only this says where, if no allocation does."""
        if node not in (nodes := self.used_elsewhere.get(address, ())):
            self.used_elsewhere[address] = (*nodes, node)

    def keep_silent_uses(self, address: Address, *more: str) -> None:
        """Calico may now give the address to anyone, but a node that is cut off does not know."""
        for name in (*self.used_elsewhere.pop(address, ()), *more):
            if (node := self.node(name)) and why_unheard(self, node):
                self.note_use(address, name)

    def recall(self, config: dict[str, Any] | None) -> None:
        """The uses in the IPAMGCConfig's status. Each read counts once, so that they can end."""
        if config and config is not self._recalled:
            self._recalled = config
            for use in parse_status(config.get("status")).used_elsewhere:
                if address := address_or_none(use.ip):
                    self.note_use(address, use.node)

    def pod(self, name: str) -> Pod | None:
        pod = self.pod_table.get(name)
        if pod is None and namespace_of(name) in self.unseen_namespaces:
            return Pod(name, NOT_IN_DUMP)
        return pod

    def node(self, name: str) -> Node | None:
        return self.node_table.get(name)

    def namespace(self, name: str) -> Namespace | None:
        return self.namespace_table.get(name)

    def block(self, name: str) -> Block | None:
        block = self.block_table.get(name)
        return block and self.with_overlap(block)

    def blocks(self) -> Iterator[Block]:
        """In order of address."""
        return filter(None, (self.block(use.name) for use in self.block_uses()))

    def with_overlap(self, block: Block) -> Block:
        span = block.span
        if span and not block.problem:
            for other in self.blocks_overlapping(span):
                if other != block.name:
                    return replace(block, problem=f"overlaps block {other}", overlaps=True)
        return block

    def handle(self, name: str) -> Handle | None:
        return self.handle_table.get(name)

    def affinity(self, name: str) -> Affinity | None:
        return self.affinity_table.get(name)

    def missing_handles(self, names: Collection[str]) -> set[str]:
        return set(self.handle_table.absent([*names]))

    def unmentioned_handles(self) -> Iterator[list[str]]:
        """In batches, so that the tables may change meanwhile."""
        return map(self.block_table.unmentioned, self.handle_table.name_batches())

    def affinities_of(self, block: str) -> tuple[Affinity, ...]:
        return self.affinity_table.find(block)

    def is_reserved(self, address: Address) -> bool:
        return any(span.holds(address) for held in self.reservations() for span in held.spans)

    def vm_is_gone(self, name: str) -> bool:
        self.vms_asked.add(name)
        return self.vms_gone.get(name, False)

    def claims(self, span: Span) -> Claims:
        claims = self.pod_table.claims(span)
        for address, node in self._tunnels(span):
            claims.setdefault(address, []).append(Claim("", node))
        return claims

    def _tunnels(self, span: Span) -> Iterator[tuple[Address, str]]:
        nodes: Iterable[Node] = self.node_table.records.values()
        if span.size < self.node_table.count:
            nodes = {n for at in range(span.first, span.last + 1) for n in self.node_table.find(at)}
        return ((a, node.name) for node in nodes for a in node.claims if span.holds(a))

    def pools(self) -> Pools:
        if self._pools[0] != self.pool_table.changes:
            self._pools = self.pool_table.changes, Pools(self.pool_table.records.values())
        return self._pools[1]

    def reservations(self) -> Collection[Reservation]:
        return self.reservation_table.records.values()

    def affinities(self) -> Collection[Affinity]:
        return self.affinity_table.records.values()

    def namespaces(self) -> Iterable[Namespace] | None:
        """None if they cannot be seen. Every cluster has some, so that includes seeing none."""
        seen = self.namespace_table.count and ObjectKind.NAMESPACE not in self.unseen
        return filter(None, map(self.namespace, self.namespace_table.names())) if seen else None

    def absent_namespaces(self, names: Collection[str]) -> list[str]:
        return self.namespace_table.absent(sorted(names)) if names and self.namespaces() else []

    def block_uses(self) -> list[BlockUse]:
        return sorted(self.block_table.uses.values(), key=lambda use: use.span or ())

    def blocks_with_handle(self, name: str) -> list[str]:
        return self.block_table.mentioning(ObjectKind.HANDLE, name)

    def blocks_with_pod(self, name: str) -> list[str]:
        return self.block_table.mentioning(ObjectKind.POD, name)

    def blocks_with_node(self, name: str) -> list[str]:
        return self.block_table.mentioning(ObjectKind.NODE, name)

    def pods_in_sandbox(self, sandbox: str) -> list[str]:
        return self.pod_table.names_in_sandbox(sandbox) if sandbox else []

    def blocks_overlapping(self, span: Span) -> list[str]:
        return self.block_table.by_network.overlapping(span)

    def blocks_at(self, address: Address) -> list[str]:
        return self.block_table.by_network.covering(Span(address, address))


def missing_blocks(cache: Cache) -> Iterator[str]:
    """For a full scan: the name of each block that would hold a claimed address that none does."""
    blocks = SpanSet(cache.block_table.by_network.spans)
    pools = SpanSet(pool.span for pool in cache.pools() if pool.span)
    for address in [a for node in cache.node_table.records.values() for a in node.claims]:
        if pools.holds(address) and not blocks.holds(address):
            yield block_name(cache.pools().block_at(address).cidr)
    for gap in blocks.gaps(Span(0, LAST_ADDRESS)):
        inside = (Span(max(gap.first, s.first), min(gap.last, s.last)) for s in pools.within(gap))
        for first, last in (*inside, *pools.gaps(gap)):
            while (
                first <= last
                and (found := cache.pod_table.first_claimed(Span(first, last))) is not None
            ):
                span = cache.pools().block_at(found)
                yield block_name(span.cidr)
                first = span.last + 1
