"""Which nodes, blocks and handles a change in the cache makes worth another look."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from ipamgc.cache.cache import Cache
from ipamgc.core.addresses import Address, Span, block_name
from ipamgc.core.ledger import Area
from ipamgc.core.model import Affinity, Block, Handle, Namespace, Node, Pod
from ipamgc.core.view import Lookups

# Past this, tracking each change costs more than one full scan.
_MOST_DIRTY = 20_000
# Calico's blocks have from 1 to 4,096 addresses.
_BLOCK_MASKS = [(1 << bits) - 1 for bits in range(13)]


@dataclass
class Dirty:
    everything: bool = False
    # Whether an address in no block is a fault depends on which network its node is on.
    missing_blocks: bool = False
    nodes: set[str] = field(default_factory=set)
    blocks: set[str] = field(default_factory=set)
    handles: set[str] = field(default_factory=set)
    namespaces: set[str] = field(default_factory=set)


class Observer(NamedTuple):
    """Told at once of the changes that cannot wait for a pass. A command needs no such word."""

    cache_changed: Callable[[], None] = lambda: None
    node_changed: Callable[[str, bool], None] = lambda name, exists: None
    pod_changed: Callable[[Pod, set[str]], None] = lambda pod, blocks: None
    block_changed: Callable[[Block | None, Block | None], None] = lambda old, new: None


class Changes:
    """Owns a cache, and hears of each change to something that it keeps."""

    def __init__(self, observer: Observer) -> None:
        self.cache = Cache(self._note)
        self._observer = observer
        self._dirty = Dirty(everything=True)
        # In poll mode: addresses booked or freed since the pods were listed, so not yet judgeable.
        self.newer_than_pods: set[Address | None] | None = None
        self._loading = True

    def _note(self, old: Any, new: Any) -> None:
        if isinstance(old, Pod):
            self._note_former_user(old, new)
        if self._loading and self.newer_than_pods is None:
            return
        match new or old:
            case Block():
                self._block(old, new)
            case _ if self._loading:
                return
            case Pod(name):
                self._pod(name, old, new)
            case Node(name):
                self._node(name, old, new)
            case Namespace(name):
                self._dirty.namespaces.add(name)
            case Handle(name):
                self._dirty.handles.add(name)
                self._dirty.blocks.update(self.cache.blocks_with_handle(name))
            case Affinity():
                self._dirty.blocks.update(block_name(each.cidr) for each in (old, new) if each)
                self._dirty.nodes.update(each.node for each in (old, new) if each)
            case _:
                self._dirty.everything = True
        self._done()

    def take(self) -> Dirty:
        dirty, self._dirty, self._loading = self._dirty, Dirty(), False
        return dirty

    def mark_everything(self) -> None:
        self._dirty.everything = True
        self._done()

    def mark_area(self, area: Area) -> None:
        self._dirty.blocks.update(filter(None, [area.block]))
        self._dirty.handles.update(filter(None, [area.handle]))
        self._done()

    def mark_node(self, name: str) -> None:
        self._dirty.nodes.add(name)
        self._done()

    def _done(self) -> None:
        dirty = self._dirty
        if (
            dirty.everything
            or len(dirty.handles) + len(dirty.blocks) + len(dirty.namespaces) > _MOST_DIRTY
        ):
            self._dirty = Dirty(everything=True)
        if not self._loading:
            self._observer.cache_changed()

    def _claimed_blocks(self, *holders: Pod | Node | None) -> set[str]:
        """The blocks that hold their addresses, or would."""
        cache, names = self.cache, set[str]()
        primary = {a for holder in holders if isinstance(holder, Pod) for a in holder.reported}
        for address in {address for holder in holders if holder for address in holder.claims}:
            if blocks := cache.blocks_at(address):
                names.update(blocks)
            elif address in primary or cache.pools().covering(Span(address, address)):
                names |= self._lost_blocks_at(address)
        return names

    def _lost_blocks_at(self, address: Address) -> set[str]:
        """The block that would be made for it, and those of any size that an affinity claims."""
        spans = (Span(address & ~mask, address | mask) for mask in _BLOCK_MASKS)
        claimed = filter(self.cache.affinities_of, (block_name(span.cidr) for span in spans))
        return {block_name(self.cache.pools().block_at(address).cidr), *claimed}

    def _pod(self, name: str, old: Pod | None, new: Pod | None) -> None:
        blocks = {*self.cache.blocks_with_pod(name), *self._claimed_blocks(old, new)}
        self._dirty.blocks |= blocks
        if new and blocks:
            self._observer.pod_changed(new, blocks)

    def _note_former_user(self, old: Pod, new: Pod | None) -> None:
        had = {*old.reported, *old.claims[: 2 * old.no_ipam]}
        for address in had.difference(new.claims if new and new.node == old.node else ()):
            if not (booked := Lookups(self.cache).bookings_at(address)):
                self.cache.keep_silent_uses(address, old.node)
            elif any(booking.allocation.node != old.node for booking in booked):
                self.cache.note_use(address, old.node)

    def _node(self, name: str, old: Node | None, new: Node | None) -> None:
        self._dirty.nodes.add(name)
        self._dirty.blocks |= self._claimed_blocks(old, new)
        networks = {each and (each.runs_calico, each.other_network) for each in (old, new)}
        self._dirty.missing_blocks |= len(networks) > 1
        if old is None or new is None:
            self._observer.node_changed(name, new is not None)

    def _block(self, old: Block | None, new: Block | None) -> None:
        if not self._loading:
            self._observer.block_changed(old, new)
        versions = [block for block in (old, new) if block]
        changed = {*(old.allocations if old else ())} ^ {*(new.allocations if new else ())}
        if self.newer_than_pods is not None and (span := versions[0].span):
            self.newer_than_pods.update(span.first + a.ordinal for a in changed)
        if old and (span := old.span):
            for ended in changed.intersection(old.allocations):
                self.cache.keep_silent_uses(span.first + ended.ordinal, ended.node)
        dirty = self._dirty
        dirty.blocks.add(versions[0].name)
        dirty.nodes.update(a.node for a in changed)
        dirty.nodes.update(block.host for block in versions)
        dirty.handles.update(a.handle_name for a in changed if a.handle)
        reshaped = len({(b.cidr, b.problem, b.loose_handles) for b in versions}) > 1
        if not self._loading and (reshaped or len(versions) == 1):
            # Its addresses were, or now are, those of a missing block, maybe of another size.
            for span in filter(None, (block.span for block in versions)):
                dirty.blocks.update(*map(self._lost_blocks_at, self.cache.claims(span)))
        # An invalid block shields its neighbours and every handle that names it.
        if (reshaped or len(versions) == 1) and any(
            self.cache.with_overlap(block).problem for block in versions
        ):
            dirty.everything = True
