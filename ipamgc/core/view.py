"""What the rules may ask of a cluster, and an index over its answers."""

from collections.abc import Collection, Iterable, Sequence
from typing import NamedTuple, Protocol

from ipamgc.core.addresses import Address, Span, block_name, span_of_name
from ipamgc.core.model import (
    Affinity,
    Allocation,
    Block,
    BlockUse,
    Claim,
    ClusterInfo,
    Handle,
    IpamConfig,
    Namespace,
    Node,
    ObjectKind,
    Pod,
    Pool,
    Reservation,
)
from ipamgc.core.pools import Pools

Claims = dict[Address, list[Claim]]


class View(Protocol):
    """None means absent. The `blocks_*` lookups may name too many blocks, never too few."""

    def pod(self, name: str) -> Pod | None: ...

    def node(self, name: str) -> Node | None: ...

    def block(self, name: str) -> Block | None: ...

    def handle(self, name: str) -> Handle | None: ...

    def affinity(self, name: str) -> Affinity | None: ...

    def vm_is_gone(self, name: str) -> bool:
        """True only when both the VM and the VMI are proven absent."""

    def missing_handles(self, names: Collection[str]) -> Collection[str]: ...

    def claims(self, span: Span) -> Claims: ...

    @property
    def index(self) -> "Index": ...

    def blocks_with_pod(self, name: str) -> Iterable[str]: ...

    def blocks_with_node(self, name: str) -> Iterable[str]:
        """Blocks that are affine to the node, or hold an allocation naming it."""


class Index(Protocol):
    """What no read of one object can show, so it is always the cache's answer."""

    # Why each Ready node whose Lease has been read to no avail counts as not heard from.
    silent_nodes: dict[str, str]
    # Nodes where a container may have an address, though the allocation does not say so.
    used_elsewhere: dict[Address, tuple[str, ...]]

    @property
    def unseen(self) -> Collection[str]:
        """The plural of each kind that a dump or a Role keeps from us."""

    @property
    def info(self) -> ClusterInfo | None: ...

    def handle(self, name: str) -> Handle | None: ...

    def pools(self) -> Pools: ...

    def blocks_with_handle(self, name: str) -> Iterable[str]:
        """The rules add those that the fresh handle names, which the CNI writes first."""

    def affinities_of(self, block: str) -> Sequence[Affinity]: ...

    def pods_in_sandbox(self, sandbox: str) -> list[str]: ...

    def blocks_overlapping(self, span: Span) -> list[str]: ...

    def is_reserved(self, address: Address) -> bool: ...


class Cluster(View, Index, Protocol):
    """What the allocator's model reads besides."""

    @property
    def ipam_config(self) -> IpamConfig: ...

    def reservations(self) -> Collection[Reservation]: ...

    def affinities(self) -> Iterable[Affinity]: ...

    def block_uses(self) -> Iterable[BlockUse]: ...

    def namespace(self, name: str) -> Namespace | None: ...

    def namespaces(self) -> Iterable[Namespace] | None:
        """None when they cannot be seen."""


def claims_at(view: View, address: Address) -> list[Claim]:
    return view.claims(Span(address, address)).get(address, [])


def why_unheard(view: View, node: Node) -> str:
    return "it is not Ready" if node.unreachable else view.index.silent_nodes.get(node.name, "")


def knows_every_pool(view: View) -> bool:
    unreadable = any(pool.unreadable for pool in view.index.pools())
    return ObjectKind.POOL not in view.index.unseen and not unreadable


class Booking(NamedTuple):
    """An allocation and where it stands."""

    block: Block
    address: Address
    allocation: Allocation


def bookings(block: Block) -> list[Booking]:
    span = block.span
    return [Booking(block, span.first + a.ordinal, a) for a in block.allocations] if span else []


class _Contents(NamedTuple):
    by_handle: dict[str, list[Booking]]
    by_pod: dict[str, list[Booking]]


class Lookups:
    """A view's blocks and bookings, each fetched and indexed once."""

    def __init__(self, view: View) -> None:
        self.view = view
        self._blocks: dict[str, Block | None] = {}
        self._claims: dict[str, Claims] = {}
        self._contents: dict[str, _Contents] = {}
        self._node_blocks: dict[tuple[str, str], list[str]] = {}
        self._lowest: dict[tuple[str, int], Address | None] = {}

    @property
    def blocks_held(self) -> int:
        return len(self._blocks)

    def forget_blocks(self) -> None:
        """Lets one judge walk a whole cluster: only its small conclusions stay."""
        self._blocks.clear()
        self._claims.clear()
        self._contents.clear()

    def block(self, name: str) -> Block | None:
        if name not in self._blocks:
            self._blocks[name] = self.view.block(name)
        return self._blocks[name]

    def blocks(self, names: Iterable[str]) -> list[Block]:
        return [block for name in sorted(names) if (block := self.block(name))]

    def claims(self, block: Block) -> Claims:
        if block.name not in self._claims:
            span = block.span
            self._claims[block.name] = self.view.claims(span) if span else {}
        return self._claims[block.name]

    def bookings_at(self, address: Address) -> list[Booking]:
        """More than one where blocks overlap."""
        blocks = self.blocks(self.view.index.blocks_overlapping(Span(address, address)))
        return [b for block in blocks for b in bookings(block) if b.address == address]

    def is_foreign(self, name: str) -> bool:
        node = self.view.node(name) if name else None
        return bool(node and node.foreign)

    def handle_blocks(self, name: str) -> list[Block]:
        """Blocks that use the handle, or that it names."""
        handle = self.view.handle(name)
        named = map(block_name, handle.blocks if handle else ())
        return self.blocks({*self.view.index.blocks_with_handle(name), *named})

    def handle_bookings(self, block: Block, name: str) -> list[Booking]:
        return self._contents_of(block).by_handle.get(name, [])

    def lowest_address(self, handle: str, family: int) -> Address | None:
        if (handle, family) not in self._lowest:
            blocks = (b for b in self.handle_blocks(handle) if b.span and b.span.family == family)
            held = (b.address for block in blocks for b in self.handle_bookings(block, handle))
            self._lowest[handle, family] = min(held, default=None)
        return self._lowest[handle, family]

    def pod_bookings(self, pod: str) -> list[Booking]:
        blocks = self.blocks(self.view.blocks_with_pod(pod))
        return [b for block in blocks for b in self._contents_of(block).by_pod.get(pod, ())]

    def node_blocks(self, node: str, pool: Pool) -> list[str]:
        """The names of the pool's blocks that may be the node's, lowest address first."""
        if (node, pool.name) not in self._node_blocks:
            spans = ((span_of_name(name), name) for name in self.view.blocks_with_node(node))
            inside = [(s, name) for s, name in spans if s and pool.span and pool.span.covers(s)]
            self._node_blocks[node, pool.name] = [name for _, name in sorted(inside)]
        return self._node_blocks[node, pool.name]

    def _contents_of(self, block: Block) -> _Contents:
        if block.name not in self._contents:
            index = self._contents[block.name] = _Contents({}, {})
            for booking in bookings(block):
                index.by_handle.setdefault(booking.allocation.handle_name, []).append(booking)
                index.by_pod.setdefault(booking.allocation.pod, []).append(booking)
        return self._contents[block.name]
