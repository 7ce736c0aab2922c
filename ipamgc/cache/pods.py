"""Pods by name, and the addresses that they claim."""

from collections import Counter
from collections.abc import Iterable, Sequence
from sys import intern

from msgspec import json
from msgspec.structs import replace

from ipamgc.core.addresses import IPV6, Address, Span
from ipamgc.core.model import Claim, ObjectKind, Pod, Request, namespace_of
from ipamgc.core.view import Claims
from ipamgc.tables import Listener, StoredTable

# Whoever may create pods writes their annotations. Each pod may keep this much of them, in bytes,
# and anything more comes out of a budget. A claim is dear, since it can raise a finding.
_FREE_BYTES, _FREE_CLAIMS, _BYTES_A_CLAIM = 192, 4, 512
NAMESPACE_BUDGET, CLUSTER_BUDGET = 4 << 20, 16 << 20
_CLUSTER = "/"
OVER_BUDGET = "too many pods name many addresses in their annotations, so only its first count"
# Enough pods to tell which IPAM serves a cluster.
_SAMPLE = 128
_PAST_IPV4 = 1 << 32
_CLAIMS = """CREATE TABLE claims (address, pod, node, terminating, stale,
                                  PRIMARY KEY (address, pod)) WITHOUT ROWID"""


def _field(name: str) -> str:
    return f"json_extract(CAST(body AS TEXT), '$[{Pod.__struct_fields__.index(name)}]')"


def _to_column(address: Address) -> int | bytes:
    """SQLite sorts integers before blobs, and so IPv4 before IPv6, as we do."""
    # A span may end in the void between the families, which no SQLite integer reaches.
    return min(address, _PAST_IPV4) if address < IPV6 else (address - IPV6).to_bytes(16)


def _from_column(column: int | bytes) -> Address:
    return column if isinstance(column, int) else IPV6 + int.from_bytes(column)


class PodTable(StoredTable[Pod]):
    def __init__(self, listener: Listener[Pod]) -> None:
        super().__init__(ObjectKind.POD, Pod, listener, _CLAIMS)
        # The names of the pods that carry a request.
        self.waiting: set[str] = set()
        # What pods take of the budget, by name and by namespace.
        self._charges: dict[str, int] = {}
        self._spent: Counter[str] = Counter()
        # The pods with claims whose hash divides by a number. Nobody can choose to be among them.
        self._sample, self._one_in = set[str](), 1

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
        for_request = max(0, len(json.encode(pod.request)) - _FREE_BYTES) if pod.request else 0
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

    def _reindex(self, gone: Sequence[Pod], come: Sequence[Pod]) -> None:
        self.waiting.difference_update(names := [pod.name for pod in gone])
        self._sample.difference_update(names)
        self._draw(pod.name for pod in come if pod.claims)
        self.waiting.update(pod.name for pod in come if pod.request)
        if rows := [(_to_column(address), pod.name) for pod in gone for address in pod.claims]:
            self._rows("DELETE FROM claims WHERE address=? AND pod=?", each=rows)
        if claims := [(_to_column(address), *pod.claim) for pod in come for address in pod.claims]:
            self._rows("REPLACE INTO claims VALUES (?,?,?,?,?)", each=claims)

    def claims(self, span: Span) -> Claims:
        found: Claims = {}
        query = "SELECT * FROM claims WHERE address BETWEEN ? AND ?"
        for column, pod, node, terminating, stale in self._rows(query, *map(_to_column, span)):
            claim = Claim(pod, intern(node), bool(terminating), bool(stale))
            found.setdefault(_from_column(column), []).append(claim)
        return found

    def first_claimed(self, span: Span) -> Address | None:
        query = "SELECT min(address) FROM claims WHERE address BETWEEN ? AND ?"
        column = self._column(query, *map(_to_column, span))[0]
        return None if column is None else _from_column(column)

    def newest_creation(self) -> int:
        """Reads the whole table."""
        return self._column(f"SELECT max({_field('created')}) FROM records")[0] or 0

    def _draw(self, names: Iterable[str]) -> None:
        self._sample.update(name for name in names if not hash(name) % self._one_in)
        while len(self._sample) > _SAMPLE:
            self._one_in *= 2
            self._sample = {name for name in self._sample if not hash(name) % self._one_in}

    def sample_of_claimants(self) -> list[Pod]:
        if self._one_in > 1 and len(self._sample) < _SAMPLE // 8:
            self._one_in = 1
            for names in self.name_batches(f"{_field('claims')} != '[]'"):
                self._draw(names)
        return [*filter(None, map(self.get, self._sample))]

    def names_in_sandbox(self, sandbox: str) -> list[str]:
        """Only repair asks, so the index is not made until it does."""
        self._rows(f"CREATE INDEX IF NOT EXISTS sandboxes ON records ({_field('sandbox')})")
        return self._column(f"SELECT name FROM records WHERE {_field('sandbox')}=?", sandbox)

    def names_on(self, nodes: Iterable[str]) -> dict[str, set[str]]:
        """Reads the whole table, so ask for many nodes at once."""
        found: dict[str, set[str]] = {node: set() for node in nodes}
        wanted = "node IN (SELECT value FROM json_each(?))"
        query = f"SELECT {_field('node')} AS node, name FROM records WHERE {wanted}"
        for node, name in self._rows(query, json.encode([*found]).decode()):
            found[node].add(name)
        return found

    def has_any_in(self, namespace: str) -> bool:
        query = "SELECT 1 FROM records WHERE name BETWEEN ?1 || '/' AND ?1 || '/~' LIMIT 1"
        return bool(self._rows(query, namespace))

    def count_by_namespace(self) -> Counter[str]:
        return Counter(map(namespace_of, self.names()))
