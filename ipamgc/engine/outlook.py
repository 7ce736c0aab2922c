"""The part of a survey that looks ahead: how full the pools are, and whom Calico would refuse.

Each pass asks about every waiting pod, but only about the nodes whose answer may have changed.
"""

from collections import Counter
from collections.abc import Container, Iterable, Mapping
from typing import Any

from ipamgc.cache.cache import Cache
from ipamgc.cache.changes import Dirty
from ipamgc.core import shortages
from ipamgc.core.addresses import Address
from ipamgc.core.allocator import Allocator, Outcome
from ipamgc.core.allocator.requests import tenant_of
from ipamgc.core.capacity import BlockUse, Capacity, PoolUse
from ipamgc.core.findings import Finding
from ipamgc.core.model import Namespace, Pod
from ipamgc.core.verdicts import IN_USE, Judge, bookings
from ipamgc.timing import TimeSlice, wall_clock


class _Sampled:
    """The cache, listing one namespace of each sort that pools can tell apart, and no more."""

    def __init__(self, cache: Cache) -> None:
        self._cache = cache
        self.sorts: dict[object, Namespace] = {}

    def __getattr__(self, name: str) -> Any:
        return getattr(self._cache, name)

    def namespaces(self) -> Iterable[Namespace] | None:
        return None if self._cache.namespaces() is None else self.sorts.values()

    async def follow(self, dirty: Dirty, allocator: Allocator) -> None:
        namespaces: Iterable[Namespace] = filter(None, map(self._cache.namespace, dirty.namespaces))
        if dirty.everything or any(each.name in dirty.namespaces for each in self.sorts.values()):
            self.sorts, namespaces = {}, self._cache.namespace_table
        time_slice = TimeSlice()
        for namespace in namespaces:
            tenant = tenant_of(namespace.name, namespace, allocator.pools.namespace_selectors)
            self.sorts.setdefault((tenant.selected, tenant.request, tenant.seen), namespace)
            await time_slice.yield_if_spent()


class Outlook:
    def __init__(self, cache: Cache) -> None:
        self.uses: list[PoolUse] = []
        # Waiting pods, counted by why the model has no answer for them.
        self.unanswered: Counter[shortages.Unanswered] = Counter()
        self._cache = cache
        self._cluster = _Sampled(cache)
        self._invalid_pools: list[Finding] = []
        self._by_node: dict[str, list[Finding]] = {}
        # What every node's answer rests on. The rarer things wait for a full scan.
        self._surroundings: object = None

    async def look(
        self,
        dirty: Dirty,
        kept: Mapping[str, Counter[str]],
        unjudgeable: Container[Address | None],
        *,
        calico_allocates: bool,
    ) -> list[Finding]:
        blocks = await self._measure(kept)
        allocator = Allocator(self._cluster, wall_clock(), blocks)
        if dirty.everything:
            self._invalid_pools = list(shortages.invalid_pools(self._cache.pools()))
        if not calico_allocates:
            self.unanswered, self._by_node = Counter(), {}
            return []
        await self._cluster.follow(dirty, allocator)
        exhausted = list(shortages.exhausted_pools(self.uses, allocator))
        surroundings = (
            set(self._cluster.sorts),
            [(bool(use.free), bool(use.free_blocks)) for use in self.uses],
            [finding.name for finding in exhausted],
        )
        names = {*dirty.nodes, *self._by_node}
        if dirty.everything or surroundings != self._surroundings:
            names.update(self._cache.node_table.records)
        self._surroundings = surroundings
        return [
            *self._invalid_pools,
            *exhausted,
            *await self._nodes(names, allocator, blocks),
            *await self._waiting_pods(allocator, unjudgeable),
        ]

    async def _measure(self, kept: Mapping[str, Counter[str]]) -> list[BlockUse]:
        cache, time_slice = self._cache, TimeSlice()

        def addresses_in(name: str) -> list[Address]:
            block = cache.block_table.get(name)
            return [booking.address for booking in bookings(block)] if block else []

        capacity, blocks = Capacity(cache.pools(), cache.reserved(), addresses_in), []
        for use in cache.block_uses():
            capacity.add(use, kept.get(use.name))
            blocks.append(use)
            await time_slice.yield_if_spent()
        self.uses = capacity.totals()
        return blocks

    async def _nodes(
        self, names: set[str], allocator: Allocator, blocks: list[BlockUse]
    ) -> list[Finding]:
        cache, time_slice, by_node = self._cache, TimeSlice(), {}
        # A dump may leave the affinities out.
        affinities = Counter([a.node for a in cache.affinities()] or [use.host for use in blocks])
        limit = cache.ipam_config.block_limit
        for node in filter(None, map(cache.node, names)):
            if node.foreign:
                continue
            found = list(shortages.block_limits(node, allocator, limit, affinities))
            takes_pods = node.ready and node.schedulable
            if takes_pods and (starved := shortages.refusal(allocator.for_node(node), node.name)):
                found.append(starved)
            if found:
                by_node[node.name] = found
            await time_slice.yield_if_spent()
        self._by_node = by_node
        return [finding for found in by_node.values() for finding in found]

    async def _waiting_pods(
        self, allocator: Allocator, unjudgeable: Container[Address | None]
    ) -> list[Finding]:
        cache, time_slice = self._cache, TimeSlice()
        found, unanswered = [], Counter[shortages.Unanswered]()
        for pod in filter(None, map(cache.pod, list(cache.pod_table.waiting))):
            await time_slice.yield_if_spent()
            if not pod.waiting or not cache.node(pod.node):
                continue
            answer = allocator.for_pod(pod)
            if answer.outcome is Outcome.SERVED or self._has_an_address(pod, unjudgeable):
                continue
            if refused := shortages.refusal(answer, pod.node, pod):
                found.append(refused)
            else:
                likely = answer.detail if answer.reason else ""
                unanswered[shortages.Unanswered(answer.unseen, likely)] += 1
        self.unanswered = unanswered
        return found

    def _has_an_address(self, pod: Pod, unjudgeable: Container[Address | None]) -> bool:
        """Its new sandbox is up and pulling an image, or was booked since the pods were listed."""
        if not pod.sandbox_lost_at and not unjudgeable:
            return False
        judge = Judge(self._cache)
        return any(
            booking.address in unjudgeable
            or (booking.address in pod.annotated and judge.verdict(booking) == IN_USE)
            for booking in judge.pod_bookings(pod.name)
        )
