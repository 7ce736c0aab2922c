"""Calico's objects, in either API group, into slim records."""

import re
from sys import intern
from typing import Generic, TypeVar

from msgspec import Struct, field

from ipamgc.core import model
from ipamgc.core.addresses import parse_cidr, parse_go_network
from ipamgc.core.model import Owner
from ipamgc.core.times import parse_rfc3339
from ipamgc.datastore.decoders.metadata import Condition
from ipamgc.datastore.decoders.nodes import TUNNELS

Spec = TypeVar("Spec")


class Meta(Struct, gc=False, rename="camel"):
    name: str
    uid: str = ""
    resource_version: str | int = ""
    deletion_timestamp: str | None = None

    @property
    def version(self) -> str:
        """The start of the UID tells apart objects that have one version, after a restore."""
        return f"{self.resource_version}.{self.uid[:8]}"


class Object(Struct, Generic[Spec], gc=False):
    metadata: Meta
    spec: Spec


class HandleSpec(Struct, gc=False):
    block: dict[str, int] | None = None
    deleted: bool | None = None


class AffinitySpec(Struct, gc=False):
    cidr: str
    node: str
    state: str | None = None
    type: str | None = None
    # A string in crd.projectcalico.org/v1, a bool in projectcalico.org/v3.
    deleted: str | bool | None = None


class PoolSpec(Struct, gc=False, rename="camel"):
    cidr: str
    block_size: int | None = None
    disabled: bool | None = None
    allowed_uses: list[str] | None = None
    assignment_mode: str | None = None
    node_selector: str | None = None
    namespace_selector: str | None = None
    ipip_mode: str | None = None
    vxlan_mode: str | None = None


class _PoolStatus(Struct, gc=False):
    conditions: list[Condition] | None = None


class _PoolLabels(Struct, gc=False):
    managed_by: str = field(default="", name="app.kubernetes.io/managed-by")


class _PoolMeta(Meta, gc=False):
    labels: _PoolLabels | None = None


class PoolObject(Struct, gc=False):
    metadata: _PoolMeta
    spec: PoolSpec
    status: _PoolStatus | None = None


class ReservationSpec(Struct, gc=False):
    reservedCIDRs: list[str] | None = None


class ConfigSpec(Struct, gc=False, rename="camel"):
    strict_affinity: bool = False
    auto_allocate_blocks: bool = True
    max_blocks_per_host: int | None = None
    ip_cooldown_seconds: int | None = None


class InfoSpec(Struct, gc=False, rename="camel"):
    datastore_ready: bool | None = None
    cluster_type: str | None = None
    calico_version: str | None = None
    clusterGUID: str | None = None


def handle(found: Object[HandleSpec]) -> model.Handle:
    meta, spec = found.metadata, found.spec
    return model.Handle(meta.name, "", tuple(spec.block or ()), bool(spec.deleted), meta.version)


def affinity(found: Object[AffinitySpec]) -> model.Affinity:
    spec = found.spec
    parse_cidr(spec.cidr)
    return model.Affinity(
        name=found.metadata.name,
        node=intern(spec.node),
        cidr=intern(spec.cidr),
        state=intern(spec.state or "confirmed"),
        deleted=spec.deleted in (True, "true"),
        version=found.metadata.version,
        virtual=spec.type == "virtual",
    )


def pool(found: PoolObject) -> model.Pool:
    spec, conditions = found.spec, (found.status and found.status.conditions) or ()
    span = parse_cidr(spec.cidr, strict=False)
    bits = 32 if span.family == 4 else 128
    prefix = spec.block_size or bits - 6
    if not 0 < prefix <= bits:
        raise ValueError(f"blockSize {prefix} does not fit {spec.cidr}")
    return model.Pool(
        name=found.metadata.name,
        cidr=spec.cidr,
        span=span,
        addresses_per_block=min(span.size, 1 << (bits - prefix)),
        disabled=bool(spec.disabled),
        deleting=bool(found.metadata.deletion_timestamp),
        allocatable=not any(
            c.type == "Allocatable" and c.status in ("False", False) for c in conditions
        ),
        block_size=prefix,
        allowed_uses=tuple(spec.allowed_uses or model.Pool("").allowed_uses),
        manual=(spec.assignment_mode or "Automatic") != "Automatic",
        node_selector=spec.node_selector or "",
        namespace_selector=spec.namespace_selector or "",
        tunnel=_tunnel_type(spec, span.family),
        operator_managed=(found.metadata.labels or _PoolLabels()).managed_by == "tigera-operator",
    )


def _tunnel_type(spec: PoolSpec, family: int) -> str:
    if spec.vxlan_mode in ("Always", "CrossSubnet"):
        return "vxlanTunnelAddress" if family == 4 else "vxlanV6TunnelAddress"
    return "ipipTunnelAddress" * (family == 4 and spec.ipip_mode in ("Always", "CrossSubnet"))


def reservation(found: Object[ReservationSpec]) -> model.Reservation:
    spans = {e: parse_go_network(e.strip()) for e in found.spec.reservedCIDRs or () if e.strip()}
    return model.Reservation(
        name=found.metadata.name,
        spans=tuple(filter(None, spans.values())),
        invalid_entry=next((entry for entry, span in spans.items() if not span), ""),
    )


def config(found: Object[ConfigSpec]) -> model.IpamConfig:
    spec = found.spec
    return model.IpamConfig(
        name=found.metadata.name,
        strict_affinity=spec.strict_affinity,
        auto_allocate_blocks=spec.auto_allocate_blocks,
        block_limit=spec.max_blocks_per_host or model.IpamConfig("").block_limit,
        cooldown_seconds=spec.ip_cooldown_seconds or 0,
    )


