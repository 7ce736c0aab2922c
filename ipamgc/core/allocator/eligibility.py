"""Which pools a request may draw on, before anyone looks at what is left in them."""

import re
from collections.abc import Iterable, Mapping
from typing import NamedTuple

from ipamgc.core.addresses import Span, parse_cidr
from ipamgc.core.allocator import fixes
from ipamgc.core.allocator.answers import Answer, PoolVerdict, Reason, refused, unknown
from ipamgc.core.allocator.cluster import Features
from ipamgc.core.allocator.requests import NamedPools
from ipamgc.core.model import Pool
from ipamgc.core.selectors import (
    EVERYTHING,
    InvalidSelectorError,
    Selector,
    SelectorLimitError,
    parse_selector,
)
from ipamgc.core.words import listed, shortened

WORKLOAD = "Workload"

Labels = Mapping[str, str]


class Choice(NamedTuple):
    """`pools` is in the order that Calico tries them. With `ending`, it tries none."""

    pools: tuple[Pool, ...] = ()
    excluded: tuple[PoolVerdict, ...] = ()
    ending: Answer | None = None


def selector_or_error(text: str) -> Selector | InvalidSelectorError | SelectorLimitError:
    try:
        return parse_selector(text)
    except (InvalidSelectorError, SelectorLimitError) as error:
        return error


