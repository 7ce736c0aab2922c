"""Judges the cache, or the dirty part of it, and writes what it finds in the ledger."""

import itertools
from collections import Counter
from collections.abc import Awaitable, Callable, Container, Iterable
from dataclasses import replace
from typing import NamedTuple

from ipamgc.cache import usability
from ipamgc.cache.cache import Cache, claims_of_missing_block, missing_blocks
from ipamgc.cache.changes import Dirty
from ipamgc.core import garbage
from ipamgc.core.addresses import Address, block_name
from ipamgc.core.allocator import PoolUse
from ipamgc.core.disposition import Ledger
from ipamgc.core.faults import block_faults, blockless_faults
from ipamgc.core.findings import Finding, Kind
from ipamgc.core.model import ObjectKind
from ipamgc.core.verdicts import Judge, Outcome, bookings
from ipamgc.engine.outlook import Outlook
from ipamgc.timing import TimeSlice, for_each, monotonic

_OUTLOOK = (
    Kind.CANNOT_ALLOCATE,
    Kind.INVALID_POOL,
    Kind.POOL_EXHAUSTED,
    Kind.BLOCK_LIMIT,
    Kind.NO_TUNNEL_ADDRESS,
    Kind.POOL_OVERLAP,
)
# Orphans tend to name the same few blocks, which are then decoded once.
_BLOCKS_HELD = 16


class Area(NamedTuple):
    """What is judged as one: a block (even a missing one), a handle, or the outlook."""

    kind: str
    name: str = ""


def area_of(finding: Finding) -> Area:
    if finding.kind in _OUTLOOK:
        return Area("outlook")
    if finding.kind is Kind.ORPHAN_HANDLE:
        return Area("handle", finding.name)
    if finding.kind is Kind.STALE_AFFINITY:
        return Area("block", block_name(finding.block))
    return Area("block", finding.name)


