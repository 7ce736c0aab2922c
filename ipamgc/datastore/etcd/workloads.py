"""Pods and Nodes from the API server, each with its other half from etcd."""

import asyncio
from collections import Counter
from collections.abc import AsyncIterator, Callable, Sequence
from functools import partial
from typing import Any, NoReturn, cast

from msgspec.structs import replace

from ipamgc.core.addresses import Address
from ipamgc.core.model import Node, ObjectKind, Pod
from ipamgc.datastore.api_objects import ApiObjects
from ipamgc.datastore.decoders.codecs import POD_WITHOUT_ENDPOINT
from ipamgc.datastore.decoders.pods import pod_from_protobuf
from ipamgc.datastore.etcd import keys, nodes, pods
from ipamgc.datastore.etcd.follower import Follower, list_all
from ipamgc.datastore.etcd.gateway import Gateway
from ipamgc.datastore.etcd.nodes import Hosts, Listener, NodeJoin, decode_host
from ipamgc.datastore.etcd.pods import Endpoints, PodJoin, PodSink, Witness, decode_endpoint
from ipamgc.datastore.etcd.wire import EtcdError, Fault, Range
from ipamgc.datastore.protocol import Feed, Stored
from ipamgc.errors import RequestError, SetupError
from ipamgc.kube.client import Client
from ipamgc.kube.lists import Listing, Sink
from ipamgc.kube.resources import NAMESPACES, NODES, PODS
from ipamgc.timing import for_each, monotonic

_ADVICE = "check that the kubeconfig's context and etcd's endpoints are of one cluster"
NO_CALICO = f"This etcd holds no Calico data (ClusterInformation default is missing): {_ADVICE}"
NO_NODE = (
    "No Calico Node in this etcd refers to a Node of this cluster: "
    f"{_ADVICE}, and that calico-node has CALICO_K8S_NODE_REF"
)


def pods_problem(witnesses: Counter[Witness], endpoints: int) -> str:
    """Two clusters may well have the same node names, but hardly the same pods and addresses."""
    agree, disagree = witnesses[Witness.AGREES], witnesses[Witness.DISAGREES]
    if disagree > agree:
        return f"Most running pods have no WorkloadEndpoint with their address in etcd: {_ADVICE}"
    if endpoints and not agree:
        return f"No WorkloadEndpoint in etcd is of a pod of this cluster: {_ADVICE}"
    return ""


_RANGE = Range.under(keys.NODES)


class HostSource:
    """Keeps the one copy of Calico's Nodes: by a watch while any feed runs, or else by lists."""

    def __init__(self, gateway: Gateway) -> None:
        self.hosts = Hosts()
        self.follower = Follower(gateway, "Calico Nodes", _RANGE, self.hosts)
        self._gateway = gateway
        self._filling = asyncio.Lock()
        self._followers = 0

    async def follow(self) -> NoReturn:
        """Each feed runs this. One of them watches, and the others stand by."""
        self._followers += 1
        try:
            async with self._filling:
                await self.follower.run()
        finally:
            self._followers -= 1

    async def refresh(self) -> None:
        if not self._followers:
            async with self._filling:
                await list_all(self._gateway, _RANGE, self.hosts)
            return
        moment = monotonic()
        await self.follower.current(moment)
        if self.follower.current_as_of < moment:
            raise self.follower.error or EtcdError(self.follower.problem, Fault.NO_ANSWER)


