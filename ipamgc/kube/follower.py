"""The one list-and-watch loop. Each backend brings its own proof that nothing has been missed."""

import asyncio
import math
from abc import ABC, abstractmethod
from collections.abc import AsyncIterator
from contextlib import AbstractAsyncContextManager, asynccontextmanager, nullcontext, suppress
from typing import NoReturn

from ipamgc.errors import RequestError
from ipamgc.telemetry.logs import log
from ipamgc.timing import Backoff, monotonic

_NOT_LISTED = "not listed yet"
_STEADY_SECONDS = 10
# How often to ask again for an optional resource that we may not read.
_DENIED_SECONDS = 300


class Follower(ABC):
    """Keeps a sink equal to a resource. `problem` is empty while it is whole and watched."""

    def __init__(self, label: str, *listeners: asyncio.Event, optional: bool = False) -> None:
        self.problem = _NOT_LISTED
        self.error: RequestError | None = None
        self.lists = 0
        # The sink holds every change made before this moment.
        self.current_as_of = -math.inf
        # Each is set when `problem` changes.
        self.listeners = set(listeners)
        self._label, self._optional = label, optional
        self._must_list = True
        self._wanted_as_of = self._check_at = -math.inf
        self._interrupt: asyncio.Timeout | None = None
        self._progress = asyncio.Event()

    @abstractmethod
    async def list_once(self) -> None:
        """Make the sink equal to a consistent list."""

    @abstractmethod
    async def _catch_up(self) -> None:
        """Return only on evidence that the sink holds every change made before this call."""

    async def _check(self) -> None:
        """Make sure that the watch can go on from where it is. Runs at `_check_at`."""
        await self._catch_up()

    @abstractmethod
    async def _follow_changes(self) -> None:
        """Clear `problem` once the watch is open, and apply events `_until_needed`."""

    def _connected(self) -> AbstractAsyncContextManager[None]:
        """For a backend whose watch stays open through its proofs."""
        return nullcontext()

    async def run(self) -> NoReturn:
        backoff = Backoff()
        try:
            while True:
                watching_since = math.inf
                try:
                    if self._must_list:
                        await self._list_anew()
                    watching_since = monotonic()
                    await self._follow()
                except RequestError as error:
                    # A load balancer that cuts every long watch is no reason to wait ever longer.
                    if not self.problem and monotonic() > watching_since + _STEADY_SECONDS:
                        backoff.reset()
                    await asyncio.sleep(self._note_failure(error, backoff.next_delay()))
        finally:
            self._must_list = True
            self._set_problem(_NOT_LISTED)

    async def current(self, moment: float) -> None:
        """Wait until the sink provably holds every change made before `moment`, or cannot."""
        self._wanted_as_of = max(self._wanted_as_of, moment)
        if self.current_as_of < moment:
            self.wake()
        while self.current_as_of < moment and not self.problem:
            self._progress.clear()
            await self._progress.wait()

    async def in_order(self) -> None:
        while self.problem:
            self._progress.clear()
            await self._progress.wait()

    async def _list_anew(self) -> None:
        began = monotonic()
        await self.list_once()
        self._must_list, self.current_as_of = False, began
        self.lists += 1

    async def _follow(self) -> None:
        async with self._connected():
            while True:
                if self.current_as_of < self._wanted_as_of:
                    began = monotonic()
                    await self._catch_up()
                    self.current_as_of = began
                    self._progress.set()
                elif monotonic() >= self._check_at:
                    await self._check()
                else:
                    await self._follow_changes()

    def _note_failure(self, error: RequestError, delay: float) -> float:
        """Returns how long to wait."""
        was_denied = self.error and self.error.is_denied
        self._set_problem(str(error), error)
        self._check_at = -math.inf
        self._must_list |= error.is_expired or error.is_too_large
        details = {"resource": self._label, "error": str(error)}
        if self._optional and error.is_forbidden:
            if not was_denied:
                log.info("doing without", **details)
            return _DENIED_SECONDS
        report = log.info if error.is_expired else log.warning
        report("watch interrupted", **details, retry_seconds=round(delay, 1))
        return delay

    @asynccontextmanager
    async def _until_needed(self) -> AsyncIterator[None]:
        """Its body is cancelled by `wake`, as when someone asks for a proof."""
        with suppress(TimeoutError):
            try:
                async with asyncio.timeout(None) as self._interrupt:
                    yield
            finally:
                self._interrupt = None

    def wake(self) -> None:
        """Ends the wait in `_until_needed`."""
        if self._interrupt and not self._interrupt.expired():
            self._interrupt.reschedule(0)

    def _set_problem(self, problem: str, error: RequestError | None = None) -> None:
        self.error = error
        if problem != self.problem:
            self.problem = problem
            for listener in self.listeners:
                listener.set()
        self._progress.set()
