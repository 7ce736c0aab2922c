"""The one line that answers "why can my pod not get an address?". The worst comes first."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from typing import NamedTuple

from ipamgc.core import sources
from ipamgc.core.allocator import PoolUse, Reason
from ipamgc.core.findings import REPORTED, Finding, Kind
from ipamgc.core.words import counted

# Kept for an owner that is known to exist, or that only Calico can judge.
_ACCOUNTED_FOR = frozenset({"tunnel", "vm", "load-balancer", "windows-reservation"})


class Diagnosis(NamedTuple):
    cause: str
    text: str


def diagnose(
    findings: Sequence[Finding], uses: Sequence[PoolUse], maybe_refused: int = 0
) -> Diagnosis:
    """`maybe_refused` counts the waiting pods whose refusal rests on something that is unseen."""
    facts = _Facts(findings, uses)
    return (
        facts.duplicates()
        or facts.refusals()
        or facts.unbooked()
        or facts.pressure()
        or facts.the_rest(maybe_refused)
    )


class _Facts:
    def __init__(self, findings: Sequence[Finding], uses: Sequence[PoolUse]) -> None:
        self._uses = uses
        self._of: defaultdict[Kind, list[Finding]] = defaultdict(list)
        for finding in findings:
            self._of[finding.kind].append(finding)
        self._leaks = self._of[Kind.LEAKED_ADDRESS]
        self._also = f" Also {counted(len(self._leaks), 'leaked address')}." if self._leaks else ""

    def _having(self, kind: Kind, reason: str) -> list[Finding]:
        return [finding for finding in self._of[kind] if finding.reason == reason]

    def duplicates(self) -> Diagnosis | None:
        if not (found := self._of[Kind.DUPLICATE_ADDRESS]):
            return None
        text = f"Duplicates: {counted(len(found), 'address')} held more than once."
        if unbooked := self._of[Kind.UNALLOCATED_ADDRESS]:
            text += f" {counted(len(unbooked), 'address')} in use but not booked."
        if refused := self._of[Kind.CANNOT_ALLOCATE]:
            text += f" {_who(refused)}."
        return Diagnosis("duplicates", text)

    def refusals(self) -> Diagnosis | None:
        """The cause that stops most pods, or with no pod waiting, most nodes."""
        refused = self._of[Kind.CANNOT_ALLOCATE]
        causes = defaultdict(list)
        for finding in [finding for finding in refused if finding.pod] or refused:
            causes[finding.reason, finding.pools].append(finding)
        if not causes:
            return None
        worst = causes[min(causes, key=lambda cause: (-len(causes[cause]), cause))]
        if named := self._familiar_cause(worst):
            return Diagnosis(named.cause, f"{named.text} {_who(refused)}.")
        text = f"Cannot allocate: {worst[0].detail}. {_who(refused)}."
        return Diagnosis("cannot-allocate", text + self._also)

    def _familiar_cause(self, refused: list[Finding]) -> Diagnosis | None:
        """Leaks, a storm, real use and the block limit go by their own names."""
        first = refused[0]
        leaks = [leak for leak in self._leaks if leak.pool in first.pools]
        if first.reason == Reason.NO_FREE_ADDRESS:
            return _storm(leaks) or self._full(first.pools)
        if first.reason == Reason.ADDRESS_TAKEN:
            wanted = {finding.address for finding in refused}
            if taken := sum(leak.address in wanted for leak in self._leaks):
                return Diagnosis(
                    "leaks", f"Leaks: pods ask for {counted(taken, 'leaked address')}."
                )
        nodes = {finding.node for finding in refused}
        own = [leak for leak in leaks if leak.node in nodes]
        if first.reason == Reason.BLOCK_LIMIT:
            text = f"Block limit: on {first.node}, {first.detail}.{self._also}"
            return _storm(own) or Diagnosis("block-limit", text)
        if first.reason == Reason.NO_FREE_BLOCK:
            without = {f.pool for f in self._having(Kind.POOL_EXHAUSTED, "no-free-block")}
            text = f"No free blocks: {first.detail}.{self._also}"
            claimed = without.intersection(first.pools)
            return _storm(own) or (Diagnosis("no-free-blocks", text) if claimed else None)
        return None

    def _full(self, pools: tuple[str, ...]) -> Diagnosis | None:
        """None if something other than leaks and real use fills them."""
        full = f"pool {pools[0]} is full" if len(pools) == 1 else f"{len(pools)} pools are full"
        if leaked := sum(leak.pool in pools for leak in self._leaks):
            return Diagnosis("leaks", f"Leaks: {full}, with {counted(leaked, 'leaked address')}.")
        uses = [use for use in self._uses if use.pool and use.pool.name in pools]
        unproven = sum((use.kept for use in uses), Counter[str]())
        unproven["cooldown"] = sum(f.pool in pools for f in self._of[Kind.COOLING_ADDRESS])
        for reason in _ACCOUNTED_FOR:
            del unproven[reason]
        if all(use.is_mostly_reserved for use in uses):
            return None
        if not unproven.total():
            return Diagnosis("capacity", f"Real capacity: {full}, and nothing in it is leaked.")
        allocated, (reason, _) = sum(use.allocated for use in uses), unproven.most_common(1)[0]
        kept = f"{unproven.total():,} of {allocated:,} addresses are kept with no sign of use"
        if unproven.total() * 2 < allocated:
            return Diagnosis("capacity", f"Real capacity: {full}, though {kept} ({reason}).")
        cause = "cannot-allocate" if self._of[Kind.CANNOT_ALLOCATE] else "other"
        return Diagnosis(cause, f"Kept addresses: {full}, and {kept} ({reason}).")

    def unbooked(self) -> Diagnosis | None:
        if not (found := self._of[Kind.UNALLOCATED_ADDRESS]):
            return None
        text = (
            f"{counted(len(found), 'address')} in use but not booked, so Calico may hand them out"
        )
        if not any(use.blocks for use in self._uses):
            text = f"all of Calico's IPAM blocks are lost. {text}"
        return Diagnosis("unbooked", f"Unbooked: {text} again.{self._also}")

    def pressure(self) -> Diagnosis | None:
        """What has run out without stopping a pod, as far as the model can tell."""
        if storm := _storm(self._leaks):
            return storm
        for full in self._having(Kind.POOL_EXHAUSTED, "no-free-address"):
            if named := self._full((full.pool,)):
                return named
        for node in self._having(Kind.BLOCK_LIMIT, "at-limit"):
            text = f"Block limit: node {node.node} has {node.detail}."
            return Diagnosis("block-limit", text + self._also)
        for full in self._having(Kind.POOL_EXHAUSTED, "no-free-block"):
            text = f"No free blocks: pool {full.pool} has free addresses, all in claimed blocks."
            return Diagnosis("no-free-blocks", text + self._also)
        return None

    def the_rest(self, maybe_refused: int) -> Diagnosis:
        allocated = sum(use.allocated for use in self._uses)
        if self._leaks:
            leaked = counted(len(self._leaks), "leaked address")
            return Diagnosis("leaks", f"Leaks: {leaked} among {allocated:,} allocated.")
        if others := sum(len(self._of[kind]) for kind in REPORTED):
            text = f"No leaked addresses, but {counted(others, 'other finding')}."
            return Diagnosis("other", text)
        if maybe_refused:
            pods = counted(maybe_refused, "waiting pod")
            return Diagnosis("healthy", f"No findings, but Calico may be refusing {pods}.")
        if unjudged := sum(use.kept["not-in-dump"] for use in self._uses):
            text = f"No findings, but {unjudged:,} of {allocated:,} allocations were not judged."
            return Diagnosis("healthy", text)
        return Diagnosis("healthy", f"Healthy: no leaks among {counted(allocated, 'allocation')}.")


def _storm(leaks: Sequence[Finding]) -> Diagnosis | None:
    if (storm := sources.storm(leaks)) is None:
        return None
    who = (
        f"pod {storm.name} has" if storm.pods == 1 else f"{storm.pods:,} pods of {storm.name} have"
    )
    return Diagnosis("retry-storm", f"Retry storm: {who} leaked {storm.leaked:,} addresses.")


def _who(refused: Sequence[Finding]) -> str:
    pods = [finding.pod for finding in refused if finding.pod]
    if len(pods) == 1:
        return f"Pod {pods[0]} cannot get an address"
    if pods:
        return f"{len(pods):,} pods cannot get an address"
    where = f"node {refused[0].node}" if len(refused) == 1 else counted(len(refused), "node")
    return f"No new pod can get an address on {where}"
