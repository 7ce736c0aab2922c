"""Pods, from JSON or protobuf, into slim records. Both forms share one reading."""

from collections.abc import Iterable, Iterator
from typing import Annotated, Any

from msgspec import Struct, field

from ipamgc.core.addresses import Address, address_or_none
from ipamgc.core.model import LONGEST_REQUEST, Manager, Pod
from ipamgc.core.verdicts import LOST_AFTER_SECONDS
from ipamgc.datastore.decoders.metadata import (
    CALICO,
    MOST_CLAIMS,
    REQUESTS,
    TOO_MANY,
    Condition,
    Text,
    Time,
    has,
    listed_addresses,
    network_addresses,
    read_request,
    required,
    salvage_addresses,
    seconds,
    text,
    texts,
)
from ipamgc.protobuf import message_like


class _OwnerReference(Struct, gc=False):
    kind: Annotated[Text, 1] = None
    controller: Annotated[bool | None, 6] = None


class _Write(Struct, gc=False):
    time: Annotated[Any, "Time", 4] = None
    fieldsV1: Annotated[Any, "bytes", 7] = None
    subresource: Annotated[Any, "string", 8] = None


class _Meta(Struct, gc=False, rename="camel"):
    name: Annotated[str, 1]
    namespace: Annotated[str | None, 3] = None
    uid: Annotated[Text, 5] = None
    creation_timestamp: Annotated[Time, 8] = None
    deletion_timestamp: Annotated[Time, 9] = None
    annotations: Annotated[dict[str, str] | None, 12] = None
    owner_references: Annotated[list[_OwnerReference] | None, 13] = None
    managed_fields: Annotated[list[_Write] | None, "[]bytes", 17] = None


class _Spec(Struct, gc=False, rename="camel"):
    node_name: Annotated[Text, 10] = None
    host_network: Annotated[bool | None, 11] = None


class _PodIP(Struct, gc=False):
    ip: Annotated[Text, 1] = None


class _Present(Struct, gc=False):
    pass


class _State(Struct, gc=False):
    running: Annotated[_Present | None, 2] = None
    terminated: Annotated[_Present | None, 3] = None


class _Container(Struct, gc=False, rename="camel"):
    state: Annotated[_State | None, 2] = None
    last_state: Annotated[_State | None, 3] = None
    restart_count: Annotated[int | None, 5] = None


class _Status(Struct, gc=False, rename="camel"):
    phase: Annotated[str | None, 1] = None
    conditions: Annotated[list[Condition] | None, 2] = None
    ip: Annotated[Text, 6] = field(default=None, name="podIP")
    container_statuses: Annotated[list[_Container] | None, "[]bytes", 8] = None
    init_container_statuses: Annotated[list[_Container] | None, "[]bytes", 10] = None
    ips: Annotated[list[_PodIP] | None, 12] = field(default=None, name="podIPs")


class PodObject(Struct, gc=False):
    metadata: Annotated[_Meta, 1]
    spec: Annotated[_Spec, 2]
    status: Annotated[_Status | None, 3] = None


# In protobuf these stay bytes at first, since only a pod whose sandbox is down needs them.
_WRITE, _CONTAINER = message_like(_Write), message_like(_Container)
_ADDRESSES = (f"{CALICO}podIP", f"{CALICO}podIPs")
_SANDBOX = f"{CALICO}containerID"
*_POOLS, _FAMILIES, _FIXED, _NO_IPAM = REQUESTS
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


def _parsed(message: Any, items: Iterable[Any] | None) -> Iterator[Any]:
    return (message.FromString(i) if isinstance(i, bytes) else i for i in items or ())


def _is_after_last_add(meta: _Meta) -> bool:
    """managedFields say when each writer last wrote, and what it owns."""
    reported = added = 0
    for write in _parsed(_WRITE, meta.managed_fields):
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
        for container in _parsed(_CONTAINER, statuses):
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
    if agreed and (only := address_or_none(status[0])):
        return (only,), (only,), (only,), ""  # Nearly every pod.
    reported, bad_status = listed_addresses(status)
    annotated, bad_calico = listed_addresses(calico)
    others, bad_multus = network_addresses(multus) if multus else ((), "")
    named = {*annotated, *others}
    if TOO_MANY in (bad_calico, bad_multus) or len(named) > MOST_CLAIMS:
        return reported, reported, (), TOO_MANY
    claims = tuple(sorted(named.union(reported)))
    return claims, reported, annotated, bad_multus or bad_calico or bad_status


def pod(found: PodObject, *, endpoint_in_etcd: bool = False) -> Pod:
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
