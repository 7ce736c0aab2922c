"""The one retry queue. What fails backs off alone, and holds up nothing else."""

import asyncio
import math
from collections import deque
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from itertools import groupby

from ipamgc.core.findings import Finding
from ipamgc.engine.executor import Executor, Handled, Unit, UnitKey, unit_key
from ipamgc.errors import ConflictError, GateShutError, RequestError
from ipamgc.telemetry.logs import log
from ipamgc.timing import Backoff, monotonic

WORKERS = 4
# This many failures in a row look like the API server's trouble, not one object's.
_FAILURES_TO_PAUSE = 5


@dataclass
class Delay:
    backoff: Backoff = field(default_factory=lambda: Backoff(1, 300))
    until: float = -math.inf
    # Since the last success.
    times: int = 0
    error: Exception | None = None

    def extend(self, error: Exception | None) -> None:
        self.error = error
        if self.until <= monotonic():
            self.until, self.times = monotonic() + self.backoff.next_delay(), self.times + 1


class RetryQueue:
    def __init__(self, executor: Executor, on_handled: Callable[[Unit, Handled], None]) -> None:
        self._executor, self._on_handled = executor, on_handled
        self._failures_in_a_row = 0
        self.stopping = False
        self.delayed: dict[UnitKey, Delay] = {}
        # Holds back everything: a gate is shut, or the API server is in trouble.
        self.pause = Delay(Backoff(1, 60))
        # The latest failure, for as long as anything is due.
        self.error: Exception | None = None

    async def work_off(self, due: Iterable[Finding], seconds: float = math.inf) -> float:
        """Try what is not backing off, for about this long. Returns when to call again."""
        work: dict[UnitKey, list[Finding]] = {}
        for finding in due:
            work.setdefault(unit_key(finding), []).append(finding)
        self.delayed = {key: delay for key, delay in self.delayed.items() if key in work}
        self.error, self._failures_in_a_row = self.error if work else None, 0
        now = monotonic()
        ready = [key for key in work if key not in self.delayed or self.delayed[key].until <= now]
        unfinished = False

        def rank(key: UnitKey) -> tuple[bool, int]:
            return key in self.delayed, key[0].rank

        # One rank ends before the next begins: a repair's handle must not be swept as an orphan.
        for waiting in [deque(keys) for _, keys in groupby(sorted(ready, key=rank), rank)]:
            async with asyncio.TaskGroup() as group:
                for _ in range(WORKERS):
                    group.create_task(self._work(waiting, work, now + seconds))
            unfinished |= bool(waiting)
        soonest = min((delay.until for delay in self.delayed.values()), default=math.inf)
        return max(now if unfinished else soonest, self.pause.until)

    async def _work(
        self, waiting: deque[UnitKey], work: dict[UnitKey, list[Finding]], until: float
    ) -> None:
        while waiting and not self.stopping and self.pause.until <= monotonic() < until:
            key = waiting.popleft()
            size = key[0].batch
            batch = work[key][:size]
            try:
                await self._execute(key, batch)
            except GateShutError as shut:
                log.info("not writing", reason=str(shut))
                self.pause.extend(shut)
                waiting.append(key)
            except (RequestError, ConflictError) as error:
                self._failed(key, batch, error)
            else:
                del work[key][:size]
                waiting.extendleft([key] if work[key] else [])

    async def _execute(self, key: UnitKey, batch: Unit) -> None:
        handled = await self._executor.execute(batch)
        self._failures_in_a_row = self.pause.times = 0
        self.pause.backoff.reset()
        if len(handled.written) + len(handled.only_logged) < len(batch):
            # The cache and the fresh reads disagree, and may go on doing so.
            self.delayed.setdefault(key, Delay()).extend(None)
        else:
            self.delayed.pop(key, None)
        self._on_handled(batch, handled)

    def _failed(self, key: UnitKey, batch: Unit, error: Exception) -> None:
        self.error = error
        log.warning("cannot collect", kind=batch[0].kind.value, name=key[1], error=str(error))
        self.delayed.setdefault(key, Delay()).extend(error)
        self._failures_in_a_row += isinstance(error, RequestError)
        if self._failures_in_a_row >= _FAILURES_TO_PAUSE:
            self.pause.extend(error)
