"""Keeps a sink equal to one resource: list, watch, and list again when the thread is lost."""

import asyncio
import random
from contextlib import suppress
from typing import Generic, NoReturn

import structlog

from ipamgc.errors import ApiError, ReplyTooLargeError, RequestError
from ipamgc.kube.client import Client
from ipamgc.kube.lists import Listing, R, Sink, list_all
from ipamgc.kube.wire import PROTOBUF, Framer, read_event
from ipamgc.timing import Backoff, TimeSlice, monotonic

log = structlog.get_logger()

# A quiet watch need not send even bookmarks, so its silence proves nothing. Its end does: the
# server is asked to close it after about this long, and one that outlives that has stalled.
WATCH_SECONDS = 60
STALL_SECONDS = 5
# How often to check, with nothing else amiss, that resourceVersions have not gone backwards.
_PROBE_SECONDS = 600
_STEADY_SECONDS = 10
# How often to ask again for an optional resource that we may not read.
_DENIED_SECONDS = 300
_GATHER_SECONDS = 0.1
# With this much in one read, more is probably waiting.
_BACKLOG_BYTES = 100 << 10


class Reflector(Generic[R]):
    """`problem` is empty while the sink is complete and the watch is in order."""

    def __init__(
        self,
        client: Client,
        listing: Listing[R],
        sink: Sink[R],
        changed: asyncio.Event,
        *,
        optional: bool = False,
        gathers: bool = False,
    ) -> None:
        """One that `gathers` lets events pile up for a moment: they cost far less in a row."""
        self._gathers = gathers
        self._listing, self._sink, self._optional = listing, sink, optional
        self.error: RequestError | None = None
        self.problem = "not listed yet"
        self.lists = 0
        # The sink holds every change made before this moment.
        self.current_as_of = float("-inf")
        self._client = client
        self._changed = changed
        self._version = ""
        # Objects written in one etcd transaction share a version, and a watch can be cut among
        # them. So after a cut we resume from the version before.
        self._resume_from = ""
        # The last list was not shown to be current, and no watch has made up for that yet.
        self._may_lag = False
        self._probe_at = 0.0
        self._wanted_as_of = float("-inf")
        self._interrupt: asyncio.Timeout | None = None
        self._progress = asyncio.Event()
        self._backoff = Backoff()

    async def run(self) -> NoReturn:
        while True:
            began = monotonic()
            try:
                if not self._version:
                    await self._list()
                elif self._may_lag or self.current_as_of < self._wanted_as_of:
                    await self._catch_up()
                elif monotonic() >= self._probe_at:
                    await self._probe()
                else:
                    await self._watch_until_needed()
            except ApiError as error:
                was_watching, was_denied = not self.problem, self.error and self.error.is_denied
                self._set_problem(str(error), error)
                self._probe_at = 0.0
                if error.code == 410 or isinstance(error, ReplyTooLargeError):
                    self._version = ""
                if self._optional and error.code == 403:
                    if not was_denied:
                        log.info(
                            "doing without",
                            resource=self._listing.resource.plural,
                            error=str(error),
                        )
                    await asyncio.sleep(_DENIED_SECONDS)
                    continue
                # A load balancer that cuts every long watch is no reason to wait ever longer.
                if was_watching and monotonic() > began + _STEADY_SECONDS:
                    self._backoff.reset()
                delay = self._backoff.next_delay()
                report = log.info if error.code == 410 else log.warning
                report(
                    "watch interrupted",
                    resource=self._listing.resource.plural,
                    error=str(error),
                    retry_seconds=round(delay, 1),
                )
                await asyncio.sleep(delay)

    async def current(self, moment: float) -> None:
        """Wait until the sink provably holds every change made before `moment`, or cannot."""
        self._wanted_as_of = max(self._wanted_as_of, moment)
        if self.current_as_of < moment and self._interrupt and not self._interrupt.expired():
            self._interrupt.reschedule(0)
        while self.current_as_of < moment and not self.problem:
            self._progress.clear()
            await self._progress.wait()

    def _set_problem(self, problem: str, error: RequestError | None = None) -> None:
        self.error = error
        if problem != self.problem:
            self.problem = problem
            self._changed.set()
        self._progress.set()

    async def _list(self) -> None:
        self._set_problem(self.problem or "listing again", self.error)
        began = monotonic()
        listed = await list_all(self._client, self._listing, self._sink, may_lag=True)
        self._version = self._resume_from = listed.version
        self.lists += 1
        self._may_lag, self._probe_at = not listed.is_current, monotonic() + _PROBE_SECONDS
        if listed.is_current:
            self.current_as_of = began

    async def _probe(self) -> str:
        """The cluster's present resourceVersion. Gives ours up if it may be from another etcd."""
        try:
            page = await self._listing.page(self._client, limit=1)
        except ApiError as error:
            # An outage may hide an etcd restore, and versions can outgrow ours before we look.
            if error.code in (0, 404, 502, 503):
                self._version = ""
            raise
        if _is_before(page.version, self._version):
            raise ApiError("resourceVersion went backwards", code=410)
        self._probe_at = monotonic() + _PROBE_SECONDS
        return page.version

    async def _catch_up(self) -> None:
        began = monotonic()
        target = await self._probe()
        # The version is etcd's, so a quiet resource never reaches it. Then a new watch that
        # runs its course without an event is the proof.
        while self._version != target and not _is_before(target, self._version):
            if not await self._watch(1, until=target):
                break
        self.current_as_of, self._may_lag = began, False
        self._set_problem("")

    async def _watch_until_needed(self) -> None:
        with suppress(TimeoutError):
            try:
                async with asyncio.timeout(None) as self._interrupt:
                    await self._watch(round(WATCH_SECONDS * random.uniform(0.75, 1)))
            finally:
                self._interrupt = None

    async def _watch(self, seconds: int, until: str = "") -> int:
        """Follow one watch to its end, and count the new versions in it."""
        resource, began, changes = self._listing.resource, monotonic(), 0
        query: dict[str, str | int] = {
            "watch": "true",
            "resourceVersion": self._resume_from,
            "allowWatchBookmarks": "true",
            "timeoutSeconds": seconds,
        }
        async with self._client.open(
            "watch",
            resource.collection(),
            query=query,
            protobuf=self._listing.from_protobuf is not None,
            timeout=seconds + STALL_SECONDS,
        ) as response:
            if not self._may_lag:
                self._set_problem("")
            protobuf = response.content_type == PROTOBUF
            framer, time_slice = Framer(protobuf=protobuf), TimeSlice()
            async for chunk in response.content.iter_any():
                for frame in framer.feed(chunk):
                    changes += self._apply(frame, protobuf=protobuf)
                    await time_slice.yield_if_spent()
                if until and not _is_before(self._version, until):
                    return changes
                if self._gathers and not until and len(chunk) < _BACKLOG_BYTES:
                    await asyncio.sleep(_GATHER_SECONDS)
        if framer.mid_event or monotonic() - began < min(seconds * 0.9, 1):
            raise ApiError(f"the {resource.plural} watch ended early")
        self._backoff.reset()
        if not changes:
            self._resume_from = self._version
        return changes

    def _apply(self, frame: bytes, *, protobuf: bool) -> bool:
        event = read_event(frame, protobuf=protobuf, kind=self._listing.resource.kind)
        if event.type == "BOOKMARK":
            if not _is_before(event.version, self._version):
                self._version = self._resume_from = event.version
            return False
        if _is_before(event.version, self._version):
            raise ApiError("resourceVersion went backwards", code=410)
        record = self._listing.decode(event.raw, protobuf=protobuf)
        if event.type == "DELETED":
            self._sink.discard(record)
        else:
            self._sink.put(record)
        if event.version == self._version:
            return False
        self._resume_from, self._version = self._version, event.version
        return True


def _is_before(version: str, other: str) -> bool:
    return version.isdecimal() and other.isdecimal() and int(version) < int(other)
