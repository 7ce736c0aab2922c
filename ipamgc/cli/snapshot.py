"""One look at a cluster or a dump, with no watch: what every command starts from."""

import asyncio
import itertools
import sys
from collections import defaultdict
from collections.abc import Awaitable, Callable, Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from typing import TypeVar

from ipamgc import config
from ipamgc.cache import usability
from ipamgc.cache.cache import Cache
from ipamgc.cache.changes import Dirty
from ipamgc.cache.fresh import FreshView
from ipamgc.cli.terminal import progress, warn
from ipamgc.config_status import Status, parse_status
from ipamgc.core.allocator import Allocator
from ipamgc.core.catalogue import Kind, Rule
from ipamgc.core.disposition import WritePolicy
from ipamgc.core.findings import Finding, Key, report_order
from ipamgc.core.judging import find_again
from ipamgc.core.model import Installation, ObjectKind, Pod
from ipamgc.core.repairs import Repairer, RepairOptions
from ipamgc.core.symptoms import Symptoms, has_waited, pending_services, stuck_pod
from ipamgc.core.verdicts import Judge
from ipamgc.datastore.connect import open_datastore
from ipamgc.datastore.protocol import OPTIONAL_KINDS, Datastore
from ipamgc.dumps import loader
from ipamgc.dumps.save import symptom_bodies, write_dump
from ipamgc.engine.heartbeats import DENIED, Heartbeats
from ipamgc.engine.survey import Surveyor
from ipamgc.errors import RequestError, SetupError
from ipamgc.kube.client import Body, Client, read_config
from ipamgc.kube.target import Connection, Target
from ipamgc.telemetry import logs
from ipamgc.timing import Progress, for_each, monotonic, retry, wall_clock

T = TypeVar("T")
# Whether a finding matters to the command, and so is worth reading again.
Matters = Callable[[Cache, Finding], bool]

# A block that is read again can show new suspects, which need their own read.
_RECHECK_ROUNDS = 4
_CALICO_NODE = ("kube-system/calico-node-", "calico-system/calico-node-")


@dataclass
class Snapshot:
    surveyor: Surveyor
    findings: list[Finding] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)
    # What could not be looked at.
    notes: list[str] = field(default_factory=list)
    symptoms: Symptoms = field(default_factory=Symptoms)
    # Pods that have long waited for a sandbox, with no sign of why.
    unexplained: list[str] = field(default_factory=list)
    # The IPAMGCConfig if there is one that we may read, or else why we cannot tell.
    config_body: Body | None = None
    config_error: RequestError | None = None
    # What the user asked for, and for a cluster what that turned out to be.
    target: Target = field(default_factory=Target)
    connection: Connection | None = None
    # Unix seconds.
    now: float = field(default_factory=wall_clock)
    # The name under which the datastore keeps a handle. A dump has the CRDs' form.
    handle_name: Callable[[str], str] = str.lower

    @property
    def cache(self) -> Cache:
        return self.surveyor.cache

    @cached_property
    def judge(self) -> Judge:
        return Judge(self.cache)

    @cached_property
    def allocator(self) -> Allocator:
        return Allocator(self.cache, self.now)

    def repairer(self, options: RepairOptions) -> Repairer:
        return Repairer(Judge(self.cache), options, self.handle_name)

    @cached_property
    def spec(self) -> config.Spec:
        """The cluster's configuration if it has a valid one, else the defaults."""
        try:
            return config.parse_spec((self.config_body or {}).get("spec"))
        except config.InvalidConfigError:
            return config.Spec()

    @cached_property
    def status(self) -> Status:
        return parse_status((self.config_body or {}).get("status"))

    @cached_property
    def controller_policy(self) -> WritePolicy:
        """With the breaker as it will be when these findings are ripe. Its clock starts now."""
        policy = replace(
            self.spec.policy,
            cooldown=self.cache.ipam_config.cooldown_seconds,
            clock_origin=self.now,
        )
        return policy.weighing(self.findings, self.surveyor.count_pods)

    @cached_property
    def calico_nodes(self) -> dict[str, Pod]:
        """The pods of calico-node, by node."""
        pods = (pod for prefix in _CALICO_NODE for pod in self.cache.pod_table.starting(prefix))
        return {pod.node: pod for pod in pods if pod.host_network}

    def of_kind(self, *kinds: Kind) -> list[Finding]:
        return [finding for finding in self.findings if finding.kind in kinds]

    def long_waiting(self, names: Iterable[str]) -> list[Pod]:
        pods = filter(None, map(self.cache.pod, names))
        return [pod for pod in pods if has_waited(pod, self.now)]

    def conclude(self, findings: Iterable[Finding]) -> None:
        self.findings = [*findings, *pending_services(self.symptoms, self.surveyor.uses, self.now)]
        for pod in self.long_waiting(self.surveyor.outlook.served):
            node, agent = self.cache.node(pod.node), self.calico_nodes.get(pod.node)
            missing = bool(self.calico_nodes and node and not (node.windows or node.other_network))
            down, event = agent.unready if agent else missing, self.symptoms.events.get(pod.name)
            stuck = stuck_pod(self.judge, pod, event, calico_node_down=down)
            self.findings.append(stuck) if stuck else self.unexplained.append(pod.name)
        self.findings.sort(key=report_order)
        self.warnings += [usability.LOCKED] if self.cache.info and self.cache.info.locked else []
        for table in (table for table in self.cache.tables if table.unreadable):
            which = "; ".join(f"{name} ({why})" for name, why in table.unreadable_examples.items())
            problem = f"{table.unreadable} of the {table.label} would not decode"
            self.warnings.append(f"{problem}; what depends on them is kept: {which}")


