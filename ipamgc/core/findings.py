"""Something worth collecting or reporting."""

from enum import StrEnum
from typing import Any

from msgspec import Struct

from ipamgc.core.addresses import Address, format_address
from ipamgc.core.times import format_rfc3339

NO_POOL = "none"


class Kind(StrEnum):
    LEAKED_ADDRESS = "leaked-address"
    EMPTY_BLOCK = "empty-block"
    ORPHAN_HANDLE = "orphan-handle"
    STALE_AFFINITY = "stale-affinity"
    INVALID_BLOCK = "invalid-block"
    UNALLOCATED_ADDRESS = "unallocated-address"
    DUPLICATE_ADDRESS = "duplicate-address"
    MISSING_HANDLE = "missing-handle"
    NODE_MISMATCH = "node-mismatch"
    BLOCK_LIMIT = "block-limit"
    POOL_EXHAUSTED = "pool-exhausted"
    OWNER_MISMATCH = "owner-mismatch"
    CANNOT_ALLOCATE = "cannot-allocate"
    INVALID_POOL = "invalid-pool"
    BLOCK_SIZE_MISMATCH = "block-size-mismatch"
    POOL_MISSING = "pool-missing"
    SURPLUS_ADDRESS = "surplus-address"
    NO_TUNNEL_ADDRESS = "no-tunnel-address"
    POOL_OVERLAP = "pool-overlap"
    # Routine work for the collector, never shown as a problem.
    COOLING_ADDRESS = "cooling-address"


ADDRESS_GARBAGE = frozenset({Kind.LEAKED_ADDRESS, Kind.COOLING_ADDRESS})
GARBAGE = ADDRESS_GARBAGE | {Kind.EMPTY_BLOCK, Kind.ORPHAN_HANDLE, Kind.STALE_AFFINITY}
REPORTED = tuple(kind for kind in Kind if kind is not Kind.COOLING_ADDRESS)

Key = tuple[Kind, str, Address | None]


class Finding(Struct, frozen=True, gc=False, kw_only=True):
    kind: Kind
    reason: str
    # The object that would be written, or that the finding is about.
    name: str
    address: Address | None = None
    pod: str = ""
    node: str = ""
    handle: str = ""
    block: str = ""
    pool: str = ""
    # Of a refusal, every pool that may be used and has nothing to give.
    pools: tuple[str, ...] = ()
    # Of a booking that a repair would overwrite, the pod that it names. Empty for a tunnel.
    displaced: str | None = None
    detail: str = ""
    # With the handle, this tells one piece of garbage from a later one in the same place.
    version: str | int = ""
    node_gone: bool = False
    released_at: int | None = None
    # Unix seconds, by the clock of the node that booked the address.
    booked_at: int | None = None
    # A command that mends it, quoted for a shell.
    fix: str = ""

    @property
    def key(self) -> Key:
        return self.kind, self.name, self.address

    def is_same_garbage(self, other: "Finding") -> bool:
        mine = self.key, self.pod, self.handle, self.version, self.released_at
        return mine == (other.key, other.pod, other.handle, other.version, other.released_at)

    def as_json(self) -> dict[str, Any]:
        fields = {
            "kind": self.kind.value,
            "reason": self.reason,
            "ip": "" if self.address is None else format_address(self.address),
            "pod": self.pod,
            "node": self.node,
            "handle": self.handle,
            "block": self.block,
            "pool": self.pool,
            "name": self.name if self.address is None else "",
            "detail": self.detail,
            "bookedAt": format_rfc3339(self.booked_at) if self.booked_at else "",
            "fix": self.fix,
        }
        return {name: value for name, value in fields.items() if value}


def report_order(finding: Finding) -> tuple[int, str, Address, str]:
    return list(Kind).index(finding.kind), finding.reason, finding.address or 0, finding.name
