"""What the model answers, and the words for it."""

from collections.abc import Callable, Iterable
from enum import StrEnum
from typing import NamedTuple

from msgspec import Struct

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


class PoolVerdict(Struct, frozen=True):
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
