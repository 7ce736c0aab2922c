"""Every kind of finding and each of its reasons: where it is found, what is done, what is said.

A new finding is its rule and its entry here. The kinds stand in order of urgency.
"""

from enum import Enum, StrEnum, auto
from typing import NamedTuple


class Kind(StrEnum):
    DUPLICATE_ADDRESS = "duplicate-address"
    CANNOT_ALLOCATE = "cannot-allocate"
    UNALLOCATED_ADDRESS = "unallocated-address"
    NO_TUNNEL_ADDRESS = "no-tunnel-address"
    POD_STUCK = "pod-stuck"
    POOL_OVERLAP = "pool-overlap"
    OUTSIDE_POOLS = "outside-pools"
    STALE_ENDPOINT = "stale-endpoint"
    SERVICE_PENDING = "service-pending"
    LEAKED_ADDRESS = "leaked-address"
    HELD_ADDRESS = "held-address"
    NODE_MISMATCH = "node-mismatch"
    OWNER_MISMATCH = "owner-mismatch"
    MISSING_HANDLE = "missing-handle"
    INVALID_BLOCK = "invalid-block"
    INVALID_POOL = "invalid-pool"
    BLOCK_SIZE_MISMATCH = "block-size-mismatch"
    POOL_MISSING = "pool-missing"
    POOL_EXHAUSTED = "pool-exhausted"
    BLOCK_LIMIT = "block-limit"
    EMPTY_BLOCK = "empty-block"
    ORPHAN_HANDLE = "orphan-handle"
    STALE_AFFINITY = "stale-affinity"
    SURPLUS_ADDRESS = "surplus-address"
    # Routine work for the collector, never shown as a problem.
    COOLING_ADDRESS = "cooling-address"


class Rule(Enum):
    """What finds it. The first five each judge one object, and can do so on fresh reads."""

    ADDRESSES = auto()
    EMPTY_BLOCK = auto()
    FAULTS = auto()
    HANDLE = auto()
    AFFINITY = auto()
    OUTLOOK = auto()
    # Only the commands read Events and Services.
    SYMPTOMS = auto()


class Remedy(Enum):
    """What ipamgc writes. The values are its log events, in dry-run and when it is done."""

    BOOK = "would book address", "booked address"
    REBOOK = "would correct booking", "corrected booking"
    CREATE_HANDLE = "would re-create handle", "re-created handle"
    FREE = "would release address", "released address"
    CONFIRM = "would confirm affinity", "confirmed affinity"
    DELETE = "would delete object", "deleted object"


class Wait(Enum):
    """The grace period that it waits for. `repair` writes the last, and `release` the others."""

    LEAK = auto()
    ORPHAN = auto()
    COOLDOWN = auto()
    REPAIR = auto()


class Traits(NamedTuple):
    rule: Rule
    # No advice says that the controller will act: it may be absent, dead or in dry-run.
    advice: str = ""
    remedy: Remedy | None = None
    wait: Wait | None = None
    # Its pod still exists, so a starting pod can look the same, and the breaker counts it.
    accuses_living_pod: bool = False
    # For a kind that can take the headline as it is: `diagnosis.cause`, and the opening words.
    headline: tuple[str, str] | None = None


