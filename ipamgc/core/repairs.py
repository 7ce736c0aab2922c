"""Whether a fault may be repaired, and with what booking.

A wrong booking moves a route, so a repair needs more evidence than keeping does. A pod's owner can
write any annotation, so the address must be in the status, which only the kubelet writes.
"""

import hashlib
import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

from ipamgc.core.addresses import Address, Span
from ipamgc.core.catalogue import REPAIRABLE, Kind
from ipamgc.core.faults import holders
from ipamgc.core.findings import Finding
from ipamgc.core.model import (
    Allocation,
    Block,
    Claim,
    Features,
    Manager,
    Node,
    Owner,
    Pod,
    Pool,
)
from ipamgc.core.pools import block_span_at
from ipamgc.core.verdicts import Judge, Outcome
from ipamgc.core.view import Booking, Claims, bookings

_TRUST = "--trust-status, or repair.trustStatus, books it on the kubelet's word"
REFUSALS = {
    "invalid-block": "its block is malformed or overlaps another",
    "block-being-deleted": "Calico has begun to delete its block",
    "outside-pools": "it lies in no pool",
    "block-would-overlap": "the pool's block size has changed, so its block would overlap another",
    "duplicate": "several claim it, and no write can settle that: restart all but one of them",
    "no-holder": "no Node, and no pod that is running and not terminating, holds it",
    "unreadable": "its holder or its handle will not decode",
    "not-running": "its pod is not running, or its sandbox is down",
    "no-ipam": "its pod asked for it with ipAddrsNoIpam, which Calico never books",
    "annotation-only": "only an annotation names it, and the pod's status does not",
    "node-gone": "its pod's Node does not exist",
    "foreign-node": "it involves a host that this cluster cannot vouch for",
    "flannel-node": "its pod's node is still migrating from Flannel",
    "unconfirmed": f"Calico's annotation does not name it, as after an etcd restore; {_TRUST}",
    "bad-sandbox": f"its pod's containerID is missing, malformed or another pod's; {_TRUST}",
    "network-unclear": "its node's handles show several network names: choose one with "
    "--network-name, or repair.networkName",
    "not-ipams": "its pool gives no addresses, and nothing shows that Calico's IPAM gave this one",
    "vm": "its pod runs a KubeVirt VM, whose allocation only Calico can make: restart the VM",
    "taken": "it is booked to another owner, who may yet use it",
}


class RefusedError(Exception):
    """Its message is a key of REFUSALS."""


def require(condition: object, reason: str) -> None:
    if not condition:
        raise RefusedError(reason)


_SANDBOX_ID = re.compile("[0-9a-f]{64}")


@dataclass(frozen=True, kw_only=True)
class RepairOptions:
    network_name: str = ""
    trust_status: bool = False


class NewAllocation(NamedTuple):
    handle: str
    # Its `secondary`. None where the allocation is right, and only its handle is missing.
    owner: dict[str, str] | None


class _WithoutClaims(Judge):
    """Judges as if nobody claimed any address."""

    def claims(self, block: Block) -> Claims:
        return {}


