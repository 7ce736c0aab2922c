"""Each decision and each write as a log line, and the counts behind the metrics."""

import hashlib
from collections import Counter, deque
from collections.abc import Callable, Iterable
from typing import NamedTuple

import structlog

from ipamgc.core.addresses import Address
from ipamgc.core.edits import Spec
from ipamgc.core.findings import ADDRESS_GARBAGE, NO_POOL, Finding, Kind
from ipamgc.core.garbage import needs_confirming
from ipamgc.core.model import ObjectKind
from ipamgc.core.repairs import REPAIRABLE
from ipamgc.errors import ConflictError, GoneError
from ipamgc.timing import monotonic

log = structlog.get_logger()

_MEMORY_SECONDS = 3600
_MOST_REMEMBERED = 10_000
_COLLECTOR = "calico-kube-controllers' collector (see docs/calico.md for turning it off)"
_SUSPECTS = {
    "kube-controllers": _COLLECTOR,
    "calicoctl": "somebody running `calicoctl ipam release`",
    "ipamgc": "another ipamgc, or a restore",
}


def _suspect(last_writer: str) -> str:
    """The CNI's next ADD hides the culprit, and etcd records none. Then the usual one is named."""
    if (
        not last_writer
        or last_writer.startswith(("calico-ipam", "calico."))
        or last_writer == "calico"
    ):
        return _COLLECTOR
    known = (suspect for name, suspect in _SUSPECTS.items() if name in last_writer)
    return next(known, f"{last_writer!r}, which wrote the block last")


class UndoneRepairs:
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

    def repaired(self, finding: Finding, *, was_free: bool, last_writer: str) -> None:
        key, now = (finding.address, finding.pod or finding.node), monotonic()
        before = self._repaired_at.pop(key, None)
        self._repaired_at[key] = now
        if len(self._repaired_at) > _MOST_REMEMBERED:
            del self._repaired_at[next(iter(self._repaired_at))]
        if was_free and before is not None and before > now - _MEMORY_SECONDS:
            self._undone_at.append(now)
            self._by = _suspect(last_writer)
            log.warning(
                "something keeps freeing this address", **finding.as_json(), probably=self._by
            )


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


def _wording(finding: Finding) -> tuple[str, str, str]:
    """The event in dry-run, the event when it is done, and the key of the former value."""
    if finding.kind in ADDRESS_GARBAGE:
        return "would release address", "released address", "allocation"
    if finding.kind is Kind.UNALLOCATED_ADDRESS:
        return "would book address", "booked address", "former"
    if finding.kind is Kind.MISSING_HANDLE:
        return "would re-create handle", "re-created handle", "former"
    if finding.kind in REPAIRABLE:
        return "would correct booking", "corrected booking", "former"
    if needs_confirming(finding):
        return "would confirm affinity", "confirmed affinity", "former"
    return "would delete object", "deleted object", "former"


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
        self._undone = UndoneRepairs()

    @property
    def undone(self) -> int:
        """Addresses in the last hour that we had to book a second time."""
        return self._undone.count

    @property
    def undone_by(self) -> str:
        return self._undone.sentence

    def decided(self, decision: Decision) -> None:
        finding, former, dry_run, out_of_scope = decision
        would, did, former_key = _wording(finding)
        fields = {**finding.as_json(), former_key: former, "id": decision_id(finding)}
        scope = {"out_of_scope": out_of_scope} if out_of_scope else {}
        log.info(would if dry_run else did, **fields, dry_run=dry_run, **scope)
        if dry_run:
            self.dry_run_decisions[finding.kind.value, finding.reason] += 1
        elif finding.kind is Kind.LEAKED_ADDRESS:
            self.released[finding.pool or NO_POOL, finding.reason] += 1
            self.released_by_node[finding.pool, finding.node] += 1
        elif finding.kind in REPAIRABLE:
            self.repaired[finding.kind.value, finding.pool or NO_POOL] += 1
            was_free, writer = (
                finding.kind is Kind.UNALLOCATED_ADDRESS,
                former.get("lastWriter", ""),
            )
            self._undone.repaired(finding, was_free=was_free, last_writer=writer)
        else:
            self.collected[finding.kind.value] += 1
        self._listener(finding, dry_run)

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
            fields = {**finding.as_json(), _wording(finding)[2]: former, "id": decision_id(finding)}
            if finding.kind in ADDRESS_GARBAGE:
                log.warning("release unconfirmed: no reply", **fields)
            elif finding.kind in REPAIRABLE:
                log.warning("repair unconfirmed: no reply", **fields)

    def spare(self, finding: Finding) -> None:
        log.info("not collected: a fresh read disagrees", **finding.as_json())
        self.spared += 1

    def forget_departed(self, pools: set[str], has_node: Callable[[str], bool]) -> None:
        """So that a series vanishes with its pool or node."""
        for pool, reason in list(self.released):
            if pool != NO_POOL and pool not in pools:
                del self.released[pool, reason]
        for kind, pool in list(self.repaired):
            if pool != NO_POOL and pool not in pools:
                del self.repaired[kind, pool]
        for pool, node in list(self.released_by_node):
            if (pool and pool not in pools) or (node and not has_node(node)):
                del self.released_by_node[pool, node]