# Each reason's advice. The advice in the traits follows it.
_REASONS: dict[tuple[Kind, Traits], dict[str, str]] = {}
_ALLOCATOR_REFUSALS = {
    "datastore-locked": "No pod starts or stops until the datastore is unlocked. Unlock it, unless "
    "a migration is running.",
    "no-enabled-pool": "Enable an IPPool of this family, or add one.",
    "no-matching-pool": "Decide whether the labels or the pools' selectors are wrong, or add a "
    "pool.",
    "requested-pool-unusable": "Make the annotation name an enabled pool that allows Workload, or "
    "change that pool.",
    "no-free-address": "Release any leaks, or add an IPPool.",
    "all-reserved": "Narrow or delete the IPReservation.",
    "invalid-reservation": "Correct the IPReservation: each entry must be one address or one CIDR.",
    "no-free-block": "The node cannot claim a block and may not borrow. Release empty blocks, add "
    "an IPPool, or change Calico's IPAM configuration.",
    "block-limit": "Release the node's leaks, move pods to other nodes, or raise maxBlocksPerHost, "
    "which Calico accepts only with strictAffinity.",
    "address-taken": "If the address is leaked, release it. If it is in use, ask for another.",
    "address-outside-pools": "Ask for an address in an enabled pool, or add a pool that holds it.",
    "strict-affinity": "A fixed address must lie in a block of the pod's own node while "
    "strictAffinity is on, and Windows nodes need it on.",
    "invalid-request": "Correct the annotation. Its value is a JSON list of strings.",
    "no-calico-node": "Restart calico-node on this node: it creates the Calico Node as it starts.",
}
_FAULT, _OUTLOOK = Traits(Rule.FAULTS), Traits(Rule.OUTLOOK)
_LEAK = Traits(Rule.ADDRESSES, remedy=Remedy.FREE, wait=Wait.LEAK)
_REBOOK = Traits(Rule.FAULTS, remedy=Remedy.REBOOK, wait=Wait.REPAIR)
_BLOCK = Traits(Rule.EMPTY_BLOCK, "No other node can claim them.", Remedy.DELETE, Wait.LEAK)
_AFFINITY = Traits(Rule.AFFINITY, remedy=Remedy.DELETE, wait=Wait.ORPHAN)
_TOMBSTONE = {"tombstone": "Calico began to delete these, and did not finish."}

