"""Pods, merged with their WorkloadEndpoints, which hold here what annotations otherwise do."""

import sqlite3
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from typing import Any, NamedTuple, Protocol

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from ipamgc.core.addresses import Address, format_address
from ipamgc.core.model import Pod
from ipamgc.datastore.decoders.metadata import CALICO, listed_addresses
from ipamgc.datastore.decoders.pods import LONGEST_SANDBOX
from ipamgc.datastore.etcd import keys
from ipamgc.datastore.etcd.nodes import Hosts
from ipamgc.datastore.etcd.wire import Entry
from ipamgc.kube.lists import Sink

_BATCH = 500


class _Spec(Struct, gc=False):
    containerID: str = ""
    ipNetworks: list[str] | None = None


class _WorkloadEndpoint(Struct, gc=False):
    spec: _Spec


class Endpoint(NamedTuple):
    # Of Calico's name for the node. A collision can only keep an address.
    host_digest: int
    sandbox: str
    # With commas between them, as in the annotation. None if the endpoint will not decode.
    addresses: str | None


_decode = msgspec.json.Decoder(_WorkloadEndpoint).decode


def _digest(host: str) -> int:
    return hash(host) >> 16


def decode_endpoint(host: str, value: bytes) -> Endpoint:
    try:
        spec = _decode(value).spec
    except (ValueError, RecursionError):
        return Endpoint(_digest(host), "", None)
    sandbox = spec.containerID if len(spec.containerID) <= LONGEST_SANDBOX else ""
    addresses = ",".join(network.partition("/")[0] for network in spec.ipNetworks or ())
    return Endpoint(_digest(host), sandbox, addresses)


def _squeezed(sandbox: str) -> bytes | str:
    with suppress(ValueError):
        if (packed := bytes.fromhex(sandbox)).hex() == sandbox:
            return packed
    return sandbox


class Endpoints:
    """A sink for endpoints, in a table for its small size. `changed` hears the pod's name."""

    def __init__(self, changed: Callable[[str], None]) -> None:
        self.count = 0
        self._changed, self._generation = changed, 0
        self._db = sqlite3.connect(":memory:", isolation_level=None, check_same_thread=False)
        self._db.executescript(
            """PRAGMA page_size=16384; PRAGMA journal_mode=OFF; PRAGMA temp_store=MEMORY;
               CREATE TABLE endpoints (pod, host, interface, sandbox, addresses, generation, met,
                                       PRIMARY KEY (pod, host, interface)) WITHOUT ROWID;
               BEGIN;"""
        )

    def close(self) -> None:
        self._db.close()

    __del__ = close

    def _rows(self, query: str, *values: object) -> list[Any]:
        return self._db.execute(query, values).fetchall()

    def of(self, pod: str) -> list[Endpoint]:
        rows = self._rows("SELECT host, sandbox, addresses FROM endpoints WHERE pod=?", pod)
        return [Endpoint(h, s if isinstance(s, str) else s.hex(), a) for h, s, a in rows]

    def pods_on(self, host: str) -> set[str]:
        return {
            pod for (pod,) in self._rows("SELECT pod FROM endpoints WHERE host=?", _digest(host))
        }

    def mark_met(self, pods: Iterable[Pod], listing: int) -> None:
        marks = [(listing, pod.name) for pod in pods]
        self._db.executemany("UPDATE endpoints SET met=? WHERE pod=?", marks)

    def pods_not_met(self, listing: int) -> set[str]:
        return {pod for (pod,) in self._rows("SELECT pod FROM endpoints WHERE met!=?", listing)}

    def begin_generation(self) -> None:
        self._generation += 1

    def put_all(self, records: Sequence[Entry]) -> None:
        for record in records:
            self.put(record)

    def put(self, record: Entry) -> None:
        if not (key := keys.endpoint_key(record.key)):
            return
        endpoint = decode_endpoint(key.host, record.value)
        place = (key.pod, endpoint.host_digest, key.interface)
        new = (_squeezed(endpoint.sandbox), endpoint.addresses)
        query = "SELECT sandbox, addresses FROM endpoints WHERE (pod, host, interface)=(?,?,?)"
        old = self._rows(query, *place)
        self._rows("REPLACE INTO endpoints VALUES (?,?,?,?,?,?,0)", *place, *new, self._generation)
        self.count += not old
        if old != [new]:
            self._changed(key.pod)

    def discard(self, record: Entry) -> None:
        if key := keys.endpoint_key(record.key):
            self._remove(key.pod, _digest(key.host), key.interface)

    def sweep(self) -> Iterator[object]:
        query = "SELECT pod, host, interface FROM endpoints WHERE pod>=? AND generation<? LIMIT ?"
        pod = ""
        while rows := self._rows(query, pod, self._generation, _BATCH):
            for pod, host_digest, interface in rows:
                self._remove(pod, host_digest, interface)
                yield pod

    def _remove(self, pod: str, host_digest: int, interface: str) -> None:
        query = "DELETE FROM endpoints WHERE (pod, host, interface)=(?,?,?)"
        self.count -= self._db.execute(query, (pod, host_digest, interface)).rowcount
        self._changed(pod)


