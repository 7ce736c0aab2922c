"""Findings from the allocator's model: who is refused, and what is about to run out."""

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from ipamgc.core.allocator import Allocator, Answer, Outcome
from ipamgc.core.allocator.eligibility import selector_or_error
from ipamgc.core.allocator.stock import block_length
from ipamgc.core.capacity import PoolUse
from ipamgc.core.findings import Finding, Kind
from ipamgc.core.model import Node, Pod, Pool
from ipamgc.core.pools import Pools
from ipamgc.core.selectors import InvalidSelectorError


def pool_problem(pool: Pool, pools: Iterable[Pool]) -> tuple[str, str] | None:
    """The reason and detail of its `invalid-pool` finding, if it earns one."""
    if pool.span is None:
        return None
    if block_length(pool) > pool.span.size:
        return "block-size", f"a block of /{pool.block_size} does not fit in {pool.cidr}"
    for field, text in (("node", pool.node_selector), ("namespace", pool.namespace_selector)):
        if isinstance(error := selector_or_error(text), InvalidSelectorError):
            return "selector", f"its {field}Selector does not parse: {error}"
    others = (p for p in pools if p.name != pool.name and p.span and p.span.overlaps(pool.span))
    if other := min(others, key=lambda pool: pool.name, default=None):
        return "overlap", f"{pool.cidr} overlaps pool {other.name}, {other.cidr}"
    return None


NEAR_LIMIT_PERCENT = 80
MOSTLY_RESERVED = "IPReservations hold most of it"


class Unanswered(NamedTuple):
    """Why the model cannot say whether a waiting pod would be served."""

    unseen: str
    # The refusal that what we can see points to, if any.
    likely: str


def refusal(answer: Answer, node: str, pod: Pod | None = None) -> Finding | None:
    if answer.outcome is not Outcome.REFUSED:
        return None
    return Finding(
        kind=Kind.CANNOT_ALLOCATE,
        reason=answer.reason,
        name=pod.name if pod else node,
        address=answer.address,
        pod=pod.name if pod else "",
        node=node,
        pool=answer.pools[0] if len(answer.pools) == 1 else "",
        pools=answer.pools,
        detail=answer.detail,
        fix=answer.fix,
        version=pod.request.uid if pod and pod.request else "",
    )


def invalid_pools(pools: Pools) -> Iterator[Finding]:
    for pool in pools:
        if problem := _problem(pool, pools):
            reason, detail = problem
            yield Finding(
                kind=Kind.INVALID_POOL, reason=reason, name=pool.name, pool=pool.name, detail=detail
            )


def _problem(pool: Pool, pools: Pools) -> tuple[str, str] | None:
    if pool.span is None:
        return "unreadable", pool.unreadable
    return pool_problem(pool, pools.overlapping(pool.span))


def exhausted_pools(uses: Sequence[PoolUse], allocator: Allocator) -> Iterator[Finding]:
    for use in uses:
        pool = use.pool
        if pool is None or (use.free and use.free_blocks) or not allocator.is_enabled(pool):
            continue
        # Only nodes need blocks of their own, and Calico can take one's empty block for another.
        if use.free and (not allocator.serves_pods(pool) or allocator.has_claimable_block(pool)):
            continue
        detail = f"{use.allocated} allocated, {use.reserved} reserved, {use.free} free"
        yield Finding(
            kind=Kind.POOL_EXHAUSTED,
            reason="no-free-block" if use.free else "no-free-address",
            name=pool.name,
            pool=pool.name,
            detail=f"{detail}: {MOSTLY_RESERVED}" if use.is_mostly_reserved else detail,
        )


def block_limits(
    node: Node, allocator: Allocator, limit: int, affinities: Counter[str]
) -> Iterator[Finding]:
    """`affinities` counts all of each node's, so Calico's count is never higher."""
    for family in (4, 6) if affinities[node.name] * 100 >= limit * NEAR_LIMIT_PERCENT else ():
        count = allocator.blocks_counted(node, family)
        if count and count * 100 >= limit * NEAR_LIMIT_PERCENT:
            yield Finding(
                kind=Kind.BLOCK_LIMIT,
                reason="at-limit" if count >= limit else "near-limit",
                name=f"{node.name}/IPv{family}",
                node=node.name,
                detail=f"{count} of {limit} IPv{family} blocks",
            )
