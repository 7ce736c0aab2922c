"""How long garbage waits, and the ledger that times it.

All times are monotonic seconds, but for `wall`.
"""

import math
from collections.abc import Callable, Hashable, Iterable, Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

from msgspec import Struct

from ipamgc.core.findings import GARBAGE, Finding, Key, Kind
from ipamgc.core.garbage import NODE_GONE, TOMBSTONE
from ipamgc.core.repairs import REPAIRABLE, is_repair
from ipamgc.core.scope import Scope
from ipamgc.core.verdicts import ACCUSING_REASONS, may_be_static_pod

# Up to this many pods never open it, so that a small cluster can be cleaned at all.
TOLERATED_PODS = 20


def accuses_living_pod(finding: Finding) -> bool:
    return finding.reason in ACCUSING_REASONS and not finding.node_gone


class Breaker(NamedTuple):
    accused: int = 0
    pods: int = 0
    limit_percent: float = 0

    @classmethod
    def weigh(
        cls, due: Iterable[Finding], *, pods: Callable[[], int], limit_percent: float
    ) -> "Breaker":
        """Counting the pods in scope takes a while, so it is done only when it can matter."""
        accused = len({finding.pod for finding in due if accuses_living_pod(finding)})
        return cls(accused, pods() if accused > TOLERATED_PODS else 0, limit_percent)

    @property
    def is_open(self) -> bool:
        return self.accused > TOLERATED_PODS and self.accused * 100 > self.limit_percent * self.pods

    def holds(self, finding: Finding) -> bool:
        return self.is_open and accuses_living_pod(finding)

    @property
    def message(self) -> str:
        return (
            f"Releases are due for {self.accused} of {self.pods} pods in scope that still exist, "
            f"over the limit of {self.limit_percent:g}%, so they are held. If the addresses really "
            "are leaked, raise limits.maxSuspectPodsPercent or run: ipamgc release --ignore-breaker"
        )


# A CNI ADD can be in flight for two minutes, and looks like garbage meanwhile.
IN_FLIGHT_FLOOR = 180.0
# A VM that is restarted or re-created has neither object for a while.
VM_FLOOR = 300.0
NEVER = math.inf


@dataclass(frozen=True, kw_only=True)
class Policy:
    """Grace periods in seconds; NEVER turns that collection off."""

    leak: float
    deleted_node: float
    orphan: float
    repair: float = NEVER
    unsafe_short_grace: bool = False
    cooldown: float = 0
    scope: Scope = field(default_factory=Scope)

    def floor(self, finding: Finding) -> float:
        if finding.reason == "vm-gone":
            return VM_FLOOR
        in_flight = finding.reason in ACCUSING_REASONS or _is_orphan(finding)
        return IN_FLIGHT_FLOOR if in_flight and not self.unsafe_short_grace else 0.0

    def due_at(self, finding: Finding, *, since: float, node_gone_since: float) -> float:
        """When it may be written."""
        ripe = self.ripe_at(finding, since=since, node_gone_since=node_gone_since)
        return ripe if self.scope.covers(finding) else NEVER

    def ripe_at(self, finding: Finding, *, since: float, node_gone_since: float) -> float:
        """When its grace ends, in scope or not."""
        if is_repair(finding):
            return since + self.repair
        if _is_orphan(finding):
            ripe = since + self.orphan
        elif not finding.node_gone:
            ripe = since + self.leak
        elif finding.kind is Kind.EMPTY_BLOCK:
            # Nothing can be running on an address of it, so only the Node's own wait counts.
            ripe = node_gone_since + self.deleted_node
        elif self.deleted_node == NEVER and finding.reason != NODE_GONE:
            ripe = since + self.leak
        else:
            # A kubelet that runs on first learns that it should stop a pod when the Pod goes.
            ripe = max(since, node_gone_since) + self.deleted_node
            if finding.reason == "vm-gone" or may_be_static_pod(finding.pod, finding.node):
                ripe = max(ripe, since + self.leak)
        return max(ripe, since + self.floor(finding))


def _is_orphan(finding: Finding) -> bool:
    unused = finding.kind in (Kind.ORPHAN_HANDLE, Kind.STALE_AFFINITY) and not is_repair(finding)
    return unused or finding.reason == TOMBSTONE


class Entry(Struct, gc=False):
    finding: Finding
    since: float
    # Dry-run has logged its decision on this garbage.
    dry_run_logged: bool = False


class Ledger:
    """Every current finding and its first sighting, grouped by the area that found it."""

    def __init__(self) -> None:
        self._areas: dict[Hashable, dict[Key, Entry]] = {}
        self._node_gone_since: dict[str, float] = {}

    def __iter__(self) -> Iterator[Entry]:
        return iter([entry for area in self._areas.values() for entry in area.values()])

    def __len__(self) -> int:
        return sum(map(len, self._areas.values()))

    def areas(self) -> list[Hashable]:
        return list(self._areas)

    def entries(self, area: Hashable) -> list[Entry]:
        return list(self._areas.get(area, {}).values())

    def record(self, area: Hashable, findings: Iterable[Finding], now: float) -> None:
        """Replace a area's findings. Garbage seen without a break keeps its clock."""
        before = self._areas.pop(area, {})
        entries: dict[Key, Entry] = {}
        for finding in findings:
            entry = before.get(finding.key)
            if entry is None or not entry.finding.is_same_garbage(finding):
                entry = Entry(finding, now)
            elif finding.node_gone and finding.reason != entry.finding.reason:
                entry.since = now  # A finished pod has now been deleted too.
            entry.finding = finding
            entries[finding.key] = entry
            if finding.node_gone:
                self.node_went(finding.node, now)
        if entries:
            self._areas[area] = entries

    def entry(self, area: Hashable, finding: Finding) -> Entry | None:
        entry = self._areas.get(area, {}).get(finding.key)
        return entry if entry and entry.finding.is_same_garbage(finding) else None

    def forget(self, area: Hashable, finding: Finding) -> None:
        entries = self._areas.get(area, {})
        entries.pop(finding.key, None)
        if not entries:
            self._areas.pop(area, None)

    def gone_nodes(self) -> list[str]:
        return list(self._node_gone_since)

    def node_went(self, node: str, now: float) -> None:
        self._node_gone_since.setdefault(node, now)

    def forget_node(self, node: str) -> None:
        self._node_gone_since.pop(node, None)

    def due_at(self, entry: Entry, policy: Policy, *, now: float, wall: float) -> float:
        ripe = self.ripe_at(entry, policy, now=now, wall=wall)
        return ripe if ripe == NEVER or policy.scope.covers(entry.finding) else NEVER

    def ripe_at(self, entry: Entry, policy: Policy, *, now: float, wall: float) -> float:
        finding = entry.finding
        if finding.kind not in GARBAGE and finding.kind not in REPAIRABLE:
            return NEVER
        if finding.kind is Kind.COOLING_ADDRESS:
            if finding.released_at is None:
                return NEVER
            # releasedAt is cut to whole seconds; the extra one keeps us from being early.
            left = finding.released_at + 1 + policy.cooldown - wall
            return max(entry.since, now + left)
        gone_since = self._node_gone_since.get(finding.node, now)
        return policy.ripe_at(finding, since=entry.since, node_gone_since=gone_since)
