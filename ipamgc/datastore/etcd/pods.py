"""Pods, merged with their WorkloadEndpoints, which hold here what annotations otherwise do."""

import sqlite3
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from enum import Enum, auto
from typing import Any, Protocol

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from ipamgc.core.addresses import format_address
from ipamgc.core.model import Pod
from ipamgc.core.times import parse_rfc3339
from ipamgc.core.verdicts import NAMESAKE_SECONDS
from ipamgc.datastore.decoders.metadata import CALICO, listed_addresses
from ipamgc.datastore.etcd import keys
from ipamgc.datastore.etcd.nodes import Hosts
from ipamgc.datastore.etcd.wire import Entry
from ipamgc.kube.lists import Sink

_BATCH = 500
# No handle is longer than an object's name.
_LONGEST_SANDBOX = 253


class _Meta(Struct, gc=False):
    creationTimestamp: str | None = None


class _Spec(Struct, gc=False):
    containerID: str = ""
    ipNetworks: list[str] | None = None


class _WorkloadEndpoint(Struct, gc=False):
    metadata: _Meta
    spec: _Spec


class Endpoint(Struct, frozen=True, gc=False):
    # Calico's name for the node.
    host: str
    sandbox: str
    # With commas between them, as in the annotation. None if the endpoint will not decode.
    addresses: str | None
    # A new sandbox, and a new pod of the same name, overwrite an endpoint and keep this.
    created: int | None


_decode = msgspec.json.Decoder(_WorkloadEndpoint).decode


def decode_endpoint(host: str, value: bytes) -> Endpoint:
    try:
        found = _decode(value)
    except (ValueError, RecursionError):
        return Endpoint(host, "", None, None)
    sandbox = found.spec.containerID
    return Endpoint(
        host,
        sandbox if len(sandbox) <= _LONGEST_SANDBOX else "",
        ",".join(network.partition("/")[0] for network in found.spec.ipNetworks or ()),
        parse_rfc3339(found.metadata.creationTimestamp or ""),
    )


def _squeezed(sandbox: str) -> bytes | str:
    with suppress(ValueError):
        if (packed := bytes.fromhex(sandbox)).hex() == sandbox:
            return packed
    return sandbox


class Endpoints:
    """A sink for endpoints, packed as the cache's tables are. `changed` hears the pod's name."""

    def __init__(self, changed: Callable[[str], None] = lambda pod: None) -> None:
        self.count = 0
        self._changed, self._generation = changed, 0
        self._db = sqlite3.connect(":memory:", isolation_level=None, check_same_thread=False)
        self._db.executescript(
            """PRAGMA page_size=16384; PRAGMA journal_mode=OFF; PRAGMA temp_store=MEMORY;
               CREATE TABLE endpoints (pod, place, generation, sandbox, addresses, created,
                                       PRIMARY KEY (pod, place)) WITHOUT ROWID;
               CREATE TABLE places (id INTEGER PRIMARY KEY, host, interface,
                                    UNIQUE (host, interface));
               BEGIN;"""
        )

    def close(self) -> None:
        self._db.close()

    __del__ = close

    def _rows(self, query: str, *values: object) -> list[Any]:
        return self._db.execute(query, values).fetchall()

    def of(self, pod: str) -> list[Endpoint]:
        return [
            Endpoint(host, sandbox if isinstance(sandbox, str) else sandbox.hex(), *rest)
            for host, sandbox, *rest in self._rows(
                "SELECT host, sandbox, addresses, created FROM endpoints"
                " CROSS JOIN places ON id=place WHERE pod=? ORDER BY interface",
                pod,
            )
        ]

    def pods_on(self, host: str) -> set[str]:
        """Reads the whole table, unless the host is new to it."""
        if not self._rows("SELECT 1 FROM places WHERE host=?", host):
            return set()
        query = "SELECT pod FROM endpoints WHERE place IN (SELECT id FROM places WHERE host=?)"
        return {pod for (pod,) in self._rows(query, host)}

    def _place(self, key: keys.EndpointKey) -> int:
        query = "SELECT id FROM places WHERE host=? AND interface=?"
        if not (found := self._rows(query, key.host, key.interface)):
            self._rows("INSERT INTO places VALUES (NULL,?,?)", key.host, key.interface)
            found = self._rows(query, key.host, key.interface)
        return int(found[0][0])

    def begin_generation(self) -> None:
        self._generation += 1

    def put_all(self, records: Sequence[Entry]) -> None:
        for record in records:
            self.put(record)

    def put(self, record: Entry) -> None:
        if not (key := keys.endpoint_key(record.key)):
            return
        endpoint, place = decode_endpoint(key.host, record.value), self._place(key)
        new = (_squeezed(endpoint.sandbox), endpoint.addresses, endpoint.created)
        query = "SELECT sandbox, addresses, created FROM endpoints WHERE pod=? AND place=?"
        old = self._rows(query, key.pod, place)
        query = "INSERT OR REPLACE INTO endpoints VALUES (?,?,?,?,?,?)"
        self._rows(query, key.pod, place, self._generation, *new)
        self.count += not old
        if old != [new]:
            self._changed(key.pod)

    def discard(self, record: Entry) -> None:
        if key := keys.endpoint_key(record.key):
            self._remove(key.pod, self._place(key))

    def sweep(self) -> Iterable[object]:
        for pod, place in self._outdated():
            self._remove(pod, place)
            yield pod
        self._rows("DELETE FROM places WHERE id NOT IN (SELECT place FROM endpoints)")

    def _outdated(self) -> Iterator[tuple[str, int]]:
        query, pod = "SELECT pod, place FROM endpoints WHERE pod>=? AND generation<? LIMIT ?", ""
        while rows := self._rows(query, pod, self._generation, _BATCH):
            yield from rows
            pod = rows[-1][0]

    def _remove(self, pod: str, place: int) -> None:
        query = "DELETE FROM endpoints WHERE pod=? AND place=?"
        self.count -= self._db.execute(query, (pod, place)).rowcount
        self._changed(pod)


