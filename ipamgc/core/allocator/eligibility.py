"""Which pools a request may draw on, before anyone looks at what is left in them.

A set of pools is a mask, with one bit for each in order of name, so no request walks them all.
"""

from collections import Counter
from collections.abc import Callable, Iterator
from functools import lru_cache
from itertools import islice
from typing import NamedTuple

from ipamgc.core.addresses import Span, parse_go_network
from ipamgc.core.allocator.answers import Answer, PoolVerdict, Reason, refused, unknown
from ipamgc.core.allocator.requests import NAME_LABEL, NamedPools, NamespaceTraits, NodeTraits
from ipamgc.core.model import ClusterInfo, Features, Namespace, Node, Pool
from ipamgc.core.pools import Pools
from ipamgc.core.selectors import MOST_POOLS, BadSelector, SelectorIndex, parse_selector
from ipamgc.core.words import listed, shortened

_POOLS_IN_A_SENTENCE = 3


class Choice(NamedTuple):
    """`pools` is in the order that Calico tries them. With `ending`, it tries none."""

    pools: tuple[str, ...] = ()
    ending: Answer | None = None
    disabled: tuple[str, ...] = ()


class Eligibility:
    def __init__(self, pools: Pools, features: Features) -> None:
        self.features, self.pools = features, pools
        self.by_name = {pool.name: pool for pool in pools}
        self._in_order = [pool for pool in pools if pool.span] if len(pools) <= MOST_POOLS else []
        self._nodes = SelectorIndex(pool.node_selector for pool in self._in_order)
        self._namespaces = SelectorIndex(map(self._namespace_selector, self._in_order))
        self._names = lru_cache(256)(lambda mask: tuple(p.name for p in self._members(mask)))
        ipv6 = self._mask(lambda pool: bool(pool.span and pool.span.family == 6))
        self.of_family = {4: self._mask(lambda pool: True) & ~ipv6, 6: ipv6}
        self._enabled = self._mask(lambda pool: not self.why_off(pool))
        self._for_pods = self._mask(lambda pool: not self.why_not_for_pods(pool))
        self._automatic = self._mask(lambda pool: not self._is_manual(pool))
        self._only_disabled = self._mask(is_only_disabled)
        self.for_pods = {f: self._names(self._for_pods & self.of_family[f]) for f in (4, 6)}
        # By type of tunnel address, the pools whose encapsulation needs it.
        self.tunnels: Counter[str] = Counter()
        for position, pool in enumerate(self._in_order):
            self.tunnels[pool.tunnel] |= 1 << position
        del self.tunnels[""]

    def _mask(self, test: Callable[[Pool], bool]) -> int:
        return sum(1 << position for position, pool in enumerate(self._in_order) if test(pool))

    def _members(self, mask: int) -> Iterator[Pool]:
        while mask:
            yield self._in_order[(mask & -mask).bit_length() - 1]
            mask &= mask - 1

    def _is_manual(self, pool: Pool) -> bool:
        return pool.manual and self.features.assignment_mode

    def _namespace_selector(self, pool: Pool) -> str:
        return pool.namespace_selector if self.features.namespace_selector else ""

    def node_traits(self, node: Node) -> NodeTraits:
        labels = node.labels.as_dict() if self._nodes.reading else {}
        return NodeTraits(node, self._nodes.matching(labels))

    def namespace_traits(self, name: str, namespace: Namespace | None) -> NamespaceTraits:
        """The API server labels every namespace with its name, so that much is always known."""
        known = namespace if namespace and not namespace.unreadable else Namespace(name)
        selected = self._namespaces.matching({NAME_LABEL: name, **known.labels.as_dict()})
        return NamespaceTraits(name, known.labels, selected, known.request, known is namespace)

    def reading_unseen_labels(self, namespace: NamespaceTraits) -> tuple[str, ...]:
        """The pools in use whose selector looks at more of a namespace than we know."""
        mask = 0
        for key, readers in self._namespaces.reading.items():
            mask |= 0 if key == NAME_LABEL and namespace.name else readers
        return self._names(mask & self._enabled & self._automatic)

    def why_off(self, pool: Pool) -> PoolVerdict | None:
        """Why Calico does not count the pool as enabled."""
        if pool.deleting and self.features.skips_deleting_pools:
            return PoolVerdict(pool.name, "deleting", "is being deleted")
        if pool.disabled:
            return PoolVerdict(pool.name, "disabled", "is disabled")
        if not pool.allocatable and self.features.allocatable_condition:
            return PoolVerdict(pool.name, "not-allocatable", "has the condition Allocatable=False")
        return None

    def why_not_for_pods(self, pool: Pool) -> PoolVerdict | None:
        return self.why_off(pool) or _why_not_for("Workload", pool)

    def resolve(self, family: int, named: NamedPools) -> list[Span] | Answer:
        """The plugin turns names into CIDRs first, even for a family that it will not assign."""
        spans = []
        for entry in named.entries:
            pool = self.by_name.get(entry)
            span = parse_go_network(entry) if "/" in entry else pool.span if pool else None
            if span is None or span.family != family:
                what = f"not IPv{family}" if span else "neither a pool nor a CIDR"
                detail = f"{named.source} names {shortened(entry)!r}, which is {what}"
                return refused(Reason.REQUESTED_POOL_UNUSABLE, detail)
            spans.append(span)
        return spans

    def choose(
        self, family: int, named: NamedPools, node: NodeTraits, namespace: NamespaceTraits
    ) -> Choice:
        spans = self.resolve(family, named)
        if isinstance(spans, Answer):
            return Choice(ending=spans)
        choice = self._by_request(named, spans) if spans else self._offer(family, node, namespace)
        if self._enabled & self.of_family[family]:
            return choice
        detail = _sentence(self._members(self.of_family[family]), self.why_off)
        ending = refused(Reason.NO_ENABLED_POOL, detail or f"there is no IPv{family} pool")
        return choice._replace(ending=ending)

    def _by_request(self, named: NamedPools, spans: list[Span]) -> Choice:
        """Named pools are used whatever their selectors and assignmentMode say."""
        at = [[p for p in self.pools.covering(span) if p.span == span] for span in spans]
        asked = [next((p for p in pools[::-1] if not self.why_off(p)), None) for pools in at]
        usable = {p.name: p for p in asked if p and not self.why_not_for_pods(p)}
        if usable and all(asked):
            return Choice(tuple(usable))
        # One entry that is no enabled pool spoils the request, however good the others are.
        index = asked.index(None) if None in asked else 0
        what = f"{shortened(named.entries[index])}, which is no pool's CIDR"
        if at[index] and (verdict := self.why_not_for_pods(at[index][0])):
            what = f"pool {verdict.pool}, which {verdict.why}"
        disabled = tuple({p.name: p for pools in at for p in pools if is_only_disabled(p)})
        ending = refused(Reason.REQUESTED_POOL_UNUSABLE, f"{named.source} names {what}")
        return Choice((), ending, disabled)

    def _offer(self, family: int, node: NodeTraits, namespace: NamespaceTraits) -> Choice:
        def why(pool: Pool) -> PoolVerdict | None:
            return self._why_not_offered(pool, node, namespace)

        pools = self.of_family[family]
        selected = pools & self._automatic & node.selected & namespace.selected
        disabled = self._names(selected & self._only_disabled)
        broken = self._nodes.broken | node.selected & self._namespaces.broken
        for verdict in map(why, self._members(pools & self._enabled & self._automatic & broken)):
            assert verdict
            if verdict.verdict == "unread-selector":
                unseen = f"the selector of pool {verdict.pool}, which {verdict.why}"
                return Choice(ending=unknown(unseen))
            detail = f"pool {verdict.pool} {verdict.why}, and that stops every IPv{family} pool"
            return Choice(ending=refused(Reason.NO_MATCHING_POOL, detail))
        if selected & self._for_pods:
            return Choice(self._names(selected & self._for_pods), None, disabled)
        # Likeliest first: pools that only the node misses, only the namespace, both, and the rest.
        offered = pools & self._for_pods & self._automatic
        neither = offered & ~namespace.selected & ~node.selected
        ranks = offered & namespace.selected, offered & node.selected, neither, pools & ~offered
        ranked = (pool for mask in ranks for pool in self._members(mask))
        detail = _sentence(ranked, why, pools.bit_count())
        return Choice((), refused(Reason.NO_MATCHING_POOL, detail), disabled)

    def excluded(
        self, family: int, named: NamedPools, node: NodeTraits, namespace: NamespaceTraits
    ) -> Iterator[PoolVerdict]:
        spans = self.resolve(family, named)
        for pool in self._members(self.of_family[family]):
            if not spans or isinstance(spans, Answer):
                verdict = self._why_not_offered(pool, node, namespace)
            elif not (verdict := self.why_not_for_pods(pool)) and pool.span not in spans:
                verdict = PoolVerdict(pool.name, "not-requested", f"is not in {named.source}")
            if verdict:
                yield verdict

    def _why_not_offered(
        self, pool: Pool, node: NodeTraits, namespace: NamespaceTraits
    ) -> PoolVerdict | None:
        if self.why_off(pool) or self._is_manual(pool):
            why = "is Manual, so it serves only pods that name it"
            return self.why_not_for_pods(pool) or PoolVerdict(pool.name, "manual", why)
        labels = {NAME_LABEL: namespace.name, **namespace.labels.as_dict()}
        verdict = _mismatch(pool, "node", pool.node_selector, node.node.labels.as_dict())
        verdict = verdict or _mismatch(
            pool, "namespace", self._namespace_selector(pool), labels, seen=namespace.seen
        )
        stops_all = verdict and verdict.verdict in ("invalid-selector", "unread-selector")
        return verdict if stops_all else self.why_not_for_pods(pool) or verdict

    def choose_for_tunnel(
        self, tunnel: str, node: NodeTraits, is_used: Callable[[Pool], bool]
    ) -> Choice | None:
        """As calico-node chooses. None where nothing on the node needs this type of tunnel."""

        def why(pool: Pool) -> PoolVerdict | None:
            labels = node.node.labels.as_dict()
            unselected = _mismatch(pool, "node", pool.node_selector, labels)
            return _why_not_for("Tunnel", pool) or unselected or self.why_off(pool)

        selecting = [
            p for p in self._members(self.tunnels[tunnel] & node.selected) if not p.retired
        ]
        if asked := [pool for pool in selecting if "Tunnel" in pool.allowed_uses]:
            if detail := _sentence(filter(self.why_off, asked), why):
                return Choice(ending=refused(Reason.REQUESTED_POOL_UNUSABLE, detail))
            return Choice(tuple(pool.name for pool in asked))
        needing = selecting or list(filter(is_used, self._members(self.tunnels[tunnel])))
        if not needing:
            return None
        retired = all(pool.retired for pool in needing)
        reason = Reason.NO_ENABLED_POOL if retired else Reason.NO_MATCHING_POOL
        ending = refused(reason, _sentence(iter(needing), why))
        return Choice(ending=ending._replace(pools=tuple(pool.name for pool in needing)))


