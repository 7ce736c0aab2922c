"""Fills a cache from dump files, and says what they lack."""

import unicodedata
from contextlib import suppress
from typing import Any, NamedTuple

import msgspec

from ipamgc import config
from ipamgc.cache import usability
from ipamgc.cache.cache import Cache
from ipamgc.core.model import Block, ClusterInfo, ObjectKind, Pod, Record
from ipamgc.core.symptoms import SANDBOX_FAILED, Symptoms
from ipamgc.datastore import kubernetes
from ipamgc.datastore.decoders.codecs import CODECS
from ipamgc.datastore.kubernetes import V1, V3, CalicoApi
from ipamgc.dumps import limits
from ipamgc.dumps.coverage import Coverage
from ipamgc.dumps.limits import DumpError
from ipamgc.dumps.objects import SYMPTOM_FIELDS, objects, only
from ipamgc.dumps.walk import Found, Walk
from ipamgc.kube.client import Body
from ipamgc.tables import PlainTable, Table
from ipamgc.timing import Progress

_SYMPTOM_GROUPS = ("", "networking.k8s.io", V1.group, V3.group)
_TWO_COPIES = (
    f"The dump has unlocked IPAM in both {V1.group} and {V3.group}, as when a migration fails to "
    "lock the old group: set CALICO_API_GROUP to the one that calico-node uses"
)
_IPAM = (ObjectKind.POOL, ObjectKind.BLOCK, ObjectKind.AFFINITY, ObjectKind.HANDLE)
_SKIPPED = {
    ObjectKind.HANDLE: ("handles", "orphan-handle and missing-handle"),
    ObjectKind.AFFINITY: ("block affinities", "stale-affinity"),
    ObjectKind.POOL: (
        "IP pools",
        "cannot-allocate, pool-exhausted, pool-missing, block-limit and spare empty-block",
    ),
}


def dump_command(api: CalicoApi) -> str:
    names = [resource.qualified for resource in api.resources.values()]
    return f"kubectl get {','.join(names)} --all-namespaces -o json > dump.json"


class Dump(NamedTuple):
    cache: Cache
    config: Body | None
    symptoms: Symptoms
    warnings: list[str]
    # Unix seconds, where the dump says.
    saved_at: int | None


def _loosely(word: str) -> str:
    return unicodedata.normalize("NFKC", word[:100]).casefold().strip(" .")


class _Loader:
    def __init__(self, progress: Progress) -> None:
        self._progress = progress
        self._v1, self._v3 = v1, v3 = Cache(), Cache()
        v3.pod_table, v3.node_table = v1.pod_table, v1.node_table
        v3.namespace_table = v1.namespace_table
        self._tables = {
            (resource.group, resource.kind): cache.table(kind)
            for api, cache in ((V1, self._v1), (V3, self._v3))
            for kind, resource in api.resources.items()
        }
        self._spellings = {(_loosely(g), _loosely(k)): (g, k) for g, k in self._tables}
        self.coverage, self._budget = Coverage(), limits.Budget()
        self.config: Body | None = None
        self.symptoms = Symptoms()
        self._count, self._file = 0, ""
        # The file that each block, and the ClusterInformation, came from.
        self._origins: dict[tuple[Table[Any], str], str] = {}

    def read(self, found: Found) -> None:
        self._file = found.text.name
        for body in objects(found.text, self._count_one):
            kind = str(body.get("kind") or "")
            try:
                self._take(str(body.get("apiVersion") or "").rpartition("/")[0], kind, body)
            except (ValueError, OverflowError, RecursionError) as error:
                why = limits.TOO_DEEP if isinstance(error, RecursionError) else error
                raise DumpError(f"{self._file}: cannot take in a {kind}: {why}") from None
        self.coverage.end_list(self._file, {})
        if found.all_of:
            self.coverage.add_whole(found.all_of)

    def _take(self, group: str, kind: str, body: Body) -> None:
        if (group, kind) == (config.GROUP, config.KIND):
            self.config = body
        elif table := self._tables.get((group, kind)):
            self._put(table, body)
        elif kind in SYMPTOM_FIELDS and group in _SYMPTOM_GROUPS:
            # As on a live cluster, evidence that will not decode is passed over.
            with suppress(msgspec.ValidationError):
                self.symptoms.add(body)
                if kind != "Event" or body.get("reason") == SANDBOX_FAILED:
                    self._budget.spend_bytes(only(SYMPTOM_FIELDS[kind], body), packed=False)
        elif "items" in body or kind.endswith("List"):
            table = self._tables.get((group, kind.removesuffix("List")))
            self.coverage.end_list(self._file, body, ObjectKind(table.label) if table else None)
        elif "metadata" in body:
            self._refuse_misnamed(group, kind, body)

    def _refuse_misnamed(self, group: str, kind: str, body: Body) -> None:
        """Other kinds are ignored, but one of ours must not go missing that way."""
        if not kind and "spec" in body:
            raise DumpError(f"{self._file}: an object has no kind, and is in no typed list")
        if meant := self._spellings.get((_loosely(group), _loosely(kind))):
            raise DumpError(
                f"{self._file}: an object has kind {kind!a} in API group {group!a}: "
                f"write {meant[1]!r} and {meant[0]!r}"
            )

    def _count_one(self) -> None:
        self._count += 1
        if self._count > limits.MAX_OBJECTS:
            raise DumpError(f"{self._file}: it is over the limit of {limits.MAX_OBJECTS:,} objects")
        if not self._count % 100:
            self._progress("objects", self._count)

    def _put(self, table: Table[Any], body: Body) -> None:
        if (kind := ObjectKind(table.label)) is ObjectKind.BLOCK:
            limits.refuse_unfolding_block(body)
        record = CODECS[kind].from_body(body)
        self._budget.spend_on(record)
        if isinstance(record, Pod) and record.sandbox_lost_at:
            # A dump leaves the second witness out. Nothing is freed on a dump's word.
            record = msgspec.structs.replace(record, loss_confirmed=True)
        if isinstance(record, Block | ClusterInfo):
            self._refuse_a_second(table, record)
        table.put(record)
        self.coverage.add(kind, record)

    def _refuse_a_second(self, table: Table[Any], record: Record) -> None:
        first, origin = table.get(record.name), self._origins.get((table, record.name))
        self._origins[table, record.name] = self._file
        both = self._file if origin == self._file else f"{origin} and {self._file}"
        if isinstance(record, ClusterInfo):
            if first and first.guid and record.guid and first.guid != record.guid:
                raise DumpError(
                    f"{both}: these are two clusters (their clusterGUIDs differ): check each alone"
                )
        # Within one file, a list that had to start again repeats what changed meanwhile.
        elif first and first != record and origin != self._file:
            raise DumpError(
                f"{both}: block {record.name} differs between them, so they are of two clusters, "
                "or of one at two times: check each alone"
            )

    def group_in_use(self) -> tuple[CalicoApi, Cache]:
        v1, v3 = self._v1, self._v3
        api: CalicoApi | None = V3 if v3.block_table.count else V1
        if v1.block_table.count and v3.block_table.count:
            by_lock = kubernetes.api_left_unlocked(v1.info, v3.info) if v1.info or v3.info else V1
            api = kubernetes.forced_api() or by_lock
        if api is None:
            raise DumpError(_TWO_COPIES)
        mine, other = (v3, v1) if api is V3 else (v1, v3)
        if not other.block_table.count:
            # With Calico's API server, `kubectl get ippools` answers from the other group.
            for table, twin in zip(mine.tables, other.tables, strict=True):
                if isinstance(twin, PlainTable) and not table.count:
                    table.put_all([*twin.records.values()])
        return api, mine


