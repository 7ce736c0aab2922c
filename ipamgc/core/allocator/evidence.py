"""What existing bookings show of the things that the model cannot read."""

import heapq
import re
from collections.abc import Collection, Iterator
from functools import cached_property

from ipamgc.core.allocator.capacity import Stock
from ipamgc.core.allocator.requests import family_of
from ipamgc.core.model import Allocation, Owner, Pod, namespace_of
from ipamgc.core.view import Lookups

# The plugin gives up after 90 seconds, and takes 30 more to undo its work.
ADD_SECONDS = 120

_SAMPLED_BLOCKS = 16


class Evidence:
    def __init__(self, stock: Stock) -> None:
        self._stock, self._pools, self._cluster = stock, stock.eligibility, stock.cluster
        self._dropped: dict[int, bool] = {}

    @cached_property
    def asked_for(self) -> list[int]:
        """The families that the nodes' CNI file asks for, going by what pods were given."""
        held = [family for family in (4, 6) if any(self._given_unasked(family))]
        offered = [family for family in (4, 6) if self._pools.for_pods[family]]
        present = [family for family in (4, 6) if self._pools.of_family[family]]
        # The plugin's default is IPv4 alone.
        return held or (offered or present or [4])[:1]

    @cached_property
    def families(self) -> list[int]:
        """Those that it may ask for."""
        return [f for f in (4, 6) if f in self.asked_for or self._pools.for_pods[f]]

    def is_dropped(self, family: int) -> bool:
        """Whether a pod has started without this family, well after the last that was given it."""
        if family not in self._dropped:
            last = max((a.booked_at or 0 for a in self._given_unasked(family)), default=0)
            later = (
                self._cluster.pod(allocation.pod)
                for allocation in self._given_unasked(4 if family == 6 else 6)
                if last and (allocation.booked_at or 0) > last + ADD_SECONDS
            )
            self._dropped[family] = any(
                pod and pod.claims and family not in map(family_of, pod.claims) for pod in later
            )
        return self._dropped[family]

    def _given_unasked(self, family: int) -> Iterator[Allocation]:
        """A sample of this family's bookings for pods that chose no family."""
        rooms = self._stock.rooms
        names = (name for name, room in rooms.items() if room.span.family == family)
        fullest = heapq.nlargest(_SAMPLED_BLOCKS, names, key=lambda name: rooms[name].on_nodes)
        for block in filter(None, map(self._cluster.block, fullest)):
            for allocation in block.allocations:
                if allocation.owner is Owner.POD and not self._chose_families(allocation.pod):
                    yield allocation

    def _chose_families(self, name: str) -> bool:
        pod, namespace = self._cluster.pod(name), self._cluster.namespace(namespace_of(name))
        return bool((pod and pod.names_families) or (namespace and namespace.request.families))

    def pods_name_pools(self, node: str, family: int, eligible: Collection[str]) -> bool:
        """Whether a pod on the node got its address by naming a pool that it is not offered."""
        if not (others := set(self._pools.for_pods[family]).difference(eligible)):
            return False
        for block in filter(None, map(self._cluster.block, self._cluster.blocks_with_node(node))):
            if (pool := self._stock.pools.around(block.span)) and pool.name in others:
                pods = (self._cluster.pod(a.pod) for a in block.allocations if a.node == node)
                if any(pod and pod.names_pools for pod in pods):
                    return True
        return False

    def is_being_added(self, pod: Pod) -> bool:
        """Whether Calico has just booked for the pod's only sandbox, and has yet to say so."""
        own = [booking.allocation for booking in Lookups(self._cluster).pod_bookings(pod.name)]
        since = max(pod.created or 0, self._stock.now - ADD_SECONDS)
        return len({allocation.handle for allocation in own}) == 1 and all(
            a.node == pod.node and (a.booked_at or 0) >= since for a in own
        )

    def may_reuse_a_vms_address(self, pod: Pod) -> bool:
        """KubeVirt names a VM's pod virt-launcher-VM-SUFFIX, and Calico keeps the VM's address."""
        launcher = re.fullmatch(r"(.+)/virt-launcher-(.+)-\w+", pod.name)
        handle = launcher and f"k8s-pod-network.vmi.{launcher[1]}.{launcher[2]}"
        return bool(handle and self._cluster.handle(handle))
