"""Where Calico keeps each kind of object, and the name that each key goes by in our records."""

import re

from ipamgc.core.addresses import block_name
from ipamgc.core.model import ObjectKind
from ipamgc.datastore.etcd.wire import Range

_IPAM = "/calico/ipam/v2/"
_RESOURCES = "/calico/resources/v3/projectcalico.org/"
_CONFIG = f"{_IPAM}config"
NODES = f"{_RESOURCES}nodes/"
CONTROLLERS_CONFIG = f"{_RESOURCES}kubecontrollersconfigurations/default"
_ENDPOINTS = f"{_RESOURCES}workloadendpoints/"
ENDPOINTS = Range.under(_ENDPOINTS)
_PREFIXES = {
    ObjectKind.INFO: f"{_RESOURCES}clusterinformations/",
    ObjectKind.POOL: f"{_RESOURCES}ippools/",
    ObjectKind.RESERVATION: f"{_RESOURCES}ipreservations/",
    ObjectKind.HANDLE: f"{_IPAM}handle/",
}
RANGES = {
    **{kind: Range.under(prefix) for kind, prefix in _PREFIXES.items()},
    ObjectKind.IPAM_CONFIG: Range(_CONFIG.encode()),
    # Calico has nothing between these two.
    ObjectKind.AFFINITY: Range(f"{_IPAM}host/".encode(), Range.under(f"{_IPAM}virtual/").range_end),
    ObjectKind.BLOCK: Range.under(f"{_IPAM}assignment/"),
}

_BLOCK = re.compile(rf"{_IPAM}assignment/ipv./block/([^/]+)")
_AFFINITY = re.compile(rf"{_IPAM}(host|virtual)/([^/]+)/ipv./block/([^/]+)")
_IPV4_NAME = re.compile(r"\d+-\d+-\d+-\d+")
# A dash inside a part of an endpoint's name is doubled.
_BETWEEN_PARTS = re.compile(r"(?<!-)-(?!-)")


def name_of(kind: ObjectKind, key: str) -> str | None:
    """None for a key that Calico would not take for such an object."""
    if kind is ObjectKind.IPAM_CONFIG:
        return "default"
    if kind is ObjectKind.BLOCK:
        found = _BLOCK.fullmatch(key)
        return block_name(found[1]) if found else None
    if kind is ObjectKind.AFFINITY:
        found = _AFFINITY.fullmatch(key)
        return f"{found[1]}/{found[2]}/{found[3].replace('-', '/', 1)}" if found else None
    name = key.removeprefix(_PREFIXES[kind])
    return name if name and "/" not in name else None


def key_of(kind: ObjectKind, name: str) -> str:
    if kind is ObjectKind.IPAM_CONFIG:
        return _CONFIG
    if kind is ObjectKind.BLOCK:
        address, _, length = name.rpartition("-")
        separator = "." if _IPV4_NAME.fullmatch(address) else ":"
        return f"{_IPAM}assignment/{_place(address.replace('-', separator), length)}"
    if kind is ObjectKind.AFFINITY:
        kind_of_owner, owner, address, length = [*name.split("/", 3), "", "", ""][:4]
        return f"{_IPAM}{kind_of_owner}/{owner}/{_place(address, length)}"
    return _PREFIXES[kind] + name


def _place(address: str, length: str) -> str:
    return f"ipv{6 if ':' in address else 4}/block/{address}-{length}"


def endpoint_name(key: str) -> str | None:
    """Its pod, Calico's name for the node, and the interface. None if it is of no pod."""
    namespace, _, name = key.removeprefix(_ENDPOINTS).partition("/")
    match [part.replace("--", "-") for part in _BETWEEN_PARTS.split(name)]:
        case [host, "k8s", pod, interface]:
            return f"{namespace}/{pod} {host} {interface}"
        case _:
            return None


def endpoints_of(pod: str, host: str) -> Range:
    namespace, _, name = pod.partition("/")
    parts = "-k8s-".join(part.replace("-", "--") for part in (host, name))
    return Range.under(f"{_ENDPOINTS}{namespace}/{parts}-")
