"""A cache that follows the cluster. How it follows, by watch or by list, is known only here."""

import asyncio
import math
from collections.abc import Callable, Container
from contextlib import suppress
from enum import Enum

from ipamgc.cache import usability
from ipamgc.cache.cache import Cache
from ipamgc.cache.changes import Changes, Dirty, Observer
from ipamgc.core.addresses import Address
from ipamgc.core.model import ObjectKind
from ipamgc.datastore.protocol import OPTIONAL_KINDS, Datastore, Feed
from ipamgc.errors import RequestError
from ipamgc.kube.follower import Follower
from ipamgc.timing import Backoff, monotonic

# Kubernetes deletes a deleted node's pods about a minute later; until then we ask again.
_ASK_AGAIN_SECONDS = (1, 30)
# A routine pause in the view, not a fault.
POLLING = "listing"


class Relister(Follower):
    """Stands in for a feed where we may not watch: it lists whenever it must be current."""

    def __init__(
        self, store: Datastore, kind: ObjectKind, cache: Cache, changed: asyncio.Event
    ) -> None:
        super().__init__(kind.value, changed, optional=kind in OPTIONAL_KINDS)
        self._store, self._kind, self._cache = store, kind, cache

    async def list_once(self) -> None:
        await self._store.load(self._kind, self._cache.table(self._kind))
        self._check_at = math.inf

    async def _catch_up(self) -> None:
        await self._list_anew()

    async def _follow_changes(self) -> None:
        self._set_problem("")
        async with self._until_needed():
            await asyncio.Future()


class PodPoller(Relister):
    """Lists the pods once an interval, and asks for those of deleted nodes in between."""

    def __init__(
        self,
        store: Datastore,
        changes: Changes,
        changed: asyncio.Event,
        interval: Callable[[], float],
    ) -> None:
        super().__init__(store, ObjectKind.POD, changes.cache, changed)
        self._changes, self._interval = changes, interval
        self._finished_at = self._hurried_at = self._ask_at = -math.inf
        self._deleted_nodes: set[str] = set()
        self._ask_backoff = Backoff(*_ASK_AGAIN_SECONDS)

    def node_deleted(self, name: str) -> None:
        self._deleted_nodes.add(name)
        self._ask_backoff.reset()
        self._ask_at = -math.inf
        self.wake()

    def hurry(self) -> None:
        """Bring the next list forward, at most once an interval: something urgent waits for it."""
        if monotonic() >= self._hurried_at + self._interval():
            self._hurried_at = self._check_at = monotonic()
            self.wake()

    async def list_once(self) -> None:
        self._set_problem(self.problem or POLLING, self.error)
        # No pass runs until this list is done, so what came before it need not be remembered.
        self._changes.newer_than_pods = set()
        await super().list_once()
        self._finished_at = monotonic()
        self._changes.mark_everything()

    async def _follow_changes(self) -> None:
        self._set_problem("")
        poll_at = self._finished_at + self._interval()
        ask_at = self._ask_at if self._deleted_nodes else math.inf
        if monotonic() >= poll_at:
            await self._list_anew()
        elif monotonic() >= ask_at:
            await self._ask_for_deleted_nodes()
        else:
            async with self._until_needed():
                await asyncio.sleep(min(poll_at, ask_at) - monotonic())

    async def _ask_for_deleted_nodes(self) -> None:
        pods = self._cache.pod_table
        for node, cached in pods.names_on(sorted(self._deleted_nodes)).items():
            listed = await self._store.pods_on(node)
            for pod in listed:
                pods.put(pod)
            for name in cached - {pod.name for pod in listed}:
                pods.remove(name)
            if not listed or self._cache.node(node):
                self._deleted_nodes.discard(node)
        self._ask_at = monotonic() + self._ask_backoff.next_delay()


# Fresh reads cannot show that nobody else claims an address, or that no other block matters.
_TRUSTED_FROM_CACHE = (ObjectKind.POD, ObjectKind.NODE, ObjectKind.BLOCK, ObjectKind.POOL)
# A proof may take a whole list.
_CATCH_UP_TIMEOUT_SECONDS = 120


class Following(Enum):
    WATCH = "watch"
    # Pods are listed once a full scan, and the rest is watched.
    POLL = "poll"
    # Nothing is watched. Each proof that the cache is current is a new list.
    RELIST = "relist"


