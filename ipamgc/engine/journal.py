"""Each decision and each write as a log line, and the counts behind the metrics."""

import hashlib
from collections import Counter, deque
from collections.abc import Callable, Iterable
from typing import NamedTuple

from ipamgc.core.addresses import Address
from ipamgc.core.catalogue import REPAIRABLE, Kind, Remedy
from ipamgc.core.edits import Spec
from ipamgc.core.findings import NO_POOL, Finding
from ipamgc.core.model import ObjectKind
from ipamgc.errors import ConflictError, GoneError
from ipamgc.telemetry.logs import log
from ipamgc.timing import monotonic

_MEMORY_SECONDS = 3600
_MOST_REMEMBERED = 10_000
_COLLECTOR = "calico-kube-controllers' collector (docs/install.md says how to turn it off)"
_SUSPECTS = {
    "kube-controllers": _COLLECTOR,
    "calicoctl": "somebody running `calicoctl ipam release`",
    "ipamgc": "another ipamgc, or a restore",
}


def _suspect(last_writer: str) -> str:
    """The CNI's next ADD hides the culprit, and etcd records none. Then the usual one is named."""
    if last_writer in ("", "calico") or last_writer.startswith(("calico-ipam", "calico.")):
        return _COLLECTOR
    known = (suspect for name, suspect in _SUSPECTS.items() if name in last_writer)
    return next(known, f"{last_writer!r}, which wrote the block last")


class UndoneRepairs:
    """Notices when something frees again what we have booked, and says who it probably is."""

    def __init__(self) -> None:
        self._repaired_at: dict[tuple[Address | None, str], float] = {}
        self._undone_at: deque[float] = deque(maxlen=_MOST_REMEMBERED)
        self._by = ""

    @property
    def count(self) -> int:
        """In the last hour."""
        return sum(at > monotonic() - _MEMORY_SECONDS for at in self._undone_at)

    @property
    def sentence(self) -> str:
        return f"It is probably {self._by}." if self.count else ""

    def repaired(self, finding: Finding, last_writer: str) -> None:
        was_free = finding.kind is Kind.UNALLOCATED_ADDRESS
        key, now = (finding.address, finding.pod or finding.node), monotonic()
        before = self._repaired_at.pop(key, None)
        self._repaired_at[key] = now
        if len(self._repaired_at) > _MOST_REMEMBERED:
            del self._repaired_at[next(iter(self._repaired_at))]
        if was_free and before is not None and before > now - _MEMORY_SECONDS:
            self._undone_at.append(now)
            self._by = _suspect(last_writer)
            event = "something keeps freeing this address"
            log.warning(event, **finding.as_json(), probably=self._by)


class Decision(NamedTuple):
    finding: Finding
    former: Spec
    dry_run: bool
    # The field of the configuration that made it a dry-run decision, if one did.
    out_of_scope: str = ""


class Write(NamedTuple):
    verb: str
    kind: ObjectKind
    name: str
    former: Spec | None


def decision_id(finding: Finding) -> str:
    """The same for the same garbage, in any process, in dry-run or not."""
    parts = *finding.key, finding.pod, finding.handle, finding.version, finding.released_at
    return hashlib.sha256("\0".join(map(str, parts)).encode()).hexdigest()[:16]


def _fields(finding: Finding, former: Spec) -> dict[str, object]:
    key = "allocation" if finding.traits.remedy is Remedy.FREE else "former"
    return {**finding.as_json(), key: former, "id": decision_id(finding)}


class Journal:
    def __init__(self, listener: Callable[[Finding, bool], None] = lambda f, dry_run: None) -> None:
        self._listener = listener
        self.released: Counter[tuple[str, str]] = Counter()
        self.released_by_node: Counter[tuple[str, str]] = Counter()
        self.collected: Counter[str] = Counter()
        self.dry_run_decisions: Counter[tuple[str, str]] = Counter()
        self.writes: Counter[tuple[str, str]] = Counter()
        self.repaired: Counter[tuple[str, str]] = Counter()
        self.spared = 0
        # What became of dry-run's decisions and leaks, under the names that the status gives them.
        self.outcomes = Counter(decided=0, contradicted=0, freedElsewhere=0)
        self.undone = UndoneRepairs()

    def decided(self, decision: Decision) -> None:
        finding, former, dry_run, out_of_scope = decision
        assert finding.traits.remedy
        would, did = finding.traits.remedy.value
        scope = {"out_of_scope": out_of_scope} if out_of_scope else {}
        log.info(would if dry_run else did, **_fields(finding, former), dry_run=dry_run, **scope)
        if dry_run:
            self.dry_run_decisions[finding.kind.value, finding.reason] += 1
            self.outcomes["decided"] += 1
        elif finding.kind is Kind.LEAKED_ADDRESS:
            self.released[finding.pool or NO_POOL, finding.reason] += 1
            self.released_by_node[finding.pool, finding.node] += 1
        elif finding.kind in REPAIRABLE:
            self.repaired[finding.pool or NO_POOL, finding.kind.value] += 1
            self.undone.repaired(finding, former.get("lastWriter", ""))
        else:
            self.collected[finding.kind.value] += 1
        self._listener(finding, dry_run)

    def withdrawn(self, finding: Finding, why: str) -> None:
        log.warning("decision withdrawn", **finding.as_json(), id=decision_id(finding), why=why)
        self.outcomes["contradicted"] += 1

    def freed_elsewhere(self, finding: Finding) -> None:
        log.info("freed by someone else", **finding.as_json(), id=decision_id(finding))
        self.outcomes["freedElsewhere"] += 1

    def sending(self, write: Write) -> None:
        verb, kind, name, former = write
        log.info("writing", verb=verb, resource=kind.value, name=name, former=former)

    def answered(self, write: Write, error: Exception | None = None) -> None:
        outcomes = {GoneError: "not-found", ConflictError: "conflict", type(None): "ok"}
        outcome, (verb, kind, name, former) = outcomes.get(type(error), "error"), write
        self.writes[kind.value, outcome] += 1
        fields = {"verb": verb, "resource": kind.value, "name": name, "outcome": outcome}
        if error is None:
            log.info("written", **fields, former=former)
        else:
            log.info("write failed", **fields, error=str(error))

    def unconfirmed(self, decisions: Iterable[Decision]) -> None:
        for finding, former, *_ in decisions:
            if finding.traits.remedy is Remedy.FREE:
                log.warning("release unconfirmed: no reply", **_fields(finding, former))
            elif finding.kind in REPAIRABLE:
                log.warning("repair unconfirmed: no reply", **_fields(finding, former))

    def spare(self, finding: Finding) -> None:
        log.info("not collected: a fresh read disagrees", **finding.as_json())
        self.spared += 1

    def forget_departed(self, pools: set[str], has_node: Callable[[str], bool]) -> None:
        """So that a series vanishes with its pool or node."""
        for counts in (self.released, self.repaired):
            for key in [key for key in counts if key[0] != NO_POOL and key[0] not in pools]:
                del counts[key]
        for pool, node in list(self.released_by_node):
            if (pool and pool not in pools) or (node and not has_node(node)):
                del self.released_by_node[pool, node]
