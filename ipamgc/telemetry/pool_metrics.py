"""The series of each pool, with what alerts need to tell a full pool from a refused pod."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from ipamgc.core.allocator import PoolUse
from ipamgc.core.model import Pool

_EVERYTHING = "all()"


def pool_rows(uses: Sequence[PoolUse]) -> Iterator[tuple[str, str, Mapping[Any, float], str]]:
    pools = {use.pool: use for use in uses if use.pool}

    def each(attribute: str) -> dict[Pool, int]:
        return {pool: getattr(use, attribute) for pool, use in pools.items()}

    for name, description, series in (
        ("size_addresses", "Addresses in the pool.", each("size")),
        ("allocated_addresses", "Addresses allocated, leaks included.", each("allocated")),
        ("reserved_addresses", "Addresses under an IPReservation.", each("reserved")),
        ("free_addresses", "Addresses neither allocated nor reserved.", each("free")),
        ("borrowed_addresses", "Addresses used outside their block's node.", each("borrowed")),
        ("size_blocks", "Blocks that the pool can hold.", each("total_blocks")),
        ("blocks", "Blocks that exist.", each("blocks")),
        ("free_blocks", "Blocks that can still be claimed.", each("free_blocks")),
        ("disabled", "1 if Calico allocates nothing from it.", {p: p.retired for p in pools}),
        ("serves_pods", "1 if pods can get addresses from it.", {p: _serves(p) for p in pools}),
        ("fallback_addresses", "Free in pools that take its pods.", _fallback(each("free"))),
        ("fallback_blocks", "Free in pools that take its pods.", _fallback(each("free_blocks"))),
    ):
        yield f"pool_{name}", description, {p.name: n for p, n in series.items()}, "pool"
    fullest = {pool.name: use.fullest_node for pool, use in pools.items()}
    counts = {(name, node): count for name, (node, count) in fullest.items() if node}
    yield "pool_fullest_node_addresses", "Addresses of the fullest node.", counts, "pool node"


def _serves(pool: Pool) -> bool:
    return pool.allocatable and not pool.retired and "Workload" in pool.allowed_uses


def _audience(pool: Pool) -> tuple[int, str, str]:
    nodes, namespaces = pool.node_selector.strip(), pool.namespace_selector.strip()
    return pool.span.family if pool.span else 0, nodes or _EVERYTHING, namespaces or _EVERYTHING


def _fallback(free: Mapping[Pool, int]) -> dict[Pool, int]:
    """What is free in the other pools that surely take each pool's pods, going by selector text."""
    automatic = {pool: n for pool, n in free.items() if _serves(pool) and not pool.manual}
    by_audience = Counter[tuple[int, str, str]]()
    for pool, count in automatic.items():
        by_audience[_audience(pool)] += count
    fallback = dict.fromkeys(free, 0)
    for pool, own in automatic.items():
        family, nodes, namespaces = _audience(pool)
        wider = {(family, a, b) for a in (nodes, _EVERYTHING) for b in (namespaces, _EVERYTHING)}
        fallback[pool] = sum(by_audience[audience] for audience in wider) - own
    return fallback
