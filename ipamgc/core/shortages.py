"""Findings from the allocator's model: who is refused, and what is wrong or about to run out."""

from collections.abc import Iterable, Iterator
from sys import intern
from typing import NamedTuple

from msgspec.structs import replace

from ipamgc.core.addresses import Span, format_address, span_of_cidr
from ipamgc.core.allocator import Allocator, Answer, Prospect
from ipamgc.core.catalogue import Kind
from ipamgc.core.findings import Finding
from ipamgc.core.model import Node, Pod, Pool
from ipamgc.core.pools import Pools, block_length
from ipamgc.core.selectors import MOST_POOLS, BadSelector, parse_selector
from ipamgc.core.words import named

NEAR_LIMIT_PERCENT = 80
# A new node's calico-node gets this long to take its tunnel addresses.
STARTING_SECONDS = 120


class Unanswered(NamedTuple):
    """Why the model cannot say whether a waiting pod would be served."""

    unseen: str
    # The refusal that what we can see points to, if any.
    likely: str


def cannot_allocate(answer: Answer, node: str, pod: Pod | None = None) -> Finding:
    return Finding(
        kind=Kind.CANNOT_ALLOCATE,
        reason=answer.reason,
        name=pod.name if pod else node,
        address=answer.address,
        pod=pod.name if pod else "",
        node=node,
        pool=answer.pools[0] if len(answer.pools) == 1 else "",
        pools=answer.pools,
        detail=intern(answer.detail),
        version=pod.request.uid if pod and pod.request else "",
    )


def _of_pool(kind: Kind, pool: Pool, reason: str, detail: str) -> Finding:
    return Finding(kind=kind, reason=reason, name=pool.name, pool=pool.name, detail=detail)


def invalid_pools(pools: Pools) -> Iterator[Finding | None]:
    """None for each good pool, so that the caller can pause: selectors take time to parse."""
    if len(pools) > MOST_POOLS:
        detail = f"there are {len(pools):,} pools, and ipamgc models at most {MOST_POOLS:,}"
        yield Finding(kind=Kind.INVALID_POOL, reason="too-many", name="ippools", detail=detail)
        return
    for pool in pools:
        problem = _problem(pool, pools)
        yield _of_pool(Kind.INVALID_POOL, pool, *problem) if problem else None


def _problem(pool: Pool, pools: Pools) -> tuple[str, str] | None:
    if pool.span is None:
        return "unreadable", pool.unreadable
    if block_length(pool) > pool.span.size:
        return "block-size", f"a block of /{pool.block_size} does not fit in {pool.cidr}"
    for field, text in (("node", pool.node_selector), ("namespace", pool.namespace_selector)):
        if isinstance(bad := parse_selector(text), BadSelector) and not bad.over_limit:
            return "selector", f"its {field}Selector does not parse: {bad.why}"
    others = (other for other in pools.overlapping(pool.span) if other.name != pool.name)
    if other := min(others, key=lambda pool: pool.name, default=None):
        return "overlap", f"{pool.cidr} overlaps pool {other.name}, {other.cidr}"
    return None


def overlaps(
    allocator: Allocator, nodes: Iterable[Node], service_cidrs: Iterable[str]
) -> Iterator[Finding]:
    """Pools that would hand out addresses which Nodes or Services have."""
    pools, inside = allocator.stock.pools, dict[Pool, dict[str, int]]()
    for node in (node for node in nodes if not node.foreign):
        for address in node.addresses:
            for pool in filter(allocator.is_enabled, pools.covering(Span(address, address))):
                inside.setdefault(pool, {}).setdefault(node.name, address)
    found = {}
    for span in filter(None, map(span_of_cidr, service_cidrs)):
        for pool in filter(allocator.is_enabled, pools.overlapping(span)):
            found[pool] = "service-range", f"overlaps the Service range {span.cidr}"
    for pool, owners in inside.items():
        each = [f"{name} ({format_address(owners[name])})" for name in sorted(owners)]
        found[pool] = "node-address", f"contains the address of {named('Node', each)}"
    for pool, (reason, text) in found.items():
        yield _of_pool(Kind.POOL_OVERLAP, pool, reason, f"pool {pool.name}, {pool.cidr}, {text}")


def exhausted_pools(allocator: Allocator) -> Iterator[Finding]:
    for use in allocator.stock.uses.values():
        if not (use.pool and use.enabled and use.total_blocks) or (use.free and use.free_blocks):
            continue
        # Only nodes need blocks of their own, and Calico can take one's empty block for another.
        if use.free and (not use.serves_pods or allocator.stock.reclaimable(use.pool.name)):
            continue
        detail = f"{use.allocated} allocated, {use.reserved} reserved, {use.free} free"
        detail += ": IPReservations hold most of it" * use.is_mostly_reserved
        reason = "no-free-block" if use.free else "no-free-address"
        yield _of_pool(Kind.POOL_EXHAUSTED, use.pool, reason, detail)


def node_findings(node: Node, allocator: Allocator) -> Iterator[Finding]:
    if node.foreign or node.other_network:
        return
    yield from _block_limits(node, allocator)
    answer = allocator.for_node(node) if node.ready and node.schedulable else None
    if answer and answer.outcome is Prospect.REFUSED:
        yield cannot_allocate(answer, node.name)
    # On Windows it is the first pod's ADD that takes the address.
    if node.ready and node.runs_calico and not node.windows:
        yield from _missing_tunnels(node, allocator)


def _block_limits(node: Node, allocator: Allocator) -> Iterator[Finding]:
    limit = allocator.stock.cluster.ipam_config.block_limit
    near = limit * NEAR_LIMIT_PERCENT / 100
    # Calico's count is never higher than this one, which is far cheaper.
    for family in (4, 6) if len(allocator.stock.affinities[f"host:{node.name}"]) >= near else ():
        if (count := allocator.blocks_counted(node, family)) and count >= near:
            yield Finding(
                kind=Kind.BLOCK_LIMIT,
                reason="at-limit" if count >= limit else "near-limit",
                name=f"{node.name}/IPv{family}",
                node=node.name,
                detail=f"{count} of {limit} IPv{family} blocks",
            )


def is_starting(node: Node, now: float) -> bool:
    return (node.created or 0) + STARTING_SECONDS > now


def _missing_tunnels(node: Node, allocator: Allocator) -> Iterator[Finding]:
    for tunnel in allocator.pools.tunnels.keys() - {tunnel for _, tunnel in node.tunnels}:
        answer = allocator.for_tunnel(node, tunnel)
        if answer is None or answer.outcome is Prospect.UNKNOWN:
            continue
        if answer.reason or not is_starting(node, allocator.stock.now):
            kind = tunnel.removesuffix("TunnelAddress").upper().replace("V6", " IPv6")
            why = answer.detail if answer.reason else f"pool {answer.pools[0]} would give it one"
            yield replace(
                cannot_allocate(answer, node.name),
                kind=Kind.NO_TUNNEL_ADDRESS,
                reason=answer.reason or "not-assigned",
                name=f"{node.name}/{tunnel}",
                detail=f"node {node.name} has no {kind} address: {why}",
            )
