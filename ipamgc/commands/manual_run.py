"""Carries out a command's plan through the controller's own queue, gates and executor."""

import asyncio
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field

from ipamgc.cache.mirror import Following, Mirror
from ipamgc.commands.plan import Plan, kept_by
from ipamgc.core.findings import Finding, Key
from ipamgc.core.model import Block, Pod
from ipamgc.datastore.protocol import Datastore
from ipamgc.engine.executor import Executor, Outcome, Unit
from ipamgc.engine.journal import Journal
from ipamgc.engine.queue import RetryQueue
from ipamgc.engine.survey import Surveyor
from ipamgc.errors import RequestError
from ipamgc.kube.client import Body
from ipamgc.timing import Progress, monotonic, retry

_TRIES = 3
# How long the lists and watches may keep failing.
_PATIENCE_SECONDS = 30
_ROUND_SECONDS = 5


@dataclass
class Result:
    done: list[Finding] = field(default_factory=list)
    failures: list[str] = field(default_factory=list)
    stopped: str = ""


class _Unobserved:
    """A command judges once, so it needs no word of changes."""

    def cache_changed(self) -> None: ...

    def node_appeared(self, name: str) -> None: ...

    def node_deleted(self, name: str) -> None: ...

    def pod_changed(self, pod: Pod, blocks: set[str]) -> None: ...

    def block_changed(self, old: Block | None, new: Block | None) -> None: ...


class _UsersMandate:
    dry_run, problem = False, ""

    def __init__(self, plan: Plan, read_config: Callable[[], Awaitable[Body | None]]) -> None:
        self._plan, self._read_config = plan, read_config
        self.repair_options = plan.repair_options
        self.scope, self.writes_per_second = plan.scope, plan.spec.limits.writes_per_second

    def is_ripe(self, finding: Finding) -> bool:
        return self._plan.allows(finding)

    async def reread(self) -> None:
        if self._plan.reads_config:
            self.scope = kept_by(await self._read_config())


class ManualRun:
    def __init__(
        self,
        store: Datastore,
        plan: Plan,
        read_config: Callable[[], Awaitable[Body | None]],
        progress: Progress = lambda what, count: None,
    ) -> None:
        self._store, self._plan, self._progress = store, plan, progress
        self._mandate = _UsersMandate(plan, read_config)
        self._journal = Journal(self._decided)
        self._settled: set[Key] = set()
        self._queue: RetryQueue | None = None
        self.result = Result()
        self.writing = False

    def stop(self, why: str) -> None:
        """Finish the blocks in hand and take no more."""
        self.result.stopped = self.result.stopped or why
        if self._queue:
            self._queue.stopping = True

    async def run(self) -> None:
        await asyncio.sleep(self._plan.grace)
        for following in (Following.WATCH, Following.RELIST):
            mirror = Mirror(self._store, _Unobserved(), following)
            executor = Executor(self._store, mirror, self._mandate, self._journal)
            task = asyncio.create_task(mirror.run())
            try:
                error = await _until_whole(mirror, task)
                if error is None:
                    await self._carry_out(mirror, executor)
                    return
                # With `list` but not `watch`, each proof is a list.
                if following is Following.RELIST or not error.is_denied:
                    raise error
            finally:
                task.cancel()
                await asyncio.wait([task])
                mirror.cache.close()

    async def _carry_out(self, mirror: Mirror, executor: Executor) -> None:
        info = mirror.cache.info
        if info and info.guid != self._plan.cluster_guid:
            self.stop("This is no longer the cluster that the plan was made for")
        surveyor = Surveyor(mirror.cache, lambda vm: retry(lambda: self._store.vm_is_gone(vm)))
        await surveyor.survey(mirror.take_dirty())
        due = [entry.finding for entry in surveyor.ledger if self._plan.allows(entry.finding)]
        self._queue = queue = RetryQueue(executor, self._settle)
        while due and not self.result.stopped:
            self.writing = True
            again_at = await queue.work_off(due, _ROUND_SECONDS)
            self.writing = False
            self._give_up_on_failures(queue, due, mirror.datastore_problem)
            due = [finding for finding in due if finding.key not in self._settled]
            if due and not self.result.stopped:
                await asyncio.sleep(min(again_at - monotonic(), _PATIENCE_SECONDS))

    def _give_up_on_failures(self, queue: RetryQueue, due: list[Finding], problem: str) -> None:
        for (_, name), delay in queue.delayed.items():
            denied = isinstance(delay.error, RequestError) and delay.error.is_denied
            if delay.error and (denied or delay.times >= _TRIES):
                self.result.failures.append(f"{name}: {_with_advice(delay.error)}")
                self._settled.update(finding.key for finding in due if finding.name == name)
                if denied:
                    self.stop("The API server refuses")
        if queue.pause.error and (problem or queue.pause.times >= _TRIES):
            self.stop(problem or _with_advice(queue.pause.error))

    def _settle(self, unit: Unit, outcome: Outcome) -> None:
        self._settled.update(finding.key for finding in unit)

    def _decided(self, finding: Finding, dry_run: bool) -> None:
        if not dry_run:
            self.result.done.append(finding)
            self._progress("done", len(self.result.done))


async def _until_whole(mirror: Mirror, following: asyncio.Task[None]) -> RequestError | None:
    failing_since = monotonic()
    while mirror.problem:
        if following.done():
            following.result()
        errors = sorted(mirror.errors, key=lambda error: not error.is_denied)
        if not errors:
            failing_since = monotonic()
        elif errors[0].is_denied or monotonic() > failing_since + _PATIENCE_SECONDS:
            return errors[0]
        await asyncio.sleep(0.05)
    return None


def _with_advice(error: Exception) -> str:
    return error.with_advice if isinstance(error, RequestError) else str(error)