class JoinedFeed:
    """It is in order, and current, only when all its parts are.

    Each part starts once those before it are listed, so that no record is made without them.
    """

    def __init__(
        self,
        source: HostSource,
        host_changed: Listener,
        health_changed: asyncio.Event,
        last: Feed,
        before: Sequence[Follower] = (),
    ) -> None:
        self._source, self._host_changed = source, host_changed
        self._health_changed, self._last, self._before = health_changed, last, before
        self._parts: list[Feed] = [source.follower, *before, last]

    @property
    def problem(self) -> str:
        return next((part.problem for part in self._parts if part.problem), "")

    @property
    def error(self) -> RequestError | None:
        return next((part.error for part in self._parts if part.error), None)

    @property
    def lists(self) -> int:
        return self._last.lists

    @property
    def current_as_of(self) -> float:
        return min(part.current_as_of for part in self._parts)

    async def current(self, moment: float) -> None:
        await asyncio.gather(*(part.current(moment) for part in self._parts))

    async def run(self) -> NoReturn:
        source = self._source
        source.hosts.listeners.append(self._host_changed)
        source.follower.listeners.add(self._health_changed)
        try:
            async with asyncio.TaskGroup() as group:
                group.create_task(source.follow(), name="follow Calico Nodes")
                await source.follower.in_order()
                for part in self._before:
                    group.create_task(part.run(), name="follow endpoints")
                    await part.in_order()
                await self._last.run()
        finally:
            source.hosts.listeners.remove(self._host_changed)
            source.follower.listeners.discard(self._health_changed)
        raise AssertionError("a feed never returns")


_RESOURCES = {ObjectKind.NAMESPACE: NAMESPACES, ObjectKind.NODE: NODES, ObjectKind.POD: PODS}
_ENDPOINTS = Range.under(keys.ENDPOINTS)


