"""`ipamgc explain`: everything known about one address, pod, node, pool or CIDR."""

import functools
from collections import Counter

from msgspec.structs import astuple

from ipamgc.cli.advice import Advisor
from ipamgc.cli.check import show_findings
from ipamgc.cli.exits import FINDINGS
from ipamgc.cli.explain.address import AddressExplainer, AddressReport, node_state, pod_state
from ipamgc.cli.explain.prospects import IN_JSON, ROWS, ProspectReport
from ipamgc.cli.explain.retirement import BlockLine, Holder, Retirement, Step, room_left
from ipamgc.cli.explain.subject import Referent, Subject
from ipamgc.cli.snapshot import Snapshot, take_snapshot
from ipamgc.cli.terminal import Screen, print_json
from ipamgc.config_status import Release
from ipamgc.core.addresses import address_or_none, format_address
from ipamgc.core.allocator import Prospect
from ipamgc.core.catalogue import REPORTED, Kind
from ipamgc.core.findings import Finding
from ipamgc.core.model import Pod
from ipamgc.core.report import Json
from ipamgc.core.view import bookings
from ipamgc.core.words import named, tallied
from ipamgc.kube.target import Target

# Past this many, addresses get a row each, and those in use only a count.
_IN_FULL = 4
_LONGEST_COMMAND = 2000


class Explanation(Json):
    kind: str
    name: str
    addresses: list[AddressReport]
    findings: list[dict[str, str]]
    recent_releases: list[dict[str, str]]
    recent_repairs: list[dict[str, str]]
    namesake: str | None = None
    exists: bool | None = None
    state: str | None = None
    # Pods that have long waited for a sandbox, with no sign of why.
    waiting: list[str] | None = None
    allocation: ProspectReport | None = None
    blocks: list[BlockLine] | None = None
    # The rest is only for a pool or a CIDR.
    cidr: str | None = None
    pools: list[str] | None = None
    room: str | None = None
    remaining: dict[str, int] | None = None
    holders: list[Holder] | None = None
    restart: list[str] | None = None
    safe_to_delete: bool | None = None
    why: str | None = None
    steps: list[Step] | None = None


def run(*, subject: str, dumps: tuple[str, ...], output: str, target: Target) -> int:
    referent = functools.cache(Subject(subject).referent)
    snapshot = take_snapshot(dumps, target, lambda cache, f: referent(cache).concerns(f))
    explainer = _Explainer(snapshot, referent(snapshot.cache))
    told = explainer.told
    print_json(told) if output == "json" else explainer.show()
    known = told.exists or told.addresses or told.blocks or told.findings or told.recent_releases
    return 0 if known else FINDINGS


