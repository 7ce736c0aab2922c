"""The controller's mandate: what its configuration, its grace clocks and the breaker allow."""

import math
from collections.abc import Iterable
from itertools import groupby
from typing import Protocol

import structlog

from ipamgc.cache.mirror import Mirror
from ipamgc.config import Spec
from ipamgc.core.addresses import block_name
from ipamgc.core.disposition import Breaker, Entry, Policy
from ipamgc.core.findings import Finding, Key, Kind
from ipamgc.core.repairs import REFUSALS, REPAIRABLE, Repairer, RepairOptions, is_repair
from ipamgc.core.scope import Scope
from ipamgc.core.verdicts import Judge
from ipamgc.datastore.protocol import Datastore
from ipamgc.engine.survey import Surveyor, area_of
from ipamgc.timing import TimeSlice, monotonic, wall_clock

log = structlog.get_logger()


class Controls(Protocol):
    """What the operator knows."""

    @property
    def spec(self) -> Spec:
        """The last valid configuration."""

    @property
    def problem(self) -> str:
        """Why this process may not act now: no Lease, no valid configuration, a dead task."""

    async def reread(self) -> None: ...


def weigh(ripe: Iterable[Finding], surveyor: Surveyor, scope: Scope, spec: Spec) -> Breaker:
    def pods_in_scope() -> int:
        by_pool = {use.pool.name: use.allocated for use in surveyor.uses if use.pool}
        return scope.count_pods(surveyor.cache.pod_table.count_by_namespace(), by_pool)

    limit = spec.limits.max_suspect_pods_percent
    return Breaker.weigh(filter(scope.covers, ripe), pods=pods_in_scope, limit_percent=limit)


class Schedule:
    def __init__(
        self, store: Datastore, mirror: Mirror, surveyor: Surveyor, controls: Controls
    ) -> None:
        self._mirror, self._surveyor, self._controls = mirror, surveyor, controls
        self._store, self._ledger = store, surveyor.ledger
        self._refused: set[tuple[Key, str]] = set()
        self.breaker = Breaker()

    @property
    def dry_run(self) -> bool:
        return self._controls.spec.dry_run

    @property
    def scope(self) -> Scope:
        return self._controls.spec.scope

    @property
    def repair_options(self) -> RepairOptions:
        return self._controls.spec.repair.options

    @property
    def writes_per_second(self) -> float:
        return self._controls.spec.limits.writes_per_second

    @property
    def problem(self) -> str:
        return self._controls.problem

    @property
    def policy(self) -> Policy:
        return self._controls.spec.policy(cooldown=self._mirror.cache.ipam_config.cooldown_seconds)

    async def reread(self) -> None:
        await self._controls.reread()

    def is_ripe(self, finding: Finding) -> bool:
        now, known = monotonic(), self._ledger.entry(area_of(finding), finding)
        entry = Entry(finding, known.since if known else now)
        ripe = self._ledger.ripe_at(entry, self.policy, now=now, wall=wall_clock())
        return ripe <= now and self._mirror.knows_pods_at(ripe) and not self._is_held(finding)

    def _is_held(self, finding: Finding) -> bool:
        return self.breaker.holds(finding) and self.scope.covers(finding)

    async def take_ripe(self) -> tuple[list[Finding], float]:
        """What may be tried now, and when more will be. Sets the breaker."""
        policy, now, wall, time_slice = self.policy, monotonic(), wall_clock(), TimeSlice()
        ripe, next_at = [], math.inf
        for entry in self._ledger:
            if entry.dry_run_logged:
                entry.dry_run_logged = self.dry_run or not policy.scope.covers(entry.finding)
            ripe_at = self._ledger.ripe_at(entry, policy, now=now, wall=wall)
            if ripe_at > now:
                next_at = min(next_at, ripe_at)
            elif self._mirror.knows_pods_at(ripe_at):
                ripe.append(entry)
            elif (entry.finding.node_gone or is_repair(entry.finding)) and not entry.dry_run_logged:
                self._mirror.hurry()
            await time_slice.yield_if_spent()
        self._set_breaker([entry.finding for entry in ripe])
        unlogged = (entry.finding for entry in ripe if not entry.dry_run_logged)
        accepted = await self._without_refused([f for f in unlogged if not self._is_held(f)])
        return _without_what_repairs_need(accepted), next_at

    async def _without_refused(self, ripe: list[Finding]) -> list[Finding]:
        """A repair that the cache already refuses costs no request, and is logged once."""
        cache, time_slice, accepted = self._mirror.cache, TimeSlice(), []
        logged, self._refused = self._refused, set()
        for _, findings in groupby(ripe, lambda finding: finding.name):
            repairer = Repairer(Judge(cache), cache, self.repair_options, self._store.handle_name)
            for finding in findings:
                if not (reason := repairer.refusal(finding)):
                    accepted.append(finding)
                    continue
                self._refused.add((finding.key, reason))
                if (finding.key, reason) not in logged:
                    why = {"refusal": reason, "why": REFUSALS[reason]}
                    log.warning("not repairing", **finding.as_json(), **why)
            await time_slice.yield_if_spent()
        return accepted

    def _set_breaker(self, ripe: list[Finding]) -> None:
        was_open = self.breaker.is_open
        self.breaker = weigh(ripe, self._surveyor, self.scope, self._controls.spec)
        if self.breaker.is_open and not was_open:
            log.error("breaker open", detail=self.breaker.message)
        elif was_open and not self.breaker.is_open:
            log.info("breaker closed")


def _without_what_repairs_need(ripe: list[Finding]) -> list[Finding]:
    """A repair that is backing off has left handles and an affinity that look like orphans."""
    under_repair = {finding.name for finding in ripe if finding.kind in REPAIRABLE}
    return [
        finding
        for finding in ripe
        if finding.kind not in (Kind.ORPHAN_HANDLE, Kind.STALE_AFFINITY)
        or under_repair.isdisjoint(map(block_name, finding.block.split(",")))
    ]
