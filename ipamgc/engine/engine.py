"""The controller's loop: wait for a trigger, judge what is dirty, carry out what is due."""

import asyncio
import math
from collections import Counter
from collections.abc import Callable, Iterator

from ipamgc.cache.changes import Observer
from ipamgc.cache.mirror import Following, Mirror
from ipamgc.core.ledger import Area, Entry
from ipamgc.core.model import Block, ObjectKind, Pod
from ipamgc.core.times import parse_duration
from ipamgc.core.verdicts import Judge
from ipamgc.datastore.protocol import Datastore
from ipamgc.engine.executor import Executor, Handled, Unit
from ipamgc.engine.gates import HiddenPodsError
from ipamgc.engine.journal import Journal
from ipamgc.engine.queue import RetryQueue
from ipamgc.engine.schedule import Schedule, Settings
from ipamgc.engine.state import PassResult, State, sum_up
from ipamgc.engine.survey import Surveyor
from ipamgc.errors import ApiError
from ipamgc.telemetry.logs import log
from ipamgc.telemetry.metrics import SyncMetrics
from ipamgc.timing import monotonic, paced, wait_and_clear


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
            if monotonic() >= start or not await wait_and_clear(self._wake, start - monotonic()):
                break
        self._pending, self._last_pass = False, monotonic()


# A long clean-up is cut into passes, so that metrics and status stay current meanwhile. Where
# judging is slow, a pass writes for ten times as long as it judged, within these bounds.
_LEAST_WRITING_SECONDS, _MOST_WRITING_SECONDS = 30, 120
_SIGNS_OF_USE = ("in-use", "handle-in-use", "unconfirmed", "loss-unconfirmed")
_GRANT = ": grant that permission (rbac.readOnly must be false), or turn dry-run on"


