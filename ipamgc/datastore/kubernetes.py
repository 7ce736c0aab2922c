"""Calico's Kubernetes datastore: IPAM as custom resources, in either API group."""

import base64
import hashlib
import os
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

from ipamgc.core.addresses import Address, block_name
from ipamgc.core.edits import Spec
from ipamgc.core.model import ClusterInfo, ObjectKind
from ipamgc.datastore.api_objects import (
    DAEMON_SETS,
    OBJECT_NAME,
    WORKLOADS,
    ApiObjects,
    read_if_allowed,
    variable_of,
)
from ipamgc.datastore.decoders.codecs import CODECS
from ipamgc.datastore.decoders.metadata import CALICO
from ipamgc.datastore.protocol import BeforeSend, Stored
from ipamgc.errors import ApiError, ConflictError, GoneError, SetupError
from ipamgc.kube.client import Body, Client
from ipamgc.kube.resources import PODS, Resource


@dataclass(frozen=True)
class CalicoApi:
    group: str
    version: str
    ipam_config_kind: str
    # Optional resources that this cluster does not serve.
    absent: frozenset[str] = frozenset()

    def _resource(self, kind: str, plural: str = "") -> Resource:
        return Resource(self.group, self.version, plural or f"{kind.lower()}s", kind)

    @property
    def controllers_config(self) -> Resource:
        return self._resource("KubeControllersConfiguration")

    @cached_property
    def resources(self) -> dict[ObjectKind, Resource]:
        resources = {
            ObjectKind.INFO: self._resource("ClusterInformation"),
            ObjectKind.IPAM_CONFIG: self._resource(self.ipam_config_kind),
            ObjectKind.POOL: self._resource("IPPool"),
            ObjectKind.RESERVATION: self._resource("IPReservation"),
            ObjectKind.AFFINITY: self._resource("BlockAffinity", "blockaffinities"),
            ObjectKind.BLOCK: self._resource("IPAMBlock"),
            ObjectKind.HANDLE: self._resource("IPAMHandle"),
            **WORKLOADS,
        }
        return {kind: r for kind, r in resources.items() if r.plural not in self.absent}


V1 = CalicoApi("crd.projectcalico.org", "v1", "IPAMConfig")
V3 = CalicoApi("projectcalico.org", "v3", "IPAMConfiguration")
_LONGEST_NAME = 253


TWO_COPIES = (
    f"Calico's IPAM is unlocked in both {V1.group} and {V3.group}, as when a migration fails to "
    "lock the old group, and calico-node does not show which one is in use: let its rollout "
    "finish, or set CALICO_API_GROUP to the group that it uses"
)


def api_left_unlocked(old: ClusterInfo | None, new: ClusterInfo | None) -> CalicoApi | None:
    """A migration to v3 leaves the v1 objects behind, and means to lock them for good."""
    if old is None or old.locked:
        return V3
    return V1 if new is None or new.locked else None


def api_of_calico_node(daemon_set: Body) -> CalicoApi | None:
    """Where both groups are served. None while its pods may differ, or if it is unknown."""
    status = daemon_set.get("status") or {}
    rolled_out = (
        status.get("observedGeneration") == daemon_set.get("metadata", {}).get("generation")
        and status.get("updatedNumberScheduled", 0) >= status.get("desiredNumberScheduled", 0) > 0
    )
    uses_v3 = variable_of(daemon_set, "CALICO_API_GROUP") == f"{V3.group}/{V3.version}"
    return (V3 if uses_v3 else V1) if rolled_out else None


async def _group_in_use(client: Client) -> CalicoApi | None:
    """Of two that are both served."""

    async def info(api: CalicoApi) -> ClusterInfo | None:
        body = await client.get_if_served(api.resources[ObjectKind.INFO], "default")
        return None if body is None else CODECS[ObjectKind.INFO].from_body(body)

    old = await info(V1)
    if api := api_left_unlocked(old, await info(V3) if old and not old.locked else None):
        return api
    for namespace in ("calico-system", "kube-system"):
        if daemon_set := await read_if_allowed(client, DAEMON_SETS, f"{namespace}/calico-node"):
            return api_of_calico_node(daemon_set)
    return None


