"""Lists and follows ranges of etcd's keys, alone or joined with Calico's Nodes."""

import asyncio
import random
from collections.abc import AsyncGenerator, AsyncIterator, Sequence
from contextlib import asynccontextmanager
from typing import NoReturn

from ipamgc.datastore.etcd.client import EtcdClient, Watch
from ipamgc.datastore.etcd.keys import NODES
from ipamgc.datastore.etcd.nodes import Hosts, Listener
from ipamgc.datastore.etcd.wire import NEWEST_FIRST, Entry, EtcdError, Fault, Range
from ipamgc.datastore.protocol import Feed
from ipamgc.errors import RequestError
from ipamgc.kube.follower import Follower
from ipamgc.kube.lists import Filler, Progress, Sink, no_progress, read_pages
from ipamgc.kube.wire import Page
from ipamgc.timing import TimeSlice, monotonic

# A watch that has been silent for about this long must show that it has missed nothing.
QUIET_SECONDS = 60
# One that owes us an event, and sends none for this long, has stalled.
STALL_SECONDS = 10
# etcd drops a request for progress while the watch is catching up, so it is repeated.
_PROGRESS_WAITS = (0.05, 0.15, 0.3, 0.5)


def pages(etcd: EtcdClient, keys: Range) -> AsyncGenerator[Page, None]:
    """All at the revision of the first."""

    async def read(limit: int, position: tuple[int, Range] | None) -> Page:
        revision, rest = position or (0, keys)
        reply = await etcd.range(rest, limit=limit, revision=revision)
        revision, items = revision or reply.header.revision, [*map(Entry.of, reply.kvs)]
        if len(items) != (limit if reply.more else reply.count):
            raise EtcdError("etcd sent only part of a page", Fault.NO_ANSWER)
        following = reply.more and (revision, Range(reply.kvs[-1].key + b"\0", keys.range_end))
        return Page(str(revision), following, items, protobuf=True, size=reply.ByteSize())

    return read_pages(read, etcd.page_slots)


async def list_all(
    etcd: EtcdClient, keys: Range, sink: Sink[Entry], progress: Progress = no_progress
) -> tuple[int, int]:
    """Make the sink equal to the range. Returns the revision that it shows, and how many keys."""
    filler = Filler(sink, lambda page: [[*page.items]], progress)
    await filler.take_all(pages(etcd, keys))
    await filler.sweep()
    return int(filler.version), filler.count


class RangeFollower(Follower):
    _watch: Watch

    def __init__(
        self,
        etcd: EtcdClient,
        label: str,
        keys: Range,
        sink: Sink[Entry],
        *listeners: asyncio.Event,
    ) -> None:
        super().__init__(label, *listeners)
        self._etcd, self._keys, self._sink = etcd, keys, sink
        # The sink is the range as it was at this revision, when it had this many keys.
        self._revision = self._cluster = self.count = 0
        self._outdated: set[str] = set()

    def read_again(self, keys: set[str]) -> None:
        """These have not changed, but what they mean has."""
        if keys:
            self._outdated |= keys
            self._set_problem(self.problem or "a node's name has changed", self.error)
            self._wake()

    async def _list(self) -> None:
        self._outdated, self._revision, self._cluster = set(), 0, 0
        await self._present_revision()
        self._revision, self.count = await list_all(self._etcd, self._keys, self._sink)
        self._put_off_check()

    @asynccontextmanager
    async def _connected(self) -> AsyncIterator[None]:
        try:
            async with self._etcd.watch(self._keys, self._revision) as self._watch:
                yield
        except EtcdError as error:
            # An outage may hide a restore, and revisions can outgrow ours before we look.
            self._must_list |= error.fault is Fault.UNREACHABLE
            raise

    async def _follow_changes(self) -> None:
        for key in [*self._outdated]:
            self._outdated.discard(key)
            try:
                if entry := await self._etcd.get(key, revision=self._revision):
                    self._sink.put(entry)
            except EtcdError:
                self._outdated.add(key)
                raise
        if not self._outdated and self.current_as_of >= self._wanted_as_of:
            self._set_problem("")
            has_reply = False
            async with self._until_needed():
                has_reply = await self._watch.wait(self._check_at - monotonic())
            if has_reply:
                await self._apply_reply()

    async def _check(self) -> None:
        await self._catch_up()

    async def _catch_up(self) -> None:
        """A quiet range never reaches etcd's revision, so etcd is asked to say that it has."""
        target = await self._present_revision()
        for seconds in _PROGRESS_WAITS if self._watch.has_progress else ():
            if self._revision < target:
                await self._watch.send(progress=b"")
            while self._revision < target and await self._watch.wait(seconds):
                await self._apply_reply()
        if self._revision < target:
            await self._catch_up_by_count()
        self._put_off_check()

    async def _catch_up_by_count(self) -> None:
        """Once we have seen the range's newest write, we hold every key that it has. If we hold no
        more than that, no deletion is missing. To find that write, etcd loads every value."""
        newer = {"min_mod_revision": self._revision + 1, "keys_only": True, "limit": 1}
        now = await self._etcd.range(self._keys, **newer, **NEWEST_FIRST)
        newest = now.kvs[0].mod_revision if now.kvs else 0
        while self._revision < newest or (
            self.count != now.count and self._revision <= now.header.revision
        ):
            if not await self._watch.wait(STALL_SECONDS):
                raise EtcdError(f"the {self._label} watch has stalled", Fault.OUT_OF_STEP)
            await self._apply_reply()
        # So that a compaction of what never concerned us costs no list.
        self._revision = max(self._revision, now.header.revision)

    async def _present_revision(self) -> int:
        now = (await self._etcd.range(Range(self._keys.key), count_only=True)).header
        self._cluster = self._cluster or now.cluster_id
        if now.cluster_id != self._cluster or now.revision < self._revision:
            raise EtcdError("etcd has been restored or replaced", Fault.OUT_OF_STEP)
        return int(now.revision)

    async def _apply_reply(self) -> None:
        reply, known, time_slice = self._watch.take(), self._revision, TimeSlice()
        for event in reply.events:
            if (entry := Entry.of(event.kv)).mod_revision <= known:
                continue
            if event.deleted:
                self.count -= 1
                self._sink.discard(entry)
            else:
                self.count += entry.create_revision == entry.mod_revision
                self._sink.put(entry)
            self._revision = entry.mod_revision
            await time_slice.yield_if_spent()
        if self._watch.has_progress and not reply.events:
            self._revision = max(known, reply.header.revision)
        self._put_off_check()

    def _put_off_check(self) -> None:
        self._check_at = monotonic() + QUIET_SECONDS * random.uniform(0.75, 1)