@lru_cache(maxsize=2)
def eligibility_of(pools: Pools, info: ClusterInfo | None) -> Eligibility:
    """The cache makes a new `Pools` only when one changes, so this lasts from pass to pass."""
    return Eligibility(pools, Features(info))


def is_only_disabled(pool: Pool) -> bool:
    return pool.disabled and not pool.deleting and "Workload" in pool.allowed_uses


def _why_not_for(use: str, pool: Pool) -> PoolVerdict | None:
    if use in pool.allowed_uses:
        return None
    uses = shortened(" and ".join(pool.allowed_uses))
    return PoolVerdict(pool.name, "wrong-use", f"allows only {uses}")


def _mismatch(
    pool: Pool, kind: str, text: str, labels: dict[str, str], *, seen: bool = True
) -> PoolVerdict | None:
    if isinstance(selector := parse_selector(text), BadSelector):
        if selector.over_limit:
            return PoolVerdict(pool.name, "unread-selector", f"is not evaluated: {selector.why}")
        why = f"has a {kind}Selector that does not parse ({selector.why})"
        return PoolVerdict(pool.name, "invalid-selector", why)
    if selector.matches(labels):
        return None
    why = f"selects only {kind}s with {shortened(text)}"
    has = [f"{k}={labels[k]}" if k in labels else f"no label {k}" for k in sorted(selector.keys)]
    if has and seen:
        why += f", and the {kind} has {listed([*map(shortened, has)])}"
    return PoolVerdict(pool.name, f"{kind}-selector", why)


def _sentence(
    pools: Iterator[Pool], why: Callable[[Pool], PoolVerdict | None], total: int = 0
) -> str:
    """The first few. `total` saves counting the others."""
    verdicts = filter(None, map(why, islice(pools, _POOLS_IN_A_SENTENCE)))
    parts = [f"pool {verdict.pool} {verdict.why}" for verdict in verdicts]
    more = total - len(parts) if total else sum(1 for _ in pools)
    return "; ".join([*parts, f"and {more:,} more"] if more else parts)
