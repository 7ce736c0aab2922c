"""The rules and findings in words, for the people who must act on them."""

from ipamgc.core.allocator import ADVICE as _REFUSAL_ADVICE
from ipamgc.core.findings import Finding, Kind
from ipamgc.core.shortages import MOSTLY_RESERVED
from ipamgc.core.verdicts import Verdict

_VERDICTS = {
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
}
# No advice says that the controller will act: it may be absent, dead or in dry-run.
_RELEASE = "Free them with `ipamgc release`."
_SLOW_RELEASE = "Free them with `ipamgc release --grace 3m`."
_REPAIR = "Mend them with `ipamgc repair`."
_ADVICE = {
    "pod-gone": f"Their pods no longer exist. {_RELEASE}",
    "pod-finished": f"Their pods have finished. {_RELEASE}",
    "vm-gone": "Their VMs are gone. Free them with `ipamgc release --grace 5m`.",
    "address-replaced": f"Their pods now use other addresses. {_SLOW_RELEASE}",
    "pod-recreated": f"They were booked for earlier pods of the same name. {_SLOW_RELEASE}",
    "sandbox-superseded": "The pod takes a new address at each failed start: see why with "
    f"`kubectl describe pod`. {_SLOW_RELEASE}",
    "sandbox-lost": "Their pods lost their sandboxes, as in a reboot, and the CNI was never told. "
    f"{_SLOW_RELEASE}",
    "tombstone": f"Calico began to delete these and did not finish. {_SLOW_RELEASE}",
    "left-marked": "Their blocks stayed after a failed delete, and their nodes may not route them. "
    "Restore them with `ipamgc release --grace 3m`.",
    "left-pending": f"Their nodes began to claim these blocks and did not finish. {_REPAIR}",
    "booked-to-tunnel": "These pods use addresses that Calico holds for a tunnel. Restart them.",
    "no-free-block": "New nodes can only borrow, or fail under strictAffinity. Release empty "
    "blocks, or add an IPPool with a smaller block size.",
    "no-free-address": "No pod can get an address here. Release any leaks, or add an IPPool.",
}
_KIND_ADVICE = {
    Kind.NO_TUNNEL_ADDRESS: "Until the node has a tunnel address, its pods reach no other node.",
    Kind.POOL_OVERLAP: "Move the pods to a pool that overlaps no other network.",
    Kind.LEAKED_ADDRESS: f"Their Nodes are gone. {_RELEASE}",
    Kind.EMPTY_BLOCK: f"No other node can claim these. {_RELEASE}",
    Kind.ORPHAN_HANDLE: f"They hold no address, only space in etcd. {_SLOW_RELEASE}",
    Kind.STALE_AFFINITY: f"They claim blocks that their nodes do not have. {_SLOW_RELEASE}",
    Kind.INVALID_BLOCK: "ipamgc never writes these. Save a copy, then repair them by hand.",
    Kind.UNALLOCATED_ADDRESS: "Calico may give these to a second pod. Book them with "
    "`ipamgc repair`, or restart the pods that use them.",
    Kind.DUPLICATE_ADDRESS: "Traffic may reach the wrong pod. Keep the pod that the address is "
    "booked to, and restart the others. Where none is booked, restart all but one.",
    Kind.MISSING_HANDLE: f"The CNI cannot free these, so they leak when their pods end. {_REPAIR}",
    Kind.NODE_MISMATCH: "Traffic may be routed to the wrong node, and Calico's own collector frees "
    f"such addresses. {_REPAIR}",
    Kind.OWNER_MISMATCH: "They are freed when the pod that they are booked to goes, though they "
    f"are still in use. {_REPAIR}",
    Kind.INVALID_POOL: "Correct the IPPool. Its CIDR and blockSize cannot be edited: add a new "
    "pool, and see what remains in this one with `ipamgc explain pool/NAME`.",
    Kind.BLOCK_SIZE_MISMATCH: "Calico may make a block that overlaps these, and hand out their "
    "addresses twice. See what to restart with `ipamgc explain CIDR`.",
    Kind.POOL_MISSING: "Without a pool, Calico stops tunnelling and NAT for these addresses. "
    "Create the pool again, disabled, or restart the pods that `ipamgc explain CIDR` lists.",
    Kind.SURPLUS_ADDRESS: "A Service uses one address of each family. Find it in the Service's "
    "status, and free the other with `calicoctl ipam release --ip=ADDRESS`.",
    Kind.BLOCK_LIMIT: "At the limit, a node with full blocks starts no pods. Release its leaks, or "
    "raise maxBlocksPerHost in Calico's IPAM configuration.",
}


def why(verdict: Verdict) -> str:
    if verdict.rule == 9:
        return "it is booked under the sandbox that its pod is running in"
    return _VERDICTS[verdict.reason]


def advice(finding: Finding) -> str:
    if finding.kind is Kind.CANNOT_ALLOCATE:
        return _REFUSAL_ADVICE[finding.reason]
    if finding.kind is Kind.POOL_EXHAUSTED and finding.detail.endswith(MOSTLY_RESERVED):
        return "Only a pod that names its address can get one here. Narrow the IPReservation."
    return _ADVICE.get(finding.reason) or _KIND_ADVICE[finding.kind]