class HostSource:
    """Keeps the one copy of Calico's Nodes: by a watch while any feed runs, or else by lists."""

    def __init__(self, etcd: EtcdClient) -> None:
        self.hosts = Hosts()
        self.follower = RangeFollower(etcd, "Calico Nodes", Range.under(NODES), self.hosts)
        self._etcd = etcd
        self._filling = asyncio.Lock()
        self._followers = 0

    async def follow(self) -> NoReturn:
        """Each feed runs this. One of them watches, and the others stand by."""
        self._followers += 1
        try:
            async with self._filling:
                await self.follower.run()
        finally:
            self._followers -= 1

    async def refresh(self) -> None:
        if not self._followers:
            async with self._filling:
                await list_all(self._etcd, Range.under(NODES), self.hosts)
            return
        moment = monotonic()
        await self.follower.current(moment)
        if self.follower.current_as_of < moment:
            raise self.follower.error or EtcdError(self.follower.problem, Fault.NO_ANSWER)


class JoinedFeed:
    """It is in order, and current, only when all its parts are.

    Each part starts once those before it are listed, so that no record is made without them.
    """

    def __init__(
        self,
        source: HostSource,
        host_changed: Listener,
        health_changed: asyncio.Event,
        last: Feed,
        before: Sequence[RangeFollower] = (),
    ) -> None:
        self._source, self._host_changed = source, host_changed
        self._health_changed, self._last, self._before = health_changed, last, before
        self._parts: list[Feed] = [source.follower, *before, last]

    @property
    def problem(self) -> str:
        return next((part.problem for part in self._parts if part.problem), "")

    @property
    def error(self) -> RequestError | None:
        return next((part.error for part in self._parts if part.error), None)

    @property
    def lists(self) -> int:
        return self._last.lists

    @property
    def current_as_of(self) -> float:
        return min(part.current_as_of for part in self._parts)

    async def current(self, moment: float) -> None:
        await asyncio.gather(*(part.current(moment) for part in self._parts))

    async def run(self) -> NoReturn:
        source = self._source
        source.hosts.listeners.append(self._host_changed)
        source.follower.listeners.add(self._health_changed)
        try:
            async with asyncio.TaskGroup() as group:
                group.create_task(source.follow(), name="follow Calico Nodes")
                await source.follower.in_order()
                for part in self._before:
                    group.create_task(part.run(), name="follow endpoints")
                    await part.in_order()
                await self._last.run()
        finally:
            source.hosts.listeners.remove(self._host_changed)
            source.follower.listeners.discard(self._health_changed)
        raise AssertionError("a feed never returns")
