"""A pool or a CIDR, for someone who wants it empty: what remains, and whether it may go."""

from typing import Any

from ipamgc.commands.explain.inquiry import Inquiry
from ipamgc.commands.explain.remains import Remains, remains_in
from ipamgc.commands.explain.steps import Plan
from ipamgc.commands.explain.subject import Referent
from ipamgc.core.model import ObjectKind, Pool
from ipamgc.core.words import counted, named


def explain_range(inquiry: Inquiry, referent: Referent) -> dict[str, Any]:
    span, pools = referent.span, inquiry.allocator.pools.by_name
    pool = pools.get(referent.name) if referent.kind == "pool" else None
    if span is None:
        state = f"would not decode ({pool.unreadable})" if pool else "does not exist"
        return {"exists": bool(pool), "state": f"Pool {referent.name} {state}"}
    around = [p.name for p in pools.values() if p.span and p.span.overlaps(span)]
    remains = remains_in(inquiry, span)
    plan = Plan(inquiry, span, pool, remains)
    obstacles = _obstacles(inquiry, remains, plan)
    return {
        "exists": bool(around or remains.blocks or remains.holders),
        "state": _state(inquiry, referent, pool, around),
        "cidr": pool.cidr if pool else referent.name,
        "pools": around,
        "blocks": remains.blocks,
        "remaining": remains.counts,
        "holders": remains.holders,
        "restart": remains.names("pod"),
        "safeToDelete": not obstacles,
        "why": ", and ".join(obstacles) or "nothing uses it, and Calico hands out no more of it",
        "steps": [{"text": step.text, "commands": list(step.commands)} for step in plan.steps()],
    }


def _state(inquiry: Inquiry, referent: Referent, pool: Pool | None, around: list[str]) -> str:
    if pool is None:
        where = f"overlaps {named('pool', around)}" if around else "is in no pool"
        return f"{referent.name} {where}"
    off = inquiry.allocator.pools.why_off(pool)
    state = off.why if off else "is enabled"
    return f"Pool {pool.name} ({pool.cidr}, in blocks of /{pool.block_size}) {state}"


def _obstacles(inquiry: Inquiry, remains: Remains, plan: Plan) -> list[str]:
    cache = inquiry.cache
    obstacles = {
        f"it has {counted(remains.in_use, 'address')} in use": remains.in_use,
        "Calico may still hand out addresses from it": plan.still_open,
        "it has an invalid block": remains.invalid_blocks,
        "the IPPools were not seen": ObjectKind.POOL in cache.unseen,
    }
    return [text for text, holds in obstacles.items() if holds]