def info(found: Object[InfoSpec]) -> model.ClusterInfo:
    spec = found.spec
    return model.ClusterInfo(
        name=found.metadata.name,
        locked=spec.datastore_ready is False,
        kubernetes_datastore=not spec.cluster_type or "kdd" in spec.cluster_type.split(","),
        calico_version=spec.calico_version or "",
        guid=spec.clusterGUID or "",
        canal="canal" in (spec.cluster_type or "").split(","),
    )


_TUNNEL_TYPES = frozenset(TUNNELS.values())
_WINDOWS_HANDLE = "windows-reserved-ipam-handle"
# Each place where `<network>.vmi.<namespace>.<name>` could divide. A hashed name starts with "_".
_VM_HANDLE = re.compile(r"(?<=.)(?=\.vmi\.([a-z0-9][a-z0-9-]*)\.([a-z0-9][a-z0-9.-]*)\Z)")
_LONGEST_VM_HANDLE = 128


class _Attribute(Struct, gc=False):
    handle_id: str | None = None
    secondary: dict[str, str] | None = None
    alternateOwnerAttrs: dict[str, str] | None = None
    releasedAt: str | None = None


class BlockSpec(Struct, gc=False, rename="camel"):
    cidr: str
    allocations: list[int | None] | None = None
    unallocated: list[int] | None = None
    attributes: list[_Attribute] | None = None
    affinity: str | None = None
    affinity_claim_time: str | None = None
    deleted: bool | None = None
    # A dump that went through an old jq has floats here. The API server never sends one.
    sequence_number_for_allocation: dict[str, int | float] | None = None
    # Ours: the block is from Calico's etcd, whose keys keep a handle's case.
    exact_handles: bool = False


def _handle_id(attribute: _Attribute) -> str:
    # A migration from host-local left "\r\neth0" on the end of some.
    return (attribute.handle_id or "").partition("\r")[0]


def _vm_name(attributes: dict[str, str]) -> str:
    namespace, name = attributes.get("namespace"), attributes.get("vmi-name")
    return f"{namespace}/{name}" if namespace and name else ""


def _vm_in_handle(handle: str) -> str:
    """A stopped VM's allocation has no attributes, and only its handle says whose it is."""
    readings = _VM_HANDLE.findall(handle) if len(handle) <= _LONGEST_VM_HANDLE else []
    return "/".join(readings[0]) if len(readings) == 1 else ""


def _allocation(
    ordinal: int, attribute: _Attribute, sequence: int, *, exact: bool
) -> model.Allocation:
    handle, named = _handle_id(attribute), attribute.secondary or {}
    alternate = attribute.alternateOwnerAttrs
    namespace, name = named.get("namespace"), named.get("pod")
    node, declared = named.get("node", ""), named.get("type")
    pod = f"{namespace}/{name}" if namespace and name else ""
    vm, service, other, released_at, lowered = "", "", "", None, handle.lower()
    if attribute.releasedAt:
        owner, released_at = Owner.COOLDOWN, parse_rfc3339(attribute.releasedAt)
    elif declared in _TUNNEL_TYPES and node:
        owner = Owner.TUNNEL
    elif ".vmi." in handle or "vmi-name" in named or alternate:
        owner, vm = Owner.VM, _vm_name(named) or _vm_name(alternate or {})
        if not named and not alternate:
            vm = _vm_in_handle(handle)
        elif alternate and "pod" in alternate:
            other = f"{alternate.get('namespace', '')}/{alternate['pod']}"
    elif declared == "LoadBalancer":
        owner = Owner.LOAD_BALANCER
        service = f"{namespace}/{named['service']}" if namespace and "service" in named else ""
    elif lowered == _WINDOWS_HANDLE:
        owner = Owner.WINDOWS
    else:
        owner = Owner.POD if handle and pod and not declared else Owner.UNKNOWN
    timestamp = named.get("timestamp", "")
    # Kubernetes names are in lower case.
    stored_as = "" if exact or lowered == handle else lowered
    return model.Allocation(
        ordinal,
        owner,
        handle,
        pod,
        node,
        timestamp,
        sequence,
        vm,
        released_at,
        stored_as,
        service,
        other,
    )


def _malformation(spec: BlockSpec) -> str:
    try:
        size = parse_cidr(spec.cidr).size
    except ValueError:
        return "its CIDR is unreadable"
    slots, attributes = spec.allocations or [], len(spec.attributes or ())
    if len(slots) != size:
        return f"it has {len(slots)} allocation slots for {size} addresses"
    used = [index for index in slots if index is not None]
    if used and not 0 <= min(used) <= max(used) < attributes:
        return "an allocation points outside its attributes"
    if sorted(spec.unallocated or ()) != [o for o, index in enumerate(slots) if index is None]:
        return "its allocated and unallocated ordinals do not add up to the block"
    return ""


def block(found: Object[BlockSpec]) -> model.Block:
    spec = found.spec
    attributes, stamps = spec.attributes or [], spec.sequence_number_for_allocation or {}
    problem = _malformation(spec)
    loose = map(_handle_id, attributes if problem else ())
    allocations = [
        _allocation(
            ordinal,
            attributes[index] if 0 <= index < len(attributes) else _Attribute(),
            int(stamps.get(str(ordinal), 0)) % 2**64,
            exact=spec.exact_handles,
        )
        for ordinal, index in enumerate(spec.allocations or ())
        if index is not None
    ]
    return model.Block(
        name=found.metadata.name,
        cidr=spec.cidr,
        affinity=spec.affinity or "",
        allocations=tuple(allocations),
        deleted=bool(spec.deleted),
        version=found.metadata.version,
        problem=problem,
        loose_handles=tuple(loose if spec.exact_handles else map(str.lower, loose)),
        claimed_at=parse_rfc3339(spec.affinity_claim_time or ""),
    )
