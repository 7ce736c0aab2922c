"""What the rules may ask of a cluster, and an index over its answers."""

from collections.abc import Collection, Iterable
from typing import NamedTuple, Protocol

from ipamgc.core.addresses import Address, Span, block_name, span_of_name
from ipamgc.core.model import Affinity, Allocation, Block, Claim, Handle, Node, Pod, Pool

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

    def claims(self, span: Span) -> Claims: ...

    def pools(self) -> Collection[Pool]: ...

    def blocks_with_handle(self, name: str) -> Iterable[str]: ...

    def blocks_with_pod(self, name: str) -> Iterable[str]: ...

    def blocks_with_node(self, name: str) -> Iterable[str]:
        """Blocks that are affine to the node, or hold an allocation naming it."""


class Booking(NamedTuple):
    """An allocation and where it stands."""

    block: Block
    address: Address
    allocation: Allocation


def bookings(block: Block) -> list[Booking]:
    span = block.span
    return [Booking(block, span.first + a.ordinal, a) for a in block.allocations] if span else []


class _Index(NamedTuple):
    by_handle: dict[str, list[Booking]]
    by_pod: dict[str, list[Booking]]


class Lookups:
    def __init__(self, view: View) -> None:
        self.view = view
        self._blocks: dict[str, Block | None] = {}
        self._claims: dict[str, Claims] = {}
        self._indexes: dict[str, _Index] = {}
        self._node_blocks: dict[tuple[str, str], list[str]] = {}
        self._lowest: dict[tuple[str, int], Address | None] = {}

    @property
    def blocks_held(self) -> int:
        return len(self._blocks)

    def forget_blocks(self) -> None:
        """Lets one judge walk a whole cluster: only its small conclusions stay."""
        self._blocks.clear()
        self._claims.clear()
        self._indexes.clear()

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

    def is_foreign(self, name: str) -> bool:
        node = self.view.node(name) if name else None
        return bool(node and node.foreign)

    def handle_blocks(self, name: str) -> list[Block]:
        """Blocks that use the handle, or that it names."""
        handle = self.view.handle(name)
        named = map(block_name, handle.blocks if handle else ())
        return self.blocks({*self.view.blocks_with_handle(name), *named})

    def handle_bookings(self, block: Block, name: str) -> list[Booking]:
        return self._index(block).by_handle.get(name, [])

    def lowest_address(self, handle: str, family: int) -> Address | None:
        if (handle, family) not in self._lowest:
            blocks = (b for b in self.handle_blocks(handle) if b.span and b.span.family == family)
            held = (b.address for block in blocks for b in self.handle_bookings(block, handle))
            self._lowest[handle, family] = min(held, default=None)
        return self._lowest[handle, family]

    def pod_bookings(self, pod: str) -> list[Booking]:
        blocks = self.blocks(self.view.blocks_with_pod(pod))
        return [booking for block in blocks for booking in self._index(block).by_pod.get(pod, ())]

    def node_blocks(self, node: str, pool: Pool) -> list[str]:
        """The names of the pool's blocks that may be the node's, lowest address first."""
        if (node, pool.name) not in self._node_blocks:
            spans = ((span_of_name(name), name) for name in self.view.blocks_with_node(node))
            inside = [(s, name) for s, name in spans if s and pool.span and pool.span.covers(s)]
            self._node_blocks[node, pool.name] = [name for _, name in sorted(inside)]
        return self._node_blocks[node, pool.name]

    def _index(self, block: Block) -> _Index:
        if block.name not in self._indexes:
            index = self._indexes[block.name] = _Index({}, {})
            for booking in bookings(block):
                index.by_handle.setdefault(booking.allocation.handle_name, []).append(booking)
                index.by_pod.setdefault(booking.allocation.pod, []).append(booking)
        return self._indexes[block.name]
