"""What `release` or `repair` would write and what it leaves. The user's yes covers only that."""

from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from itertools import groupby
from typing import Any, NamedTuple

from pydantic import ValidationError

from ipamgc import config
from ipamgc.cache.cache import Cache
from ipamgc.cache.usability import datastore_problem
from ipamgc.cli.snapshot import Snapshot
from ipamgc.core.addresses import Address, Span
from ipamgc.core.catalogue import Kind, Remedy
from ipamgc.core.disposition import Breaker, Obstacle, Scope, WritePolicy, disposition
from ipamgc.core.faults import holders
from ipamgc.core.findings import Finding, Key, report_order
from ipamgc.core.repairs import REFUSALS, RepairOptions
from ipamgc.core.times import format_duration
from ipamgc.core.verdicts import Outcome
from ipamgc.core.view import claims_at
from ipamgc.dumps.reports import Suspects
from ipamgc.errors import SetupError


@dataclass(frozen=True, kw_only=True)
class Selection:
    """Each part that is given narrows it further."""

    addresses: frozenset[Address] = frozenset()
    nodes: frozenset[str] = frozenset()
    scope: Scope = Scope()  # noqa: RUF009
    suspects: Suspects | None = None

    def includes(self, finding: Finding) -> bool:
        return (
            (self.suspects is None or self.suspects.include(finding))
            and (not self.addresses or finding.address in self.addresses)
            and (not self.nodes or finding.node in self.nodes)
            and self.scope.covers(finding)
        )

    def refuse_mistakes(self, cache: Cache, findings: list[Finding]) -> None:
        for pool in sorted(self.scope.pools):
            if not cache.pool_table.get(pool):
                known = ", ".join(sorted(cache.pool_table.records)) or "none"
                raise SetupError(f"There is no IPPool {pool!r}; this cluster has: {known}")
        for node in sorted(self.nodes - {affinity.node for affinity in cache.affinities()}):
            if not cache.node(node) and not cache.blocks_with_node(node):
                raise SetupError(f"No Node, block or allocation has the name {node!r}: check it")
        for name in cache.absent_namespaces(
            self.scope.namespaces - {f.namespace for f in findings}
        ):
            raise SetupError(f"No Namespace or leak has the name {name!r}: check it")
        guid = cache.info.guid if cache.info else ""
        if self.suspects and guid and self.suspects.cluster_guids - {guid}:
            raise SetupError("The report is from another cluster (its clusterGUID differs)")


class Declined(NamedTuple):
    """An address that the user named, or that repair refuses, and why it is not in the plan."""

    address: Address
    reason: str
    why: str
    # False for a remark that leaves the exit code alone.
    matters: bool = True


@dataclass
class Left:
    """Findings that are left for one reason."""

    reason: str
    why: str
    findings: list[Finding] = field(default_factory=list)


def kept_by(config_body: dict[str, Any] | None, scope: Scope) -> Scope:
    """Read apart from the rest of the spec, so that a mistake elsewhere does not lift it."""
    try:
        keep = ((config_body or {}).get("spec") or {}).get("keep") or {}
        return config.Keep.model_validate(keep).narrow(scope)
    except ValidationError:
        raise SetupError(
            "spec.keep of the IPAMGCConfig is invalid, so what it protects is unknown: correct it"
        ) from None


class Plan:
    """It keeps nothing large, so that the snapshot can go before the writes begin."""

    command = verb = did = ""

    def __init__(
        self, snapshot: Snapshot, selection: Selection, policy: WritePolicy, grace: float = 0
    ) -> None:
        cache = snapshot.cache
        if problem := datastore_problem(cache):
            raise SetupError(problem)
        selection.refuse_mistakes(cache, snapshot.findings)
        self.selection, self.grace, self.connection = selection, grace, snapshot.connection
        scope = kept_by(snapshot.config_body, policy.scope)
        self.policy = replace(policy, dry_run=False, scope=scope)
        self.cluster_guid = cache.info.guid if cache.info else ""
        self.due: dict[Key, Finding] = {}
        self.declined: list[Declined] = []
        self.kept = Left("kept", "The IPAMGCConfig keeps them.")
        self.left = [self.kept]
        self.notes: list[str] = []

    @property
    def falls_short(self) -> bool:
        """Something that the user asked for is refused or held. What `keep` protects is not."""
        held = any(left.findings for left in self.left if left is not self.kept)
        return held or any(declined.matters for declined in self.declined)

    def allows(self, finding: Finding) -> bool:
        shown = self.due.get(finding.key)
        return shown is not None and shown.is_same_garbage(finding)