class Workloads(ApiObjects):
    def __init__(self, client: Client, gateway: Gateway, source: HostSource) -> None:
        super().__init__(client, _RESOURCES)
        self._gateway, self._source, self._hosts = gateway, source, source.hosts
        self.strays: dict[str, tuple[Address, ...]] = {}
        self._node_join: NodeJoin | None = None
        self._pods_problem: Callable[[], str] = lambda: ""

    @property
    def problem(self) -> str:
        """Known once Nodes and pods are listed. Before that, nothing is judged."""
        listed = self._node_join.nodes if self._node_join else None
        if listed is not None and not nodes.any_is_ours(self._hosts, listed):
            return NO_NODE
        return self._pods_problem()

    def listing(self, kind: ObjectKind) -> Listing[Any]:
        if kind is ObjectKind.POD:
            return Listing(
                PODS,
                POD_WITHOUT_ENDPOINT.from_json,
                partial(pod_from_protobuf, endpoint_in_etcd=True),
            )
        return super().listing(kind)

    def _stored(self, kind: ObjectKind, body: dict[str, Any]) -> Stored:
        if kind is ObjectKind.POD:
            return Stored(kind, POD_WITHOUT_ENDPOINT.from_body(body))
        return super()._stored(kind, body)

    def feed(self, kind: ObjectKind, sink: Sink[Any], health_changed: asyncio.Event) -> Feed:
        if kind is ObjectKind.NODE:
            self._node_join = node_join = NodeJoin(self._hosts, sink)
            reflector = super().feed(kind, node_join, health_changed)
            return JoinedFeed(self._source, node_join.host_changed, health_changed, reflector)
        if kind is ObjectKind.POD:
            join = PodJoin(self._hosts, cast(PodSink, sink))
            self._pods_problem = partial(_pods_problem, join)
            follower = Follower(self._gateway, "workloadendpoints", _ENDPOINTS, join.endpoints)
            follower.listeners.add(health_changed)
            reflector = super().feed(kind, join, health_changed)
            return JoinedFeed(
                self._source, join.host_changed, health_changed, reflector, [follower]
            )
        return super().feed(kind, sink, health_changed)

    async def load(
        self, kind: ObjectKind, sink: Sink[Any], progress: Callable[[int], None] = lambda n: None
    ) -> None:
        if kind is ObjectKind.NODE:
            await self._source.refresh()
            node_join = NodeJoin(self._hosts, sink)
            await super().load(kind, node_join, progress)
            self._node_join = node_join
        elif kind is ObjectKind.POD:
            await self._source.refresh()
            join = PodJoin(self._hosts, cast(PodSink, sink))
            await list_all(self._gateway, _ENDPOINTS, join.endpoints)
            await super().load(kind, join, progress)
            problem = _pods_problem(join)
            self._pods_problem = lambda: problem
            # Python's collector would get to it late, and it is as large as the pods' table.
            join.endpoints.close()
        else:
            await super().load(kind, sink, progress)

    async def bodies(self, kind: ObjectKind) -> AsyncIterator[dict[str, Any]]:
        """Raises SetupError after Nodes or pods that show the etcd to be another cluster's."""
        hosts, problem = self._hosts, ""
        if kind is ObjectKind.NODE:
            names = set()
            async for body in super().bodies(kind):
                names.add(name := body["metadata"]["name"])
                yield nodes.merged_body(name, body, hosts.by_node.get(name, ()))
            for name in sorted(hosts.by_node.keys() - names):
                yield nodes.merged_body(name, None, hosts.by_node[name])
            problem = "" if nodes.any_is_ours(hosts, names) else NO_NODE
        elif kind is ObjectKind.POD:
            endpoints, witnesses = Endpoints(), Counter[pods.Witness]()
            await list_all(self._gateway, _ENDPOINTS, endpoints)
            async for body in super().bodies(kind):
                pod = POD_WITHOUT_ENDPOINT.from_body(body)
                pod = pods.merged(pod, endpoints.of(pod.name), hosts)
                witnesses[pods.witness(pod)] += 1
                pods.annotate(body, pod)
                yield body
            problem = pods_problem(witnesses, endpoints.count)
        else:
            async for body in super().bodies(kind):
                yield body
        if problem:
            raise SetupError(problem)

    async def pods_on(self, node: str) -> list[Pod]:
        found: list[Pod] = []

        async def add(pod: Pod) -> None:
            found.append((await self._fresh_pod(pod)).record)

        await for_each(await super().pods_on(node), add)
        return found

    async def get(self, kind: ObjectKind, name: str) -> Stored | None:
        stored = await super().get(kind, name)
        if kind is ObjectKind.NODE:
            node = await self._fresh_node(name, stored.record if stored else None)
            return Stored(kind, node) if node else None
        if kind is ObjectKind.POD and stored:
            return await self._fresh_pod(stored.record)
        return stored

    async def _fresh_pod(self, pod: Pod) -> Stored:
        hosts, endpoints, revisions = self._hosts, [], []
        for host in hosts.names_of(pod.node) if pod.node else ():
            for entry in (await self._gateway.range(keys.endpoints_of(pod.name, host))).kvs:
                # The prefix of pod "a" is also that of pod "a-b", whose dash is doubled.
                if (key := keys.endpoint_key(entry.key)) and key.pod == pod.name:
                    endpoints.append(endpoint := decode_endpoint(host, entry.value))
                    if endpoint.addresses:
                        revisions.append((entry.key, entry.mod_revision))
        return Stored(ObjectKind.POD, pods.merged(pod, endpoints, hosts), revision=revisions)

    async def _fresh_node(self, name: str, node: Node | None) -> Node | None:
        """Blocks are read with the names that we know. So if one of those is out of date, the node
        that it leads to must look neither gone nor ours."""
        hosts, fresh, changed = self._hosts, [], False
        for host_name in {name, *hosts.names_of(name)}:
            entry = await self._gateway.get(keys.NODES + host_name)
            host = decode_host(entry) if entry else None
            goes_by = host.node if host else host_name
            changed |= goes_by != hosts.node_of(host_name)
            if host and goes_by == name:
                fresh.append(host)
            elif host and node is None:
                changed = True
        found = nodes.merged(name, node, fresh)
        return replace(found or Node(name), foreign=nodes.CHANGED) if changed else found


def _pods_problem(join: PodJoin) -> str:
    witnesses = join.witnesses
    return "" if witnesses is None else pods_problem(witnesses, join.endpoints.count)