def forced_api() -> CalicoApi | None:
    forced = os.environ.get("CALICO_API_GROUP", "").lower().partition("/")[0]
    if forced and forced not in (V1.group, V3.group):
        raise SetupError(f"CALICO_API_GROUP is {forced!r}: set it to {V1.group} or {V3.group}")
    return {V1.group: V1, V3.group: V3}.get(forced)


async def _discover(client: Client) -> tuple[CalicoApi, str]:
    """The group to read, and why it may not be judged, if there is a reason."""
    forced = forced_api()
    old = set() if forced is V3 else await client.served(V1.resources[ObjectKind.BLOCK])
    has_old, new = old >= {ObjectKind.BLOCK, ObjectKind.INFO}, set()
    try:
        if forced is not V1:
            new = await client.served(V3.resources[ObjectKind.BLOCK], timeout=3 if has_old else 15)
    except ApiError as error:
        # That is Calico's own API server, which is down when the pod network is.
        if not has_old or error.code == 429:
            raise
    # Its API server also serves v3, but without blocks.
    found: CalicoApi | None = V1
    if ObjectKind.BLOCK in new:
        found = await _group_in_use(client) if has_old else V3
    api, served = (V3, new) if found is V3 else (V1, old)
    optional = frozenset({api.resources[ObjectKind.IPAM_CONFIG].plural, "ipreservations"})
    needed = {resource.plural for resource in api.resources.values() if resource.group} - optional
    if not needed & served:
        raise SetupError(
            "This cluster has no Calico IPAM CRDs (ipamblocks), so Calico is absent or keeps its "
            "data in its own etcd: if it does, set ETCD_ENDPOINTS or give --calico-config"
        )
    if missing := sorted(needed - served):
        raise SetupError(
            f"Calico's CRDs are incomplete ({api.group} lacks {', '.join(missing)}): "
            "apply the CRDs of your Calico release"
        )
    return replace(api, absent=optional - served), "" if found else TWO_COPIES


