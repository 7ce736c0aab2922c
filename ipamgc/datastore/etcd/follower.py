"""Lists and follows ranges of etcd's keys, alone or joined with Calico's Nodes."""

import asyncio
import random
from collections.abc import AsyncGenerator, AsyncIterator, Callable
from contextlib import asynccontextmanager
from itertools import pairwise
from sys import intern
from typing import Any, NoReturn

from ipamgc.core.model import ObjectKind
from ipamgc.datastore.etcd.client import EtcdClient, Watch
from ipamgc.datastore.etcd.keys import NODES, RANGES, name_of
from ipamgc.datastore.etcd.nodes import Hosts, Listener, decode_host
from ipamgc.datastore.etcd.objects import body_of, record_of
from ipamgc.datastore.etcd.wire import NEWEST_FIRST, Entry, EtcdError, Fault, Range
from ipamgc.errors import RequestError
from ipamgc.kube.follower import Follower
from ipamgc.kube.lists import Filler, read_pages
from ipamgc.kube.wire import Page
from ipamgc.tables import Table
from ipamgc.timing import monotonic, paced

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


class RangeFollower(Follower):
    """`decode` gives an entry's record, or None for a key that is to be passed over."""

    _watch: Watch

    def __init__(
        self,
        etcd: EtcdClient,
        keys: Range,
        decode: Callable[[Entry], Any],
        sink: Table[Any],
        *listeners: asyncio.Event,
    ) -> None:
        super().__init__(sink.label, *listeners)
        self._etcd, self._keys, self._decode, self._sink = etcd, keys, decode, sink
        # The sink is the range as it was at this revision, when it had this many keys.
        self._revision = self._cluster = self.count = 0

    async def list_once(self) -> None:
        self._revision = self._cluster = 0
        await self._present_revision()
        filler = Filler(self._sink, lambda page: [[*filter(None, map(self._decode, page.items))]])
        await filler.take_all(pages(self._etcd, self._keys))
        await filler.sweep()
        self._revision, self.count = int(filler.version), filler.count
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
        self._set_problem("")
        has_reply = False
        async with self._until_needed():
            has_reply = await self._watch.wait(self._check_at - monotonic())
        if has_reply:
            await self._apply_reply()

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
        reply, known = self._watch.take(), self._revision
        async for event in paced(reply.events):
            if (entry := Entry.of(event.kv)).mod_revision <= known:
                continue
            self.count += -1 if event.deleted else entry.create_revision == entry.mod_revision
            if record := self._decode(entry):
                self._sink.put_or_remove(record.name, None if event.deleted else record)
            self._revision = entry.mod_revision
        if self._watch.has_progress and not reply.events:
            self._revision = max(known, reply.header.revision)
        self._put_off_check()

    def _put_off_check(self) -> None:
        self._check_at = monotonic() + QUIET_SECONDS * random.uniform(0.75, 1)


class ObjectFollower(RangeFollower):
    """Of one kind of object. Those that name a host are read again if its node changes."""

    def __init__(
        self, source: "HostSource", kind: ObjectKind, sink: Table[Any], changed: asyncio.Event
    ) -> None:
        super().__init__(source.etcd, RANGES[kind], self._record, sink, changed)
        self._kind, self._hosts = kind, source.hosts
        self._hosts_in: dict[str, tuple[str, ...]] = {}
        self._outdated: set[str] = set()

    def host_changed(self, name: str, before: str, after: str) -> None:
        if before != after and (
            keys := {k for k, hosts in self._hosts_in.items() if name in hosts}
        ):
            self._outdated |= keys
            self._set_problem(self.problem or "a node's name has changed", self.error)
            self.wake()

    async def list_once(self) -> None:
        self._hosts_in, self._outdated = {}, set()
        await super().list_once()

    async def _follow_changes(self) -> None:
        if not self._outdated:
            await super()._follow_changes()
            return
        key = next(iter(self._outdated))
        entry = await self._etcd.get(key, revision=self._revision)
        self._outdated.discard(key)
        if record := entry and self._record(entry):
            self._sink.put(record)

    def _record(self, entry: Entry) -> Any:
        if (name := name_of(self._kind, entry.key)) is None:
            return None
        named: set[str] = set()

        def rename(host: str) -> str:
            named.add(intern(host))
            return self._hosts.node_of(host)

        body = body_of(self._kind, name, entry, rename)
        self._hosts_in.pop(entry.key, None)
        # A deleted entry has no revision of its creation.
        if named and entry.create_revision:
            self._hosts_in[entry.key] = tuple(named)
        return record_of(self._kind, body)


class HostSource:
    """Keeps the one copy of Calico's Nodes: by a watch while any feed runs, or else by lists."""

    def __init__(self, etcd: EtcdClient) -> None:
        self.etcd, self.hosts = etcd, Hosts()
        self.follower = RangeFollower(etcd, Range.under(NODES), decode_host, self.hosts)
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
                await self.follower.list_once()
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
        self, source: HostSource, host_changed: Listener, changed: asyncio.Event, *parts: Follower
    ) -> None:
        self._source, self._host_changed, self._changed = source, host_changed, changed
        self._parts = [source.follower, *parts]

    @property
    def problem(self) -> str:
        return next((part.problem for part in self._parts if part.problem), "")

    @property
    def error(self) -> RequestError | None:
        return next((part.error for part in self._parts if part.error), None)

    @property
    def lists(self) -> int:
        return self._parts[-1].lists

    @property
    def current_as_of(self) -> float:
        return min(part.current_as_of for part in self._parts)

    async def current(self, moment: float) -> None:
        await asyncio.gather(*(part.current(moment) for part in self._parts))

    async def list_once(self) -> None:
        await self._source.refresh()
        for part in self._parts[1:]:
            await part.list_once()

    async def run(self) -> NoReturn:
        source = self._source
        source.hosts.listeners.append(self._host_changed)
        source.follower.listeners.add(self._changed)
        try:
            async with asyncio.TaskGroup() as group:
                group.create_task(source.follow(), name="follow Calico Nodes")
                for before, part in pairwise(self._parts):
                    await before.in_order()
                    group.create_task(part.run())
        finally:
            source.hosts.listeners.remove(self._host_changed)
            source.follower.listeners.discard(self._changed)
        raise AssertionError("a feed never returns")
