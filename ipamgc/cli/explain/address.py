"""Who has one address, the evidence, and what happens to it next."""

from collections import defaultdict
from functools import cached_property

from ipamgc.cache.cache import Cache
from ipamgc.cli.advice import Advisor
from ipamgc.cli.plan import Selection
from ipamgc.cli.snapshot import Snapshot
from ipamgc.cli.terminal import Screen
from ipamgc.config_status import why_idle
from ipamgc.core.addresses import Address, Span, format_address
from ipamgc.core.catalogue import Kind
from ipamgc.core.disposition import Disposition, Obstacle, disposition
from ipamgc.core.findings import Finding
from ipamgc.core.model import Claim, Owner, Pool
from ipamgc.core.repairs import REFUSALS
from ipamgc.core.report import Json
from ipamgc.core.times import format_duration, format_rfc3339
from ipamgc.core.verdicts import HELD, Outcome
from ipamgc.core.view import Booking

_STATES = {Outcome.KEEP: "allocated", Outcome.LEAK: "leaked", Outcome.COOLDOWN: "cooling down"}


class AddressReport(Json):
    ip: str
    pool: str
    block: str
    affinity: str
    evidence: list[str]
    state: str
    next: str
    # The rest is only for an address that is allocated.
    owner: str | None = None
    pod: str | None = None
    node: str | None = None
    service: str | None = None
    vm: str | None = None
    borrowed: bool | None = None
    handle: str | None = None
    allocated_at: str | None = None
    verdict: str | None = None
    reason: str | None = None
    rule: int | None = None
    why: str | None = None
    fix: str | None = None

    @property
    def cells(self) -> tuple[str, ...]:
        verdict = f"{self.verdict}, {self.reason}" if self.verdict else self.state
        return self.ip, self.pod or self.owner or "", verdict, str(self.rule or "")

    def show(self, screen: Screen) -> None:
        style = "bold yellow" if self.state == "leaked" else "bold"
        screen.say(f"{self.ip} is {self.state}", style)
        name = (self.service and f"Service {self.service}") or self.vm or self.pod
        owner = self.owner, name, self.node and f"on node {self.node}"
        verdict = f"{self.verdict}, {self.reason} (rule {self.rule}): {self.why}"
        rows = [
            ("Pool", self.pool),
            ("Block", self.block and f"{self.block} ({self.affinity or 'no affinity'})"),
            ("Owner", " ".join(filter(None, owner))),
            ("Handle", self.handle),
            ("Booked", self.allocated_at),
            *(("" if n else "Evidence", text) for n, text in enumerate(self.evidence)),
            ("Verdict", self.verdict and verdict),
            ("Next", self.next),
        ]
        screen.table(None, [row for row in rows if row[1]], indent=2)
        if self.fix:
            screen.verbatim(self.fix, indent=4)


def pod_state(cache: Cache, name: str) -> str:
    pod = cache.pod(name)
    if pod is None:
        return f"Pod {name} does not exist"
    claims = " and ".join(map(format_address, pod.claims))
    facts = [
        f"on node {pod.node}" if pod.node else "unscheduled",
        "finished" * pod.finished,
        "terminating" * pod.terminating,
        "on the host network" * pod.host_network,
        f"created {format_rfc3339(pod.created)}" if pod.created else "",
        f"in sandbox {pod.sandbox[:12]}" if pod.sandbox and not pod.claim.stale else "",
        f"with its sandbox down, still naming {claims}"
        if claims and pod.claim.stale
        else f"claiming {claims or 'no address'}",
        f"partly unreadable ({pod.unreadable})" if pod.unreadable else "",
    ]
    return f"Pod {name} exists: {', '.join(filter(None, facts))}"


def node_state(cache: Cache, name: str) -> str:
    node = cache.node(name)
    if node is None:
        return f"Node {name} does not exist"
    down = node.unreachable or node.fenced
    facts = {"NotReady": down, "fenced": node.fenced, "cordoned": not node.schedulable}
    said = " and ".join(fact for fact, holds in facts.items() if holds)
    return f"Node {name} exists" + (f", and is {said}" if said else "")


