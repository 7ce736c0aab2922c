"""Reads from the API server. Pods, Nodes and VMs come from there, whatever the datastore."""

import asyncio
import re
from collections.abc import AsyncIterator, Iterator, Mapping
from contextlib import contextmanager, suppress
from datetime import datetime
from functools import partial
from typing import Any

import msgspec

from ipamgc.core.model import Heartbeat, Installation, Node, ObjectKind, Pod
from ipamgc.datastore.decoders.codecs import CODECS, Codec
from ipamgc.datastore.protocol import OPTIONAL_KINDS, Feed, Stored
from ipamgc.errors import ApiError
from ipamgc.kube.client import Client
from ipamgc.kube.follower import Follower
from ipamgc.kube.lists import Listing, pages
from ipamgc.kube.reflector import Reflector
from ipamgc.kube.resources import LEASES, NAMESPACES, NODES, PODS, Resource
from ipamgc.tables import Table

VMS = Resource("kubevirt.io", "v1", "virtualmachines", "VirtualMachine", namespaced=True)
VMIS = Resource(
    "kubevirt.io", "v1", "virtualmachineinstances", "VirtualMachineInstance", namespaced=True
)
WORKLOADS = {ObjectKind.NAMESPACE: NAMESPACES, ObjectKind.NODE: NODES, ObjectKind.POD: PODS}
_INSTALLATIONS = Resource("operator.tigera.io", "v1", "installations", "Installation")
DAEMON_SETS = Resource("apps", "v1", "daemonsets", "DaemonSet", namespaced=True)
_SERVICE_CIDRS = [
    Resource("networking.k8s.io", version, "servicecidrs", "ServiceCIDR")
    for version in ("v1", "v1beta1")
]
OBJECT_NAME = re.compile(r"[a-z0-9]([a-z0-9.-]*[a-z0-9])?")
_ONLY_LISTED = (ObjectKind.IPAM_CONFIG, ObjectKind.POOL, ObjectKind.RESERVATION)


@contextmanager
def _unless_closed_to_us() -> Iterator[None]:
    """Passes over a resource that is not installed, or that we may not read."""
    try:
        yield
    except ApiError as error:
        if error.is_transient:
            raise


async def read_if_allowed(client: Client, resource: Resource, key: str) -> dict[str, Any]:
    with _unless_closed_to_us():
        return await client.get(resource, key) or {}
    return {}


def variable_of(daemon_set: dict[str, Any], name: str) -> str:
    """In lower case."""
    containers = (
        daemon_set.get("spec", {}).get("template", {}).get("spec", {}).get("containers", ())
    )
    variables = (variable for container in containers for variable in container.get("env", ()))
    return next((v.get("value", "").lower() for v in variables if v.get("name") == name), "")


