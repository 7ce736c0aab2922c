"""The one line that answers "why can my pod not get an address?". The worst comes first."""

import math
from collections import Counter, defaultdict
from collections.abc import Sequence
from typing import NamedTuple

from ipamgc.core import sources
from ipamgc.core.addresses import networks_around
from ipamgc.core.allocator import PoolUse, Reason
from ipamgc.core.catalogue import REPORTED, Kind
from ipamgc.core.findings import Finding
from ipamgc.core.report import Json
from ipamgc.core.words import counted, listed, named

# Kept for an owner that is known to exist, or that only Calico can judge.
_ACCOUNTED_FOR = frozenset({"tunnel", "vm", "load-balancer", "windows-reservation"})


class Diagnosis(Json):
    cause: str
    text: str
    # There is no finding, but something keeps it from being healthy.
    doubt: bool = False


class Relief(NamedTuple):
    """What freeing some leaks would achieve, by the allocator's model."""

    addresses: int = 0
    blocks: int = 0
    starts: int = 0
    waiting: int = 0

    @property
    def sentence(self) -> str:
        gains = [f"returns {counted(self.blocks, 'block')}"] if self.blocks else []
        if self.waiting:
            gains.append(f"lets {self.starts:,} of {counted(self.waiting, 'waiting pod')} start")
        released = f"Releasing {counted(self.addresses, 'address')}"
        return f"{released} {', and '.join(gains) or 'makes room for new pods'}."


def diagnose(
    findings: Sequence[Finding], uses: Sequence[PoolUse], relief: Relief, doubts: Sequence[str]
) -> Diagnosis:
    """`doubts` are clauses, such as "3 pods wait for a sandbox"."""
    facts = _Facts(findings, uses, relief)
    found = (
        facts.lost_pools()
        or facts.duplicates()
        or facts.refusals()
        or facts.unbooked()
        or facts.named_fault()
        or facts.pressure()
        or facts.the_rest()
    )
    if found:
        besides = f" Besides, {doubts[0]}." if doubts else ""
        return Diagnosis(found.cause, found.text + besides)
    if doubts:
        return Diagnosis("healthy", f"No findings, but {', and '.join(doubts)}.", doubt=True)
    allocated = counted(sum(use.allocated for use in uses), "allocation")
    return Diagnosis("healthy", f"Healthy: no leaks among {allocated}.")


def waiting_for_held(held: Sequence[Finding], refused: Sequence[Finding]) -> Counter[str]:
    """By the node that it is held on, the refused pods that a held address would serve."""
    by_address = {finding.address: finding.held_on for finding in held}
    by_pool = {finding.pool: finding.held_on for finding in held}
    nodes = Counter[str]()
    for finding in (finding for finding in refused if finding.pod):
        if finding.reason == Reason.ADDRESS_TAKEN and finding.address in by_address:
            nodes[by_address[finding.address]] += 1
        elif finding.reason in (Reason.NO_FREE_ADDRESS, Reason.NO_FREE_BLOCK):
            nodes.update([by_pool[pool] for pool in finding.pools if pool in by_pool][:1])
    return nodes


