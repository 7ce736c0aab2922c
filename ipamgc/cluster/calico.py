"""Which of Calico's two API groups is live, and whether it holds the cluster's IPAM at all."""

import os
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from ipamgc.cluster import codecs, workloads
from ipamgc.cluster.cache import Cache
from ipamgc.core.addresses import LAST_ADDRESS, Span
from ipamgc.core.model import ClusterInfo
from ipamgc.kube.client import Client
from ipamgc.kube.errors import ApiError, SetupError
from ipamgc.kube.lists import Feed
from ipamgc.kube.resources import NODES, PODS, Resource

VMS = Resource("kubevirt.io", "v1", "virtualmachines", "VirtualMachine", namespaced=True)
VMIS = Resource(
    "kubevirt.io", "v1", "virtualmachineinstances", "VirtualMachineInstance", namespaced=True
)
_INSTALLATIONS = Resource("operator.tigera.io", "v1", "installations", "Installation")
_DAEMON_SETS = Resource("apps", "v1", "daemonsets", "DaemonSet", namespaced=True)

ETCD_DATASTORE = (
    "Calico keeps its data in its own etcd here, not in Kubernetes (ClusterInformation default is "
    "missing, or its clusterType lacks kdd), so ipamgc cannot see its IPAM: use calicoctl"
)
HOST_LOCAL = (
    "Pods here get their addresses from host-local or another IPAM, not from Calico's, so ipamgc "
    "cannot see leaks: look in each node's /var/lib/cni/networks"
)
LOCKED = "Calico's datastore is locked (datastoreReady is false): unlock it when you are ready"


@dataclass(frozen=True)
class CalicoApi:
    group: str
    version: str
    settings_kind: str
    # Optional resources that this cluster does not serve.
    absent: frozenset[str] = frozenset()

    def _resource(self, kind: str, plural: str = "") -> Resource:
        return Resource(self.group, self.version, plural or f"{kind.lower()}s", kind)

    @cached_property
    def blocks(self) -> Resource:
        return self._resource("IPAMBlock")

    @cached_property
    def handles(self) -> Resource:
        return self._resource("IPAMHandle")

    @cached_property
    def affinities(self) -> Resource:
        return self._resource("BlockAffinity", "blockaffinities")

    @cached_property
    def info(self) -> Resource:
        return self._resource("ClusterInformation")

    @cached_property
    def settings(self) -> Resource:
        return self._resource(self.settings_kind)

    def sources(self, cache: Cache) -> list[tuple[Resource, Any, codecs.Codec[Any]]]:
        """Resource, table and codec. IPAM comes first: a pod exists before its allocation."""
        sources: list[tuple[Resource, Any, codecs.Codec[Any]]] = [
            (self.info, cache.info_table, codecs.INFO),
            (self.settings, cache.settings_table, codecs.SETTINGS),
            (self._resource("IPPool"), cache.pool_table, codecs.POOL),
            (self._resource("IPReservation"), cache.reservation_table, codecs.RESERVATION),
            (self.affinities, cache.affinity_table, codecs.AFFINITY),
            (self.handles, cache.handle_table, codecs.HANDLE),
            (self.blocks, cache.block_table, codecs.BLOCK),
            (NODES, cache.node_table, codecs.NODE),
            (PODS, cache.pod_table, codecs.POD),
        ]
        return [source for source in sources if source[0].plural not in self.absent]

    def feeds(self, cache: Cache) -> list[Feed[Any]]:
        protobuf = {PODS: workloads.pod_from_protobuf, NODES: workloads.node_from_protobuf}
        return [
            Feed(resource, table, codec.from_json, protobuf.get(resource))
            for resource, table, codec in self.sources(cache)
        ]


V1 = CalicoApi("crd.projectcalico.org", "v1", "IPAMConfig")
V3 = CalicoApi("projectcalico.org", "v3", "IPAMConfiguration")


def v1_is_abandoned(info: ClusterInfo | None) -> bool:
    """A migration to v3 leaves the v1 objects behind, locked for good."""
    return info is None or info.locked


async def read_info(client: Client, api: CalicoApi) -> ClusterInfo | None:
    body = await client.get(api.info, "default")
    return None if body is None else codecs.INFO.from_body(body)


async def discover(client: Client) -> CalicoApi:
    forced = os.environ.get("CALICO_API_GROUP", "").lower().partition("/")[0]
    if forced and forced not in (V1.group, V3.group):
        raise SetupError(f"CALICO_API_GROUP is {forced!r}: set it to {V1.group} or {V3.group}")
    api, served = V1, set() if forced == V3.group else await client.served(V1.blocks)
    if forced != V1.group and (
        not served >= {V1.blocks.plural, V1.info.plural}
        or v1_is_abandoned(await read_info(client, V1))
    ):
        # Calico's aggregated API server also serves v3, but without blocks.
        native = await client.served(V3.blocks)
        if V3.blocks.plural in native:
            api, served = V3, native
    optional = frozenset({api.settings.plural, "ipreservations"})
    needed = {source[0].plural for source in api.sources(Cache()) if source[0].group} - optional
    if not needed & served:
        raise SetupError(
            "This cluster has no Calico IPAM CRDs (ipamblocks), so Calico is absent or keeps its "
            "data in its own etcd: point ipamgc at a cluster with Calico's Kubernetes datastore"
        )
    if missing := sorted(needed - served):
        raise SetupError(
            f"Calico's CRDs are incomplete ({api.group} lacks {', '.join(missing)}): "
            "apply the CRDs of your Calico release"
        )
    return CalicoApi(api.group, api.version, api.settings_kind, optional - served)


async def declares_host_local(client: Client) -> bool:
    """Whether Calico's installation says so. These objects may be absent or closed to us."""

    async def spec(resource: Resource, key: str) -> Any:
        try:
            return ((await client.get(resource, key)) or {}).get("spec") or {}
        except ApiError:
            return {}

    cni = (await spec(_INSTALLATIONS, "default")).get("cni") or {}
    if (cni.get("ipam") or {}).get("type") == "HostLocal":
        return True
    template = (await spec(_DAEMON_SETS, "kube-system/calico-node")).get("template") or {}
    return any(
        variable.get("name") == "USE_POD_CIDR" and variable.get("value", "").lower() == "true"
        for container in template.get("spec", {}).get("containers", ())
        for variable in container.get("env", ())
    )


def info_problem(info: ClusterInfo | None) -> str:
    """Why this ClusterInformation forbids writing, if it does."""
    if info is None or not info.kubernetes_datastore:
        return ETCD_DATASTORE
    if info.unreadable:
        return f"ClusterInformation default is unreadable ({info.unreadable}): repair it"
    return LOCKED if info.locked else ""


def foreign_ipam(cache: Cache, *, host_local: bool, info_required: bool = True) -> str:
    """Why an absence of leaks would mean nothing on this cluster, if it would."""
    if (cache.info or info_required) and info_problem(cache.info) == ETCD_DATASTORE:
        return ETCD_DATASTORE
    unbooked = not cache.block_table.count and cache.pod_table.claims(Span(0, LAST_ADDRESS), 1)
    return HOST_LOCAL if host_local or unbooked else ""
