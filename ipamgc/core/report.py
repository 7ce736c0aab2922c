"""The parts of the report that `check -o json` and /debug/findings share."""

from collections import Counter
from collections.abc import Iterable, Sequence

from msgspec import Struct

from ipamgc.core.allocator import PoolUse
from ipamgc.core.catalogue import Kind
from ipamgc.core.findings import NO_POOL, Finding


class Json(Struct, rename="camel", omit_defaults=True):
    """A field that has a default is left out while it has that value."""


class Summary(Json):
    blocks: int
    allocations: int
    in_use: int
    leaked: int

    @classmethod
    def of(cls, uses: Sequence[PoolUse], findings: Iterable[Finding]) -> "Summary":
        kinds, allocations = Counter(f.kind for f in findings), sum(use.allocated for use in uses)
        leaked, cooling = kinds[Kind.LEAKED_ADDRESS], kinds[Kind.COOLING_ADDRESS]
        blocks = sum(use.blocks for use in uses)
        return cls(blocks, allocations, allocations - leaked - cooling, leaked)


class PoolRow(Json):
    name: str
    cidr: str
    disabled: bool
    size: int
    allocated: int
    reserved: int
    free: int
    borrowed: int
    blocks: int
    free_blocks: int
    kept_unclaimed: dict[str, int]

    @classmethod
    def of(cls, use: PoolUse) -> "PoolRow":
        pool = use.pool
        return cls(
            name=pool.name if pool else NO_POOL,
            cidr=pool.cidr if pool else "",
            disabled=bool(pool and pool.retired),
            size=use.size,
            allocated=use.allocated,
            reserved=use.reserved,
            free=use.free,
            borrowed=use.borrowed,
            blocks=use.blocks,
            free_blocks=use.free_blocks,
            kept_unclaimed=dict(sorted(use.kept.items())),
        )
