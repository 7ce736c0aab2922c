"""The status of the IPAMGCConfig: what `kubectl get` and `describe` show."""

import asyncio
import math
from collections import Counter, deque
from collections.abc import Awaitable, Callable, Iterable
from typing import Any, Generic, NoReturn, TypeVar

from ipamgc import config
from ipamgc.config_status import (
    HEARTBEAT_SECONDS,
    RECENT_RELEASES,
    RECENT_REPAIRS,
    Counts,
    DryRunOutcomes,
    LastPass,
    Release,
    Repair,
    Status,
    parse_status,
)
from ipamgc.core.catalogue import REPAIRABLE, WATCHED, Kind
from ipamgc.core.disposition import NEVER, VM_FLOOR
from ipamgc.core.findings import Finding
from ipamgc.core.times import format_rfc3339
from ipamgc.engine.state import State
from ipamgc.errors import ApiError
from ipamgc.kube.client import Body, Client
from ipamgc.kube.resources import CONFIGS
from ipamgc.operator.conditions import conditions
from ipamgc.telemetry.logs import log
from ipamgc.timing import Backoff, monotonic, wall_clock

T = TypeVar("T")

_EXAMPLES = 3


class History(Generic[T]):
    """The newest entries and a total, carried on from those in the stored status."""

    def __init__(self, length: int) -> None:
        self.newest: deque[T] = deque(maxlen=length)
        self.total = self.unwritten = 0

    def add(self, entry: T) -> None:
        self.newest.appendleft(entry)
        self.total += 1
        self.unwritten += 1

    def inherit(self, stored: Iterable[T], total: int) -> None:
        """What we wrote in an earlier term is in the stored status, or went with its resource."""
        entries = [*list(self.newest)[: self.unwritten], *stored]
        self.newest = deque(entries[: self.newest.maxlen], self.newest.maxlen)
        self.total = total + self.unwritten


class Batch:
    """Any number of decisions, for one Event."""

    def __init__(self) -> None:
        self._counts: Counter[tuple[Kind, str]] = Counter()
        self._examples: list[str] = []

    def add(self, finding: Finding) -> None:
        self._counts[finding.kind, finding.reason] += 1
        if len(self._examples) < _EXAMPLES:
            subject = finding.as_json().get("ip", finding.name)
            self._examples.append(f"{subject} of {finding.pod}" if finding.pod else subject)

    def __str__(self) -> str:
        counts = ", ".join(f"{n} {kind} ({why})" for (kind, why), n in self._counts.most_common())
        more = ", and more in the log" if self._counts.total() > _EXAMPLES else ""
        return f"{counts}: {', '.join(self._examples)}{more}"


class Decisions:
    def __init__(self) -> None:
        self.releases: History[Release] = History(RECENT_RELEASES)
        self.repairs: History[Repair] = History(RECENT_REPAIRS)
        # By the reason of the Event that they wait for.
        self.batches: dict[str, Batch] = {}

    def note(self, finding: Finding, dry_run: bool) -> None:
        if is_repair := finding.kind in REPAIRABLE:
            reason = "WouldRepair" if dry_run else "Repaired"
        else:
            reason = "WouldRelease" if dry_run else "Released"
        self.batches.setdefault(reason, Batch()).add(finding)
        if dry_run:
            return
        entry = {"time": format_rfc3339(wall_clock()), **finding.as_json()}
        if is_repair:
            self.repairs.add(Repair(**entry))
        elif finding.kind is Kind.LEAKED_ADDRESS:
            self.releases.add(Release(**entry))


_LOOK_SECONDS = 1
# These change all day. Alone, they wait for the next heartbeat.
_ROUTINE: Any = {"heartbeat": True, "last_pass": True, "counts": {"blocks", "allocations"}}


