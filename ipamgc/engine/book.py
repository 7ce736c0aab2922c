"""Books the addresses of one block: affinity if the block is new, handles, then the block.

The block is what restores routes and prevents duplicates. So where many are lost, absent handles
are left out, and are made afterwards as `missing-handle`. A DEL in between leaves a plain leak.
"""

from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from datetime import UTC, datetime

from ipamgc.cache.fresh import FreshView
from ipamgc.core import edits
from ipamgc.core.addresses import Span, span_of_name
from ipamgc.core.catalogue import Remedy
from ipamgc.core.faults import holders
from ipamgc.core.findings import Finding
from ipamgc.core.model import ObjectKind
from ipamgc.core.repairs import NewAllocation, RefusedError, Repairer
from ipamgc.core.verdicts import Judge
from ipamgc.datastore.protocol import Stored
from ipamgc.engine import collect
from ipamgc.engine.writer import Action, Writer
from ipamgc.timing import for_each, wall_clock

# Up to this many addresses of a block are booked in Calico's own order, handles first.
_FEW = 4
_WINDOWS_RESERVATION = {
    "handle_id": "windows-reserved-ipam-handle",
    "secondary": {"note": "windows host rsvd"},
}


class BookAddresses(Action):
    # All at once: a new block draws the traffic of every address in it, booked or not.
    batch = 1 << 16
    rank = 0

    async def read_first(self, fresh: FreshView) -> None:
        # A DEL blanks the pod before it frees the address, so a pod read after the block shows it.
        await fresh.settle(lambda judge: judge.block(self.name))

    def judge_again(self, judge: Judge) -> list[Finding]:
        repairer, found = self._repairer(judge), {}
        for finding in super().judge_again(judge):
            with suppress(RefusedError):
                found[finding] = repairer.repair(finding).handle
        for finding, handle in found.items():
            if not self._handle_can_wait(finding, handle):
                judge.handle_blocks(self.store.handle_name(handle))
            if finding.handle:
                judge.view.handle(self.store.handle_name(finding.handle))
        if found and not judge.block(self.name):
            self._owner(judge)
        return [*found]

    def _repairer(self, judge: Judge) -> Repairer:
        return Repairer(judge, self.policy.repair_options, self.store.handle_name)

    def _handle_can_wait(self, finding: Finding, handle_id: str) -> bool:
        """One that exists cannot: nothing would show later that it fails to name this block."""
        many = finding.reason == "no-block" or len(self.suspects) > _FEW
        absent = not self.cache.handle(self.store.handle_name(handle_id))
        return many and absent and finding.traits.remedy is Remedy.BOOK

    @property
    def _span(self) -> Span:
        span = span_of_name(self.name)
        assert span
        return span

    def _owner(self, judge: Judge) -> str:
        """Of a new block: the node that an affinity names, else one whose tunnel is in it, else the
        one with most holders, whether or not they are booked now."""
        view = judge.view
        known = (view.affinity(a.name) for a in self.cache.affinities_of(self.name))
        named = [a for a in known if a and not a.deleted and not a.virtual and view.node(a.node)]
        if named:
            return min(named, key=lambda a: (a.state != "confirmed", a.node)).node
        claims = view.claims(self._span).items()
        held = [c for pair in claims for c in holders(view, *pair, None) if view.node(c.node)]
        counts, tunnels = Counter(c.node for c in held), {c.node for c in held if not c.pod}
        return min(tunnels or counts, key=lambda node: (-counts[node], node), default="")

    def former(self, finding: Finding, fresh: FreshView) -> edits.Spec:
        block = fresh.stored(ObjectKind.BLOCK, self.name)
        if block is None:
            return {"block": None}
        ordinal = (finding.address or 0) - block.record.span.first
        booked = block.spec["allocations"][ordinal] is not None
        former = edits.former_attributes(block.spec, ordinal) if booked else {"ordinal": ordinal}
        return {**former, "lastWriter": block.last_writer} if block.last_writer else former

    async def write(self, due: Sequence[Finding], fresh: FreshView, writer: Writer) -> None:
        judge, block = Judge(fresh), fresh.stored(ObjectKind.BLOCK, self.name)
        repairer, span = self._repairer(judge), block.record.span if block else self._span
        repairs = [(finding, repairer.repair(finding)) for finding in due]
        bookings = {(f.address or 0) - span.first: _attribute(r) for f, r in repairs if r.owner}
        whole = [(f, r) for f, r in repairs if not self._handle_can_wait(f, r.handle)]
        owner = "" if block else self._owner(judge)
        before = block.spec if block else self._new_block(judge, span, owner)
        after, cidr = edits.book_ordinals(before, bookings), before["cidr"]
        if not block:
            await collect.claim(writer, self.store.affinity_name(owner, cidr), owner, cidr)

        held = (after["attributes"][index] for index in after["allocations"] if index is not None)
        ids = (attribute.get("handle_id", "").partition("\r")[0] for attribute in held)
        counts = Counter(map(self.store.handle_name, ids))

        async def count_up(handle_id: str) -> None:
            name = self.store.handle_name(handle_id)
            # A handle that is made anew must name its other blocks too, or a DEL would miss them.
            blocks = judge.handle_blocks(name)
            wanted = {other.cidr: len(judge.handle_bookings(other, name)) for other in blocks}
            wanted[cidr] = counts[name]
            handle = fresh.stored(ObjectKind.HANDLE, name)
            await collect.count_at_least(writer, name, handle_id, handle, +Counter(wanted))

        await for_each(sorted({repair.handle for _, repair in whole}), count_up)
        if block is None:
            await writer.create(ObjectKind.BLOCK, self.name, after)
        elif bookings:
            await writer.update(block, after)
        writer.done()
        if block is None:
            await collect.confirm(writer, self.store.affinity_name(owner, cidr), owner, cidr)
        else:
            await self._count_down_displaced(block, bookings, fresh, writer)

    def _new_block(self, judge: Judge, span: Span, owner: str) -> edits.Spec:
        claimed = {address - span.first for address in judge.view.claims(span)}
        block = edits.new_block(span, owner, now=wall_clock(), last=claimed)
        node = judge.view.node(owner)
        reserved = (
            {0, 1, 2, span.size - 1} - claimed if node and node.windows and span.size > 4 else ()
        )
        return edits.book_ordinals(block, dict.fromkeys(reserved, _WINDOWS_RESERVATION))

    async def _count_down_displaced(
        self, block: Stored, bookings: dict[int, edits.Spec], fresh: FreshView, writer: Writer
    ) -> None:
        displaced = Counter(
            a.handle_name
            for a in block.record.allocations
            if a.ordinal in bookings
            and a.handle_name != self.store.handle_name(bookings[a.ordinal]["handle_id"])
        )
        await collect.count_down(writer, fresh, block.record.cidr, displaced)


class CreateHandles(BookAddresses):
    rank = 1


def _attribute(repair: NewAllocation) -> edits.Spec:
    now = datetime.fromtimestamp(wall_clock(), UTC).strftime("%Y-%m-%d %H:%M:%S.%f +0000 UTC")
    owner = repair.owner or {}
    secondary = {**owner, "timestamp": now} if "pod" in owner else owner
    return {"handle_id": repair.handle, "secondary": secondary}
