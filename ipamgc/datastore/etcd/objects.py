"""Calico's values in etcd, to the form of its CRDs with Kubernetes' node names, and back."""

import re
from collections.abc import Callable
from typing import Any

import msgspec
from msgspec.structs import replace

from ipamgc.core.edits import Spec
from ipamgc.core.model import ClusterInfo, ObjectKind
from ipamgc.datastore import kubernetes
from ipamgc.datastore.decoders.codecs import CODECS
from ipamgc.datastore.etcd import keys
from ipamgc.datastore.etcd.nodes import Hosts
from ipamgc.datastore.etcd.wire import Entry, EtcdError, Fault
from ipamgc.kube.client import Body

Rename = Callable[[str], str]

_WHOLE_OBJECTS = (ObjectKind.INFO, ObjectKind.POOL, ObjectKind.RESERVATION)
_TUNNEL_HANDLE = re.compile(r"((?:ipip|(?:vxlan|wireguard)(?:-v6)?)-tunnel-addr-)(.+)")
_CLAIM_TIME, _CLAIM_TIME_IN_ETCD = "affinityClaimTime", "affinity_claim_time"


def _renamed_affinity(affinity: Any, rename: Rename) -> Any:
    is_hosts = isinstance(affinity, str) and affinity.startswith("host:")
    return "host:" + rename(affinity.removeprefix("host:")) if is_hosts else affinity


def _renamed_attribute(attribute: Any, rename: Rename) -> Any:
    if not isinstance(attribute, dict):
        return attribute
    # The API server drops nulls, so nothing that reads a spec expects one.
    attribute = {key: value for key, value in attribute.items() if value is not None}
    for key in ("secondary", "alternateOwnerAttrs"):
        match attribute.get(key):
            case {"node": str(node)} as named if node:
                attribute = {**attribute, key: {**named, "node": rename(node)}}
    return attribute


def _block_spec(value: Spec, rename: Rename) -> Spec:
    spec = {_CLAIM_TIME if k == _CLAIM_TIME_IN_ETCD else k: v for k, v in value.items()}
    # The oldest blocks name their node in another field, and are no less its own.
    old_form = value.get("hostAffinity") and f"host:{value['hostAffinity']}"
    spec["affinity"] = _renamed_affinity(value.get("affinity") or old_form or None, rename)
    spec["unallocated"] = value.get("unallocated") or []
    spec["sequenceNumberForAllocation"] = value.get("sequenceNumberForAllocation") or {}
    attributes = value.get("attributes") or []
    if isinstance(attributes, list):
        spec["attributes"] = [_renamed_attribute(each, rename) for each in attributes]
    return spec


def _spec(kind: ObjectKind, name: str, value: Spec, rename: Rename) -> Spec:
    if kind is ObjectKind.BLOCK:
        return _block_spec(value, rename)
    if kind is ObjectKind.HANDLE:
        return {**value, "handleID": name}
    if kind is ObjectKind.AFFINITY:
        kind_of_owner, owner, cidr = name.split("/", 2)
        node = rename(owner) if kind_of_owner == "host" else owner
        return {**value, "type": kind_of_owner, "node": node, "cidr": cidr}
    # False is left out, though the default without this key is true.
    return {
        **value,
        "strictAffinity": value.get("strict_affinity", False),
        "autoAllocateBlocks": value.get("auto_allocate_blocks", False),
    }


def read_value(entry: Entry) -> Spec | None:
    try:
        return msgspec.json.decode(entry.value, type=Spec)
    except (ValueError, RecursionError):
        return None


def body_of(kind: ObjectKind, name: str, entry: Entry, rename: Rename) -> Body:
    """A value that is no JSON object gets no spec, and so decodes as unreadable."""
    resource, value = kubernetes.V1.resources[kind], read_value(entry)
    if kind is ObjectKind.AFFINITY and not entry.value:
        value = {}  # As the oldest were written.
    body = resource.body(metadata={"name": name, "resourceVersion": str(entry.mod_revision)})
    if value is None or keys.key_of(kind, name) != entry.key:
        return body
    if kind in _WHOLE_OBJECTS:
        return value | body
    spec = _spec(kind, name, value, rename)
    return body | {"spec": spec | {"exactHandles": True} if kind is ObjectKind.BLOCK else spec}


def record_of(kind: ObjectKind, body: Body) -> Any:
    record = CODECS[kind].from_body(body)
    # That flag asks whether this is where Calico keeps its data, and it is.
    return replace(record, kubernetes_datastore=True) if isinstance(record, ClusterInfo) else record


def stored_handle_id(handle_id: str, hosts: Hosts) -> str:
    """A tunnel's handle ends in its node's name. One that has Calico's already is left so."""
    found = _TUNNEL_HANDLE.fullmatch(handle_id)
    if not found or found[2] in hosts.records:
        return handle_id
    named = hosts.find(found[2])
    return found[1] + named[0].name if len(named) == 1 else handle_id


def value_of(kind: ObjectKind, spec: Spec, old: Spec, shown: Spec, hosts: Hosts) -> Spec:
    """What to store for an edited spec. `old` is the value that was read, and `shown` its spec.

    Names do not translate one to one, so what the edit left alone is put back as it was read.
    """
    if kind is not ObjectKind.BLOCK:
        in_the_key = ("handleID",) if kind is ObjectKind.HANDLE else ("type", "node", "cidr")
        kept = {key: value for key, value in spec.items() if key not in in_the_key}
        return kept | {"deleted": spec.get("deleted") in (True, "true")}
    value = {_CLAIM_TIME_IN_ETCD if k == _CLAIM_TIME else k: v for k, v in spec.items()}
    if "strictAffinity" not in old:
        value.pop("strictAffinity", None)
    if spec.get("affinity") == shown.get("affinity"):
        value["affinity"] = old.get("affinity")
    else:
        value["affinity"] = _renamed_affinity(spec.get("affinity"), hosts.name_of)
    encode = msgspec.json.encode
    as_read = dict(
        zip(map(encode, shown.get("attributes", ())), old.get("attributes") or (), strict=True)
    )
    value["attributes"] = [
        as_read[text]
        if (text := encode(attribute)) in as_read
        else _new_attribute(attribute, hosts)
        for attribute in spec["attributes"]
    ]
    return value


def _new_attribute(attribute: Spec, hosts: Hosts) -> Spec:
    stored: Spec = _renamed_attribute(attribute, hosts.name_of)
    found = _TUNNEL_HANDLE.fullmatch(attribute.get("handle_id") or "")
    if found and found[2] == (attribute.get("secondary") or {}).get("node"):
        stored["handle_id"] = found[1] + stored["secondary"]["node"]
        if stored["handle_id"] != stored_handle_id(found[0], hosts):
            raise EtcdError(f"node {found[2]} has another Calico Node's name", Fault.REFUSED)
    return stored
