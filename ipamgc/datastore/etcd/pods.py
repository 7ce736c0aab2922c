"""Pods, merged with their WorkloadEndpoints, which hold here what annotations otherwise do."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from ipamgc.core.addresses import Address, format_address
from ipamgc.core.model import Pod, Record
from ipamgc.datastore.decoders.metadata import CALICO, listed_addresses
from ipamgc.datastore.decoders.pods import LONGEST_SANDBOX
from ipamgc.datastore.etcd import keys
from ipamgc.datastore.etcd.nodes import Hosts
from ipamgc.datastore.etcd.wire import Entry
from ipamgc.tables import StoredTable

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
    return [endpoint for endpoint in endpoints if endpoint.host in hosts.names_of(pod.node)]


def _addresses(endpoints: Iterable[Endpoint]) -> tuple[tuple[Address, ...], str]:
    return listed_addresses(network for endpoint in endpoints for network in endpoint.networks)


def merged(pod: Pod, own: Sequence[Endpoint], earlier: Callable[[str], Pod | None]) -> Pod:
    """`pod` is as it was decoded with its endpoint apart. `earlier` gives its last record."""
    annotated, problem = _addresses(own)
    problem = next((endpoint.unreadable for endpoint in own if endpoint.unreadable), problem)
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

    def __init__(
        self, hosts: Hosts, sink: StoredTable[Pod], earlier: "PodJoin | None" = None
    ) -> None:
        """It takes the place of `earlier`, whose answer stands until its own list is whole."""
        if earlier:
            earlier.endpoints.close()
        self._earlier_mismatch: str = earlier.mismatch if earlier else ""
        self.endpoints: StoredTable[Endpoint] = StoredTable(LABEL, Endpoint, self._endpoint_changed)
        self.sink, self._hosts = sink, hosts
        # By pod's name, the addresses of endpoints that are not that pod's own.
        self.strays: dict[str, tuple[Address, ...]] = {}
        # None until a list is whole.
        self._votes: Votes | None = None
        # Of the pods that `_unmerged` would get wrong.
        self._originals: dict[str, Pod] = {}
        # None but during a list.
        self._listed: Votes | None = None
        self._postponed: set[str] = set()

    @property
    def mismatch(self) -> str:
        votes = self._votes
        return self._earlier_mismatch if votes is None else mismatch(votes, self.endpoints.count)

    def begin_generation(self) -> None:
        # The list will bring every pod, with its endpoint as it is by then.
        self._listed, self._originals = Counter(), {}
        self.sink.begin_generation()

    def put_all(self, records: Sequence[Pod]) -> None:
        assert self._listed is not None
        pods = [*map(self._merge, records)]
        self._listed.update(map(agrees, pods))
        self.sink.put_all(pods)

    def sweep(self) -> Iterator[str]:
        yield from self.sink.sweep()
        self._votes, self._listed = self._listed, None
        for names in self.endpoints.name_batches():
            self._postponed.update(self.sink.absent([Endpoint(name).pod for name in names]))
            yield names[-1]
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
            for endpoint in self.endpoints.names("instr(name, ?)", f" {name} "):
                self._merge_again(Endpoint(endpoint).pod)

    def _endpoint_changed(self, *both: Endpoint | None) -> None:
        self._merge_again(next(filter(None, both)).pod)

    def _sort_endpoints(self, name: str, pod: Pod | None) -> list[Endpoint]:
        """Notes the strays, and returns the pod's own."""
        endpoints = self.endpoints.starting(f"{name} ")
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