class Mirror:
    def __init__(
        self,
        store: Datastore,
        observer: Observer,
        following: Following = Following.WATCH,
        full_scan_interval: Callable[[], float] = lambda: math.inf,
    ) -> None:
        self.following = following
        self._store, self._observer, self._interval = store, observer, full_scan_interval
        self._changes = Changes(observer)
        self.cache = self._changes.cache
        self.mark_area, self.mark_node = self._changes.mark_area, self._changes.mark_node
        self._health_changed = changed = asyncio.Event()
        self._last_full_scan = -math.inf
        self.poller: PodPoller | None = None
        self._feeds: dict[ObjectKind, Feed] = {}
        for kind in store.kinds:
            if following is Following.RELIST:
                self._feeds[kind] = Relister(store, kind, self.cache, changed)
            elif following is Following.POLL and kind is ObjectKind.POD:
                self.poller = PodPoller(store, self._changes, changed, full_scan_interval)
                self._feeds[kind] = self.poller
            else:
                self._feeds[kind] = store.feed(kind, self.cache.table(kind), changed)

    @property
    def _needed(self) -> dict[ObjectKind, Feed]:
        """An optional feed is waited for only until its first success or failure."""
        return {
            kind: feed
            for kind, feed in self._feeds.items()
            if kind not in OPTIONAL_KINDS or not (feed.lists or feed.error)
        }

    @property
    def problem(self) -> str:
        """Why the cache may be incomplete or behind; empty if it is neither."""
        return next((f"{kind}: {f.problem}" for kind, f in self._needed.items() if f.problem), "")

    @property
    def errors(self) -> list[RequestError]:
        return [feed.error for feed in self._needed.values() if feed.error]

    @property
    def is_ready(self) -> bool:
        return all(feed.problem in ("", POLLING) for feed in self._needed.values())

    @property
    def foreign_ipam(self) -> str:
        """Set when Calico's IPAM is not here to see, so that no count of ours means anything."""
        return self._store.problem or usability.foreign_ipam(self.cache)

    @property
    def datastore_problem(self) -> str:
        return self._store.problem or usability.datastore_problem(self.cache)

    @property
    def lists(self) -> dict[str, int]:
        return {kind.value: feed.lists for kind, feed in self._feeds.items()}

    @property
    def unjudgeable(self) -> Container[Address | None]:
        """Addresses whose booking is newer than what we know of the pods."""
        return self._changes.newer_than_pods or ()

    @property
    def next_full_scan(self) -> float:
        # In poll mode each list of the pods asks for the full scan.
        return math.inf if self.poller else self._last_full_scan + self._interval()

    def take_dirty(self) -> Dirty:
        dirty = self._changes.take()
        if dirty.everything or monotonic() >= self.next_full_scan:
            dirty.everything, self._last_full_scan = True, monotonic()
        return dirty

    def knows_pods_at(self, moment: float) -> bool:
        """Whether the pods, with `catch_up`, can be known as they were at a past moment."""
        return self.poller is None or moment <= self.poller.current_as_of

    async def run(self) -> None:
        async with asyncio.TaskGroup() as group:
            for kind, feed in self._feeds.items():
                group.create_task(self._follow(feed), name=f"follow {kind}")
            while True:
                await self._health_changed.wait()
                self._health_changed.clear()
                self._note_unseen()
                if not self.problem:
                    self._observer.cache_changed()

    def _note_unseen(self) -> None:
        optional = {kind: feed for kind, feed in self._feeds.items() if kind in OPTIONAL_KINDS}
        unseen = {
            kind
            for kind, feed in optional.items()
            if not feed.lists or (feed.error and feed.error.is_denied)
        }
        if unseen != self.cache.unseen:
            self.cache.unseen = unseen
            self._changes.mark_everything()

    async def _follow(self, feed: Feed) -> None:
        # Blocks first: the pod of every allocation that we then hold is in the list, or gone.
        while feed is self.poller and not self._feeds[ObjectKind.BLOCK].lists:  # noqa: ASYNC110
            await asyncio.sleep(0.05)
        await feed.run()

    async def catch_up(self, moment: float) -> bool:
        """Whether the cache provably holds every change made before `moment`."""
        feeds = [self._feeds[kind] for kind in _TRUSTED_FROM_CACHE]
        feeds = [feed for feed in feeds if feed is not self.poller]
        # A list has limits of its own, and takes longer.
        limit = None if self.following is Following.RELIST else _CATCH_UP_TIMEOUT_SECONDS
        with suppress(TimeoutError):
            async with asyncio.timeout(limit):
                await asyncio.gather(*(feed.current(moment) for feed in feeds))
        return all(feed.current_as_of >= moment for feed in feeds)
