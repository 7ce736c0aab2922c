"""The controller's loop: wait for a trigger, judge what is dirty, carry out what is due."""

import asyncio
import math
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import replace

import structlog

from ipamgc.cache.mirror import Following, Mirror
from ipamgc.core.disposition import Entry
from ipamgc.core.model import Block, Pod
from ipamgc.core.times import parse_duration
from ipamgc.datastore.protocol import Datastore
from ipamgc.engine.executor import Executor, Outcome, Unit
from ipamgc.engine.journal import Journal
from ipamgc.engine.queue import RetryQueue
from ipamgc.engine.schedule import Controls, Schedule
from ipamgc.engine.state import EngineState, describe_cache, explain_write_error
from ipamgc.engine.summary import sum_up
from ipamgc.engine.survey import Surveyor, area_of
from ipamgc.errors import RequestError
from ipamgc.telemetry.metrics import PassResult, SyncMetrics
from ipamgc.timing import monotonic, wall_clock


class Trigger:
    """A trigger during a pass earns exactly one more, so the last trigger is never lost."""

    def __init__(self, min_interval: Callable[[], float]) -> None:
        self._min_interval = min_interval
        self._pending = False
        self._last_pass = -math.inf
        self._wake = asyncio.Event()

    def fire(self) -> None:
        if not self._pending:
            self._pending = True
            self._wake.set()

    def reschedule(self) -> None:
        """The interval may have changed."""
        self._wake.set()

    def waive_interval(self) -> None:
        """The last turn went unused, so the next need not keep its distance."""
        self._last_pass = -math.inf

    async def next_pass(self, deadline: float = math.inf) -> None:
        """Return when a pass should start: on a trigger or at the deadline, and never too soon."""
        while True:
            wanted = -math.inf if self._pending else deadline
            start = max(wanted, self._last_pass + self._min_interval())
            if monotonic() >= start:
                break
            self._wake.clear()
            with suppress(TimeoutError):
                async with asyncio.timeout_at(None if start == math.inf else start):
                    await self._wake.wait()
                    continue
            break
        self._pending, self._last_pass = False, monotonic()


log = structlog.get_logger()

# A long clean-up is cut into passes, so that metrics and status stay current meanwhile.
_WRITING_SECONDS = 30


