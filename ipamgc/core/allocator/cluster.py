"""What the model reads of a cluster, and what the cluster's version of Calico does."""

import re
from collections.abc import Collection, Iterable
from typing import NamedTuple, Protocol

from ipamgc.core.addresses import Span
from ipamgc.core.model import Affinity, ClusterInfo, IpamConfig, Namespace, Reservation
from ipamgc.core.pools import Pools
from ipamgc.core.view import View

ASSUMED_VERSION = (3, 32)


class BlockUse(NamedTuple):
    name: str
    span: Span | None
    host: str
    # Allocations by the node that they name; "" for those that name none.
    by_node: dict[str, int]
    # A tombstone, or malformed.
    irregular: bool = False


class Cluster(View, Protocol):
    @property
    def ipam_config(self) -> IpamConfig: ...

    @property
    def info(self) -> ClusterInfo | None: ...

    @property
    def unseen(self) -> Collection[str]:
        """The plural of each kind that a dump or a Role keeps from us."""

    def pools(self) -> Pools: ...

    def reservations(self) -> Collection[Reservation]: ...

    def affinities(self) -> Iterable[Affinity]: ...

    def block_uses(self) -> Iterable[BlockUse]: ...

    def namespace(self, name: str) -> Namespace | None: ...

    def namespaces(self) -> Iterable[Namespace] | None:
        """None when they cannot be seen."""


class Features:
    def __init__(self, version: str) -> None:
        match = re.match(r"v?(\d{1,4})\.(\d{1,4})", version)
        release = (int(match[1]), int(match[2])) if match else ASSUMED_VERSION
        self.version_known = bool(match)
        self.assignment_mode = self.ip_families = release >= (3, 30)
        self.namespace_selector = self.skips_deleting_pools = release >= (3, 31)
        self.allocatable_condition = self.reclaims_empty_blocks = release >= (3, 32)
        self.cooldown = self.checks_use_of_fixed_address = release >= (3, 33)
