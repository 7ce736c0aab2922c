"""Pods, merged with their WorkloadEndpoints, which hold here what annotations otherwise do."""

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from ipamgc.core.addresses import Address, format_address
from ipamgc.core.model import ObjectKind, Pod, Record
from ipamgc.datastore.decoders.metadata import CALICO, listed_addresses
from ipamgc.datastore.decoders.pods import LONGEST_SANDBOX
from ipamgc.datastore.etcd import keys
from ipamgc.datastore.etcd.nodes import Hosts
from ipamgc.datastore.etcd.wire import Entry
from ipamgc.tables import StoredTable, Table

LABEL = "workloadendpoints"


class _Spec(Struct, gc=False):
    containerID: str = ""
    ipNetworks: list[str] | None = None


class _WorkloadEndpoint(Struct, gc=False):
    spec: _Spec


class Endpoint(Record, frozen=True):
    """`name` is as `keys.endpoint_name` gives it."""

    sandbox: str = ""
    networks: tuple[str, ...] = ()

    @property
    def pod(self) -> str:
        return self.name.partition(" ")[0]

    @property
    def host(self) -> str:
        return self.name.split(" ")[1]


def decode_endpoint(entry: Entry) -> Endpoint | None:
    if (name := keys.endpoint_name(entry.key)) is None:
        return None
    try:
        spec = msgspec.json.decode(entry.value, type=_WorkloadEndpoint).spec
    except (ValueError, RecursionError):
        return Endpoint(name, "its WorkloadEndpoint will not decode")
    sandbox = spec.containerID if len(spec.containerID) <= LONGEST_SANDBOX else ""
    return Endpoint(name, "", sandbox, tuple(spec.ipNetworks or ()))


def own_endpoints(pod: Pod | None, endpoints: Iterable[Endpoint], hosts: Hosts) -> list[Endpoint]:
    """A missed DEL leaks the endpoint with the address, so an endpoint alone is no claim."""
    if pod is None or pod.finished or pod.host_network:
        return []
    names = hosts.names_of(pod.node)
    return [endpoint for endpoint in endpoints if endpoint.host in names]


def _addresses(endpoints: Iterable[Endpoint]) -> tuple[tuple[Address, ...], str]:
    return listed_addresses(network for endpoint in endpoints for network in endpoint.networks)


def merged(pod: Pod, own: Sequence[Endpoint], earlier: Pod | None) -> Pod:
    """`pod` is as it was decoded with its endpoint apart. `earlier` is its last record."""
    annotated, problem = _addresses(own)
    problem = next((endpoint.unreadable for endpoint in own if endpoint.unreadable), problem)
    sandboxes = {endpoint.sandbox for endpoint in own}
    sandbox = sandboxes.pop() if len(sandboxes) == 1 else ""
    claims = pod.claims if pod.claims == annotated else tuple(sorted({*pod.claims, *annotated}))
    stale_status = bool(pod.sandbox_down and pod.reported and not annotated)
    lost_at = pod.sandbox_lost_at if claims or sandbox else None
    is_up = pod.reported and not pod.sandbox_down
    was_up = not is_up and sandbox and _was_up(sandbox, earlier)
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


class PodJoin(StoredTable[Pod]):
    """Kubernetes' pods, which it passes on merged, and again as their endpoints change."""

    def __init__(self, hosts: Hosts, sink: Table[Pod], earlier: "PodJoin | None" = None) -> None:
        """It takes the place of `earlier`, whose `mismatch` stands until its own list is whole."""
        super().__init__(ObjectKind.POD, Pod, self._pod_changed)
        self.endpoints: StoredTable[Endpoint] = StoredTable(LABEL, Endpoint, self._endpoint_changed)
        self.sink, self._hosts = sink, hosts
        # By pod's name, the addresses of endpoints that are not that pod's own.
        self.strays: dict[str, tuple[Address, ...]] = {}
        self._votes, self._is_whole = Votes(), False
        self._earlier_mismatch: str = earlier.mismatch if earlier else ""
        if earlier:
            earlier.close()
            earlier.endpoints.close()
        sink.begin_generation()

    @property
    def mismatch(self) -> str:
        count = self.endpoints.count
        return mismatch(self._votes, count) if self._is_whole else self._earlier_mismatch

    def sweep(self) -> Iterator[str]:
        yield from super().sweep()
        if not self._is_whole:
            yield from self.sink.sweep()
            self._is_whole = True
            for names in self.endpoints.name_batches():
                for pod in self.absent([Endpoint(name).pod for name in names]):
                    self._pass_on(pod, None, None)
                yield names[-1]

    def host_changed(self, name: str, before: str, after: str) -> None:
        if before != after:
            for endpoint in self.endpoints.names("instr(name, ?)", f" {name} "):
                self._endpoint_changed(Endpoint(endpoint))

    def _pod_changed(self, old: Pod | None, new: Pod | None) -> None:
        self._pass_on(next(filter(None, (old, new))).name, old, new)

    def _endpoint_changed(self, *both: Endpoint | None) -> None:
        name = next(filter(None, both)).pod
        # Until the list is whole, every endpoint would look like a stray.
        if (pod := self.get(name)) or self._is_whole:
            self._pass_on(name, pod, pod)

    def _pass_on(self, name: str, old: Pod | None, new: Pod | None) -> None:
        endpoints, before = self.endpoints.starting(f"{name} "), self.sink.get(name)
        own = own_endpoints(new, endpoints, self._hosts)
        self.strays.pop(name, None)
        if own != endpoints and (stray := _addresses({*endpoints} - {*own})[0]):
            self.strays[name] = stray
        if old and before:
            self._votes[agrees(before)] -= 1
        if new:
            self.sink.put(pod := merged(new, own, before))
            self._votes[agrees(pod)] += 1
        else:
            self.sink.remove(name)
