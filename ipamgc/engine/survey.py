"""Judges the cache, or the dirty part of it, and writes what it finds in the ledger."""

import itertools
from collections import Counter
from collections.abc import Container, Iterable
from dataclasses import replace

from ipamgc.cache import usability
from ipamgc.cache.cache import Cache, missing_blocks
from ipamgc.cache.changes import Dirty
from ipamgc.core.addresses import Address, block_name
from ipamgc.core.allocator import PoolUse
from ipamgc.core.catalogue import Kind, Rule
from ipamgc.core.disposition import Scope
from ipamgc.core.faults import stale_endpoints
from ipamgc.core.judging import find, find_again
from ipamgc.core.ledger import Area, Ledger
from ipamgc.core.model import Pod
from ipamgc.core.verdicts import Judge
from ipamgc.core.view import Lookups
from ipamgc.datastore.protocol import Datastore
from ipamgc.engine.outlook import Outlook
from ipamgc.errors import RequestError
from ipamgc.telemetry.logs import log
from ipamgc.timing import collect_paced, for_each, monotonic, paced, retry

# Orphans tend to name the same few blocks, which are then decoded once.
_BLOCKS_HELD = 16


class Surveyor:
    def __init__(self, cache: Cache, store: Datastore | None = None) -> None:
        """A dump has no `store`, so no VM of it is proven gone."""
        self.cache, self._store = cache, store
        self.ledger = Ledger()
        self.outlook = Outlook(cache)
        self.blocks_judged = 0
        # Both by block.
        self.missing_pods: dict[str, tuple[str, ...]] = {}
        self._kept: dict[str, Counter[str]] = {}

    @property
    def uses(self) -> list[PoolUse]:
        return self.outlook.uses

    def count_pods(self, scope: Scope) -> int:
        by_pool = {use.pool.name: use.allocated for use in self.uses if use.pool}
        return scope.count_pods(self.cache.pod_table.count_by_namespace(), by_pool)

    async def survey(self, dirty: Dirty, unjudgeable: Container[Address | None] = ()) -> None:
        cache, ledger = self.cache, self.ledger
        # One time for the whole survey, so that what is found together falls due together.
        now, before = monotonic(), (cache.other_ipam, cache.installation)
        cache.installation = self._store.installation if self._store else cache.installation
        cache.other_ipam = usability.other_ipam(cache)
        if before != (cache.other_ipam, cache.installation):
            dirty = replace(dirty, everything=True)
        blocks, handles = await self._areas(dirty)

        # One judge, so that a pod or handle that spans many blocks is summed up once. What changes
        # while we pause is dirty for the next pass, and only fresh reads decide a write.
        judge = Judge(cache)
        vms_by_block: dict[str, set[str]] = {}
        async for name in paced(blocks):
            cache.vms_asked = set()
            self._block(judge, name, now, unjudgeable)
            if cache.vms_asked:
                vms_by_block[name] = cache.vms_asked
        cache.vms_asked = set().union(*vms_by_block.values())
        judge = Judge(cache)
        async for name in paced(await self._look_up_vms(vms_by_block, again=dirty.everything)):
            self._block(judge, name, now, unjudgeable)

        unused = cache.unmentioned_handles() if dirty.everything else ()
        changes = -1
        async for names in paced(itertools.chain([handles], unused)):
            async for name in paced(names):
                if changes != cache.block_table.changes or judge.blocks_held > _BLOCKS_HELD:
                    changes = cache.block_table.changes
                    judge.forget_blocks()
                orphans = [] if cache.blocks_with_handle(name) else find(judge, Rule.HANDLE, name)
                ledger.record(Area(handle=name), orphans, now)
        ahead = await self.outlook.look(dirty, self._kept, unjudgeable)
        strays = self._store.stray_endpoints() if self._store else {}
        ledger.record(Area(), [*ahead, *stale_endpoints(cache, strays)], now)
        async for address in paced(list(cache.used_elsewhere) if dirty.everything else ()):
            if not Lookups(cache).bookings_at(address):
                cache.keep_silent_uses(address)
        for node in list(ledger.node_gone_since):
            if cache.node(node) or not cache.blocks_with_node(node):
                del ledger.node_gone_since[node]

    def forget_cleared_leaks(self, blocks: Iterable[str], pod: Pod) -> None:
        """Stop the clock of what a pod's change made no leak, lest it change back unseen."""
        for name in blocks:
            touched = [
                entry.finding
                for entry in self.ledger.areas.get(Area(name), ())
                if entry.finding.kind is Kind.LEAKED_ADDRESS
                and (entry.finding.pod == pod.name or entry.finding.address in pod.claims)
            ]
            still = {f.key for f in find_again(Judge(self.cache), touched)} if touched else ()
            for finding in touched:
                if finding.key not in still:
                    self.ledger.forget(finding)

    async def _areas(self, dirty: Dirty) -> tuple[set[str], set[str]]:
        """The blocks and handles to judge."""
        cache, blocks, handles = self.cache, set(dirty.blocks), set(dirty.handles)
        if dirty.everything:
            blocks.update(cache.block_table.uses, self._kept, self.missing_pods)
            blocks.update(block_name(a.cidr) for a in cache.affinities())
            blocks.update(area.block for area in self.ledger.areas if area.block)
            handles.update(area.handle for area in self.ledger.areas if area.handle)
        if (dirty.everything or dirty.missing_blocks) and not cache.other_ipam:
            blocks.update(await collect_paced(missing_blocks(cache)))
        # A verdict can rest on the node's other blocks, so a node is judged as a whole.
        uses = filter(None, map(cache.block_table.uses.get, dirty.blocks))
        nodes = dirty.nodes.union(*({use.host, *use.by_node} for use in uses)) - {""}
        async for node in paced(nodes):
            blocks.update(cache.blocks_with_node(node))
        return blocks, handles

    def _block(
        self, judge: Judge, name: str, now: float, unjudgeable: Container[Address | None]
    ) -> None:
        judge.forget_blocks()
        judge.kept, judge.missing_pods = Counter(), set()
        rules = [(Rule.AFFINITY, affinity.name) for affinity in self.cache.affinities_of(name)]
        rules += [(Rule.ADDRESSES, name), (Rule.EMPTY_BLOCK, name), (Rule.FAULTS, name)]
        # The pools of a host-local cluster are full of addresses that Calico never booked.
        found = [] if self.cache.other_ipam else [f for rule in rules for f in find(judge, *rule)]
        for mismatch in (finding for finding in found if finding.kind is Kind.NODE_MISMATCH):
            self.cache.note_use(mismatch.address or 0, mismatch.node)
        self.ledger.record(Area(name), (f for f in found if f.address not in unjudgeable), now)
        if (block := judge.block(name)) and block.problem:
            judge.kept["invalid-block"] = len(block.allocations)
        self._kept.pop(name, None)
        self.missing_pods.pop(name, None)
        if judge.kept.total():
            self._kept[name] = judge.kept
        if judge.missing_pods:
            self.missing_pods[name] = tuple(judge.missing_pods)
        self.blocks_judged += 1

    async def _look_up_vms(self, vms_by_block: dict[str, set[str]], *, again: bool) -> list[str]:
        """The blocks whose VMs now have another answer."""
        store, before = self._store, self.cache.vms_gone
        if store is None:
            return []
        answers = {} if again else dict(before)

        async def ask(name: str) -> None:
            try:
                answers[name] = await retry(lambda: store.vm_is_gone(name))
            except RequestError as error:
                log.warning("cannot look up a VM; keeping its address", vm=name, error=str(error))
                answers[name] = False

        await for_each(self.cache.vms_asked - answers.keys(), ask)
        self.cache.vms_gone = answers
        changed = {vm for vm, gone in answers.items() if gone != before.get(vm, False)}
        return [block for block, vms in vms_by_block.items() if vms & changed]