class _Explainer:
    def __init__(self, snapshot: Snapshot, referent: Referent) -> None:
        self._snapshot, self._cache, self._referent = snapshot, snapshot.cache, referent
        self._advisor = advisor = Advisor(snapshot)
        self._addresses = AddressExplainer(snapshot, advisor)
        own = [f for f in snapshot.findings if f.kind in REPORTED and referent.concerns(f)]
        # A pod that asks for a held address waits for what frees that.
        wanted = {f.address for f in own if f.kind is Kind.CANNOT_ALLOCATE}
        held = (f for f in snapshot.of_kind(Kind.HELD_ADDRESS) if f.address in wanted)
        self._findings = own + [finding for finding in held if finding not in own]
        status = snapshot.status
        self.told = Explanation(
            kind=referent.kind,
            name=referent.name,
            addresses=[],
            findings=[advisor.as_json(f) | {"advice": f.traits.advice} for f in self._findings],
            recent_releases=[r.model_dump() for r in status.recent_releases if self._names(r)],
            recent_repairs=[r.model_dump() for r in status.recent_repairs if self._names(r)],
            namesake=referent.namesake or None,
        )
        match referent:
            case Referent("address", _, span) if span:
                self.told.addresses = [self._addresses.explain(span.first)]
            case Referent("pod", name):
                self._add_pod(name)
            case Referent("node", name):
                self._add_node(name)
            case _:
                self._add_range()

    def _names(self, write: Release) -> bool:
        kind, name, span, _ = self._referent
        if kind in ("pod", "node", "pool"):
            return bool(getattr(write, kind) == name)
        return bool(span and (address := address_or_none(write.ip)) and span.holds(address))

    def _is_own_refusal(self, finding: Finding) -> bool:
        """The prospect says all that this does."""
        own = finding.name == self._referent.name and not finding.event
        return own and finding.kind is Kind.CANNOT_ALLOCATE and self.told.kind in ("pod", "node")

    def _fix(self) -> str:
        own = filter(self._is_own_refusal, self._findings)
        return next((self._advisor.cure(finding).command for finding in own), "")

    def _add_pod(self, name: str) -> None:
        snapshot, told, pod = self._snapshot, self.told, self._cache.pod(name)
        booked = (booking.address for booking in snapshot.judge.pod_bookings(name))
        addresses = sorted({*(pod.claims if pod else ()), *booked})
        told.addresses = [self._addresses.explain(address, pod=name) for address in addresses]
        told.exists, told.state = bool(pod), pod_state(self._cache, name)
        told.waiting = [name] if name in snapshot.unexplained else None
        if pod and (asker := self._asker(pod)):
            answer, node = snapshot.allocator.for_pod(pod), self._cache.node(pod.node)
            told.allocation = ProspectReport.of(snapshot, answer, node, asker, self._fix())

    def _asker(self, pod: Pod) -> str:
        if pod.waiting:
            # Through an image pull, only Calico's annotation shows that the sandbox has an address.
            kept = {a.ip for a in self.told.addresses if a.reason == "in-use" and a.pod == pod.name}
            has_one = any(format_address(address) in kept for address in pod.annotated)
            return "another sandbox of this pod" if has_one else "this pod"
        # The requests of pods that have their addresses are not kept.
        asks_nothing = not (pod.names_pools or pod.names_families)
        ordinary = pod.node and pod.claims and not (pod.host_network or pod.finished)
        return "a new pod like it on that node" if ordinary and asks_nothing else ""

    def _add_node(self, name: str) -> None:
        snapshot, cache, told = self._snapshot, self._cache, self.told
        node, blocks = cache.node(name), snapshot.judge.blocks(cache.blocks_with_node(name))
        addresses = {b.address for at in blocks for b in bookings(at) if b.allocation.node == name}
        addresses.update(node.claims if node else ())
        told.addresses = [*map(self._addresses.explain, sorted(addresses))]
        told.exists, told.state = bool(node), node_state(cache, name)
        told.blocks = [BlockLine(b.cidr, len(b.allocations)) for b in blocks if b.host == name]
        waiting = filter(None, map(cache.pod, snapshot.unexplained))
        told.waiting = sorted(pod.name for pod in waiting if pod.node == name) or None
        if node:
            answer = snapshot.allocator.for_node(node)
            where = f" of namespace {answer.namespace}" * bool(answer.namespace)
            if answer.outcome is Prospect.REFUSED:
                where = f" of any namespace (shown for {answer.namespace})" * bool(where)
            asker = f"a new pod{where} on this node"
            told.allocation = ProspectReport.of(snapshot, answer, node, asker, self._fix())

    def _add_range(self) -> None:
        snapshot, told, (kind, name, span, _) = self._snapshot, self.told, self._referent
        pool = self._cache.pool_table.get(name) if kind == "pool" else None
        if span is None:
            state = f"would not decode ({pool.unreadable})" if pool else "does not exist"
            told.exists, told.state = bool(pool), f"Pool {name} {state}"
            return
        retirement = Retirement(snapshot, self._advisor, span, pool)
        told.pools = sorted(other.name for other in self._cache.pools().overlapping(span))
        place = f"overlaps {named('pool', told.pools)}" if told.pools else "is in no pool"
        told.cidr, told.state = name, f"{name} {place}"
        if pool:
            off = snapshot.allocator.pools.why_off(pool)
            title = f"Pool {name} ({pool.cidr}, in blocks of /{pool.block_size})"
            told.cidr, told.state = pool.cidr, f"{title} {off.why if off else 'is enabled'}"
            serving = (u for u in snapshot.surveyor.uses if u.pool == pool and u.serves_pods)
            told.room = next(map(room_left, serving), None)
        told.blocks, told.holders = retirement.blocks, retirement.holders
        told.exists = bool(told.pools or told.blocks or told.holders)
        told.remaining = dict(Counter(holder.owner for holder in told.holders).most_common())
        told.restart, told.steps = retirement.names("pod"), retirement.steps()
        told.safe_to_delete = not (obstacles := retirement.obstacles())
        told.why = ", and ".join(obstacles) or "nothing uses it, and Calico hands out no more of it"

    def show(self) -> None:
        told = self.told
        with Screen() as screen:
            (_show_range if told.kind in ("pool", "cidr") else _show_holdings)(screen, told)
            others = [f for f in self._findings if f.kind is not Kind.LEAKED_ADDRESS]
            shown = [f for f in others if not (told.allocation and self._is_own_refusal(f))]
            show_findings(screen, shown, ROWS, self._advisor.cure)
            _show_writes(screen, told.recent_releases, "released")
            _show_writes(screen, told.recent_repairs, "repaired")
            for note in self._snapshot.notes if told.waiting else ():
                screen.paragraph(note, "yellow")
            if told.namesake:
                screen.paragraph(f"A pool has this name too: ask for {told.namesake}.", "dim")


