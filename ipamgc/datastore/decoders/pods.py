"""Pods, from JSON or protobuf, into slim records. Both forms share one reading."""

from collections.abc import Iterable, Mapping
from typing import Any

from google.protobuf.message import DecodeError
from msgspec import Struct, field

from ipamgc.core.addresses import Address
from ipamgc.core.model import LONGEST_REQUEST, Manager, Pod, Request
from ipamgc.core.times import parse_rfc3339
from ipamgc.core.verdicts import LOST_AFTER_SECONDS
from ipamgc.datastore.decoders.metadata import (
    CALICO,
    MOST_CLAIMS,
    REQUESTS,
    TOO_MANY,
    identify,
    listed_addresses,
    network_addresses,
    plain_address,
    read_request,
    required,
    salvage_addresses,
    texts,
)
from ipamgc.kube.wire import Raw
from ipamgc.protobuf import declare


class _OwnerReference(Struct, gc=False):
    kind: str = ""
    controller: bool | None = None


class _Meta(Struct, gc=False, rename="camel"):
    name: str
    namespace: str | None = None
    uid: str | None = None
    creation_timestamp: str | None = None
    deletion_timestamp: str | None = None
    annotations: dict[str, str] | None = None
    owner_references: list[_OwnerReference] | None = None
    managed_fields: list[dict[str, Any]] | None = None


class _Spec(Struct, gc=False, rename="camel"):
    node_name: str | None = None
    host_network: bool | None = None


class _PodIP(Struct, gc=False):
    ip: str = ""


class _Condition(Struct, gc=False, rename="camel"):
    type: str = ""
    status: str | bool = ""
    last_transition_time: str | None = None


class _Present(Struct, gc=False):
    pass


class _State(Struct, gc=False):
    running: _Present | None = None
    terminated: _Present | None = None


class _Container(Struct, gc=False, rename="camel"):
    state: _State | None = None
    last_state: _State | None = None
    restart_count: int | None = None


class StatusJson(Struct, gc=False, rename="camel"):
    phase: str | None = None
    ip: str | None = field(default=None, name="podIP")
    ips: list[_PodIP] | None = field(default=None, name="podIPs")
    conditions: list[_Condition] | None = None
    container_statuses: list[_Container] | None = None
    init_container_statuses: list[_Container] | None = None


class PodJson(Struct, gc=False):
    metadata: _Meta
    spec: _Spec
    status: StatusJson | None = None