class _Facts:
    def __init__(
        self, findings: Sequence[Finding], uses: Sequence[PoolUse], relief: Relief
    ) -> None:
        self._uses, self._relief = uses, relief
        self._of: defaultdict[Kind, list[Finding]] = defaultdict(list)
        for finding in findings:
            self._of[finding.kind].append(finding)
        self._leaks = self._of[Kind.LEAKED_ADDRESS]
        self._also = f" Also {counted(len(self._leaks), 'leaked address')}." if self._leaks else ""

    def _having(self, kind: Kind, reason: str) -> list[Finding]:
        return [finding for finding in self._of[kind] if finding.reason == reason]

    @property
    def _has_faults(self) -> bool:
        routine = Kind.POOL_EXHAUSTED, Kind.EMPTY_BLOCK, Kind.ORPHAN_HANDLE, Kind.STALE_AFFINITY
        return any(self._of[kind] for kind in REPORTED if kind not in routine)

    def lost_pools(self) -> Diagnosis | None:
        if self._uses or not (found := self._having(Kind.OUTSIDE_POOLS, "pool-lost")):
            return None
        addresses = [finding.address or 0 for finding in found]
        ranges = " and ".join(network.cidr for network in networks_around(addresses))
        text = (
            f"IPAM's data is lost: there is no pool and no block, and {counted(len(found), 'pod')} "
            f"run in {ranges}. First create the IPPool again as it was, then run `ipamgc repair`."
        )
        return Diagnosis("network", text)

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
        if familiar := self._familiar_cause(worst):
            return Diagnosis(familiar.cause, f"{familiar.text} {_who(refused)}.")
        text = f"Cannot allocate: {worst[0].detail}. {_who(refused)}."
        if nodes := sorted(waiting_for_held(self._of[Kind.HELD_ADDRESS], refused)):
            text += f" It is held on {named('node', nodes)}, which has not been heard from."
        return Diagnosis("cannot-allocate", text + self._also)

    def _familiar_cause(self, refused: list[Finding]) -> Diagnosis | None:
        """Leaks, a storm, real use and the block limit go by their own names."""
        first = refused[0]
        leaks = [leak for leak in self._leaks if leak.pool in first.pools]
        if first.reason == Reason.NO_FREE_ADDRESS:
            return _storm(leaks) or self._full(first.pools, [f for f in refused if f.pod])
        if first.reason == Reason.ADDRESS_TAKEN:
            wanted = {finding.address for finding in refused}
            if taken := sum(leak.address in wanted for leak in self._leaks):
                leaked = counted(taken, "leaked address")
                return Diagnosis("leaks", f"Leaks: pods ask for {leaked}.")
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

    def _full(self, pools: tuple[str, ...], waiting: Sequence[Finding] = ()) -> Diagnosis | None:
        """None if something other than leaks and real use fills them."""
        full = f"pool {pools[0]} is full" if len(pools) == 1 else f"{len(pools)} pools are full"
        uses = [use for use in self._uses if use.pool and use.pool.name in pools]
        more = _pool_that_would_do(uses, waiting)
        if leaked := sum(leak.pool in pools for leak in self._leaks):
            leaks, starts = counted(leaked, "leaked address"), self._relief.starts
            if starts * 2 >= len(waiting):
                return Diagnosis("leaks", f"Leaks: {full}, with {leaks}.")
            few = f"freeing its {leaks} would let only {starts:,} start"
            return Diagnosis("capacity", f"Real capacity: {full}, and {few}.{more}")
        unproven = sum((use.kept for use in uses), Counter[str]())
        unproven["cooldown"] = sum(f.pool in pools for f in self._of[Kind.COOLING_ADDRESS])
        for reason in _ACCOUNTED_FOR:
            del unproven[reason]
        if all(use.is_mostly_reserved for use in uses):
            return None
        if not unproven.total():
            return Diagnosis("capacity", f"Real capacity: {full}, and nothing is leaked.{more}")
        allocated, (reason, _) = sum(use.allocated for use in uses), unproven.most_common(1)[0]
        kept = f"{unproven.total():,} of {allocated:,} addresses are kept with no sign of use"
        if unproven.total() * 2 < allocated:
            return Diagnosis("capacity", f"Real capacity: {full}, though {kept} ({reason}).{more}")
        cause = "cannot-allocate" if self._of[Kind.CANNOT_ALLOCATE] else "other"
        return Diagnosis(cause, f"Kept addresses: {full}, and {kept} ({reason}).")

    def unbooked(self) -> Diagnosis | None:
        if not (found := self._of[Kind.UNALLOCATED_ADDRESS]):
            return None
        addresses = counted(len(found), "address")
        text = f"{addresses} in use but not booked, so Calico may hand them out"
        if not any(use.blocks for use in self._uses):
            text = f"all of Calico's IPAM blocks are lost. {text}"
        return Diagnosis("unbooked", f"Unbooked: {text} again.{self._also}")

    def named_fault(self) -> Diagnosis | None:
        """The commonest cause of the most urgent kind that has a headline in the catalogue."""
        for found in map(self._of.__getitem__, Kind):
            if found and (headline := found[0].traits.headline):
                detail = Counter(finding.detail for finding in found).most_common(1)[0][0]
                same = [finding for finding in found if finding.detail == detail]
                others = f" And {len(found) - len(same):,} more." * (len(same) < len(found))
                cause, opening = headline
                return Diagnosis(cause, f"{opening}: {_with_subject(same)}.{others}{self._also}")
        return None

    def pressure(self) -> Diagnosis | None:
        """What has run out without stopping a pod, as far as the model can tell."""
        if storm := _storm(self._leaks):
            return storm
        for full in self._having(Kind.POOL_EXHAUSTED, "no-free-address"):
            # A pool that is meant to be full, as one of fixed addresses is, hides no real fault.
            familiar = self._full((full.pool,))
            if familiar and (familiar.cause == "leaks" or not self._has_faults):
                return familiar
        for node in self._having(Kind.BLOCK_LIMIT, "at-limit"):
            text = f"Block limit: node {node.node} has {node.detail}."
            return Diagnosis("block-limit", text + self._also)
        for full in self._having(Kind.POOL_EXHAUSTED, "no-free-block"):
            text = f"No free blocks: pool {full.pool} has free addresses, all in claimed blocks."
            return Diagnosis("no-free-blocks", text + self._also)
        return None

    def the_rest(self) -> Diagnosis | None:
        holds = ""
        if held := self._of[Kind.HELD_ADDRESS]:
            nodes = named("node", sorted({finding.held_on for finding in held}))
            holds = f" Held: {counted(len(held), 'address')} on {nodes}, not heard from."
        if self._leaks:
            leaked = counted(len(self._leaks), "leaked address")
            allocated = sum(u.allocated for u in self._uses)
            return Diagnosis("leaks", f"Leaks: {leaked} among {allocated:,} allocated.{holds}")
        if kinds := [kind for kind in REPORTED if self._of[kind]]:
            others = counted(sum(len(self._of[kind]) for kind in kinds), "other finding")
            text = holds.strip() or f"No leaked addresses, but {others}: {listed(kinds)}."
            return Diagnosis("other", text)
        return None