class Engine:
    """For one datastore and one `podSource`. A change of either needs a new one."""

    def __init__(
        self,
        store: Datastore,
        settings: Settings,
        *,
        journal: Journal,
        metrics: SyncMetrics,
        on_block_changed: Callable[[Block | None, Block | None], None] = lambda old, new: None,
    ) -> None:
        self._settings, self._journal, self._metrics = settings, journal, metrics
        self.pod_source = settings.spec.pod_source
        self._trigger = Trigger(lambda: parse_duration(settings.spec.sync.min_interval))
        self._mirror = Mirror(
            store,
            Observer(self._cache_changed, self._node_changed, self._pod_changed, on_block_changed),
            Following(self.pod_source),
            lambda: parse_duration(settings.spec.sync.full_scan_interval),
        )
        self.cache = self._mirror.cache
        self._surveyor = Surveyor(self.cache, store)
        self._ledger = self._surveyor.ledger
        self._schedule = Schedule(store, self._mirror, self._surveyor, settings)
        executor = Executor(store, self._mirror, self._surveyor, self._schedule, journal)
        self._gates, self._queue = executor.gates, RetryQueue(executor, self._settle)
        self._result: PassResult | None = None
        self._pass_began: float | None = None
        self._unknown_names: dict[str, list[str]] = {}
        self._writing = asyncio.Lock()

    @property
    def state(self) -> State:
        mirror, cache, judged = self._mirror, self.cache, self._result is not None
        policy, error = self._schedule.policy, self._queue.error
        denied = isinstance(error, ApiError) and error.is_denied
        return State(
            view_problem=(None if judged else "no pass yet") if mirror.is_ready else mirror.problem,
            judged=judged,
            result=None if mirror.foreign_ipam else self._result,
            datastore_problem=(judged and mirror.datastore_problem) or None,
            gates_open=not (self._gates.problem or isinstance(error, HiddenPodsError)),
            locked=cache.info.locked if cache.info else None,
            breaker=policy.breaker,
            write_error=f"{error}{_GRANT * denied}" if error else None,
            pass_began=self._pass_began,
            cached={table.label: table.count for table in cache.tables},
            unreadable={table.label: table.unreadable for table in cache.tables},
            relists=Counter({name: max(0, lists - 1) for name, lists in mirror.lists.items()}),
            unknown_names=self._unknown_names,
            namespaces_denied=mirror.is_ready and ObjectKind.NAMESPACE in cache.unseen,
            strict_affinity=cache.ipam_config.strict_affinity,
            findings=len(self._ledger),
            blocks_judged=self._surveyor.blocks_judged,
        )

    def entries(self) -> Iterator[tuple[Entry, float]]:
        """Each current finding, and when it is due."""
        policy, now = self._schedule.policy, monotonic()
        return ((e, self._ledger.disposition(e, policy, now).due_at) for e in self._ledger)

    def settings_changed(self) -> None:
        self._cache_changed()
        self._trigger.reschedule()
        if self._mirror.poller:
            self._mirror.poller.wake()

    def stop_taking_work(self) -> None:
        self._queue.stopping = True

    async def finish(self) -> None:
        """Returns when the blocks in hand are done. After that, `run` may be cancelled."""
        self.stop_taking_work()
        async with self._writing:
            return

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

    async def _pass(self) -> float:
        """Returns when the next is wanted, if nothing changes."""
        self._pass_began = began = monotonic()
        self.cache.recall(self._settings.resource)
        dirty = self._mirror.take_dirty()
        await self._surveyor.survey(dirty, self._mirror.unjudgeable)
        await self._count_ended_leaks()
        ripe, deadline = await self._schedule.take_ripe()
        result = await self._sum_up(began, dirty.everything)
        if not self._gates.problem:
            self._gates.require_new_proof()
            seconds = min(max(10 * result.seconds, _LEAST_WRITING_SECONDS), _MOST_WRITING_SECONDS)
            async with self._writing:
                deadline = min(deadline, await self._queue.work_off(ripe, seconds))
                result = await self._sum_up(began, dirty.everything) if ripe else result
        self._metrics.passed(result.seconds, result.finished)
        log.debug("pass done", seconds=round(result.seconds, 3), full_scan=dirty.everything)
        self._pass_began = None
        return min(deadline, self._mirror.next_full_scan)

    async def _sum_up(self, began: float, full_scan: bool) -> PassResult:
        pools = {pool.name for pool in self.cache.pools()}
        self._journal.forget_departed(pools, lambda node: self.cache.node(node) is not None)
        policy = self._schedule.policy
        self._unknown_names = {
            "pools": sorted(policy.scope.pools - pools),
            "namespaces": self.cache.absent_namespaces(policy.scope.namespaces),
            "keep.namespaces": self.cache.absent_namespaces(policy.scope.kept_namespaces),
        }
        self._result = await sum_up(self._surveyor, policy, began, full_scan=full_scan)
        return self._result

    async def _count_ended_leaks(self) -> None:
        """What became of the leaks that dry-run found. That shows whether to trust it."""
        ended, self._ledger.ended_leaks = self._ledger.ended_leaks, []
        async for entry in paced(() if self._schedule.problem else ended):
            if not (self._schedule.policy.dry_run or entry.dry_run_logged):
                continue
            leak, judge = entry.finding, Judge(self.cache)
            at, was = judge.bookings_at(leak.address or 0), (leak.handle, leak.version)
            same = [b for b in at if (b.allocation.handle, b.allocation.sequence) == was]
            if not same:
                self._journal.freed_elsewhere(leak)
            elif entry.dry_run_logged and (now := judge.verdict(same[0])).reason in _SIGNS_OF_USE:
                self._journal.withdrawn(leak, now.why)

    def _settle(self, unit: Unit, handled: Handled) -> None:
        for finding in unit:
            if finding.key in handled.only_logged and (entry := self._ledger.entry(finding)):
                entry.dry_run_logged = True
                continue
            # Dealt with, or no garbage just now: either way its clock is over.
            self._ledger.forget(finding, written=finding.key in handled.written)
            if finding.key not in handled.written:
                self._mirror.mark_area(Area.of(finding))

    def _cache_changed(self) -> None:
        self._metrics.triggers.inc()
        self._trigger.fire()

    def _node_changed(self, name: str, exists: bool) -> None:
        if exists:
            self._ledger.node_gone_since.pop(name, None)
        else:
            self._ledger.node_gone_since.setdefault(name, monotonic())
            if self._mirror.poller:
                self._mirror.poller.node_deleted(name)

    def _pod_changed(self, pod: Pod, blocks: set[str]) -> None:
        self._surveyor.forget_cleared_leaks(blocks, pod)
