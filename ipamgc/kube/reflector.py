"""Follows one resource of the API server."""

import asyncio
import random
from typing import Generic

from ipamgc.errors import ApiError
from ipamgc.kube.client import Client
from ipamgc.kube.follower import Follower
from ipamgc.kube.lists import Listing, list_all
from ipamgc.kube.wire import PROTOBUF, Framer, Page, read_event
from ipamgc.tables import R, Table
from ipamgc.timing import monotonic, paced

# The server is asked to close a watch after about this long. One that outlives that has stalled.
WATCH_SECONDS = 60
STALL_SECONDS = 5
# Up to this many objects, a list is a quicker proof than a watch.
SHORT_LIST_ITEMS = 500
# The server sends a bookmark two seconds before a watch ends, so a shorter watch gets none.
_PROOF_SECONDS = 3
# How often to check, with nothing else amiss, that resourceVersions have not gone backwards.
_CHECK_SECONDS = 600
_GATHER_SECONDS = 0.1
# With this much in one read, more is probably waiting.
_BACKLOG_BYTES = 100 << 10


class Reflector(Follower, Generic[R]):
    def __init__(
        self,
        client: Client,
        listing: Listing[R],
        sink: Table[R],
        changed: asyncio.Event,
        *,
        optional: bool = False,
        gathers: bool = False,
    ) -> None:
        """One that `gathers` lets events pile up for a moment: they cost far less in a row."""
        super().__init__(listing.resource.plural, changed, optional=optional)
        self._client, self._listing, self._sink, self._gathers = client, listing, sink, gathers
        self.version = ""
        # Objects written in one etcd transaction share a version, and a watch can be cut among
        # them. So after a cut we resume from the version before.
        self._resume_from = ""

    async def list_once(self, *, from_cache: bool = True) -> None:
        version = await list_all(self._client, self._listing, self._sink, from_cache=from_cache)
        self.version = self._resume_from = version
        self._check_at = monotonic() + _CHECK_SECONDS

    async def _catch_up(self) -> None:
        """Only an event, a bookmark or a list at or past the cluster's version is proof.

        A silent watch is none: its API server may be cut off from etcd.
        """
        now = await self._probe()
        is_short = not now.next or 0 < now.remaining < SHORT_LIST_ITEMS
        while not self._has_reached(now.version):
            if is_short or not await self._watch(_PROOF_SECONDS, until=now.version):
                break
        if not self._has_reached(now.version):
            self._must_list = True  # If this list fails, it leaves the sink half done.
            await self.list_once(from_cache=False)
            self._must_list = False

    async def _check(self) -> None:
        await self._probe()

    async def _follow_changes(self) -> None:
        async with self._until_needed():
            await self._watch(round(WATCH_SECONDS * random.uniform(0.75, 1)))

    def _has_reached(self, version: str) -> bool:
        return self.version == version or _is_before(version, self.version)

    async def _probe(self) -> Page:
        """A consistent read of the cluster's version, and of how many objects there are."""
        try:
            page = await self._listing.page(self._client, limit=1)
        except ApiError as error:
            # An outage may hide an etcd restore, and versions can outgrow ours before we look.
            self._must_list |= error.code in (0, 404, 502, 503)
            raise
        if _is_before(page.version, self.version):
            raise ApiError("resourceVersion went backwards", code=410)
        self._check_at = monotonic() + _CHECK_SECONDS
        return page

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
            self._set_problem("")
            protobuf = response.content_type == PROTOBUF
            framer = Framer(protobuf=protobuf)
            async for chunk in response.content.iter_any():
                async for frame in paced(framer.feed(chunk)):
                    changes += self._apply(frame, protobuf=protobuf)
                if until and self._has_reached(until):
                    return changes
                if self._gathers and not until and len(chunk) < _BACKLOG_BYTES:
                    await asyncio.sleep(_GATHER_SECONDS)
        if framer.mid_event or monotonic() - began < min(seconds * 0.9, 1):
            raise ApiError(f"the {resource.plural} watch ended early")
        if not changes:
            self._resume_from = self.version
        return changes

    def _apply(self, frame: bytes, *, protobuf: bool) -> bool:
        event = read_event(frame, protobuf=protobuf, kind=self._listing.resource.kind)
        if event.type == "BOOKMARK":
            if not _is_before(event.version, self.version):
                self.version = self._resume_from = event.version
            return False
        if _is_before(event.version, self.version):
            raise ApiError("resourceVersion went backwards", code=410)
        record = self._listing.decode(event.raw, protobuf=protobuf)
        self._sink.put_or_remove(record.name, None if event.type == "DELETED" else record)
        if event.version == self.version:
            return False
        self._resume_from, self.version = self.version, event.version
        return True


def _is_before(version: str, other: str) -> bool:
    return version.isdecimal() and other.isdecimal() and int(version) < int(other)
