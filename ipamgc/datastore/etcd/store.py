"""Calico's etcd datastore, shown to the rest of the product as if it were the Kubernetes one.

Pods and Nodes come from the API server, each with its other half from etcd.
"""

import asyncio
from collections.abc import AsyncIterator, Mapping
from contextlib import aclosing, asynccontextmanager
from typing import Any

import msgspec

from ipamgc.core.addresses import Address
from ipamgc.core.edits import Spec
from ipamgc.core.model import Node, ObjectKind, Pod
from ipamgc.datastore.api_objects import WORKLOADS, ApiObjects
from ipamgc.datastore.decoders.codecs import CODECS, POD_WITHOUT_ENDPOINT
from ipamgc.datastore.etcd import keys, nodes, objects, pods
from ipamgc.datastore.etcd.client import EtcdClient
from ipamgc.datastore.etcd.follower import (
    HostSource,
    JoinedFeed,
    ObjectFollower,
    RangeFollower,
    pages,
)
from ipamgc.datastore.etcd.options import EtcdOptions
from ipamgc.datastore.etcd.wire import Entry
from ipamgc.datastore.protocol import BeforeSend, Feed, Stored
from ipamgc.errors import GoneError, SetupError
from ipamgc.kube.client import Body, Client
from ipamgc.tables import StoredTable, Table
from ipamgc.timing import for_each, retry

_ADVICE = "check that the kubeconfig's context and etcd's endpoints are of one cluster"
_NO_CALICO = f"This etcd holds no Calico data (ClusterInformation default is missing): {_ADVICE}"
_NO_NODE = (
    "No Calico Node in this etcd refers to a Node of this cluster: "
    f"{_ADVICE}, and that calico-node has CALICO_K8S_NODE_REF"
)