def take_snapshot(
    dumps: Sequence[str],
    target: Target,
    matters: Matters = lambda cache, finding: True,
    *,
    to_write: bool = False,
    label: str = "",
) -> Snapshot:
    """`label` goes before each warning."""
    if dumps:
        logs.configure("warning", "console")
        with progress() as show:
            snapshot = asyncio.run(snapshot_dump(loader.load(list(dumps), show)))
    else:
        look = partial(_snapshot_cluster, matters=matters, to_write=to_write)
        snapshot = _connected(target, look)
    for warning in snapshot.warnings:
        warn(label + warning)
    return snapshot


def save_dump(target: Target) -> None:
    write = sys.stdout.buffer.write
    for warning in _connected(target, lambda client, show: write_dump(client, write, show)):
        warn(warning)


def _connected(target: Target, work: Callable[[Client, Progress], Awaitable[T]]) -> T:
    async def connect() -> T:
        async with Client.connect(target, compress=True) as client:
            return await work(client, show)

    logs.configure("warning", "console")
    with progress() as show:
        return asyncio.run(connect())


async def snapshot_dump(dump: loader.Dump) -> Snapshot:
    surveyor = Surveyor(dump.cache)
    dump.cache.recall(dump.config)
    dump.cache.installation = Installation(service_cidrs=tuple(sorted(dump.symptoms.service_cidrs)))
    await surveyor.survey(Dirty(everything=True))
    snapshot = Snapshot(surveyor, symptoms=dump.symptoms, config_body=dump.config)
    snapshot.warnings, snapshot.now = dump.warnings, dump.saved_at or snapshot.now
    snapshot.conclude(entry.finding for entry in surveyor.ledger)
    if dump.cache.vms_asked:
        warning = "A dump cannot prove that a VM is gone, so all KubeVirt addresses are kept"
        snapshot.warnings.append(warning)
    return snapshot


async def _snapshot_cluster(
    client: Client, show: Progress, *, matters: Matters, to_write: bool
) -> Snapshot:
    async with open_datastore(client) as store:
        snapshot = await load_store(store, show)
        snapshot.target, snapshot.connection = client.target, client.connection
        # A list of Events reads etcd, so it is asked for only when some pod has waited.
        events = not to_write and bool(snapshot.long_waiting(snapshot.cache.pod_table.waiting))
        async for body in symptom_bodies(client, store, snapshot.notes, events=events):
            with suppress(ValueError):
                snapshot.symptoms.add(body)
        cidrs = store.installation.service_cidrs or tuple(sorted(snapshot.symptoms.service_cidrs))
        store.installation = store.installation._replace(service_cidrs=cidrs)
        try:
            snapshot.config_body = await read_config(client)
        except RequestError as error:
            snapshot.config_error = error
        await judge_store(snapshot, store, show, matters, to_write=to_write)
    return snapshot


