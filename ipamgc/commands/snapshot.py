"""One look at a cluster or a dump, with no watch: what check, explain and release start from."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial

from ipamgc import config
from ipamgc.cache import usability
from ipamgc.cache.cache import Cache
from ipamgc.cache.changes import Dirty
from ipamgc.cache.fresh import FreshView
from ipamgc.core import garbage
from ipamgc.core.addresses import Span
from ipamgc.core.findings import Finding, Key, Kind, report_order
from ipamgc.core.model import ObjectKind
from ipamgc.core.pools import block_name_at
from ipamgc.core.verdicts import Judge
from ipamgc.datastore.connect import open_datastore
from ipamgc.datastore.protocol import OPTIONAL_KINDS, Datastore
from ipamgc.dumps.loader import Dump
from ipamgc.engine.survey import Surveyor
from ipamgc.errors import RequestError, SetupError
from ipamgc.kube.client import Body, Client, read_config
from ipamgc.kube.target import Connection
from ipamgc.timing import Progress, for_each, retry, wall_clock

Recheck = Callable[[Cache, Finding], bool]

# A re-read block can show new suspects, which need their own re-read.
_RECHECK_ROUNDS = 4
_NEEDS_NO_RECHECK = (
    Kind.BLOCK_LIMIT,
    Kind.POOL_EXHAUSTED,
    Kind.INVALID_BLOCK,
    Kind.INVALID_POOL,
    Kind.CANNOT_ALLOCATE,
    Kind.BLOCK_SIZE_MISMATCH,
    Kind.POOL_MISSING,
)


@dataclass
class Snapshot:
    surveyor: Surveyor
    findings: list[Finding]
    warnings: list[str] = field(default_factory=list)
    # The IPAMGCConfig, if there is one that we may read.
    config_body: Body | None = None
    # Why we cannot tell whether there is one.
    config_error: RequestError | None = None
    # None for a dump.
    connection: Connection | None = None
    # Unix seconds.
    now: float = field(default_factory=wall_clock)
    # The name under which the datastore keeps a handle. A dump has the CRDs' form.
    handle_name: Callable[[str], str] = str.lower

    @property
    def cache(self) -> Cache:
        return self.surveyor.cache

    @property
    def spec(self) -> config.Spec:
        """The cluster's configuration if it has a valid one, else the defaults."""
        try:
            return config.parse_spec((self.config_body or {}).get("spec"))
        except config.InvalidConfigError:
            return config.Spec()


async def snapshot_dump(dump: Dump) -> Snapshot:
    surveyor = Surveyor(dump.cache)
    await surveyor.survey(Dirty(everything=True))
    findings = sorted(filter(dump.can_tell, (e.finding for e in surveyor.ledger)), key=report_order)
    warnings = dump.warnings + _unreadable_warnings(dump.cache)
    if dump.cache.vms_asked:
        warnings.append("A dump cannot prove that a VM is gone, so all KubeVirt addresses are kept")
    return Snapshot(surveyor, findings, warnings, dump.config, now=dump.saved_at or wall_clock())


async def snapshot_cluster(
    client: Client, progress: Progress, recheck: Recheck = lambda cache, finding: True
) -> Snapshot:
    async with open_datastore(client) as store:
        snapshot = await snapshot_store(store, progress, recheck)
    snapshot.connection = client.connection
    try:
        snapshot.config_body = await read_config(client)
    except RequestError as error:
        snapshot.config_error = error
    return snapshot


