"""Calico's etcd datastore, shown to the rest of the product as if it were the Kubernetes one."""

import asyncio
from collections.abc import AsyncIterator, Callable, Mapping
from contextlib import aclosing, asynccontextmanager
from typing import Any

import msgspec

from ipamgc.core.addresses import Address
from ipamgc.core.edits import Spec
from ipamgc.core.model import Heartbeat, Installation, ObjectKind, Pod
from ipamgc.datastore.etcd import keys, objects, workloads
from ipamgc.datastore.etcd.follower import Follower, list_all, pages
from ipamgc.datastore.etcd.gateway import Gateway
from ipamgc.datastore.etcd.objects import Translator
from ipamgc.datastore.etcd.options import EtcdOptions
from ipamgc.datastore.etcd.wire import Entry
from ipamgc.datastore.etcd.workloads import HostSource, JoinedFeed, Workloads
from ipamgc.datastore.protocol import BeforeSend, Feed, Stored
from ipamgc.errors import GoneError
from ipamgc.kube.client import Client
from ipamgc.kube.lists import Sink
from ipamgc.kube.resources import Resource
from ipamgc.timing import retry

_NAMING_NODES = (ObjectKind.BLOCK, ObjectKind.AFFINITY)


class EtcdDatastore:
    name = "etcd"
    kinds = tuple(ObjectKind)

    def __init__(self, client: Client, gateway: Gateway) -> None:
        self._client, self._gateway = client, gateway
        self._source = HostSource(gateway)
        self._hosts = self._source.hosts
        self._workloads = Workloads(client, gateway, self._source)
        self._had_info = False
        self._info_feed: Follower | None = None

    @classmethod
    @asynccontextmanager
    async def connect(cls, client: Client, options: EtcdOptions) -> AsyncIterator["EtcdDatastore"]:
        async with aclosing(Gateway(options, client.target.request_timeout)) as gateway:
            store = cls(client, gateway)
            await retry(store.look_again)
            await store._source.refresh()
            await store._workloads.read_installation()
            yield store

    @property
    def problem(self) -> str:
        feed = self._info_feed
        has_info = feed.count if feed and not feed.problem else self._had_info
        return self._workloads.problem if has_info else workloads.NO_CALICO

    @property
    def host_local(self) -> bool:
        return self.installation.host_local

    @property
    def installation(self) -> Installation:
        return self._workloads.installation

    @property
    def needs(self) -> list[tuple[str, Resource]]:
        return self._workloads.needs

    async def look_again(self) -> "EtcdDatastore":
        self._had_info = await self.get(ObjectKind.INFO, "default") is not None
        await self._workloads.read_installation(again=True)
        return self

    def feed(self, kind: ObjectKind, sink: Sink[Any], health_changed: asyncio.Event) -> Feed:
        if kind not in keys.RANGES:
            return self._workloads.feed(kind, sink, health_changed)
        translator = Translator(kind, self._hosts, sink)
        follower = Follower(self._gateway, kind.value, keys.RANGES[kind], translator)
        follower.listeners.add(health_changed)
        if kind is ObjectKind.INFO:
            self._info_feed = follower
        if kind not in _NAMING_NODES:
            return follower

        def host_changed(name: str, before: str, after: str) -> None:
            if before != after:
                follower.read_again(translator.keys_naming(name))

        return JoinedFeed(self._source, host_changed, health_changed, follower)

    async def load(
        self, kind: ObjectKind, sink: Sink[Any], progress: Callable[[int], None] = lambda n: None
    ) -> None:
        if kind not in keys.RANGES:
            await self._workloads.load(kind, sink, progress)
            return
        if kind in _NAMING_NODES:
            await self._source.refresh()
        translator = Translator(kind, self._hosts, sink)
        await list_all(self._gateway, keys.RANGES[kind], translator, progress)

    async def bodies(self, kind: ObjectKind) -> AsyncIterator[dict[str, Any]]:
        if kind not in keys.RANGES:
            async for body in self._workloads.bodies(kind):
                yield body
            return
        async with aclosing(pages(self._gateway, keys.RANGES[kind])) as listed:
            async for page in listed:
                for entry in page.kvs:
                    if name := keys.name_of(kind, entry.key):
                        yield objects.body_of(kind, name, entry, self._hosts.node_of)

    async def pods_on(self, node: str) -> list[Pod]:
        return await self._workloads.pods_on(node)

    async def get(self, kind: ObjectKind, name: str) -> Stored | None:
        if kind not in keys.RANGES:
            return await self._workloads.get(kind, name)
        key = keys.key_of(kind, name)
        entry = await self._gateway.get(key) if keys.name_of(kind, key) == name else None
        return self._stored(kind, name, entry) if entry else None

    def _stored(self, kind: ObjectKind, name: str, entry: Entry) -> Stored:
        body = objects.body_of(kind, name, entry, self._hosts.node_of)
        record, spec = objects.record_of(kind, body), body.get("spec") or {}
        if kind is ObjectKind.BLOCK:
            spec.pop("exactHandles", None)
        return Stored(kind, record, spec, str(entry.create_revision), entry)

    async def vm_is_gone(self, name: str) -> bool:
        return await self._workloads.vm_is_gone(name)

    async def heartbeat(self, node: str) -> Heartbeat | None:
        return await self._workloads.heartbeat(node)

    async def controllers_config(self) -> Spec | None:
        entry = await self._gateway.get(keys.CONTROLLERS_CONFIG)
        value = objects.read_value(ObjectKind.INFO, entry) if entry else None
        return None if value is None else value.get("spec") or {}

    def stray_endpoints(self) -> Mapping[str, tuple[Address, ...]]:
        return self._workloads.strays

    async def forget_sandbox(self, pod: Stored, before_send: BeforeSend) -> None:
        """Felix ignores an endpoint with no address, and the CNI's next ADD fills it again."""
        for key, revision in pod.revision:
            entry = await self._gateway.get(key)
            if not (value := entry and objects.read_value(ObjectKind.POD, entry)):
                raise GoneError(f"{key} has been deleted")
            # Calico refuses a NAT for an address that the endpoint lacks.
            for field in ("ipNetworks", "ipNATs"):
                value["spec"].pop(field, None)
            await self._gateway.write(key, msgspec.json.encode(value), revision, before_send)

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
        revision = await self._gateway.write(key, value, 0, before_send)
        return self._stored(kind, name, Entry(key.encode(), revision, revision, value))

    async def update(self, stored: Stored, spec: Spec, before_send: BeforeSend) -> Stored:
        kind, read = stored.kind, stored.revision
        old = objects.read_value(kind, read) or {}
        value = msgspec.json.encode(objects.value_of(kind, spec, old, stored.spec, self._hosts))
        revision = await self._gateway.write(read.key, value, read.mod_revision, before_send)
        written = Entry(read.raw_key, revision, read.create_revision, value)
        return self._stored(kind, stored.record.name, written)

    async def delete(self, stored: Stored, before_send: BeforeSend) -> None:
        read = stored.revision
        await self._gateway.write(read.key, None, read.mod_revision, before_send)
