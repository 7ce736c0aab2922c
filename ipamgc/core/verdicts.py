"""Is this address a leak? The rules of docs/rules.md, first match wins."""

from collections import Counter
from enum import Enum
from typing import NamedTuple

from ipamgc.core.addresses import Address
from ipamgc.core.model import NOT_IN_DUMP, Allocation, Block, Node, Owner, Pod
from ipamgc.core.times import NANOSECONDS, parse_allocation_time
from ipamgc.core.view import Booking, Lookups, View, bookings, why_unheard

# A pod this much younger than an allocation is a namesake, even allowing for clock skew.
NAMESAKE_SECONDS = 300
# A sandbox that went down this long after a booking is not the one that is starting with it.
LOST_AFTER_SECONDS = 60
# The result is cached for handles and pods with more allocations than this.
_FEW = 4

_WHY = {
    "invalid-block": "its block is malformed or overlaps another, so nothing in it is trusted",
    "in-use": "a pod or Node claims the address",
    "cooldown": "it was released, and is waiting out Calico's cooldown",
    "tunnel": "it is a tunnel address, and its Node exists or still has addresses that are kept",
    "node-gone": "it is the tunnel address of a Node that is gone",
    "vm": "it belongs to a KubeVirt VM that is not proven gone",
    "vm-gone": "its VM and VMI are both gone",
    "load-balancer": "it belongs to a LoadBalancer Service",
    "windows-reservation": "it is reserved for a Windows node",
    "unknown-owner": "it names no owner that can be looked up",
    "foreign-node": "its node is not one that this cluster can vouch for",
    "maybe-static-pod": "its pod is missing, but may be a static pod running without a mirror",
    "not-in-dump": "the dump has no pods of its namespace, so it was not judged",
    "pod-gone": "its pod no longer exists",
    "pod-finished": "its pod has finished",
    "address-replaced": "its pod now uses another sandbox's address, or the host network",
    "unconfirmed": "its pod exists, and nothing shows that the pod has left this sandbox",
    "pod-recreated": "it was booked for an earlier pod of the same name",
    "sandbox-superseded": "its pod has since been given an address in a newer sandbox",
    "awaiting-address": "its pod exists and has not reported an address yet",
    "handle-in-use": "another address of the same handle is kept",
    "sandbox-lost": "its pod lost this sandbox well after the booking, and is waiting for another",
    "loss-unconfirmed": "only its node's clock says that the sandbox is lost: restart the pod",
    "node-unreachable": "it would be a leak, but its node has not been heard from",
}


class Outcome(Enum):
    KEEP = "keep"
    LEAK = "leak"
    COOLDOWN = "cooldown"


class Verdict(NamedTuple):
    outcome: Outcome
    reason: str
    rule: int

    @property
    def why(self) -> str:
        if self.rule == 9:
            return "it is booked under the sandbox that its pod is running in"
        return _WHY[self.reason]


class _Sandboxes(NamedTuple):
    """What a pod's bookings say of its sandboxes, given these claims."""

    claims: tuple[Address, ...]
    claimed: set[str]
    # By node, the two sandboxes with the latest timestamps: one is always another than any given.
    newest: dict[str, dict[str, "_Moment"]]


class _Moment(NamedTuple):
    """When an address was allocated, by its node's clock and by its block's own count."""

    time: int
    block: str
    sequence: int

    @classmethod
    def of(cls, booking: Booking) -> "_Moment":
        block, _, allocation = booking
        time = parse_allocation_time(allocation.timestamp) or 0
        return cls(time, block.name, allocation.sequence)

    def is_before(self, other: "_Moment") -> bool:
        counted_later = self.block == other.block and self.sequence > other.sequence
        return 0 < self.time < other.time and not counted_later


def keep(reason: str, rule: int) -> Verdict:
    return Verdict(Outcome.KEEP, reason, rule)


def leak(reason: str, rule: int) -> Verdict:
    return Verdict(Outcome.LEAK, reason, rule)


IN_USE = keep("in-use", 2)
UNCONFIRMED = keep("unconfirmed", 11)
SANDBOX_LOST = leak("sandbox-lost", 16)
HELD = keep("node-unreachable", 17)
_OTHER_OWNERS = {
    Owner.LOAD_BALANCER: keep("load-balancer", 6),
    Owner.WINDOWS: keep("windows-reservation", 6),
    Owner.UNKNOWN: keep("unknown-owner", 6),
}