def _claim(claim: Claim) -> str:
    if claim.stale:
        return f"Pod {claim.pod} still names it, though its sandbox is down"
    return f"{f'Pod {claim.pod}' if claim.pod else f'Node {claim.node}'} claims it"


class AddressExplainer:
    def __init__(self, snapshot: Snapshot, advisor: Advisor) -> None:
        self._snapshot, self._cache, self._advisor = snapshot, snapshot.cache, advisor

    @cached_property
    def _findings_at(self) -> dict[Address | None, list[Finding]]:
        found = defaultdict(list)
        for finding in self._snapshot.findings:
            found[finding.address].append(finding)
        return found

    def explain(self, address: Address, *, pod: str = "") -> AddressReport:
        """Of several allocations it tells of this pod's, or of one whose pod has the address."""
        cache, judge, span = self._cache, self._snapshot.judge, Span(address, address)
        pool, blocks = cache.pools().around(span), judge.blocks(cache.blocks_at(address))
        claims = cache.claims(span).get(address, [])
        holders = {claim.pod for claim in claims}
        booked = sorted(
            judge.bookings_at(address),
            key=lambda b: (not pod or b.allocation.pod != pod, b.allocation.pod not in holders),
        )
        block = booked[0].block if booked else next(iter(blocks), None)
        reserving = [r.name for r in cache.reservations() if any(s.holds(address) for s in r.spans)]
        evidence = [*map(_claim, claims)] or ["No pod or Node reports it as its address"]
        evidence += [f"It is reserved by IPReservation {name}" for name in sorted(reserving)]
        evidence += [f"Block {b.cidr} is invalid: {b.problem}" for b in blocks if b.problem]
        for other, _, owner in booked[1:]:
            evidence.append(f"Block {other.cidr} books it too, for {owner.pod or owner.handle}")
        place = (pool.name if pool else "", *((block.cidr, block.affinity) if block else ("", "")))
        report = AddressReport(format_address(address), *place, evidence, "", "")
        report.next, report.fix = self._next_step(address)
        if booked:
            self._add_allocation(report, booked[0])
        elif pool is None and block is None:
            report.state = "outside every pool"
            report.next = report.next or "Nothing: Calico does not manage it."
        else:
            in_use = any(not claim.stale for claim in claims)
            unused = "reserved" if reserving else "free"
            report.state = "in use but not allocated" if in_use else unused
            fate = self._fate_if_free(pool, reserved=bool(reserving), in_use=in_use)
            report.next = f"{fate} {report.next * in_use}".strip()
        former = {*cache.used_elsewhere.get(address, ())} - {report.node}
        evidence += [f"A pod was seen with it on node {name}" for name in sorted(former)]
        for name in sorted(former.union(claim.node for claim in claims) - {report.node}):
            if (node := cache.node(name)) and (node.unreachable or node.fenced):
                evidence.append(node_state(cache, name))
        return report

    def _fate_if_free(self, pool: Pool | None, *, reserved: bool, in_use: bool) -> str:
        if pool is None:
            return "Calico does not hand it out: its block is in no pool."
        if reserved:
            return "Calico does not hand it out by itself."
        if why_not := self._snapshot.allocator.pools.why_not_for_pods(pool):
            return f"Calico gives it to no new pod: pool {pool.name} {why_not.why}."
        return f"Calico may give it to {'another' if in_use else 'a new'} pod."

    def _add_allocation(self, report: AddressReport, booking: Booking) -> None:
        cache, (block, _, allocation) = self._cache, booking
        verdict, evidence = self._snapshot.judge.verdict(booking), report.evidence
        evidence += [pod_state(cache, allocation.pod)] if allocation.pod else []
        evidence += [node_state(cache, allocation.node)] if allocation.node else []
        if allocation.owner is Owner.VM and allocation.vm:
            gone = cache.vm_is_gone(allocation.vm)
            evidence.append(f"VM {allocation.vm} is {'gone' if gone else 'not proven gone'}")
        report.borrowed = bool(allocation.node) and allocation.node != block.host
        if report.borrowed:
            lender = f"node {block.host}'s block" if block.host else "a block that is no node's"
            evidence.append(f"Node {allocation.node} borrowed it from {lender}")
        report.state = "held" if verdict == HELD else _STATES[verdict.outcome]
        report.owner = allocation.owner.label
        report.pod, report.node = allocation.pod, allocation.node
        report.service, report.vm = allocation.service, allocation.vm
        report.handle, report.allocated_at = allocation.handle, allocation.timestamp
        report.verdict, report.reason = verdict.outcome.value, verdict.reason
        report.rule, report.why = verdict.rule, verdict.why
        if verdict.outcome is Outcome.KEEP:
            keeps = "ipamgc keeps it."
            report.next = f"{keeps} {report.next}" if report.next else f"Nothing: {keeps}"
        elif verdict.outcome is Outcome.COOLDOWN:
            cooldown = format_duration(cache.ipam_config.cooldown_seconds)
            report.next = f"It may be freed {cooldown} after its release."
        elif not report.next:
            report.next = "It goes with its block, or is judged again at the next look."

    def _next_step(self, address: Address) -> tuple[str, str | None]:
        """What the address's findings call for, if it has any, and the command that does it now."""
        snapshot, findings = self._snapshot, self._findings_at.get(address, [])
        if any(finding.kind is Kind.DUPLICATE_ADDRESS for finding in findings):
            return "It has more than one holder, and only a restart settles that.", None
        writable = (f for f in findings if f.traits.remedy and f.kind is not Kind.COOLING_ADDRESS)
        if (finding := next(writable, None)) is None:
            return "See its finding." if findings else "", None
        policy, advisor = snapshot.controller_policy, self._advisor
        if kept := policy.scope.why_kept(finding):
            never = "so ipamgc never writes it, by hand either"
            return f"The configuration's {kept} covers it, {never}.", None
        if refusal := snapshot.repairer(policy.repair_options).refusal(finding):
            return f"ipamgc repair would refuse it: {REFUSALS[refusal]}.", None
        verb, flags = "repair" if finding.is_repair else "free", ("--ip", format_address(address))
        if finding.is_repair:
            command = advisor.cure(finding).command and advisor.words("ipamgc", "repair", *flags)
        else:
            only_this = Selection(addresses=frozenset([address]))
            _, command = advisor.release([finding], only_this, *flags)
        by_itself = self._by_itself(disposition(finding, policy), verb)
        return by_itself + f" To {verb} it now:" * bool(command), command or None

    def _by_itself(self, fate: Disposition, verb: str) -> str:
        """Only a controller that is alive is said to do anything."""
        snapshot, info, (ripe_at, obstacle, detail) = self._snapshot, self._cache.info, fate
        idle = why_idle(snapshot.status, now=snapshot.now)
        if obstacle is Obstacle.TURNED_OFF:
            return f"The configuration turns off its {'collection' if verb == 'free' else verb}."
        when = f"after a grace period of {format_duration(ripe_at)}"
        if obstacle is Obstacle.BREAKER:
            return f"No controller will {verb} it. {snapshot.controller_policy.breaker.message}"
        if snapshot.config_body is None:
            lack = "could be read" if snapshot.config_error else "was found"
            return f"No IPAMGCConfig {lack}; by default a controller would {verb} it {when}."
        if obstacle is Obstacle.OUT_OF_SCOPE:
            return f"It is outside the configuration's {detail}, so no controller will {verb} it."
        if obstacle is Obstacle.DRY_RUN and idle:
            return f"Nothing will {verb} it by itself: dry-run is on, and {idle}."
        if obstacle is Obstacle.DRY_RUN:
            return f"The controller is in dry-run: it only logs it, {when}."
        if stopped := "Calico's datastore is locked" if info and info.locked else idle:
            return f"Nothing will {verb} it by itself: {stopped}. Otherwise that comes {when}."
        return f"The controller {verb}s it {when}."
