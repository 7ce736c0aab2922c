"""Whether a finding will be written, and when. The controller and every command ask here.

Times are seconds on any one monotonic clock.
"""

import math
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field, replace
from enum import Enum, auto
from typing import NamedTuple

from ipamgc.core.addresses import LAST_ADDRESS, Span, span_of_cidr, span_of_name
from ipamgc.core.catalogue import Kind, Wait
from ipamgc.core.findings import Finding
from ipamgc.core.model import namespace_of
from ipamgc.core.repairs import RepairOptions
from ipamgc.core.verdicts import may_be_static_pod

# A CNI ADD can be in flight for two minutes, and looks like garbage meanwhile.
IN_FLIGHT_FLOOR = 180.0
# A VM that is restarted or re-created has neither object for a while.
VM_FLOOR = 300.0
# Up to this many pods never open the breaker, so that a small cluster can be cleaned at all.
TOLERATED_PODS = 20
NEVER = math.inf


@dataclass(frozen=True, kw_only=True)
class Scope:
    """Where ipamgc may write. Empty `pools` or `namespaces` means all of them."""

    pools: frozenset[str] = frozenset()
    namespaces: frozenset[str] = frozenset()
    kept_namespaces: frozenset[str] = frozenset()
    kept_spans: tuple[Span, ...] = ()

    def covers(self, finding: Finding) -> bool:
        return not (self.why_kept(finding) or self.why_outside(finding))

    def why_kept(self, finding: Finding) -> str:
        """The field of the configuration that protects it, from the commands too, if one does."""
        if self.kept_namespaces and not self.kept_namespaces.isdisjoint(_namespaces(finding)):
            return "keep.namespaces"
        if any(kept.overlaps(span) for kept in self.kept_spans for span in _spans(finding)):
            return "keep.cidrs"
        return ""

    def why_outside(self, finding: Finding) -> str:
        """The field of the configuration that leaves it out, if one does."""
        if self.pools and not self.pools.issuperset(finding.pools or [finding.pool]):
            return "pools"
        # Blocks, handles, affinities and tunnels belong to no namespace, so a list rules them out.
        if self.namespaces and not self.namespaces.issuperset(_namespaces(finding)):
            return "namespaces"
        return ""

    def count_pods(self, by_namespace: Mapping[str, int], by_pool: Mapping[str, int]) -> int:
        """About how many pods are in scope. A pool has at most one for each of its allocations."""
        pods = sum(
            count
            for name, count in by_namespace.items()
            if name not in self.kept_namespaces and (not self.namespaces or name in self.namespaces)
        )
        return min(pods, sum(by_pool.get(name, 0) for name in self.pools)) if self.pools else pods


def _namespaces(finding: Finding) -> set[str]:
    """Of all that a write would touch. The empty name stands for what is in no namespace."""
    # A stopped VM's address names no pod, but its handle is <network>.vmi.<namespace>.<VM>.
    of_vm = finding.handle.partition(".vmi.")[2].partition(".")[0]
    pods = (pod for pod in (finding.pod or of_vm, finding.displaced) if pod is not None)
    return {*map(namespace_of, pods)} | ({of_vm} - {""})


def _spans(finding: Finding) -> list[Span]:
    if finding.address is not None:
        # Booking it would create its whole block.
        whole = finding.reason == "no-block" and span_of_name(finding.name)
        return [whole or Span(finding.address, finding.address)]
    cidrs = finding.blocks or filter(None, [finding.block])
    return [span_of_cidr(cidr) or Span(0, LAST_ADDRESS) for cidr in cidrs]


class Breaker(NamedTuple):
    """When many living pods would lose an address at once, the fault is more likely ours."""

    limit_percent: float = 100
    accused: int = 0
    pods: int = 0

    @property
    def is_open(self) -> bool:
        return self.accused > TOLERATED_PODS and self.accused * 100 > self.limit_percent * self.pods

    @property
    def message(self) -> str:
        return (
            f"Releases are paused: {self.accused} of {self.pods} pods in scope still exist and "
            f"would lose an address, which is over the limit of {self.limit_percent:g}%."
        )