class Engine:
    """For one datastore and one `podSource`. A change of either needs a new one."""

    def __init__(
        self,
        store: Datastore,
        controls: Controls,
        *,
        journal: Journal,
        metrics: SyncMetrics,
        on_pass: Callable[[], None],
        on_block_changed: Callable[[Block | None, Block | None], None] = lambda old, new: None,
    ) -> None:
        self._store, self._journal, self._metrics = store, journal, metrics
        self._on_pass, self._on_block_changed = on_pass, on_block_changed
        self.pod_source = controls.spec.pod_source
        self._trigger = Trigger(lambda: parse_duration(controls.spec.sync.min_interval))
        self._mirror = Mirror(
            store,
            self,
            Following(self.pod_source),
            lambda: parse_duration(controls.spec.sync.full_scan_interval),
        )
        self._cache = self._mirror.cache
        self._surveyor = Surveyor(self._cache, self._vm_is_gone)
        self._ledger = self._surveyor.ledger
        self._schedule = Schedule(store, self._mirror, self._surveyor, controls)
        executor = Executor(store, self._mirror, self._schedule, journal)
        self._gates, self._queue = executor.gates, RetryQueue(executor, self._settle)
        self._result: PassResult | None = None
        self._pass_began: float | None = None
        self._writing = asyncio.Lock()

    @property
    def state(self) -> EngineState:
        mirror, judged = self._mirror, self._result is not None
        return replace(
            describe_cache(mirror, self._schedule.scope),
            datastore_problem=mirror.datastore_problem if judged else "",
            foreign_ipam=mirror.foreign_ipam if judged else "",
            gates_open=not self._gates.problem,
            breaker=self._schedule.breaker,
            write_error=explain_write_error(self._queue.error),
            pass_began=self._pass_began,
            result=self._result,
            findings=len(self._ledger),
            blocks_judged=self._surveyor.blocks_judged,
        )

    def entries(self) -> Iterator[tuple[Entry, float]]:
        """Each current finding, and when it is due."""
        policy, now, wall = self._schedule.policy, monotonic(), wall_clock()
        return ((e, self._ledger.due_at(e, policy, now=now, wall=wall)) for e in self._ledger)

    def cache_bytes(self) -> dict[str, int]:
        return {table.label: table.size_in_bytes() for table in self._cache.tables}

    def controls_changed(self) -> None:
        self.cache_changed()
        self._trigger.reschedule()
        self._mirror.interval_changed()

    def stop_taking_work(self) -> None:
        self._queue.stopping = True

    async def finish(self) -> None:
        """Returns when the blocks in hand are done. After that, `run` may be cancelled."""
        self.stop_taking_work()
        async with self._writing:
            return

    def close(self) -> None:
        """At once, or this cache would stand beside the next until Python's next collection."""
        self._cache.close()

    async def run(self) -> None:
        async with asyncio.TaskGroup() as group:
            group.create_task(self._mirror.run(), name="mirror")
            deadline = math.inf
            while True:
                await self._trigger.next_pass(deadline)
                # The mirror fires when it is whole again.
                idle = self._mirror.problem or self._queue.stopping
                deadline = math.inf if idle else await self._pass()
                if self._result is None:
                    self._trigger.waive_interval()
                self._on_pass()

    async def _pass(self) -> float:
        """Returns when the next is wanted, if nothing changes."""
        self._pass_began = began = monotonic()
        dirty = self._mirror.take_dirty()
        await self._surveyor.survey(dirty, self._mirror.unjudgeable)
        ripe, deadline = await self._schedule.take_ripe()
        result = await self._sum_up(began, dirty.everything)
        if not self._gates.problem:
            self._gates.require_new_proof()
            async with self._writing:
                deadline = min(deadline, await self._queue.work_off(ripe, _WRITING_SECONDS))
                result = await self._sum_up(began, dirty.everything) if ripe else result
        self._metrics.passed(result)
        log.debug("pass done", seconds=round(result.seconds, 3), full_scan=dirty.everything)
        self._pass_began = None
        return min(deadline, self._mirror.next_full_scan)

    async def _sum_up(self, began: float, full_scan: bool) -> PassResult:
        pools = {pool.name for pool in self._cache.pools()}
        self._journal.forget_departed(pools, lambda node: self._cache.node(node) is not None)
        policy = self._schedule.policy
        self._result = await sum_up(self._surveyor, policy, began, full_scan=full_scan)
        return self._result

    def _settle(self, unit: Unit, outcome: Outcome) -> None:
        for finding in unit:
            area = area_of(finding)
            if finding.key in outcome.only_logged and (entry := self._ledger.entry(area, finding)):
                entry.dry_run_logged = True
                continue
            # Dealt with, or no garbage just now: either way its clock is over.
            self._ledger.forget(area, finding)
            if finding.key not in outcome.written:
                self._mirror.mark_dirty(area.kind, area.name)

    async def _vm_is_gone(self, name: str) -> bool:
        try:
            return await self._store.vm_is_gone(name)
        except RequestError as error:
            log.warning("cannot look up a VM; keeping its address", vm=name, error=str(error))
            return False

    # What the mirror tells its observer.

    def cache_changed(self) -> None:
        self._metrics.triggers.inc()
        self._trigger.fire()

    def node_appeared(self, name: str) -> None:
        self._ledger.forget_node(name)

    def node_deleted(self, name: str) -> None:
        self._ledger.node_went(name, monotonic())
        self._mirror.node_deleted(name)

    def pod_changed(self, pod: Pod, blocks: set[str]) -> None:
        self._surveyor.forget_cleared_leaks(blocks, pod.name, pod.claims)

    def block_changed(self, old: Block | None, new: Block | None) -> None:
        self._on_block_changed(old, new)