PROTOBUF = declare(
    "pods",
    Time={"seconds": (1, "int")},
    Meta={
        "name": (1, "string"),
        "namespace": (3, "string"),
        "uid": (5, "bytes"),
        "created": (8, "Time"),
        "deleted": (9, "Time"),
        "annotations": (12, "map"),
        "owners": (13, "[]Owner"),
        "managed_fields": (17, "[]bytes"),
    },
    Owner={"kind": (1, "bytes"), "controller": (6, "bool")},
    Managed={"time": (4, "Time"), "fields": (7, "bytes"), "subresource": (8, "string")},
    Spec={"node": (10, "bytes"), "host_network": (11, "bool")},
    PodIP={"ip": (1, "bytes")},
    Condition={"type": (1, "string"), "status": (2, "string"), "changed": (4, "Time")},
    State={"running": (2, "bytes"), "terminated": (3, "bytes")},
    Container={"state": (2, "State"), "last": (3, "State"), "restarts": (5, "int")},
    # Containers stay bytes, since only a pod whose sandbox is down needs them.
    Status={
        "phase": (1, "string"),
        "conditions": (2, "[]Condition"),
        "ip": (6, "bytes"),
        "containers": (8, "[]bytes"),
        "init_containers": (10, "[]bytes"),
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
    b"": Manager.NONE,
    b"ReplicaSet": Manager.DEPLOYMENT,
    b"StatefulSet": Manager.STATEFULSET,
    b"DaemonSet": Manager.DAEMONSET,
    b"VirtualMachineInstance": Manager.VM,
}
# The second is its name before Kubernetes 1.28.
_SANDBOX_CONDITIONS = ("PodReadyToStartContainers", "PodHasNetwork")
# No handle is longer than an object's name.
_LONGEST_SANDBOX = 253


class _Down(Struct, gc=False):
    """The kubelet says that the sandbox is not up."""

    since: int | None
    # A container has run, and none does now.
    after_running: bool
    # By the API server's clock, it said so well after Calico last annotated the pod.
    after_last_add: bool


def _is_after_last_add(writes: Iterable[tuple[int | None, str]]) -> bool:
    """`writes` are managedFields of the status: when each writer last wrote, and what it owns."""
    reported = added = 0
    for at, fields in writes:
        if any(condition in fields for condition in _SANDBOX_CONDITIONS):
            reported = max(reported, at or 0)
        elif _SANDBOX in fields:
            added = max(added, at or 0)
    return reported > added + LOST_AFTER_SECONDS


_Addresses = tuple[Address, ...]


def _annotated(annotations: Mapping[str, str], keys: tuple[str, ...]) -> list[str]:
    return [annotations[key] for key in keys if key in annotations]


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


def _pod(
    name: str,
    annotations: Mapping[str, str],
    status: list[str],
    *,
    uid: str,
    node: str,
    phase: str,
    host_network: bool,
    created: int | None,
    terminating: bool,
    down: _Down | None,
    owner_kind: bytes,
    unready: bool,
    endpoint_in_etcd: bool,
) -> Pod:
    """With `endpoint_in_etcd`, what rests on Calico's own annotations is left open."""
    finished = phase in ("Succeeded", "Failed")
    networked = not finished and not host_network
    # No CNI has run for an unscheduled pod, so its annotations are its owner's alone.
    on_a_node = networked and bool(node)
    calico = _annotated(annotations, _ADDRESSES) if on_a_node and not endpoint_in_etcd else []
    multus = _annotated(annotations, _NETWORK_STATUS) if on_a_node else []
    claims, reported, annotated, problem = _addresses(status if networked else [], calico, multus)
    stale_status = bool(down and reported and calico and not any(calico))
    sandbox = "" if endpoint_in_etcd else annotations.get(_SANDBOX, "")
    had_sandbox = on_a_node and not reported and (claims or sandbox or endpoint_in_etcd)
    lost_at = down.since if down and down.after_running and had_sandbox else None
    request: Request | None = None
    if (
        on_a_node
        and not terminating
        and (stale_status or not reported or (endpoint_in_etcd and down))
    ):
        request = read_request(annotations, uid)
    if on_a_node and (asked := annotations.get(_NO_IPAM)):
        # The CNI will put these on the pod without asking IPAM whether they are free.
        claims = tuple(sorted({*claims, *salvage_addresses(asked[:LONGEST_REQUEST])[:2]}))
    fixed = bool(annotations.get(_FIXED) or annotations.get(_NO_IPAM))
    pools = bool(annotations.get(_POOLS[0]) or annotations.get(_POOLS[1]))
    return Pod(
        name=name,
        unreadable=problem,
        node=node,
        finished=finished,
        host_network=host_network,
        mirror=_MIRROR in annotations,
        terminating=terminating,
        created=created or None,
        sandbox=sandbox if len(sandbox) <= _LONGEST_SANDBOX else "",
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
        sandbox_lost_at=lost_at or None,
        request=request,
        names_pools=fixed or pools,
        names_families=fixed or bool(annotations.get(_FAMILIES)),
        manager=_MANAGERS.get(owner_kind, Manager.OTHER),
        unready=unready,
        down_since=(down and down.since) or None,
        loss_confirmed=bool(
            lost_at and down and not endpoint_in_etcd and (down.after_last_add or not annotated)
        ),
    )


def _down_from_json(meta: _Meta, status: StatusJson) -> _Down | None:
    found = next((c for c in status.conditions or () if c.type in _SANDBOX_CONDITIONS), None)
    if found is None or found.status not in ("False", False):
        return None
    containers = [*(status.container_statuses or ()), *(status.init_container_statuses or ())]
    ran = any(
        c.restart_count or any(state and state.terminated for state in (c.state, c.last_state))
        for c in containers
    )
    runs = any(c.state and c.state.running for c in containers)
    writes = (
        (parse_rfc3339(str(entry.get("time"))), str(entry.get("fieldsV1")))
        for entry in meta.managed_fields or ()
        if entry.get("subresource") == "status"
    )
    since = parse_rfc3339(found.last_transition_time or "")
    return _Down(since, ran and not runs, ran and _is_after_last_add(writes))


def _down_from_protobuf(meta: Any, status: Any) -> _Down | None:
    for found in status.conditions:
        if found.type in _SANDBOX_CONDITIONS:
            break
    else:
        return None
    if found.status != "False":
        return None
    containers = [
        *map(PROTOBUF["Container"].FromString, (*status.containers, *status.init_containers))
    ]
    ran = any(
        c.restarts or c.state.HasField("terminated") or c.last.HasField("terminated")
        for c in containers
    )
    runs = any(c.state.HasField("running") for c in containers)
    writes = (
        (entry.time.seconds, entry.fields.decode(errors="replace"))
        for entry in map(PROTOBUF["Managed"].FromString, meta.managed_fields)
        if entry.subresource == "status"
    )
    return _Down(found.changed.seconds, ran and not runs, ran and _is_after_last_add(writes))


def _is_unready(conditions: Iterable[Any]) -> bool:
    return any(c.type == "Ready" and c.status in ("False", False) for c in conditions)


def pod_from_json(pod: PodJson, *, endpoint_in_etcd: bool = False) -> Pod:
    meta, status = pod.metadata, pod.status or StatusJson()
    return _pod(
        f"{meta.namespace or 'default'}/{meta.name}",
        meta.annotations or {},
        [*{status.ip or "", *[entry.ip for entry in status.ips or ()]}],
        uid=meta.uid or "",
        node=pod.spec.node_name or "",
        phase=status.phase or "",
        host_network=bool(pod.spec.host_network),
        created=parse_rfc3339(meta.creation_timestamp or ""),
        terminating=bool(meta.deletion_timestamp),
        down=_down_from_json(meta, status),
        owner_kind="".join(o.kind for o in meta.owner_references or () if o.controller).encode(
            errors="replace"
        ),
        unready=bool(pod.spec.host_network) and _is_unready(status.conditions or ()),
        endpoint_in_etcd=endpoint_in_etcd,
    )


def pod_from_protobuf(raw: Raw, *, endpoint_in_etcd: bool = False) -> Pod:
    try:
        pod = PROTOBUF["Pod"].FromString(raw)
        meta, spec, status = pod.metadata, pod.spec, pod.status
        # Running off the end of a repeated field costs more than slicing it.
        ips = {status.ip, *[entry.ip for entry in status.ips[:]]}
        return _pod(
            f"{meta.namespace or 'default'}/{required(meta.name)}",
            texts(meta.annotations, ANNOTATIONS),
            [ip.decode(errors="replace") for ip in ips],
            uid=meta.uid.decode(errors="replace"),
            node=spec.node.decode(errors="replace"),
            phase=status.phase,
            host_network=spec.host_network,
            created=meta.created.seconds,
            terminating=meta.HasField("deleted"),
            down=_down_from_protobuf(meta, status),
            owner_kind=b"".join([owner.kind for owner in meta.owners[:] if owner.controller]),
            unready=spec.host_network and _is_unready(status.conditions),
            endpoint_in_etcd=endpoint_in_etcd,
        )
    except DecodeError as error:
        claims = salvage_addresses(bytes(raw).decode("latin-1"))
        return Pod(name="/".join(identify(raw)), unreadable=str(error), claims=claims)
