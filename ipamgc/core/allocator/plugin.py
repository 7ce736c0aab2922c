"""One request, through the plugin's steps in order, and where it rests on something unseen."""

from collections.abc import Collection, Iterable
from functools import cached_property
from itertools import islice

from ipamgc.core.addresses import Address
from ipamgc.core.allocator import fixes, search
from ipamgc.core.allocator.answers import Answer, Outcome, Reason, unknown
from ipamgc.core.allocator.eligibility import Choice, Pools
from ipamgc.core.allocator.evidence import Evidence
from ipamgc.core.allocator.requests import NAME_LABEL, Host, NamedPools, Tenant, Wish, read_wish
from ipamgc.core.allocator.search import Supply
from ipamgc.core.allocator.stock import Stock
from ipamgc.core.model import Request
from ipamgc.core.selectors import parse_selector

WORST_FIRST = {Outcome.REFUSED: 0, Outcome.UNKNOWN: 1, Outcome.SERVED: 2}

_POOLS_TRIED_FOR_A_FIX = 16


class Plugin:
    def __init__(self, pools: Pools, stock: Stock, supply: Supply, evidence: Evidence) -> None:
        self._pools, self._stock, self._supply, self._evidence = pools, stock, supply, evidence
        self._choices: dict[object, Choice] = {}
        self._wishes: dict[tuple[Request, Request], Wish | Answer] = {}

    @cached_property
    def _unseen_rules(self) -> str:
        cluster = self._stock.cluster
        if "ippools" in cluster.unseen:
            return "the IPPools"
        for kind, records in (
            ("IPPool", cluster.pools()),
            ("IPReservation", cluster.reservations()),
            ("IPAMConfig", [cluster.ipam_config]),
        ):
            for record in records:
                if record.unreadable:
                    return f"{kind} {record.name}, which would not decode"
        return ""

    def wish(self, request: Request, tenant: Tenant) -> Wish | Answer:
        key = request, tenant.request
        if key not in self._wishes:
            self._wishes[key] = read_wish(request, tenant.request, self._stock.features)
        return self._wishes[key]

    def choice(self, family: int, named: NamedPools, host: Host, tenant: Tenant) -> Choice:
        key = (family, named) if named.entries else (family, host.selected, tenant.selected)
        if key not in self._choices:
            self._choices[key] = self._pools.choose(family, named, host.labels, tenant.labels)
        return self._choices[key]

    def answer(
        self, request: Request, host: Host, tenant: Tenant, held: Collection[Address] = ()
    ) -> Answer:
        wish = self.wish(request, tenant)
        if isinstance(wish, Answer):
            return wish
        if self._unseen_rules:
            return unknown(self._unseen_rules)
        if wish.addresses:
            return _worst(
                search.assign(address, host, self._pools, self._stock, held=address in held)
                for address in wish.addresses
            )
        for family, named in wish.pools.items():
            if named.entries and isinstance(failure := self._pools.resolve(family, named), Answer):
                return failure._replace(family=family)
        if wish.families:
            return _worst(self._in_family(f, wish.pools[f], host, tenant) for f in wish.families)
        return self._by_cni_file(wish, host, tenant)

    def _by_cni_file(self, wish: Wish, host: Host, tenant: Tenant) -> Answer:
        """For a request that leaves the families to a file that we cannot read."""
        evidence = self._evidence
        answers = [self._in_family(f, wish.pools[f], host, tenant) for f in evidence.families]
        # It asks for at least one, so if all would fail it does not matter which.
        if all(answer.outcome is Outcome.REFUSED for answer in answers):
            return _worst(sorted(answers, key=lambda a: a.family not in evidence.asked_for))
        for index, answer in enumerate(answers):
            family, fails = answer.family, answer.outcome is Outcome.REFUSED
            unseen = f"whether the node's CNI file asks for IPv{family}"
            if family not in evidence.asked_for or (fails and evidence.is_dropped(family)):
                answers[index] = (
                    answer.resting_on(unseen) if fails else answer._replace(unseen=unseen)
                )
            elif fails and not tenant.seen and self._stock.features.ip_families:
                answers[index] = answer.resting_on("whether the namespace has ipFamilies")
        return _worst(answers)

    def _in_family(self, family: int, named: NamedPools, host: Host, tenant: Tenant) -> Answer:
        choice = self.choice(family, named, host, tenant)
        answer = choice.ending or self._supply.find(
            host.name, family, choice.pools, windows=host.windows
        )
        eligible = tuple(pool.name for pool in choice.pools)
        answer = answer._replace(family=family, eligible=eligible, excluded=choice.excluded)
        if answer.reason == Reason.NO_MATCHING_POOL and not choice.pools:
            answer = answer._replace(fix=self._relabelling(choice, host, tenant))
        if tenant.seen or named.entries:
            return answer
        return self._without_namespace(answer, named, host, tenant)

    def _relabelling(self, choice: Choice, host: Host, tenant: Tenant) -> str:
        for verdict in islice(choice.excluded, _POOLS_TRIED_FOR_A_FIX):
            pool = self._pools.by_name[verdict.pool]
            if label := self._pools.missing_label(pool, host.labels, tenant.labels):
                kind, key, value = label
                return fixes.label(kind, host.name if kind == "node" else tenant.name, key, value)
        return ""

    def _without_namespace(
        self, answer: Answer, named: NamedPools, host: Host, tenant: Tenant
    ) -> Answer:
        """Keep the answer only where no label or pool annotation of the namespace could turn it."""
        known = {NAME_LABEL} if tenant.name else set()
        by_labels = any(selector.keys - known for selector in self._pools.namespace_selectors)
        pools = self._pools.for_pods(answer.family)
        if answer.outcome is Outcome.REFUSED and (by_labels or not named.source):
            # What no pool gives alone, no set of pools gives.
            for pool in pools:
                alone = self._supply.find(host.name, answer.family, [pool], windows=host.windows)
                if alone.outcome is not Outcome.REFUSED:
                    return answer.resting_on("the labels and annotations of Namespaces")
        if answer.outcome is Outcome.SERVED and by_labels:
            pool = self._pools.by_name[answer.pools[0]]
            if parse_selector(pool.namespace_selector).keys - known:
                return answer._replace(detail="").resting_on("the labels of Namespaces")
        return answer


def _worst(answers: Iterable[Answer]) -> Answer:
    """A pod needs every one of its families."""
    families = tuple(answers)
    worst = min(families, key=lambda answer: WORST_FIRST[answer.outcome])
    if worst.outcome is Outcome.SERVED:
        sure = [answer for answer in families if not answer.unseen] or [worst]
        worst = sure[0]._replace(pools=tuple(name for answer in sure for name in answer.pools))
    return worst._replace(families=families)
