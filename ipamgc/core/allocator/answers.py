"""What the model answers, and the words for it."""

from collections.abc import Callable, Iterable
from enum import StrEnum
from typing import NamedTuple

from ipamgc.core.addresses import Address, Span


class Prospect(StrEnum):
    SERVED = "served"
    REFUSED = "refused"
    UNKNOWN = "unknown"


class Reason(StrEnum):
    DATASTORE_LOCKED = "datastore-locked"
    NO_ENABLED_POOL = "no-enabled-pool"
    NO_MATCHING_POOL = "no-matching-pool"
    REQUESTED_POOL_UNUSABLE = "requested-pool-unusable"
    NO_FREE_ADDRESS = "no-free-address"
    ALL_RESERVED = "all-reserved"
    NO_FREE_BLOCK = "no-free-block"
    BLOCK_LIMIT = "block-limit"
    ADDRESS_TAKEN = "address-taken"
    ADDRESS_OUTSIDE_POOLS = "address-outside-pools"
    STRICT_AFFINITY = "strict-affinity"
    INVALID_REQUEST = "invalid-request"
    INVALID_RESERVATION = "invalid-reservation"
    NO_CALICO_NODE = "no-calico-node"


ADVICE: dict[str, str] = {
    Reason.DATASTORE_LOCKED: "No pod starts or stops until the datastore is unlocked. Unlock it, "
    "unless a migration is running.",
    Reason.NO_ENABLED_POOL: "Enable an IPPool of this family, or add one.",
    Reason.NO_MATCHING_POOL: "Label the node or the namespace so that a pool selects it, change "
    "the pool, or add one.",
    Reason.REQUESTED_POOL_UNUSABLE: "Make the annotation name an enabled pool that allows "
    "Workload, or change that pool.",
    Reason.NO_FREE_ADDRESS: "Release any leaks, or add an IPPool.",
    Reason.ALL_RESERVED: "Narrow or delete the IPReservation.",
    Reason.NO_FREE_BLOCK: "The node cannot claim a block and may not borrow. Release empty blocks, "
    "add an IPPool, or change Calico's IPAM configuration.",
    Reason.BLOCK_LIMIT: "Release the node's leaks, move pods to other nodes, or raise "
    "maxBlocksPerHost, which Calico accepts only with strictAffinity.",
    Reason.ADDRESS_TAKEN: "Ask for another address, or have its holder give it up. If it is "
    "leaked, release it.",
    Reason.ADDRESS_OUTSIDE_POOLS: "Ask for an address in an enabled pool, or add a pool that "
    "holds this one.",
    Reason.STRICT_AFFINITY: "A fixed address must lie in a block of the pod's own node while "
    "strictAffinity is on, and Windows nodes need it on.",
    Reason.INVALID_REQUEST: "Correct the annotation. Its value is a JSON list of strings.",
    Reason.INVALID_RESERVATION: "Make each entry of the IPReservation one address or one CIDR.",
    Reason.NO_CALICO_NODE: "Restart calico-node on that node, which registers it again.",
}


class PoolVerdict(NamedTuple):
    pool: str
    verdict: str
    # Completes "Pool NAME ...".
    why: str


class Answer(NamedTuple):
    """For one family, or with `families` for a whole request."""

    outcome: Prospect
    # When the outcome is unknown, the refusal that what we can see points to, if any.
    reason: str = ""
    # One cause has one text, whichever pod or node meets it.
    detail: str = ""
    # What we cannot see, and the answer rests on.
    unseen: str = ""
    family: int = 0
    # The pool that serves, or those that may be used and have nothing to give.
    pools: tuple[str, ...] = ()
    address: Address | None = None
    # The block that the address would come from. None leaves Calico to pick a new one.
    block: Span | None = None
    # Every pool that may be used.
    eligible: tuple[str, ...] = ()
    # The disabled pools that might serve it if they were enabled.
    disabled: tuple[str, ...] = ()
    find_excluded: Callable[[], Iterable[PoolVerdict]] = tuple
    families: tuple["Answer", ...] = ()
    # For a node where namespaces differ: the one that this answer is for.
    namespace: str = ""

    @property
    def excluded(self) -> tuple[PoolVerdict, ...]:
        """Why each other pool of the family may not be used. It looks at every pool."""
        return tuple(self.find_excluded())

    def resting_on(self, unseen: str) -> "Answer":
        return self._replace(outcome=Prospect.UNKNOWN, unseen=unseen)


def served(pool: str, detail: str, block: Span | None = None) -> Answer:
    return Answer(Prospect.SERVED, detail=detail, pools=(pool,), block=block)


def refused(reason: Reason, detail: str) -> Answer:
    return Answer(Prospect.REFUSED, reason.value, detail)


def unknown(unseen: str) -> Answer:
    return Answer(Prospect.UNKNOWN, unseen=unseen)