class ApiObjects:
    """The reading half of the protocol, for whichever kinds the API server holds."""

    def __init__(
        self,
        client: Client,
        resources: Mapping[ObjectKind, Resource],
        codecs: Mapping[ObjectKind, Codec[Any]] = CODECS,
    ) -> None:
        self._client, self._resources, self._codecs = client, resources, codecs
        self._reflectors: dict[ObjectKind, Reflector[Any]] = {}
        self.kinds = list(resources)
        self.installation = Installation()

    async def read_installation(self) -> None:
        self.installation = Installation(await self._is_host_local(), await self._service_cidrs())

    async def _is_host_local(self) -> bool:
        operators = await read_if_allowed(self._client, _INSTALLATIONS, "default")
        if operators.get("spec", {}).get("cni", {}).get("ipam", {}).get("type") == "HostLocal":
            return True
        calico_node = await read_if_allowed(self._client, DAEMON_SETS, "kube-system/calico-node")
        return variable_of(calico_node, "USE_POD_CIDR") == "true"

    async def _service_cidrs(self) -> tuple[str, ...]:
        for resource in _SERVICE_CIDRS:
            with _unless_closed_to_us():
                listed = await self._client.json("list", resource.collection())
                specs = (item.get("spec") or {} for item in listed.get("items") or ())
                return tuple(sorted({cidr for spec in specs for cidr in spec.get("cidrs") or ()}))
        return ()

    @property
    def needs(self) -> list[tuple[str, Resource]]:
        return [
            (verb, resource)
            for kind, resource in self._resources.items()
            if kind not in OPTIONAL_KINDS
            for verb in ("list", "watch", *["get"] * (kind not in _ONLY_LISTED))
        ]

    def listing(self, kind: ObjectKind) -> Listing[Any]:
        codec = self._codecs[kind]
        from_protobuf = codec.from_protobuf if codec.has_protobuf else None
        return Listing(self._resources[kind], codec.from_json, from_protobuf)

    def feed(self, kind: ObjectKind, sink: Table[Any], health_changed: asyncio.Event) -> Feed:
        return self.reflector(kind, sink, health_changed)

    def reflector(self, kind: ObjectKind, sink: Table[Any], changed: asyncio.Event) -> Follower:
        self._reflectors[kind] = Reflector(
            self._client,
            self.listing(kind),
            sink,
            changed,
            optional=kind in OPTIONAL_KINDS,
            # Never pods or Nodes: the last look before a write must see a claim at once.
            gathers=kind in (ObjectKind.BLOCK, ObjectKind.HANDLE),
        )
        return self._reflectors[kind]

    async def load(self, kind: ObjectKind, sink: Table[Any]) -> None:
        await self.feed(kind, sink, asyncio.Event()).list_once()

    async def bodies(self, kind: ObjectKind) -> AsyncIterator[dict[str, Any]]:
        resource = self._resources[kind]
        async for page in pages(self._client, Listing(resource, bytes)):
            for raw in page.items:
                yield resource.body() | msgspec.json.decode(raw)

    async def pods_on(self, node: str) -> list[Pod]:
        listing, listed = self.listing(ObjectKind.POD), self._reflectors[ObjectKind.POD].version
        ask = partial(listing.page, self._client, fieldSelector="spec.nodeName=" + node)
        try:
            # Served from the API server's cache, which has an index by node and etcd has not.
            page = await ask(resourceVersion=listed, resourceVersionMatch="NotOlderThan")
        except ApiError as error:
            if not error.is_cache_behind:
                raise
            page = await ask()
        return [listing.decode(raw, protobuf=page.protobuf) for raw in page.items]

    async def get(self, kind: ObjectKind, name: str) -> Stored | None:
        resource = self._resources[kind]
        try:
            body = await self._client.get(resource, name)
        except ApiError as error:
            odd = not all(map(OBJECT_NAME.fullmatch, name.split("/", resource.namespaced)))
            if not (odd and error.code in (400, 404) and not resource.group):
                raise
            # No retry can prove this one absent, and it must not hold up the rest of its block.
            record = Pod if kind is ObjectKind.POD else Node
            return Stored(kind, record(name, "the API server cannot look up this name"))
        return None if body is None else self._stored(kind, body)

    def _stored(self, kind: ObjectKind, body: dict[str, Any]) -> Stored:
        version = body["metadata"].get("resourceVersion")
        return Stored(kind, self._codecs[kind].from_body(body), revision=version)

    async def heartbeat(self, node: str) -> Heartbeat | None:
        lease = await self._client.get(LEASES, f"kube-node-lease/{node}")
        spec = (lease or {}).get("spec") or {}
        with suppress(ValueError):
            renewed = datetime.fromisoformat(spec.get("renewTime") or "")
            return Heartbeat(renewed.timestamp(), spec.get("leaseDurationSeconds") or 0)
        return None

    async def vm_is_gone(self, name: str) -> bool:
        with _unless_closed_to_us():
            return not (await self._client.get(VMS, name) or await self._client.get(VMIS, name))
        return False
