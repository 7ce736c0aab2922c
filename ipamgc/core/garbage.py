"""What may be collected: leaked addresses, empty blocks, orphan handles and stale affinities."""

from collections.abc import Container
from sys import intern

from ipamgc.core.addresses import Address, Span, block_name, span_of_cidr
from ipamgc.core.catalogue import Kind
from ipamgc.core.findings import Finding
from ipamgc.core.model import Block, Owner, Pool
from ipamgc.core.verdicts import HELD, IN_USE, Judge, Outcome
from ipamgc.core.view import Booking, View, bookings, knows_every_pool, why_unheard

TOMBSTONE = "tombstone"
_UNCONFIRMED = {"pendingDeletion": "left-marked", "pending": "left-pending"}
_KINDS = {
    Outcome.LEAK: Kind.LEAKED_ADDRESS,
    Outcome.KEEP: Kind.HELD_ADDRESS,
    Outcome.COOLDOWN: Kind.COOLING_ADDRESS,
}


def pool_name(view: View, cidr: str) -> str:
    pool = view.index.pools().around(span_of_cidr(cidr))
    return pool.name if pool else ""


def address_garbage(
    judge: Judge, block: Block, only: Container[Address | None] | None
) -> list[Finding]:
    """The block's leaked, held and cooling addresses."""
    span = block.span
    if block.problem or block.deleted or span is None:
        return []
    found: list[Finding] = []
    claims = judge.claims(block)
    for allocation in block.allocations:
        address = span.first + allocation.ordinal
        in_use = address in claims and not claims[address][0].stale
        if in_use or (only is not None and address not in only):
            continue
        booking = Booking(block, address, allocation)
        verdict = judge.verdict(booking)
        if verdict.outcome is Outcome.KEEP and verdict.reason != IN_USE.reason:
            judge.kept[verdict.reason] += 1
        if verdict.outcome is Outcome.KEEP and verdict != HELD:
            continue
        nodes = [] if verdict.outcome is Outcome.COOLDOWN else judge.sandbox_nodes(booking)
        to_hear = tuple(sorted(nodes, key=lambda node: not why_unheard(judge.view, node)))
        # A block's findings share what they can, to save memory.
        same_nodes = found and found[0].nodes_to_hear == to_hear
        finding = Finding(
            kind=_KINDS[verdict.outcome],
            reason=verdict.reason,
            name=block.name,
            address=address,
            pod=allocation.pod,
            node=intern(allocation.node),
            handle=allocation.handle,
            block=block.cidr,
            pool=found[0].pool if found else pool_name(judge.view, block.cidr),
            detail=why_unheard(judge.view, to_hear[0]) if to_hear else "",
            version=allocation.sequence,
            node_gone=bool(allocation.node) and judge.view.node(allocation.node) is None,
            nodes_to_hear=found[0].nodes_to_hear if same_nodes else to_hear,
            released_at=allocation.released_at,
            booked_at=allocation.booked_at,
        )
        found.append(finding)
    return found


def empty_block(judge: Judge, block: Block) -> Finding | None:
    if block.problem or judge.claims(block):
        return None
    pool = judge.view.index.pools().around(block.span)
    reason = _why_block_goes(judge, block, pool)
    if not reason or judge.is_foreign(block.host):
        return None
    return Finding(
        kind=Kind.EMPTY_BLOCK,
        reason=reason,
        name=block.name,
        node=block.host,
        block=block.cidr,
        pool=pool.name if pool else "",
        version=block.version,
        node_gone=reason in ("node-gone", "windows-node-gone"),
    )


def _why_block_goes(judge: Judge, block: Block, pool: Pool | None) -> str:
    if block.deleted:
        kept = any(
            judge.verdict(booking).outcome is Outcome.KEEP
            for booking in bookings(block)
            if booking.allocation.owner is not Owner.WINDOWS
        )
        return "" if kept else TOMBSTONE
    if any(allocation.owner is not Owner.WINDOWS for allocation in block.allocations):
        return ""
    if not block.affinity:
        return "" if block.allocations else "no-affinity"
    if not block.host:
        return ""
    node = judge.view.node(block.host)
    if node is None:
        return "windows-node-gone" if block.allocations else "node-gone"
    if block.allocations or node.unreadable:
        return ""
    if pool is None:
        return "pool-deleted" if knows_every_pool(judge.view) else ""
    if pool.retired:
        return "pool-disabled"
    spare = not node.migrating_from_flannel and _keeps_another(judge, block, pool)
    return "spare" if spare else ""


def _keeps_another(judge: Judge, block: Block, pool: Pool) -> bool:
    """Of a node's blocks that are all empty, the lowest stays."""
    mine = block.span
    # Lowest first and one at a time, so that all but the lowest stop at the first.
    for other in filter(None, map(judge.block, judge.node_blocks(block.host, pool))):
        span = other.span
        if other.name == block.name or other.host != block.host or other.problem or other.deleted:
            continue
        in_pool = span and pool.span and pool.span.covers(span)
        if in_pool and (other.allocations or (span and mine and span < mine)):
            return True
    return False


def orphan_handle(judge: Judge, name: str) -> Finding | None:
    handle = judge.view.handle(name)
    if handle is None or handle.unreadable:
        return None
    if any(b.problem or judge.handle_bookings(b, name) for b in judge.handle_blocks(name)):
        return None
    return Finding(
        kind=Kind.ORPHAN_HANDLE,
        reason=TOMBSTONE if handle.deleted else "unused",
        name=name,
        handle=name,
        blocks=handle.blocks,
        pools=tuple(sorted({pool_name(judge.view, cidr) for cidr in handle.blocks})),
        version=handle.version,
    )


def stale_affinity(judge: Judge, name: str) -> Finding | None:
    affinity = judge.view.affinity(name)
    if affinity is None or affinity.unreadable:
        return None
    block = judge.block(block_name(affinity.cidr))
    reason = why_affinity_is_stale(affinity.node, block)
    span = span_of_cidr(affinity.cidr)
    claimed = judge.view.claims(span) if span and block is None else {}
    homeless = any(not judge.view.index.blocks_overlapping(Span(a, a)) for a in claimed)
    if homeless and judge.view.node(affinity.node):
        reason = ""  # Its block is lost, and it is the record of whose that was.
    if affinity.deleted and not (block and block.problem):
        reason = TOMBSTONE
    if not reason and block and affinity.state in _UNCONFIRMED:
        stays = not (block.problem or block.deleted or empty_block(judge, block))
        reason = _UNCONFIRMED[affinity.state] if stays else ""
    if not reason or judge.is_foreign(affinity.node):
        return None
    return Finding(
        kind=Kind.STALE_AFFINITY,
        reason=reason,
        name=name,
        node=affinity.node,
        block=affinity.cidr,
        pool=pool_name(judge.view, affinity.cidr),
        version=affinity.version,
    )


def why_affinity_is_stale(node: str, block: Block | None) -> str:
    if block is None:
        return "block-missing"
    if block.problem:
        return ""
    if not block.affinity:
        return "block-unaffine"
    # By name alone: schemas before 3.30 drop an affinity's type.
    return "" if block.affinity.partition(":")[2] == node else "other-owner"