class EtcdDatastore(ApiObjects):
    name = "etcd"

    def __init__(self, client: Client, etcd: EtcdClient) -> None:
        super().__init__(client, WORKLOADS, {**CODECS, ObjectKind.POD: POD_WITHOUT_ENDPOINT})
        self.kinds = list(ObjectKind)
        self._etcd, self._source = etcd, HostSource(etcd)
        self._hosts = self._source.hosts
        self._had_info = False
        self._info_feed: RangeFollower | None = None
        # Those of the latest feed or load.
        self._node_join: nodes.NodeJoin | None = None
        self._pod_join: pods.PodJoin | None = None

    @classmethod
    @asynccontextmanager
    async def connect(cls, client: Client, options: EtcdOptions) -> AsyncIterator["EtcdDatastore"]:
        async with aclosing(EtcdClient(options, client.target.request_timeout)) as etcd:
            store = cls(client, etcd)
            await retry(store.look_again)
            await retry(store._source.refresh)
            yield store

    @property
    def problem(self) -> str:
        """Known once Nodes and pods are listed. Before that, nothing is judged."""
        feed = self._info_feed
        if not (feed.count if feed and not feed.problem else self._had_info):
            return _NO_CALICO
        listed = self._node_join
        if listed and listed.is_whole and not self._hosts.refer_to_any(listed.records):
            return _NO_NODE
        mismatch = self._pod_join.mismatch if self._pod_join else ""
        return mismatch and f"{mismatch}: {_ADVICE}"

    async def look_again(self) -> "EtcdDatastore":
        self._had_info = await self.get(ObjectKind.INFO, "default") is not None
        await self.read_installation()
        return self

    def feed(self, kind: ObjectKind, sink: Table[Any], health_changed: asyncio.Event) -> Feed:
        source = self._source
        if kind is ObjectKind.NODE:
            self._node_join = node_join = nodes.NodeJoin(self._hosts, sink)
            reflector = self.reflector(kind, node_join, health_changed)
            return JoinedFeed(source, node_join.host_changed, health_changed, reflector)
        if kind is ObjectKind.POD:
            self._pod_join = join = pods.PodJoin(self._hosts, sink, self._pod_join)
            endpoints = self._endpoints(join.endpoints, health_changed)
            reflector = self.reflector(kind, join, health_changed)
            return JoinedFeed(source, join.host_changed, health_changed, endpoints, reflector)
        if kind in WORKLOADS:
            return self.reflector(kind, sink, health_changed)
        follower = ObjectFollower(source, kind, sink, health_changed)
        if kind is ObjectKind.INFO:
            self._info_feed = follower
        if kind in (ObjectKind.BLOCK, ObjectKind.AFFINITY):
            return JoinedFeed(source, follower.host_changed, health_changed, follower)
        return follower

    def _endpoints(self, table: Table[pods.Endpoint], *listeners: asyncio.Event) -> RangeFollower:
        return RangeFollower(self._etcd, keys.ENDPOINTS, pods.decode_endpoint, table, *listeners)

    def bodies(self, kind: ObjectKind) -> AsyncIterator[Body]:
        """Raises SetupError after Nodes or pods that show the etcd to be another cluster's."""
        if kind is ObjectKind.NODE:
            return self._node_bodies()
        if kind is ObjectKind.POD:
            return self._pod_bodies()
        return super().bodies(kind) if kind in WORKLOADS else self._calico_bodies(kind)

    async def _calico_bodies(self, kind: ObjectKind) -> AsyncIterator[Body]:
        async with aclosing(pages(self._etcd, keys.RANGES[kind])) as listed:
            async for page in listed:
                for entry in page.items:
                    if name := keys.name_of(kind, entry.key):
                        yield objects.body_of(kind, name, entry, self._hosts.node_of)

    async def _node_bodies(self) -> AsyncIterator[Body]:
        names = set()
        async for body in super().bodies(ObjectKind.NODE):
            names.add(name := body["metadata"]["name"])
            yield nodes.merged_body(name, body, self._hosts.find(name))
        for name in sorted(self._hosts.nodes - names):
            yield nodes.merged_body(name, None, self._hosts.find(name))
        if not self._hosts.refer_to_any(names):
            raise SetupError(_NO_NODE)

    async def _pod_bodies(self) -> AsyncIterator[Body]:
        endpoints, votes = StoredTable(pods.LABEL, pods.Endpoint), pods.Votes()
        await self._endpoints(endpoints).list_once()
        async for body in super().bodies(ObjectKind.POD):
            pod = POD_WITHOUT_ENDPOINT.from_body(body)
            pod = self._merged(pod, endpoints.starting(f"{pod.name} "))
            votes[pods.agrees(pod)] += 1
            pods.annotate(body, pod)
            yield body
        if mismatch := pods.mismatch(votes, endpoints.count):
            raise SetupError(f"{mismatch}: {_ADVICE}")

    async def pods_on(self, node: str) -> list[Pod]:
        found: list[Pod] = []

        async def add(pod: Pod) -> None:
            found.append((await self._fresh_pod(pod)).record)

        await for_each(await super().pods_on(node), add)
        return found

    async def get(self, kind: ObjectKind, name: str) -> Stored | None:
        if kind not in WORKLOADS:
            key = keys.key_of(kind, name)
            entry = await self._etcd.get(key) if keys.name_of(kind, key) == name else None
            return self._stored_entry(kind, name, entry) if entry else None
        stored = await super().get(kind, name)
        if kind is ObjectKind.NODE:
            node = await self._fresh_node(name, stored.record if stored else None)
            return Stored(kind, node) if node else None
        return await self._fresh_pod(stored.record) if kind is ObjectKind.POD and stored else stored

    def _stored_entry(self, kind: ObjectKind, name: str, entry: Entry) -> Stored:
        body = objects.body_of(kind, name, entry, self._hosts.node_of)
        record, spec = objects.record_of(kind, body), body.get("spec") or {}
        if kind is ObjectKind.BLOCK:
            spec.pop("exactHandles", None)
        return Stored(kind, record, spec, str(entry.create_revision), entry)

    def _merged(self, pod: Pod, endpoints: list[pods.Endpoint]) -> Pod:
        earlier = self._pod_join.sink.get(pod.name) if self._pod_join else None
        return pods.merged(pod, pods.own_endpoints(pod, endpoints, self._hosts), earlier)

    async def _fresh_pod(self, pod: Pod) -> Stored:
        endpoints, revisions = [], []
        for host in self._hosts.names_of(pod.node) if pod.node else ():
            for entry in await self._etcd.entries(keys.endpoints_of(pod.name, host)):
                # The prefix of pod "a" is also that of pod "a-b", whose dash is doubled.
                if (endpoint := pods.decode_endpoint(entry)) and endpoint.pod == pod.name:
                    endpoints.append(endpoint)
                    if endpoint.networks:
                        revisions.append((entry.key, entry.mod_revision))
        return Stored(ObjectKind.POD, self._merged(pod, endpoints), revision=revisions)

    async def _fresh_node(self, name: str, node: Node | None) -> Node | None:
        """Blocks are read with the names that we know. So if one of those is out of date, the node
        that it leads to must look neither gone nor ours."""
        hosts, fresh, changed = self._hosts, [], False
        for host_name in {name, *hosts.names_of(name)}:
            entry = await self._etcd.get(keys.NODES + host_name)
            host = nodes.decode_host(entry) if entry else None
            goes_by = host.node if host else host_name
            changed |= goes_by != hosts.node_of(host_name)
            if host and goes_by == name:
                fresh.append(host)
            elif host and node is None:
                changed = True
        found = nodes.merged(name, node, fresh)
        if changed:
            return msgspec.structs.replace(found or Node(name), foreign=nodes.CHANGED)
        return found

    async def controllers_config(self) -> Spec | None:
        entry = await self._etcd.get(keys.CONTROLLERS_CONFIG)
        value = objects.read_value(entry) if entry else None
        return None if value is None else value.get("spec") or {}

    def stray_endpoints(self) -> Mapping[str, tuple[Address, ...]]:
        return self._pod_join.strays if self._pod_join else {}

    def handle_name(self, handle_id: str) -> str:
        return objects.stored_handle_id(handle_id, self._hosts)

    def affinity_name(self, node: str, cidr: str) -> str:
        return f"host/{next(iter(self._hosts.names_of(node)), node)}/{cidr}"

    async def create(
        self, kind: ObjectKind, name: str, spec: Spec, before_send: BeforeSend
    ) -> Stored:
        if kind is ObjectKind.AFFINITY:
            self._hosts.name_of(spec["node"])  # Raises if the name had to be guessed.
        key = keys.key_of(kind, name)
        value = msgspec.json.encode(objects.value_of(kind, spec, {}, {}, self._hosts))
        revision = await self._etcd.write(key, value, 0, before_send)
        return self._stored_entry(kind, name, Entry(key, revision, revision, value))

    async def update(self, stored: Stored, spec: Spec, before_send: BeforeSend) -> Stored:
        kind, read = stored.kind, stored.revision
        old = objects.read_value(read) or {}
        value = msgspec.json.encode(objects.value_of(kind, spec, old, stored.spec, self._hosts))
        revision = await self._etcd.write(read.key, value, read.mod_revision, before_send)
        written = Entry(read.key, revision, read.create_revision, value)
        return self._stored_entry(kind, stored.record.name, written)

    async def delete(self, stored: Stored, before_send: BeforeSend) -> None:
        await self._etcd.write(stored.revision.key, None, stored.revision.mod_revision, before_send)

    async def forget_sandbox(self, pod: Stored, before_send: BeforeSend) -> None:
        """Felix ignores an endpoint with no address, and the CNI's next ADD fills it again."""
        for key, revision in pod.revision:
            entry = await self._etcd.get(key)
            if not (value := objects.read_value(entry) if entry else None):
                raise GoneError(f"{key} has been deleted")
            # Calico refuses a NAT for an address that the endpoint lacks.
            for field in ("ipNetworks", "ipNATs"):
                value["spec"].pop(field, None)
            await self._etcd.write(key, msgspec.json.encode(value), revision, before_send)
