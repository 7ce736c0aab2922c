"""The JSON that `check -o json` prints and /debug/findings serves."""

from collections import Counter
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, Any

from ipamgc.cache.cache import Cache
from ipamgc.commands.leak_sources import leak_sources
from ipamgc.core.addresses import IPV6, LAST_ADDRESS, Span, format_address, gaps
from ipamgc.core.allocator import PoolUse
from ipamgc.core.diagnosis import diagnose
from ipamgc.core.findings import NO_POOL, REPORTED, Finding, Kind
from ipamgc.core.shortages import Unanswered
from ipamgc.core.verdicts import IN_USE, bookings
from ipamgc.core.words import counted
from ipamgc.errors import SetupError

if TYPE_CHECKING:
    from ipamgc.commands.snapshot import Snapshot

_EVERY_IPV6_ADDRESS = Span(IPV6, LAST_ADDRESS)
_MOST_NOTES = 10


def document(snapshot: "Snapshot", *, nodes: int) -> dict[str, Any]:
    """`nodes` is the most nodes, and the most sources of each sort, to list."""
    cache, uses, findings = snapshot.cache, snapshot.surveyor.uses, snapshot.findings
    for pool in cache.pools():
        if pool.span == _EVERY_IPV6_ADDRESS:
            raise SetupError(
                f"IPPool {pool.name} has the CIDR {pool.cidr}, which is every IPv6 address and "
                "which Calico's own validation refuses: give the pool a real range, or delete it"
            )
    unanswered = snapshot.surveyor.outlook.unanswered
    maybe_refused = sum(count for why, count in unanswered.items() if why.likely)
    return {
        "diagnosis": diagnose(findings, uses, maybe_refused)._asdict(),
        "summary": summary(uses, findings),
        "kept": kept(uses, findings),
        "findings": [finding.as_json() for finding in findings if finding.kind in REPORTED],
        "leakSources": leak_sources(snapshot, most=nodes),
        "pools": pools(uses),
        "nodes": top_nodes(uses, nodes),
        "outsideEnabledPools": outside_enabled_pools(cache) if cache.pools() else 0,
        "configuration": configuration(cache),
        "clusterGUID": cache.info.guid if cache.info else "",
        "warnings": snapshot.warnings,
        "notes": [*map(_note, unanswered.most_common(_MOST_NOTES))],
    }


def _note(unanswered: tuple[Unanswered, int]) -> str:
    (unseen, likely), count = unanswered
    note = f"Cannot tell whether Calico would serve {counted(count, 'waiting pod')}"
    return f"{note}: that rests on {unseen}." + (f" As far as we see, {likely}." if likely else "")


def kept(uses: Sequence[PoolUse], findings: Sequence[Finding]) -> dict[str, int]:
    """The summary's `inUse` by the reason of each verdict, largest first."""
    reasons = sum((use.kept for use in uses), Counter[str]())
    reasons[IN_USE.reason] = summary(uses, findings)["inUse"] - reasons.total()
    return dict(sorted((+reasons).items(), key=lambda item: (-item[1], item[0])))


def summary(uses: Sequence[PoolUse], findings: Iterable[Finding]) -> dict[str, int]:
    kinds = Counter(finding.kind for finding in findings)
    allocations = sum(use.allocated for use in uses)
    leaked, cooling = kinds[Kind.LEAKED_ADDRESS], kinds[Kind.COOLING_ADDRESS]
    return {
        "blocks": sum(use.blocks for use in uses),
        "allocations": allocations,
        "inUse": allocations - leaked - cooling,
        "leaked": leaked,
    }


def pools(uses: Sequence[PoolUse]) -> list[dict[str, Any]]:
    return [
        {
            "name": use.pool.name if use.pool else NO_POOL,
            "cidr": use.pool.cidr if use.pool else "",
            "disabled": bool(use.pool and use.pool.retired),
            "size": use.size,
            "allocated": use.allocated,
            "reserved": use.reserved,
            "free": use.free,
            "borrowed": use.borrowed,
            "blocks": use.blocks,
            "freeBlocks": use.free_blocks,
            "keptUnclaimed": dict(sorted(use.kept.items())),
        }
        for use in uses
    ]


def top_nodes(uses: Sequence[PoolUse], most: int) -> list[dict[str, Any]]:
    allocated, blocks, borrowed = Counter[str](), Counter[str](), Counter[str]()
    for use in uses:
        allocated.update(use.allocated_by_node)
        blocks.update(use.blocks_by_node)
        borrowed.update(use.borrowed_by_node)
    fullest = sorted(allocated.keys() - {""}, key=lambda node: (-allocated[node], node))
    return [
        {"name": n, "allocations": allocated[n], "blocks": blocks[n], "borrowed": borrowed[n]}
        for n in fullest[:most]
    ]


def configuration(cache: Cache) -> dict[str, Any]:
    ipam_config = cache.ipam_config
    return {
        "strictAffinity": ipam_config.strict_affinity,
        "autoAllocateBlocks": ipam_config.auto_allocate_blocks,
        "maxBlocksPerHost": ipam_config.block_limit,
        "ipCooldownSeconds": ipam_config.cooldown_seconds,
    }


def blocks(cache: Cache) -> list[dict[str, Any]]:
    listed = []
    for block in filter(None, map(cache.block, cache.block_table.names())):
        size = block.span.size if block.span else 0
        used = len(block.allocations)
        listed.append(
            {"cidr": block.cidr, "affinity": block.affinity, "size": size, "allocated": used}
        )
    return listed


def borrowed(cache: Cache) -> list[dict[str, Any]]:
    return [
        {"ip": format_address(address), "node": held.node, "pod": held.pod, "lender": block.host}
        for block in filter(None, map(cache.block, cache.block_table.names()))
        for _, address, held in bookings(block)
        if held.node and held.node != block.host
    ]


def outside_enabled_pools(cache: Cache) -> int:
    """Addresses in use that Calico would not hand out today: other networks, or old pools."""
    enabled = [pool.span for pool in cache.pools() if pool.span and not pool.retired]
    return sum(len(cache.claims(gap)) for gap in gaps(Span(0, LAST_ADDRESS), enabled))
