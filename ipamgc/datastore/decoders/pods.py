"""Pods, from JSON or protobuf, into slim records. Both forms share one reading."""

from collections.abc import Iterable, Iterator
from typing import Any

from msgspec import Struct, field

from ipamgc.core.addresses import Address
from ipamgc.core.model import LONGEST_REQUEST, Manager, Pod
from ipamgc.core.verdicts import LOST_AFTER_SECONDS
from ipamgc.datastore.decoders.metadata import (
    CALICO,
    MOST_CLAIMS,
    REQUESTS,
    TOO_MANY,
    Condition,
    has,
    listed_addresses,
    network_addresses,
    plain_address,
    read_request,
    required,
    salvage_addresses,
    seconds,
    text,
    texts,
)
from ipamgc.protobuf import declare


class _OwnerReference(Struct, gc=False):
    kind: str = ""
    controller: bool | None = None


class _Write(Struct, gc=False):
    time: Any = None
    subresource: Any = None
    fieldsV1: Any = None


class _Meta(Struct, gc=False, rename="camel"):
    name: str
    namespace: str | None = None
    uid: str | None = None
    creation_timestamp: str | None = None
    deletion_timestamp: str | None = None
    annotations: dict[str, str] | None = None
    owner_references: list[_OwnerReference] | None = None
    managed_fields: list[_Write] | None = None


class _Spec(Struct, gc=False, rename="camel"):
    node_name: str | None = None
    host_network: bool | None = None


class _PodIP(Struct, gc=False):
    ip: str = ""


class _Present(Struct, gc=False):
    pass


class _State(Struct, gc=False):
    running: _Present | None = None
    terminated: _Present | None = None


class _Container(Struct, gc=False, rename="camel"):
    state: _State | None = None
    last_state: _State | None = None
    restart_count: int | None = None


class _Status(Struct, gc=False, rename="camel"):
    phase: str | None = None
    ip: str | None = field(default=None, name="podIP")
    ips: list[_PodIP] | None = field(default=None, name="podIPs")
    conditions: list[Condition] | None = None
    container_statuses: list[_Container] | None = None
    init_container_statuses: list[_Container] | None = None


class PodJson(Struct, gc=False):
    metadata: _Meta
    spec: _Spec
    status: _Status | None = None


PROTOBUF = declare(
    "pods",
    Time={"seconds": (1, "int")},
    Meta={
        "name": (1, "string"),
        "namespace": (3, "string"),
        "uid": (5, "bytes"),
        "creation_timestamp": (8, "Time"),
        "deletion_timestamp": (9, "Time"),
        "annotations": (12, "map"),
        "owner_references": (13, "[]Owner"),
        "managed_fields": (17, "[]bytes"),
    },
    Owner={"kind": (1, "bytes"), "controller": (6, "bool")},
    Write={"time": (4, "Time"), "fieldsV1": (7, "bytes"), "subresource": (8, "string")},
    Spec={"node_name": (10, "bytes"), "host_network": (11, "bool")},
    PodIP={"ip": (1, "bytes")},
    Condition={"type": (1, "string"), "status": (2, "string"), "last_transition_time": (4, "Time")},
    State={"running": (2, "bytes"), "terminated": (3, "bytes")},
    Container={"state": (2, "State"), "last_state": (3, "State"), "restart_count": (5, "int")},
    # Containers stay bytes, since only a pod whose sandbox is down needs them.
    Status={
        "phase": (1, "string"),
        "conditions": (2, "[]Condition"),
        "ip": (6, "bytes"),
        "container_statuses": (8, "[]bytes"),
        "init_container_statuses": (10, "[]bytes"),
        "ips": (12, "[]PodIP"),
    },
    Pod={"metadata": (1, "Meta"), "spec": (2, "Spec"), "status": (3, "Status")},
)


_ADDRESSES = (f"{CALICO}podIP", f"{CALICO}podIPs")
_SANDBOX = f"{CALICO}containerID"
_POOLS = (f"{CALICO}ipv4pools", f"{CALICO}ipv6pools")
_FAMILIES = f"{CALICO}ipFamilies"
_FIXED = f"{CALICO}ipAddrs"
_NO_IPAM = f"{CALICO}ipAddrsNoIpam"
# Multus wrote the second spelling until 4.0.
_NETWORK_STATUS = ("k8s.v1.cni.cncf.io/network-status", "k8s.v1.cni.cncf.io/networks-status")
_MIRROR = "kubernetes.io/config.mirror"
_DEFAULT_NETWORK = "v1.multus-cni.io/default-network"
ANNOTATIONS = frozenset(
    {*_ADDRESSES, *_NETWORK_STATUS, *REQUESTS, _SANDBOX, _MIRROR, _DEFAULT_NETWORK}
)
_MANAGERS = {
    "ReplicaSet": Manager.DEPLOYMENT,
    "StatefulSet": Manager.STATEFULSET,
    "DaemonSet": Manager.DAEMONSET,
    "VirtualMachineInstance": Manager.VM,
}
# The second is its name before Kubernetes 1.28.
_SANDBOX_CONDITIONS = ("PodReadyToStartContainers", "PodHasNetwork")
# No handle is longer than an object's name.
LONGEST_SANDBOX = 253


class _Down(Struct, gc=False):
    """The kubelet says that the sandbox is not up."""

    since: int | None
    # A container has run, and none does now.
    after_running: bool
    # By the API server's clock, it said so well after Calico last annotated the pod.
    after_last_add: bool


def _parsed(message: str, items: Iterable[Any] | None) -> Iterator[Any]:
    return (PROTOBUF[message].FromString(i) if isinstance(i, bytes) else i for i in items or ())


