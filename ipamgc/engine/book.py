"""Books the addresses of one block: affinity if the block is new, handles, then the block."""

from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from datetime import UTC, datetime

import structlog

from ipamgc.cache.fresh import FreshView
from ipamgc.core import edits
from ipamgc.core.addresses import Span
from ipamgc.core.faults import block_faults, blockless_faults
from ipamgc.core.findings import Finding, Kind
from ipamgc.core.model import ObjectKind
from ipamgc.core.pools import block_span_at, pool_of
from ipamgc.core.repairs import Repair, Repairer
from ipamgc.core.verdicts import Judge
from ipamgc.datastore.protocol import Stored
from ipamgc.engine import collect
from ipamgc.engine.writer import Action, Writes
from ipamgc.errors import RequestError
from ipamgc.timing import for_each, wall_clock

log = structlog.get_logger()

_WINDOWS_RESERVATION = {
    "handle_id": "windows-reserved-ipam-handle",
    "secondary": {"note": "windows host rsvd"},
}


class BookAddresses(Action):
    # All at once: a new block draws the traffic of every address in it, booked or not.
    batch = 1 << 16
    urgent = True

    async def read_first(self, fresh: FreshView) -> None:
        # A DEL blanks the pod before it frees the address, so a pod read after the block shows it.
        await fresh.settle(lambda judge: judge.block(self.name))

    def judge_again(self, judge: Judge) -> list[Finding]:
        repairer, suspected = self._repairer(judge), {finding.key for finding in self.suspects}
        found = [f for f in self._faults(judge) if f.key in suspected and not repairer.refusal(f)]
        for finding in found:
            judge.handle_blocks(self.store.handle_name(repairer.repair(finding).handle))
            if finding.handle:
                judge.view.handle(self.store.handle_name(finding.handle))
        if found and not judge.block(self.name):
            self._owner(judge, found)
        return found

    def _repairer(self, judge: Judge) -> Repairer:
        return Repairer(judge, self.cache, self.repair_options, self.store.handle_name)

    def _span(self, judge: Judge) -> Span | None:
        if block := judge.block(self.name):
            return block.span
        address = self.suspects[0].address or 0
        pool = pool_of(judge.view.pools(), Span(address, address))
        return block_span_at(pool, address) if pool else None

    def _faults(self, judge: Judge) -> list[Finding]:
        if block := judge.block(self.name):
            lost = (f.handle for f in self.suspects if f.kind is Kind.MISSING_HANDLE)
            names = map(self.store.handle_name, lost)
            return block_faults(judge, block, {n for n in names if not judge.view.handle(n)})
        span = self._span(judge)
        claims = judge.view.claims(span) if span else {}
        return [f for held in claims.items() for f in blockless_faults(judge.view, *held)]

    def _owner(self, judge: Judge, findings: Sequence[Finding]) -> str:
        """Of a new block: the node that an affinity names, else the one with most of it."""
        view = judge.view
        known = (view.affinity(a.name) for a in self.cache.affinity_table.find(self.name))
        named = [a for a in known if a and not a.deleted and not a.virtual and view.node(a.node)]
        named.sort(key=lambda affinity: (affinity.state != "confirmed", affinity.node))
        counts = Counter(sorted(finding.node for finding in findings))
        return named[0].node if named else counts.most_common(1)[0][0]

    def former(self, finding: Finding, fresh: FreshView) -> edits.Spec:
        block = fresh.stored(ObjectKind.BLOCK, self.name)
        if block is None:
            return {"block": None}
        ordinal = (finding.address or 0) - block.record.span.first
        booked = block.spec["allocations"][ordinal] is not None
        former = edits.former_attributes(block.spec, ordinal) if booked else {"ordinal": ordinal}
        return {**former, "lastWriter": block.last_writer} if block.last_writer else former

    async def write(self, due: Sequence[Finding], fresh: FreshView, writes: Writes) -> None:
        judge, block = Judge(fresh), fresh.stored(ObjectKind.BLOCK, self.name)
        repairer, span = self._repairer(judge), self._span(judge)
        assert span
        repairs = [((f.address or 0) - span.first, repairer.repair(f)) for f in due]
        bookings = {ordinal: _attribute(repair) for ordinal, repair in repairs if repair.owner}
        owner = "" if block else self._owner(judge, due)
        before = block.spec if block else self._new_block(judge, span, owner)
        after, cidr = edits.book_ordinals(before, bookings), before["cidr"]
        if not block:
            await collect.claim(writes, self.store.affinity_name(owner, cidr), owner, cidr)

        held = (after["attributes"][index] for index in after["allocations"] if index is not None)
        ids = (attribute.get("handle_id", "").partition("\r")[0] for attribute in held)
        counts = Counter(map(self.store.handle_name, ids))

        async def count_up(handle_id: str) -> None:
            name = self.store.handle_name(handle_id)
            # A handle that is made anew must name its other blocks too, or a DEL would miss them.
            wanted = {
                b.cidr: len(judge.handle_bookings(b, name)) for b in judge.handle_blocks(name)
            }
            wanted[cidr] = counts[name]
            handle = fresh.stored(ObjectKind.HANDLE, name)
            await collect.count_at_least(writes, name, handle_id, handle, +Counter(wanted))

        await for_each(sorted({repair.handle for _, repair in repairs}), count_up)
        if block is None:
            await writes.create(ObjectKind.BLOCK, self.name, after)
        elif bookings:
            await writes.update(block, after)
        writes.done()
        if block is None:
            await collect.confirm(writes, self.store.affinity_name(owner, cidr), owner, cidr)
        else:
            await self._count_down_displaced(block, bookings, fresh, writes)
        await for_each([finding for finding in due if finding.pod], lambda f: _look_back(f, writes))

    def _new_block(self, judge: Judge, span: Span, owner: str) -> edits.Spec:
        claimed = {address - span.first for address in judge.view.claims(span)}
        block, node = (
            edits.new_block(span, owner, now=wall_clock(), last=claimed),
            judge.view.node(owner),
        )
        reserved = (
            {0, 1, 2, span.size - 1} - claimed if node and node.windows and span.size > 4 else ()
        )
        return edits.book_ordinals(block, dict.fromkeys(reserved, _WINDOWS_RESERVATION))

    async def _count_down_displaced(
        self, block: Stored, bookings: dict[int, edits.Spec], fresh: FreshView, writes: Writes
    ) -> None:
        displaced = Counter(
            a.handle_name
            for a in block.record.allocations
            if a.ordinal in bookings
            and a.handle_name != self.store.handle_name(bookings[a.ordinal]["handle_id"])
        )
        await collect.count_down(writes, fresh, block.record.cidr, displaced)


def _attribute(repair: Repair) -> edits.Spec:
    now = datetime.fromtimestamp(wall_clock(), UTC).strftime("%Y-%m-%d %H:%M:%S.%f +0000 UTC")
    owner = repair.owner or {}
    secondary = {**owner, "timestamp": now} if "pod" in owner else owner
    return {"handle_id": repair.handle, "secondary": secondary}


async def _look_back(finding: Finding, writes: Writes) -> None:
    """A DEL between our reads and our write has missed the booking. It is then an ordinary leak."""
    with suppress(RequestError):
        pod = await writes.read(ObjectKind.POD, finding.pod)
        if pod is None or pod.record.claim.stale or finding.address not in pod.record.claims:
            log.info(
                "the pod ended during its repair; its address is now a leak", **finding.as_json()
            )
