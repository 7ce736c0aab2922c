"""The actions that collect garbage: addresses, blocks, handles and affinities."""

from collections import Counter
from collections.abc import Mapping, Sequence
from contextlib import suppress
from functools import cached_property

from ipamgc.cache.fresh import FreshView
from ipamgc.core import edits, garbage
from ipamgc.core.addresses import block_name, parse_cidr
from ipamgc.core.catalogue import Kind, Remedy
from ipamgc.core.edits import Spec
from ipamgc.core.findings import Finding
from ipamgc.core.model import Block, ObjectKind, Owner
from ipamgc.core.times import format_rfc3339
from ipamgc.core.verdicts import SANDBOX_LOST, Judge
from ipamgc.datastore.protocol import Stored
from ipamgc.engine.writer import Action, Writer
from ipamgc.errors import ConflictError, RequestError
from ipamgc.telemetry.logs import log
from ipamgc.timing import for_each, wall_clock


def ordinal_of(finding: Finding) -> int:
    return (finding.address or 0) - parse_cidr(finding.block).first


class FreeAddresses(Action):
    """The block first, then the handles' counts."""

    _written: Block | None = None

    def former(self, finding: Finding, fresh: FreshView) -> edits.Spec:
        block = fresh.present(ObjectKind.BLOCK, self.name)
        return edits.former_attributes(block.spec, ordinal_of(finding))

    async def write(self, due: Sequence[Finding], fresh: FreshView, writer: Writer) -> None:
        block, cidr, pool = fresh.present(ObjectKind.BLOCK, self.name), due[0].block, due[0].pool
        # As the CNI's DEL does. Else policies that admit such a pod would admit the next holder.
        for name in sorted({f.pod for f in due if f.reason == SANDBOX_LOST.reason}):
            if (pod := fresh.present(ObjectKind.POD, name)).record.annotated:
                await writer.forget_sandbox(pod)
        ordinals = set(map(ordinal_of, due))
        leaks = {ordinal_of(finding) for finding in due if finding.kind is Kind.LEAKED_ADDRESS}
        cool = leaks if self.cache.ipam_config.cooldown_seconds > 0 else set()
        now = format_rfc3339(wall_clock())
        edited = edits.free_ordinals(block.spec, free=ordinals - cool, cool=cool, released_at=now)
        # If the reply is lost, nothing is subtracted: the CNI may have freed these instead.
        emptied = Finding(
            kind=Kind.EMPTY_BLOCK, reason="no-affinity", name=self.name, block=cidr, pool=pool
        )
        stays = block.record.affinity or edited["attributes"] or fresh.claims(parse_cidr(cidr))
        if stays or not self.policy.scope.covers(emptied):
            self._written = (await writer.update(block, edited)).record
        else:
            await writer.delete(block)
        writer.done()

        freed = Counter(a.handle_name for a in block.record.allocations if a.ordinal in leaks)
        await count_down(writer, fresh, cidr, freed)

    def follow_up(self) -> Finding | None:
        block = self._written
        if block and block.host and all(a.owner is Owner.WINDOWS for a in block.allocations):
            emptied = garbage.empty_block(Judge(self.cache), block)
            return emptied if emptied and emptied.node_gone else None
        return None


class DeleteBlock(Action):
    """Its affinity is marked, then the block goes, then the affinity."""

    decisive_writes = 2

    @cached_property
    def _affinities(self) -> list[str]:
        return [affinity.name for affinity in self.cache.affinities_of(self.name)]

    def judge_again(self, judge: Judge) -> list[Finding]:
        for name in self._affinities:
            judge.view.affinity(name)
        return super().judge_again(judge)

    def former(self, finding: Finding, fresh: FreshView) -> Spec:
        spec = fresh.present(ObjectKind.BLOCK, self.name).spec
        return {key: spec.get(key) for key in ("cidr", "affinity", "attributes")}

    async def write(self, due: Sequence[Finding], fresh: FreshView, writer: Writer) -> None:
        block = fresh.present(ObjectKind.BLOCK, self.name)
        affinities = (fresh.stored(ObjectKind.AFFINITY, name) for name in self._affinities)
        own = next((a for a in affinities if a and a.record.node == due[0].node), None)
        marked = own and await mark(writer, own)
        try:
            await writer.delete(block)
        except (ConflictError, RequestError):
            # If this fails too, a later pass finds the affinity left marked.
            if own and marked and await writer.read(ObjectKind.BLOCK, self.name):
                await unmark(writer, own, marked)
            raise
        writer.done()
        if marked:
            with suppress(ConflictError):  # The CNI is claiming the block anew.
                await writer.delete(marked, decisive=False)


_TRIES = 5


class DeleteHandle(Action):
    def former(self, finding: Finding, fresh: FreshView) -> edits.Spec:
        return fresh.present(ObjectKind.HANDLE, self.name).spec

    async def write(self, due: Sequence[Finding], fresh: FreshView, writer: Writer) -> None:
        await writer.delete(fresh.present(ObjectKind.HANDLE, self.name))
        writer.done()


