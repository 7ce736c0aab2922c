"""The part of a survey that looks ahead: how full the pools are, and whom Calico would refuse.

Each pass asks about every waiting pod, but only about the nodes whose answer may have changed.
"""

from collections import Counter
from collections.abc import Container, Iterable, Iterator, Mapping

from ipamgc.cache.cache import Cache
from ipamgc.cache.changes import Dirty
from ipamgc.core import shortages
from ipamgc.core.addresses import Address
from ipamgc.core.allocator import Allocator, PoolUse, Prospect
from ipamgc.core.allocator.capacity import Stock
from ipamgc.core.allocator.eligibility import Eligibility
from ipamgc.core.allocator.requests import NamespaceTraits
from ipamgc.core.findings import Finding
from ipamgc.core.model import Namespace, Pod
from ipamgc.core.verdicts import IN_USE, NAMESAKE_SECONDS, Judge
from ipamgc.timing import collect_paced, wall_clock


class Outlook:
    def __init__(self, cache: Cache) -> None:
        self.uses: list[PoolUse] = []
        # Waiting pods, counted by why the model has no answer for them.
        self.unanswered: Counter[shortages.Unanswered] = Counter()
        # The waiting pods that Calico has served, or is not known to refuse.
        self.served: list[str] = []
        self._cache = cache
        self._invalid_pools: list[Finding] = []
        self._overlaps: list[Finding] = []
        # One namespace of each sort that these pools can tell apart.
        self._sorts: dict[object, NamespaceTraits] = {}
        self._sorted_by: Eligibility | None = None
        self._nodes_to_ask_again: set[str] = set()
        # What every node's answer rests on. The rarer things wait for a full scan.
        self._surroundings: object = None
        self._ranges: object = None

    async def look(
        self, dirty: Dirty, kept: Mapping[str, Counter[str]], unjudgeable: Container[Address | None]
    ) -> list[Finding]:
        cache = self._cache
        if dirty.everything or not self._sorted_by or self._sorted_by.pools is not cache.pools():
            self._invalid_pools = await collect_paced(shortages.invalid_pools(cache.pools()))
        stock = Stock(cache, wall_clock())
        await collect_paced(stock.count(kept))
        await collect_paced(self._sort_namespaces(dirty, stock.eligibility))
        allocator = Allocator(cache, stock.now, stock, self._sorts.values())
        self.uses = list(stock.uses.values())
        refused = await collect_paced(self._pods(allocator, unjudgeable))
        if cache.other_ipam:
            return []
        ranges = stock.eligibility, cache.node_table.changes, cache.installation.service_cidrs
        if ranges != self._ranges:
            nodes = cache.node_table.records.values()
            self._overlaps = [*shortages.overlaps(allocator, nodes, ranges[2])]
        exhausted = list(shortages.exhausted_pools(allocator))
        surroundings = (
            set(self._sorts),
            [(bool(use.free), bool(use.free_blocks)) for use in self.uses],
            [finding.name for finding in exhausted],
        )
        names = dirty.nodes | self._nodes_to_ask_again
        if dirty.everything or surroundings != self._surroundings:
            names.update(cache.node_table.records)
        self._surroundings, self._ranges = surroundings, ranges
        of_nodes = await collect_paced(self._nodes(names, allocator))
        return [*self._invalid_pools, *self._overlaps, *exhausted, *of_nodes, *refused]

    def _sort_namespaces(self, dirty: Dirty, pools: Eligibility) -> Iterator[None]:
        cache = self._cache
        namespaces: Iterable[Namespace] = filter(None, map(cache.namespace, dirty.namespaces))
        lost_one = any(each.name in dirty.namespaces for each in self._sorts.values())
        if dirty.everything or lost_one or pools is not self._sorted_by:
            self._sorts, self._sorted_by, namespaces = {}, pools, cache.namespaces() or ()
        for namespace in namespaces:
            traits = pools.namespace_traits(namespace.name, namespace)
            self._sorts.setdefault(traits.sort, traits)
            yield

    def _nodes(self, names: set[str], allocator: Allocator) -> Iterator[Finding | None]:
        again = set()
        for node in filter(None, map(self._cache.node, names)):
            found = list(shortages.node_findings(node, allocator))
            if found or shortages.is_starting(node, allocator.stock.now):
                again.add(node.name)
            yield from (*found, None)
        self._nodes_to_ask_again = again

    def _pods(
        self, allocator: Allocator, unjudgeable: Container[Address | None]
    ) -> Iterator[Finding | None]:
        cache, served, unanswered = self._cache, [], Counter[shortages.Unanswered]()
        for name in sorted(cache.pod_table.waiting):
            yield None
            pod = cache.pod(name)
            node = cache.node(pod.node) if pod else None
            if not (pod and pod.waiting and node) or node.other_network:
                continue
            asks = not cache.other_ipam and not self._has_an_address(pod, unjudgeable)
            answer = allocator.for_pod(pod) if asks else None
            if answer and answer.outcome is Prospect.REFUSED:
                yield shortages.cannot_allocate(answer, node.name, pod)
                continue
            served.append(name)
            if answer and answer.outcome is Prospect.UNKNOWN:
                likely = answer.detail if answer.reason else ""
                unanswered[shortages.Unanswered(answer.unseen, likely)] += 1
        self.served, self.unanswered = served, unanswered

    def _has_an_address(self, pod: Pod, unjudgeable: Container[Address | None]) -> bool:
        """Its sandbox is up and pulling an image, or was booked since the pods were listed.

        The annotation alone shows nothing: a pod that is restored from a backup has a copy.
        """
        if not pod.annotated and not unjudgeable:
            return False
        judge, born = Judge(self._cache), (pod.created or 0) - NAMESAKE_SECONDS
        return any(
            booking.address in unjudgeable
            or (
                booking.address in pod.annotated
                and (booking.allocation.booked_at or born) >= born
                and (not pod.sandbox_lost_at or judge.verdict(booking) == IN_USE)
            )
            for booking in judge.pod_bookings(pod.name)
        )