class PodSink(Sink[Pod], Protocol):
    def get(self, name: str) -> Pod | None: ...


def own_endpoints(pod: Pod | None, endpoints: Iterable[Endpoint], hosts: Hosts) -> list[Endpoint]:
    """A missed DEL leaks the endpoint with the address, so an endpoint alone is no claim."""
    if pod is None or pod.finished or pod.host_network:
        return []
    its_hosts = [*map(_digest, hosts.names_of(pod.node))]
    return [endpoint for endpoint in endpoints if endpoint.host_digest in its_hosts]


def _addresses(endpoints: Iterable[Endpoint]) -> tuple[tuple[Address, ...], str]:
    return listed_addresses(endpoint.addresses or "" for endpoint in endpoints)


def merged(pod: Pod, own: Sequence[Endpoint], earlier: Callable[[str], Pod | None]) -> Pod:
    """`pod` is as it was decoded with its endpoint apart. `earlier` gives its last record."""
    annotated, problem = _addresses(own)
    if any(endpoint.addresses is None for endpoint in own):
        problem = "its WorkloadEndpoint will not decode"
    sandboxes = {endpoint.sandbox for endpoint in own}
    sandbox = sandboxes.pop() if len(sandboxes) == 1 else ""
    claims = pod.claims if pod.claims == annotated else tuple(sorted({*pod.claims, *annotated}))
    stale_status = bool(pod.sandbox_down and pod.reported and not annotated)
    lost_at = pod.sandbox_lost_at if claims or sandbox else None
    is_up = pod.reported and not pod.sandbox_down
    was_up = not is_up and sandbox and _was_up(sandbox, earlier(pod.name))
    return replace(
        pod,
        unreadable=pod.unreadable or problem,
        sandbox=sandbox,
        claims=claims,
        annotated=annotated,
        stale_status=stale_status,
        sandbox_lost_at=lost_at,
        request=pod.request if stale_status or not pod.reported else None,
        loss_confirmed=bool(was_up or (lost_at and not annotated)),
    )


def _was_up(sandbox: str, earlier: Pod | None) -> bool:
    """Whether we saw the kubelet report this sandbox as up, so that it is no new one.

    Nothing in etcd shows that without the node's clock: a new sandbox's endpoint is made anew.
    """
    if earlier is None or earlier.sandbox != sandbox:
        return False
    agreed = not {*earlier.reported}.isdisjoint(earlier.annotated)
    return earlier.loss_confirmed or (agreed and not earlier.sandbox_down)


def annotate(body: dict[str, Any], pod: Pod) -> None:
    """Make the body decode as this merged record."""
    # They would say that Calico has not written since the sandbox went down.
    body["metadata"].pop("managedFields", None)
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


