"""Pods by name, and the addresses that they claim."""

from collections import Counter
from collections.abc import Iterable, Sequence
from functools import lru_cache
from operator import attrgetter
from sys import intern
from typing import Any

import msgspec
from msgspec.structs import fields, replace

from ipamgc.cache.tables import (
    DigestTable,
    Listener,
    Numbering,
    digest,
    encode,
    from_column,
    squeeze,
    to_column,
    unsqueeze,
)
from ipamgc.core.addresses import Address, Span
from ipamgc.core.model import Claim, Manager, ObjectKind, Pod, Request, namespace_of
from ipamgc.core.view import Claims

# A row's flags are these two, then a bit for each of Pod's booleans, then its manager.
_HAS_CLAIMS, _LOST_SANDBOX = 1, 2
_BOOLEANS = [field.name for field in fields(Pod) if field.type is bool]
_booleans_of = attrgetter(*_BOOLEANS)


@lru_cache(maxsize=256)
def _flags(booleans: tuple[bool, ...], manager: Manager) -> int:
    return sum(value << bit for bit, value in enumerate([*booleans, manager], 2))


@lru_cache(maxsize=256)
def _flagged(flags: int) -> Pod:
    booleans: Any = {name: bool(flags >> bit & 1) for bit, name in enumerate(_BOOLEANS, 2)}
    return Pod("", manager=Manager(flags >> len(_BOOLEANS) + 2), **booleans)


class _Rest(msgspec.Struct, gc=False, array_like=True):
    """The rarest fields come last, and are left out when they are None."""

    created: int | None
    claims: list[Any]
    # Positions in `claims`, or None for all of them.
    reported: list[int] | None = None
    annotated: list[int] | None = None
    request: Request | None = None
    down_since: int | None = None
    sandbox_lost_at: int | None = None
    unreadable: str | None = None


_decode_rest = msgspec.msgpack.Decoder(_Rest).decode


def _positions(some: tuple[Address, ...], claims: tuple[Address, ...]) -> list[int] | None:
    if some == claims:
        return None
    wanted = set(some)
    return [position for position, address in enumerate(claims) if address in wanted]


def _pack(pod: Pod) -> tuple[int, bytes]:
    flags = _flags(_booleans_of(pod), pod.manager) | bool(pod.claims) * _HAS_CLAIMS
    flags |= (pod.sandbox_lost_at is not None) * _LOST_SANDBOX
    rest: list[object] = [
        pod.created,
        [*map(to_column, pod.claims)],
        _positions(pod.reported, pod.claims),
        _positions(pod.annotated, pod.claims),
        pod.request,
        pod.down_since,
        pod.sandbox_lost_at,
        pod.unreadable or None,
    ]
    while rest[-1] is None:
        rest.pop()
    return flags, encode(rest)


def _unpack(name: str, node: str, flags: int, sandbox: bytes, packed: bytes) -> Pod:
    rest = _decode_rest(packed)
    claims = tuple(map(from_column, rest.claims))
    return replace(
        _flagged(flags),
        name=name,
        unreadable=rest.unreadable or "",
        node=node,
        created=rest.created,
        sandbox=unsqueeze(sandbox),
        claims=claims,
        reported=claims if rest.reported is None else tuple(claims[i] for i in rest.reported),
        annotated=claims if rest.annotated is None else tuple(claims[i] for i in rest.annotated),
        sandbox_lost_at=rest.sandbox_lost_at,
        request=rest.request,
        down_since=rest.down_since,
    )


_SANDBOX_INDEX = (
    "CREATE TABLE sandboxes (start, pod, PRIMARY KEY (start, pod)) WITHOUT ROWID",
    "INSERT OR IGNORE INTO sandboxes SELECT substr(sandbox, 1, 9), id FROM pods",
    """CREATE TRIGGER sandbox_came AFTER INSERT ON pods BEGIN
         INSERT OR IGNORE INTO sandboxes VALUES (substr(new.sandbox, 1, 9), new.id); END""",
    """CREATE TRIGGER sandbox_went AFTER DELETE ON pods BEGIN
         DELETE FROM sandboxes WHERE start=substr(old.sandbox, 1, 9) AND pod=old.id;
         INSERT OR IGNORE INTO sandboxes SELECT substr(sandbox, 1, 9), id FROM pods
           WHERE id=old.id; END""",
)


