"""Runs every action, for the controller and the commands, through the same steps."""

import asyncio
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial

from ipamgc.cache.fresh import FreshView
from ipamgc.cache.mirror import Mirror
from ipamgc.core.findings import Finding, Key, Kind
from ipamgc.core.repairs import REPAIRABLE
from ipamgc.core.verdicts import Judge
from ipamgc.datastore.protocol import Datastore
from ipamgc.engine.book import BookAddresses
from ipamgc.engine.collect import DeleteBlock, DeleteHandle, FreeAddresses, SettleAffinity
from ipamgc.engine.gates import Gates, Mandate, Proof
from ipamgc.engine.journal import Decision, Journal
from ipamgc.engine.writer import Action, Writer
from ipamgc.errors import ConflictError
from ipamgc.timing import Backoff, RateLimit

# Findings that one action deals with together: a block's addresses, or one object.
Unit = Sequence[Finding]
UnitKey = tuple[type[Action], str]

ACTIONS: dict[Kind, type[Action]] = {
    Kind.LEAKED_ADDRESS: FreeAddresses,
    Kind.COOLING_ADDRESS: FreeAddresses,
    Kind.EMPTY_BLOCK: DeleteBlock,
    Kind.ORPHAN_HANDLE: DeleteHandle,
    Kind.STALE_AFFINITY: SettleAffinity,
    **dict.fromkeys(sorted(REPAIRABLE), BookAddresses),
}


def units(findings: Iterable[Finding]) -> dict[UnitKey, list[Finding]]:
    grouped: dict[UnitKey, list[Finding]] = {}
    for finding in findings:
        grouped.setdefault((ACTIONS[finding.kind], finding.name), []).append(finding)
    return grouped


_TRIES = 5


@dataclass
class Outcome:
    """A suspect in neither set was spared by the fresh reads."""

    written: set[Key] = field(default_factory=set)
    # In dry-run, or out of scope.
    only_logged: set[Key] = field(default_factory=set)


class Executor:
    def __init__(
        self, store: Datastore, mirror: Mirror, mandate: Mandate, journal: Journal
    ) -> None:
        self.gates = Gates(store, mirror, mandate)
        self._store, self._cache = store, mirror.cache
        self._mandate, self._journal = mandate, journal
        self._rate = RateLimit()

    async def execute(self, unit: Unit) -> Outcome:
        """Raises GateShutError, RequestError, or ConflictError if the conflicts do not end."""
        action = ACTIONS[unit[0].kind](unit, self._store, self._cache, self._mandate.repair_options)
        outcome = await self._despite_conflicts(action)
        for finding in unit:
            if finding.key not in outcome.written and finding.key not in outcome.only_logged:
                self._journal.spare(finding)
        more = action.follow_up()
        if more and self._mandate.scope.covers(more) and self._mandate.is_ripe(more):
            with suppress(ConflictError):
                await self.execute([more])
        return outcome

    async def _turn(self) -> None:
        await self._rate.turn(self._mandate.writes_per_second)

    async def _despite_conflicts(self, action: Action) -> Outcome:
        outcome, backoff, proof, tries = Outcome(), Backoff(0.02), None, 1
        while True:
            for _ in range(action.decisive_writes):
                await self._turn()
            # Reads that are still fresh are kept, so that a retry is quick enough for a busy block.
            if proof is None or not proof.is_fresh:
                proof, fresh = await self.gates.prove(), FreshView(self._store, self._cache)
            try:
                await self._attempt(action, proof, fresh, outcome)
                return outcome
            except ConflictError:
                if tries == _TRIES:
                    raise
            tries += 1
            await asyncio.sleep(backoff.next_delay())

    async def _attempt(
        self, action: Action, proof: Proof, fresh: FreshView, outcome: Outcome
    ) -> None:
        mandate = self._mandate
        await action.read_first(fresh)
        await fresh.settle(partial(_still_suspect, action))
        await proof.confirm()
        # The cache's claims moved on meanwhile, and `write` must start from what was judged.
        found = await fresh.settle(partial(_still_suspect, action))
        decisions = []
        for finding in found:
            if finding.key in outcome.only_logged or not mandate.is_ripe(finding):
                continue
            outside = mandate.scope.why_outside(finding)
            former, dry_run = action.former(finding, fresh), mandate.dry_run or bool(outside)
            decision = Decision(finding, former, dry_run=dry_run, out_of_scope=outside)
            if dry_run:
                self._journal.decided(decision)
                outcome.only_logged.add(finding.key)
            else:
                decisions.append(decision)
        if not (due := [decision.finding for decision in decisions]):
            return

        def last_look() -> None:
            still = {finding.key for finding in _still_suspect(action, Judge(fresh))}
            if not all(finding.key in still for finding in due):
                raise ConflictError("a pod or Node has just claimed the address")
            if not all(mandate.scope.covers(f) and mandate.is_ripe(f) for f in due):
                raise ConflictError("the configuration has just changed")

        writer = Writer(
            self._store, self._journal, proof, decisions, turn=self._turn, last_look=last_look
        )
        try:
            await action.write(due, fresh, writer)
        finally:
            for key in writer.touched:
                fresh.forget(*key)
        if writer.is_done:
            outcome.written.update(finding.key for finding in due)


def _still_suspect(action: Action, judge: Judge) -> list[Finding]:
    before = {suspect.key: suspect for suspect in action.suspects}
    return [
        finding
        for finding in action.judge_again(judge)
        if finding and finding.key in before and finding.is_same_garbage(before[finding.key])
    ]
