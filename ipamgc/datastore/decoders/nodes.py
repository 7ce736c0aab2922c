"""Nodes and Namespaces, which pools select by label, from JSON or protobuf into slim records."""

from collections.abc import Iterable, Mapping
from sys import intern

from google.protobuf.message import DecodeError
from msgspec import Struct, json

from ipamgc.core.model import Labels, Namespace, Node, Request
from ipamgc.datastore.decoders.metadata import (
    REQUESTS,
    identify,
    listed_addresses,
    read_request,
    required,
    salvage_addresses,
    texts,
)
from ipamgc.kube.wire import Raw
from ipamgc.protobuf import declare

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
# `ipamgc dump` writes it.
FOREIGN = "ipamgc.io/foreign"
ANNOTATIONS = frozenset({*TUNNELS, CALICO_LABELS, FOREIGN})


class _Meta(Struct, gc=False):
    name: str
    labels: dict[str, str] | None = None
    annotations: dict[str, str] | None = None


class _Spec(Struct, gc=False):
    unschedulable: bool | None = None
    podCIDR: str | None = None
    podCIDRs: list[str] | None = None


class _Condition(Struct, gc=False):
    type: str = ""
    status: str | bool = ""


class _Status(Struct, gc=False):
    conditions: list[_Condition] | None = None


class NodeJson(Struct, gc=False):
    metadata: _Meta
    spec: _Spec | None = None
    status: _Status | None = None


class NamespaceJson(Struct, gc=False):
    metadata: _Meta


_PB = declare(
    "nodes",
    Meta={"name": (1, "string"), "labels": (11, "map"), "annotations": (12, "map")},
    Spec={"cidr": (1, "bytes"), "unschedulable": (4, "bool"), "cidrs": (7, "[]bytes")},
    Condition={"type": (1, "string"), "status": (2, "string")},
    Status={"conditions": (4, "[]Condition")},
    Node={"metadata": (1, "Meta"), "spec": (2, "Spec"), "status": (3, "Status")},
    Namespace={"metadata": (1, "Meta")},
)


def _calico_labels(annotations: Mapping[str, str]) -> dict[str, str]:
    try:
        return json.decode(annotations.get(CALICO_LABELS) or "{}", type=dict[str, str])
    except (ValueError, RecursionError):
        return {}


def _node(
    name: str,
    labels: Mapping[str, str],
    annotations: Mapping[str, str],
    *,
    ready: bool,
    schedulable: bool,
    pod_cidrs: Iterable[str],
) -> Node:
    claims, problem = listed_addresses(annotations.get(key, "") for key in TUNNELS)
    return Node(
        name=intern(name),
        unreadable=problem,
        migrating_from_flannel=labels.get(_MIGRATION_LABEL, "calico") != "calico",
        claims=claims,
        ready=ready,
        schedulable=schedulable,
        windows=labels.get("kubernetes.io/os") == "windows",
        labels=Labels.of({**_calico_labels(annotations), **labels}),
        pod_cidrs=tuple(filter(None, pod_cidrs)),
        tunnels=tuple(
            (address, kind)
            for key, kind in TUNNELS.items()
            if key in annotations and not problem
            for address in listed_addresses([annotations[key]])[0]
        ),
        foreign=annotations.get(FOREIGN, ""),
    )


def node_from_json(node: NodeJson) -> Node:
    meta, conditions = node.metadata, (node.status and node.status.conditions) or ()
    spec = node.spec or _Spec()
    return _node(
        meta.name,
        meta.labels or {},
        meta.annotations or {},
        ready=any(c.type == "Ready" and c.status in ("True", True) for c in conditions),
        schedulable=not spec.unschedulable,
        pod_cidrs=spec.podCIDRs or [spec.podCIDR or ""],
    )


def node_from_protobuf(raw: Raw) -> Node:
    try:
        node = _PB["Node"].FromString(raw)
    except DecodeError as error:
        claims = salvage_addresses(bytes(raw).decode("latin-1"))
        return Node(name=identify(raw)[1], unreadable=str(error), claims=claims)
    return _node(
        required(node.metadata.name),
        texts(node.metadata.labels),
        texts(node.metadata.annotations, ANNOTATIONS),
        ready=any(c.type == "Ready" and c.status == "True" for c in node.status.conditions),
        schedulable=not node.spec.unschedulable,
        pod_cidrs=[cidr.decode(errors="replace") for cidr in node.spec.cidrs or [node.spec.cidr]],
    )


def _namespace(name: str, labels: Mapping[str, str], annotations: Mapping[str, str]) -> Namespace:
    asked = read_request(annotations)
    # Calico reads fixed addresses from pods alone.
    request = Request(asked.ipv4_pools, asked.ipv6_pools, asked.families, oversized=asked.oversized)
    return Namespace(name, labels=Labels.of(labels), request=request)


def namespace_from_json(namespace: NamespaceJson) -> Namespace:
    meta = namespace.metadata
    return _namespace(meta.name, meta.labels or {}, meta.annotations or {})


def namespace_from_protobuf(raw: Raw) -> Namespace:
    try:
        meta = _PB["Namespace"].FromString(raw).metadata
    except DecodeError as error:
        return Namespace(identify(raw)[1], str(error))
    return _namespace(required(meta.name), texts(meta.labels), texts(meta.annotations, REQUESTS))