async def load_store(store: Datastore, show: Progress) -> Snapshot:
    listed, loading = itertools.count(1), True
    cache = Cache(lambda old, new: show("objects", next(listed)) if loading else None)

    async def load(kinds: Sequence[ObjectKind]) -> None:
        for kind in kinds:
            try:
                await store.load(kind, cache.table(kind))
            except RequestError as error:
                if not (kind in OPTIONAL_KINDS and error.is_denied):
                    raise
                cache.unseen.add(kind)

    # Nothing rests on the order of the handles and what follows them, so those overlap.
    handles = store.kinds.index(ObjectKind.HANDLE)
    await load(store.kinds[:handles])
    await for_each([[ObjectKind.HANDLE], store.kinds[handles + 1 :]], load)
    cache.installation, loading = store.installation, False
    # Where blocks are left over, there is at least that to report.
    left_over = cache.block_table.count and not store.installation.host_local
    other_ipam = "" if left_over else usability.other_ipam(cache)
    if problem := store.problem or usability.foreign_ipam(cache) or other_ipam:
        raise SetupError(problem)
    if not cache.node_table.count:
        raise SetupError("The cluster has no Node, so nothing can be judged: check --context")
    return Snapshot(Surveyor(cache, store), handle_name=store.handle_name)


async def judge_store(
    snapshot: Snapshot, store: Datastore, show: Progress, matters: Matters, *, to_write: bool
) -> None:
    """Lists are taken at different moments, so the findings that matter are read again."""
    surveyor, cache = snapshot.surveyor, snapshot.cache
    cache.recall(snapshot.config_body)
    await surveyor.survey(Dirty(everything=True))
    confirmed: set[tuple[Key, str, str | int]] = set()
    first_look = {entry.finding.key for entry in surveyor.ledger}

    def unconfirmed(finding: Finding) -> bool:
        of_one_object = finding.traits.rule is not Rule.OUTLOOK
        seen = (finding.key, finding.handle, finding.version) in confirmed
        return of_one_object and not seen and matters(cache, finding)

    for _ in range(_RECHECK_ROUNDS):
        suspects = [entry.finding for entry in surveyor.ledger if unconfirmed(entry.finding)]
        if not suspects:
            break
        await _reread(store, cache, suspects, show)
        nodes = {node.name for f in suspects if not f.held_on for node in f.nodes_to_hear}
        await _read_leases(snapshot, store, nodes, to_write=to_write)
        confirmed.update((f.key, f.handle, f.version) for f in suspects)
        await surveyor.survey(Dirty(everything=True))
    findings = [entry.finding for entry in surveyor.ledger if not unconfirmed(entry.finding)]
    if to_write:  # A new leak's pod has only just gone, perhaps from a silent node.
        findings = [f for f in findings if f.kind is not Kind.LEAKED_ADDRESS or f.key in first_look]
    if changing := len(surveyor.ledger) - len(findings):
        warning = f"{changing} suspects kept changing while they were read, and are left out"
        snapshot.warnings.append(warning)
    snapshot.conclude(findings)


async def _reread(store: Datastore, cache: Cache, suspects: list[Finding], show: Progress) -> None:
    by_object: defaultdict[tuple[Rule, str], list[Finding]] = defaultdict(list)
    for finding in suspects:
        by_object[finding.traits.rule, finding.name].append(finding)
    done = 0

    async def reread(findings: list[Finding]) -> None:
        nonlocal done
        fresh = FreshView(store, cache)
        await retry(lambda: fresh.settle(lambda judge: find_again(judge, findings)))
        fresh.update_cache()
        done += len(findings)
        show("suspects", done)

    await for_each(by_object.values(), reread)


async def _read_leases(
    snapshot: Snapshot, store: Datastore, nodes: set[str], *, to_write: bool
) -> None:
    """One read of each. Only a Lease that looks expired is worth the wait for a second."""
    silent: dict[str, str] = {}
    heartbeats, began = Heartbeats(store, silent), monotonic()
    await heartbeats.listen(dict.fromkeys(nodes, began))
    doubtful = [n for n in nodes if n in silent or heartbeats.looks_expired(n, wall_clock())]
    await heartbeats.settle(dict.fromkeys(doubtful, began))
    if DENIED in silent.values() and not to_write:
        note = "You may not get Leases in kube-node-lease, so nodes go by readiness."
        snapshot.notes.append(note)
    else:
        snapshot.cache.silent_nodes.update(silent)
