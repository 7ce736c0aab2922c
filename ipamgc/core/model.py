"""Slim records: all that the rules need to know of each object.

`unreadable` says why an object would not decode. Such an object still exists,
and nothing that depends on it is collected.
"""

import re
from collections.abc import Mapping
from enum import IntEnum, StrEnum
from functools import lru_cache
from typing import NamedTuple

from msgspec import Struct, msgpack

from ipamgc.core.addresses import Address, Span, span_of_cidr
from ipamgc.core.times import NANOSECONDS, parse_allocation_time

_NONE = msgpack.encode([])


@lru_cache(maxsize=256)
def _shared(packed: bytes) -> bytes:
    """One copy for the many objects that have the same keys."""
    return packed


class Labels(Struct, frozen=True, gc=False, array_like=True):
    keys: bytes = _NONE
    values: bytes = _NONE

    @classmethod
    def of(cls, labels: Mapping[str, str]) -> "Labels":
        keys = sorted(labels)
        return cls(_shared(msgpack.encode(keys)), msgpack.encode([labels[key] for key in keys]))

    def as_dict(self) -> dict[str, str]:
        return dict(zip(msgpack.decode(self.keys), msgpack.decode(self.values), strict=True))


class ObjectKind(StrEnum):
    """In the order of listing. IPAM comes first, because a pod exists before its allocation."""

    INFO = "clusterinformations"
    IPAM_CONFIG = "ipamconfigs"
    POOL = "ippools"
    RESERVATION = "ipreservations"
    AFFINITY = "blockaffinities"
    BLOCK = "ipamblocks"
    HANDLE = "ipamhandles"
    NAMESPACE = "namespaces"
    NODE = "nodes"
    POD = "pods"


class Record(Struct, frozen=True, gc=False, array_like=True):
    name: str
    unreadable: str = ""


class Claim(NamedTuple):
    """Someone who says an address is theirs: a pod, or with no pod the Node itself."""

    pod: str
    node: str
    terminating: bool = False
    # The pod's sandbox is down and its claims look left over. They still protect an address.
    stale: bool = False

    @property
    def label(self) -> str:
        return f"pod {self.pod}" if self.pod else f"the tunnel of node {self.node}"


# Characters in all of one object's requests together. A list of 100 pool names fits.
LONGEST_REQUEST = 4096
ASSUMED_VERSION = (3, 32)


class Request(Struct, frozen=True, gc=False, array_like=True):
    """What a pod or namespace asks of Calico: the text of its annotations, as written."""

    ipv4_pools: str = ""
    ipv6_pools: str = ""
    families: str = ""
    addresses: str = ""
    addresses_no_ipam: str = ""
    # The pod's, for an Event.
    uid: str = ""
    # Past LONGEST_REQUEST nothing is kept, so what it asks for is unknown.
    oversized: bool = False


# Stands as `unreadable` for a pod of a namespace that a dump left out.
NOT_IN_DUMP = "the dump has no pods of its namespace"


class Manager(IntEnum):
    """What makes a pod again after it is deleted, by its controlling owner."""

    NONE = 0
    DEPLOYMENT = 1
    STATEFULSET = 2
    DAEMONSET = 3
    VM = 4
    OTHER = 5


class Pod(Record, frozen=True):
    """`name` is namespace/name. Addresses are sorted."""

    node: str = ""
    finished: bool = False
    host_network: bool = False
    mirror: bool = False
    terminating: bool = False
    created: int | None = None
    sandbox: str = ""
    claims: tuple[Address, ...] = ()
    # Of the claims, those in the status, which only the kubelet writes, and in Calico's annotation.
    reported: tuple[Address, ...] = ()
    annotated: tuple[Address, ...] = ()
    running: bool = False
    no_ipam: bool = False
    # PodReadyToStartContainers is False, as it also is through a long image pull.
    sandbox_down: bool = False
    # The sandbox is down and the CNI has blanked its annotation, yet the status has an address.
    stale_status: bool = False
    # When the sandbox went down, if a container ran in it and only annotations name an address.
    sandbox_lost_at: int | None = None
    # Only of a scheduled pod whose status has no address, or a stale one.
    request: Request | None = None
    # Whether its annotations choose its pools, and its families. Fixed addresses choose both.
    names_pools: bool = False
    names_families: bool = False
    manager: Manager = Manager.NONE
    # Only of a pod on the host network, such as calico-node: its Ready condition is False.
    unready: bool = False
    # When the sandbox went down, by the node's clock.
    down_since: int | None = None
    # Something besides the node's clock shows that no sandbox was made after `sandbox_lost_at`.
    loss_confirmed: bool = False

    @property
    def waiting(self) -> bool:
        return self.request is not None

    @property
    def claim(self) -> Claim:
        stale = self.stale_status or self.sandbox_lost_at is not None
        return Claim(self.name, self.node, self.terminating, stale)

    @property
    def namespace(self) -> str:
        return namespace_of(self.name)