def agrees(pod: Pod) -> bool | None:
    """Whether the pod shows this etcd to be its cluster's. None if it shows nothing."""
    if pod.annotated and (not pod.reported or set(pod.annotated) & set(pod.reported)):
        return True
    return False if pod.reported and not pod.sandbox_down and not pod.terminating else None


# How many pods give each of those answers.
Votes = Counter[bool | None]


def mismatch(votes: Votes, endpoints: int) -> str:
    """Two clusters may well have the same node names, but hardly the same pods and addresses."""
    if votes[False] > votes[True]:
        return "Most running pods have no WorkloadEndpoint with their address in etcd"
    if endpoints and not votes[True]:
        return "No WorkloadEndpoint in etcd is of a pod of this cluster"
    return ""


class PodJoin:
    """A sink for Kubernetes' pods, which passes them on merged, and again as endpoints change."""

    def __init__(self, hosts: Hosts, sink: PodSink) -> None:
        self.endpoints = Endpoints(self._merge_again)
        self.sink, self._hosts = sink, hosts
        # By pod's name, the addresses of endpoints that are not that pod's own.
        self.strays: dict[str, tuple[Address, ...]] = {}
        # None until a list is whole.
        self._votes: Votes | None = None
        # Of the pods that `_unmerged` would get wrong.
        self._originals: dict[str, Pod] = {}
        # None but during a list.
        self._listed: Votes | None = None
        self._listing = 0
        self._postponed: set[str] = set()

    @property
    def mismatch(self) -> str:
        return "" if self._votes is None else mismatch(self._votes, self.endpoints.count)

    def begin_generation(self) -> None:
        # The list will bring every pod, with its endpoint as it is by then.
        self._listed, self._originals = Counter(), {}
        self._listing += 1
        self.sink.begin_generation()

    def put_all(self, records: Sequence[Pod]) -> None:
        assert self._listed is not None
        pods = [*map(self._merge, records)]
        self._listed.update(map(agrees, pods))
        self.endpoints.mark_met(pods, self._listing)
        self.sink.put_all(pods)

    def sweep(self) -> Iterator[object]:
        yield from self.sink.sweep()
        self._votes, self._listed = self._listed, None
        self._postponed |= self.endpoints.pods_not_met(self._listing)
        while self._postponed:
            self._merge_again(name := self._postponed.pop())
            yield name

    def put(self, record: Pod) -> None:
        self._replace(self.sink.get(record.name), self._merge(record))

    def discard(self, record: Pod) -> None:
        self._originals.pop(record.name, None)
        self._sort_endpoints(record.name, None)
        self._replace(self.sink.get(record.name), None)

    def host_changed(self, name: str, before: str, after: str) -> None:
        if before != after:
            for pod in self.endpoints.pods_on(name):
                self._merge_again(pod)

    def _sort_endpoints(self, name: str, pod: Pod | None) -> list[Endpoint]:
        """Notes the strays, and returns the pod's own."""
        endpoints = self.endpoints.of(name)
        own = own_endpoints(pod, endpoints, self._hosts)
        self.strays.pop(name, None)
        if own != endpoints and (stray := _addresses({*endpoints} - {*own})[0]):
            self.strays[name] = stray
        return own

    def _merge(self, original: Pod) -> Pod:
        pod = merged(original, self._sort_endpoints(original.name, original), self.sink.get)
        if _unmerged(pod) == original:
            self._originals.pop(pod.name, None)
        else:
            self._originals[pod.name] = original
        return pod

    def _merge_again(self, name: str) -> None:
        if self._listed is not None:
            # Putting a pod now would tell the sink that the list has it.
            self._postponed.add(name)
        elif self._votes is None:
            return
        elif old := self.sink.get(name):
            self._replace(old, self._merge(self._originals.get(name) or _unmerged(old)))
        else:
            self._sort_endpoints(name, None)

    def _replace(self, old: Pod | None, new: Pod | None) -> None:
        assert self._votes is not None
        if old == new:
            return
        if old:
            self._votes[agrees(old)] -= 1
        if new:
            self._votes[agrees(new)] += 1
            self.sink.put(new)
        elif old:
            self.sink.discard(old)
