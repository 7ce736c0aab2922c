"""Something worth collecting or reporting."""

from msgspec import Struct

from ipamgc.core.addresses import Address, format_address
from ipamgc.core.catalogue import CATALOGUE, Kind, Traits, Wait
from ipamgc.core.model import Node, namespace_of
from ipamgc.core.times import format_rfc3339

NO_POOL = "none"
_URGENCY = {kind: rank for rank, kind in enumerate(Kind)}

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
    # Where it concerns several: those that a handle names, or the pools that refuse a pod.
    blocks: tuple[str, ...] = ()
    pools: tuple[str, ...] = ()
    # Of an allocation that a repair would overwrite, the pod that it names. Empty for a tunnel.
    displaced: str | None = None
    detail: str = ""
    # The message of the Event that shows it.
    event: str = ""
    # With the handle, this tells one piece of garbage from a later one in the same place.
    version: str | int = ""
    node_gone: bool = False
    # Each must be heard from before this address is freed. Those that are silent come first.
    nodes_to_hear: tuple[Node, ...] = ()
    released_at: int | None = None
    # Unix seconds, by the clock of the node that allocated the address.
    booked_at: int | None = None

    @property
    def key(self) -> Key:
        # Another IPAM may give pods on several nodes the same address.
        return self.kind, self.pod if self.kind is Kind.OUTSIDE_POOLS else self.name, self.address

    @property
    def traits(self) -> Traits:
        return CATALOGUE[self.kind, self.reason]

    @property
    def is_repair(self) -> bool:
        return self.traits.wait is Wait.REPAIR

    @property
    def is_garbage(self) -> bool:
        return self.traits.wait not in (None, Wait.REPAIR)

    @property
    def counts_for_breaker(self) -> bool:
        return self.traits.accuses_living_pod and not self.node_gone

    @property
    def namespace(self) -> str:
        return namespace_of(self.pod)

    @property
    def held_on(self) -> str:
        return self.nodes_to_hear[0].name if self.kind is Kind.HELD_ADDRESS else ""

    @property
    def shown_node(self) -> str:
        return self.held_on or self.node

    def is_same_garbage(self, other: "Finding") -> bool:
        """Not if a node to hear from is new, was made anew or changed its readiness in between."""
        mine = self.key, self.pod, self.handle, self.version, self.released_at
        theirs = other.key, other.pod, other.handle, other.version, other.released_at
        gone = self.node if self.node_gone or other.node_gone else ""
        was, now = ({(n.name, n.epoch) for n in each.nodes_to_hear} for each in (self, other))
        return mine == theirs and all(name == gone for name, _ in was ^ now)

    def as_json(self) -> dict[str, str]:
        fields = {
            "kind": self.kind.value,
            "reason": self.reason,
            "ip": "" if self.address is None else format_address(self.address),
            "pod": self.pod,
            "node": self.shown_node,
            "handle": self.handle,
            "block": self.block or ",".join(self.blocks),
            "pool": ",".join(self.pools) if self.blocks else self.pool,
            "name": self.name if self.address is None else "",
            "detail": self.detail,
            "event": self.event,
            "bookedAt": format_rfc3339(self.booked_at) if self.booked_at else "",
        }
        return {name: value for name, value in fields.items() if value}


def report_order(finding: Finding) -> tuple[int, str, Address, str, str]:
    return _URGENCY[finding.kind], finding.reason, finding.address or 0, finding.name, finding.pod
