"""Nodes and Namespaces, which pools select by label, from JSON or protobuf into slim records."""

import zlib
from collections.abc import Mapping
from sys import intern
from typing import Annotated

from msgspec import Struct, json
from msgspec.structs import replace

from ipamgc.core.model import Labels, Namespace, Node
from ipamgc.datastore.decoders.metadata import (
    REQUESTS,
    Condition,
    Text,
    Time,
    listed_addresses,
    read_request,
    required,
    seconds,
    text,
    texts,
)

# Each annotation, and the type that Calico books its address under.
TUNNELS = {
    "projectcalico.org/IPv4IPIPTunnelAddr": "ipipTunnelAddress",
    "projectcalico.org/IPv4VXLANTunnelAddr": "vxlanTunnelAddress",
    "projectcalico.org/IPv6VXLANTunnelAddr": "vxlanV6TunnelAddress",
    "projectcalico.org/IPv4WireguardInterfaceAddr": "wireguardTunnelAddress",
    "projectcalico.org/IPv6WireguardInterfaceAddr": "wireguardV6TunnelAddress",
}
_MIGRATION_LABEL = "projectcalico.org/node-network-during-migration"
# Labels of the Calico Node that the Kubernetes Node lacks, as a JSON object.
CALICO_LABELS = "projectcalico.org/labels"
# `ipamgc dump` writes these two.
FOREIGN = "ipamgc.io/foreign"
UNREGISTERED = "ipamgc.io/no-calico-node"
# calico-node writes these when it starts.
OWN_ADDRESSES = ("projectcalico.org/IPv4Address", "projectcalico.org/IPv6Address")
_FLANNEL = "flannel.alpha.coreos.com/backend-type"
ANNOTATIONS = frozenset({*TUNNELS, *OWN_ADDRESSES, CALICO_LABELS, FOREIGN, UNREGISTERED, _FLANNEL})
_FENCES = {"node.kubernetes.io/out-of-service", "node.cloudprovider.kubernetes.io/shutdown"}
_VIRTUAL_KUBELET = "virtual-kubelet.io/provider"


class _Meta(Struct, gc=False):
    name: Annotated[str, 1]
    labels: Annotated[dict[str, str] | None, 11] = None
    annotations: Annotated[dict[str, str] | None, 12] = None


class _NodeMeta(_Meta, gc=False):
    uid: Annotated[str, 5] = ""
    creationTimestamp: Annotated[Time, 8] = None


class _Taint(Struct, gc=False):
    key: Annotated[str, 1] = ""


class _Spec(Struct, gc=False):
    podCIDR: Annotated[Text, 1] = None
    unschedulable: Annotated[bool | None, 4] = None
    taints: Annotated[list[_Taint] | None, 5] = None
    podCIDRs: Annotated[list[str] | None, "[]bytes", 7] = None


class _Address(Struct, gc=False):
    type: Annotated[str, 1] = ""
    address: Annotated[Text, 2] = None


class _Status(Struct, gc=False):
    conditions: Annotated[list[Condition] | None, 4] = None
    addresses: Annotated[list[_Address] | None, 5] = None


class NodeObject(Struct, gc=False):
    metadata: Annotated[_NodeMeta, 1]
    spec: Annotated[_Spec | None, 2] = None
    status: Annotated[_Status | None, 3] = None


class NamespaceObject(Struct, gc=False):
    metadata: Annotated[_Meta, 1]


def _calico_labels(annotations: Mapping[str, str]) -> dict[str, str]:
    try:
        return json.decode(annotations.get(CALICO_LABELS) or "{}", type=dict[str, str])
    except (ValueError, RecursionError):
        return {}


def node(found: NodeObject) -> Node:
    meta, spec, status = found.metadata, found.spec or _Spec(), found.status or _Status()
    labels, annotations = texts(meta.labels), texts(meta.annotations, ANNOTATIONS)
    condition = next((c for c in status.conditions or () if c.type == "Ready"), None)
    readiness = condition and (str(condition.status), seconds(condition.last_transition_time))
    taints = {taint.key for taint in spec.taints or ()}
    internal = [text(a.address) for a in status.addresses or () if a.type == "InternalIP"]
    ready, fenced = bool(readiness and readiness[0] == "True"), not taints.isdisjoint(_FENCES)
    virtual = _VIRTUAL_KUBELET in taints or labels.get("type") == "virtual-kubelet"
    record = Node(
        name=intern(required(meta.name)),
        migrating_from_flannel=labels.get(_MIGRATION_LABEL, "calico") != "calico",
        ready=ready,
        schedulable=not spec.unschedulable,
        windows=labels.get("kubernetes.io/os") == "windows",
        labels=Labels.of({**_calico_labels(annotations), **labels}),
        pod_cidrs=tuple(text(cidr) for cidr in spec.podCIDRs or [spec.podCIDR or ""] if cidr),
        created=seconds(meta.creationTimestamp),
        unreachable=readiness is not None and not ready and not fenced,
        fenced=fenced and not ready,
        epoch=zlib.crc32(f"{meta.uid} {readiness}".encode()),
        addresses=listed_addresses(internal)[0],
        other_network=virtual or _FLANNEL in annotations,
    )
    return with_calico_annotations(record, annotations)


def with_calico_annotations(node: Node, annotations: Mapping[str, str]) -> Node:
    own = [annotations[key] for key in OWN_ADDRESSES if annotations.get(key)]
    claims, problem = listed_addresses(annotations.get(key, "") for key in TUNNELS)
    runs_calico = bool(own or claims)
    return replace(
        node,
        unreadable=node.unreadable or problem,
        claims=claims,
        tunnels=tuple(
            (address, kind)
            for key, kind in TUNNELS.items()
            if key in annotations and not problem
            for address in listed_addresses([annotations[key]])[0]
        ),
        foreign=annotations.get(FOREIGN, ""),
        addresses=tuple(sorted({*node.addresses, *listed_addresses(own)[0]})),
        runs_calico=runs_calico,
        other_network=node.migrating_from_flannel or (node.other_network and not runs_calico),
        unregistered=UNREGISTERED in annotations,
    )


def namespace(found: NamespaceObject) -> Namespace:
    meta = found.metadata
    asked = read_request(texts(meta.annotations, REQUESTS))
    # Calico reads fixed addresses from pods alone.
    request = replace(asked, addresses="", addresses_no_ipam="")
    return Namespace(required(meta.name), labels=Labels.of(texts(meta.labels)), request=request)