async def snapshot_store(store: Datastore, progress: Progress, recheck: Recheck) -> Snapshot:
    """Lists are taken at different moments, so the findings that `recheck` picks are re-read."""
    cache = Cache()

    async def load(kinds: Sequence[ObjectKind]) -> None:
        for kind in kinds:
            try:
                await store.load(kind, cache.table(kind), partial(progress, kind.value))
            except RequestError as error:
                if not (kind in OPTIONAL_KINDS and error.is_denied):
                    raise
                cache.unseen.add(kind)

    # Nothing rests on the order of the handles and what follows them, so those overlap.
    handles = store.kinds.index(ObjectKind.HANDLE)
    await load(store.kinds[:handles])
    await for_each([[ObjectKind.HANDLE], store.kinds[handles + 1 :]], load)
    if problem := store.problem or usability.foreign_ipam(cache, host_local=store.host_local):
        raise SetupError(problem)
    if not cache.node_table.count:
        raise SetupError("The cluster has no Node, so nothing can be judged: check --context")
    surveyor = Surveyor(cache, lambda vm: retry(lambda: store.vm_is_gone(vm)))
    await surveyor.survey(Dirty(everything=True))

    confirmed: set[tuple[Key, str, str | int]] = set()

    def unconfirmed(finding: Finding) -> bool:
        seen = (finding.key, finding.handle, finding.version) in confirmed
        return not seen and finding.kind not in _NEEDS_NO_RECHECK and recheck(cache, finding)

    for _ in range(_RECHECK_ROUNDS):
        suspects = [entry.finding for entry in surveyor.ledger if unconfirmed(entry.finding)]
        if not suspects:
            break
        await _reread(store, cache, suspects, progress)
        confirmed.update((f.key, f.handle, f.version) for f in suspects)
        await surveyor.survey(Dirty(everything=True))
    findings = [entry.finding for entry in surveyor.ledger if not unconfirmed(entry.finding)]
    warnings = _unreadable_warnings(cache)
    if changing := len(surveyor.ledger) - len(findings):
        warnings.append(f"{changing} suspects kept changing while they were read, and are left out")
    return Snapshot(
        surveyor, sorted(findings, key=report_order), warnings, handle_name=store.handle_name
    )


async def _reread(
    store: Datastore, cache: Cache, suspects: list[Finding], progress: Progress
) -> None:
    by_object: dict[str, list[Finding]] = {}
    for finding in suspects:
        by_object.setdefault(finding.name, []).append(finding)
    done = 0

    async def reread(findings: list[Finding]) -> None:
        nonlocal done
        fresh = FreshView(store, cache)
        await retry(lambda: fresh.settle(lambda judge: _touch(judge, store, cache, findings)))
        fresh.update_cache()
        done += len(findings)
        progress("suspects", done)

    await for_each(by_object.values(), reread)


def _touch(judge: Judge, store: Datastore, cache: Cache, findings: list[Finding]) -> None:
    """Ask the view for all that these findings, which share one object, rest on."""
    view, name = judge.view, findings[0].name
    kinds = {finding.kind for finding in findings}
    if Kind.ORPHAN_HANDLE in kinds:
        garbage.orphan_handle(judge, name)
    if Kind.STALE_AFFINITY in kinds:
        garbage.stale_affinity(judge, name)
    if cache.block_table.get(name) and (block := judge.block(name)):
        garbage.address_garbage(judge, block, {finding.address for finding in findings})
        garbage.empty_block(judge, block)
    for finding in findings:
        if finding.address is None:
            continue
        if finding.kind is Kind.MISSING_HANDLE:
            view.handle(store.handle_name(finding.handle))
        if not finding.block and (pool := cache.pool_table.get(finding.pool)):
            view.block(block_name_at(pool, finding.address))
        span = Span(finding.address, finding.address)
        for claim in cache.claims(span).get(finding.address, ()):
            view.pod(claim.pod) if claim.pod else view.node(claim.node)


def _unreadable_warnings(cache: Cache) -> list[str]:
    warnings = [
        f"{table.unreadable} of the {table.label} would not decode; what depends on them is kept: "
        + "; ".join(f"{name} ({why})" for name, why in table.unreadable_examples.items())
        for table in cache.tables
        if table.unreadable
    ]
    return [usability.LOCKED, *warnings] if cache.info and cache.info.locked else warnings
