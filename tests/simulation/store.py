"""The in-memory cluster behind the datastore protocol, as one process reaches it."""

import asyncio
import math
from collections import deque
from contextlib import suppress

from ipamgc.core.addresses import block_name
from ipamgc.core.model import Installation, ObjectKind
from ipamgc.datastore.protocol import Stored
from ipamgc.errors import ApiError, RequestError
from ipamgc.timing import monotonic
from tests.simulation.cluster import BLANK, merged

NODE_LEASE = "node leases"


class Link:
    """The way from a process to the cluster. This one is instant, and never fails."""

    async def travel(self):
        """One leg of a request. It may take time, and raise RequestError."""

    def event_delay(self):
        return 0

    def hides(self, kind, name):
        """As a proxy does that filters by user."""
        return False

    def saw(self, kind, name=None):
        """A read has been served: of one object, or of all that there is of a kind."""

    def was_shown(self, kind, item):
        """The object is in a list or an event that has reached the process."""

    def sending(self):
        return None

    def written(self, sent, kind, old, new):
        """A write has been stored."""


class MemoryFeed:
    def __init__(self, store, kind, sink, changed):
        self.problem, self.error, self.lists = "not listed yet", None, 0
        self.current_as_of = -math.inf
        self._store, self._kind, self._sink, self._changed = store, kind, sink, changed
        self._events, self._wake, self._lost = deque(), asyncio.Event(), True
        self._stalled_until = -math.inf

    def stall(self, seconds):
        self._stalled_until = monotonic() + seconds

    def expire(self):
        self._lost = True
        self._wake.set()

    def _note(self, name, old, new):
        if not self._store.link.hides(self._kind, name):
            self._events.append((old, new))
            self._wake.set()

    def _set_problem(self, problem, error=None):
        self.problem, self.error = problem, error
        self._changed.set()

    def _deliver(self, count):
        for _ in range(min(count, len(self._events))):
            old, new = self._events.popleft()
            self._store.link.was_shown(self._kind, new or old)
            self._sink.put(new.record) if new else self._sink.remove(old.record.name)

    async def run(self):
        watchers = self._store.cluster.watchers[self._kind]
        watchers.append(self._note)
        try:
            while True:
                await (self._list() if self._lost else self._watch())
        finally:
            watchers.remove(self._note)

    async def _list(self):
        self._set_problem(self.problem or "listing again", self.error)
        began, self._lost = monotonic(), False
        try:
            await self._store.load(self._kind, self._sink, served=self._events.clear)
        except RequestError as error:
            self._lost = True
            self._set_problem(str(error), error)
            await asyncio.sleep(2)
        else:
            self.lists, self.current_as_of = self.lists + 1, began
            self._set_problem("")

    async def _watch(self):
        if not self._events:
            self._wake.clear()
            await self._wake.wait()
        count, stall = len(self._events), self._stalled_until - monotonic()
        await asyncio.sleep(max(self._store.link.event_delay(), min(stall, 5)))
        if self._stalled_until <= monotonic() and not self._lost:
            self._deliver(count)

    async def current(self, moment):
        began = monotonic()
        with suppress(RequestError):
            await self._store.link.travel()
            if not self.problem and not self._lost:
                self._stalled_until, self.current_as_of = -math.inf, began
                self._deliver(len(self._events))
                self._store.link.saw(self._kind)


class MemoryStore:
    name, host_local, problem, needs = "memory", False, "", []
    kinds, installation = tuple(ObjectKind), Installation()

    def __init__(self, cluster, link=None):
        self.cluster, self.link, self.feeds = cluster, link or Link(), {}

    async def look_again(self):
        return self

    def feed(self, kind, sink, health_changed):
        self.feeds[kind] = MemoryFeed(self, kind, sink, health_changed)
        return self.feeds[kind]

    async def load(self, kind, sink, served=lambda: None):
        await self.link.travel()
        items = [
            item
            for name, item in self.cluster.items[kind].items()
            if not self.link.hides(kind, name)
        ]
        served()
        self.link.saw(kind)
        await self.link.travel()
        sink.begin_generation()
        for item in items:
            self.link.was_shown(kind, item)
        sink.put_all([item.record for item in items])
        deque(sink.sweep(), 0)

    async def bodies(self, kind):
        for item in list(self.cluster.items[kind].values()):
            yield item.body

    async def pods_on(self, node):
        await self.link.travel()
        pods = self.cluster.items[ObjectKind.POD].values()
        return [pod.record for pod in pods if pod.record.node == node]

    async def get(self, kind, name):
        await self.link.travel()
        if self.link.hides(kind, name):
            raise ApiError(f"{name} is forbidden", code=403)
        item = self.cluster.read(kind, name)
        self.link.saw(kind, name)
        await self.link.travel()
        return item and _stored(kind, item)

    async def vm_is_gone(self, name):
        return False

    async def heartbeat(self, node):
        await self.link.travel()
        heartbeat = self.cluster.heartbeat(node)
        self.link.saw(NODE_LEASE, node)
        await self.link.travel()
        return heartbeat

    async def controllers_config(self):
        return None

    def stray_endpoints(self):
        return {}

    def handle_name(self, handle_id):
        return handle_id.lower()

    def affinity_name(self, node, cidr):
        return f"{node}-{block_name(cidr)}"

    async def create(self, kind, name, spec, before_send):
        return await self._write(
            kind, None, lambda: self.cluster.create(kind, name, spec), before_send
        )

    async def update(self, stored, spec, before_send):
        kind, item = stored.kind, stored.revision
        return await self._write(
            kind, item, lambda: self.cluster.replace(kind, item, spec), before_send
        )

    async def delete(self, stored, before_send):
        await self.update(stored, None, before_send)

    async def forget_sandbox(self, pod, before_send):
        def blank():
            self.cluster.require_current(pod.kind, pod.revision)
            patch = {"metadata": {"annotations": BLANK}}
            return self.cluster.put(pod.kind, merged(pod.revision.body, patch))

        await self._write(pod.kind, pod.revision, blank, before_send)

    async def _write(self, kind, old, store, before_send):
        before_send()
        sent = self.link.sending()
        await self.link.travel()
        new = store()
        self.link.written(sent, kind, old, new)
        await self.link.travel()
        return new and _stored(kind, new)


def _stored(kind, item):
    return Stored(kind, item.record, item.body.get("spec", {}), item.uid, item)