class Surveyor:
    def __init__(
        self, cache: Cache, vm_is_gone: Callable[[str], Awaitable[bool]] | None = None
    ) -> None:
        self.cache = cache
        self.ledger = Ledger()
        self.outlook = Outlook(cache)
        self.blocks_judged = 0
        self._look_up_vm = vm_is_gone
        self._kept: dict[str, Counter[str]] = {}
        self._calico_allocates = True

    @property
    def uses(self) -> list[PoolUse]:
        return self.outlook.uses

    async def survey(self, dirty: Dirty, unjudgeable: Container[Address | None] = ()) -> None:
        cache, ledger, time_slice = self.cache, self.ledger, TimeSlice()
        # One time for the whole survey, so that what is found together falls due together.
        now = monotonic()
        if (calico_allocates := not usability.other_ipam(cache)) != self._calico_allocates:
            self._calico_allocates, dirty = calico_allocates, replace(dirty, everything=True)
        blocks, handles = await self._areas(dirty)

        # One judge, so that a pod or handle that spans many blocks is summed up once. What changes
        # while we pause is dirty for the next pass, and only fresh reads decide a write.
        judge = Judge(cache)
        vms_by_block: dict[str, set[str]] = {}
        for name in blocks:
            cache.vms_asked = set()
            self._block(judge, name, now, unjudgeable)
            if cache.vms_asked:
                vms_by_block[name] = cache.vms_asked
            await time_slice.yield_if_spent()
        cache.vms_asked = set().union(*vms_by_block.values())
        judge = Judge(cache)
        for name in await self._look_up_vms(vms_by_block, again=dirty.everything):
            self._block(judge, name, now, unjudgeable)
            await time_slice.yield_if_spent()

        unused = cache.handle_table.unmentioned() if dirty.everything else ()
        changes = -1
        for names in itertools.chain([handles], unused):
            for name in names:
                if changes != cache.block_table.changes or judge.blocks_held > _BLOCKS_HELD:
                    changes = cache.block_table.changes
                    judge.forget_blocks()
                self._handle(judge, name, now)
                await time_slice.yield_if_spent()
            await time_slice.yield_if_spent()
        ahead = await self.outlook.look(
            dirty, self._kept, unjudgeable, calico_allocates=calico_allocates
        )
        ledger.record(Area("outlook"), ahead, now)
        for node in ledger.gone_nodes():
            if cache.node(node) or not cache.blocks_with_node(node):
                ledger.forget_node(node)

    def forget_cleared_leaks(
        self, blocks: Iterable[str], pod: str, claims: Container[Address]
    ) -> None:
        """Stop the clock of what a pod's change made no leak, lest it change back unseen."""
        judge = Judge(self.cache)
        for name in blocks:
            area = Area("block", name)
            touched = {
                entry.finding.address: entry.finding
                for entry in self.ledger.entries(area)
                if entry.finding.kind is Kind.LEAKED_ADDRESS
                and (entry.finding.pod == pod or entry.finding.address in claims)
            }
            for block in judge.blocks([name] if touched else []):
                for booking in bookings(block):
                    finding = touched.get(booking.address)
                    if finding and judge.verdict(booking).outcome is Outcome.KEEP:
                        self.ledger.forget(area, finding)

    async def _areas(self, dirty: Dirty) -> tuple[set[str], set[str]]:
        """The blocks and handles to judge."""
        cache, time_slice = self.cache, TimeSlice()
        blocks, handles = set(dirty.blocks), set(dirty.handles)
        if dirty.everything:
            self._kept = {}
            blocks.update(cache.block_table.names())
            blocks.update(block_name(a.cidr) for a in cache.affinities())
            for area in self.ledger.areas():
                if isinstance(area, Area) and area.name:
                    (blocks if area.kind == "block" else handles).add(area.name)
            for name in missing_blocks(cache) if self._calico_allocates else ():
                blocks.add(name)
                await time_slice.yield_if_spent()
        # A verdict can rest on the node's other blocks, so a node is judged as a whole.
        for node in dirty.nodes.union(*map(cache.block_table.nodes_in, dirty.blocks)) - {""}:
            blocks.update(cache.blocks_with_node(node))
            await time_slice.yield_if_spent()
        return blocks, handles

    def _block(
        self, judge: Judge, name: str, now: float, unjudgeable: Container[Address | None]
    ) -> None:
        cache, kept = self.cache, Counter[str]()
        judge.forget_blocks()
        found = [garbage.stale_affinity(judge, a.name) for a in cache.affinity_table.find(name)]
        if block := judge.block(name):
            found += garbage.address_garbage(judge, block, kept=kept)
            found.append(garbage.empty_block(judge, block))
            found += block_faults(judge, block, cache.handle_table.missing(block.handle_names))
            if block.problem:
                kept["invalid-block"] = len(block.allocations)
            if ObjectKind.POOL in cache.unseen:
                found = [f for f in found if f and f.kind is not Kind.POOL_MISSING]
        elif self._calico_allocates:
            # The pools of a host-local cluster are full of addresses that Calico never booked.
            for address, claims in claims_of_missing_block(cache, name).items():
                found += blockless_faults(cache, address, claims)
        self._kept.pop(name, None)
        if kept.total():
            self._kept[name] = kept
        self.blocks_judged += 1
        findings = (f for f in found if f and f.address not in unjudgeable)
        self.ledger.record(Area("block", name), findings, now)

    def _handle(self, judge: Judge, name: str, now: float) -> None:
        orphan = None if self.cache.blocks_with_handle(name) else garbage.orphan_handle(judge, name)
        self.ledger.record(Area("handle", name), [orphan] if orphan else [], now)

    async def _look_up_vms(self, vms_by_block: dict[str, set[str]], *, again: bool) -> list[str]:
        """The blocks whose VMs now have another answer."""
        look_up, before = self._look_up_vm, self.cache.vms_gone
        if look_up is None:
            return []
        answers = {} if again else dict(before)

        async def ask(name: str) -> None:
            answers[name] = await look_up(name)

        await for_each(self.cache.vms_asked - answers.keys(), ask)
        self.cache.vms_gone = answers
        return [
            block
            for block, vms in vms_by_block.items()
            if any(answers[vm] != before.get(vm, False) for vm in vms)
        ]