class Pools:
    def __init__(self, pools: Iterable[Pool], features: Features) -> None:
        self._features = features
        # One copy of each, since a pool for every namespace repeats them many times over.
        self._verdicts: dict[PoolVerdict, PoolVerdict] = {}
        self.by_name = {pool.name: pool for pool in sorted(pools, key=lambda pool: pool.name)}
        self.of_family = {
            family: [p for p in self.by_name.values() if p.span and p.span.family == family]
            for family in (4, 6)
        }
        self.enabled = {
            family: [pool for pool in pools if not self.why_off(pool)]
            for family, pools in self.of_family.items()
        }
        self._enabled_by_span = {p.span: p for pools in self.enabled.values() for p in pools}
        automatic = [p for pools in self.enabled.values() for p in pools if not self._is_manual(p)]
        texts = {t for p in self.by_name.values() for t in (p.node_selector, self._namespaces(p))}
        self._selectors = {text: selector_or_error(text) for text in texts}
        self.node_selectors = self._valid(pool.node_selector for pool in automatic)
        self.namespace_selectors = self._valid(map(self._namespaces, automatic))

    def _valid(self, texts: Iterable[str]) -> list[Selector]:
        selectors = (self._selectors[text] for text in sorted(set(texts)))
        return [s for s in selectors if isinstance(s, Selector) and s is not EVERYTHING]

    def _is_manual(self, pool: Pool) -> bool:
        return pool.manual and self._features.assignment_mode

    def _namespaces(self, pool: Pool) -> str:
        return pool.namespace_selector if self._features.namespace_selector else ""

    def why_off(self, pool: Pool) -> PoolVerdict | None:
        """Why Calico does not count the pool as enabled."""
        if pool.deleting and self._features.skips_deleting_pools:
            return PoolVerdict(pool.name, "deleting", "is being deleted")
        if pool.disabled:
            return PoolVerdict(pool.name, "disabled", "is disabled")
        if not pool.allocatable and self._features.allocatable_condition:
            return PoolVerdict(pool.name, "not-allocatable", "has the condition Allocatable=False")
        return None

    def why_not_for_pods(self, pool: Pool) -> PoolVerdict | None:
        if off := self.why_off(pool):
            return off
        if WORKLOAD not in pool.allowed_uses:
            uses = shortened(" and ".join(pool.allowed_uses))
            return PoolVerdict(pool.name, "wrong-use", f"allows only {uses}")
        return None

    def for_pods(self, family: int) -> list[Pool]:
        return [pool for pool in self.enabled[family] if WORKLOAD in pool.allowed_uses]

    def resolve(self, family: int, named: NamedPools) -> list[Span] | Answer:
        """The plugin turns names into CIDRs first, even for a family that it will not assign."""
        spans = []
        for entry in named.entries:
            pool = self.by_name.get(entry)
            span = _cidr(entry) or (pool.span if pool else None)
            if span is None or span.family != family:
                what = f"not IPv{family}" if span else "neither a pool nor a CIDR"
                detail = f"{named.source} names {shortened(entry)!r}, which is {what}"
                return refused(Reason.REQUESTED_POOL_UNUSABLE, detail)
            spans.append(span)
        return spans

    def choose(self, family: int, named: NamedPools, node: Labels, namespace: Labels) -> Choice:
        spans = self.resolve(family, named)
        if isinstance(spans, Answer):
            return Choice(ending=spans)
        if not self.enabled[family]:
            return self._none_enabled(family)
        if spans:
            return self._by_request(family, named, spans)
        return self._by_selectors(family, node, namespace)

    def _none_enabled(self, family: int) -> Choice:
        pools = self.of_family[family]
        excluded = tuple(filter(None, map(self.why_off, pools)))
        detail = _sentence(excluded) or f"there is no IPv{family} pool"
        fix = next(filter(None, map(self._enabling, pools)), "")
        return Choice((), excluded, refused(Reason.NO_ENABLED_POOL, detail, fix))

    def _enabling(self, pool: Pool) -> str:
        helps = pool.disabled and not pool.deleting and WORKLOAD in pool.allowed_uses
        return fixes.enable_pool(pool.name) if helps else ""

    def _by_request(self, family: int, named: NamedPools, spans: list[Span]) -> Choice:
        """Named pools are used whatever their selectors and assignmentMode say."""
        asked = [self._enabled_by_span.get(span) for span in spans]
        usable = {p.name: p for p in asked if p and WORKLOAD in p.allowed_uses}
        excluded = tuple(
            self.why_not_for_pods(pool)
            or PoolVerdict(pool.name, "not-requested", f"is not in {named.source}")
            for pool in self.of_family[family]
            if pool.name not in usable
        )
        if usable and all(asked):
            return Choice(tuple(usable.values()), excluded)
        # One entry that is no enabled pool spoils the request, however good the others are.
        index = asked.index(None) if None in asked else 0
        pool = next((p for p in self.of_family[family] if p.span == spans[index]), None)
        if pool and (verdict := self.why_not_for_pods(pool)):
            what, fix = f"pool {pool.name}, which {verdict.why}", self._enabling(pool)
        else:
            what, fix = f"{shortened(named.entries[index])}, which is no pool's CIDR", ""
        detail = f"{named.source} names {what}"
        return Choice((), excluded, refused(Reason.REQUESTED_POOL_UNUSABLE, detail, fix))

    def _by_selectors(self, family: int, node: Labels, namespace: Labels) -> Choice:
        usable, excluded, ending = [], [], None
        for pool in self.of_family[family]:
            verdict = self.why_off(pool) or self._why_unselected(pool, node, namespace)
            if verdict and verdict.verdict == "invalid-selector":
                detail = f"{_sentence([verdict])}, and that stops every IPv{family} pool"
                ending = ending or refused(Reason.NO_MATCHING_POOL, detail)
            elif verdict and verdict.verdict == "unread-selector":
                ending = ending or unknown(f"the selector of pool {pool.name}, which {verdict.why}")
            else:
                verdict = self.why_not_for_pods(pool) or verdict
            if verdict:
                excluded.append(self._verdicts.setdefault(verdict, verdict))
            else:
                usable.append(pool)
        if not usable and not ending:
            # A selector is the likelier cause, so those pools are named first.
            ranked = sorted(excluded, key=lambda verdict: not verdict.verdict.endswith("selector"))
            ending = refused(Reason.NO_MATCHING_POOL, _sentence(ranked))
        return Choice(() if ending else tuple(usable), tuple(excluded), ending)

    def _why_unselected(self, pool: Pool, node: Labels, namespace: Labels) -> PoolVerdict | None:
        if self._is_manual(pool):
            return PoolVerdict(
                pool.name, "manual", "is Manual, so it serves only pods that name it"
            )
        for kind, text, labels in (
            ("node", pool.node_selector, node),
            ("namespace", self._namespaces(pool), namespace),
        ):
            selector = self._selectors[text]
            if isinstance(selector, InvalidSelectorError):
                why = f"has a {kind}Selector that does not parse ({selector})"
                return PoolVerdict(pool.name, "invalid-selector", why)
            if isinstance(selector, SelectorLimitError):
                return PoolVerdict(pool.name, "unread-selector", f"is not evaluated: {selector}")
            if not selector.matches(labels):
                why = f"selects only {kind}s with {shortened(text)}"
                return PoolVerdict(pool.name, f"{kind}-selector", why)
        return None

    def missing_label(
        self, pool: Pool, node: Labels, namespace: Labels
    ) -> tuple[str, str, str] | None:
        """The kind, key and value of one new label that would make the pool usable."""
        if self.why_not_for_pods(pool) or self._is_manual(pool):
            return None
        nodes, namespaces = (
            self._selectors[t] for t in (pool.node_selector, self._namespaces(pool))
        )
        if not (isinstance(nodes, Selector) and isinstance(namespaces, Selector)):
            return None
        # A label that is already there means something to others, so it is never changed.
        for kind, selector, labels, rest_matches in (
            ("node", nodes, node, namespaces.matches(namespace)),
            ("namespace", namespaces, namespace, nodes.matches(node)),
        ):
            if rest_matches and selector.satisfied_by and selector.satisfied_by[0] not in labels:
                return kind, *selector.satisfied_by
        return None


def _cidr(text: str) -> Span | None:
    try:
        # Python also takes a bare address, a netmask and a zone.
        return parse_cidr(text, strict=False) if re.fullmatch(r"[^/%]+/\d+", text) else None
    except ValueError:
        return None


def _sentence(verdicts: Iterable[PoolVerdict]) -> str:
    return listed([f"pool {verdict.pool} {verdict.why}" for verdict in verdicts], "; ")