# Whoever may create pods writes their annotations. Each pod may keep this much of them, in bytes,
# and anything more comes out of a budget. A claim is dear, since it can raise a finding.
_FREE_BYTES, _FREE_CLAIMS, _BYTES_A_CLAIM = 192, 4, 512
NAMESPACE_BUDGET, CLUSTER_BUDGET = 4 << 20, 16 << 20
_CLUSTER = "/"
OVER_BUDGET = "too many pods name many addresses in their annotations, so only its first count"


class PodTable(DigestTable[Pod]):
    def __init__(self, listener: Listener) -> None:
        super().__init__(
            ObjectKind.POD,
            listener,
            """CREATE TABLE pods (id, name, node, flags, generation, sandbox, rest,
                                  PRIMARY KEY (id, name)) WITHOUT ROWID;
               CREATE TABLE claims (address, pod, PRIMARY KEY (address, pod)) WITHOUT ROWID;""",
        )
        self._sandboxes_indexed = False
        self._twins: set[int] = set()
        self._nodes = Numbering[str]()
        # The names of the pods that carry a request.
        self.waiting: set[str] = set()
        # What pods take of the budget, by name and by namespace.
        self._charges: dict[str, int] = {}
        self._spent: Counter[str] = Counter()

    def put_all(self, records: Sequence[Pod]) -> None:
        super().put_all([*map(self._within_budget, records)])

    def put(self, record: Pod) -> None:
        super().put(self._within_budget(record))

    def remove(self, name: str) -> None:
        self._refund(name)
        super().remove(name)

    def _refund(self, name: str) -> None:
        if cost := self._charges.pop(name, 0):
            self._spent.subtract({namespace_of(name): cost, _CLUSTER: cost})
            if not self._spent[namespace_of(name)]:
                del self._spent[namespace_of(name)]

    def _within_budget(self, pod: Pod) -> Pod:
        self._refund(pod.name)
        for_request = max(0, len(encode(pod.request)) - _FREE_BYTES) if pod.request else 0
        for_claims = max(0, len(pod.claims) - _FREE_CLAIMS) * _BYTES_A_CLAIM
        if not (cost := for_request + for_claims):
            return pod
        spent, namespace = self._spent, pod.namespace
        if cost <= min(NAMESPACE_BUDGET - spent[namespace], CLUSTER_BUDGET - spent[_CLUSTER]):
            self._charges[pod.name] = cost
            spent.update({namespace: cost, _CLUSTER: cost})
            return pod
        if pod.request and for_request:
            pod = replace(pod, request=Request(uid=pod.request.uid, oversized=True))
        if for_claims:
            # Being unreadable, it keeps every allocation that names it.
            claims = tuple(sorted({*pod.reported, *pod.annotated[:2]}))
            pod = replace(pod, claims=claims, annotated=pod.annotated[:2], unreadable=OVER_BUDGET)
        return pod

    def get(self, name: str) -> Pod | None:
        found = None
        for pod in self._with_id(digest(name)):
            if pod.name == name:
                found = pod
            else:
                # Every insert that could collide follows a get, so this sees each collision.
                self._twins.add(digest(name))
        return found

    def _with_id(self, pod_id: int) -> list[Pod]:
        rows = self._rows("SELECT name, node, flags, sandbox, rest FROM pods WHERE id=?", pod_id)
        nodes = self._nodes.values
        return [_unpack(name, nodes[node], *rest) for name, node, *rest in rows]

    def claims(self, span: Span, limit: int = -1) -> Claims:
        found: Claims = {}
        nodes = self._nodes.values
        for column, pod_id, name, node, flags in self._rows(
            "SELECT address, id, name, node, flags FROM claims JOIN pods ON pods.id=pod"
            " WHERE address BETWEEN ? AND ? LIMIT ?",
            *map(to_column, span),
            limit,
        ):
            address = from_column(column)
            if pod_id in self._twins and address not in (self.get(name) or Pod("")).claims:
                continue
            pod = _flagged(flags)
            stale = pod.stale_status or bool(flags & _LOST_SANDBOX)
            claim = Claim(name, nodes[node], pod.terminating, stale)
            found.setdefault(address, []).append(claim)
        return found

    def first_claimed(self, span: Span) -> Address | None:
        query = "SELECT min(address) FROM claims WHERE address BETWEEN ? AND ?"
        column = self._column(query, *map(to_column, span))[0]
        return None if column is None else from_column(column)

    def newest_creation(self) -> int:
        """Reads the whole table."""
        rows = self._db.execute("SELECT rest FROM pods")
        return max((_decode_rest(rest).created or 0 for (rest,) in rows), default=0)

    def sample_of_claimants(self, most: int) -> list[Pod]:
        """The first by digest, an order that nobody can choose."""
        query = f"SELECT id FROM pods WHERE flags & {_HAS_CLAIMS} LIMIT ?"
        return [pod for (pod_id,) in self._rows(query, most) for pod in self._with_id(pod_id)]

    def names_in_sandbox(self, sandbox: str) -> list[str]:
        """Only repair asks, so the index takes no memory until it does."""
        if not self._sandboxes_indexed:
            self._sandboxes_indexed = True
            for statement in _SANDBOX_INDEX:
                self._run(statement)
        query = "SELECT name FROM sandboxes JOIN pods ON id=pod WHERE start=? AND sandbox=?"
        return self._column(query, squeeze(sandbox)[:9], squeeze(sandbox))

    def names_on(self, nodes: Iterable[str]) -> dict[str, set[str]]:
        """Reads the whole table, so ask for many nodes at once."""
        found: dict[str, set[str]] = {node: set() for node in nodes}
        query = "SELECT node, name FROM pods WHERE node IN (SELECT value FROM json_each(?))"
        ids = [self._nodes.ids[node] for node in found if node in self._nodes.ids]
        for node, name in self._rows(query, msgspec.json.encode(ids).decode()):
            found[self._nodes.values[node]].add(name)
        return found

    def named(self, *prefixes: str) -> list[Pod]:
        """Those whose namespace/name starts so. Reads the whole table."""
        query = "SELECT name FROM pods WHERE " + " OR ".join(["instr(name, ?)=1"] * len(prefixes))
        return [pod for (name,) in self._rows(query, *prefixes) if (pod := self.get(name))]

    def count_by_namespace(self) -> Counter[str]:
        query = "SELECT substr(name, 1, instr(name, '/') - 1), count(*) FROM pods GROUP BY 1"
        return Counter(dict(self._rows(query)))

    def _insert_all(self, records: Sequence[Pod]) -> None:
        self._db.executemany("INSERT INTO pods VALUES (?,?,?,?,?,?,?)", [*map(self._row, records)])
        self._claim(records)

    def _row(self, pod: Pod) -> tuple[object, ...]:
        flags, rest = _pack(pod)
        if pod.request is not None:
            self.waiting.add(pod.name)
        node = self._nodes.acquire(intern(pod.node))
        return digest(pod.name), pod.name, node, flags, self._generation, squeeze(pod.sandbox), rest

    def _claim(self, pods: Iterable[Pod]) -> None:
        rows = [(to_column(address), digest(pod.name)) for pod in pods for address in pod.claims]
        self._db.executemany("INSERT OR IGNORE INTO claims VALUES (?,?)", rows)

    def _delete(self, record: Pod) -> None:
        pod_id = digest(record.name)
        self._run("DELETE FROM pods WHERE id=? AND name=?", (pod_id, record.name))
        self._nodes.release(record.node)
        self.waiting.discard(record.name)
        for address in record.claims:
            self._run("DELETE FROM claims WHERE address=? AND pod=?", (to_column(address), pod_id))
        if pod_id in self._twins:
            self._claim(self._with_id(pod_id))

    def _renew(self, name: str) -> None:
        query = "UPDATE pods SET generation=? WHERE id=? AND name=?"
        self._run(query, (self._generation, digest(name), name))