class Repairer:
    """Like the Judge that it asks, it remembers answers, so never keep one."""

    def __init__(
        self, judge: Judge, options: RepairOptions, handle_name: Callable[[str], str]
    ) -> None:
        self._judge, self._view, self._index = judge, judge.view, judge.view.index
        self._options, self._handle_name = options, handle_name
        self._unclaimed = _WithoutClaims(judge.view)
        self._places: dict[str, tuple[Claims, dict[Address, Booking]]] = {}
        self._networks: dict[tuple[str, str], set[str]] = {}

    def refusal(self, finding: Finding) -> str:
        """A key of REFUSALS, or nothing if it may be repaired."""
        try:
            if finding.kind in REPAIRABLE:
                self.repair(finding)
        except RefusedError as refused:
            return str(refused)
        return ""

    def repair(self, finding: Finding) -> NewAllocation:
        address = finding.address or 0
        pool = self._index.pools().around(Span(address, address))
        if pool is None:
            raise RefusedError("outside-pools")
        claims, booked = self._place(finding.name, block_span_at(pool, address))
        booking, block = booked.get(address), self._judge.block(finding.name)
        holder = self._holder(claims.get(address, []), address, booking)
        pod = holder if isinstance(holder, Pod) else None
        name, node = (pod.name, pod.node) if pod else ("", holder.name)
        require((name, node) == (finding.pod, finding.node), "no-holder")
        require(block or self._was_ipams(finding.name, pool, pod, address), "not-ipams")
        for involved in {node, block and block.host, booking and booking.allocation.node}:
            require(not self._judge.is_foreign(involved or ""), "foreign-node")
        if booking and booking.allocation.owner is Owner.COOLDOWN:
            booking = None
        if booking:
            require(booking.allocation.owner in (Owner.POD, Owner.TUNNEL), "taken")
            if finding.kind is Kind.MISSING_HANDLE:
                return NewAllocation(booking.allocation.handle, None)
            if not pod or booking.allocation.pod != name:
                require(self._unclaimed.verdict(booking).outcome is Outcome.LEAK, "taken")
        if isinstance(holder, Node):
            return _tunnel(holder, address)
        require(not self._needs_vm_handle(holder), "vm")
        namespace, _, short_name = name.partition("/")
        owner = {"namespace": namespace, "node": node, "pod": short_name}
        return NewAllocation(self._handle(holder, address, pool), owner)

    def _was_ipams(self, block: str, pool: Pool, pod: Pod | None, address: Address) -> bool:
        """A new block draws the traffic of its whole range, which may be another network's."""
        annotated = pod is None or address in pod.annotated
        if annotated or pool.gives_unasked or self._index.affinities_of(block):
            return True
        return bool(pool.span and self._index.blocks_overlapping(pool.span))

    def _needs_vm_handle(self, pod: Pod) -> bool:
        """From 3.32 a VM's address outlives its pod, and only that Calico can book it so."""
        launcher = pod.manager is Manager.VM or "/virt-launcher-" in pod.name
        return launcher and Features(self._index.info).vm_handles

    def _place(self, name: str, span: Span) -> tuple[Claims, dict[Address, Booking]]:
        if name not in self._places:
            if block := self._judge.block(name):
                require(not block.problem, "invalid-block")
                require(not block.deleted, "block-being-deleted")
                booked = {booking.address: booking for booking in bookings(block)}
                self._places[name] = self._judge.claims(block), booked
            else:
                others = self._judge.blocks(self._index.blocks_overlapping(span))
                require(not others, "block-would-overlap")
                self._places[name] = self._view.claims(span), {}
        return self._places[name]

    def _holder(self, claims: list[Claim], address: Address, booking: Booking | None) -> Pod | Node:
        view = self._view
        held = holders(view, address, claims, booking.allocation if booking else None)
        require(len(held) < 2, "duplicate")
        holder = held and (view.pod(held[0].pod) if held[0].pod else view.node(held[0].node))
        if not holder or address not in holder.claims:
            raise RefusedError("no-holder")
        require(not holder.unreadable, "unreadable")
        if isinstance(holder, Pod):
            require(address in holder.reported, "annotation-only")
            require(holder.running and not holder.sandbox_down, "not-running")
            require(not holder.no_ipam, "no-ipam")
            node = view.node(holder.node)
            require(node, "node-gone")
            require(node and not node.migrating_from_flannel, "flannel-node")
            require(address in holder.annotated or self._options.trust_status, "unconfirmed")
        return holder

    def _handle(self, pod: Pod, address: Address, pool: Pool) -> str:
        """Never <namespace>.<pod>: a DEL for any namesake frees that. A wrong guess only leaks."""
        shared = set(self._index.pods_in_sandbox(pod.sandbox)) - {pod.name} if pod.sandbox else ()
        if address in pod.annotated and _SANDBOX_ID.fullmatch(pod.sandbox) and not shared:
            own = (b.allocation for b in self._judge.pod_bookings(pod.name))
            known = {a.handle for a in own if a.sandbox == pod.sandbox}
            handle = min(known) if len(known) == 1 else f"{self._network(pod, pool)}.{pod.sandbox}"
            if all(a.pod == pod.name for a in self._users(handle)):
                return handle
        require(self._options.trust_status, "bad-sandbox")
        # No DEL will name this one, so the address leaks when the pod ends, and is then collected.
        made_up = hashlib.sha256(f"ipamgc {pod.name} {pod.created} {address}".encode()).hexdigest()
        return f"{self._network(pod, pool)}.{made_up}"

    def _users(self, handle_id: str) -> list[Allocation]:
        judge, name = self._judge, self._handle_name(handle_id)
        if not (self._index.handle(name) or self._index.blocks_with_handle(name)):
            return []  # So that bringing blocks back costs no read of each lost handle.
        handle = self._view.handle(name)
        require(not (handle and handle.unreadable), "unreadable")
        blocks = judge.handle_blocks(name)
        return [b.allocation for block in blocks for b in judge.handle_bookings(block, name)]

    def _network(self, pod: Pod, pool: Pool) -> str:
        """No field names it, so it is read off the handles of the node's other pods."""
        if (pod.node, pool.name) not in self._networks:
            self._networks[pod.node, pool.name] = {
                a.handle.rpartition(".")[0]
                for block in self._judge.blocks(self._view.blocks_with_node(pod.node))
                if pool.span and block.span and pool.span.covers(block.span)
                for a in block.allocations
                if a.owner is Owner.POD and a.node == pod.node and _SANDBOX_ID.fullmatch(a.sandbox)
            } - {""}
        seen, chosen = self._networks[pod.node, pool.name], self._options.network_name
        if len(seen) == 1:
            return min(seen)
        require(not seen or chosen in seen, "network-unclear")
        node = self._view.node(pod.node)
        return chosen or ("Calico" if node and node.windows else "k8s-pod-network")


def _tunnel(node: Node, address: Address) -> NewAllocation:
    kind = dict(node.tunnels)[address]
    prefix = kind.removesuffix("TunnelAddress").replace("V6", "-v6")
    return NewAllocation(f"{prefix}-tunnel-addr-{node.name}", {"node": node.name, "type": kind})