class ReleasePlan(Plan):
    command, verb, did = "release", "collect", "Released"

    def __init__(
        self, snapshot: Snapshot, selection: Selection, *, grace: float, ignore_breaker: bool
    ) -> None:
        configured = snapshot.controller_policy
        breaker = Breaker() if ignore_breaker else Breaker(configured.breaker.limit_percent)
        policy = replace(configured, leak=grace, deleted_node=grace, orphan=grace, breaker=breaker)
        super().__init__(snapshot, selection, replace(policy, scope=selection.scope), grace)
        chosen = list(filter(selection.includes, snapshot.findings))
        garbage = [finding for finding in chosen if finding.is_garbage]
        if not ignore_breaker:
            # As if all were old enough, so that one message can name every option that is needed.
            self.policy = self.policy.weighing(garbage, snapshot.surveyor.count_pods)
        too_young, paused = [], []
        for finding in garbage:
            fate = disposition(finding, self.policy)
            if fate.obstacle is Obstacle.KEPT:
                self.kept.findings.append(finding)
            elif fate.ripe_at > grace:
                too_young += [] if finding.kind is Kind.COOLING_ADDRESS else [finding]
            elif fate.obstacle is Obstacle.BREAKER:
                paused.append(finding)
            else:
                self.due[finding.key] = finding
        floor = max(map(self.policy.floor, too_young + paused), default=0)
        breaker = self.policy.breaker
        lift = f"pass --grace {format_duration(max(floor, grace))}"
        lift += " --ignore-breaker" * breaker.is_open
        starting = "A pod or VM that is starting can look the same for a while."
        self.held = held = [finding for finding in chosen if finding.kind is Kind.HELD_ADDRESS]
        self.left += [
            Left("too-young", f"{starting} To include them, {lift}.", too_young),
            Left("breaker", f"{breaker.message} If they really are leaked, {lift}.", paused),
            Left("node-unreachable", "Their nodes have not been heard from.", held),
        ]
        self.emptied = {f.name for f in self.due.values() if f.address is not None and f.node_gone}
        suspects = selection.suspects
        if self.emptied and not (selection.addresses or suspects or selection.scope.namespaces):
            note = "Deleted nodes' blocks that this empties go too, with their affinities."
            self.notes.append(note)
        named = selection.addresses.union(suspects.addresses if suspects else ())
        planned = {finding.address for finding in (*self.due.values(), *too_young, *paused, *held)}
        for address in sorted(named - planned):
            reason, why = self._objection(snapshot, address)
            asked = address in selection.addresses and reason != "not-allocated"
            self.declined.append(Declined(address, reason, why, matters=asked))

    def _objection(self, snapshot: Snapshot, address: Address) -> tuple[str, str]:
        claims = claims_at(snapshot.cache, address)
        verdict = next(map(snapshot.judge.verdict, snapshot.judge.bookings_at(address)), None)
        if claims and (not verdict or verdict.outcome is Outcome.KEEP):
            return "in-use", f"it is in use by {' and '.join(claim.label for claim in claims)}"
        if verdict is None:
            return "not-allocated", "it is not allocated, so there is nothing to free"
        if verdict.outcome is not Outcome.LEAK:
            return verdict.reason, verdict.why
        if any(finding.address == address for finding in self.kept.findings):
            return "kept", "it is leaked, but the IPAMGCConfig keeps it"
        return "excluded", "it is leaked, but the other options exclude it"

    def allows(self, finding: Finding) -> bool:
        shown = self.due.get(finding.key)
        if shown is None:
            emptied = finding.kind is Kind.EMPTY_BLOCK and finding.name in self.emptied
            return emptied and finding.node_gone and self.selection.includes(finding)
        # The breaker never weighed an accusation that is new since the plan.
        unweighed = finding.counts_for_breaker and not shown.counts_for_breaker
        old_enough = self.policy.floor(finding) <= self.grace
        return super().allows(finding) and old_enough and not unweighed