_REASONS[Kind.DUPLICATE_ADDRESS, _FAULT] = {
    "several-owners": "Traffic may reach the wrong holder, until all but one get a new address."
}
_REASONS[Kind.CANNOT_ALLOCATE, _OUTLOOK] = _ALLOCATOR_REFUSALS
_UNALLOCATED_ADDRESS = Traits(
    Rule.FAULTS, "Calico may give them to a second pod.", Remedy.BOOK, Wait.REPAIR
)
_REASONS[Kind.UNALLOCATED_ADDRESS, _UNALLOCATED_ADDRESS] = {
    "free-in-block": "",
    "no-block": "Their blocks are gone, and with them their routes.",
}
_NO_TUNNEL_ADDRESS = Traits(
    Rule.OUTLOOK,
    "Until the node has a tunnel address, its pods reach no other node.",
    headline=("network", "No tunnel address"),
)
_REASONS[Kind.NO_TUNNEL_ADDRESS, _NO_TUNNEL_ADDRESS] = _ALLOCATOR_REFUSALS | {
    "no-matching-pool": (
        "Make an encapsulating pool select the node and allow Tunnel. Then restart calico-node "
        "there, which does not notice a new selector."
    ),
    "not-assigned": "IPAM would give one. Restart calico-node on the node, or see its log.",
}
_REASONS[Kind.POD_STUCK, Traits(Rule.SYMPTOMS, headline=("pod-stuck", "Stuck outside IPAM"))] = {
    "cni-credentials": "Restart calico-node on the node, which writes the CNI a new token. If that "
    "does not help, check the RBAC of ServiceAccount calico-cni-plugin.",
    "no-nodename": "calico-node writes that file as it starts: see its log on this node.",
    "calico-node-not-ready": "See why in the Events and the log of calico-node on this node.",
    "cni-file-pool": "Correct ipv4_pools or ipv6_pools in the CNI's configuration, and restart "
    "calico-node, which installs it.",
    "host-local-full": "Remove the dead sandboxes' files from /var/lib/cni/networks on the node.",
    "plugin-missing": "Install it in /opt/cni/bin on the node, or take it out of the CNI file.",
    "other-plugin": "Mend that plugin, or the pod's NetworkAttachmentDefinition.",
    "api-unreachable": "Check the API server's load, and that the node reaches the address in "
    "/etc/cni/net.d/calico-kubeconfig. A Service address needs kube-proxy.",
    "other": "ipamgc does not know this message.",
}
_REASONS[Kind.CANNOT_ALLOCATE, Traits(Rule.SYMPTOMS)] = {
    "plugin-refuses": "By what the API shows, IPAM would serve these. If the Events go on, look at "
    "the pools and the node's name in the CNI's configuration."
}
_SERVICE_PENDING = Traits(Rule.SYMPTOMS, headline=("other", "No LoadBalancer address"))
_REASONS[Kind.SERVICE_PENDING, _SERVICE_PENDING] = {
    "controller-off": "Add spec.controllers.loadBalancer to KubeControllersConfiguration default.",
    "no-pool": "Add an enabled IPPool whose allowedUses has LoadBalancer, or name one that has.",
    "no-free-address": "Add another IPPool for LoadBalancer.",
    "not-assigned": "See why in the log of calico-kube-controllers.",
}
_POOL_OVERLAP = Traits(
    Rule.OUTLOOK, "Move the pods to a pool in another range.", headline=("network", "Overlap")
)
_REASONS[Kind.POOL_OVERLAP, _POOL_OVERLAP] = {
    "node-address": "Calico takes the Node for a pod, so traffic to it is not translated.",
    "service-range": "A pod can get the address of a Service.",
}
_REASONS[Kind.OUTSIDE_POOLS, Traits(Rule.FAULTS, headline=("network", "Outside every pool"))] = {
    "other-ipam": "Another network plugin served these pods, as happens before Calico is "
    "installed. Remove its file from /etc/cni/net.d, and restart them.",
    "pool-lost": "Calico's CNI served these pods, from a range that is in no pool now. Create "
    "the IPPool again as it was, and then book them with `ipamgc repair`.",
}
_REASONS[Kind.STALE_ENDPOINT, Traits(Rule.OUTLOOK, headline=("other", "Stale endpoint"))] = {
    "pod-gone": "Policies that admitted the dead pod now admit the live one. Find the dead "
    "pod's with `calicoctl get workloadendpoints`, and delete it."
}
_REASONS[Kind.LEAKED_ADDRESS, _LEAK] = {
    "node-gone": "Their Nodes are gone.",
    "vm-gone": "Their VMs are gone.",
    "pod-gone": "Their pods no longer exist.",
    "pod-finished": "Their pods have finished.",
}
_REASONS[Kind.LEAKED_ADDRESS, _LEAK._replace(accuses_living_pod=True)] = {
    "address-replaced": "Their pods now use other addresses.",
    "pod-recreated": "They were allocated to earlier pods of the same name.",
    "sandbox-lost": "Their pods lost their sandboxes, as in a reboot, and the CNI was not told.",
    "sandbox-superseded": "The pod takes a new address at each failed start: see why with `kubectl "
    "describe pod`.",
}
_REASONS[Kind.HELD_ADDRESS, Traits(Rule.ADDRESSES)] = {
    "node-unreachable": "Their containers may still run, so they are held until the node is "
    "heard from, deleted or fenced. To fence a node is to make sure that its machine is off, "
    "and then to give it the out-of-service taint."
}
_REASONS[Kind.NODE_MISMATCH, _REBOOK] = {
    "booked-to-other-node": "Traffic may go to the wrong node, and Calico's collector frees these."
}
_REASONS[Kind.OWNER_MISMATCH, _REBOOK] = {
    "booked-to-other-pod": "They are in use, but are freed when the pod that IPAM names goes.",
    "booked-to-tunnel": "These pods use addresses that Calico holds for a tunnel. Restart them.",
}
_REASONS[Kind.MISSING_HANDLE, _REBOOK._replace(remedy=Remedy.CREATE_HANDLE)] = {
    "no-handle-object": "The CNI cannot free these, so they leak when their pods end."
}
_INVALID_BLOCK = Traits(
    Rule.FAULTS, "ipamgc never writes these. Save a copy, then repair them by hand."
)
_REASONS[Kind.INVALID_BLOCK, _INVALID_BLOCK] = dict.fromkeys(("malformed", "overlap"), "")
_INVALID_POOL = Traits(
    Rule.OUTLOOK,
    "Correct the IPPool. Its CIDR and blockSize cannot be edited: add a new pool, and see what "
    "remains in this one with `ipamgc explain pool/NAME`.",
)
_REASONS[Kind.INVALID_POOL, _INVALID_POOL] = dict.fromkeys(
    ("block-size", "overlap", "selector", "unreadable", "too-many"), ""
)
_REASONS[Kind.BLOCK_SIZE_MISMATCH, _FAULT] = {
    "other-size": "Calico may make a block that overlaps these, and hand out their addresses "
    "twice. See what to restart with `ipamgc explain CIDR`."
}
_REASONS[Kind.POOL_MISSING, _FAULT] = {
    "no-pool": "Without a pool, Calico stops tunnelling and NAT for these addresses. Create "
    "the pool again, disabled, or restart the pods that `ipamgc explain CIDR` lists."
}
_REASONS[Kind.POOL_EXHAUSTED, _OUTLOOK] = {
    "no-free-address": "No new pod can get an address here, unless it names a reserved one. "
    "Release any leaks, narrow any IPReservation, or add an IPPool.",
    "no-free-block": "New nodes can only borrow, or fail under strictAffinity. Release empty "
    "blocks, or add an IPPool with a smaller block size.",
}
_BLOCK_LIMIT = Traits(
    Rule.OUTLOOK,
    "At the limit, a node with full blocks starts no pods. Release its leaks, or raise "
    "maxBlocksPerHost in Calico's IPAM configuration.",
)
_REASONS[Kind.BLOCK_LIMIT, _BLOCK_LIMIT] = dict.fromkeys(("near-limit", "at-limit"), "")
_REASONS[Kind.EMPTY_BLOCK, _BLOCK] = {
    "no-affinity": "They belong to no node.",
    "pool-disabled": "Their pool is disabled.",
    "pool-deleted": "Their pool is gone.",
    "spare": "Their nodes have other blocks.",
    "node-gone": "Their Nodes are gone.",
    "windows-node-gone": "Their Windows Nodes are gone.",
}
_REASONS[Kind.EMPTY_BLOCK, _BLOCK._replace(wait=Wait.ORPHAN)] = _TOMBSTONE
_REASONS[Kind.ORPHAN_HANDLE, Traits(Rule.HANDLE, remedy=Remedy.DELETE, wait=Wait.ORPHAN)] = {
    "unused": "They hold no address, only space in etcd.",
    **_TOMBSTONE,
}
_REASONS[Kind.STALE_AFFINITY, _AFFINITY] = {
    "block-missing": "They claim blocks that do not exist.",
    "block-unaffine": "They claim blocks that belong to no node.",
    "other-owner": "They claim blocks of other nodes.",
    **_TOMBSTONE,
}
_REASONS[Kind.STALE_AFFINITY, _AFFINITY._replace(remedy=Remedy.CONFIRM)] = {
    "left-marked": "Their blocks stayed after a failed delete, and their nodes may not route them."
}
_REASONS[Kind.STALE_AFFINITY, _AFFINITY._replace(remedy=Remedy.CONFIRM, wait=Wait.REPAIR)] = {
    "left-pending": "Their nodes began to claim these blocks, and did not finish."
}
_REASONS[Kind.SURPLUS_ADDRESS, _FAULT] = {
    "second-of-family": "A Service uses one address of each family. Find it in the Service's "
    "status, and free the other with `calicoctl ipam release --ip=ADDRESS`."
}
_REASONS[Kind.COOLING_ADDRESS, _LEAK._replace(wait=Wait.COOLDOWN)] = {
    "cooldown": "They were released, and are waiting out Calico's cooldown."
}

CATALOGUE = {
    (kind, reason): traits._replace(advice=f"{advice} {traits.advice}".strip())
    for (kind, traits), reasons in _REASONS.items()
    for reason, advice in reasons.items()
}
REPORTED = tuple(kind for kind in Kind if kind is not Kind.COOLING_ADDRESS)
LEAK_REASONS = tuple(reason for kind, reason in CATALOGUE if kind is Kind.LEAKED_ADDRESS)
# The kinds whose remedy books an address, or gives it a handle.
REPAIRABLE = frozenset(
    kind for (kind, _), traits in CATALOGUE.items() if traits.remedy and traits.rule is Rule.FAULTS
)
# The kinds that the controller reports.
WATCHED = sorted(
    {k for (k, _), t in CATALOGUE.items() if k in REPORTED and t.rule is not Rule.SYMPTOMS}
)