def namespace_of(name: str) -> str:
    return name.partition("/")[0]


class Node(Record, frozen=True):
    migrating_from_flannel: bool = False
    claims: tuple[Address, ...] = ()
    ready: bool = False
    schedulable: bool = True
    windows: bool = False
    labels: Labels = Labels()
    # spec.podCIDRs, which host-local allocates from and Calico's IPAM ignores.
    pod_cidrs: tuple[str, ...] = ()
    # Each claim, and the type that Calico books it under.
    tunnels: tuple[tuple[Address, str], ...] = ()
    # Why this cluster cannot vouch for a host in Calico's own etcd. Nothing of its is touched.
    foreign: str = ""
    created: int | None = None
    # Its Ready condition is not True, and no taint declares it dead.
    unreachable: bool = False
    # A taint says that the machine is off.
    fenced: bool = False
    # Differs after the Node is made anew, and after each change of its readiness.
    epoch: int = 0
    # The machine's own.
    addresses: tuple[Address, ...] = ()
    # calico-node has started on it.
    runs_calico: bool = False
    # Flannel or a virtual kubelet gives its pods their addresses.
    other_network: bool = False
    # On Calico's own etcd, it has no Calico Node.
    unregistered: bool = False


class Heartbeat(NamedTuple):
    """A node's Lease."""

    # Unix seconds, by the node's clock.
    renewed: float
    duration: float


class Namespace(Record, frozen=True):
    labels: Labels = Labels()
    request: Request = Request()


class Owner(IntEnum):
    POD = 0
    TUNNEL = 1
    VM = 2
    LOAD_BALANCER = 3
    WINDOWS = 4
    COOLDOWN = 5
    UNKNOWN = 6

    @property
    def label(self) -> str:
        return self.name.lower().replace("_", "-")


class Allocation(Struct, frozen=True, gc=False, array_like=True):
    ordinal: int
    owner: Owner
    handle: str = ""
    pod: str = ""
    node: str = ""
    timestamp: str = ""
    sequence: int = 0
    vm: str = ""
    released_at: int | None = None
    # Set where the datastore keeps the handle under another name than its ID.
    stored_as: str = ""
    # A LoadBalancer's namespace/name.
    service: str = ""
    # The other pod of a VM's live migration.
    alternate_pod: str = ""

    @property
    def handle_name(self) -> str:
        return self.stored_as or self.handle

    @property
    def booked_at(self) -> int | None:
        """Unix seconds, by the clock of the node that booked it."""
        nanoseconds = parse_allocation_time(self.timestamp)
        return nanoseconds and nanoseconds // NANOSECONDS

    @property
    def sandbox(self) -> str:
        """The container ID that ends the handle. The legacy namespace.pod form has none."""
        if self.handle == self.pod.replace("/", "."):
            return ""
        return self.handle.rpartition(".")[2]