def concerns_repair(finding: Finding) -> bool:
    return finding.is_repair or finding.kind is Kind.DUPLICATE_ADDRESS


class RepairPlan(Plan):
    command, verb, did = "repair", "repair", "Repaired"

    def __init__(
        self, snapshot: Snapshot, selection: Selection, *, network_name: str, trust_status: bool
    ) -> None:
        configured = snapshot.spec.repair
        options = RepairOptions(
            network_name=network_name or configured.network_name,
            trust_status=trust_status or configured.trust_status,
        )
        policy = replace(snapshot.spec.policy, repair=0, repair_options=options, scope=Scope())
        super().__init__(snapshot, selection, policy)
        faults = sorted(filter(concerns_repair, snapshot.findings), key=lambda f: f.name)
        # A leak needs no handle, and is `release`'s business.
        leaked = {f.address for f in snapshot.of_kind(Kind.LEAKED_ADDRESS, Kind.HELD_ADDRESS)}
        due, refused = [], dict[Address, Declined]()
        for _, in_block in groupby(faults, lambda finding: finding.name):
            repairer = snapshot.repairer(options)
            for finding in self._chosen(list(in_block)):
                fate = disposition(finding, self.policy, refusal=repairer.refusal(finding))
                address = finding.address
                if self.policy.scope.why_kept(finding):
                    self.kept.findings.append(finding)
                elif fate.obstacle is None:
                    due.append(finding)
                elif address is None or address in leaked:
                    continue
                elif fate.obstacle is Obstacle.REFUSED:
                    why = REFUSALS[fate.detail]
                    refused.setdefault(address, Declined(address, fate.detail, why))
                else:
                    why = f"{REFUSALS['duplicate']} ({finding.detail})"
                    refused[address] = Declined(address, "duplicate", why)
        self.due = {finding.key: finding for finding in sorted(due, key=report_order)}
        self._addresses = {finding.address for finding in due}
        for address in selection.addresses - refused.keys() - self._addresses:
            refused[address] = self._remark(snapshot, address, faults)
        self.declined = [refused[a] for a in sorted(refused) if a not in self._addresses]
        if any(not selection.includes(finding) for finding in due):
            note = "A new block draws the traffic of all its addresses, so all are booked."
            self.notes.append(note)

    def _chosen(self, in_block: list[Finding]) -> list[Finding]:
        chosen = [finding for finding in in_block if self.selection.includes(finding)]
        return in_block if any(finding.reason == "no-block" for finding in chosen) else chosen

    def _remark(self, snapshot: Snapshot, address: Address, faults: Iterable[Finding]) -> Declined:
        """On an address that the user named, and that is neither planned nor refused."""
        cache, judge = snapshot.cache, snapshot.judge
        if any(finding.address == address for finding in self.kept.findings):
            return Declined(address, "kept", "the IPAMGCConfig keeps it")
        for reason, holds in (
            ("outside-pools", not cache.pools().around(Span(address, address))),
            ("invalid-block", any(b.problem for b in judge.blocks(cache.blocks_at(address)))),
            ("no-holder", not holders(cache, address, claims_at(cache, address), None)),
        ):
            if holds:
                return Declined(address, reason, REFUSALS[reason])
        if any(finding.address == address for finding in faults):
            return Declined(address, "excluded", "the other options exclude it")
        if not judge.bookings_at(address):
            return Declined(address, "not-ipams", REFUSALS["not-ipams"])
        why = "it is booked, so it needs no repair"
        return Declined(address, "already-booked", why, matters=False)

    def allows(self, finding: Finding) -> bool:
        """Also the handles that come after the blocks."""
        is_handle = finding.traits.remedy is Remedy.CREATE_HANDLE
        return (is_handle and finding.address in self._addresses) or super().allows(finding)
