"""Carries out a command's plan through the controller's own queue, gates and executor."""

import asyncio
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field, replace

from ipamgc.cache.cache import Cache
from ipamgc.cache.changes import Dirty, Observer
from ipamgc.cache.mirror import Following, Mirror
from ipamgc.cli.plan import Plan, kept_by
from ipamgc.core.catalogue import Kind, Remedy
from ipamgc.core.findings import Finding, Key
from ipamgc.datastore.protocol import Datastore
from ipamgc.engine.executor import Executor, Handled, Unit
from ipamgc.engine.gates import HiddenPodsError
from ipamgc.engine.heartbeats import Heartbeats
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
    # Of the plan, what is held because its node has fallen silent.
    held: list[Finding] = field(default_factory=list)
    failures: list[str] = field(default_factory=list)
    stopped: str = ""
    interrupted: bool = False
    # The refusal that stopped it, if one did.
    denial: RequestError | None = None


class ManualRun:
    """It is the executor's authority too."""

    problem = ""
    _cache: Cache

    def __init__(
        self,
        store: Datastore,
        plan: Plan,
        read_config: Callable[[], Awaitable[Body | None]],
        progress: Progress = lambda what, count: None,
    ) -> None:
        self._store, self._plan, self._progress = store, plan, progress
        self._read_config, self.policy = read_config, plan.policy
        self._journal, self._began = Journal(self._decided), monotonic()
        self._silent: dict[str, str] = {}
        self._heartbeats = Heartbeats(store, self._silent)
        self._settled: set[Key] = set()
        self._queue: RetryQueue | None = None
        self._writes = 0
        self.result = Result()
        self.writing = False

    def is_ripe(self, finding: Finding) -> bool:
        return self._plan.allows(finding) and self._heartbeats.has_heard(finding, self._began)

    async def reread(self) -> None:
        self._cache.recall(body := await self._read_config())
        self.policy = replace(self.policy, scope=kept_by(body, self.policy.scope))

    def stop(self, why: str) -> None:
        """Finish the blocks in hand and take no more."""
        self.result.stopped = self.result.stopped or why
        if self._queue:
            self._queue.stopping = True

    async def run(self) -> None:
        nodes = {n.name: self._began for f in self._plan.due.values() for n in f.nodes_to_hear}
        await self._heartbeats.listen(nodes)
        await asyncio.sleep(self._plan.grace)
        await self._heartbeats.settle(nodes)
        for following in (Following.WATCH, Following.RELIST):
            mirror = Mirror(self._store, Observer(), following)
            self._cache, mirror.cache.silent_nodes = mirror.cache, self._silent
            task = asyncio.create_task(mirror.run())
            try:
                error = await _until_whole(mirror, task)
                if error is None:
                    await self._carry_out(mirror)
                    return
                # With `list` but not `watch`, each proof is a list.
                if following is Following.RELIST or not error.is_denied:
                    raise error
            finally:
                task.cancel()
                await asyncio.wait([task])
                mirror.cache.close()

    async def _carry_out(self, mirror: Mirror) -> None:
        info = mirror.cache.info
        if info and info.guid != self._plan.cluster_guid:
            self.stop("This is no longer the cluster that the plan was made for")
        surveyor = Surveyor(mirror.cache, self._store)
        executor = Executor(self._store, mirror, surveyor, self, self._journal)
        self._queue = queue = RetryQueue(executor, self._settle)
        await retry(self.reread)
        await surveyor.survey(mirror.take_dirty())
        planned = {finding.address for finding in self._plan.due.values()}
        held = (e.finding for e in surveyor.ledger if e.finding.kind is Kind.HELD_ADDRESS)
        self.result.held = [finding for finding in held if finding.address in planned]
        await self._work_off(queue, surveyor, mirror)
        booked = any(finding.traits.remedy is Remedy.BOOK for finding in self.result.done)
        if booked and not self.result.stopped:
            # The blocks are back. Once the cache has them, it shows which handles they lack.
            if not await mirror.catch_up(monotonic()):
                self.stop("The handles could not be looked at")
            await surveyor.survey(Dirty(everything=True))
            await self._work_off(queue, surveyor, mirror)

    async def _work_off(self, queue: RetryQueue, surveyor: Surveyor, mirror: Mirror) -> None:
        due = [entry.finding for entry in surveyor.ledger if self.is_ripe(entry.finding)]
        again_at = monotonic()
        while (due := [f for f in due if f.key not in self._settled]) and not self.result.stopped:
            await asyncio.sleep(min(again_at - monotonic(), _PATIENCE_SECONDS))
            self.writing = True
            again_at = await queue.work_off(due, _ROUND_SECONDS)
            self.writing = False
            self._give_up_on_failures(queue, due, mirror.datastore_problem)

    def _give_up_on_failures(self, queue: RetryQueue, due: list[Finding], problem: str) -> None:
        if isinstance(queue.error, HiddenPodsError):
            raise queue.error
        for (_, name), delay in queue.delayed.items():
            error = delay.error
            denial = error if isinstance(error, RequestError) and error.is_denied else None
            if error and (denial or delay.times >= _TRIES):
                self.result.failures.append(f"{name}: {_with_advice(error)}")
                self._settled.update(finding.key for finding in due if finding.name == name)
            if denial:
                self.result.denial = denial
                self.stop("The API server refuses")
        if queue.pause.error and (problem or queue.pause.times >= _TRIES):
            self.stop(problem or _with_advice(queue.pause.error))

    def _settle(self, unit: Unit, handled: Handled) -> None:
        self._settled.update(finding.key for finding in unit)

    def _decided(self, finding: Finding, dry_run: bool) -> None:
        is_handle = finding.traits.remedy is Remedy.CREATE_HANDLE
        follows = is_handle and finding.key not in self._plan.due
        if not dry_run:
            self.result.done += [] if follows else [finding]
            self._writes += 1
            self._progress("done", self._writes)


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