class KubernetesDatastore(ApiObjects):
    def __init__(self, client: Client, api: CalicoApi, problem: str = "") -> None:
        super().__init__(client, api.resources)
        self._api, self.name, self.problem = api, api.group, problem

    @classmethod
    async def discover(cls, client: Client) -> "KubernetesDatastore":
        store = cls(client, *await _discover(client))
        await store.read_installation()
        return store

    async def look_again(self) -> "KubernetesDatastore":
        found = await self.discover(self._client)
        if (found._api, found.problem) != (self._api, self.problem):
            return found
        self.installation = found.installation
        return self

    async def get(self, kind: ObjectKind, name: str) -> Stored | None:
        if kind is ObjectKind.HANDLE and not OBJECT_NAME.fullmatch(name):
            return None  # Calico cannot have stored it.
        return await super().get(kind, name)

    def _stored(self, kind: ObjectKind, body: Body) -> Stored:
        stored = super()._stored(kind, body)
        if not self._resources[kind].group:
            return stored
        uid = body["metadata"].get("uid", "")
        return Stored(kind, stored.record, body.get("spec") or {}, uid, body, _last_writer(body))

    async def controllers_config(self) -> Spec | None:
        body = await self._client.get_if_served(self._api.controllers_config, "default")
        return None if body is None else body.get("spec") or {}

    def stray_endpoints(self) -> Mapping[str, tuple[Address, ...]]:
        return {}  # Here an endpoint is a part of its pod.

    def handle_name(self, handle_id: str) -> str:
        return handle_id.lower()

    def affinity_name(self, node: str, cidr: str) -> str:
        block = block_name(cidr)
        if len(name := f"{node}-{block}") < _LONGEST_NAME:
            return name
        digest = hashlib.sha256(f"{node}+{block}".encode()).hexdigest()[:11]
        return f"{node[: 239 - len(block)]}-{block}-{digest}"

    async def create(
        self, kind: ObjectKind, name: str, spec: Spec, before_send: BeforeSend
    ) -> Stored:
        resource = self._resources[kind]
        metadata: dict[str, Any] = {"name": name}
        if kind is ObjectKind.AFFINITY:
            metadata["labels"] = _affinity_labels(spec)
            spec = {**spec, "deleted": "false" if resource.group == V1.group else False}
        elif kind is ObjectKind.BLOCK:
            spec = {**spec, "strictAffinity": False}  # Unused, but the schema requires it.
        body = resource.body(metadata=metadata, spec=spec)
        return await self._store("create", kind, resource.collection(), body, before_send)

    async def update(self, stored: Stored, spec: Spec, before_send: BeforeSend) -> Stored:
        body = {**stored.revision, "spec": spec}
        if stored.kind is ObjectKind.AFFINITY:
            metadata = body["metadata"]
            labels = _affinity_labels(spec) | (metadata.get("labels") or {})
            body["metadata"] = {**metadata, "labels": labels}
        return await self._store("update", stored.kind, self._path(stored), body, before_send)

    async def delete(self, stored: Stored, before_send: BeforeSend) -> None:
        path, metadata = self._path(stored), stored.revision["metadata"]
        preconditions = {key: metadata[key] for key in ("uid", "resourceVersion")}
        await self._send("delete", path, {"preconditions": preconditions}, before_send)

    async def forget_sandbox(self, pod: Stored, before_send: BeforeSend) -> None:
        path = f"{PODS.path(pod.record.name)}/status"
        if not pod.revision:
            raise ApiError(f"{path} came without a resourceVersion", code=422)
        blank = {f"{CALICO}podIP": "", f"{CALICO}podIPs": ""}
        patch = {"metadata": {"resourceVersion": pod.revision, "annotations": blank}}
        await self._send("patch", path, patch, before_send)

    def _path(self, stored: Stored) -> str:
        path = self._resources[stored.kind].path(stored.record.name)
        if not stored.revision["metadata"].get("resourceVersion"):
            raise ApiError(f"{path} came without a resourceVersion", code=422)
        return path

    async def _store(
        self, verb: str, kind: ObjectKind, path: str, body: Body, before_send: BeforeSend
    ) -> Stored:
        written = await self._send(verb, path, body, before_send)
        if written.get("kind") != self._resources[kind].kind:
            raise ApiError(f"{verb} {path}: the reply is something else")
        return self._stored(kind, written)

    async def _send(self, verb: str, path: str, body: Body, before_send: BeforeSend) -> Body:
        try:
            return await self._client.json(verb, path, body=body, before_send=before_send)
        except ApiError as error:
            if error.code in (404, 409):
                raise (GoneError if error.code == 404 else ConflictError)(str(error)) from None
            raise


def _last_writer(body: Body) -> str:
    managers = body["metadata"].get("managedFields") or ()
    # Every write of a block changes its sequence number, and so takes that field over.
    writers = (m for m in managers if "f:sequenceNumber" in m.get("fieldsV1", {}).get("f:spec", ()))
    return next((str(writer.get("manager", "")) for writer in writers), "")


def _affinity_labels(spec: Spec) -> dict[str, str]:
    """From 3.31, Calico's allocator finds a node's affinities by these alone."""
    node = base64.b32encode(hashlib.sha3_256(spec["node"].encode()).digest())
    return {
        "projectcalico.org/affinity-type": spec.get("type") or "host",
        "projectcalico.org/hostname-hash": node.decode().rstrip("="),
        "projectcalico.org/ip-version": "6" if ":" in spec["cidr"] else "4",
    }