class PodSink(Sink[Pod], Protocol):
    def get(self, name: str) -> Pod | None: ...


def _is_its_own(pod: Pod, endpoint: Endpoint, hosts: Hosts) -> bool:
    """A missed DEL leaks the endpoint with the address, so an endpoint alone is no claim."""
    if pod.finished or pod.host_network or hosts.node_of(endpoint.host) != pod.node:
        return False
    # An earlier pod's may since have been overwritten. If so, the status soon shows an address.
    older = pod.created and endpoint.created and endpoint.created < pod.created - NAMESAKE_SECONDS
    return bool(pod.reported) or pod.mirror or not older


def merged(pod: Pod, endpoints: Iterable[Endpoint], hosts: Hosts) -> Pod:
    """`pod` is as it was decoded with its endpoint apart."""
    own = [endpoint for endpoint in endpoints if _is_its_own(pod, endpoint, hosts)]
    annotated, problem = listed_addresses(endpoint.addresses or "" for endpoint in own)
    if any(endpoint.addresses is None for endpoint in own):
        problem = "its WorkloadEndpoint will not decode"
    sandboxes = {endpoint.sandbox for endpoint in own}
    claims = pod.claims if pod.claims == annotated else tuple(sorted({*pod.claims, *annotated}))
    stale_status = bool(pod.sandbox_down and pod.reported and not annotated)
    lost_at = pod.sandbox_lost_at if claims else None
    return replace(
        pod,
        unreadable=pod.unreadable or problem,
        sandbox=sandboxes.pop() if len(sandboxes) == 1 else "",
        claims=claims,
        annotated=annotated,
        stale_status=stale_status,
        sandbox_lost_at=lost_at,
        request=pod.request if stale_status or lost_at or not claims else None,
    )


def annotate(body: dict[str, Any], pod: Pod) -> None:
    """Make the body decode as this merged record."""
    annotations = body["metadata"]["annotations"] = body["metadata"].get("annotations") or {}
    for name in ("podIP", "podIPs", "containerID"):
        annotations.pop(CALICO + name, None)
    if pod.annotated or pod.stale_status:
        annotations[f"{CALICO}podIPs"] = ",".join(map(format_address, pod.annotated))
    if pod.sandbox:
        annotations[f"{CALICO}containerID"] = pod.sandbox


def _unmerged(pod: Pod) -> Pod:
    """Right for a pod that is simply running, which spares us a second copy of nearly all."""
    return replace(pod, sandbox="", annotated=(), stale_status=False)


class Witness(Enum):
    """What a pod says to whether this etcd is its cluster's."""

    AGREES = auto()
    DISAGREES = auto()
    SILENT = auto()


def witness(pod: Pod) -> Witness:
    if pod.annotated and (not pod.reported or set(pod.annotated) & set(pod.reported)):
        return Witness.AGREES
    holds = pod.reported and not pod.sandbox_down and not pod.terminating
    return Witness.DISAGREES if holds else Witness.SILENT


class PodJoin:
    """A sink for Kubernetes' pods, which passes them on merged, and again as endpoints change."""

    def __init__(self, hosts: Hosts, sink: PodSink) -> None:
        self.endpoints = Endpoints(self._merge_again)
        # None until a list is whole.
        self.witnesses: Counter[Witness] | None = None
        self._hosts, self._sink = hosts, sink
        # Of the pods that `_unmerged` would get wrong.
        self._originals: dict[str, Pod] = {}
        self._listed: Counter[Witness] | None = None
        self._postponed: set[str] = set()

    def begin_generation(self) -> None:
        # The list will bring every pod, with its endpoint as it is by then.
        self._listed, self._originals, self._postponed = Counter(), {}, set()
        self._sink.begin_generation()

    def put_all(self, records: Sequence[Pod]) -> None:
        assert self._listed is not None
        pods = [*map(self._merge, records)]
        self._listed.update(map(witness, pods))
        self._sink.put_all(pods)

    def sweep(self) -> Iterator[object]:
        yield from self._sink.sweep()
        self.witnesses, self._listed = self._listed, None
        while self._postponed:
            self._merge_again(self._postponed.pop())

    def put(self, record: Pod) -> None:
        self._replace(self._sink.get(record.name), self._merge(record))

    def discard(self, record: Pod) -> None:
        self._originals.pop(record.name, None)
        self._replace(self._sink.get(record.name), None)

    def host_changed(self, name: str, before: str, after: str) -> None:
        if before != after:
            for pod in self.endpoints.pods_on(name):
                self._merge_again(pod)

    def _merge(self, original: Pod) -> Pod:
        pod = merged(original, self.endpoints.of(original.name), self._hosts)
        if _unmerged(pod) == original:
            self._originals.pop(pod.name, None)
        else:
            self._originals[pod.name] = original
        return pod

    def _merge_again(self, name: str) -> None:
        if self._listed is not None:
            # Putting a pod now would tell the sink that the list has it.
            self._postponed.add(name)
        elif self.witnesses is not None and (old := self._sink.get(name)):
            self._replace(old, self._merge(self._originals.get(name) or _unmerged(old)))

    def _replace(self, old: Pod | None, new: Pod | None) -> None:
        assert self.witnesses is not None
        if old == new:
            return
        if old:
            self.witnesses[witness(old)] -= 1
        if new:
            self.witnesses[witness(new)] += 1
            self._sink.put(new)
        elif old:
            self._sink.discard(old)