class StatusWriter:
    def __init__(
        self,
        client: Client,
        state: Callable[[], State],
        decisions: Decisions,
        reread: Callable[[], Awaitable[None]],
    ) -> None:
        self._client, self._state, self._reread = client, state, reread
        self._releases, self._repairs = decisions.releases, decisions.repairs
        self._lock = asyncio.Lock()
        # The UID of the resource whose stored status we carry on, for as long as we lead.
        self._taken_over: str | None = None
        self._written, self._written_at = Status(), -math.inf
        # The stored outcomes that we carry on, and the journal's that are in the stored ones.
        self._inherited: DryRunOutcomes | None = None
        self._counted, self._taken_over_at = Counter[str](), -math.inf
        self._outcomes_written = Counter[str]()

    async def run(self) -> NoReturn:
        backoff = Backoff(1)
        while True:
            await asyncio.sleep(_LOOK_SECONDS)
            try:
                await self.write()
                backoff.reset()
            except ApiError as error:
                log.warning("cannot write the status", error=error.with_advice)
                await asyncio.sleep(backoff.next_delay())

    async def write(self) -> None:
        async with self._lock:
            state = self._state()
            if state.is_leader and state.resource and _uid(state.resource) != self._taken_over:
                await self._reread()
                self._take_over(state := self._state())
            if state.is_leader and state.resource:
                await self._write(state, state.resource)
            else:
                self._taken_over = None

    def _take_over(self, state: State) -> None:
        if (resource := state.resource) is None:
            return
        stored = parse_status(resource.get("status"))
        counts = stored.counts or Counts()
        self._releases.inherit(stored.recent_releases, counts.released)
        self._repairs.inherit(stored.recent_repairs, counts.repaired or 0)
        self._taken_over_at = monotonic()
        self._inherited, self._counted = stored.dry_run_outcomes, self._outcomes_written
        if self._inherited and state.result:
            # What we decided in an earlier term, and still hold, is not decided again.
            ours = min(state.result.decided, self._counted["decided"], self._inherited.standing)
            self._inherited.standing -= ours
        self._taken_over, self._written, self._written_at = _uid(resource), stored, -math.inf

    async def _write(self, state: State, resource: Body) -> None:
        status = self._build(state, resource)
        routine = status.model_dump(exclude=_ROUTINE) == self._written.model_dump(exclude=_ROUTINE)
        if routine and monotonic() < self._written_at + HEARTBEAT_SECONDS:
            return
        fields = status.model_dump(by_alias=True, exclude_none=True)
        if state.judged and not state.result:
            fields |= self._withdrawn_counts()
        outcomes = state.journal.outcomes.copy()
        included = self._releases.unwritten, self._repairs.unwritten
        path = CONFIGS.path(config.NAME) + "/status"
        await self._client.json("patch", path, body={"status": fields})
        self._releases.unwritten -= included[0]
        self._repairs.unwritten -= included[1]
        self._written, self._written_at, self._outcomes_written = status, monotonic(), outcomes

    def _withdrawn_counts(self) -> dict[str, Any]:
        """A merge patch keeps what it leaves out, and an old "0 leaked" would now mislead."""
        totals = {"released": self._releases.total, "repaired": self._repairs.total or None}
        counts = dict.fromkeys(Counts.model_fields) | totals
        kept = counts if any(totals.values()) else None
        return {"counts": kept, "findings": None, "lastPass": None}

    def _outcomes(self, state: State, now: str) -> DryRunOutcomes | None:
        new = state.journal.outcomes - self._counted
        if self._inherited is None and (state.spec.dry_run or new):
            self._inherited = DryRunOutcomes(since=now)
        if (before := self._inherited) is None:
            return None
        policy = state.spec.policy
        longest = max(t for t in (policy.leak, policy.orphan, VM_FLOOR) if t != NEVER)
        if monotonic() > self._taken_over_at + 2 * longest:
            # What has not been decided again by now has gone.
            before.standing = min(before.standing, new["decided"])
        made = state.result.decided if state.result else 0
        return DryRunOutcomes(
            since=before.since or now,
            decided=before.decided + max(0, new["decided"] - before.standing),
            contradicted=before.contradicted + new["contradicted"],
            freed_elsewhere=before.freed_elsewhere + new["freedElsewhere"],
            standing=max(0, before.standing - new["decided"]) + made,
        )

    def _build(self, state: State, resource: Body) -> Status:
        now, current = format_rfc3339(wall_clock()), conditions(state)
        before = {(c.type, c.status): c.last_transition_time for c in self._written.conditions}
        for condition in current:
            condition.last_transition_time = before.get((condition.type, condition.status)) or now
        mode = "DryRun" if state.spec.dry_run else "Enforcing"
        stopped = current[0].status == "False" and not state.spec.dry_run
        usable = "Unusable" if state.datastore_problem else "Usable"
        status = Status(
            observed_generation=resource["metadata"].get("generation", 0),
            mode="Stopped" if stopped or state.config_problem else mode,
            heartbeat=now,
            datastore=usable if state.judged else "Unknown",
            conditions=current,
            dry_run_outcomes=self._outcomes(state, now),
            recent_releases=list(self._releases.newest),
            recent_repairs=list(self._repairs.newest),
            used_elsewhere=self._written.used_elsewhere,
        )
        if result := state.result:
            status.counts = Counts(
                blocks=sum(use.blocks for use in result.uses),
                allocations=sum(use.allocated for use in result.uses),
                leaked=result.count(Kind.LEAKED_ADDRESS),
                released=self._releases.total,
                repaired=self._repairs.total or None,
            )
            status.findings = {kind.value: result.count(kind) for kind in WATCHED}
            status.used_elsewhere = result.used_elsewhere
            status.last_pass = LastPass(
                time=format_rfc3339(result.finished),
                duration_seconds=round(result.seconds, 3),
                full_scan=result.full_scan,
            )
        return status


def _uid(resource: Body) -> str:
    return str(resource["metadata"]["uid"])
