"""Who has one address, and the evidence."""

from typing import Any

from ipamgc.cache.cache import Cache
from ipamgc.commands.explain import next_step
from ipamgc.commands.explain.inquiry import Inquiry
from ipamgc.commands.explain.states import node_state, pod_state
from ipamgc.core import wording
from ipamgc.core.addresses import Address, Span, format_address
from ipamgc.core.model import Block, Claim, Owner, Pool
from ipamgc.core.pools import pool_of
from ipamgc.core.verdicts import Booking, Judge, Outcome, bookings

_STATES = {Outcome.KEEP: "allocated", Outcome.LEAK: "leaked", Outcome.COOLDOWN: "cooling down"}


def _bookings_at(judge: Judge, cache: Cache, address: Address) -> list[Booking]:
    """More than one where blocks overlap."""
    blocks = judge.blocks(cache.blocks_at(address))
    return [b for block in blocks for b in bookings(block) if b.address == address]


def booking_at(judge: Judge, cache: Cache, address: Address) -> Booking | None:
    return next(iter(_bookings_at(judge, cache, address)), None)


def explain_address(inquiry: Inquiry, address: Address, *, pod: str = "") -> dict[str, Any]:
    """Of several bookings, it tells of this pod's, or else of the one whose pod has the address."""
    cache, span = inquiry.cache, Span(address, address)
    pool, blocks = pool_of(cache.pools(), span), inquiry.judge.blocks(cache.blocks_at(address))
    claims = cache.claims(span).get(address, [])
    holders = {claim.pod for claim in claims}
    booked = sorted(
        _bookings_at(inquiry.judge, cache, address),
        key=lambda b: (not pod or b.allocation.pod != pod, b.allocation.pod not in holders),
    )
    block = booked[0].block if booked else next(iter(blocks), None)
    reservations = [r.name for r in cache.reservations() if any(s.holds(address) for s in r.spans)]
    evidence = [_claim(claim) for claim in claims] or ["No pod or Node reports it as its address"]
    evidence += [f"It is reserved by IPReservation {name}" for name in sorted(reservations)]
    evidence += [f"Block {b.cidr} is invalid: {b.problem}" for b in blocks if b.problem]
    evidence += [
        f"Block {b.block.cidr} books it too, for {b.allocation.pod or b.allocation.handle}"
        for b in booked[1:]
    ]
    explained: dict[str, Any] = {
        "ip": format_address(address),
        "pool": pool.name if pool else "",
        "block": block.cidr if block else "",
        "affinity": block.affinity if block else "",
        "evidence": evidence,
    }
    nodes = {claim.node for claim in claims}
    if booked:
        explained |= _booked(inquiry, booked[0], evidence)
        nodes.discard(booked[0].allocation.node)
    else:
        explained |= _unbooked(inquiry, address, pool, block, claims, bool(reservations))
    for name in sorted(nodes):
        if (node := cache.node(name)) and not node.ready:
            evidence.append(node_state(cache, name))
    return explained


def _claim(claim: Claim) -> str:
    if claim.stale:
        return f"Pod {claim.pod} still names it, though its sandbox is down"
    return f"{f'Pod {claim.pod}' if claim.pod else f'Node {claim.node}'} claims it"


def _unbooked(
    inquiry: Inquiry,
    address: Address,
    pool: Pool | None,
    block: Block | None,
    claims: list[Claim],
    reserved: bool,
) -> dict[str, Any]:
    holders = [claim for claim in claims if not claim.stale]
    if pool is None and block is None:
        following = next_step.for_findings(inquiry, address)
        return {
            "state": "outside every pool",
            "next": following or "Nothing: Calico does not manage it.",
        }
    why_not = pool and inquiry.allocator.pools.why_not_for_pods(pool)
    if pool is None:
        fate = "Calico does not hand it out: its block is in no pool."
    elif reserved:
        fate = "Calico does not hand it out by itself."
    elif why_not:
        fate = f"Calico gives it to no new pod: pool {pool.name} {why_not.why}."
    else:
        fate = f"Calico may give it to {'another' if holders else 'a new'} pod."
    if not holders:
        return {"state": "reserved" if reserved else "free", "next": fate}
    following = f"{fate} {next_step.for_findings(inquiry, address)}".strip()
    return {"state": "in use but not allocated", "next": following}


def _booked(inquiry: Inquiry, booking: Booking, evidence: list[str]) -> dict[str, Any]:
    cache, allocation, block = inquiry.cache, booking.allocation, booking.block
    verdict = inquiry.judge.verdict(booking)
    if allocation.pod:
        evidence.append(pod_state(cache, allocation.pod))
    if allocation.node:
        evidence.append(node_state(cache, allocation.node))
    if allocation.owner is Owner.VM and allocation.vm:
        gone = cache.vm_is_gone(allocation.vm)
        evidence.append(f"VM {allocation.vm} is {'gone' if gone else 'not proven gone'}")
    borrowed = bool(allocation.node) and allocation.node != block.host
    if borrowed:
        lender = f"node {block.host}'s block" if block.host else "a block that is no node's"
        evidence.append(f"Node {allocation.node} borrowed it from {lender}")
    return {
        "state": _STATES[verdict.outcome],
        "owner": allocation.owner.label,
        "pod": allocation.pod,
        "node": allocation.node,
        "service": allocation.service,
        "vm": allocation.vm,
        "borrowed": borrowed,
        "handle": allocation.handle,
        "allocatedAt": allocation.timestamp,
        "verdict": verdict.outcome.value,
        "reason": verdict.reason,
        "rule": verdict.rule,
        "why": wording.why(verdict),
        "next": next_step.for_booking(inquiry, booking, verdict.outcome),
    }