def _refuse_unusable(cache: Cache, api: CalicoApi, coverage: Coverage) -> None:
    on_etcd = cache.info and not cache.info.kubernetes_datastore
    if on_etcd and ObjectKind.BLOCK not in coverage.whole:
        raise DumpError(usability.ETCD_DATASTORE)
    present = {
        # An empty plain List does not count: a kubectl that was denied prints one too.
        "IPAM blocks": ObjectKind.BLOCK in coverage.seen,
        "pods": cache.pod_table.count or ObjectKind.POD in coverage.whole,
        "nodes": cache.node_table.count,
    }
    if missing := [name for name, there in present.items() if not there]:
        hint = (
            " If that gives no blocks, the cluster uses host-local IPAM or Calico's etcd datastore."
            if missing == ["IPAM blocks"]
            else ""
        )
        raise DumpError(
            f"The dump has no {' and no '.join(missing)}, so nothing can be judged.{hint} "
            f"Make a full one with `ipamgc dump > dump.json`, or with: {dump_command(api)}"
        )
    if not cache.block_table.count and (problem := usability.other_ipam(cache)):
        raise DumpError(problem)


def load(paths: list[str], progress: Progress = lambda what, n: None) -> Dump:
    warnings: list[str] = []
    loader, walk = _Loader(progress), Walk(warnings)
    for path in dict.fromkeys(paths):
        for found in walk.dumps_in(path):
            loader.read(found)
    coverage = loader.coverage
    coverage.refuse_missing_pages()
    api, cache = loader.group_in_use()
    has_calico = cache.info and cache.info.kubernetes_datastore
    annotated = any(pod.annotated for pod in cache.pod_table.sample_of_claimants())
    if has_calico and annotated and coverage.seen.isdisjoint(_IPAM):
        warnings.append("The dump has no pools, blocks or handles, so they are taken to be lost")
        coverage.seen.update(_IPAM)
    try:
        _refuse_unusable(cache, api, coverage)
    except DumpError as error:
        raise DumpError(". ".join([*warnings, str(error)])) from None
    # Most clusters have no reservation and no IPAMConfig, so there an absence is believed.
    cache.unseen = {*_SKIPPED, ObjectKind.NAMESPACE} - coverage.seen
    for kind, (name, checks) in _SKIPPED.items():
        if kind in cache.unseen:
            warnings.append(f"The dump has no {name}, so these checks were skipped: {checks}")
    warnings += coverage.judge_namespaces(cache)
    return Dump(cache, loader.config, loader.symptoms, warnings, coverage.saved_at)
