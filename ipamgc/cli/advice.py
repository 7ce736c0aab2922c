"""The commands that we print. Each is first tried on the model of the cluster.

A command is given only if it cures what it is printed for, and changes no other pod's pool.
"""

import shlex
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import cached_property
from typing import NamedTuple

from msgspec.structs import replace

from ipamgc.cli.options import DEFAULT_GRACE_SECONDS
from ipamgc.cli.plan import Plan, ReleasePlan, RepairPlan, Selection
from ipamgc.cli.snapshot import Snapshot
from ipamgc.core.allocator import Allocator, Answer, Reason
from ipamgc.core.catalogue import Kind, Rule
from ipamgc.core.diagnosis import Relief
from ipamgc.core.faults import booked_holder, holders
from ipamgc.core.findings import Finding, Key
from ipamgc.core.judging import find, find_again
from ipamgc.core.model import Block, Manager, ObjectKind, Pod, Pool, Record
from ipamgc.core.times import format_duration
from ipamgc.core.verdicts import Judge
from ipamgc.core.view import claims_at
from ipamgc.core.words import counted, listed, named
from ipamgc.datastore.api_objects import OBJECT_NAME
from ipamgc.errors import SetupError

# A record to put in the cache, or the name of one to take out.
Change = tuple[ObjectKind, Record | str]

_OUT_OF_SERVICE = "node.kubernetes.io/out-of-service=nodeshutdown:NoExecute"
_POOLS_TRIED = 3


class Cure(NamedTuple):
    """What to say beside the catalogue's advice, and a command that is safe to paste."""

    text: str = ""
    command: str = ""


def is_plain(*names: str) -> bool:
    """No shell or program could take it for anything but a name."""
    return all(map(OBJECT_NAME.fullmatch, names))


