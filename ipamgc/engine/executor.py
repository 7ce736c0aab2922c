"""Runs every action, for the controller and the commands, through the same steps."""

import asyncio
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field

from ipamgc.cache.fresh import FreshView
from ipamgc.cache.mirror import Mirror
from ipamgc.core.catalogue import Remedy, Rule
from ipamgc.core.disposition import disposition
from ipamgc.core.findings import Finding, Key
from ipamgc.core.verdicts import Judge
from ipamgc.datastore.protocol import Datastore
from ipamgc.engine.book import BookAddresses, CreateHandles
from ipamgc.engine.collect import DeleteBlock, DeleteHandle, FreeAddresses, SettleAffinity
from ipamgc.engine.gates import Authority, Gates, Proof
from ipamgc.engine.journal import Decision, Journal
from ipamgc.engine.survey import Surveyor
from ipamgc.engine.writer import Action, Writer
from ipamgc.errors import ConflictError
from ipamgc.timing import Backoff, RateLimit

# Findings that one action deals with together: a block's addresses, or one object.
Unit = Sequence[Finding]
UnitKey = tuple[type[Action], str]

_ACTIONS: dict[Rule, type[Action]] = {
    Rule.ADDRESSES: FreeAddresses,
    Rule.EMPTY_BLOCK: DeleteBlock,
    Rule.HANDLE: DeleteHandle,
    Rule.AFFINITY: SettleAffinity,
    Rule.FAULTS: BookAddresses,
}
_TRIES = 5


def unit_key(finding: Finding) -> UnitKey:
    rule, remedy = finding.traits.rule, finding.traits.remedy
    return CreateHandles if remedy is Remedy.CREATE_HANDLE else _ACTIONS[rule], finding.name


@dataclass
class Handled:
    """A suspect in neither set was spared by the fresh reads."""

    written: set[Key] = field(default_factory=set)
    # In dry-run, or out of scope.
    only_logged: set[Key] = field(default_factory=set)


class Executor:
    def __init__(
        self,
        store: Datastore,
        mirror: Mirror,
        surveyor: Surveyor,
        authority: Authority,
        journal: Journal,
    ) -> None:
        self.gates = Gates(store, mirror, authority, surveyor.missing_pods)
        self._store, self._cache = store, mirror.cache
        self._authority, self._journal = authority, journal
        self._rate = RateLimit()

    async def execute(self, unit: Unit) -> Handled:
        """Raises GateShutError, RequestError, or ConflictError if the conflicts do not end."""
        action = unit_key(unit[0])[0](unit, self._store, self._cache, self._authority.policy)
        handled = await self._despite_conflicts(action)
        for finding in unit:
            if finding.key not in handled.written and finding.key not in handled.only_logged:
                self._journal.spare(finding)
        if (more := action.follow_up()) and self._may_write(more):
            with suppress(ConflictError):
                await self.execute([more])
        return handled

    def _may_write(self, finding: Finding) -> bool:
        authority = self._authority
        return not disposition(finding, authority.policy).obstacle and authority.is_ripe(finding)

    async def _turn(self) -> None:
        await self._rate.turn(self._authority.policy.writes_per_second)

    async def _despite_conflicts(self, action: Action) -> Handled:
        handled, backoff, proof, tries = Handled(), Backoff(0.02), None, 1
        while True:
            for _ in range(action.decisive_writes):
                await self._turn()
            # Reads that are still fresh are kept, so that a retry is quick enough for a busy block.
            if proof is None or not proof.is_fresh:
                proof, fresh = await self.gates.prove(), FreshView(self._store, self._cache)
            try:
                await self._attempt(action, proof, fresh, handled)
                return handled
            except ConflictError:
                if tries == _TRIES:
                    raise
            tries += 1
            await asyncio.sleep(backoff.next_delay())

    async def _attempt(
        self, action: Action, proof: Proof, fresh: FreshView, handled: Handled
    ) -> None:
        await action.read_first(fresh)
        await fresh.settle(action.judge_again)
        await proof.confirm()
        action.policy = self._authority.policy
        # The cache's claims moved on meanwhile, and `write` must start from what was judged.
        decisions = []
        for finding in await fresh.settle(action.judge_again):
            fate = disposition(finding, self._authority.policy)
            if finding.key in handled.only_logged or not self._authority.is_ripe(finding):
                continue
            former = action.former(finding, fresh)
            decision = Decision(finding, former, fate.is_only_logged, fate.detail)
            if fate.is_only_logged:
                self._journal.decided(decision)
                handled.only_logged.add(finding.key)
            elif not fate.obstacle:
                decisions.append(decision)
        if not (due := [decision.finding for decision in decisions]):
            return

        def last_look() -> None:
            still = {finding.key for finding in action.judge_again(Judge(fresh))}
            if not all(finding.key in still for finding in due):
                raise ConflictError("a pod or Node has just claimed the address")
            if not all(map(self._may_write, due)):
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
            handled.written.update(finding.key for finding in due)
