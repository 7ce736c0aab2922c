"""What the model reads of a cluster, and what the cluster's version of Calico does."""

import re
from collections.abc import Collection, Iterable
from typing import NamedTuple, Protocol

from ipamgc.core.addresses import Span
from ipamgc.core.model import (
    Affinity,
    ClusterInfo,
    IpamConfig,
    Namespace,
    Reservation,
    calico_version,
)
from ipamgc.core.view import Index, View


class BlockUse(NamedTuple):
    name: str
    span: Span | None
    host: str
    # Allocations by the node that they name; "" for those that name none.
    by_node: dict[str, int]
    # A tombstone, or malformed.
    irregular: bool = False


class Cluster(View, Index, Protocol):
    @property
    def ipam_config(self) -> IpamConfig: ...

    def reservations(self) -> Collection[Reservation]: ...

    def affinities(self) -> Iterable[Affinity]: ...

    def block_uses(self) -> Iterable[BlockUse]: ...

    def namespace(self, name: str) -> Namespace | None: ...

    def namespaces(self) -> Iterable[Namespace] | None:
        """None when they cannot be seen."""


class Features:
    def __init__(self, info: ClusterInfo | None) -> None:
        release = calico_version(info)
        self.version_known = bool(info and re.match(r"v?\d+\.\d", info.calico_version))
        self.assignment_mode = self.ip_families = release >= (3, 30)
        self.namespace_selector = self.skips_deleting_pools = release >= (3, 31)
        self.allocatable_condition = self.reclaims_empty_blocks = release >= (3, 32)
        self.cooldown = self.checks_use_of_fixed_address = release >= (3, 33)