@dataclass(frozen=True, kw_only=True)
class WritePolicy:
    """The controller has it from its configuration, and a command from its options."""

    # Grace periods. NEVER turns that collection off.
    leak: float
    deleted_node: float
    orphan: float
    repair: float = NEVER
    unsafe_short_grace: bool = False
    scope: Scope = field(default_factory=Scope)
    dry_run: bool = False
    repair_options: RepairOptions = field(default_factory=RepairOptions)
    writes_per_second: float = math.inf
    breaker: Breaker = field(default_factory=Breaker)
    # Calico's own, and the Unix time at which the monotonic clock showed 0.
    cooldown: float = 0
    clock_origin: float = 0

    def floor(self, finding: Finding) -> float:
        """The least grace, whatever the periods are."""
        if finding.reason == "vm-gone":
            return VM_FLOOR
        in_flight = finding.traits.accuses_living_pod or finding.traits.wait is Wait.ORPHAN
        return IN_FLIGHT_FLOOR if in_flight and not self.unsafe_short_grace else 0.0

    def weighing(
        self, ripe: Iterable[Finding], count_pods: Callable[[Scope], int]
    ) -> "WritePolicy":
        """This policy with its breaker set. Counting pods is slow, so it is done only if needed."""
        accused = len({f.pod for f in ripe if f.counts_for_breaker and self.scope.covers(f)})
        pods = count_pods(self.scope) if accused > TOLERATED_PODS else 0
        return replace(self, breaker=self.breaker._replace(accused=accused, pods=pods))


class Obstacle(Enum):
    """Why a finding is not written when its grace ends. Of several, the first is given."""

    NO_REMEDY = auto()
    REFUSED = auto()
    KEPT = auto()
    TURNED_OFF = auto()
    OUT_OF_SCOPE = auto()
    BREAKER = auto()
    DRY_RUN = auto()


class Disposition(NamedTuple):
    # When its grace ends.
    ripe_at: float
    obstacle: Obstacle | None = None
    # The repair's refusal, or the field of the configuration that rules the finding out.
    detail: str = ""

    @property
    def is_only_logged(self) -> bool:
        return self.obstacle in (Obstacle.KEPT, Obstacle.OUT_OF_SCOPE, Obstacle.DRY_RUN)

    @property
    def due_at(self) -> float:
        """The breaker and dry-run only delay it."""
        waits = self.obstacle in (None, Obstacle.BREAKER, Obstacle.DRY_RUN)
        return self.ripe_at if waits else NEVER


def disposition(
    finding: Finding,
    policy: WritePolicy,
    *,
    since: float = 0,
    node_gone_since: float = 0,
    refusal: str = "",
) -> Disposition:
    """`since` is its first sighting, and `refusal` what a Repairer says of it, if one was asked."""
    if finding.traits.remedy is None:
        return Disposition(NEVER, Obstacle.NO_REMEDY)
    floor_ends = since + policy.floor(finding)
    ripe_at = max(_grace_ends(finding, policy, since, node_gone_since), floor_ends)
    if refusal:
        return Disposition(ripe_at, Obstacle.REFUSED, refusal)
    if kept := policy.scope.why_kept(finding):
        return Disposition(ripe_at, Obstacle.KEPT, kept)
    if ripe_at == NEVER:
        return Disposition(NEVER, Obstacle.TURNED_OFF)
    if outside := policy.scope.why_outside(finding):
        return Disposition(ripe_at, Obstacle.OUT_OF_SCOPE, outside)
    if policy.breaker.is_open and finding.counts_for_breaker:
        return Disposition(ripe_at, Obstacle.BREAKER)
    return Disposition(ripe_at, Obstacle.DRY_RUN if policy.dry_run else None)


def _grace_ends(
    finding: Finding, policy: WritePolicy, since: float, node_gone_since: float
) -> float:
    match finding.traits.wait:
        case Wait.REPAIR:
            return since + policy.repair
        case Wait.ORPHAN:
            return since + policy.orphan
        case Wait.COOLDOWN:
            # releasedAt is cut to whole seconds; the extra one keeps us from being early.
            return (finding.released_at or NEVER) + 1 + policy.cooldown - policy.clock_origin
    if not finding.node_gone:
        return since + policy.leak
    if finding.kind is Kind.EMPTY_BLOCK:
        # Nothing can be running on an address of it, so only the Node's own wait counts.
        return node_gone_since + policy.deleted_node
    if policy.deleted_node == NEVER and finding.reason != "node-gone":
        return since + policy.leak
    # A kubelet that runs on first learns that it should stop a pod when the Pod goes.
    ends = max(since, node_gone_since) + policy.deleted_node
    if finding.reason == "vm-gone" or may_be_static_pod(finding.pod, finding.node):
        return max(ends, since + policy.leak)
    return ends
