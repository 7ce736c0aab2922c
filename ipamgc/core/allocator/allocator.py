"""The questions that the model answers: of a pod, a node or a pool."""

from collections.abc import Iterable
from functools import cached_property

from msgspec.structs import replace

from ipamgc.core.allocator import fixes
from ipamgc.core.allocator.answers import Answer, Outcome, Reason, refused, unknown
from ipamgc.core.allocator.cluster import Cluster, features_of
from ipamgc.core.allocator.eligibility import Pools
from ipamgc.core.allocator.evidence import Evidence
from ipamgc.core.allocator.plugin import WORST_FIRST, Plugin
from ipamgc.core.allocator.requests import Host, NamedPools, Tenant, Wish, host_of, tenant_of
from ipamgc.core.allocator.search import Supply
from ipamgc.core.allocator.stock import Stock
from ipamgc.core.capacity import BlockUse
from ipamgc.core.model import Node, Pod, Pool, Request

_LOCKED = refused(Reason.DATASTORE_LOCKED, "Calico's datastore is locked", fixes.UNLOCK)
_NOTHING = Request()


class Allocator:
    """Answers for one moment of a cluster. It remembers what it works out, so never keep one."""

    def __init__(
        self,
        cluster: Cluster,
        now: float,
        blocks: Iterable[BlockUse] | None = None,
        *,
        disabling: str = "",
    ) -> None:
        """`disabling` names a pool to take as disabled, for asking what would happen then."""
        self._cluster, self.features = cluster, features_of(cluster.info)
        pools = (replace(p, disabled=True) if p.name == disabling else p for p in cluster.pools())
        self.pools = Pools(pools, self.features)
        self._stock = Stock(cluster, self.features, now, blocks)
        self._supply = Supply(self._stock)
        self._evidence = Evidence(self._stock, self.pools)
        self._tenants: dict[str, Tenant] = {}
        self._plugin = Plugin(self.pools, self._stock, self._supply, self._evidence)
        self._tenants_by_host: dict[tuple[bool, ...], list[Tenant]] = {}

    def is_enabled(self, pool: Pool) -> bool:
        return pool.span is not None and not self.pools.why_off(pool)

    def serves_pods(self, pool: Pool) -> bool:
        return pool.span is not None and not self.pools.why_not_for_pods(pool)

    def has_claimable_block(self, pool: Pool) -> bool:
        left = self._stock.of(pool) if pool.span else None
        return bool(left and (left.has_unclaimed_block or left.has_reclaimable_block))

    def blocks_counted(self, node: Node, family: int) -> int:
        """The most blocks that Calico would count against the limit, in any namespace."""
        host, counts = host_of(node, self.pools.node_selectors), [0]
        for tenant in self._tenants_on(host):
            if isinstance(wish := self._plugin.wish(_NOTHING, tenant), Wish):
                choice = self._plugin.choice(family, wish.pools[family], host, tenant)
                counts.append(len(self._supply.counted(node.name, choice.pools)))
        return max(counts)

    def for_pod(self, pod: Pod) -> Answer:
        """What Calico would answer if the pod's node asked now."""
        node = self._cluster.node(pod.node)
        if self._is_locked:
            return _LOCKED
        if node is None or node.unreadable or pod.unreadable:
            return unknown("the pod's annotations" if pod.unreadable else f"Node {pod.node}")
        host = host_of(node, self.pools.node_selectors)
        request = replace(pod.request or _NOTHING, uid="")
        answer = self._plugin.answer(request, host, self._tenant(pod.namespace), pod.claims)
        if answer.outcome is not Outcome.REFUSED or answer.reason == Reason.INVALID_REQUEST:
            return answer
        if answer.pools and self._evidence.is_being_added(pod):
            return unknown("whether the sandbox that Calico has just booked for will start")
        if self._evidence.may_reuse_a_vms_address(pod):
            return unknown("whether the pod takes over the address that its VM has kept")
        return answer

    def for_node(self, node: Node) -> Answer:
        """The best that a pod which asks for nothing would get here, in any namespace."""
        if self._is_locked:
            return _LOCKED
        if node.unreadable:
            return unknown(f"Node {node.name}")
        host, answers = host_of(node, self.pools.node_selectors), []
        tenants = self._tenants_on(host)
        for tenant in tenants:
            answer = self._plugin.answer(_NOTHING, host, tenant)
            if len(tenants) > 1 or tenant.request != _NOTHING:
                answer = answer._replace(namespace=tenant.name)
            if answer.outcome is Outcome.SERVED:
                return answer
            answers.append(answer)
        # A pool that has run out says more than a namespace that is offered none.
        answer = max(answers, key=lambda a: (WORST_FIRST[a.outcome], bool(a.pools)))
        if answer.outcome is Outcome.REFUSED and answer.family:
            offered = {name for other in answers for name in other.pools}
            if self._evidence.pods_name_pools(node.name, answer.family, offered):
                return answer.resting_on("what its next pod asks for: its pods name their pools")
        return answer

    def alone(self, node: Node, pool: Pool) -> Answer:
        """What the node would get from this pool, if it could use no other."""
        host = host_of(node, ())
        family = pool.span.family if pool.span else 4
        return self._supply.find(node.name, family, [pool], windows=host.windows)

    @property
    def _is_locked(self) -> bool:
        return bool(self._cluster.info and self._cluster.info.locked)

    def _tenant(self, name: str) -> Tenant:
        if name not in self._tenants:
            namespace = self._cluster.namespace(name)
            self._tenants[name] = tenant_of(name, namespace, self.pools.namespace_selectors)
        return self._tenants[name]

    @cached_property
    def _distinct_tenants(self) -> list[Tenant]:
        """One namespace of each sort, those without annotations first."""
        selectors, distinct = self.pools.namespace_selectors, {}
        for namespace in self._cluster.namespaces() or ():
            tenant = tenant_of(namespace.name, namespace, selectors)
            distinct[tenant.selected, tenant.request, tenant.seen] = tenant
        tenants = sorted(
            distinct.values(), key=lambda t: (t.request != _NOTHING, t.selected, t.name)
        )
        return tenants or [tenant_of("", None, selectors)]

    def _tenants_on(self, host: Host) -> list[Tenant]:
        """Of those, one for each set of pools that is offered on nodes like this one."""
        if host.selected not in self._tenants_by_host:
            by_offer: dict[object, Tenant] = {}
            for tenant in self._distinct_tenants:
                choices = (self._plugin.choice(f, NamedPools(), host, tenant) for f in (4, 6))
                offer = tuple(tuple(pool.name for pool in choice.pools) for choice in choices)
                by_offer.setdefault((offer, tenant.request, tenant.seen), tenant)
            self._tenants_by_host[host.selected] = list(by_offer.values())
        return self._tenants_by_host[host.selected]