class Block(Record, frozen=True):
    """`problem` is set when the block is malformed or overlaps another."""

    cidr: str = ""
    affinity: str = ""
    allocations: tuple[Allocation, ...] = ()
    deleted: bool = False
    version: str = ""
    problem: str = ""
    # Of a malformed block, the names of all handles in its attributes, used by an ordinal or not.
    loose_handles: tuple[str, ...] = ()
    # Unix seconds at which its node claimed it. Calico records that from 3.31.
    claimed_at: int | None = None
    # Its problem is that it overlaps another.
    overlaps: bool = False

    @property
    def span(self) -> Span | None:
        return span_of_cidr(self.cidr)

    @property
    def host(self) -> str:
        """The node that this block is affine to, if any."""
        kind, _, name = self.affinity.partition(":")
        return name if kind == "host" else ""

    @property
    def handle_names(self) -> set[str]:
        return {*self.loose_handles, *[a.stored_as or a.handle for a in self.allocations]} - {""}

    @property
    def mentions(self) -> list[tuple[ObjectKind, str]]:
        """The handles, pods and nodes that it names."""
        named = {
            ObjectKind.HANDLE: self.handle_names,
            ObjectKind.POD: {a.pod for a in self.allocations},
            ObjectKind.NODE: {self.host, *[a.node for a in self.allocations]},
        }
        return [(kind, name) for kind, names in named.items() for name in names if name]


class BlockUse(NamedTuple):
    """A block's counts, which are always at hand."""

    name: str
    span: Span | None
    host: str
    # Allocations by the node that they name; "" for those that name none.
    by_node: dict[str, int]
    # A tombstone, or malformed.
    irregular: bool = False


class Handle(Record, frozen=True):
    blocks: tuple[str, ...] = ()
    deleted: bool = False
    version: str = ""


class Affinity(Record, frozen=True):
    node: str = ""
    cidr: str = ""
    state: str = ""
    deleted: bool = False
    version: str = ""
    virtual: bool = False


class Pool(Record, frozen=True):
    cidr: str = ""
    span: Span | None = None
    addresses_per_block: int = 64
    disabled: bool = False
    deleting: bool = False
    # False only where its Allocatable condition says so.
    allocatable: bool = True
    # blockSize, or its default. A block may be wider than the pool, unlike `addresses_per_block`.
    block_size: int = 26
    allowed_uses: tuple[str, ...] = ("Workload", "Tunnel")
    # assignmentMode is Manual.
    manual: bool = False
    node_selector: str = ""
    namespace_selector: str = ""
    # The type of tunnel address that its encapsulation needs on each node, if it has one.
    tunnel: str = ""
    # The Tigera operator undoes any change that is not made in its Installation.
    operator_managed: bool = False

    @property
    def retired(self) -> bool:
        return self.disabled or self.deleting

    @property
    def gives_unasked(self) -> bool:
        """False for the usual ways of keeping Calico from allocating in a pool by itself."""
        return not (self.retired or self.manual or self.node_selector.replace(" ", "") == "!all()")


class Reservation(Record, frozen=True):
    spans: tuple[Span, ...] = ()
    # The first entry that Calico's plugin cannot parse. It then fails each search for an address.
    invalid_entry: str = ""


class IpamConfig(Record, frozen=True):
    """The defaults are Calico's, which hold when the object is absent."""

    strict_affinity: bool = False
    auto_allocate_blocks: bool = True
    block_limit: int = 20
    cooldown_seconds: int = 0


class Installation(NamedTuple):
    """What is read now and then, and never watched. Each object may be absent or closed to us."""

    # Calico's installation says that pods get their addresses elsewhere.
    host_local: bool = False
    service_cidrs: tuple[str, ...] = ()


class ClusterInfo(Record, frozen=True):
    locked: bool = False
    kubernetes_datastore: bool = True
    calico_version: str = ""
    guid: str = ""
    canal: bool = False


class Features:
    """What the cluster's version of Calico does. Where it does not say, ASSUMED_VERSION holds."""

    def __init__(self, info: ClusterInfo | None) -> None:
        match = re.match(r"v?(\d{1,4})\.(\d{1,4})", info.calico_version if info else "")
        release = (int(match[1]), int(match[2])) if match else ASSUMED_VERSION
        self.version_known = bool(match)
        self.assignment_mode = self.ip_families = release >= (3, 30)
        self.namespace_selector = self.skips_deleting_pools = release >= (3, 31)
        self.allocatable_condition = self.reclaims_empty_blocks = release >= (3, 32)
        self.vm_handles = release >= (3, 32)
        self.cooldown = self.checks_use_of_fixed_address = release >= (3, 33)
