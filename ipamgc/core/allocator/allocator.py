"""The questions that the model answers, by taking a request through the plugin's steps."""

from collections.abc import Collection, Iterable, Iterator
from functools import cached_property, partial

from msgspec.structs import replace

from ipamgc.core.addresses import Address
from ipamgc.core.allocator.answers import Answer, Prospect, Reason, refused, unknown
from ipamgc.core.allocator.capacity import Stock
from ipamgc.core.allocator.eligibility import Choice
from ipamgc.core.allocator.evidence import Evidence
from ipamgc.core.allocator.requests import (
    NamedPools,
    NamespaceTraits,
    NodeTraits,
    parse_request,
)
from ipamgc.core.allocator.search import Supply, assign
from ipamgc.core.model import Node, Pod, Pool, Request
from ipamgc.core.selectors import MOST_POOLS
from ipamgc.core.view import Cluster
from ipamgc.core.words import shortened

_NOTHING = Request()
_WORST_FIRST = {Prospect.REFUSED: 0, Prospect.UNKNOWN: 1, Prospect.SERVED: 2}


class Allocator:
    """Answers for one moment of a cluster. It remembers what it works out, so never keep one."""

    def __init__(
        self,
        cluster: Cluster,
        now: float,
        stock: Stock | None = None,
        namespaces: Iterable[NamespaceTraits] | None = None,
    ) -> None:
        """A caller that must pause counts the stock, and finds a namespace of each sort, itself."""
        self._cluster, self.stock = cluster, stock or Stock(cluster, now)
        for _ in () if stock else self.stock.count({}):
            pass
        self.pools, self.features = self.stock.eligibility, self.stock.features
        self._supply, self._evidence = Supply(self.stock), Evidence(self.stock)
        self._given_namespaces = namespaces

    def is_enabled(self, pool: Pool) -> bool:
        return pool.span is not None and not self.pools.why_off(pool)

    def eligible_pools(self, node: Node, namespace: str) -> tuple[str, ...]:
        """Those that a pod which asks for nothing may draw on, whatever is left in them."""
        traits = self.pools.node_traits(node), self._namespace(namespace)
        return (*self._eligible(4, *traits), *self._eligible(6, *traits))

    def blocks_counted(self, node: Node, family: int) -> int:
        """The most blocks that Calico would count against the limit, in any namespace."""
        here = self.pools.node_traits(node)
        offers = (self._eligible(family, here, each) for each in self._namespaces_on(here))
        return max(len(list(self._supply.counted(node.name, pools))) for pools in offers)

    def for_pod(self, pod: Pod) -> Answer:
        """What Calico would answer if the pod's node asked now."""
        node = self._cluster.node(pod.node) or Node(pod.node, "it does not exist")
        if settled := self._settled_for(node):
            return settled
        if pod.unreadable:
            return unknown("the pod's annotations")
        request, here = replace(pod.request or _NOTHING, uid=""), self.pools.node_traits(node)
        answer = self._answer(request, here, self._namespace(pod.namespace), pod.claims)
        if answer.outcome is not Prospect.REFUSED or answer.reason == Reason.INVALID_REQUEST:
            return answer
        if answer.pools and self._evidence.is_being_added(pod):
            return unknown("whether the sandbox that Calico has just booked for will start")
        if self._evidence.may_reuse_a_vms_address(pod):
            return unknown("whether the pod takes over the address that its VM has kept")
        return answer

    def how_many_start(self, pods: Iterable[Pod]) -> int:
        """How many Calico would surely serve one after another, each keeping what it is given."""
        trial, started = Allocator(self._cluster, self.stock.now), 0
        for pod in pods:
            if (answer := trial.for_pod(pod)).outcome is Prospect.SERVED:
                started += 1
                for part in (part for part in answer.families if not part.unseen):
                    pool = trial.pools.by_name[part.pools[0]]
                    trial.stock.take(pod.node, pool, part.block, part.address)
        return started

    def for_node(self, node: Node) -> Answer:
        """The best that a pod which asks for nothing would get here, in any namespace."""
        if settled := self._settled_for(node):
            return settled
        here, answers = self.pools.node_traits(node), []
        for namespace in self._namespaces_on(here):
            answer = self._answer(_NOTHING, here, namespace)
            if len(self._namespaces) > 1 or namespace.request != _NOTHING:
                answer = answer._replace(namespace=namespace.name)
            if answer.outcome is Prospect.SERVED:
                return answer
            answers.append(answer)
        # A pool that has run out says more than a namespace that is offered none.
        answer = max(answers, key=lambda a: (_WORST_FIRST[a.outcome], bool(a.pools)))
        if answer.outcome is Prospect.REFUSED and answer.family and not self._obstacle(node):
            offered = {name for other in answers for name in other.pools}
            if self._evidence.pods_name_pools(node.name, answer.family, offered):
                return answer.resting_on("what its next pod asks for: its pods name their pools")
        return answer

    def for_tunnel(self, node: Node, tunnel: str) -> Answer | None:
        """What calico-node would get for this type of tunnel. None if the node needs none."""
        uses, here = self.stock.uses, self.pools.node_traits(node)
        choice = self.pools.choose_for_tunnel(
            tunnel, here, lambda pool: node.name in uses[pool.name].allocated_by_node
        )
        if choice is None:
            return None
        family = 6 if "V6" in tunnel else 4
        return self._settled_for(node) or self._unseen_rules or self._find(node, family, choice)

    def alone(self, node: Node, pool: Pool) -> Answer:
        """What the node would get from this pool, if it could use no other."""
        return self._supply.find(node, pool.span.family if pool.span else 4, (pool.name,))

    def _namespace(self, name: str) -> NamespaceTraits:
        return self.pools.namespace_traits(name, self._cluster.namespace(name))

    @cached_property
    def _namespaces(self) -> list[NamespaceTraits]:
        """One of each sort, those without annotations first."""
        every = self._given_namespaces
        if every is None:
            seen = self._cluster.namespaces() or ()
            every = (self.pools.namespace_traits(each.name, each) for each in seen)
        sorts = {each.sort: each for each in every}.values() or [self._namespace("")]
        return sorted(sorts, key=lambda each: (each.request != _NOTHING, each.selected, each.name))

    def _namespaces_on(self, node: NodeTraits) -> Iterator[NamespaceTraits]:
        """Of those, one for each set of pools that is offered on this node."""
        offers = set()
        for each in self._namespaces:
            if (offer := (each.selected & node.selected, each.request, each.seen)) not in offers:
                offers.add(offer)
                yield each

    def _eligible(
        self, family: int, node: NodeTraits, namespace: NamespaceTraits
    ) -> tuple[str, ...]:
        request = parse_request(_NOTHING, namespace.request, self.features)
        if isinstance(request, Answer):
            return ()
        return self.pools.choose(family, request.pools[family], node, namespace).pools

    def _settled_for(self, node: Node) -> Answer | None:
        """The answer to every request from this node, if there is one."""
        if node.other_network:
            return unknown(f"the other network that serves Node {node.name}")
        if self._cluster.info and self._cluster.info.locked:
            return refused(Reason.DATASTORE_LOCKED, "Calico's datastore is locked")
        return unknown(f"Node {node.name}") if node.unreadable else None

    @cached_property
    def _unseen_rules(self) -> Answer | None:
        cluster = self._cluster
        if "ippools" in cluster.unseen:
            return unknown("the IPPools")
        if len(self.stock.pools) > MOST_POOLS:
            return unknown(f"the IPPools, of which there are more than {MOST_POOLS:,}")
        for kind, records in (
            ("IPPool", self.stock.pools),
            ("IPReservation", cluster.reservations()),
            ("IPAMConfig", [cluster.ipam_config]),
        ):
            for record in records:
                if record.unreadable:
                    return unknown(f"{kind} {record.name}, which would not decode")
        return None

    @cached_property
    def _invalid_reservation(self) -> Answer | None:
        for held in sorted(self._cluster.reservations(), key=lambda held: held.name):
            if held.invalid_entry:
                entry = f"IPReservation {held.name} has {shortened(held.invalid_entry)!r}"
                detail = f"{entry}, which is no address or CIDR, and Calico's plugin crashes on it"
                return refused(Reason.INVALID_RESERVATION, detail)
        return None

    def _obstacle(self, node: Node) -> Answer | None:
        """What ends a search before it looks at any pool. A fixed address needs no search."""
        if node.unregistered and not self._invalid_reservation:
            return refused(Reason.NO_CALICO_NODE, "Calico's etcd has no Node for the node")
        return self._invalid_reservation

    def _find(self, node: Node, family: int, choice: Choice) -> Answer:
        if obstacle := self._obstacle(node):
            return obstacle._replace(family=family)
        answer = choice.ending or self._supply.find(node, family, choice.pools)
        return answer._replace(family=family, eligible=choice.pools, disabled=choice.disabled)

    def _answer(
        self,
        annotations: Request,
        node: NodeTraits,
        namespace: NamespaceTraits,
        held: Collection[Address] = (),
    ) -> Answer:
        request = parse_request(annotations, namespace.request, self.features)
        if isinstance(request, Answer):
            return request
        if self._unseen_rules:
            return self._unseen_rules
        if fixed := request.addresses:
            return _worst(assign(a, node.node, self.stock, held=a in held) for a in fixed)
        for family, named in request.pools.items():
            if named.entries and isinstance(failure := self.pools.resolve(family, named), Answer):
                return failure._replace(family=family)
        families = request.families or self._evidence.families
        answers = [self._in_family(f, request.pools[f], node, namespace) for f in families]
        return _worst(answers if request.families else self._by_cni_file(answers, namespace))

    def _by_cni_file(self, answers: list[Answer], namespace: NamespaceTraits) -> Iterator[Answer]:
        """For a request that leaves the families to a file that we cannot read."""
        asked_for = self._evidence.asked_for
        # It asks for at least one, so if all would fail it does not matter which.
        if all(answer.outcome is Prospect.REFUSED for answer in answers):
            yield from sorted(answers, key=lambda answer: answer.family not in asked_for)
            return
        for answer in answers:
            family, fails = answer.family, answer.outcome is Prospect.REFUSED
            unseen = f"whether the node's CNI file asks for IPv{family}"
            if family not in asked_for or (fails and self._evidence.is_dropped(family)):
                yield answer.resting_on(unseen) if fails else answer._replace(unseen=unseen)
            elif fails and not namespace.seen and self.features.ip_families:
                yield answer.resting_on("whether the namespace has ipFamilies")
            else:
                yield answer

    def _in_family(
        self, family: int, named: NamedPools, here: NodeTraits, namespace: NamespaceTraits
    ) -> Answer:
        asking, node = (family, named, here, namespace), here.node
        answer = self._find(node, family, self.pools.choose(*asking))
        answer = answer._replace(find_excluded=partial(self.pools.excluded, *asking))
        if namespace.seen or named.entries or self._obstacle(node):
            return answer
        # Keep the answer only where no label or pool annotation of the namespace could turn it.
        by_labels = self.pools.reading_unseen_labels(namespace)
        if answer.outcome is Prospect.REFUSED and (by_labels or not named.source):
            # What no pool gives alone, no set of pools gives.
            for pool in self.pools.for_pods[family]:
                if self._supply.find(node, family, (pool,)).outcome is not Prospect.REFUSED:
                    return answer.resting_on("the labels and annotations of Namespaces")
        if answer.outcome is Prospect.SERVED and answer.pools[0] in by_labels:
            return answer._replace(detail="").resting_on("the labels of Namespaces")
        return answer


def _worst(answers: Iterable[Answer]) -> Answer:
    """A pod needs every one of its families."""
    families = tuple(answers)
    worst = min(families, key=lambda answer: _WORST_FIRST[answer.outcome])
    if worst.outcome is Prospect.SERVED:
        sure = [answer for answer in families if not answer.unseen] or [worst]
        worst = sure[0]._replace(pools=tuple(name for answer in sure for name in answer.pools))
    return worst._replace(families=families)
