"""What still lies in a range of addresses."""

from collections import Counter
from dataclasses import dataclass, field
from typing import Any

from ipamgc.commands.explain.inquiry import Inquiry
from ipamgc.core.addresses import Address, Span, format_address
from ipamgc.core.findings import Kind
from ipamgc.core.model import Allocation, Owner
from ipamgc.core.verdicts import bookings

# Nothing runs on these, so they do not stand in the way of deleting a pool.
HARMLESS = ("leaked", "cooldown", "windows")


@dataclass
class Remains:
    blocks: list[dict[str, Any]] = field(default_factory=list)
    # One entry for each address: its `owner` is a kind of owner, or "leaked".
    holders: list[dict[str, Any]] = field(default_factory=list)

    def of(self, owner: str) -> list[dict[str, Any]]:
        return [holder for holder in self.holders if holder["owner"] == owner]

    def names(self, owner: str) -> list[str]:
        return sorted({holder["name"] for holder in self.of(owner)})

    @property
    def invalid_blocks(self) -> list[str]:
        return [block["cidr"] for block in self.blocks if block["problem"]]

    @property
    def counts(self) -> dict[str, int]:
        return dict(Counter(holder["owner"] for holder in self.holders).most_common())

    @property
    def in_use(self) -> int:
        return len({holder["ip"] for holder in self.holders if holder["owner"] not in HARMLESS})


def remains_in(inquiry: Inquiry, span: Span) -> Remains:
    cache, remains = inquiry.cache, Remains()
    leaked = {f.address for f in inquiry.findings if f.kind is Kind.LEAKED_ADDRESS}
    claims = {a: held for a, held in cache.claims(span).items() if a not in leaked}
    found: list[tuple[Address, str, str, str]] = [
        (address, "pod" if claim.pod else "tunnel", claim.pod or claim.node, claim.node)
        for address, held in claims.items()
        for claim in held
    ]
    blocks = filter(None, map(cache.block, cache.block_table.overlapping(span)))
    for block in blocks:
        inside = [booking for booking in bookings(block) if span.holds(booking.address)]
        remains.blocks.append(
            {
                "cidr": block.cidr,
                "allocated": len(inside),
                "node": block.host,
                "problem": block.problem,
            }
        )
        for _, address, allocation in inside:
            # A VM keeps its address through a restart of its pod, so it is named as well.
            if address not in claims or allocation.owner is Owner.VM:
                owner = "leaked" if address in leaked else _owner(inquiry, allocation)
                found.append((address, owner, _name(allocation), allocation.node))
    of_vms = {address for address, owner, _, _ in found if owner == "vm"}
    remains.holders = [
        {"ip": format_address(address), "owner": owner, "name": name, "node": node}
        for address, owner, name, node in sorted(found)
        if not (owner == "pod" and address in of_vms)
    ]
    return remains


def _owner(inquiry: Inquiry, allocation: Allocation) -> str:
    if allocation.owner is Owner.POD and not inquiry.cache.pod(allocation.pod):
        return "unknown"
    return allocation.owner.label


def _name(allocation: Allocation) -> str:
    if allocation.owner is Owner.TUNNEL:
        return allocation.node
    return allocation.vm or allocation.service or allocation.pod or allocation.handle