class Advisor:
    def __init__(self, snapshot: Snapshot) -> None:
        self._snapshot, self._cache = snapshot, snapshot.cache
        self._cures: dict[object, Cure] = {}

    def words(self, program: str, *words: str) -> str:
        """The command for the cluster that was looked at, as the user who looked."""
        target, ours = self._snapshot.target, program != "calicoctl"
        flags = [("context", target.context)]
        if ours:
            flags += [("kubeconfig", target.kubeconfig), ("as", target.as_user)]
            flags += [("as-group", group) for group in target.as_groups]
        if program != "kubectl":
            flags.append(("calico-config" if ours else "config", target.calico_config))
        command = shlex.join([program, *words, *(f"--{n}={v}" for n, v in flags if v)])
        if target.kubeconfig and not ours:
            return f"KUBECONFIG={shlex.quote(target.kubeconfig)} {command}"
        return command

    def eviction(self, namespace: str, name: str) -> str:
        """Unlike a deletion, the API server refuses it while a disruption budget forbids it."""
        path = f"/api/v1/namespaces/{namespace}/pods/{name}/eviction"
        kubectl = self.words("kubectl", "create", "-f", "-")
        return f"""echo "{{\\"metadata\\":{{\\"name\\":\\"{name}\\"}}}}" | {kubectl} --raw {path}"""

    @contextmanager
    def supposing(self, changes: Iterable[Change]) -> Iterator[Allocator]:
        """The cache as it would be after a command, and the allocator's model of that."""
        undo = []
        try:
            for kind, new in changes:
                name = new if isinstance(new, str) else new.name
                undo.append((table := self._cache.table(kind), name, table.get(name)))
                table.put_or_remove(name, None if isinstance(new, str) else new)
            yield Allocator(self._cache, self._snapshot.now)
        finally:
            for table, name, record in reversed(undo):
                table.put_or_remove(name, record)

    def cure(self, finding: Finding) -> Cure:
        if finding.is_garbage:
            return self._releases.get(finding.key, Cure())
        if finding.is_repair:
            return self._repairs.get(finding.key, Cure())
        # Many findings have one cause, and trying a command takes a while.
        node = finding.node if finding.reason == Reason.BLOCK_LIMIT else ""
        cause = finding.kind, finding.detail, finding.held_on, node
        if cause not in self._cures:
            self._cures[cause] = self._find_cure(finding)
        return self._cures[cause]

    def as_json(self, finding: Finding) -> dict[str, str]:
        command = self.cure(finding).command
        return finding.as_json() | ({"fix": command} if command else {})

    def _find_cure(self, finding: Finding) -> Cure:
        match finding.kind:
            case Kind.HELD_ADDRESS:
                return self._fence(finding)
            case Kind.DUPLICATE_ADDRESS:
                return self._restart_holders(finding)
            case Kind.CANNOT_ALLOCATE if finding.traits.rule is Rule.OUTLOOK:
                return self._lift_refusal(finding)
        return Cure()

    def release(
        self, garbage: list[Finding], selection: Selection, *flags: str
    ) -> tuple[ReleasePlan | None, str]:
        """The plan and the command that free as much of this garbage as may be freed."""
        if not garbage:
            return None, ""
        snapshot = self._snapshot
        grace = max([DEFAULT_GRACE_SECONDS, *map(snapshot.controller_policy.floor, garbage)])
        flags += ("--grace", format_duration(grace)) if grace > DEFAULT_GRACE_SECONDS else ()
        with suppress(SetupError):
            plan = ReleasePlan(snapshot, selection, grace=grace, ignore_breaker=False)
            if any(left.findings for left in plan.left if left.reason == "breaker"):
                plan = ReleasePlan(snapshot, selection, grace=grace, ignore_breaker=True)
                flags += ("--ignore-breaker",)
            if any(finding.key in plan.due for finding in garbage):
                return plan, self.words("ipamgc", "release", *flags)
        return None, ""

    @cached_property
    def _for_leaks(self) -> tuple[ReleasePlan | None, str]:
        return self.release(self._snapshot.of_kind(Kind.LEAKED_ADDRESS), Selection())

    @cached_property
    def leak_relief(self) -> Relief:
        return self.relief(plan) if (plan := self._for_leaks[0]) else Relief()

    @cached_property
    def _releases(self) -> dict[Key, Cure]:
        """The leaks need not wait as long as the rest may."""
        plan, command = self._for_leaks
        text = self.leak_relief.sentence
        if self._snapshot.controller_policy.breaker.is_open:
            text += " Many of their pods still exist, so read the plan before you say yes."
        cures = dict.fromkeys(plan.due if plan else (), Cure(text, command))
        objects = (f for f in self._snapshot.findings if f.is_garbage and f.address is None)
        plan, command = self.release([f for f in objects if f.key not in cures], Selection())
        other = Cure("To collect the other garbage:", command)
        return dict.fromkeys(plan.due if plan else (), other) | cures

    def relief(self, plan: Plan) -> Relief:
        cache, due = self._cache, plan.due.values()
        freed = {f.address for f in due if f.kind is Kind.LEAKED_ADDRESS}
        names = {f.name for f in due if f.traits.rule in (Rule.ADDRESSES, Rule.EMPTY_BLOCK)}
        refused = (f.pod for f in self._snapshot.of_kind(Kind.CANNOT_ALLOCATE) if f.pod)
        waiting = list(filter(None, map(cache.pod, refused)))

        def without_leaks(block: Block) -> Change:
            first = block.span.first if block.span else 0
            kept = tuple(a for a in block.allocations if first + a.ordinal not in freed)
            return ObjectKind.BLOCK, replace(block, allocations=kept)

        with self.supposing(map(without_leaks, filter(None, map(cache.block_table.get, names)))):
            empty = [f for name in names for f in find(Judge(cache), Rule.EMPTY_BLOCK, name)]
            gone: list[Change] = []
            for name in (f.name for f in empty if f.node_gone or f.key in plan.due):
                gone.append((ObjectKind.BLOCK, name))
                gone += [(ObjectKind.AFFINITY, a.name) for a in cache.affinities_of(name)]
            with self.supposing(gone if waiting else ()) as after:
                return Relief(len(freed), len(empty), after.how_many_start(waiting), len(waiting))

    @cached_property
    def _repairs(self) -> dict[Key, Cure]:
        cures: dict[Key, Cure] = {}
        with suppress(SetupError):
            plan = RepairPlan(self._snapshot, Selection(), network_name="", trust_status=False)
            text = f"To mend {counted(len(plan.due), 'fault')} in IPAM:"
            cures = dict.fromkeys(plan.due, Cure(text, self.words("ipamgc", "repair")))
            whys: dict[int | None, str] = {each.address: each.why for each in plan.declined}
            for finding in self._snapshot.findings:
                if finding.is_repair and finding.address in whys:
                    cures[finding.key] = Cure(f"Repair would refuse: {whys[finding.address]}.")
        return cures

    def _fence(self, held: Finding) -> Cure:
        grace, node = self._snapshot.symptoms.collector_grace, self._cache.node(held.held_on)
        text = ""
        if grace != 0:
            who = "Calico's own collector" if grace else "Calico's own collector, if it runs,"
            text = (
                f"{who} frees them anyway after {format_duration(grace or 900)}. To stop that, set "
                "controllers.node.leakGracePeriod to 0s in KubeControllersConfiguration default."
            )
        if node is None or not node.unreachable or not is_plain(node.name):
            return Cure(text)
        with self.supposing([(ObjectKind.NODE, replace(node, unreachable=False, fenced=True))]):
            if find_again(Judge(self._cache), [held]):
                return Cure(text)
        command = self.words("kubectl", "taint", "node", node.name, _OUT_OF_SERVICE)
        return Cure(f"{text} Only once the machine is off:".strip(), command)

    def _restart_holders(self, duplicate: Finding) -> Cure:
        """All but the one that IPAM names. A tunnel takes a new address when calico-node starts."""
        cache, address, judge = self._cache, duplicate.address or 0, Judge(self._cache)
        allocation = next((booking.allocation for booking in judge.bookings_at(address)), None)
        held = holders(cache, address, claims_at(cache, address), allocation)
        stays = booked_holder(held, allocation) or next((c for c in held if not c.pod), None)
        if stays is None and not (allocation and allocation.vm):
            text = "None of them is booked, so choose which one to keep, and restart the rest."
            return Cure(text)
        texts, commands, changes = [], [], list[Change]()
        for claim in (claim for claim in held if claim != stays):
            node = cache.node(claim.node)
            pod = cache.pod(claim.pod) if claim.pod else self._snapshot.calico_nodes.get(claim.node)
            texts.append(f"pod {claim.pod}" if claim.pod else f"calico-node on node {claim.node}")
            if not (node and pod and is_plain(*pod.name.split("/"))):
                continue
            if not claim.pod:
                changes.append((ObjectKind.NODE, replace(node, claims=())))
            elif self._comes_back(pod):
                changes.append((ObjectKind.POD, pod.name))
            else:
                continue
            commands.append(self.eviction(*pod.name.split("/")))
        text = f"Restart {listed(texts)}, to get a new address."
        with self.supposing(changes):
            cured = not find_again(Judge(cache), [duplicate])
        return Cure(text, " && ".join(commands) if cured else "")

    def _comes_back(self, pod: Pod) -> bool:
        """Something makes it again, and IPAM gives it another address."""
        fixed = pod.no_ipam or (pod.names_pools and pod.names_families)
        restartable = pod.manager not in (Manager.NONE, Manager.VM) and not (fixed or pod.mirror)
        return restartable and not self._snapshot.allocator.for_pod(pod).reason

    def _lift_refusal(self, refusal: Finding) -> Cure:
        pod = self._cache.pod(refusal.pod) if refusal.pod else None
        node = self._cache.node(refusal.node)
        if node is None:
            return Cure()

        def ask(allocator: Allocator) -> Answer:
            return allocator.for_pod(pod) if pod else allocator.for_node(node)

        names = ask(self._snapshot.allocator).disabled
        disabled = [*filter(None, map(self._cache.pool_table.get, names))]
        for change, words in self._changes_against(refusal, disabled[:_POOLS_TRIED]):
            before = self._pools_of_running_pods(self._snapshot.allocator)
            with self.supposing([change]) as after:
                unchanged = before.items() <= self._pools_of_running_pods(after).items()
                if unchanged and not ask(after).reason:
                    return Cure("", self.words("calicoctl", *words))
        if managed := [pool.name for pool in disabled if pool.operator_managed]:
            pools = named("pool", managed)
            return Cure(f"The Tigera operator manages {pools}: change its Installation.")
        return Cure()

    def _changes_against(
        self, refusal: Finding, disabled: list[Pool]
    ) -> Iterator[tuple[Change, list[str]]]:
        settings, info = self._cache.ipam_config, self._cache.info
        if refusal.reason == Reason.DATASTORE_LOCKED and info:
            yield (ObjectKind.INFO, replace(info, locked=False)), ["datastore", "migrate", "unlock"]
        if refusal.reason == Reason.STRICT_AFFINITY and not settings.strict_affinity:
            strict = replace(settings, strict_affinity=True)
            yield (ObjectKind.IPAM_CONFIG, strict), ["ipam", "configure", "--strictaffinity=true"]
        # Without strict affinity, calicoctl refuses to set a limit.
        if refusal.reason == Reason.BLOCK_LIMIT and settings.strict_affinity:
            higher = replace(settings, block_limit=settings.block_limit * 2)
            flag = f"--max-blocks-per-host={higher.block_limit}"
            yield (ObjectKind.IPAM_CONFIG, higher), ["ipam", "configure", flag]
        for pool in disabled:
            if is_plain(pool.name) and not pool.operator_managed:
                patch = ["patch", "ippool", pool.name, "-p", '{"spec":{"disabled":false}}']
                yield (ObjectKind.POOL, replace(pool, disabled=False)), patch

    def _pools_of_running_pods(self, allocator: Allocator) -> dict[tuple[str, str], Sequence[str]]:
        """By namespace and node, the pools that their next pod may use, if it would start."""
        return {
            (pod.namespace, pod.node): allocator.eligible_pools(node, pod.namespace)
            for pod in self._one_pod_of_each_place
            if (node := self._cache.node(pod.node)) and not allocator.for_pod(pod).reason
        }

    @cached_property
    def _one_pod_of_each_place(self) -> list[Pod]:
        plain = (p for p in self._cache.pod_table.starting("") if p.reported and not p.names_pools)
        return [*{(pod.namespace, pod.node): pod for pod in plain}.values()]
