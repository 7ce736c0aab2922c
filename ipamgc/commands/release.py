"""The plan of `ipamgc release`."""

from ipamgc.commands.plan import Left, Plan, Refusal
from ipamgc.commands.selection import Selection
from ipamgc.commands.snapshot import Snapshot
from ipamgc.core import wording
from ipamgc.core.addresses import Address, Span
from ipamgc.core.disposition import Breaker, Entry, Ledger, Policy, accuses_living_pod
from ipamgc.core.findings import GARBAGE, Finding, Kind
from ipamgc.core.repairs import is_repair
from ipamgc.core.times import format_duration
from ipamgc.core.verdicts import Judge, Outcome, bookings
from ipamgc.engine.schedule import weigh
from ipamgc.timing import wall_clock


def is_garbage(finding: Finding) -> bool:
    return finding.kind in GARBAGE and not is_repair(finding)


class ReleasePlan(Plan):
    def __init__(
        self, snapshot: Snapshot, selection: Selection, *, grace: float, ignore_breaker: bool
    ) -> None:
        super().__init__(snapshot, selection)
        self.grace = grace
        self._policy = policy = Policy(
            leak=grace,
            deleted_node=grace,
            orphan=grace,
            unsafe_short_grace=self.spec.unsafe_short_grace,
            cooldown=snapshot.cache.ipam_config.cooldown_seconds,
        )
        ripe, too_young, kept = [], [], []
        for finding in filter(selection.includes, filter(is_garbage, snapshot.findings)):
            if not self.scope.covers(finding):
                kept.append(finding)
            elif policy.floor(finding) > grace:
                too_young.append(finding)
            elif finding.kind is not Kind.COOLING_ADDRESS or _has_cooled(finding, policy):
                ripe.append(finding)
        breaker = Breaker()
        if not ignore_breaker:
            scope = self.spec.keep.narrow(selection.scope)
            breaker = weigh(ripe, snapshot.surveyor, scope, self.spec)
        self.due = {finding.key: finding for finding in ripe if not breaker.holds(finding)}
        floor = format_duration(max(map(policy.floor, too_young), default=0))
        starting = "A pod or VM that is starting can look the same for a while."
        self.left = [
            Left("kept", "The IPAMGCConfig keeps them.", kept),
            Left("too-young", f"{starting} To include them, pass --grace {floor}.", too_young),
            Left(
                "breaker", f"The breaker is open. {breaker.message}", [*filter(breaker.holds, ripe)]
            ),
        ]
        self._emptied = {f.name for f in self.due.values() if f.address is not None and f.node_gone}
        if self._emptied and not (
            selection.addresses or selection.suspects or selection.scope.namespaces
        ):
            self.notes.append(
                "Deleted nodes' blocks that this empties go too, with their affinities."
            )
        named = selection.addresses.union(
            selection.suspects.addresses if selection.suspects else ()
        )
        judge = Judge(snapshot.cache)
        for address in sorted(named - {finding.address for finding in (*ripe, *too_young)}):
            reason, why = self._objection(snapshot, judge, address, kept)
            asked = address in selection.addresses and reason != "not-allocated"
            self.refusals.append(Refusal(address, reason, why, matters=asked))

    def _objection(
        self, snapshot: Snapshot, judge: Judge, address: Address, kept: list[Finding]
    ) -> tuple[str, str]:
        """Why an address that the user named is not in the plan."""
        claims = snapshot.cache.claims(Span(address, address)).get(address, [])
        blocks = judge.blocks(snapshot.cache.blocks_at(address))
        booking = next((b for k in blocks for b in bookings(k) if b.address == address), None)
        verdict = booking and judge.verdict(booking)
        if claims and (not verdict or verdict.outcome is Outcome.KEEP):
            holders = " and ".join(f"pod {c.pod}" if c.pod else f"node {c.node}" for c in claims)
            return "in-use", f"it is in use by {holders}"
        if verdict is None:
            return "not-allocated", "it is not allocated, so there is nothing to free"
        if verdict.outcome is not Outcome.LEAK:
            return verdict.reason, wording.why(verdict)
        if any(finding.address == address for finding in kept):
            return "kept", "it is leaked, but the IPAMGCConfig keeps it"
        return "excluded", "it is leaked, but the other options exclude it"

    def allows(self, finding: Finding) -> bool:
        shown = self.due.get(finding.key)
        if shown is None:
            emptied = finding.kind is Kind.EMPTY_BLOCK and finding.name in self._emptied
            return emptied and finding.node_gone and self.selection.includes(finding)
        # The breaker never weighed an accusation that is new since the plan.
        unweighed = accuses_living_pod(finding) and not accuses_living_pod(shown)
        old_enough = self._policy.floor(finding) <= self.grace
        return super().allows(finding) and old_enough and not unweighed


def _has_cooled(finding: Finding, policy: Policy) -> bool:
    return Ledger().due_at(Entry(finding, 0), policy, now=0, wall=wall_clock()) <= 0