async def count_at_least(
    writer: Writer, name: str, handle_id: str, handle: Stored | None, wanted: Mapping[str, int]
) -> None:
    """Unlike adding, this can be done again after a crash or a conflict, and counts only once."""
    for _ in range(_TRIES):
        try:
            if handle and handle.record.deleted:
                await writer.delete(handle, decisive=False)
            if handle is None or handle.record.deleted:
                spec = {"handleID": handle_id, "block": dict(wanted), "deleted": False}
                await writer.create(ObjectKind.HANDLE, name, spec, decisive=False)
                return
            counts = Counter[str](handle.spec.get("block"))
            if not counts >= Counter(wanted):
                spec = {**handle.spec, "block": dict(counts | Counter(wanted))}
                await writer.update(handle, spec, decisive=False)
            return
        except ConflictError:
            handle = await writer.read(ObjectKind.HANDLE, name)
    raise ConflictError(f"handle {name} keeps changing")


async def count_down(writer: Writer, fresh: FreshView, cidr: str, freed: Mapping[str, int]) -> None:
    handles = filter(None, (fresh.stored(ObjectKind.HANDLE, name) for name in freed if name))
    await for_each(handles, lambda each: _subtract(writer, each, cidr, freed[each.record.name]))


async def _subtract(writer: Writer, handle: Stored, cidr: str, count: int) -> None:
    """Giving up is safe: a count that is too high only leaves work for the orphan sweep."""
    name = handle.record.name
    current: Stored | None = handle
    try:
        for _ in range(_TRIES):
            # A handle made anew under this name never counted what we freed.
            if current is None or current.incarnation != handle.incarnation:
                return
            edited = edits.subtract_from_handle(current.spec, cidr, count)
            try:
                if edited["block"]:
                    await writer.update(current, edited, decisive=False)
                else:
                    await writer.delete(current, decisive=False)
                return
            except ConflictError:
                current = await writer.read(ObjectKind.HANDLE, name)
        problem = "it keeps changing"
    except (RequestError, ValueError) as error:
        problem = str(error)
    log.warning("handle left for the orphan sweep", handle=name, block=cidr, error=problem)


_MARKED = "pendingDeletion"


class SettleAffinity(Action):
    decisive_writes = 2

    def former(self, finding: Finding, fresh: FreshView) -> Spec:
        return fresh.present(ObjectKind.AFFINITY, self.name).spec

    async def write(self, due: Sequence[Finding], fresh: FreshView, writer: Writer) -> None:
        finding, affinity = due[0], fresh.present(ObjectKind.AFFINITY, self.name)
        if finding.traits.remedy is Remedy.CONFIRM:
            await writer.update(affinity, {**affinity.spec, "state": "confirmed"})
        elif finding.reason == garbage.TOMBSTONE:
            await writer.delete(affinity)
        else:
            # The CNI can reuse a confirmed affinity without changing it, so its version proves
            # nothing until it is marked and the block is read once more.
            marked = await mark(writer, affinity)
            block = await writer.read(ObjectKind.BLOCK, block_name(finding.block))
            if not garbage.why_affinity_is_stale(finding.node, block.record if block else None):
                await unmark(writer, affinity, marked)
                return
            await writer.delete(marked)
        writer.done()


async def mark(writer: Writer, affinity: Stored) -> Stored:
    # Our own mark, if its reply was lost, is as good as a new one.
    if affinity.record.state == _MARKED:
        return affinity
    return await writer.update(affinity, {**affinity.spec, "state": _MARKED})


async def unmark(writer: Writer, original: Stored, marked: Stored) -> None:
    """Take our mark back, unless someone has written the affinity since."""
    if marked is not original:
        with suppress(ConflictError):
            await writer.update(marked, original.spec, decisive=False)


async def confirm(writer: Writer, name: str, node: str, cidr: str) -> None:
    """After the block is made. A sweep may have marked or deleted the affinity meanwhile."""
    for _ in range(_TRIES):
        with suppress(ConflictError):
            await claim(writer, name, node, cidr, "confirmed")
            return


async def claim(writer: Writer, name: str, node: str, cidr: str, state: str = "pending") -> None:
    """Make the affinity, or set its state. A confirmed one stays so, for its route is in use."""
    affinity = await writer.read(ObjectKind.AFFINITY, name)
    if affinity and affinity.record.deleted:
        await writer.delete(affinity, decisive=False)
    if affinity is None or affinity.record.deleted:
        spec = {"cidr": cidr, "node": node, "state": state, "type": "host"}
        await writer.create(ObjectKind.AFFINITY, name, spec, decisive=False)
    elif affinity.record.state not in (state, "confirmed"):
        await writer.update(affinity, {**affinity.spec, "state": state}, decisive=False)