def _is_after_last_add(meta: _Meta) -> bool:
    """managedFields say when each writer last wrote, and what it owns."""
    reported = added = 0
    for write in _parsed("Write", meta.managed_fields):
        fields = text(write.fieldsV1) if write.subresource == "status" else ""
        if any(condition in fields for condition in _SANDBOX_CONDITIONS):
            reported = max(reported, seconds(write.time) or 0)
        elif _SANDBOX in fields:
            added = max(added, seconds(write.time) or 0)
    return reported > added + LOST_AFTER_SECONDS


def _down(meta: _Meta, status: _Status) -> _Down | None:
    for found in status.conditions or ():
        if found.type in _SANDBOX_CONDITIONS:
            break
    else:
        return None
    if found.status not in ("False", False):
        return None
    ran = runs = False
    for statuses in (status.container_statuses, status.init_container_statuses):
        for container in _parsed("Container", statuses):
            ended = has(container.state, "terminated") or has(container.last_state, "terminated")
            ran |= ended or bool(container.restart_count)
            runs |= has(container.state, "running")
    since = seconds(found.last_transition_time)
    return _Down(since, ran and not runs, ran and _is_after_last_add(meta))


def _manager(meta: _Meta) -> Manager:
    for owner in meta.owner_references or ():
        if owner.controller:
            return _MANAGERS.get(text(owner.kind), Manager.OTHER)
    return Manager.NONE


def _says_unready(condition: Condition) -> bool:
    return condition.type == "Ready" and condition.status in ("False", False)


_Addresses = tuple[Address, ...]


def _addresses(
    status: list[str], calico: list[str], multus: list[str]
) -> tuple[_Addresses, _Addresses, _Addresses, str]:
    """All that is claimed, what the status reports, what Calico annotated, and any problem."""
    agreed = not multus and len(status) == 1 and calico == [f"{status[0]}/32"] * 2
    if agreed and (only := plain_address(status[0])):
        return only, only, only, ""  # Nearly every pod.
    reported, bad_status = listed_addresses(status)
    annotated, bad_calico = listed_addresses(calico)
    others, bad_multus = network_addresses(multus) if multus else ((), "")
    named = {*annotated, *others}
    if TOO_MANY in (bad_calico, bad_multus) or len(named) > MOST_CLAIMS:
        return reported, reported, (), TOO_MANY
    claims = tuple(sorted(named.union(reported)))
    return claims, reported, annotated, bad_multus or bad_calico or bad_status


def pod(found: PodJson, *, endpoint_in_etcd: bool = False) -> Pod:
    """With `endpoint_in_etcd`, what rests on Calico's own annotations is left open."""
    meta, spec, status = found.metadata, found.spec, found.status or _Status()
    annotations = texts(meta.annotations, ANNOTATIONS)
    node, phase, host_network = text(spec.node_name), status.phase, bool(spec.host_network)
    terminating, down = has(meta, "deletion_timestamp"), _down(meta, status)
    # Running off the end of a repeated field costs more than slicing it.
    ips = {text(entry.ip) for entry in (status.ips or [])[:]} | {text(status.ip)}
    finished = phase in ("Succeeded", "Failed")
    networked = not finished and not host_network
    # No CNI has run for an unscheduled pod, so its annotations are its owner's alone.
    on_a_node = networked and bool(node)
    calico, multus = [], []
    for key, value in annotations.items() if on_a_node else ():
        if key in _ADDRESSES and not endpoint_in_etcd:
            calico.append(value)
        elif key in _NETWORK_STATUS:
            multus.append(value)
    claims, reported, annotated, problem = _addresses([*ips] if networked else [], calico, multus)
    stale_status = bool(down and reported and calico and not any(calico))
    sandbox = "" if endpoint_in_etcd else annotations.get(_SANDBOX, "")
    had_sandbox = on_a_node and not reported and (claims or sandbox or endpoint_in_etcd)
    lost_at = down.since if down and down.after_running and had_sandbox else None
    waits = stale_status or not reported or (endpoint_in_etcd and down)
    asks = on_a_node and waits and not terminating
    if on_a_node and (asked := annotations.get(_NO_IPAM)):
        # The CNI will put these on the pod without asking IPAM whether they are free.
        claims = tuple(sorted({*claims, *salvage_addresses(asked[:LONGEST_REQUEST])[:2]}))
    fixed = bool(annotations.get(_FIXED) or annotations.get(_NO_IPAM))
    pools = bool(annotations.get(_POOLS[0]) or annotations.get(_POOLS[1]))
    return Pod(
        name=f"{meta.namespace or 'default'}/{required(meta.name)}",
        unreadable=problem,
        node=node,
        finished=finished,
        host_network=host_network,
        mirror=_MIRROR in annotations,
        terminating=terminating,
        created=seconds(meta.creation_timestamp),
        sandbox=sandbox if len(sandbox) <= LONGEST_SANDBOX else "",
        claims=claims,
        reported=reported,
        annotated=annotated,
        running=phase == "Running",
        no_ipam=bool(
            annotations.get(_NO_IPAM)
            or (_DEFAULT_NETWORK in annotations and not calico and not endpoint_in_etcd)
        ),
        sandbox_down=down is not None,
        stale_status=stale_status,
        sandbox_lost_at=lost_at,
        request=read_request(annotations, text(meta.uid)) if asks else None,
        names_pools=fixed or pools,
        names_families=fixed or bool(annotations.get(_FAMILIES)),
        manager=_manager(meta),
        unready=host_network and any(map(_says_unready, status.conditions or ())),
        down_since=down.since if down else None,
        loss_confirmed=bool(
            lost_at and down and not endpoint_in_etcd and (down.after_last_add or not annotated)
        ),
    )
