"""Clocks, back-off and bounded parallel work, which spare the API server and our own loop."""

import asyncio
import math
import random
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable
from contextlib import suppress
from typing import TypeVar

from ipamgc.errors import RequestError

T = TypeVar("T")
# Told what is being read or done, and how many so far.
Progress = Callable[[str, int], None]


def wall_clock() -> float:
    """For timestamps that others read, and for Calico's cooldown. Never for a grace period."""
    return time.time()


def monotonic() -> float:
    """The event loop's clock, which tests can make virtual."""
    return asyncio.get_running_loop().time()


class Backoff:
    """Doubling delays with jitter, so that replicas and watches do not retry in step."""

    def __init__(self, first: float = 0.5, longest: float = 30) -> None:
        self._first = self._next = first
        self._longest = longest

    def next_delay(self) -> float:
        delay, self._next = self._next, min(self._next * 2, self._longest)
        return delay * random.uniform(0.75, 1.25)

    def reset(self) -> None:
        self._next = self._first


async def retry(attempt: Callable[[], Awaitable[T]], tries: int = 3) -> T:
    """For reads whose caller has no later pass to fall back on."""
    backoff = Backoff()
    for _ in range(tries - 1):
        try:
            return await attempt()
        except RequestError as error:
            if not error.is_transient:
                raise
        await asyncio.sleep(backoff.next_delay())
    return await attempt()


class RateLimit:
    """Evenly spaced turns, first come first served. The rate may change between any two."""

    def __init__(self) -> None:
        self._queue = asyncio.Lock()
        self._last_turn = float("-inf")

    async def turn(self, per_second: float) -> None:
        async with self._queue:
            now = monotonic()
            self._last_turn = max(now, self._last_turn + 1 / per_second)
            # Timers are coarser than this; the debt is carried to a later turn.
            if self._last_turn - now > 0.002:
                await asyncio.sleep(self._last_turn - now)


SLICE_SECONDS = 0.01


async def paced(items: Iterable[T]) -> AsyncIterator[T]:
    """Lets a long loop yield to the event loop by time spent, whatever an item costs."""
    until = time.monotonic() + SLICE_SECONDS
    for item in items:
        yield item
        if time.monotonic() > until:
            await asyncio.sleep(0)
            until = time.monotonic() + SLICE_SECONDS


async def collect_paced(steps: Iterable[T | None]) -> list[T]:
    """A step of None is only a place to pause."""
    return [step async for step in paced(steps) if step is not None]


# Requests in flight, besides watches and the Lease.
CONCURRENCY = 8


async def for_each(items: Iterable[T], work: Callable[[T], Awaitable[object]]) -> None:
    """A few at a time. After a failure no more are begun, and it is raised once all have ended."""
    wanted, failures = list(items), []
    queue = iter(wanted)

    async def worker() -> None:
        for item in queue:
            try:
                await work(item)
            except Exception as error:
                failures.append(error)
            if failures:
                return

    await asyncio.gather(*(worker() for _ in wanted[:CONCURRENCY]))
    if failures:
        raise failures[0]


async def wait_and_clear(event: asyncio.Event, seconds: float) -> bool:
    """Whether it was set in time."""
    with suppress(TimeoutError):
        async with asyncio.timeout(None if seconds == math.inf else seconds):
            await event.wait()
    was_set = event.is_set()
    event.clear()
    return was_set
