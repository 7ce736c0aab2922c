"""Feeds whose records depend on Calico's Nodes, and the one watch of those that they share."""

import asyncio
from collections.abc import Sequence
from typing import NoReturn

from ipamgc.datastore.etcd import keys
from ipamgc.datastore.etcd.client import EtcdClient
from ipamgc.datastore.etcd.follower import RangeFollower, list_all
from ipamgc.datastore.etcd.nodes import Hosts, Listener
from ipamgc.datastore.etcd.wire import EtcdError, Fault, Range
from ipamgc.datastore.protocol import Feed
from ipamgc.errors import RequestError
from ipamgc.timing import monotonic

_RANGE = Range.under(keys.NODES)


class HostSource:
    """Keeps the one copy of Calico's Nodes: by a watch while any feed runs, or else by lists."""

    def __init__(self, etcd: EtcdClient) -> None:
        self.hosts = Hosts()
        self.follower = RangeFollower(etcd, "Calico Nodes", _RANGE, self.hosts)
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
                await list_all(self._etcd, _RANGE, self.hosts)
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
