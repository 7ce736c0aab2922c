"""Keeps a sink equal to a range of keys: list, watch, and list again when the thread is lost."""

import asyncio
import math
import random
from collections.abc import AsyncGenerator, Callable
from contextlib import aclosing, suppress
from typing import NoReturn

import structlog

from ipamgc.datastore.etcd.gateway import Gateway, Watch
from ipamgc.datastore.etcd.wire import Entry, EtcdError, Event, Fault, Header, Range, RangeReply
from ipamgc.errors import RequestError
from ipamgc.kube.lists import Sink
from ipamgc.timing import Backoff, TimeSlice, monotonic, retry

log = structlog.get_logger()

# A watch that has been silent for about this long must show that it has missed nothing.
QUIET_SECONDS = 60
# One that owes us an event, and sends none for this long, has stalled.
STALL_SECONDS = 10
_STEADY_SECONDS = 10
_PAGE_BYTES = 384 << 10
_FIRST_PAGE_KEYS = 50
_MOST_PAGE_KEYS = 2000


async def pages(gateway: Gateway, keys: Range) -> AsyncGenerator[RangeReply, None]:
    """All at the revision of the first."""
    revision, limit = 0, _FIRST_PAGE_KEYS
    while True:
        async with gateway.page_slot:
            try:
                page = await retry(lambda: gateway.range(keys, limit=limit, revision=str(revision)))  # noqa: B023
            except EtcdError as error:
                if error.fault is not Fault.TOO_LARGE or limit == 1:
                    raise
                limit = max(1, limit // 8)
                continue
            yield page
        if not page.more:
            return
        if not page.kvs:
            raise EtcdError("etcd sent an empty page with more to come", Fault.NO_ANSWER)
        size = sum(len(entry.raw_key) + len(entry.value) for entry in page.kvs)
        limit = max(1, min(_MOST_PAGE_KEYS, _PAGE_BYTES * len(page.kvs) // size))
        revision = revision or page.header.revision
        keys = Range(page.kvs[-1].raw_key + b"\0", keys.end)
        del page


async def list_all(
    gateway: Gateway,
    keys: Range,
    sink: Sink[Entry],
    progress: Callable[[int], None] = lambda count: None,
) -> tuple[Header, int]:
    """Make the sink equal to the range. Returns the moment that it shows, and how many keys."""
    sink.begin_generation()
    time_slice, header, count = TimeSlice(), None, 0
    async with aclosing(pages(gateway, keys)) as listed:
        async for page in listed:
            sink.put_all(page.kvs)
            header, count = header or page.header, count + len(page.kvs)
            del page
            progress(count)
    for _ in sink.sweep():
        await time_slice.yield_if_spent()
    assert header
    return header, count


class Follower:
    """`problem` is empty while the sink is complete and the watch is in order."""

    def __init__(self, gateway: Gateway, label: str, keys: Range, sink: Sink[Entry]) -> None:
        self.problem = "not listed yet"
        self.error: RequestError | None = None
        self.lists = 0
        self.current_as_of = -math.inf
        # Each is set when `problem` changes.
        self.listeners: set[asyncio.Event] = set()
        self._gateway, self._label, self._keys, self._sink = gateway, label, keys, sink
        # The sink is the range as it was at this revision, when it had this many keys.
        self._revision = self._cluster = self.count = 0
        self._outdated: set[str] = set()
        self._wanted_as_of = self._prove_at = -math.inf
        self._interrupt: asyncio.Timeout | None = None
        self._progress = asyncio.Event()

    async def run(self) -> NoReturn:
        backoff = Backoff()
        try:
            while True:
                began = monotonic()
                try:
                    await self._follow()
                except EtcdError as error:
                    if not self.problem and monotonic() > began + _STEADY_SECONDS:
                        backoff.reset()
                    self._set_problem(str(error), error)
                    # An outage may hide a restore, and revisions can outgrow ours before we look.
                    if error.fault in (Fault.OUT_OF_STEP, Fault.UNREACHABLE):
                        self._revision = 0
                    delay = backoff.next_delay()
                    report = log.info if error.fault is Fault.OUT_OF_STEP else log.warning
                    report(
                        "watch interrupted",
                        resource=self._label,
                        error=str(error),
                        retry_seconds=round(delay, 1),
                    )
                    await asyncio.sleep(delay)
        finally:
            self._revision = 0
            self._set_problem("not listed yet")

    async def current(self, moment: float) -> None:
        """Wait until the sink provably holds every change made before `moment`, or cannot."""
        self._wanted_as_of = max(self._wanted_as_of, moment)
        if self.current_as_of < moment:
            self._wake()
        while self.current_as_of < moment and not self.problem:
            self._progress.clear()
            await self._progress.wait()

    async def in_order(self) -> None:
        while self.problem:
            self._progress.clear()
            await self._progress.wait()

    def read_again(self, keys: set[str]) -> None:
        """These have not changed, but what they mean has."""
        if keys:
            self._outdated |= keys
            self._set_problem(self.problem or "a node's name has changed", self.error)
            self._wake()

    def _wake(self) -> None:
        if self._interrupt and not self._interrupt.expired():
            self._interrupt.reschedule(0)

    def _set_problem(self, problem: str, error: RequestError | None = None) -> None:
        self.error = error
        if problem != self.problem:
            self.problem = problem
            for listener in self.listeners:
                listener.set()
        self._progress.set()

    async def _follow(self) -> NoReturn:
        self._prove_at = -math.inf
        if not self._revision:
            began, self._outdated = monotonic(), set()
            header, self.count = await list_all(self._gateway, self._keys, self._sink)
            self._revision, self._cluster = header.revision, header.cluster_id
            self.lists += 1
            self.current_as_of = began
            self._heard()
        async with self._gateway.watch(self._keys, self._revision) as watch:
            while True:
                if monotonic() >= self._prove_at or self.current_as_of < self._wanted_as_of:
                    await self._catch_up(watch)
                elif self._outdated:
                    await self._read_outdated()
                else:
                    self._set_problem("")
                    await self._apply(await self._until_needed(watch))

    def _heard(self) -> None:
        self._prove_at = monotonic() + QUIET_SECONDS * random.uniform(0.75, 1)

    async def _until_needed(self, watch: Watch) -> list[Event]:
        try:
            with suppress(TimeoutError):
                async with asyncio.timeout_at(self._prove_at) as self._interrupt:
                    return (await watch.receive()).events
            return []
        finally:
            self._interrupt = None

    async def _catch_up(self, watch: Watch) -> None:
        """A quiet range never reaches etcd's revision. But once we have seen its newest write, we
        hold every key that it has, and if we hold no more than that, no deletion is missing."""
        began = monotonic()
        now = await self._gateway.range(
            self._keys,
            keys_only=True,
            min_mod_revision=str(self._revision + 1),
            sort_target="MOD",
            sort_order="DESCEND",
            limit=1,
        )
        if now.header.cluster_id != self._cluster or now.header.revision < self._revision:
            raise EtcdError("etcd has been restored or replaced", Fault.OUT_OF_STEP)
        newest = now.kvs[0].mod_revision if now.kvs else 0
        while self._revision < newest or (
            self.count != now.count and self._revision <= now.header.revision
        ):
            try:
                async with asyncio.timeout(STALL_SECONDS):
                    events = (await watch.receive()).events
            except TimeoutError:
                raise EtcdError(f"the {self._label} watch has stalled", Fault.OUT_OF_STEP) from None
            await self._apply(events)
        # So that a compaction of what never concerned us costs no list.
        self._revision = max(self._revision, now.header.revision)
        self.current_as_of = began
        self._heard()
        self._progress.set()

    async def _apply(self, events: list[Event]) -> None:
        known, time_slice = self._revision, TimeSlice()
        for event in events:
            entry = event.kv
            if entry.mod_revision <= known:
                continue
            if event.type == "DELETE":
                self.count -= 1
                self._sink.discard(entry)
            else:
                self.count += entry.create_revision == entry.mod_revision
                self._sink.put(entry)
            self._revision = entry.mod_revision
            await time_slice.yield_if_spent()
        if events:
            self._heard()
            await asyncio.sleep(0)

    async def _read_outdated(self) -> None:
        key = self._outdated.pop()
        try:
            entry = await self._gateway.get(key, revision=str(self._revision))
        except EtcdError:
            self._outdated.add(key)
            raise
        if entry:
            self._sink.put(entry)