def may_be_static_pod(pod: str, node: str) -> bool:
    """The kubelet names a static pod after its node, and runs it with or without a mirror."""
    return bool(node) and pod.endswith(f"-{node}")


class Judge(Lookups):
    """Gives verdicts on one moment of a view. It remembers answers, so never keep one."""

    def __init__(self, view: View) -> None:
        super().__init__(view)
        self._handles: dict[str, tuple[set[str], bool]] = {}
        self._tunnel_handles: dict[str, bool] = {}
        self._sandboxes: dict[str, _Sandboxes] = {}
        # Pods that an allocation names and the view lacks.
        self.missing_pods: set[str] = set()
        # Allocations that are kept though nothing claims them, by reason.
        self.kept: Counter[str] = Counter()

    def verdict(self, booking: Booking) -> Verdict:
        verdict = self._alone(booking)
        if verdict.outcome is not Outcome.LEAK:
            return verdict
        if self._handle_is_kept(booking):
            return keep("handle-in-use", 15)
        silent = any(why_unheard(self.view, node) for node in self.sandbox_nodes(booking))
        return HELD if silent else verdict

    def sandbox_nodes(self, booking: Booking) -> list[Node]:
        """Those where a container may still have the address, and that are not declared dead."""
        block, address, allocation = booking
        own = allocation.node or (block.host if allocation.owner is Owner.POD else "")
        names = filter(None, dict.fromkeys((own, *self.view.index.used_elsewhere.get(address, ()))))
        return [node for node in map(self.view.node, names) if node and not node.fenced]

    def _handle_is_kept(self, booking: Booking) -> bool:
        """Whether any of its addresses is kept. This one, which is a leak, makes no difference."""
        name = booking.allocation.handle_name
        if not name:
            return False
        if name in self._handles and booking.block.name in self._handles[name][0]:
            return self._handles[name][1]
        handle = self.view.handle(name)
        if handle and handle.unreadable:
            return True
        blocks = {block.name: block for block in (booking.block, *self.handle_blocks(name))}
        siblings = [b for block in blocks.values() for b in self.handle_bookings(block, name)]
        kept = any(block.problem for block in blocks.values()) or any(
            sibling.address != booking.address and self._alone(sibling).outcome is Outcome.KEEP
            for sibling in siblings
        )
        if len(siblings) > _FEW:
            self._handles[name] = set(blocks), kept
        return kept

    def _alone(self, booking: Booking) -> Verdict:
        verdict, node = self._first_match(booking), booking.allocation.node or booking.block.host
        if verdict.outcome is not Outcome.KEEP and self.is_foreign(node):
            return keep("foreign-node", 6)
        return verdict

    def _first_match(self, booking: Booking) -> Verdict:
        block, address, allocation = booking
        if block.problem:
            return keep("invalid-block", 1)
        if claims := self.claims(block).get(address):
            # Only a pod's own stale annotation can be set aside, and only by the last rule.
            own = allocation.owner is Owner.POD and all(
                claim.stale and claim.pod == allocation.pod for claim in claims
            )
            pod = self.view.pod(allocation.pod) if own else None
            if pod and self._sandbox_seems_lost(allocation, pod):
                return SANDBOX_LOST if pod.loss_confirmed else keep("loss-unconfirmed", 16)
            return IN_USE
        match allocation.owner:
            case Owner.COOLDOWN:
                return Verdict(Outcome.COOLDOWN, "cooldown", 3)
            case Owner.TUNNEL:
                return self._tunnel(allocation.node)
            case Owner.VM:
                gone = bool(allocation.vm) and self.view.vm_is_gone(allocation.vm)
                return leak("vm-gone", 5) if gone else keep("vm", 5)
            case Owner.POD:
                return self._pod(booking)
            case _:
                return _OTHER_OWNERS[allocation.owner]

    def _tunnel(self, node: str) -> Verdict:
        if self.view.node(node):
            return keep("tunnel", 4)
        for block in self.blocks(self.view.blocks_with_node(node)):
            for booking in bookings(block):
                allocation = booking.allocation
                if allocation.node != node or allocation.owner is Owner.TUNNEL:
                    continue
                # A shared handle could lead back to this tunnel; any sharing keeps it anyway.
                if self._shares_handle_with_tunnel(booking):
                    return keep("tunnel", 4)
                if self.verdict(booking).outcome is Outcome.KEEP:
                    return keep("tunnel", 4)
        return leak("node-gone", 4)

    def _shares_handle_with_tunnel(self, booking: Booking) -> bool:
        def has_tunnel(block: Block) -> bool:
            held = self.handle_bookings(block, name)
            return any(sibling.allocation.owner is Owner.TUNNEL for sibling in held)

        name = booking.allocation.handle_name
        if not name:
            return False
        if name not in self._tunnel_handles:
            self._tunnel_handles[name] = any(map(has_tunnel, self.handle_blocks(name)))
        return self._tunnel_handles[name] or has_tunnel(booking.block)

    def _pod(self, booking: Booking) -> Verdict:
        allocation = booking.allocation
        pod = self.view.pod(allocation.pod)
        if pod is None:
            self.missing_pods.add(allocation.pod)
            node = allocation.node or booking.block.host
            if may_be_static_pod(allocation.pod, node) and self.view.node(node):
                return keep("maybe-static-pod", 7)
            return leak("pod-gone", 8)
        if pod.finished:
            return leak("pod-finished", 8)
        if pod.unreadable:
            return keep("not-in-dump", 7) if pod.unreadable == NOT_IN_DUMP else UNCONFIRMED
        if pod.loss_confirmed and self._sandbox_seems_lost(allocation, pod):
            return SANDBOX_LOST
        return self._living_pod(booking, pod)

    def _sandbox_seems_lost(self, allocation: Allocation, pod: Pod) -> bool:
        """By the node's clock alone, on which a starting sandbox is booked later."""
        if not pod.sandbox_lost_at or pod.unreadable or pod.mirror or pod.node != allocation.node:
            return False
        if pod.no_ipam:  # It will take the same address again, whether or not that is free.
            return False
        booked = parse_allocation_time(allocation.timestamp)
        if not booked or (pod.sandbox_lost_at - LOST_AFTER_SECONDS) * NANOSECONDS <= booked:
            return False
        return self.view.node(pod.node) is not None

    def _living_pod(self, booking: Booking, pod: Pod) -> Verdict:
        allocation, sandbox = booking.allocation, booking.allocation.sandbox
        if pod.sandbox and allocation.handle.endswith(f".{pod.sandbox}"):
            return keep("in-use", 9)
        sandboxes = self._sandboxes_of(pod)
        if sandbox in sandboxes.claimed:
            return keep("in-use", 9)
        # What a pod claims with its sandbox down says nothing against the sandboxes that followed.
        settled = not pod.sandbox_lost_at
        if (sandboxes.claimed and settled) or pod.host_network:
            return leak("address-replaced", 10)
        if (pod.claims and settled) or pod.mirror:
            return UNCONFIRMED
        # From here on, Calico has recorded this sandbox for no pod, as each ADD that works does.
        booked = _Moment.of(booking)
        # The API server's clock, and where it is known the node's, so that no skew can mislead.
        created = min(pod.created or 0, pod.down_since or pod.created or 0)
        younger = 0 < booked.time < (created - NAMESAKE_SECONDS) * NANOSECONDS
        moved = pod.node and allocation.node and pod.node != allocation.node
        if younger or moved:
            return leak("pod-recreated", 12)
        # Timestamps come from the node's clock, so only those of one node compare.
        newest = sandboxes.newest.get(allocation.node, {})
        if any(other != sandbox and booked.is_before(at) for other, at in newest.items()):
            return leak("sandbox-superseded", 13)
        return keep("awaiting-address", 14)

    def _sandboxes_of(self, pod: Pod) -> _Sandboxes:
        known = self._sandboxes.get(pod.name)
        if known and known.claims == pod.claims:
            return known
        booked = [b for b in self.pod_bookings(pod.name) if b.allocation.sandbox]
        claimed = {b.allocation.sandbox for b in booked if b.address in pod.claims}
        times = [
            (_Moment.of(b), b.allocation.node, b.allocation.sandbox)
            for b in booked
            if not b.block.problem
        ]
        found = _Sandboxes(pod.claims, claimed, {})
        for started, node, sandbox in sorted(times, reverse=True):
            if len(newest := found.newest.setdefault(node, {})) < 2:
                newest.setdefault(sandbox, started)
        if len(booked) > _FEW:
            self._sandboxes[pod.name] = found
        return found
