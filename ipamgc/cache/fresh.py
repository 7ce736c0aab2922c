"""A view that reads again everything a verdict rests on.

The rules run against it as they do against the cache. Each object that they ask for is noted and
fetched, and they run again, until they ask for nothing new. So no rule can rest on a stale object
by someone's oversight. Only the claims of other pods, the pools and the indexes stay the cache's.
"""

from collections import defaultdict
from collections.abc import Callable, Collection
from typing import TypeVar

from ipamgc.cache.cache import Cache
from ipamgc.core.addresses import Span
from ipamgc.core.model import Affinity, Block, Claim, Handle, Node, ObjectKind, Pod
from ipamgc.core.verdicts import Judge
from ipamgc.core.view import Claims
from ipamgc.datastore.protocol import Datastore, Stored
from ipamgc.tables import R, Table
from ipamgc.timing import for_each

T = TypeVar("T")
# The plural of its kind, and its name.
ObjectKey = tuple[str, str]


class FreshView:
    def __init__(self, store: Datastore, cache: Cache) -> None:
        self._store, self.index = store, cache
        self._wanted: set[ObjectKey] = set()
        self._read: dict[ObjectKey, Stored | None] = {}
        self._vms_wanted: set[str] = set()
        self._vms_gone: dict[str, bool] = {}
        # What the reads add to the cache's indexes.
        self._claims: Claims = defaultdict(list)
        self._blocks: dict[ObjectKey, set[str]] = defaultdict(set)

    async def settle(self, decide: Callable[[Judge], T]) -> T:
        """The decision, made wholly on fresh reads. Raises RequestError if any read fails."""
        while True:
            self._wanted, self._vms_wanted = set(), set()
            decision = decide(Judge(self))
            if not self._wanted and not self._vms_wanted:
                return decision
            await for_each(sorted(self._wanted), self._fetch)
            await for_each(sorted(self._vms_wanted), self._fetch_vm)

    def stored(self, kind: ObjectKind, name: str) -> Stored | None:
        """An object that the rules have read. None if it is absent."""
        return self._read[kind, name]

    def present(self, kind: ObjectKind, name: str) -> Stored:
        """The object that a finding on fresh reads is about."""
        stored = self._read[kind, name]
        assert stored
        return stored

    def forget(self, kind: str, name: str) -> None:
        """Read this IPAM object again when the rules next ask for it."""
        self._read.pop((kind, name), None)

    def update_cache(self) -> None:
        """Only for a cache that no watch is feeding."""
        self.index.vms_gone.update(self._vms_gone)
        for (kind, name), stored in self._read.items():
            self.index.table(ObjectKind(kind)).put_or_remove(name, stored and stored.record)

    async def _fetch_vm(self, name: str) -> None:
        self._vms_gone[name] = await self._store.vm_is_gone(name)

    async def _fetch(self, key: ObjectKey) -> None:
        self._read[key] = stored = await self._store.get(ObjectKind(key[0]), key[1])
        match stored and stored.record:
            case Pod() as pod:
                for address in pod.claims:
                    self._claims[address].append(pod.claim)
            case Node() as node:
                for address in node.claims:
                    self._claims[address].append(Claim("", node.name))
            case Block() as block:
                for mention in block.mentions:
                    self._blocks[mention].add(block.name)

    def _record(self, table: Table[R], name: str) -> R | None:
        if (key := (table.label, name)) in self._read:
            stored = self._read[key]
            return stored.record if stored else None
        self._wanted.add(key)
        # The cache's answer lets this round find what the next will need. It decides nothing.
        return table.get(name)

    def pod(self, name: str) -> Pod | None:
        return self._record(self.index.pod_table, name)

    def node(self, name: str) -> Node | None:
        return self._record(self.index.node_table, name)

    def block(self, name: str) -> Block | None:
        block = self._record(self.index.block_table, name)
        return block and self.index.with_overlap(block)

    def handle(self, name: str) -> Handle | None:
        return self._record(self.index.handle_table, name)

    def affinity(self, name: str) -> Affinity | None:
        return self._record(self.index.affinity_table, name)

    def missing_handles(self, names: Collection[str]) -> set[str]:
        return {name for name in self.index.missing_handles(names) if not self.handle(name)}

    def vm_is_gone(self, name: str) -> bool:
        if name not in self._vms_gone:
            self._vms_wanted.add(name)
        return self._vms_gone.get(name, True)

    def claims(self, span: Span) -> Claims:
        claims = self.index.claims(span)
        for address in filter(span.holds, self._claims):
            claims[address] = list(dict.fromkeys(claims.get(address, []) + self._claims[address]))
        return claims

    def blocks_with_pod(self, name: str) -> set[str]:
        return self._blocks[ObjectKind.POD, name].union(self.index.blocks_with_pod(name))

    def blocks_with_node(self, name: str) -> set[str]:
        return self._blocks[ObjectKind.NODE, name].union(self.index.blocks_with_node(name))