def _show_writes(screen: Screen, writes: list[dict[str, str]], verb: str) -> None:
    if writes:
        screen.paragraph(f"Recently {verb} by the controller", "bold")
        rows = [(w["time"], w["ip"], w["reason"], w["pod"] or w["node"]) for w in writes]
        screen.table(None, rows, indent=2)


def _show_holdings(screen: Screen, told: Explanation) -> None:
    addresses = told.addresses
    if told.state:
        screen.say(told.state + ("" if addresses else ", and no allocation names it"), "bold")
    if told.waiting:
        pods = named("pod", told.waiting)
        screen.say(f"Waiting for a sandbox, with no sign of why: {pods}.", "yellow")
    if told.allocation:
        told.allocation.show(screen)
    screen.section(["BLOCK", "USED"], [(b.cidr, b.allocated) for b in told.blocks or ()])
    if len(addresses) <= _IN_FULL:
        for address in addresses:
            if told.state:
                screen.say()
            address.show(screen)
        return
    reasons = Counter(address.reason or address.state for address in addresses).most_common()
    counts = f"{len(addresses):,} addresses: {tallied(dict(reasons))}"
    borrowed = sum(bool(address.borrowed) for address in addresses)
    screen.paragraph(f"{counts}; {borrowed:,} borrowed" if borrowed else counts)
    if others := [address.cells for address in addresses if address.reason != "in-use"]:
        screen.section(["ADDRESS", "OWNER", "VERDICT", "RULE"], others)
        screen.paragraph("For the evidence and what happens next: ipamgc explain ADDRESS", "dim")


def _show_range(screen: Screen, told: Explanation) -> None:
    screen.say(told.state or "", "bold")
    if not told.exists or told.safe_to_delete is None:
        return
    if told.room:
        screen.say(told.room)
    if told.safe_to_delete:
        screen.say(f"Safe to delete: {told.why}.", "bold")
    else:
        screen.say(f"Not safe to delete: {told.why}.", "bold yellow")
    if told.blocks:
        rows = [(block.cidr, block.node, block.allocated) for block in told.blocks[:ROWS]]
        screen.section(["BLOCK", "NODE", "USED"], rows)
        screen.more(len(told.blocks) - ROWS, IN_JSON)
    if told.holders and told.remaining:
        screen.paragraph(f"What remains: {tallied(told.remaining)}")
        screen.table(None, map(astuple, told.holders[:ROWS]), indent=2)
        screen.more(len(told.holders) - ROWS, IN_JSON, indent=2)
    for number, step in enumerate(told.steps or (), 1):
        screen.paragraph(f"{number}. {step.text}")
        short = [command for command in step.commands if len(command) <= _LONGEST_COMMAND][:ROWS]
        for command in short:
            screen.verbatim(command, indent=3)
        screen.more(len(step.commands) - len(short), IN_JSON, indent=3)
