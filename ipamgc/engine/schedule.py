"""The controller's authority: what its configuration, its grace clocks and the breaker allow."""

import math
from dataclasses import replace
from itertools import groupby
from typing import Protocol

from ipamgc.cache.mirror import Mirror
from ipamgc.config import Spec
from ipamgc.core.addresses import block_name
from ipamgc.core.catalogue import REPAIRABLE, Rule
from ipamgc.core.disposition import Obstacle, WritePolicy
from ipamgc.core.findings import Finding, Key
from ipamgc.core.ledger import Entry
from ipamgc.core.repairs import REFUSALS, Repairer
from ipamgc.core.verdicts import Judge
from ipamgc.datastore.protocol import Datastore
from ipamgc.engine.heartbeats import Heartbeats
from ipamgc.engine.survey import Surveyor
from ipamgc.kube.client import Body
from ipamgc.telemetry.logs import log
from ipamgc.timing import monotonic, paced, wall_clock


class Settings(Protocol):
    """What the operator knows."""

    @property
    def spec(self) -> Spec:
        """The last valid configuration."""

    @property
    def resource(self) -> Body | None:
        """The IPAMGCConfig as last read."""

    @property
    def problem(self) -> str:
        """Why this process may not act now: no Lease, no valid configuration, a dead task."""

    async def reread(self) -> None: ...


class Schedule:
    def __init__(
        self, store: Datastore, mirror: Mirror, surveyor: Surveyor, settings: Settings
    ) -> None:
        self._store, self._mirror, self._surveyor = store, mirror, surveyor
        self._settings, self._ledger = settings, surveyor.ledger
        self._heartbeats = Heartbeats(store, mirror.cache.silent_nodes, mirror.mark_node)
        self._refused: set[tuple[Key, str]] = set()
        self._spec, self._policy = settings.spec, settings.spec.policy

    async def reread(self) -> None:
        await self._settings.reread()
        self._mirror.cache.recall(self._settings.resource)

    @property
    def problem(self) -> str:
        return self._settings.problem

    @property
    def policy(self) -> WritePolicy:
        """As of the last pass, but for the configuration, which holds at once."""
        if self._spec is not self._settings.spec:
            self._renew_policy()
        return self._policy

    def _renew_policy(self) -> None:
        self._spec, policy = self._settings.spec, self._settings.spec.policy
        self._policy = replace(
            policy,
            breaker=self._policy.breaker._replace(limit_percent=policy.breaker.limit_percent),
            cooldown=self._mirror.cache.ipam_config.cooldown_seconds,
            clock_origin=wall_clock() - monotonic(),
        )

    def is_ripe(self, finding: Finding) -> bool:
        now, known = monotonic(), self._ledger.entry(finding)
        entry = Entry(finding, known.since if known else now)
        ripe_at = self._ledger.disposition(entry, self.policy, now).ripe_at
        heard = self._heartbeats.has_heard(finding, entry.since)
        return ripe_at <= now and heard and self._mirror.knows_pods_at(max(ripe_at, entry.since))

    async def take_ripe(self) -> tuple[list[Finding], float]:
        """What may be tried now, and when more will be. Sets the breaker."""
        self._renew_policy()
        now, silent = monotonic(), self._mirror.cache.silent_nodes
        ripe, next_at, unheard, poller = [], math.inf, dict[str, float](), self._mirror.poller
        async for entry in paced(self._ledger):
            finding, fate = entry.finding, self._ledger.disposition(entry, self._policy, now)
            entry.dry_run_logged &= self._policy.dry_run or fate.is_only_logged
            if finding.held_on in silent:
                unheard[finding.held_on] = math.inf
            elif fate.ripe_at > now:
                next_at = min(next_at, fate.ripe_at)
            elif self._mirror.knows_pods_at(max(fate.ripe_at, entry.since)):
                ripe.append(entry)
                for node in finding.nodes_to_hear:
                    unheard[node.name] = max(unheard.get(node.name, entry.since), entry.since)
            elif poller and (finding.node_gone or finding.is_repair) and not entry.dry_run_logged:
                poller.hurry()
        self._set_breaker(ripe)
        next_at = min(next_at, await self._heartbeats.listen(unheard))
        heard = (entry for entry in ripe if self._heartbeats.has_heard(entry.finding, entry.since))
        accepted = [entry for entry in heard if not entry.dry_run_logged]
        return _without_what_repairs_need(await self._without_obstacles(accepted)), next_at

    def _set_breaker(self, ripe: list[Entry]) -> None:
        was_open = self._policy.breaker.is_open
        self._policy = self.policy.weighing((e.finding for e in ripe), self._surveyor.count_pods)
        if self._policy.breaker.is_open and not was_open:
            log.error("breaker open", detail=self._policy.breaker.message)
        elif was_open and not self._policy.breaker.is_open:
            log.info("breaker closed")

    async def _without_obstacles(self, ripe: list[Entry]) -> list[Finding]:
        """A repair that the cache already refuses costs no request, and is logged once."""
        policy, accepted = self.policy, []
        logged, self._refused = self._refused, set()
        async for _, entries in paced(groupby(ripe, lambda entry: entry.finding.name)):
            judge = Judge(self._mirror.cache)
            repairer = Repairer(judge, policy.repair_options, self._store.handle_name)
            for entry in entries:
                finding, refusal = entry.finding, repairer.refusal(entry.finding)
                fate = self._ledger.disposition(entry, policy, monotonic(), refusal)
                if fate.obstacle is None or fate.is_only_logged:
                    accepted.append(finding)
                elif fate.obstacle is Obstacle.REFUSED:
                    self._refused.add((finding.key, fate.detail))
                    if (finding.key, fate.detail) not in logged:
                        why = {"refusal": fate.detail, "why": REFUSALS[fate.detail]}
                        log.warning("not repairing", **finding.as_json(), **why)
        return accepted


def _without_what_repairs_need(ripe: list[Finding]) -> list[Finding]:
    """A repair that is backing off has left handles and an affinity that look like orphans."""
    under_repair = {finding.name for finding in ripe if finding.kind in REPAIRABLE}
    return [
        finding
        for finding in ripe
        if finding.traits.rule not in (Rule.HANDLE, Rule.AFFINITY)
        or under_repair.isdisjoint(map(block_name, finding.blocks or [finding.block]))
    ]