def _with_subject(same: Sequence[Finding]) -> str:
    """Their common detail, after whom it is about, unless it says that itself."""
    pods, nodes = sorted({f.pod for f in same} - {""}), sorted({f.node for f in same})
    if pods:
        who = f"pod {pods[0]}" if len(pods) == 1 else counted(len(pods), "pod")
        subject = f"{who} on {named('node', nodes)}"
    elif same[0].kind is Kind.SERVICE_PENDING:
        subject = named("Service", [finding.name for finding in same])
    else:
        return same[0].detail
    return f"{subject}, where {same[0].detail}" if same[0].detail else subject


def _pool_that_would_do(uses: Sequence[PoolUse], waiting: Sequence[Finding]) -> str:
    """Whole blocks for the waiting pods of each node, in the first full pool's block size."""
    pool = next((use.pool for use in uses if use.pool), None)
    if not (waiting and pool):
        return ""
    by_node = Counter(finding.node for finding in waiting)
    blocks = sum(math.ceil(pods / pool.addresses_per_block) for pods in by_node.values())
    return f" One more pool of /{pool.block_size - (blocks - 1).bit_length()} would do."


def _storm(leaks: Sequence[Finding]) -> Diagnosis | None:
    if (storm := sources.storm(leaks)) is None:
        return None
    pods, name = storm.pods, storm.name
    who = f"pod {name} has" if pods == 1 else f"{pods:,} pods of {name} have"
    return Diagnosis("retry-storm", f"Retry storm: {who} leaked {storm.leaked:,} addresses.")


def _who(refused: Sequence[Finding]) -> str:
    pods = [finding.pod for finding in refused if finding.pod]
    if len(pods) == 1:
        return f"Pod {pods[0]} cannot get an address"
    if pods:
        return f"{len(pods):,} pods cannot get an address"
    where = f"node {refused[0].node}" if len(refused) == 1 else counted(len(refused), "node")
    return f"No new pod can get an address on {where}"
