"""The controller at one moment: all that the status, the Events and the metrics may know."""

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import islice
from typing import Any, NamedTuple

from ipamgc.config import Spec
from ipamgc.config_status import USED_ELSEWHERE, Use
from ipamgc.core.addresses import format_address
from ipamgc.core.allocator import PoolUse
from ipamgc.core.catalogue import Kind
from ipamgc.core.diagnosis import waiting_for_held
from ipamgc.core.disposition import Breaker, WritePolicy
from ipamgc.core.findings import NO_POOL, Finding
from ipamgc.engine.journal import Journal
from ipamgc.engine.survey import Surveyor
from ipamgc.timing import monotonic, paced, wall_clock

_POOLS_IN_A_LABEL = 3


class Place(NamedTuple):
    kind: Kind
    reason: str
    pool: str
    node: str
    has_pod: bool


@dataclass(kw_only=True)
class PassResult:
    finished: float = 0
    seconds: float = 0
    full_scan: bool = False
    uses: Sequence[PoolUse] = ()
    by_place: Counter[Place] = field(default_factory=Counter)
    # By kind, reason and the pod's namespace.
    by_namespace: Counter[tuple[Kind, str, str]] = field(default_factory=Counter)
    refused_pods: list[Finding] = field(default_factory=list)
    # Of those, how many a held address would serve, by the node that it is held on.
    waiting_for_held: Counter[str] = field(default_factory=Counter)
    # Monotonic.
    first_leak_seen: float = math.inf
    first_leak_due: float = math.inf
    # Findings on which dry-run has logged its decision.
    decided: int = 0
    # The newest, for the commands and the next leader.
    used_elsewhere: list[Use] = field(default_factory=list)

    def add(self, f: Finding) -> None:
        pool = f.pool or ",".join(f.pools[:_POOLS_IN_A_LABEL]) or NO_POOL
        self.by_place[Place(f.kind, f.reason, pool, f.shown_node, bool(f.pod))] += 1
        self.by_namespace[f.kind, f.reason, f.namespace] += 1
        if f.kind is Kind.CANNOT_ALLOCATE and f.pod:
            self.refused_pods.append(f)

    def count(self, kind: Kind) -> int:
        return sum(count for place, count in self.by_place.items() if place.kind is kind)


async def sum_up(
    surveyor: Surveyor, policy: WritePolicy, began: float, *, full_scan: bool
) -> PassResult:
    ledger, now, held = surveyor.ledger, monotonic(), []
    result = PassResult(
        finished=wall_clock(), seconds=now - began, full_scan=full_scan, uses=surveyor.uses
    )
    async for entry in paced(ledger):
        result.add(f := entry.finding)
        result.decided += entry.dry_run_logged
        if f.kind is Kind.LEAKED_ADDRESS:
            due_at = ledger.disposition(entry, policy, now).due_at
            result.first_leak_seen = min(result.first_leak_seen, entry.since)
            result.first_leak_due = min(result.first_leak_due, due_at)
        elif f.kind is Kind.HELD_ADDRESS:
            held.append(f)
    result.waiting_for_held = waiting_for_held(held, result.refused_pods)
    noted = reversed(surveyor.cache.used_elsewhere.items())
    uses = (Use(ip=format_address(ip), node=node) for ip, nodes in noted for node in nodes)
    result.used_elsewhere = [*islice(uses, USED_ELSEWHERE)]
    return result


@dataclass(frozen=True, kw_only=True)
class State:
    """The engine gives the first part and the operator the second. The defaults suit a start."""

    # Why the cache is not whole. A routine list of the pods, in poll mode, is no such thing.
    view_problem: str | None = "starting"
    judged: bool = False
    # None too where Calico's IPAM is not here to see, so that no count would mean anything.
    result: PassResult | None = None
    datastore_problem: str | None = None
    gates_open: bool = False
    # Whether ClusterInformation is locked, or None if there is none.
    locked: bool | None = None
    breaker: Breaker = field(default_factory=Breaker)
    write_error: str | None = None
    pass_began: float | None = None
    # The next three are by resource.
    cached: dict[str, int] = field(default_factory=dict)
    unreadable: dict[str, int] = field(default_factory=dict)
    relists: Counter[str] = field(default_factory=Counter)
    # What the scope names and the cluster lacks, by field.
    unknown_names: dict[str, list[str]] = field(default_factory=dict)
    namespaces_denied: bool = False
    strict_affinity: bool = False
    findings: int = 0
    blocks_judged: int = 0

    spec: Spec = field(default_factory=Spec)
    # The IPAMGCConfig as last read.
    resource: dict[str, Any] | None = None
    config_problem: str | None = None
    drift: str | None = None
    last_applied: str = ""
    is_leader: bool = True
    shutting_down: bool = False
    # What only a restart can mend. An API outage is no such thing.
    fault: str | None = None
    journal: Journal = field(default_factory=Journal)
    pod_events_denied: bool = False
    pod_events: Counter[str] = field(default_factory=Counter)
    requests: Counter[tuple[str, str]] = field(default_factory=Counter)
