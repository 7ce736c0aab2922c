"""The slim cache: every table, behind the view that the rules read."""

from collections.abc import Collection, Iterable, Iterator
from typing import Any

from msgspec.structs import replace

from ipamgc.cluster.packed.blocks import BlockTable
from ipamgc.cluster.packed.handles import HandleTable
from ipamgc.cluster.packed.pods import PodTable
from ipamgc.cluster.tables import PlainTable, Table
from ipamgc.core.addresses import Address, Span, block_name
from ipamgc.core.model import (
    Affinity,
    Block,
    Claim,
    ClusterInfo,
    Handle,
    IpamSettings,
    Node,
    Pod,
    Pool,
    Reservation,
)
from ipamgc.core.view import Claims

# Nodes are indexed by the 64-address range, the usual block, that each tunnel address is in.
_RANGE_BITS = 6


def _claim_ranges(node: Node) -> set[int]:
    return {address >> _RANGE_BITS for address in node.claims}


class Cache:
    def __init__(self, workloads_of: "Cache | None" = None) -> None:
        """`workloads_of` lends its pods and nodes, for a dump that holds both API groups."""
        self.pod_table: PodTable = workloads_of.pod_table if workloads_of else PodTable()
        self.node_table: PlainTable[Node] = (
            workloads_of.node_table if workloads_of else PlainTable("nodes", _claim_ranges)
        )
        self.block_table = BlockTable()
        self.handle_table = HandleTable()
        self.affinity_table = PlainTable[Affinity](
            "blockaffinities", lambda affinity: [block_name(affinity.cidr)]
        )
        self.pool_table = PlainTable[Pool]("ippools")
        self.reservation_table = PlainTable[Reservation]("ipreservations")
        self.settings_table = PlainTable[IpamSettings]("ipamconfigs")
        self.info_table = PlainTable[ClusterInfo]("clusterinformations")
        # VMs are not watched. The rules ask, someone looks them up, and the rules ask again.
        self.vms_gone: dict[str, bool] = {}
        self.vms_asked: set[str] = set()

    @property
    def tables(self) -> list[Table[Any]]:
        return [value for value in vars(self).values() if isinstance(value, Table)]

    def close(self) -> None:
        for table in self.tables:
            table.close()

    @property
    def settings(self) -> IpamSettings:
        return self.settings_table.get("default") or IpamSettings("default")

    @property
    def info(self) -> ClusterInfo | None:
        return self.info_table.get("default")

    def pod(self, name: str) -> Pod | None:
        return self.pod_table.get(name)

    def node(self, name: str) -> Node | None:
        return self.node_table.get(name)

    def block(self, name: str) -> Block | None:
        block = self.block_table.get(name)
        return block and self.with_overlap(block)

    def with_overlap(self, block: Block) -> Block:
        span = block.span
        if span and not block.problem:
            for other in self.block_table.overlapping(span):
                if other != block.name:
                    return replace(block, problem=f"overlaps block {other}")
        return block

    def handle(self, name: str) -> Handle | None:
        return self.handle_table.get(name)

    def affinity(self, name: str) -> Affinity | None:
        return self.affinity_table.get(name)

    def vm_is_gone(self, name: str) -> bool:
        self.vms_asked.add(name)
        return self.vms_gone.get(name, False)

    def claims(self, span: Span) -> Claims:
        claims = self.pod_table.claims(span)
        for address, node in self._tunnels(span):
            claims.setdefault(address, []).append(Claim("", node))
        return claims

    def _tunnels(self, span: Span) -> Iterator[tuple[Address, str]]:
        first, last = span.first >> _RANGE_BITS, span.last >> _RANGE_BITS
        nodes: Iterable[Node] = self.node_table.records.values()
        if last - first < self.node_table.count:
            nodes = {node for key in range(first, last + 1) for node in self.node_table.find(key)}
        return ((a, node.name) for node in nodes for a in node.claims if span.holds(a))

    def pools(self) -> Collection[Pool]:
        return self.pool_table.records.values()

    def reserved(self) -> list[Span]:
        return [span for held in self.reservation_table.records.values() for span in held.spans]

    def blocks_with_handle(self, name: str) -> list[str]:
        return self.block_table.mentioning("handle", name)

    def blocks_with_pod(self, name: str) -> list[str]:
        return self.block_table.mentioning("pod", name)

    def blocks_with_node(self, name: str) -> list[str]:
        return self.block_table.mentioning("node", name)

    def blocks_at(self, address: Address) -> list[str]:
        return self.block_table.overlapping(Span(address, address))
